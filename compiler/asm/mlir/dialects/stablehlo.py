"""Assembly formats of StableHLO and MHLO that a template cannot express."""

import re

from passlens.compiler.asm.mlir.attributes import decode_attr, format_dictionary, format_short_attr, parse_typed_value
from passlens.compiler.asm.mlir.formats.assembly_format import format_trailer, parse_trailer
from passlens.compiler.asm.mlir.formats.operation_state import OperationState
from passlens.compiler.asm.mlir.literals import format_constant_value
from passlens.compiler.asm.mlir.op_parser import OPERATION, Parser
from passlens.compiler.asm.mlir.printer import Printer
from passlens.compiler.asm.mlir.types import parse_types
from passlens.compiler.asm.scanner import Scanner
from passlens.compiler.dialects import HLO, STABLEHLO
from passlens.compiler.ir import TOKEN, Op, Region, TensorType
from passlens.compiler.ir.types import get_dtype, pack_types
from passlens.compiler.ops import DEFINITIONS, MLIR_DEFINITIONS, Dialect, get_label
from passlens.compiler.ops.combiners import get_combiner_kind
from passlens.compiler.ops.constraints import require_same_type
from passlens.compiler.ops.op_queries import get_stored_type

dialect = Dialect()
dialect.terminators.add_entry("return", "return", "func.return", "stablehlo.return", "mhlo.return")
dialect.type_parsers.add_entry(lambda text: TOKEN, "!stablehlo.token", "!mhlo.token")

_FORMAT = re.compile(r"e(\d{1,4})m(\d{1,4})")
_RANGE = re.compile(r"(-?\d{1,19})\s*:\s*(-?\d{1,19})(?:\s*:\s*(-?\d{1,19}))?")
_LABELS = re.compile(r"\[[^\]]*\]\s*x\s*\[[^\]]*\]\s*->\s*\[[^\]]*\]")
_WINDOW = {
    "stride": "strides",
    "pad": "padding",
    "lhs_dilate": "lhs_dilation",
    "rhs_dilate": "rhs_dilation",
    "reverse": "reversal",
}
_CONVOLUTION = {attr.name: attr for attr in HLO.definitions["convolution"].attrs}
(_DIMENSIONS,) = HLO.definitions["reduce"].attrs
_SCAN_DIMENSION = STABLEHLO.definitions["scan"].attrs[0]

dialect.result_hints.add_entry(lambda op: "cst" if get_dtype(op.type) and op.dtype.is_inexact else "c", "constant")
dialect.parameter_hints.add_entry("iterArg", "while")


def _check_constant(parser: Parser, state: OperationState) -> None:
    if "value" in state.raw:
        with parser.locate_errors(parser.end):
            state.attrs["value"], type = parse_typed_value(Scanner(state.raw.pop("value"), angles=True))
            require_same_type(type, get_stored_type(pack_types(state.results)), "value and the result")


dialect.generic_adapters.add_entry(_check_constant, "constant")


@dialect.parsers.register_handler("constant")
def parse_constant(parser: Parser, state: OperationState) -> None:
    """Parse the attributes and typed value of a constant into `state`."""
    if parser.starts_with("("):
        # A quantized constant's value has the storage type, so the result type is written separately.
        parser.parse_generic(state)
        _check_constant(parser, state)
        return
    parser.parse_attr_dict(state)
    state.attrs["value"], type = parse_typed_value(parser)
    if get_stored_type(type) != type:
        raise parser.create_error(f"a quantized constant's value must have its storage type, not {type}")
    state.results = [type]


@dialect.printers.register_handler("constant")
def format_constant(printer: Printer, op: Op) -> str:
    """Return the attributes and typed value of the constant `op`."""
    stored = get_stored_type(op.type)
    value = format_constant_value(op.attrs["value"], stored)
    typed = value if value in ("true", "false") else f"{value} : {printer.format_type(stored)}"
    if stored != op.type:
        return f"(){format_dictionary(sorted([('value', typed), *op.extra]))} : {printer.format_signature(op)}"
    return f"{printer.format_attr_dict(op, ['value'])} {typed}"


@dialect.parsers.register_handler("slice")
def _parse_slice(parser: Parser, state: OperationState) -> None:
    state.operands = [parser.parse_operand()]
    parser.expect_tokens("[")
    ranges = parser.parse_list(lambda: parser.expect_pattern(_RANGE, "a range, such as 0:4").groups("1"), "]")
    for index, name in enumerate(("starts", "limits", "strides")):
        state.attrs[name] = tuple(int(bounds[index]) for bounds in ranges)
    parse_trailer(parser, state)


