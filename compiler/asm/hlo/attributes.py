"""Parses and prints HLO attributes and constants."""

import codecs
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from passlens.compiler.asm.attribute_codec import UNKNOWN, AttributeCodec, format_labels, parse_labels
from passlens.compiler.asm.numbers import format_elements, format_nested_list, parse_bool, parse_integers, parse_literal
from passlens.compiler.asm.scanner import Scanner
from passlens.compiler.dialects.distributed.tiling import Mesh, parse_device_order
from passlens.compiler.ir import Attrs, Elided, Literal, TensorType, TupleType, Type
from passlens.compiler.ir.dtypes import F32
from passlens.compiler.ir.literal import TupleLiteral
from passlens.compiler.ops import Attr

COMPUTATION_ATTRS = (
    "to_apply",
    "calls",
    "condition",
    "body",
    "select",
    "scatter",
    "true_computation",
    "false_computation",
    "branch_computations",
    "called_computations",
)
"""The attributes that name computations."""
_IOTA_GROUPS = re.compile(r"\[(\d+),(\d+)\]<=(.*)")
_COMMENT = re.compile(r"/\*.*?\*/")
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})


def unquote_string(text: str) -> str:
    """Return the value of the HLO string literal `text`."""
    if "\\" not in text:
        return text.strip('"')
    return codecs.escape_decode(text[1:-1].encode())[0].decode(errors="replace")


def quote_string(text: str) -> str:
    """Return `text` as an HLO string literal."""
    return f'"{text.translate(_ESCAPES)}"'


def _transpose_rows(rows: list[list[str]], *names: str) -> dict[str, str]:
    if any(len(row) != len(names) for row in rows):
        raise ValueError(f"each dimension needs {', '.join(names)}, but got {str(rows)[:80]}")
    return {name: ",".join(row[index] for row in rows) for index, name in enumerate(names)}


def _parse_group(key: str, text: str) -> dict[str, str]:
    if key == "slice":
        ranges = [bounds.split(":") for bounds in re.findall(r"\[([^\]]*)\]", text)]
        return _transpose_rows([[*row, "1"] if len(row) == 2 else row for row in ranges], "starts", "limits", "strides")
    if key == "padding":
        edges = [dimension.split("_") for dimension in text.split("x") if dimension]
        return _transpose_rows([[*row, "0"] if len(row) == 2 else row for row in edges], "low", "high", "interior")
    fields = (field.partition("=") for field in text.strip("{}").split())
    return {name: value.replace("x", ",") for name, _, value in fields}


def _format_group(key: str, fields: dict[str, Any]) -> str:
    if key == "slice":
        ranges = (f"[{a}:{b}]" if step == 1 else f"[{a}:{b}:{step}]" for a, b, step in zip(*fields.values()))
        return f"{{{', '.join(ranges)}}}"
    if key == "padding":
        columns = list(fields.values())[: 3 if any(fields["interior"]) else 2]
        return "x".join("_".join(map(str, edges)) for edges in zip(*columns))
    entries = {name: [f"{v[0]}_{v[1]}" if name == "pad" else str(int(v)) for v in row] for name, row in fields.items()}
    return f"{{{' '.join(name + '=' + 'x'.join(row) for name, row in entries.items())}}}"


def _parse_replica_groups(text: str) -> Any:
    """Parse `{{0,1},{2,3}}`, `[2,2]<=[2,2]T(1,0)` or mesh axes, as in `mesh['x'=2,'y'=2] {'x'}`."""
    if text.startswith("{"):
        return tuple(map(parse_integers, re.findall(r"\{([^{}]*)\}", text[1:-1])))
    if text.startswith("mesh["):
        groups = Mesh.from_text(text).compute_groups(text.rpartition("{")[2][:-1])
    elif match := _IOTA_GROUPS.fullmatch(text):
        groups = parse_device_order(match[3]).reshape(int(match[1]), int(match[2]))
    else:
        return UNKNOWN
    return tuple(map(tuple, groups.tolist()))


