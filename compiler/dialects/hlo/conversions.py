"""Operations that change an element's type or precision, or reinterpret its bits."""

from collections.abc import Sequence

import numpy as np

from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import DType, Op, TensorType, Type
from passlens.compiler.ops import Array, Attr, Dialect, EvalContext, Trait
from passlens.compiler.ops.chunking import in_chunks, map_chunks, override_elements
from passlens.compiler.ops.constraints import invert_permutation, require, take_at
from passlens.compiler.ops.indexing import (
    ElementContext,
    IndexingMap,
    Relinearization,
    delinearize_coordinates,
    linearize_coordinates,
    map_dimensions,
)
from passlens.compiler.ops.numerics import (
    convert_to_type,
    from_bits,
    get_unsigned_dtype,
    round_mantissa,
    round_to_type,
    to_bits,
)
from passlens.compiler.ops.unspecified_behavior import OUT_OF_RANGE_CONVERSION

from .elementwise import POINTWISE, make_complex

dialect = Dialect()


@dialect.define_op(
    "convert", syntax="{operands} :same", traits=POINTWISE | Trait.EXACT, unspecified=OUT_OF_RANGE_CONVERSION
)
def _infer_convert_type(op: Op, x: TensorType) -> Type:
    return x.with_dtype(op.dtype)


@_infer_convert_type.define_eval
def _evaluate_convert(ctx: EvalContext, x: Array) -> Array:
    if x.dtype.kind == "f" and ctx.dtype.is_integer:
        return map_chunks(lambda chunk: convert_to_type(ctx, chunk, ctx.dtype), x)
    return convert_to_type(ctx, x, ctx.dtype)


@dialect.define_op(
    "reduce-precision",
    attrs=[Attr("exponent_bits", "int"), Attr("mantissa_bits", "int")],
    traits=POINTWISE | Trait.ROUNDS,
)
def _infer_reduce_precision_type(op: Op, x: TensorType) -> Type:
    require(x.dtype.kind == "float", f"reduce-precision does not take {x.dtype.name}")
    exponent, mantissa = op.attrs.values()
    require(exponent > 0 <= mantissa, f"exponent_bits {exponent} must be positive, and mantissa_bits {mantissa} >= 0")
    return x


@_infer_reduce_precision_type.define_eval
@in_chunks
def _evaluate_reduce_precision(ctx: EvalContext, x: Array) -> Array:
    if ctx.is_float64:
        return x
    xp, exponent_bits = ctx.xp, ctx.attrs["exponent_bits"]
    x = round_mantissa(ctx.device, x, ctx.attrs["mantissa_bits"])
    if not ctx.attrs["mantissa_bits"]:
        x = xp.where(x != x, np.inf, x)  # with no mantissa bits, NaN encodes as infinity
    if exponent_bits >= np.finfo(x.dtype).nexp:
        return x
    bias = (1 << exponent_bits - 1) - 1
    magnitude = abs(x)
    return override_elements(xp, x * (magnitude >= 2.0 ** (1 - bias)), magnitude >= 2.0 ** (bias + 1), x * np.inf)


