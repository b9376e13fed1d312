"""Compares the order that tokens give to effects and to the loops and branches that contain effects.

The expression graph does not hold that order, since a loop's tokens are invariants there.
"""

import itertools
from collections.abc import Iterator

from passlens.compiler.ir import TOKEN, Module
from passlens.compiler.ir.types import iter_leaves

from .cut_points import GraphMatch
from .expression_graph import Control, Expression, ExpressionGraph


def _find_token_ancestors(module: Module) -> dict[str, set[str]]:
    """Map each instruction to those in its region that precede it through tokens."""
    ancestors: dict[str, set[str]] = {}
    for region in module.regions:
        for op in region.ops:
            sources = [x for x in op.operands if x in region.by_name and TOKEN in iter_leaves(region.by_name[x].type)]
            ancestors[op.name] = {*sources, *(name for source in sources for name in ancestors.get(source, ()))}
    return ancestors


def _is_earlier(first: tuple[str, ...], second: tuple[str, ...], ancestors: dict[str, set[str]]) -> bool:
    """`first` and `second` are the names of an instruction's callers, and its own."""
    return next((a in ancestors.get(b, ()) for a, b in zip(first, second) if a != b), False)


def _iter_lost_orders(match: GraphMatch) -> Iterator[tuple[str, str, bool]]:
    """Yield the names of two effects, one of them a loop or a branch, if tokens no longer put the first one first.

    The third item says whether they now put the second one first.
    """
    before, after = match.before, match.after
    if not any(x.control for x in after.effect_paths) or len(after.effect_paths) < 2:
        return
    controls = {x.control: x for x in before.effect_paths if x.control}
    earlier: dict[Expression, tuple[str, ...]] = {}
    for new in after.effect_paths:
        old = controls.get(match.controls[new.control]) if new.control in match.controls else match.equivalents.get(new)
        if old in before.effect_paths:
            earlier[new] = before.effect_paths[old]
    old_ancestors, new_ancestors = (_find_token_ancestors(graph.module) for graph in (before, after))
    for first, second in itertools.permutations(earlier, 2):
        paths = after.effect_paths[first], after.effect_paths[second]
        was_ordered = (first.control or second.control) and _is_earlier(earlier[first], earlier[second], old_ancestors)
        if was_ordered and not _is_earlier(*paths, new_ancestors):
            yield paths[0][-1], paths[1][-1], _is_earlier(paths[1], paths[0], new_ancestors)


def _orders_iterations(graph: ExpressionGraph, loop: Control) -> bool:
    """Return whether the tokens that the body of `loop` returns follow all of its effects."""
    results, ancestors = loop.op.regions[-1].results, _find_token_ancestors(graph.module)
    preceding = {*results, *(name for result in results for name in ancestors.get(result, ()))}
    return not any(preceding.isdisjoint(graph.effect_paths[x]) for x in loop.effects[-1])


def find_reversed_effects(match: GraphMatch) -> tuple[str, str] | None:
    """Return the names of two effects, one of them a loop or a branch, if the second came first before the pass."""
    return next(((second, first) for first, second, is_reversed in _iter_lost_orders(match) if is_reversed), None)


def find_unordered_effects(match: GraphMatch) -> str | None:
    """Describe an order that tokens no longer give to the effects of a loop or a branch.

    That is only a suspicion: a tuple or a call may have joined two independent chains of tokens before the pass.
    """
    for first, second, _ in _iter_lost_orders(match):
        return f"no token puts the side effects of {first} before those of {second} any more"
    for new, old in match.controls.items():
        is_candidate = new.states and any(new.effects[-1:]) and any(old.effects[-1:])
        if is_candidate and _orders_iterations(match.before, old) and not _orders_iterations(match.after, new):
            return f"no token orders the side effects of successive iterations of {new.op.name} any more"
    return None
