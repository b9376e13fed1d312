"""Helpers that compare a module's GPU execution with the CPU evaluator."""

from unittest import mock

import numpy as np
import pytest

from passlens.compiler.errors import Declined
from passlens.compiler.profiling.kernel_timing import KernelTimer
from passlens.compiler.runtime.interpreter.devices import Platform
from tests.support import as_module, evaluate_module


def time_kernels(source, platform, *inputs):
    timings = KernelTimer(platform, inputs or None).time_module(as_module(source))
    assert timings["problem"] is None
    return timings["kernels"]


def evaluate_compiled_and_reference(source, platform, *inputs):
    """Return pairs of an output from compiled kernels and library calls, and the same output from the CPU."""
    module = as_module(source)
    compiled = evaluate_module(module, *inputs, platform=platform.with_kernel_launches())
    return zip(compiled, evaluate_module(module, *inputs, platform=Platform(target=platform.target)), strict=True)


def assert_matches_reference(source, platform, *inputs, on="kernel", tolerance=0.0):
    """Assert that the outputs match, that some call runs in `on`, and that none falls back to CuPy."""
    module, prepare, backends = as_module(source), platform.gpu.prepare_call, set()

    def record_call(ctx, operands):
        try:
            call = prepare(ctx, operands)
        except Declined as reason:
            pytest.fail(f"{ctx.op.name} was declined: {reason}")
        backends.add(call.runs_on)
        return call

    with mock.patch.object(platform.gpu, "prepare_call", record_call):
        pairs = evaluate_compiled_and_reference(module, platform, *inputs)
    assert on in backends
    for actual, expected in pairs:
        if expected.dtype.kind in "fc":
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, strict=True)
        else:
            np.testing.assert_array_equal(actual, expected, strict=True)
