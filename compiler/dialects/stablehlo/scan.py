"""Scans: a function applied along one dimension, which carries values from each slice to the next."""

from collections.abc import Callable

from passlens.compiler.ir import Op, Region, TensorType, TupleType, Type
from passlens.compiler.ir.types import iter_leaves, pack_types
from passlens.compiler.ops import Array, Attr, Dialect, EvalContext, Trait, Value
from passlens.compiler.ops.combiners import (
    MAX_SEQUENTIAL_LENGTH,
    Arrays,
    compute_prefix_scan,
    get_returned_names,
    pack_values,
)
from passlens.compiler.ops.constraints import require, require_dimensions, require_param_types, require_same_type
from passlens.compiler.ops.op_queries import has_trait

dialect = Dialect()


@dialect.define_op(
    "scan",
    "chlo.scan",
    attrs=[
        Attr("dimension", "int", hlo="dimensions{}"),
        Attr("num_carries", "int", mlir=None),
        Attr("is_reverse", "bool", False),
        Attr("is_associative", "bool", None),
        Attr("scan_dim_size", "int", None, hlo=None),
    ],
    regions=("to_apply",),
    traits=Trait.EXACT,
)
def _infer_scan_type(op: Op, first: TensorType, *rest: TensorType) -> Type:
    """The body maps a slice of each input and the carries to a slice of each output and the new carries."""
    operands, axis, carry_count = (first, *rest), op.attrs["dimension"], op.attrs["num_carries"]
    body_types = [type for type in iter_leaves(op.regions[0].type) if isinstance(type, TensorType)]
    require(0 <= carry_count <= min(len(body_types), len(operands) - 1), f"num_carries {carry_count} is out of range")
    inputs, inits = operands[: len(operands) - carry_count], operands[len(operands) - carry_count :]
    for x in inputs:
        require_dimensions([axis], x.rank)
        require(x.shape[axis] == first.shape[axis], f"{first} and {x} differ in dimension {axis}")
    require_param_types(
        op.regions[0], [*(x.with_shape(x.shape[:axis] + x.shape[axis + 1 :]) for x in inputs), *inits], "body"
    )
    outputs = body_types[: len(body_types) - carry_count]
    require_same_type(TupleType(tuple(body_types[len(outputs) :])), TupleType(inits), "carries and their init values")
    require(all(axis <= y.rank for y in outputs), f"an output has no dimension {axis}")
    results = [*(y.with_shape((*y.shape[:axis], first.shape[axis], *y.shape[axis:])) for y in outputs), *inits]
    return TupleType(tuple(results)) if isinstance(op.type, TupleType) else pack_types(results)


dialect.mlir_definitions.add_entry(_infer_scan_type, "mhlo.scan")


def _is_prefix_scan(body: Region, carry_count: int) -> bool:
    """Return whether the outputs of `body` equal its carries, and it is elementwise and so can be vectorized."""
    results = get_returned_names(body)
    return (
        results[:carry_count] == results[carry_count:]
        and [param.type for param in body.params[:carry_count]] == [param.type for param in body.params[carry_count:]]
        and all(has_trait(op, Trait.ELEMENTWISE) or op.kind in ("constant", "tuple") for op in body.ops)
    )


def _scan_sequentially(
    ctx: EvalContext, step: Callable[..., Arrays], rows: Arrays, carries: Arrays
) -> tuple[Arrays, Arrays]:
    count, axis = len([*iter_leaves(ctx.op.type)]) - len(carries), ctx.attrs["dimension"]
    outputs = [
        ctx.xp.moveaxis(ctx.xp.empty(type.shape, ctx.get_compute_dtype(type.dtype)), axis, 0)
        for type in [*iter_leaves(ctx.op.type)][:count]
        if isinstance(type, TensorType)
    ]
    for index in range(len(rows[0])):
        ctx.evaluator.count_iteration(ctx)
        results = step(*(x[index] for x in rows), *carries)
        carries = results[count:]
        for output, result in zip(outputs, results):
            output[index] = result
    return outputs, carries


@_infer_scan_type.define_eval
def _evaluate_scan(ctx: EvalContext, *operands: Array) -> Value:
    xp, axis, carry_count = ctx.xp, ctx.attrs["dimension"], ctx.attrs["num_carries"]
    order, count = slice(None, None, -1 if ctx.attrs["is_reverse"] else 1), len(operands) - carry_count
    rows, inits = [xp.moveaxis(x, axis, 0)[order] for x in operands[:count]], operands[count:]

    def run_body(*values: Array) -> Arrays:
        result = ctx.run_region(0, *values)
        return result if isinstance(result, tuple) else (result,)

    outputs: Arrays
    carries: Arrays
    if (
        ctx.attrs["is_associative"]
        and len(rows[0]) > MAX_SEQUENTIAL_LENGTH
        and _is_prefix_scan(ctx.op.regions[0], carry_count)
    ):
        padded = [xp.concatenate([init[None], x]) for init, x in zip(inits, rows)]
        totals = compute_prefix_scan(xp, lambda earlier, later: run_body(*later, *earlier)[:carry_count], padded)
        outputs, carries = [x[1:] for x in totals], [x[-1] for x in totals]
    else:
        outputs, carries = _scan_sequentially(ctx, run_body, rows, inits)
    results = [*(xp.moveaxis(x[order], 0, axis) for x in outputs), *carries]
    return tuple(results) if isinstance(ctx.op.type, TupleType) else pack_values(results)
