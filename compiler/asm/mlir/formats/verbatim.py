"""An operation's source text with placeholders for its values and regions, so that it prints as it was parsed.

A template alternates text and placeholders. `%2` is an operand, `^0.1` the second parameter of the first region, and
`{0}` a region; `{0^}` lists its parameters in a label.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from passlens.compiler.ir import Op, Region

from .value_printer import ValuePrinter

_LINE_BREAK = re.compile(r"\s*\n\s*")


class Placeholder(NamedTuple):
    start: int
    end: int
    role: Literal["operand", "parameter", "region", "text"]
    content: Any
    """By role: the operand's IR name, the parameter's source name, the region's parameter names, or literal text."""


def create_template(
    name: str, text: str, start: int, end: int, placeholders: Sequence[Placeholder], operands: Sequence[str]
) -> tuple[str, ...]:
    """Return the template of operation `name`, from `text[start:end]` with its `placeholders` and `operands`."""
    unused: list[str | None] = list(operands)
    parts, regions = [name], 0
    for position, placeholder in enumerate(placeholders):
        parts[-1] += text[start : placeholder.start]
        start = placeholder.end
        if placeholder.role == "text":
            parts[-1] += placeholder.content
        elif placeholder.role == "operand":
            index = (unused if placeholder.content in unused else operands).index(placeholder.content)
            unused[index] = None
            parts += [f"%{index}", ""]
        elif placeholder.role == "region":
            parts += [f"{{{regions}{'' if placeholder.content else '^'}}}", ""]
            regions += 1
        else:
            owner = next(later for later in placeholders[position:] if later.role == "region")
            parts += [f"^{regions}.{owner.content.index(placeholder.content)}", ""]
    parts[-1] += text[start:end]
    return tuple(_LINE_BREAK.sub("\n", part) for part in parts)


def fill_template(printer: ValuePrinter, op: Op, format_region: Callable[[Region, Op, bool], str]) -> str:
    """Return the template of `op` with each placeholder replaced by a value name or the result of `format_region`."""
    parts = list(op.attrs["template"])
    placeholders = parts[1::2]
    # Formatting a region names its parameters, so regions are formatted first.
    regions = {
        placeholder: format_region(op.regions[int(placeholder.strip("{^}"))], op, "^" in placeholder)
        for placeholder in placeholders
        if placeholder.startswith("{")
    }

    def format_value(placeholder: str) -> str:
        if placeholder.startswith("%"):
            return printer.format_value(op.operands[int(placeholder[1:])])
        region, index = map(int, placeholder[1:].split("."))
        return printer.format_value(op.regions[region].params[index].name)

    parts[::2] = [text.replace("\n", f"\n{printer.indent}") for text in parts[::2]]
    parts[1::2] = [regions.get(placeholder) or format_value(placeholder) for placeholder in placeholders]
    return "".join(parts)
