"""`passlens reduce`."""

from collections.abc import Iterable
from pathlib import Path

from passlens.app.cli.files import write_bytes
from passlens.app.cli.progress import progress_bar
from passlens.compiler.api import CannotExecute, InputError
from passlens.compiler.api.sources import DiscoveredModule, Source
from passlens.compiler.api.tracing import build_reproducer_files, reduce_divergence

from .trace import Reporter


def reduce_first_divergence(
    sources: Iterable[tuple[DiscoveredModule, Source]], output_directory: Path, reporter: Reporter
) -> None:
    """Write a reproducer for the first of `sources` that diverges to `output_directory`."""
    if output_directory.is_dir() and any(output_directory.iterdir()):
        raise InputError(f"{output_directory} is not empty; --output must name a new directory")
    other_reports = []
    for _, source in sources:
        tracer = reporter.trace_source(source, until_divergence=True)
        if (report := tracer.build_report()).verdict != "diverges":
            other_reports.append(report)
            continue
        with progress_bar("Reducing"):
            reduction = reduce_divergence(tracer)
        files = build_reproducer_files(report, reduction)
        for name, content in files.items():
            write_bytes(output_directory / name, content)
        sizes = f"{reduction.before.instruction_count:,} and {reduction.after.instruction_count:,} instructions"
        summary = (
            f"Reduced to {sizes}"
            if reduction.is_reduced
            else f"No smaller subgraph diverges; the snapshots have {sizes}"
        )
        print(f"{report.reason}\n\n{summary}. {output_directory} has {', '.join(files)}.")
        return
    worst = next((report for report in other_reports if report.verdict != "agrees"), other_reports[0])
    error = CannotExecute if worst.verdict == "unchecked" else InputError
    raise error(f"no pass diverges, so there is nothing to reduce. {worst.reason}")
