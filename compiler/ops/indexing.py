"""Which operand elements an instruction reads for an element of its result.

Kernel generation applies indexing maps to symbolic indices, and sampled evaluation applies them to arrays of indices.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from passlens.compiler.ir import Op, Shape
from passlens.compiler.ir.types import get_shape, is_shaped, iter_leaves

from .constraints import invert_permutation, take_at
from .eval_context import Array, EvaluatorProtocol


class Coordinate(NamedTuple):
    """The operand coordinate `(stride * c + offset) / divisor`, where `c` is the result's coordinate in `dimension`.

    The operand is not read where that is fractional or out of bounds.
    """

    dimension: int
    stride: int = 1
    offset: int = 0
    divisor: int = 1


class Relinearization(NamedTuple):
    """The operand element with the result element's linear index. Each order lists dimensions from major to minor."""

    result_order: Sequence[int]
    operand_order: Sequence[int]


type DimensionMap = Sequence[Coordinate | None]
"""For each dimension of an operand, the coordinate that is read, or None if all are."""
type IndexingMap = DimensionMap | Relinearization
type IndexingRule = Callable[[Op, Sequence[Op]], Sequence[IndexingMap] | None]
"""Given an instruction and its operands' producers, returns a map for each operand, or None if it reads them whole.

The maps start from the first result. One more follows for each further result, unless that is scratch space.
"""


def map_dimensions(dimensions: Iterable[int | None]) -> DimensionMap:
    """Return the map in which operand dimension i has the coordinate of result dimension `dimensions[i]`."""
    return [None if dimension is None else Coordinate(dimension) for dimension in dimensions]


def map_rows(rank: int, *whole: int) -> DimensionMap:
    """Return the identity map of `rank` dimensions, in which the dimensions `whole` are read entirely."""
    return map_dimensions(None if d in whole else d for d in range(rank))


def map_elementwise(op: Op, operands: Sequence[Op]) -> Sequence[IndexingMap] | None:
    """Return the maps of the elementwise instruction `op`, some of whose `operands` may be scalars."""
    shapes = [get_shape(type) for type in iter_leaves(op.type)]
    if not shapes or not all(is_shaped(x.type) and x.shape in ((), shapes[0]) for x in operands):
        return None
    return [map_rows(len(shape)) for shape in (*(x.shape for x in operands), *shapes[1:])]


class ElementIndex:
    """The positions of some elements of an array: int64 arrays that broadcast against each other."""

    def __init__(self, coordinates: Iterable[Array], device: Array | None = None) -> None:
        """`coordinates` has an array for each dimension. `device` says which device holds each element."""
        self.coordinates, self.device = tuple(coordinates), device

    @property
    def arrays(self) -> tuple[Array, ...]:
        return self.coordinates if self.device is None else (*self.coordinates, self.device)

    @cached_property
    def shape(self) -> Shape:
        shapes: set[Shape] = {x.shape for x in self.arrays}
        return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)

    @cached_property
    def key(self) -> object:
        """Equal for indices with equal arrays."""
        return tuple((x.shape, hash(x.tobytes())) for x in self.arrays)

    def with_coordinates(self, coordinates: Iterable[Array]) -> "ElementIndex":
        """Return the index of `coordinates` on the same devices."""
        return ElementIndex(coordinates, self.device)

    def with_device(self, device: Array | None) -> "ElementIndex":
        """Return the index of the same coordinates on `device`."""
        return ElementIndex(self.coordinates, device)

    def transform_arrays(self, transform: Callable[[Array], Array]) -> "ElementIndex":
        """Return the index that has `transform` applied to each array."""
        return ElementIndex(map(transform, self.coordinates), None if self.device is None else transform(self.device))


class Terms(NamedTuple):
    """The terms of a reduction, along a new leading axis of an index."""

    coordinates: Sequence[Array]
    size: int
    weights: Array | None = None
    """How many terms of a sum each stands for."""


class ElementContext(Protocol):
    """The interface of sampled evaluation to an element rule, which returns an array that broadcasts to `index`."""

    op: Op
    operands: Sequence[Op]
    """The producers of the operands."""
    index: ElementIndex
    part: int
    """The position of the requested array among the results."""
    evaluator: EvaluatorProtocol

    def read_operand(self, position: int, index: ElementIndex) -> Array:
        """Return the elements of operand `position` at `index`, as an array that broadcasts to its shape."""

    def read_result(self, index: ElementIndex) -> Array:
        """Return the requested array's own elements at another `index`."""

    def select_terms(self, sizes: Sequence[int], index: ElementIndex | None = None) -> Terms:
        """Return all or some terms of a reduction over `sizes`, for the request's index or another `index`."""

    def evaluate_batch(self, arrays: Sequence[Array], shape: Shape, **attrs: Any) -> Sequence[Array]:
        """Return the results of the ordinary rule on the operands `arrays`, given their `shape` and other `attrs`."""

    def get_table[T](self, compute: Callable[[], T]) -> T:
        """Return what `compute` derives from operands on the one requested device. Other requests may share it."""

    def note_branch(self, selector: Array) -> None:
        """Ask for samples on both sides of the positions in `index` at which the integers `selector` change."""


ZERO = np.zeros((), np.int64)


def linearize_coordinates(coordinates: Sequence[Array], shape: Sequence[int]) -> Array:
    """Return the row-major linear index of `coordinates` in `shape`."""
    total = ZERO
    for coordinate, size in zip(coordinates, shape):
        if size != 1:
            total = coordinate if total is ZERO else total * size + coordinate
    return total


