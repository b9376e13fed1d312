"""Assembly formats of `affine`. An expression over SSA values is parsed as an affine map applied to them."""

import re

from passlens.compiler.asm.mlir.formats.operation_state import OperationState
from passlens.compiler.asm.mlir.op_parser import Parser
from passlens.compiler.asm.mlir.types import parse_result_types, parse_types
from passlens.compiler.asm.numbers import parse_integers
from passlens.compiler.asm.scanner import STRING
from passlens.compiler.dialects.mlir.affine_maps import format_affine_map
from passlens.compiler.dialects.mlir.memory.atomics import ATOMIC_KINDS
from passlens.compiler.dialects.mlir.view_shapes import INDEX_TYPE
from passlens.compiler.ops import Dialect

from .common import (
    INTEGER,
    drop_segments,
    get_element_type,
    parse_colon,
    parse_mixed_list,
    parse_operand_type,
    pop_integers,
)
from .scf import parse_branches, parse_induction_vars, parse_iter_args

dialect = Dialect()
dialect.add_terminators("affine.yield")

_TOKEN = re.compile(r"\d+|floordiv|ceildiv|mod|symbol|[-+*()]")
_NAME = re.compile(r"affine_(?:map|set)")
_STRING = re.compile(STRING)


def _parse_map(parser: Parser, state: OperationState) -> str:
    """Parse `affine_map<...>(dimensions)[symbols]`, append the operands to `state`, and return the map's text."""
    text = parser.expect_pattern(_NAME, "an affine map")[0] + parser.scan_brackets()
    for opening, closing in ("()", "[]"):
        if parser.accept_token(opening):
            state.operands += parser.parse_list(parser.parse_operand, closing)
    return text


def _parse_expression(parser: Parser, values: list[str]) -> str:
    tokens, depth = [], 0
    while depth or not parser.starts_with((",", ")", "]")):
        if parser.starts_with("%"):
            tokens.append(f"d{len(values)}")
            values.append(parser.parse_operand())
        elif (token := parser.expect_pattern(_TOKEN, "an affine expression")[0]) != "symbol":
            depth += (token == "(") - (token == ")")
            tokens.append(token)
    return " ".join(tokens)


@dialect.register_verbatim_parser("affine.apply", "affine.min", "affine.max")
def _parse_apply(parser: Parser, state: OperationState) -> None:
    state.attrs["map"], state.results = _parse_map(parser, state), [INDEX_TYPE]
    parser.parse_attr_dict(state)


@dialect.register_verbatim_parser("affine.load", "affine.store")
def _parse_access(parser: Parser, state: OperationState) -> None:
    state.operands, values = parser.parse_operands(), list[str]()
    buffer = len(state.operands) - 1
    parser.expect_tokens("[")
    results = parser.parse_list(lambda: _parse_expression(parser, values), "]")
    state.attrs["map"] = format_affine_map(len(values), results)
    parse_colon(parser, state)
    type = parse_operand_type(parser, state, buffer) if state.operands else None
    state.operands, state.operand_types = state.operands + values, None
    state.results = [get_element_type(type)] if type and state.name == "affine.load" else []


def _parse_bound(parser: Parser, state: OperationState, keyword: str) -> str:
    parser.accept_token(keyword)
    if parser.starts_with("%"):
        state.operands.append(parser.parse_operand())
        return format_affine_map(1, ["d0"])
    number = parser.accept_pattern(INTEGER)
    return format_affine_map(0, [number[0]]) if number else _parse_map(parser, state)


@dialect.register_verbatim_parser("affine.for")
def _parse_for(parser: Parser, state: OperationState) -> None:
    induction_var = parser.declare_param(parser.parse_value_name(), INDEX_TYPE)
    for name, word, keyword in (("lower", "=", "max"), ("upper", "to", "min")):
        parser.expect_tokens(word)
        state.attrs[name] = _parse_bound(parser, state, keyword)
    state.attrs["step"] = int(parser.expect_pattern(INTEGER, "the step")[0]) if parser.accept_token("step") else 1
    state.regions = [parser.parse_region([induction_var, *parse_iter_args(parser, state, "iter_args")])]
    parser.parse_attr_dict(state)


