"""Loops are checked by induction, and every branch that a pass touched is taken."""

import numpy as np
import pytest

from passlens.compiler.asm import parse_module
from passlens.compiler.checker.rounding.incremental_evaluator import IncrementalEvaluator
from passlens.compiler.driver.reducer.reproducer import reduce_divergence
from tests.compiler.snapshots import LOOP, check_snapshots, trace_snapshots
from tests.support import WITHOUT_TF32, evaluate_module

STATE = "(s32[], s32[], f32[4])"


def build_loop(*body, trip_count="constant(300)", step=1):
    """Return a loop whose `body` computes `next` from the counter `i` and the state `v`."""
    lines = "".join(f"  {line.replace('T ', 'f32[4] ')}\n" for line in body)
    return f"""HloModule m
condition {{
  c = {STATE} parameter(0)
  ci = s32[] get-tuple-element(c), index=0
  cn = s32[] get-tuple-element(c), index=1
  ROOT going = pred[] compare(ci, cn), direction=LT
}}
body {{
  b = {STATE} parameter(0)
  i = s32[] get-tuple-element(b), index=0
  bn = s32[] get-tuple-element(b), index=1
  v = f32[4] get-tuple-element(b), index=2
  step = s32[] constant({step})
  j = s32[] add(i, step)
{lines}  ROOT state = {STATE} tuple(j, bn, next)
}}
ENTRY main {{
  x = f32[4] parameter(0)
  n = s32[] {trip_count}
  zero = s32[] constant(0)
  start = {STATE} tuple(zero, n, x)
  loop = {STATE} while(start), condition=condition, body=body
  ROOT y = f32[4] get-tuple-element(loop), index=2
}}
"""


def build_chaotic_loop(*last_lines):
    return build_loop("r = f32[] constant(7)", "rs = T broadcast(r), dimensions={}", *last_lines, "next = T sine(a)")


ADD_COUNTER = "f = f32[] convert(k)", "fs = T broadcast(f), dimensions={}", "next = T add(v, fs)"


def test_fault_in_chaotic_loop_diverges_in_first_iteration():
    before = build_chaotic_loop("a = T multiply(v, rs)")
    finding = check_snapshots(before, before.replace("constant(7)", "constant(6.5)"))["first_divergence"]
    assert (finding["instruction"], finding["inside"], finding["turn"]) == ("r", ["loop"], 0)


def test_rounding_in_chaotic_loop_is_no_divergence():
    inverted = build_chaotic_loop("a = T divide(v, rs)").replace("constant(7)", "constant(0.142857149)")
    report = check_snapshots(inverted, build_chaotic_loop("a = T multiply(v, rs)"))
    assert report["first_divergence"] is None and report["steps"][1]["method"] == "full"


@pytest.mark.parametrize("trip_count", ["constant(300)", "parameter(1)"])
def test_fault_in_late_iteration_is_confirmed(trip_count):
    before = build_loop("k = s32[] copy(i)", *ADD_COUNTER, trip_count=trip_count)
    tracer = trace_snapshots(before, after := before.replace("k = s32[] copy", "k = u8[] convert"))
    assert tracer.build_report().first_divergence.turn == 256
    assert not np.array_equal(*(evaluate_module(text, *tracer.inputs)[0] for text in (before, after)))


@pytest.mark.parametrize("trip_count", ["constant(100000000)", "parameter(1)"])
def test_fault_beyond_iteration_budget_is_shown_and_reduced_on_region(trip_count, monkeypatch):
    monkeypatch.setenv("PASSLENS_MAX_ITERATIONS", "50")
    before = build_loop("k = s32[] copy(i)", *ADD_COUNTER, trip_count=trip_count)
    tracer = trace_snapshots(before, before.replace("k = s32[] copy", "k = s16[] convert"))
    report, reduction = tracer.build_report(), reduce_divergence(tracer)
    assert report.first_divergence.region_only and "shown on the region alone" in report.reason
    assert [x.tolist() for x in reduction.inputs] == [32768] and reduction.size == 3


@pytest.mark.parametrize("trip_count", [100, 100_000_000])
def test_rewrite_may_rely_on_range_of_counter(trip_count, monkeypatch):
    monkeypatch.setenv("PASSLENS_MAX_ITERATIONS", "200")
    clamped = "low = s32[] constant(0)", "k = s32[] clamp(low, i, bn)"
    before, after = (
        build_loop(*lines, *ADD_COUNTER, trip_count=f"constant({trip_count})")
        for lines in (clamped, ["k = s32[] copy(i)"])
    )
    step = check_snapshots(before, after)["steps"][1]
    assert (step["check"], step["regions_checked"], step["regions_total"]) == ("agrees", 1, 1)


def test_condition_is_checked_at_value_that_ends_loop():
    before = build_loop("k = s32[] copy(i)", *ADD_COUNTER)
    assert check_snapshots(before, before.replace("=LT", "=LE"))["first_divergence"]["instruction"] == "going"


