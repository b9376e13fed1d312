"""Syntax that several dialects share."""

import re
from collections.abc import Iterator, Sequence

from passlens.compiler.asm.mlir.attributes import decode_attr
from passlens.compiler.asm.mlir.formats.operation_state import OperationState
from passlens.compiler.asm.mlir.op_parser import Parser
from passlens.compiler.asm.mlir.printer import Printer
from passlens.compiler.asm.mlir.types import parse_type
from passlens.compiler.dialects.mlir.view_shapes import Mixed
from passlens.compiler.ir import MemRefType, Op, ScalarType, TensorType, Type
from passlens.compiler.ir.types import VectorMemRefType
from passlens.compiler.ops import Attr

INTEGER = re.compile(r"-?\d{1,19}")
WORD = re.compile(r"[a-z]\w*")
_INTEGERS = Attr("", "ints")
_DYNAMIC = -(1 << 63)


def parse_mixed_list(parser: Parser, state: OperationState, brackets: str = "[]") -> Mixed:
    """Parse a list of integers and SSA values in `brackets`. Each value becomes None and an operand of `state`."""

    def parse_entry() -> int | None:
        if not parser.starts_with("%"):
            return int(parser.expect_pattern(INTEGER, "a number or a value")[0])
        state.operands.append(parser.parse_operand())
        return None

    parser.expect_tokens(brackets[0])
    return tuple(parser.parse_list(parse_entry, brackets[1]))


def format_mixed_list(printer: Printer, mixed: Mixed, operands: Iterator[str]) -> str:
    """Return the entries of `mixed` separated by commas, with the next of `operands` for each None."""
    return ", ".join(printer.format_value(next(operands)) if entry is None else str(entry) for entry in mixed)


def pop_integers(parser: Parser, state: OperationState, key: str) -> Mixed:
    """Remove the integer list `key` from `state.raw` and return it, with None for each dynamic entry."""
    with parser.locate_errors(parser.end - 1):
        if key not in state.raw:
            raise ValueError(f"{state.name} needs the attribute '{key}'")
        return tuple(None if entry == _DYNAMIC else entry for entry in decode_attr(_INTEGERS, state.raw.pop(key)))


def drop_segments(parser: Parser, state: OperationState) -> None:
    """Remove the operand segment sizes from `state.raw`, because the other attributes imply them."""
    for key in ("operandSegmentSizes", "operand_segment_sizes"):
        state.raw.pop(key, None)


def parse_indices(parser: Parser, state: OperationState) -> None:
    """Parse `[%i, %j]` and append the values to `state.operands`."""
    parser.expect_tokens("[")
    state.operands += parser.parse_list(parser.parse_operand, "]")


def parse_operand_type(parser: Parser, state: OperationState, index: int) -> Type:
    """Parse a type, record it in `state` as the declared type of operand `index`, and return it."""
    type = parse_type(parser)
    declared = state.operand_types or []
    state.operand_types = declared + [parser.types[name] for name in state.operands[len(declared) :]]
    state.operand_types[index] = type
    return type


def parse_colon(parser: Parser, state: OperationState) -> None:
    """Parse the optional attribute dictionary into `state`, and the colon after it."""
    parser.parse_attr_dict(state)
    parser.expect_tokens(":")


def format_colon(printer: Printer, op: Op, elided: Sequence[str] = ()) -> str:
    """Return the attribute dictionary of `op` without the `elided` attributes, followed by a colon."""
    return f"{printer.format_attr_dict(op, elided)} : "


def format_operand_type(printer: Printer, op: Op, index: int) -> str:
    """Return the text of the type of operand `index` of `op`."""
    return printer.format_type(printer.get_type(op.operands[index]))


def pop_segments(parser: Parser, state: OperationState) -> Mixed:
    """Remove the operand segment sizes from `state.raw` and return them."""
    key = "operand_segment_sizes" if "operand_segment_sizes" in state.raw else "operandSegmentSizes"
    return pop_integers(parser, state, key)


def parse_typed_operands(parser: Parser, state: OperationState) -> int:
    """Parse `(%a, %b : type, type)`, append the values to `state.operands`, and return their count."""
    parser.expect_tokens("(")
    first = len(state.operands)
    state.operands += parser.parse_operands()
    for index in range(first, len(state.operands)):
        parser.expect_tokens("," if index > first else ":")
        parse_operand_type(parser, state, index)
    parser.expect_tokens(")")
    return len(state.operands) - first


def get_element_type(type: Type) -> Type:
    """Return the element type of a tensor or memref `type`, or any other type unchanged."""
    if isinstance(type, VectorMemRefType):
        return type.vector_type
    return ScalarType(type.dtype) if isinstance(type, TensorType | MemRefType) else type
