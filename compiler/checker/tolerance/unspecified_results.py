"""Relates an observed output to the several results that a specification allows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from passlens.compiler.ir.types import is_shaped
from passlens.compiler.ops import Trait, get_unspecified, has_trait
from passlens.compiler.ops.eval_context import Array, EvalContext, Value
from passlens.compiler.ops.unspecified_behavior import has_free_basis
from passlens.compiler.runtime.execution.value_graph import Node, ValueGraph
from passlens.compiler.runtime.interpreter.devices import Platform
from passlens.compiler.runtime.interpreter.evaluator import Evaluate, Evaluator


def evaluate_alternative(site: EvalContext, evaluate: Evaluate, operands: Sequence[Value]) -> Value:
    """Return another result that the specification allows for the instruction of `site` on `operands`."""
    op, unspecified = site.op, get_unspecified(site.op)
    assert unspecified is not None
    values = {name: site.values[name] for name in op.inputs}
    return unspecified.evaluate_alternative(
        site.xp, op, operands, lambda changed: evaluate(replace(site, values=values | dict(zip(op.operands, changed))))
    )


def vary_arbitrary_results(site: EvalContext, evaluate: Evaluate) -> Value:
    """A value hook that changes each element for which any value is valid, as after a division by zero."""
    if (unspecified := get_unspecified(site.op)) and unspecified.is_arbitrary:
        return evaluate_alternative(site, evaluate, [site.values[name] for name in site.op.operands])
    return evaluate(site)


def flip_vector_signs(probe_index: int, site: EvalContext, evaluate: Evaluate) -> Value:
    """Given `probe_index`, a float64 value hook that negates some eigenvectors and singular vectors."""
    if not has_free_basis(site.op):
        return evaluate(site)
    # The operand seeds the signs.
    scale = 1 + probe_index * 2.0**-44
    return evaluate_alternative(site, evaluate, [site.values[name] * scale for name in site.op.operands])


def use_canonical_basis(platform: Platform, site: EvalContext, evaluate: Evaluate) -> Value:
    """Given `platform`, a value hook at declared precision that chooses the same vectors as float64."""
    value = evaluate(site)
    if not has_free_basis(site.op):
        return value
    operands = {x: site.values[x].astype(site.producers[x].dtype.float64_dtype) for x in site.op.operands}
    wide = Evaluator(site.evaluator.module, platform, True)
    return tuple(x.astype(y.dtype) for x, y in zip(wide.evaluate_op(site.op, operands, site.producers), value))


def _get_unordered_axis(node: Node) -> int | None:
    unspecified = get_unspecified(node.op)
    return unspecified.get_unordered_axis(node.op) if unspecified else None


def _number_tie_groups(graph: ValueGraph, sort: Node, axis: int) -> tuple[Sequence[Array], Array]:
    """Return the results of `sort`, and for each of their positions a number that tied positions share."""
    xp, results, groups = graph.platform.device.xp, list[Array](), list[Array]()

    def record_groups(site: EvalContext, evaluate: Evaluate) -> Value:
        value = evaluate(site)
        if site.op is sort.op:
            results.extend(value if isinstance(value, tuple) else [value])
            rows = [xp.moveaxis(x, axis, -1) for x in results]
            precedes = site.evaluator.vectorize_region(sort.op.regions[0], site)
            is_first = xp.ones(rows[0].shape, bool)
            is_first[..., 1:] = precedes(*(part for x in rows for part in (x[..., :-1], x[..., 1:])))
            groups.append(xp.moveaxis(is_first.cumsum().reshape(is_first.shape), -1, axis))
        return value

    assert sort.module is not None
    sort.evaluate_op(Evaluator(sort.module, graph.platform, False, record_groups), graph.compute_values(sort.inputs))
    return results, groups[0]


def match_sort_ties(graph: ValueGraph, output: Node, observed: Array) -> Array | None:
    """Return where `observed` is what `output` gives for one order of the ties of an unstable sort.

    Returns None unless `output` only selects elements of a sorted array that has no rounding errors.
    """
    moves, node, result_index = list[Node](), output, 0
    while has_trait(node.op, Trait.MOVES) and len(node.inputs) == 1 and is_shaped(node.inputs[0].op.type):
        moves.append(node)
        node = node.inputs[0]
    if has_trait(node.op, Trait.UNPACKS):
        node, result_index = node.inputs[0], node.op.attrs["index"]
    axis = _get_unordered_axis(node)
    if axis is None or (output.op.dtype.is_inexact and node.inputs[result_index].module):
        return None
    device, (results, groups) = graph.platform.device, _number_tie_groups(graph, node, axis)
    positions = device.xp.arange(groups.size).reshape(groups.shape)
    for move in reversed(moves):
        assert move.module is not None
        positions = move.evaluate_op(Evaluator(move.module, graph.platform), [positions])
    indices, actual, numbers, values = (
        device.to_host(x).reshape(-1) for x in (positions, observed, groups, results[result_index])
    )
    if len(np.unique(indices)) < len(indices):
        return None
    is_valid = actual == values[indices]
    is_free = np.ones(values.shape, bool)
    is_free[indices[is_valid]] = False
    remaining = Counter(zip(numbers[is_free].tolist(), values[is_free].tolist()))
    for index in np.flatnonzero(~is_valid):
        remaining[key := (numbers[indices[index]].item(), actual[index].item())] -= 1
        is_valid[index] = remaining[key] >= 0
    return device.xp.asarray(is_valid.reshape(observed.shape))
