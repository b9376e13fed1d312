"""Keys under which a loop keeps its value when a pass only fuses, copies, reorders or lays out its instructions."""

from collections.abc import Hashable, Sequence

from passlens.compiler.dialects.hlo.dot_precision import get_compiled_body
from passlens.compiler.ir import Op, Region
from passlens.compiler.ops import Trait, has_trait
from passlens.compiler.ops.op_queries import get_semantic_extras, is_pure
from passlens.compiler.runtime.execution.value_graph import Node

type _Number = int | tuple[_Number, ...]


def _skip_copies(node: Node) -> Hashable:
    """Return the nodes that compute the arrays of `node`, in its tuple structure."""
    while has_trait(node.op, Trait.IDENTITY) and [source.op.type for source in node.inputs] == [node.op.type]:
        node = node.inputs[0]
    return tuple(map(_skip_copies, node.inputs)) if has_trait(node.op, Trait.PACKS) else node


class LoopKeys:
    """Numbers the dataflow of loops. Use one for all snapshots."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def compute_key(self, loop: Op, inputs: Sequence[Node]) -> Hashable | None:
        """Return the key of `loop` on `inputs`, or None if it has effects or reads more than its operands."""
        if not is_pure(loop) or any(region.captures for region in loop.regions):
            return None
        results = (
            self._number_region(region, [-1 - index for index in range(len(region.params))]) for region in loop.regions
        )
        attributes = *loop.attrs.values(), *get_semantic_extras(loop)
        return loop.kind, loop.type, attributes, tuple(results), tuple(map(_skip_copies, inputs))

    def _number_region(self, region: Region, arguments: Sequence[_Number]) -> _Number:
        scope = {param.name: argument for param, argument in zip(region.params, arguments)}
        for op in region.ops:
            scope[op.name] = self._number_op(op, tuple([scope[name] for name in op.inputs]), region)
        results = tuple(scope[name] for name in region.results)
        return results[0] if len(results) == 1 else results

    def _number_op(self, op: Op, inputs: tuple[_Number, ...], region: Region) -> _Number:
        if has_trait(op, Trait.PACKS):
            return inputs
        if has_trait(op, Trait.UNPACKS) and isinstance(inputs[0], tuple):
            return inputs[0][int(op.attrs["index"])]
        if has_trait(op, Trait.IDENTITY) and [region.by_name[name].type for name in op.operands] == [op.type]:
            return inputs[0]
        if has_trait(op, Trait.INLINE) and not op.regions[0].captures:
            return self._number_region(get_compiled_body(op), inputs)
        sources = (op, *(region.by_name[name] for name in op.operands)) if has_trait(op, Trait.LAYOUTS) else ()
        digests = tuple(inner.digest for inner in op.regions)
        key = op.kind, op.type, tuple(op.attrs.values()), op.extra, digests, tuple(x.layout for x in sources), inputs
        return self._numbers.setdefault(key, len(self._numbers))
