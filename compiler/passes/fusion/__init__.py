"""Passes that create fusions."""
