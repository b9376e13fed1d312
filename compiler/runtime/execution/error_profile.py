"""Measures each instruction's error at declared precision against its float64 value."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from passlens.compiler.ir import Module, Region
from passlens.compiler.ops.eval_context import Device, EvalContext, Value
from passlens.compiler.runtime.inputs.npz import HostArray
from passlens.compiler.runtime.interpreter.devices import Platform
from passlens.compiler.runtime.interpreter.evaluator import Evaluator, Listener

from .uncached import run_uncached
from .value_capture import iter_arrays, require_matching_inputs

SAMPLE_SIZE = 4096


@lru_cache(maxsize=256)
def _choose_indices(size: int) -> HostArray:
    return np.random.default_rng(0).choice(size, min(size, SAMPLE_SIZE), replace=False)


class _SampleRecorder(Listener):
    """Keeps a sample of each array of each instruction's last value, so that memory does not grow with the arrays."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.samples: dict[str, list[tuple[HostArray, int]]] = {}
        """For each array, the sample and the number of non-finite elements in the whole array."""

    def _record_value(self, name: str, value: Value) -> None:
        xp, to_host = self._device.xp, self._device.to_host
        self.samples[name] = [
            (np.array(to_host(xp.ravel(x)[_choose_indices(x.size)])), int(xp.count_nonzero(~xp.isfinite(x))))
            for _, x in iter_arrays(value)
            if x.dtype.kind in "biufc"
        ]

    def enter_region(self, region: Region, args: Sequence[Value]) -> None:
        for param, arg in zip(region.params, args):
            self._record_value(param.name, arg)

    def exit_op(self, ctx: EvalContext, value: Value) -> None:
        self._record_value(ctx.op.name, value)


def _compute_relative_error(declared: HostArray, reference: HostArray) -> float:
    is_finite = np.isfinite(declared) & np.isfinite(reference)
    declared, reference = (x[is_finite].astype(np.result_type(x, np.float64)) for x in (declared, reference))
    scale = max(abs(declared).max(initial=0), abs(reference).max(initial=0)) or 1
    distance = float(np.linalg.norm(declared / scale - reference / scale))
    return distance and distance / (float(np.linalg.norm(reference / scale)) or distance)


def measure_instruction_errors(module: Module, platform: Platform, inputs: Sequence[HostArray]) -> dict[str, float]:
    """Return the relative root-mean-square error of each instruction of `module` on `inputs`, by name.

    A tuple has the error of its worst array. It is infinite if more elements are non-finite than in float64.
    """
    require_matching_inputs(module, inputs)
    declared, reference = _SampleRecorder(platform.device), _SampleRecorder(platform.device)
    for recorder in (declared, reference):
        run_uncached(Evaluator(module, platform, recorder is reference, listeners=[recorder]), platform, inputs)
    errors = {
        name: [
            math.inf if non_finite_count > expected_count else _compute_relative_error(sample, expected)
            for (sample, non_finite_count), (expected, expected_count) in zip(arrays, reference.samples.get(name, ()))
            if sample.shape == expected.shape
        ]
        for name, arrays in declared.samples.items()
    }
    return {name: max(array_errors) for name, array_errors in errors.items() if array_errors}
