"""The gpu and lmhlo dialects."""
