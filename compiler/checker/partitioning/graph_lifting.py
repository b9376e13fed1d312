"""Rewrites a partitioned graph so that it computes the global values of the graph before partitioning.

Each local value that `ShardMatch` relates is assembled into its global array, and split again for its users. That
changes nothing but padding, and gives cut points at which both graphs have the same types.
"""

from collections.abc import Mapping
from dataclasses import replace

from passlens.compiler.checker.regions.expression_graph import Control, Expression, ExpressionGraph
from passlens.compiler.checker.regions.operation_keys import compute_operation_key
from passlens.compiler.dialects.distributed.device_axis import (
    SHARD,
    UNSHARD,
    create_shard_op,
    create_unshard_op,
    get_conversion_tiling,
)
from passlens.compiler.dialects.distributed.process_grid import is_partitioned
from passlens.compiler.ir import Op
from passlens.compiler.ir.names import ValueReference

from .shard_matching import Relation, ShardMatch


class _Lifter:
    def __init__(self, local: ExpressionGraph, match: ShardMatch) -> None:
        self.graph = graph = replace(local, expressions=[], by_key={}, values={})
        self.counterparts: dict[str, str] = {}
        self._relations = match.relations
        self._blocks: dict[Expression, Expression] = {}
        """For each expression of `local`, the one of `graph` that its users read."""
        self._definitions: dict[Expression, Expression] = {}
        """For each, its global form if it has one."""
        self._controls = {
            x: Control(replace(x.op, name=f"{x.op.name}#global"), x.iteration, x.depth) for x in local.controls
        }
        self.counterparts |= {self._controls[new].op.name: old.op.name for new, old in match.controls.items()}
        self._open_controls = set(local.controls)
        for expression in local.expressions:
            self._lift_expression(expression)
        read = self._blocks.__getitem__
        for old, new in self._controls.items():
            new.guards, new.effects = tuple(map(read, old.guards)), [list(map(read, x)) for x in old.effects]
            self._close_control(old)
        graph.parameters, graph.outputs = list(map(read, local.parameters)), list(map(read, local.outputs))
        graph.effects, graph.printed = list(map(read, local.effects)), local.printed and read(local.printed)
        graph.controls = list(self._controls.values())

    def _add_expression(self, op: Op, key: str, inputs: tuple[Expression, ...], is_leaf: bool = False) -> Expression:
        self.graph.expressions.append(expression := Expression(op, key, inputs, len(self.graph.expressions), is_leaf))
        return expression

    def _add_conversion(self, op: Op, source: Expression) -> Expression:
        is_inverse = op.kind == UNSHARD and source.op.kind == SHARD and source.inputs[0].op.type == op.type
        if is_inverse and get_conversion_tiling(op) == get_conversion_tiling(source.op):
            return source.inputs[0]
        return self._add_expression(op, compute_operation_key(op), (source,))

    def _assemble_blocks(self, block: Expression, relation: Relation | None) -> Expression:
        if relation is None or relation.tiling.is_replicated:
            return block
        op = create_unshard_op(f"{block.op.name}#global", block.op, relation.tiling, relation.value.op.shape)
        return self._add_conversion(op, block)

    def _close_control(self, control: Control) -> None:
        """Give the states of `control` their next values, once its body is lifted."""
        if control in self._open_controls:
            self._open_controls.remove(control)
            for state in control.states:
                sources = (self._blocks[source] for source in state.arguments[1:])
                self._definitions[state].arguments += tuple(
                    self._assemble_blocks(x, self._relations.get(state)) for x in sources
                )

    def _lift_expression(self, local: Expression) -> None:
        relation, control = self._relations.get(local), local.control and self._controls[local.control]
        if local.control and not local.is_leaf:
            self._close_control(local.control)
        sources = local.arguments[:1] if local.is_leaf else local.arguments
        arguments = tuple(self._assemble_blocks(self._blocks[source], relation) for source in sources)
        inputs = tuple(self._blocks[source] for source in local.inputs)
        if local.is_leaf:
            op = replace(local.op, type=relation.value.op.type) if relation else local.op
            value = self._add_expression(op, "", (), is_leaf=True)
            if control:
                value.loop = control
                control.states.append(value)
        else:
            is_conversion = local.op.kind == UNSHARD
            block = (
                self._add_conversion(local.op, *inputs)
                if is_conversion
                else self._add_expression(local.op, local.key, inputs)
            )
            block.operand_layouts = block.operand_layouts or local.operand_layouts
            value = self._assemble_blocks(block, relation)
        if control:
            value.control, value.arguments = control, arguments
        self._definitions[local] = self._blocks[local] = value
        if relation is None:
            return
        if local.references and relation.value.references:
            reference, counterpart = local.references[0], relation.value.references[0]
            name = f"{reference.instruction}#global{len(self.counterparts)}"
            value.references.append(ValueReference(name, counterpart.part, counterpart.iteration))
            self.counterparts[name] = counterpart.instruction
        if not relation.tiling.is_replicated:
            op = create_shard_op(f"{local.op.name}#block", value.op, relation.tiling, repeats_edge=True)
            self._blocks[local] = self._add_conversion(op, value)


def lift_partitioned_graph(
    before: ExpressionGraph, after: ExpressionGraph, counterparts: Mapping[str, str]
) -> tuple[ExpressionGraph, Mapping[str, str]]:
    """Return `after` and its `counterparts` in `before`: in global terms, if the partitioner ran between them."""
    if is_partitioned(before.module) or not is_partitioned(after.module):
        return after, counterparts
    lifter = _Lifter(after, ShardMatch(before, after))
    return lifter.graph, lifter.counterparts
