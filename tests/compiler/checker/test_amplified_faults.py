"""Faults that the outputs alone do not show: in a chaotic loop that the pass unrolls, and behind a finiteness test."""

import pytest

from tests.dumps import build_dump_hlo, check_source, open_sources, write_dump

STATE = "(s32[], f32[8])"
CONJUNCTION = "both {\n  a = pred[] parameter(0)\n  b = pred[] parameter(1)\n  ROOT c = pred[] and(a, b)\n}\n"


def check_pass(directory, before, after):
    steps = {"before_optimizations": before, "0000.main.after_edit.before_end": after, "cpu_after_optimizations": after}
    return check_source(open_sources(write_dump(directory / "dump", steps), directory)[0])


def build_chaotic_loop(*rates):
    """Return 200 steps of a logistic map. An iteration takes one step for each of `rates`."""
    steps = "".join(
        f"""
  rate.{i} = f32[] constant({rate})
  rates.{i} = f32[8] broadcast(rate.{i}), dimensions={{}}
  rest.{i} = f32[8] subtract(ones, x.{i})
  product.{i} = f32[8] multiply(x.{i}, rest.{i})
  x.{i + 1} = f32[8] multiply(rates.{i}, product.{i})
  i.{i + 1} = s32[] add(i.{i}, increment)"""
        for i, rate in enumerate(rates)
    )
    return f"""HloModule scale

body {{
  state = {STATE} parameter(0)
  i.0 = s32[] get-tuple-element(state), index=0
  x.0 = f32[8] get-tuple-element(state), index=1
  increment = s32[] constant(1)
  one = f32[] constant(1)
  ones = f32[8] broadcast(one), dimensions={{}}{steps}
  ROOT next = {STATE} tuple(i.{len(rates)}, x.{len(rates)})
}}

condition {{
  tested = {STATE} parameter(0)
  count = s32[] get-tuple-element(tested), index=0
  limit = s32[] constant(200)
  ROOT continues = pred[] compare(count, limit), direction=LT
}}

ENTRY main {{
  x = f32[8] parameter(0)
  start = f32[8] logistic(x)
  zero = s32[] constant(0)
  initial = {STATE} tuple(zero, start)
  loop = {STATE} while(initial), condition=condition, body=body
  ROOT result = f32[8] get-tuple-element(loop), index=1
}}
"""


@pytest.mark.parametrize(("rate", "expected"), [(3.9, "agrees"), (3.8, "diverges")])
def test_fault_in_a_chaotic_loop_that_the_pass_unrolls(rate, expected, tmp_path):
    assert check_pass(tmp_path, build_chaotic_loop(3.9), build_chaotic_loop(rate, 3.9))["verdict"] == expected


def test_fault_behind_a_finiteness_test(tmp_path):
    def build_guard(fallback):
        return build_dump_hlo(
            "y = T sine(x)",
            "finite = pred[4] is-finite(y)",
            f"fallback = f32[] constant({fallback})",
            "fallbacks = T broadcast(fallback), dimensions={}",
            "true = pred[] constant(true)",
            "all.0 = pred[] reduce(finite, true), dimensions={0}, to_apply=both",
            *(f"all.{i + 1} = pred[] not(all.{i})" for i in range(8)),
            "mask = pred[4] broadcast(all.8), dimensions={}",
            "guarded = T select(mask, y, fallbacks)",
        ).replace("ENTRY", f"{CONJUNCTION}\nENTRY")

    finding = check_pass(tmp_path, build_guard(1), build_guard(-1))["first_divergence"]
    assert (finding["instruction"], finding["provoked"]) == ("fallback", True)


def test_removing_a_counter_does_not_excuse_a_changed_constant(tmp_path):
    before, after = (
        build_chaotic_loop(rate).replace("f32", "bf16").replace("(200)", "(7)") for rate in (0.1001, 0.09961)
    )
    for old, new in (
        ("bf16[8])", "bf16[8], s32[])"),
        ("  ROOT next", "  j = s32[] get-tuple-element(state), index=2\n  j.1 = s32[] add(j, increment)\n  ROOT next"),
        ("x.1)", "x.1, j.1)"),
        ("zero, start)", "zero, start, zero)"),
    ):
        before = before.replace(old, new)
    assert check_pass(tmp_path, before, after)["first_divergence"]["instruction"] == "rate.0"
