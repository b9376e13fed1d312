"""Selects the subgraph of a step to draw: one change or instruction, and its neighborhood."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from passlens.app.store.runs import NotFound
from passlens.compiler.api.inspection import FUNCTION, SCOPE, Change, Diff, Trait, get_defining_name, has_trait

from .folding import DIRECTIONS, Direction, Folding

MAX_NODES = 250
_MAX_FULL_FUNCTION_SIZE = 24
"""A function with at most this many nodes is drawn in full."""
_TARGET_NODE_COUNT = 10
"""Context is added one breadth-first level at a time, while there are fewer nodes than this."""
_MAX_NODES_WITH_CONTEXT = 48
"""At this many nodes, not even the first level of context is added."""
_MAX_NODES_PER_CHANGE = 40
_MAX_AUTO_UNFOLD_SIZE = 24
_MAX_UNFOLDED_CHILDREN = 130
_NEAR_FANOUT, _FAR_FANOUT = 4, 2
_NEIGHBORS_PER_GROW = 10
_MAX_INITIAL_SCOPES = 12


class GraphRequest(NamedTuple):
    focus: str | None = None
    group: int | None = None
    member: int = 0
    """The change's index in its group; -1 selects the whole group."""
    unfold: Sequence[str] = ()
    fold: Sequence[str] = ()
    grow: Sequence[str] = ()


class Subgraph(NamedTuple):
    folding: Folding
    names: list[str]
    center: list[str]
    change: tuple[int, int] | None
    omitted: int


def _find_change(diff: Diff, groups: Sequence[Sequence[Change]], request: GraphRequest) -> tuple[int, int] | None:
    if request.focus is not None:
        if request.focus not in diff:
            raise NotFound(f"this step has no instruction '{request.focus}'")
        if (status := diff.get_status(request.focus)) == "same":
            return None
        # A rewired instruction belongs to a change only if it is one of the change's primary instructions.
        indexed_changes = ((g, i, change) for g, group in enumerate(groups) for i, change in enumerate(group))
        change_names = (
            (g, i, change.primary_names if status == "rewired" else change.members) for g, i, change in indexed_changes
        )
        return next(((g, i) for g, i, names in change_names if request.focus in names), None)
    if request.group is None:
        return (0, 0) if groups else None
    if request.group >= len(groups) or request.member >= len(groups[request.group]):
        raise NotFound(f"this step has no change {request.member} in group {request.group}")
    return request.group, request.member


def _get_default_center(diff: Diff) -> list[str]:
    """Return the default center of a step without changes: the first scopes, or else the first results."""
    owners = [f"@{function.name}" for function in diff.after.module.entries] or diff.after.children.get("", [])
    for owner in owners[:1]:
        scopes = [name for name in diff.get_children(owner) if diff.get_op(name).kind == SCOPE]
        return scopes[:_MAX_INITIAL_SCOPES] or diff.after.get_region_results(owner)[:3] or diff.get_children(owner)[-3:]
    return []


def _is_unfolded_by_default(diff: Diff, name: str) -> bool:
    op = diff.get_op(name)
    if diff.get_status(name) in ("same", "rewired") or not op.regions or has_trait(op, Trait.COMBINERS):
        return False
    inside = [child for child in diff.get_children(name) if diff.get_op(child).kind != "parameter"]
    return diff.before.ops.get(name, op).kind == op.kind and len(inside) <= _MAX_AUTO_UNFOLD_SIZE


