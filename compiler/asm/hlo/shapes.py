"""Parses and prints HLO shapes and their layouts."""

import re
from functools import lru_cache

from passlens.compiler.asm.scanner import Scanner
from passlens.compiler.ir import DYNAMIC, TOKEN, OpaqueType, TensorType, TupleType, Type
from passlens.compiler.ir.bounds import attach_bounds, split_bounds
from passlens.compiler.ir.dtypes import HLO_DTYPES, get_opaque_dtype
from passlens.compiler.ir.nodes import Layout

# A layout starts with a digit or a colon, which distinguishes it from the body that may follow a signature.
_ARRAY = re.compile(r"([a-z]\w*)\s*\[([^\]\[]*)\](?:[ \t]*\{(\s*[\d:][^{}=]*)\}|\{\})?")
_SIZES = re.compile(r"(((<=)?\d{1,18}|\?)(,((<=)?\d{1,18}|\?))*)?")
_BUFFER = re.compile(r"b(?=\()")


def _format_row_major_layout(rank: int) -> str:
    return ",".join(map(str, reversed(range(rank))))


def parse_shape(scanner: Scanner) -> tuple[Type, Layout]:
    """Parse a shape from `scanner`. Return its type and its layout, which is None if row-major."""
    if scanner.accept_token("("):
        parts = scanner.parse_list(lambda: parse_shape(scanner), ")")
        layouts = tuple(layout for _, layout in parts)
        return TupleType(tuple(type for type, _ in parts)), layouts if any(layouts) else None
    if scanner.accept_pattern(_BUFFER):
        scanner.expect_tokens("(")
        element = format_shape(*parse_shape(scanner))
        scanner.expect_tokens(")")
        return OpaqueType(f"b({element})"), None
    match = scanner.expect_pattern(_ARRAY, "a shape, such as f32[2,3]")
    name, sizes, layout = match[1], "".join(match[2].split()), "".join((match[3] or "").split())
    if name == "token":
        return TOKEN, None
    if not _SIZES.fullmatch(sizes):
        raise scanner.create_error(f"expected comma-separated sizes, not '{sizes[:40]}'", match.start(2))
    shape = tuple(int(size) if size.isdecimal() else DYNAMIC for size in sizes.split(",") if size)
    order = layout.partition(":")[0]
    if layout and sorted(order.split(",")) != sorted(_format_row_major_layout(len(shape)).split(",")):
        raise scanner.create_error(f"layout {{{order[:40]}}} must list each dimension once", match.start(3))
    type = TensorType(HLO_DTYPES.get(name) or get_opaque_dtype(name), shape)
    if "<=" in sizes:
        return type, attach_bounds(layout or _format_row_major_layout(len(shape)), sizes)
    return type, layout if layout not in ("", _format_row_major_layout(len(shape))) else None


@lru_cache(maxsize=1 << 14)
def format_shape(type: Type, layout: Layout) -> str:
    """Return the HLO text of `type` with `layout`, which defaults to row-major."""
    if isinstance(type, TupleType):
        layouts = layout if isinstance(layout, tuple) else (None,) * len(type.elements)
        return f"({', '.join(map(format_shape, type.elements, layouts))})"
    if isinstance(type, TensorType) and (layout or type.shape):
        order, sizes = split_bounds(layout)
        array = f"{type.dtype.name}[{sizes}]" if sizes else str(type)
        return f"{array}{{{order or _format_row_major_layout(type.rank)}}}"
    return str(type)
