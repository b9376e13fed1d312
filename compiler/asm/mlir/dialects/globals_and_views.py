"""Assembly formats of globals, less common allocations and views, and `gpu.launch_func`."""

import re
from functools import lru_cache

from passlens.compiler.asm.mlir.attributes import SYMBOL, parse_symbol
from passlens.compiler.asm.mlir.formats.assembly_format import parse_trailer
from passlens.compiler.asm.mlir.formats.operation_state import OperationState
from passlens.compiler.asm.mlir.literals import parse_constant_value
from passlens.compiler.asm.mlir.op_parser import Parser
from passlens.compiler.asm.mlir.types import parse_type, parse_types
from passlens.compiler.asm.scanner import STRING
from passlens.compiler.dialects.mlir.gpu.ops import LAUNCH_SIZE_COUNT
from passlens.compiler.dialects.mlir.memory.atomics import ATOMIC_KINDS
from passlens.compiler.dialects.mlir.view_shapes import INDEX_TYPE
from passlens.compiler.ir import Elided, Literal, MemRefType, ScalarType, TensorType, Type
from passlens.compiler.ir.dtypes import PRED
from passlens.compiler.ops import Dialect

from .common import (
    INTEGER,
    WORD,
    drop_segments,
    parse_colon,
    parse_indices,
    parse_operand_type,
    parse_typed_operands,
    pop_segments,
)

dialect = Dialect()

_GLOBAL = re.compile(
    rf'memref\.global\b([^@\n]*)({SYMBOL.pattern})[^=\n]*(?:= *(\w+<[^>\n]*>|uninitialized))?|"memref\.global"(.*)'
)
_INITIAL_VALUE = re.compile(r"initial_value(?: = (\w+<[^>\n]*>))?")
_SYM_NAME = re.compile(rf"sym_name = ({STRING})")
_KERNEL = re.compile(rf"({SYMBOL.pattern})::({SYMBOL.pattern})")


@lru_cache(maxsize=1)
def _find_globals(text: str) -> dict[str, tuple[bool, str]]:
    """Map each global in `text` to (is constant, text of the initial value). A definition may follow its uses."""
    definitions = {}
    for match in _GLOBAL.finditer(text):
        if match[2]:
            definitions[parse_symbol(match[2])] = "constant" in match[1], match[3] or ""
        elif name := _SYM_NAME.search(match[4]):
            value = _INITIAL_VALUE.search(match[4])
            is_constant = bool(re.search(r"[{ ]constant,", match[4]))
            definitions[parse_symbol(name[1])] = is_constant, (value[1] or "uninitialized") if value else ""
    return definitions


def _bind_global(parser: Parser, state: OperationState) -> None:
    name = parse_symbol(state.raw.get("name", ""))
    if name not in _find_globals(parser.text) or len(state.results) != 1:
        raise parser.create_error(f"there is no global @{name}", parser.end - 1)
    (state.attrs["is_constant"], text), type = _find_globals(parser.text)[name], state.results[0]
    with parser.locate_errors(parser.end - 1):
        if not isinstance(type, MemRefType) or not text:
            state.attrs["value"] = Elided(text)
        elif text == "uninitialized":
            state.attrs["value"] = Literal(0, type.dtype)
        else:
            state.attrs["value"] = parse_constant_value(text, TensorType(type.dtype, type.shape))


@dialect.register_verbatim_parser("memref.get_global")
def _parse_get_global(parser: Parser, state: OperationState) -> None:
    state.raw["name"] = parser.expect_pattern(SYMBOL, "the global's name")[0]
    parser.expect_tokens(":")
    state.results = [parse_type(parser)]
    parser.parse_attr_dict(state)
    _bind_global(parser, state)


def _parse_cast_types(parser: Parser, state: OperationState) -> None:
    parse_colon(parser, state)
    parse_operand_type(parser, state, 0)
    parser.expect_tokens("to")
    state.results = [parse_type(parser)]


def _parse_parenthesized(parser: Parser, state: OperationState) -> None:
    if parser.accept_token("("):
        state.operands += parser.parse_list(parser.parse_operand, ")")


@dialect.register_verbatim_parser("memref.view", "memref.realloc", "memref.transpose")
def _parse_view(parser: Parser, state: OperationState) -> None:
    state.operands = [parser.parse_operand()]
    if state.name == "memref.transpose":
        state.attrs["permutation"] = parser.scan_until(":{")
    while parser.starts_with("["):
        parse_indices(parser, state)
    _parse_parenthesized(parser, state)
    _parse_cast_types(parser, state)


@dialect.register_verbatim_parser("tensor.reshape", "memref.reshape")
def _parse_reshape(parser: Parser, state: OperationState) -> None:
    state.operands = [parser.parse_operand()]
    _parse_parenthesized(parser, state)
    parse_trailer(parser, state)


@dialect.register_verbatim_parser("tensor.rank", "memref.rank", "memref.tensor_store", "memref.assume_alignment")
def _parse_single_type_op(parser: Parser, state: OperationState) -> None:
    state.operands = [parser.parse_operand(), *(parser.parse_operands() if parser.accept_token(",") else ())]
    if state.name == "memref.assume_alignment":
        state.attrs["alignment"] = int(parser.expect_pattern(INTEGER, "the alignment")[0])
    parse_colon(parser, state)
    type = parse_operand_type(parser, state, -1)
    state.results = [INDEX_TYPE if state.name.endswith("rank") else type][: state.result_count]


