"""Parses and prints numbers and nested lists for both HLO and MLIR. Malformed text raises ValueError."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from passlens.compiler.ir import DType, Literal, Shape

_INTEGERS = re.compile(r"\s*(-?\d{1,19}\s*(,\s*-?\d{1,19}\s*)*)?")
_SEPARATORS = str.maketrans("[]{}(),", "       ")
_IGNORED = re.compile(r"/\*.*?\*/|//[^\n]*|(?<=nan)\(\w+\)")
_BOOLEANS = {"true": 1, "false": 0}


def parse_integers(text: str) -> tuple[int, ...]:
    """Return the comma-separated integers in `text`."""
    if not _INTEGERS.fullmatch(text):
        raise ValueError(f"expected integers, not '{text[:40]}'")
    return tuple(map(int, text.split(","))) if text.strip() else ()


def parse_bool(text: str) -> bool:
    """Return the value of `text`, which must be `true`, `false`, `1` or `0`."""
    if text not in ("true", "false", "0", "1"):
        raise ValueError(f"expected true or false, not '{text[:40]}'")
    return text in ("true", "1")


def _parse_integer(token: str, dtype: DType) -> int:
    value = _BOOLEANS[token] if token in _BOOLEANS else int(token, 16 if "x" in token else 10)
    # MLIR integers are signless, so 255 is a valid i8.
    if not -(1 << dtype.bits - 1) <= value < 1 << dtype.bits:
        raise ValueError(f"{token} does not fit in {dtype.name}")
    return value & (1 << 64) - 1


def _parse_floats(tokens: list[str], dtype: DType, has_hex: bool) -> NDArray[Any]:
    if not has_hex:
        return np.array(tokens, np.float64)
    values = np.empty(len(tokens), dtype.storage)
    bits = values.view(f"u{values.itemsize}")
    for index, token in enumerate(tokens):
        if token.startswith("0x"):
            bits[index] = _parse_integer(token, dtype)
        else:
            values[index] = float(token)
    return values.astype(dtype.compute_dtype)


def parse_literal(text: str, dtype: DType, shape: Shape) -> Literal:
    """Parse `text`, nested row-major lists or a splat, as `dtype` and `shape`. Hexadecimal floats are bit patterns."""
    tokens = _IGNORED.sub("", text).translate(_SEPARATORS).split()
    with np.errstate(all="ignore"):
        if dtype.kind == "complex":
            if len(tokens) % 2:
                raise ValueError(f"a complex constant needs (real, imaginary) pairs, not {len(tokens)} numbers")
            parts = _parse_floats(tokens, dtype.component, "0x" in text)
            values = parts.astype(dtype.component.compute_dtype).view(dtype.compute_dtype)
        elif dtype.kind == "float":
            values = _parse_floats(tokens, dtype, "0x" in text)
        else:
            values = np.array([_parse_integer(token, dtype) for token in tokens], np.uint64).astype(dtype.compute_dtype)
    return create_literal(values, dtype, shape, allow_splat=not text.lstrip().startswith(("[", "{")))


def create_literal(values: NDArray[Any], dtype: DType, shape: Shape, allow_splat: bool) -> Literal:
    """Return the flat `values` as a literal of `dtype` and `shape`. With `allow_splat`, one value fills the shape."""
    if values.size == 1 and allow_splat:
        return Literal(values.reshape(()), dtype)
    if values.size != math.prod(shape):
        raise ValueError(f"the constant has {values.size} elements, but its type has {math.prod(shape)}")
    return Literal(values.reshape(shape), dtype)


def format_elements(array: NDArray[Any], format_float: Callable[[Any], str], separator: str) -> list[str]:
    """Return the text of each element of `array`, with `separator` between the parts of a complex number."""
    flat = array.reshape(-1)
    if array.dtype.kind == "c":
        return [f"({format_float(z.real)}{separator}{format_float(z.imag)})" for z in flat]
    if array.dtype.kind == "f":
        return [format_float(x) for x in flat]
    return [str(x).lower() for x in flat.tolist()]


def format_nested_list(tokens: Sequence[str], shape: Shape, brackets: str) -> str:
    """Return the row-major `tokens` as nested lists of `shape`, delimited by the two characters in `brackets`."""
    for depth in reversed(range(len(shape))):
        size = shape[depth]
        rows = (tokens[row * size : (row + 1) * size] for row in range(math.prod(shape[:depth])))
        tokens = [brackets[0] + ", ".join(row) + brackets[1] for row in rows]
    return tokens[0]
