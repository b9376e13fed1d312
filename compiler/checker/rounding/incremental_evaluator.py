"""Executes one snapshot after another, evaluating only what each pass changed.

Where an instruction's new value is identical to its counterpart's in the previous snapshot, its users read the earlier
node, so everything downstream is a cache hit.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from passlens.compiler.checker.tolerance.array_comparison import (
    are_comparable,
    are_identical,
)
from passlens.compiler.ir import Module, Op, OpaqueType, TupleType
from passlens.compiler.ops.op_queries import is_open_ended_loop
from passlens.compiler.runtime.execution.program import Execution, Program
from passlens.compiler.runtime.execution.unrolling import unroll_op
from passlens.compiler.runtime.execution.value_graph import Node, ValueGraph, allocate_serial, find_ancestors
from passlens.compiler.runtime.execution.value_numbering import (
    Frame,
    InstructionId,
    ValueNumberer,
    split_instruction_id,
)
from passlens.compiler.runtime.inputs.npz import HostArray
from passlens.compiler.runtime.interpreter.devices import Platform
from passlens.compiler.runtime.interpreter.iteration_limit import LoopBudget

from .changed_subgraph import ChangedSubgraphs
from .loop_keys import LoopKeys

_CACHE_DIVISOR = 6
"""The value cache may use the device's free memory divided by this."""


class Pair(NamedTuple):
    """An instruction and its counterpart in the snapshot before."""

    instruction_id: InstructionId
    node: Node
    old_instruction_id: InstructionId
    old: Node


class IncrementalEvaluator(ValueNumberer):
    """Evaluates successive snapshots on one set of inputs, at declared precision."""

    execution: Execution
    """The latest snapshot's."""

    def __init__(
        self,
        module: Module,
        arrays: Sequence[HostArray],
        platform: Platform,
        unroll_loops: bool = False,
        max_iterations: float = math.inf,
    ) -> None:
        """With `unroll_loops`, each iteration's instructions get nodes. `max_iterations` limits each other loop."""
        super().__init__(ValueGraph(platform, False, platform.device.get_free_bytes() // _CACHE_DIVISOR))
        self.device, self.unroll_loops = platform.device, unroll_loops
        self.before: dict[InstructionId, Node] = {}
        self.now: dict[InstructionId, Node] = {}
        self._program = Program(module, arrays, self.graph, with_printed=True)
        self._loops: set[str] = set()
        self._loop_keys = LoopKeys()
        self.graph.loops = LoopBudget(max_iterations)
        self.graph.loops.known = self._loops

    def evaluate_snapshot(self, module: Module, counterparts: Mapping[str, str]) -> Execution:
        """Evaluate `module`, given each instruction's predecessor in `counterparts`. The caller silences NumPy."""
        self.before, self._counterparts, self._oldest_new = self.now, counterparts, allocate_serial()
        self.origins: list[Pair] = []
        """The instructions that differ from their counterparts though their operands do not."""
        self._differing: set[Node] = set()
        self._present: set[Node] = set()
        self._counted = 0
        if self._loops:
            self._loops.update([new for new, old in counterparts.items() if old in self._loops])
        self.previous_outputs = list(zip(self.execution.names, self.execution.nodes)) if self.before else []
        self.execution = execution = self._program.run(module, self)
        self.now = dict(self.visited)
        if execution.missing is None and self.graph.loops.longest:
            self._loops.update(_list_loop_names(module))
        return execution

    def release_values(self, keep: Iterable[Node]) -> None:
        """Free all values but those of the latest snapshot and of `keep`."""
        self.graph.retain_values({*self.now.values(), *keep})

    def is_new(self, node: Node) -> bool:
        return node.serial > self._oldest_new

    def has_node(self, node: Node) -> bool:
        """Return whether the latest snapshot contains `node`, as far as it has been numbered."""
        if self._counted < len(self.visited):
            self._present.update([node for _, node in self.visited[self._counted :]])
            self._counted = len(self.visited)
        return node in self._present

    def find_changed_subgraphs(self, new_nodes: Sequence[Node], old_nodes: Sequence[Node]) -> ChangedSubgraphs:
        return ChangedSubgraphs(new_nodes, old_nodes, lambda node: not self.is_new(node), self.has_node)

    def find_pairs(self, instruction_id: InstructionId, node: Node) -> list[Pair]:
        """Return the candidate counterparts of `node`, likeliest first. In imported MLIR, equal names prove nothing."""
        name, iteration = split_instruction_id(instruction_id)
        other = self._counterparts.get(name)
        names = (name,) if other is None else (other, name) if self.module.dialect == "hlo" else (other,)
        old_ids = (
            [(old, iteration) if (old, iteration) in self.before else old for old in names] if iteration else names
        )
        return [Pair(instruction_id, node, old, self.before[old]) for old in old_ids if old in self.before]

    def iter_ancestor_instructions(self, roots: Sequence[Node]) -> Iterator[tuple[InstructionId, Node]]:
        """Yield the new instructions that reach `roots`, and their operands, in execution order."""
        changed = find_ancestors(roots, lambda node: not self.is_new(node))
        nodes = {*roots, *changed, *(source for node in changed for source in node.inputs)}
        for instruction_id, node in self.visited:
            if node in nodes and not isinstance(node.op.type, TupleType | OpaqueType):
                yield instruction_id, node

    def number_regions(self, op: Op, inputs: tuple[Node, ...], frame: Frame) -> Node | None:
        return unroll_op(self, op, inputs, frame) if self.unroll_loops else None

    def get_node(self, op: Op, inputs: tuple[Node, ...], frame: Frame) -> Node:
        key = self._loop_keys.compute_key(op, inputs) if op.regions and is_open_ended_loop(op) else None
        if key is None:
            return super().get_node(op, inputs, frame)
        return self._add_node(key, op, inputs, [frame.producers[name] for name in op.inputs])

    def choose_node(self, instruction_id: InstructionId, node: Node) -> Node:
        if not self.before:
            return node
        has_differing_operand = not self._differing.isdisjoint(node.inputs)
        first = None
        # Tuples are compared element by element, where they are read.
        for pair in () if isinstance(node.op.type, TupleType | OpaqueType) else self.find_pairs(instruction_id, node):
            if node.op.type == pair.old.op.type:
                new, old = self.graph.get_value(node), self.graph.get_value(pair.old)
                if are_comparable(new, old) and are_identical(self.device, new, old):
                    return pair.old
                first = first or pair
        if first and not has_differing_operand:
            self.origins.append(first)
        if first or has_differing_operand:
            self._differing.add(node)
        return node


def _list_loop_names(module: Module) -> list[str]:
    return [op.name for region in module.regions for op in region.ops if op.regions and is_open_ended_loop(op)]