@dialect.register_verbatim_parser("memref.extract_strided_metadata", "memref.extract_aligned_pointer_as_index")
def _parse_metadata(parser: Parser, state: OperationState) -> None:
    state.operands = [parser.parse_operand()]
    parser.expect_tokens(":")
    parse_operand_type(parser, state, 0)
    parser.expect_tokens("->")
    state.results = parse_types(parser)
    parser.parse_attr_dict(state)


@dialect.register_verbatim_parser("memref.atomic_rmw")
def _parse_atomic(parser: Parser, state: OperationState) -> None:
    state.attrs["kind"] = parser.expect_pattern(WORD, "a kind of update, such as addf")[0]
    state.operands = parser.parse_operands()
    parse_indices(parser, state)
    parse_colon(parser, state)
    parser.parse_signature(state)
    state.operand_types = None


def _adapt_generic_atomic(parser: Parser, state: OperationState) -> None:
    """Decode `kind` only for the enum values that are stable across LLVM releases."""
    if state.raw.get("kind") in ("0 : i64", "1 : i64"):
        state.attrs["kind"] = ATOMIC_KINDS[int(state.raw.pop("kind")[0])]


@dialect.register_verbatim_parser("bufferization.to_memref")
def _parse_to_memref(parser: Parser, state: OperationState) -> None:
    state.operands = [parser.parse_operand()]
    parser.accept_token("read_only")
    parse_colon(parser, state)
    state.results = [parse_type(parser)]
    if parser.accept_token("to"):
        state.results = [parse_type(parser)]


@dialect.register_verbatim_parser("bufferization.alloc_tensor", "gpu.alloc")
def _parse_allocation(parser: Parser, state: OperationState) -> None:
    parser.accept_token("host_shared")
    _parse_parenthesized(parser, state)
    if parser.accept_token("copy"):
        state.attrs["copies"] = True
        _parse_parenthesized(parser, state)
    parse_colon(parser, state)
    state.results = [parse_type(parser)]


def _adapt_generic_alloc_tensor(parser: Parser, state: OperationState) -> None:
    state.attrs["copies"] = any(pop_segments(parser, state)[1:2])


@dialect.register_verbatim_parser("bufferization.dealloc")
def _parse_dealloc(parser: Parser, state: OperationState) -> None:
    if parser.starts_with("("):
        parse_typed_operands(parser, state)
        parser.expect_tokens("if")
        _parse_parenthesized(parser, state)
    state.results = [ScalarType(PRED)] * (parse_typed_operands(parser, state) if parser.accept_token("retain") else 0)
    state.operand_types = None
    parser.parse_attr_dict(state)


def _resolve_kernel(parser: Parser, state: OperationState, text: str) -> None:
    match = _KERNEL.match(text)
    if match is None:
        raise parser.create_error("expected a kernel, such as @kernels::@add")
    state.attrs["callees"] = (f"{parser.prefix}{parse_symbol(match[1])}::{parse_symbol(match[2])}",)


@dialect.register_verbatim_parser("gpu.launch_func")
def _parse_launch(parser: Parser, state: OperationState) -> None:
    _resolve_kernel(parser, state, parser.expect_pattern(_KERNEL, "a kernel, such as @kernels::@add")[0])
    for keyword in ("blocks", "threads"):
        parser.expect_tokens(keyword, "in")
        _parse_parenthesized(parser, state)
    if parser.accept_token(":"):
        parse_type(parser)
    if parser.accept_token("args"):
        parser.expect_tokens("(")
        parser.parse_list(lambda: _parse_argument(parser, state), ")")
    parser.parse_attr_dict(state)


def _parse_argument(parser: Parser, state: OperationState) -> Type:
    state.operands.append(parser.parse_operand())
    parser.expect_tokens(":")
    return parse_operand_type(parser, state, -1)


def _adapt_generic_launch(parser: Parser, state: OperationState) -> None:
    _resolve_kernel(parser, state, state.raw.pop("kernel", ""))
    segments = pop_segments(parser, state)
    if (
        segments[: LAUNCH_SIZE_COUNT + 1] != (0, *[1] * LAUNCH_SIZE_COUNT)
        or len(state.operands) - LAUNCH_SIZE_COUNT not in segments[LAUNCH_SIZE_COUNT + 1 :]
    ):
        raise parser.create_error("async tokens, clusters and dynamic shared memory are not supported", parser.end - 1)


dialect.generic_adapters.add_entry(drop_segments, "gpu.alloc", "bufferization.dealloc")
dialect.generic_adapters.add_entry(_bind_global, "memref.get_global")
dialect.generic_adapters.add_entry(_adapt_generic_atomic, "memref.atomic_rmw")
dialect.generic_adapters.add_entry(_adapt_generic_alloc_tensor, "bufferization.alloc_tensor")
dialect.generic_adapters.add_entry(_adapt_generic_launch, "gpu.launch_func")
