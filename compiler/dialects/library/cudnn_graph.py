"""The `serialized_graph` of `__cudnn$convForwardGraph`: the operations that XLA fuses after an FP8 convolution."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from passlens.compiler.ir import DType, TensorType
from passlens.compiler.ir.dtypes import HLO_DTYPES
from passlens.compiler.ops import Array, EvalContext
from passlens.compiler.ops.constraints import require

from .cublaslt_scaled import saturate_to_type

_NODE = re.compile(r"(\d+):\[(\w+)\](\w+)\(([\d,]*)\)")
_OPERATIONS: dict[str, tuple[int, Callable[..., Any]]] = {
    "add": (2, lambda xp, x, y: x + y),
    "min": (2, lambda xp, x, y: xp.minimum(x, y)),
    "max": (2, lambda xp, x, y: xp.maximum(x, y)),
    "scale": (2, lambda xp, x, y: x * y),
    "invscale": (2, lambda xp, x, y: x / y),
    "relu": (1, lambda xp, x: xp.maximum(x, 0)),
    "elu": (1, lambda xp, x: xp.where(x > 0, x, xp.expm1(x))),
    "amax": (1, lambda xp, x: abs(x).max()),
}
"""The operand count and evaluation of each operation after the convolution."""


class GraphNode(NamedTuple):
    name: str
    dtype: DType
    operands: tuple[int, ...]
    """Indices of earlier nodes. A binary operation with only one takes the call's next operand as its second."""

    def count_external_operands(self) -> int:
        """Return how many of the call's operands this node consumes."""
        return _OPERATIONS[self.name][0] - len(self.operands)


def parse_convolution_graph(text: str) -> tuple[GraphNode, ...]:
    """Parse `text`, such as `1:[f32]conv();2:[f32]relu(1);`. Raises ValueError or KeyError for any other form."""
    indices: dict[str, int] = {}
    nodes: list[GraphNode] = []
    for part in filter(None, text.split(";")):
        match = _NODE.fullmatch(part)
        if match is None:
            raise ValueError(f"cannot parse the graph node '{part}'")
        node = GraphNode(match[3], HLO_DTYPES[match[2]], tuple(indices[uid] for uid in match[4].split(",") if uid))
        if not (node.operands and node.count_external_operands() >= 0 if nodes else node.name == "conv"):
            raise ValueError(f"the graph node '{part}' cannot have index {len(nodes)}")
        indices[match[1]] = len(nodes)
        nodes.append(node)
    return tuple(nodes)


def _find_outputs(graph: Sequence[GraphNode]) -> list[int]:
    """Return the indices of the nodes that are the call's results: the last array, and then each amax."""
    reductions = [index for index, node in enumerate(graph) if node.name == "amax"]
    return [max(index for index in range(len(graph)) if index not in reductions), *reductions]


def verify_graph(graph: Sequence[GraphNode], operands: Sequence[TensorType], results: Sequence[TensorType]) -> None:
    """Raise InvalidIR unless `graph` takes `operands`, those after the filter, and `results` has its outputs."""
    require(bool(graph), f"the call with {len(operands) + 2} operands has no serialized_graph")
    expected = sum(node.count_external_operands() for node in graph[1:])
    require(len(operands) == expected, f"the graph takes {expected} operands after the filter, not {len(operands)}")
    for operand in operands:
        require(
            operand.shape in ((), results[0].shape), f"{operand} must be a scalar or have the shape of {results[0]}"
        )
    output_count = len(_find_outputs(graph))
    require(len(results) >= output_count, f"the graph has {output_count} outputs, but the call has {len(results)}")


def evaluate_graph(ctx: EvalContext, convolution: Array, operands: Sequence[Array]) -> list[Array]:
    """Return the outputs of the call's graph, given the value of its first node and the `operands` after the filter."""
    graph, external = ctx.attrs["graph"], iter(operands)
    values = [convolution]
    for node in graph[1:]:
        inputs = [values[index] for index in node.operands]
        inputs += [next(external) for _ in range(node.count_external_operands())]
        values.append(_OPERATIONS[node.name][1](ctx.xp, *inputs))
    return [saturate_to_type(ctx, values[index], graph[index].dtype) for index in _find_outputs(graph)]
