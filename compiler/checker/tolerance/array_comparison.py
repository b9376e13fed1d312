"""Comparing two arrays, on the device where they are."""

import math
from collections.abc import Iterator

import numpy as np

from passlens.compiler.ops.eval_context import Array, Device, Value
from passlens.compiler.runtime.execution.value_graph import Missing
from passlens.compiler.trace.array_summary import ArraySummary, Difference

_FIRST_ELEMENTS = 8
_CHUNK_SIZES = {"cpu": 1 << 17, "cuda": 1 << 26}
"""By device, how many elements are converted to float64 at a time."""


def _iter_chunks(device: Device, x: Array) -> Iterator[Array]:
    flat, size = x.reshape(-1), _CHUNK_SIZES.get(device.name, _CHUNK_SIZES["cpu"])
    return (flat[start : start + size] for start in range(0, flat.size, size))


def all_true(device: Device, mask: Array) -> bool:
    return bool(device.to_host(mask.all()))


def are_comparable(a: Value, b: Value) -> bool:
    if isinstance(a, Missing | tuple) or isinstance(b, Missing | tuple):
        return False
    return bool(a.shape == b.shape and a.dtype == b.dtype)


def is_equal(a: Array, b: Array) -> Array:
    return (a == b) | ((a != a) & (b != b)) if a.dtype.kind in "fc" else a == b


def are_identical(device: Device, a: Array, b: Array) -> bool:
    """Return whether `a` and `b` are bitwise equal, treating all NaNs as equal."""
    if a.dtype.kind == "c":
        return are_identical(device, a.real, b.real) and are_identical(device, a.imag, b.imag)
    if a.dtype.kind != "f":
        return all_true(device, a == b)
    same = a.view(f"u{a.itemsize}") == b.view(f"u{a.itemsize}")
    return all_true(device, same) or all_true(device, same | ((a != a) & (b != b)))


def format_first_difference(device: Device, agree: Array, before: Array, after: Array) -> str:
    return str(Difference.find_first(device, agree, before, after))


def _compute_norm(device: Device, x: Array, count: int) -> float:
    """Return the root mean square of the 1-D `x`, padded with zeros to `count` elements."""
    xp = device.xp
    flat = x.astype(np.result_type(x.dtype, np.float64), copy=False)
    total = float(device.to_host(xp.vdot(flat, flat)).real)
    if 1e-290 < total < math.inf:
        return math.sqrt(total / count)
    magnitudes = xp.where(xp.isfinite(flat), abs(flat), 0)
    scale = float(device.to_host(magnitudes.max()))
    return scale and scale * math.sqrt(device.to_host(((magnitudes / scale) ** 2).sum()) / count)


def compute_rms(device: Device, x: Array) -> float:
    """Return the root mean square of `x`, with its non-finite elements taken as 0."""
    return math.hypot(*(_compute_norm(device, chunk, x.size) for chunk in _iter_chunks(device, x)))


def compute_distance(device: Device, a: Array, b: Array) -> float:
    """Return the root mean square of `a` - `b`, of one shape, over the elements that are finite in both."""
    dtype, pairs = np.result_type(a.dtype, np.float64), zip(_iter_chunks(device, a), _iter_chunks(device, b))
    return math.hypot(*(_compute_norm(device, device.xp.subtract(*pair, dtype=dtype), a.size) for pair in pairs))


def summarize_array(device: Device, x: Array, type: str) -> ArraySummary:
    flat, counts, rows = x.reshape(-1), [], []
    for chunk in _iter_chunks(device, flat):
        numbers = abs(chunk) if chunk.dtype.kind == "c" else chunk
        finite = numbers[device.xp.isfinite(numbers)].astype(np.float64)
        if finite.size:
            counts.append(finite.size)
            statistics = finite.min(), finite.max(), (finite / finite.size).sum()
            rows.append([float(device.to_host(statistic)) for statistic in statistics])
    finite_count = sum(counts)
    minimum, maximum = min((row[0] for row in rows), default=None), max((row[1] for row in rows), default=None)
    mean = sum(row[2] * (count / finite_count) for row, count in zip(rows, counts)) if rows else None
    first = [str(element) for element in device.to_host(flat[:_FIRST_ELEMENTS])]
    return ArraySummary(
        type=type, min=minimum, max=maximum, mean=mean, not_finite=flat.size - finite_count, first=first
    )
