"""Triton's operations on values in registers: shapes, elementwise functions, reductions, scans and dots."""

import re
from collections.abc import Sequence
from dataclasses import replace

from passlens.compiler.dialects.hlo.dot_precision import truncate_mantissa
from passlens.compiler.dialects.mlir import arith
from passlens.compiler.dialects.mlir.view_shapes import GENERAL
from passlens.compiler.errors import CannotExecute, ProgramFault
from passlens.compiler.ir.dtypes import F32
from passlens.compiler.ops import Array, Attr, Dialect, EvalContext, Trait, Value
from passlens.compiler.ops.combiners import pack_values, unpack_value
from passlens.compiler.ops.numerics import TF32_MANTISSA, convert_to_type

from .instances import append_axes, declare_ignored_attrs, define_ops, get_instances, get_word, reshape_tile
from .types import PointerDType, get_pointee

dialect = Dialect()

ROUNDED = Trait.ANY_TYPES | Trait.DYNAMIC
_ELEMENTWISE = ROUNDED | Trait.ELEMENTWISE
_AXIS = Attr("axis", "int")
_GRID_AXES = ("x", "y", "z")
_ARITH = arith.dialect.definitions
DOT_ATTRS = declare_ignored_attrs("inputPrecision maxNumImpreciseAcc")


@define_ops(dialect, "tt.get_program_id")
def _evaluate_program_id(ctx: EvalContext) -> Array:
    ids = get_instances(ctx).program_ids[:, _GRID_AXES.index(get_word(ctx, 0, _GRID_AXES))]
    return ids.reshape(()) if ids.size == 1 else ids


@define_ops(dialect, "tt.get_num_programs")
def _evaluate_num_programs(ctx: EvalContext) -> Array:
    return ctx.xp.asarray(get_instances(ctx).grid[_GRID_AXES.index(get_word(ctx, 0, _GRID_AXES))], "i4")


@define_ops(dialect, "tt.make_range", attrs=[Attr("start", "int"), Attr("end", "int")])
def _evaluate_make_range(ctx: EvalContext) -> Array:
    return ctx.xp.arange(ctx.shape[0], dtype="i4")[None] + ctx.attrs["start"]


@define_ops(dialect, "tt.splat", "tt.broadcast")
def evaluate_broadcast(ctx: EvalContext, x: Array) -> Array:
    """Return the scalar or tensor `x` repeated to the result's shape."""
    x = append_axes(x, 1 + len(ctx.shape))
    return ctx.xp.broadcast_to(x, (len(x), *ctx.shape))


@define_ops(dialect, "tt.expand_dims", attrs=[_AXIS])
@define_ops(dialect, "tt.reshape", attrs=declare_ignored_attrs("allow_reorder efficient_layout"))
@define_ops(dialect, "tt.unsplat", "ttg.memdesc_reshape", "ttg.convert_layout")
def _evaluate_reshape(ctx: EvalContext, x: Array) -> Array:
    return reshape_tile(x, ctx.shape) if ctx.shape or len(x) > 1 else x.reshape(())


@define_ops(dialect, "tt.trans", "ttg.memdesc_trans", attrs=[Attr("order", "ints")])
def _evaluate_trans(ctx: EvalContext, x: Array) -> Array:
    return x.transpose(0, *(axis + 1 for axis in ctx.attrs["order"]))


@define_ops(dialect, "tt.join")
def _evaluate_join(ctx: EvalContext, x: Array, y: Array) -> Array:
    return reshape_tile(ctx.xp.stack(ctx.xp.broadcast_arrays(*ctx.xp.atleast_1d(x, y)), -1), ctx.shape)


@define_ops(dialect, "tt.split")
def _evaluate_split(ctx: EvalContext, x: Array) -> Value:
    return x[..., 0], x[..., 1]


@define_ops(dialect, "tt.cat")
def _evaluate_cat(ctx: EvalContext, x: Array, y: Array) -> Array:
    return ctx.xp.concatenate(ctx.xp.broadcast_arrays(x, y), 1)


@define_ops(dialect, "tt.gather", attrs=[_AXIS, *declare_ignored_attrs("efficient_layout")])
def _evaluate_gather(ctx: EvalContext, source: Array, indices: Array) -> Array:
    """An index out of bounds is undefined, and wraps here."""
    axis = ctx.attrs["axis"] + 1
    return ctx.xp.take_along_axis(source, indices % source.shape[axis], axis)


