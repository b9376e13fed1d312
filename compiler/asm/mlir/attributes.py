"""Parses and prints MLIR attributes, in full form for dictionaries and in short form for custom assembly."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from passlens.compiler.asm.attribute_codec import UNKNOWN, AttributeCodec, format_labels, parse_labels
from passlens.compiler.asm.numbers import parse_bool, parse_integers, parse_literal
from passlens.compiler.asm.scanner import STRING, Scanner
from passlens.compiler.dialects.distributed.tiling import Mesh
from passlens.compiler.ir import Attrs, Elided, Literal, ScalarType, Type
from passlens.compiler.ir.dtypes import F32, F64, PRED
from passlens.compiler.ir.types import get_shape
from passlens.compiler.ops import Attr

from .literals import format_float, parse_constant_value, quote_string, unquote_string
from .types import parse_type

_KEY = re.compile(rf"[A-Za-z_][\w.$\-]*|{STRING}")
SYMBOL = re.compile(rf"@(?:[\w.$\-]+|{STRING})")
_BARE_SYMBOL = re.compile(r"[A-Za-z_][\w.$]*")
_ENUM_WORD = re.compile(r'(\w+)"?\s*(?:>|,|\]|$)')
_NUMBER = re.compile(r"-?[\w.+\-]+")
_ARRAY = re.compile(r"array\s*<\s*\w+\s*:?(.*)>", re.DOTALL)
_MESH_DEFINITION = re.compile(
    rf'sdy\.mesh\s+({SYMBOL.pattern})\s*=\s*(<[^<>]*>)|mesh = #sdy\.mesh(<[^<>]*>), sym_name = "([\w.$\-]+)"'
)
_MESH_AXIS = re.compile(r'name\s*=\s*("[^"]*")\s*,\s*size\s*=\s*(\d+)')
_AXIS_REFERENCE = re.compile(r'axis_ref<\s*name\s*=\s*("[^"]*")(?:\s*,\s*sub_axis_info\s*=\s*(\(\d+\)\d+))?\s*>')
_MAX_ENTRIES = 1 << 20


def parse_dictionary(scanner: Scanner) -> dict[str, str]:
    """Parse `{key = value, flag}` from `scanner`. Return the text of each value, empty for a unit attribute."""

    def parse_entry() -> tuple[str, str]:
        key = scanner.expect_pattern(_KEY, "an attribute's name")[0]
        return key, scanner.scan_until(",") if scanner.accept_token("=") else ""

    scanner.expect_tokens("{")
    return dict(scanner.parse_list(parse_entry, "}"))


def format_dictionary(entries: Iterable[tuple[str, str]]) -> str:
    """Return `entries` as an attribute dictionary with a leading space, or an empty string if there are none."""
    text = ", ".join(f"{key} = {value}" if value else key for key, value in entries)
    return f" {{{text}}}" if text else ""


def parse_typed_value(scanner: Scanner) -> tuple[Literal | Elided, Type]:
    """Parse `dense<...> : type`, `3 : index` or `true` from `scanner`, and return the value and its type."""
    for word in ("true", "false"):
        if scanner.accept_token(word):
            return Literal(word == "true", PRED), ScalarType(PRED)
    start = scanner.pos
    scanner.expect_pattern(_NUMBER, "a constant, such as dense<1.0>")
    if scanner.starts_with("<"):
        scanner.scan_brackets()
    text = scanner.text[start : scanner.end]
    scanner.expect_tokens(":")
    type = parse_type(scanner)
    with scanner.locate_errors(start):
        return parse_constant_value(text, type), type


def _parse_integers(text: str) -> tuple[int, ...]:
    """Parse `[1, 2]`, `array<i64: 1, 2>` or `dense<...>` into a flat tuple."""
    if text.startswith("dense"):
        value, type = parse_typed_value(Scanner(text, angles=True))
        shape = get_shape(type)
        if not isinstance(value, Literal) or value.array.dtype.kind not in "iub" or np.prod(shape) > _MAX_ENTRIES:
            raise ValueError(f"expected at most {_MAX_ENTRIES} integers, not a constant of type {type}")
        return tuple(map(int, np.broadcast_to(value.array, shape).flat))
    match = _ARRAY.fullmatch(text)
    numbers = re.sub(r"[\[\]]|:\s*\w+", "", match[1] if match else text)
    return parse_integers(numbers.replace("true", "1").replace("false", "0"))


def find_mesh_definitions(text: str) -> dict[str, str]:
    """Map each mesh symbol in the MLIR `text` to its `mesh<...>`. A symbol with conflicting definitions is omitted."""
    definitions = {match.groups() for match in _MESH_DEFINITION.finditer(text)}
    meshes = {(symbol or f"@{name}", f"mesh{custom or generic}") for symbol, custom, generic, name in definitions}
    counts = Counter(symbol for symbol, _ in meshes)
    return {symbol: mesh for symbol, mesh in meshes if counts[symbol] == 1}


def parse_mesh_axes_groups(text: str, meshes: Mapping[str, str]) -> tuple[tuple[int, ...], ...] | None:
    """Return the device groups of `#stablehlo.replica_group_mesh_axes<...>`, or None if its mesh is not in `meshes`."""
    fields = _parse_group("", text)
    mesh_text = meshes.get(fields.get("mesh", ""))
    if fields.get("mesh", "").startswith("#"):
        inline = _parse_group("", fields["mesh"])
        sizes = ",".join(f"{name}={size}" for name, size in _MESH_AXIS.findall(inline.get("axes", "")))
        device_ids = list(_parse_integers(inline["device_ids"])) if "device_ids" in inline else None
        mesh_text = f"mesh[{sizes}]" + (f", device_ids={device_ids}" if device_ids else "")
    if mesh_text is None or "axes" not in fields:
        return None
    references = _AXIS_REFERENCE.findall(fields["axes"])
    if len(references) != fields["axes"].count("axis_ref"):
        return None
    axes = ",".join(f"{name}:{sub_axis}" if sub_axis else name for name, sub_axis in references)
    return tuple(map(tuple, Mesh.from_text(mesh_text).compute_groups(axes).tolist()))


def _parse_replica_groups(text: str) -> Any:
    """Parse a dense matrix into its rows, without the -1 entries that pad them to equal length."""
    if not text.startswith("dense"):
        return UNKNOWN
    flat = _parse_integers(text)
    _, width = (*get_shape(parse_typed_value(Scanner(text, angles=True))[1]), 0)[:2] if flat else (0, 0)
    return tuple(tuple(n for n in flat[start : start + width] if n != -1) for start in range(0, len(flat), width or 1))


def _parse_symbols(scanner: Scanner) -> Any:
    """Parse a symbol reference, or nested lists of them."""
    if scanner.accept_token("["):
        return tuple(scanner.parse_list(lambda: _parse_symbols(scanner), "]"))
    name = scanner.accept_pattern(SYMBOL)
    if name is None:
        raise ValueError("expected a function's name, such as @main")
    return parse_symbol(name[0])


def parse_symbol(text: str) -> str:
    """Return the name in the symbol reference or string `text`, without `@` and quotes."""
    text = text.removeprefix("@")
    return unquote_string(text) if text.startswith('"') else text


def _parse_group(key: str, text: str) -> dict[str, str]:
    """Parse the fields of `#dialect.name<a = 1, b = [2]>`, or of the dictionary that older MHLO uses instead."""
    dictionary = text if text.startswith("{") else f"{{{text[text.index('<') + 1 : -1].removeprefix('raw')}}}"
    return parse_dictionary(Scanner(dictionary.replace(",}", "}"), angles=True))


def _parse_conv_dimensions(text: str) -> Any:
    if "input_batch_dimension" not in text:
        return parse_labels([part.replace(",", " ").split() for part in re.findall(r"\[([^\]]*)\]", text)])
    fields = {key: _parse_integers(value) for key, value in _parse_group("", text).items()}
    parts = []
    for name, roles in (("input", "bf"), ("kernel", "io"), ("output", "bf")):
        role_names = {"b": "batch", "f": "feature", "i": "input_feature", "o": "output_feature"}
        letters = {fields.get(f"{name}_{role_names[role]}_dimension", (0,))[0]: role for role in roles}
        letters |= {d: str(index) for index, d in enumerate(fields.get(f"{name}_spatial_dimensions", ()))}
        parts.append([letters.get(d, "?") for d in range(len(letters))])
    return parse_labels(parts)


def decode_attr(attr: Attr, text: str) -> Any:
    """Return the value of `attr`, given its `text` in full or short form."""
    value_text = text.partition(":")[0].strip()
    match attr.encoding:
        case "int" | "i32":
            (value,) = parse_integers(value_text)
            return value
        case "ints":
            return _parse_integers(text)
        case "bools":
            return tuple(map(bool, _parse_integers(text)))
        case "pairs":
            flat = _parse_integers(text)
            return tuple(zip(flat[::2], flat[1::2], strict=True))
        case "groups":
            return _parse_replica_groups(text)
        case "bool" | "flag":
            return parse_bool(value_text or "true")
        case "float" | "f32":
            return float(parse_literal(value_text, F32 if attr.encoding == "f32" else F64, ()).array)
        case "string" | "symbol":
            return parse_symbol(text)
        case "symbols":
            return _parse_symbols(Scanner(text))
        case "enum":
            (word,) = _ENUM_WORD.findall(text)
            return word
        case "enums":
            return tuple(_ENUM_WORD.findall(text))
        case "labels":
            return _parse_conv_dimensions(text)
        case "literal":
            return parse_typed_value(Scanner(text, angles=True))[0]
    return text


CODEC = AttributeCodec("mlir", decode_attr, _parse_group, unquote_string)


def format_symbol(name: str) -> str:
    """Return the symbol reference `@name`, quoted if necessary."""
    return "@" + (name if _BARE_SYMBOL.fullmatch(name) else quote_string(name))


def format_short_attr(attr: Attr, value: Any) -> str:
    """Return `value` of `attr` in the short form that custom assembly uses."""
    match attr.encoding:
        case "ints" | "enums":
            return f"[{', '.join(map(str, value))}]"
        case "bools":
            return str(list(value)).lower()
        case "pairs":
            return str([list(pair) for pair in value])
        case "bool":
            return str(value).lower()
        case "float":
            return format_float(np.float64(value), F64)
        case "f32":
            return format_float(np.float32(value), F32)
        case "string":
            return quote_string(value)
        case "symbol" | "symbols":
            if isinstance(value, str):
                return format_symbol(value)
            return f"[{', '.join(format_short_attr(attr, v) for v in value)}]"
        case "labels":
            return "[{}]x[{}]->[{}]".format(*map(", ".join, format_labels(value)))
    return str(value)


def _format_full_attr(attr: Attr, value: Any, dialect: str) -> str:
    if (attr.mlir or "").endswith('""'):
        return quote_string(value)
    short = format_short_attr(attr, value)
    match attr.encoding:
        case "int":
            return f"{short} : i64"
        case "float":
            return f"{short} : f64"
        case "i32" | "f32":
            return f"{short} : {attr.encoding}"
        case "flag":
            return ""
        case "groups":
            width = max(map(len, value), default=0)
            rows = [[*group, *[-1] * (width - len(group))] for group in value]
            return f"dense<{rows if width else ''}> : tensor<{len(rows)}x{width or 2 * ('pairs' in attr.name)}xi64>"
        case "ints" | "bools":
            element = "i64" if attr.encoding == "ints" else "i1"
            if dialect == "mhlo":
                return f"dense<{short if value else ''}> : tensor<{len(value)}x{element}>"
            return f"array<{element}: {short[1:-1]}>" if value else f"array<{element}>"
        case "pairs":
            return f"dense<{short if value else ''}> : tensor<{len(value)}x2xi64>"
        case "enum":
            return f"#{dialect}<{attr.enum} {value}>"
        case "enums":
            return f"[{', '.join(f'#{dialect}<{attr.enum} {word}>' for word in value)}]"
        case "labels":
            return f"#{dialect}.conv<{short}>"
    return short


def format_attrs(declared: Sequence[Attr], attrs: Attrs, dialect: str) -> list[tuple[str, str]]:
    """Return the sorted (key, text) pairs of the `declared` attributes in `attrs`, with the prefix `dialect`."""
    entries: dict[str, str] = {}
    groups: dict[tuple[str, ...], list[str]] = {}
    for path, attr, value in CODEC.iter_printed_attrs(declared, attrs):
        if len(path) == 1:
            entries[path[0]] = _format_full_attr(attr, value, attr.dialect or dialect)
        else:
            groups.setdefault((path[0], f"{attr.dialect or dialect}.{path[1]}"), []).extend(
                [f"{path[2]} = {format_short_attr(attr, value)}"] * (value != ())
            )
    entries |= {key: f"#{mnemonic}<{', '.join(fields)}>" for (key, mnemonic), fields in groups.items()}
    return sorted(entries.items())
