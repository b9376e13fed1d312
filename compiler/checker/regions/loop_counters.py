"""The values that a loop's counters can take, which passes rely on."""

import bisect
from collections.abc import Callable, Sequence

import numpy as np

from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import Literal, Op
from passlens.compiler.ir.types import count_elements, is_shaped
from passlens.compiler.ops import Trait, has_trait
from passlens.compiler.runtime.interpreter.devices import Platform
from passlens.compiler.runtime.interpreter.evaluator import Evaluator

from .cut_points import GraphMatch
from .expression_graph import Control, Expression, ExpressionGraph, LoopCounters, get_index
from .region_side import RegionSide

_MAX_EXPRESSION_SIZE = 24
_MAX_TRIP_COUNT = 1 << 31
_MIN_INLINED_STATE_SIZE = 1 << 16


def _is_integer_scalar(expression: Expression) -> bool:
    return is_shaped(type := expression.op.type) and type.dtype.is_integer and not type.shape


def collect_ancestors(roots: Sequence[Expression], max_count: int) -> list[Expression]:
    """Return `roots` and what they read, nearest first, up to about `max_count` expressions."""
    found = list(roots)
    for expression in found:
        if len(found) > max_count:
            break
        found += [source for source in dict.fromkeys(expression.inputs) if source not in found]
    return found


def _compile_function(
    graph: ExpressionGraph, root: Expression, states: Sequence[Expression]
) -> Callable[..., int] | None:
    """Return `root` as a function of the integers `states`, or None unless it is small and reads no other leaf."""
    ancestors = collect_ancestors([root], _MAX_EXPRESSION_SIZE)
    inner = sorted((x for x in ancestors if x not in states), key=get_index)
    if len(ancestors) > _MAX_EXPRESSION_SIZE or any(
        x.is_leaf or x.control or has_trait(x.op, Trait.COLLECTIVE) for x in inner
    ):
        return None
    side = RegionSide(graph, states, inner, [root])
    evaluator = Evaluator(side.module, Platform())

    def evaluate_expression(*values: int) -> int:
        arguments = [np.asarray(value).astype(state.op.dtype.compute_dtype) for value, state in zip(values, states)]
        return int(evaluator.run_region(side.body, arguments))

    return evaluate_expression


def _evaluate_constant(graph: ExpressionGraph, expression: Expression) -> int | None:
    function = _compile_function(graph, expression, ())
    return function() if function else None


def _find_progression(graph: ExpressionGraph, state: Expression) -> range | None:
    """Return the values of `state` up to the limit of its type, if it starts at a constant and has a constant step."""
    if not _is_integer_scalar(state) or not state.arguments:
        return None
    start, advance = (
        _evaluate_constant(graph, state.arguments[0]),
        _compile_function(graph, state.arguments[1], [state]),
    )
    if start is None or advance is None or not (step := advance(start) - start):
        return None
    low, high = state.op.dtype.limits
    values = range(start, high if step > 0 else low, step)[:_MAX_TRIP_COUNT]
    samples = [*values[1:3], *values[-2:-1]]
    return values if values and all(advance(value) == value + step for value in samples) else None


def _find_ranges(graph: ExpressionGraph, loop: Control) -> LoopCounters:
    ranges = {state: values for state in loop.states if (values := _find_progression(graph, state))}
    if not loop.states[-1].arguments:
        start, stop, step = [*(_evaluate_constant(graph, bound) for bound in loop.guards), None, None, None][:3]
        if start is None or not step or step < 0:
            return LoopCounters(ranges, _MAX_TRIP_COUNT)
        ranges[loop.states[-1]] = values = range(start, _MAX_TRIP_COUNT - 1 if stop is None else stop, step)
        return LoopCounters(ranges, len(values), stop is not None)
    max_count = min(map(len, ranges.values()), default=0)
    condition = _compile_function(graph, loop.guards[0], list(ranges)) if ranges else None
    if condition is None:
        return LoopCounters(ranges, max_count)

    def has_ended(iteration: int) -> bool:
        return not condition(*(values[iteration] for values in ranges.values()))

    # Doubling finds the first exit even of a condition that becomes true again.
    powers = (1 << exponent for exponent in range(max_count.bit_length()) if 1 << exponent < max_count)
    limit = next(filter(has_ended, powers), max_count)
    return LoopCounters(ranges, bisect.bisect_left(range(limit), True, lo=limit // 2, key=has_ended), True)


def _analyze_loop(graph: ExpressionGraph, loop: Control) -> LoopCounters:
    if loop.counters is None:
        try:
            loop.counters = _find_ranges(graph, loop) if loop.states else LoopCounters({})
        except CannotExecute:
            loop.counters = LoopCounters({})
    return loop.counters


def get_trip_count(graph: ExpressionGraph, loop: Control) -> int | None:
    """Return how often `loop` runs, if its counters alone decide that."""
    counters = _analyze_loop(graph, loop)
    return counters.max_trip_count if counters.is_exact else None


def find_single_iteration_loops(graph: ExpressionGraph) -> set[Op]:
    """Return the HLO loops of `graph` that have a large state and no effects, and whose counter ends them at 1."""
    found, others = set[Op](), set[Op]()
    for loop in graph.controls if graph.module.dialect == "hlo" else ():
        is_large = any(count_elements(state.op.type) >= _MIN_INLINED_STATE_SIZE for state in loop.states)
        bounds = (x.op.attrs.get("value") for guard in loop.guards for x in guard.inputs)
        is_candidate = is_large and any(isinstance(x, Literal) and x.is_splat and x.array == 1 for x in bounds)
        is_single = is_candidate and not any(loop.effects) and get_trip_count(graph, loop) == 1
        (found if is_single else others).add(loop.op)
    return found - others


def keeps_loop_structure(match: GraphMatch) -> bool:
    """Return whether each loop in `match` has as many states and iterations as before, unlike an unrolled one."""
    return all(
        len(new.states) == len(old.states)
        and _analyze_loop(match.after, new).max_trip_count == _analyze_loop(match.before, old).max_trip_count
        for new, old in match.controls.items()
    )


def find_counter_range(graph: ExpressionGraph, state: Expression, root: Expression | None) -> range | None:
    """Return the values that the carried `state` has where `root` is computed, or None if it is not a counter.

    A loop's condition also sees the value that ends the loop. For a result of the loop, that is the only value.
    """
    loop = state.control
    if loop is None or not _is_integer_scalar(state):
        return None
    ranges, trip_count, _ = _analyze_loop(graph, loop)
    if not state.is_leaf:
        values = ranges.get(state.arguments[0], range(0)) if state.arguments else range(0)
        return values[trip_count : trip_count + 1] or values or None
    is_in_condition = root in collect_ancestors(loop.guards, 8 * _MAX_EXPRESSION_SIZE)
    return ranges[state][: max(trip_count + is_in_condition, 1)] or None if state in ranges else None
