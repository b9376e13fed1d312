"""Parser and printer for MLIR text, in custom and generic form."""