@define_ops(dialect, "tt.histogram")
def _evaluate_histogram(ctx: EvalContext, x: Array, mask: Array | None = None) -> Array:
    matches = x[..., None] == ctx.xp.arange(ctx.shape[0])
    return (matches if mask is None else matches & mask[..., None]).sum(1, dtype="i4")


@define_ops(dialect, "tt.addptr")
def _evaluate_addptr(ctx: EvalContext, pointers: Array, offsets: Array) -> Array:
    return ctx.xp.asarray(pointers + offsets)


def _apply_arith_rule(ctx: EvalContext, kind: str, operands: Sequence[Array]) -> Value:
    definition = _ARITH.get(kind)
    if definition is None or definition.evaluate is None:
        raise CannotExecute(f"Passlens does not know the function that {ctx.op.name} calls, {kind}")
    return definition.evaluate(replace(ctx, op=replace(ctx.op, kind=kind)), *operands)


@define_ops(dialect, "tt.bitcast")
def _evaluate_bitcast(ctx: EvalContext, x: Array) -> Value:
    source = ctx.get_operand(0).dtype
    if get_pointee(source).storage.itemsize != get_pointee(ctx.dtype).storage.itemsize:
        raise CannotExecute(f"{ctx.op.name} changes the element size, from {source.mlir} to {ctx.dtype.mlir}")
    return x if isinstance(source, PointerDType) else _apply_arith_rule(ctx, "arith.bitcast", [x])


@define_ops(dialect, "tt.fp_to_fp", attrs=declare_ignored_attrs("rounding"), traits=_ELEMENTWISE | Trait.EXACT)
def _evaluate_fp_to_fp(ctx: EvalContext, x: Array) -> Array:
    return convert_to_type(ctx, x, ctx.dtype)


@define_ops(dialect, "tt.precise_divf", "tt.approx_divf", traits=_ELEMENTWISE)
def _evaluate_divide(ctx: EvalContext, x: Array, y: Array) -> Array:
    return x / y


@define_ops(dialect, "tt.precise_sqrt", traits=_ELEMENTWISE)
def _evaluate_sqrt(ctx: EvalContext, x: Array) -> Array:
    return ctx.xp.sqrt(x)


@define_ops(dialect, "tt.mulhiui", traits=_ELEMENTWISE)
def _evaluate_mulhiui(ctx: EvalContext, x: Array, y: Array) -> Array:
    return _apply_arith_rule(ctx, "arith.mului_extended", [x, y])[1]


@define_ops(dialect, "tt.clampf", attrs=declare_ignored_attrs("propagateNan"), traits=_ELEMENTWISE | Trait.EXACT)
def _evaluate_clamp(ctx: EvalContext, x: Array, low: Array, high: Array) -> Array:
    xp = ctx.xp
    maximum, minimum = (xp.maximum, xp.minimum) if ctx.attrs["propagateNan"] == "all" else (xp.fmax, xp.fmin)
    return minimum(maximum(x, low), high)


_LIBDEVICE_SYMBOL = re.compile(r"__nv_(?:fast_)?(erf|isinf|\w+?)[fd]?(?:_rn)?")
_LIBDEVICE_KINDS = {
    "pow": "math.powf",
    "powi": "math.fpowi",
    "fabs": "math.absf",
    "finite": "math.isfinite",
    "rint": "math.roundeven",
    "nearbyint": "math.roundeven",
    "fmod": "arith.remf",
    "fdivide": "arith.divf",
    "fdiv": "arith.divf",
    "fsqrt": "math.sqrt",
    "round": "math.round",
}


@define_ops(
    dialect,
    "tt.extern_elementwise",
    attrs=[Attr("symbol", "string"), *declare_ignored_attrs("libname libpath pure")],
    traits=_ELEMENTWISE,
)
def _evaluate_extern(ctx: EvalContext, *operands: Array) -> Value:
    match = _LIBDEVICE_SYMBOL.fullmatch(ctx.attrs["symbol"])
    kind = _LIBDEVICE_KINDS.get(match[1], f"math.{match[1]}") if match else ""
    if kind not in _ARITH:
        raise CannotExecute(f"Passlens does not know the function '{ctx.attrs['symbol']}' ({ctx.op.name})")
    return _apply_arith_rule(ctx, kind, operands)


