"""Executes and checks the snapshots of a source, one at a time."""

import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from typing import cast

from passlens.compiler.analysis.entry_signature import get_input_slots
from passlens.compiler.checker.checker import Checker
from passlens.compiler.checker.equivalence.comparison import Divergence
from passlens.compiler.checker.equivalence.meaning import Change
from passlens.compiler.checker.equivalence.region_cache import RegionCache
from passlens.compiler.checker.hazards.checker import HazardChecker
from passlens.compiler.checker.hazards.hazard import Hazard
from passlens.compiler.errors import PasslensError
from passlens.compiler.ir import Module
from passlens.compiler.ir.lineage import Lineage
from passlens.compiler.profiling.kernel_info import get_peak_bytes
from passlens.compiler.runtime.inputs.dynamic_sizes import is_dynamic_slot
from passlens.compiler.runtime.inputs.npz import HostArray
from passlens.compiler.runtime.interpreter.devices import Platform
from passlens.compiler.runtime.interpreter.iteration_limit import PROGRESS_LOGGER
from passlens.compiler.trace.report import (
    CompileTime,
    FindingReport,
    PrecisionLossReport,
    Report,
    StepReference,
    UncheckedKind,
)
from passlens.compiler.trace.snapshot import Snapshot, Source
from passlens.compiler.trace.step import BackendComparison, Culprit, Finding, Step

from .compile_time import analyze_compile_time
from .fault_localization import describe_culprit, describe_precision_loss, find_candidate_steps, find_faulty_rewrite
from .verdict import decide_verdict

_NO_MODULE = Module("", "hlo", {}, None)
_WINDOW_SECONDS = 3.0
"""How long snapshots are read before several processes check them."""


def _iter_windows(snapshots: Iterator[Snapshot], seconds: float) -> Iterator[list[Snapshot]]:
    """Yield the first of `snapshots` alone, and then as many at a time as are read in `seconds`."""
    window, deadline = [], 0.0
    try:
        for snapshot in snapshots:
            window.append(snapshot)
            if time.monotonic() < deadline:
                PROGRESS_LOGGER.info("Reading %s", snapshot.pass_name)
                continue
            yield window
            window, deadline = [], time.monotonic() + seconds
    except PasslensError:
        yield window
        raise
    yield window


