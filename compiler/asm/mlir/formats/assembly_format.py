"""Parses and prints custom assembly from one template, such as `{operands}, dims = {dimensions} :function`.

`{operands}` is a list of values and `{name}` an attribute; `<<...>>` is omitted if its attributes have their default
values. The attribute dictionary follows, and the final directive selects the syntax of the types:

| Directive | Types |
|---|---|
| `:function` | `(a, b) -> r` |
| `:same` | `r` where all are equal, else as `:function` |
| `:result` | `r` |
| `:select` | `predicate, r` |
| `:pairwise` | `a, b`, which are also the result types |
| `:arrow`, `:to` | `a, b -> r` and `a to r` |
| `:operands` | `a, b`, with no result |
| `:none` | nothing |
"""

import re
from functools import cache
from typing import NamedTuple

from passlens.compiler.asm.mlir.attributes import format_short_attr
from passlens.compiler.asm.mlir.types import parse_result_types, parse_types
from passlens.compiler.ir import Op
from passlens.compiler.ir.types import unpack_type
from passlens.compiler.ops import Attr, OpDef

from .operation_state import OperationState
from .value_parser import ValueParser
from .value_printer import ValuePrinter

_TOKENS = re.compile(r"\w+|->|\S")


class _Element(NamedTuple):
    """Literal text, followed by the operands, an attribute or nothing."""

    text: str
    tokens: tuple[str, ...]
    field: Attr | str


class _Template(NamedTuple):
    groups: list[tuple[bool, list[_Element]]]
    """Pairs of (is optional, elements)."""
    types: str
    elided: frozenset[str]


@cache
def _compile_template(definition: OpDef) -> _Template:
    assert definition.syntax is not None
    body, _, types = f" {definition.syntax}".rpartition(" :")
    declared = {attr.name: attr for attr in definition.attrs}
    groups = []
    for index, group in enumerate(re.split("<<|>>", body[1:] if body.startswith(" (") else body)):
        parts = [*re.split(r"\{(\w+)\}", group), ""]
        elements = [_Element(t, tuple(_TOKENS.findall(t)), declared.get(f, f)) for t, f in zip(parts[::2], parts[1::2])]
        groups.append((index % 2 == 1, elements))
    return _Template(groups, types, frozenset(re.findall(r"\{(\w+)\}", body)))


def parse_by_template(parser: ValueParser, state: OperationState) -> None:
    """Parse an operation into `state`, following the `syntax` template of its definition."""
    assert state.definition is not None
    template = _compile_template(state.definition)
    for is_optional, elements in template.groups:
        if is_optional and not parser.starts_with_tokens(elements[0].tokens):
            continue
        for _, tokens, field in elements:
            parser.expect_tokens(*tokens)
            if isinstance(field, Attr):
                state.attrs[field.name] = parser.parse_short_attr(field)
            elif field:
                state.operands += parser.parse_operands()
    parse_trailer(parser, state, template.types)


def parse_trailer(parser: ValueParser, state: OperationState, style: str = "function") -> None:
    """Parse the attribute dictionary and the types in `style` into `state`. A function type is always accepted."""
    parser.parse_attr_dict(state)
    if style == "none" or (style in ("pairwise", "operands") and not state.operands and not parser.starts_with(":")):
        return
    parser.expect_tokens(":")
    if parser.starts_with("("):
        parser.parse_signature(state)
        return
    types = parse_types(parser)
    if parser.accept_token("->") or (style == "to" and parser.accept_token("to")):
        state.operand_types, state.results = types, parse_result_types(parser)
    elif style in ("pairwise", "operands"):
        state.operand_types, state.results = types, types if style == "pairwise" else []
    else:
        state.results = types[-1:]
        if style == "same":
            state.operand_types = types[-1:] * len(state.operands)


def format_by_template(printer: ValuePrinter, op: Op, definition: OpDef) -> str:
    """Return the text of `op` after its name, following the `syntax` template of `definition`."""
    template = _compile_template(definition)
    text = ""
    for is_optional, elements in template.groups:
        if is_optional and all(op.attrs[f.name] == f.default for _, _, f in elements if isinstance(f, Attr)):
            continue
        for literal, _, field in elements:
            if isinstance(field, Attr):
                text += literal + format_short_attr(field, op.attrs[field.name])
            else:
                text += literal + (printer.format_values(op.operands) if field else "")
    return text.rstrip() + format_trailer(printer, op, template.types, template.elided)


def format_trailer(printer: ValuePrinter, op: Op, style: str = "function", elided: frozenset[str] = frozenset()) -> str:
    """Return the attribute dictionary of `op` without the `elided` attributes, and its types in `style`."""
    operands, results = [printer.get_type(name) for name in op.operands], unpack_type(op.type)
    if style == "none" or (style in ("pairwise", "operands") and not operands):
        return printer.format_attr_dict(op, elided)
    if style == "result" or (style == "same" and operands == [op.type] * len(operands)):
        types = printer.format_types(results)
    elif style == "select" and operands[1:] == [op.type] * 2:
        types = printer.format_types(operands[:2])
    elif style in ("pairwise", "operands"):
        types = printer.format_types(operands)
    elif style in ("arrow", "to"):
        types = (
            f"{printer.format_types(operands)} {'->' if style == 'arrow' else 'to'} {printer.format_results(results)}"
        )
    else:
        types = printer.format_signature(op)
    return f"{printer.format_attr_dict(op, elided)} : {types}"
