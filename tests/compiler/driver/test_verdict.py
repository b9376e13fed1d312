"""Tests that verdicts separate semantic changes from rounding, and identify the responsible pass."""

from dataclasses import replace

import numpy as np
import pytest

from passlens.compiler.asm import parse_module
from passlens.compiler.driver.tracer import Tracer
from passlens.compiler.importers.builtin_pipeline import create_pipeline_source
from passlens.compiler.passes.pass_manager import ScheduledPass, parse_passes
from passlens.compiler.passes.rewriting.pattern_driver import Pass, Rules
from tests.compiler.snapshots import LOOP, SUM, build_hlo, build_scaled_hlo, check_snapshots, trace_snapshots
from tests.support import WITHOUT_TF32, evaluate_module, trace_passes

X = np.random.default_rng(0).standard_normal(64, np.float32)


def list_checks(report):
    return [step["check"] for step in report["steps"]]


def test_reassociation_and_rounded_reciprocal_agree(platform):
    three = "c = f32[] constant(3)", "cs = T broadcast(c), dimensions={}"
    divided = build_hlo(*three, "scaled = T divide(x, cs)", "a = T add(scaled, x)", "y = T add(a, cs)")
    regrouped = build_hlo(*three, "scaled = T divide(x, cs)", "a = T add(x, cs)", "y = T add(a, scaled)")
    inverted = regrouped.replace("scaled = f32[64] divide(x, cs)", "THIRD\n  scaled = f32[64] multiply(x, rs)").replace(
        "THIRD", "r = f32[] constant(0.333333343)\n  rs = f32[64] broadcast(r), dimensions={}"
    )
    assert list_checks(check_snapshots(divided, regrouped, inverted, platform=platform)) == ["agrees"] * 3


def test_comparison_flipped_by_near_tie_agrees():
    tail = (
        "t = f32[] constant(0.1)",
        "ts = T broadcast(t), dimensions={}",
        "y = pred[64] compare(scaled, ts), direction=GT",
    )
    divided = build_scaled_hlo(10, *tail).replace("multiply", "divide")
    report = check_snapshots(
        divided, build_scaled_hlo(0.1, *tail), inputs=[np.float32(1 + np.arange(-32, 32) * 2**-23)]
    )
    assert report["verdict"] == "agrees", report["reason"]


@pytest.mark.parametrize("type", ["f32[64]", "bf16[64]"])
def test_two_percent_constant_error_diverges(type, platform):
    original, mutated = (build_scaled_hlo(factor, "y = T tanh(scaled)", type=type) for factor in (0.75, 0.765625))
    report = check_snapshots(original, original, mutated, mutated, platform=platform)
    assert list_checks(report) == ["agrees", "agrees", "diverges", "diverges"]
    finding = report["first_divergence"]
    assert (finding["pass"], finding["instruction"], finding["before"], finding["after"]) == (
        "pass2",
        "c",
        "0.75",
        "0.765625",
    )


def test_narrower_type_drifts_with_cause(platform):
    narrow = build_hlo("low = bf16[64] convert(x)", "e = bf16[64] exponential(low)", "y = T convert(e)")
    report = check_snapshots(build_hlo("y = T exponential(x)"), narrow, platform=platform)
    assert (report["verdict"], list_checks(report)) == ("agrees", ["agrees", "drifts"])
    assert report["first_drift"]["cause"] == "now rounds to bf16"
    assert "from its float64 value, where it was" in report["reason"]


def test_tf32_drifts_from_sm_80_on():
    dot = build_hlo("y = T dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}", type="f32[32,32]")
    assert trace_passes(dot, "gemm-rewriter")["first_drift"] is None
    report = trace_passes(dot, "gemm-rewriter", platform=replace(WITHOUT_TF32, target=80))
    assert (report["verdict"], report["first_drift"]["cause"]) == ("agrees", "now rounds its operands to TF32")


def test_removed_overflow_is_drift():
    before = build_hlo("e = T exponential(x)", "y = T log(e)", "z = T negate(y)")
    report = check_snapshots(before, build_hlo("z = T negate(x)"), inputs=[X * 400])
    assert (report["verdict"], report["first_drift"]["cause"]) == ("agrees", "no longer overflows or gives NaN")


