"""Atomic read-modify-write, and its combiner kinds, which `affine.parallel` reductions share."""

from dataclasses import replace

import numpy as np

from passlens.compiler.dialects.mlir.per_thread import run_per_thread
from passlens.compiler.ir import MemRefType, Op, Type
from passlens.compiler.ops import DEFINITIONS, Array, Attr, Dialect, EvalContext
from passlens.compiler.ops.constraints import require_same_type
from passlens.compiler.ops.numerics import round_to_type

from . import memref
from .memref import EFFECTFUL

dialect = Dialect()

ATOMIC_KINDS = (
    *("addf", "addi", "assign", "maximumf", "maxs", "maxu", "minimumf", "mins", "minu"),
    *("mulf", "muli", "ori", "andi", "maxnumf", "minnumf", "xori", "maxf", "minf"),
)


def apply_combiner(ctx: EvalContext, kind: str, type: Type, a: Array, b: Array) -> Array:
    """Combine `a` and `b`, of type `type`, with the `arith` operation or atomic update named `kind`."""
    if kind == "assign":
        return b
    rule = DEFINITIONS[f"arith.{kind}{'i' * (kind[3:] in ('s', 'u'))}"].evaluate
    assert rule is not None
    inner = replace(ctx, op=Op(ctx.op.name, kind, type))
    return round_to_type(ctx.device, rule(inner, a, b), inner.dtype, ctx.is_float64)


def get_identity(ctx: EvalContext, kind: str, type: Type) -> Array:
    """Return the identity element of the combiner `kind` for the scalar type `type`."""
    dtype = Op("", kind, type).dtype
    low, high = (-np.inf, np.inf) if dtype.is_inexact else dtype.limits
    by_name = {"maxu": 0, "minu": -1, "max": low, "min": high, "mul": 1, "and": -1}
    return ctx.xp.asarray(by_name.get(kind, by_name.get(kind[:3], 0))).astype(ctx.get_compute_dtype(dtype))


@dialect.define_op(
    "memref.atomic_rmw", attrs=[Attr("kind", "enum", mlir=None, choices=ATOMIC_KINDS)], traits=EFFECTFUL, writes=(1,)
)
def _infer_atomic_rmw_type(op: Op, value: Type, x: MemRefType, *indices: Type) -> Type:
    require_same_type(value, memref.infer_load_type.infer(op, x, *indices), "value and buffer elements")
    return value


def _evaluate_atomic_rmw(ctx: EvalContext, value: Array, x: Array, *indices: Array) -> Array:
    load, store = memref.infer_load_type.evaluate, memref.infer_store_type.evaluate
    assert load and store
    old = load(ctx, x, *indices)
    store(ctx, apply_combiner(ctx, ctx.attrs["kind"], ctx.op.type, old, value), x, *indices)
    return old


_infer_atomic_rmw_type.define_eval(run_per_thread(_evaluate_atomic_rmw))
