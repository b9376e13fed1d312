"""Splits an MLIR log into IR dumps and the diagnostics between them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from passlens.compiler.trace.snapshot import Text

from .symbol_scanner import Symbol, find_operation_end, iter_symbols, parse_symbol

HEADER = re.compile(r"// ?(?:-----// |\*\*\* )IR Dump (Before|After) ([^\n]*)")
_DECORATION = re.compile(r" ?(?://-.*|\*\*\*)")
_ANCHOR = re.compile(r" \('([\w.]+)' operation(?:: @(.*))?\)")
_FAILED = re.compile(r" Failed\b")
_NAMES = re.compile(r"(.+?): ([\w.\-]+)(?:\{.*)?|(.+?) \(([\w.\-]*)(?:\{.*\})?\)")
_ALIASES = re.compile(r"(?:\s*[#!][\w.$\-]+ = [^\n]*(?:(?<=\[)\n(?: [^\n]*\n)*+\][^\n]*)?)*+")
_LATE_ALIASES = re.compile(r"(?:\n[ \t]*#[\w.$\-]+ = [^\n]*)*+")
_RESOURCES = re.compile(r"\s*\{-#.*?#-\}", re.DOTALL)
_BLANK = re.compile(r"\s*")
_OUTPUT = re.compile(r'^(?:[#!][\w.$]+ = |module\b.*\{$|"builtin\.module")', re.MULTILINE)
_ERROR = re.compile(r"^(?:(.*?): )?error: (.*)", re.MULTILINE)
_CRASH = re.compile(
    r"^.*(?:Assertion .* failed|LLVM ERROR: |UNREACHABLE executed|PLEASE submit a bug report|Segmentation fault).*",
    re.MULTILINE,
)
_MAX_MESSAGE_LENGTH = 400
_MODULES = ("module", "builtin.module")
_NESTING_PASS, _NESTED_ENTRY_PREFIX = "iree-consteval-jit-globals", "jit_eval"


@dataclass(frozen=True, eq=False)
class Dump:
    """The IR under one header."""

    is_before: bool
    title: str
    """The pass's class name, as timing reports print it."""
    pass_name: str
    has_failed: bool
    anchor: Symbol | None
    """The operation that the pass ran on, if the header names it. The text is then the whole module."""
    symbol: Symbol
    """The top-level operation of the text."""
    text: Text
    is_complete: bool
    file: str
    line: int
    """The line number at which the text starts."""
    preceding: str = ""
    following: str = ""
    """The log text between this dump and the adjacent ones."""

    @property
    def is_module(self) -> bool:
        return self.anchor is not None or self.symbol.operation in _MODULES

    @cached_property
    def symbol_headers(self) -> dict[str, str]:
        """The first line of each symbol in it, by name."""
        text = self.text()
        lines = {symbol.name: text[start : text.find("\n", start)] for symbol, start, _ in iter_symbols(text)}
        return {name: line for name, line in lines.items() if name}


def find_first_error(diagnostics: str) -> str | None:
    """Return the first error message in `diagnostics`, with its location, or None."""
    match = _ERROR.search(diagnostics)
    return match and (match[2] + (f" (at {match[1]})" if match[1] else ""))[:_MAX_MESSAGE_LENGTH]


def find_crash_message(diagnostics: str) -> str | None:
    """Return the first message in `diagnostics` that indicates a crash, or None."""
    match = _CRASH.search(diagnostics)
    if match is None:
        return None
    return "it printed a stack dump" if "PLEASE" in match[0] else match[0].strip()[:_MAX_MESSAGE_LENGTH]


def _skip_pattern(pattern: re.Pattern[str], log: str, start: int, limit: int) -> int:
    match = pattern.match(log, start, limit)
    return match.end() if match else start


def _scan_operation(log: str, start: int, limit: int) -> tuple[Symbol, int | None]:
    """Return the symbol of the operation at `start` and its end offset, aliases included; None if truncated."""
    first = _skip_pattern(_BLANK, log, _skip_pattern(_ALIASES, log, start, limit), limit)
    end = find_operation_end(log, first, limit)
    symbol = parse_symbol(log, first, end or limit)
    return symbol, end and _skip_pattern(_RESOURCES, log, _skip_pattern(_LATE_ALIASES, log, end, limit), limit)


def _slice_lazily(log: Text, start: int, end: int) -> Text:
    return lambda: log()[start:end].rstrip() + "\n"


