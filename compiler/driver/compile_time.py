"""Explains a slow compilation: the slowest passes, those that grow the module, and pipelines that oscillate."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from passlens.compiler.analysis.fingerprint import Fingerprinter
from passlens.compiler.trace.report import CompileTime, Oscillation, PassCost
from passlens.compiler.trace.step import Step

_MAX_PASSES = 5
_MIN_ROUNDS = 3


def _get_seconds(step: Step) -> float | None:
    return step.snapshot.estimated_seconds if step.snapshot.seconds is None else step.snapshot.seconds


def _sum_seconds(steps: Sequence[Step]) -> float | None:
    known = [seconds for step in steps if (seconds := _get_seconds(step)) is not None]
    return sum(known) if known else None


def _split_pipeline_runs(steps: Sequence[Step]) -> list[list[Step]]:
    """Group `steps` by the run of their pipeline. A run continues across the pipelines nested in it."""
    runs: list[list[Step]] = []
    open_runs: dict[str, list[Step]] = {}
    for step in steps:
        pipeline = step.snapshot.pipeline or ""
        open_runs = {name: run for name, run in open_runs.items() if f"{pipeline}/".startswith(f"{name}/")}
        if pipeline not in open_runs:
            runs.append(open_runs.setdefault(pipeline, []))
        open_runs[pipeline].append(step)
    return runs


def _group_by_pass(steps: Sequence[Step]) -> dict[str, list[Step]]:
    groups = defaultdict(list)
    for step in steps:
        groups[step.pass_name].append(step)
    return groups


def _has_repeated_result(rounds: Sequence[Step], fingerprinter: Fingerprinter) -> bool:
    """Return whether the last of one pass's `rounds` leaves the same module as one of the two before it."""
    *earlier, last = rounds[-_MIN_ROUNDS:]
    return len(rounds) >= _MIN_ROUNDS and any(
        fingerprinter.compute_digest(step.module) == fingerprinter.compute_digest(last.module)
        for step in earlier
        if step.instructions == last.instructions
    )


def _iter_oscillations(steps: Sequence[Step]) -> Iterator[Oscillation]:
    fingerprinter = Fingerprinter()
    for run in _split_pipeline_runs(steps):
        groups = _group_by_pass([step for step in run if step.changed])
        repeating = {name: rounds for name, rounds in groups.items() if _has_repeated_result(rounds, fingerprinter)}
        if repeating and (pipeline := run[0].snapshot.pipeline):
            yield Oscillation(
                pipeline=pipeline,
                passes=tuple(repeating),
                round_count=max(map(len, repeating.values())),
                first_step=min(rounds[0].index for rounds in repeating.values()),
                last_step=max(rounds[-1].index for rounds in repeating.values()),
            )


def analyze_compile_time(steps: Sequence[Step]) -> CompileTime:
    """Return the costs of the passes in `steps`, which are all those of one trace."""
    costs = [
        PassCost(
            pass_name=name,
            run_count=len(runs),
            seconds=_sum_seconds(runs),
            added_instructions=sum(step.instructions - steps[step.index - 1].instructions for step in runs),
        )
        for name, runs in _group_by_pass(steps[1:]).items()
    ]
    slowest = sorted((cost for cost in costs if cost.seconds), key=lambda cost: -(cost.seconds or 0))
    growing = sorted((cost for cost in costs if cost.added_instructions > 0), key=lambda cost: -cost.added_instructions)
    return CompileTime(
        seconds=_sum_seconds(steps),
        is_estimated=any(step.snapshot.estimated_seconds is not None for step in steps),
        slowest=tuple(slowest[:_MAX_PASSES]),
        growing=tuple(growing[:_MAX_PASSES]),
        oscillations=tuple(_iter_oscillations(steps)),
    )
