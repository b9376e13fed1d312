"""Drift that ruins a result, the error that is reported for each step, and what a budget leaves out."""

import logging
from dataclasses import replace

import numpy as np
import pytest

from passlens.compiler.checker.rounding.checker import RoundingChecker
from passlens.compiler.limits import Limits, use_limits
from passlens.compiler.runtime.execution import cost_limits
from passlens.compiler.runtime.interpreter import iteration_limit
from tests.compiler.snapshots import LOOP, SUM, build_hlo, check_snapshots
from tests.support import WITHOUT_TF32, as_module, trace_passes

X = np.random.default_rng(0).standard_normal(64, np.float32)
MATMUL = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"


def format_splat(name, value, dtype="f32"):
    return f"{name}.0 = {dtype}[] constant({value})", f"{name} = {dtype}[64] broadcast({name}.0), dimensions={{}}"


def check_rounding(*texts, inputs=None, platform=WITHOUT_TF32):
    checker = RoundingChecker(platform, inputs)
    with np.errstate(all="ignore"):
        return [checker.check_snapshot(as_module(text), {}) for text in texts]


SQUARE = build_hlo("square = T multiply(x, x)", "y = T sqrt(square)")
SQUARE_IN_F16 = build_hlo(
    "h = f16[64] convert(x)", "low = f16[64] multiply(h, h)", "square = T convert(low)", "y = T sqrt(square)"
)


def test_new_overflow_on_given_inputs_is_unstable(platform):
    report = check_snapshots(SQUARE, SQUARE, SQUARE_IN_F16, inputs=[X * 400], platform=platform)
    finding = report["first_instability"]
    assert (report["verdict"], finding["pass"], finding["instruction"]) == ("unstable", "pass2", "square")
    assert finding["cause"] == "now rounds to f16 and overflows"
    assert [step["check"] for step in report["steps"]] == ["agrees", "agrees", "drifts"]
    assert report["steps"][2]["error"] >= 1


def test_result_that_later_pass_restores_is_only_drift():
    report = check_snapshots(SQUARE, SQUARE_IN_F16, SQUARE, inputs=[X * 400])
    assert (report["verdict"], report["first_instability"], report["first_drift"]["step"]) == ("agrees", None, 1)


@pytest.mark.parametrize(("offset", "verdict"), [(8, "agrees"), (256, "unstable")])
def test_error_must_exceed_a_tenth_of_the_magnitude(offset, verdict, platform):
    head, tail = (*format_splat("c", offset), "sum = T add(x, c)"), "y = T subtract(kept, c)"
    exact = build_hlo(*head, "kept = T copy(sum)", tail)
    narrowed = build_hlo(*head, "low = bf16[64] convert(sum)", "kept = T convert(low)", tail)
    report = check_snapshots(exact, narrowed, inputs=[X], platform=platform)
    assert (report["verdict"], report["first_drift"]["cause"]) == (verdict, "now rounds to bf16")


def test_narrowed_scatter_accumulator_is_named(platform):
    def create_histogram(dtype):
        return build_hlo(
            f"weights = {dtype}[3000] convert(x)",
            "bins = s32[3000,1] iota(), iota_dimension=1",
            f"zeros = {dtype}[2] constant({{0, 0}})",
            f"counts = {dtype}[2] scatter(zeros, bins, weights), update_window_dims={{}}, inserted_window_dims={{0}}, "
            "scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply=sum",
            "y = f32[2] convert(counts)",
            type="f32[3000]",
            others=SUM.replace("f32", dtype),
        )

    texts = map(create_histogram, ("f32", "f16"))
    finding = check_rounding(*texts, inputs=[np.ones(3000, np.float32)], platform=platform)[1]
    assert finding.outputs[0].max == 2048
    assert (finding.instability.instruction, finding.instability.cause) == ("counts", "now rounds to f16")


def test_comparison_that_flips_on_near_tie_is_only_drift():
    tail = *format_splat("one", 1), "above = pred[64] compare(v, one), direction=GT", "y = T convert(above)"
    narrowed = build_hlo("low = bf16[64] convert(x)", "v = T convert(low)", *tail)
    finding = check_rounding(build_hlo("v = T copy(x)", *tail), narrowed, inputs=[1 + X / 1000])[1]
    assert (finding.check, finding.error, finding.instability) == ("drifts", 1, None)


def test_overflow_that_needs_large_generated_inputs_is_drift():
    ratio = build_hlo("e = T exponential(x)", *format_splat("one", 1), "d = T add(e, one)", "y = T divide(e, d)")
    finding = check_rounding(build_hlo("y = T logistic(x)"), ratio)[1]
    assert (finding.check, finding.instability, finding.culprit.cause) == ("drifts", None, "now overflows or gives NaN")
    assert "1024 times" in finding.note
    assert check_rounding(build_hlo("y = T logistic(x)"), ratio, inputs=[X])[1].check == "agrees"


def test_overflow_that_needs_huge_generated_inputs_is_drift():
    finding = check_rounding(build_hlo("y = T abs(x)"), SQUARE)[1]
    assert (finding.check, finding.instability) == ("drifts", None)
    assert finding.note.endswith("on inputs whose squares overflow")


