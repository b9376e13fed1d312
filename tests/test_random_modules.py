"""Compares random modules with XLA:CPU, before and after the built-in pipeline."""

import numpy as np
import pytest
from hypothesis import given

pytest.importorskip("jax")

from passlens.compiler.asm import format_module, parse_module
from tests.programs.xla import convert_to_hlo, parse_hlo, run_on_xla
from tests.random_modules import generate_modules
from tests.support import apply_passes, evaluate_module, trace_passes


@given(generate_modules())
def test_random_module_matches_xla(case):
    xla_outputs = run_on_xla(case.text, *case.inputs)
    for text in (case.text, convert_to_hlo(case.text)):
        module = parse_module(text)
        optimized = apply_passes(module, "optimize")
        for stage in (module, optimized, apply_passes(optimized, "lower")):
            printed = format_module(stage)
            if stage.dialect == "hlo":
                parse_hlo(printed)
            for actual, expected, tolerance in zip(
                evaluate_module(printed, *case.inputs), xla_outputs, case.tolerances, strict=True
            ):
                np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, strict=True)


@given(generate_modules())
def test_random_module_trace_agrees(case):
    report = trace_passes(case.text, "optimize,lower", *case.inputs)
    assert report["verdict"] == "agrees", report["reason"]
