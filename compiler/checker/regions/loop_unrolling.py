"""Unrolls the loops that a pass pipelined, peeled, unrolled or created, to which induction does not apply.

With its counters folded, each iteration computes the same expressions wherever the pass has moved it.
"""

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from difflib import SequenceMatcher

import numpy as np

from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import Literal, Op, TensorType
from passlens.compiler.ops import DEFINITIONS, Trait, has_trait
from passlens.compiler.runtime.interpreter.devices import Platform
from passlens.compiler.runtime.interpreter.evaluator import Evaluator

from .expression_graph import Control, Expression, ExpressionGraph, Tree, get_leaves
from .graph_builder import GraphBuilder
from .loop_counters import get_trip_count

_MAX_EXPRESSION_COUNT = 300_000


def _is_integer_or_boolean(op: Op) -> bool:
    return isinstance(op.type, TensorType) and op.type.size == 1 and not op.dtype.is_inexact


def _get_constant(tree: Tree) -> Literal | None:
    is_constant = isinstance(tree, Expression) and has_trait(tree.op, Trait.CONSTANT)
    return value if is_constant and isinstance(value := tree.op.attrs["value"], Literal) else None  # type: ignore[union-attr]


class _UnrollingBuilder(GraphBuilder):
    """Builds a graph in which `loops` are unrolled, and constant integer scalars are folded."""

    def __init__(self, loops: Container[Op]) -> None:
        super().__init__()
        self._loops = loops
        self._folded: dict[tuple[str, tuple[Literal | None, ...]], Op] = {}

    def _add_instruction(self, op: Op, scope: Mapping[str, Tree], ops: Mapping[str, Op], iteration: int) -> Tree:
        if op in self._loops:
            return self._unroll_loop(op, [scope[name] for name in op.operands], scope, ops)
        is_plain = has_trait(op, Trait.ELEMENTWISE) or has_trait(op, Trait.MOVES)
        if not (is_plain and op.operands and not op.regions and _is_integer_or_boolean(op)):
            return super()._add_instruction(op, scope, ops, iteration)
        literals = tuple(_get_constant(scope[name]) for name in op.operands)
        if None not in literals and not has_trait(op, Trait.LAYOUTS):
            return self._add_operation(self._fold_operation(op, literals, ops), ())
        tree = super()._add_instruction(op, scope, ops, iteration)
        self._plain_keys.pop(op, None)  # its operands may be constant in another iteration
        return tree

    def _fold_operation(self, op: Op, literals: tuple[Literal | None, ...], ops: Mapping[str, Op]) -> Op:
        module = self._graph.module
        if (key := (self._keys.get_key(op, module) + str(ops[op.operands[0]].type), literals)) not in self._folded:
            values = {name: np.broadcast_to(x.array, ops[name].shape) for name, x in zip(op.operands, literals) if x}
            value = Evaluator(module, Platform()).fork_process(None).evaluate_op(op, values, ops)
            self._folded[key] = Op(op.name, "constant", op.type, attrs={"value": Literal(value, op.dtype)})
        return self._folded[key]

    def _unroll_loop(self, op: Op, state: Sequence[Tree], scope: Mapping[str, Tree], ops: Mapping[str, Op]) -> Tree:
        loop = DEFINITIONS[op.kind].loop
        assert loop is not None and loop.condition is not None
        while True:
            condition = _get_constant(*get_leaves(self._add_region(op.regions[loop.condition], state, scope, ops)))
            if condition is None or len(self._graph.expressions) > _MAX_EXPRESSION_COUNT:
                raise CannotExecute(f"{op.name} cannot be unrolled")
            if not condition.array:
                return state[0] if len(state) == 1 else tuple(state)
            state = self._add_region(op.regions[loop.body], state, scope, ops)


def _find_restructured_loops(before: ExpressionGraph, after: ExpressionGraph) -> set[Op]:
    """Return the loops of both graphs that have no counterpart with as many iterations and carried states.

    A pass that restructures a loop copies or removes its body. Any other has edited a counter, as induction shows.
    """
    graphs = before, after
    sizes = Counter(x.loop for graph in graphs for x in graph.expressions)
    growth = abs(len(after.expressions) - len(before.expressions))
    # A loop that repeats another has no results of its own, so its removal changes nothing.
    distinct = {x.control for graph in graphs for x in graph.expressions if x.control and not x.is_leaf}
    old, new = ([x for x in graph.controls if x.states and x in distinct and not any(x.effects)] for graph in graphs)
    if len(old) == len(new) and all(2 * growth < sizes[x] for x in (*old, *new)):
        return set()
    trip_counts: dict[Control, int | None] = {x: get_trip_count(before, x) for x in old}
    trip_counts |= {x: get_trip_count(after, x) for x in new}
    if [trip_counts[x] for x in old] == [trip_counts[x] for x in new]:
        return set()
    # Where one of several similar loops is removed, only their names say which.
    names = {x.op.name: x.op.name for x in old if any(x.op.name == y.op.name for y in new)}
    old_keys, new_keys = ([(trip_counts[x], len(x.states), names.get(x.op.name)) for x in side] for side in (old, new))
    matcher = SequenceMatcher(None, old_keys, new_keys, autojunk=False)
    kept = {x for i, j, count in matcher.get_matching_blocks() for x in (*old[i : i + count], *new[j : j + count])}
    changed = {x: count for x, count in trip_counts.items() if count is not None and x not in kept}
    is_copied = len(old) != len(new) or any(2 * growth >= sizes[x] for x in changed)
    is_affordable = sum(count * sizes[x] for x, count in changed.items()) <= 2 * _MAX_EXPRESSION_COUNT
    return {x.op for x in changed} if is_copied and is_affordable else set()


def unroll_restructured_loops(
    before: ExpressionGraph, after: ExpressionGraph
) -> tuple[ExpressionGraph, ExpressionGraph]:
    """Return `before` and `after`, with the loops of HLO unrolled that differ in structure, if that is possible."""
    if not (before.controls or after.controls) or before.draws or after.draws or after.module.dialect != "hlo":
        return before, after
    if not (loops := _find_restructured_loops(before, after)):
        return before, after
    builder = _UnrollingBuilder(loops)
    try:
        graphs = builder.build_graph(before.module), builder.build_graph(after.module)
    except CannotExecute:
        return before, after
    graphs[0].is_unrolled = any(x.op in loops for x in before.controls)
    return graphs
