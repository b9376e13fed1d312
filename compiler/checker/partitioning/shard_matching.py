"""Guesses which local value of a partitioned graph holds the blocks of each global value before partitioning.

The partitioner renames every instruction. For each global one, it emits instructions that read only the blocks of its
operands, and that carry its metadata. A wrong guess costs time but no soundness, since each becomes a cut point.
"""

import heapq
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

from passlens.compiler.checker.regions.expression_graph import (
    MAX_CONSTANT_SIZE,
    Control,
    Expression,
    ExpressionGraph,
    Path,
)
from passlens.compiler.checker.regions.loop_counters import collect_ancestors
from passlens.compiler.dialects.distributed.annotations import REPLICATED, get_shardings
from passlens.compiler.dialects.distributed.process_grid import count_devices
from passlens.compiler.dialects.distributed.tiling import Tiling
from passlens.compiler.ir import DYNAMIC, Op, TensorType, TupleType
from passlens.compiler.ir.types import iter_leaves
from passlens.compiler.ops import Trait, has_trait

type _Sources = frozenset[Expression]
_MAX_SEARCH_SIZE = 600
_MAX_CONSTANT_DEPTH = 4


class Relation(NamedTuple):
    """A claim that a local value holds the blocks of the global `value` under `tiling`."""

    value: Expression
    tiling: Tiling

    @property
    def block_type(self) -> TensorType:
        return self.value.op.tensor.with_shape(self.tiling.get_block_shape(self.value.op.shape))

    @property
    def has_padding(self) -> bool:
        return tuple(self.tiling.get_global_shape(self.block_type.shape)) != self.value.op.shape


def _is_constant(expression: Expression) -> bool:
    return expression.constant_size < MAX_CONSTANT_SIZE


def _is_device_sum(expression: Expression) -> bool:
    return has_trait(expression.op, Trait.COLLECTIVE | Trait.COMBINERS)


def _get_producer(expression: Expression) -> Expression:
    while has_trait(expression.op, Trait.UNPACKS):
        expression = expression.inputs[0]
    return expression


def _get_leaf_position(op: Op, path: Path) -> int:
    type, position = op.type, 0
    for index in path:
        assert isinstance(type, TupleType)
        position += sum(len([*iter_leaves(element)]) for element in type.elements[:index])
        type = type.elements[index]
    return position


def _collect_literals(expression: Expression) -> set[object]:
    constants = collect_ancestors([x for x in expression.inputs if _is_constant(x)], _MAX_CONSTANT_DEPTH)
    return {x.op.attrs.get("value") for x in constants}


def _score_similarity(local: Expression, value: Expression) -> int:
    """Return how much tells `local` apart from the blocks of another instruction on the operands of `value`."""
    pairs = zip(local.op.attrs.values(), value.op.attrs.values())
    parts = (zip(a, b) if isinstance(a, tuple) and isinstance(b, tuple) else [(a, b)] for a, b in pairs)
    digests = [[region.digest for region in _get_producer(x).op.regions] for x in (local, value)]
    return (
        sum(a == b for part in parts for a, b in part)
        + (_collect_literals(local) == _collect_literals(value))
        + (digests[0] == digests[1])
    )


def _list_users(graph: ExpressionGraph) -> dict[Expression, list[Expression]]:
    """Return the live users of each expression. The partitioner leaves a dead product next to a windowed one."""
    users: dict[Expression, list[Expression]] = {expression: [] for expression in graph.expressions}
    live = {*graph.outputs, *graph.effect_paths, *(x for control in graph.controls for x in control.guards)}
    live.update(source for expression in graph.expressions for source in expression.arguments)
    for expression in reversed(graph.expressions):
        for source in expression.inputs if expression in live else ():
            live.add(source)
            users[source].append(expression)
    return users


def _list_results(graph: ExpressionGraph, control: Control) -> dict[Path, Expression]:
    results = (x for x in graph.expressions if x.control is control and x.arguments and not x.is_leaf)
    return {ref.part: x for x in results for ref in x.references if ref.instruction == control.op.name}


