"""Tests whole modules on a GPU: timing, the check of compiled kernels, and device faults."""

import importlib
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from passlens.compiler.asm import parse_module
from passlens.compiler.checker.rounding.kernel_checker import check_compiled
from passlens.compiler.errors import ProgramFault
from passlens.compiler.ir.dtypes import BF16
from passlens.compiler.profiling.kernel_info import generate_kernel_code, list_kernels
from passlens.compiler.profiling.kernel_timing import KernelTimer
from passlens.compiler.runtime.cuda.bound_call import DeviceFault
from tests.compiler.launches import create_iota_inputs, create_launch_module
from tests.compiler.runtime.cuda.host import CUDA_ERROR_ILLEGAL_ADDRESS, CUDA_ERROR_NOT_READY, Event, HostGpu
from tests.compiler.runtime.cuda.measurement import measure_workload
from tests.compiler.runtime.cuda.running import assert_matches_reference
from tests.compiler.runtime.cuda.workloads import WORKLOADS
from tests.compiler.snapshots import build_hlo
from tests.support import apply_passes, evaluate_module, trace_passes

DIVERGENT_BARRIER = """%first = arith.cmpi eq, %t, %bx : index
    scf.if %first {
      gpu.barrier
    }"""
OUT_OF_BOUNDS_STORE = """%far = arith.constant 1099511627776 : index
    memref.store %x, %out[%far, %t] : BUFFER"""
INFINITE_LOOP = """%least = arith.constant 0 : i32
    scf.while : () -> () {
      gpu.barrier
      memref.store %x, %out[%bx, %t] : BUFFER
      %always = arith.cmpi sge, %x, %least : i32
      scf.condition(%always)
    } do {
      scf.yield
    }"""


def lower_softmax(dtype="f32"):
    return apply_passes(WORKLOADS["softmax"](dtype, 6, 200), "optimize,lower")


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_benchmark_workloads_match_evaluator(platform, name, dtype):
    source = WORKLOADS[name](dtype, 136, 520)
    lowered = apply_passes(source, "optimize,lower")
    assert_matches_reference(lowered, platform, tolerance=1e-5 if dtype == "f32" else 2e-2)
    assert check_compiled(lowered, platform, None) is None
    assert trace_passes(source, "optimize,lower", platform=platform)["verdict"] == "agrees"


@pytest.mark.parametrize("name", WORKLOADS)
def test_benchmark_baselines_compute_same_values(host, name):
    results = []

    def call_once(function, wait):
        results.append(function())
        return float(len(results))

    measured = measure_workload(host, name, BF16, 40, 64, call_once)
    _, from_jax, from_cupy = (np.asarray(result, np.float32) for result in results)
    np.testing.assert_allclose(from_jax, from_cupy, atol=5e-2 * np.abs(from_cupy).max())
    assert measured.error < 5e-2 and measured[:3] == (1.0, 2.0, 3.0)
    assert 1 <= measured.peak_fraction * host.gpu.peak_rates[0] / (40 * 64 * 2) < 2.1


@pytest.mark.parametrize("name", ["graph_attention", "procrustes"])
def test_jax_program_kernels_compile_and_match_evaluator(platform, name):
    pytest.importorskip("jax")
    program = importlib.import_module("tests.programs").lower_example(name)
    lowered = apply_passes(program.hlo, "optimize,lower")
    assert not any(generate_kernel_code(lowered, k["name"], 80)["problem"] for k in list_kernels(lowered) if k["grid"])
    assert check_compiled(lowered, platform, program.inputs) is None
    assert (
        trace_passes(apply_passes(program.hlo, "optimize"), "lower", *program.inputs, platform=platform)["verdict"]
        == "agrees"
    )


def test_gpu_times_are_labeled_and_have_roofline(platform):
    timings = KernelTimer(platform).time_module(lower_softmax())
    (row,) = timings["kernels"]
    assert (timings["clock"], row["runs_on"], row["bound"]) == ("gpu", "kernel", "memory")
    assert timings["seconds"] == row["seconds"] > 0
    assert row["roofline"] == pytest.approx(row["bytes"] / timings["peak_bytes_per_second"] / row["seconds"])
    assert row["outputs"][0].mean == pytest.approx(1 / 200)


def test_peak_rates_derive_from_device_attributes(host):
    assert host.gpu.peak_rates == (1e12, 2 * 100 * 128 * 1e9)


