"""Evaluates a graph with some instructions in a wider type, and finds the fewest that make its outputs accurate."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence, Set
from functools import cache, partial

import numpy as np

from passlens.compiler.ir import DType, Module, Op, TupleType, Type
from passlens.compiler.ir.dtypes import F64
from passlens.compiler.ir.types import get_dtype, get_shape, iter_leaves
from passlens.compiler.ops import Trait, has_trait
from passlens.compiler.ops.eval_context import EvalContext, Value
from passlens.compiler.ops.numerics import narrow_to_type
from passlens.compiler.runtime.execution.value_graph import Missing, Node, ValueGraph, find_ancestors
from passlens.compiler.runtime.interpreter.cuda_evaluator import create_evaluator
from passlens.compiler.runtime.interpreter.evaluator import Evaluate, Evaluator

MAX_UNROLLED_INSTRUCTIONS = 10_000
_INSTRUCTION_COST = 3000
"""The interpreter's overhead for one instruction, in array elements."""


def get_roundoff(*types: Type) -> float:
    """Return the largest unit roundoff among the floating-point arrays of `types`, or 0 if there are none."""
    dtypes = (get_dtype(leaf) for type in types for leaf in iter_leaves(type))
    return max((dtype.unit_roundoff for dtype in dtypes if dtype and dtype.is_inexact), default=0)


def count_elements(op: Op) -> int:
    """Return the number of elements in all arrays of the result of `op`."""
    return sum(math.prod(map(abs, get_shape(leaf) or ())) for leaf in iter_leaves(op.type))


def _passes_values_on(op: Op, producers: Sequence[Op]) -> bool:
    """Return whether `op` only moves or widens its operands' elements, and so takes on whichever type they have."""
    if has_trait(op, Trait.MOVES) or has_trait(op, Trait.PACKS) or has_trait(op, Trait.UNPACKS):
        return True
    return has_trait(op, Trait.EXACT) and 0 < get_roundoff(op.type) <= get_roundoff(*(x.type for x in producers))


class MixedPrecisionGraph:
    """The ancestors of some outputs. All floating-point values are held as float64."""

    def __init__(self, graph: ValueGraph, outputs: Sequence[Node]) -> None:
        """`graph` holds `outputs` at declared precision."""
        self._graph, self._outputs, self._device = graph, outputs, graph.platform.device
        self.nodes = find_ancestors(outputs, lambda _: False)
        self.cost = 0
        """The work of the latest evaluation, in array elements."""
        self._roundoffs: dict[Op, float | None] = {}
        """The largest roundoff that each instruction evaluated so far has or reads, or None if it passes values on."""

    def list_candidates(self, wide_type: DType) -> list[str]:
        """Return the instructions evaluated so far that round to, or read, a type narrower than `wide_type`."""
        is_narrow = {op.name: op.inputs and (x or 0) > wide_type.unit_roundoff for op, x in self._roundoffs.items()}
        return list(filter(is_narrow.get, is_narrow))

    def _convert_floats(self, value: Value, type: Type, convert: Callable[[Value, DType], Value]) -> Value:
        if isinstance(value, Missing):
            return value
        if isinstance(type, TupleType):
            return tuple(self._convert_floats(*element, convert) for element in zip(value, type.elements))
        dtype = get_dtype(type)
        return convert(value, dtype) if dtype and dtype.is_inexact else value

    def iter_values(self, widened: Set[str] | None, wide_type: DType = F64) -> Iterator[tuple[Node, Value]]:
        """Yield each node's value, with the instructions `widened` in `wide_type`. None stands for all of them."""
        xp, platform, self.cost = self._device.xp, self._graph.platform, 0
        values, use_counts = dict[Node, Value](), Counter(source for node in self.nodes for source in node.inputs)
        evaluators: dict[tuple[int, bool], Evaluator] = {}

        def get_evaluator(module: Module, is_wide: bool) -> Evaluator:
            if (id(module), is_wide) not in evaluators:
                evaluator = evaluators[id(module), is_wide] = create_evaluator(module, platform, is_wide)
                evaluator.hook = None if is_wide else self._graph.hook or evaluator.hook
            return evaluators[id(module), is_wide]

        def round_to_wide(x: Value, dtype: DType) -> Value:
            if dtype.kind == "complex" or dtype.bits > wide_type.bits:
                return x
            return narrow_to_type(self._device, x, wide_type)

        def convert_to_float64(x: Value, dtype: DType) -> Value:
            return xp.asarray(x, dtype.float64_dtype)

        def evaluate_op(
            op: Op, producers: Sequence[Op], operands: Sequence[Value], evaluate: Callable[[bool, list[Value]], Value]
        ) -> Value:
            if op not in self._roundoffs:
                types = op.type, *(producer.type for producer in producers)
                self._roundoffs[op] = None if _passes_values_on(op, producers) else get_roundoff(*types)
            self.cost += _INSTRUCTION_COST + count_elements(op)
            if widened is None or op.name in widened or self._roundoffs[op] is None:
                value = self._convert_floats(evaluate(True, list(operands)), op.type, round_to_wide)
            else:
                narrow = partial(narrow_to_type, self._device)
                value = evaluate(False, [self._convert_floats(x, y.type, narrow) for x, y in zip(operands, producers)])
            return self._convert_floats(value, op.type, convert_to_float64)

        def evaluate_in_loop(module: Module, ctx: EvalContext, evaluate_rule: Evaluate) -> Value:
            op = ctx.op
            if has_trait(op, Trait.CONTROL_FLOW) or has_trait(op, Trait.INLINE):
                return evaluate_rule(ctx)

            def evaluate_at_precision(is_wide: bool, operands: list[Value]) -> Value:
                return get_evaluator(module, is_wide).evaluate_op(op, dict(zip(op.inputs, operands)), ctx.producers)

            return evaluate_op(
                op, [ctx.producers[x] for x in op.inputs], [ctx.values[x] for x in op.inputs], evaluate_at_precision
            )

        def evaluate_node(node: Node, operands: Sequence[Value]) -> Value:
            if (module := node.module) is None:
                return self._convert_floats(self._graph.get_value(node), node.op.type, convert_to_float64)
            if has_trait(node.op, Trait.CONTROL_FLOW) and not get_evaluator(module, True).lock_step:
                return node.evaluate_op(Evaluator(module, platform, True, partial(evaluate_in_loop, module)), operands)
            return evaluate_op(
                node.op,
                node.producers,
                operands,
                lambda is_wide, x: node.evaluate_op(get_evaluator(module, is_wide), x),
            )

        for node in self.nodes:
            values[node] = evaluate_node(node, [values[source] for source in node.inputs])
            yield node, values[node]
            use_counts.subtract(node.inputs)
            for source in node.inputs:
                if not use_counts[source]:
                    values.pop(source, None)

    def evaluate_outputs(self, widened: Set[str], wide_type: DType) -> list[Value]:
        """Return the outputs, with the instructions `widened` in `wide_type`."""
        outputs = set(self._outputs)
        values = {node: value for node, value in self.iter_values(widened, wide_type) if node in outputs}
        return [values[node] for node in self._outputs]


