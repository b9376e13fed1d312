"""A value just inside and a value just outside each tolerance."""

import numpy as np
import pytest

from passlens.compiler.checker.tolerance.policy import TolerancePolicy
from passlens.compiler.ir.dtypes import BF16, F32, F64, S32
from passlens.compiler.runtime.interpreter.devices import CPU
from tests.compiler.snapshots import build_hlo, build_scaled_hlo, check_snapshots

is_close = TolerancePolicy(CPU).is_within_base_tolerance
POWERS_OF_TWO = np.float32(2.0 ** np.arange(-32, 32))


@pytest.mark.parametrize(("dtype", "bound"), [(BF16, 2**-23), (F32, 2**-23), (F64, 2**-33)])
def test_base_tolerance_is_relative_and_never_coarser_than_float32(dtype, bound):
    reference = np.array([1e-30, -3.0, 1e30])
    assert is_close(reference * (1 + 0.99 * bound), reference, dtype).all()
    assert not is_close(reference * (1 + 1.01 * bound), reference, dtype).any()


def test_base_tolerance_is_exact_for_integers_zeros_and_non_finite_values():
    assert is_close(np.array([2**30, 2**30 + 1]), np.array([2**30, 2**30]), S32).tolist() == [True, False]
    actual, reference = np.array([[1e-300, 0], [np.nan, np.nan], [np.inf, np.inf], [1e308, np.inf], [1, np.nan]]).T
    with np.errstate(invalid="ignore"):
        assert is_close(actual, reference, F32).tolist() == [False, True, True, False, False]


@pytest.mark.parametrize(("ulp_count", "verdict"), [(1, "agrees"), (8, "diverges")])
def test_perturbation_margin_allows_about_one_rounding_of_a_folded_constant(ulp_count, verdict):
    divided = build_scaled_hlo(3, type="bf16[64]").replace("multiply", "divide")
    multiplied = build_scaled_hlo(0.33203125 + ulp_count * 2**-9, type="bf16[64]")
    assert check_snapshots(divided, multiplied, inputs=[POWERS_OF_TWO])["verdict"] == verdict


@pytest.mark.parametrize(("rounding_count", "check"), [(14, "agrees"), (18, "drifts")])
def test_drift_starts_at_16_roundings_of_an_exact_output(rounding_count, check):
    narrowed = build_hlo("low = bf16[64] convert(x)", "high = T convert(low)", "y = T negate(high)")
    x = POWERS_OF_TWO * np.float32(1 + rounding_count * F32.unit_roundoff)
    assert check_snapshots(build_hlo("y = T negate(x)"), narrowed, inputs=[x])["steps"][1]["check"] == check


@pytest.mark.parametrize(("rounding_count", "verdict"), [(14, "agrees"), (40, "backend")])
def test_observed_output_may_differ_by_16_roundings(rounding_count, verdict):
    observed = -POWERS_OF_TWO * np.float32(1 + rounding_count * F32.unit_roundoff)
    assert (
        check_snapshots(build_hlo("y = T negate(x)"), inputs=[POWERS_OF_TWO], observed=[observed])["verdict"] == verdict
    )


def test_observed_integer_must_be_exact():
    text, x = build_hlo("y = T negate(x)", type="s32[64]"), np.arange(2**30, 2**30 + 64, dtype=np.int32)
    assert check_snapshots(text, inputs=[x], observed=[-x])["verdict"] == "agrees"
    assert check_snapshots(text, inputs=[x], observed=[-x + (x == x[7])])["verdict"] == "backend"


@pytest.mark.parametrize(("ulp_count", "verdict"), [(-1, "diverges"), (0, "agrees"), (1, "diverges")])
def test_product_of_two_bfloat16_constants_must_fold_to_the_nearest_value(ulp_count, verdict):
    factors = "a = bf16[] constant(1.3984375)", "b = bf16[] constant(1.3359375)", "c = bf16[] multiply(a, b)"
    before = build_hlo(*factors, "cs = T broadcast(c), dimensions={}", "scaled = T multiply(x, cs)", type="bf16[64]")
    after = build_scaled_hlo((239 + ulp_count) / 128, type="bf16[64]")
    assert check_snapshots(before, after)["verdict"] == verdict