@define_ops(
    dialect,
    "tt.elementwise_inline_asm",
    attrs=declare_ignored_attrs("constraints packed_element pure"),
    traits=_ELEMENTWISE,
)
def _evaluate_inline_asm(ctx: EvalContext, *operands: Array) -> Array:
    """Only the rounding to TF32 is known, which Triton's passes emit themselves."""
    get_word(ctx, 0, ['"cvt.rna.tf32.f32 $0, $1;"'])
    return operands[0] if ctx.is_float64 else truncate_mantissa(operands[0], TF32_MANTISSA, rounds_away=True)


def _move_axis_first(ctx: EvalContext, operands: Sequence[Array]) -> list[Array]:
    """Also move the instance axis last, where it lines up with the scalars that a combiner captures."""
    return [
        ctx.xp.moveaxis(x, (ctx.attrs["axis"] + 1, 0), (0, -1))
        for x in map(get_instances(ctx).broadcast_value, operands)
    ]


def _combine_elements(ctx: EvalContext, left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
    results = unpack_value(ctx.run_region(0, *left, *right), len(left))
    return [ctx.xp.broadcast_to(x, left[0].shape) for x in results]


@define_ops(dialect, "tt.reduce", attrs=[_AXIS], regions=("combiner",))
def _evaluate_reduce(ctx: EvalContext, *operands: Array) -> Value:
    """Combine neighbors in a tree, since every size is a power of two."""
    arrays = _move_axis_first(ctx, operands)
    if len(arrays[0]).bit_count() != 1:
        raise ProgramFault(f"{ctx.op.name} reduces {len(arrays[0])} elements, which is not a power of two")
    while len(arrays[0]) > 1:
        arrays = _combine_elements(ctx, [x[0::2] for x in arrays], [x[1::2] for x in arrays])
    return pack_values([ctx.xp.moveaxis(x[0], -1, 0) for x in arrays])


@define_ops(dialect, "tt.scan", attrs=[_AXIS, Attr("reverse", "bool", False)], regions=("combiner",))
def _evaluate_scan(ctx: EvalContext, *operands: Array) -> Value:
    order = slice(None, None, -1 if ctx.attrs["reverse"] else 1)
    arrays, distance = [x[order] for x in _move_axis_first(ctx, operands)], 1
    while distance < len(arrays[0]):
        combined = _combine_elements(ctx, [x[:-distance] for x in arrays], [x[distance:] for x in arrays])
        arrays, distance = [ctx.xp.concatenate([x[:distance], y]) for x, y in zip(arrays, combined)], 2 * distance
    return pack_values([ctx.xp.moveaxis(x[order], (0, -1), (ctx.attrs["axis"] + 1, 0)) for x in arrays])


def multiply_tiles(ctx: EvalContext, lhs: Array, rhs: Array) -> Array:
    """Return the matrix product of `lhs` and `rhs`, read in the `inputPrecision` of the dot in `ctx`."""
    if not ctx.dtype.is_inexact:
        return (lhs.astype("f8") @ rhs.astype("f8")).astype("i8")
    is_tf32 = (ctx.attrs["inputPrecision"] or "").partition(" ")[0] in ("tf32", "0")
    if is_tf32 and not ctx.is_float64 and get_pointee(ctx.get_operand(0).dtype) is F32:
        lhs, rhs = (truncate_mantissa(x, TF32_MANTISSA) for x in (lhs, rhs))
    return lhs @ rhs


@define_ops(dialect, "tt.dot", attrs=DOT_ATTRS, traits=ROUNDED)
def _evaluate_dot(ctx: EvalContext, lhs: Array, rhs: Array, accumulator: Array) -> Array:
    return multiply_tiles(ctx, lhs, rhs) + accumulator


@define_ops(dialect, "tt.call", attrs=[Attr("callee", "symbol")], traits=GENERAL | Trait.EFFECTS)
def _evaluate_call(ctx: EvalContext, *operands: Value) -> Value:
    """Legalization replaces every call that can be executed."""
    raise CannotExecute(f"{ctx.op.name} calls @{ctx.attrs['callee']}, which is recursive or has no body")
