"""Aligns the steps of two runs using only their summaries, and finds the first difference."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rapidfuzz.distance import LCSseq

Summary = Mapping[str, Any]
"""A step's report entry, with the `digest` that `Fingerprinter` computes for its snapshot."""
_Pair = tuple[int | None, int | None]


class Row(NamedTuple):
    a: int | None
    """The step index in the first run, or None if only the second run has this pass."""
    b: int | None
    is_equal: bool
    """Whether the two modules are equal after this row."""


class Alignment(NamedTuple):
    rows: list[Row]
    first_difference: int | None
    """The first row at which the modules differ."""
    first_result_difference: int | None
    """The first row from which the checks or errors stay different. It is meaningful only for equal inputs."""
    reason: str

    def to_json(self) -> dict[str, Any]:
        """Return the alignment as JSON data."""
        return {
            "rows": [{"a": row.a, "b": row.b, "is_alike": row.is_equal} for row in self.rows],
            "parting": self.first_difference,
            "results_parting": self.first_result_difference,
            "reason": self.reason,
        }


def _iter_matches(a: Sequence[Hashable], b: Sequence[Hashable]) -> Iterator[tuple[int, int]]:
    ids = {key: number for number, key in enumerate(dict.fromkeys([*a, *b]))}
    for block in LCSseq.opcodes([ids[key] for key in a], [ids[key] for key in b]):
        if block.tag == "equal":
            yield from zip(range(block.src_start, block.src_end), range(block.dest_start, block.dest_end))


def _align_ranges(levels: Sequence[Sequence[Sequence[Hashable]]], a: range, b: range) -> Iterator[_Pair]:
    """Align `a` and `b` by the keys of the first of `levels`, and the remaining gaps by the next level."""
    if not levels:
        yield from [*((i, None) for i in a), *((None, j) for j in b)]
        return
    keys_a, keys_b = levels[0]
    next_a, next_b = a.start, b.start
    for i, j in _iter_matches(keys_a[a.start : a.stop], keys_b[b.start : b.stop]):
        yield from _align_ranges(levels[1:], range(next_a, a[i]), range(next_b, b[j]))
        yield a[i], b[j]
        next_a, next_b = a[i] + 1, b[j] + 1
    yield from _align_ranges(levels[1:], range(next_a, a.stop), range(next_b, b.stop))


def _compute_key_levels(steps: Sequence[Summary]) -> tuple[list[Hashable], ...]:
    """Return keys for `steps`: by digest, which survives a pass's renaming; by pass and pipeline; by pass."""
    passes: list[Hashable] = [(step["pass"], (step["pipeline"] or "").rpartition("/")[2]) for step in steps]
    outcomes: list[Hashable] = [
        (step["digest"], name if last and last["digest"] == step["digest"] else None)
        for last, step, name in zip([None, *steps], steps, passes)
    ]
    return (
        outcomes,
        passes,
        [name if step["pass"] == "pipeline-start" else step["pass"] for step, name in zip(steps, passes)],
    )


def _describe_one_sided_change(a: Sequence[Summary], b: Sequence[Summary], row: Row) -> str | None:
    """Describe the pass of `row` if it changes the module in exactly one run; otherwise return None."""
    sides = (("first", a, row.a), ("second", b, row.b))
    changing = [
        f"{steps[index]['pass']}, which changes the module only in the {side}"
        for side, steps, index in sides
        if index and steps[index]["digest"] != steps[index - 1]["digest"]
    ]
    return changing[0] if len(changing) == 1 else None


def _format_reason(
    a: Sequence[Summary], b: Sequence[Summary], rows: Sequence[Row], first_difference: int | None
) -> str:
    if first_difference is None:
        return "The two runs have the same module after every pass."
    if first_difference:
        row = rows[first_difference]
        both = f"{a[row.a or 0]['pass']}, which leaves a different module in each"
        where = f"The runs first differ at {_describe_one_sided_change(a, b, row) or both}"
    else:
        first = next(filter(None, (_describe_one_sided_change(a, b, row) for row in rows)), None)
        where = "The runs start from different modules" + (f". Their passes first differ at {first}" if first else "")
    return f"{where}{', but they end with the same' * rows[-1].is_equal}."


def align_traces(a: Sequence[Summary], b: Sequence[Summary]) -> Alignment:
    """Return the alignment of the steps `a` and `b`, which must both be non-empty."""
    pairs = [
        (0, 0),
        *_align_ranges(list(zip(_compute_key_levels(a), _compute_key_levels(b))), range(1, len(a)), range(1, len(b))),
    ]
    rows, first_result_difference, step_a, step_b = [], None, a[0], b[0]
    for index, (i, j) in enumerate(pairs):
        step_a, step_b = step_a if i is None else a[i], step_b if j is None else b[j]
        rows.append(Row(i, j, step_a["digest"] == step_b["digest"]))
        if "unchecked" not in (step_a["check"], step_b["check"]):
            if (step_a["check"], step_a["error"]) == (step_b["check"], step_b["error"]):
                first_result_difference = None
            elif first_result_difference is None:
                first_result_difference = index
    first_difference = next((index for index, row in enumerate(rows) if not row.is_equal), None)
    return Alignment(rows, first_difference, first_result_difference, _format_reason(a, b, rows, first_difference))
