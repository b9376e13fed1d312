"""Pagination of a step's text diff."""

from functools import cached_property, lru_cache
from itertools import pairwise
from typing import NamedTuple

from passlens.compiler.api import InputError
from passlens.compiler.api.inspection import (
    PassRecord,
    Row,
    Trait,
    diff_lines,
    find_changed_spans,
    find_instruction_lines,
    fold_rows,
    has_trait,
    pair_rows,
    parse_defined_name,
    split_lines,
)

from .schemas import Line, TextDiff
from .step_loader import StepFiles, StoredSnapshot, ViewUnavailable, compute_diff, is_hlo

_CONTEXT_LINES = 3
_MAX_LINE_LENGTH = 3000


class DiffOptions(NamedTuple):
    metadata: bool
    is_whole: bool
    is_split: bool
    locate: str | None


class _StoredText(NamedTuple):
    """The digest of a step's displayed text, and the snapshot that it represents."""

    digest: str
    snapshot: StoredSnapshot

    def read_text(self) -> str:
        return self.snapshot.blobs.get_blob(self.digest).decode()


@lru_cache(maxsize=4)
def _get_names_by_line(stored: _StoredText) -> dict[int, str] | None:
    """Return instruction names by line index, or None if each line has its name, which logs and kernels do not."""
    text = stored.read_text()
    if is_hlo(text) or (stored.snapshot.names and "memref<" not in text):
        return None
    try:
        lines, restored = find_instruction_lines(text), stored.snapshot.get_restored_names()
    except InputError, ViewUnavailable:
        return {}
    # A line has its first instruction's name: a loop's, and not its parameter's.
    return {line - 1: restored.get(name, name) for name, line in reversed(lines.items())}


def list_definition_lines(step: StepFiles) -> dict[str, str]:
    """Return the line of the displayed text of `step` that defines each instruction, by name."""
    stored = _StoredText(step.attachments["ir"], step.snapshot)
    names, lines = _get_names_by_line(stored), split_lines(stored.read_text(), metadata=True)
    named = (
        (parse_defined_name(line) if names is None else names.get(index), line) for index, line in enumerate(lines)
    )
    return {name: line.strip()[:_MAX_LINE_LENGTH] for name, line in named if name}


def _match_lines(before: _StoredText, after: _StoredText, record: PassRecord) -> dict[tuple[int, int], bool]:
    """Return the line pairs that the graph diff identifies, where the printer numbers values by position."""
    old_names, new_names = _get_names_by_line(before), _get_names_by_line(after)
    if not (old_names and new_names) or before == after:
        return {}
    diff, _ = compute_diff(before.snapshot, after.snapshot, record)
    old_lines = {record.renames.get(name, name): line for line, name in old_names.items()}
    # The graph binds a kernel's captured values to parameters, so there only the text shows which ones it reads.
    kernels = (body for op in diff.after.ops.values() if has_trait(op, Trait.LAUNCH) for body in op.regions)
    arguments = {param.name for body in kernels for param in body.params}
    matches = {}
    for line, name in new_names.items():
        old, new = diff.before.ops.get(name), diff.after.ops.get(name)
        if old and new and name in old_lines and arguments.isdisjoint(new.operands):
            is_same = name not in diff.statuses or (old.operands, old.attrs) == (new.operands, new.attrs)
            matches[old_lines[name], line] = is_same
    return matches