@dialect.printers.register_handler("slice")
def _format_slice(printer: Printer, op: Op) -> str:
    ranges = ", ".join(f"{a}:{b}" + f":{step}" * (step != 1) for a, b, step in zip(*op.attrs.values()))
    return f" {printer.format_values(op.operands)} [{ranges}]{format_trailer(printer, op, elided=frozenset(op.attrs))}"


@dialect.parsers.register_handler("reduce-precision")
def _parse_reduce_precision(parser: Parser, state: OperationState) -> None:
    state.operands = [parser.parse_operand()]
    parser.expect_tokens(",", "format", "=")
    bits = parser.expect_pattern(_FORMAT, "a format, such as e5m10")
    state.attrs = {"exponent_bits": int(bits[1]), "mantissa_bits": int(bits[2])}
    parse_trailer(parser, state, "same")


@dialect.printers.register_handler("reduce-precision")
def _format_reduce_precision(printer: Printer, op: Op) -> str:
    bits = "e{}m{}".format(*op.attrs.values())
    trailer = format_trailer(printer, op, "same", frozenset(op.attrs))
    return f" {printer.format_values(op.operands)}, format = {bits}{trailer}"


@dialect.parsers.register_handler("convolution")
def _parse_convolution(parser: Parser, state: OperationState) -> None:
    def parse_window_field() -> None:
        match = parser.expect_pattern(OPERATION, "a window's field, such as stride")
        if match[0] not in _WINDOW:
            raise parser.create_error(f"a window has only {', '.join(_WINDOW)}, not {match[0]}", match.start())
        parser.expect_tokens("=")
        state.attrs[_WINDOW[match[0]]] = parser.parse_short_attr(_CONVOLUTION[_WINDOW[match[0]]])

    parser.expect_tokens("(")
    state.operands = parser.parse_list(parser.parse_operand, ")")
    parser.expect_tokens("dim_numbers", "=")
    labels = parser.expect_pattern(_LABELS, "dimension labels, such as [b, 0, f]x[0, i, o]->[b, 0, f]")
    with parser.locate_errors(labels.start()):
        state.attrs["labels"] = decode_attr(_CONVOLUTION["labels"], labels[0])
    parser.expect_tokens(",", "window", "=", "{")
    parser.parse_list(parse_window_field, "}")
    parse_trailer(parser, state)


@dialect.printers.register_handler("convolution")
def _format_convolution(printer: Printer, op: Op) -> str:
    def format_attr(name: str) -> str:
        return format_short_attr(_CONVOLUTION[name], op.attrs[name])

    window = ", ".join(f"{key} = {format_attr(name)}" for key, name in _WINDOW.items() if op.attrs[name])
    trailer = format_trailer(printer, op, elided=frozenset({"labels", *_WINDOW.values()}))
    return (
        f"({printer.format_values(op.operands)}) dim_numbers = {format_attr('labels')}, window = {{{window}}}{trailer}"
    )


def _build_reducer(parser: Parser, kind: str, scalar: TensorType) -> Region:
    params = tuple(parser.declare_param(side, scalar).op for side in ("lhs", "rhs"))
    op = Op("", kind, scalar, tuple(param.name for param in params))
    op = Op(parser.namer.generate_name(get_label(op)), kind, scalar, op.operands)
    parser.positions[op.name] = parser.end
    return Region(params, (op,), (op.name,), (scalar,))


@dialect.parsers.register_handler("reduce")
def _parse_reduce(parser: Parser, state: OperationState) -> None:
    pairs: list[tuple[str, str]] = []
    while not pairs or parser.accept_token(","):
        parser.expect_tokens("(")
        x = parser.parse_operand()
        parser.expect_tokens("init", ":")
        pairs.append((x, parser.parse_operand()))
        parser.expect_tokens(")")
    state.operands = [name for side in zip(*pairs) for name in side]
    applied = parser.expect_pattern(OPERATION, "an operation") if parser.accept_token("applies") else None
    parser.expect_tokens("across", "dimensions", "=")
    state.attrs["dimensions"] = parser.parse_short_attr(_DIMENSIONS)
    parse_trailer(parser, state)
    if applied:
        definition, scalar = MLIR_DEFINITIONS.get(applied[0]), parser.types[pairs[0][1]]
        if definition is None or definition.attrs or not isinstance(scalar, TensorType):
            raise parser.create_error(f"a reduction of {scalar} cannot apply {applied[0]}", applied.start())
        state.regions = [_build_reducer(parser, definition.kind, scalar)]
        return
    parser.expect_tokens("reducer")
    params = []
    while parser.accept_token("("):
        params.append(parser.parse_list(parser.parse_param, ")"))
    state.regions = [parser.parse_region([param for side in zip(*params) for param in side])]


