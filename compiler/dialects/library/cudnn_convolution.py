"""cuDNN's convolutions. In text they are custom calls; see `asm.backend_config`."""

from collections.abc import Callable

import numpy as np

from passlens.compiler.dialects.hlo.convolution import (
    CONVOLUTION_ATTRS,
    VectorizedLabels,
    compute_convolution,
    compute_input_gradient,
    compute_kernel_gradient,
    count_convolution_flops,
    infer_convolution_shape,
)
from passlens.compiler.dialects.hlo.convolution_terms import ConvolutionTerms
from passlens.compiler.dialects.hlo.data_movement import broadcast_in_dim
from passlens.compiler.dialects.hlo.dot import get_accumulator_dtype
from passlens.compiler.dialects.hlo.dot_precision import read_operand
from passlens.compiler.ir import Op, TensorType, Type
from passlens.compiler.ir.dtypes import F32, S8, S32
from passlens.compiler.ops.constraints import require, require_same_type
from passlens.compiler.ops.custom_calls import get_result_types
from passlens.compiler.ops.definition import Attr
from passlens.compiler.ops.dialect import Dialect
from passlens.compiler.ops.eval_context import Array, EvalContext, Value
from passlens.compiler.ops.indexing import ElementContext

from .cublas_cudnn import (
    ACTIVATION_ATTR,
    ACTIVATIONS,
    LIBRARY_TRAITS,
    ORIGINAL_TEXT_ATTR,
    apply_scale,
    get_value_type,
    pack_library_results,
)
from .cudnn_graph import evaluate_graph, verify_graph
from .cudnn_layouts import get_feature_layouts, reorder_bias, reorder_filter, restore_bias, restore_filter

dialect = Dialect()

_ACTIVATIONS: dict[str, Callable[[EvalContext, Array], Array]] = {
    **ACTIVATIONS,
    "LEAKY_RELU": lambda ctx, x: ctx.xp.where(x > 0, x, x * ctx.attrs["leaky_relu_slope"]),
    "SIGMOID": lambda ctx, x: 1 / (1 + ctx.xp.exp(-x)),
    "TANH": lambda ctx, x: ctx.xp.tanh(x),
}
# The window, labels and groups always describe the forward convolution y = conv(x, w).
_CONV_ATTRS = [
    *CONVOLUTION_ATTRS,
    Attr("scale", "float", 1.0),
    Attr("side_scale", "float", 0.0),
    ACTIVATION_ATTR._replace(choices=tuple(_ACTIVATIONS)),
    Attr("leaky_relu_slope", "float", 0.0),
    Attr("is_reordered", "bool", False),
    ORIGINAL_TEXT_ATTR,
]


def _check_forward(op: Op, x: TensorType, w: TensorType, y: TensorType) -> Type:
    layouts, attrs = get_feature_layouts(op.attrs)
    x_shape, w_shape, y_shape = (layout.merge_shape(type.shape) for layout, type in zip(layouts, (x, w, y)))
    expected = infer_convolution_shape(attrs, x_shape, w_shape)
    require_same_type(y.with_shape(y_shape), y.with_shape(expected), "output and the forward convolution")
    is_forward = "bw" not in op.kind
    require(is_forward or attrs is op.attrs, f"{op.kind} does not take vectorized arrays such as {w}")
    is_reorderable = w.rank == 5 and w.shape[4] == 32 and w.shape[0] % 32 == 0
    require(is_reorderable or not attrs["is_reordered"], f"the reordered filter {w} must be [32n,i,h,w,32]")
    return op.type


def _prepare_factors(ctx: EvalContext, a: Array, b: Array) -> list[Array]:
    common = get_accumulator_dtype(a.dtype, b.dtype, a.dtype if a.dtype.kind == "f" else np.dtype(np.int32))
    return [read_operand(ctx, index, x).astype(common, copy=False) for index, x in enumerate((a, b))]


def _count_forward_flops(op: Op, x: Type, w: Type, *_: Type) -> int:
    return count_convolution_flops(op, w, op.type)


