"""Parses `func.func`, and function-like operations of other dialects, such as `gpu.func` and `llvm.func`."""

import re
from dataclasses import replace
from typing import Any

from passlens.compiler.asm.scanner import Scanner
from passlens.compiler.dialects.mlir.symbol_table import ForeignFunction
from passlens.compiler.ir import Function, Region, Type
from passlens.compiler.ir.nodes import Verbatim
from passlens.compiler.ir.types import pack_types, types_match

from .attributes import SYMBOL, parse_dictionary, parse_symbol
from .formats.operation_state import OperationState
from .formats.value_parser import Param
from .op_parser import Parser
from .types import parse_function_type, parse_type

_START = re.compile(r'("?)((?:\w+\.)*func)\1(?![\w.])')
_QUALIFIERS = re.compile(r"(?:[a-z_]+\s+)*(?=@)")
_KEYWORD = re.compile(r"(?!attributes|loc\b)[a-z_]+\b(?:\([^()\n]*\))?")
_COUNT = re.compile(r"\d{1,4}")


def parse_function(parser: Parser) -> Function | None:
    """Parse the function at the cursor of `parser`, or return None if none starts there."""
    match, container = _START.match(parser.text, parser.pos), parser.container
    op_name = match and ("func.func" if match[2] == "func" else match[2])
    if not match or not op_name or op_name in parser.opaque_kinds or container is None:
        return None
    parser.advance_to(match.end())
    parser.current_kind, parser.container = op_name, None
    function, traits = (_parse_generic_function if match[1] else _parse_custom_function)(parser, op_name == "func.func")
    parser.current_kind, parser.container = "", container
    if op_name == "func.func" and not container:
        return function
    fields = {**vars(function), **traits, "name": container + function.name}
    return ForeignFunction(**fields, op_name=op_name, container=container)


def _parse_param(parser: Parser) -> Param:
    if parser.starts_with("%"):
        return parser.parse_param()
    type = parse_type(parser)
    return parser.declare_param("arg", type, "", parse_dictionary(parser) if parser.starts_with("{") else None)


def _parse_result(parser: Parser) -> tuple[Type, Verbatim]:
    return parse_type(parser), tuple(parse_dictionary(parser).items()) if parser.starts_with("{") else ()


def _parse_custom_function(parser: Parser, is_func_dialect: bool) -> tuple[Function, dict[str, Any]]:
    start, qualifiers = parser.pos, parser.accept_pattern(_QUALIFIERS)
    name = parse_symbol(parser.expect_pattern(SYMBOL, "the function's name, such as @main")[0])
    parser.expect_tokens("(")
    params = parser.parse_list(lambda: _parse_param(parser), ")")
    results: list[tuple[Type, Verbatim]] = []
    if parser.accept_token("->"):
        is_list = parser.accept_token("(")
        results = parser.parse_list(lambda: _parse_result(parser), ")") if is_list else [(parse_type(parser), ())]
    traits: dict[str, Any] = {"keywords": ""}
    for keyword, trait in () if is_func_dialect else (("workgroup", "shared"), ("private", "private")):
        if parser.accept_token(keyword):
            parser.expect_tokens("(")
            memory = parser.parse_list(parser.parse_param, ")")
            params, traits[trait] = params + memory, len(memory)
    while not is_func_dialect and not parser.on_new_line and (word := parser.accept_pattern(_KEYWORD)):
        traits["keywords"] += f" {word[0]}"
    state = OperationState("func.func", None)
    parser.parse_attr_dict(state, "attributes")
    has_body = parser.starts_with("{") and not parser.starts_with("{-#")
    body = parser.parse_region(params) if has_body else Region(tuple(op for _, op in params), (), (), ())
    body = _apply_result_types(parser, body, [type for type, _ in results], name, has_body, start)
    visibility = " ".join(qualifiers[0].split()) if qualifiers else ""
    extras = tuple(extra for _, extra in results)
    return Function(name, body, visibility, not has_body, (*state.raw.items(),), extras), traits


def _parse_dictionaries(text: str) -> list[dict[str, str]]:
    scanner = Scanner(text or "[]", angles=True)
    scanner.expect_tokens("[")
    return scanner.parse_list(lambda: parse_dictionary(scanner), "]")


def _parse_generic_function(parser: Parser, is_func_dialect: bool) -> tuple[Function, dict[str, Any]]:
    start, state = parser.pos, OperationState("func.func", None)
    parser.parse_generic(state)
    if len(state.regions) != 1 or not {"sym_name", "function_type"} <= state.raw.keys():
        raise parser.create_error("a function needs a sym_name, a function_type and one region", start)
    name, body = parse_symbol(state.raw.pop("sym_name")), state.regions[0]
    with parser.locate_errors(start):
        if is_func_dialect or state.raw["function_type"].startswith("("):
            operands, results = parse_function_type(Scanner(state.raw.pop("function_type"), angles=True))
        else:
            operands, results = [param.type for param in body.params], list(body.result_types)
        arguments, result_extra = (_parse_dictionaries(state.raw.pop(key, "")) for key in ("arg_attrs", "res_attrs"))
    has_body = bool(body.ops or body.terminator)
    params = body.params if has_body else tuple(parser.declare_param("arg", type).op for type in operands)
    annotated = tuple(replace(op, extra=tuple(extra.items())) for op, extra in zip(params, arguments))
    body = replace(body, params=annotated + params[len(annotated) :])
    body = _apply_result_types(parser, body, results, name, has_body, start)
    visibility = parse_symbol(state.raw.pop("sym_visibility", ""))
    extras = tuple(tuple(extra.items()) for extra in result_extra)
    count = None if is_func_dialect else _COUNT.match(state.raw.pop("workgroup_attributions", "0"))
    traits = {"shared": int(count[0]), "private": len(params) - len(operands) - int(count[0])} if count else {}
    return Function(name, body, visibility, not has_body, tuple(state.raw.items()), extras), traits


def _apply_result_types(
    parser: Parser, body: Region, results: list[Type], name: str, has_body: bool, start: int
) -> Region:
    if has_body and (len(results) != len(body.results) or not types_match(pack_types(results), body.type)):
        raise parser.create_error(
            f"@{name} is declared to return {pack_types(results)}, but returns {body.type}", start
        )
    return replace(body, result_types=tuple(results), name=name)
