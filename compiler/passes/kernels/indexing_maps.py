"""Applies the indexing maps of instructions to the symbolic indices of a kernel."""

import math
from collections.abc import Iterable, Mapping, Sequence

from passlens.compiler.ir import Op, Region, Shape, TensorType
from passlens.compiler.ir.dtypes import PRED
from passlens.compiler.ops import Trait, has_trait
from passlens.compiler.ops.constraints import take_at
from passlens.compiler.ops.indexing import DimensionMap, Relinearization
from passlens.compiler.ops.op_queries import get_indexing_maps

from .index_expressions import Index, Shifted, create_index, delinearize_index, linearize_index, sum_weighted

_ASSOCIATIVE = ("add", "multiply", "maximum", "minimum", "and", "or", "xor")


def map_operand_index(op: Op, shape: Shape, index: Index) -> Index | None:
    """Return the index that `op` reads in an operand of `shape` for the result `index`, or None if not unique."""
    if math.prod(shape) == 1:
        return Index()
    if op.kind in ("copy", "map") or has_trait(op, Trait.ELEMENTWISE):
        return index
    operand = Op("operand", "parameter", TensorType(PRED, shape))
    is_move = len(op.operands) == 1 and has_trait(op, Trait.MOVES) and not has_trait(op, Trait.LAYOUTS)
    if not (maps := get_indexing_maps(op, [operand]) if is_move else None):
        return None
    if isinstance(maps[0], Relinearization):
        return index
    return _apply_dimension_map(maps[0], delinearize_index(index, op.shape), shape)


def _apply_dimension_map(
    dimension_map: DimensionMap, position: Sequence[Index], shape: Shape, terms: Iterable[Index] = ()
) -> Index:
    """Return the index into `shape` for the result's `position`, with `terms` in the dimensions that are read whole."""
    coordinates, remaining = [], iter(terms)
    for coordinate, size in zip(dimension_map, shape):
        if coordinate is None:
            coordinates.append(next(remaining, Index()))
        elif coordinate.stride < 0:
            coordinates.append(create_index(Shifted(position[coordinate.dimension], -1, coordinate.offset, size)))
        else:
            coordinates.append(sum_weighted([(position[coordinate.dimension], coordinate.stride)], coordinate.offset))
    return linearize_index(coordinates, shape)


class Reduction:
    """The dimensions and the combiner of a `reduce` with one input array."""

    def __init__(self, op: Op, scope: Mapping[str, Op]) -> None:
        self.op, self.input, self.init = op, scope[op.operands[0]], scope[op.operands[1]]
        self._reduced = tuple(sorted(op.attrs["dimensions"]))
        shape = self.input.shape
        self.length = math.prod(take_at(shape, self._reduced))
        self.output_count = math.prod(op.shape)
        last = max((d for d in self._reduced if shape[d] > 1), default=-1)
        self.inner_size = math.prod(shape[last + 1 :])
        """The number of outputs that read adjacent elements: 1 for a row reduction."""
        self.kind = get_reorderable_kind(op.regions[0]) if op.dtype is self.input.dtype else None

    def map_input_index(self, output: Index, step: Index) -> Index:
        """Return the input index that iteration `step` of the reduction reads for the result index `output`."""
        shape, maps = self.input.shape, get_indexing_maps(self.op, [self.input, self.init])
        assert maps and not isinstance(maps[0], Relinearization)
        terms = delinearize_index(step, take_at(shape, self._reduced))
        return _apply_dimension_map(maps[0], delinearize_index(output, self.op.shape), shape, terms)


def get_reorderable_kind(combiner: Region) -> str | None:
    """Return the kind of `combiner`'s only operation if it is associative and commutative, or None."""
    if len(combiner.ops) != 1 or len(combiner.params) != 2:
        return None
    (op,), params = combiner.ops, {param.name for param in combiner.params}
    return op.kind if op.kind in _ASSOCIATIVE and set(op.operands) == params and op.name in combiner.results else None


def find_reductions(ops: Sequence[Op], scope: Mapping[str, Op]) -> list[Reduction]:
    """Return the single-input reductions among `ops`, whose operands are defined in `scope`."""
    return [Reduction(op, scope) for op in ops if op.kind == "reduce" and len(op.operands) == 2]
