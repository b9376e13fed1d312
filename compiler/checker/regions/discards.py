"""Finds the slices, selections and zero padding that may discard the elements which a change affects."""

from collections.abc import Collection

from passlens.compiler.ops import Trait, has_trait

from .expression_graph import MAX_CONSTANT_SIZE, Expression, ExpressionGraph

_MAX_CONE_SIZE, _MAX_FAR_CONE_SIZE = 64, 256
_MAX_PADDING_DISTANCE = 4


def can_dilute(expression: Expression) -> bool:
    """Return whether `expression` may combine many elements, so that samples of it can miss a difference in one."""
    return not any(has_trait(expression.op, trait) for trait in (Trait.ELEMENTWISE, Trait.MOVES, Trait.UNPACKS))


def _can_select(expression: Expression) -> bool:
    is_selection = len(expression.inputs) == 3 and not can_dilute(expression)
    return is_selection or has_trait(expression.op, Trait.SELECTS)


def _is_padded(expression: Expression, distance: int = _MAX_PADDING_DISTANCE) -> bool:
    inputs = expression.inputs
    if not (distance and inputs and has_trait(expression.op, Trait.EXACT)):
        return False
    if len(inputs) == 1:
        return _is_padded(inputs[0], distance - 1)
    moves_constant = any(x.constant_size < MAX_CONSTANT_SIZE and x.op.type != inputs[0].op.type for x in inputs)
    return has_trait(expression.op, Trait.MOVES) and not _can_select(expression) and moves_constant


def multiplies_padding(expression: Expression) -> bool:
    """Return whether `expression` is a product of two padded arrays, where zeros of one cancel the other's padding."""
    return can_dilute(expression) and sum(map(_is_padded, expression.inputs)) > 1


def _list_results(graph: ExpressionGraph) -> set[Expression]:
    return {*graph.outputs, *graph.effects, *(source for x in graph.expressions for source in x.arguments)}


def find_discarding_cone(roots: Collection[Expression], graph: ExpressionGraph) -> tuple[list[Expression], bool]:
    """Return the users of `roots` in `graph` that cannot dilute a difference, and whether one of them may discard it.

    Left out are those that an output, a loop or any other instruction reads.
    """
    reached, escaping = dict.fromkeys(roots), _list_results(graph)
    for x in graph.expressions:
        if x not in reached and not reached.keys().isdisjoint(x.inputs):
            if len(reached) < _MAX_CONE_SIZE and not can_dilute(x):
                reached[x] = None
            else:
                escaping.update(x.inputs)
    users = [x for x in reached if x not in roots]
    return [x for x in users if x not in escaping], any(map(_can_select, users))


def is_discardable(roots: Collection[Expression], graph: ExpressionGraph) -> bool:
    """Return whether each path from `roots` to a result of `graph` soon passes an instruction that may discard."""
    reached = set(roots)
    for x in graph.expressions:
        if not reached.isdisjoint(x.inputs) and not (_can_select(x) or multiplies_padding(x)):
            reached.add(x)
    return len(reached) <= _MAX_FAR_CONE_SIZE and reached.isdisjoint(_list_results(graph))
