"""Passes that create library calls."""
