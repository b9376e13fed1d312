"""`passlens record`."""

import math
import shlex
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from passlens.app.cli.recording.attachments import save_diagnosis, save_source_excerpts
from passlens.app.cli.recording.launch import Recording, format_dump_flags, run_with_dump
from passlens.app.cli.recording.pruner import Pruner
from passlens.app.cli.recording.summary import format_summary, is_unremarkable
from passlens.compiler.api import InputError
from passlens.compiler.api.sources import (
    LAST_STAGE,
    DiscoveredModule,
    Snapshot,
    Source,
    group_by_module,
    parse_execution_file_name,
)
from passlens.compiler.api.tracing import Report, Tracer

from .trace import Reporter, build_diagnosed_report, open_paths

_INTERRUPTED_EXIT_CODES = (-signal.SIGINT, -signal.SIGTERM, 128 + signal.SIGINT, 128 + signal.SIGTERM)
_COMMAND_FAILED_EXIT_CODE = 4
_PROGRESS_INTERVAL_SECONDS = 5


def _print_to_stderr(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _create_dump_directory(output: Path | None) -> Path:
    try:
        if output is None:
            return Path(tempfile.mkdtemp(prefix="passlens-record-"))
        output.mkdir(parents=True, exist_ok=True)
        if any(output.iterdir()):
            raise InputError(f"{output} is not empty; a recording needs its own directory")
        return output.resolve()
    except OSError as error:
        raise InputError(f"cannot create {output or 'a temporary directory'}: {error.strerror}") from None


def _describe_exit(exit_code: int) -> str:
    return (
        f"was ended by signal {-exit_code} ({signal.strsignal(-exit_code)})"
        if exit_code < 0
        else f"exited with {exit_code}"
    )


def _append_abort_step(source: Source, discovered: DiscoveredModule, exit_code: int) -> Source:
    """Return `source`, with a failed or unchecked step appended if the command exited before XLA's last stage."""
    dumps = group_by_module(discovered.files)
    if not dumps or exit_code == 0 or (last := dumps[0].snapshots[-1]).after == LAST_STAGE:
        return source
    name = f"the pass after {last.after}" if last.before is None else f"{last.before} or a later pass"
    reason = f"XLA stopped compiling in {name}, and the program {_describe_exit(exit_code)}"
    abort_snapshot = (
        Snapshot(name, None, problem=reason)
        if exit_code in _INTERRUPTED_EXIT_CODES
        else Snapshot(name, None, failure=reason)
    )

    def iter_snapshots() -> Iterator[Snapshot]:
        # `ending` replaces the importer's last step, which has no file and only says that the dump is incomplete.
        yield from (snapshot for snapshot in source.snapshots() if snapshot.file)
        yield abort_snapshot

    return replace(source, snapshots=iter_snapshots)


class _ProgressLog:
    """Prints progress lines where stderr is not a terminal, and so shows no progress bar."""

    def __init__(self) -> None:
        self._next_line_time = math.inf if sys.stderr.isatty() else 0.0

    def wrap_source(self, source: Source, label: str) -> Source:
        """Return `source`, printing `label` and the step number at intervals while its snapshots are read."""

        def read_snapshots() -> Iterator[Snapshot]:
            for number, snapshot in enumerate(source.snapshots(), 1):
                if time.monotonic() >= self._next_line_time:
                    _print_to_stderr(f"Checking {label}, step {number} of {source.step_count}")
                    self._next_line_time = time.monotonic() + _PROGRESS_INTERVAL_SECONDS
                yield snapshot

        return replace(source, snapshots=read_snapshots)


def _trace_executions(
    discovered: DiscoveredModule, exit_code: int, reporter: Reporter, log_progress: Callable[[Source], Source]
) -> Tracer:
    """Check each captured execution in order, until one shows a fault: the first may be a warm-up on zeros.

    Only the reported execution's files are kept, so that the dump gives the same verdict when it is opened again.
    """
    execution_indices = {name: parsed[0] for name in discovered.files if (parsed := parse_execution_file_name(name))}
    worst: tuple[Report, Source, Tracer, int] | None = None
    for index in sorted(set(execution_indices.values())) or [0]:
        files = {name: path for name, path in discovered.files.items() if execution_indices.get(name, index) == index}
        source = _append_abort_step(
            reporter.session.open_source(replace(discovered, files=files), ""), discovered, exit_code
        )
        if worst is None or source.inputs:
            tracer = reporter.trace_source(log_progress(source))
            report = tracer.build_report()
            if worst is None or _get_severity(report, source) > _get_severity(*worst[:2]):
                worst = report, source, tracer, index
            if report.verdict not in ("agrees", "unchecked"):
                break
    assert worst is not None
    tracer, reported_index = worst[2:]
    for name, index in execution_indices.items():
        if index != reported_index:
            discovered.files[name].unlink()
    return tracer


def _get_severity(report: Report, source: Source) -> tuple[int, ...]:
    """Return a key that ranks a fault above `agrees`, and `agrees` above `unchecked`, which is least informative.

    First comes the execution in which an output stopped being finite, unless another shows a fault.
    """
    rank = {"unchecked": 0, "agrees": 1}.get(report.verdict, 2)
    non_finite_count = sum(not np.isfinite(array).all() for array in source.observed or ())
    return rank == 2, non_finite_count, rank, bool(report.first_precision_loss), bool(report.first_drift)


def _report_modules(directory: Path, recording: Recording, module: str | None, reporter: Reporter) -> None:
    """Print the steps of each module that has a finding, or every module's JSON, and then the summary."""
    reports, without_outputs, progress = [], [], _ProgressLog()
    with open_paths([directory], module=module) as modules:
        for number, discovered in enumerate(modules, 1):
            label = f"module {number} of {len(modules)}: {discovered.name}"
            log_progress = partial(progress.wrap_source, label=label)
            tracer = _trace_executions(discovered, recording.exit_code, reporter, log_progress)
            environment = recording.environments.get(next(iter(discovered.files.values())).parent.name)
            report, source = build_diagnosed_report(tracer, environment), tracer.source
            if reporter.as_json or not is_unremarkable(report):
                reporter.print_report(report, source)
            save_source_excerpts(discovered, report)
            save_diagnosis(discovered, report)
            reports.append(report)
            if report.inputs == "given" and source.observed is None:
                without_outputs.append(report)
    separator = "" if reporter.as_json or all(map(is_unremarkable, reports)) else "\n"
    print(
        separator + format_summary(reports, without_outputs),
        file=sys.stderr if reporter.as_json else sys.stdout,
        flush=True,
    )


def record_command(command: Sequence[str], output: Path | None, module: str | None, reporter: Reporter) -> int:
    """Run `command`, dumping into `output`; report the modules matching `module`; return the exit code."""
    directory = _create_dump_directory(output)
    pruner = Pruner(directory)
    try:
        recording = run_with_dump(command, directory, pruner, reporter.as_json)
    finally:
        is_empty = not any(directory.iterdir())
        if is_empty and output is None:
            directory.rmdir()
    exit_code = recording.exit_code
    if is_empty and exit_code:
        _print_to_stderr(f"The command {_describe_exit(exit_code)} before XLA compiled anything.")
        return _COMMAND_FAILED_EXIT_CODE
    if is_empty:
        raise InputError(
            f"the command {_describe_exit(exit_code)} and XLA compiled nothing in it. If it compiles in a container "
            f"or on another machine, set XLA_FLAGS='{format_dump_flags(Path('DIR'))}' there, "
            "and run 'passlens trace DIR'"
        )
    try:
        _report_modules(directory, recording, module, reporter)
    finally:
        if pruner.dropped:
            _print_to_stderr(
                f"The dump reached {pruner.budget / 1e6:,.0f} MB, so the last {pruner.dropped} modules were left out."
            )
        if exit_code:
            _print_to_stderr(
                f"The command {_describe_exit(exit_code)}. These are the modules that XLA had dumped by then."
            )
        _print_to_stderr(f"\nTo look at the passes: passlens serve {shlex.quote(str(directory))}")
    return _COMMAND_FAILED_EXIT_CODE if exit_code and reporter.exit_code != 1 else reporter.exit_code
