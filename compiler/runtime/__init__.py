"""Executing modules, on NumPy or CuPy."""

from passlens.compiler.asm.registry import register_dialects

register_dialects()