def _adapt_generic_for(parser: Parser, state: OperationState) -> None:
    drop_segments(parser, state)
    state.attrs |= {name: state.raw.pop(f"{name}_bound") for name in ("lower", "upper") if f"{name}_bound" in state.raw}


@dialect.register_verbatim_parser("affine.if")
def _parse_if(parser: Parser, state: OperationState) -> None:
    state.attrs["condition"] = _parse_map(parser, state)
    parse_branches(parser, state)


def _parse_bound_groups(parser: Parser, state: OperationState, name: str, keyword: str) -> None:
    values: list[str] = []

    def parse_group() -> list[str]:
        if not parser.accept_token(keyword):
            return [_parse_expression(parser, values)]
        parser.expect_tokens("(")
        return parser.parse_list(lambda: _parse_expression(parser, values), ")")

    parser.expect_tokens("(")
    groups = parser.parse_list(parse_group, ")")
    state.attrs[name] = format_affine_map(len(values), [result for results in groups for result in results])
    state.attrs[f"{name}_groups"] = tuple(map(len, groups))
    state.operands += values


@dialect.register_verbatim_parser("affine.parallel")
def _parse_parallel(parser: Parser, state: OperationState) -> None:
    induction_vars = parse_induction_vars(parser)
    for name, word, keyword in (("lower", "=", "max"), ("upper", "to", "min")):
        parser.expect_tokens(word)
        _parse_bound_groups(parser, state, name, keyword)
    state.attrs["steps"] = (1,) * len(induction_vars)
    if parser.accept_token("step"):
        with parser.locate_errors(parser.pos):
            state.attrs["steps"] = parse_integers(parser.scan_brackets()[1:-1])
    if parser.accept_token("reduce"):
        parser.expect_tokens("(")
        state.attrs["reductions"] = tuple(
            parser.parse_list(lambda: parser.expect_pattern(_STRING, "a reduction")[0][1:-1], ")")
        )
    state.results = parse_result_types(parser) if parser.accept_token("->") else []
    state.regions = [parser.parse_region(induction_vars)]
    parser.parse_attr_dict(state)


def _adapt_generic_parallel(parser: Parser, state: OperationState) -> None:
    """Decode `reductions` only for the enum values that are stable across LLVM releases."""
    if state.raw.get("reductions") in ("[]", "[0]", "[0 : i64]", "[1]", "[1 : i64]"):
        state.attrs["reductions"] = tuple(ATOMIC_KINDS[n or 0] for n in pop_integers(parser, state, "reductions"))


@dialect.register_verbatim_parser("affine.delinearize_index", "affine.linearize_index")
def _parse_basis(parser: Parser, state: OperationState) -> None:
    if state.name == "affine.linearize_index":
        parser.accept_token("disjoint")
        parser.expect_tokens("[")
        state.operands = parser.parse_list(parser.parse_operand, "]")
    else:
        state.operands = [parser.parse_operand()]
    parser.expect_tokens("by" if state.name == "affine.linearize_index" else "into")
    state.attrs["basis"] = parse_mixed_list(parser, state, "()")
    parse_colon(parser, state)
    state.results = parse_types(parser)


def _adapt_generic_basis(parser: Parser, state: OperationState) -> None:
    drop_segments(parser, state)
    state.raw.pop("disjoint", None)
    is_static = "static_basis" in state.raw
    state.attrs["basis"] = pop_integers(parser, state, "static_basis") if is_static else (None,) * len(state.results)


dialect.generic_adapters.add_entry(_adapt_generic_for, "affine.for")
dialect.generic_adapters.add_entry(_adapt_generic_parallel, "affine.parallel")
dialect.generic_adapters.add_entry(_adapt_generic_basis, "affine.delinearize_index", "affine.linearize_index")
