"""Convolution, and its two gradients."""

import math
from typing import Any, NamedTuple

import numpy as np

from passlens.compiler.ir import Attrs, Op, Shape, TensorType, Type
from passlens.compiler.ir.types import count_elements, get_static_arrays
from passlens.compiler.ops import Array, Attr, Dialect, EvalContext
from passlens.compiler.ops.constraints import invert_permutation, require, require_dimensions, require_lengths, take_at
from passlens.compiler.ops.indexing import ElementContext
from passlens.compiler.ops.windows import Window, create_window_attrs, get_dilated_size

from .convolution_terms import ConvolutionTerms
from .data_movement import reverse_axes
from .dot import PRECISION, get_accumulator_dtype, multiply_matrices
from .dot_precision import read_operand

dialect = Dialect()

_PATCH_ELEMENTS = {True: 1 << 19, False: 1 << 25}
"""The maximum im2col chunk size: cache-sized on a CPU (True), and large enough to saturate a GPU (False)."""


class DimensionLabels(NamedTuple):
    """The dimension indices of (batch, *spatial, feature) and, for the kernel, (*spatial, input, output)."""

    input: tuple[int, ...]
    kernel: tuple[int, ...]
    output: tuple[int, ...]


class VectorizedLabels(DimensionLabels):
    """Labels whose arrays each have one more dimension, `?`, for the minor part of the feature index."""

    __slots__ = ()


CONVOLUTION_ATTRS = [
    *create_window_attrs(None, "lhs_dilation", "rhs_dilation"),
    Attr("reversal", "bools", (), "window.rhs_reversal", "window_reversal"),
    Attr("labels", "labels", hlo="dim_labels", mlir="dimension_numbers"),
    Attr("feature_group_count", "int", 1, is_always_written=True),
    Attr("batch_group_count", "int", 1, is_always_written=True),
    PRECISION,
]


def get_kernel_window(attrs: Attrs, kernel: Shape) -> Window:
    """Return the window of a convolution with `attrs` whose kernel has the shape `kernel`."""
    return Window.from_attrs(attrs, take_at(kernel, attrs["labels"].kernel[:-2]))


