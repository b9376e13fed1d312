"""Each operation gives the same elements when they are requested by index as when the whole array is evaluated."""

import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from passlens.compiler.asm import parse_module
from passlens.compiler.checker.sampling.element_evaluator import ElementEvaluator, Sampling
from passlens.compiler.checker.sampling.lazy_arrays import Budget, StoredArray, flatten_lazy_value
from passlens.compiler.ops.indexing import ElementIndex
from passlens.compiler.ops.windows import get_dilated_size
from passlens.compiler.runtime.execution.program import execute_module
from passlens.compiler.runtime.interpreter.evaluator import Evaluator
from tests.compiler.passes.strategies import HloBuilder, format_list, sizes
from tests.operations import CASES, build_operation_module
from tests.support import WITHOUT_TF32

LIBRARY_DUMPS = sorted((Path(__file__).parents[2] / "dialects/library/dumps").glob("*"))
shapes = st.lists(sizes, min_size=1, max_size=4)


def assert_elements_match(text):
    """Compare scattered elements, a grid of them and all of them with the full evaluation of `text`."""
    module, random = parse_module(text), np.random.default_rng(0)
    body, inputs = module.entries[0].body, execute_module(module, WITHOUT_TF32).inputs
    inputs = [np.asarray(x, param.dtype.float64_dtype) for x, param in zip(inputs, body.params)]
    evaluator = Evaluator(module, WITHOUT_TF32, is_float64=True)
    with np.errstate(all="ignore"):
        expected_arrays = flatten_lazy_value(evaluator.run_region(body, inputs))
        arguments = [StoredArray(param.type, x) for x, param in zip(inputs, body.params)]
        results = ElementEvaluator(evaluator, Sampling(Budget(math.inf))).bind_region(body, arguments)
        for result, expected in zip(flatten_lazy_value(results), expected_arrays, strict=True):
            if not expected.size:
                continue
            scattered = tuple(random.integers(0, size, 7) for size in expected.shape)
            grid = np.ix_(*(random.integers(0, size, 2) for size in expected.shape))
            for coordinates in (scattered, grid, *[np.indices(expected.shape, sparse=True)] * (expected.size < 2000)):
                actual = result.read_elements(ElementIndex(coordinates))
                assert actual.dtype == expected.dtype
                selected = expected[coordinates]
                np.testing.assert_allclose(np.broadcast_to(actual, selected.shape), selected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("name", CASES)
def test_operation(name):
    assert_elements_match(build_operation_module(name, 8))


@pytest.mark.parametrize("path", LIBRARY_DUMPS, ids=lambda path: path.name)
def test_library_call_from_xla(path):
    for text in path.read_text().split("// -----"):
        assert_elements_match(text)


@given(st.data(), shapes)
def test_reshape_and_bitcast(data, shape):
    builder, factors = HloBuilder(), [n for size in shape for n in ((2, 2) if size == 4 else (size,))]
    factors = data.draw(st.permutations(factors))
    split = data.draw(st.integers(0, len(factors)))
    target = [*factors[:split], math.prod(factors[split:])]
    x, layout = builder.add_parameter(shape), format_list(data.draw(st.permutations(range(len(target)))))
    results = [builder.add_op("reshape", target, x)]
    for dtype, last in (("f32", target[-1]), ("s32", target[-1]), ("u8", 4 * target[-1])):
        results.append(builder.add_op("bitcast", [*target[:-1], last], x, dtype=dtype))
        builder.lines[-1] = builder.lines[-1].replace("] bitcast", f"]{layout} bitcast")
    assert_elements_match(builder.format_module(*results))


@given(st.data(), shapes)
def test_pad_of_concatenation(data, shape):
    builder, axis = HloBuilder(), data.draw(st.integers(0, len(shape) - 1))
    parts = [builder.add_parameter([*shape[:axis], size, *shape[axis + 1 :]]) for size in (shape[axis], 0, 2)]
    shape[axis] += 2
    joined = builder.add_op("concatenate", shape, *parts, dimensions=[axis])
    padding = [data.draw(st.tuples(st.integers(-2, 2), st.integers(-2, 2), st.integers(0, 2))) for _ in shape]
    padded = [low + get_dilated_size(n, interior + 1) + high for n, (low, high, interior) in zip(shape, padding)]
    assume(min(padded) > 0)
    text = "x".join("_".join(map(str, entry)) for entry in padding)
    assert_elements_match(
        builder.format_module(builder.add_op("pad", padded, joined, builder.add_parameter(()), padding=text))
    )


@given(st.data(), st.lists(st.tuples(st.sampled_from("bkmn"), sizes), max_size=5))
def test_dot(data, dimensions):
    builder, attrs, operands, free = HloBuilder(), {}, [], []
    for side, own in (("lhs", "m"), ("rhs", "n")):
        order = data.draw(st.permutations([d for d, (role, _) in enumerate(dimensions) if role in "bk" + own]))
        operands.append(builder.add_parameter([dimensions[d][1] for d in order]))
        free += [dimensions[d][1] for d in order if dimensions[d][0] == own]
        for role, name in (("b", "batch"), ("k", "contracting")):
            attrs[f"{side}_{name}_dims"] = [order.index(d) for d in sorted(order) if dimensions[d][0] == role]
    shape = [size for role, size in dimensions if role == "b"] + free
    assert_elements_match(builder.format_module(builder.add_op("dot", shape, *operands, **attrs)))


@settings(max_examples=60)
@given(st.data(), st.sampled_from(["convolution", "Forward", "BackwardInput", "BackwardFilter"]), st.integers(1, 2))
def test_convolution(data, kind, groups):
    size, stride, lhs_dilation, rhs_dilation = (data.draw(st.integers(1, 3)) for _ in range(4))
    low, high, reversal = data.draw(st.integers(-1, 2)), data.draw(st.integers(0, 2)), data.draw(st.integers(0, 1))
    group_kind = data.draw(st.sampled_from(["feature", "batch"])) if kind == "convolution" else "feature"
    x, w = (2, 2 * (groups if group_kind == "feature" else 1), 9), (4, size, 2)
    window = f"size={size} stride={stride} pad={low}_{high} lhs_dilate={lhs_dilation} rhs_dilate={rhs_dilation}"
    attrs = {"window": f"{{{window} rhs_reversal={reversal}}}", "dim_labels": "bf0_o0i->0fb"}
    attrs[f"{group_kind}_group_count"] = groups
    positions = (low + get_dilated_size(9, lhs_dilation) + high - get_dilated_size(size, rhs_dilation)) // stride + 1
    builder, y = HloBuilder(), (positions, 4, 2 // groups if group_kind == "batch" else 2)
    *operand_shapes, shape = {"BackwardInput": (y, w, x), "BackwardFilter": (x, y, w)}.get(kind, (x, w, y))
    if kind != "convolution":
        attrs |= {"custom_call_target": f'"__cudnn$conv{kind}"', "backend_config": '{"conv_result_scale":0.5}'}
    operands = map(builder.add_parameter, operand_shapes)
    result = builder.add_op(kind if kind == "convolution" else "custom-call", shape, *operands, **attrs)
    assert_elements_match(builder.format_module(result))


@given(st.data(), sizes, sizes, st.sampled_from(["add", "maximum", "subtract"]))
def test_gather_and_scatter_with_out_of_range_indices(data, rows, columns, combiner):
    builder, indexed = HloBuilder(), data.draw(st.sampled_from([[0], [1], [0, 1], [1, 0]]))
    starts = data.draw(st.lists(st.lists(st.integers(-2, 6), min_size=len(indexed), max_size=len(indexed)), min_size=1))
    x, shape = builder.add_parameter((5, 4)), (len(starts), rows, columns)
    indices = builder.add_op(
        "constant", (len(starts), len(indexed)), format_list(map(format_list, starts)), dtype="s32"
    )
    numbers = {"offset_dims": [1, 2], "collapsed_slice_dims": [], "start_index_map": indexed, "index_vector_dim": 1}
    gathered = builder.add_op("gather", shape, x, indices, **numbers, slice_sizes=[rows, columns])
    numbers = dict(
        zip(("update_window_dims", "inserted_window_dims", "scatter_dims_to_operand_dims"), numbers.values())
    )
    updates = builder.add_parameter(shape)
    scattered = builder.add_op(
        "scatter", (5, 4), x, indices, updates, **numbers, index_vector_dim=1, to_apply=f"{combiner}_of_two"
    )
    assert_elements_match(builder.format_module(gathered, scattered, before=builder.format_combiner(combiner)))


@given(st.integers(1, 4), st.integers(1, 3), st.integers(-1, 2), st.integers(1, 2), st.integers(1, 2))
def test_reduce_window(size, stride, low, lhs_dilation, rhs_dilation):
    builder = HloBuilder()
    positions = (low + get_dilated_size(9, lhs_dilation) + 1 - get_dilated_size(size, rhs_dilation)) // stride + 1
    window = (
        f"{{size=2x{size} stride=1x{stride} pad=0_0x{low}_1 lhs_dilate=1x{lhs_dilation} rhs_dilate=1x{rhs_dilation}}}"
    )
    operands = builder.add_parameter((3, 9)), builder.add_op("constant", (), 0)
    result = builder.add_op("reduce-window", (2, positions), *operands, window=window, to_apply="add_of_two")
    assert_elements_match(builder.format_module(result, before=builder.format_combiner("add")))


@pytest.mark.parametrize("group_sizes", ["2, 0, 3", "4, -1, 9"])
@pytest.mark.parametrize(
    ("rhs", "result", "numbers"),
    [
        ("3,4,5", "7,5", "lhs_contracting_dims={1}, rhs_contracting_dims={1}, rhs_group_dims={0}"),
        ("5,4,3", "7,5", "lhs_contracting_dims={1}, rhs_contracting_dims={1}, rhs_group_dims={2}"),
        ("7,5", "3,4,5", "lhs_contracting_dims={0}, rhs_contracting_dims={0}"),
        ("7,4,5", "7,5", "lhs_batch_dims={0}, rhs_batch_dims={0}, lhs_contracting_dims={1}, rhs_contracting_dims={1}"),
    ],
)
def test_ragged_dot(rhs, result, numbers, group_sizes):
    assert_elements_match(
        f"HloModule m\nENTRY e {{\n a = f32[7,4] parameter(0)\n b = f32[{rhs}] parameter(1)\n"
        f" n = s32[3] constant({{{group_sizes}}})\n"
        f" ROOT r = f32[{result}] ragged-dot(a, b, n), {numbers}, lhs_ragged_dims={{0}}\n}}"
    )
