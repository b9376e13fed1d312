"""Calls into cuBLAS, cuDNN and LAPACK."""
