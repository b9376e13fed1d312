"""The one tolerance policy, for passes, observed outputs and compiled kernels.

Each test has the form |actual - reference| <= relative * |reference| + margin * measured error, where the reference is
a float64 result and the error is measured by evaluating the same instructions again.
"""

from dataclasses import dataclass

import numpy as np

from passlens.compiler.ir import DType
from passlens.compiler.ops.eval_context import Array, Device

from .array_comparison import is_equal

PASS_MARGIN = 2
"""A pass may move a float64 value this many times as far as the probes do."""
HARDWARE_MARGIN = 16
"""A result at declared precision may have this many times the measured rounding error."""
UNSTABLE_ERROR = 0.1
"""The error, relative to an output's magnitude, beyond which that output is ruined."""
_MAX_ERROR_SPREAD = 16
"""The ratio by which one element's sampled error may underestimate its bound."""
MAX_FULL_MARGIN_ROUNDOFF = 2.0**-8
"""bfloat16's unit roundoff. `HARDWARE_MARGIN` roundings of a narrower type would approach the value itself."""
MAX_ROUNDOFF = 2.0**-3
"""The largest relative error that one rounding is taken to have, even in a type with fewer than 2 mantissa bits."""
_FLOAT32_SMALLEST_NORMAL = 2.0**-126
_MAX_FLUSHED_TERMS = 1 << 24


def _get_underflow_error(dtype: DType, flushed_term_count: int = 1) -> float:
    """Return the absolute error of an underflow in `dtype`, where hardware may flush each term below 2^-126."""
    info = dtype.component.finfo
    flushed = flushed_term_count * min(float(info.smallest_normal), _FLOAT32_SMALLEST_NORMAL)
    return max(flushed, float(info.smallest_subnormal))


def _get_rounding_margin(dtype: DType) -> float:
    """Return how many roundings to `dtype` an output may be off by: for the narrowest types, about one last place."""
    roundoff = dtype.unit_roundoff
    allowed = max(HARDWARE_MARGIN * min(roundoff, MAX_FULL_MARGIN_ROUNDOFF), PASS_MARGIN * min(roundoff, MAX_ROUNDOFF))
    return allowed / roundoff


@dataclass(frozen=True)
class TolerancePolicy:
    """Decides whether a difference is rounding. Elementwise methods return a Boolean array on `device`."""

    device: Device

    def is_within_base_tolerance(self, actual: Array, reference: Array, dtype: DType, tolerance: Array = 0) -> Array:
        """Test whether `actual` is within one float32 rounding (2^-33 if `dtype` is wider) plus `tolerance`.

        The bound is never that of a narrower type, since a fault may be smaller than one bfloat16 rounding.
        """
        if actual.dtype.kind not in "fc":
            return (actual == reference) | (tolerance > 0)
        bound = (2.0**-33 if dtype.component.bits > 32 else 2.0**-23) * abs(reference) + tolerance
        is_near = (abs(actual - reference) <= bound) & self.device.xp.isfinite(reference)
        return is_equal(actual, reference) | is_near | (tolerance == np.inf)

    def get_probe_tolerance(self, movement: Array, margin: float) -> Array:
        """Return each element's tolerance, given the largest `movement` that probes caused in it.

        An element gets the array's largest movement, capped at a multiple of its own, so that a huge mask value hides
        nothing.
        """
        xp = self.device.xp
        return margin * xp.minimum(movement.max() if movement.size else 0, _MAX_ERROR_SPREAD * movement)

    def is_unmeasured(self, declared: Array, reference: Array) -> Array:
        """Test whether our two evaluations give no error to scale: an integer flips, or only one of them overflows."""
        is_exact = is_equal(declared, reference)
        return ~is_exact & ~self.device.xp.isfinite(declared - reference) if declared.dtype.kind in "fc" else ~is_exact

    def is_within_hardware_tolerance(self, actual: Array, declared: Array, reference: Array, dtype: DType) -> Array:
        """Test whether `actual` is about as near the float64 `reference` as `declared`, our evaluation in `dtype`."""
        xp, is_exact = self.device.xp, is_equal(declared, reference)
        if not dtype.is_inexact or not reference.size:
            return is_equal(actual, declared) | is_equal(actual, reference)
        error, rounding = abs(declared - reference), dtype.unit_roundoff * abs(reference)
        is_measured = xp.isfinite(error)
        error = xp.where(is_measured, error, 0)
        # The median ignores flipped comparisons, whose errors say nothing about the other elements.
        samples = error[is_measured & (reference != 0)]
        largest = xp.where(error > HARDWARE_MARGIN * rounding, error, 0).max()
        typical = (
            xp.minimum(largest, _MAX_ERROR_SPREAD * xp.sort(samples)[(samples.size - 1) // 2]) if samples.size else 0
        )
        # The output's own rounding has a smaller margin in narrow types than the errors that came before it.
        own_error = xp.minimum(error, rounding)
        tolerance = _get_rounding_margin(dtype) * (rounding + own_error) + _get_underflow_error(dtype)
        tolerance = tolerance + HARDWARE_MARGIN * (error - own_error + typical)
        # An exact element loses no more than half of its value, unless it is flushed.
        is_capped = is_exact & (abs(reference) >= _FLOAT32_SMALLEST_NORMAL)
        tolerance = xp.where(is_capped, xp.minimum(tolerance, abs(reference) / 2), tolerance)
        is_near = self.is_within_base_tolerance(actual, reference, dtype, tolerance)
        # Where only one precision overflows, another evaluation order may or may not.
        return is_near | is_equal(actual, declared) | (~is_measured & ~is_exact & ~xp.isfinite(actual))

    def get_drift_threshold(self, baseline_error: float, dtype: DType) -> float:
        """Return the relative move beyond which an output of `dtype` drifts, given the first snapshot's error."""
        return HARDWARE_MARGIN * max(baseline_error, dtype.unit_roundoff)

    def is_underflow(self, distance: float, dtype: DType) -> bool:
        """Test whether the underflow of a tiny sum's terms in `dtype` explains the absolute error `distance`."""
        return distance <= _get_underflow_error(dtype, _MAX_FLUSHED_TERMS)

    def is_unstable(self, error: float, baseline_error: float, magnitude: float, dtype: DType) -> bool:
        """Test whether `error`, relative to `magnitude`, ruins an output. Underflow of a tiny sum's terms does not."""
        is_underflow = self.is_underflow(error * magnitude, dtype)
        return not is_underflow and error > max(UNSTABLE_ERROR, self.get_drift_threshold(baseline_error, dtype))
