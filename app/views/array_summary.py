"""Summarizes an instruction's value before and after a pass: statistics, a histogram, a heat map and elements."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import Field

from passlens.compiler.api.modules import HostArray

from .schemas import Model

Version = Literal["before", "after", "difference"]
_BIN_COUNT = 48
_MAX_HEAT_MAP_SHAPE = (96, 128)
_WINDOW_SHAPE = (9, 5)
_MAX_HISTOGRAM_MAGNITUDE = np.finfo(np.float64).max / 4


class Statistics(Model):
    """Statistics of the finite elements; of their magnitudes if they are complex."""

    shape: list[int]
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    deviation: float | None = None
    zeros: int
    not_finite: int
    element: str | None = None
    """The element at index `at`."""


class ArraySlice(Model):
    """The two-dimensional slice through index `at` along `axes`."""

    heat: list[list[float | None]]
    """Each cell is its block's element of greatest magnitude; null if the block has a non-finite element."""
    block: tuple[int, int]
    corner: tuple[int, int]
    """The row and column of the first of `elements`."""
    elements: list[list[str]]
    """The exact elements around `at`; a difference has six significant digits."""
    differs: list[list[bool]]


class Value(Model):
    earlier_name: str | None
    """The name of its counterpart before the pass."""
    parts: int = 0
    """The number of arrays; more than one for a tuple."""
    part: int = 0
    """The index of the array that is shown."""
    iteration: int = Field(default=0, serialization_alias="turn")
    run_count: int = Field(default=0, serialization_alias="turns")
    """The number of executions; more than one in a loop."""
    statistics: dict[Version, Statistics] = Field(default_factory=dict)
    missing: dict[Version, str] = Field(default_factory=dict)
    """The reason for each unavailable version."""
    version: Version | None = None
    """The version that the histogram and `plane` show."""
    edges: list[float] = Field(default_factory=list)
    counts: list[int] = Field(default_factory=list)
    at: list[int] = Field(default_factory=list)
    axes: list[int] = Field(default_factory=list)
    plane: ArraySlice | None = None
    worst: list[int] | None = None
    """The index of the element with the largest difference; null if none differs."""


class SliceSelection(NamedTuple):
    version: Version
    at: Sequence[int]
    axes: Sequence[int]


def _to_float64(x: HostArray) -> HostArray:
    return np.asarray(abs(x) if x.dtype.kind == "c" else x).astype(np.float64, copy=False)


def _compute_difference(before: HostArray, after: HostArray) -> HostArray:
    """Return `after - before`, which is 0 exactly where the elements are equal or both NaN."""
    same = (before == after) | ((before != before) & (after != after))
    if before.dtype.kind in "iu" and before.dtype == after.dtype:
        # Unsigned arithmetic is exact, whereas floats would lose a small difference between large integers.
        magnitude = np.maximum(before, after).astype(np.uint64) - np.minimum(before, after).astype(np.uint64)
        return np.asarray(np.where(after < before, -1.0, 1.0) * magnitude)
    dtype = np.result_type(before.dtype, after.dtype, np.float64)
    return np.asarray(np.where(same, 0, after.astype(dtype) - before.astype(dtype)))


def _get_finite_elements(x: HostArray) -> HostArray:
    numbers = _to_float64(x)
    return np.asarray(numbers[np.isfinite(numbers)])


def _compute_statistics(x: HostArray) -> Statistics:
    finite = _get_finite_elements(x)
    statistics = Statistics(shape=list(x.shape), zeros=int((x == 0).sum()), not_finite=x.size - finite.size)
    if finite.size:
        statistics.min, statistics.max = float(finite.min()), float(finite.max())
        scale = max(-statistics.min, statistics.max) or 1.0
        scaled = finite / scale
        statistics.mean, statistics.deviation = float(scaled.mean() * scale), float(scaled.std() * scale)
    return statistics


