"""Parses the values and regions of unregistered operations in custom form, and preserves the rest verbatim."""

import re
from collections.abc import Callable

from passlens.compiler.asm.mlir.attributes import SYMBOL, parse_symbol
from passlens.compiler.asm.mlir.types import parse_result_types, parse_type, parse_types
from passlens.compiler.asm.scanner import STRING, Scanner
from passlens.compiler.errors import InputError
from passlens.compiler.ir import OpaqueType, Region, ScalarType, Type
from passlens.compiler.ir.dtypes import PRED

from .operation_state import OperationState
from .value_parser import Param, ValueParser
from .verbatim import Placeholder

_TOKEN = re.compile(rf"{STRING}|//[^\n]*|%([\w.$\-]+)(?:#(\d{{1,9}}))?|\^(?=[\w.$\-])|[()\[\]{{}}\n]| loc\(|\Z")
_REGION = re.compile(
    r"\{\s*(?:\^|%[^=\n{}]*=)"  # `{%size}` is a list of operands, not a region
    rf'|\{{[ \t]*(?://.*)?\n(?!\s*(?:[\w.$\-]+|{STRING}|\[[\d, ]*\])\s*[=,])|\{{\s*(?:[\w.]+ +%|"[\w.]+"\()'
)
_STATEMENT = re.compile(r'%[^=\n(){}<\[]*=|[}^#!]|\{-#|"|\w+\.\w|(?:return|call|func|module)\b|\Z')
_BEFORE_TYPES = re.compile(r"->|:|\b(?:to|into)\b")
_NAMED = re.compile(rf"[a-z_ ]*({SYMBOL.pattern})")
_SYM_NAME = re.compile(rf"sym_name = ({STRING})")
_UNKNOWN_TYPE = OpaqueType("none")
_UNBOUND_PREFIX = "own_"


def peek_symbol_name(parser: ValueParser, op_name: str) -> str:
    """Return the symbol name of the operation at the cursor, or a new name derived from `op_name`."""
    if match := _NAMED.match(parser.text, parser.pos):
        return parse_symbol(match[1])
    if parser.starts_with("("):
        start = parser.end
        lines = parser.scan_until("\n").splitlines()
        parser.advance_to(start)
        if match := _SYM_NAME.search(lines[0] + lines[-1]):
            return parse_symbol(match[1])
    return parser.namer.generate_name(op_name.rpartition(".")[2])


def parse_unregistered_op(
    parser: ValueParser, state: OperationState, parse_region: Callable[[list[Param]], Region]
) -> None:
    """Parse an unregistered operation's operands and regions into `state`, and infer its result types."""
    text, start, result_count = parser.text, parser.end, state.result_count
    position, brackets, unbound = start, list[int](), list[re.Match[str]]()
    outer_text, consumed = "", start
    while match := _TOKEN.search(text, position):
        token, position = match[0], match.end()
        if match[1]:
            if name := parser.lookup_value(match[1], match[2]):
                state.operands.append(name)
                parser.placeholders.append(Placeholder(match.start(), position, "operand", name))
            else:
                unbound.append(match)
        elif token == "^":
            parser.advance_to(match.start())
            parser.parse_successor()
            position = parser.end
        elif token == "{" and _REGION.match(text, match.start()):
            params = [_declare_param(parser, name) for name in unbound]
            parser.advance_to(match.start())
            state.regions.append(parse_region(params))
            outer_text += text[consumed : match.start()] + "{}"
            unbound, position, consumed = [], parser.end, parser.end
        elif token in ("(", "[", "{") or (brackets and token == " loc("):
            brackets.append(position - 1)
        elif brackets and token in (")", "]", "}"):
            brackets.pop()
        elif brackets and not token:
            raise parser.create_error(f"this '{text[brackets[-1]]}' is never closed", brackets[-1])
        elif not brackets and not token.startswith('"') and not _is_continued(parser, match):
            break
    assert match is not None
    parser.advance_to(start + len(text[start : match.start()].rstrip()))
    # Names that no region binds get a prefix, so that they cannot collide with the printer's numbering.
    parser.placeholders += [
        Placeholder(*name.span(), "text", f"%{_UNBOUND_PREFIX}{name[0][1:].removeprefix(_UNBOUND_PREFIX)}")
        for name in unbound
    ]
    parser.placeholders.sort(key=lambda hole: hole.start)
    state.results = _guess_results(outer_text + text[consumed : parser.end], result_count)
    if state.name.endswith("cmp") and result_count == 1 and isinstance(state.results[0], ScalarType):
        state.results = [ScalarType(PRED)]  # the printed type of a comparison is that of its operands


def _is_continued(parser: ValueParser, match: re.Match[str]) -> bool:
    if not match[0].startswith(("\n", "//")):
        return False
    parser.advance_to(match.start())
    is_incomplete = parser.text[max(match.start() - 8, 0) : match.start()].rstrip().endswith((",", ":", "->"))
    return not parser.at_end and (is_incomplete or not _STATEMENT.match(parser.text, parser.pos))


def _declare_param(parser: ValueParser, name: re.Match[str]) -> Param:
    parser.advance_to(name.end())
    param = parser.declare_param(name[1], parse_type(parser) if parser.accept_token(":") else _UNKNOWN_TYPE)
    parser.mark_type_guessed(param.op.name)
    parser.placeholders.append(Placeholder(*name.span(), "parameter", name[1]))
    return param


def _guess_results(text: str, count: int) -> list[Type]:
    """Return the last `count` types in `text`. The first typed use of a result corrects a wrong guess."""
    for match in reversed(list(_BEFORE_TYPES.finditer(text))[-8:] if count else []):
        scanner = Scanner(text[match.end() :], angles=True)
        try:
            types = parse_result_types(scanner) if scanner.starts_with("(") else parse_types(scanner)
        except InputError:
            continue
        if len(types) >= count and (scanner.at_end or scanner.starts_with(("{", "from"))):
            return types[-count:]
    return [_UNKNOWN_TYPE] * count
