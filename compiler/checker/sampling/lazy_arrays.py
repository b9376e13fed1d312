"""Arrays whose elements are computed on request."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import TensorType
from passlens.compiler.ops.eval_context import Array
from passlens.compiler.ops.indexing import ElementIndex, linearize_coordinates

PERIOD = 17
"""The period of a periodic `HashedArray` in its linear index. It divides few sizes, and so few strides."""
_MULTIPLIERS = 0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93, 0xC2B2AE3D27D4EB4F
_MASK = (1 << 64) - 1


class LazyArray(Protocol):
    """An array that is not allocated."""

    @property
    def type(self) -> TensorType: ...

    def read_elements(self, index: ElementIndex) -> Array:
        """Return the elements at `index`, as an array that broadcasts to its shape."""


type LazyValue = LazyArray | tuple[LazyValue, ...]


class BudgetExceeded(CannotExecute):
    """An evaluation needs more elements than its `Budget` allows."""


class Budget:
    """Limits the elements that one evaluation computes, and with them its memory."""

    def __init__(self, limit: float) -> None:
        self.limit, self.spent = limit, 0

    def charge_cost(self, element_count: int) -> None:
        """Count `element_count` elements before they are computed. Raises `BudgetExceeded` past the limit."""
        if self.spent + element_count > self.limit:
            raise BudgetExceeded(f"one element of it depends on over {self.limit:,.0f} others")
        self.spent += element_count


@dataclass(frozen=True)
class StoredArray:
    """An allocated array, which is the same on every device."""

    type: TensorType
    array: Array

    def read_elements(self, index: ElementIndex) -> Array:
        return np.asarray(self.array[index.coordinates])


@dataclass(frozen=True)
class MappedArray:
    """The elementwise function `transform` of `source`."""

    source: LazyArray
    transform: Callable[[Array], Array]

    @property
    def type(self) -> TensorType:
        return self.source.type

    def read_elements(self, index: ElementIndex) -> Array:
        return self.transform(self.source.read_elements(index))


@dataclass(frozen=True)
class HashedArray:
    """Each element is the entry of `table` that a hash of `seed` and the element's index selects."""

    type: TensorType
    table: Array
    """One-dimensional. Its size is a power of two."""
    seed: int = 0
    spread: float = 0
    """The largest fraction by which the hash also scales an element down, so that elements are distinct."""
    is_per_device: bool = False
    is_periodic: bool = False
    edge: tuple[int, float] | None = None
    """A coordinate (-1 is the last), and what is added to an element for each dimension in which it has that one."""

    def _hash_index(self, index: ElementIndex) -> Array:
        shape, offset = self.type.shape, (self.seed + 1) * _MULTIPLIERS[1] & _MASK
        if self.is_periodic:
            terms = [(linearize_coordinates(index.coordinates, shape) % PERIOD, 1)]
        else:
            terms = [(x, math.prod(shape[d + 1 :])) for d, x in enumerate(index.coordinates) if shape[d] != 1]
        # The product of the linear index distributes over the coordinates, of which the small ones are summed first.
        hashes = np.asarray(offset, np.uint64)
        for x, stride in sorted(terms, key=lambda term: term[0].size):
            hashes = np.asarray(np.asarray(x, np.int64).view(np.uint64) * (stride * _MULTIPLIERS[0] & _MASK) + hashes)
        if self.is_per_device and index.device is not None:
            hashes = np.asarray(hashes + index.device.astype(np.uint64) * _MULTIPLIERS[2])
        hashes ^= hashes >> 32
        hashes *= _MULTIPLIERS[1]
        return hashes

    def read_elements(self, index: ElementIndex) -> Array:
        hashes = self._hash_index(index)
        elements = self.table.take(np.asarray(hashes >> 65 - self.table.size.bit_length()).view(np.int64))
        if self.spread:
            elements = elements * (1 - (hashes >> 16).astype(np.uint32) * (self.spread / 2**32))
        if self.edge:
            coordinate, increment = self.edge
            counts = sum(x == coordinate % size for x, size in zip(index.coordinates, self.type.shape))
            elements = elements / 16 + increment * counts
        return np.asarray(elements)


def flatten_lazy_value(value: LazyValue) -> Iterator[LazyArray]:
    """Yield the arrays in `value`, in order."""
    if isinstance(value, tuple):
        for element in value:
            yield from flatten_lazy_value(element)
    else:
        yield value


def read_whole_array(array: LazyArray, budget: Budget, device: Array | None = None) -> Array:
    """Return all elements of `array` on the one `device`."""
    shape = array.type.shape
    budget.charge_cost(math.prod(shape))
    if 0 in shape:
        return np.zeros(shape, array.type.dtype.float64_dtype)
    return np.broadcast_to(array.read_elements(ElementIndex(np.indices(shape, sparse=True), device)), shape)