def infer_convolution_shape(attrs: Attrs, x: Shape, kernel: Shape) -> Shape:
    """Verify `attrs` against the input shape `x` and the shape `kernel`, and return the result shape."""
    labels: DimensionLabels = attrs["labels"]
    for order in labels:
        require(
            len(order) == len(x) == len(kernel) >= 2, f"{len(order)} dimension labels do not match {x} and {kernel}"
        )
        require_dimensions(order, len(x), "labeled dimensions")
    batch, *spatial, features = take_at(x, labels.input)
    inputs, outputs = take_at(kernel, labels.kernel[-2:])
    groups, batch_groups = attrs["feature_group_count"], attrs["batch_group_count"]
    require(min(groups, batch_groups) == 1, f"the lesser of group counts {groups} and {batch_groups} must be 1")
    require(features == inputs * groups, f"the input has {features} features, but the kernel takes {inputs * groups}")
    require(outputs % (groups * batch_groups) == 0, f"{groups * batch_groups} groups do not divide {outputs} features")
    require(batch % batch_groups == 0, f"batch_group_count {batch_groups} does not divide the batch size {batch}")
    window = get_kernel_window(attrs, kernel)
    require(attrs["size"] in ((), window.size), f"window size {attrs['size']} must be the kernel's, {window.size}")
    require_lengths(len(spatial), reversal=attrs["reversal"] or spatial)
    return take_at(
        (batch // batch_groups, *window.infer_output_shape(spatial), outputs), invert_permutation(labels.output)
    )


def _multiply_patches(xp: Any, patches: Array, kernel: Array, rank: int) -> Array:
    """Multiply `patches` by `kernel` in chunks, since the im2col matrix can be far larger than the input."""
    positions = patches.shape[1 : 2 + rank]
    axis = next((d for d, size in enumerate(positions, 1) if size > 1), None)
    count = patches.size // max(_PATCH_ELEMENTS[xp is np], 8 * kernel.size)
    if count > 1 and axis:
        chunks = xp.array_split(patches, min(patches.shape[axis], count), axis)
        return xp.concatenate([_multiply_patches(xp, chunk, kernel, rank) for chunk in chunks], axis)
    matrix = patches.reshape(len(patches), math.prod(positions), kernel.shape[1])
    return multiply_matrices(xp, matrix, kernel).reshape(len(patches), *positions, kernel.shape[2])


def _convolve_canonical(
    xp: Any, x: Array, kernel: Array, window: Window, groups: int = 1, batch_groups: int = 1
) -> Array:
    """Convolve `x` with `kernel`, whose dimensions are in the order that `DimensionLabels` lists."""
    count, rank = groups * batch_groups, x.ndim - 2
    inputs, outputs = kernel.shape[-2:]
    if groups > 1:
        x = xp.moveaxis(x.reshape(*x.shape[:-1], count, inputs), -2, 0)
    else:
        x = x.reshape(count, len(x) // count, *x.shape[1:])
    matrices = kernel.reshape(math.prod(window.size) * inputs, count, outputs // count).transpose(1, 0, 2)
    result = _multiply_patches(xp, window.get_sliding_view(xp, x, 0, first=2), matrices, rank)
    return xp.moveaxis(result, 0, -2).reshape(*result.shape[1:-1], outputs)


def _get_reversed_axes(attrs: Attrs) -> list[int]:
    return [axis for axis, is_reversed in enumerate(attrs["reversal"]) if is_reversed]


def compute_convolution(xp: Any, attrs: Attrs, x: Array, kernel: Array) -> Array:
    """Return the convolution of `x` with `kernel` that `attrs` describes."""
    labels, window = attrs["labels"], get_kernel_window(attrs, kernel.shape)
    x, kernel = x.transpose(labels.input), reverse_axes(kernel.transpose(labels.kernel), _get_reversed_axes(attrs))
    result = _convolve_canonical(xp, x, kernel, window, attrs["feature_group_count"], attrs["batch_group_count"])
    return result.transpose(invert_permutation(labels.output))


def fit_padding(window: Window, lows: list[int], shape: Shape, output_shape: Shape) -> Window:
    """Return `window` with the low padding `lows` and the high padding that maps `shape` to `output_shape`."""
    required = [(n - 1) * stride + extent for n, stride, extent in zip(output_shape, window.strides, window.extents)]
    available = map(get_dilated_size, shape, window.lhs_dilation)
    return window._replace(padding=tuple((low, a - b - low) for low, a, b in zip(lows, required, available)))


def compute_input_gradient(xp: Any, attrs: Attrs, dy: Array, kernel: Array, shape: Shape) -> Array:
    """Return the gradient, of shape `shape`, for the input of the convolution `attrs`, given `dy` and `kernel`."""
    labels, forward, groups = attrs["labels"], get_kernel_window(attrs, kernel.shape), attrs["feature_group_count"]
    dy, kernel = dy.transpose(labels.output), reverse_axes(kernel.transpose(labels.kernel), _get_reversed_axes(attrs))
    *size, inputs, outputs = kernel.shape
    kernel = reverse_axes(kernel, range(len(size))).reshape(*size, inputs, groups, outputs // groups)
    kernel = xp.swapaxes(kernel, -1, -3).reshape(*size, outputs // groups, groups * inputs)
    lows = [extent - 1 - low for extent, (low, _) in zip(forward.extents, forward.padding)]
    window = forward._replace(strides=forward.lhs_dilation, lhs_dilation=forward.strides)
    window = fit_padding(window, lows, dy.shape[1:-1], take_at(shape, labels.input[1:-1]))
    return _convolve_canonical(xp, dy, kernel, window, groups).transpose(invert_permutation(labels.input))


def compute_kernel_gradient(xp: Any, attrs: Attrs, x: Array, dy: Array, shape: Shape) -> Array:
    """Return the gradient, of shape `shape`, for the kernel of the convolution `attrs`, given `x` and `dy`."""
    labels, forward = attrs["labels"], get_kernel_window(attrs, shape)
    x, dy = xp.swapaxes(x.transpose(labels.input), 0, -1), xp.moveaxis(dy.transpose(labels.output), 0, -2)
    window = forward._replace(size=dy.shape[:-2], strides=forward.rhs_dilation, rhs_dilation=forward.strides)
    window = fit_padding(window, [low for low, _ in forward.padding], x.shape[1:-1], forward.size)
    result = xp.moveaxis(_convolve_canonical(xp, x, dy, window, batch_groups=attrs["feature_group_count"]), 0, -2)
    return reverse_axes(result, _get_reversed_axes(attrs)).transpose(invert_permutation(labels.kernel))


@dialect.define_op("convolution", attrs=[*CONVOLUTION_ATTRS, Attr("convolution_kind", "enum", None, mlir=None)])
def _infer_convolution_type(op: Op, x: TensorType, kernel: TensorType) -> Type:
    return TensorType(op.dtype, infer_convolution_shape(op.attrs, x.shape, kernel.shape))


@_infer_convolution_type.define_eval
def _evaluate_convolution(ctx: EvalContext, x: Array, kernel: Array) -> Array:
    if ctx.attrs["convolution_kind"] == "dgrad":
        # XLA drops the kernel's `reverse` from the graph when it sets the kind to dgrad.
        kernel = reverse_axes(kernel, ctx.attrs["labels"].kernel[:-2])
    x, kernel = read_operand(ctx, 0, x), read_operand(ctx, 1, kernel)
    common = get_accumulator_dtype(x.dtype, kernel.dtype, ctx.get_compute_dtype(ctx.dtype))
    return compute_convolution(ctx.xp, ctx.attrs, x.astype(common, copy=False), kernel.astype(common, copy=False))


@_infer_convolution_type.define_elements
def _evaluate_convolution_elements(ctx: ElementContext) -> Array:
    attrs, (x, kernel) = ctx.op.attrs, ctx.operands
    if not (x.tensor.size and kernel.tensor.size):
        return None
    if attrs["convolution_kind"] == "dgrad":
        attrs = {**attrs, "reversal": [d not in _get_reversed_axes(attrs) for d in range(len(x.shape) - 2)]}
    rows, columns, grouped = ConvolutionTerms(ctx, attrs, (x.shape, kernel.shape, ctx.op.shape)).read_forward_factors()
    return ctx.evaluate_batch([rows.reshape(1, -1), columns.T], (1, len(rows)), **grouped)[0].reshape(ctx.index.shape)


def count_convolution_flops(op: Op, kernel: Type, output: Type) -> int:
    """Return 2 for each term of the forward convolution that `op` describes; 0 for a dynamic size."""
    term_counts = (math.prod(take_at(x.shape, op.attrs["labels"].kernel[:-1])) for x in get_static_arrays(kernel))
    return 2 * count_elements(output) * next(term_counts, 0)
