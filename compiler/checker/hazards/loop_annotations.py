"""Checks the annotations that XLA's runtime uses in place of a loop's condition and counter."""

import bisect
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import Module, Op, Region
from passlens.compiler.ops import Trait, Value, get_branch, get_loop, has_trait
from passlens.compiler.runtime.interpreter.devices import Platform
from passlens.compiler.runtime.interpreter.evaluator import Evaluator

from .alias_info import ShapeIndex
from .hazard import Hazard, get_extra_attribute
from .scalar_slices import DATA, UNKNOWN, Application, Leaf, Scope, Term, evaluate_term, get_leaves, iter_applications

_MAX_SIMULATED_ITERATIONS = 1024
"""For a counter without a constant step. XLA itself simulates 128 iterations."""
_MAX_TRIP_COUNT = 1 << 62
_CALLERS = WeakKeyDictionary[Region, list[Op]]()


class _Annotations(NamedTuple):
    trip_count: int | None = None
    counter: Leaf | None = None
    start: int = 0
    step: int = 0


def _parse_annotations(op: Op) -> _Annotations:
    """Return the annotations in the `WhileLoopBackendConfig` of `op`. JSON omits a field that is 0."""
    try:
        config: Any = json.loads(get_extra_attribute(op, "backend_config") or "{}")
        config = json.loads(config) if isinstance(config, str) else config
        trip_count = int(config["known_trip_count"].get("n", 0)) if "known_trip_count" in config else None
        if not {"known_induction_variable", "known_init_step"} <= config.keys():
            return _Annotations(trip_count)
        counter = Leaf("state", (int(config["known_induction_variable"].get("tuple_index", 0)),))
        return _Annotations(trip_count, counter, *(int(config["known_init_step"].get(x, 0)) for x in ("init", "step")))
    except (ValueError, TypeError, AttributeError, OverflowError):
        return _Annotations()


class _LoopSlice:
    """The initial value and the update of each state of one loop."""

    def __init__(self, scope: Scope, op: Op, condition: Region, body: Region) -> None:
        self._scope, self._op, self._evaluator = scope, op, Evaluator(scope.module, Platform())
        self._condition, self._body = (
            Scope(scope.module, region, lambda number, index, depth: Leaf("state", index))
            for region in (condition, body)
        )

    def _get_initial(self, state: Leaf, depth: int = 0) -> Term:
        return self._scope.extract_term(self._op.operands[0], state.index_in_state, depth)

    def _get_update(self, state: Leaf) -> Term:
        return self._body.extract_result(state.index_in_state)

    def get_invariant(self, number: int, index: ShapeIndex, depth: int) -> Term:
        """Return the term of the state at `index` if no iteration changes it, as `Scope.get_argument` does."""
        state = Leaf("state", index)
        return self._get_initial(state, depth) if self._get_update(state) == state else UNKNOWN

    def _find_dependencies(self, term: Term) -> tuple[list[Leaf], set[Leaf]]:
        """Return the states that `term` depends on in any iteration, and the other leaves."""
        leaves = list(get_leaves(term))
        others = set[Leaf]()
        for leaf in leaves:
            if leaf.kind == "state":
                leaves += get_leaves(self._get_update(leaf)).difference(leaves)
                others |= get_leaves(self._get_initial(leaf))
            else:
                others.add(leaf)
        return [leaf for leaf in leaves if leaf.kind == "state"], others

    def _has_constant_step(self, state: Leaf) -> bool:
        """Return whether the update of `state` only adds integers to it that no iteration changes."""
        term = self._get_update(state)
        while isinstance(term, Application) and has_trait(term.op, Trait.ADDS) and term.op.dtype.is_integer:
            varying = [x for x in term.operands if any(self._get_update(s) != s for s in get_leaves(x))]
            is_negated = varying != [term.operands[0]] and not has_trait(term.op, Trait.COMMUTATIVE)
            if len(varying) != 1 or is_negated:
                return False
            term = varying[0]
        return term == state

    def _compile_function(self, term: Term, states: list[Leaf]) -> tuple[Callable[[int], int], int]:
        """Return `term` as a function of the iteration, and the number of iterations for which that is valid."""

        def advance_state(values: Mapping[Term, Value]) -> dict[Term, Value]:
            known = dict(values)
            return {state: evaluate_term(self._evaluator, self._get_update(state), known) for state in states}

        history: list[dict[Term, Value]] = [
            {state: evaluate_term(self._evaluator, self._get_initial(state), {}) for state in states}
        ]
        history.append(advance_state(history[0]))
        is_affine = all(map(self._has_constant_step, states))

        @cache
        def evaluate_at(iteration: int) -> int:
            while not is_affine and len(history) <= iteration:
                history.append(advance_state(history[-1]))
            if iteration < len(history):
                values = dict(history[iteration])
            else:
                values = {x: _extrapolate_trip_count(history[0][x], history[1][x], iteration) for x in history[0]}
            return int(np.ravel(evaluate_term(self._evaluator, term, values))[0])

        return evaluate_at, _MAX_TRIP_COUNT if is_affine else _MAX_SIMULATED_ITERATIONS

    def check_trip_count(self, annotated: int) -> str | None:
        """Return how the loop's trip count differs from `annotated`, or None if that cannot be shown."""
        condition = self._condition.extract_result()
        states, others = self._find_dependencies(condition)
        if others:
            return "its condition depends on the program's arguments" if DATA in others else None
        holds_at, limit = self._compile_function(condition, states)
        is_monotonic = limit == _MAX_TRIP_COUNT and sum(1 for _ in iter_applications(condition)) <= 2
        probes = [1 << x for x in range(limit.bit_length())] if is_monotonic else range(_MAX_SIMULATED_ITERATIONS)
        around = range(max(annotated - 1, 0), min(annotated, limit) + 1)
        start = 0
        for iteration in sorted({0, *probes, *around}):
            if not holds_at(iteration):
                actual = start + bisect.bisect_left(range(start, iteration), True, key=lambda x: not holds_at(x))
                return None if actual == annotated else f"its condition ends it after {actual:,} iterations"
            start = iteration
        return f"its condition still holds after {annotated:,} iterations" if annotated in around else None

    def check_counter(self, counter: Leaf, annotations: _Annotations) -> str | None:
        """Return how the state `counter` differs from the progression in `annotations`, or None."""
        states, others = self._find_dependencies(counter)
        if others:
            return None
        value_at = self._compile_function(counter, states)[0]
        for iteration in range(2 if annotations.trip_count is None else min(annotations.trip_count, 2)):
            if value_at(iteration) != annotations.start + iteration * annotations.step:
                return f"its counter starts at {value_at(0)} with step {value_at(1) - value_at(0)}"
        return None


