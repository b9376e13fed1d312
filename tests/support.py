"""Shared test helpers. They import only the compiler, so that GPU tests run without the web libraries."""

from dataclasses import replace

import numpy as np

from passlens.compiler.asm import format_module, parse_module
from passlens.compiler.driver.tracer import Tracer
from passlens.compiler.importers.builtin_pipeline import create_pipeline_source
from passlens.compiler.passes.pass_manager import parse_passes, run_passes
from passlens.compiler.runtime.execution.program import execute_module
from passlens.compiler.runtime.interpreter.devices import Platform

WITHOUT_TF32 = Platform(target=70)


def as_module(source):
    return parse_module(source) if isinstance(source, str) else source


def collect_pass_outcomes(source, passes):
    results = list(run_passes(as_module(source), parse_passes(passes), WITHOUT_TF32.target))
    assert not results[-1].failure, results[-1].failure
    return results


def apply_passes(source, passes):
    return collect_pass_outcomes(source, passes)[-1].module


def evaluate_module(source, *inputs, platform=WITHOUT_TF32, is_float64=False):
    """Return the outputs of `source` on the host. `inputs` are in their compute dtypes, and default to seeded ones."""
    execution = execute_module(as_module(source), platform, [np.asarray(x) for x in inputs] or None, is_float64)
    assert execution.missing is None, execution.missing
    return [platform.device.to_host(x) for x in execution.outputs]


def trace_passes(source, passes, *inputs, platform=WITHOUT_TF32):
    snapshots = create_pipeline_source(as_module(source), parse_passes(passes), platform.target)
    tracer = Tracer(replace(snapshots, inputs=[np.asarray(x) for x in inputs] or None), platform)
    for _ in tracer.run():
        pass
    return tracer.build_report().to_dict()


def assert_preserves_values(source, passes, *inputs, exactly=False):
    """Assert, without the checker, that `source` after `passes` round-trips through text and gives equal outputs."""
    before = as_module(source)
    result = parse_module(format_module(apply_passes(before, passes)))
    inputs = inputs or execute_module(before, WITHOUT_TF32).inputs
    expected_outputs, actual_outputs = (
        evaluate_module(module, *inputs, is_float64=not exactly) for module in (before, result)
    )
    assert len(actual_outputs) == len(expected_outputs)
    for actual, expected in zip(actual_outputs, expected_outputs):
        if exactly or expected.dtype.kind not in "fc":
            np.testing.assert_array_equal(actual, expected, strict=True)
            if expected.dtype.kind == "f":
                zeros = expected == 0
                np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]))
        else:
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6 * scale + 1e-12, strict=True)
    return result
