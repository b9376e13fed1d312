"""`passlens compare`."""

import json
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from passlens.compiler.api.comparison import Comparison, compare_tracers, pair_modules
from passlens.compiler.api.inspection import get_label
from passlens.compiler.api.modules import parse_passes
from passlens.compiler.api.tracing import Tracer

from .trace import Reporter, open_paths

_MAX_OP_KINDS = 6


def _describe_op_differences(tracers: Sequence[Tracer], comparison: Comparison) -> Iterator[str]:
    """Yield, for each run, the operations that it has more of at the first row that differs."""
    rows = comparison.rows[: (comparison.first_difference or 0) + 1]
    steps = (max(row[side] or 0 for row in rows) for side in range(2))
    a, b = (Counter(map(get_label, run.steps[step].module.iter_ops())) for run, step in zip(tracers, steps))
    for side, extra_ops in (("first", a - b), ("second", b - a)):
        if extra_ops:
            listed = ", ".join(f"{count:,} {kind}" for kind, count in extra_ops.most_common(_MAX_OP_KINDS))
            yield f"There the {side} has more of: {listed}{' and others' * (len(extra_ops) > _MAX_OP_KINDS)}."


def _print_comparison(tracers: Sequence[Tracer], comparison: Comparison) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    console, names, reports = Console(highlight=False), [], (comparison.a, comparison.b)
    side_columns = [Column(header, justify="right", no_wrap=True) for header in ("First", "Error", "Second", "Error")]
    table = Table(Column("Pass", overflow="fold"), *side_columns, "Modules", box=None, header_style="bold")
    for index, row in enumerate(comparison.rows):
        steps = [
            None if number is None else run.steps[number].to_dict() for run, number in zip(reports, (row.a, row.b))
        ]
        names.append(" / ".join(dict.fromkeys(step["pass"] for step in steps if step)))
        if not index or any(step and step["changed"] for step in steps):
            cells = []
            for step in steps:
                error = step and (f"{step['error']:.1e}" if step["check"] == "agrees" and step["error"] else "")
                flag = step["check"] if step and step["check"] != "agrees" else ""
                cells += [f"{step['index']}: {step['instructions']:,}" if step else "", error or flag]
            state = (
                Text("first difference", "bold red")
                if index == comparison.first_difference
                else "same"
                if row.is_equal
                else "differ"
            )
            table.add_row(Text(names[-1]), *cells, state)
    console.print(Text(" and ".join(dict.fromkeys(report.module for report in reports)), "bold"))
    console.print(table)
    lines = [f"{side}: {run.verdict}. {run.reason}" for side, run in zip(("First", "Second"), reports)]
    lines += [
        "",
        comparison.reason,
        *(_describe_op_differences(tracers, comparison) if comparison.first_difference is not None else ()),
    ]
    if comparison.first_result_difference is not None:
        lines.append(f"Their results differ from {names[comparison.first_result_difference]} on.")
    lines += ["", f"{comparison.outputs.result}: {comparison.outputs.reason}"]
    console.print(
        Text("\n".join(["Each side shows its step and its number of instructions.", "", *lines])), soft_wrap=True
    )


def _iter_summary_lines(comparisons: Sequence[Comparison]) -> Iterator[str]:
    """Yield the count of each result, and then the outputs that are not identical, most different first."""
    ranked = sorted(comparisons, key=lambda comparison: (comparison.rank, -(comparison.outputs.max_error or 0)))
    counts = Counter(comparison.outputs.result for comparison in ranked)
    yield f"{len(ranked)} pairs of modules: " + ", ".join(f"{count} {result}" for result, count in counts.items())
    for comparison in ranked[: len(ranked) - counts["identical"]]:
        yield f"  {comparison.outputs.result}: {comparison.a.module}. {comparison.outputs.reason}"


def compare_paths(
    paths: tuple[Path, Path],
    inputs: Path | None,
    passes: tuple[str | None, str | None],
    module: str | None,
    reporter: Reporter,
) -> int:
    """Trace and compare the modules of both `paths`, with each side's `passes`. Return 1 if a pair differs, else 0."""
    for pass_list in filter(None, passes):
        parse_passes(pass_list)  # fail before the files are read
    has_difference, comparisons = False, []
    with open_paths(paths[:1], inputs, module=module) as first, open_paths(paths[1:], inputs, module=module) as second:
        pairs = pair_modules(first, second)
        for index, pair in enumerate(pairs):
            tracers = [reporter.trace_source(source) for source in map(reporter.session.open_source, pair, passes)]
            comparison = compare_tracers(*tracers)
            has_difference |= comparison.first_difference is not None or comparison.outputs.result == "different"
            if reporter.as_json:
                print(json.dumps(comparison.to_dict()), flush=True)
            elif not index or comparison.outputs.result != "identical" or comparison.first_difference is not None:
                print(end="\n" * bool(index))
                _print_comparison(tracers, comparison)
            comparisons.append(comparison)
        for side, discovered in enumerate((first, second)):
            if unpaired_names := [
                candidate.name for candidate in discovered if all(candidate is not pair[side] for pair in pairs)
            ]:
                print(f"Only {paths[side]} has {', '.join(unpaired_names)}.", file=sys.stderr)
    if len(comparisons) > 1 and not reporter.as_json:
        print("", *_iter_summary_lines(comparisons), sep="\n")
    return int(has_difference)
