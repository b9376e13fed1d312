"""Programs that lose accuracy at declared precision, and the instructions that restore it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from passlens.compiler.checker.rounding.widening import find_smallest_subset
from tests.compiler.snapshots import LOOP, build_hlo, check_snapshots


def get_precision_loss(text, *inputs, **options):
    report = check_snapshots(text, inputs=[np.float32(x) for x in inputs], **options)
    assert report["verdict"] == "agrees"
    assert ("loses precision" in report["reason"]) == bool(report["first_precision_loss"])
    return report["first_precision_loss"]


def get_widening(loss):
    return loss["widening"]["type"], [item["instruction"] for item in loss["widening"]["instructions"]]


def test_cancellation_is_named_and_harmless_instructions_stay_narrow(platform):
    lines = "w = T parameter(1)", "p = T multiply(x, x)", "gap = T subtract(p, w)", "y = T multiply(gap, x)"
    loss = get_precision_loss(build_hlo(*lines, type="bf16[2]"), [101, 103], [10176, 10624], platform=platform)
    assert (loss["instruction"], loss["cause"].partition(":")[0]) == ("gap", "cancels in bf16")
    assert [(x["instruction"], x["value"]) for x in loss["operands"]] == [("p", "10176"), ("w", "10176")]
    assert (loss["before"], loss["after"], get_widening(loss)) == ("25", "0", ("f32", ["p", "gap"]))
    assert loss["widening"]["error"] < 0.01 < 0.1 < loss["error"]


def test_overflow_of_an_intermediate_is_named():
    loss = get_precision_loss(build_hlo("p = T multiply(x, x)", "y = T sqrt(p)", type="f16[2]"), [1, 300])
    assert (loss["instruction"], loss["element"], loss["error"]) == ("p", [1], None)
    assert loss["cause"].startswith("overflows in f16")
    assert get_widening(loss) == ("f32", ["p", "y"])


def test_saturating_counter_is_named_inside_its_loop():
    step = (
        "unit = f32[] constant(1)\n  units = f32[4] broadcast(unit), dimensions={}\n  ROOT bent = f32[4] add(v, units)"
    )
    text = LOOP.replace("ROOT bent = f32[4] tanh(v)", step).replace("constant(5)", "constant(100)")
    loss = get_precision_loss(text.replace("f32", "bf16"), [256] * 4)
    assert (loss["instruction"], loss["cause"].partition(":")[0]) == ("bent", "saturates in bf16")
    assert get_widening(loss) == ("f32", ["bent"])


def test_float32_cancellation_needs_float64():
    loss = get_precision_loss(
        build_hlo("w = T parameter(1)", "s = T add(x, w)", "y = T subtract(s, x)", type="f32[1]"), [1e8], [1]
    )
    assert (loss["instruction"], get_widening(loss)) == ("y", ("f64", ["s", "y"]))


@pytest.mark.parametrize(
    ("type", "x"), [("bf16[2]", [101, 3]), ("f32[2]", [1e-30, 1e-31])], ids=["rounding", "underflow"]
)
def test_ordinary_rounding_is_no_loss(type, x):
    assert get_precision_loss(build_hlo("y = T multiply(x, x)", type=type), x) is None


def test_nan_has_its_operands():
    text = build_hlo("w = T parameter(1)", "y = T divide(x, w)", type="f32[2]")
    finding = check_snapshots(text, inputs=[np.float32([1, 5]), np.float32([2, 0])])["first_nan"]
    assert finding["operands"] == [{"instruction": "x", "value": "5"}, {"instruction": "w", "value": "0"}]


@given(st.lists(st.sets(st.sampled_from("abcdefghijklm")), min_size=1, max_size=3), st.integers(0, 600))
def test_subset_is_sufficient_and_the_smallest_when_reported_as_such(alternatives, max_tests):
    def is_sufficient(subset):
        return any(alternative <= subset for alternative in alternatives)

    kept, is_smallest = find_smallest_subset("abcdefghijklm", is_sufficient, max_tests)
    assert is_sufficient(set(kept))
    assert len(kept) == min(map(len, alternatives)) if is_smallest else max_tests < 600


def test_one_instruction_is_preferred_to_two_that_are_each_needed():
    assert find_smallest_subset("abcd", lambda x: "a" in x or x >= {"c", "d"}, 100) == (["a"], True)


def test_instructions_are_widened_in_iterations_that_are_not_unrolled(monkeypatch):
    monkeypatch.setattr("passlens.compiler.checker.rounding.precision_loss.MAX_UNROLLED_INSTRUCTIONS", 100)
    step = "half = f32[] constant(0.5)\n  halves = f32[4] broadcast(half), dimensions={}\n  "
    step += "unit = f32[4] add(halves, halves)\n  ROOT bent = f32[4] add(v, unit)"
    text = LOOP.replace("ROOT bent = f32[4] tanh(v)", step).replace("constant(5)", "constant(100)")
    loss = get_precision_loss(text.replace("f32", "bf16"), [256] * 4)
    assert (get_widening(loss), loss["widening"]["is_minimal"]) == (("f32", ["bent"]), True)
