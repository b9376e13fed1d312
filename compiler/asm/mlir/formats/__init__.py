"""Assembly formats of MLIR operations."""
