"""Converts dots to cuBLAS calls, and folds the adjacent arithmetic into each call."""

from typing import Any

import numpy as np

from passlens.compiler.ir import Op
from passlens.compiler.ir.dtypes import BF16, C64, C128, F16, F32, F64, S8, S32
from passlens.compiler.ops.constraints import get_other_dimensions
from passlens.compiler.passes.rewriting.matchers import (
    format_user_count,
    get_splat_value,
    is_a,
    is_static,
    iter_operand_orders,
    match_broadcast_vector,
    match_relu,
)
from passlens.compiler.passes.rewriting.pattern_driver import Rules, is_outside_kernels
from passlens.compiler.passes.rewriting.rewriter import Rewriter
from passlens.compiler.passes.simplify.canonicalize_dots import is_matrix_product, reshape_to_matrices

from .gelu_matcher import match_gelu

rules = Rules()
_TYPES = {(t, t) for t in (F16, BF16, F32, F64, C64, C128)} | {(S8, S32), (F16, F32), (BF16, F32)}
_INT8_ALIGNMENT = 4

rules.on("dot")(reshape_to_matrices)


@rules.on("dot")
def convert_dot_to_gemm(dot: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite `dot` to `cublas-gemm` if it is a batched matrix product in types that cuBLAS supports."""
    lhs, rhs = rewriter.get_operands(dot)
    if not is_matrix_product(dot, rewriter):
        return None
    if not is_static(lhs, rhs, dot) or not lhs.tensor.size or not rhs.tensor.size:
        return rewriter.decline_match("an operand is empty, or its shape is dynamic")
    if lhs.dtype is not rhs.dtype or (lhs.dtype, dot.dtype) not in _TYPES:
        return rewriter.decline_match(
            f"cuBLAS has no product of {lhs.dtype.name} and {rhs.dtype.name} in {dot.dtype.name}"
        )
    if lhs.dtype is S8 and any(size % _INT8_ALIGNMENT for size in lhs.shape[-2:] + rhs.shape[-2:]):
        return rewriter.decline_match(f"cuBLAS needs the sizes of int8 matrices to be multiples of {_INT8_ALIGNMENT}")
    if dot.attrs["algorithm"]:
        return rewriter.decline_match(f"the dot specifies the algorithm {dot.attrs['algorithm']}")
    return rewriter.create_op("cublas-gemm", lhs, rhs, type=dot.type, **dot.attrs)


@rules.on("cublas-gemm", "cublas-lt-matmul")
def share_broadcast_operand(gemm: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite an operand of `gemm` that is broadcast along the batch to a single matrix with batch stride 0."""
    operands = rewriter.get_operands(gemm)
    batch = gemm.attrs["lhs_batch"]
    if not batch or gemm.attrs["rhs_batch"] != batch:
        return None
    for index, side in enumerate(("lhs", "rhs")):
        operand = operands[index]
        if is_a(operand, "broadcast") and operand.attrs["dimensions"] == get_other_dimensions(
            len(operand.shape), batch
        ):
            matrix, kept = rewriter[operand.operands[0]], operand.attrs["dimensions"]
            if matrix.shape == operand.shape[len(batch) :]:
                operands[index] = matrix
                contracting = tuple(map(kept.index, gemm.attrs[f"{side}_contracting"]))
                numbers: dict[str, Any] = {f"{side}_batch": (), f"{side}_contracting": contracting}
                return rewriter.rebuild_op(gemm, *operands, **numbers)
    return None


def _match_gemm(x: Op, rewriter: Rewriter) -> Op | None:
    """Return the cuBLAS call that produces `x`, directly or through a reshape, or None."""
    gemm = rewriter[x.operands[0]] if is_a(x, "reshape") else x
    return gemm if is_a(gemm, "cublas-gemm", "cublas-lt-matmul") and is_static(gemm, x) and not gemm.layout else None


def _get_unfoldable_reason(x: Op, gemm: Op, rewriter: Rewriter, max_users: int = 1) -> str | None:
    if rewriter.count_users(x) > max_users or (x is not gemm and rewriter.count_users(gemm) > 1):
        return f"the dot has {format_user_count(x if rewriter.count_users(x) > max_users else gemm, rewriter)}"
    if gemm.attrs["activation"] != "NONE":
        return "the call already ends in an activation"
    return None


def _add_epilogue(gemm: Op, op: Op, rewriter: Rewriter, *extra_operands: Op, **epilogue: Any) -> Op | None:
    if gemm.dtype.kind != "float":
        return rewriter.decline_match(f"cuBLASLt has no epilogues in {gemm.dtype.name}")
    operands = [*rewriter.get_operands(gemm), *extra_operands]
    if gemm.kind == "cublas-lt-matmul":
        return rewriter.create_reshape(rewriter.rebuild_op(gemm, *operands, **epilogue), op.shape)
    attrs = {**gemm.attrs, **epilogue, "spelling": None}
    return rewriter.create_reshape(
        rewriter.create_op("cublas-lt-matmul", *operands, type=gemm.type, like=gemm, **attrs), op.shape
    )


@rules.on("multiply")
def fold_scale_into_gemm(op: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite gemm(a, b) * c to gemm(a, b, alpha=c)."""
    for x, factor in iter_operand_orders(op, rewriter):
        gemm, scale = _match_gemm(x, rewriter), get_splat_value(factor, rewriter)
        if gemm is None or (scale is None and not is_a(factor, "broadcast", "constant")):
            continue
        if scale is None:
            return rewriter.decline_match("alpha must be one constant, and this factor is not")
        if reason := _get_unfoldable_reason(x, gemm, rewriter):
            return rewriter.decline_match(reason)
        if gemm.dtype.is_integer:
            return rewriter.decline_match("an integer gemm takes no alpha")
        if gemm.attrs["beta"] or gemm.attrs["has_bias"]:
            return rewriter.decline_match("alpha would not scale the bias")
        alpha, limits = gemm.attrs["alpha"] * scale, np.finfo(gemm.dtype.compute_dtype)
        if not float(limits.smallest_normal) <= abs(alpha) <= float(limits.max):
            return rewriter.decline_match(
                f"an alpha of {scale} would lose infinities and NaNs, or leave its type's range"
            )
        return rewriter.create_reshape(rewriter.rebuild_op(gemm, alpha=alpha), op.shape)
    return None


@rules.on("add")
def fold_bias_into_gemm(op: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite gemm(a, b) + c to gemm(a, b, c, beta=1), or to a bias epilogue if c is a broadcast row."""
    for x, addend in iter_operand_orders(op, rewriter):
        gemm = _match_gemm(x, rewriter)
        if gemm is None or x is addend:
            continue
        vector = (
            match_broadcast_vector(addend, len(op.shape) - 1, rewriter) if op.shape[-1:] == gemm.shape[-1:] else None
        )
        if reason := _get_unfoldable_reason(x, gemm, rewriter):
            rewriter.decline_match(reason)
        elif gemm.dtype.is_integer:
            rewriter.decline_match("an integer gemm takes no beta")
        elif gemm.attrs["has_bias" if vector else "beta"]:
            rewriter.decline_match("the call already has a bias")
        elif vector:
            return _add_epilogue(gemm, op, rewriter, vector, has_bias=True)
        elif is_a(addend, "broadcast"):
            rewriter.decline_match("the bias is a broadcast, but not of one row")
        elif rewriter.count_users(addend) > 1:
            rewriter.decline_match(
                f"the bias has {format_user_count(addend, rewriter)}, and the call would overwrite it"
            )
        else:
            a, b, *bias = rewriter.get_operands(gemm)
            return rewriter.create_reshape(
                rewriter.rebuild_op(gemm, a, b, rewriter.create_reshape(addend, gemm.shape), *bias, beta=1.0), op.shape
            )
    return None


@rules.on("maximum")
def fold_relu_into_gemm(op: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite max(gemm(a, b), 0) to a cuBLASLt call with a ReLU epilogue."""
    x = match_relu(op, rewriter)
    if x is None or (gemm := _match_gemm(x, rewriter)) is None:
        return None
    if reason := _get_unfoldable_reason(x, gemm, rewriter):
        return rewriter.decline_match(reason)
    return _add_epilogue(gemm, op, rewriter, activation="RELU")


@rules.on("multiply")
def fold_gelu_into_gemm(op: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite gelu(gemm(a, b)) to a cuBLASLt call with a GELU epilogue."""
    gelu = match_gelu(op, rewriter)
    if gelu is None or (gemm := _match_gemm(gelu.x, rewriter)) is None:
        return None
    if shared := next((part for part in gelu.ops[1:] if rewriter.count_users(part) > 1), None):
        return rewriter.decline_match(
            f"a {shared.kind} that is part of the GELU has {format_user_count(shared, rewriter)}"
        )
    gelu_uses = sum(gelu.x.name in part.operands for part in gelu.ops)
    if reason := _get_unfoldable_reason(gelu.x, gemm, rewriter, gelu_uses):
        return rewriter.decline_match(reason)
    return _add_epilogue(gemm, op, rewriter, activation="GELU")


PASS = rules.create_pass(
    "gemm-rewriter", "Turn dots into cuBLAS calls, with scales, biases and activations folded in.", is_outside_kernels
)
