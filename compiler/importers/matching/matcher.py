"""Matches each new instruction to the old instruction that it is, or is a copy of.

Equal names seed the matching, which then propagates greedily to operands and users, highest score first.
"""

import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence

from passlens.compiler.ir import Op
from passlens.compiler.ops import Trait, has_trait

from .flat_graph import Graph, Node, Scope, has_no_value

_MIN_MATCH_SCORE = 6
_SAME_OPERAND_SCORE = 4
"""The bonus for two nodes that are the same operand of matched instructions."""
_MAX_SEARCH_NODES = 12
"""The number of ancestors of a mismatch that are searched for the next match."""
_MAX_CANDIDATES = 16

Pair = tuple[Node, Node]


def have_same_head(a: Op, b: Op) -> bool:
    """Return whether `a` and `b` have the same kind, type and attributes."""
    return a.kind == b.kind and (a.type is b.type or a.type == b.type) and (a.attrs is b.attrs or a.attrs == b.attrs)


def are_matched(old: Node, new: Node) -> bool:
    """Return whether `old` is the match of `new`."""
    return new.match is old or (new.is_kept and old.op.name == new.op.name)


def _score_operands(old: Node, new: Node) -> int:
    """Return the evidence that the operands `old` and `new` contribute to matching their users."""
    if are_matched(old, new):
        return 3
    if have_same_head(old.op, new.op):
        return 1
    return -2 if (old.is_matched and new.is_matched) or old.op.kind == new.op.kind == "constant" else 0


def align_operands(old: Node, new: Node) -> Sequence[Pair]:
    """Return the corresponding operand pairs of `old` and `new`, or none if the operand counts differ."""
    old_nodes, new_nodes = old.operands, new.operands
    if len(old_nodes) != len(new_nodes):
        return ()
    if len(old_nodes) == 2 and not are_matched(old_nodes[0], new_nodes[0]) and has_trait(new.op, Trait.COMMUTATIVE):
        swapped_score = _score_operands(old_nodes[0], new_nodes[1]) + _score_operands(old_nodes[1], new_nodes[0])
        if swapped_score > _score_operands(old_nodes[0], new_nodes[0]) + _score_operands(old_nodes[1], new_nodes[1]):
            new_nodes = new_nodes[::-1]
    return list(zip(old_nodes, new_nodes))


def _score_pair(old: Node, new: Node) -> int:
    a, b = old.op, new.op
    score = 4 if have_same_head(a, b) else 0 if a.type == b.type else -4
    if a.location and b.location:
        score += 2 if a.location == b.location else -2
    if pairs := align_operands(old, new):
        scores = [_score_operands(*pair) for pair in pairs]
        score += max(scores) + min(scores)
    return score - (a.extra != b.extra)


def _is_exact_copy(old: Node, new: Node) -> bool:
    """Return whether `old` and `new` are similar enough to match without considering other candidates."""
    if old.op.location != new.op.location or not have_same_head(old.op, new.op):
        return False
    old_nodes, new_nodes = old.operands, new.operands
    return len(old_nodes) == len(new_nodes) and all(a.op.kind == b.op.kind for a, b in zip(old_nodes, new_nodes))


def _find_nearby_ancestors(start: Node, passes_matches: bool = False) -> list[Node]:
    nodes = [start]
    for node in nodes:
        if len(nodes) < _MAX_SEARCH_NODES and (node is start or passes_matches or not node.is_matched):
            nodes += [operand for operand in node.operands[:_MAX_SEARCH_NODES] if operand not in nodes]
    return nodes


def _get_head_key(node: Node) -> Hashable:
    return node.op.kind, node.op.type, tuple(node.op.attrs.values())


def _get_kind_key(node: Node) -> Hashable:
    """Key loops, void ops and linalg ops by kind alone, since bufferization changes their types."""
    return node.op.kind if node.op.regions or has_no_value(node.op) or "linalg." in node.op.kind else node


def _get_structure_key(node: Node) -> Hashable:
    return _get_head_key(node), tuple(region.digest for region in node.op.regions)


def _pair_in_order(before: Sequence[Node], after: Sequence[Node], key: Callable[[Node], Hashable]) -> Iterator[Pair]:
    """Pair unmatched nodes in order within each `key` group that has equal sizes, smallest group first."""
    groups: dict[Hashable, tuple[list[Node], list[Node]]] = {}
    for side, nodes in enumerate((before, after)):
        for node in reversed(nodes):
            if not node.is_matched:
                groups.setdefault((key(node), node.op.location), ([], []))[side].append(node)
    for group in sorted(groups.values(), key=lambda group: len(group[0])):
        old_nodes, new_nodes = ([node for node in nodes if not node.is_matched] for nodes in group)
        if len(old_nodes) == len(new_nodes):
            yield from zip(old_nodes, new_nodes)


