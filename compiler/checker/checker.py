"""Checks each snapshot: its meaning in float64, and its rounding at declared precision."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from passlens.compiler.checker.equivalence.comparison import Divergence
from passlens.compiler.checker.equivalence.meaning import Agreement, Change, MeaningChecker
from passlens.compiler.checker.equivalence.region_cache import RegionCache
from passlens.compiler.checker.fork_pool import MAX_TASKS, ForkPool
from passlens.compiler.checker.legalize.legalizer import Legalizer, LegalModule
from passlens.compiler.checker.rounding.checker import RoundingChecker
from passlens.compiler.checker.rounding.kernel_checker import check_compiled
from passlens.compiler.errors import CannotExecute, ProgramFault
from passlens.compiler.ir import Module
from passlens.compiler.runtime.inputs.npz import HostArray
from passlens.compiler.runtime.interpreter.devices import Platform
from passlens.compiler.trace.step import BackendComparison, Culprit, Finding, PrecisionLoss, Unchecked

_SIGNATURE_CHANGE = Unchecked(
    "signature", "the entry's signature changed, so the snapshots on each side of it are compared among themselves"
)
_MARKED_ERROR_CHANGE = 0.1
MIN_PARALLEL_INSTRUCTIONS = 20_000
"""Over all snapshots to check. For fewer, starting processes costs more than it saves."""
_TASKS_PER_PROCESS = 4
_MIN_TASK_STEPS = 3
"""Each task also builds the graph of the snapshot before its first step."""


def _has_moved(before: Finding, after: Finding) -> bool:
    """Return whether the outputs at declared precision changed markedly from one rounding finding to the next."""
    if after.check != "drifts" or before.check != "drifts":
        return after.check == "drifts"
    old, new = before.error or 0, after.error or 0
    return abs(new - old) > _MARKED_ERROR_CHANGE * old


class Checker:
    """Legalizes each snapshot, and combines the findings on its meaning and its rounding."""

    def __init__(
        self, platform: Platform, inputs: Sequence[HostArray] | None = None, region_cache: RegionCache | None = None
    ) -> None:
        """Without `inputs`, it generates some."""
        self._platform, self._region_cache, self._has_diverged = platform, region_cache, False
        self._legalizer = Legalizer(inputs)
        self._legalized: dict[int, LegalModule | CannotExecute] = {}
        """By step, the snapshots that were legalized ahead."""
        self._pool: ForkPool[Agreement | None] | None = None
        self._pool_inputs: Sequence[HostArray] | None = None
        self._pool_steps: set[int] = set()
        self._start_segment(inputs)
        self.module: Module | None = None
        """The latest snapshot, legalized."""
        self.divergence: Divergence | None = None
        """The first, if comparing regions found it."""
        self.assumed_calls: dict[str, None] = {}
        """The targets of the uninterpreted calls in all snapshots so far."""

    def _start_segment(self, inputs: Sequence[HostArray] | None) -> None:
        """Start a sequence of snapshots that have the same signature."""
        self._rounding = RoundingChecker(self._platform, inputs)
        self._meaning = MeaningChecker(self._platform, self._region_cache)
        self._rounding_finding = Finding("agrees")
        self._unverified_instability: Culprit | None = None
        """One that started where the mathematics may have changed."""
        self._latest: Change | None = None
        self._last_clean: int | None = None

    @property
    def inputs(self) -> Sequence[HostArray] | None:
        """The inputs that exposed the first divergence or, without any, those that the outputs are shown for."""
        return (self.divergence and self.divergence.inputs) or self._rounding.inputs

    @property
    def precision_loss(self) -> PrecisionLoss | None:
        """Where the first snapshot that executed loses accuracy, if it does."""
        return self._rounding.precision_loss

    @contextmanager
    def check_ahead(self, changes: Sequence[Change], process_count: int) -> Iterator[None]:
        """Check the meaning of `changes`, the next arguments of `check_step`, in `process_count` other processes.

        Those only establish agreement. This process checks every other step again, so it alone decides the findings.
        """
        chain = self._legalize_changes(changes)
        instruction_count = sum(change.module.instruction_count for change in chain[1:])
        if min(process_count, len(chain) - 1) < 2 or instruction_count < MIN_PARALLEL_INSTRUCTIONS:
            yield
            return
        self._pool_inputs, self._pool_steps = self._get_meaning_inputs(), {change.step for change in chain[1:]}
        size = max(math.ceil((len(chain) - 1) / min(process_count * _TASKS_PER_PROCESS, MAX_TASKS)), _MIN_TASK_STEPS)
        parts = (chain[start : start + size + 1] for start in range(0, len(chain) - 1, size))
        tasks = [partial(self._meaning.iter_agreements, part, self._pool_inputs) for part in parts]
        with np.errstate(all="ignore"):
            self._pool = ForkPool(tasks, process_count)
        with closing(self._pool):
            yield

    def _legalize_changes(self, changes: Sequence[Change]) -> list[Change]:
        """Return the latest snapshot and the first of `changes` that can be compared with it, all legalized."""
        chain, is_comparable = [self._latest] if self._latest else [], True
        for change in changes:
            legal = self._legalized[change.step] = self._legalize_module(change.module)
            if is_comparable and isinstance(legal, LegalModule) and not legal.has_new_signature:
                chain.append(change._replace(module=legal.module))
            else:
                is_comparable = False
        return chain

    def _legalize_module(self, module: Module) -> LegalModule | CannotExecute:
        try:
            with np.errstate(all="ignore"):
                return self._legalizer.legalize_module(module)
        except CannotExecute as error:
            return error

    def _get_meaning_inputs(self) -> Sequence[HostArray] | None:
        return self._rounding.inputs if self._rounding.execution else None

    def check_step(self, change: Change) -> Finding:
        """Return the finding on the next snapshot that changed."""
        step = change.step
        try:
            with np.errstate(all="ignore"):
                finding = self._check_segment(change)
        except CannotExecute as error:
            finding = self._report_failed_execution(str(error), isinstance(error, ProgramFault))
        self._has_diverged |= finding.check == "diverges"
        if finding.check in ("agrees", "drifts"):
            self._last_clean = step
        return finding

    def has_divergence(self, module: Module, counterparts: Mapping[str, str]) -> bool:
        """Return whether `module`, a partial result of the pass that has just diverged, diverges too."""
        with np.errstate(all="ignore"):
            return self.divergence is not None and self._meaning.has_divergence(module, counterparts)

    def _report_failed_execution(self, reason: str, is_fault: bool, instruction: str | None = None) -> Finding:
        """A fault at run time is a divergence if an earlier snapshot had none."""
        if is_fault and self._last_clean is not None:
            return Finding("diverges", reason, Culprit(instruction), self._last_clean)
        return Unchecked("inconclusive" if is_fault else "unsupported", reason).create_finding()

    def _check_segment(self, change: Change) -> Finding:
        legal = self._legalized.pop(change.step, None) or self._legalize_module(change.module)
        if isinstance(legal, CannotExecute):
            raise legal
        had_baseline = legal.has_new_signature and self._last_clean is not None
        if legal.has_new_signature:
            self._start_segment(None)
        self.module, self._latest = legal.module, change._replace(module=legal.module)
        finding = self._check_snapshot(self._latest)
        if finding.check == "unchecked" or not had_baseline:
            return finding
        self._last_clean = change.step
        return replace(finding, check="unchecked", note=_SIGNATURE_CHANGE.message, unchecked_kind="signature")

    def _check_snapshot(self, change: Change) -> Finding:
        rounding, previous = self._rounding, self._rounding_finding
        self._rounding_finding = finding = rounding.check_snapshot(change.module, change.counterparts)
        rounding.release_values()
        inputs, agreement = self._get_meaning_inputs(), None
        if self._pool and change.step in self._pool_steps and inputs is self._pool_inputs:
            agreement = self._pool.take_result(change.step)
        meaning = self._meaning.check_snapshot(change, inputs, _has_moved(previous, finding), agreement)
        self.assumed_calls |= self._meaning.assumed_calls
        missing, divergence = rounding.execution and rounding.execution.missing, self._meaning.divergence
        if missing and missing.is_fault and meaning.check != "diverges":
            fault = self._report_failed_execution(missing.reason, True, missing.instruction)
            meaning = replace(fault, coverage=meaning.coverage)
        if not self._has_diverged:
            self.divergence = divergence
        if meaning.check != "agrees" and finding.instability is not previous.instability:
            self._unverified_instability = finding.instability
        if meaning.check == "agrees":
            is_verified = finding.instability is not self._unverified_instability
            return replace(finding, coverage=meaning.coverage, instability=finding.instability if is_verified else None)
        wrong = divergence.outputs if divergence and divergence.inputs is inputs else ()
        outputs = [replace(x, check="diverges") if x.index in wrong else x for x in finding.outputs]
        return replace(meaning, error=finding.error, outputs=outputs, first_nan=finding.first_nan)

    def compare_with_backend(self, observed: Sequence[HostArray] | None) -> BackendComparison:
        """Compare the latest snapshot with the user's `observed` outputs, if any, and with our compiled kernels."""
        try:
            with np.errstate(all="ignore"):
                comparison = BackendComparison() if observed is None else self._rounding.compare_observed(observed)
            if self.module and not comparison.differs:
                mismatch = check_compiled(self.module, self._platform, self.inputs)
                return comparison._replace(differs=mismatch.note if mismatch else None)
        except CannotExecute as error:
            return BackendComparison(unchecked=f"the real outputs could not be compared: {error}")
        return comparison
