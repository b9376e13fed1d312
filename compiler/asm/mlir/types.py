"""Parses and prints MLIR types."""

import re
from collections.abc import Sequence
from functools import lru_cache

from passlens.compiler.asm.scanner import Scanner
from passlens.compiler.ir import DYNAMIC, TOKEN, MemRefType, OpaqueType, ScalarType, Shape, TensorType, TupleType, Type
from passlens.compiler.ir.dtypes import MLIR_DTYPES, DType, Quantization, get_opaque_dtype, get_quantized_dtype
from passlens.compiler.ir.types import VECTOR_ENCODING, EncodedTensorType, VectorMemRefType
from passlens.compiler.ops import REGISTRY

_SIMPLE_TYPE = re.compile(r"(?:tensor|memref)<[\w?*]+>|[a-z]\w*+(?![<.])")
_HEAD = re.compile(r"!?[A-Za-z_][\w.$]*")
_SHAPED = re.compile(r"(tensor|memref)\s*<\s*((?:(?:\d{1,18}|\?|\*)\s*x\s*)*+)(.*)>", re.DOTALL)
_ALIAS = re.compile(r"![\w$]++(?![.<])")
_QUANTIZED = re.compile(r"!quant\.uniform<(\w+)(?:<(-?\d+):(-?\d+)>)?:(\w+)(?::(\d+))?,\{?([\w.+\-:,]+)\}?>")


def parse_type(scanner: Scanner) -> Type:
    """Parse and return one type from `scanner`. An unknown type becomes an `OpaqueType`."""
    if match := scanner.accept_pattern(_SIMPLE_TYPE):
        return _parse_type_text(match[0])
    start = scanner.pos
    if scanner.starts_with("("):
        parse_function_type(scanner)
        return OpaqueType(scanner.text[start : scanner.end])
    if scanner.expect_pattern(_HEAD, "a type")[0] == "tuple":
        scanner.expect_tokens("<")
        return TupleType(tuple(scanner.parse_list(lambda: parse_type(scanner), ">")))
    if scanner.starts_with("<"):
        scanner.scan_brackets()
    text = scanner.text[start : scanner.end]
    return _parse_type_text(
        _ALIAS.sub(lambda alias: scanner.aliases.get(alias[0], alias[0]), text) if "!" in text else text
    )


def parse_types(scanner: Scanner) -> list[Type]:
    """Parse and return one or more comma-separated types from `scanner`."""
    types = [parse_type(scanner)]
    while scanner.accept_token(","):
        types.append(parse_type(scanner))
    return types


def parse_result_types(scanner: Scanner) -> list[Type]:
    """Parse and return the types after `->`: one type, or a list in parentheses."""
    return scanner.parse_list(lambda: parse_type(scanner), ")") if scanner.accept_token("(") else [parse_type(scanner)]


def parse_function_type(scanner: Scanner) -> tuple[list[Type], list[Type]]:
    """Parse `(a, b) -> r` from `scanner`, and return the operand types and the result types."""
    scanner.expect_tokens("(")
    operands = scanner.parse_list(lambda: parse_type(scanner), ")")
    scanner.expect_tokens("->")
    return operands, parse_result_types(scanner)


def _parse_quantization(text: str, shape: Shape) -> Quantization | None:
    """Parse a per-tensor or per-axis uniform quantized type. Return None if `text` is not a valid one for `shape`."""
    match = _QUANTIZED.fullmatch("".join(text.split()))
    if match is None:
        return None
    try:
        stored, expressed = MLIR_DTYPES[re.sub(r"^u(?=\d)", "ui", match[1])], MLIR_DTYPES[match[4]]
        pairs = [pair.partition(":") for pair in match[6].split(",")]
        scales, zero_points = tuple(float(p[0]) for p in pairs), tuple(int(p[2] or 0) for p in pairs)
        axis = int(match[5]) if match[5] else None
        count = 1 if axis is None else shape[axis]
    except (KeyError, ValueError, IndexError):
        return None
    low, high = (int(match[2]), int(match[3])) if match[2] else stored.limits
    fits = all(stored.limits[0] <= n <= stored.limits[1] for n in (low, high, *zero_points))
    if not (fits and stored.is_integer and stored.bits <= 32 and expressed.kind == "float" and count == len(scales)):
        return None
    return Quantization(stored, expressed, (low, high), scales, zero_points, axis)


