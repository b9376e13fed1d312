"""Loads and generates input arrays."""
