"""The dot of block-scaled operands, and the custom calls that XLA:GPU has for block scaling."""

import math

from passlens.compiler.ir import Attrs, Op, Shape, TensorType, Type
from passlens.compiler.ops import Array, Dialect, EvalContext, Value
from passlens.compiler.ops.constraints import require
from passlens.compiler.ops.custom_calls import append_scratch, get_result_types, parse_backend_config
from passlens.compiler.ops.definition import HLO_ONLY
from passlens.compiler.ops.numerics import round_to_type

from .dot import DOT_ATTRS, compute_dot, count_dot_flops, infer_dot_shape

dialect = Dialect()

_TILE_ROWS, _TILE_COLUMNS = 128, 4
"""cuDNN reads a matrix of scales in tiles of this shape."""


def apply_block_scales(x: Array, scales: Array) -> Array:
    """Return `x` with each block multiplied by its element of `scales`. A scalar stands for no scaling."""
    if not scales.ndim:
        return x
    blocks = [size for count, total in zip(scales.shape, x.shape, strict=True) for size in (count, total // count)]
    return (x.reshape(blocks) * scales.reshape([size for count in scales.shape for size in (count, 1)])).reshape(
        x.shape
    )


def infer_scaled_dot_shape(attrs: Attrs, *operands: TensorType) -> Shape:
    """Return the shape of the product of `operands`, which are the two factors and then their scales."""
    lhs, rhs, lhs_scales, rhs_scales = operands
    for x, scales in ((lhs, lhs_scales), (rhs, rhs_scales)):
        is_divisor = all(count > 0 and size % count == 0 for size, count in zip(x.shape, scales.shape))
        require(scales.rank in (0, x.rank) and is_divisor, f"the sizes of scales {scales} must divide those of {x}")
    return infer_dot_shape(attrs, lhs.shape, rhs.shape)


@dialect.define_op(
    "scaled-dot",
    HLO_ONLY + "scaled_dot",
    attrs=DOT_ATTRS,
    count_flops=lambda op, lhs, *_: count_dot_flops(op, lhs, op.type),
)
def _infer_scaled_dot_type(
    op: Op, lhs: TensorType, rhs: TensorType, lhs_scales: TensorType, rhs_scales: TensorType
) -> Type:
    return TensorType(op.dtype, infer_scaled_dot_shape(op.attrs, lhs, rhs, lhs_scales, rhs_scales))


@_infer_scaled_dot_type.define_eval
def evaluate_scaled_dot(ctx: EvalContext, lhs: Array, rhs: Array, lhs_scales: Array, rhs_scales: Array) -> Array:
    """Return the product of the dequantized operands, before it is rounded to the result's type."""
    dtype = ctx.get_compute_dtype(get_result_types(ctx.op)[0].dtype)
    return compute_dot(ctx, apply_block_scales(lhs, lhs_scales), apply_block_scales(rhs, rhs_scales), dtype)


def _apply_padded_scales(x: Array, scales: Array, block_size: int) -> Array:
    """`scales` may have more rows than `x` and, given a `block_size` other than 0, more columns."""
    return apply_block_scales(x, scales[..., : x.shape[-2], : x.shape[-1] // block_size if block_size else None])


@dialect.custom_calls.register_handler("__op$block_scaled_dot")
def evaluate_block_scaled_dot(
    ctx: EvalContext, lhs: Array, rhs: Array, lhs_scales: Array, rhs_scales: Array = None, global_scale: Array = 1
) -> Array:
    """Contract the last dimensions. Without `rhs_scales`, `rhs` is not quantized."""
    block_size = int(parse_backend_config(ctx.op).get("block_size", 0))
    rhs = rhs if rhs_scales is None else _apply_padded_scales(rhs, rhs_scales, block_size)
    return _apply_padded_scales(lhs, lhs_scales, block_size) @ rhs.swapaxes(-1, -2) * global_scale


def unswizzle_scales(scales: Array) -> Array:
    """Return in row-major order the `scales` that are in cuDNN's tiled order."""
    rows, columns = scales.shape[-2:]
    tiles = scales.reshape(-1, rows // _TILE_ROWS, columns // _TILE_COLUMNS, 32, _TILE_ROWS // 32, _TILE_COLUMNS)
    return tiles.swapaxes(2, 4).reshape(scales.shape)


@dialect.custom_calls.register_handler("__cudnn$blockScaledDot")
def evaluate_cudnn_block_scaled_dot(
    ctx: EvalContext, lhs: Array, rhs: Array, lhs_scales: Array, rhs_scales: Array, global_scale: Array = 1
) -> Value:
    """The scales are padded and tiled. Their type tells MXFP8, with blocks of 32, from NVFP4, with blocks of 16."""
    block_size = 16 if ctx.get_operand(2).dtype.finfo.nmant else 32
    lhs, rhs = (
        _apply_padded_scales(x, unswizzle_scales(scales), block_size)
        for x, scales in ((lhs, lhs_scales), (rhs, rhs_scales))
    )
    return append_scratch(ctx, lhs @ rhs.swapaxes(-1, -2) * global_scale)


@dialect.custom_calls.register_handler("__op$quantize")
def evaluate_block_quantize(ctx: EvalContext, x: Array) -> Value:
    """Return `x` quantized and its scales, which map each block's largest magnitude to the largest power of two."""
    quantized_type, scales_type = get_result_types(ctx.op)
    blocks = x.reshape(*scales_type.shape, -1)
    scales = abs(blocks).max(-1) / 2.0 ** math.floor(math.log2(float(quantized_type.dtype.finfo.max)))
    scales = round_to_type(ctx.device, scales, scales_type.dtype, ctx.is_float64)
    return (blocks / scales[..., None]).reshape(x.shape), scales


dialect.custom_calls.add_entry(lambda ctx, x, scales: apply_block_scales(x, scales), "__op$dequantize")
