"""Measures an output at declared precision against the first snapshot that computed it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from passlens.compiler.checker.tolerance.array_comparison import (
    all_true,
    are_comparable,
    compute_distance,
    compute_rms,
    format_first_difference,
    is_equal,
)
from passlens.compiler.checker.tolerance.policy import TolerancePolicy
from passlens.compiler.ir import DType
from passlens.compiler.ops.eval_context import Array, Device

_FLOAT64_NOISE_RATIO = 2.0**-20
"""A float64 result this much smaller than the declared error is itself a rounding error."""
_NEGLIGIBLE_RATIO = 2.0**-32
"""The size of a float64 rounding error, relative to the module's largest output, after amplification."""


class Measurement(NamedTuple):
    """One output, compared with its baseline."""

    error: float | None = None
    """The distance from the float64 result, relative to its magnitude; at least 1 if a NaN or an infinity ruins it."""
    drift: str | None = None
    """How the output drifted, as a predicate."""
    is_unstable: bool = False
    has_new_non_finite: bool = False


class Baseline(NamedTuple):
    """One output of the first snapshot that computed it."""

    declared: Array
    reference: Array
    """The float64 result."""
    dtype: DType
    magnitude: float | None = None
    """What errors are relative to. None for an output that is compared exactly."""
    error: float = 0.0
    """The relative error of the finite elements of `declared`."""

    def measure_output(self, policy: TolerancePolicy, value: Array) -> Measurement:
        """Compare `value`, the same output of a later snapshot or of the back end, with this baseline."""
        device, first, is_finite = policy.device, self.declared, policy.device.xp.isfinite
        if not are_comparable(value, first):
            return Measurement(drift="has another shape at declared precision")
        if self.magnitude is None:
            same = is_equal(value, first)
            return Measurement(
                drift=None if all_true(device, same) else format_first_difference(device, same, first, value)
            )
        distance = compute_distance(device, value, self.reference)
        shown = error = min(distance / self.magnitude, np.finfo(float).max.item())
        if not all_true(device, finite := is_finite(value)):
            is_ruined = all_true(device, value != value) or not all_true(device, finite | ~is_finite(self.reference))
            shown = max(error, float(is_ruined))
            if not all_true(device, kept := finite | ~is_finite(first)):
                return Measurement(shown, format_first_difference(device, kept, first, value), True, True)
        if not all_true(device, in_range := (finite & is_finite(first)) | is_equal(value, first)):
            return Measurement(shown, format_first_difference(device, in_range, first, value))
        threshold = policy.get_drift_threshold(self.error, self.dtype)
        if error + self.error <= threshold or compute_distance(device, value, first) <= threshold * self.magnitude:
            return Measurement(shown)
        is_unstable = policy.is_unstable(error, self.error, self.magnitude, self.dtype)
        return Measurement(
            shown, f"is now {error:.1e} from its float64 value, where it was {self.error:.1e}", is_unstable
        )


def calibrate_baselines(
    device: Device, outputs: Mapping[int, Baseline], inputs: Sequence[Array]
) -> dict[int, Baseline]:
    """Return `outputs` with their magnitudes and errors filled in.

    An output whose exact value is 0, such as the gradient of a bias that a softmax cancels, holds only rounding errors
    and has no magnitude of its own. It takes that of the largest other output, or else of the largest of `inputs`.
    """
    sizes = {
        index: (compute_rms(device, output.reference), compute_distance(device, output.declared, output.reference))
        for index, output in outputs.items()
        if output.declared.dtype.kind in "fc" and output.declared.shape == output.reference.shape
    }
    scale = max((size for size, error in sizes.values() if size > _FLOAT64_NOISE_RATIO * error), default=0)
    calibrated = dict(outputs)
    for index, (size, error) in sizes.items():
        if size <= _FLOAT64_NOISE_RATIO * error or size <= min(2 * error, _NEGLIGIBLE_RATIO * scale):
            arrays = (device.xp.asarray(x) for x in inputs if x.dtype.kind in "fc")
            size = scale or max((compute_rms(device, x) for x in arrays), default=0) or 1
        calibrated[index] = outputs[index]._replace(magnitude=size, error=error / size)
    return calibrated
