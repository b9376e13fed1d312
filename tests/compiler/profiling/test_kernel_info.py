"""Tests kernel metadata and timing on the CPU."""

import json

import numpy as np

from passlens.compiler.asm import parse_module
from passlens.compiler.checker.rounding.kernel_checker import check_compiled
from passlens.compiler.profiling.kernel_info import generate_kernel_code, get_peak_bytes, list_kernels
from passlens.compiler.profiling.kernel_timing import KernelTimer
from passlens.compiler.runtime.interpreter.devices import Platform
from tests.compiler.launches import create_iota_inputs, create_launch_module
from tests.support import apply_passes

LAYER = """ENTRY main {
  x = f32[4,8] parameter(0)
  w = f32[8,16] parameter(1)
  product = f32[4,16] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  exp = f32[4,16] exponential(product)
  ROOT y = f32[4,16] negate(exp)
}"""
LOOP = """func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %r:2 = stablehlo.while(%i = %zero, %v = %x) : tensor<i32>, tensor<8xf32> cond {
    %five = stablehlo.constant dense<5> : tensor<i32>
    %more = stablehlo.compare LT, %i, %five : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  } do {
    %one = stablehlo.constant dense<1> : tensor<i32>
    %next = stablehlo.add %i, %one : tensor<i32>
    %twice = stablehlo.add %v, %v : tensor<8xf32>
    %negated = stablehlo.negate %twice : tensor<8xf32>
    stablehlo.return %next, %negated : tensor<i32>, tensor<8xf32>
  }
  return %r#1 : tensor<8xf32>
}"""


def test_kernel_names_and_costs_are_preserved_by_lowering():
    for passes, roles in (("optimize", ["library", "fusion"]), ("optimize,lower", ["library", "kernel"])):
        kernels = list_kernels(apply_passes(LAYER, passes))
        assert [kernel["role"] for kernel in kernels] == roles
        assert [(kernel["name"], kernel["bytes"], kernel["flops"]) for kernel in kernels] == [
            ("cublas-gemm.1", 4 * (32 + 128 + 64), 2 * 4 * 8 * 16),
            ("exp-negate-fusion.1", 4 * (64 + 64), 2 * 64),
        ]
    assert (kernels[1]["grid"], kernels[1]["block"]) == ([1, 1, 1], [64, 1, 1])


def test_peak_memory_is_known_once_buffers_are_assigned():
    assert get_peak_bytes(apply_passes(LAYER, "optimize")) is None
    assert get_peak_bytes(apply_passes(LAYER, "optimize,lower")) == 4 * (32 + 128 + 64 + 64)


def test_only_launches_have_generated_code():
    lowered = apply_passes(LAYER, "optimize,lower")
    assert generate_kernel_code(lowered, "cublas-gemm.1", 90) is generate_kernel_code(lowered, "no such", 90) is None


def test_cpu_times_are_labeled_and_have_no_roofline():
    lowered = apply_passes(LAYER, "optimize,lower")
    timings = KernelTimer(Platform(), [np.ones((4, 8), "f4"), np.zeros((8, 16), "f4")]).time_module(lowered)
    assert (timings["clock"], timings["peak_flops"], timings["problem"]) == ("cpu", None, None)
    assert [(row["runs_on"], row["roofline"]) for row in timings["kernels"]] == [("NumPy", None)] * 2
    assert [(row["outputs"][0].type, row["outputs"][0].max) for row in timings["kernels"]] == [
        ("f32[4,16]", 0),
        ("f32[4,16]", -1),
    ]
    json.dumps(timings, allow_nan=False, default=vars)
    assert check_compiled(lowered, Platform(), None) is None


def test_kernel_in_loop_counts_each_call():
    timings = KernelTimer(Platform(), [np.ones(8, "f4")]).time_module(apply_passes(LOOP, "optimize,lower"))
    rows = {row["role"]: row for row in timings["kernels"]}
    assert (rows["kernel"]["calls"], rows["kernel"]["outputs"][0].first[0]) == (5, "-2.0")
    assert timings["seconds"] == sum(row["seconds"] * row["calls"] for row in timings["kernels"])


def test_unchanged_kernel_reuses_its_timing():
    timer = KernelTimer(Platform())
    times = [
        timer.time_module(apply_passes(LAYER, passes))["kernels"][0]["seconds"]
        for passes in ("gemm-rewriter", "optimize")
    ]
    assert times[0] == times[1] > 0


def test_timing_does_not_repeat_side_effects():
    body = (
        "%y = memref.load %out[%bx, %t] : BUFFER\n%z = arith.addi %x, %y : i32\nmemref.store %z, %out[%bx, %t] : BUFFER"
    )
    inputs = create_iota_inputs(1, 4)
    (row,) = KernelTimer(Platform(), inputs).time_module(parse_module(create_launch_module(body)))["kernels"]
    assert row["outputs"][0].first == ["0", "1", "2", "3"] and not inputs[1].any()


def test_unexecutable_snapshot_reports_problem():
    timings = KernelTimer(Platform()).time_module(parse_module(LAYER.replace("negate", "frobnicate")))
    assert timings["seconds"] is None and "frobnicate" in timings["problem"]
