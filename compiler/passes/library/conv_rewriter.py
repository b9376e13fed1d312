"""Converts convolutions to cuDNN calls, and recognizes those that compute the gradient of another convolution.

cuDNN supports only symmetric padding and no input dilation, so the remainder becomes a `pad` or a `slice`.
"""

from typing import Any

from passlens.compiler.dialects.hlo.convolution import DimensionLabels, fit_padding, get_kernel_window
from passlens.compiler.ir import Op, TensorType, TupleType
from passlens.compiler.ir.dtypes import BF16, F16, F32, F64, U8
from passlens.compiler.ops.constraints import invert_permutation, take_at
from passlens.compiler.ops.windows import Window
from passlens.compiler.passes.rewriting.matchers import is_a, is_static
from passlens.compiler.passes.rewriting.pattern_driver import Rules, is_outside_kernels
from passlens.compiler.passes.rewriting.rewriter import Rewriter

rules = Rules()
_SCRATCH = TensorType(U8, (0,))


def _get_unsupported_reason(conv: Op, rewriter: Rewriter) -> str | None:
    x, kernel = rewriter.get_operands(conv)
    if not is_static(conv, x, kernel) or not all(op.tensor.size for op in (conv, x, kernel)):
        return "an operand is empty, or its shape is dynamic"
    if not x.dtype is kernel.dtype is conv.dtype or x.dtype not in (F16, BF16, F32, F64):
        return f"cuDNN has no convolution of {x.dtype.name} and {kernel.dtype.name} in {conv.dtype.name}"
    if not 3 <= len(x.shape) <= 5:
        return f"cuDNN supports 1 to 3 spatial dimensions, not {len(x.shape) - 2}"
    return "XLA has already set its convolution_kind" if conv.attrs["convolution_kind"] else None


def _create_call(
    kind: str, a: Op, b: Op, type: TensorType, conv: Op, rewriter: Rewriter, window: Window, **attrs: Any
) -> Op:
    attrs |= {"precision": conv.attrs["precision"], **window.to_attrs()}
    return rewriter.create_element(rewriter.create_op(kind, a, b, type=TupleType((type, _SCRATCH)), **attrs), 0)


def _expand_spatial_values(values: list[int], order: tuple[int, ...]) -> tuple[int, ...]:
    """Extend the per-spatial-dimension `values` with zeros to all dimensions, in the array's dimension `order`."""
    return take_at([0, *values, 0], invert_permutation(order))


def _make_padding_symmetric(x: Op, order: tuple[int, ...], window: Window, rewriter: Rewriter) -> tuple[Op, Window]:
    sizes = take_at(x.shape, order[1:-1])
    mirrored = window._replace(padding=tuple((low, low) for low, _ in window.padding))
    # If the last window does not reach the high padding, the size of that padding is irrelevant.
    if mirrored.infer_output_shape(sizes) == window.infer_output_shape(sizes):
        window = mirrored
    symmetric = [max(0, min(pair)) for pair in window.padding]
    low, high = ([pair[side] - shared for pair, shared in zip(window.padding, symmetric)] for side in (0, 1))
    interior = [step - 1 for step in window.lhs_dilation]
    if any(low + high + interior):
        edges = {"low": low, "high": high, "interior": interior}
        attrs: dict[str, Any] = {name: _expand_spatial_values(values, order) for name, values in edges.items()}
        x = rewriter.create_op("pad", x, rewriter.create_constant(0, x.tensor.with_shape(())), **attrs)
    return x, window._replace(padding=tuple(zip(symmetric, symmetric)), lhs_dilation=(1,) * len(symmetric))


def _reverse_kernel(kernel: Op, dimensions: set[int], rewriter: Rewriter) -> Op:
    """Return `kernel` reversed along `dimensions`, canceling an existing `reverse`."""
    if is_a(kernel, "reverse"):
        kernel, dimensions = rewriter[kernel.operands[0]], dimensions ^ set(kernel.attrs["dimensions"])
    nonunit = tuple(d for d in sorted(dimensions) if kernel.shape[d] > 1)
    return rewriter.create_op("reverse", kernel, dimensions=nonunit) if nonunit else kernel


