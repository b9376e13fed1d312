"""Compiles and runs generated CUDA, and compares it with the evaluator."""

import numpy as np
import pytest
from hypothesis import given, settings

from passlens.compiler.checker.rounding.kernel_checker import check_compiled
from passlens.compiler.ir.dtypes import HLO_DTYPES
from passlens.compiler.profiling.kernel_info import list_kernels
from tests.compiler import launches
from tests.compiler.launches import create_all_reduce_case, create_iota_inputs, create_launch_module
from tests.compiler.passes.fusions import draw_fusible_module, draw_large_reduction, treat_arrays_as_large
from tests.compiler.passes.strategies import HloBuilder
from tests.compiler.runtime.cuda.running import assert_matches_reference, evaluate_compiled_and_reference, time_kernels
from tests.compiler.runtime.cuda.workloads import WORKLOADS
from tests.support import apply_passes, assert_preserves_values, evaluate_module

FLOAT_OPS = {
    1: "negate abs sign floor ceil round-nearest-even round-nearest-afz sqrt rsqrt cbrt exponential logistic"
    " exponential-minus-one log log-plus-one sine cosine tan tanh erf asin acos asinh acosh atanh sinh cosh",
    2: "add subtract multiply divide remainder power maximum minimum atan2",
}
BOOLEAN_OPS = {1: "not", 2: "and or xor maximum minimum"}
INTEGER_OPS = {
    1: "not negate sign popcnt count-leading-zeros",
    2: "add subtract multiply divide remainder maximum minimum and or xor"
    " shift-left shift-right-logical shift-right-arithmetic",
}
DTYPES = ["pred", "s8", "u8", "s16", "s32", "u32", "s64", "u64", "f16", "bf16", "f32", "f64"]


def create_edge_value_pairs(dtype):
    """Return all pairs of the `dtype` values for which C++ and HLO semantics differ."""
    if dtype.kind == "float":
        values = np.array([0, -0.0, 0.5, -1, 1, 2.5, -3.5, 300, 5e9, -1e19, np.inf, -np.inf, np.nan])
    else:
        low, high = dtype.limits
        values = np.array([n for n in (0, 1, -1, 3, -7, dtype.bits, 100, low, high) if low <= n <= high], dtype.storage)
    with np.errstate(over="ignore"):
        values = values.astype(dtype.storage).astype(dtype.compute_dtype)
    return np.repeat(values, len(values)), np.tile(values, len(values))


def lower_to_one_kernel(text, results, dtype):
    size = len(results) * text.shapes[results[0]][0]
    return apply_passes(
        text.format_module(text.add_op("concatenate", [size], *results, dtype=dtype, dimensions=[0])), "fusion,lower"
    )


@pytest.mark.parametrize("name", DTYPES)
def test_elementwise_ops_match_evaluator_on_edge_values(platform, name):
    dtype, text = HLO_DTYPES[name], HloBuilder(name)
    inputs = create_edge_value_pairs(dtype)
    x, y = (text.add_parameter(array.shape) for array in inputs)
    table = {"float": FLOAT_OPS, "bool": BOOLEAN_OPS}.get(dtype.kind, INTEGER_OPS)
    results = [text.add_elementwise(kind, *(x, y)[:arity]) for arity, kinds in table.items() for kind in kinds.split()]
    if name in ("f32", "bf16"):
        results.append(text.add_op("reduce-precision", inputs[0].shape, x, exponent_bits=8, mantissa_bits=7))
    for direction in ("EQ", "NE", "LT", "LE", "GT", "GE"):
        predicate = text.add_op("compare", inputs[0].shape, x, y, dtype="pred", direction=direction)
        results.append(text.add_op("convert", inputs[0].shape, predicate))
    lowered = lower_to_one_kernel(text, results, name)
    assert [row["runs_on"] for row in time_kernels(lowered, platform, *inputs)] == ["kernel"]
    ((actual, evaluated),) = evaluate_compiled_and_reference(lowered, platform, *inputs)
    for expected in (evaluated, np.concatenate(evaluate_module(text.format_module(*results), *inputs))):
        np.testing.assert_allclose(actual, expected, rtol=16 * dtype.unit_roundoff, atol=1e-37, strict=True)
        assert dtype.is_inexact or np.array_equal(actual, expected)
    assert np.array_equal(*(np.signbit(a[(evaluated == 0) & (actual == 0)]) for a in (actual, evaluated)))