def delinearize_coordinates(linear: Array, shape: Sequence[int]) -> list[Array]:
    """Return the coordinates in `shape` of the row-major indices `linear`."""
    major = next((d for d, size in enumerate(shape) if size != 1), len(shape))
    coordinates = [ZERO] * len(shape)
    for d in reversed(range(major, len(shape))):
        if d == major:
            coordinates[d] = linear
        elif shape[d] != 1:
            quotient = linear // shape[d]
            linear, coordinates[d] = quotient, linear - quotient * shape[d]
    return coordinates


@lru_cache(maxsize=1 << 12)
def pair_reshaped_dimensions(source: Shape, target: Shape) -> Sequence[tuple[slice, slice]]:
    """Return the shortest runs of dimensions that hold the same elements before and after a reshape."""
    pairs, start, first = [], 0, 0
    for stop in range(1, len(source) + 1):
        size, ends = math.prod(source[start:stop]), range(first, len(target) + 1)
        end = next((end for end in ends if math.prod(target[first:end]) == size), None)
        if end is not None:
            pairs.append((slice(start, stop), slice(first, end)))
            start, first = stop, end
    return pairs


def _reshape_coordinates(coordinates: Sequence[Array], source: Shape, target: Shape) -> list[Array]:
    """Each run of dimensions is converted apart, so that independent arrays are not broadcast together."""
    result = [ZERO] * len(target)
    for old, new in pair_reshaped_dimensions(source, target):
        result[new] = delinearize_coordinates(linearize_coordinates(coordinates[old], source[old]), target[new])
    return result


def apply_coordinate(coordinate: Coordinate, source: Array, size: int) -> tuple[Array, Array]:
    """Return `coordinate` at `source`, clamped to a dimension of `size`, and where it reads that dimension."""
    scaled = source * coordinate.stride + coordinate.offset
    clamped = np.minimum(np.maximum(scaled // coordinate.divisor, 0), max(size - 1, 0))
    return clamped, (clamped * coordinate.divisor == scaled) & (size > 0)


def apply_indexing_map(
    indexing_map: IndexingMap, index: ElementIndex, result_shape: Shape, operand_shape: Shape
) -> tuple[ElementIndex, list[Array]]:
    """Return the operand's index for the result's `index`, and conditions that all hold where the operand is read."""
    if isinstance(indexing_map, Relinearization):
        source, target = indexing_map
        shapes = take_at(result_shape, source), take_at(operand_shape, target)
        reshaped = _reshape_coordinates(take_at(index.coordinates, source), *shapes)
        return index.with_coordinates(take_at(reshaped, invert_permutation(target))), []
    coordinates, conditions = [], []
    for coordinate, size in zip(indexing_map, operand_shape):
        if coordinate is None:
            coordinates.append(ZERO)
            continue
        dimension, stride, offset, divisor = coordinate
        value, ends = index.coordinates[dimension], (offset, offset + stride * (result_shape[dimension] - 1))
        if divisor > 1 or min(ends) < 0 or max(ends) >= size:
            value, condition = apply_coordinate(coordinate, value, size)
            conditions.append(condition)
        elif (stride, offset) != (1, 0):
            value = value * stride + offset
        coordinates.append(value)
    return index.with_coordinates(coordinates), conditions


def fill_whole_dimensions(indexing_map: IndexingMap, index: ElementIndex, terms: Iterable[Array]) -> ElementIndex:
    """Return the operand's index for the result's `index`, with `terms` in the dimensions that are read whole."""
    assert not isinstance(indexing_map, Relinearization)
    remaining = iter(terms)
    return index.with_coordinates(index.coordinates[x.dimension] if x else next(remaining) for x in indexing_map)


def choose_elements(ctx: ElementContext, sources: Sequence[tuple[int, ElementIndex, Sequence[Array]]]) -> Array:
    """Return each element from the first of `sources` whose conditions hold: an operand, an index and conditions."""
    choices: list[tuple[Array, Array]] = []
    remaining: Array = np.True_
    for position, index, conditions in sources:
        is_read = remaining
        for condition in conditions:
            ctx.note_branch(condition)
            is_read = is_read & condition
        if is_read.any():
            choices.append((is_read, ctx.read_operand(position, index)))
            remaining = remaining & ~is_read
    result = choices.pop()[1]
    for is_read, elements in choices:
        result = np.where(is_read, elements, result)
    return result


def broadcast_terms(array: Array, terms: Terms, index: ElementIndex) -> Array:
    """Return `array`, which was read at `terms` for `index`, with all terms on its first axis."""
    shape = (1,) * (len(index.shape) + 1 - array.ndim) + array.shape
    return np.broadcast_to(array, (terms.size, *shape[1:]))


def read_per_device(index: ElementIndex, read: Callable[[ElementIndex], Array]) -> Array:
    """Return the elements at `index`, given the function `read` of an index that is on one device."""
    if index.device is None or not index.device.ndim:
        return read(index)
    flat = index.transform_arrays(lambda x: np.broadcast_to(x, index.shape).reshape(-1))
    result = None
    for device in np.unique(index.device):
        is_selected = flat.device == device
        elements = read(ElementIndex((x[is_selected] for x in flat.coordinates), np.asarray(device)))
        result = np.empty(is_selected.size, elements.dtype) if result is None else result
        result[is_selected] = elements
    assert result is not None
    return result.reshape(index.shape)
