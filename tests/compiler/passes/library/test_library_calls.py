"""Rewriting dots and convolutions of any shape to cuBLAS and cuDNN calls preserves their values."""

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.compiler.passes.strategies import HloBuilder, sizes
from tests.support import assert_preserves_values


def collect_op_kinds(module):
    return {op.kind for op in module.iter_ops()}


def draw_operand(draw, hlo, shape):
    producer = draw(st.sampled_from(["plain", "transposed", "broadcast"]))
    if producer == "transposed":
        order = draw(st.permutations(range(len(shape))))
        return hlo.add_transpose(hlo.add_parameter([shape[order.index(d)] for d in range(len(shape))]), order)
    if producer == "broadcast" and shape:
        return hlo.add_op("broadcast", shape, hlo.add_parameter(shape[1:]), dimensions=list(range(1, len(shape))))
    return hlo.add_parameter(shape)


def add_gelu(hlo, x):
    shape, add_op = hlo.shapes[x], hlo.add_elementwise
    cube = add_op("multiply", add_op("multiply", x, x), x)
    inner = add_op("add", x, add_op("multiply", hlo.add_splat(0.044715, shape), cube))
    gate = add_op(
        "add", hlo.add_splat(1, shape), add_op("tanh", add_op("multiply", hlo.add_splat(0.7978845608, shape), inner))
    )
    return add_op("multiply", x, add_op("multiply", hlo.add_splat(0.5, shape), gate))


def draw_epilogue(draw, hlo, x, feature):
    """Draw foldable operations on `x` in any order, some with a second user. Return the module's results."""
    shape, extra_results = hlo.shapes[x], []
    choices = ["scale", "side", "scaled side"] + ["bias", "relu", "gelu"] * (hlo.dtype != "c64" and bool(shape))
    for step in draw(st.lists(st.sampled_from(choices), max_size=4)):
        extra_results += [x] * (draw(st.integers(0, 7)) == 0)
        if step == "gelu":
            x = add_gelu(hlo, x)
            continue
        factor = draw(st.sampled_from([0.5, -3.0, 2 + 1j] if hlo.dtype == "c64" else [0.5, -3.0]))
        bias_axis = draw(st.sampled_from([feature, feature, 0]))
        opcode, add_operand = {
            "scale": ("multiply", lambda factor=factor: hlo.add_splat(factor, shape)),
            "side": ("add", lambda: hlo.add_parameter(shape)),
            "scaled side": (
                "add",
                lambda: hlo.add_elementwise("multiply", hlo.add_parameter(shape), hlo.add_splat(4, shape)),
            ),
            "bias": (
                "add",
                lambda d=bias_axis: hlo.add_op("broadcast", shape, hlo.add_parameter([shape[d]]), dimensions=[d]),
            ),
            "relu": ("maximum", lambda: hlo.add_splat(0, shape)),
        }[step]
        x = hlo.add_elementwise(opcode, *draw(st.permutations([x, add_operand()])))
    return [x, *extra_results]


@st.composite
def draw_dot_module(draw):
    hlo = HloBuilder(draw(st.sampled_from(["f32", "bf16", "f16", "f64", "c64"])))
    batch, contracting, left, right = (draw(st.lists(sizes, max_size=2)) for _ in range(4))
    is_canonical, operands, numbers, shape = draw(st.booleans()), [], {}, list(batch)
    for side, free in (("lhs", left), ("rhs", right)):
        logical = batch + contracting + free
        positions = list(range(len(logical))) if is_canonical else draw(st.permutations(range(len(logical))))
        actual = [logical[positions.index(d)] for d in range(len(logical))]
        operands.append(draw_operand(draw, hlo, actual))
        numbers[f"{side}_batch_dims"] = positions[: len(batch)]
        numbers[f"{side}_contracting_dims"] = positions[len(batch) : len(batch) + len(contracting)]
        shape += [actual[d] for d in sorted(positions[len(batch) + len(contracting) :])]
    product = hlo.add_op("dot", shape, *operands, **numbers)
    if draw(st.booleans()):
        product = hlo.add_transpose(product, draw(st.permutations(range(len(shape)))))
    return hlo.format_module(*draw_epilogue(draw, hlo, product, len(shape) - 1))


@pytest.mark.parametrize("passes", ["transpose-folding", "canonicalize-dots"])
@given(draw_dot_module())
def test_dot_rewrites_preserve_values(passes, module):
    assert_preserves_values(module, passes)


@pytest.mark.parametrize("passes", ["gemm-rewriter", "optimize"])
@given(draw_dot_module())
def test_dot_becomes_equivalent_library_call(passes, module):
    assert "dot" not in collect_op_kinds(assert_preserves_values(module, passes))


@st.composite
def draw_convolution_module(draw):
    hlo, rank = HloBuilder(draw(st.sampled_from(["f32", "f16", "f64"]))), draw(st.integers(1, 2))
    groups, grouping = draw(st.sampled_from([1, 1, 2, 3])), draw(st.sampled_from(["feature", "batch"]))
    batch, inputs, outputs = (draw(st.integers(1, 3)) for _ in range(3))
    x = {"b": batch * (groups if grouping == "batch" else 1), "f": inputs * (groups if grouping == "feature" else 1)}
    w, y = {"i": inputs, "o": outputs * groups}, {"b": batch, "f": outputs * groups}
    window = {key: [] for key in ("size", "stride", "pad", "lhs_dilate", "rhs_dilate", "rhs_reversal")}
    for d in map(str, range(rank)):
        x[d], w[d] = draw(st.integers(2, 7)), draw(st.integers(1, 5))
        stride, lhs_dilation, dilation = (draw(st.sampled_from([1, 1, 2, 3])) for _ in range(3))
        low, high = draw(st.integers(-1, 3)), draw(st.integers(-1, 3))
        y[d] = ((x[d] - 1) * lhs_dilation + low + high - (w[d] - 1) * dilation) // stride + 1
        assume(y[d] > 0)
        for values, value in zip(
            window.values(), (w[d], stride, f"{low}_{high}", lhs_dilation, dilation, draw(sizes) // 4)
        ):
            values.append(str(value))
    labels = ["".join(draw(st.permutations(list(array)))) for array in (x, w, y)]
    shapes = [[array[letter] for letter in order] for array, order in zip((x, w, y), labels)]
    image, kernel = hlo.add_parameter(shapes[0]), hlo.add_parameter(shapes[1])
    if draw(st.booleans()):
        kernel = hlo.add_op(
            "reverse", shapes[1], kernel, dimensions=sorted(labels[1].index(str(d)) for d in range(rank))
        )
    attrs = {
        "window": "{" + " ".join(f"{key}={'x'.join(values)}" for key, values in window.items()) + "}",
        "dim_labels": "{}_{}->{}".format(*labels),
        f"{grouping}_group_count": groups,
    }
    result = hlo.add_op("convolution", shapes[2], image, kernel, **attrs)
    return hlo.format_module(*draw_epilogue(draw, hlo, result, labels[2].index("f")))


@pytest.mark.parametrize("passes", ["conv-rewriter", "conv-rewriter,conv-fusion", "optimize"])
@given(draw_convolution_module())
def test_convolution_becomes_equivalent_library_call(passes, module):
    assert "convolution" not in collect_op_kinds(assert_preserves_values(module, passes))
