"""Assembly formats of `scf`."""

import re

from passlens.compiler.asm.mlir.formats.operation_state import OperationState
from passlens.compiler.asm.mlir.formats.value_parser import Param
from passlens.compiler.asm.mlir.op_parser import Parser
from passlens.compiler.asm.mlir.printer import Printer
from passlens.compiler.asm.mlir.types import parse_result_types, parse_type, parse_types
from passlens.compiler.dialects.mlir.loops.scf import BOUNDS, SCOPES
from passlens.compiler.dialects.mlir.view_shapes import INDEX_TYPE
from passlens.compiler.ir import Op, Region
from passlens.compiler.ir.types import unpack_type
from passlens.compiler.ops import Dialect

from .common import INTEGER, drop_segments, format_mixed_list, parse_mixed_list, parse_typed_operands, pop_integers
from .stablehlo import format_assignments, parse_assignments

dialect = Dialect()
dialect.add_terminators("scf.yield", "scf.condition", "scf.reduce.return")

_ONE_VALUE = re.compile(r"\(%[^ ,:]+\)")
EMPTY_REGION = Region((), (), (), (), terminator="")


def parse_iter_args(parser: Parser, state: OperationState, keyword: str) -> list[Param]:
    """Parse an optional `keyword(%name = %value, ...) -> (types)` into `state`, and return the block arguments."""
    if not parser.accept_token(keyword):
        return []
    start, iter_args = parser.pos, parse_assignments(parser)
    parser.expect_tokens("->")
    state.results = parse_result_types(parser)
    if len(iter_args) != len(state.results):
        raise parser.create_error(f"there are {len(iter_args)} values but {len(state.results)} types", start)
    state.operands += [value for _, value in iter_args]
    return [parser.declare_param(source_name, type) for (source_name, _), type in zip(iter_args, state.results)]


def parse_induction_vars(parser: Parser) -> list[Param]:
    """Parse `(%i, %j)`, and return an index parameter for each name."""
    parser.expect_tokens("(")
    return [parser.declare_param(name, INDEX_TYPE) for name in parser.parse_list(parser.parse_value_name, ")")]


def _format_iter_args(printer: Printer, op: Op, keyword: str) -> str:
    types = unpack_type(op.type)
    iter_args = (
        format_assignments(printer, op.regions[0].params[-len(types) :], op.operands[-len(types) :]) if types else ""
    )
    return f" {keyword}({iter_args}) -> ({printer.format_types(types)})" if types else ""


@dialect.parsers.register_handler("scf.for")
def _parse_for(parser: Parser, state: OperationState) -> None:
    induction_var = parser.parse_value_name()
    for word in ("=", "to", "step"):
        parser.expect_tokens(word)
        state.operands.append(parser.parse_operand())
    iter_args = parse_iter_args(parser, state, "iter_args")
    type = parse_type(parser) if parser.accept_token(":") else INDEX_TYPE
    state.regions = [parser.parse_region([parser.declare_param(induction_var, type), *iter_args])]
    parser.parse_attr_dict(state)


@dialect.printers.register_handler("scf.for")
def _format_for(printer: Printer, op: Op) -> str:
    body, induction_var = printer.format_region(op.regions[0], op, elide_terminator=True), op.regions[0].params[0]
    bounds = " {} = {} to {} step {}".format(*map(printer.format_value, (induction_var.name, *op.operands[:3])))
    type = "" if induction_var.type == INDEX_TYPE else f"  : {printer.format_type(induction_var.type)}"
    return f"{bounds}{_format_iter_args(printer, op, 'iter_args')}{type} {body}{printer.format_attr_dict(op)}"


@dialect.parsers.register_handler("scf.if")
def _parse_if(parser: Parser, state: OperationState) -> None:
    state.operands = [parser.parse_operand()]
    parse_branches(parser, state)


def parse_branches(parser: Parser, state: OperationState) -> None:
    """Parse the result types, the `then` region and the optional `else` region of a conditional into `state`."""
    state.results = parse_result_types(parser) if parser.accept_token("->") else []
    state.regions = [parser.parse_region(), parser.parse_region() if parser.accept_token("else") else EMPTY_REGION]
    parser.parse_attr_dict(state)


@dialect.printers.register_handler("scf.if")
def _format_if(printer: Printer, op: Op) -> str:
    then, otherwise = (printer.format_region(region, op, elide_terminator=True) for region in op.regions)
    types = f" -> ({printer.format_types(unpack_type(op.type))})" if unpack_type(op.type) else ""
    else_clause = f" else {otherwise}" if op.regions[1].ops or op.regions[1].results else ""
    return f" {printer.format_values(op.operands)}{types} {then}{else_clause}{printer.format_attr_dict(op)}"


@dialect.parsers.register_handler("scf.while")
def _parse_while(parser: Parser, state: OperationState) -> None:
    iter_args = parse_assignments(parser) if parser.starts_with("(") else []
    state.operands = [value for _, value in iter_args]
    parser.expect_tokens(":")
    parser.parse_signature(state)
    params = [parser.declare_param(name, parser.types[value]) for name, value in iter_args]
    state.regions = [parser.parse_region(params)]
    parser.expect_tokens("do")
    state.regions.append(parser.parse_region())
    parser.parse_attr_dict(state, "attributes")


