"""Each operation, in each text format, computes the same result as XLA:CPU."""

import itertools
import re
from functools import cache

import numpy as np
import pytest

pytest.importorskip("jax")

from passlens.compiler.asm import format_module, parse_module
from passlens.compiler.ir.dtypes import MLIR_DTYPES
from passlens.compiler.runtime.execution.program import execute_module
from tests.operations import CASES, build_operation_module, build_xla_module
from tests.programs.xla import convert_to_hlo, parse_hlo, run_mlir_passes, run_on_xla
from tests.support import WITHOUT_TF32, evaluate_module

SMALL, LARGE = 8, 384
"""Many rules use a different algorithm for large arrays."""


@cache
def compute_reference(name, side):
    module = parse_module(build_operation_module(name, side))
    inputs = execute_module(module, WITHOUT_TF32).inputs
    stored = [x.astype(param.dtype.storage) for x, param in zip(inputs, module.entries[0].body.params)]
    return inputs, run_on_xla(build_xla_module(name, side), *stored)


def assert_matches_xla(text, name, side, platform=WITHOUT_TF32, is_float64=False):
    inputs, references = compute_reference(name, side)
    for actual, expected in zip(
        evaluate_module(text, *inputs, platform=platform, is_float64=is_float64), references, strict=True
    ):
        assert actual.shape == expected.shape
        if actual.dtype.kind in "fc":
            expected = expected.astype(actual.dtype)
            np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5 * abs(expected).max(), equal_nan=False)
        else:
            np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("side", [SMALL, LARGE])
@pytest.mark.parametrize("name", CASES)
def test_operation_matches_xla(name, side, platform):
    assert_matches_xla(build_operation_module(name, side), name, side, platform)


@pytest.mark.parametrize("name", [name for name in CASES if not re.search("f16|f8|reduce_precision", name)])
def test_operation_matches_xla_in_float64(name, platform):
    assert_matches_xla(build_operation_module(name, SMALL), name, SMALL, platform, is_float64=True)


@pytest.mark.parametrize("name", CASES)
def test_mlir_forms_match_xla_and_round_trip(name):
    text = build_operation_module(name, SMALL)
    for converted in (run_mlir_passes(text), run_mlir_passes(text, "stablehlo-legalize-to-hlo", generic=True)):
        printed = format_module(parse_module(converted))
        assert_matches_xla(printed, name, SMALL)
        assert format_module(parse_module(printed)) == printed
    assert_matches_xla(run_mlir_passes(format_module(parse_module(text)), generic=True), name, SMALL)
    assert_matches_xla(run_mlir_passes(text, "stablehlo-legalize-to-hlo"), name, SMALL)


@pytest.mark.parametrize("name", CASES)
def test_hlo_form_matches_xla_and_parses(name):
    text = build_xla_module(name, SMALL)
    if re.search(r"stablehlo\.dynamic_(iota|reshape|broadcast|pad|gather)", text):
        text = run_mlir_passes(text, "func.func(stablehlo-canonicalize-dynamism)")
    printed = format_module(parse_module(convert_to_hlo(text)))
    assert_matches_xla(printed, name, SMALL)
    parse_hlo(printed)


def get_edge_values(dtype):
    if dtype.is_integer:
        low, high = dtype.limits
        values = [0, 1, 2, 3, 5, dtype.bits - 1, dtype.bits, dtype.bits + 1, high - 1, high, low, low + 1, -1, -2, -7]
        return np.array(sorted({value for value in values if low <= value <= high}), dtype.compute_dtype)
    sizes = [0, 0.5, 1, 1.5, 2.5, 7, 300, 2.0**31, 2.0**63, float(dtype.finfo.max), np.inf]
    with np.errstate(all="ignore"):
        return np.array([*sizes, *(-float(x) for x in sizes), np.nan]).astype(dtype.storage).astype(dtype.compute_dtype)


def assert_matches_xla_on_edge_values(lines, source, arity, platform):
    """Evaluate `lines`, pairs of an operation on `%0` and `%1` and its result dtype, on all pairs of edge values."""
    dtype = MLIR_DTYPES[source]
    inputs = [np.array(column) for column in zip(*itertools.product(get_edge_values(dtype), repeat=arity))]
    input_type, result_types = (
        f"tensor<{inputs[0].size}x{source}>",
        [f"tensor<{inputs[0].size}x{type}>" for _, type in lines],
    )
    body = "\n".join(
        f"%r{n} = {text} : ({', '.join([input_type] * text.count('%'))}) -> {type}"
        for n, ((text, _), type) in enumerate(zip(lines, result_types))
    )
    params = ", ".join(f"%{n}: {input_type}" for n in range(arity))
    text = f"""func.func @main({params}) -> ({", ".join(result_types)}) {{
      {body}
      return {", ".join(f"%r{n}" for n in range(len(lines)))} : {", ".join(result_types)} }}"""
    references = run_on_xla(text, *(x.astype(dtype.storage) for x in inputs))
    for line, actual, expected in zip(lines, evaluate_module(text, *inputs, platform=platform), references):
        expected = expected.astype(actual.dtype)
        np.testing.assert_array_equal(actual, expected, err_msg=line[0])
        if actual.dtype.kind == "f":
            assert (np.signbit(actual) == np.signbit(expected))[expected == 0].all(), line


INTEGERS = [f"{sign}i{bits}" for sign in ("", "u") for bits in (4, 8, 16, 32, 64)]
FLOATS = ["bf16", "f16", "f32", "f64"]
DIRECTIONS = ("EQ", "NE", "LT", "LE", "GT", "GE")


@pytest.mark.parametrize("type", INTEGERS)
def test_integer_operations_match_xla_on_edge_values(type, platform):
    binary = "add subtract multiply divide remainder maximum minimum and or xor shift_left shift_right_logical"
    lines = [(f"stablehlo.{kind} %0, %1", type) for kind in f"{binary} shift_right_arithmetic".split()]
    lines += [(f"stablehlo.{kind} %0", type) for kind in ("not", "negate", "count_leading_zeros")]
    # XLA counts the set bits of the entire byte for a negative i4.
    lines += [("stablehlo.popcnt %0", type)] * (type != "i4")
    assert_matches_xla_on_edge_values(
        lines + [(f"stablehlo.compare {d}, %0, %1", "i1") for d in DIRECTIONS], type, 2, platform
    )


@pytest.mark.parametrize("type", FLOATS)
def test_float_operations_match_xla_on_edge_values(type, platform):
    unary = "abs negate sign floor ceil round_nearest_afz round_nearest_even sqrt"
    lines = [(f"stablehlo.{kind} %0, %1", type) for kind in ("add", "subtract", "multiply", "remainder")]
    lines += [(f"stablehlo.{kind} %0", type) for kind in unary.split()]
    orders = [
        (f"stablehlo.compare {d}, %0, %1, {order}", "i1") for d in DIRECTIONS for order in ("FLOAT", "TOTALORDER")
    ]
    assert_matches_xla_on_edge_values([*lines, *orders, ("stablehlo.is_finite %0", "i1")], type, 2, platform)


@pytest.mark.parametrize("source", INTEGERS + FLOATS)
def test_conversions_match_xla_on_edge_values(source, platform):
    targets = ["i1", *INTEGERS, *FLOATS, "f8E4M3FN", "f8E5M2", "f8E4M3FNUZ", "f8E3M4"]
    assert_matches_xla_on_edge_values([("stablehlo.convert %0", target) for target in targets], source, 1, platform)
