"""The instructions that two snapshots compute a value with and do not share."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

from passlens.compiler.ir import Literal, Op
from passlens.compiler.runtime.execution.value_graph import Node, find_ancestors


def iter_nested_ops(part: Sequence[Node]) -> Iterator[Op]:
    """Yield the instructions of `part`, with those in their regions and callees."""
    for node in part:
        yield node.op
        regions = list(node.op.regions)
        if node.module:
            regions += [function.body for function in node.module.find_called_functions(node.op)]
        for region in regions:
            yield from region.ops
            regions += [nested for op in region.ops for nested in op.regions]


def _collect_literals(part: Sequence[Node]) -> set[Literal]:
    return {value for op in iter_nested_ops(part) if isinstance(value := op.attrs.get("value"), Literal)}


class ChangedSubgraphs:
    """Expressions in constants are followed to their ends, since either side may have folded them."""

    def __init__(
        self,
        new_nodes: Sequence[Node],
        old_nodes: Sequence[Node],
        is_old: Callable[[Node], bool],
        is_still_present: Callable[[Node], bool],
    ) -> None:
        def find_subgraph(roots: Sequence[Node], is_shared: Callable[[Node], bool]) -> list[Node]:
            return find_ancestors(roots, lambda node: node.module is None or (is_shared(node) and not node.is_constant))

        new, self._all_old = find_subgraph(new_nodes, is_old), find_subgraph(old_nodes, is_still_present)
        shared = set(new) & set(self._all_old)
        self.new, self.old = ([node for node in part if node not in shared] for part in (new, self._all_old))

    @cached_property
    def new_constants(self) -> set[Literal]:
        """The constants that only the new side reads, which the pass may have computed."""
        return _collect_literals(self.new) - _collect_literals(self._all_old)
