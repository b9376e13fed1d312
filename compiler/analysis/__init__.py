"""Read-only analyses of modules."""

from passlens.compiler.asm.registry import register_dialects

register_dialects()
