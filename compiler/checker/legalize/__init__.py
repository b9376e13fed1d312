"""Normalizes snapshots so that they can be compared."""
