"""Whole JAX programs, compared with XLA:CPU before and after our pipeline."""

from functools import cache

import numpy as np
import pytest

pytest.importorskip("jax")

from passlens.compiler.asm import format_module, parse_module
from tests.programs import PROGRAMS, lower_example
from tests.programs.xla import parse_hlo
from tests.support import apply_passes, evaluate_module


@cache
def compute_xla_outputs(name):
    return lower_example(name).compute_outputs()


def assert_matches_xla(module, name):
    actual_outputs, expected_outputs = evaluate_module(module, *lower_example(name).inputs), compute_xla_outputs(name)
    assert len(actual_outputs) == len(expected_outputs)
    for actual, expected in zip(actual_outputs, expected_outputs):
        assert actual.shape == expected.shape
        if expected.dtype.kind in "fc":
            tolerance = max(5e-5, 2 * np.finfo(expected.dtype).eps) * abs(expected).max()
            np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)
        else:
            np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("passes", ["", "optimize"])
@pytest.mark.parametrize("text", ["stablehlo", "hlo"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_program_matches_xla(name, text, passes):
    module = parse_module(getattr(lower_example(name), text))
    printed = format_module(apply_passes(module, passes) if passes else module)
    assert_matches_xla(printed, name)
    assert passes or format_module(parse_module(printed)) == printed
    if text == "hlo":
        parse_hlo(printed)


@pytest.mark.parametrize("name", PROGRAMS)
def test_xla_optimized_module_matches_xla(name):
    assert_matches_xla(lower_example(name).lowered.compile().as_text(), name)
