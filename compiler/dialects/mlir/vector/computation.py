"""The `vector` operations that compute or print."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

from passlens.compiler.dialects.mlir.affine_maps import parse_affine_maps
from passlens.compiler.dialects.mlir.op_builders import define_equivalent, define_rule, evaluate_as
from passlens.compiler.dialects.mlir.print_ops import print_number
from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import ScalarType
from passlens.compiler.ops import Array, Dialect, EvalContext, Trait, Value

dialect = Dialect()

PUNCTUATION = {"newline": "\n", "comma": ", ", "open": "( ", "close": " )", "no_punctuation": ""}

define_equivalent(dialect, "vector.fma", "math.fma")


def _round_result(ctx: EvalContext, x: Array) -> Array:
    return ctx.evaluator.round_value(x, ScalarType(ctx.dtype))


def _combine_values(ctx: EvalContext, kind: str, x: Array, y: Array) -> Array:
    if kind in ("add", "mul", "and", "or", "xor"):
        kind += "f" if ctx.dtype.is_inexact else "i"
    return _round_result(ctx, evaluate_as(f"arith.{kind}", ctx, x, y))


def reduce_axes(ctx: EvalContext, kind: str, x: Array, axes: Sequence[int], *initial: Array) -> Array:
    """Combine `initial`, if given, with the elements of `x` along `axes` in order, by the combining `kind`."""
    x = ctx.xp.moveaxis(x, list(axes), list(range(len(axes))))
    rows = x.reshape(math.prod(x.shape[: len(axes)]), *x.shape[len(axes) :])
    return reduce(lambda total, row: _combine_values(ctx, kind, total, row), [*initial, *rows])


@define_rule(dialect, "vector.reduction", "kind fastmath", traits=0)
def _reduce_vector(ctx: EvalContext, x: Array, *initial: Array) -> Array:
    return reduce_axes(ctx, ctx.attrs["kind"], x, [0], *initial)


@define_rule(dialect, "vector.multi_reduction", "kind position", traits=0)
def _reduce_dimensions(ctx: EvalContext, x: Array, initial: Array) -> Array:
    return reduce_axes(ctx, ctx.attrs["kind"], x, ctx.attrs["position"], initial)


@define_rule(dialect, "vector.outerproduct", "kind", traits=0)
def _compute_outer_product(ctx: EvalContext, x: Array, y: Array, *initial: Array) -> Array:
    x, kind = x[:, None] if y.ndim else x, ctx.attrs["kind"] or "add"
    if initial and kind == "add" and ctx.dtype.is_inexact:
        return evaluate_as("math.fma", ctx, x, y, *initial)
    product = _combine_values(ctx, "mul", x, y)
    return _combine_values(ctx, kind, initial[0], product) if initial else product


@define_rule(dialect, "vector.contract", "kind indexing_maps iterator_types", traits=0)
def _contract_vectors(ctx: EvalContext, x: Array, y: Array, initial: Array) -> Array:
    maps = parse_affine_maps(ctx.attrs["indexing_maps"])
    x_axes, y_axes, result_axes = (indexing_map(range(maps[0].arity)) for indexing_map in maps)
    reduced = sorted({*x_axes, *y_axes} - {*result_axes})
    order = [*reduced, *result_axes]

    def align_operand(operand: Array, axes: list[int]) -> Array:
        axes = axes + [axis for axis in order if axis not in axes]
        operand = operand.reshape(operand.shape + (1,) * (len(axes) - operand.ndim))
        return operand.transpose([axes.index(axis) for axis in order]).astype(initial.dtype)

    if ctx.get_operand(0).dtype.kind == "bool" and ctx.dtype.kind != "bool":
        raise CannotExecute(f"{ctx.op.name} promotes i1 operands")
    products = _combine_values(ctx, "mul", align_operand(x, x_axes), align_operand(y, y_axes))
    return reduce_axes(ctx, ctx.attrs["kind"] or "add", products, range(len(reduced)), initial)


def _print_nested(ctx: EvalContext, x: Any) -> None:
    if not x.ndim:
        print_number(ctx, x)
        return
    for index, row in enumerate(x):
        ctx.evaluator.transcript.printed.append(PUNCTUATION["comma" if index else "open"])
        _print_nested(ctx, row)
    ctx.evaluator.transcript.printed.append(PUNCTUATION["close"])


@define_rule(dialect, "vector.print", "kind string", traits=Trait.EXACT | Trait.EFFECTS | Trait.PRINTS)
def _print_vector(ctx: EvalContext, *operands: Array) -> Value:
    for x in operands:
        _print_nested(ctx, x if isinstance(ctx.get_operand(0).type, ScalarType) else ctx.xp.atleast_1d(x))
    text = ctx.attrs["string"]
    ctx.evaluator.transcript.printed.append(PUNCTUATION[ctx.attrs["kind"] or "newline"] if text is None else text)
    return ()