@dialect.printers.register_handler("reduce")
def _format_reduce(printer: Printer, op: Op) -> str:
    count, region = len(op.operands) // 2, op.regions[0]
    pairs = ", ".join(
        f"({printer.format_value(x)} init: {printer.format_value(i)})" for x, i in zip(op.operands, op.operands[count:])
    )
    across = (
        f"across dimensions = {list(op.attrs['dimensions'])}{format_trailer(printer, op, elided=frozenset(op.attrs))}"
    )
    definition = DEFINITIONS.get(get_combiner_kind(region) or "")
    if (
        definition
        and not definition.attrs
        and not region.ops[0].extra
        and region.type == printer.get_type(op.operands[1])
    ):
        return f"{pairs} applies {printer.get_op_name(definition)} {across}"
    body = printer.format_region(region, op)
    params = " ".join(
        f"({printer.format_param(a)}, {printer.format_param(b)})" for a, b in zip(region.params, region.params[count:])
    )
    return f"{pairs} {across}\n{printer.indent} reducer{params} {body}"


def parse_assignments(parser: Parser) -> list[tuple[str, str]]:
    """Parse `(%name = %value, ...)`, and return pairs of the source name and the value."""

    def parse_assignment() -> tuple[str, str]:
        source_name = parser.parse_value_name()
        parser.expect_tokens("=")
        return source_name, parser.parse_operand()

    parser.expect_tokens("(")
    return parser.parse_list(parse_assignment, ")")


def format_assignments(printer: Printer, params: tuple[Op, ...], values: tuple[str, ...]) -> str:
    """Return `%param = %value` for each of `params` and `values`, separated by commas."""
    return ", ".join(f"{printer.format_value(p.name)} = {printer.format_value(v)}" for p, v in zip(params, values))


@dialect.parsers.register_handler("while")
def _parse_while(parser: Parser, state: OperationState) -> None:
    assignments = parse_assignments(parser)
    state.operands = [value for _, value in assignments]
    state.operand_types = state.results = parse_types(parser) if parser.accept_token(":") else []
    parser.parse_attr_dict(state, "attributes")
    for keyword in ("cond", "do"):
        parser.expect_tokens(keyword)
        params = [parser.declare_param(source_name, type) for (source_name, _), type in zip(assignments, state.results)]
        state.regions.append(parser.parse_region(params))


@dialect.printers.register_handler("while")
def _format_while(printer: Printer, op: Op) -> str | None:
    types = [printer.get_type(name) for name in op.operands]
    # The custom form shares parameter names between both regions, so it would lose the body's names.
    if printer.keep_names or pack_types(types) != op.type:
        return None
    condition, body = (printer.format_region(region, op) for region in op.regions)
    head = f"({format_assignments(printer, op.regions[0].params, op.operands)})"
    head += f"{f' : {printer.format_types(types)}' * bool(types)}{printer.format_attr_dict(op, keyword='attributes')}"
    return f"{head}\n{printer.indent} cond {condition} do {body}"


@dialect.parsers.register_handler("scan")
def _parse_scan(parser: Parser, state: OperationState) -> None:
    parser.expect_tokens("(")
    inputs = parser.parse_list(parser.parse_operand, ")")
    parser.expect_tokens("inits", "(")
    inits = parser.parse_list(parser.parse_operand, ")")
    parser.expect_tokens("dimension", "=")
    state.operands = inputs + inits
    state.attrs = {"dimension": parser.parse_short_attr(_SCAN_DIMENSION), "num_carries": len(inits)}
    parser.parse_attr_dict(state, "attributes")
    state.regions = [parser.parse_region()]
    parse_trailer(parser, state)


def _count_carries(parser: Parser, state: OperationState) -> None:
    with parser.locate_errors(parser.end):
        _, state.attrs["num_carries"] = decode_attr(_DIMENSIONS, state.raw.pop("operandSegmentSizes", "[0, 0]"))
    state.raw.pop("resultSegmentSizes", None)


dialect.generic_adapters.add_entry(_count_carries, "scan")


@dialect.printers.register_handler("scan")
def _format_scan(printer: Printer, op: Op) -> str:
    count = len(op.operands) - op.attrs["num_carries"]
    head = f"({printer.format_values(op.operands[:count])}) inits ({printer.format_values(op.operands[count:])})"
    head += f" dimension={op.attrs['dimension']}{printer.format_attr_dict(op, ['dimension'], 'attributes')}"
    return f"{head} {printer.format_region(op.regions[0], op, with_label=True)} : {printer.format_signature(op)}"