def test_culprit_is_found_in_fusion_in_loop(platform):
    finding = check_snapshots(LOOP, LOOP.replace("tanh", "sine"), platform=platform)["first_divergence"]
    assert (finding["instruction"], finding["inside"], finding["turn"]) == ("bent", ["fused", "loop"], 0)
    assert (finding["source"]["file"], finding["source"]["line"], finding["element"]) == ("model.py", 7, [0])


def test_divergence_is_reported_when_later_pass_reverts_it():
    report = check_snapshots(build_scaled_hlo(2), build_scaled_hlo(3), build_scaled_hlo(2))
    assert (report["verdict"], report["first_divergence"]["step"]) == ("diverges", 1)


def test_fault_that_creates_ties_diverges():
    tail = "low = T floor(scaled)", "y = T subtract(scaled, low)"
    assert (
        check_snapshots(build_scaled_hlo(0.37, *tail), build_scaled_hlo(1, *tail), inputs=[np.arange(64, dtype="f4")])[
            "verdict"
        ]
        == "diverges"
    )


def test_fault_before_integer_conversion_diverges():
    tail = "low = T floor(scaled)", "y = s32[64] convert(low)"
    assert (
        check_snapshots(build_scaled_hlo(16, *tail), build_scaled_hlo(17, *tail), inputs=[X])["verdict"] == "diverges"
    )


def test_unchecked_steps_before_divergence_yield_range():
    unknown = build_hlo('y = T custom-call(x), custom_call_target="secret"')
    report = check_snapshots(build_scaled_hlo(2), unknown, None, build_scaled_hlo(3))
    assert list_checks(report) == ["agrees", "unchecked", "unchecked", "diverges"]
    assert [end["step"] for end in report["first_divergence"]["range"]] == [1, 3]
    assert report["reason"].startswith("One of the passes from pass1 (step 1) to pass3 (step 3)")
    assert check_snapshots(build_scaled_hlo(2), unknown, build_scaled_hlo(2))["verdict"] == "unchecked"


def test_nonterminating_loop_diverges():
    report = check_snapshots(LOOP, LOOP.replace("constant(1)", "constant(0)"))
    assert (report["verdict"], report["first_divergence"]["instruction"]) == ("diverges", "one")
    assert "loop no longer ends" in report["reason"]


def test_inputs_with_all_nan_outputs_hide_no_fault():
    root = build_hlo("y = T sqrt(x)")
    assert check_snapshots(root, root.replace("sqrt", "log"), inputs=[-1 - abs(X)])["verdict"] == "diverges"


def test_region_whose_results_are_always_nan_is_unchecked():
    always_nan = build_scaled_hlo("nan", "y = T sqrt(scaled)").replace("sqrt(scaled)", "add(x, cs)")
    assert (
        check_snapshots(always_nan, always_nan.replace("add", "subtract"))["steps"][1]["unchecked_kind"]
        == "inconclusive"
    )


def test_backend_verdict_requires_error_beyond_rounding():
    text = build_hlo("zero = f32[] constant(0)", "y = f32[] reduce(x, zero), dimensions={0}, to_apply=sum", others=SUM)
    reordered_sum = np.cumsum(X[::-1])[-1]
    assert check_snapshots(text, inputs=[X], observed=[reordered_sum])["verdict"] == "agrees"
    assert check_snapshots(text, inputs=[X], observed=[reordered_sum - X[5]])["verdict"] == "backend"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (  # the inner start index is clamped separately
            [
                "i = s32[] parameter(1)",
                "a = f32[9] dynamic-slice(x, i), dynamic_slice_sizes={9}",
                "y = f32[2] slice(a), slice={[0:2]}",
            ],
            ["i = s32[] parameter(1)", "y = f32[2] dynamic-slice(x, i), dynamic_slice_sizes={2}"],
        ),
        (  # i + 1 > i, except where it wraps
            [
                "i = s32[9] parameter(1)",
                "k = s32[9] iota(), iota_dimension=0",
                "j = s32[9] add(i, k)",
                "y = s32[9] maximum(i, j)",
            ],
            ["i = s32[9] parameter(1)", "k = s32[9] iota(), iota_dimension=0", "y = s32[9] add(i, k)"],
        ),
        (
            ["z = T reverse(x), dimensions={0}", "y = pred[64] compare(x, z), direction=GE"],
            ["z = T reverse(x), dimensions={0}", "y = pred[64] compare(x, z), direction=GT"],
        ),
    ],
    ids=["out-of-range index", "overflow", "tie"],
)
def test_edge_case_inputs_expose_faults_and_are_retained(before, after):
    tracer = trace_snapshots(build_hlo(*before), build_hlo(*after))
    assert tracer.build_report().to_dict()["verdict"] == "diverges"
    assert not np.array_equal(*(evaluate_module(build_hlo(*lines), *tracer.inputs)[0] for lines in (before, after)))


