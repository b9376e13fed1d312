"""Converts matched instructions into lineage: renames, copies and replacements."""

from collections.abc import Iterable, Iterator, Sequence

from passlens.compiler.ir.lineage import Lineage, Rewrite
from passlens.compiler.ir.types import is_shaped

from .flat_graph import Graph, Node, Scope
from .matcher import Matcher, Pair, align_operands, are_matched, have_same_head

RULE = "inferred"


class LineageBuilder:
    def __init__(self, before: Graph, after: Graph, matcher: Matcher) -> None:
        self._before, self._after, self._matcher = before, after, matcher
        self._copies: dict[str, str] = {}
        self._rewrites: dict[tuple[str, str], Rewrite] = {}
        self._reported: set[Node] = set()

    def build_lineage(self) -> Lineage:
        """Return the lineage that the matcher's pairs imply."""
        altered = []
        replaced = dict.fromkeys(pair for pair in self._matcher.reads if _is_replacement(*pair))
        for old, new in self._matcher.pairs:
            self._record_copy(old, new)
            if old.op is not new.op or not new.is_kept:
                reads = [pair for pair in align_operands(old, new) if not are_matched(*pair)]
                if reads or len(old.operands) != len(new.operands):
                    altered.append((old, new))
                    # With an operand of another shape, the others mean something else too, as a slice's starts do.
                    if have_same_head(old.op, new.op) and all(
                        _get_node_shape(a) == _get_node_shape(b) for a, b in reads
                    ):
                        replaced |= dict.fromkeys(pair for pair in reads if _is_replacement(*pair))
        replaced |= dict.fromkeys(
            pair for scopes in self._matcher.scopes for pair in _pair_effects_by_position(*scopes)
        )
        replaced = _propagate_to_operands(replaced)
        wrapped = [pair for pair in (*self._matcher.pairs, *replaced) if pair[0].wrappers or pair[1].wrappers]
        for pair in wrapped:
            self._match_wrappers(*pair)
        self._reported.update(node for pair in replaced for node in pair)
        # Producers first, so that a user's replacement does not claim the instructions of its operand's.
        positions = {node: position for position, node in enumerate(self._after.changed)}
        for pair in sorted(replaced, key=lambda pair: positions.get(pair[1], -1)):
            self._record_replacement(*pair)
        for pair in altered:
            self._record_operand_change(*pair)
        for pair in wrapped:
            self._record_wrapper_changes(*pair)
        self._record_removals()
        copies = {new: old for new, old in self._copies.items() if new != old}
        return Lineage(list(self._rewrites.values()), [], copies)

    def _record_copy(self, old: Node, new: Node) -> None:
        if not new.is_kept:
            self._copies.setdefault(new.op.name, old.op.name)

    def _match_wrappers(self, old: Node, new: Node) -> None:
        """Match each wrapper of `new` to a wrapper of `old` that has the same kind."""
        for wrapper in new.wrappers:
            candidates = [earlier for earlier in old.wrappers if earlier.op.kind == wrapper.op.kind]
            if candidates and not wrapper.is_matched:
                wrapper.match = match = next(
                    (earlier for earlier in candidates if not earlier.is_matched), candidates[0]
                )
                wrapper.is_matched = match.is_matched = True
                self._record_copy(match, wrapper)
                if match.inner and wrapper.inner:
                    self._match_parameters(match, wrapper)

    def _match_parameters(self, old: Node, new: Node) -> None:
        assert old.inner and new.inner
        old_items, new_items = old.inner.region.params, new.inner.region.params
        by_value = dict(zip(old.operands, old_items))
        for index, (param, value) in enumerate(zip(new_items, new.operands)):
            earlier = by_value.get(value.match) if value.match else None
            if earlier is None and len(old_items) == len(new_items) and _is_replacement(old.operands[index], value):
                earlier = old_items[index]
            if earlier and not self._after.is_kept(param):
                self._copies.setdefault(param.name, earlier.name)

    def _claim_ancestors(self, start: Node, with_start: bool = True) -> tuple[str, ...]:
        """Return the names of the unmatched, unreported ancestors of `start`, and mark them as reported."""
        nodes = [start]
        for node in nodes:
            if node is start or not node.is_matched:
                inner = (node.scope.graph.nested.get(region) for region in node.op.regions)
                for source in (*node.operands, *(result for scope in inner if scope for result in scope.get_results())):
                    if not source.is_matched and source not in self._reported:
                        self._reported.add(source)
                        nodes.append(source)
        return tuple(dict.fromkeys(node.op.name for node in nodes[not with_start :] if not node.is_matched))

    def _add_rewrite(self, anchor: Node, result: str, created: Sequence[str], removed: Sequence[str]) -> None:
        rewrite = Rewrite(RULE, anchor.op.name, result, tuple(created), tuple(removed))
        self._rewrites.setdefault((anchor.op.name, result), rewrite)

    def _record_replacement(self, old: Node, new: Node) -> None:
        created, removed = (() if node.is_matched else self._claim_ancestors(node) for node in (new, old))
        self._add_rewrite(old, new.op.name, created, removed)

    def _record_operand_change(self, old: Node, new: Node) -> None:
        created, removed = (self._claim_ancestors(node, with_start=False) for node in (new, old))
        if created or removed:
            self._add_rewrite(old, new.op.name, created, removed)

    def _record_wrapper_changes(self, old: Node, new: Node) -> None:
        for wrapper in new.wrappers:
            if not wrapper.is_matched and wrapper not in self._reported:
                self._reported.add(wrapper)
                self._add_rewrite(old, wrapper.op.name, [wrapper.op.name], ())
        for wrapper in old.wrappers:
            if not wrapper.is_matched and wrapper not in self._reported:
                self._reported.add(wrapper)
                self._add_rewrite(wrapper, new.op.name, (), [wrapper.op.name])

    def _iter_unreported(self, graph: Graph) -> Iterator[Node]:
        for node in reversed(graph.changed + graph.wrappers):
            if not node.is_matched and node not in self._reported:
                self._reported.add(node)
                yield node

    def _record_removals(self) -> None:
        survivors = set(self._copies.values())
        for node in self._iter_unreported(self._before):
            # A function with two call sites has two nodes for each instruction, and one may be matched.
            if node.op.name not in survivors:
                self._add_rewrite(node, "", (), [name for name in self._claim_ancestors(node) if name not in survivors])


