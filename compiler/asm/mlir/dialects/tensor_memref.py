"""Assembly formats of `tensor`, `memref` and `bufferization`, which share most of their syntax."""

import re

from passlens.compiler.asm.mlir.formats.assembly_format import format_trailer, parse_trailer
from passlens.compiler.asm.mlir.formats.operation_state import OperationState
from passlens.compiler.asm.mlir.op_parser import Parser
from passlens.compiler.asm.mlir.printer import Printer
from passlens.compiler.asm.mlir.types import parse_type
from passlens.compiler.asm.numbers import parse_integers
from passlens.compiler.dialects.mlir.memory.bufferization import IN_TENSOR
from passlens.compiler.dialects.mlir.view_shapes import INDEX_TYPE, SLICE_ATTRS
from passlens.compiler.ir import MemRefType, Op, TensorType
from passlens.compiler.ops import DEFINITIONS, Dialect

from .common import (
    drop_segments,
    format_colon,
    format_mixed_list,
    format_operand_type,
    get_element_type,
    parse_colon,
    parse_indices,
    parse_mixed_list,
    parse_operand_type,
    pop_integers,
)

dialect = Dialect()
dialect.add_terminators("tensor.yield", "memref.alloca_scope.return")

_COLLAPSES = ("tensor.collapse_shape", "memref.collapse_shape")
_EXPANDS = ("tensor.expand_shape", "memref.expand_shape")
_EXTRACTS = ("tensor.extract_slice", "memref.subview")
_INSERTS = ("tensor.insert_slice", "tensor.parallel_insert_slice")
_SLICE_LISTS = [attr.name for attr in SLICE_ATTRS]
_HINTS = {
    "tensor.collapse_shape": "collapsed",
    "tensor.expand_shape": "expanded",
    "tensor.extract": "extracted",
    "tensor.extract_slice": "extracted_slice",
    "tensor.insert": "inserted",
    "tensor.insert_slice": "inserted_slice",
    **{f"tensor.{name}": name for name in ("dim", "cast", "from_elements", "splat")},
    **{f"memref.{name}": name for name in ("dim", "cast", "alloc", "alloca", "subview", "reinterpret_cast")},
    **{f"memref.{name}": name for name in ("collapse_shape", "expand_shape")},
}
dialect.result_hints.add_entry(lambda op: _HINTS[op.kind], *_HINTS)
dialect.generic_adapters.add_entry(drop_segments, "memref.alloc", "memref.alloca")


def _parse_pair(parser: Parser, state: OperationState, *separators: str) -> None:
    state.operands = [parser.parse_operand()]
    parser.expect_tokens(*separators)
    state.operands.append(parser.parse_operand())


def _parse_conversion(parser: Parser, state: OperationState, keyword: str) -> None:
    """Parse `: source_type keyword result_type` into `state`."""
    parse_colon(parser, state)
    parse_operand_type(parser, state, 0)
    parser.expect_tokens(keyword)
    state.results = [parse_type(parser)]


def _format_conversion(printer: Printer, op: Op, keyword: str) -> str:
    types = f"{format_operand_type(printer, op, 0)} {keyword} {printer.format_type(op.type)}"
    return format_colon(printer, op, list(op.attrs)) + types


@dialect.parsers.register_handler("tensor.dim", "memref.dim")
def _parse_dim(parser: Parser, state: OperationState) -> None:
    _parse_pair(parser, state, ",")
    parse_colon(parser, state)
    parse_operand_type(parser, state, 0)
    state.results = [INDEX_TYPE]


@dialect.printers.register_handler("tensor.dim", "memref.dim")
def _format_dim(printer: Printer, op: Op) -> str:
    return f" {printer.format_values(op.operands)}{format_colon(printer, op)}{format_operand_type(printer, op, 0)}"


@dialect.parsers.register_handler("tensor.extract", "memref.load", "tensor.splat")
def _parse_load(parser: Parser, state: OperationState) -> None:
    state.operands = [parser.parse_operand()]
    if state.name != "tensor.splat" or parser.starts_with("["):
        parse_indices(parser, state)
    parse_colon(parser, state)
    if state.name == "tensor.splat":
        state.results = [parse_type(parser)]
    else:
        state.results = [get_element_type(parse_operand_type(parser, state, 0))]