def _convolve_forward(ctx: EvalContext, x: Array, w: Array) -> Array:
    """Return conv(x, w) with merged features. Integer sums become floats, as in cuDNN, unless the result is s32."""
    (x_layout, w_layout, _), attrs = get_feature_layouts(ctx.attrs)
    w = restore_filter(w) if attrs["is_reordered"] else w
    result = compute_convolution(
        ctx.xp, attrs, *_prepare_factors(ctx, x_layout.merge_features(x), w_layout.merge_features(w))
    )
    is_float = result.dtype.kind == "f" or get_value_type(ctx.op).dtype is S32
    return result if is_float else result.astype(ctx.get_compute_dtype(F32))


def _quantize_result(ctx: EvalContext, x: Array) -> Array:
    """cuDNN rounds an int8 result to nearest. The reference precision truncates, as does the convert that XLA fused."""
    return ctx.xp.rint(x) if get_value_type(ctx.op).dtype is S8 and not ctx.is_float64 else x


@dialect.define_op("cudnn-conv", attrs=_CONV_ATTRS, traits=LIBRARY_TRAITS, count_flops=_count_forward_flops)
def _infer_conv_forward_type(op: Op, x: TensorType, w: TensorType) -> Type:
    return _check_forward(op, x, w, get_value_type(op))


@dialect.define_op(
    "cudnn-conv-bias-activation", attrs=_CONV_ATTRS, traits=LIBRARY_TRAITS, count_flops=_count_forward_flops
)
def _infer_conv_fused_type(
    op: Op, x: TensorType, w: TensorType, bias: TensorType, side: TensorType | None = None
) -> Type:
    y, y_layout = get_value_type(op), get_feature_layouts(op.attrs)[0][2]
    _check_forward(op, x, w, y)
    require(bias.shape == (y_layout.count_features(y.shape),), f"{bias} is not a bias vector for {y}")
    require_same_type((side or y).with_dtype(y.dtype), y, "side input and the result")
    return op.type


@_infer_conv_forward_type.define_eval
@_infer_conv_fused_type.define_eval
def _evaluate_conv_forward(ctx: EvalContext, x: Array, w: Array, bias: Array = None, side: Array = None) -> Value:
    """activation(scale * conv(x, w) + side_scale * side + bias)."""
    (_, _, y_layout), attrs = get_feature_layouts(ctx.attrs)
    result = apply_scale(_convolve_forward(ctx, x, w), attrs["scale"])
    if side is not None and attrs["side_scale"]:
        result = result + apply_scale(y_layout.merge_features(side).astype(result.dtype), attrs["side_scale"])
    if bias is not None:
        bias = restore_bias(bias) if attrs["is_reordered"] else bias
        result = result + broadcast_in_dim(ctx.xp, bias, attrs["labels"].output[-1:], result.shape)
    result = _quantize_result(ctx, _ACTIVATIONS[attrs["activation"]](ctx, result))
    return pack_library_results(ctx, y_layout.split_features(result, get_value_type(ctx.op).shape))


@_infer_conv_forward_type.define_elements
@_infer_conv_fused_type.define_elements
def _evaluate_conv_forward_elements(ctx: ElementContext) -> Array:
    attrs, index = ctx.op.attrs, ctx.index
    if isinstance(attrs["labels"], VectorizedLabels):
        return None
    shapes = ctx.operands[0].shape, ctx.operands[1].shape, get_value_type(ctx.op).shape
    rows, columns, grouped = ConvolutionTerms(ctx, attrs, shapes).read_forward_factors()
    indices = index.with_coordinates([index.coordinates[attrs["labels"].output[-1]]]), index
    addends = [
        np.broadcast_to(ctx.read_operand(position, addend_index), index.shape).reshape(shape)
        for position, addend_index, shape in zip(range(2, len(ctx.operands)), indices, ((-1,), (1, -1)))
    ]
    results = ctx.evaluate_batch([rows.reshape(1, -1), columns.T, *addends], (1, len(rows)), **grouped)
    return results[0].reshape(index.shape)


