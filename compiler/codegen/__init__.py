"""Translates GPU-dialect kernels to CUDA C++."""

from passlens.compiler.asm.registry import register_dialects

register_dialects()
