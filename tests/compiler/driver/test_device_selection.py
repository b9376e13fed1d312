import numpy as np
import pytest

from passlens.compiler.api import tracing
from passlens.compiler.asm import format_module
from passlens.compiler.checker.equivalence.method_selection import EVALUATORS
from passlens.compiler.checker.equivalence.region_evaluation import FullEvaluator
from passlens.compiler.driver.device_selection import benefits_from_gpu
from passlens.compiler.runtime.interpreter.devices import Platform
from tests.compiler.dialects.helpers import build_hlo_entry
from tests.strict_device import STRICT
from tests.support import apply_passes


def build_broadcast_sum(size):
    return build_hlo_entry(
        "x = f32[] parameter(0)", f"b = f32[{size}] broadcast(x), dimensions={{}}", f"r = f32[{size}] add(b, b)"
    )


def open_text(text, inputs=None):
    with tracing.open_modules([text], inputs) as (found,):
        return tracing.Session("cpu").open_source(found)


@pytest.mark.parametrize(
    ("size", "inputs", "expected"),
    [(1 << 20, None, False), (1 << 30, None, True), (1 << 40, None, False), (1 << 40, [np.float32(1)], True)],
)
def test_large_module_benefits_from_gpu_if_it_is_executed_whole(size, inputs, expected):
    assert benefits_from_gpu(open_text(build_broadcast_sum(size), inputs)) is expected


def test_module_with_kernels_benefits_from_gpu():
    assert benefits_from_gpu(open_text(format_module(apply_passes(build_broadcast_sum(8), "optimize,lower"))))


@pytest.mark.parametrize(
    ("options", "expected"), [({}, {"cpu"}), ({"prefers_gpu": True}, {"auto"}), ({"device": "cuda"}, {"cuda"})]
)
def test_auto_does_not_open_gpu_for_small_module(options, expected, monkeypatch):
    opened = set()
    source = open_text(build_broadcast_sum(8))
    monkeypatch.setattr(tracing, "has_cupy", lambda: True)
    monkeypatch.setattr(tracing, "open_platform", lambda device, target: opened.add(device) or Platform())
    report = tracing.Session(target="sm_80", **options).trace_source(source).build_report()
    assert (opened, report.verdict, report.target) == (expected, "agrees", "sm_80")


def test_small_region_is_evaluated_on_cpu_while_module_runs_on_gpu(monkeypatch, tmp_path):
    devices = []

    def create_evaluator(analysis, platform):
        devices.append(platform.device.name)
        return FullEvaluator(analysis, platform)

    monkeypatch.setenv("PASSLENS_CACHE", str(tmp_path))
    monkeypatch.setitem(EVALUATORS, "full", create_evaluator)
    monkeypatch.setattr(tracing, "open_platform", lambda device, target: Platform(STRICT, gpu=object()))
    text = build_hlo_entry("x = f32[8] parameter(0)", "y = f32[8] negate(x)", "r = f32[8] negate(y)")
    report = tracing.Session("cuda").trace_source(open_text(text)).build_report()
    assert (set(devices), report.device, report.verdict) == ({"cpu"}, "strict", "agrees")
