"""Imports MLIR pass logs."""
