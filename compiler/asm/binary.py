"""Detects binary module formats and converts them to text with jaxlib, in a subprocess because jaxlib can abort."""

import importlib.util
import sys
from pathlib import Path

from passlens.compiler.errors import InputError

_BYTECODE = b"ML\xefR"
_TIMEOUT_SECONDS = 300


def _is_protobuf(content: bytes) -> bool:
    """Return whether `content` starts with protobuf field 1 and has field 2's tag, a control character, in 4 KiB."""
    return content.startswith(b"\n") and b"\x12" in content[:4096] and not content.startswith(b"\n\0")


def _extract_exported_bytecode(content: bytes) -> bytes | None:
    """Return the bytecode in a `jax.export` flatbuffer, or None. JAX's deserializer would need the pytree classes."""

    def read_integer(offset: int, size: int = 4) -> int:
        return int.from_bytes(content[offset : offset + size], "little", signed=size == 4)

    if content[2:4] != b"\0\0":
        return None
    table = read_integer(0)
    offsets = table - read_integer(table)
    for field in range(offsets + 4, offsets + read_integer(offsets, 2), 2):
        pointer = table + read_integer(field, 2)
        start = pointer + read_integer(pointer) + 4
        if content.startswith(_BYTECODE, start):
            return content[start : start + read_integer(start - 4)]
    return None


def convert_binary(content: bytes, file: str) -> bytes | None:
    """Return the module in `content` as text, or None if it is in no binary format. Errors name `file`."""
    if content.startswith(_BYTECODE):
        return _run_jaxlib(content, file, "mlir", "MLIR bytecode", "mlir-opt or stablehlo-translate --deserialize")
    if _is_protobuf(content):
        return _run_jaxlib(content, file, "hlo", "an HloProto or HloModuleProto", "--xla_dump_hlo_as_text")
    if bytecode := _extract_exported_bytecode(content):
        return _run_jaxlib(bytecode, file, "mlir", "a jax.export blob", "jax.export.deserialize(blob).mlir_module()")
    return None


def _run_jaxlib(content: bytes, file: str, kind: str, format: str, alternative_tool: str) -> bytes:
    import subprocess

    hint = f"save it as text with {alternative_tool}"
    if importlib.util.find_spec("jaxlib") is None:
        raise InputError(f"{file} is {format}; run pip install 'passlens[xla]' to read that, or {hint}")
    command = [sys.executable, "-P", str(Path(__file__).with_name("binary_subprocess.py")), kind]
    try:
        process = subprocess.run(command, input=content, capture_output=True, timeout=_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise InputError(f"{file} is {format} that jaxlib did not read in {_TIMEOUT_SECONDS} s; {hint}") from None
    if process.returncode or not process.stdout:
        cause = process.stderr.decode(errors="replace").strip().rpartition("\n")[2][:300]
        raise InputError(
            f"{file} looks like {format}, but jaxlib cannot read it ({cause or 'it crashed'}); "
            f"if the file is complete, upgrade jax, or {hint}"
        )
    return process.stdout