@dialect.printers.register_handler("scf.while")
def _format_while(printer: Printer, op: Op) -> str:
    before = printer.format_region(op.regions[0], op)
    iter_args = f" ({format_assignments(printer, op.regions[0].params, op.operands)})" if op.operands else ""
    after = printer.format_region(op.regions[1], op, with_label=True)
    attributes = printer.format_attr_dict(op, keyword="attributes")
    return f"{iter_args} : {printer.format_signature(op)} {before} do {after}{attributes}"


@dialect.parsers.register_handler("scf.forall")
def _parse_forall(parser: Parser, state: OperationState) -> None:
    induction_vars = parse_induction_vars(parser)
    if parser.accept_token("in"):
        rank = len(induction_vars)
        state.attrs = dict(zip(BOUNDS, ((0,) * rank, parse_mixed_list(parser, state, "()"), (1,) * rank)))
    else:
        for name, word in zip(BOUNDS, ("=", "to", "step")):
            parser.expect_tokens(word)
            state.attrs[name] = parse_mixed_list(parser, state, "()")
    state.regions = [parser.parse_region([*induction_vars, *parse_iter_args(parser, state, "shared_outs")])]
    parser.parse_attr_dict(state)


@dialect.printers.register_handler("scf.forall")
def _format_forall(printer: Printer, op: Op) -> str:
    body, operands = printer.format_region(op.regions[0], op), iter(op.operands)
    lower, upper, steps = (format_mixed_list(printer, op.attrs[name], operands) for name in BOUNDS)
    is_normalized = set(op.attrs["lower"]) <= {0} and set(op.attrs["steps"]) <= {1}
    bounds = f"in ({upper})" if is_normalized else f"= ({lower}) to ({upper}) step ({steps})"
    induction_vars = printer.format_values(param.name for param in op.regions[0].params[: len(op.attrs["upper"])])
    shared_outs = _format_iter_args(printer, op, "shared_outs")
    return f" ({induction_vars}) {bounds}{shared_outs} {body}{printer.format_attr_dict(op)}"


def _adapt_generic_forall(parser: Parser, state: OperationState) -> None:
    drop_segments(parser, state)
    keys = ("staticLowerBound", "staticUpperBound", "staticStep")
    state.attrs |= {name: pop_integers(parser, state, key) for name, key in zip(BOUNDS, keys)}


dialect.generic_adapters.add_entry(_adapt_generic_forall, "scf.forall")


@dialect.parsers.register_handler("scf.forall.in_parallel")
def _parse_in_parallel(parser: Parser, state: OperationState) -> None:
    state.regions = [parser.parse_region()]


@dialect.printers.register_handler("scf.forall.in_parallel")
def _format_in_parallel(printer: Printer, op: Op) -> str:
    return f" {printer.format_region(op.regions[0], op)}"


@dialect.register_verbatim_parser("scf.parallel")
def _parse_parallel(parser: Parser, state: OperationState) -> None:
    induction_vars = parse_induction_vars(parser)
    for word in ("=", "to", "step", "init"):
        if word != "init" or parser.starts_with(word):
            parser.expect_tokens(word, "(")
            state.operands += parser.parse_list(parser.parse_operand, ")")
    _parse_results(parser, state)
    state.regions = [parser.parse_region(induction_vars)]
    parser.parse_attr_dict(state)


dialect.generic_adapters.add_entry(drop_segments, "scf.parallel")


def _parse_results(parser: Parser, state: OperationState) -> None:
    if parser.accept_token("->"):
        state.results = parse_result_types(parser) if parser.starts_with("(") else parse_types(parser)


@dialect.register_verbatim_parser("scf.reduce")
def _parse_reduce(parser: Parser, state: OperationState) -> None:
    if parser.starts_with("(") and _ONE_VALUE.match(parser.text, parser.pos):  # before LLVM 18
        parser.expect_tokens("(")
        state.operands = [parser.parse_operand()]
        parser.expect_tokens(")", ":")
        parse_type(parser)
    elif parser.starts_with("("):
        parse_typed_operands(parser, state)
    while len(state.regions) < len(state.operands):
        parser.accept_token(",")
        state.regions.append(parser.parse_region())


@dialect.register_verbatim_parser(*SCOPES)
def _parse_scope(parser: Parser, state: OperationState) -> None:
    _parse_results(parser, state)
    parser.accept_token("no_inline")
    state.regions = [parser.parse_region()]
    parser.parse_attr_dict(state)


@dialect.register_verbatim_parser("scf.index_switch")
def _parse_index_switch(parser: Parser, state: OperationState) -> None:
    state.operands, cases = [parser.parse_operand()], []
    parser.parse_attr_dict(state)
    _parse_results(parser, state)
    while parser.accept_token("case"):
        cases.append(int(parser.expect_pattern(INTEGER, "a case's value")[0]))
        state.regions.append(parser.parse_region())
    parser.expect_tokens("default")
    state.regions.append(parser.parse_region())
    state.attrs["cases"] = tuple(cases)