def reinterpret_bits(ctx: EvalContext, x: Array, source: DType, target: DType) -> Array:
    """Reinterpret `x` from `source` to `target`, little-endian, resizing the last axis if their widths differ."""
    xp, device = ctx.xp, ctx.device
    leading_shape = x.shape[:-1]
    if source.kind == "complex":
        x = xp.stack([x.real, x.imag], -1).reshape(*leading_shape, x.shape[-1] * 2)
    from_dtype, to_dtype = source.component, target.component
    bits = to_bits(device, x, from_dtype)
    if from_dtype.bits != to_dtype.bits and min(from_dtype.bits, to_dtype.bits) % 8 == 0 and bits.size:
        bits = xp.ascontiguousarray(bits).view(get_unsigned_dtype(to_dtype.bits))
    elif from_dtype.bits > to_dtype.bits:
        shifts = xp.arange(0, from_dtype.bits, to_dtype.bits, dtype=bits.dtype)
        bits = (bits[..., None] >> shifts & (1 << to_dtype.bits) - 1).reshape(
            *leading_shape, bits.shape[-1] * shifts.size
        )
    elif from_dtype.bits < to_dtype.bits:
        shifts = xp.arange(0, to_dtype.bits, from_dtype.bits, dtype=get_unsigned_dtype(to_dtype.bits))
        groups = bits.reshape(*leading_shape, bits.shape[-1] // shifts.size, shifts.size)
        bits = (groups.astype(shifts.dtype) << shifts).sum(-1)
    result = from_bits(device, bits, to_dtype)
    if target.kind == "complex":
        result = make_complex(ctx, result[..., 0::2], result[..., 1::2])
    return round_to_type(device, result, target, ctx.is_float64)


@dialect.define_op("bitcast-convert", syntax="{operands} :function", traits=POINTWISE | Trait.EXACT)
def _infer_bitcast_convert_type(op: Op, x: TensorType) -> Type:
    source_bits, target_bits = x.dtype.bits, op.dtype.bits
    ratio, remainder = divmod(max(source_bits, target_bits), min(source_bits, target_bits))
    require(not remainder, f"neither of the widths {source_bits} and {target_bits} divides the other")
    if source_bits >= target_bits:
        return TensorType(op.dtype, x.shape if source_bits == target_bits else (*x.shape, ratio))
    require(x.shape[-1:] == (ratio,), f"the last dimension of {x} must be {ratio}")
    return TensorType(op.dtype, x.shape[:-1])


@_infer_bitcast_convert_type.define_indexing
def _map_bitcast_convert_indices(op: Op, operands: Sequence[Op]) -> Sequence[IndexingMap]:
    return [map_dimensions(d if d < len(op.shape) else None for d in range(len(operands[0].shape)))]


@_infer_bitcast_convert_type.define_eval
def _evaluate_bitcast_convert(ctx: EvalContext, x: Array) -> Array:
    source, target = ctx.get_operand(0).dtype, ctx.dtype
    result = reinterpret_bits(ctx, x if source.bits < target.bits else x[..., None], source, target)
    return result if source.bits > target.bits else result[..., 0]


def get_major_to_minor(op: Op) -> tuple[int, ...]:
    """Return the dimensions of `op` from major to minor in its layout; raise CannotExecute for a tiled layout."""
    if not isinstance(op.layout, str):
        return tuple(range(len(op.shape)))
    order, _, rest = op.layout.partition(":")
    if "T(" in rest:
        raise CannotExecute(f"{op.name} has a tiled layout")
    return tuple(int(d) for d in reversed(order.split(",")) if d.strip())


@dialect.define_op("bitcast", "mhlo.bitcast", syntax="{operands} :function", traits=Trait.MOVES | Trait.LAYOUTS)
def _infer_bitcast_type(op: Op, x: TensorType) -> Type:
    require(x.size * x.dtype.bits == op.tensor.size * op.dtype.bits, f"{x} and {op.type} differ in size")
    return op.type


@_infer_bitcast_type.define_indexing
def _map_bitcast_indices(op: Op, operands: Sequence[Op]) -> Sequence[IndexingMap] | None:
    if operands[0].dtype.bits != op.dtype.bits:
        return None
    return [Relinearization(get_major_to_minor(op), get_major_to_minor(operands[0]))]


@_infer_bitcast_type.define_elements
def _evaluate_bitcast_elements(ctx: ElementContext) -> Array:
    """Between element types, each result element is a part of the operand's bytes in memory order."""
    op, (operand,) = ctx.op, ctx.operands
    if operand.dtype is op.dtype:
        return None
    order, operand_order = get_major_to_minor(op), get_major_to_minor(operand)
    linear = linearize_coordinates(take_at(ctx.index.coordinates, order), take_at(op.shape, order))
    source_count, result_count = (
        max(op.dtype.bits // operand.dtype.bits, 1),
        max(operand.dtype.bits // op.dtype.bits, 1),
    )
    sources = np.add.outer(
        np.arange(source_count), np.broadcast_to(linear, ctx.index.shape) // result_count * source_count
    )
    coordinates = delinearize_coordinates(sources, take_at(operand.shape, operand_order))
    elements = ctx.read_operand(0, ctx.index.with_coordinates(take_at(coordinates, invert_permutation(operand_order))))
    rows = np.moveaxis(np.broadcast_to(elements, sources.shape), 0, -1)
    site = EvalContext(op, op.attrs, np, ctx.evaluator, {}, {})
    positions = np.broadcast_to(linear % result_count, ctx.index.shape)[..., None]
    return np.take_along_axis(reinterpret_bits(site, rows, operand.dtype, op.dtype), positions, -1)[..., 0]


@_infer_bitcast_type.define_eval
def _evaluate_bitcast(ctx: EvalContext, x: Array) -> Array:
    operand, order = ctx.get_operand(0), get_major_to_minor(ctx.op)
    x = x.transpose(get_major_to_minor(operand))
    if operand.dtype is not ctx.dtype:
        x = reinterpret_bits(ctx, x.reshape(-1), operand.dtype, ctx.dtype)
    return x.reshape(take_at(ctx.shape, order)).transpose(invert_permutation(order))