def _parse_element_type(text: str, shape: Shape) -> DType:
    if quantization := _parse_quantization(text, shape):
        return get_quantized_dtype(text, quantization)
    if text.startswith("!") and isinstance(scalar := _parse_type_text(text), ScalarType):
        return scalar.dtype
    return MLIR_DTYPES.get(text.replace(" ", "")) or get_opaque_dtype(text)


@lru_cache(maxsize=1 << 14)
def _parse_type_text(text: str) -> Type:
    if parse := REGISTRY.type_parsers.get(text.partition("<")[0]):
        return parse(text)
    match = _SHAPED.fullmatch(text)
    if match is None:
        return ScalarType(MLIR_DTYPES[text]) if text in MLIR_DTYPES else OpaqueType(text)
    sizes = [size.strip() for size in match[2].split("x")[:-1]]
    rest = Scanner(match[3], angles=True)
    element = rest.scan_until(",")
    suffix = match[3][rest.pos + 1 :].strip()
    shape = tuple(DYNAMIC if size == "?" else int(size) for size in sizes if size != "*")
    dtype = _parse_element_type(element, shape)
    if match[1] == "memref":
        vector = _parse_type_text(element) if element.startswith("vector") and "*" not in sizes else None
        if isinstance(vector, TensorType) and vector.rank and "<" not in suffix:
            return VectorMemRefType(vector.dtype, shape + vector.shape, suffix, True, vector.rank)
        return MemRefType(dtype, shape, suffix, "*" not in sizes)
    if suffix.partition(".")[0] in REGISTRY.tensor_encodings and "*" not in sizes:
        return EncodedTensorType(dtype, shape, suffix)
    return OpaqueType(text) if suffix or "*" in sizes else TensorType(dtype, shape)


def _format_sizes(shape: Shape) -> str:
    return "".join("?x" if size == DYNAMIC else f"{size}x" for size in shape)


@lru_cache(maxsize=1 << 14)
def format_type(type: Type, dialect: str = "stablehlo") -> str:
    """Return the MLIR text of `type`. A token belongs to `dialect`."""
    if isinstance(type, EncodedTensorType) and type.encoding == VECTOR_ENCODING:
        return f"vector<{_format_sizes(type.shape)}{type.dtype.mlir}>"
    if isinstance(type, EncodedTensorType) and type.encoding.startswith("!"):
        return type.encoding  # a dialect's type whose values are arrays
    if isinstance(type, TensorType):
        suffix = f", {type.encoding}" if isinstance(type, EncodedTensorType) else ""
        return f"tensor<{_format_sizes(type.shape)}{type.dtype.mlir}{suffix}>"
    if isinstance(type, MemRefType):
        suffix = f", {type.suffix}" if type.suffix else ""
        if isinstance(type, VectorMemRefType):
            sizes = _format_sizes(type.shape[: -type.vector_type.rank])
            return f"memref<{sizes}{format_type(type.vector_type)}{suffix}>"
        return f"memref<{_format_sizes(type.shape) if type.ranked else '*x'}{type.dtype.mlir}{suffix}>"
    if isinstance(type, TupleType):
        return f"tuple<{format_types(type.elements, dialect)}>"
    return f"!{dialect}.token" if type == TOKEN else str(type)


def format_types(types: Sequence[Type], dialect: str) -> str:
    """Return the MLIR text of `types` in `dialect`, separated by commas."""
    return ", ".join([format_type(type, dialect) for type in types])
