"""Tells a fault from a wrong cut point without evaluating anything.

Where a pass gives a name another value, it also changes users of that value, whose regions then fail as well.
"""

from collections.abc import Sequence

from passlens.compiler.ir.dtypes import F32
from passlens.compiler.ir.types import get_dtype

from .expression_graph import MAX_CONSTANT_SIZE, Expression, ExpressionGraph
from .loop_counters import collect_ancestors
from .region_pair import RegionPair
from .region_side import RegionSide

_MAX_DISTANCE = 32
"""Regions do not grow further, in instructions."""
_MAX_MASK_DISTANCE = 4


def is_isolated(pair: RegionPair, failed: Sequence[RegionPair], graph: ExpressionGraph) -> bool:
    """Return whether no region among `failed`, apart from copies of `pair`, reads a value that `pair` affects.

    `graph` is the later snapshot.
    """
    others = {root for other in failed if other.digest != pair.digest for root in other.equality.after}
    if not others:
        return True
    distances = dict.fromkeys(pair.equality.after, 0)
    for _ in range(2):  # a carried state precedes its next value
        for expression in graph.expressions:
            sources = [distances[x] for x in (*expression.inputs, *expression.arguments) if x in distances]
            if sources and min(sources) < _MAX_DISTANCE:
                distances.setdefault(expression, min(sources) + 1)
    return others.isdisjoint(distances)


def _find_read_values(side: RegionSide) -> set[Expression]:
    return {source for x in side.expressions for source in side.get_inputs(x)}


def reads_failed_cut_point(pair: RegionPair, failed: Sequence[RegionPair]) -> bool:
    """Return whether `pair` assumes the equality of another region among `failed`, which may be why it fails."""
    roots = {other.equality.after[0] for other in failed if other.equality.is_cut_point and other is not pair}
    before, after = (_find_read_values(side).intersection(pair.boundary) for side in (pair.before, pair.after))
    # Sides that read the same values differ whatever those are, unless one of them is itself matched wrongly.
    count = _MAX_DISTANCE if before != after else len(pair.after.expressions) + _MAX_MASK_DISTANCE
    return not roots.isdisjoint(collect_ancestors(pair.equality.after, count))


def have_common_edit(pair: RegionPair, other: RegionPair) -> bool:
    """Return whether both regions lost one instruction and `other` does not read `pair`, so that it cannot undo it."""
    first, second = (
        {x for x in region.before.expressions if x.constant_size == MAX_CONSTANT_SIZE}
        - {*region.shared, *region.equality.before}
        for region in (pair, other)
    )
    return not first.isdisjoint(second) and not reads_failed_cut_point(other, [pair])


def is_edited_in_place(pair: RegionPair) -> bool:
    """Return whether the sides of `pair` have instructions of the same types. A simplification removes some."""
    before, after = (sorted(str(x.op.type) for x in side.expressions) for side in (pair.before, pair.after))
    return before == after


def reads_mask(pair: RegionPair) -> bool:
    """Return whether `pair` reads integers or Booleans that depend on the inputs, or floats converted from them."""
    values = (y for x in pair.boundary for y in collect_ancestors([x], _MAX_MASK_DISTANCE))
    return any(y.constant_size == MAX_CONSTANT_SIZE and not (get_dtype(y.op.type) or F32).is_inexact for y in values)


def keeps_mask(pair: RegionPair) -> bool:
    """Return whether both sides of `pair` read one Boolean of the inputs. A pass that knew its value would drop it."""
    before, after = map(_find_read_values, (pair.before, pair.after))
    return any(
        x.op.dtype.kind == "bool" and x.constant_size == MAX_CONSTANT_SIZE for x in before & after & {*pair.boundary}
    )