@dialect.printers.register_handler("tensor.extract", "memref.load", "tensor.splat")
def _format_load(printer: Printer, op: Op) -> str:
    is_splat = op.kind == "tensor.splat"
    indices = "" if is_splat and len(op.operands) == 1 else f"[{printer.format_values(op.operands[1:])}]"
    type = printer.format_type(op.type) if is_splat else format_operand_type(printer, op, 0)
    return f" {printer.format_value(op.operands[0])}{indices}{format_colon(printer, op)}{type}"


@dialect.parsers.register_handler("tensor.insert", "memref.store")
def _parse_store(parser: Parser, state: OperationState) -> None:
    is_tensor = state.name == "tensor.insert"
    _parse_pair(parser, state, "into" if is_tensor else ",")
    parse_indices(parser, state)
    parse_colon(parser, state)
    state.results = [parse_operand_type(parser, state, 1)][:is_tensor]


@dialect.printers.register_handler("tensor.insert", "memref.store")
def _format_store(printer: Printer, op: Op) -> str:
    pair = (" into " if op.kind == "tensor.insert" else ", ").join(map(printer.format_value, op.operands[:2]))
    indices = printer.format_values(op.operands[2:])
    return f" {pair}[{indices}]{format_colon(printer, op)}{format_operand_type(printer, op, 1)}"


def _parse_reassociation(parser: Parser, text: str, position: int) -> tuple[tuple[int, ...], ...]:
    with parser.locate_errors(position):
        return tuple(map(parse_integers, re.findall(r"\[([^\[\]]*)\]", re.sub(r":\s*i64", "", text[1:-1]))))


@dialect.parsers.register_handler(*_COLLAPSES, *_EXPANDS)
def _parse_reshape(parser: Parser, state: OperationState) -> None:
    state.operands = [parser.parse_operand()]
    start = parser.pos
    if not parser.starts_with("["):
        raise parser.create_error("expected groups of dimensions, such as [[0, 1], [2]]")
    state.attrs["groups"] = _parse_reassociation(parser, parser.scan_brackets(), start)
    if state.name in _EXPANDS and parser.accept_token("output_shape"):
        state.attrs["output_shape"] = parse_mixed_list(parser, state)
    _parse_conversion(parser, state, "into")


@dialect.printers.register_handler(*_COLLAPSES, *_EXPANDS)
def _format_reshape(printer: Printer, op: Op) -> str:
    shape = op.attrs.get("output_shape")
    sizes = "" if shape is None else f" output_shape [{format_mixed_list(printer, shape, iter(op.operands[1:]))}]"
    groups = [list(group) for group in op.attrs["groups"]]
    return f" {printer.format_value(op.operands[0])} {groups}{sizes}{_format_conversion(printer, op, 'into')}"


def _adapt_generic_reshape(parser: Parser, state: OperationState) -> None:
    state.attrs["groups"] = _parse_reassociation(parser, state.raw.pop("reassociation", ""), parser.end - 1)
    if "static_output_shape" in state.raw:
        state.attrs["output_shape"] = pop_integers(parser, state, "static_output_shape")


def _adapt_generic_slice(parser: Parser, state: OperationState) -> None:
    drop_segments(parser, state)
    state.attrs |= {name: pop_integers(parser, state, f"static_{name}") for name in _SLICE_LISTS}


dialect.generic_adapters.add_entry(_adapt_generic_reshape, *_COLLAPSES, *_EXPANDS)
dialect.generic_adapters.add_entry(_adapt_generic_slice, *_EXTRACTS, *_INSERTS, "memref.reinterpret_cast")


def _format_slice_lists(printer: Printer, op: Op, first: int) -> list[str]:
    operands = iter(op.operands[first:])
    return [f"[{format_mixed_list(printer, op.attrs[name], operands)}]" for name in _SLICE_LISTS]


@dialect.parsers.register_handler(*_EXTRACTS)
def _parse_extract_slice(parser: Parser, state: OperationState) -> None:
    state.operands = [parser.parse_operand()]
    state.attrs |= {name: parse_mixed_list(parser, state) for name in _SLICE_LISTS}
    _parse_conversion(parser, state, "to")


@dialect.printers.register_handler(*_EXTRACTS)
def _format_extract_slice(printer: Printer, op: Op) -> str:
    lists = " ".join(_format_slice_lists(printer, op, 1))
    return f" {printer.format_value(op.operands[0])}{lists}{_format_conversion(printer, op, 'to')}"


