"""Assembly formats of `arith` and `math` that a template cannot express."""

import re

from passlens.compiler.asm.mlir.formats.assembly_format import format_trailer
from passlens.compiler.asm.mlir.formats.operation_state import OperationState
from passlens.compiler.asm.mlir.op_parser import Parser
from passlens.compiler.asm.mlir.printer import Printer
from passlens.compiler.asm.mlir.types import parse_types
from passlens.compiler.dialects import ARITH
from passlens.compiler.dialects.mlir.arith import EXTENDED, FLAGS, FLOAT_TESTS, PREDICATES, with_dtype
from passlens.compiler.ir import Literal, Op, OpaqueType, ScalarType, TensorType, Type
from passlens.compiler.ir.dtypes import INDEX, PRED
from passlens.compiler.ops import Dialect

from .common import INTEGER, WORD, format_colon, format_operand_type, parse_colon, parse_indices, parse_operand_type
from .stablehlo import format_constant, parse_constant

dialect = Dialect()

dialect.parsers.register_handler("arith.constant")(parse_constant)
dialect.printers.register_handler("arith.constant")(format_constant)


def _get_constant_hint(op: Op) -> str:
    value = op.attrs["value"]
    if not isinstance(op.type, ScalarType) or not isinstance(value, Literal) or op.dtype.is_inexact:
        return "cst"
    if op.dtype is PRED:
        return str(value.array.item()).lower()
    return f"c{value.array.item()}" + ("" if op.dtype is INDEX else f"_{op.dtype.mlir}")


dialect.result_hints.add_entry(_get_constant_hint, "arith.constant")


def _adapt_generic_form(parser: Parser, state: OperationState) -> None:
    for key, name in (("fastmath", "fastmath"), ("overflowFlags", "overflow")):
        _, bracket, flags = state.raw.pop(key, "").partition("<")
        if bracket and flags != "none>":
            state.attrs[name] = bracket + flags
    names, number = PREDICATES.get(state.name, ()), INTEGER.match(state.raw.get("predicate", ""))
    if number and 0 <= int(number[0]) < len(names):
        del state.raw["predicate"]
        state.attrs["predicate"] = names[int(number[0])]


dialect.generic_adapters.add_entry(_adapt_generic_form, *(kind for kind in ARITH.definitions if kind != "ub.poison"))


@dialect.parsers.register_handler(*PREDICATES)
def _parse_comparison(parser: Parser, state: OperationState) -> None:
    state.attrs["predicate"] = parser.expect_pattern(WORD, "a predicate, such as eq")[0]
    parser.expect_tokens(",")
    state.operands = [parser.parse_operand()]
    parser.expect_tokens(",")
    state.operands.append(parser.parse_operand())
    if parser.accept_token("fastmath"):
        state.attrs["fastmath"] = parser.parse_short_attr(FLAGS["float"])
    parse_colon(parser, state)
    type = parse_operand_type(parser, state, 0)
    state.results = [_get_boolean_type(type)]


def _get_boolean_type(type: Type) -> Type:
    if isinstance(type, ScalarType | TensorType):
        return with_dtype(type, PRED)
    return OpaqueType(re.sub(r"(?<=[<x])(?:index|[a-wyz]\w*)>$", "i1>", str(type)))


@dialect.printers.register_handler(*PREDICATES)
def _format_comparison(printer: Printer, op: Op) -> str:
    flags = f" fastmath{op.attrs['fastmath']}" if op.attrs.get("fastmath") else ""
    head = f" {op.attrs['predicate']}, {printer.format_values(op.operands)}{flags}"
    return head + format_colon(printer, op) + format_operand_type(printer, op, 0)


@dialect.printers.register_handler("arith.select")
def _format_select(printer: Printer, op: Op) -> str:
    style = "result" if printer.get_type(op.operands[0]) == ScalarType(PRED) else "select"
    return f" {printer.format_values(op.operands)}{format_trailer(printer, op, style)}"


@dialect.register_verbatim_parser("math.fpowi", "math.clampf", *FLOAT_TESTS, *EXTENDED)
def _parse_math_op(parser: Parser, state: OperationState) -> None:
    state.operands = parser.parse_operands()
    if parser.accept_token("to"):
        parse_indices(parser, state)
    if parser.accept_token("fastmath"):
        state.attrs["fastmath"] = parser.parse_short_attr(FLAGS["float"])
    parse_colon(parser, state)
    types = parse_types(parser)
    state.results = (types * 2)[:2] if state.name in EXTENDED else types[:1]
    if state.name in FLOAT_TESTS:
        state.results = [_get_boolean_type(types[0])]


def _adapt_generic_poison(parser: Parser, state: OperationState) -> None:
    state.raw.pop("value", None)


dialect.generic_adapters.add_entry(_adapt_generic_poison, "ub.poison")
