"""Triton's dialects `tt`, `ttg` and `ttng`, up to the conversion to LLVM."""