class Tracer:
    def __init__(
        self, source: Source, platform: Platform, region_cache: RegionCache | None = None, process_count: int = 1
    ) -> None:
        self.source, self.platform = source, platform
        self.steps: list[Step] = []
        self._checker = Checker(platform, source.inputs, region_cache)
        self._process_count = process_count
        self._hazards = HazardChecker(source.load_final_module)
        self._finding: Finding | None = None
        self._first_findings: dict[str, FindingReport] = {}
        self._backend = BackendComparison()
        self._compile_time: CompileTime | None = None

    @property
    def inputs(self) -> Sequence[HostArray] | None:
        """The inputs that exposed the first divergence or, without one, those of the reported outputs."""
        return self._checker.inputs

    @property
    def legalized_module(self) -> Module | None:
        """The latest snapshot as one program on one device, with the first snapshot's signature."""
        return self._checker.module

    @property
    def divergence(self) -> Divergence | None:
        """The evidence for the first divergence, unless that is a fault at run time."""
        return self._checker.divergence

    def run(self) -> Generator[Step]:
        """Yield each step once it is checked. The report is final when the iterator is exhausted."""
        for window in _iter_windows(self.source.snapshots(), _WINDOW_SECONDS if self._process_count > 1 else 0):
            changes = self._list_changes(window)
            with self._checker.check_ahead([change for change in changes if change], self._process_count):
                for snapshot, change in zip(window, changes):
                    self.steps.append(step := self._check_snapshot(snapshot, change))
                    self._record_findings(step)
                    yield step
        self._compile_time = analyze_compile_time(self.steps)
        if (
            "first_divergence" not in self._first_findings
            and self.steps
            and self.steps[-1].finding.check != "unchecked"
        ):
            self._compare_with_backend()

    def _list_changes(self, snapshots: Sequence[Snapshot]) -> list[Change | None]:
        """Return the change that each of the next `snapshots` makes, or None if it makes none or is unreadable."""
        changes: list[Change | None] = []
        before = self.steps[-1].module if self.steps else None
        for index, snapshot in enumerate(snapshots, len(self.steps)):
            if snapshot.module and snapshot.module is not before:
                changes.append(Change(index, before := snapshot.module, snapshot.lineage.compute_counterparts()))
            else:
                changes.append(None)
        return changes

    def _check_snapshot(self, snapshot: Snapshot, change: Change | None) -> Step:
        last = self.steps[-1] if self.steps else None
        before, index = last.module if last else _NO_MODULE, len(self.steps)
        module = snapshot.module or before
        if change:
            self._finding = self._checker.check_step(change)
        hazard = snapshot.module and self._hazards.find_new_hazard(module, snapshot.invariants)
        if hazard and self._finding and (self._finding.check != "diverges" or module is before):
            self._finding = self._create_hazard_finding(self._finding, hazard)
        finding = self._finding
        if (
            finding is None
            or snapshot.failure
            or (snapshot.problem and (finding.check != "diverges" or module is before))
        ):
            kind: UncheckedKind = "failed" if snapshot.failure else "missing-snapshot"
            finding = Finding("unchecked", snapshot.failure or snapshot.problem, unchecked_kind=kind)
        if last and module is before:
            return replace(last, index=index, snapshot=snapshot, changed=False, finding=finding)
        return Step(index, snapshot, module, bool(last), finding, module.instruction_count, get_peak_bytes(module))

    def _create_hazard_finding(self, finding: Finding, hazard: Hazard) -> Finding:
        """Return `finding` as a divergence since the last readable snapshot, which did not have `hazard`."""
        since = next(step.index for step in reversed(self.steps) if step.snapshot.module)
        culprit = Culprit(hazard.instruction)
        return Finding(
            "diverges",
            hazard.message,
            culprit,
            since,
            error=finding.error,
            outputs=finding.outputs,
            coverage=finding.coverage,
            is_hazard=True,
        )

    def _record_findings(self, step: Step) -> None:
        finding, first_findings = step.finding, self._first_findings
        if finding.check == "diverges" and "first_divergence" not in first_findings:
            first_findings["first_divergence"] = self._describe_divergence(step)
        if finding.check == "drifts" and "first_drift" not in first_findings:
            first_findings["first_drift"] = describe_culprit(step, finding.culprit, self.steps[step.index - 1].module)
        if finding.instability and "first_instability" not in first_findings:
            first_findings["first_instability"] = describe_culprit(
                step, finding.instability, self.steps[step.index - 1].module
            )
        elif not finding.instability and finding.check in ("agrees", "drifts"):
            # A result that a later pass restores never reaches the user.
            first_findings.pop("first_instability", None)
        if finding.first_nan and "first_nan" not in first_findings:
            first_findings["first_nan"] = describe_culprit(step, finding.first_nan)
        if (loss := self._checker.precision_loss) and "first_precision_loss" not in first_findings:
            first_findings["first_precision_loss"] = describe_precision_loss(step, loss)

    def _describe_divergence(self, step: Step) -> FindingReport:
        since = step.finding.since
        finding_report = describe_culprit(
            step, step.finding.culprit, None if since is None else self.steps[since].module
        )
        first, *others = find_candidate_steps(self.steps, since)

        def is_wrong(module: Module, lineage: Lineage) -> bool:
            return self._checker.has_divergence(module, lineage.compute_counterparts())

        rewrite = None if others else find_faulty_rewrite(step, finding_report.instruction or "", is_wrong)
        ends = tuple(StepReference(step=end.index, pass_name=end.pass_name) for end in (first, step))
        return replace(
            finding_report,
            since=since,
            range=ends if others else None,
            rule=rewrite.rule if rewrite else None,
            anchor=rewrite.anchor if rewrite else None,
            provoked=step.finding.is_edge_case,
            region_only=self.divergence is not None and self.divergence.inputs is None,
        )

    def _compare_with_backend(self) -> None:
        self._backend = self._checker.compare_with_backend(self.source.observed)
        if self._backend.first_nan:
            self._first_findings.setdefault("first_nan", describe_culprit(self.steps[-1], self._backend.first_nan))
        if self._backend.instability:
            self._first_findings.setdefault(
                "first_instability", describe_culprit(self.steps[-1], self._backend.instability)
            )

    def build_report(self) -> Report:
        """Return the report on the steps so far, of which there must be at least one."""
        slots, execution = get_input_slots(self.steps[0].module.entries), self.source.execution
        first_findings = {name: replace(x, execution=execution) for name, x in self._first_findings.items()}
        assumed_calls = tuple(self._checker.assumed_calls)
        verdict, reason = decide_verdict(self.steps, first_findings, self._backend, assumed_calls)
        return Report(
            module=self.source.name,
            device=self.platform.device.name,
            target=f"sm_{self.platform.target}",
            inputs="generated" if self.source.inputs is None else "given",
            dynamic_sizes={
                slot.name: array.shape or array.item()
                for slot, array in zip(slots, self.inputs or ())
                if is_dynamic_slot(slot)
            },
            verdict=verdict,
            reason=reason,
            first_divergence=first_findings.get("first_divergence"),
            first_instability=first_findings.get("first_instability"),
            first_drift=first_findings.get("first_drift"),
            first_nan=first_findings.get("first_nan"),
            first_precision_loss=cast("PrecisionLossReport | None", first_findings.get("first_precision_loss")),
            compile_time=self._compile_time,
            assumed_calls=assumed_calls,
            peak_bytes=self.steps[-1].peak_bytes,
            steps=tuple(step.build_report() for step in self.steps),
        )
