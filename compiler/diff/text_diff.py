"""A line diff of two snapshots' texts that ignores renumbering and marks changes within a line."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Literal, NamedTuple

from rapidfuzz.distance import Indel

from passlens.compiler.asm.scanner import STRING

_PARENTHESES = rf'(?:[^()"\n]++|{STRING})*+'
for _ in range(8):
    _PARENTHESES = rf'(?:[^()"\n]++|{STRING}|\({_PARENTHESES}\))*+'
_INLINE_METADATA = re.compile(rf', metadata=\{{(?:[^{{}}"\n]++|{STRING}|\{{[^{{}}\n]*\}})*+\}}| loc\({_PARENTHESES}\)')
_METADATA_LINE = re.compile(r'#loc|(?:FileNames|FunctionNames|FileLocations|StackFrames)$|\d+ ["{]')
_DEFINED = re.compile(r"\s+(?:ROOT )?%?([\w.$-]+)(?::\d+)? = ")
_NAME = re.compile(r"[%^][\w.$-]+")
_DEFINITION = re.compile(r"(?::\d+)?(?:, %[\w.$-]+)*\)? (?:=|in) |:[ \n]|:$| ?\(")
"""The text after a name at its definition: a result, argument, induction variable, block or computation."""
_RENUMBERED = re.compile(r"[%^][\w.$-]+|#loc\d+|(?<=stack_frame_id=)\d+")
_NAME_OR_ALIAS = re.compile(rf"{_RENUMBERED.pattern}|#(?:map|set)\d*|affine_map<[^>]*->[^>]*>")
_SUFFIX = re.compile(r"(?:[._]?\d+|\.clone)+$")
_WORD = re.compile(r"[\w.%-]+|\s+|.")
_MAX_MATRIX_CELLS = 1 << 30
"""Aligning two line ranges needs one bit for each pair of lines."""
_MIN_SIMILARITY = 0.4


class Row(NamedTuple):
    kind: Literal["same", "removed", "added", "gap"]
    before: int
    """The line's index in the earlier text, or -1. An added line has the index of the line that it replaces."""
    after: int
    skipped: int = 0
    """The number of unchanged lines in a gap."""


def split_lines(text: str, metadata: bool) -> list[str]:
    """Split `text` into lines. Unless `metadata` is set, strip metadata while preserving line numbers."""
    lines = (text if metadata else _INLINE_METADATA.sub("", text)).removesuffix("\n").split("\n")
    return lines if metadata else ["" if _METADATA_LINE.match(line) else line for line in lines]


def parse_defined_name(line: str) -> str | None:
    """Return the name of the instruction that `line` defines, or None."""
    match = _DEFINED.match(line)
    return match[1] if match else None


def _find_anchors(a: Sequence[str], b: Sequence[str]) -> list[tuple[int, int]]:
    """Return the index pairs of the longest common subsequence of lines that are unique in both `a` and `b`."""
    in_a, in_b = Counter(a), Counter(b)
    indices = {line: j for j, line in enumerate(b) if in_b[line] == 1}
    return _keep_increasing([(i, indices[line]) for i, line in enumerate(a) if line in indices and in_a[line] == 1])


