"""Emits the GPU-dialect kernel that computes a fusion."""
