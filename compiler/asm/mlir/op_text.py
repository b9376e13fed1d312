"""Reads the custom forms that consist of operands, keywords, one list, an attribute dictionary and types."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from passlens.compiler.asm.scanner import STRING, Scanner
from passlens.compiler.errors import InputError
from passlens.compiler.ir import Type

from .attributes import parse_dictionary
from .formats.operation_state import OperationState
from .formats.unregistered_ops import parse_unregistered_op
from .op_parser import VARIANT, Parser
from .types import parse_type

_TOKEN = re.compile(rf"{STRING}|->|[(\[{{<>}}\]):]")
_SEPARATOR = re.compile(r"->|[(),]|(?:to|from|into)\b")
_TRAILING_KEYWORD = re.compile(r"[a-z]+ <\w+>")
_LIST = re.compile(r"\[([^\[\]]*)\]")
_CONSTANT_LIST = re.compile(r"\[(?:(?:-?\d{1,18}|true|false)(?:, *)?)*\]")
_ENUM = re.compile(r"#vector\.\w+<(\w+)>")


class OpText(NamedTuple):
    head: str
    """The text other than the types and the attribute dictionary."""
    types: list[Type]
    """Every type after the colon, in order."""


def _parse_entry(text: str) -> int | None:
    return None if text.startswith("%") else int(text == "true" if text.isalpha() else text)


def parse_position(head: str) -> tuple[int | None, ...]:
    """Return the entries of the last bracketed list in `head`, with None for each SSA value."""
    entries = ["", *_LIST.findall(head)][-1].split(",")
    return tuple(_parse_entry(entry.strip()) for entry in entries if entry.strip())


def _decode_value(text: str) -> Any:
    if _CONSTANT_LIST.fullmatch(text):
        return parse_position(text)
    return match[1] if (match := _ENUM.fullmatch(text)) else text


def move_declared_attrs(state: OperationState) -> None:
    """Decode the entries of `state.raw` that the definition declares into `state.attrs`."""
    for attr in state.definition.attrs if state.definition else ():
        if attr.name in state.raw and attr.mlir is None:
            state.attrs[attr.name] = _decode_value(state.raw.pop(attr.name))


def keep_as_variant(parser: Parser, state: OperationState) -> None:
    """Turn the operation in `state` into an unregistered one, which is preserved but not executed."""
    state.name, state.definition = state.name + VARIANT, None


def _split_text(text: str, state: OperationState) -> OpText:
    depth, start, head_end, dictionary = 0, 0, len(text), ""
    for match in _TOKEN.finditer(text):
        token = match[0]
        if token == ":" and not depth:
            head_end = match.start()
            break
        start = start if depth else match.start()
        depth += (token in "([{<") - (token in ")]}>")
        if token == "}" and not depth:
            dictionary = text[start : match.end()]
    if dictionary:
        state.raw |= parse_dictionary(Scanner(dictionary, angles=True))
    scanner, types = Scanner(text[head_end + 1 :], angles=True), []
    head = text[:head_end].replace(dictionary, "")
    while not scanner.at_end:
        if scanner.starts_with("{"):
            state.raw |= parse_dictionary(scanner)
        elif keyword := scanner.accept_pattern(_TRAILING_KEYWORD):
            head += keyword[0]
        elif not scanner.accept_pattern(_SEPARATOR):
            types.append(parse_type(scanner))
    return OpText(head.strip(), types)


def create_text_parser(
    interpret: Callable[[Parser, OperationState, OpText], list[Type]],
) -> Callable[[Parser, OperationState], None]:
    """Return a parser that calls `interpret` to set an operation's attributes and return its result types.

    If that raises InputError, LookupError or ValueError, the operation is kept as a variant.
    """

    def parse_op(parser: Parser, state: OperationState) -> None:
        start = parser.end
        parse_unregistered_op(parser, state, parser.parse_unregistered_region)
        try:
            results = interpret(parser, state, _split_text(parser.text[start : parser.end], state))
        except (InputError, LookupError, ValueError):
            state.attrs, state.raw = {}, {}
            keep_as_variant(parser, state)
        else:
            state.results = results
            move_declared_attrs(state)

    return parse_op