def split_log(get_text: Text, file: str) -> list[Dump]:
    """Return the IR dumps in the log that `get_text` returns. `file` is its name in messages."""
    log, dumps, line = get_text(), [], 1
    headers = list(HEADER.finditer(log))
    diagnostics, counted = log[: headers[0].start()] if headers else "", 0
    for header, limit in zip(headers, [*(header.start() for header in headers[1:]), len(log)]):
        start = _skip_pattern(_BLANK, log, header.end(), limit)
        line, counted = line + log.count("\n", counted, start), start
        symbol, end = _scan_operation(log, start, limit)
        header_text = _DECORATION.sub("", header[2]).strip()
        anchor = _ANCHOR.search(header_text)
        title = _FAILED.sub("", _ANCHOR.sub("", header_text))
        name = ""
        if names := _NAMES.fullmatch(title):
            title, name = names[1] or names[3], names[2] or names[4]
        following = log[end or start : limit]
        dump = Dump(
            is_before=header[1] == "Before",
            title=title,
            pass_name=name or title,
            has_failed=bool(_FAILED.search(header_text)),
            anchor=anchor and Symbol(anchor[1], anchor[2] or ""),
            symbol=symbol,
            text=_slice_lazily(get_text, start, end or limit),
            is_complete=end is not None,
            file=file,
            line=line,
            preceding=diagnostics,
            following=following,
        )
        dumps.append(dump)
        diagnostics = following
    return dumps


def find_final_output(last: Dump) -> Dump | None:
    """Return the final module that the tool printed after the dump `last`, or None if the log lacks it."""
    rest = last.following
    match = _OUTPUT.search(rest) if last.is_complete and not find_first_error(rest) else None
    if match is None:
        return None
    symbol, end = _scan_operation(rest, match.start(), len(rest))
    if end is None or symbol.operation not in _MODULES:
        return None
    line = last.line + last.text().count("\n") - 1 + rest.count("\n", 0, match.start())
    text = _slice_lazily(lambda: rest, match.start(), end)
    return replace(last, is_before=True, anchor=None, symbol=symbol, text=text, line=line)


def split_compilations(dumps: list[Dump]) -> Iterator[list[Dump]]:
    """Yield `dumps` grouped by compilation. IREE evaluates constants in a compilation nested in one of its passes."""
    outer: list[Dump] = []
    nested: list[Dump] = []
    is_nested = False
    for dump in dumps if any(dump.pass_name == _NESTING_PASS for dump in dumps) else ():
        if names := [name for name, header in dump.symbol_headers.items() if "util.func public" in header]:
            is_nested = all(name.startswith(_NESTED_ENTRY_PREFIX) for name in names)
        (nested if is_nested else outer).append(dump)
    yield from _split_at_first_pass(outer or dumps)
    yield from _split_at_first_pass(nested) if nested else ()


def _split_at_first_pass(dumps: list[Dump]) -> Iterator[list[Dump]]:
    """Yield consecutive groups of `dumps`. Each compilation in a log starts with the same pass."""
    start, module = 0, None
    for index, dump in enumerate(dumps):
        first = dumps[start]
        is_like_first = all(getattr(dump, key) == getattr(first, key) for key in ("title", "is_before", "is_module"))
        is_candidate = is_like_first and dump.is_complete
        if (
            module
            and is_candidate
            and _starts_new_compilation(dumps, start, index, module)
            and not _is_nested_code(dump, dumps[start:index])
        ):
            yield dumps[start:index]
            start, module = index, None
        if dump.is_module and dump.is_complete:
            module = dump
    yield dumps[start:]


def _is_nested_code(dump: Dump, earlier: list[Dump]) -> bool:
    """Return whether one of the `earlier` dumps has all symbols of `dump` in a nested module, such as an executable."""
    names = dump.symbol_headers
    return bool(names) and any(
        all(x.symbol_headers.get(name, "").startswith("    ") for name in names) for x in earlier
    )


def _get_symbol_operations(dump: Dump) -> set[str]:
    return {header.split()[0] for header in dump.symbol_headers.values()}


def _starts_new_compilation(dumps: list[Dump], start: int, index: int, module: Dump) -> bool:
    """Return whether `dumps[index]` cannot derive from `module`, the last complete module dump."""
    dump = dumps[index]
    if module.has_failed and module.anchor in (None, module.symbol):
        return True
    if (
        dump.is_module
        and dump.symbol.name not in module.symbol_headers
        and module.symbol.name not in ("", *dump.symbol_headers)
    ):
        return bool(dump.symbol.name)
    if dump.symbol_headers and module.symbol_headers and dump.symbol_headers.keys().isdisjoint(module.symbol_headers):
        return True
    # No pipeline lowers its functions and raises them again, whereas an autotuner compiles one kernel many times.
    first_operations, operations, latest_operations = map(_get_symbol_operations, (dumps[start], dump, module))
    if operations and operations == first_operations and latest_operations and operations.isdisjoint(latest_operations):
        return True
    if not dump.is_module or module is not dumps[index - 1] or module.is_before:
        return False
    if dump.is_before:
        return dump.text() != module.text()
    passes = [[other.title for other in dumps[first : first + index - start]] for first in (start, index)]
    return (
        index - start > 1
        and passes[0] == passes[1]
        and not dump.symbol_headers.items() <= module.symbol_headers.items()
    )
