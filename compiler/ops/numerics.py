"""Rounding, conversion and bit patterns, for element types that the array libraries lack."""

import math
from functools import cache, partial
from typing import Any

import numpy as np

from passlens.compiler.ir import DType
from passlens.compiler.ir.dtypes import BF16, F16

from .chunking import CHUNK_SIZE, map_chunks, override_elements
from .eval_context import Array, Device, EvalContext

TF32_MANTISSA = 10
MAX_SEQUENTIAL_TERMS = 1 << 17
"""A computation with at most this many terms is summed sequentially, as in the specification's reference."""


def get_unsigned_dtype(bits: int) -> np.dtype[np.unsignedinteger]:
    """Return the unsigned NumPy dtype of `bits` bits, or uint8 for fewer than 8."""
    return np.dtype(f"u{max(bits // 8, 1)}")


def round_mantissa(device: Device, x: Array, keep: int) -> Array:
    """Return `x` rounded to `keep` explicit mantissa bits, ties to even."""
    drop = np.finfo(x.dtype).nmant - keep
    if drop <= 0:
        return x
    bits = x.view(get_unsigned_dtype(x.itemsize * 8))
    rounded = (bits + ((bits >> drop & 1) + ((1 << drop - 1) - 1))) >> drop << drop
    return override_elements(device.xp, rounded.view(x.dtype), x != x, x)


@cache
def _get_special_values(dtype: DType) -> list[float]:
    """Return the values that infinity, NaN and -0 convert to in the sub-16-bit float type `dtype`."""
    with np.errstate(all="ignore"):
        values: list[float] = np.array([np.inf, np.nan, -0.0], np.float32).astype(dtype.storage).astype(float).tolist()
    return values


def _narrow_tiny(xp: Any, x: Array, dtype: DType) -> Array:
    """Round `x` to `dtype` by adding and subtracting a power of two, which rounds to even at the last mantissa bit."""
    overflow, nan, zero = _get_special_values(dtype)
    finfo, largest = np.finfo(x.dtype), float(dtype.finfo.max)
    bits_dtype, sign_bit = get_unsigned_dtype(finfo.bits), 1 << finfo.bits - 1
    magnitude, bits = abs(x), x.view(bits_dtype)
    power = (bits & sign_bit - (1 << finfo.nmant)).view(x.dtype).clip(float(dtype.finfo.smallest_normal), 2 * largest)
    shift = power * 2.0 ** (finfo.nmant - dtype.finfo.nmant)
    magnitude = magnitude + shift - shift
    magnitude = override_elements(xp, magnitude, magnitude > largest, abs(overflow))
    result = (
        (magnitude.view(bits_dtype) | bits & bits_dtype.type(sign_bit)).view(x.dtype).astype(np.float32, copy=False)
    )
    if nan == nan:
        result = override_elements(xp, result, x != x, nan)
    return xp.asarray(result if math.copysign(1, zero) < 0 else result + 0)


def narrow_to_type(device: Device, x: Array, dtype: DType) -> Array:
    """Return `x` rounded or wrapped to `dtype`, as an array of its compute dtype."""
    if dtype.storage == dtype.compute_dtype:
        return device.xp.asarray(x, dtype.compute_dtype)
    if dtype.is_integer:
        unused_bits = 8 - dtype.bits
        return device.xp.asarray(x.astype(dtype.compute_dtype) << unused_bits >> unused_bits)
    return map_chunks(partial(_narrow_float, device, dtype), device.xp.asarray(x))


def _narrow_float(device: Device, dtype: DType, x: Array) -> Array:
    # NumPy converts to float16 one element at a time, which is faster only for few.
    if dtype is F16 and not (device.xp is np and x.size >= CHUNK_SIZE):
        return x.astype(np.float16).astype(np.float32)
    if dtype is BF16:
        return round_mantissa(device, x.astype(np.float32, copy=False), 7)
    if dtype.finfo.nmant:
        return _narrow_tiny(device.xp, x if x.dtype.kind == "f" else x.astype(np.float32), dtype)
    return device.xp.asarray(np.asarray(device.to_host(x)).astype(dtype.storage).astype(np.float32))


