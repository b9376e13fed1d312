"""Finds the first instruction that makes a NaN or an infinity from finite operands and passes it on to an output."""

from collections.abc import Sequence

from passlens.compiler.checker.tolerance.array_comparison import all_true, summarize_array
from passlens.compiler.ir import Module
from passlens.compiler.limits import ITERATIONS
from passlens.compiler.ops import Trait, has_trait
from passlens.compiler.ops.eval_context import Array, Device, Value
from passlens.compiler.runtime.execution.value_graph import Missing, Node, ValueGraph, find_ancestors
from passlens.compiler.runtime.execution.value_numbering import split_instruction_id
from passlens.compiler.runtime.inputs.npz import HostArray
from passlens.compiler.runtime.interpreter.cuda_evaluator import create_evaluator
from passlens.compiler.runtime.interpreter.devices import Platform
from passlens.compiler.runtime.interpreter.evaluator import ValueHook
from passlens.compiler.trace.array_summary import Difference
from passlens.compiler.trace.step import Culprit

from .incremental_evaluator import IncrementalEvaluator

_MAX_CANDIDATES = 8


def _find_non_finite_array(device: Device, value: Value) -> Array | None:
    """Return the first array in `value` that contains NaN or infinity, or None."""
    if isinstance(value, tuple):
        return next((x for element in value if (x := _find_non_finite_array(device, element)) is not None), None)
    is_finite = (
        isinstance(value, Missing) or value.dtype.kind not in "fc" or all_true(device, device.xp.isfinite(value))
    )
    return None if is_finite else value


def _replace_non_finite(device: Device, value: Value) -> Value:
    if isinstance(value, tuple):
        return tuple(_replace_non_finite(device, element) for element in value)
    return (
        value if _find_non_finite_array(device, value) is None else device.xp.where(device.xp.isfinite(value), value, 1)
    )


def _has_non_finite_output(graph: ValueGraph, path: Sequence[Node], outputs: Sequence[Node], others: set[Node]) -> bool:
    """Return whether one of `outputs` stays non-finite once the sources `others` are made finite."""
    device, values = graph.platform.device, dict[Node, Value]()
    for node in path:
        if node in others:
            values[node] = _replace_non_finite(device, graph.get_value(node))
        elif node.module and not values.keys().isdisjoint(node.inputs):
            operands = [values[source] if source in values else graph.get_value(source) for source in node.inputs]
            evaluator = create_evaluator(node.module, graph.platform, False)
            evaluator.hook = graph.hook or evaluator.hook
            values[node] = node.evaluate_op(evaluator, operands)
    return any(
        _find_non_finite_array(device, values[n] if n in values else graph.get_value(n)) is not None for n in outputs
    )


def format_operands(graph: ValueGraph, node: Node, element: tuple[int, ...]) -> tuple[tuple[str, str], ...]:
    """Return each array operand of `node` by name, with its value at `element` or, unless elementwise, its range."""
    device, operands = graph.platform.device, []
    for name, source in zip(node.op.operands, node.inputs):
        if isinstance(value := graph.get_value(source), tuple | Missing):
            continue
        if not value.shape or (has_trait(node.op, Trait.ELEMENTWISE) and value.ndim == len(element)):
            number = device.to_host(value[element if value.shape else ()]).item()
            operands.append((name, str(number).lower() if isinstance(number, int) else f"{number:.6g}"))
        else:
            summary = summarize_array(device, value, "")
            operands.append((name, "not finite" if summary.min is None else f"{summary.min:.6g} to {summary.max:.6g}"))
    return tuple(operands)


def locate_node(evaluator: IncrementalEvaluator, node: Node) -> Culprit:
    """Return the instruction that first computed `node` in `evaluator`, with its iteration and its call sites."""
    visited = iter(evaluator.visited)
    name, iteration = split_instruction_id(next((key for key, other in visited if other is node), node.op.name))
    calls = {op.name for op in evaluator.module.iter_ops() if op.callees}
    later_names = dict.fromkeys(split_instruction_id(key)[0] for key, _ in visited)
    return Culprit(name, iteration=iteration, call_sites=tuple(filter(calls.__contains__, later_names)))


def find_non_finite_origin(
    module: Module, inputs: Sequence[HostArray], platform: Platform, hook: ValueHook | None = None
) -> Culprit | None:
    """Return the origin of a non-finite output of `module` on `inputs`, at declared precision and under `hook`.

    A constant counts as finite, so a mask of -inf originates at the `select` that applies it.
    """
    evaluator = IncrementalEvaluator(module, inputs, platform, unroll_loops=True, max_iterations=ITERATIONS.value)
    evaluator.graph.hook = hook
    graph, device, outputs = evaluator.graph, platform.device, evaluator.evaluate_snapshot(module, {}).nodes
    path = find_ancestors(outputs, lambda node: _find_non_finite_array(device, graph.get_value(node)) is None)
    non_finite_nodes = {node for node in path if not node.is_constant or node in outputs}
    sources = [
        node
        for node in path
        if node in non_finite_nodes and non_finite_nodes.isdisjoint(node.inputs) and not has_trait(node.op, Trait.PACKS)
    ]
    for source in sources[:_MAX_CANDIDATES]:
        if len(sources) == 1 or _has_non_finite_output(graph, path, outputs, set(sources) - {source}):
            value = _find_non_finite_array(device, graph.get_value(source))
            assert value is not None
            difference = Difference.find_first(device, device.xp.isfinite(value), value, value)
            cause = f"{'gives' if source.module else 'is given'} {difference.after}{difference.index_suffix}"
            operands = format_operands(graph, source, difference.element)
            return locate_node(evaluator, source)._replace(
                difference=difference._replace(before=""), cause=cause, operands=operands
            )
    return None
