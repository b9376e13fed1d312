"""Extracts the two sides of an equality as two small modules with the same parameters."""

import heapq
from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from passlens.compiler.dialects.distributed.process_grid import count_devices
from passlens.compiler.ir import DYNAMIC
from passlens.compiler.ir.dtypes import INDEX
from passlens.compiler.ir.types import count_elements, is_shaped
from passlens.compiler.ops import Trait, has_trait
from passlens.compiler.ops.uninterpreted import is_uninterpreted

from .cut_points import Equality, GraphMatch
from .expression_graph import MAX_CONSTANT_SIZE, Expression, ExpressionGraph, get_index
from .loop_counters import find_counter_range
from .operation_keys import compute_digest
from .per_device import DeviceIndexer, has_collectives
from .region_side import RegionSide

WHOLE_MODULE = 1 << 30
"""The depth at which a region's boundary is the module's parameters."""
_BEFORE, _AFTER, _BOTH = 1, 2, 3
_MAX_INLINE_CONSTANT_SIZE = 24
_MAX_REDUCED_SIZE = 1 << 20
_MAX_LINK_DEPTH = 8
"""How far a value that only one side reads is followed, in search of the values that the other side reads."""


@dataclass(frozen=True, eq=False)
class RegionPair:
    """The instructions with which two snapshots compute the same thing from the same boundary values."""

    equality: Equality
    boundary: Sequence[Expression]
    before: RegionSide
    after: RegionSide
    shared: Collection[Expression]
    """The expressions of the earlier snapshot that both sides contain. They read only the boundary and each other."""
    counter_ranges: Mapping[int, range]
    """For each boundary value that counts a loop's iterations, by position, the values that it takes."""
    stacked_roots: Collection[int] = ()
    """The positions of the roots whose first dimension is the device."""

    @cached_property
    def digest(self) -> str:
        """Equal for pairs that differ only in names, in any process."""
        types = [value.op.type for value in self.boundary]
        sides = self.before.list_structure(), self.after.list_structure()
        return compute_digest(types, self.equality.value_count, self.counter_ranges, sides)

    @property
    def instruction_count(self) -> int:
        return len(self.before.expressions) + len(self.after.expressions) - len(self.shared)


def _can_be_generated(expression: Expression) -> bool:
    """Return whether arbitrary values of its type can stand for `expression`. Sizes must stay consistent."""
    type = expression.op.type
    if not is_shaped(type) or expression.constant_size <= _MAX_INLINE_CONSTANT_SIZE:
        return False
    sizes = [count_elements(source.op.type) for source in expression.inputs]
    if has_trait(expression.op, Trait.MOVES) and sizes == [1] and count_elements(expression.op.type) > 1:
        return False  # a broadcast scalar meets each index that it is compared with, unlike independent elements
    return type.dtype is not INDEX and type.dtype.kind != "opaque" and DYNAMIC not in type.shape


def _is_opaque(expression: Expression) -> bool:
    """Return whether `expression` is too costly, or too uninformative, to enlarge a region with."""
    sources = (expression, *expression.inputs[:1]) if has_trait(expression.op, Trait.UNPACKS) else (expression,)
    return any(x.control or is_uninterpreted(x.op) or has_trait(x.op, Trait.RANDOM) for x in sources)


def _is_long_reduction(expression: Expression, includes_counts: bool) -> bool:
    """Return whether `expression` combines floats of a large array. Sampling would give it few terms, and often 0.

    With `includes_counts`, integers count too, other than the indices that a reduction returns next to their values.
    """
    op = expression.op
    if includes_counts and has_trait(op, Trait.UNPACKS) and len(expression.inputs[0].inputs) <= 2:
        return _is_long_reduction(expression.inputs[0], True)
    is_reduction = has_trait(op, Trait.COMBINERS) or "precision" in op.attrs or (includes_counts and bool(op.regions))
    return (
        is_reduction
        and (includes_counts or op.dtype.is_inexact)
        and any(count_elements(x.op.type) > _MAX_REDUCED_SIZE for x in (expression, *expression.inputs))
    )


def _find_earlier_part(
    starts: Sequence[tuple[Expression, int]],
    is_replaced: Callable[[Expression], bool],
    depth: int,
    stops_at_counts: bool,
    aliases: Mapping[Expression, Expression],
    included: Collection[Expression] = (),
) -> tuple[dict[Expression, int], list[Expression]]:
    """Walk from `starts` toward their producers. Return the sides that contain each expression, and the boundary."""
    sides: dict[Expression, int] = {}
    distances: dict[Expression, tuple[int, int]] = {}
    heap: list[tuple[int, Expression]] = []
    queued_counts = [0, 0, 0, 0]

    def visit_expression(expression: Expression, side: int, distance: tuple[int, int]) -> None:
        known = sides.get(expression, 0)
        if not known:
            heapq.heappush(heap, (-expression.index, expression))
        sides[expression], distances[expression] = known | side, min(distance, distances.get(expression, distance))
        queued_counts[known] -= 1
        queued_counts[known | side] += 1

    for start in starts:
        visit_expression(*start, (0, 0))
    boundary = []
    while heap:
        expression = heapq.heappop(heap)[1]
        side, (shared_distance, link_distance) = sides[expression], distances[expression]
        queued_counts[side] -= 1
        is_removed = side == _BEFORE and is_replaced(expression)
        if expression.is_leaf:
            is_inside = False
        elif depth == WHOLE_MODULE or is_removed or expression in included or not _can_be_generated(expression):
            is_inside = True
        elif _is_opaque(expression):
            is_inside = False
        elif side != _BOTH and link_distance < _MAX_LINK_DEPTH and queued_counts[_BOTH ^ side] + queued_counts[_BOTH]:
            is_inside, link_distance = True, link_distance + 1
        else:
            is_inside = shared_distance < depth and not _is_long_reduction(expression, stops_at_counts)
            shared_distance += 1
            is_inside = is_inside or (depth > 0 and expression.constant_size < MAX_CONSTANT_SIZE)
        if is_inside:
            for source in expression.inputs:
                visit_expression(aliases.get(source, source), side, (shared_distance, link_distance))
        else:
            boundary.append(expression)
    for expression in boundary:
        del sides[expression]
    # Two results of one loop may be equal, which a generated value for one of them would hide.
    if elements := {x for x in boundary if has_trait(x.op, Trait.UNPACKS) and x.inputs[0] in sides}:
        return _find_earlier_part(starts, is_replaced, depth, stops_at_counts, aliases, {*included, *elements})
    return sides, boundary


