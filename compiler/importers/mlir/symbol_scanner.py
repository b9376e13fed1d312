"""Locates and replaces functions and other symbols in MLIR text without parsing it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from textwrap import dedent, indent
from typing import NamedTuple

from rapidfuzz import fuzz

from passlens.compiler.asm.scanner import STRING

_NAME = rf"[\w.$\-]+|{STRING}"
_CUSTOM = rf"([a-z][\w.]*)(?: +[a-z_]+)* +@({_NAME})"
_HEAD = re.compile(rf'{_CUSTOM}|"?([A-Za-z_][\w.]*)')
_DEFINITION = re.compile(
    rf"^[ \t]*(?=(?![\w.]*(?:call|launch\w*|dispatch)\b)(?:{_CUSTOM}|[\w.]+\.(?:global|initializer)\b"
    r'|"[\w.]+(?:func|module|global|initializer)"))',
    re.MULTILINE,
)
_SYM_NAME = re.compile(rf"\bsym_name = ({STRING})|\.global\b[^@\n]*@({_NAME})")
_REFERENCE = re.compile(rf"(?<!::)@({_NAME})")
_CLOSING_LINE = re.compile(r"^[ \t]*\}.*", re.MULTILINE)
_STRING = re.compile(STRING)
EMPTY_MODULE = "module {\n}\n"


class Symbol(NamedTuple):
    operation: str
    name: str


class SymbolSpan(NamedTuple):
    symbol: Symbol
    start: int
    """The offset of its first line."""
    end: int


def _count_open_braces(text: str) -> int:
    unquoted = _STRING.sub("", text) if '"' in text else text
    return unquoted.count("{") - unquoted.count("}")


def _find_line_end(text: str, start: int, limit: int) -> int:
    end = text.find("\n", start, limit)
    return limit if end < 0 else end


def find_operation_end(text: str, start: int, limit: int) -> int | None:
    """Return the end offset of the operation at `start`, or None if it does not end before `limit`."""
    end = _find_line_end(text, start, limit)
    depth = _count_open_braces(text[start:end])
    if depth <= 0:
        return end if start < end < limit else None
    for line in _CLOSING_LINE.finditer(text, end, limit):
        depth, end = depth + _count_open_braces(text[end : line.end()]), line.end()
        if depth <= 0:
            return end
    return None


def parse_symbol(text: str, start: int, end: int) -> Symbol:
    """Return the symbol of the operation in `text[start:end]`."""
    head = _HEAD.match(text, start, end)
    if head is None:
        return Symbol("", "")
    if head[1]:
        return Symbol(head[1], head[2].strip('"'))
    # The generic form has its attributes on the first line, and before LLVM 17 on the last.
    last_line = max(text.rfind("\n", start, end), start)
    match = _SYM_NAME.search(text, start, _find_line_end(text, start, end)) or _SYM_NAME.search(text, last_line, end)
    return Symbol(head[3], (match[1] or match[2]).strip('"') if match else "")


def iter_symbols(text: str) -> Iterator[SymbolSpan]:
    """Yield the symbols in `text` at any depth, in preorder."""
    for match in _DEFINITION.finditer(text):
        if end := find_operation_end(text, match.end(), len(text) + 1):
            yield SymbolSpan(parse_symbol(text, match.end(), end), match.start(), min(end, len(text)))


def get_member_texts(module: str) -> dict[str, str]:
    """Return the text of each symbol that is a direct child of `module`, by name."""
    texts, consumed = {}, 0
    for symbol, start, end in iter_symbols(module):
        if start >= consumed and not _is_outermost(module, start, end):
            texts[symbol.name], consumed = dedent(module[start:end]) + "\n", end
    return texts


def _is_outermost(module: str, start: int, end: int) -> bool:
    return module.startswith(("module", "builtin.module", '"builtin.module"'), start) and not _count_open_braces(
        module[:start]
    )


def find_references(text: str) -> set[str]:
    """Return the names of the symbols that `text` refers to."""
    return {name.strip('"') for name in _REFERENCE.findall(text)}


def locate_symbols(module: str, parts: Sequence[tuple[Symbol, str]]) -> list[SymbolSpan | None]:
    """Return the span in `module` of each of `parts`. Among symbols of one name, the most similar text wins."""
    spans = defaultdict(list)
    for span in iter_symbols(module):
        spans[span.symbol].append(span)
    chosen: list[SymbolSpan | None] = []
    for symbol, text in parts:
        best = next(iter(spans[symbol]), None)
        if len(spans[symbol]) > 1:
            best = max(spans[symbol], key=lambda span: fuzz.ratio(dedent(module[span.start : span.end]), text))
            spans[symbol].remove(best)
        chosen.append(best)
    return chosen


def replace_symbols(module: str, parts: Sequence[tuple[Symbol, str]]) -> str:
    """Return `module` with `parts` replacing its symbols. Parts that it lacks are appended."""
    located = list(zip(locate_symbols(module, parts), (text for _, text in parts)))
    pieces, consumed = [], 0
    for start, end, text in sorted((span.start, span.end, text) for span, text in located if span):
        if start >= consumed:
            margin = " " * (len(module[start:end]) - len(module[start:end].lstrip(" ")))
            pieces += [module[consumed:start], indent(text, margin).rstrip("\n")]
            consumed = end
    closing = max(consumed, module.rfind("\n}", 0, module.find("\n{-#")) + 1)
    added = [indent(text, "  ") for span, text in located if span is None]
    return "".join([*pieces, module[consumed:closing], *added, module[closing:]])
