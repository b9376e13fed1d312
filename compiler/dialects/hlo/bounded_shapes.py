"""HLO's bounded dynamic shapes, such as `f32[<=8]`. A value is an array of its actual size, without padding."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from passlens.compiler.errors import CannotExecute, ProgramFault
from passlens.compiler.ir import DYNAMIC, Op, Shape, TensorType, Type
from passlens.compiler.ir.bounds import get_bounds
from passlens.compiler.ir.dtypes import S32
from passlens.compiler.ir.types import shapes_match
from passlens.compiler.ops import Array, Attr, Dialect, EvalContext, Trait, Value, has_trait
from passlens.compiler.ops.constraints import require, require_dimensions
from passlens.compiler.ops.custom_calls import get_result_types
from passlens.compiler.ops.definition import HLO_ONLY, Unspecified
from passlens.compiler.ops.unspecified_behavior import Evaluate

dialect = Dialect()

_PADDING_VALUE = 1
"""XLA leaves padding uninitialized. Not 0, so that a sum that fails to mask the padding differs."""


def _resize_array(xp: Any, x: Array, shape: Sequence[int], padding: Any = _PADDING_VALUE) -> Array:
    """Return `x` truncated, or extended with `padding`, to `shape`."""
    common = tuple(slice(min(sizes)) for sizes in zip(x.shape, shape, strict=True))
    result = xp.full(shape, padding, x.dtype)
    result[common] = x[common]
    return result


def _check_sizes(ctx: EvalContext, shape: Shape, bounds: Shape) -> Shape:
    """Return `shape`, the actual sizes of the instruction's array, or raise if they violate `bounds`."""
    if any(size < 0 or size > bound != DYNAMIC for size, bound in zip(shape, bounds, strict=True)):
        raise ProgramFault(f"the sizes {list(shape)} of {ctx.op.name} must be between 0 and {list(bounds)}")
    return shape


def _check_result_sizes(ctx: EvalContext, shape: Shape) -> Shape:
    _check_sizes(ctx, shape, get_bounds(ctx.op))
    if not shapes_match(shape, ctx.shape):
        raise CannotExecute(f"{ctx.op.name} has the sizes {list(shape)}, but its type {ctx.op.type} is not dynamic")
    return shape


def _require_sizes(sizes: Sequence[TensorType], count: int) -> None:
    require([*sizes] == [TensorType(S32)] * count, f"the sizes {[*map(str, sizes)]} must be {count} of s32[]")


def _evaluate_with_other_padding(xp: Any, op: Op, operands: Sequence[Value], evaluate: Evaluate) -> Value:
    return _resize_array(xp, operands[0], evaluate(operands).shape, 0)


@dialect.define_op(
    "set-dimension-size",
    attrs=[Attr("dimension", "int", hlo="dimensions{}")],
    syntax="{operands}, dim = {dimension} :function",
    traits=Trait.DYNAMIC | Trait.EXACT,
    unspecified=Unspecified(_evaluate_with_other_padding, is_arbitrary=True),
)
def _infer_set_dimension_size_type(op: Op, x: TensorType, size: TensorType) -> Type:
    axis = op.attrs["dimension"]
    require_dimensions([axis], x.rank)
    _require_sizes([size], 1)
    return x.with_shape((*x.shape[:axis], DYNAMIC, *x.shape[axis + 1 :]))


@_infer_set_dimension_size_type.define_eval
def evaluate_set_dimension_size(ctx: EvalContext, x: Array, size: Array) -> Array:
    """Return `x` with `size` elements along the dimension. Those beyond its present size are unspecified."""
    axis = ctx.attrs["dimension"]
    shape = (*x.shape[:axis], ctx.to_python(size), *x.shape[axis + 1 :])
    bound = get_bounds(ctx.op)[axis]
    if bound == DYNAMIC and DYNAMIC not in ctx.get_operand(0).shape:
        _check_sizes(ctx, shape, x.shape)
    return _resize_array(ctx.xp, x, _check_result_sizes(ctx, shape))


@dialect.define_op("dynamic-reshape", HLO_ONLY + "dynamic_reshape", traits=Trait.DYNAMIC | Trait.EXACT)
def _infer_dynamic_reshape_type(op: Op, x: TensorType, *sizes: TensorType) -> Type:
    _require_sizes(sizes, op.tensor.rank)
    return op.tensor.with_dtype(x.dtype)


@_infer_dynamic_reshape_type.define_eval
def evaluate_dynamic_reshape(ctx: EvalContext, x: Array, *sizes: Array) -> Array:
    """Return the elements of `x` in the shape that `sizes` give."""
    shape = _check_result_sizes(ctx, tuple(map(ctx.to_python, sizes)))
    if TensorType(ctx.dtype, shape).size != x.size:
        raise ProgramFault(f"{ctx.op.name} cannot reshape {list(x.shape)} to {list(shape)}")
    return x.reshape(shape)


@dialect.custom_calls.register_handler("PadToStatic")
def evaluate_pad_to_static(ctx: EvalContext, x: Array) -> Value:
    """Return `x` padded to its bounds, and then the actual size of each dimension."""
    bounds = get_result_types(ctx.op)[0].shape
    sizes = _check_sizes(ctx, x.shape, bounds)
    return _resize_array(ctx.xp, x, bounds), *(ctx.xp.asarray(size, S32.compute_dtype) for size in sizes)


@dialect.custom_calls.register_handler("SliceToDynamic")
def evaluate_slice_to_dynamic(ctx: EvalContext, x: Array, *sizes: Array) -> Array:
    """Return the leading part of `x` whose shape `sizes` give."""
    return _resize_array(ctx.xp, x, _check_sizes(ctx, tuple(map(ctx.to_python, sizes)), x.shape))


def refine_bounded_op(op: Op, operands: Sequence[Array]) -> tuple[Op, Sequence[Array]]:
    """Return the static instruction and operands equivalent to `op`, whose result has bounded sizes, on `operands`.

    If a static dimension is combined with a dynamic one of that bound, XLA uses the dynamic size for both.
    """
    if not isinstance(op.type, TensorType):
        return op, operands
    shape = list(get_bounds(op))
    if has_trait(op, Trait.ELEMENTWISE) and any(x.ndim for x in operands):
        common = tuple(slice(min(sizes)) for sizes in zip(*(x.shape for x in operands if x.ndim)))
        return op, [x[common] if x.ndim else x for x in operands]
    if op.kind == "slice":
        starts, limits = (tuple(map(min, op.attrs[name], operands[0].shape)) for name in ("starts", "limits"))
        return replace(op, attrs={**op.attrs, "starts": starts, "limits": limits}), operands
    if op.kind == "broadcast":
        for axis, size in zip(op.attrs["dimensions"], operands[0].shape):
            shape[axis] = size
    elif op.kind == "reshape" and op.shape.count(DYNAMIC) == 1:
        shape[op.shape.index(DYNAMIC)] = operands[0].size // max(-op.tensor.size, 1)
    elif op.kind != "iota":
        return op, operands
    return replace(op, type=op.tensor.with_shape(shape)), operands