class Matcher:
    def __init__(self, before: Graph, after: Graph) -> None:
        self._before, self._after = before, after
        self.pairs: list[Pair] = []
        self.reads: list[Pair] = []
        """Corresponding results of matched regions, and corresponding arguments of matched calls."""
        self._pending_reads: list[Pair] = []
        self._propagated_count = 0
        self._candidates: list[tuple[int, int, Node, Node]] = []
        self._serials = itertools.count()
        self.scopes: dict[tuple[Scope, Scope], None] = {}
        self._seen_reads: set[Pair] = set()
        self._users_by_kind: dict[Node, dict[Hashable, list[Node]]] = {}
        self._seed_matches()
        self._propagate_matches()
        self._match_remaining()
        self._prefer_first_duplicates()
        self._unmatch_sunk_operations()

    def _unmatch_sunk_operations(self) -> None:
        """An operation that moved from the operands of a kept instruction to its result replaces that instruction."""
        for old, new in self._seen_reads:
            match = new.match
            if not (match and old.is_kept and not match.is_kept and old.op.type == new.op.type):
                continue
            if any(are_matched(old, x) for x in new.operands) and match in _find_nearby_ancestors(old, True):
                self.pairs.remove((match, new))
                self.reads = [pair for pair in self.reads if pair not in align_operands(match, new)]
                new.match, new.is_matched, match.is_matched = None, False, any(x is match for x, _ in self.pairs)

    def _prefer_first_duplicates(self) -> None:
        """Match the result of merging equal instructions to the first of them, which is the one that CSE keeps."""
        positions = {node: position for position, node in enumerate(self._before.changed)}
        match_counts = Counter(old for old, _ in self.pairs)
        candidates = [(old, new) for old, new in self._seen_reads if old in positions and not old.op.regions]
        for old, new in sorted(candidates, key=lambda pair: (positions[pair[0]], pair[1].op.name)):
            match = new.match
            if old.is_matched or new.is_kept or not match or match_counts[match] != 1:
                continue
            is_duplicate = old.op.location == match.op.location and old.operands == match.operands
            if is_duplicate and have_same_head(old.op, match.op) and positions[old] < positions.get(match, -1):
                new.match, old.is_matched, match.is_matched = old, True, False
                self.reads.append((match, new))
        self.pairs = [(old if old.is_matched else new.match or old, new) for old, new in self.pairs]

    def _seed_matches(self) -> None:
        before, after = self._before, self._after
        for name, scope in after.functions.items():
            if name in before.functions:
                self._pair_scopes(before.functions[name], scope)
        for name, sites in after.call_sites.items():
            if len(sites) == len(before.call_sites.get(name, ())):
                for pair in zip(before.call_sites[name], sites):
                    self._pair_effects(*pair)
        for path, new in list(after.kept.items()):
            old = before.kept.get(path)
            if old and old.inner and new.inner:
                self._pair_bodies(old.inner, new.inner, old.op is new.op)
            elif old and old.value is old and new.value is new:
                self._add_match(old, new)
            elif old:
                self._add_read(old.value, new.value)

    def _pair_bodies(self, old: Scope, new: Scope, has_same_operands: bool) -> None:
        """Pair the results and arguments of a fusion or call whose name is in both snapshots."""
        if old.region is not new.region and len(old.region.results) == len(new.region.results):
            for pair in zip(old.get_results(), new.get_results()):
                self._add_read(*pair)
        if not has_same_operands:
            for param in new.region.params:
                if param.name in old.region.by_name:
                    self._add_read(old.get_value(param.name), new.get_value(param.name))

    def _pair_scopes(self, old: Scope, new: Scope) -> None:
        if old.region is new.region or (old, new) in self.scopes:
            return
        self._pair_effects(old, new)
        if len(old.region.params) == len(new.region.params):
            for a, b in zip(map(old.get_node, old.region.params), map(new.get_node, new.region.params)):
                if not b.is_matched:
                    self._add_match(a, b)
        if len(old.region.results) == len(new.region.results):
            for pair in zip(old.get_results(), new.get_results()):
                self._add_read(*pair)

    def _pair_effects(self, old: Scope, new: Scope) -> None:
        """Propose matches for void instructions, which no result reaches."""
        self.scopes[old, new] = None
        for pair in _pair_in_order(old.get_effects(), new.get_effects(), _get_structure_key):
            self._propose_match(*pair, _SAME_OPERAND_SCORE)

    def _add_read(self, old: Node, new: Node) -> None:
        if old.op is not new.op or not new.is_kept:
            self.reads.append((old, new))
            self._pending_reads.append((old, new))

    def _add_match(self, old: Node, new: Node) -> None:
        new.match, new.is_matched, old.is_matched = old, True, True
        self.pairs.append((old, new))
        if old.op is not new.op or not new.is_kept:
            self._pending_reads += align_operands(old, new) or self._propose_outer_operands(old, new)
            if new.op.regions:
                self._pair_regions(old, new)

    def _propose_outer_operands(self, old: Node, new: Node) -> Sequence[Pair]:
        """Propose matches for operands counted from either end, when the operand counts differ."""
        for ends in (zip(old.operands, new.operands), zip(old.operands[::-1], new.operands[::-1])):
            for pair in ends:
                self._propose_match(*pair, 1)
        return ()

    def _pair_regions(self, old: Node, new: Node) -> None:
        if not (old.inner or new.inner):
            for a, b in zip(old.op.regions, new.op.regions):
                if a is not b:
                    self._pair_scopes(old.scope.get_nested_scope(a), new.scope.get_nested_scope(b))

    def _propose_match(self, old: Node, new: Node, evidence: int) -> None:
        if not new.is_matched and old.op.kind == new.op.kind:
            score = _score_pair(old, new) + evidence - old.is_matched
            if score >= _MIN_MATCH_SCORE:
                heapq.heappush(self._candidates, (-score, next(self._serials), old, new))

    def _visit_read(self, old: Node, new: Node) -> None:
        """Try to match `old` and `new`, which are the same operand of matched instructions."""
        if not new.is_matched and _is_exact_copy(old, new):
            self._add_match(old, new)
        elif not are_matched(old, new) and (old, new) not in self._seen_reads:
            self._seen_reads.add((old, new))
            self._propose_match(old, new, _SAME_OPERAND_SCORE)
            if not new.is_matched:
                self._pair_regions(old, new)
                for a, b in itertools.product(_find_nearby_ancestors(old), _find_nearby_ancestors(new)):
                    if not a.is_matched:
                        self._propose_match(a, b, 0)

    def _iter_user_pairs(self, old: Node, new: Node) -> Iterator[Pair]:
        unmatched_users: dict[Hashable, list[Node]] = {}
        for user in self._after.users.get(new, ()):
            if not user.is_matched:
                unmatched_users.setdefault(user.op.kind, []).append(user)
        if unmatched_users and old not in self._users_by_kind:
            by_kind = self._users_by_kind[old] = {}
            for user in self._before.users.get(old, ()):
                by_kind.setdefault(user.op.kind, []).append(user)
        for kind, users in unmatched_users.items():
            candidates = self._users_by_kind[old].get(kind, ())
            if len(candidates) <= _MAX_CANDIDATES:
                yield from itertools.product(candidates, users)

    def _propagate_matches(self) -> None:
        while True:
            while self._pending_reads:
                self._visit_read(*self._pending_reads.pop())
            if self._propagated_count < len(self.pairs):
                new_pairs, self._propagated_count = self.pairs[self._propagated_count :], len(self.pairs)
                for users in dict.fromkeys(users for pair in new_pairs for users in self._iter_user_pairs(*pair)):
                    self._propose_match(*users, 0)
            if not self._candidates:
                return
            self._accept_best_candidate()

    def _accept_best_candidate(self) -> None:
        while self._candidates:
            _, _, old, new = heapq.heappop(self._candidates)
            # A second match is a copy, which requires the same operands or the same user.
            if not new.is_matched and (not old.is_matched or self._is_copy(old, new)):
                self._add_match(old, new)
                return

    def _is_copy(self, old: Node, new: Node) -> bool:
        if not have_same_head(old.op, new.op):
            return False
        return (old, new) in self._seen_reads or all(are_matched(*pair) for pair in align_operands(old, new))

    def _match_remaining(self) -> None:
        for key in (_get_head_key, _get_kind_key):
            if not all(node.is_matched for node in self._after.changed):
                for old, new in _pair_in_order(self._before.changed, self._after.changed, key):
                    if not (old.is_matched or new.is_matched):
                        self._add_match(old, new)
                        self._propagate_matches()
