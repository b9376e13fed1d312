"""Quantized tensors, held as their stored integers. Most operations dequantize, compute and requantize."""

import numpy as np

from passlens.compiler.ir import DType, Op, TensorType, Type
from passlens.compiler.ir.dtypes import Quantization
from passlens.compiler.ops import Array, Dialect, EvalContext, Trait
from passlens.compiler.ops.constraints import require
from passlens.compiler.ops.numerics import convert_to_type, round_to_type
from passlens.compiler.ops.op_queries import get_quantization

dialect = Dialect()


def _get_parameters(ctx: EvalContext, quantization: Quantization, dtype: DType, rank: int) -> tuple[Array, Array]:
    shape = [-1 if d == quantization.axis else 1 for d in range(rank)]
    scales = _round_to(ctx, ctx.xp.asarray(np.reshape(quantization.scales, shape)), quantization.expressed)
    return scales.astype(ctx.get_compute_dtype(dtype)), ctx.xp.asarray(np.reshape(quantization.zero_points, shape))


def _round_to(ctx: EvalContext, x: Array, dtype: DType) -> Array:
    return round_to_type(ctx.device, x, dtype, ctx.is_float64)


def dequantize_array(ctx: EvalContext, x: Array, declared: Type, computed: Type) -> Array:
    """Convert `x` from the type `declared`, if that is quantized, to the float type `computed`."""
    quantization = get_quantization(declared)
    if quantization is None or not isinstance(computed, TensorType) or computed.dtype.kind != "float":
        return x
    scales, zero_points = _get_parameters(ctx, quantization, computed.dtype, x.ndim)
    return _round_to(ctx, _round_to(ctx, x.astype(np.int64) - zero_points, computed.dtype) * scales, computed.dtype)


def quantize_array(ctx: EvalContext, x: Array, computed: TensorType, declared: Type) -> Array:
    """Convert `x` from `computed` to `declared`, if that is quantized, rounding half to even and saturating."""
    quantization = get_quantization(declared)
    if quantization is None or computed.dtype.kind != "float":
        return x
    scales, zero_points = _get_parameters(ctx, quantization, computed.dtype, x.ndim)
    steps = _round_to(ctx, x / scales, computed.dtype) + _round_to(ctx, zero_points, computed.dtype)
    steps = _round_to(ctx, steps, computed.dtype).astype(np.float64)
    return convert_to_type(ctx, ctx.xp.rint(ctx.xp.clip(steps, *quantization.limits)), quantization.stored)


def _infer_conversion_type(op: Op, x: TensorType) -> Type:
    """`dequantize_types` has already replaced the quantized operand or result type by a float type."""
    require(x.dtype.kind == "float", f"{op.kind} does not take {x.dtype.name}")
    return x


for _kind in ("stablehlo.uniform_quantize", "stablehlo.uniform_dequantize"):
    dialect.add_op(_kind, _infer_conversion_type, lambda ctx, x: x, syntax="{operands} :function", traits=Trait.DYNAMIC)