@pytest.mark.parametrize(("trip_count", "verdict"), [(20, "agrees"), (21, "diverges"), (100_000_000, "unchecked")])
def test_unrolled_loop_is_evaluated_whole(trip_count, verdict, monkeypatch):
    monkeypatch.setenv("PASSLENS_MAX_ITERATIONS", "50")
    before = build_loop("next = T cosine(v)", trip_count=f"constant({trip_count})")
    after = build_loop("half = T cosine(v)", "next = T cosine(half)", trip_count=f"constant({trip_count})", step=2)
    assert check_snapshots(before, after)["verdict"] == verdict


SCHEDULE = """func.func @main(%step: tensor<i32>, %x: tensor<4xf32>) -> tensor<4xf32> {
  %period = stablehlo.constant dense<5000> : tensor<i32>
  %phase = stablehlo.divide %step, %period : tensor<i32>
  %y = "stablehlo.case"(%phase) ({
    stablehlo.return %x : tensor<4xf32>
  }, {
    %a = stablehlo.sine %x : tensor<4xf32>
    stablehlo.return %a : tensor<4xf32>
  }, {
    %b = stablehlo.negate %x : tensor<4xf32>
    stablehlo.return %b : tensor<4xf32>
  }) : (tensor<i32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}"""


@pytest.mark.parametrize("operation", ["sine", "negate"])
def test_fault_in_branch_that_ordinary_inputs_skip_is_confirmed(operation):
    tracer = trace_snapshots(SCHEDULE, after := SCHEDULE.replace(operation, "tanh"))
    assert tracer.build_report().verdict == "diverges"
    assert not np.array_equal(*(evaluate_module(text, *tracer.inputs)[0] for text in (SCHEDULE, after)))


def test_change_in_branch_that_never_runs_agrees():
    dead = SCHEDULE.replace("stablehlo.divide %step, %period", "stablehlo.subtract %period, %period")
    assert check_snapshots(dead, dead.replace("sine", "tanh"))["verdict"] == "agrees"


BUFFER_LOOP = """func.func @main(%x: memref<8xf32>, %flag: i1) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c8 = arith.constant 8 : index
  %scratch = memref.alloc() : memref<8xf32>
  %target = arith.select %flag, %x, %scratch : memref<8xf32>
  scf.for %i = %c0 to %c8 step %c1 {
    %a = memref.load %x[%i] : memref<8xf32>
    %b = math.exp %a : f32
    %c = arith.subf %b, %a : f32
    memref.store %c, %target[%i] : memref<8xf32>
  }
  return
}"""


@pytest.mark.parametrize("target", ["%target[", "%x["])
@pytest.mark.parametrize(
    ("old", "new", "kind"), [("math.exp", "math.sin", "math.sin"), ("subf %b, %a", "subf %a, %b", "arith.subf")]
)
def test_culprit_in_function_on_buffers_is_an_operation(target, old, new, kind):
    before = BUFFER_LOOP.replace("%target[", target)
    if target == "%x[":
        before = "\n".join(line for line in before.splitlines() if "arith.select" not in line)
    tracer = trace_snapshots(before, before.replace(old, new))
    name = tracer.build_report().first_divergence.instruction
    assert [op.kind for op in tracer.steps[1].module.iter_ops() if op.name == name] == [kind]


def test_loop_is_executed_again_only_if_its_dataflow_changes():
    unfused = LOOP.replace("fusion(h), kind=kLoop, calls=shrink", "tanh(h)")
    copied = unfused.replace("  fused =", "  kept = f32[4] copy(h)\n  fused =").replace("tanh(h)", "tanh(kept)")
    modules = [parse_module(text) for text in (LOOP, unfused, copied, unfused.replace("tanh(h)", "sine(h)"))]
    evaluator = IncrementalEvaluator(modules[0], [np.ones(4, np.float32)], WITHOUT_TF32)
    first, *others = (evaluator.evaluate_snapshot(module, {}).nodes[0].inputs[0] for module in modules)
    assert [node is first for node in others] == [True, True, False]


@pytest.mark.parametrize(("offset", "verdict"), [(7, "agrees"), (8, "diverges")])
def test_counter_may_be_computed_from_another_of_its_loop(offset, verdict):
    def build_module(*lines):
        text = build_loop(*lines, *ADD_COUNTER, trip_count="constant(7)").replace("tuple(j, bn,", "tuple(j, m,")
        text = text.replace("  j =", "  m = s32[] add(bn, step)\n  j =")
        return text.replace("get-tuple-element(c), index=1", "constant(40)")

    after = build_module(f"o = s32[] constant({offset})", "k = s32[] add(i, o)")
    assert check_snapshots(build_module("k = s32[] copy(bn)"), after)["verdict"] == verdict
