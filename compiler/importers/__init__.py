"""Imports snapshots from XLA dumps, MLIR logs and the built-in pipeline."""
