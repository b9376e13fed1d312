"""Numbers each iteration of a loop and the taken branch of a conditional, so that their instructions have nodes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import Literal, MemRefType, Op
from passlens.compiler.ops import DEFINITIONS, describe_unsupported

from .value_graph import Missing, Node
from .value_numbering import Frame, ValueNumberer


class Unroller:
    """Unrolls one loop or conditional. Each `unroll_*` method returns the nodes of its results."""

    def __init__(self, numberer: ValueNumberer, op: Op, inputs: tuple[Node, ...], frame: Frame) -> None:
        self._numberer, self._op, self._frame = numberer, op, frame
        self._operands, self._captures = list(inputs[: len(op.operands)]), inputs[len(op.operands) :]

    def _number_region(self, region: int, args: Sequence[Node]) -> list[Node]:
        return self._numberer.number_region(self._op.regions[region], args, self._frame)

    def _get_scalar(self, node: Node) -> Any:
        graph = self._numberer.graph
        value = graph.get_value(node)
        if isinstance(value, Missing):
            raise CannotExecute(value.reason)
        return graph.platform.device.to_host(value).item()

    def _is_within_budget(self) -> bool:
        return len(self._numberer.visited) < self._numberer.max_unrolled_instructions

    def _number_remaining_iterations(self, operands: Sequence[Node]) -> list[Node]:
        """Return one opaque node for the rest of the loop. `operands` get new names, since they may repeat."""
        names = [f"{self._op.name}#state{index}" for index in range(len(operands))]
        producers = {
            **self._frame.producers,
            **dict(zip(names, map(self._frame.producers.__getitem__, self._op.operands))),
        }
        op, frame = replace(self._op, operands=tuple(names)), Frame({}, producers, 0)
        return [self._numberer.get_node(op, (*operands, *self._captures), frame)]

    def unroll_while(self) -> list[Node]:
        state = self._operands
        while self._is_within_budget():
            if not self._get_scalar(*self._number_region(0, state)):
                return state
            state = self._number_region(1, state)
        return self._number_remaining_iterations(state)

    def unroll_scf_while(self) -> list[Node]:
        state = self._operands
        while self._is_within_budget():
            condition, *values = self._number_region(0, state)
            if not self._get_scalar(condition):
                return values
            state = self._number_region(1, values)
        return self._number_remaining_iterations(state)

    def unroll_scf_for(self) -> list[Node]:
        lower, upper, step, *state = self._operands
        if self._get_scalar(step) <= 0:
            return self._number_remaining_iterations(self._operands)
        counter = self._op.regions[0].params[0]
        for induction_value in range(*map(self._get_scalar, (lower, upper, step))):
            attrs = DEFINITIONS["arith.constant"].complete_attrs({"value": Literal(induction_value, counter.dtype)})
            induction_node = self._numberer.get_node(
                Op(counter.name, "arith.constant", counter.type, (), attrs), (), self._frame
            )
            if not self._is_within_budget():
                return self._number_remaining_iterations([induction_node, upper, step, *state])
            state = self._number_region(0, [induction_node, *state])
        return state

    def unroll_conditional(self) -> list[Node]:
        selector, count = self._get_scalar(self._operands[0]), len(self._op.regions)
        index = int(not selector) if isinstance(selector, bool) else selector if 0 <= selector < count else count - 1
        return self._number_region(index, self._operands[index + 1 : index + 2])


UNROLLED: dict[str, Callable[[Unroller], list[Node]]] = {
    "while": Unroller.unroll_while,
    "scf.while": Unroller.unroll_scf_while,
    "scf.for": Unroller.unroll_scf_for,
    **dict.fromkeys(("conditional", "stablehlo.if", "scf.if"), Unroller.unroll_conditional),
}


def unroll_op(numberer: ValueNumberer, op: Op, inputs: tuple[Node, ...], frame: Frame) -> Node | None:
    """Return the node of `op` with its regions unrolled, or None if it must stay opaque."""
    has_buffers = any(isinstance(inner.type, MemRefType) for region in op.regions for inner in region.by_name.values())
    if op.kind not in UNROLLED or has_buffers or describe_unsupported(op):
        return None
    try:
        return numberer.pack_nodes(op, UNROLLED[op.kind](Unroller(numberer, op, inputs, frame)))
    except CannotExecute:
        return None
