"""Assembly formats of `linalg`, and of the related `tensor` operations."""

import re

from passlens.compiler.asm.mlir.formats.operation_state import OperationState
from passlens.compiler.asm.mlir.op_parser import OPERATION, Parser
from passlens.compiler.asm.mlir.types import parse_result_types, parse_type
from passlens.compiler.dialects.mlir.loops.linalg_named import NAMED_OPS
from passlens.compiler.dialects.mlir.loops.tensor_packing import PACKS, UNPACKS
from passlens.compiler.ir import TensorType
from passlens.compiler.ops import Dialect

from .common import (
    drop_segments,
    parse_colon,
    parse_mixed_list,
    parse_operand_type,
    parse_typed_operands,
    pop_integers,
    pop_segments,
)

dialect = Dialect()
dialect.add_terminators("linalg.yield")

STRUCTURED = ("linalg.generic", "linalg.softmax", *NAMED_OPS)
_INLINE_ATTR = re.compile(r"(indexing_maps|kind|dimensions|permutation|inner_dims_pos|outer_dims_perm)\s*=")
_PREFIX = re.compile(r"#[\w.]+")
_IGNORED_ATTRS = ("doc", "library_call", "__internal_linalg_transform__", "linalg.memoized_indexing_maps")
_WITH_BODY = ("linalg.map", "linalg.reduce")


def _parse_inline_attrs(parser: Parser, state: OperationState) -> None:
    """Parse `name = value` attributes outside a dictionary into `state.raw`."""
    while match := parser.accept_pattern(_INLINE_ATTR):
        parser.accept_pattern(_PREFIX)
        if not parser.starts_with(("[", "<")):
            raise parser.create_error(f"expected the {match[1]}")
        state.raw[match[1]] = parser.scan_brackets()


def _normalize_attrs(parser: Parser, state: OperationState) -> None:
    drop_segments(parser, state)
    kept = {key: value for key, value in state.raw.items() if key not in _IGNORED_ATTRS}
    state.raw = {key: value.replace(": vector<", ": tensor<") for key, value in kept.items()}


def _parse_payload(parser: Parser, state: OperationState) -> None:
    """Parse `{ arith.addf }`, the short form of a body with one operation."""
    parser.expect_tokens("{")
    state.attrs["payload"] = parser.expect_pattern(OPERATION, "an operation")[0]
    flags = OperationState("", None)
    parser.parse_attr_dict(flags)
    if flags.raw.keys() - {"fastmath", "overflowFlags"}:
        raise parser.create_error(f"expected an operation without attributes, but got {', '.join(flags.raw)}")
    parser.expect_tokens("}")


@dialect.register_verbatim_parser(*STRUCTURED)
def _parse_structured(parser: Parser, state: OperationState) -> None:
    has_body = state.name in _WITH_BODY
    if parser.accept_token("dimension"):
        state.raw["dimension"] = parser.scan_brackets()[1:-1]
    if has_body and parser.starts_with("{"):
        _parse_payload(parser, state)
    _parse_inline_attrs(parser, state)
    if parser.accept_token("<"):
        parser.parse_attr_dict(state)
        parser.expect_tokens(">")
    parser.parse_attr_dict(state)
    state.attrs["inputs"] = parse_typed_operands(parser, state) if parser.accept_token("ins") else 0
    if parser.accept_token("outs"):
        parse_typed_operands(parser, state)
    _parse_inline_attrs(parser, state)
    if state.name == "linalg.generic":
        if parser.accept_token("attrs"):
            parser.expect_tokens("=")
            parser.parse_attr_dict(OperationState("", None))  # discardable tags for later passes
        state.regions = [parser.parse_region()]
    else:
        parser.parse_attr_dict(state)
    if has_body and "payload" not in state.attrs:
        parser.expect_tokens("(")
        state.regions = [parser.parse_region(parser.parse_list(parser.parse_param, ")"))]
    outs = [parser.types[name] for name in state.operands[state.attrs["inputs"] :]]
    state.results = [type for type in outs if isinstance(type, TensorType)]
    if parser.accept_token("->"):
        state.results = parse_result_types(parser)
        while parser.accept_token(","):
            state.results.append(parse_type(parser))
    _normalize_attrs(parser, state)


def _adapt_generic_structured(parser: Parser, state: OperationState) -> None:
    if any("egment" in key for key in state.raw):
        state.attrs["inputs"] = pop_segments(parser, state)[0]
    else:
        count = len(state.operands)
        state.attrs["inputs"] = count // 2 if state.name == "linalg.reduce" else count - 1
    _normalize_attrs(parser, state)


dialect.generic_adapters.add_entry(_adapt_generic_structured, *STRUCTURED)


@dialect.register_verbatim_parser(*PACKS, *UNPACKS)
def _parse_packing(parser: Parser, state: OperationState) -> None:
    state.operands = [parser.parse_operand()]
    if parser.accept_token("padding_value"):
        parse_typed_operands(parser, state)
    _parse_inline_attrs(parser, state)
    parser.expect_tokens("inner_tiles", "=")
    state.attrs["tiles"] = parse_mixed_list(parser, state)
    parser.expect_tokens("into")
    state.operands.insert(1, parser.parse_operand())
    state.operand_types = None
    parse_colon(parser, state)
    parse_operand_type(parser, state, 0)
    parser.expect_tokens("->")
    state.results = [parse_operand_type(parser, state, 1)]


def _adapt_generic_packing(parser: Parser, state: OperationState) -> None:
    drop_segments(parser, state)
    state.attrs["tiles"] = pop_integers(parser, state, "static_inner_tiles")


dialect.generic_adapters.add_entry(_adapt_generic_packing, *PACKS, *UNPACKS)


@dialect.register_verbatim_parser("tensor.pad")
def _parse_pad(parser: Parser, state: OperationState) -> None:
    state.operands = [parser.parse_operand()]
    state.attrs["nofold"] = parser.accept_token("nofold")
    for name in ("low", "high"):
        parser.expect_tokens(name)
        state.attrs[name] = parse_mixed_list(parser, state)
    state.regions = [parser.parse_region()]
    parse_colon(parser, state)
    parse_operand_type(parser, state, 0)
    parser.expect_tokens("to")
    state.results = [parse_type(parser)]


def _adapt_generic_pad(parser: Parser, state: OperationState) -> None:
    drop_segments(parser, state)
    state.attrs |= {name: pop_integers(parser, state, f"static_{name}") for name in ("low", "high")}


dialect.generic_adapters.add_entry(_adapt_generic_pad, "tensor.pad")


@dialect.register_verbatim_parser("tensor.generate")
def _parse_generate(parser: Parser, state: OperationState) -> None:
    state.operands = parser.parse_operands()
    state.regions = [parser.parse_region()]
    parse_colon(parser, state)
    state.results = [parse_type(parser)]
