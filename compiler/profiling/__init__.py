"""Kernel metadata and timing."""
