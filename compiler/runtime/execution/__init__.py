"""Executes whole modules."""
