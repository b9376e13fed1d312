"""Each file in `dumps` holds a JAX program before and after XLA:GPU 0.11.2 compiled it for an H100, less metadata."""

from pathlib import Path

import numpy as np
import pytest

from passlens.compiler.asm import format_module, parse_module
from tests.support import evaluate_module

DUMPS = Path(__file__).parent / "dumps"


def read_dump(name):
    return (DUMPS / f"{name}.hlo").read_text().split("// -----")


def draw_inputs(text):
    """Return inputs large enough that some results saturate. Scales are positive powers of two."""
    random, inputs = np.random.default_rng(0), []
    for parameter in parse_module(text).entries[0].body.params:
        dtype, shape = parameter.dtype, parameter.shape
        values = 2.0 ** random.integers(0, 4, shape) if "scale" in parameter.name else 3 * random.normal(size=shape)
        values = values * {"d_scale": 1 / 64, "w": 12}.get(parameter.name.partition(".")[0], 1)
        inputs.append(np.asarray(values).astype(dtype.storage).astype(dtype.compute_dtype))
    return inputs


@pytest.mark.parametrize(
    ("name", "markers", "declared_tolerance"),
    [
        ("fp8_epilogues", ["__cublas$lt$matmul$f8", '"damax_output":true', '"beta":1', "BIAS_RELU"], 0.08),
        ("conv_fp8", ["__cudnn$convForwardGraph", "amax("], 0.08),
        ("conv_int8", ["s8[2,8,8,32]{3,2,1,0}, u8"], 1 / 127),
        ("conv_activations", ["kRelu6", "kElu", "kLeakyRelu"], 0.002),
        ("block_scaled", ["scaled-dot("], 0.01),
    ],
)
def test_compiled_module_matches_portable_module(name, markers, declared_tolerance, platform):
    portable, compiled = read_dump(name)
    assert all(marker in compiled for marker in markers)
    inputs, reprinted = draw_inputs(portable), format_module(parse_module(compiled))
    for is_float64, tolerance in ((True, 1e-7), (False, declared_tolerance)):
        actual_outputs = evaluate_module(reprinted, *inputs, platform=platform, is_float64=is_float64)
        for actual, expected in zip(
            actual_outputs, evaluate_module(portable, *inputs, is_float64=is_float64), strict=True
        ):
            np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * abs(expected).max(), equal_nan=False)


def test_fp8_result_saturates():
    _, compiled = read_dump("fp8_epilogues")
    assert evaluate_module(compiled, *draw_inputs(compiled))[0].max() == 448


def test_int8_result_rounds_to_nearest_only_at_declared_precision():
    _, compiled = read_dump("conv_int8")
    declared, reference = (
        evaluate_module(compiled, *draw_inputs(compiled), is_float64=is_float64)[0] for is_float64 in (False, True)
    )
    assert set(np.unique(declared - reference)) == {0, 1}
