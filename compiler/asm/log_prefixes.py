"""Removes what terminals, CI services and logging libraries add to the lines of a module or a log."""

import json
import re
from contextlib import suppress

_ESCAPE_SEQUENCE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|[\]_][^\x07\x1b\n]*(?:\x07|\x1b\\)|\(B)")
_IR_START = re.compile(
    r"(?<![\w.])(?:HloModule %?[\w.\-]+[ \t]*(?:,|$)|module (?:@|attributes |\{)|func\.func )"
    r"|// ?(?:-----// |\*\*\* )IR Dump ",
    re.MULTILINE,
)
_SOURCE_CODE = re.compile(r'^\s*(?://|#(?!\d+ \d))|"|`')
"""A prefix that belongs to a comment or a string literal. A Docker build step, such as `#12 9.5`, is neither."""
_JSON_LINE = re.compile(r'^\{"log": ?("(?:[^"\\\n]|\\.)*+").*\n?', re.MULTILINE)
"""A record of Docker's `json-file` log."""
_TOKEN = re.compile(r"\d+|[ \t]+|[^\W\d]+|.")
_MONTH = re.compile(r"Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec")
_MAX_PREFIX_LENGTH = 400
_NEXT_LINE = re.compile(r"\n+(.*)")
_ALIASES = r"(?:[#!][\w.$\-]+ = .*\n+)*+"
_MLIR_OPENING = r"(?:module|func\.func) (?:.* )?\{$"
_HLO_START = re.compile(r"(?<![\w.])HloModule %?[\w.\-]+[ \t]*(?:,|$)", re.MULTILINE)
_HLO_MODULE = re.compile(r"HloModule .*?^ENTRY .*?^\}", re.MULTILINE | re.DOTALL)
_MLIR_START = re.compile(rf"(?<![\w.])(?:[#!][\w.$\-]+ = (?:loc\(|[\w#!.]+<)|{_MLIR_OPENING})", re.MULTILINE)
_MLIR_MODULE = re.compile(
    rf"{_ALIASES}(?:\n*{_MLIR_OPENING}\n(?:(?!\}}).*\n)*+\}}.*\n*{_ALIASES})++(?:\{{-#(?s:.*?)#-\}})?", re.MULTILINE
)
_MESSAGE = re.compile(r"^[ \t]*+(?!//|[#!][\w.$\-]+ = )\S", re.MULTILINE)
_NOT_MESSAGE = re.compile(r'```|~~~|R"|"""|/\*|^[ \t]*+(?:\}$|"?\w+\.[\w.]+"?[ (].*[@{])', re.MULTILINE)
"""A delimiter of embedded source code or of a comment, or a line of IR."""


def _generalize_token(token: str) -> str:
    """Return a pattern for `token` as another line's prefix may have it, with another time or process id."""
    if token.isdigit():
        return r"\d++"
    if token.isspace():
        return r"[ \t]++"
    return f"(?:{_MONTH.pattern})" if _MONTH.fullmatch(token) else re.escape(token)


def _infer_prefix_pattern(prefix: str, next_line: str) -> str:
    """Return a pattern for the longest start of `prefix` that `next_line` repeats, or an empty string."""
    tokens, pattern, matched_count = _TOKEN.findall(prefix), "", 0
    for token in tokens:
        if not re.match(pattern + _generalize_token(token), next_line + " "):
            break
        pattern, matched_count = pattern + _generalize_token(token), matched_count + 1
    # A prefix ends in a separator. Spaces beyond its own are the line's indentation.
    while matched_count and not tokens[matched_count - 1].isspace() and tokens[matched_count - 1] not in "]:|>":
        matched_count -= 1
    if not "".join(tokens[:matched_count]).strip():
        return ""
    *leading, separator = tokens[:matched_count]
    last = rf"[ \t]{{0,{len(separator)}}}" if separator.isspace() else re.escape(separator)
    return "".join(map(_generalize_token, leading)) + last


def _extract_modules(text: str, start_pattern: re.Pattern[str], module_pattern: re.Pattern[str]) -> str:
    """Return the modules in `text`, on the lines that they had, without the log messages around them."""
    pieces: list[str] = []
    end = 0
    while (start := start_pattern.search(text, end)) and (module := module_pattern.match(text, start.start())):
        line_count = text.count("\n", end, module.start())
        separator = "\n// -----" + "\n" * max(line_count - 1, 1) if pieces else "\n" * line_count
        pieces += [separator, module[0].rstrip("\n")]
        end = module.start() + len(pieces[-1])
    # What follows the last complete module is kept if it starts another, so that the parser reports it.
    return "".join([*pieces, "\n// -----\n" + text[start.start() :] if start else "\n"]) if pieces else text


def _remove_messages(text: str, is_logger_output: bool) -> str:
    """Return `text` without the messages around its modules. Unless `is_logger_output`, one must come first."""
    start = _IR_START.search(text)
    if start is None:
        return text
    is_hlo, head = start[0].startswith("HloModule"), text[: start.start()]
    if not (is_logger_output or (_MESSAGE.search(head) and not _NOT_MESSAGE.search(head))):
        return text
    if is_hlo:
        return _extract_modules(text, _HLO_START, _HLO_MODULE)
    # MLIR needs no enclosing module, so an operation outside the matches would be lost.
    if "IR Dump " in text or _NOT_MESSAGE.search(_MLIR_MODULE.sub("", text)):
        return text
    return _extract_modules(text, _MLIR_START, _MLIR_MODULE)


def strip_log_prefixes(text: str) -> str:
    """Return `text` without ANSI escape sequences, the prefix of each line, and the messages around its modules.

    The prefix is inferred from the first line that starts IR, so no format needs to be known in advance.
    """
    if is_json := text.startswith('{"log":'):
        with suppress(ValueError):
            text = _JSON_LINE.sub(lambda record: json.loads(record[1]), text)
    if is_terminal_output := "\x1b" in text:
        text = _ESCAPE_SEQUENCE.sub("", text)
    start = _IR_START.search(text)
    if start is None:
        return text
    prefix = text[text.rfind("\n", 0, start.start()) + 1 : start.start()]
    if not prefix:
        return _remove_messages(text, is_json or is_terminal_output)
    if not prefix.strip() or len(prefix) > _MAX_PREFIX_LENGTH or _SOURCE_CODE.search(prefix):
        return text
    next_line = _NEXT_LINE.search(text, start.start())
    if next_line and (pattern := _infer_prefix_pattern(prefix, next_line[1])):
        text = re.sub(f"(?m)^{pattern}", "", text)
    return _remove_messages(text, True)
