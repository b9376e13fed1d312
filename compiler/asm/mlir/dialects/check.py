"""Assembly formats of StableHLO's `check` dialect."""

from passlens.compiler.asm.mlir.attributes import parse_typed_value
from passlens.compiler.asm.mlir.formats.operation_state import OperationState
from passlens.compiler.asm.mlir.literals import format_constant_value
from passlens.compiler.asm.mlir.op_parser import Parser
from passlens.compiler.asm.mlir.printer import Printer
from passlens.compiler.asm.mlir.types import parse_type
from passlens.compiler.dialects import STABLEHLO
from passlens.compiler.ir import Op
from passlens.compiler.ops import Dialect

from .common import format_colon, format_operand_type

dialect = Dialect()

_BINARY_CHECKS = ("check.expect_eq", "check.expect_almost_eq")
_CONSTANT_CHECKS = tuple(f"{kind}_const" for kind in _BINARY_CHECKS)
(_TOLERANCE,) = STABLEHLO.definitions["check.expect_almost_eq"].attrs


def _parse_options(parser: Parser, state: OperationState) -> None:
    if "almost" in state.name and parser.accept_token(","):
        parser.expect_tokens("tolerance", "=")
        state.attrs["tolerance"] = parser.parse_short_attr(_TOLERANCE)
    parser.parse_attr_dict(state)


@dialect.parsers.register_handler(*_BINARY_CHECKS)
def _parse_check(parser: Parser, state: OperationState) -> None:
    state.operands = parser.parse_operands()
    _parse_options(parser, state)
    parser.expect_tokens(":")
    state.operand_types = [parse_type(parser)] * 2
    parser.parse_attr_dict(state)


@dialect.printers.register_handler(*_BINARY_CHECKS)
def _format_check(printer: Printer, op: Op) -> str:
    return f" {printer.format_values(op.operands)}{format_colon(printer, op)}{format_operand_type(printer, op, 0)}"


@dialect.parsers.register_handler(*_CONSTANT_CHECKS)
def _parse_constant_check(parser: Parser, state: OperationState) -> None:
    state.operands = [parser.parse_operand()]
    parser.expect_tokens(",")
    state.attrs["value"], type = parse_typed_value(parser)
    state.operand_types = [type]
    _parse_options(parser, state)


@dialect.printers.register_handler(*_CONSTANT_CHECKS)
def _format_constant_check(printer: Printer, op: Op) -> str:
    type = printer.get_type(op.operands[0])
    value = f"{format_constant_value(op.attrs['value'], type)} : {printer.format_type(type)}"
    return f" {printer.format_values(op.operands)}, {value}{printer.format_attr_dict(op, ['value'])}"
