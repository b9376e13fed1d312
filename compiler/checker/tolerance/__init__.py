"""Separates rounding from changes of meaning."""