@pytest.mark.parametrize(
    ("original", "replacement"), [("expf(", "exp2f("), ("__syncthreads();", ""), ("* 200", "* 199")]
)
def test_miscompiled_kernel_is_identified(host, scratch, original, replacement):
    miscompiling = replace(host, gpu=HostGpu(scratch, lambda source: source.replace(original, replacement)))
    mismatch = check_compiled(lower_softmax(), miscompiling, None)
    assert mismatch.instruction == "row-max-add-fusion.1"
    assert mismatch.note.startswith("with row-max-add-fusion.1 compiled, its output was ")


def test_last_bit_difference_is_not_a_mismatch(host, scratch):
    perturbed = replace(host, gpu=HostGpu(scratch, lambda source: source.replace("expf(", "1.0000002f * expf(")))
    assert all(check_compiled(lower_softmax(dtype), perturbed, None) is None for dtype in ("f32", "bf16"))


@pytest.mark.parametrize(("rounding_count", "is_mismatch"), [(12, False), (40, True)])
def test_compiled_kernel_may_differ_by_16_roundings(host, scratch, rounding_count, is_mismatch):
    lowered = apply_passes(build_hlo("y = T exponential(x)"), "optimize,lower")
    factor = f"{1 + rounding_count * 2**-24:.9f}f"
    scaled_platform = replace(host, gpu=HostGpu(scratch, lambda source: source.replace("expf(", f"{factor} * expf(")))
    assert (check_compiled(lowered, scaled_platform, [np.zeros(64, np.float32)]) is not None) == is_mismatch


def test_out_of_bounds_access_is_reported_before_launch(platform):
    with pytest.raises(ProgramFault, match="out of bounds in thread"):
        check_compiled(parse_module(create_launch_module(OUT_OF_BOUNDS_STORE)), platform, create_iota_inputs(1, 4))


def test_device_fault_names_kernel(host):
    with pytest.raises(DeviceFault, match=r"the GPU faulted in kernel\.1: its threads deadlock"):
        evaluate_module(
            create_launch_module(DIVERGENT_BARRIER), *create_iota_inputs(1, 4), platform=host.with_kernel_launches()
        )


def test_nonterminating_kernel_times_out(host, monkeypatch, set_limits):
    monkeypatch.setattr(Event, "status", CUDA_ERROR_NOT_READY)
    set_limits(max_kernel_time=1)
    with pytest.raises(DeviceFault, match=r"row-max-add-fusion\.1 has not ended.*PASSLENS_MAX_KERNEL_TIME"):
        evaluate_module(lower_softmax(), platform=host.with_kernel_launches())


def test_asynchronous_fault_is_not_reported_as_timeout(host, monkeypatch):
    monkeypatch.setattr(Event, "status", CUDA_ERROR_ILLEGAL_ADDRESS)
    with pytest.raises(DeviceFault, match=r"the GPU faulted in row-max-add-fusion\.1: cudaErrorIllegalAddress"):
        evaluate_module(lower_softmax(), platform=host.with_kernel_launches())


def test_out_of_memory_is_reported_as_problem(host, monkeypatch):
    monkeypatch.setattr(host.gpu.memory, "allocate_array", lambda shape, dtype: np.empty(1 << 60, "u1"))
    timings = KernelTimer(host).time_module(lower_softmax("bf16"))
    assert (timings["seconds"], timings["problem"]) == (None, "there was not enough memory to run it")


_SUBPROCESS_SCRIPT = """
import os, sys
from passlens.compiler.errors import PasslensError
from passlens.compiler.limits import Limits, use_limits
from passlens.compiler.runtime.interpreter.devices import open_platform
from tests.compiler.launches import create_iota_inputs
from tests.support import evaluate_module
try:
    with use_limits(Limits(max_kernel_time=2)):
        platform = open_platform("cuda").with_kernel_launches()
        evaluate_module(sys.stdin.read(), *create_iota_inputs(1, 4), platform=platform)
except PasslensError as error:
    print(error, flush=True)
os._exit(0)
"""


@pytest.mark.parametrize("platform", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize(
    ("body", "message"), [(OUT_OF_BOUNDS_STORE, "the GPU faulted in"), (INFINITE_LOOP, "has not ended")]
)
def test_device_fault_does_not_affect_other_processes(platform, monkeypatch, body, message):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    process = subprocess.run(
        [sys.executable, "-c", _SUBPROCESS_SCRIPT],
        input=create_launch_module(body),
        text=True,
        capture_output=True,
        timeout=60,
    )
    assert message in process.stdout, process.stderr
    assert not process.stderr
    assert_matches_reference(lower_softmax(), platform, tolerance=1e-5)
