"""Arrays of several chunks take faster paths on the CPU, which must give the results of small arrays."""

import numpy as np
import pytest

from passlens.compiler.ir.dtypes import HLO_DTYPES
from passlens.compiler.ops.chunking import CHUNK_SIZE
from passlens.compiler.ops.numerics import narrow_to_type
from passlens.compiler.ops.vector_math import call_ufunc
from passlens.compiler.runtime.interpreter.devices import CPU
from tests.compiler.dialects.helpers import build_hlo_entry
from tests.support import evaluate_module

SIZE, PIECE_COUNT = 4 * CHUNK_SIZE, 8


def create_operand(dtype, seed):
    """Return ordinary values, with arbitrary bit patterns and special values in the last chunk only."""
    random = np.random.default_rng(seed)
    x = (random.standard_normal(SIZE) * 9).astype(dtype)
    x[-4096:] = random.integers(0, 1 << 32, 4096, np.uint32).view(dtype)
    special = [0, -0.0, np.inf, -np.inf, np.nan, 2**31, 65520] if dtype == "f4" else [0, 1, -1, -(2**31)]
    x[-256:] = random.choice(special, 256)
    return x


def assert_identical(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)
    assert (np.signbit(actual) == np.signbit(expected))[expected == 0].all()


@pytest.mark.parametrize(
    ("type", "instruction"),
    [
        ("f32", "f32[N] maximum(x, y)"),
        ("f32", "f32[N] minimum(x, y)"),
        ("f32", "s32[N] convert(x)"),
        ("f32", "bf16[N] convert(x)"),
        ("f32", "f16[N] convert(x)"),
        ("f32", "f8e4m3fn[N] convert(x)"),
        ("f32", "f4e2m1fn[N] convert(x)"),
        ("f32", "f32[N] reduce-precision(x), exponent_bits=5, mantissa_bits=10"),
        ("s32", "s32[N] remainder(x, y)"),
        ("s32", "f16[N] convert(x)"),
    ],
)
def test_large_array_gives_results_of_its_pieces(type, instruction):
    def evaluate_instruction(x, y):
        text = build_hlo_entry(f"x = {type}[N] parameter(0)", f"y = {type}[N] parameter(1)", f"r = {instruction}")
        return evaluate_module(text.replace("[N]", f"[{x.size}]"), x, y)[0]

    operands = [create_operand("f4" if type == "f32" else "i4", seed) for seed in (0, 1)]
    pieces = map(evaluate_instruction, *(np.split(x, PIECE_COUNT) for x in operands))
    assert_identical(evaluate_instruction(*operands), np.concatenate(list(pieces)))


@pytest.mark.parametrize("source", ["f4", "f8"])
def test_large_array_rounds_to_f16_as_numpy_does(source):
    with np.errstate(all="ignore"):
        values = np.sort(np.arange(1 << 16, dtype="u2").view("f2").astype(source))
        ties = (values[:-1] + values[1:]) / 2
        x = np.concatenate([values, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), values * 1.0003])
        assert_identical(narrow_to_type(CPU, x, HLO_DTYPES["f16"]), x.astype("f2").astype("f4"))


def test_large_complex_exponential_is_accurate_and_keeps_special_values():
    z = np.stack([create_operand("f4", seed) for seed in (0, 1)], -1).view("c8")[:, 0]
    (actual,) = evaluate_module(build_hlo_entry(f"z = c64[{SIZE}] parameter(0)", f"r = c64[{SIZE}] exponential(z)"), z)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(actual, np.exp(z), rtol=4e-7)


@pytest.mark.parametrize("length", [1024, 1041])
def test_integer_product_is_exact_on_both_sides_of_float32_range(length):
    x = np.full((16, length), 127, np.int8)
    product = "r = s32[16,16] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={1}"
    (actual,) = evaluate_module(build_hlo_entry(f"x = s8[16,{length}] parameter(0)", product), x)
    assert (actual == 127 * 127 * length).all()


@pytest.mark.parametrize("name", ["log1p", "expm1", "arcsinh", "arccosh", "arctanh", "arctan", "arcsin", "arccos"])
def test_elementary_function_is_accurate_in_every_binade_and_keeps_special_values(name):
    patterns = np.arange(0, 1 << 32, 16411).astype("u4").view("f4")
    near_one = 1 + np.arange(-99, 100, dtype="f4") * np.float32(2**-24)
    x = np.concatenate([patterns, near_one, -near_one, np.float32([0, -0.0, 1e-45, np.inf, -np.inf, 88.72, -104])])
    with np.errstate(all="ignore"):
        actual, expected = call_ufunc(np, name, x), getattr(np, name)(x.astype("f8")).astype("f4")
    is_ordinary = np.isfinite(expected) & (expected != 0)
    np.testing.assert_array_max_ulp(actual[is_ordinary], expected[is_ordinary], 5)
    assert_identical(actual[~is_ordinary], expected[~is_ordinary])


def test_top_k_of_long_float64_rows_gives_ties_to_the_lower_index():
    x = np.random.default_rng(0).integers(-40, 40, (3, 2000)).astype(np.float64)
    text = "HloModule m\nENTRY e {\nx = f64[3,2000] parameter(0)\nROOT r = (f64[3,60], s32[3,60]) topk(x), k=60\n}"
    np.testing.assert_array_equal(evaluate_module(text, x)[1], np.argsort(-x, kind="stable")[:, :60])