def _get_node_shape(node: Node) -> object:
    return node.op.shape if is_shaped(node.op.type) else None


def _is_replacement(old: Node, new: Node) -> bool:
    """Return whether `new` replaces `old`. `old` may still exist, since XLA removes dead code in a later pass."""
    if old.is_kept:
        return (old.op.name != new.op.name if new.is_kept else not new.is_matched) and old.op.type == new.op.type
    return not old.is_matched and old.op.type == new.op.type


def _are_in_different_dialects(old: Node, new: Node) -> bool:
    """Return whether `new` can be the one-to-one conversion of `old` to another MLIR dialect."""
    (old_dialect, _, old_name), (new_dialect, _, new_name) = (node.op.kind.partition(".") for node in (old, new))
    return bool(old_name and new_name) and old_dialect != new_dialect and len(old.operands) == len(new.operands)


def _propagate_to_operands(replaced: Iterable[Pair]) -> dict[Pair, None]:
    """Return `replaced` with the operand pairs of each instruction that was deduplicated, rebuilt or converted."""
    pairs = dict.fromkeys(replaced)
    pending = list(pairs)
    for old, new in pending:
        if not old.is_matched:
            is_merged = have_same_head(old.op, new.op)
            for a, b in align_operands(old, new):
                is_rebuilt = a.op.location and a.op.location == b.op.location != new.op.location and not b.is_matched
                is_converted = _are_in_different_dialects(old, new) and _are_in_different_dialects(a, b)
                if (
                    (is_merged or is_rebuilt or (is_converted and not b.is_matched))
                    and not a.is_matched
                    and a.op.type == b.op.type
                    and (a, b) not in pairs
                ):
                    pairs[a, b] = None
                    pending.append((a, b))
    return pairs


def _pair_effects_by_position(old: Scope, new: Scope) -> Iterator[Pair]:
    """Pair unmatched void instructions, such as loops over buffers, by position between matched ones."""
    gaps: dict[Node | None, tuple[list[Node], list[Node]]] = {}
    for side, scope in enumerate((old, new)):
        last = None
        for node in scope.get_effects():
            if node.is_matched:
                last = node.match or node
            else:
                gaps.setdefault(last, ([], []))[side].append(node)
    for old_items, new_items in gaps.values():
        if len(old_items) == len(new_items):
            yield from zip(map(_get_stored_node, old_items), new_items)


def _get_stored_node(node: Node) -> Node:
    """Return the unmatched computation that `node` stores, or else `node`."""
    if node.op.regions or not node.operands or node.operands[0].is_matched:
        return node
    return (node.operands[0], *node.operands[0].wrappers)[-1]
