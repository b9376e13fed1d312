"""Reduces a divergence to a minimal reproducer."""
