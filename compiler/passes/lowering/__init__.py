"""Passes that lower fusions to buffers and kernels."""