def _keep_increasing(pairs: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """Return the longest subsequence of `pairs` whose second indices increase."""
    ends: list[int] = []
    lengths = []
    for _, j in pairs:
        length = bisect_left(ends, j)
        ends[length : length + 1] = [j]
        lengths.append(length)
    run, next_length = [], len(ends) - 1
    for pair, length in zip(reversed(pairs), reversed(lengths)):
        if length == next_length:
            run.append(pair)
            next_length -= 1
    return run[::-1]


def _strip_numbering(line: str) -> str:
    """Return `line` without the numeric suffixes of its names."""
    return _RENUMBERED.sub(lambda name: _strip_suffix(name[0]), line)


@lru_cache(maxsize=1 << 16)
def _strip_suffix(name: str) -> str:
    return _SUFFIX.sub("", name)


def _iter_common_subsequence(old: list[int], new: list[int]) -> Iterator[tuple[int, int]]:
    """Yield the index pairs of a longest common subsequence; approximate above _MAX_MATRIX_CELLS."""
    if len(old) * len(new) > _MAX_MATRIX_CELLS:
        i, j = len(old) // 2, len(new) // 2
        yield from _iter_common_subsequence(old[:i], new[:j])
        yield from ((i + a, j + b) for a, b in _iter_common_subsequence(old[i:], new[j:]))
    else:
        for block in Indel.editops(old, new).as_matching_blocks():
            yield from ((block.a + k, block.b + k) for k in range(block.size))


def _iter_candidate_pairs(
    a: Sequence[str], b: Sequence[str], anchors: Sequence[tuple[int, int]]
) -> Iterator[tuple[int, int]]:
    """Yield `anchors` and, between them, the index pairs of lines that are equal except for name suffixes."""
    i = j = 0
    for end_i, end_j in [*anchors, (len(a), len(b))]:
        if end_i > i and end_j > j:
            # Integer ids, since rapidfuzz compares the strings in a list by hash.
            ids: dict[str, int] = {}
            old, new = (
                [ids.setdefault(_strip_numbering(x), len(ids)) for x in part] for part in (a[i:end_i], b[j:end_j])
            )
            yield from ((i + x, j + y) for x, y in _iter_common_subsequence(old, new))
        if end_i < len(a):
            yield end_i, end_j
        i, j = end_i + 1, end_j + 1


def _mask_names(line: str) -> str:
    """Return `line` without its indentation, its names and its affine maps, which may be printed as aliases."""
    return _NAME_OR_ALIAS.sub("%", line.lstrip())


def _resolve_branch_targets(lines: Sequence[str]) -> dict[int, list[int | None]]:
    """Return the line indices of the blocks that each branch targets. Labels repeat, so indentation scopes them."""
    if not any("^" in line for line in lines):
        return {}
    owners = [(-1, -1)]
    labels: dict[tuple[int, str], int] = {}
    uses: dict[int, list[tuple[int, str]]] = {}
    for index, line in enumerate(lines):
        text = line.lstrip()
        is_label = text.startswith("^")
        # A label is indented like the operation that owns its region.
        indent = len(line) - len(text) + is_label
        while text and owners[-1][0] >= indent:
            owners.pop()
        blocks = [(owners[-1][1], name) for name in _NAME.findall(text) if name[0] == "^"]
        if is_label and blocks:
            labels[blocks[0]] = index
        elif text:
            uses[index] = blocks
            owners.append((indent, index))
    return {index: list(map(labels.get, blocks)) for index, blocks in uses.items() if blocks}


def _iter_equivalent_pairs(
    a: Sequence[str], b: Sequence[str], matches: Mapping[tuple[int, int], bool]
) -> Iterator[tuple[int, int]]:
    """Yield the index pairs of lines that are equal except for renamed values and blocks."""
    equal_matches = sorted((i, j) for i, j in matches if _mask_names(a[i]) == _mask_names(b[j]))
    pairs = dict(_iter_candidate_pairs(a, b, _keep_increasing(equal_matches) or _find_anchors(a, b)))
    old_targets, new_targets = _resolve_branch_targets(a), _resolve_branch_targets(b)
    paired_indices = set(pairs.values())
    renamed: dict[str, str] = {}
    for i, j in pairs.items():
        has_same_targets = i not in old_targets or all(
            pairs[old] == new if old in pairs else new not in paired_indices
            for old, new in zip(old_targets[i], new_targets.get(j, ()))
        )
        if a[i] == b[j] and not (renamed or matches) and has_same_targets:
            yield i, j
            continue
        names = list(zip(_NAME.finditer(a[i]), _NAME.findall(b[j])))
        uses = [(old[0], new) for old, new in names if old[0][0] == "%" and not _DEFINITION.match(a[i], old.end())]
        if has_same_targets and matches.get((i, j), all(renamed.get(old, old) == new for old, new in uses)):
            yield i, j
        for old, new in names:
            if (old[0] != new or old[0] in renamed) and _DEFINITION.match(a[i], old.end()):
                renamed[old[0]] = new
    yield len(a), len(b)


def _iter_replacement_rows(a: Sequence[str], b: Sequence[str], old: range, new: range) -> Iterator[Row]:
    """Yield rows for the ranges `old` and `new`, pairing lines by defined name and otherwise by order."""
    named = {name: j for j in new if (name := parse_defined_name(b[j]))} if old else {}
    partners = {i: named[name] for i in old if (name := parse_defined_name(a[i])) in named} if named else {}
    paired_indices = set(partners.values())
    partners.update(zip((i for i in old if i not in partners), (j for j in new if j not in paired_indices)))
    earlier = {j: i for i, j in partners.items()}
    yield from (Row("removed", i, partners.get(i, -1)) for i in old)
    yield from (Row("added", earlier.get(j, -1), j) for j in new)


def diff_lines(a: Sequence[str], b: Sequence[str], matches: Mapping[tuple[int, int], bool] | None = None) -> list[Row]:
    """Return the rows of the diff from lines `a` to lines `b`.

    `matches` has the index pairs of lines of one instruction, and whether its operands and attributes are equal.
    """
    rows: list[Row] = []
    i = j = 0
    for next_i, next_j in _iter_equivalent_pairs(a, b, matches or {}):
        if (i, j) != (next_i, next_j):
            rows += _iter_replacement_rows(a, b, range(i, next_i), range(j, next_j))
        rows.append(Row("same", next_i, next_j))
        i, j = next_i + 1, next_j + 1
    return rows[:-1]


def fold_rows(rows: Sequence[Row], context: int, pinned_indices: Sequence[int] = ()) -> list[Row]:
    """Replace by gaps the unchanged `rows` that are over `context` rows from a change and from `pinned_indices`."""
    folded: list[Row] = []
    next_index = 0
    centers = sorted([*(index for index, row in enumerate(rows) if row.kind != "same"), *pinned_indices])
    for center in [*centers, len(rows) + context]:
        if center - context > next_index + 1:
            folded.append(Row("gap", rows[next_index].before, rows[next_index].after, center - context - next_index))
            next_index = center - context
        folded += rows[next_index : center + context + 1]
        next_index = center + context + 1
    return folded


def find_changed_spans(line: str, other: str) -> list[tuple[int, int]]:
    """Return the spans of the words of `line` that `other` lacks, or none if the lines are too dissimilar."""
    words, others = _WORD.findall(line), _WORD.findall(other)
    spans, offset = [], 0
    for opcode in Indel.opcodes(words, others):
        length = sum(map(len, words[opcode.src_start : opcode.src_end]))
        if opcode.tag != "equal" and length:
            spans.append((offset, offset + length))
        offset += length
    kept = len(line) - sum(end - start for start, end in spans)
    return spans if kept >= _MIN_SIMILARITY * min(len(line), len(other)) else []


def pair_rows(rows: Sequence[Row]) -> list[Row]:
    """Return `rows` without the removed rows that an added row refers to through `before`."""
    paired: list[Row] = []
    for is_changed, group in groupby(rows, lambda row: row.kind in ("removed", "added")):
        run = list(group)
        if is_changed:
            paired_indices = {row.before for row in run if row.kind == "added"}
            run = [row for row in run if row.kind == "added" or row.before not in paired_indices]
        paired += run
    return paired