def test_observed_outputs_behind_unknown_call_are_left_out():
    call = 'k = T custom-call(x), custom_call_target="kernel"'
    checker = RoundingChecker(WITHOUT_TF32, [X])
    checker.check_snapshot(as_module(build_hlo(call, "n = T negate(x)", "y = (T , T ) tuple(k, n)")), {})
    comparison = checker.compare_observed([X, -X])
    assert comparison.differs is None
    assert comparison.skipped.startswith("1 of 2 observed outputs: Passlens does not know the custom call 'kernel'")
    assert "output 1 should be" in checker.compare_observed([X, X]).differs


def test_drift_inside_loop_names_the_instruction_and_cause():
    text = LOOP.replace("f32[4]", "f32[32,32]").replace(
        "fused = f32[32,32] fusion(h)", f"mixed = f32[32,32] dot(h, h), {MATMUL}\n  fused = f32[32,32] fusion(mixed)"
    )
    x = np.random.default_rng(1).uniform(0, 1 / 16, (32, 32)).astype(np.float32)
    finding = trace_passes(text, "gemm-rewriter", x, platform=replace(WITHOUT_TF32, target=90))["first_drift"]
    assert (finding["inside"], finding["turn"], finding["cause"]) == (["loop"], 0, "now rounds its operands to TF32")
    assert finding["instruction"].startswith("cublas")


def test_output_that_is_exactly_zero_has_small_error():
    lines = *format_splat("c", 3), "q = T divide(x, c)", "p = T multiply(q, c)", "residual = T subtract(p, x)"
    alone = check_rounding(build_hlo(*lines), inputs=[X])[0]
    beside = check_rounding(build_hlo(*lines, "y = (T , T ) tuple(residual, q)"), inputs=[X])[0]
    assert 0 < alone.error < 1e-6
    assert 0 < beside.error < 1e-6


def test_tiny_output_is_measured_against_its_own_magnitude():
    lines = *format_splat("c", 1e-21), "tiny = T multiply(x, c)"
    exact = build_hlo(*lines, "kept = T copy(tiny)", "y = (T , T ) tuple(kept, x)")
    narrowed = build_hlo(*lines, "low = bf16[64] convert(tiny)", "kept = T convert(low)", "y = (T , T ) tuple(kept, x)")
    before, after = check_rounding(exact, narrowed, inputs=[X])
    assert before.error < 1e-7
    assert 1e-3 < after.error < 4e-3


def test_cancellation_and_all_nan_outputs_have_large_error():
    cancelled = build_hlo(*format_splat("c", 1e12), "sum = T add(x, c)", "y = T subtract(sum, c)")
    assert check_rounding(cancelled, inputs=[X])[0].error == pytest.approx(1)
    assert check_rounding(build_hlo("y = T sqrt(x)"), inputs=[-1 - abs(X)])[0].error == 1


@pytest.fixture
def long_loop():
    """A loop of 300 iterations, beside an output that does not depend on it, under a limit of 200."""
    text = LOOP.replace("constant(5)", "constant(300)").replace("ROOT y", "y")
    with use_limits(Limits(max_iterations=200)):
        yield text.replace(
            "(loop), index=1", "(loop), index=1\n  e = f32[4] cosine(x)\n  ROOT r = (f32[4], f32[4]) tuple(y, e)"
        )


def test_loop_over_the_iteration_limit_is_left_out(long_loop):
    first, second = check_rounding(long_loop, long_loop.replace("constant(0)", "constant(-1)"), inputs=[X[:4]])
    assert [output.check for output in second.outputs] == ["unchecked", "agrees"]
    assert first.skipped == second.skipped
    report = check_snapshots(long_loop, inputs=[X[:4]])
    assert report["verdict"] == "agrees"
    assert "Rounding was not fully measured: loop was stopped after 200 iterations" in report["reason"]


def test_observed_outputs_get_more_iterations_and_log_progress(long_loop, monkeypatch, caplog):
    monkeypatch.setattr(iteration_limit, "PROGRESS_SECONDS", 0)
    x = y = X[:4]
    for _ in range(300):
        y = np.tanh(y)
    with caplog.at_level(logging.INFO, "passlens.progress"):
        assert check_snapshots(long_loop, inputs=[x], observed=[y, np.cos(x)])["verdict"] == "agrees"
    assert "Evaluating loop: iteration 299" in caplog.messages
    assert check_snapshots(long_loop, inputs=[x], observed=[y * 1.01, np.cos(x)])["verdict"] == "backend"
    too_long = long_loop.replace("constant(300)", "constant(3000)")
    with use_limits(Limits(max_iterations=2)):
        report = check_snapshots(too_long, inputs=[x], observed=[y, np.cos(x)])
    assert report["verdict"] == "unchecked"
    assert "loop was stopped after 200 iterations" in report["reason"]


def test_module_over_the_flop_limit_is_skipped():
    text = build_hlo(f"y = T dot(x, x), {MATMUL}", type="f32[64,64]")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(cost_limits.MAX_FLOPS, "cpu", 2 * 64**3 - 1)
        (finding,) = check_rounding(text)
    assert (finding.check, finding.outputs) == ("agrees", ())
    assert "too large to execute" in finding.skipped
    assert check_rounding(text)[0].skipped is None
