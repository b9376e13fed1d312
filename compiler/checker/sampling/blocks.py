"""Evaluates an instruction that has no element rule, on the rows or batch elements that contain the requested ones."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from passlens.compiler.ir import Shape
from passlens.compiler.ops.eval_context import Array
from passlens.compiler.ops.indexing import ZERO, DimensionMap, ElementIndex

from .lazy_arrays import Budget, LazyArray


def count_block_elements(maps: Sequence[DimensionMap], shapes: Sequence[Shape]) -> int:
    """Return how many elements of arrays of `shapes` one result element depends on, according to `maps`."""
    return sum(math.prod(n for x, n in zip(map, shape) if x is None) for map, shape in zip(maps, shapes))


class Block:
    """Some coordinates in each dimension of a result that its operands are mapped to, and all in the others.

    If every array has all of these dimensions or none, the distinct combinations lie along the first. Otherwise, the
    block is the product of the distinct coordinates in each.
    """

    def __init__(self, maps: Sequence[DimensionMap], coordinates: Mapping[int, Array]) -> None:
        """`coordinates` gives the requested coordinates in each dimension of the first result that `maps` use."""
        self._is_batch = all({x.dimension for x in map if x} in (coordinates.keys(), set()) for map in maps)
        self._values: dict[int, Array] = {}
        self._positions: dict[int, Array] = {}
        self._first = min(coordinates, default=-1)
        if self._is_batch and coordinates:
            stacked = np.stack(np.broadcast_arrays(*coordinates.values()))
            values, positions = np.unique(stacked.reshape(len(stacked), -1), return_inverse=True, axis=1)
            self._values = dict(zip(coordinates, values))
            self._positions = dict.fromkeys(coordinates, ZERO) | {self._first: positions.reshape(stacked.shape[1:])}
        else:
            for dimension, x in coordinates.items():
                self._values[dimension], positions = np.unique(x, return_inverse=True)
                self._positions[dimension] = positions.reshape(x.shape)

    def _get_size(self, dimension: int) -> int:
        return 1 if self._is_batch and dimension != self._first else len(self._values[dimension])

    def get_shape(self, map: DimensionMap, shape: Shape) -> Shape:
        """Return the shape of the block of an array of `shape`, which has `map`."""
        return tuple(self._get_size(x.dimension) if x else size for x, size in zip(map, shape))

    def read_block(self, array: LazyArray, map: DimensionMap, budget: Budget, device: Array | None) -> Array:
        """Return the block of the operand `array`, which has `map`, on the one `device`."""
        shape = self.get_shape(map, array.type.shape)
        budget.charge_cost(math.prod(shape))
        grid = np.indices(shape, sparse=True)
        axes = {x.dimension: axis for x, axis in zip(map, grid) if x}
        coordinates = (
            self._values[x.dimension][axes[self._first] if self._is_batch else axis] if x else axis
            for x, axis in zip(map, grid)
        )
        return np.broadcast_to(array.read_elements(ElementIndex(coordinates, device)), shape)

    def select_elements(self, result: Array, map: DimensionMap, index: ElementIndex) -> Array:
        """Return the elements at `index` of a result that has `map`, given its block `result`."""
        return result[tuple(self._positions[x.dimension] if x else c for x, c in zip(map, index.coordinates))]