@rules.on("convolution")
def make_reversal_explicit(conv: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite the window reversal of `conv` to a `reverse` of its kernel."""
    if reason := _get_unsupported_reason(conv, rewriter):
        return rewriter.decline_match(reason)
    x, kernel = rewriter.get_operands(conv)
    axes = {d for d, flag in zip(conv.attrs["labels"].kernel, conv.attrs["reversal"]) if flag}
    return rewriter.rebuild_op(conv, x, _reverse_kernel(kernel, axes, rewriter), reversal=()) if axes else None


def _swap_kernel_features(
    kernel: Op, order: tuple[int, ...], groups: int, rewriter: Rewriter
) -> tuple[Op, tuple[int, ...]]:
    """Return the forward convolution's kernel and labels, with input and output features swapped in each group."""
    if groups == 1:
        return kernel, (*order[:-2], order[-1], order[-2])
    *size, inputs, outputs = take_at(kernel.shape, order)
    rank = len(size)
    split = rewriter.create_reshape(
        rewriter.create_transpose(kernel, order), (*size, inputs, groups, outputs // groups)
    )
    swapped = rewriter.create_transpose(split, (*range(rank), rank + 2, rank + 1, rank))
    return rewriter.create_reshape(swapped, (*size, outputs // groups, groups * inputs)), tuple(range(rank + 2))


@rules.on("convolution")
def convert_to_backward_input(conv: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite `conv` to `cudnn-conv-bw-input` if it convolves a dilated dy with a reversed kernel."""
    if _get_unsupported_reason(conv, rewriter) or conv.attrs["batch_group_count"] > 1:
        return None
    dy, kernel = rewriter.get_operands(conv)
    labels: DimensionLabels = conv.attrs["labels"]
    window, spatial = get_kernel_window(conv.attrs, kernel.shape), labels.kernel[:-2]
    nonunit = {d for d in spatial if kernel.shape[d] > 1}
    is_reversed = is_a(kernel, "reverse") and nonunit and nonunit <= set(kernel.attrs["dimensions"])
    if max(window.strides) > 1 or not (is_reversed or max(window.lhs_dilation) > 1):
        return None
    lows, highs = [], []
    for extent, stride, (low, high) in zip(window.extents, window.lhs_dilation, window.padding):
        lows.append(extent - 1 - low)
        # The forward convolution rounds its output's size down, so several high paddings are valid.
        min_high = extent - 1 - high
        highs.append(min(max(lows[-1], min_high), min_high + stride - 1))
    if min(lows + highs) < 0:
        return rewriter.decline_match("the forward convolution would need negative padding")
    symmetric = list(map(min, lows, highs))
    starts, ends = (
        _expand_spatial_values([a - b for a, b in zip(edge, symmetric)], labels.output) for edge in (lows, highs)
    )
    forward = Window(
        window.size, window.lhs_dilation, tuple(zip(symmetric, symmetric)), window.strides, window.rhs_dilation
    )
    groups = conv.attrs["feature_group_count"]
    w, order = _swap_kernel_features(_reverse_kernel(kernel, set(spatial), rewriter), labels.kernel, groups, rewriter)
    type = conv.tensor.with_shape([a + size + b for a, size, b in zip(starts, conv.shape, ends)])
    roles = DimensionLabels(labels.output, order, labels.input)
    dx = _create_call(
        "cudnn-conv-bw-input", dy, w, type, conv, rewriter, forward, labels=roles, feature_group_count=groups
    )
    if type == conv.type:
        return dx
    limits = tuple(start + size for start, size in zip(starts, conv.shape))
    return rewriter.create_op("slice", dx, starts=starts, limits=limits, strides=(1,) * len(starts))


@rules.on("convolution")
def convert_to_backward_filter(conv: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite `conv` to `cudnn-conv-bw-filter` if it sums over the batch with a window dy larger than the result."""
    if _get_unsupported_reason(conv, rewriter) or conv.attrs["feature_group_count"] > 1:
        return None
    x, dy = rewriter.get_operands(conv)
    labels: DimensionLabels = conv.attrs["labels"]
    window, size = get_kernel_window(conv.attrs, dy.shape), take_at(conv.shape, labels.output[1:-1])
    is_large = max(window.rhs_dilation) > 1 or all(a > b for a, b in zip(window.size, size))
    sums_over_batch = labels.input[-1] < labels.input[0]
    groups = conv.attrs["batch_group_count"]
    if groups == 1 and not (is_large and sums_over_batch):
        return None
    roles = DimensionLabels(
        (labels.input[-1], *labels.input[1:-1], labels.input[0]),
        (*labels.output[1:-1], labels.output[0], labels.output[-1]),
        (labels.kernel[-2], *labels.kernel[:-2], labels.kernel[-1]),
    )
    forward = window._replace(size=size, strides=window.rhs_dilation, rhs_dilation=window.strides)
    forward = fit_padding(
        forward, [low for low, _ in window.padding], take_at(x.shape, labels.input[1:-1]), window.size
    )
    x, forward = _make_padding_symmetric(x, roles.input, forward, rewriter)
    return _create_call(
        "cudnn-conv-bw-filter", x, dy, conv.tensor, conv, rewriter, forward, labels=roles, feature_group_count=groups
    )


@rules.on("convolution")
def convert_to_forward(conv: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite `conv` to `cudnn-conv`, after a `pad` for asymmetric padding or input dilation."""
    if _get_unsupported_reason(conv, rewriter):
        return None
    x, kernel = rewriter.get_operands(conv)
    labels, groups = conv.attrs["labels"], conv.attrs["feature_group_count"]
    x, window = _make_padding_symmetric(x, labels.input, get_kernel_window(conv.attrs, kernel.shape), rewriter)
    return _create_call(
        "cudnn-conv", x, kernel, conv.tensor, conv, rewriter, window, labels=labels, feature_group_count=groups
    )


PASS = rules.create_pass("conv-rewriter", "Turn convolutions and their gradients into cuDNN calls.", is_outside_kernels)