def _extrapolate_trip_count(first: Value, second: Value, iteration: int) -> Value:
    """Return term `iteration` of the progression that starts with `first` and `second`, with wraparound."""
    if np.array_equal(first, second):
        return first
    return np.asarray(first + (second - first) * np.asarray(iteration).astype(first.dtype))


def _check_loop(loop: _LoopSlice, op: Op) -> Iterator[Hazard]:
    annotations = _parse_annotations(op)
    with suppress(CannotExecute):
        if (count := annotations.trip_count) is not None and (problem := loop.check_trip_count(count)):
            yield Hazard("trip-count", op.name, f"{op.name} runs its known_trip_count of {count:,}, but {problem}")
        if annotations.counter and (problem := loop.check_counter(annotations.counter, annotations)):
            claim = f"starts at {annotations.start} with step {annotations.step}"
            yield Hazard("induction", op.name, f"the known_init_step of {op.name} {claim}, but {problem}")


def _iter_hazards(scope: Scope, visited: set[Region]) -> Iterator[Hazard]:
    """Yield the hazards of the loops in `scope`, at any depth. A shared computation is checked for one caller."""
    if (region := scope.region) in visited:
        return
    visited.add(region)
    if region not in _CALLERS:
        _CALLERS[region] = [op for op in region.ops if op.callees or has_trait(op, Trait.CONTROL_FLOW)]
    for op in _CALLERS[region]:
        if interface := get_loop(op):
            body = op.regions[interface.body]
            loop = _LoopSlice(scope, op, op.regions[interface.condition or 0], body)
            yield from _check_loop(loop, op)
            nested = [Scope(scope.module, body, loop.get_invariant)]
        elif get_branch(op):
            nested = [scope.enter_callee(op, branch, 1 + index) for index, branch in enumerate(op.regions)]
        else:
            nested = [scope.enter_callee(op, scope.module.functions[name].body) for name in op.callees]
        for nested_scope in nested:
            yield from _iter_hazards(nested_scope, visited)


def find_loop_hazards(module: Module) -> list[Hazard]:
    """Return the loop annotations in the HLO `module` that contradict their loops."""
    with np.errstate(all="ignore"):
        return list(_iter_hazards(Scope(module, module.entries[0].body, lambda *_: DATA), set()))
