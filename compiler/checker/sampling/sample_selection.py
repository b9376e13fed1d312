"""Chooses the elements of an array at which two computations of it are compared.

A line runs through the array along each dimension, so it crosses every slice, pad, concatenation, tile and mask edge
in that dimension. Where a line is too long to evaluate in full, the edges on it are found by repeated subdivision.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from passlens.compiler.ir import Shape
from passlens.compiler.ops.eval_context import Array
from passlens.compiler.ops.indexing import delinearize_coordinates

_INDEX_LIMITS = (1 << 24, 1 << 31, 1 << 32)
"""Where a linear index stops fitting in float32, int32 and uint32."""
_SUBDIVISION_COUNT = 16
_MAX_EDGES_PER_SELECTOR, _MAX_EDGES = 4, 48
_CORNER_COUNT = 64
_MEAN_END_DISTANCE = 3


class Edge(NamedTuple):
    """Two coordinates on the line along `dimension`, between which an instruction starts to read something else."""

    dimension: int
    low: int
    high: int


class Samples(NamedTuple):
    """Positions in an array."""

    points: Array
    """Of shape (rank, count)."""
    lines: Array
    """For each point, the dimension of the line on which the next point follows it, or -1."""

    @classmethod
    def from_points(cls, points: Array) -> "Samples":
        return cls(points, np.full(points.shape[1], -1))


def concatenate_samples(parts: Sequence[Samples]) -> Samples:
    """Return the samples of all `parts`, in order."""
    return Samples(np.concatenate([x.points for x in parts], 1), np.concatenate([x.lines for x in parts]))


class SampleSelector:
    """Selects samples of an array of `shape`. All lines pass through one random element."""

    def __init__(self, shape: Shape, random: np.random.Generator, is_stacked: bool = False) -> None:
        """If the array `is_stacked` by device, that element is on the last device, which holds any padding."""
        self._shape, self._random, self._size = shape, random, math.prod(shape)
        self._anchor = random.integers(0, np.maximum(np.array(shape, np.int64), 1))
        if is_stacked:
            self._anchor[0] = shape[0] - 1

    def _create_points(self, linear: Array) -> Samples:
        coordinates = [np.broadcast_to(x, linear.shape) for x in delinearize_coordinates(linear, self._shape)]
        return Samples.from_points(np.array(coordinates, np.int64).reshape(len(self._shape), len(linear)))

    def _create_line(self, dimension: int, coordinates: Array) -> Samples:
        points = np.repeat(self._anchor[:, None], len(coordinates), 1)
        points[dimension] = coordinates
        return Samples(points, np.append(np.full(len(coordinates) - 1, dimension), -1))

    def _select_coordinates(self, size: int, count: int) -> Array:
        if size <= count:
            return np.arange(size)
        ends = np.arange(max(count // 16, 1))
        return np.sort(np.concatenate([ends, size - 1 - ends, self._random.integers(0, size, count - 2 * len(ends))]))

    def _select_near_corners(self, count: int) -> Samples:
        """Return `count` points whose coordinates are each near the start, near the end or anywhere."""
        sizes, shape = np.array(self._shape)[:, None], (len(self._shape), count)
        distances = (self._random.geometric(1 / _MEAN_END_DISTANCE, shape) - 1) % sizes
        choices = distances, sizes - 1 - distances, self._random.integers(0, sizes, shape)
        return Samples.from_points(np.choose(self._random.integers(0, len(choices), shape), choices))

    def select_lines(self, length: int) -> Samples:
        """Return a line of at most `length` points along each dimension, and some other points; or all, if fewer."""
        if self._size <= length:
            return self._create_points(np.arange(self._size))
        random_points = self._random.integers(0, self._size, max(length // 32, 1))
        if length == 1:
            return self._create_points(random_points)
        limits = [limit + step for limit in _INDEX_LIMITS if limit < self._size for step in (-1, 0)]
        points = self._create_points(np.concatenate([random_points, np.array([0, self._size - 1, *limits])]))
        lines = (self.select_line(d, length) for d, size in enumerate(self._shape) if size > 1)
        return concatenate_samples([points, self._select_near_corners(length // 8), *lines])

    def select_line(self, dimension: int, length: int) -> Samples:
        """Return a line of at most `length` points along `dimension`."""
        return self._create_line(dimension, self._select_coordinates(self._shape[dimension], length))

    def find_edges(self, samples: Samples, selectors: Iterable[Array]) -> list[Edge]:
        """Return edges on the lines of `samples` at which one of `selectors` changes along its last axis."""
        is_on_line, found = samples.lines[:-1] >= 0, set[int]()
        for selector in selectors:
            if selector.shape[-1:] == samples.lines.shape and is_on_line.size:
                is_change = (selector[..., 1:] != selector[..., :-1]).reshape(-1, is_on_line.size).any(0)
                found.update(self._limit_count(np.flatnonzero(is_change & is_on_line), _MAX_EDGES_PER_SELECTOR))
        positions = self._limit_count(np.array(sorted(found), np.int64), _MAX_EDGES)
        return [Edge(int(samples.lines[i]), *samples.points[samples.lines[i], i : i + 2].tolist()) for i in positions]

    def _limit_count(self, values: Array, count: int) -> list[int]:
        return list(values if len(values) <= count else self._random.choice(values, count, replace=False))

    def subdivide_edges(self, edges: Sequence[Edge]) -> Samples:
        """Return a line from one end of each of `edges` to the other."""
        steps = np.arange(_SUBDIVISION_COUNT + 1)
        lines = (self._create_line(d, np.unique(low + (high - low) * steps // steps[-1])) for d, low, high in edges)
        return concatenate_samples([*lines])

    def select_edge_points(self, edges: Sequence[Edge]) -> Samples:
        """Return points at which `edges` of different dimensions meet, and the points on both sides of each."""
        corners = np.repeat(self._anchor[:, None], _CORNER_COUNT, 1)
        for dimension in {edge.dimension for edge in edges}:
            ends = [end for edge in edges if edge.dimension == dimension for end in edge[1:]]
            corners[dimension] = self._random.choice(ends, _CORNER_COUNT)
        sides = (self._create_line(edge.dimension, np.array(edge[1:])).points for edge in edges)
        return Samples.from_points(np.unique(np.concatenate([corners, *sides], 1), axis=1))
