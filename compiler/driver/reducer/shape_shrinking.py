"""Shrinks the shapes of two modules together, for as long as they still disagree."""

import itertools
import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from passlens.compiler.errors import PasslensError
from passlens.compiler.ir import Literal, Module, Op, Shape, TensorType, TupleType, Type
from passlens.compiler.ir.types import count_elements, iter_leaves
from passlens.compiler.ops import DEFINITIONS, Trait, Verifier, has_trait
from passlens.compiler.ops.constraints import require, take_at
from passlens.compiler.ops.indexing import Relinearization, pair_reshaped_dimensions
from passlens.compiler.ops.op_queries import get_indexing_maps

TARGET_ELEMENT_COUNT = 1 << 10
"""Shrinking ends once no array is larger."""
_MAX_ATTEMPTS = 200
_EXTENT_ATTRS = ("limits", "sizes", "slice_sizes")
"""Attributes that give an extent in each dimension of the first operand."""

type Pair = tuple[Module, Module]
type Dimension = tuple[int, str, int, int]
"""A module's position in the pair, an instruction, an array in its type, and a dimension of that array."""


def list_dimensions(side: int, op: Op) -> list[list[tuple[Dimension, int]]]:
    """Return the dimensions, with their sizes, of each array that `op` returns."""
    arrays = enumerate(type for type in iter_leaves(op.type) if isinstance(type, TensorType))
    return [[((side, op.name, part, d), size) for d, size in enumerate(type.shape)] for part, type in arrays]


def _link_equal_sizes(dimensions: Sequence[tuple[Dimension, int]]) -> Iterator[tuple[Dimension, Dimension]]:
    return ((a, b) for (a, m), (b, n) in itertools.combinations(dimensions, 2) if m == n)


def _link_operands(side: int, op: Op, operands: Sequence[Op]) -> Iterator[tuple[Dimension, Dimension]]:
    """Yield the pairs of dimensions that `op` needs to shrink by the same factor."""
    inputs, results = [x for operand in operands for x in list_dimensions(side, operand)], list_dimensions(side, op)
    if has_trait(op, Trait.COLLECTIVE) and len(inputs) == len(results):
        # A block shrinks with its global array. A leading device dimension has no counterpart.
        yield from ((a, b) for x, y in zip(inputs, results) for (a, _), (b, _) in zip(x[::-1], y[::-1]))
        return
    maps = get_indexing_maps(op, operands) if op.kind in DEFINITIONS and len(inputs) == len(operands) else None
    if maps is None or not results:
        yield from _link_equal_sizes([x for array in (*inputs, *results) for x in array])
        return
    result, whole = results[0], []
    for indexing_map, array in zip(maps, (*inputs, *results[1:])):
        if isinstance(indexing_map, Relinearization):
            sides = take_at(result, indexing_map.result_order), take_at(array, indexing_map.operand_order)
            shapes = (tuple(size for _, size in dimensions) for dimensions in sides)
            for groups in pair_reshaped_dimensions(*shapes):
                largest = [max(x[group], key=lambda item: item[1], default=None) for x, group in zip(sides, groups)]
                if largest[0] and largest[1]:
                    yield largest[0][0], largest[1][0]
            continue
        for coordinate, dimension in zip(indexing_map, array):
            if coordinate is None:
                whole.append(dimension)
            else:
                yield from _link_equal_sizes([dimension, result[coordinate.dimension]])
    if not has_trait(op, Trait.MOVES):
        mapped = {x.dimension for map in maps if not isinstance(map, Relinearization) for x in map if x}
        unmapped = [x for d, x in enumerate(result) if d not in mapped]
        # The dimensions that one array is reduced over are independent.
        if unmapped or sum(map(bool, inputs)) > 1:
            yield from _link_equal_sizes([*whole, *unmapped])


