"""Finds where a module itself loses accuracy: the instruction that cancels, saturates or overflows."""

import math
from collections.abc import Mapping, Sequence, Set
from functools import partial
from typing import NamedTuple

import numpy as np

from passlens.compiler.checker.tolerance.array_comparison import (
    all_true,
    are_comparable,
    compute_distance,
    compute_rms,
    is_equal,
)
from passlens.compiler.checker.tolerance.policy import UNSTABLE_ERROR, TolerancePolicy
from passlens.compiler.checker.tolerance.unspecified_results import use_canonical_basis
from passlens.compiler.ir import DType, Module
from passlens.compiler.ir.dtypes import F32, F64
from passlens.compiler.limits import ITERATIONS
from passlens.compiler.ops import Trait, has_trait
from passlens.compiler.ops.eval_context import Array, Device, Value
from passlens.compiler.ops.unspecified_behavior import has_free_basis
from passlens.compiler.runtime.execution.value_graph import Node, ValueGraph
from passlens.compiler.runtime.inputs.npz import HostArray
from passlens.compiler.runtime.interpreter.devices import Platform
from passlens.compiler.trace.array_summary import Difference
from passlens.compiler.trace.step import Culprit, PrecisionLoss

from .baseline import Baseline
from .incremental_evaluator import IncrementalEvaluator
from .nan_origin import format_operands, locate_node
from .widening import MAX_UNROLLED_INSTRUCTIONS, MixedPrecisionGraph, count_elements, find_smallest_subset, get_roundoff

_ACCURATE_ERROR = 0.01
_SEARCH_BUDGET = 10**9
"""The array elements that the search for instructions to widen may compute."""
_MAX_GRADUAL_AMPLIFICATION = 8
"""An instruction of a loop that multiplies the error by less than this does its harm over many iterations."""
_BYTES_PER_ELEMENT = 32


def _measure_error(device: Device, value: Value, reference: Value, magnitude: float | None = None) -> float:
    """Return the error of `value` relative to `magnitude`, by default that of `reference`. An overflow is infinite."""
    if isinstance(value, tuple):
        return max(map(partial(_measure_error, device), value, reference), default=0)
    if not (hasattr(value, "shape") and hasattr(reference, "shape") and value.shape == reference.shape):
        return 0 if magnitude is None else math.inf
    if not all_true(device, device.xp.isfinite(value) | ~device.xp.isfinite(reference)):
        return math.inf
    distance = compute_distance(device, value, reference)
    return distance and distance / (magnitude or compute_rms(device, reference) or distance)


class _Element(NamedTuple):
    """One element of a node's value. A tuple has no index, and the error of its worst array."""

    node: Node
    position: tuple[int, ...] | None
    error: float
    """Relative to the float64 value, and at most 1."""


class _ErrorTracker:
    """Follows the error of one output element back through the operands that it comes from."""

    def __init__(self, graph: ValueGraph, references: Mapping[Node, Value]) -> None:
        self._graph, self._references, self._device = graph, references, graph.platform.device
        self.path: list[_Element] = []
        """The elements that the error passes through, from the output back."""

    def _get_arrays(self, node: Node) -> tuple[Array, Array] | None:
        """Return the declared and the float64 value of `node`, unless it is a tuple or was not computed."""
        value, reference = self._graph.get_value(node), self._references[node]
        if not (hasattr(value, "shape") and hasattr(reference, "shape") and value.size):
            return None
        return (value, reference) if are_comparable(value := value.astype(reference.dtype), reference) else None

    def _get_element(self, node: Node, position: tuple[int, ...] | None) -> _Element:
        """Return the element of `node` at `position` or, for None, its worst element with the whole array's error."""
        xp, arrays = self._device.xp, self._get_arrays(node)
        if arrays and position is not None and arrays[0].ndim == len(position):
            return _Element(node, position, min(1, _measure_error(self._device, *(x[position] for x in arrays))))
        error = min(1, _measure_error(self._device, self._graph.get_value(node), self._references[node]))
        if not arrays:
            return _Element(node, None, error)
        distance = abs(xp.subtract(*arrays, dtype=np.result_type(arrays[1].dtype, np.float64)))
        distance = xp.where(xp.isfinite(arrays[1]), xp.where(distance == distance, distance, np.inf), 0)
        worst = np.unravel_index(int(self._device.to_host(distance.argmax())), distance.shape)
        return _Element(node, tuple(map(int, worst)), error)

    def find_largest_amplification(self, output: Node) -> _Element:
        """Return the element behind `output` whose relative error exceeds that of its operands by the most.

        For an instruction that adds a little error in each iteration of a loop, return its last element.
        """
        current = worst = self._get_element(output, None)
        largest_ratio = 0.0
        while True:
            self.path.append(current)
            node = current.node
            position = current.position if has_trait(node.op, Trait.ELEMENTWISE) else None
            operands = (self._get_element(source, position) for source in node.inputs)
            operand = max(operands, key=lambda element: element.error, default=current._replace(error=0))
            roundoff = get_roundoff(node.op.type, *(op.type for op in node.producers)) or 1
            ratio = current.error / max(operand.error, roundoff)
            if current.position is not None and ratio >= largest_ratio and not has_trait(node.op, Trait.MOVES):
                worst, largest_ratio = current, ratio
            if operand.error <= roundoff / 2 < 0.5 or not operand.error:
                return self._list_iterations(worst)[0] if largest_ratio < _MAX_GRADUAL_AMPLIFICATION else worst
            current = operand

    def _list_iterations(self, element: _Element) -> list[_Element]:
        """Return the elements of `path` that the instruction of `element` computes, latest first."""
        return [x for x in self.path if x.node.op is element.node.op and x.position is not None] or [element]

    def describe_element(self, element: _Element, culprit: Culprit) -> Culprit:
        """Return `culprit`, the instruction of `element`, with how it loses the value."""
        node, position, arrays = element.node, element.position or (), self._get_arrays(element.node)
        if not arrays:
            return culprit
        value, reference = (x[position] for x in arrays)
        difference = Difference.find_first(self._device, is_equal(value, reference), reference, value)
        difference = difference._replace(element=position)
        operands = format_operands(self._graph, node, position)
        number, expected = (self._device.to_host(x).item() for x in (value, reference))
        terms = node.inputs if has_trait(node.op, Trait.ADDS) else ()
        magnitudes = [abs(self._device.to_host(self._graph.get_value(term)[position]).item()) for term in terms]
        iterations = self._list_iterations(element)
        previous = self._get_arrays(iterations[1].node) if len(iterations) > 1 and element is iterations[0] else None
        is_stationary = previous and all_true(self._device, previous[0][position] == value)
        if not math.isfinite(abs(number)):
            verb = "overflows"
        elif not node.op.dtype.is_inexact:
            verb = "flips"
        elif magnitudes and abs(expected) < max(magnitudes) / 2:
            verb = "cancels"
        elif is_stationary or (magnitudes and abs(number) == max(magnitudes) and min(magnitudes)):
            verb = "saturates"
        elif previous or not has_trait(node.op, Trait.ELEMENTWISE):
            verb = "accumulates rounding errors"
        else:
            verb = "amplifies rounding errors" if number else "underflows"
        values = f"it gives {difference.after}{difference.index_suffix}, where float64 gives {difference.before}"
        return culprit._replace(
            difference=difference, cause=f"{verb} in {node.op.dtype.name}: {values}", operands=operands
        )


