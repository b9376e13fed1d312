"""Tensors and buffers: tensor, memref and bufferization."""
