"""Finds instructions by literal text or regular expression. RE2 matches in linear time for every pattern."""

from functools import cache, lru_cache

import re2

from passlens.compiler.api.inspection import Diff, get_label
from passlens.compiler.api.modules import SourceMap

from .inspector import build_mentions
from .schemas import Matches
from .step_loader import StepFiles
from .text_diff import list_definition_lines

_MAX_MATCHES = 14
_MAX_TYPE_LENGTH = 200


@lru_cache(maxsize=1 << 15)
def _get_scope(sources: SourceMap, location: str) -> str:
    return sources.resolve_location(location).scope


@lru_cache(maxsize=2)
def build_search_index(diff: Diff) -> tuple[list[str], str]:
    """Return the instruction names in `diff`, and a text with one searchable line for each."""
    format_type = cache(str)
    ops = diff.before.ops | diff.after.ops
    lines = (
        f"{name} {get_label(op)} {format_type(op.type)[:_MAX_TYPE_LENGTH]} "
        f"{_get_scope(diff.get_index(name).module.sources, op.location)}"
        for name, op in ops.items()
    )
    return list(ops), "\n".join(line.replace("\n", " ") for line in lines)


def _match_pattern(names: list[str], text: bytes, pattern: str) -> list[str]:
    """Return those of `names` whose line of `text` matches the RE2 `pattern`. Raise re2.error if it is invalid."""
    options = re2.Options()
    options.case_sensitive, options.never_nl, options.log_errors = False, True, False
    # Compile the pattern alone first, because the enclosing group could balance a stray parenthesis.
    re2.compile(pattern.encode(), options)
    to_line_end = re2.compile(f"(?m:(?:{pattern}).*)".encode(), options)
    matched_names = []
    row = offset = 0
    for match in to_line_end.finditer(text) if names else ():
        row, offset = row + text.count(b"\n", offset, match.start()), match.start()
        matched_names.append(names[row])
    return matched_names


def _match_displayed_text(step: StepFiles, diff: Diff, literal: str) -> list[str]:
    """Return the instructions whose displayed line contains the casefolded `literal`, its definition first."""
    lines = {name: line.casefold() for name, line in list_definition_lines(step).items() if name in diff}
    results = {name: line.partition(" = ")[0] for name, line in lines.items() if literal in line}

    def get_rank(name: str) -> tuple[bool, bool]:
        return literal not in results[name].replace(":", " ").replace(",", " ").split(), literal not in results[name]

    return sorted(results, key=get_rank)


def find_instructions(step: StepFiles, pattern: str) -> Matches:
    """Return the instructions of `step` that match `pattern` literally or as RE2, or else whose text contains it."""
    diff, _ = step.load_diff()
    names, text = build_search_index(diff)
    literal, problem = pattern.casefold(), None
    matched = [name for name, line in zip(names, text.casefold().split("\n")) if literal in line]
    try:
        matched = (
            matched
            if matched and "[" in pattern
            else matched + _match_pattern(names, text.encode(errors="replace"), pattern)
        )
    except re2.error as error:
        problem = f"Invalid pattern: {error.args[0].decode(errors='replace')}"
    ranked = sorted(
        dict.fromkeys(matched),
        key=lambda name: (name != pattern, not name.casefold().startswith(literal), name not in diff.statuses),
    ) or _match_displayed_text(step, diff, literal)
    mentions = build_mentions(diff, ranked[:_MAX_MATCHES])
    return Matches(total=len(ranked), matches=mentions, problem=None if ranked else problem)
