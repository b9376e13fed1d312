"""Rounding is measured on large tensors without holding every value."""

import tracemalloc

import numpy as np
import pytest

from passlens.compiler.asm import parse_module
from passlens.compiler.checker.rounding.checker import RoundingChecker
from passlens.compiler.checker.tolerance.array_comparison import compute_distance, compute_rms, summarize_array
from passlens.compiler.runtime.execution import value_graph
from passlens.compiler.runtime.interpreter.devices import CPU, Platform
from tests.dumps import build_dump_hlo

SIZE = 1 << 18


def check_rounding(texts, inputs):
    """Return the findings on `texts`, and the peak memory in arrays of the inputs' size."""
    checker, modules = RoundingChecker(Platform(), inputs), list(map(parse_module, texts))
    tracemalloc.start()
    try:
        findings = [checker.check_snapshot(module, {}) for module in modules]
        return findings, tracemalloc.get_traced_memory()[1] / inputs[0].nbytes
    finally:
        tracemalloc.stop()


def test_evicting_elementwise_values_changes_no_finding(monkeypatch):
    chain = [f"v{index + 1} = T {('add', 'subtract')[index % 2]}(v{index}, x)" for index in range(60)]
    prefixes = ["v0 = T tanh(x)"], ["t = T tanh(x)", "v0 = T reduce-precision(t), exponent_bits=8, mantissa_bits=7"]
    texts = [build_dump_hlo(*prefix, *chain, size=SIZE) for prefix in prefixes]
    inputs = [np.random.default_rng(0).standard_normal(SIZE, np.float32)]
    expected, unlimited_peak = check_rounding(texts, inputs)
    monkeypatch.setattr(value_graph, "_MIN_CHEAP_BYTES", 0)
    findings, peak = check_rounding(texts, inputs)
    assert findings == expected
    assert [finding.check for finding in findings] == ["agrees", "drifts"]
    assert peak < unlimited_peak / 4


def test_inputs_are_widened_one_at_a_time():
    parameters = [f"p{index} = T parameter({index})" for index in range(1, 40)]
    sums = [
        f"s{index} = f32[] dot(x, p{index}), lhs_contracting_dims={{0}}, rhs_contracting_dims={{0}}"
        for index in range(1, 40)
    ]
    root = f"all = ({', '.join(['f32[]'] * 39)}) tuple({', '.join(f's{index}' for index in range(1, 40))})"
    inputs = list(np.random.default_rng(0).standard_normal((40, SIZE), np.float32))
    (finding,), peak = check_rounding([build_dump_hlo(*parameters, *sums, root, size=SIZE)], inputs)
    assert 0 < finding.error < 1e-2
    assert peak < 10


@pytest.mark.parametrize("scale", [1e-200, 1, 1e300])
def test_statistics_of_several_chunks(scale):
    values = np.random.default_rng(0).standard_normal(3 * SIZE + 5)
    values[: SIZE + 7] = np.nan
    finite, x = values[SIZE + 7 :], values * scale
    with np.errstate(all="ignore"):
        summary, rms, distance = summarize_array(CPU, x, "f64"), compute_rms(CPU, x), compute_distance(CPU, x, -x)
    assert (summary.min, summary.max, summary.not_finite) == (finite.min() * scale, finite.max() * scale, SIZE + 7)
    expected_rms = np.sqrt((finite**2).sum() / values.size)
    assert [summary.mean / scale, rms / scale, distance / scale] == pytest.approx(
        [finite.mean(), expected_rms, 2 * expected_rms]
    )
