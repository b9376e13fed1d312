"""Observed outputs under each legal choice of a back end, and under faults of the same size."""

from dataclasses import replace
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from tests.compiler.snapshots import LOOP, SUM, build_hlo, check_snapshots
from tests.support import WITHOUT_TF32, evaluate_module

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal(64, np.float32)
H100 = replace(WITHOUT_TF32, target=90)
MATMUL = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"
TRITON = 'kind=kCustom, backend_config={"fusion_backend_config":{"kind":"__triton_gemm"}}'


def get_verdict(text, inputs, *observed, platform=H100):
    return check_snapshots(text, inputs=inputs, observed=list(observed), platform=platform)["verdict"]


def round_to_tf32(x, carry=0x1000):
    return ((x.view(np.uint32) + carry) & 0xFFFFE000).view(np.float32)


def test_fma_contraction_that_makes_nan_is_named(platform):
    lines = "p = T multiply(x, x)", "w = T parameter(1)", "gap = T subtract(w, p)", "y = T sqrt(gap)"
    with np.errstate(invalid="ignore"):
        observed = np.float32(np.sqrt(np.float64(X * X) - np.float64(X) ** 2))
    report = check_snapshots(build_hlo(*lines), inputs=[X, X * X], observed=[observed], platform=platform)
    assert (report["verdict"], report["first_instability"]["instruction"]) == ("unstable", "gap")
    assert "FMA contraction" in report["reason"]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fma_contraction_is_reproduced_inside_a_loop(dtype):
    body = "a = f32[4] multiply(v, v)\n  b = f32[4] multiply(v, v)\n  gap = f32[4] subtract(a, b)\n"
    body += "  ROOT bent = f32[4] sqrt(gap)"
    text = LOOP.replace("ROOT bent = f32[4] tanh(v)", body).replace("constant(5)", "constant(1)")
    x = np.array([0.1, 0.3, 0.7, 1.1], dtype)
    residuals = [float(Fraction(float(v)) ** 2 - Fraction(float(v * v))) for v in x]
    with np.errstate(invalid="ignore"):
        observed = np.sqrt(np.array(residuals, dtype))
    finding = check_snapshots(text.replace("f32", f"f{x.itemsize * 8}"), inputs=[x], observed=[observed])[
        "first_instability"
    ]
    assert (finding["instruction"], finding["inside"]) == ("gap", ["fused", "loop"])


def test_nan_that_no_rounding_explains_is_backend_fault():
    assert (
        get_verdict(build_hlo("p = T multiply(x, x)", "y = T add(p, x)"), [X], np.where(X > 1, np.nan, X * X + X))
        == "backend"
    )


def test_flushed_subnormals_are_blamed_only_if_they_ruin_a_result(platform):
    x, zeros = np.float32(1e-20) * (1 + abs(X)), np.zeros(64, np.float32)
    assert get_verdict(build_hlo("y = T multiply(x, x)"), [x], zeros, platform=platform) == "agrees"
    assert get_verdict(build_hlo("y = T multiply(x, x)"), [x * 1000], zeros, platform=platform) == "backend"
    report = check_snapshots(
        build_hlo("p = T multiply(x, x)", "y = T log(p)"), inputs=[x], observed=[zeros - np.inf], platform=platform
    )
    finding = report["first_instability"]
    assert (report["verdict"], finding["instruction"]) == ("unstable", "p")
    assert finding["cause"] == "flushes subnormal numbers to zero"
    assert (report["first_nan"]["instruction"], report["first_nan"]["operands"][0]["value"]) == ("y", "0")


@pytest.mark.parametrize(("name", "dtype", "count"), [("bf16", ml_dtypes.bfloat16, 2000), ("f32", np.float32, 300_000)])
def test_sequential_accumulation_in_declared_type_is_accepted(name, dtype, count):
    lines = f"zero = {name}[] constant(0)", f"y = {name}[] reduce(x, zero), dimensions={{0}}, to_apply=sum"
    text, x = build_hlo(*lines, type=f"{name}[{count}]", others=SUM.replace("f32", name)), np.full(count, 0.1, dtype)
    total = np.float32(x.cumsum(dtype=dtype)[-1])
    assert abs(total / x.astype(float).sum() - 1) > 1e-3
    assert get_verdict(text, [np.float32(x)], total) == "agrees"


def test_sum_of_flushed_terms_is_accepted():
    lines = (
        "p = T multiply(x, x)",
        "zero = f32[] constant(0)",
        "y = f32[] reduce(p, zero), dimensions={0}, to_apply=sum",
    )
    assert get_verdict(build_hlo(*lines, others=SUM), [np.full(64, 5e-20, np.float32)], np.float32(0)) == "agrees"


def test_sequential_accumulation_is_accepted_in_dot_and_window():
    x = np.full(300_000, 0.1, np.float32)
    dot = build_hlo("y = f32[] dot(x, x), lhs_contracting_dims={0}, rhs_contracting_dims={0}", type="f32[300000]")
    assert get_verdict(dot, [x], (x * x).cumsum()[-1]) == "agrees"
    assert get_verdict(dot, [x], np.float32(2500)) == "backend"
    lines = "zero = bf16[] constant(0)", "y = bf16[1] reduce-window(x, zero), window={size=1024}, to_apply=sum"
    window = build_hlo(*lines, type="bf16[1024]", others=SUM.replace("f32", "bf16"))
    assert get_verdict(window, [np.ones(1024, np.float32)], np.float32([256])) == "agrees"