class _NodeSelector:
    def __init__(self, folding: Folding) -> None:
        self.folding = folding
        self.names: dict[str, None] = {}
        self.omitted: set[str] = set()

    def add_nodes(self, names: Iterable[str], max_count: int = MAX_NODES) -> list[str]:
        new_names = [
            name for name in dict.fromkeys(map(self.folding.get_visible_name, names)) if name not in self.names
        ]
        new_names = [name for name in new_names if self.folding.is_node(name)]
        capacity = max(0, min(max_count, MAX_NODES - len(self.names)))
        self.names.update(dict.fromkeys(new_names[:capacity]))
        self.omitted.update(new_names[capacity:])
        return new_names[:capacity]

    def add_neighbors(self, name: str, max_count: int, directions: Sequence[Direction] = DIRECTIONS) -> list[str]:
        """Add up to `max_count` neighbors of `name`. The rest show as a count on the node, not as omitted."""
        return self.add_nodes(
            [other for other in self.folding.find_neighbors(name, directions) if other not in self.names][:max_count]
        )

    def add_context(self, core: list[str]) -> None:
        """Add ancestors and descendants of `core`, but no siblings, which would only widen the layout."""
        frontier, max_count, fanout = (
            [(name, direction) for direction in DIRECTIONS for name in core],
            _MAX_NODES_WITH_CONTEXT,
            _NEAR_FANOUT,
        )
        while frontier:
            frontier = [
                (new, direction)
                for name, direction in frontier
                if len(self.names) < max_count
                for new in self.add_neighbors(name, fanout, [direction])
            ]
            self._add_former_operands(
                name for name, direction in frontier if direction == "down" and fanout == _NEAR_FANOUT
            )
            max_count, fanout = _TARGET_NODE_COUNT, _FAR_FANOUT

    def _add_former_operands(self, users: Iterable[str]) -> None:
        """Add the operands that differ for rewired `users`, so that the earlier graph shows their old inputs."""
        diff = self.folding.diff
        for name in users:
            if diff.get_status(name) == "rewired":
                differing = set(diff.before.ops[name].inputs) ^ set(diff.after.ops[name].inputs)
                self.add_nodes(sorted(map(get_defining_name, differing)) if len(differing) <= _NEAR_FANOUT else ())


def select_subgraph(diff: Diff, groups: Sequence[Sequence[Change]], request: GraphRequest) -> Subgraph:
    """Return the subgraph of `diff` around the instruction or the change in `groups` that `request` selects."""
    change_index = _find_change(diff, groups, request)
    changes = (
        []
        if change_index is None
        else groups[change_index[0]]
        if change_index[1] < 0
        else [groups[change_index[0]][change_index[1]]]
    )
    focus = [request.focus] if request.focus is not None else []
    center = focus + [name for change in changes for name in change.primary_names] or _get_default_center(diff)
    to_unfold = [name for name in center if diff.get_op(name).kind == FUNCTION or _is_unfolded_by_default(diff, name)]
    to_unfold += [name for name in request.unfold if name in diff and diff.get_children(name)]
    unfolded = {*to_unfold, *(owner for name in center + to_unfold for owner in diff.iter_ancestors(name))} - set(
        request.fold
    )
    # A function with a body is drawn as its body, and is not pinned as a node.
    folding = Folding(
        diff, unfolded, {n for n in center if diff.get_op(n).kind != FUNCTION or not diff.get_children(n)}
    )

    selector = _NodeSelector(folding)
    selector.add_nodes(folding.find_producer(diff.get_index(name), name) for name in focus)
    for change in changes:
        selector.add_nodes([*change.primary_names, *change.members], _MAX_NODES_PER_CHANGE)
    selector.add_nodes(center if not changes else ())
    for name in to_unfold:
        if folding.is_unfolded(name) and folding.get_visible_name(name) == name:
            is_function = diff.get_op(name).kind == FUNCTION
            selector.add_nodes(
                [name, *reversed(diff.get_children(name))],
                _MAX_FULL_FUNCTION_SIZE if is_function else _MAX_UNFOLDED_CHILDREN,
            )
    core = list(selector.names)
    if any(diff.get_op(name).kind != SCOPE for name in core):
        selector.add_context(core)
    if (
        core
        and len(siblings := diff.get_children([core[0], *diff.iter_ancestors(core[0])][-1])) <= _MAX_FULL_FUNCTION_SIZE
    ):
        selector.add_nodes(siblings)
    for name in request.grow:
        if name in selector.names:
            selector.add_neighbors(name, _NEIGHBORS_PER_GROW)
    in_view = [
        name
        for name in dict.fromkeys(folding.find_producer(diff.get_index(n), n) for n in center)
        if name in selector.names
    ]
    return Subgraph(
        folding, list(selector.names), in_view or core[:1], change_index, len(selector.omitted - selector.names.keys())
    )
