"""Chooses small concrete values for a module's dynamic sizes."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from passlens.compiler.analysis.entry_signature import InputSlot
from passlens.compiler.dialects.mlir.view_shapes import INDEX_TYPE
from passlens.compiler.ir import DYNAMIC, Module
from passlens.compiler.ir.types import FlatTensorType, get_shape

from .generator import DYNAMIC_SIZE, generate_candidate_inputs
from .npz import HostArray

_MAX_SIZE = 128
_MAX_STATIC_SIZES = 8
_MAX_SEPARATED_ELEMENTS = 1 << 21
"""The input elements of all attempts to separate sizes, each of which counts at least `_MIN_ATTEMPT_ELEMENTS`."""
_MIN_ATTEMPT_ELEMENTS = 1 << 15

type _Dimension = tuple[int, int]
"""The index of an input, and one of its axes."""


def is_dynamic_slot(slot: InputSlot) -> bool:
    """Return whether `slot` has a dynamic size or is an index, which is usually a size or an offset."""
    return (DYNAMIC in slot.type.shape and not isinstance(slot.type, FlatTensorType)) or slot.type == INDEX_TYPE


def _with_shape(slot: InputSlot, shape: Iterable[int]) -> InputSlot:
    return InputSlot(slot.name, slot.type._replace(shape=tuple(shape)))  # type: ignore[call-arg]


def _with_dynamic_size(slot: InputSlot, size: int) -> InputSlot:
    if DYNAMIC not in slot.type.shape:
        return slot
    return _with_shape(slot, (size if static_size == DYNAMIC else static_size for static_size in slot.type.shape))


def _with_index(sets: Iterator[list[HostArray]], slots: Sequence[InputSlot], index: int) -> Iterator[list[HostArray]]:
    for arrays in sets:
        yield [np.array(index, np.int64) if slot.type == INDEX_TYPE else x for slot, x in zip(slots, arrays)]


def _count_static_sizes(module: Module) -> Counter[int]:
    return Counter(size for op in module.iter_ops() for size in get_shape(op.type) if 1 < size <= _MAX_SIZE)


def iter_size_candidates(module: Module, slots: Sequence[InputSlot]) -> Iterator[Iterator[list[HostArray]]]:
    """Yield the input sets for each choice of sizes. A choice is consistent if `module` runs without a fault.

    The choices include small sizes, the module's static sizes, and sizes that grow with the parameter index, since a
    destination usually follows its source.
    """
    if not any(map(is_dynamic_slot, slots)):
        yield generate_candidate_inputs(module, slots)
        return
    static = _count_static_sizes(module)
    sizes = dict.fromkeys(
        [DYNAMIC_SIZE, 2 * DYNAMIC_SIZE, *dict(static.most_common(_MAX_STATIC_SIZES)), 4 * DYNAMIC_SIZE, 1]
    )
    dynamic = [slot.name for slot in slots if DYNAMIC in slot.type.shape]
    has_index = any(slot.type == INDEX_TYPE for slot in slots)
    growths = (0, DYNAMIC_SIZE) if 1 < len(dynamic) <= DYNAMIC_SIZE else (0,)
    # An index of 0 is tried last, since it empties loops and slices.
    for indices, size, growth in itertools.product(("some", "zero")[: 1 + has_index], sizes, growths):
        sized = [
            _with_dynamic_size(slot, size + growth * dynamic.index(slot.name)) if slot.name in dynamic else slot
            for slot in slots
        ]
        for index in dict.fromkeys((size, 2, 1)) if has_index and indices == "some" else (0,):
            yield _with_index(generate_candidate_inputs(module, sized), slots, index)


def _iter_groups(dimensions: Sequence[_Dimension], ranks: Sequence[int]) -> Iterator[tuple[_Dimension, ...]]:
    """Yield the subsets of `dimensions` with the first one, which may have to be equal, the likeliest first."""
    first, *others = dimensions
    yield (first,)
    yield tuple(x for x in dimensions if x[1] == first[1])
    yield tuple(x for x in dimensions if ranks[x[0]] - x[1] == ranks[first[0]] - first[1])
    for count in range(1, len(dimensions)):
        yield from ((first, *chosen) for chosen in itertools.combinations(others, count))


def separate_sizes(
    module: Module,
    slots: Sequence[InputSlot],
    arrays: Sequence[HostArray],
    try_inputs: Callable[[Sequence[HostArray]], bool],
) -> None:
    """Offer `try_inputs` variants of `arrays` whose dynamic sizes differ from each other and from the static ones.

    A pass that confuses two dimensions shows only if their sizes differ. `try_inputs` returns whether it accepts them.
    """
    if any(slot.type == INDEX_TYPE for slot in slots):  # an index may have to equal a size
        return
    shapes, static = [list(x.shape) for x in arrays], _count_static_sizes(module)
    dynamic = ((index, slot.type.shape) for index, slot in enumerate(slots) if is_dynamic_slot(slot))
    pending = [(index, axis) for index, shape in dynamic for axis, size in enumerate(shape) if size == DYNAMIC]
    budget = _MAX_SEPARATED_ELEMENTS
    while pending:
        size = shapes[pending[0][0]][pending[0][1]]
        equal = [(index, axis) for index, axis in pending if shapes[index][axis] == size]
        new_size = next(x for x in itertools.count(size + 1) if x not in static and all(x not in y for y in shapes))
        settled, tried = tuple(equal[:1]), set() if size in static else {tuple(equal)}
        for group in _iter_groups(equal, list(map(len, shapes))):
            if budget <= 0:
                return
            if group in tried:
                continue
            tried.add(group)
            changed = [
                [new_size if (index, axis) in group else x for axis, x in enumerate(shape)]
                for index, shape in enumerate(shapes)
            ]
            sized = [_with_shape(slot, shape) if is_dynamic_slot(slot) else slot for slot, shape in zip(slots, changed)]
            budget -= max(sum(map(math.prod, changed)), _MIN_ATTEMPT_ELEMENTS)
            if try_inputs(next(generate_candidate_inputs(module, sized))):
                shapes, settled = changed, group
                break
        pending = [dimension for dimension in pending if dimension not in settled]