def _decode_attr(attr: Attr, text: str) -> Any:
    stripped = text.strip("{} ")
    match attr.encoding:
        case "int" | "i32":
            (value,) = parse_integers(stripped)
            return value
        case "ints":
            return parse_integers(stripped)
        case "bools":
            return tuple(map(bool, parse_integers(stripped)))
        case "groups":
            return _parse_replica_groups(text)
        case "enum" if attr.hlo_prefix:
            return text.lower().removeprefix(attr.hlo_prefix).upper()
        case "pairs":
            return tuple((int(low), int(high)) for low, high in (pair.split("_") for pair in stripped.split(",")))
        case "bool" | "flag":
            return parse_bool(text)
        case "float":
            return float(text)
        case "f32":
            return float(parse_literal(text, F32, ()).array)
        case "string" | "symbol":
            return unquote_string(text).removeprefix("%")
        case "enums":
            return tuple(word.strip().upper() for word in stripped.split(",") if word.strip())
        case "labels":
            return parse_labels([list(part) for part in re.split("_|->", text)])
    return text


def _encode_attr(attr: Attr, value: Any) -> str:
    key = attr.hlo or ""
    if attr.encoding == "string" or key.endswith('""'):
        return quote_string(value)
    match attr.encoding:
        case "ints" | "enums":
            return f"{{{','.join(map(str, value)).lower()}}}"
        case "groups":
            return format_nested_list(
                [",".join(map(str, group)).join("{}") for group in value], (len(value),), "{}"
            ).replace(" ", "")
        case "enum" if attr.hlo_prefix:
            return attr.hlo_prefix + str(value).lower()
        case "f32":
            return str(np.float32(value))
        case "bool" | "flag":
            return str(value).lower()
        case "symbol":
            return f"%{value}"
        case "labels":
            return "{}_{}->{}".format(*map("".join, format_labels(value)))
    return f"{{{value}}}" if key.endswith("{}") else str(value)


CODEC = AttributeCodec("hlo", _decode_attr, _parse_group, unquote_string)


def format_attrs(declared: Sequence[Attr], attrs: Attrs) -> dict[str, str]:
    """Return the HLO text of each `declared` attribute in `attrs`, by key."""
    formatted: dict[str, Any] = {}
    for path, attr, value in CODEC.iter_printed_attrs(declared, attrs):
        if len(path) > 1:
            formatted.setdefault(path[0], {})[path[1]] = value
        elif not (attr.name.endswith("group_count") and value == 1):
            formatted[path[0]] = _encode_attr(attr, value)
    return {key: _format_group(key, value) if isinstance(value, dict) else value for key, value in formatted.items()}


def _parse_tuple_arrays(scanner: Scanner, type: Type) -> Iterator[Literal | Elided]:
    if not isinstance(type, TupleType):
        yield parse_constant(scanner.scan_until(","), type)
        return
    scanner.expect_tokens("(")
    for index, element in enumerate(type.elements):
        scanner.expect_tokens(*"," * bool(index))
        yield from _parse_tuple_arrays(scanner, element)
    scanner.expect_tokens(")")


def parse_constant(text: str, type: Type) -> Literal | Elided:
    """Parse `text` as a constant of `type`. Return `Elided` if its values are omitted or the type is opaque."""
    if isinstance(type, TupleType) and "..." not in text:
        literal, parts = TupleLiteral(text), [*_parse_tuple_arrays(Scanner(_COMMENT.sub("", text)), type)]
        literal.arrays = tuple(part for part in parts if isinstance(part, Literal))
        return literal if len(literal.arrays) == len(parts) else Elided(text)
    if "..." in text or not isinstance(type, TensorType) or type.dtype.kind == "opaque":
        return Elided(text)
    return parse_literal(text, type.dtype, type.shape)


def _format_float(value: Any) -> str:
    return "-nan" if value != value and np.signbit(value) else str(value).removesuffix(".0")


def format_constant(value: Literal | Elided, type: Type) -> str:
    """Return the HLO text of the constant `value` of `type`."""
    if isinstance(value, Elided):
        return value.text
    assert isinstance(type, TensorType)
    elements = format_elements(value.array, _format_float, ", ")
    return format_nested_list(elements * type.size if value.is_splat else elements, type.shape, "{}")
