"""cuBLASLt's matrix products of narrow floats with scales: one for each operand (FP8), or for each block (MX)."""

from passlens.compiler.dialects.hlo.dot import count_dot_flops
from passlens.compiler.dialects.hlo.scaled_dot import evaluate_scaled_dot, infer_scaled_dot_shape
from passlens.compiler.ir import DType, Op, TensorType, Type
from passlens.compiler.ir.types import pack_types
from passlens.compiler.ops import Array, Attr, Dialect, EvalContext, Value
from passlens.compiler.ops.constraints import require, require_same_type
from passlens.compiler.ops.custom_calls import get_result_types
from passlens.compiler.ops.indexing import ZERO, ElementContext, broadcast_terms

from .cublas_cudnn import (
    LIBRARY_TRAITS,
    MATMUL_ATTRS,
    apply_epilogue,
    apply_scale,
    compute_gemm_elements,
    compute_scaled_product,
    get_value_type,
    infer_gemm_type,
    pack_library_results,
)

dialect = Dialect()


def saturate_to_type(ctx: EvalContext, x: Array, dtype: DType) -> Array:
    """Return `x` clamped to the finite range of `dtype` if that is an 8-bit float, as NVIDIA's libraries store it."""
    if dtype.kind != "float" or dtype.bits > 8:
        return x
    return ctx.xp.clip(x, -float(dtype.finfo.max), float(dtype.finfo.max))


def _split_fp8_operands[T](op: Op, operands: tuple[T, ...]) -> list[tuple[T, ...]]:
    """Split the `operands` after the two factors into the addend, the factors' scales, the bias and output scales."""
    scales_start = int(bool(op.attrs["beta"]))
    bias_start = scales_start + 2
    bias_end = bias_start + op.attrs["has_bias"]
    return [
        operands[:scales_start],
        operands[scales_start:bias_start],
        operands[bias_start:bias_end],
        operands[bias_end:],
    ]


@dialect.define_op(
    "cublas-lt-matmul-f8",
    attrs=[*MATMUL_ATTRS, Attr("has_amax", "bool", False)],
    traits=LIBRARY_TRAITS,
    count_flops=lambda op, lhs, *_: count_dot_flops(op, lhs, op.type),
)
def _infer_fp8_matmul_type(op: Op, lhs: TensorType, rhs: TensorType, *rest: TensorType) -> Type:
    addend, scales, bias, output_scales = _split_fp8_operands(op, rest)
    are_scalars = all(scale.size == 1 for scale in scales + output_scales)
    require(len(scales) == 2 and are_scalars, f"the operands {pack_types(rest)} must include 2 or more scalar scales")
    require(len(get_result_types(op)) > op.attrs["has_amax"], f"damax_output needs a second result, but has {op.type}")
    return infer_gemm_type(op, lhs, rhs, *addend, *bias)


@_infer_fp8_matmul_type.define_eval
def evaluate_fp8_matmul(ctx: EvalContext, lhs: Array, rhs: Array, *rest: Array) -> Value:
    """Return D * d_scale, saturated, and max |D|, where D is the gemm of lhs * a_scale and rhs * b_scale.

    Older releases pass two output scales, of which the first, the addend's, is always 1.
    """
    dtype = get_value_type(ctx.op).dtype
    addend, scales, bias, output_scales = _split_fp8_operands(ctx.op, rest)
    lhs_scale, rhs_scale = (scale.reshape(()) for scale in scales)
    product = compute_scaled_product(
        ctx, lhs * lhs_scale, rhs * rhs_scale, addend[0] if addend else None, ctx.get_compute_dtype(dtype)
    )
    result = scaled = apply_epilogue(ctx, product, *bias)[0]
    if output_scales:
        scaled = result * output_scales[-1].reshape(())
    # Without an output scale XLA fused no clamp, so saturating is rounding, which the reference precision omits.
    if output_scales or not ctx.is_float64:
        scaled = saturate_to_type(ctx, scaled, dtype)
    return pack_library_results(ctx, scaled, *([abs(result).max()] if ctx.attrs["has_amax"] else []))


@_infer_fp8_matmul_type.define_elements
def _evaluate_fp8_matmul_elements(ctx: ElementContext) -> Array:
    _, positions, bias, output_positions = _split_fp8_operands(ctx.op, tuple(range(2, len(ctx.operands))))
    scales = [
        ctx.read_operand(position, ctx.index.with_coordinates([ZERO] * len(ctx.operands[position].shape)))
        for position in (*positions, *(() if ctx.part else output_positions))
    ]
    if any(scale.size > 1 for scale in scales):
        return None
    if ctx.part == 0:
        return compute_gemm_elements(ctx, ctx.index, sum(bias), scales)[0]
    terms = ctx.select_terms(get_value_type(ctx.op).shape)
    elements = compute_gemm_elements(ctx, ctx.index.with_coordinates(terms.coordinates), sum(bias), scales)[0]
    return abs(broadcast_terms(elements, terms, ctx.index)).max(0)


@dialect.define_op(
    "cublas-lt-matmul-mx",
    attrs=MATMUL_ATTRS,
    traits=LIBRARY_TRAITS,
    count_flops=lambda op, lhs, *_: count_dot_flops(op, lhs, op.type),
)
def _infer_mx_matmul_type(
    op: Op, lhs: TensorType, rhs: TensorType, lhs_scales: TensorType, rhs_scales: TensorType
) -> Type:
    shape = infer_scaled_dot_shape(op.attrs, lhs, rhs, lhs_scales, rhs_scales)
    require_same_type(get_value_type(op), get_value_type(op).with_shape(shape), "result and the product")
    return infer_gemm_type(op, lhs, rhs)


@_infer_mx_matmul_type.define_eval
def evaluate_mx_matmul(ctx: EvalContext, *operands: Array) -> Value:
    """Return activation(alpha * scaled-dot(operands))."""
    product = apply_scale(evaluate_scaled_dot(ctx, *operands), ctx.attrs["alpha"])
    return pack_library_results(ctx, apply_epilogue(ctx, product)[0])