def _compute_histogram(x: HostArray) -> tuple[list[float], list[int]]:
    finite = _get_finite_elements(x).clip(-_MAX_HISTOGRAM_MAGNITUDE, _MAX_HISTOGRAM_MAGNITUDE)
    if not finite.size:
        return [], []
    minimum, maximum = finite.min(), finite.max()
    if x.dtype.kind in "iub" and maximum - minimum < _BIN_COUNT and abs(maximum) < 2**52:
        edges = np.arange(minimum - 0.5, maximum + 1)
    else:
        margin = 0 if maximum - minimum > abs(maximum) * 1e-12 else abs(maximum) * 1e-3 or 0.5
        edges = np.linspace(minimum - margin, maximum + margin, _BIN_COUNT + 1)
    return edges.tolist(), np.histogram(finite, edges)[0].tolist()


def _format_element(element: Any, is_difference: bool) -> str:
    return f"{element:.6g}" if is_difference else str(element)


def _slice_array(x: HostArray, at: Sequence[int], axes: Sequence[int]) -> HostArray:
    sliced = np.asarray(x[tuple(slice(None) if axis in axes else index for axis, index in enumerate(at))])
    return sliced.reshape(-1, 1) if len(axes) < 2 else sliced if axes[0] < axes[1] else sliced.T


def _build_slice(x: HostArray, difference: HostArray | None, at: Sequence[int], axes: Sequence[int]) -> ArraySlice:
    plane = _slice_array(x, at, axes)
    block = [-(-size // max_size) for size, max_size in zip(plane.shape, _MAX_HEAT_MAP_SHAPE)]
    low = high = _to_float64(plane)
    for axis, step in enumerate(block):
        starts = np.arange(0, plane.shape[axis], step)
        low, high = np.minimum.reduceat(low, starts, axis), np.maximum.reduceat(high, starts, axis)
    heat = np.where(-low > high, low, high)
    center = [*(at[axis] for axis in axes), 0, 0]
    corner = [
        max(0, min(at - extent // 2, size - extent)) for at, extent, size in zip(center, _WINDOW_SHAPE, plane.shape)
    ]
    window = tuple(slice(start, start + extent) for start, extent in zip(corner, _WINDOW_SHAPE))
    differs = (
        np.zeros_like(plane[window], bool) if difference is None else _slice_array(difference, at, axes)[window] != 0
    )
    return ArraySlice(
        heat=[[cell if np.isfinite(cell) else None for cell in row] for row in heat.tolist()],
        block=(block[0], block[1]),
        corner=(corner[0], corner[1]),
        elements=[[_format_element(element, x is difference) for element in row] for row in plane[window]],
        differs=differs.tolist(),
    )


def _choose_axes(shape: Sequence[int], requested_axes: Sequence[int]) -> list[int]:
    """Return up to two slice axes: the valid ones of `requested_axes`, then the last axes with size above 1."""
    chosen = [axis for axis in dict.fromkeys(requested_axes) if 0 <= axis < len(shape)][:2]
    others = sorted((axis for axis in range(len(shape)) if axis not in chosen), key=lambda a: (shape[a] == 1, -a))
    return chosen + sorted(others[: 2 - len(chosen)])


def summarize_value(value: Value, arrays: Mapping[Version, HostArray], selection: SliceSelection) -> None:
    """Store the statistics, histogram and slice of `arrays` in `value`, with `selection` clamped to their shape."""
    with np.errstate(all="ignore"):
        arrays = dict(arrays)
        if len(arrays) == 2 and arrays["before"].shape == arrays["after"].shape:
            difference = arrays["difference"] = _compute_difference(arrays["before"], arrays["after"])
            if difference.any():
                value.worst = [
                    int(i) for i in np.unravel_index(np.argmax(_to_float64(abs(difference))), difference.shape)
                ]
        else:
            value.missing["difference"] = "the shapes differ" if len(arrays) == 2 else "both values are required"
        value.statistics = {version: _compute_statistics(x) for version, x in arrays.items()}
        preferred: tuple[Version, ...] = selection.version, "after", "before"
        value.version = next((version for version in preferred if version in arrays), None)
        if value.version is None or not (x := arrays[value.version]).size:
            return
        value.at = [max(0, min(index, size - 1)) for index, size in zip([*selection.at, *[0] * x.ndim], x.shape)]
        value.axes = _choose_axes(x.shape, selection.axes)
        value.edges, value.counts = _compute_histogram(x)
        value.plane = _build_slice(x, arrays.get("difference"), value.at, value.axes)
        for version, other in arrays.items():
            if other.shape == x.shape:
                value.statistics[version].element = _format_element(other[tuple(value.at)], version == "difference")