class ShardMatch:
    """`relations` has the guesses for the local expressions of `after`, and `controls` for its loops and branches."""

    def __init__(self, before: ExpressionGraph, after: ExpressionGraph) -> None:
        self._before, self._after, self._device_count = before, after, count_devices(after.module)
        self.relations: dict[Expression, Relation] = {}
        self.controls: dict[Control, Control] = {}
        self._global_ops, self._local_ops = ({op.name: op for op in x.module.iter_ops()} for x in (before, after))
        self._global_users, self._local_users = _list_users(before), _list_users(after)
        self._blocks = {old: [new] for old, new in zip(before.parameters, after.parameters)}
        """The local expressions that stand for each global one."""
        self._variants: dict[Expression, list[Expression]] = {}
        """For one that several instructions compute, the other local expressions that were emitted for those."""
        sources: dict[Expression, _Sources] = {}
        visited: set[Control | None] = {None}
        for value in before.expressions:
            if value.control and value.control not in visited:
                visited.add(value.control)
                self._match_control(value.control)
            sources[value] = frozenset().union(*(sources[source] for source in value.inputs))
            if sources[value] and not value.control and not has_trait(value.op, Trait.DEVICE_AXIS):
                self._match_value(value, sources[value])
            if value.is_leaf or value in self._blocks:
                sources[value] = frozenset([value])

    def _add_relation(self, local: Expression, relation: Relation) -> None:
        self.relations[local] = relation
        self._blocks.setdefault(relation.value, []).append(local)

    def _create_relation(self, value: Expression, op: Op, path: Path) -> Relation | None:
        """Return the relation that the sharding of part `path` of `op`, which computes `value`, implies."""
        if not isinstance(value.op.type, TensorType) or DYNAMIC in value.op.shape:
            return None
        sharding = get_shardings(op)[_get_leaf_position(op, path)] or REPLICATED
        try:
            return Relation(value, sharding.get_tiling(len(value.op.shape), self._device_count))
        except ValueError:  # such as a partial sum, which the region of its users then includes
            return None

    def _match_control(self, old: Control) -> None:
        results = _list_results(self._before, old)
        relations = {path: self._create_relation(x, old.op, path) for path, x in results.items()}
        candidates = (new for new in self._after.controls if new.op.kind == old.op.kind and new not in self.controls)
        for new in sorted(candidates, key=lambda new: new.op.location != old.op.location):
            blocks = _list_results(self._after, new)
            pairs = [(blocks[path], x) for path, x in relations.items() if x and path in blocks]
            arrays = [x for x in results.values() if isinstance(x.op.type, TensorType)]
            is_complete = blocks.keys() == results.keys() and len(pairs) == len(arrays)
            if is_complete and all(block.op.type == relation.block_type for block, relation in pairs):
                self.controls[new] = old
                self._relate_results(pairs)
                return

    def _relate_results(self, pairs: Sequence[tuple[Expression, Relation]]) -> None:
        for local, relation in pairs:
            self._add_relation(local, relation)
            if local.control and local.arguments[0] in local.control.states:
                self._add_relation(local.arguments[0], relation._replace(value=relation.value.arguments[0]))

    def _iter_producers(self, x: Expression, ops: Mapping[str, Op]) -> Iterator[tuple[Op, Path]]:
        """Yield the instructions that compute `x` themselves, each with its position in their result."""
        kind = _get_producer(x).op.kind
        found = ((ops.get(reference.instruction), reference.part) for reference in x.references)
        return ((op, path) for op, path in found if op and op.kind == kind)

    def _find_dependents(self, sources: _Sources, reads_variants: bool = False) -> list[Expression]:
        """Return, in order, the unrelated local expressions that read the blocks of all `sources` and nothing else."""
        starts = (self._variants, self._blocks) if reads_variants else (self._blocks,)
        reached = {x: frozenset([source]) for found in starts for source in sources for x in found.get(source, ())}
        heap = sorted({user.index for x in reached for user in self._local_users[x]})
        found: list[Expression] = []
        while heap and len(reached) < _MAX_SEARCH_SIZE:
            x = self._after.expressions[heapq.heappop(heap)]
            if x in reached or x in self.relations or not all(y in reached or _is_constant(y) for y in x.inputs):
                continue
            reached[x] = frozenset().union(*(reached.get(source, ()) for source in x.inputs))
            found += [x] * (len(reached[x]) == len(sources))
            for user in self._local_users[x]:
                heapq.heappush(heap, user.index)
        return found

    def _match_value(self, value: Expression, sources: _Sources) -> None:
        """Equal instructions with different shardings are one expression, so `value` may get several blocks."""
        producers = list(self._iter_producers(value, self._global_ops))
        has_variants = any(self._variants.get(source) for source in sources)
        relations = {self._create_relation(value, op, path): op.location for op, path in producers}
        for relation, location in relations.items():
            if relation is None:
                continue
            local = self._choose_block(relation, location, self._find_dependents(sources))
            if local is None and has_variants:
                local = self._choose_block(relation, location, self._find_dependents(sources, True))
            # Lifting replaces padding, which is data to an equal instruction that was emitted for another purpose.
            if local and not (
                relation.has_padding and len([*self._iter_producers(local, self._local_ops)]) > len(producers)
            ):
                self._add_relation(local, relation)
        if len(producers) > 1:
            # After a fault in one of the equal instructions, its users read another expression than the block.
            locations = {op.location for op, _ in producers}
            self._variants[value] = [
                x for x in self._find_dependents(sources, True) if self._has_location(x, locations)
            ]
            self._relate_other_sums(value)

    def _relate_other_sums(self, value: Expression) -> None:
        """Relate each variant of `value` that takes part in a sum over devices, and that other instructions read."""
        variants = self._variants[value]
        for relation in [self.relations[block] for block in self._blocks.get(value, ())[:1] if block in self.relations]:
            for x in variants:
                users = self._local_users[x]
                is_read = any(not (_is_device_sum(y) or y in variants or y in self.relations) for y in users)
                if is_read and x.op.type == relation.block_type and any(map(_is_device_sum, (x, *users))):
                    self._add_relation(x, relation)

    def _has_location(self, local: Expression, locations: Container[str]) -> bool:
        return any(op.location in locations for op, _ in self._iter_producers(local, self._local_ops))

    def _choose_block(self, relation: Relation, location: str, dependents: Sequence[Expression]) -> Expression | None:
        """Return the last of the instructions that were emitted for `relation`, whose metadata is `location`."""
        value, block_type, kind = relation.value, relation.block_type, _get_producer(relation.value).op.kind
        own = [x for x in dependents if self._has_location(x, [location])]
        similar = [x for x in own or dependents if x.op.kind == value.op.kind and _get_producer(x).op.kind == kind]
        # An instruction that depends on one of its own kind belongs to a later global instruction.
        later: set[Expression] = set()
        for x in dependents if value.op.kind == kind and has_trait(value.op, Trait.ELEMENTWISE) else ():
            if any(source in later or source in similar for source in x.inputs):
                later.add(x)
        similar = [x for x in similar if x not in later]
        anchor = max(similar, key=lambda x: (_score_similarity(x, value), x.op.type == block_type), default=None)
        if anchor and anchor.op.type == block_type and has_trait(value.op, Trait.ELEMENTWISE):
            return anchor
        user_kinds = {user.op.kind for user in self._global_users[value] if user.op.location == location}
        emitted, moved, block = [anchor] if anchor else [], list[Expression](), None
        for x in dependents:
            continues = any(source in emitted for source in x.inputs) or (anchor is None and x in own)
            is_collective = has_trait(x.op, Trait.COLLECTIVE)
            if anchor and block and is_collective and not has_trait(x.op, Trait.COMBINERS):
                moved += [x] * continues
                continue  # it reshards the block for a user, and has the block's metadata
            # A windowed product ends by adding a partial result that another device has sent.
            continues = continues or (x in own and has_trait(x.op, Trait.ADDS) and any(y in moved for y in x.inputs))
            if continues and x.op.kind not in user_kinds and (x in own or is_collective or not x.op.location):
                emitted.append(x)
            if x in emitted and x.op.type == block_type and (x in own or not own):
                block = x
        return block
