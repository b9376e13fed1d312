"""Older operations of StableHLO and MHLO, each of which is a special case of a newer one."""

import re
from dataclasses import replace
from typing import Any

from passlens.compiler.dialects.hlo import dynamic_indexing, sorting
from passlens.compiler.dialects.hlo.dot import PRECISION, get_accumulator_dtype, infer_dot_shape
from passlens.compiler.ir import Op, TensorType, Type
from passlens.compiler.ops import Array, Attr, Dialect, EvalContext, Trait
from passlens.compiler.ops.constraints import require, take_at

from . import chlo_special
from .dynamic_shapes import evaluate_as

dialect = Dialect()

_EINSUM = re.compile(r"([a-zA-Z]*),([a-zA-Z]*)->([a-zA-Z]*)")


def _create_dot_attrs(lhs_rank: int) -> dict[str, Any]:
    return {"lhs_batch": (), "rhs_batch": (), "lhs_contracting": (lhs_rank - 1,), "rhs_contracting": (0,)}


@dialect.define_op(
    "stablehlo.dot", attrs=[PRECISION], syntax="{operands}<<, precision = {precision}>> :function", traits=Trait.DYNAMIC
)
def _infer_matrix_product_type(op: Op, lhs: TensorType, rhs: TensorType) -> Type:
    require({lhs.rank, rhs.rank} <= {1, 2}, f"dot takes vectors and matrices, not {lhs} and {rhs}")
    return TensorType(op.dtype, infer_dot_shape(_create_dot_attrs(lhs.rank), lhs.shape, rhs.shape))


_infer_matrix_product_type.define_eval(
    lambda ctx, lhs, rhs: evaluate_as(ctx, "dot", [lhs, rhs], **_create_dot_attrs(lhs.ndim))
)


@dialect.define_op(
    "stablehlo.broadcast",
    attrs=[Attr("sizes", "ints", mlir="broadcast_sizes")],
    syntax="{operands}, sizes = {sizes} :function",
    traits=Trait.MOVES | Trait.DYNAMIC,
)
def _infer_prepend_dimensions_type(op: Op, x: TensorType) -> Type:
    require(min(op.attrs["sizes"], default=0) >= 0, f"broadcast_sizes {op.attrs['sizes']} cannot be negative")
    return x.with_shape(op.attrs["sizes"] + x.shape)


_infer_prepend_dimensions_type.define_eval(lambda ctx, x: ctx.xp.broadcast_to(x, ctx.attrs["sizes"] + x.shape))


@dialect.define_op(
    "stablehlo.einsum",
    attrs=[Attr("config", "string", mlir="einsum_config")],
    syntax="{operands}, config = {config} :function",
)
def _infer_einsum_type(op: Op, lhs: TensorType, rhs: TensorType) -> Type:
    match = _EINSUM.fullmatch(config := op.attrs["config"])
    require(
        match and (len(match[1]), len(match[2])) == (lhs.rank, rhs.rank), f"'{config}' does not match {lhs} and {rhs}"
    )
    assert match is not None
    letters, sizes = match[1] + match[2], lhs.shape + rhs.shape
    require(
        take_at(sizes, map(letters.index, letters)) == sizes, f"'{config}' gives a label two sizes in {lhs} and {rhs}"
    )
    require(len(set(match[3]) & set(letters)) == len(match[3]), f"'{config}' has a repeated or unknown output label")
    return TensorType(op.dtype, take_at(sizes, map(letters.index, match[3])))


@_infer_einsum_type.define_eval
def _evaluate_einsum(ctx: EvalContext, lhs: Array, rhs: Array) -> Array:
    common = get_accumulator_dtype(lhs.dtype, rhs.dtype, ctx.get_compute_dtype(ctx.dtype))
    return ctx.xp.einsum(ctx.attrs["config"], lhs.astype(common), rhs.astype(common), optimize=True)


@dialect.define_op(
    "stablehlo.unary_einsum",
    attrs=[Attr("config", "string", mlir="einsum_config")],
    syntax="{operands}, config = {config} :function",
)
def _infer_unary_einsum_type(op: Op, x: TensorType) -> Type:
    return _infer_einsum_type.infer(replace(op, attrs={"config": "," + op.attrs["config"]}), x.with_shape(()), x)


_infer_unary_einsum_type.define_eval(lambda ctx, x: ctx.xp.einsum(ctx.attrs["config"], x))


@dialect.define_op(
    "stablehlo.torch_index_select", attrs=[Attr("dim", "int"), Attr("batch_dims", "int")], traits=Trait.MOVES
)
def _infer_index_select_type(op: Op, x: TensorType, index: TensorType) -> Type:
    axis, batch = op.attrs.values()
    is_valid = 0 <= batch <= axis < x.rank and x.shape[:batch] == index.shape[:batch]
    require(is_valid and index.dtype.is_integer and x.shape[axis], f"{index} cannot select from {x}")
    return x.with_shape(x.shape[:axis] + index.shape[batch:] + x.shape[axis + 1 :])


@_infer_index_select_type.define_eval
def _evaluate_index_select(ctx: EvalContext, x: Array, index: Array) -> Array:
    axis, batch = ctx.attrs.values()
    count, batch_dims = index.ndim - batch, tuple(range(batch))
    return evaluate_as(
        ctx,
        "gather",
        [x, index],
        window_dims=(*range(batch, axis), *range(axis + count, len(ctx.shape))),
        collapsed=(axis,),
        operand_batching=batch_dims,
        index_batching=batch_dims,
        index_map=(axis,),
        index_vector_dim=index.ndim,
        slice_sizes=tuple(min(size, 1) if d < batch or d == axis else size for d, size in enumerate(x.shape)),
    )


_ALIASED = Dialect(dynamic_indexing.dialect, sorting.dialect, chlo_special.dialect).definitions
for _kind in ("dynamic-slice", "dynamic-update-slice", "topk"):
    dialect.mlir_definitions.add_entry(_ALIASED[_kind], f"mhlo.{_kind}")
for _kind in ("erf", "asin", "acos", "asinh", "acosh", "atanh", "sinh", "cosh", "mulhi"):
    dialect.mlir_definitions.add_entry(_ALIASED[_kind], f"mhlo.{_kind}")
