"""Finds an overflow that a pass introduces but that generated inputs of ordinary size do not reach."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from passlens.compiler.analysis.entry_signature import get_input_slots
from passlens.compiler.checker.tolerance.array_comparison import all_true, are_comparable, format_first_difference
from passlens.compiler.ir import DType, Module
from passlens.compiler.runtime.inputs.npz import HostArray
from passlens.compiler.runtime.interpreter.devices import Platform
from passlens.compiler.trace.step import Culprit

from .drift import explain_drift
from .incremental_evaluator import IncrementalEvaluator

_MAX_ITERATIONS = 100


class _Scaling(NamedTuple):
    """One way to enlarge inputs. Each factor is a power of two, so that scaling is exact."""

    description: str
    get_exponent: Callable[[DType], int]
    max_cost: int
    """The largest module that is evaluated again for it, in instructions. A thousand input elements count as one."""


_SCALINGS = (
    _Scaling("inputs 1024 times the generated ones", lambda dtype: 10, 1000),
    _Scaling("inputs whose squares overflow", lambda dtype: dtype.component.finfo.maxexp // 2 + 2, 100),
)


class OverflowChecker:
    """Evaluates successive snapshots at declared precision on scaled inputs."""

    def __init__(self, first: Module, inputs: Sequence[HostArray], platform: Platform, scaling: _Scaling) -> None:
        """Scale those of `inputs` whose types have the range for it, and evaluate `first` on them."""
        dtypes = [slot.type.dtype for slot in get_input_slots(first.entries)]
        scaled = [
            np.asarray(x * 2.0 ** scaling.get_exponent(dtype)) if dtype.is_inexact and dtype.bits >= 16 else x
            for x, dtype in zip(inputs, dtypes)
        ]
        self._description, self._evaluator = (
            scaling.description,
            IncrementalEvaluator(first, scaled, platform, max_iterations=_MAX_ITERATIONS),
        )
        self._first_outputs = self._evaluator.evaluate_snapshot(first, {}).outputs
        self._culprit: Culprit | None = None

    def find_overflow(self, module: Module, counterparts: Mapping[str, str]) -> tuple[str, Culprit | None] | None:
        """Return a note on an output of `module` that was finite and no longer is, and the instruction responsible."""
        evaluator, device = self._evaluator, self._evaluator.device
        before, execution = evaluator.module, evaluator.evaluate_snapshot(module, counterparts)
        overflow = None
        for index, (first, value) in enumerate(zip(self._first_outputs, execution.outputs)):
            if value is first or not are_comparable(value, first) or value.dtype.kind not in "fc":
                continue
            if not all_true(device, kept := device.xp.isfinite(value) | ~device.xp.isfinite(first)):
                difference = format_first_difference(device, kept, first, value)
                culprit = self._culprit or explain_drift(evaluator, before, counterparts, [index]).culprit
                overflow = f"output {index} {difference} on {self._description}", culprit
                break
        self._culprit = overflow[1] if overflow else None
        evaluator.release_values(execution.nodes)
        return overflow


def create_overflow_checkers(first: Module, inputs: Sequence[HostArray], platform: Platform) -> list[OverflowChecker]:
    """Return a checker for each scaling of the float `inputs` that the snapshot `first` is small enough for."""
    cost = first.instruction_count + sum(x.size for x in inputs) // 1000
    scalings = _SCALINGS if any(x.dtype.kind in "fc" for x in inputs) else ()
    return [OverflowChecker(first, inputs, platform, scaling) for scaling in scalings if cost <= scaling.max_cost]
