"""Batch normalization."""

from passlens.compiler.dialects.hlo.data_movement import broadcast_in_dim
from passlens.compiler.ir import Op, Results, TensorType, Type
from passlens.compiler.ops import Array, Attr, Dialect, EvalContext, Value
from passlens.compiler.ops.constraints import get_other_dimensions, require, require_dimensions, require_same_type

dialect = Dialect()

_ATTRS = [Attr("epsilon", "f32"), Attr("feature_index", "int")]


def _infer_feature_type(op: Op, x: TensorType, *vectors: TensorType) -> TensorType:
    """Verify that each of `vectors` has one element per feature of `x`, and return that vector type."""
    require(x.dtype.kind == "float", f"{op.kind} does not take {x.dtype.name}")
    require_dimensions([op.attrs["feature_index"]], x.rank)
    features = x.with_shape([x.shape[op.attrs["feature_index"]]])
    for vector in vectors:
        require_same_type(vector, features, "vectors and the features")
    return features


def _expand_vector(ctx: EvalContext, vector: Array, x: Array) -> Array:
    return broadcast_in_dim(ctx.xp, vector, [ctx.attrs["feature_index"]], x.shape)


def _sum_by_feature(ctx: EvalContext, x: Array) -> Array:
    return x.sum(get_other_dimensions(x.ndim, [ctx.attrs["feature_index"]]))


def _compute_mean(ctx: EvalContext, x: Array) -> Array:
    return _sum_by_feature(ctx, x) / (x.size // max(x.shape[ctx.attrs["feature_index"]], 1))


@dialect.define_op("batch-norm-inference", attrs=_ATTRS)
def _infer_inference_type(
    op: Op, x: TensorType, scale: TensorType, offset: TensorType, mean: TensorType, var: TensorType
) -> Type:
    _infer_feature_type(op, x, scale, offset, mean, var)
    return x


@_infer_inference_type.define_eval
def _evaluate_inference(ctx: EvalContext, x: Array, scale: Array, offset: Array, mean: Array, variance: Array) -> Array:
    gain = scale / ctx.xp.sqrt(variance + ctx.attrs["epsilon"])
    return (x - _expand_vector(ctx, mean, x)) * _expand_vector(ctx, gain, x) + _expand_vector(ctx, offset, x)


@dialect.define_op("batch-norm-training", attrs=_ATTRS)
def _infer_training_type(op: Op, x: TensorType, scale: TensorType, offset: TensorType) -> Type:
    return Results((x, *[_infer_feature_type(op, x, scale, offset)] * 2))


@_infer_training_type.define_eval
def _evaluate_training(ctx: EvalContext, x: Array, scale: Array, offset: Array) -> Value:
    mean = _compute_mean(ctx, x)
    variance = _compute_mean(ctx, (x - _expand_vector(ctx, mean, x)) ** 2)
    return _evaluate_inference(ctx, x, scale, offset, mean, variance), mean, variance


@dialect.define_op("batch-norm-grad", attrs=_ATTRS)
def _infer_gradient_type(
    op: Op, x: TensorType, scale: TensorType, mean: TensorType, var: TensorType, dy: TensorType
) -> Type:
    require_same_type(x, dy, "operand and the gradient")
    return Results((x, *[_infer_feature_type(op, x, scale, mean, var)] * 2))


@_infer_gradient_type.define_eval
def _evaluate_gradient(ctx: EvalContext, x: Array, scale: Array, mean: Array, variance: Array, dy: Array) -> Value:
    deviation = ctx.xp.sqrt(variance + ctx.attrs["epsilon"])
    normalized = (x - _expand_vector(ctx, mean, x)) / _expand_vector(ctx, deviation, x)
    product = dy * normalized
    centered = (
        dy
        - _expand_vector(ctx, _compute_mean(ctx, dy), x)
        - normalized * _expand_vector(ctx, _compute_mean(ctx, product), x)
    )
    return (
        centered * _expand_vector(ctx, scale / deviation, x),
        _sum_by_feature(ctx, product),
        _sum_by_feature(ctx, dy),
    )