def group_dimensions(pair: Pair, unlinked: Container[tuple[Dimension, Dimension]] = ()) -> list[dict[Dimension, int]]:
    """Return the sets of dimensions that shrink together, other than `unlinked` pairs, with sizes, largest first."""
    bodies, links = [module.entries[0].body for module in pair], list[tuple[Dimension, Dimension]]()
    groups: dict[Dimension, dict[Dimension, int]] = {}
    for side, body in enumerate(bodies):
        for op in body.by_name.values():
            groups |= {x: {x: size} for array in list_dimensions(side, op) for x, size in array}
            links += _link_operands(side, op, [body.by_name[name] for name in op.operands]) if op.operands else ()
    for ops in zip(*((*body.params, *(body.by_name[name] for name in body.results)) for body in bodies)):
        before, after = (itertools.chain(*list_dimensions(side, op)) for side, op in enumerate(ops))
        links += ((a, b) for (a, _), (b, _) in zip(before, after))
    for a, b in links:
        if groups[a] is not groups[b] and (a, b) not in unlinked:
            groups[a].update(groups[b])
            groups |= dict.fromkeys(groups[b], groups[a])
    return sorted({id(group): group for group in groups.values()}.values(), key=lambda group: -max(group.values()))


def _list_smaller_sizes(group: Mapping[Dimension, int]) -> Iterator[dict[Dimension, int]]:
    """Yield sizes for `group` in the same proportions, the smallest first."""
    divisor = math.gcd(*group.values())
    for factor in dict.fromkeys((2, 4, math.isqrt(divisor), divisor // 2)):
        if 1 < factor < divisor:
            yield {dimension: size // divisor * factor for dimension, size in group.items()}


def resize_module(module: Module, side: int, sizes: Mapping[Dimension, int]) -> Module:
    """Return `module`, at position `side` in its pair, with `sizes`. Raises `InvalidIR` if that is ill formed."""
    function, ops = module.entries[0], dict[str, Op]()

    def resize_type(name: str, type: Type, parts: Iterator[int]) -> Type:
        if isinstance(type, TupleType):
            return TupleType(tuple(resize_type(name, element, parts) for element in type.elements))
        if not isinstance(type, TensorType):
            return type
        part = next(parts)
        return type.with_shape([sizes.get((side, name, part, d), size) for d, size in enumerate(type.shape)])

    for op in (*function.body.params, *function.body.ops):
        type, attrs = resize_type(op.name, op.type, itertools.count()), dict(op.attrs)
        require(
            type == op.type or not isinstance(x := attrs.get("value"), Literal) or x.is_splat, "a literal has a size"
        )
        for name in attrs.keys() & _EXTENT_ATTRS:
            shapes: list[Shape] = [scope[op.operands[0]].shape for scope in (function.body.by_name, ops)]
            attrs[name] = tuple(new if extent == old else extent for extent, old, new in zip(attrs[name], *shapes))
        ops[op.name] = replace(op, type=type, attrs=attrs)
    count, results = len(function.body.params), function.body.results
    params, body = tuple(ops.values())[:count], tuple(ops.values())[count:]
    region = replace(function.body, params=params, ops=body, result_types=tuple(ops[name].type for name in results))
    resized = replace(module, functions={**module.functions, function.name: replace(function, body=region)})
    Verifier().verify_module(resized)
    return resized


def count_largest_array(pair: Pair) -> int:
    """Return the element count of the largest array in the entries of `pair`."""
    return max(count_elements(op.type) for module in pair for op in module.entries[0].body.by_name.values())


def shrink_shapes(pair: Pair, disagrees: Callable[[Pair], bool]) -> Pair:
    """Return the modules `pair`, which have the same signature, with smaller shapes for which `disagrees` holds."""
    rejected: list[dict[Dimension, int]] = []
    # Constants that a device's id selects, such as offsets, would not shrink with the blocks.
    reads_ids = any(has_trait(op, Trait.COLLECTIVE) and not op.operands for x in pair for op in x.iter_ops())
    while count_largest_array(pair) > TARGET_ELEMENT_COUNT:
        groups = (group for group in group_dimensions(pair) if not reads_ids or len(set(group.values())) == 1)
        candidates = (x for group in groups for x in _list_smaller_sizes(group) if x not in rejected)
        sizes = next(candidates, None)
        if sizes is None or len(rejected) >= _MAX_ATTEMPTS:
            break
        with suppress(PasslensError):
            resized = resize_module(pair[0], 0, sizes), resize_module(pair[1], 1, sizes)
            if disagrees(resized):
                pair = resized
                continue
        rejected.append(sizes)
    return pair
