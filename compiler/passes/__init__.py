"""The passes, one per file, and the rewriter and pattern driver that they share."""

from passlens.compiler.asm.registry import register_dialects

register_dialects()