@pytest.mark.parametrize("kind", ["maximum", "minimum"])
def test_chained_extremes_keep_negation_of_operand(platform, kind):
    text, (first, second) = HloBuilder("s32"), create_edge_value_pairs(HLO_DTYPES["s32"])
    inputs = first, second, np.roll(second, 4)
    x, y, z = (text.add_parameter(first.shape) for _ in inputs)
    negated = text.add_elementwise("multiply", x, text.add_splat(-1, first.shape))
    result = text.add_elementwise(kind, text.add_elementwise(kind, negated, y), z)
    assert_matches_reference(apply_passes(text.format_module(result), "fusion,lower"), platform, *inputs)


@pytest.mark.parametrize("target", DTYPES)
def test_conversions_match_evaluator_on_edge_values(platform, target):
    text, inputs = HloBuilder(target), [np.resize(create_edge_value_pairs(HLO_DTYPES[name])[1], 13) for name in DTYPES]
    results = [text.add_op("convert", [13], text.add_parameter([13], name)) for name in DTYPES]
    lowered = lower_to_one_kernel(text, results, target)
    assert_matches_reference(lowered, platform, *inputs)
    np.testing.assert_array_equal(
        *evaluate_module(lowered, *inputs), np.concatenate(evaluate_module(text.format_module(*results), *inputs))
    )


def test_bf16_division_rounds_as_f32_division_does(platform):
    """Every seventh bit pattern as the divisor, with dividends whose quotients overflow, underflow and tie."""
    dividends = np.array([0x0001, 0x0003, 0x8015, 0x007F, 0x00FF, 0x0393, 0x1F7F, 0x3F80, 0xBFAB, 0x5FC1, 0x7F7F])
    bit_patterns = np.meshgrid(dividends, np.arange(0, 1 << 16, 7))
    x, y = ((bits.ravel() << 16).astype(np.uint32).view(np.float32) for bits in bit_patterns)
    text = HloBuilder("bf16")
    source = text.format_module(
        text.add_elementwise("divide", text.add_parameter(x.shape), text.add_parameter(y.shape))
    )
    ((actual, expected),) = evaluate_compiled_and_reference(apply_passes(source, "lower"), platform, x, y)
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_f32_subnormals_are_kept(platform):
    text, x = HloBuilder("f32"), np.array([1e-45, -3e-42, 1e-39], np.float32)
    source = text.format_module(text.add_elementwise("add", *[text.add_parameter(x.shape)] * 2))
    ((actual, _),) = evaluate_compiled_and_reference(apply_passes(source, "lower"), platform, x)
    np.testing.assert_array_equal(actual, 2 * x)


@pytest.mark.parametrize(
    ("name", "dtype", "rows", "columns"),
    [
        ("softmax", "bf16", 131, 24),
        ("softmax", "f32", 3, 1027),
        ("layer norm", "f32", 130, 100),
        ("layer norm", "bf16", 3, 2056),
        ("row sum", "bf16", 129, 7),
        ("bias-GELU", "bf16", 7, 331),
        ("column sum", "bf16", 37, 200),
    ],
)
def test_large_array_mappings_handle_partial_blocks(platform, name, dtype, rows, columns):
    platform.gpu.garbles_outputs = True
    source = WORKLOADS[name](dtype, rows, columns)
    with treat_arrays_as_large():
        lowered = assert_preserves_values(source, "optimize,lower")
    assert_matches_reference(lowered, platform, tolerance=1e-5 if dtype == "f32" else 2e-2)