def _add_device_index(pair: RegionPair) -> RegionPair:
    if not (has_collectives(pair.before) or has_collectives(pair.after)):
        return pair
    indexer = DeviceIndexer(pair.before, pair.after, pair.equality.value_count)
    boundary, shared = indexer.boundary, dict.fromkeys([*indexer.shared, *pair.shared])
    ranges = {index: values for index, values in pair.counter_ranges.items() if boundary[index] is pair.boundary[index]}
    return RegionPair(pair.equality, boundary, indexer.before, indexer.after, shared, ranges, indexer.stacked_roots)


class RegionExtractor:
    """Extracts regions from two graphs, given the expressions of the later one that equal those of the earlier."""

    def __init__(
        self,
        before: ExpressionGraph,
        after: ExpressionGraph,
        equivalents: Mapping[Expression, Expression],
        duplicates: Mapping[Expression, Expression] | None = None,
    ) -> None:
        """`duplicates` is that of the `GraphMatch` whose equalities are extracted."""
        self._merged: dict[Expression, list[Expression]] = {}
        for old, new in (duplicates or {}).items():
            self._merged.setdefault(new, [equivalents[new]]).append(old)
        self._before, self._after, self._equivalents = before, after, equivalents
        self._retained = {*equivalents.values(), *(duplicates or ())}
        self._has_devices = count_devices(after.module) > 1

    def _find_aliases(self, equality: Equality) -> dict[Expression, Expression]:
        """Return, for expressions of both graphs that have merged, the first of them in the earlier graph."""
        # A claim may assume only those on earlier expressions, so that none proves itself.
        limit = min(map(get_index, equality.after), default=0)
        groups = ((new, old_values) for new, old_values in self._merged.items() if new.index < limit)
        return {x: min(old_values, key=get_index) for new, old_values in groups for x in (new, *old_values)}

    def extract_pair(self, equality: Equality, depth: int = 0, stops_at_counts: bool = False) -> RegionPair:
        """Return the region of `equality`, enlarged toward its producers by `depth` instructions that both share.

        With `stops_at_counts`, a long reduction of integers is a boundary value, as one of floats always is.
        """
        aliases = self._find_aliases(equality)
        equivalents = ChainMap(aliases, self._equivalents) if aliases else self._equivalents  # type: ignore[arg-type]
        is_own = equality.is_cut_point or not equality.value_count
        new_values = dict.fromkeys(root for root in equality.after if is_own or root not in equivalents)
        pending, read = list(new_values), [equivalents[root] for root in equality.after if root not in new_values]
        for new in pending:
            for source in new.inputs:
                if source in equivalents:
                    read.append(equivalents[source])
                elif source not in new_values:
                    new_values[source] = None
                    pending.append(source)
        starts = [*((old, _BEFORE) for old in equality.before), *((old, _AFTER) for old in read)]
        claimed = equality.before if is_own else ()
        sides, boundary = _find_earlier_part(
            starts, lambda old: old in claimed or old not in self._retained, depth, stops_at_counts, aliases
        )
        boundary = self._before.parameters if depth == WHOLE_MODULE else boundary[::-1]
        # A carried state without a counterpart is a value that only the later snapshot has.
        boundary = [*boundary, *(new for new in new_values if new.is_leaf)]
        old_values = sorted(sides, key=get_index)
        own = sorted((new for new in new_values if not new.is_leaf), key=get_index)
        before_part = [old for old in old_values if sides[old] & _BEFORE]
        after_part = [*(old for old in old_values if sides[old] & _AFTER), *own]
        roots = [root if root in new_values else equivalents[root] for root in equality.after]
        root = equality.before[0] if equality.before else None
        states = ((index, x) for index, x in enumerate(boundary) if x.control and self._before.contains_expression(x))
        ranges = {index: values for index, x in states if (values := find_counter_range(self._before, x, root))}
        # Sampling cuts shared reductions short, so a root that the later side reads and recomputes is not shared.
        unshared = claimed if equality.is_cut_point else ()
        pair = RegionPair(
            equality,
            boundary,
            RegionSide(self._before, boundary, before_part, equality.before, aliases),
            RegionSide(self._after, boundary, after_part, roots, equivalents, self._before),
            dict.fromkeys(old for old in old_values if sides[old] == _BOTH and old not in unshared),
            ranges,
        )
        return _add_device_index(pair) if self._has_devices else pair


def find_changed_regions(match: GraphMatch) -> list[RegionPair]:
    """Return a region for each equality that `match` assumes. With none, the snapshots are equal for all inputs."""
    if not match.equalities:
        return []
    extractor = RegionExtractor(match.before, match.after, match.equivalents, match.duplicates)
    return [extractor.extract_pair(equality) for equality in match.equalities]
