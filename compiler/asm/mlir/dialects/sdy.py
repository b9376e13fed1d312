"""Assembly format of Shardy's manual computation, and the short forms of its attributes."""

import re

from passlens.compiler.asm.mlir.formats.assembly_format import format_trailer, parse_trailer
from passlens.compiler.asm.mlir.formats.operation_state import OperationState
from passlens.compiler.asm.mlir.op_parser import Parser
from passlens.compiler.asm.mlir.printer import Printer
from passlens.compiler.ir import Op
from passlens.compiler.ops import Dialect

dialect = Dialect()
dialect.terminators.add_entry("return", "sdy.return")

_MANUAL = "sdy.manual_computation"
_LISTS = ("in_shardings", "out_shardings", "manual_axes")
_FULL = re.compile(r"#sdy\.sharding_per_value<(.*)>|#sdy<manual_axes(.*)>|#sdy\.sharding(<.*>)", re.DOTALL)


def _shorten_attrs(parser: Parser, state: OperationState) -> None:
    state.raw |= {
        key: "".join(match.groups(""))
        for key, text in state.raw.items()
        if "." not in key and (match := _FULL.fullmatch(text))
    }


dialect.generic_adapters.add_entry(_shorten_attrs, _MANUAL, "sdy.sharding_constraint", "sdy.reshard")


@dialect.parsers.register_handler(_MANUAL)
def _parse_manual_computation(parser: Parser, state: OperationState) -> None:
    parser.expect_tokens("(")
    state.operands = parser.parse_list(parser.parse_operand, ")")
    for name in _LISTS:
        parser.expect_tokens(name, "=")
        if not parser.starts_with(("[", "{")):
            raise parser.create_error(f"expected a list for {name}")
        state.attrs[name] = parser.scan_brackets()
    parser.expect_tokens("(")
    state.regions = [parser.parse_region(parser.parse_list(parser.parse_param, ")"))]
    parse_trailer(parser, state)


@dialect.printers.register_handler(_MANUAL)
def _format_manual_computation(printer: Printer, op: Op) -> str:
    body = printer.format_region(op.regions[0], op)
    lists = " ".join(f"{name}={op.attrs[name]}" for name in _LISTS)
    params = ", ".join(map(printer.format_param, op.regions[0].params))
    trailer = format_trailer(printer, op, elided=frozenset(_LISTS))
    return f"({printer.format_values(op.operands)}) {lists} ({params}) {body}{trailer}"