class _BudgetExhausted(Exception):
    pass


def _iter_smaller_subsets(items: Sequence[str], holds: Callable[[frozenset[str]], bool]) -> Iterator[list[str]]:
    """Yield ever smaller subsets of `items` for which `holds` is true. Each member of the last is needed."""
    kept, run_length = list(items), len(items)
    yield kept
    while True:
        run_length, start, count_before = (run_length + 1) // 2, 0, len(kept)
        while start < len(kept):
            if holds(frozenset(others := kept[:start] + kept[start + run_length :])):
                yield (kept := others)
            else:
                start += run_length
        if run_length <= 1 and len(kept) == count_before:
            return


def _find_minimum_hitting_set(sets: Sequence[Sequence[str]]) -> frozenset[str]:
    """Return a smallest set that has a member of each of `sets`."""
    if all(len(members) == 1 for members in sets):
        return frozenset(members[0] for members in sets)
    from scipy.optimize import LinearConstraint, milp

    items = list(dict.fromkeys(item for members in sets for item in members))
    constraint = LinearConstraint([[item in members for item in items] for members in sets], lb=1)
    chosen = milp(np.ones(len(items)), constraints=constraint, integrality=1).x
    return frozenset(item for item, count in zip(items, chosen) if count > 0.5)


def find_smallest_subset(
    items: Sequence[str], is_sufficient: Callable[[Set[str]], bool], max_tests: int, guess: Set[str] = frozenset()
) -> tuple[list[str], bool]:
    """Return a sufficient subset of the sufficient `items`, and whether no smaller one is.

    It shrinks `guess`, if that suffices, or else `items`. Then it collects groups of which every sufficient subset has
    a member, until the smallest subset that meets them all suffices or is no smaller. That assumes that adding an item
    does no harm. `is_sufficient` is called for `guess`, and at most `max_tests` more times.
    """

    @cache
    def test_subset(subset: frozenset[str]) -> bool:
        nonlocal max_tests
        if (max_tests := max_tests - 1) < 0:
            raise _BudgetExhausted
        return is_sufficient(subset)

    best = [item for item in items if item in guess] if guess and is_sufficient(guess) else list(items)
    groups: list[list[str]] = []
    try:
        for subset in _iter_smaller_subsets(best, test_subset):
            best = subset
        groups += [[item] for item in best if not test_subset(frozenset(items) - {item})]
        while len(chosen := _find_minimum_hitting_set(groups)) < len(best):
            if test_subset(chosen):
                return [item for item in items if item in chosen], True
            others = [item for item in items if item not in chosen]
            *_, group = _iter_smaller_subsets(others, lambda removed: not test_subset(frozenset(items) - removed))
            groups.append(group)
    except _BudgetExhausted:
        return best, False
    return best, True