def round_to_type(device: Device, x: Array, dtype: DType, is_float64: bool) -> Array:
    """Return the computed array `x` narrowed to `dtype`, except that with `is_float64` floats become float64."""
    if is_float64 and dtype.is_inexact:
        return device.xp.asarray(x, dtype.float64_dtype)
    return narrow_to_type(device, x, dtype)


def convert_to_type(ctx: EvalContext, x: Array, dtype: DType) -> Array:
    """Return `x` converted to `dtype`. From float to integer, values saturate and NaN becomes 0."""
    xp = ctx.xp
    if x.dtype.kind == "c" and dtype.kind != "complex":
        x = x.real
    if dtype.kind == "bool":
        return x != 0
    if x.dtype.kind == "f" and dtype.is_integer:
        low, high = dtype.limits
        overflows = x >= float(high + 1)
        clamped = override_elements(xp, xp.maximum(x, float(low)), overflows | (x != x), 0).astype(dtype.compute_dtype)
        return override_elements(xp, clamped, overflows, xp.asarray(high, dtype.compute_dtype))
    return round_to_type(ctx.device, x, dtype, ctx.is_float64)


def to_bits(device: Device, x: Array, dtype: DType) -> Array:
    """Return the bit patterns that the real values `x` have in `dtype`, as unsigned integers."""
    bits_dtype = get_unsigned_dtype(dtype.bits)
    if dtype.kind != "float":
        return x.astype(bits_dtype) & (1 << dtype.bits) - 1 if dtype.bits < 8 else x.astype(bits_dtype, copy=False)
    x = narrow_to_type(device, x, dtype)
    if dtype is BF16:
        return (x.view(np.uint32) >> 16).astype(bits_dtype)
    if dtype.bits >= 16:
        return x.astype(dtype.storage).view(bits_dtype)
    return device.xp.asarray(np.asarray(device.to_host(x)).astype(dtype.storage).view(bits_dtype))


def from_bits(device: Device, bits: Array, dtype: DType) -> Array:
    """Return the values of `dtype` that have the bit patterns `bits`."""
    bits = bits.astype(get_unsigned_dtype(dtype.bits), copy=False)
    if dtype.kind != "float":
        return narrow_to_type(device, bits, dtype)
    if dtype is BF16:
        return (bits.astype(np.uint32) << 16).view(np.float32)
    if dtype.bits >= 16:
        return bits.view(dtype.storage).astype(dtype.compute_dtype)
    return device.xp.asarray(np.asarray(device.to_host(bits)).view(dtype.storage).astype(np.float32))


def get_total_order_key(x: Array) -> Array:
    """Return integers that order the floats `x` as -NaN < -inf < -0 < +0 < inf < NaN; other dtypes are unchanged."""
    if x.dtype.kind != "f":
        return x
    width = x.itemsize * 8
    bits = x.view(f"i{x.itemsize}")
    return bits ^ (bits >> width - 1 & (1 << width - 1) - 1)


def argsort_stable(xp: Any, key: Array, keep: int | None = None) -> Array:
    """Return the first `keep` (default: all) indices of a stable sort of `key` along its last axis."""
    length = key.shape[-1]
    if key.dtype.kind in "iu" and key.itemsize == 8 and keep and 8 * keep < length:
        # Only the keys up to the last kept one need a full sort.
        last = xp.partition(key, keep - 1, axis=-1)[..., keep - 1 : keep]
        kept = argsort_stable(xp, (key >= last).astype(np.int32) + (key > last), keep)
        return xp.take_along_axis(kept, argsort_stable(xp, xp.take_along_axis(key, kept, -1)), -1)
    if key.dtype.kind not in "iu" or key.itemsize != 4 or length >= 1 << 32:
        return xp.argsort(key, axis=-1, kind="stable")[..., :keep]
    # With the index in the low bits every key is distinct, so a much faster unstable sort suffices.
    signed = key if key.dtype.kind == "i" else (key ^ 1 << 31).view(np.int32)
    tagged = signed.astype(np.int64) << 32 | xp.arange(length)
    if keep and keep < length:
        tagged = xp.partition(tagged, keep - 1, axis=-1)[..., :keep]
    return xp.sort(tagged, axis=-1)[..., :keep] & 0xFFFFFFFF
