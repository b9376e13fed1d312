"""The operations of MLIR's own dialects."""
