"""Compares the outputs of two runs on the same inputs: identical, different by rounding, or different."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from passlens.compiler.analysis.entry_signature import get_input_slots
from passlens.compiler.checker.rounding.baseline import Baseline, calibrate_baselines
from passlens.compiler.checker.rounding.first_difference import ValueSignatures, find_first_difference
from passlens.compiler.checker.rounding.whole_module import evaluate_module
from passlens.compiler.checker.tolerance.array_comparison import (
    all_true,
    are_identical,
    compute_distance,
    compute_rms,
    is_equal,
)
from passlens.compiler.checker.tolerance.perturbation import Noise, Perturbation, explain_differences
from passlens.compiler.checker.tolerance.policy import PASS_MARGIN, TolerancePolicy
from passlens.compiler.driver.fault_localization import describe_culprit
from passlens.compiler.driver.verdict import format_instruction
from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import DType, Literal, Module, TensorType
from passlens.compiler.ir.dtypes import BF16, F16, F32
from passlens.compiler.ir.types import get_dtype, shapes_match
from passlens.compiler.limits import ITERATIONS
from passlens.compiler.ops.eval_context import Array, Device, EvalContext, Value
from passlens.compiler.ops.numerics import narrow_to_type
from passlens.compiler.runtime.execution.cost_limits import require_affordable
from passlens.compiler.runtime.execution.program import Execution
from passlens.compiler.runtime.execution.value_graph import Missing, ValueGraph
from passlens.compiler.runtime.inputs.npz import HostArray
from passlens.compiler.runtime.interpreter.devices import Platform
from passlens.compiler.runtime.interpreter.evaluator import Evaluate, ValueHook
from passlens.compiler.runtime.interpreter.iteration_limit import LoopBudget
from passlens.compiler.trace.array_summary import Difference
from passlens.compiler.trace.comparison import DifferenceReport, OutputComparison, OutputResult
from passlens.compiler.trace.step import Step


class FinishedRun(NamedTuple):
    """The end of one trace."""

    last_step: Step
    module: Module
    """The last snapshot, legalized."""
    platform: Platform
    observed: Sequence[HostArray] | None = None
    """The real outputs on the inputs of the comparison."""
    has_backend_fault: bool = False
    is_wrong: bool = False
    """Whether a pass is known to have changed its outputs on the inputs of the comparison."""


class _EvaluatedRun:
    """A run's last snapshot on the common inputs, which are rounded to its parameters' types."""

    def __init__(self, run: FinishedRun, inputs: Sequence[HostArray], title: str) -> None:
        slots, device = get_input_slots(run.module.entries), run.platform.device
        if len(slots) != len(inputs) or not all(
            shapes_match(x.shape, slot.type.shape) and x.dtype.kind == slot.type.dtype.compute_dtype.kind
            for x, slot in zip(inputs, slots)
        ):
            raise CannotExecute("the two modules take different parameters")
        require_affordable(run.module, run.platform)
        self.run, self._title = run, title
        self.inputs = [
            device.to_host(narrow_to_type(device, device.xp.asarray(x), slot.type.dtype))
            for x, slot in zip(inputs, slots)
        ]
        self._exact_inputs = inputs
        declared = self._evaluate_module(False)
        self.outputs: list[Array] = declared.outputs
        self.dtypes: list[DType] = [node.op.dtype for node in declared.nodes]

    @cached_property
    def references(self) -> list[Array]:
        """The float64 outputs."""
        return self._evaluate_module(True).outputs

    def _evaluate_module(self, is_float64: bool, hook: ValueHook | None = None) -> Execution:
        graph = ValueGraph(self.run.platform, is_float64)
        graph.loops, graph.hook = LoopBudget(ITERATIONS.value), hook
        execution = evaluate_module(self.run.module, self._exact_inputs if is_float64 else self.inputs, graph)
        if not hook and (missing := next((x for x in execution.outputs if isinstance(x, Missing)), None)):
            raise CannotExecute(f"in the {self._title} run, {missing.reason}")
        return execution

    def run_probe(self, probe_index: int) -> list[tuple[Array, Value]]:
        """Return each float64 output, and the same with every constant off by one rounding."""
        values = (op.attrs.get("value") for op in self.run.module.iter_ops())
        noise = Noise(constants={value for value in values if isinstance(value, Literal)}, is_open=False)
        perturb = Perturbation(noise, probe_index)
        dtypes = {get_dtype(op.type) for op in self.run.module.iter_ops()}
        half_types = [dtype for dtype in (BF16, F16) if dtype in dtypes]

        def perturb_in_original_type(ctx: EvalContext, evaluate: Evaluate) -> Value:
            """XLA widens the constants of 16-bit arithmetic to float32, after they were rounded."""
            if (
                isinstance(ctx.attrs.get("value"), Literal)
                and isinstance(type := ctx.op.type, TensorType)
                and type.dtype == F32
            ):
                value = evaluate(ctx)
                for dtype in half_types:
                    if all_true(ctx.device, narrow_to_type(ctx.device, value, dtype) == value):
                        return perturb(replace(ctx, op=replace(ctx.op, type=type.with_dtype(dtype))), lambda _: value)
            return perturb(ctx, evaluate)

        return list(zip(self.references, self._evaluate_module(True, perturb_in_original_type).outputs))

    def compute_signatures(self, output_index: int, is_float64: bool) -> ValueSignatures:
        inputs = self._exact_inputs if is_float64 else self.inputs
        return ValueSignatures(self.run.module, inputs, output_index, self.run.platform, is_float64)


def _list_changed_outputs(a: _EvaluatedRun, b: _EvaluatedRun, device: Device) -> list[int]:
    """Return the indices of the outputs whose float64 values differ by more than the rounding of constants."""
    pairs, policy = list(zip(b.references, a.references)), TolerancePolicy(device)
    masks = [policy.is_within_base_tolerance(*pair, dtype) for pair, dtype in zip(pairs, a.dtypes)]
    if a.run.is_wrong == b.run.is_wrong and not all(all_true(device, mask) for mask in masks):
        masks = explain_differences(
            device, pairs, a.dtypes, lambda index: (a.run_probe(index), b.run_probe(index)), 2 * PASS_MARGIN, masks
        )
    return [index for index, mask in enumerate(masks) if not all_true(device, mask)]


def _measure_errors(a: _EvaluatedRun, pairs: Sequence[tuple[Array, Array]], device: Device) -> list[float]:
    """Return the relative difference of each of `pairs`. It is at least 1 where only one of the two is finite."""
    outputs = dict(enumerate(map(Baseline, a.outputs, a.references, a.dtypes)))
    baselines, errors = calibrate_baselines(device, outputs, a.inputs), []
    for index, (old, new) in enumerate(pairs):
        magnitude = baselines[index].magnitude or compute_rms(device, old) or 1
        error = min(compute_distance(device, old, new) / magnitude, np.finfo(float).max.item())
        errors.append(max(error, float(not _has_same_non_finite(device, old, new))))
    return errors


def _has_same_non_finite(device: Device, old: Array, new: Array) -> bool:
    return all_true(device, (device.xp.isfinite(old) & device.xp.isfinite(new)) | is_equal(old, new))


def _locate_difference(a: _EvaluatedRun, b: _EvaluatedRun, output_index: int, is_float64: bool) -> DifferenceReport:
    culprits = find_first_difference(*(x.compute_signatures(output_index, is_float64) for x in (a, b)))
    old = describe_culprit(a.run.last_step, culprits[0])
    new = replace(describe_culprit(b.run.last_step, culprits[1]), counterpart=old.instruction)
    return DifferenceReport(**vars(new), counterpart_source=old.source)


def _format_location(finding: DifferenceReport) -> str:
    source = finding.counterpart_source
    counterpart = f"{finding.counterpart}{f' ({source})' if source else ''}"
    return f" They first differ at {counterpart} in the first run and {format_instruction(finding)} in the second."


def _compare_evaluated(a: _EvaluatedRun, b: _EvaluatedRun) -> OutputComparison:
    device = a.run.platform.device
    if [(x.shape, x.dtype.kind) for x in a.outputs] != [(x.shape, x.dtype.kind) for x in b.outputs]:
        raise CannotExecute("the two modules return different shapes or types")
    is_observed = a.run.observed is not None and b.run.observed is not None
    subject = "The real outputs" if is_observed else "On the same inputs, the evaluated outputs"
    values = (
        [device.xp.asarray(x) for x in side.run.observed or ()] if is_observed else side.outputs for side in (a, b)
    )
    pairs = list(zip(*values))
    if all(old.dtype == new.dtype and are_identical(device, old, new) for old, new in pairs):
        if not is_observed and (a.run.has_backend_fault or b.run.has_backend_fault):
            raise CannotExecute("a run has a fault after its last pass, and the other has no real outputs")
        return OutputComparison(result="identical", reason=f"{subject} are identical.", max_error=0)
    errors, changed = _measure_errors(a, pairs, device), _list_changed_outputs(a, b, device)
    ruined = [index for index, pair in enumerate(pairs) if not _has_same_non_finite(device, *pair)]
    index = max(changed or ruined or range(len(pairs)), key=errors.__getitem__)
    has_fault = is_observed and (a.run.has_backend_fault or b.run.has_backend_fault)
    result: OutputResult = "different" if changed or ruined or has_fault else "rounding"
    reason = f"{subject} differ {'by more than' if result == 'different' else 'only by'} rounding"
    reason += f", by up to {max(errors):.1e} of their magnitude"
    old, new = pairs[index]
    if not all_true(device, same := is_equal(old, new)):
        distance = abs(device.xp.subtract(old, new, dtype=np.result_type(old.dtype, np.float64)))
        distance = device.xp.where(same, -1, device.xp.where(distance == distance, distance, np.inf))
        reason += f": output {index} {Difference.find_first(device, distance < distance.max(), old, new)}"
    finding = None
    if changed or (not has_fault and not all_true(device, is_equal(a.outputs[index], b.outputs[index]))):
        finding = _locate_difference(a, b, index, bool(changed))
    location = _format_location(finding) if finding else " The difference arises after the last pass."
    return OutputComparison(
        result=result, reason=f"{reason}.{location}", max_error=max(errors), first_difference=finding
    )


def create_incomparable(reason: str) -> OutputComparison:
    """Return the result for runs whose outputs cannot be compared, for the clause `reason`."""
    return OutputComparison(result="incomparable", reason=f"The outputs cannot be compared: {reason}.")


def compare_outputs(first: FinishedRun, second: FinishedRun, inputs: Sequence[HostArray]) -> OutputComparison:
    """Compare the outputs of `first` and `second` on `inputs`: the real ones if both have them, else ours."""
    try:
        with np.errstate(all="ignore"):
            return _compare_evaluated(_EvaluatedRun(first, inputs, "first"), _EvaluatedRun(second, inputs, "second"))
    except CannotExecute as error:
        return create_incomparable(str(error))
