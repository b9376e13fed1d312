"""The precision in which a GPU multiplies the float32 operands of a dot, a convolution or a library call."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from passlens.compiler.ir import Attrs, DType, Op, Region
from passlens.compiler.ir.dtypes import BF16, F16, F32
from passlens.compiler.ops.definition import Trait
from passlens.compiler.ops.eval_context import Array, Device, EvalContext
from passlens.compiler.ops.numerics import TF32_MANTISSA, narrow_to_type, round_mantissa
from passlens.compiler.ops.op_queries import has_trait

FIRST_TF32_TARGET = 80
_FLOAT32_MANTISSA = 23
_TENSOR_CORE_FUSION = re.compile(r"__triton|__cudnn\$fusion")
_TENSOR_CORE_MARK = ("passlens.tensor_cores", "true")
_HLO_ALGORITHM = re.compile(r"dot_(tf32|bf16|f16)_\1_[a-z0-9]+(?:_x(\d))?")
_MLIR_ALGORITHM = re.compile(r"lhs_precision_type = (tf32|bf16|f16),.*num_primitive_operations = (\d)", re.DOTALL)


class DotPrecision(NamedTuple):
    """An operand format, and the number of products in it that make up one float32 product."""

    format: str
    """`tf32`, `bf16` or `f16`."""
    product_count: int = 1

    @property
    def mantissa_bits(self) -> int:
        return 7 if self.format == "bf16" else TF32_MANTISSA

    @property
    def part_count(self) -> int:
        """The number of terms that each operand is split into."""
        return 1 if self.product_count == 1 else 2 if self.product_count <= 4 else 3

    @property
    def error(self) -> float:
        """A bound on the relative error of a rounded operand or, with several parts, of the dropped products."""
        return 2.0 ** -(self.mantissa_bits * self.part_count + (self.part_count == 1))

    def __str__(self) -> str:
        name = self.format.replace("tf32", "TF32")
        return name if self.part_count == 1 else f"{self.part_count} {name} terms each"


TF32 = DotPrecision("tf32")


def rounds_to_tf32(attrs: Attrs, target: int) -> bool:
    """Return whether tensor cores of generation `target` use TF32 under the operand precisions in `attrs`."""
    return target >= FIRST_TF32_TARGET and "HIGHEST" not in attrs["precision"]


def get_dot_precision(op: Op, operand_dtype: DType | None, target: int) -> DotPrecision | None:
    """Return the precision in which `op` reads operands of `operand_dtype`, or None if it reads them as they are.

    An explicit algorithm overrides the operand precisions. Without one, only library calls and instructions that
    `get_compiled_body` marked use TF32.
    """
    if "precision" not in op.attrs or operand_dtype is None or operand_dtype.component is not F32:
        return None
    if isinstance(algorithm := op.attrs.get("algorithm"), str) and algorithm != "unset":
        match = _HLO_ALGORITHM.fullmatch(algorithm) or _MLIR_ALGORITHM.search(algorithm)
        precision = DotPrecision(match[1], int(match[2] or 1)) if match else None
        return None if precision == TF32 and target < FIRST_TF32_TARGET else precision
    is_library_call = has_trait(op, Trait.LIBRARY) or "beta" in op.attrs  # a gemm on buffers lacks the trait
    uses_tensor_cores = is_library_call or _TENSOR_CORE_MARK in op.extra
    return TF32 if uses_tensor_cores and rounds_to_tf32(op.attrs, target) else None


def get_compiled_body(fusion: Op) -> Region:
    """Return the region of `fusion`. In a Triton or cuDNN fusion, its dots and convolutions are marked as such."""
    uses_tensor_cores = any(_TENSOR_CORE_FUSION.search(text) for _, text in fusion.extra)
    return _mark_contractions(fusion.regions[0]) if uses_tensor_cores else fusion.regions[0]


@lru_cache(maxsize=1 << 12)
def _mark_contractions(region: Region) -> Region:
    def mark_op(op: Op) -> Op:
        if has_trait(op, Trait.FUSION):
            return replace(op, regions=(_mark_contractions(op.regions[0]),))
        is_unmarked = "precision" in op.attrs and _TENSOR_CORE_MARK not in op.extra
        return replace(op, extra=(*op.extra, _TENSOR_CORE_MARK)) if is_unmarked else op

    return replace(region, ops=tuple(map(mark_op, region.ops)))


def truncate_mantissa(x: Array, bit_count: int, rounds_away: bool = False) -> Array:
    """Keep `bit_count` mantissa bits of float32 `x`, toward zero or, if `rounds_away`, to nearest with ties away."""
    dropped = _FLOAT32_MANTISSA - bit_count
    carry = (x == x).astype(np.uint32) << dropped - 1 if rounds_away else 0
    return ((x.view(np.uint32) + carry) >> dropped << dropped).view(np.float32)


def _round_operand(device: Device, x: Array, precision: DotPrecision, rounds_away: bool) -> Array:
    if x.dtype.kind == "c":
        components = device.xp.ascontiguousarray(x).view(np.float32)
        return _round_operand(device, components, precision, rounds_away).view(np.complex64).reshape(x.shape)
    if precision.format != "tf32":
        return narrow_to_type(device, x, BF16 if precision.format == "bf16" else F16)
    return truncate_mantissa(x, TF32_MANTISSA, True) if rounds_away else round_mantissa(device, x, TF32_MANTISSA)


def get_operand_precision(ctx: EvalContext, index: int = 0) -> DotPrecision | None:
    """Return the precision in which the instruction in `ctx` reads operand `index` on the evaluator's target."""
    return get_dot_precision(ctx.op, ctx.get_operand(index).dtype, ctx.evaluator.target)


def read_operand(ctx: EvalContext, index: int, x: Array) -> Array:
    """Return operand `index`, with value `x`, as the multiplier reads it. Triton rounds TF32 ties away from zero."""
    precision = None if ctx.is_float64 else get_operand_precision(ctx, index)
    if precision is None or precision.part_count > 1:
        return x
    return _round_operand(ctx.device, x, precision, _TENSOR_CORE_MARK in ctx.op.extra)


def _split_operand(ctx: EvalContext, x: Array, precision: DotPrecision) -> list[Array]:
    parts = []
    for _ in range(precision.part_count - 1):
        parts.append(truncate_mantissa(x, precision.mantissa_bits))
        x = x - parts[-1]
    return [*parts, _round_operand(ctx.device, x, precision, False)]


def multiply_in_precision(ctx: EvalContext, lhs: Array, rhs: Array, multiply: Callable[[Array, Array], Array]) -> Array:
    """Return the bilinear function `multiply` of `lhs` and `rhs`, in the precision of the instruction in `ctx`."""
    precision = None if ctx.is_float64 else get_operand_precision(ctx)
    if precision is None or precision.part_count == 1 or not lhs.dtype == rhs.dtype == np.float32:
        return multiply(read_operand(ctx, 0, lhs), read_operand(ctx, 1, rhs))
    left, right = (_split_operand(ctx, x, precision) for x in (lhs, rhs))
    pairs = sorted(np.ndindex(len(left), len(right)), key=sum)[1 : precision.product_count]
    correction = sum(multiply(left[i], right[j]) for i, j in reversed(pairs))
    # The low parts of an infinity are NaN, which must not replace an infinite product.
    return multiply(left[0], right[0]) + ctx.xp.where(correction == correction, correction, 0)