def test_any_order_of_ties_is_accepted_only_from_unstable_sort(platform):
    less = "less {\n" + "".join(f"  p{n} = {t}[] parameter({n})\n" for n, t in enumerate(["f32", "f32", "s32", "s32"]))
    less += "  ROOT lt = pred[] compare(p0, p1), direction=LT\n}\n"
    sort = "s = (T , s32[64]) sort(x, i), dimensions={0}, to_apply=less"
    text = build_hlo(
        "i = s32[64] iota(), iota_dimension=0", sort, "y = s32[64] get-tuple-element(s), index=1", others=less
    )
    keys = np.float32([*np.arange(60) % 20, 30, 31, 32, 33])
    order = np.int32(np.lexsort((np.random.default_rng(1).random(64), keys)))
    assert get_verdict(text, [keys], order, platform=platform) == "agrees"
    assert get_verdict(text.replace("to_apply=less", "to_apply=less, is_stable=true"), [keys], order) == "backend"
    assert get_verdict(text, [keys], order[[*range(62), 63, 62]]) == "backend"
    for repeated in ([0, 0, 2], [1, 1, 2], [2, 2, 2]):
        assert get_verdict(text, [keys], order[[*repeated, *range(3, 64)]]) == "backend"


def create_triton_matmul(size, options=""):
    type = f"f32[{size},{size}]"
    fused = f"gemm {{\n  a = {type} parameter(0)\n  ROOT d = {type} dot(a, a), {MATMUL}{options}\n}}\n"
    return build_hlo(f"y = T fusion(x), calls=gemm, {TRITON}", type=type, others=fused)


@pytest.mark.parametrize("carry", [0x1000, 0xFFF, 0], ids=["ties away", "ties toward zero", "truncation"])
def test_any_tf32_kernel_is_accepted_unless_dot_asks_for_float32(carry):
    x = np.random.default_rng(1).uniform(1, 2, (256, 256)).astype(np.float32)
    rounded = round_to_tf32(x, carry)
    split_k = sum(rounded[:, k : k + 64] @ rounded[k : k + 64] for k in range(0, 256, 64))
    assert get_verdict(create_triton_matmul(256), [x], split_k) == "agrees"
    assert get_verdict(create_triton_matmul(256, ", algorithm=dot_f32_f32_f32"), [x], split_k) == "backend"


def test_dropped_split_k_term_is_backend_fault():
    x = np.random.default_rng(1).standard_normal((64, 64), np.float32)
    assert get_verdict(create_triton_matmul(64), [x], x[:, 1:] @ x[1:]) == "backend"


def test_tf32_error_is_carried_through_a_recurrence():
    gemm = f"gemm {{\n  a = f32[4] parameter(0)\n  ROOT d = f32[4] dot(a, a), {MATMUL}\n}}\nshrink {{"
    text = LOOP.replace("shrink {", gemm).replace("f32[4]", "f32[16,16]")
    text = text.replace("fused = ", f"mixed = f32[16,16] fusion(h), calls=gemm, {TRITON}\n  fused = ")
    text = text.replace("fusion(h), kind=kLoop", "fusion(mixed), kind=kLoop")
    x = y = np.random.default_rng(2).standard_normal((16, 16), np.float32) / 3
    for _ in range(5):
        y = np.tanh(round_to_tf32(y) @ round_to_tf32(y))
    assert get_verdict(text, [x], y) == "agrees"
    assert get_verdict(text, [x], y, platform=WITHOUT_TF32) == "backend"


def test_approximate_division_may_flip_quantization_step():
    text = build_hlo("s = T parameter(1)", "q = T divide(x, s)", "r = T round-nearest-even(q)", "y = s8[64] convert(r)")
    x = np.float32(np.arange(64) + 0.5) * np.float32(1 - 2**-22)
    inputs, steps = [x, np.ones(64, np.float32)], np.arange(64, dtype=np.int8)
    assert evaluate_module(text, *inputs)[0].tolist() == steps.tolist()
    assert get_verdict(text, inputs, steps + 1) == "agrees"
    assert get_verdict(text, [x - 0.25, inputs[1]], steps + 1) == "backend"


@pytest.mark.parametrize("name", ["f4e2m1fn", "f8e5m2", "f8e4m3fn", "bf16", "f16"])
@pytest.mark.parametrize("expected", [3, 0.5])
def test_error_as_large_as_an_exact_value_is_backend_fault(name, expected):
    text = build_hlo("w = T parameter(1)", "y = T subtract(x, w)", type=f"{name}[2]")
    inputs = [np.float32([expected + 1, 6]), np.float32([1, 2])]
    verdicts = [get_verdict(text, inputs, np.float32([factor * expected, 4])) for factor in (1, 0, -1, 2)]
    assert verdicts == ["agrees", "backend", "backend", "backend"]


def test_cancellation_of_exact_bfloat16_terms_excuses_no_error():
    text = build_hlo("w = T parameter(1)", "p = T multiply(x, x)", "y = T subtract(p, w)", type="bf16[1]")
    assert get_verdict(text, [np.float32([1.5]), np.float32([2.1875])], np.float32([0])) == "backend"


def test_last_bit_of_a_narrow_type_may_differ():
    text = build_hlo("y = T exponential(x)", type="f8e5m2[1]")
    verdicts = [get_verdict(text, [np.float32([1])], np.float32([observed])) for observed in (2.5, 3, 0, 6)]
    assert verdicts == ["agrees", "agrees", "backend", "backend"]