def test_unspecified_sort_order_agrees():
    less = "less {\n" + "".join(f"  p{n} = f32[] parameter({n})\n" for n in range(4))
    less += "  ROOT lt = pred[] compare(p0, p1), direction=LT\n}\n"
    keys = (
        "k = T floor(x)",
        "s = (T , T ) sort(k, x), dimensions={0}, to_apply=less",
        "y = T get-tuple-element(s), index=1",
    )
    reversed_lines = (
        "k = T floor(x)",
        "rk = T reverse(k), dimensions={0}",
        "rx = T reverse(x), dimensions={0}",
        *keys[1:],
    )
    before, after = (
        build_hlo(*keys, others=less),
        build_hlo(*reversed_lines, others=less).replace("sort(k, x)", "sort(rk, rx)"),
    )
    assert check_snapshots(before, after)["verdict"] == "agrees"
    stable = (text.replace("to_apply=less", "to_apply=less, is_stable=true") for text in (before, after))
    assert check_snapshots(*stable)["verdict"] == "diverges"
    ordered = before.replace("floor", "negate")
    assert (
        check_snapshots(ordered, ordered.replace("direction=LT", "direction=NE"), inputs=[X])["verdict"] == "diverges"
    )


def test_first_nan_ignores_masked_values():
    masked = "l = T log(x)", "fine = pred[64] is-finite(l)", "safe = T select(fine, l, x)"
    report = check_snapshots(build_hlo(*masked, "root = T sqrt(safe)", "y = T negate(root)"), inputs=[X])
    assert report["first_nan"]["instruction"] == "root"
    assert check_snapshots(build_hlo(*masked), inputs=[X])["first_nan"] is None


def trace_custom_passes(text, *passes):
    scheduled = [*parse_passes("cse"), *(ScheduledPass(definition, {}) for definition in passes), *parse_passes("dce")]
    tracer = Tracer(create_pipeline_source(parse_module(text), scheduled, 70), WITHOUT_TF32)
    list(tracer.run())
    return tracer.build_report().to_dict()


def test_faulty_rewrite_is_identified():
    rules = Rules()

    @rules.on("subtract")
    def replace_subtract_with_add(op, rewriter):
        return rewriter.create_op("add", *rewriter.get_operands(op))

    @rules.on("add")
    def commute_add(op, rewriter):
        x, y = rewriter.get_operands(op)
        return rewriter.create_op("add", y, x) if x.name == "x" else None

    finding = trace_custom_passes(
        build_hlo("e = T exponential(x)", "y = T subtract(x, e)"), rules.create_pass("faulty", "")
    )["first_divergence"]
    assert (finding["pass"], finding["rule"], finding["anchor"]) == ("faulty", "replace-subtract-with-add", "y")


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        (lambda context: 1 / 0, "faulty crashed: ZeroDivisionError"),
        (lambda context: drop_first_instruction(context.module), "faulty left invalid IR"),
    ],
)
def test_failed_pass_ends_trace_and_keeps_earlier_steps(run, reason):
    report = trace_custom_passes(build_scaled_hlo(2), Pass("faulty", "", run))
    assert (report["verdict"], list_checks(report)) == ("failed", ["agrees", "agrees", "unchecked"])
    assert report["reason"].startswith(reason)


def drop_first_instruction(module):
    (main,) = module.entries
    return replace(module, functions={main.name: replace(main, body=replace(main.body, ops=main.body.ops[1:]))})