def _find_widening(
    loss: PrecisionLoss, mixed: MixedPrecisionGraph, baselines: Sequence[Baseline], device: Device, guess: Set[str]
) -> PrecisionLoss:
    """Return `loss` with the fewest instructions of `mixed` to widen, in the narrowest type that suffices.

    The search starts from `guess`.
    """

    def measure_outputs(wide_type: DType, widened: Set[str]) -> float:
        pairs = zip(mixed.evaluate_outputs(widened, wide_type), baselines)
        return max(_measure_error(device, x, baseline.reference, baseline.magnitude) for x, baseline in pairs)

    def is_accurate(wide_type: DType, widened: Set[str]) -> bool:
        return measure_outputs(wide_type, widened) <= _ACCURATE_ERROR

    for wide_type in (F32, F64):
        if (candidates := mixed.list_candidates(wide_type)) and is_accurate(wide_type, set(candidates)):
            max_tests = _SEARCH_BUDGET // mixed.cost
            widened, is_minimal = find_smallest_subset(candidates, partial(is_accurate, wide_type), max_tests, guess)
            error = measure_outputs(wide_type, set(widened))
            return loss._replace(wide_type=wide_type.name, widened=widened, widened_error=error, is_minimal=is_minimal)
    return loss


def _get_output_error(baseline: Baseline, device: Device) -> float:
    """Return the relative error of the output `baseline`, or 0 if it is within `UNSTABLE_ERROR` or only underflows."""
    if baseline.magnitude is None:
        return 0
    if not all_true(device, device.xp.isfinite(baseline.declared) | ~device.xp.isfinite(baseline.reference)):
        return math.inf
    is_underflow = TolerancePolicy(device).is_underflow(baseline.error * baseline.magnitude, F32)
    return baseline.error if baseline.error > UNSTABLE_ERROR and not is_underflow else 0


def find_precision_loss(
    module: Module, inputs: Sequence[HostArray], baselines: Mapping[int, Baseline], platform: Platform
) -> PrecisionLoss | None:
    """Return where `module` loses accuracy on `inputs`, or None if its outputs `baselines` are all accurate."""
    device = platform.device
    errors = {index: error for index, baseline in baselines.items() if (error := _get_output_error(baseline, device))}
    if not errors:
        return None
    evaluator = IncrementalEvaluator(module, inputs, platform, unroll_loops=True, max_iterations=ITERATIONS.value)
    evaluator.max_unrolled_instructions = MAX_UNROLLED_INSTRUCTIONS
    if any(map(has_free_basis, module.iter_ops())):
        evaluator.graph.hook = partial(use_canonical_basis, platform)
    execution = evaluator.evaluate_snapshot(module, {})
    if evaluator.graph.hook:
        # An eigenvector of the opposite sign is no error.
        errors = {
            i: _measure_error(device, execution.outputs[i], baselines[i].reference, baselines[i].magnitude)
            for i in errors
        }
        if not (errors := {index: error for index, error in errors.items() if error > UNSTABLE_ERROR}):
            return None
    worst = max(errors, key=errors.__getitem__)
    mixed = MixedPrecisionGraph(evaluator.graph, [execution.nodes[index] for index in errors])
    if sum(count_elements(node.op) for node in mixed.nodes) * _BYTES_PER_ELEMENT > device.get_free_bytes():
        return PrecisionLoss(Culprit(execution.names[worst]), worst, errors[worst])
    tracker = _ErrorTracker(evaluator.graph, dict(mixed.iter_values(None)))
    element = tracker.find_largest_amplification(execution.nodes[worst])
    culprit = tracker.describe_element(element, locate_node(evaluator, element.node))
    guess = {node.op.name for element in tracker.path for node in (element.node, *element.node.inputs)}
    del tracker
    loss = PrecisionLoss(culprit, worst, errors[worst])
    return _find_widening(loss, mixed, [baselines[index] for index in errors], device, guess)