class _LineDiff:
    def __init__(self, before: _StoredText, after: _StoredText, record: PassRecord | None, metadata: bool) -> None:
        """`record` is None if `before` belongs to another run, whose names are not valid in this one."""
        self._record, self._names = record, (_get_names_by_line(before), _get_names_by_line(after))
        self.before, self.after = (split_lines(text.read_text(), metadata) for text in (before, after))
        rows = diff_lines(self.before, self.after, _match_lines(before, after, record) if record else None)
        self.rows = rows if metadata else [row for row in rows if self.get_text(row)]
        self.added, self.removed = (sum(row.kind == kind for row in self.rows) for kind in ("added", "removed"))

    def get_text(self, row: Row) -> str:
        return self.before[row.before] if row.kind == "removed" else self.after[row.after]

    def get_name(self, row: Row) -> str | None:
        names, line = (self._names[0], row.before) if row.kind == "removed" else (self._names[1], row.after)
        name = parse_defined_name(self.get_text(row)) if names is None else names.get(line)
        if name is None or row.kind != "removed":
            return name
        return self._record.renames.get(name, name) if self._record else None

    @cached_property
    def definitions(self) -> dict[str | None, Row]:
        """The row that defines each name; the later text's row if both texts define it."""
        return {self.get_name(row): row for row in sorted(self.rows, key=lambda row: row.kind != "removed")}

    def build_line(self, row: Row, is_split: bool = False) -> Line:
        if row.kind == "gap":
            return Line(kind="gap", after=row.after + 1, text=f"{row.skipped:,} unchanged lines")
        text = self.get_text(row)
        line = Line(kind=row.kind, text=text[:_MAX_LINE_LENGTH], name=self.get_name(row))
        if row.kind != "added":
            line.before = row.before + 1
        if row.kind != "removed":
            line.after = row.after + 1
        if min(row.before, row.after) >= 0:
            other = self.after[row.after] if row.kind == "removed" else self.before[row.before]
            if row.kind != "same":
                line.marks = find_changed_spans(line.text, other[:_MAX_LINE_LENGTH])
            if is_split and row.kind == "added":
                line.opposite = self.build_line(row._replace(kind="removed"))
            elif is_split and row.kind == "same" and other != text:
                line.opposite = line.model_copy(update={"text": other[:_MAX_LINE_LENGTH]})
        if len(text) > _MAX_LINE_LENGTH:
            line.text += f" … and {len(text) - _MAX_LINE_LENGTH:,} more characters"
        return line


_get_line_diff = lru_cache(maxsize=3)(_LineDiff)


class _VisibleRows:
    def __init__(self, diff: _LineDiff, options: DiffOptions) -> None:
        target = diff.definitions.get(options.locate) if options.locate else None
        rows = diff.rows
        if not options.is_whole and (diff.added or diff.removed):
            rows = fold_rows(rows, _CONTEXT_LINES, [rows.index(target)] if target else [])
        self.rows = pair_rows(rows) if options.is_split else rows
        is_changed = [False, *(row.kind in ("added", "removed") for row in self.rows)]
        self.hunks = [index for index, (earlier, current) in enumerate(pairwise(is_changed)) if current and not earlier]
        self.located = target and next((index for index, row in enumerate(self.rows) if row[1:] == target[1:]), None)
        self.max_line_length = min(max(map(len, map(diff.get_text, rows)), default=0), _MAX_LINE_LENGTH + 40)

    def find_row(self, line: int) -> int | None:
        return next(
            (index for index, row in enumerate(self.rows) if row.kind != "removed" and row.after + 1 >= line), None
        )


_get_visible_rows = lru_cache(maxsize=3)(_VisibleRows)


def build_text_diff(
    step: StepFiles, other: StepFiles | None, options: DiffOptions, line: int | None, offset: int, limit: int
) -> TextDiff:
    """Return `limit` rows from `offset` of the diff of `step` against `other`, or else the previous step."""
    before, after = (_StoredText(files.attachments["ir"], files.snapshot) for files in (other or step.earlier, step))
    diff = _get_line_diff(before, after, None if other else step.load_record(), options.metadata)
    visible = _get_visible_rows(diff, options)
    return TextDiff(
        total=len(visible.rows),
        added=diff.added,
        removed=diff.removed,
        hunks=visible.hunks,
        located=visible.located if line is None else visible.find_row(line),
        lines=max(len(diff.before), len(diff.after)),
        widest=visible.max_line_length,
        offset=offset,
        rows=[diff.build_line(row, options.is_split) for row in visible.rows[offset : offset + limit]],
    )
