"""Evaluates operations on NumPy or CuPy arrays."""
