"""Finds the instruction that made an output drift, and its cause."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from passlens.compiler.checker.tolerance.array_comparison import all_true, are_comparable, compute_distance, compute_rms
from passlens.compiler.checker.tolerance.policy import UNSTABLE_ERROR
from passlens.compiler.dialects.hlo.dot_precision import DotPrecision, get_dot_precision
from passlens.compiler.ir import DType, Module, TupleType
from passlens.compiler.ir.dtypes import F32
from passlens.compiler.ir.types import get_dtype
from passlens.compiler.limits import ITERATIONS
from passlens.compiler.ops import Trait, get_branch, get_loop, get_unspecified, has_trait
from passlens.compiler.ops.eval_context import Device, Value
from passlens.compiler.runtime.execution.value_graph import Missing, Node, ValueGraph, find_ancestors
from passlens.compiler.runtime.execution.value_numbering import split_instruction_id
from passlens.compiler.runtime.interpreter.evaluator import Evaluator
from passlens.compiler.trace.step import Culprit

from .changed_subgraph import iter_nested_ops
from .incremental_evaluator import IncrementalEvaluator, Pair

_MAX_CANDIDATES = 200
_MAX_UNROLLED_INSTRUCTIONS = 20_000


class DriftExplanation(NamedTuple):
    culprit: Culprit | None
    is_discrete_choice: bool
    """Whether a near tie or unspecified behavior made the difference, so that either result is as good."""


def _are_floats_of_one_shape(a: Value, b: Value) -> bool:
    is_float = (not isinstance(x, tuple | Missing) and x.dtype.kind == "f" for x in (a, b))
    return all(is_float) and a.shape == b.shape


def _measure_distance(device: Device, new: Value, old: Value) -> float:
    """Return the relative distance of `new` from `old`: 0 or 1 for integers, and infinity if finiteness differs."""
    if not are_comparable(new, old) and not _are_floats_of_one_shape(new, old):
        return 0
    if new.dtype.kind not in "fc":
        return float(not all_true(device, new == old))
    if not all_true(device, device.xp.isfinite(new) == device.xp.isfinite(old)):
        return math.inf
    distance = compute_distance(device, new, old)
    return distance and distance / (compute_rms(device, old) or distance)


def _measure_move(evaluator: IncrementalEvaluator, pair: Pair) -> float:
    return _measure_distance(evaluator.device, *map(evaluator.graph.get_value, (pair.node, pair.old)))


def _find_coarsest_precision(part: Sequence[Node], target: int) -> DotPrecision | None:
    precisions = (get_dot_precision(node.op, get_dtype(node.producers[0].type), target) for node in part if node.inputs)
    return max(filter(None, precisions), key=lambda precision: precision.error, default=None)


def _find_coarsest_dtype(part: Sequence[Node], result: Node) -> DType:
    library_operands = [op for node in part if has_trait(node.op, Trait.LIBRARY) for op in node.producers]
    dtypes = (get_dtype(op.type) for op in [*iter_nested_ops([*part, result]), *library_operands])
    return max(filter(None, dtypes), key=lambda dtype: dtype.unit_roundoff, default=F32)


def _describe_cause(evaluator: IncrementalEvaluator, pair: Pair, move: float) -> str:
    """Return what the instruction of `pair` does now, as a predicate."""
    device, subgraphs, target = (
        evaluator.device,
        evaluator.find_changed_subgraphs([pair.node], [pair.old]),
        evaluator.graph.platform.target,
    )
    new, old = _find_coarsest_dtype(subgraphs.new, pair.node), _find_coarsest_dtype(subgraphs.old, pair.old)
    if move == math.inf:
        is_finite, graph = device.xp.isfinite, evaluator.graph
        if all_true(device, is_finite(graph.get_value(pair.node)) | ~is_finite(graph.get_value(pair.old))):
            return "no longer overflows or gives NaN"
        return (
            f"now rounds to {new.name} and overflows"
            if new.unit_roundoff > old.unit_roundoff
            else "now overflows or gives NaN"
        )
    now, before = (_find_coarsest_precision(part, target) for part in (subgraphs.new, subgraphs.old))
    if now != before and (now or new.unit_roundoff <= old.unit_roundoff):
        return f"now rounds its operands to {now}" if now else f"no longer rounds its operands to {before}"
    if new.unit_roundoff != old.unit_roundoff:
        return (
            f"now rounds to {new.name}" if new.unit_roundoff > old.unit_roundoff else f"no longer rounds to {old.name}"
        )
    if not move:
        return "gives a zero the other sign"
    return (
        "uses a constant that was rounded" if subgraphs.new_constants else "rounds at other points, or in another order"
    )


def _create_culprit(evaluator: IncrementalEvaluator, pair: Pair, cause: str) -> Culprit:
    """An element of a tuple stands for the instruction that computed it."""
    (name, iteration), node = split_instruction_id(pair.instruction_id), pair.node
    source = node.inputs[0] if node.inputs else node
    if isinstance(source.op.type, TupleType) and node.op.name == name and evaluator.is_new(source):
        name = source.op.name
    return Culprit(name, split_instruction_id(pair.old_instruction_id)[0], iteration, cause=cause)


def _list_origins(evaluator: IncrementalEvaluator, outputs: Sequence[Node]) -> Iterator[Pair]:
    origins = {pair.node: pair for pair in evaluator.origins}
    for instruction_id, node in evaluator.iter_ancestor_instructions(outputs):
        if node in origins:
            yield origins.pop(node)
        elif not evaluator.is_new(node):
            # An old instruction may have taken over another's users.
            yield from (
                pair for pair in evaluator.find_pairs(instruction_id, node)[:1] if not evaluator.has_node(pair.old)
            )


def _find_retyped_source(evaluator: IncrementalEvaluator, pair: Pair, move: float) -> Pair:
    """Return the first instruction that changed its type and has half of the `move` of `pair`, or else `pair`."""
    for instruction_id, node in evaluator.iter_ancestor_instructions([pair.node]):
        for source in evaluator.find_pairs(instruction_id, node)[:1] if evaluator.is_new(node) else ():
            if node.op.type != source.old.op.type and _measure_move(evaluator, source) >= move / 2 > 0:
                return source
    return pair


def _has_unspecified_result(graph: ValueGraph, node: Node) -> bool:
    """Return whether the specification allows `node` a markedly different value for the operands that it has."""
    unspecified, device = get_unspecified(node.op), graph.platform.device
    values = graph.compute_values([node, *node.inputs]) if unspecified else []
    if not unspecified or not node.module or isinstance(values[0], Missing):
        return False
    interpreter, operand_count = Evaluator(node.module, graph.platform), len(node.op.operands)
    operands, captures = values[1 : 1 + operand_count], values[1 + operand_count :]
    alternative = unspecified.evaluate_alternative(
        device.xp, node.op, operands, lambda changed: node.evaluate_op(interpreter, [*changed, *captures])
    )
    results = zip(alternative, values[0]) if isinstance(alternative, tuple) else [(alternative, values[0])]
    return any(_measure_distance(device, *result) > UNSTABLE_ERROR for result in results)


def _follows_near_tie(evaluator: IncrementalEvaluator, outputs: Sequence[Node]) -> bool:
    """Return whether the floats that reach `outputs` stay close until a comparison or an index flips."""
    flipped: set[Node] = set()
    for instruction_id, node in evaluator.iter_ancestor_instructions(outputs):
        pairs = evaluator.find_pairs(instruction_id, node)[:1]
        if pairs and pairs[0].old is not node and _measure_move(evaluator, pairs[0]) > UNSTABLE_ERROR:
            if not node.op.dtype.is_inexact:
                flipped.add(node)
            elif (dtype := get_dtype(pairs[0].old.op.type)) and dtype.is_inexact:
                return not flipped.isdisjoint(find_ancestors([node], lambda source: not evaluator.is_new(source)))
    return False


def explain_drift(
    evaluator: IncrementalEvaluator, before: Module, counterparts: Mapping[str, str], output_indices: Sequence[int]
) -> DriftExplanation:
    """Of the changed instructions that reach the outputs `output_indices`, blame the one that moved most.

    `evaluator` has just advanced from the snapshot `before` with `counterparts`. If the change involves control flow,
    both snapshots are evaluated again with their loops unrolled.
    """
    outputs = [evaluator.execution.nodes[index] for index in output_indices]
    if any(
        get_loop(node.op) or get_branch(node.op) for node in find_ancestors(outputs, lambda n: not evaluator.is_new(n))
    ):
        after, inputs = evaluator.module, evaluator.execution.inputs
        evaluator = IncrementalEvaluator(before, inputs, evaluator.graph.platform, True, ITERATIONS.value)
        evaluator.max_unrolled_instructions = _MAX_UNROLLED_INSTRUCTIONS
        evaluator.evaluate_snapshot(before, {})
        nodes = evaluator.evaluate_snapshot(after, counterparts).nodes
        outputs = [nodes[index] for index in output_indices]
    names, previous = evaluator.execution.names, evaluator.previous_outputs
    output_pairs = [Pair(names[i], node, *previous[i]) for i, node in zip(output_indices, outputs) if i < len(previous)]
    pairs = list(islice(_list_origins(evaluator, outputs), _MAX_CANDIDATES)) or output_pairs
    if not pairs:
        return DriftExplanation(None, False)
    move, pair = max(((_measure_move(evaluator, pair), pair) for pair in pairs), key=lambda moved: moved[0])
    culprit = _create_culprit(
        evaluator, _find_retyped_source(evaluator, pair, move), _describe_cause(evaluator, pair, move)
    )
    removed = evaluator.find_changed_subgraphs(outputs, [pair.old for pair in output_pairs]).old
    is_open = any(_has_unspecified_result(evaluator.graph, node) for node in removed)
    return DriftExplanation(culprit, is_open or _follows_near_tie(evaluator, outputs))
