"""Comparing two runs: their passes, and their outputs on the same inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from passlens.compiler.analysis.fingerprint import Fingerprinter
from passlens.compiler.diff.trace_alignment import Alignment, Row, align_traces
from passlens.compiler.driver.diagnosis.output_comparison import FinishedRun, compare_outputs, create_incomparable
from passlens.compiler.driver.discovery import DiscoveredModule
from passlens.compiler.driver.tracer import Tracer
from passlens.compiler.runtime.inputs.npz import HostArray
from passlens.compiler.trace.comparison import DifferenceReport, OutputComparison
from passlens.compiler.trace.report import Report
from passlens.compiler.trace.snapshot import Snapshot, Source
from passlens.compiler.trace.step import Finding, Step


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Two runs of one program. `to_dict` gives the keys of `passlens compare --json`."""

    outputs: OutputComparison
    reason: str
    """Where the passes first differ."""
    rows: Sequence[Row] = field(repr=False)
    first_difference: int | None
    first_result_difference: int | None
    a: Report = field(repr=False)
    b: Report = field(repr=False)

    @property
    def rank(self) -> int:
        """Lower for outputs that differ more."""
        return ("different", "incomparable", "rounding", "identical").index(self.outputs.result)

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `passlens compare --json` prints."""
        alignment = Alignment(
            list(self.rows), self.first_difference, self.first_result_difference, self.reason
        ).to_json()
        return {"outputs": self.outputs.to_dict(), **alignment, "a": self.a.to_dict(), "b": self.b.to_dict()}


def pair_modules(
    first: Sequence[DiscoveredModule], second: Sequence[DiscoveredModule]
) -> list[tuple[DiscoveredModule, DiscoveredModule]]:
    """Pair modules by name and then in order of compilation. If no name is shared, pair the first of each side."""
    unpaired, partners = sorted(second, key=lambda module: min(module.files)), {}
    for discovered in sorted(first, key=lambda module: min(module.files)):
        if other := next((other for other in unpaired if other.name == discovered.name), None):
            unpaired.remove(other)
            partners[id(discovered)] = other
    pairs = [(discovered, partners[id(discovered)]) for discovered in first if id(discovered) in partners]
    return pairs or [(first[0], second[0])]


def _are_equal(a: Sequence[HostArray] | None, b: Sequence[HostArray] | None) -> bool:
    if a is None or b is None or len(a) != len(b):
        return False
    return all(x.shape == y.shape and x.tobytes() == y.tobytes() for x, y in zip(a, b))


def _summarize_steps(tracer: Tracer, report: Report) -> list[dict[str, Any]]:
    fingerprinter = Fingerprinter()
    return [
        summary.to_dict() | {"digest": fingerprinter.compute_digest(step.module)}
        for summary, step in zip(report.steps, tracer.steps)
    ]


def _compare_traced_outputs(tracers: Sequence[Tracer], reports: Sequence[Report]) -> OutputComparison:
    """Use the first of: a run's own inputs, those that exposed a divergence, and generated ones."""
    exposing = (tracer.inputs for tracer, report in zip(tracers, reports) if report.first_divergence)
    candidates = *(x.source.inputs for x in tracers), *exposing, *(x.inputs for x in tracers)
    inputs, runs = next((arrays for arrays in candidates if arrays is not None), ()), []
    for tracer, report in zip(tracers, reports):
        last_step = tracer.steps[-1]
        if tracer.legalized_module is None or last_step.snapshot.module is None:
            return create_incomparable(last_step.finding.note or "a run's last snapshot was not executed")
        observed = tracer.source.observed if _are_equal(tracer.source.inputs or (), inputs) else None
        has_witness = tracer.divergence is not None and _are_equal(tracer.divergence.inputs, inputs)
        is_wrong, has_fault = has_witness and last_step.finding.check == "diverges", report.verdict == "backend"
        runs.append(FinishedRun(last_step, tracer.legalized_module, tracer.platform, observed, has_fault, is_wrong))
    return compare_outputs(runs[0], runs[1], inputs)


def compare_tracers(a: Tracer, b: Tracer) -> Comparison:
    """Return the comparison of the finished traces `a` and `b`."""
    reports = a.build_report(), b.build_report()
    alignment = align_traces(*map(_summarize_steps, (a, b), reports))
    has_same_inputs = a.source.inputs is b.source.inputs or _are_equal(a.source.inputs, b.source.inputs)
    return Comparison(
        outputs=_compare_traced_outputs((a, b), reports),
        reason=alignment.reason,
        rows=alignment.rows,
        first_difference=alignment.first_difference,
        first_result_difference=alignment.first_result_difference if has_same_inputs else None,
        a=reports[0],
        b=reports[1],
    )
