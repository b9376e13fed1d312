"""`passlens opt`."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from passlens.app.cli.files import read_modules
from passlens.app.cli.progress import progress_bar
from passlens.compiler.api import PassFailed
from passlens.compiler.api.modules import (
    Lineage,
    Module,
    PassResult,
    ScheduledPass,
    format_module,
    open_platform,
    parse_passes,
    run_passes,
)


def _iter_pass_results(module: Module, passes: Sequence[ScheduledPass], target: int) -> Iterator[PassResult]:
    with progress_bar("Running passes") as update:
        for completed, outcome in enumerate(run_passes(module, passes, target), 1):
            if outcome.failure:
                raise PassFailed(outcome.failure)
            update("Running passes", completed, len(passes))
            yield outcome


def apply_passes(module: Module, passes: Sequence[ScheduledPass], target: int) -> Module:
    """Return `module` after `passes` for the GPU generation `target`. Raise PassFailed if one fails."""
    for outcome in _iter_pass_results(module, passes, target):
        module = outcome.module
    return module


def _format_remarks(lineage: Lineage) -> str:
    fired = (f"// {rewrite.rule} fired on {rewrite.anchor}\n" for rewrite in lineage.rewrites)
    declined = (f"// {rule} declined {anchor}: {reason}\n" for rule, anchor, reason in lineage.declines)
    return "".join((*fired, *declined))


def print_after_passes(file: Path, passes: str, split: bool, target: str | None, remarks: bool = False) -> None:
    """Print each module in `file` after `passes`. With `remarks`, append the rules that fired or declined."""
    scheduled, platform = parse_passes(passes), open_platform("cpu", target)
    for index, module in enumerate(read_modules(file, split)):
        comments = ""
        for outcome in _iter_pass_results(module, scheduled, platform.target):
            module = outcome.module
            comments += _format_remarks(outcome.lineage) if remarks else ""
        text = format_module(module, keep_names=remarks) + comments
        sys.stdout.buffer.write((("\n// -----\n" if index else "") + text).encode())