@dialect.parsers.register_handler(*_INSERTS)
def _parse_insert_slice(parser: Parser, state: OperationState) -> None:
    _parse_pair(parser, state, "into")
    state.attrs |= {name: parse_mixed_list(parser, state) for name in _SLICE_LISTS}
    parse_colon(parser, state)
    parse_operand_type(parser, state, 0)
    parser.expect_tokens("into")
    state.results = [parse_operand_type(parser, state, 1)][: state.name == "tensor.insert_slice"]


@dialect.printers.register_handler(*_INSERTS)
def _format_insert_slice(printer: Printer, op: Op) -> str:
    head = " into ".join(map(printer.format_value, op.operands[:2])) + " ".join(_format_slice_lists(printer, op, 2))
    types = f"{format_operand_type(printer, op, 0)} into {format_operand_type(printer, op, 1)}"
    return f" {head}{format_colon(printer, op)}{types}"


@dialect.parsers.register_handler("memref.reinterpret_cast")
def _parse_reinterpret_cast(parser: Parser, state: OperationState) -> None:
    state.operands = [parser.parse_operand()]
    for name, tokens in zip(_SLICE_LISTS, (("to", "offset"), (",", "sizes"), (",", "strides"))):
        parser.expect_tokens(*tokens, ":")
        state.attrs[name] = parse_mixed_list(parser, state)
    _parse_conversion(parser, state, "to")


@dialect.printers.register_handler("memref.reinterpret_cast")
def _format_reinterpret_cast(printer: Printer, op: Op) -> str:
    lists = "offset: {}, sizes: {}, strides: {}".format(*_format_slice_lists(printer, op, 1))
    return f" {printer.format_value(op.operands[0])} to {lists}{_format_conversion(printer, op, 'to')}"


@dialect.parsers.register_handler("memref.copy")
def _parse_copy(parser: Parser, state: OperationState) -> None:
    _parse_pair(parser, state, ",")
    parse_colon(parser, state)
    parse_operand_type(parser, state, 0)
    parser.expect_tokens("to")
    parse_operand_type(parser, state, 1)


@dialect.printers.register_handler("memref.copy")
def _format_copy(printer: Printer, op: Op) -> str:
    types = f"{format_operand_type(printer, op, 0)} to {format_operand_type(printer, op, 1)}"
    return f" {printer.format_values(op.operands)}{format_colon(printer, op)}{types}"


@dialect.parsers.register_handler("bufferization.materialize_in_destination")
def _parse_materialize(parser: Parser, state: OperationState) -> None:
    state.operands = [parser.parse_operand()]
    parser.expect_tokens("in")
    parser.accept_token("restrict")
    parser.accept_token("writable")
    state.operands.append(parser.parse_operand())
    parse_trailer(parser, state)
    _adapt_generic_materialize(parser, state)


def _adapt_generic_materialize(parser: Parser, state: OperationState) -> None:
    state.raw = {key: value for key, value in state.raw.items() if key not in ("restrict", "writable")}
    if state.results:
        state.definition = DEFINITIONS[IN_TENSOR]


dialect.generic_adapters.add_entry(_adapt_generic_materialize, "bufferization.materialize_in_destination")
dialect.verbatim_kinds.add_entry(True, IN_TENSOR)


@dialect.printers.register_handler("bufferization.materialize_in_destination")
def _format_materialize(printer: Printer, op: Op) -> str:
    return f" {' in writable '.join(map(printer.format_value, op.operands))}{format_trailer(printer, op)}"


@dialect.parsers.register_handler("bufferization.to_tensor", "bufferization.to_buffer")
def _parse_buffer_conversion(parser: Parser, state: OperationState) -> None:
    assert state.definition is not None
    state.operands = [parser.parse_operand()]
    state.attrs |= {attr.name: True for attr in state.definition.attrs if parser.accept_token(attr.name)}
    parse_colon(parser, state)
    type = parse_operand_type(parser, state, 0)
    if state.name == "bufferization.to_buffer" or parser.starts_with_tokens(["to"]):
        parser.expect_tokens("to")
        state.results = [parse_type(parser)]
    else:
        state.results = [TensorType(type.dtype, type.shape) if isinstance(type, MemRefType) else type]


@dialect.printers.register_handler("bufferization.to_tensor", "bufferization.to_buffer")
def _format_buffer_conversion(printer: Printer, op: Op) -> str:
    flags = "".join(f" {name}" for name, is_set in op.attrs.items() if is_set)
    return f" {printer.format_values(op.operands)}{flags}{_format_conversion(printer, op, 'to')}"
