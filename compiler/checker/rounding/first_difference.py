"""Finds the first instruction at which two unrelated modules differ, by matching their instructions' values."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from passlens.compiler.ir import Module
from passlens.compiler.limits import ITERATIONS
from passlens.compiler.ops import Trait, has_trait
from passlens.compiler.ops.eval_context import Device, Value
from passlens.compiler.runtime.execution.value_graph import Node, find_ancestors
from passlens.compiler.runtime.inputs.npz import HostArray
from passlens.compiler.runtime.interpreter.devices import Platform
from passlens.compiler.trace.step import Culprit

from .incremental_evaluator import IncrementalEvaluator
from .nan_origin import locate_node
from .widening import MAX_UNROLLED_INSTRUCTIONS, MixedPrecisionGraph

_FLOAT64_TOLERANCE = 1e-6
"""Allows for constants that were folded in float32."""
_DECLARED_TOLERANCE = 1e-14
"""Allows only for the order in which a signature is summed."""


class _Signature(NamedTuple):
    """Statistics of an array's finite elements that do not depend on its shape or layout."""

    finite_count: int
    total: float
    absolute_total: float
    norm: float

    def is_close(self, other: "_Signature", tolerance: float) -> bool:
        scales = self.absolute_total, self.absolute_total, self.norm
        return all(abs(x - y) <= tolerance * scale for x, y, scale in zip(self[1:], other[1:], scales))


def _compute_signature(device: Device, value: Value) -> _Signature | None:
    if not hasattr(value, "dtype"):
        return None
    flat = (value.real + 2 * value.imag if value.dtype.kind == "c" else value).astype(np.float64).reshape(-1)
    flat = flat[device.xp.isfinite(flat)]
    return _Signature(
        flat.size, *(float(device.to_host(x)) for x in (flat.sum(), abs(flat).sum(), (flat @ flat) ** 0.5))
    )


class ValueSignatures:
    """The signature of each value that one output of a module depends on."""

    def __init__(
        self, module: Module, inputs: Sequence[HostArray], output_index: int, platform: Platform, is_float64: bool
    ) -> None:
        evaluator = IncrementalEvaluator(module, inputs, platform, unroll_loops=True, max_iterations=ITERATIONS.value)
        evaluator.max_unrolled_instructions = MAX_UNROLLED_INSTRUCTIONS
        self.evaluator = evaluator
        self._output = evaluator.evaluate_snapshot(module, {}).nodes[output_index]
        self._tolerance = _FLOAT64_TOLERANCE if is_float64 else _DECLARED_TOLERANCE
        mixed = MixedPrecisionGraph(evaluator.graph, [self._output])
        declared = ((node, evaluator.graph.get_value(node)) for node in mixed.nodes)
        values = mixed.iter_values(None) if is_float64 else declared
        self._signatures = {node: _compute_signature(platform.device, value) for node, value in values}
        self._by_count: defaultdict[int, set[_Signature]] = defaultdict(set)
        for signature in filter(None, self._signatures.values()):
            self._by_count[signature.finite_count].add(signature)

    def _has_value(self, signature: _Signature | None) -> bool:
        return signature is not None and any(
            signature.is_close(x, self._tolerance) for x in self._by_count.get(signature.finite_count, ())
        )

    def list_first_unmatched(self, other: "ValueSignatures") -> list[Node]:
        """Return the nodes behind the output that compute a value that `other` lacks, from values that it has."""

        def is_matched(node: Node) -> bool:
            return node is not self._output and other._has_value(self._signatures[node])

        first_nodes, downstream = [], set[Node]()
        for node in find_ancestors([self._output], is_matched):
            only_rearranges = has_trait(node.op, Trait.MOVES) and not has_trait(node.op, Trait.SELECTS)
            if not downstream.isdisjoint(node.inputs):
                downstream.add(node)
            elif self._signatures[node] and not (node.is_constant or only_rearranges):
                downstream.add(node)
                first_nodes.append(node)
        return first_nodes or [self._output]


def find_first_difference(first: ValueSignatures, second: ValueSignatures) -> tuple[Culprit, Culprit]:
    """Return an instruction of `first` and one of `second` at which their values start to differ."""
    old_nodes, new_nodes = first.list_first_unmatched(second), second.list_first_unmatched(first)
    # An intermediate value that only one side computes has no counterpart of its kind.
    earliest = {node.op.kind: node for node in reversed(old_nodes)}
    new = next((node for node in new_nodes if node.op.kind in earliest), new_nodes[0])
    return locate_node(first.evaluator, earliest.get(new.op.kind, old_nodes[0])), locate_node(second.evaluator, new)
