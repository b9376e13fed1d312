"""`passlens trace`."""

import json
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from passlens.app.cli.files import write_bytes
from passlens.app.cli.progress import progress_bar
from passlens.compiler.api.modules import serialize_inputs
from passlens.compiler.api.real_compiler import PythonEnvironment, diagnose_fault
from passlens.compiler.api.sources import DiscoveredModule, Source
from passlens.compiler.api.tracing import Report, Session, Step, Tracer, open_modules, require_passes_apply


class Reporter:
    """Traces sources with a progress bar, prints their reports, and keeps the exit code of the worst verdict."""

    def __init__(self, device: str, target: str | None, as_json: bool = False, fail_on_drift: bool = False) -> None:
        self.session, self.as_json = Session(device, target), as_json
        self._fail_on_drift = fail_on_drift
        self._exit_codes: set[int] = set()
        self._was_one_line: bool | None = None

    @property
    def exit_code(self) -> int:
        return 1 if 1 in self._exit_codes else max(self._exit_codes, default=0)

    def trace_source(self, source: Source, until_divergence: bool = False) -> Tracer:
        """Trace `source`, up to its first divergence if `until_divergence` is set, and return the tracer."""
        with progress_bar(source.name) as update:

            def on_step(_: Tracer, step: Step) -> bool:
                update(f"{source.name}: {step.pass_name}", step.index + 1, source.step_count)
                return not (until_divergence and step.finding.check == "diverges")

            return self.session.trace_source(source, on_step)

    def print_report(self, report: Report, source: Source, is_secondary: bool = False) -> None:
        """Print `report` and record its exit code. With `is_secondary`, one that agrees without drift gets one line."""
        self._exit_codes.add({"agrees": 0, "unchecked": 3}.get(report.verdict, 1))
        self._exit_codes.add(int(self._fail_on_drift and report.first_drift is not None))
        if self.as_json:
            print(json.dumps(report.to_dict()), flush=True)
            return
        from passlens.app.cli.report import print_line, print_table

        is_one_line = is_secondary and report.verdict == "agrees" and not report.first_drift
        if self._was_one_line is not None and not (is_one_line and self._was_one_line):
            print()
        self._was_one_line = is_one_line
        if is_one_line:
            print_line(report)
        else:
            print_table(report, source.attachments)


@contextmanager
def open_paths(
    paths: Sequence[Path], inputs: Path | None = None, observed: Path | None = None, module: str | None = None
) -> Iterator[list[DiscoveredModule]]:
    """Yield the modules in `paths`, as `open_modules` does, with a progress bar while they are read."""
    with ExitStack() as stack:
        with progress_bar("Reading"):
            modules = stack.enter_context(open_modules(paths, inputs, observed, module))
        yield modules


def iter_sources(
    paths: Sequence[Path],
    inputs: Path | None,
    observed: Path | None,
    passes: str | None,
    module: str | None,
    session: Session,
) -> Iterator[tuple[DiscoveredModule, Source]]:
    """Yield each module in `paths` with its source, opening one at a time."""
    with open_paths(paths, inputs, observed, module) as modules:
        require_passes_apply(passes, modules)
        for discovered in modules:
            with progress_bar("Reading"):
                source = session.open_source(discovered, passes)
            yield discovered, source


def build_diagnosed_report(tracer: Tracer, environment: PythonEnvironment | None) -> Report:
    """Return the report of `tracer`, using the XLA of `environment`. Write any reproducer to a new directory."""
    with progress_bar("Compiling again"):
        report, files = diagnose_fault(tracer, environment)
    if files:
        output_directory = Path(tempfile.mkdtemp(prefix="passlens-reproducer-"))
        for name, content in files.items():
            write_bytes(output_directory / name, content)
        print(f"The reproducer for {report.module} is in {output_directory}", file=sys.stderr, flush=True)
    return report


def trace_sources(
    sources: Iterable[tuple[DiscoveredModule, Source]], save_inputs: Path | None, python: str | None, reporter: Reporter
) -> int:
    """Report on `sources` and return the exit code.

    `save_inputs` receives the inputs of the first module that diverges or, without one, of the first module.
    `python` is the interpreter whose XLA diagnoses a fault, if any.
    """
    has_diverged = False
    for index, (discovered, source) in enumerate(sources):
        tracer = reporter.trace_source(source)
        report = build_diagnosed_report(tracer, PythonEnvironment(python) if python else None)
        reporter.print_report(report, source, is_secondary=index > 0 and discovered.kind == "dump")
        diverges = report.verdict == "diverges"
        if save_inputs and (index == 0 or (diverges and not has_diverged)):
            write_bytes(save_inputs, serialize_inputs(tracer.inputs or (), tracer.steps[0].module))
        has_diverged |= diverges
    return reporter.exit_code
