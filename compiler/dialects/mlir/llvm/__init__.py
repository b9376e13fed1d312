"""The LLVM dialect, as the CPU lowerings produce it."""
