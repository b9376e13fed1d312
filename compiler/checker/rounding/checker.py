"""Evaluates each snapshot at declared precision, and measures its outputs against the first snapshot's."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from passlens.compiler.checker.tolerance.array_comparison import summarize_array
from passlens.compiler.checker.tolerance.policy import TolerancePolicy
from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import Module
from passlens.compiler.limits import ITERATIONS
from passlens.compiler.runtime.execution.cost_limits import require_affordable
from passlens.compiler.runtime.execution.program import Execution, require_fits_in_memory, run_on_best_inputs
from passlens.compiler.runtime.execution.value_graph import Missing, Node, ValueGraph
from passlens.compiler.runtime.inputs.npz import HostArray
from passlens.compiler.runtime.interpreter.devices import Platform
from passlens.compiler.runtime.interpreter.iteration_limit import LoopBudget
from passlens.compiler.trace.array_summary import OutputSummary
from passlens.compiler.trace.report import Check
from passlens.compiler.trace.step import BackendComparison, Culprit, Finding, PrecisionLoss

from .baseline import Baseline, Measurement, calibrate_baselines
from .drift import DriftExplanation, explain_drift
from .incremental_evaluator import IncrementalEvaluator
from .large_inputs import OverflowChecker, create_overflow_checkers
from .nan_origin import find_non_finite_origin
from .observed_outputs import ObservedComparison
from .precision_loss import find_precision_loss
from .whole_module import evaluate_module


class _Output(NamedTuple):
    """One output of one snapshot, at declared precision."""

    node: Node
    measurement: Measurement
    summary: OutputSummary


class RoundingChecker:
    """Checks successive snapshots that take the same inputs. Only what a pass changed numerically is evaluated again.

    NumPy's warnings are for the caller to silence.
    """

    def __init__(self, platform: Platform, inputs: Sequence[HostArray] | None) -> None:
        """Without `inputs`, it generates some for the first snapshot."""
        self._platform, self._policy, self._given_inputs = platform, TolerancePolicy(platform.device), inputs
        self.inputs = inputs
        self.evaluator: IncrementalEvaluator | None = None
        """The values of the latest two snapshots."""
        self.execution: Execution | None = None
        """The latest snapshot's, unless that was skipped."""
        self.precision_loss: PrecisionLoss | None = None
        """Where the first snapshot that executed loses accuracy, if it does."""
        self._baselines: dict[int, Baseline] = {}
        self._outputs: list[_Output] = []
        self._unstable_indices: list[int] = []
        self._finding = Finding("agrees")
        self._overflow_checkers: list[OverflowChecker] = []
        self._skip_reason = "no snapshot was executed"

    @property
    def has_baseline(self) -> bool:
        """Whether any output of any snapshot has been computed."""
        return bool(self._baselines)

    def check_snapshot(self, module: Module, counterparts: Mapping[str, str]) -> Finding:
        """Return `agrees` or `drifts` for `module`. What could not be evaluated is named in `Finding.skipped`."""
        self._module, self.execution = module, None
        before = self.evaluator.module if self.evaluator else module
        try:
            if self.evaluator and (self._baselines or self.evaluator.graph.loops.exhaustion):
                require_fits_in_memory(module, self._platform)
                self.execution = self.evaluator.evaluate_snapshot(module, counterparts)
            else:
                require_affordable(module, self._platform, is_optional=self._given_inputs is None)
                self.execution, self.evaluator = run_on_best_inputs(
                    module, self._platform, self._given_inputs, self._run_first
                )
                self.inputs, self._outputs = self.execution.inputs, []
        except CannotExecute as error:
            self._skip_reason = str(error)
            return Finding("agrees", skipped=self._skip_reason)
        is_first = not self._baselines
        self._add_baselines(self.execution)
        if is_first:
            self.precision_loss = find_precision_loss(module, self.execution.inputs, self._baselines, self._platform)
        finding = self._summarize_outputs(self.execution)
        self._finding = finding = self._add_drift(finding, partial(explain_drift, self.evaluator, before, counterparts))
        overflows = [checker.find_overflow(module, counterparts) for checker in self._overflow_checkers]
        if is_first and self._baselines and self._given_inputs is None:
            self._overflow_checkers = create_overflow_checkers(module, self.execution.inputs, self._platform)
        if finding.check == "agrees" and (overflow := next(filter(None, overflows), None)):
            return replace(finding, check="drifts", note=overflow[0], culprit=overflow[1])
        return finding

    def _run_first(self, inputs: Sequence[HostArray]) -> tuple[Execution, IncrementalEvaluator]:
        evaluator = IncrementalEvaluator(self._module, inputs, self._platform, max_iterations=ITERATIONS.value)
        return evaluator.evaluate_snapshot(self._module, {}), evaluator

    def _add_baselines(self, execution: Execution) -> None:
        values = enumerate(execution.outputs)
        if new := [index for index, x in values if index not in self._baselines and not isinstance(x, Missing)]:
            graph = ValueGraph(self._platform, is_float64=True)
            graph.loops = LoopBudget(ITERATIONS.value)
            references = evaluate_module(self._module, execution.inputs, graph).outputs
            outputs = {
                index: Baseline(execution.outputs[index], references[index], execution.nodes[index].op.dtype)
                for index in new
                if not isinstance(references[index], Missing)
            }
            self._baselines |= calibrate_baselines(self._platform.device, outputs, execution.inputs)

    def _measure_output(self, execution: Execution, index: int) -> _Output:
        node, value, device = execution.nodes[index], execution.outputs[index], self._platform.device
        if index < len(self._outputs) and self._outputs[index].node is node:
            return self._outputs[index]
        missing = value.reason if isinstance(value, Missing) else None
        baseline = None if missing else self._baselines.get(index)
        measurement = baseline.measure_output(self._policy, value) if baseline else Measurement()
        statistics = summarize_array(device, device.xp.zeros(0) if missing else value, str(node.op.type))
        check: Check = "unchecked" if missing else "drifts" if measurement.drift else "agrees"
        summary = OutputSummary(
            index=index, name="", check=check, missing=missing, error=measurement.error, **vars(statistics)
        )
        return _Output(node, measurement, summary)

    def _summarize_outputs(self, execution: Execution) -> Finding:
        was_finite = not any(output.summary.not_finite for output in self._outputs)
        self._outputs = outputs = [self._measure_output(execution, index) for index in range(len(execution.nodes))]
        is_finite = not any(output.summary.not_finite for output in outputs)
        finding = Finding(
            "agrees",
            error=max((o.measurement.error for o in outputs if o.measurement.error is not None), default=None),
            outputs=[replace(o.summary, name=name) for o, name in zip(outputs, execution.names)],
            skipped=execution.missing.reason if execution.missing else None,
        )
        if was_finite and not is_finite:
            finding = replace(finding, first_nan=find_non_finite_origin(self._module, execution.inputs, self._platform))
        return finding

    def _add_drift(self, finding: Finding, explain: Callable[[Sequence[int]], DriftExplanation]) -> Finding:
        """A drift or an instability keeps the culprit of the step at which it started."""
        drifting = {index: output.measurement for index, output in enumerate(self._outputs) if output.measurement.drift}
        unstable = [index for index, measurement in drifting.items() if measurement.is_unstable]
        started = [index for index in unstable if index not in self._unstable_indices]
        self._unstable_indices = unstable
        if not drifting:
            return finding
        previous = self._finding
        culprit, instability = previous.culprit, previous.instability if unstable else None
        if started and not instability:
            culprit, is_discrete_choice = explain(started)
            if not is_discrete_choice or any(drifting[index].has_new_non_finite for index in started):
                instability = culprit or Culprit(finding.outputs[started[0]].name)
        elif previous.check != "drifts":
            culprit = explain(list(drifting)).culprit
        worst = max(unstable or drifting, key=lambda index: drifting[index].error or 0)
        note = f"output {worst} {drifting[worst].drift}"
        return replace(finding, check="drifts", note=note, culprit=culprit, instability=instability)

    def release_values(self) -> None:
        """Free the values of all snapshots but the latest."""
        if self.evaluator and self.execution:
            self.evaluator.release_values(self.execution.nodes)

    def compare_observed(self, observed: Sequence[HostArray]) -> BackendComparison:
        """Compare `observed`, the outputs of the user's own run, with the latest snapshot's."""
        if self.execution is None:
            raise CannotExecute(self._skip_reason)
        if self._given_inputs is None and self.inputs:
            raise CannotExecute("the last snapshot was not executed on the inputs that gave them")
        return ObservedComparison(self._module, self.execution, self._baselines, self._platform).compare_outputs(
            observed
        )
