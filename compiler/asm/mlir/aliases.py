"""Expands attribute and type aliases to one canonical text, and resolves location aliases."""

import re
from functools import cached_property

from passlens.compiler.asm.scanner import STRING
from passlens.compiler.ir import SourceLocation, SourceMap

from .literals import unquote_string

_DEFINITION = re.compile(r"^([#!][\w.$\-]+) *= *(?!loc\()(.*)", re.MULTILINE)
_ANY_DEFINITION = re.compile(r"^([#!][\w.$\-]+) *= *(.*)", re.MULTILINE)
_USE = re.compile(rf"{STRING}|//[^\n]*|(?<!\w)[#!][\w.$]++(?!<| *=)")
_MAX_EXPANSION_LENGTH = 2000
"""Longer aliases are not expanded, because nested debug information would grow exponentially."""


def expand_aliases(text: str, with_locations: bool = False) -> str:
    """Return `text` with alias uses expanded, locations too if `with_locations`. Definitions and line numbers stay."""
    values: dict[str, str] = {}

    def expand_use(use: re.Match[str]) -> str:
        return values.get(use[0], use[0])

    for name, value in (_ANY_DEFINITION if with_locations else _DEFINITION).findall(text):
        value = _USE.sub(lambda use: "" if use[0].startswith("//") else expand_use(use), value).strip()
        is_balanced = all(value.count(left) == value.count(right) for left, right in ("()", "[]", "{}"))
        if is_balanced and 0 < len(value) <= _MAX_EXPANSION_LENGTH and not value.endswith(("<", ",")):
            values[name] = value[4:-1] if value.startswith("loc(") else value
    return _USE.sub(expand_use, text) if values else text


_PRETTY_LOCATION = rf"(?:{STRING}|\[unknown\])"
_HAS_PRETTY_LOCATIONS = re.compile(rf"^\}}\).* : \(\) -> \(\) {_PRETTY_LOCATION}", re.MULTILINE)
_PRETTY_USE = re.compile(rf"(?<=[>)\w] ){_PRETTY_LOCATION}(?=,|\):|$)|(?<=#loc = ){_PRETTY_LOCATION}$", re.MULTILINE)


def normalize_pretty_locations(text: str) -> str:
    """Return `text` with `loc(...)` around the names that a generic form with pretty locations has, as XLA logs it."""
    if not _HAS_PRETTY_LOCATIONS.search(text):
        return text
    return _PRETTY_USE.sub(lambda match: f"loc({match[0].strip('[]')})", text)


_PART = re.compile(rf"(#[\w.$]+)|({STRING})(?::(\d{{1,18}})(?::(\d{{1,18}}))?)?")
_MAX_ALIASES = 64


class MlirSources(SourceMap):
    @cached_property
    def _aliases(self) -> dict[str, str]:
        return {name: value for name, _, value in (line.partition(" = ") for line in self.tables.splitlines())}

    def resolve_location(self, location: str) -> SourceLocation:
        """Return the outermost name in `location` and its first file position, which is the innermost frame."""
        scope, pending = "", _PART.findall(location)
        for _ in range(_MAX_ALIASES):
            if not pending:
                break
            alias, text, line, column = pending.pop(0)
            if line:
                return SourceLocation(scope, unquote_string(text), int(line), int(column or 0))
            if alias:
                pending[:0] = _PART.findall(self._aliases.get(alias, ""))
            else:
                scope = scope or unquote_string(text)
        return SourceLocation(scope)