@pytest.mark.parametrize("modules", [draw_fusible_module(), draw_large_reduction()], ids=["small", "large"])
def test_random_fusions_match_evaluator_exactly(platform, modules):
    platform.gpu.garbles_outputs = True

    @settings(max_examples=settings().max_examples // 4)
    @given(modules)
    def check_module(source):
        if list_kernels(lowered := apply_passes(source, "optimize,lower")):
            assert_matches_reference(lowered, platform)

    check_module()


@pytest.mark.parametrize("passes", ["cse", "lower"], ids=["as-uploaded", "as-shuffles"])
def test_all_reduce_matches_evaluator_for_every_combiner(platform, passes):
    blocks = [(1, 1, 1), (5, 1, 1), (32, 1, 1), (33, 1, 1), (7, 3, 5), (16, 4, 2), (1000, 1, 1)]
    for index, (dtype, kind) in enumerate(launches.REDUCTIONS):
        source, inputs, _ = create_all_reduce_case(
            dtype, kind, blocks[index % len(blocks)], has_constant_sizes=index % 3 > 0
        )
        assert_matches_reference(apply_passes(source, passes), platform, *inputs)
    assert_matches_reference(
        apply_passes(create_launch_module(launches.ALL_REDUCE_IN_LOOP, (35, 2, 1), 2), passes),
        platform,
        *create_iota_inputs(2, 70),
    )


@pytest.mark.parametrize("mode", ["down", "up", "xor", "idx"])
@pytest.mark.parametrize(("threads", "width"), [(64, 32), (40, 32), (8, 8)])
def test_shuffles_match_evaluator_in_full_and_partial_warps(platform, mode, threads, width):
    source = create_launch_module(launches.SHUFFLE.format(mode=mode, offset=3, width=width), (threads, 1, 1))
    assert_matches_reference(source, platform, *create_iota_inputs(1, threads))


def test_shared_memory_loops_and_dynamic_sizes_match_evaluator(platform):
    memory = f"workgroup(%tile: {launches.SHARED})"
    assert_matches_reference(
        create_launch_module(launches.REVERSE_IN_SHARED_MEMORY, (10, 4, 1), 3, memory=memory),
        platform,
        *create_iota_inputs(3, 40),
    )
    source = create_launch_module(launches.COUNT_HALVINGS, (9, 1, 1), 2).replace("2x9x", "?x?x")
    assert_matches_reference(source, platform, *create_iota_inputs(2, 9))


@pytest.mark.parametrize("dtype", ["i8", "i32", "i64"])
def test_mlir_only_integer_ops_match_evaluator(platform, dtype):
    kinds = ["ceildivsi", "floordivsi", "ceildivui", "divui", "remui", "maxui", "minui"]
    lines = [f"%y = memref.load %out[%bx, %t] : BUFFER\n %v0 = math.absi %x : {dtype}"]
    for index, kind in enumerate(kinds):
        lines += [
            f"%r{index} = arith.{kind} %x, %y : {dtype}",
            f"%s{index} = arith.addi %v{index}, %v{index} : {dtype}",
        ]
        lines.append(f"%v{index + 1} = arith.xori %s{index}, %r{index} : {dtype}")
    x, y = (array[None] for array in create_edge_value_pairs(HLO_DTYPES[f"s{dtype[1:]}"]))
    body = "\n".join([*lines, f"memref.store %v{len(kinds)}, %out[%bx, %t] : BUFFER"])
    assert_matches_reference(create_launch_module(body, (x.size, 1, 1), dtype=dtype), platform, x, y)


def test_kernel_with_aliased_buffers_falls_back_to_cupy(platform):
    source = create_launch_module("memref.store %x, %view[%bx, %t] : memref<?x?xi32>")
    source = source.replace(
        "  gpu.launch", "  %view = memref.cast %in : memref<1x4xi32> to memref<?x?xi32>\n  gpu.launch"
    )
    (row,) = time_kernels(source, platform, *create_iota_inputs(1, 4))
    assert (row["runs_on"], row["note"]) == ("CuPy", "a buffer that it writes overlaps another of its arguments")
    assert check_compiled(apply_passes(source, "lower"), platform, create_iota_inputs(1, 4)) is None


OUTLINED = """module attributes {gpu.container_module} {
  gpu.module @kernels {
    gpu.func @twice(%data: memref<12xi32>, %factor: i32) kernel {
      %i = gpu.global_id x
      %x = memref.load %data[%i] : memref<12xi32>
      %y = arith.muli %x, %factor : i32
      memref.store %y, %data[%i] : memref<12xi32>
      gpu.return
    }
  }
  func.func @main(%data: memref<12xi32>) {
    %c1 = arith.constant 1 : index
    %c3 = arith.constant 3 : index
    %c4 = arith.constant 4 : index
    %two = arith.constant 2 : i32
    gpu.launch_func @kernels::@twice blocks in (%c3, %c1, %c1) threads in (%c4, %c1, %c1)
        args(%data : memref<12xi32>, %two : i32)
    return
  }
}"""


def test_outlined_kernel_is_compiled(platform):
    assert_matches_reference(OUTLINED, platform, np.arange(12, dtype=np.int32))
    assert [(row["runs_on"], row["grid"]) for row in time_kernels(OUTLINED, platform)] == [("kernel", [3, 1, 1])]
