"""Assembly formats of `cf`."""

from passlens.compiler.asm.mlir.formats.operation_state import OperationState
from passlens.compiler.asm.mlir.op_parser import Parser
from passlens.compiler.asm.mlir.types import parse_type
from passlens.compiler.dialects.mlir.loops.cf import BRANCHES
from passlens.compiler.ops import Dialect

from .common import INTEGER, parse_typed_operands, pop_integers, pop_segments

dialect = Dialect()


def _parse_successor(parser: Parser, state: OperationState) -> None:
    successor = parser.parse_successor()
    count = parse_typed_operands(parser, state) if parser.starts_with("(") else 0
    for name, entry in (("successors", successor), ("counts", count)):
        state.attrs[name] = (*state.attrs.get(name, ()), entry)


@dialect.register_verbatim_parser("cf.br", "cf.cond_br")
def _parse_branch(parser: Parser, state: OperationState) -> None:
    if state.name.endswith(".cond_br"):
        state.operands = [parser.parse_operand()]
        if parser.accept_token("weights"):
            parser.scan_brackets()
        parser.expect_tokens(",")
        _parse_successor(parser, state)
        parser.expect_tokens(",")
    _parse_successor(parser, state)
    parser.parse_attr_dict(state)


@dialect.register_verbatim_parser("cf.switch")
def _parse_switch(parser: Parser, state: OperationState) -> None:
    state.operands = [parser.parse_operand()]
    parser.expect_tokens(":")
    parse_type(parser)
    is_llvm = state.name == "llvm.switch"
    parser.expect_tokens(*((",",) if is_llvm else (",", "[", "default", ":")))
    _parse_successor(parser, state)
    while parser.accept_token(",") or (is_llvm and parser.accept_token("[") and not parser.starts_with("]")):
        state.attrs["cases"] = (*state.attrs.get("cases", ()), int(parser.expect_pattern(INTEGER, "a case's value")[0]))
        parser.expect_tokens(":")
        _parse_successor(parser, state)
    parser.expect_tokens("]")
    parser.parse_attr_dict(state)


def _adapt_generic_form(parser: Parser, state: OperationState) -> None:
    counts = (len(state.operands),) if state.name.endswith(".br") else pop_segments(parser, state)[1:]
    if state.name.endswith(".switch"):
        counts = (*counts[:1], *pop_integers(parser, state, "case_operand_segments"))
        if "case_values" in state.raw:
            state.raw["case_values"] = state.raw["case_values"].replace("vector<", "tensor<")
            state.attrs["cases"] = pop_integers(parser, state, "case_values")
    state.attrs["counts"] = counts


dialect.generic_adapters.add_entry(_adapt_generic_form, *BRANCHES)
