"""Finds the update windows of a scatter that cover given elements of its result."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from passlens.compiler.ir import Shape
from passlens.compiler.ops.constraints import take_at
from passlens.compiler.ops.eval_context import Array
from passlens.compiler.ops.indexing import (
    ZERO,
    Coordinate,
    ElementContext,
    apply_coordinate,
    delinearize_coordinates,
    linearize_coordinates,
)

MAX_JOINED_WINDOWS = 1 << 19
"""The starts of more windows than this are not all read."""
_NEIGHBORHOOD_RADIUS = 2
_FOLDING_MODULUS = 5


class Windows(NamedTuple):
    """The windows that may cover each requested element, in order on a new leading axis."""

    batch: Sequence[Array]
    """Their coordinates in the batch of windows."""
    offsets: Sequence[Array]
    """The element's coordinates in each."""
    is_covering: Array


def clamp_start(start: Array, limit: int) -> Array:
    """Return the integers `start` as int64, clamped to the range from 0 to `limit`."""
    signed = np.minimum(start, 1 << 62) if start.dtype == np.uint64 else start
    return np.minimum(np.maximum(signed.astype(np.int64, copy=False), 0), limit)


class WindowSearch:
    """Serves one request of `ctx`, for a batch of `batch_shape` windows of `sizes`."""

    def __init__(
        self, ctx: ElementContext, sizes: Shape, batch_shape: Shape, read: Callable[[Sequence[Array]], dict[int, Array]]
    ) -> None:
        """`read` returns, for batch coordinates, the windows' starts in each indexed dimension."""
        self._ctx, self._sizes, self._batch_shape, self._read = ctx, sizes, batch_shape, read
        self._shape, self._position = ctx.operands[0].shape, ctx.index.coordinates
        self._axis_shape = (-1,) + (1,) * len(ctx.index.shape)

    def _read_starts(self, batch: Sequence[Array]) -> tuple[dict[int, Array], Array]:
        """Return the starts of the windows at `batch`, and which of those windows are in bounds."""
        starts, is_valid = {}, np.True_
        for d, start in self._read(batch).items():
            starts[d] = clamp_start(start, self._shape[d])
            is_valid = is_valid & (start >= 0) & (starts[d] <= self._shape[d] - self._sizes[d])
        return starts, is_valid

    def _locate_elements(self, batch: Sequence[Array], starts: dict[int, Array], is_valid: Array) -> Windows:
        offsets = []
        for d, (x, size) in enumerate(zip(self._position, self._sizes)):
            offset, is_inside = apply_coordinate(Coordinate(d), x - starts.get(d, ZERO), size)
            offsets.append(offset)
            is_valid = is_valid & is_inside
        return Windows(batch, offsets, is_valid)

    def _sort_windows(self) -> tuple[dict[int, Array], Array, Array]:
        """Return the starts of all windows, their sorted keys, and the window that has each key."""
        starts, is_valid = self._read_starts(np.indices(self._batch_shape, sparse=True))
        starts = {d: np.broadcast_to(x, self._batch_shape).reshape(-1) for d, x in starts.items()}
        joined = [d for d in starts if self._sizes[d] == 1]
        keys = linearize_coordinates([starts[d] for d in joined], take_at(self._shape, joined))
        keys = np.where(np.broadcast_to(is_valid, self._batch_shape).reshape(-1), keys, -1)
        # Sorting each key with its position is stable, and several times as fast as a stable argsort.
        if math.prod(take_at(self._shape, joined)) << (bit_count := keys.size.bit_length()) < 1 << 63:
            tagged = np.sort(keys << bit_count | np.arange(keys.size))
            return starts, tagged >> bit_count, tagged & (1 << bit_count) - 1
        order = np.argsort(keys, kind="stable")
        return starts, keys[order], order

    def _join_windows(self) -> Windows:
        """Join all windows to the elements, by their starts in the dimensions where they are one element wide."""
        starts, keys, order = self._ctx.get_table(self._sort_windows)
        joined = [d for d in starts if self._sizes[d] == 1]
        requested = linearize_coordinates(take_at(self._position, joined), take_at(self._shape, joined))
        first, last = (np.searchsorted(keys, requested, side) for side in ("left", "right"))
        self._ctx.note_branch(first)
        (terms,) = self._ctx.select_terms([max(int((last - first).max()), 1)]).coordinates
        ranks = first + terms.reshape(self._axis_shape)
        windows = order[np.minimum(ranks, len(order) - 1)]
        batch = delinearize_coordinates(windows, self._batch_shape)
        return self._locate_elements(batch, {d: x[windows] for d, x in starts.items()}, ranks < last)

    def _search_neighborhood(self) -> Windows | None:
        """Return the windows at about an element's own position in the batch, if they start there, as in pooling."""
        if len(self._batch_shape) != len(self._shape):
            return None
        widths = [1 if n == size else 2 * _NEIGHBORHOOD_RADIUS + 1 for n, size in zip(self._batch_shape, self._shape)]
        steps = delinearize_coordinates(np.arange(math.prod(widths)).reshape(self._axis_shape), widths)
        batch, exists = [], np.True_
        for d, (x, step, count) in enumerate(zip(self._position, steps, self._batch_shape)):
            center = x * count // self._shape[d]
            coordinate, is_inside = apply_coordinate(Coordinate(d, 1, -(widths[d] // 2)), center + step, count)
            batch.append(coordinate)
            exists = exists & is_inside
        starts, is_valid = self._read_starts(batch)
        for d, start in starts.items():
            reach = widths[d] * -(-self._shape[d] // self._batch_shape[d])
            if (is_valid & (abs(start - self._position[d]) >= reach)).any():
                return None
        return self._locate_elements(batch, starts, is_valid & exists)

    def _fold_windows(self) -> Windows:
        """Let a few selected windows stand for all: each covers the elements that have the checksum of its start."""
        terms = self._ctx.select_terms(self._batch_shape)
        if terms.size == math.prod(self._batch_shape):
            return self._join_windows()
        components = enumerate(self._read(terms.coordinates).items())
        distances = ((component, start.astype(np.int64) - self._position[d]) for component, (d, start) in components)
        checksum = sum((component % (_FOLDING_MODULUS - 1) + 1) * x for component, x in distances)
        is_covering = (checksum % _FOLDING_MODULUS == 0) & np.ones(terms.size, bool).reshape(self._axis_shape)
        return Windows(terms.coordinates, [x % size for x, size in zip(self._position, self._sizes)], is_covering)

    def find_windows(self) -> Windows:
        """Return the windows that may cover each requested element."""
        if math.prod(self._batch_shape) <= MAX_JOINED_WINDOWS:
            return self._join_windows()
        return self._search_neighborhood() or self._fold_windows()
