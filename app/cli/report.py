"""Prints a report as text."""

import re
from collections.abc import Iterator, Mapping, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from passlens.compiler.api import InputError
from passlens.compiler.api.sources import DUMP_FLAGS, SEVERAL_PASSES, is_dump_file
from passlens.compiler.api.sources import Text as Attachment
from passlens.compiler.api.tracing import (
    FindingReport,
    Report,
    StepReport,
    describe_compile_time,
    describe_findings,
    format_instruction,
)

_MAX_UNABRIDGED_ROWS = 20
_COLORS = {"agrees": "green", "drifts": "yellow", "unchecked": "magenta"}
_TOTAL_BYTES = re.compile(r"^Total bytes(?: used)?: \d+ \((.*)\)", re.MULTILINE)


def _style_verdict(report: Report) -> tuple[str, str]:
    return report.verdict, "bold " + _COLORS.get(report.verdict, "red")


def _format_time(step: StepReport) -> str:
    if step.seconds is not None:
        return f"{step.seconds * 1000:,.1f} ms"
    return "" if step.estimated_seconds is None else f"~{step.estimated_seconds * 1000:,.0f} ms"


def _build_step_table(steps: Sequence[StepReport]) -> Table:
    """Return the table of `steps`. A long dump's unchanged steps, about two thirds of them, are omitted."""
    omits_unchanged = len(steps) > _MAX_UNABRIDGED_ROWS and is_dump_file(steps[0].snapshot or "")
    numeric_columns = [Column(header, justify="right", no_wrap=True) for header in ("Time", "Instructions", "Error")]
    name_columns = Column("Step", justify="right"), Column("Pass", overflow="fold")
    table = Table(*name_columns, *numeric_columns, Column("Check", no_wrap=True), box=None, header_style="bold")
    for previous, step in zip([None, *steps], steps):
        count = step.instructions
        change = count - (previous or step).instructions
        is_unchanged = previous and not step.changed and (step.check, step.note) == (previous.check, previous.note)
        if not (is_unchanged and omits_unchanged):
            table.add_row(
                str(step.index),
                Text(step.pass_name),
                _format_time(step),
                f"{count:,}" if not change else f"({change:+,}) {count:,}",
                "" if is_unchanged or step.error is None else f"{step.error:.1e}",
                Text("no change") if is_unchanged else Text(step.check, _COLORS.get(step.check, "red")),
                style="dim" if is_unchanged else None,
            )
    return table


def _describe_attachments(attachments: Mapping[str, Attachment]) -> Iterator[str]:
    """Yield a description of each kind of information that the dump's `attachments` add."""
    for name, read in attachments.items():
        if name.endswith("memory-usage-report.txt"):
            try:
                yield from (f"memory use ({total})" for total in _TOTAL_BYTES.findall(read())[:1])
            except InputError:
                continue
    if "priority_fusion_dump.txt" in attachments:
        yield "fusion reasons"
    if any(name.endswith("ptx") for name in attachments):
        yield "PTX"
    if any(".triton-" in name for name in attachments):
        yield "Triton stages"


def _print_finding(console: Console, finding: FindingReport) -> None:
    values = finding.after and f"{finding.before} before and {finding.after} after"
    details = {
        "Instruction": finding.instruction and format_instruction(finding),
        "Counterpart": finding.counterpart,
        "Iteration": finding.turn,
        "Values": values and values + f", at {list(finding.element or ())}" * bool(finding.element),
        "Rewrite": finding.rule and f"{finding.rule}, on {finding.anchor}",
        "Snapshot": finding.snapshot,
    }
    for title, value in details.items():
        if value is not None:
            console.print(Text.assemble((f"  {title:<12}", "dim"), str(value)), soft_wrap=True)


def print_table(report: Report, attachments: Mapping[str, Attachment]) -> None:
    """Print the steps, the verdict and the findings of `report`, and say which `attachments` the browser shows."""
    console, table = Console(highlight=False), _build_step_table(report.steps)
    setting = f" on {report.device} as {report.target}, with {report.inputs} inputs"
    console.print(Text.assemble((report.module, "bold"), setting))
    for name, shape in report.dynamic_sizes.items():
        console.print(Text(f"{name} {f'has the shape {list(shape)}' if isinstance(shape, tuple) else f'is {shape}'}"))
    console.print(table)
    notes = list(describe_compile_time(report.compile_time)) if report.compile_time else []
    if omitted_count := len(report.steps) - table.row_count:
        notes.append(f"{omitted_count} steps that changed nothing are not shown.")
    if descriptions := ", ".join(_describe_attachments(attachments)):
        notes.append(f"'passlens serve' also shows the dump's {descriptions}.")
    if any(step.pass_name.startswith(SEVERAL_PASSES) for step in report.steps):
        notes.append(f"The dump lacks some passes' files. For all of them, add {DUMP_FLAGS} to XLA_FLAGS.")
    for note in notes:
        console.print(Text(note, "dim"), soft_wrap=True)
    console.print(Text.assemble("\n", _style_verdict(report), ": ", report.reason), soft_wrap=True)
    if finding := report.first_divergence or report.first_instability or report.first_drift:
        _print_finding(console, finding)
    for sentence in describe_findings(report):
        console.print(Text(f"\n{sentence}"), soft_wrap=True)
    if report.first_divergence:
        console.print(Text("\n'passlens reduce' minimizes this for a bug report.", "dim"))


def print_line(report: Report) -> None:
    """Print the verdict of `report` on one line."""
    line = Text.assemble(_style_verdict(report), ": ", (report.module, "bold"), f", with {report.inputs} inputs")
    Console(highlight=False).print(line, soft_wrap=True)