@dialect.define_op(
    "cudnn-conv-graph",
    attrs=[*_CONV_ATTRS, Attr("graph", "raw", ())],
    traits=LIBRARY_TRAITS,
    count_flops=_count_forward_flops,
)
def _infer_conv_graph_type(op: Op, x: TensorType, w: TensorType, *extra_operands: TensorType) -> Type:
    require(not isinstance(op.attrs["labels"], VectorizedLabels), f"{op.kind} does not take the vectorized array {x}")
    verify_graph(op.attrs["graph"], extra_operands, get_result_types(op))
    return _check_forward(op, x, w, get_value_type(op))


@_infer_conv_graph_type.define_eval
def evaluate_conv_graph(ctx: EvalContext, x: Array, w: Array, *extra_operands: Array) -> Value:
    """Return the outputs of the pointwise operations and reductions that follow conv(x, w)."""
    return pack_library_results(ctx, *evaluate_graph(ctx, _convolve_forward(ctx, x, w), extra_operands))


@dialect.custom_calls.register_handler("__cudnn$convReorderFilter", "__cudnn$convReorderFilterAndBias")
def evaluate_reorder_filter(ctx: EvalContext, w: Array, bias: Array = None) -> Value:
    """Return `w` and `bias` in the element order that a convolution with `is_reordered` takes."""
    return reorder_filter(w) if bias is None else (reorder_filter(w), reorder_bias(bias))


@dialect.define_op(
    "cudnn-conv-bw-input",
    attrs=_CONV_ATTRS,
    traits=LIBRARY_TRAITS,
    count_flops=lambda op, dy, w: count_convolution_flops(op, w, dy),
)
def _infer_conv_backward_input_type(op: Op, dy: TensorType, w: TensorType) -> Type:
    return _check_forward(op, get_value_type(op), w, dy)


@_infer_conv_backward_input_type.define_eval
def _evaluate_conv_backward_input(ctx: EvalContext, dy: Array, w: Array) -> Value:
    dy, w = _prepare_factors(ctx, dy, w)
    dx = compute_input_gradient(ctx.xp, ctx.attrs, dy, w, get_value_type(ctx.op).shape)
    return pack_library_results(ctx, apply_scale(dx, ctx.attrs["scale"]))


@_infer_conv_backward_input_type.define_elements
def _evaluate_conv_backward_input_elements(ctx: ElementContext) -> Array:
    shapes = get_value_type(ctx.op).shape, ctx.operands[1].shape, ctx.operands[0].shape
    dy, w, grouped = ConvolutionTerms(ctx, ctx.op.attrs, shapes).read_input_gradient_factors()
    return ctx.evaluate_batch([dy.reshape(1, -1), w.reshape(1, -1)], (1, len(w)), **grouped)[0].reshape(ctx.index.shape)


@dialect.define_op(
    "cudnn-conv-bw-filter",
    attrs=_CONV_ATTRS,
    traits=LIBRARY_TRAITS,
    count_flops=lambda op, x, dy: count_convolution_flops(op, op.type, dy),
)
def _infer_conv_backward_filter_type(op: Op, x: TensorType, dy: TensorType) -> Type:
    return _check_forward(op, x, get_value_type(op), dy)


@_infer_conv_backward_filter_type.define_eval
def _evaluate_conv_backward_filter(ctx: EvalContext, x: Array, dy: Array) -> Value:
    x, dy = _prepare_factors(ctx, x, dy)
    dw = compute_kernel_gradient(ctx.xp, ctx.attrs, x, dy, get_value_type(ctx.op).shape)
    return pack_library_results(ctx, apply_scale(dw, ctx.attrs["scale"]))


@_infer_conv_backward_filter_type.define_elements
def _evaluate_conv_backward_filter_elements(ctx: ElementContext) -> Array:
    shapes = ctx.operands[0].shape, get_value_type(ctx.op).shape, ctx.operands[1].shape
    x, dy, grouped = ConvolutionTerms(ctx, ctx.op.attrs, shapes).read_kernel_gradient_factors()
    return ctx.evaluate_batch([x.T, dy.T], (1, len(x)), **grouped)[0].reshape(ctx.index.shape)
