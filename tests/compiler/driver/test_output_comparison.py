"""The outputs of two handwritten modules."""

import numpy as np
import pytest

import passlens
from tests.dumps import ADDED, DOUBLED, SQUARED, STEPS, build_dump_hlo, run_passlens, write_dump


def compare_texts(a, b, inputs=None):
    return passlens.compare(a, b, inputs, passes="").outputs


def build_scaling(opcode, constant, type="f32"):
    lines = f"c = f32[] constant({constant})", "s = T broadcast(c), dimensions={}", "e = T exponential(x)"
    return build_dump_hlo(*lines, f"scaled = T {opcode}(e, s)", "y = T sine(scaled)", size=64).replace("f32", type)


def test_equal_values_from_other_instructions_are_identical():
    outputs = compare_texts(DOUBLED, ADDED)
    assert (outputs.result, outputs.max_error, outputs.first_difference) == ("identical", 0, None)


@pytest.mark.parametrize(("constant", "result"), [(0.333333343, "rounding"), (0.33334, "different")])
def test_folded_constant_is_rounding_but_a_wrong_one_is_not(constant, result):
    outputs = compare_texts(build_scaling("divide", 3), build_scaling("multiply", constant))
    finding = outputs.first_difference
    assert (outputs.result, finding.counterpart, finding.instruction) == (result, "scaled", "scaled")


def test_narrower_type_is_rounding():
    outputs = compare_texts(build_scaling("divide", 3), build_scaling("divide", 3, "bf16"))
    assert outputs.result == "rounding" and 1e-4 < outputs.max_error < 1e-1


def test_permuted_output_is_different():
    reversed_sum = build_dump_hlo("sum = T add(x, x)", "y = T reverse(sum), dimensions={0}")
    outputs = compare_texts(ADDED, reversed_sum, [np.float32([1, 2, 3, 4])])
    assert (outputs.result, outputs.first_difference.instruction) == ("different", "y")


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (build_dump_hlo("y = T negate(x)", size=5), "different parameters"),
        (build_dump_hlo("y = f32[2,2] reshape(x)"), "different shapes"),
        (build_dump_hlo('y = T custom-call(x), custom_call_target="opaque"'), "in the second run"),
    ],
)
def test_incomparable_outputs_report_reason(other, reason):
    outputs = compare_texts(SQUARED, other)
    assert (outputs.result, outputs.max_error, reason in outputs.reason) == ("incomparable", None, True)


def test_real_outputs_decide_when_both_runs_have_them(tmp_path):
    x = np.float32([1, 2, 3, 4])
    for name, factor in (("a", 2), ("b", 3)):
        write_dump(tmp_path / name, STEPS)
        np.savez(tmp_path / name / "inputs.npz", x)
        np.savez(tmp_path / name / "observed.npz", x * factor)
    outputs = passlens.compare(tmp_path / "a", tmp_path / "b").outputs
    assert (outputs.result, outputs.max_error) == ("different", pytest.approx(0.5))
    assert "after the last pass" in outputs.reason


def test_several_pairs_end_in_a_summary_and_are_paired_in_order_of_compilation(tmp_path):
    for side, last_text in (("a", ADDED), ("b", SQUARED)):
        write_dump(tmp_path / side, module="module_0001.step")
        write_dump(tmp_path / side, {**STEPS, "cpu_after_optimizations": last_text}, "module_0002.step")
        write_dump(tmp_path / side, module="module_0003.initialize")
    counts, worst = run_passlens("compare", tmp_path / "a", tmp_path / "b").stdout.splitlines()[-2:]
    assert counts == "3 pairs of modules: 1 different, 2 identical" and worst.startswith("  different: step. ")
