"""Parses and prints MLIR strings, `dense<...>` and scalar constants. Malformed text raises ValueError."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from passlens.compiler.asm.numbers import create_literal, format_elements, format_nested_list, parse_literal
from passlens.compiler.ir import DType, Elided, Literal, ScalarType, Shape, TensorType, Type
from passlens.compiler.ir.types import get_dtype, get_shape

_ESCAPE = re.compile(rb"\\([0-9A-Fa-f]{2}|.)")
_UNPRINTABLE = re.compile(rb'[^ -~]|["\\]')
_MAX_LISTED_ELEMENTS = 100


def unquote_string(text: str) -> str:
    """Return the value of the MLIR string literal `text`."""

    def decode_escape(match: re.Match[bytes]) -> bytes:
        code = match[1]
        return bytes.fromhex(code.decode()) if len(code) == 2 else {b"n": b"\n", b"t": b"\t"}.get(code, code)

    return _ESCAPE.sub(decode_escape, text[1:-1].encode()).decode(errors="replace")


def quote_string(text: str) -> str:
    """Return `text` as an MLIR string literal."""
    return '"' + _UNPRINTABLE.sub(lambda match: b"\\%02X" % match[0][0], text.encode()).decode() + '"'


def _decode_bytes(content: bytes, dtype: DType, shape: Shape) -> Literal:
    count = math.prod(shape)
    if dtype.kind == "bool" and len(content) != count:
        bits = np.unpackbits(np.frombuffer(content, np.uint8), bitorder="little")
        return create_literal(bits[: 1 if content in (b"\0", b"\xff") else count], dtype, shape, allow_splat=True)
    return create_literal(np.frombuffer(content, dtype.storage), dtype, shape, allow_splat=True)


def parse_constant_value(text: str, type: Type) -> Literal | Elided:
    """Parse `text`, the part of a typed constant before the colon, as a value of `type`."""
    dtype, shape = get_dtype(type), get_shape(type)
    if dtype is None or dtype.kind == "opaque" or text.startswith(("dense_resource", "sparse", "opaque")):
        return Elided(text)
    if isinstance(type, TensorType) and not (type.is_static and text.startswith("dense<")):
        raise ValueError(f"a tensor constant needs dense<...> and a static shape, not {text[:40]} : {type}")
    payload = text.removeprefix("dense<").removesuffix(">").strip()
    if payload.startswith('"0x'):
        return _decode_bytes(bytes.fromhex(payload[3:-1]), dtype, shape)
    return parse_literal(payload, dtype, shape)


def resolve_resource(value: Elided, type: Type, blobs: Mapping[str, str]) -> Literal | Elided:
    """Return the data of `dense_resource<name>` from `blobs`, after 4 bytes of alignment, or `value` if absent."""
    blob = blobs.get(value.text.removeprefix("dense_resource<").removesuffix(">"))
    return value if blob is None else parse_constant_value(f'dense<"0x{blob[8:]}">', type)


def format_float(value: Any, dtype: DType) -> str:
    """Format `value` of `dtype` like mlir-opt: six decimals if that round-trips, and the bit pattern if non-finite."""
    exact = np.asarray(value).astype(dtype.storage)
    if not np.isfinite(value):
        return f"0x{int(exact.view(f'u{exact.itemsize}')):0{dtype.bits // 4}X}"
    short = f"{value:.6e}"
    with np.errstate(over="ignore"):
        if np.asarray(float(short)).astype(dtype.storage) == exact:
            return short
    return np.format_float_scientific(value, trim="0") if "e" in str(value) else str(value)


def format_constant_value(value: Literal | Elided, type: Type) -> str:
    """Return the text of the constant `value` of `type`, without the type."""
    if isinstance(value, Elided):
        return value.text
    dtype: DType = type.dtype  # type: ignore[union-attr]
    array = value.array
    if array.size > _MAX_LISTED_ELEMENTS and dtype.kind != "bool":
        return f'dense<"0x{array.astype(dtype.storage).tobytes().hex().upper()}">'
    elements = format_elements(array, lambda x: format_float(x, dtype.component), ",")
    payload = format_nested_list(elements, array.shape, "[]") if array.size else ""
    return f"dense<{payload}>" if not isinstance(type, ScalarType) else payload
