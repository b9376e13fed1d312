"""A view of two snapshots as one graph, in which fusions, loops and scopes are folded or unfolded."""

from collections.abc import Iterator, Sequence
from typing import Literal

from passlens.compiler.api.inspection import FUNCTION, SCOPE, Diff, ModuleIndex, get_defining_name, is_transparent

Direction = Literal["up", "down"]
DIRECTIONS: tuple[Direction, ...] = ("up", "down")


class Folding:
    def __init__(self, diff: Diff, unfolded: set[str], pinned: set[str]) -> None:
        """Splat constants are inlined into their users' labels, unless their names are in `pinned`."""
        self.diff, self._unfolded, self._pinned = diff, unfolded, pinned

    def is_unfolded(self, name: str) -> bool:
        """Return whether the children of `name` are visible. Functions are always unfolded."""
        return name in self._unfolded or self.diff.get_op(name).kind == FUNCTION

    def get_visible_name(self, name: str) -> str:
        """Return the outermost folded ancestor of `name`, or `name` if it has none."""
        return next((owner for owner in [*self.diff.iter_ancestors(name)][::-1] if not self.is_unfolded(owner)), name)

    def _is_unfolded_transparent(self, name: str) -> bool:
        return name in self._unfolded and is_transparent(self.diff.get_op(name))

    def get_inlined_splat(self, name: str) -> str | None:
        """Return the value of `name` if it is a splat that is inlined into its users, else None."""
        is_pinned = not self._pinned.isdisjoint((name, *self.diff.get_op(name).operands[:1]))
        return None if is_pinned else self.diff.get_index(name).format_splat(name)

    def _is_unused(self, name: str) -> bool:
        """Return whether `name` is an unused region parameter, as most of a kernel's indices are."""
        side, owner = self.diff.get_index(name), self.diff.get_parent(name)
        return (
            name not in side.users and side.ops[owner].kind != FUNCTION and name not in side.get_region_results(owner)
        )

    def is_node(self, name: str) -> bool:
        """Return whether `name` is drawn as a node. An unfolded fusion is a frame, and its parameters are edges."""
        op = self.diff.get_op(name)
        if op.kind == "parameter" and self._is_unfolded_transparent(self.diff.get_parent(name)):
            return False
        if op.kind == "parameter" and name not in self._pinned and self._is_unused(name):
            return False
        if op.kind == FUNCTION:
            return name in self._pinned
        if op.kind == SCOPE:
            return not self.is_unfolded(name)
        return not self._is_unfolded_transparent(name) and self.get_inlined_splat(name) is None

    def get_represented_names(self, name: str) -> list[str]:
        """Return the names that node `name` represents: itself and, if it is a new folded fusion, those fused in."""
        if self.is_unfolded(name) or self.diff.get_status(name) != "added" or self.diff.get_op(name).kind == SCOPE:
            return [name]
        return [name, *(child for child in self.diff.get_children(name) if self.diff.get_status(child) == "fused")]

    def find_producer(self, side: ModuleIndex, name: str) -> str:
        """Return the visible node that produces value `name` in the snapshot `side`."""
        while True:
            op, parent = side.ops[name], side.parents[name]
            if self._is_unfolded_transparent(name) and is_transparent(op):
                name = side.get_region_results(name)[0]
            elif (
                op.kind == "parameter"
                and self._is_unfolded_transparent(parent)
                and is_transparent(owner := side.ops[parent])
            ):
                name = get_defining_name(owner.operands[owner.regions[0].params.index(op)])
            else:
                return self.get_visible_name(name)

    def iter_operands(self, side: ModuleIndex, name: str) -> Iterator[tuple[str, str]]:
        """Yield the producer node and the value name of each operand of node `name` in the snapshot `side`."""
        for member in self.get_represented_names(name) if side is not self.diff.after else [name]:
            if op := side.ops.get(member):
                for value in op.operands if self.is_unfolded(member) else op.inputs:
                    if (
                        get_defining_name(value) in side.ops
                        and (source := self.find_producer(side, get_defining_name(value))) != name
                    ):
                        yield source, value

    def _iter_users(self, side: ModuleIndex, name: str) -> Iterator[str]:
        parent = side.parents[name]
        if parent and self._is_unfolded_transparent(parent) and name in side.get_region_results(parent):
            yield from self._iter_users(side, parent)
        for user in side.users.get(name, ()):
            op = side.ops[user]
            if self._is_unfolded_transparent(user) and is_transparent(op):
                for value, param in zip(op.operands, op.regions[0].params):
                    if get_defining_name(value) == name and param.name in side.ops:
                        yield from self._iter_users(side, param.name)
            else:
                yield self.get_visible_name(user)

    def find_neighbors(self, name: str, directions: Sequence[Direction] = DIRECTIONS) -> list[str]:
        """Return the nodes adjacent to `name` in `directions`, in either snapshot, operands first."""
        sides = [side for side in dict.fromkeys([self.diff.after, self.diff.before]) if name in side.ops]
        neighbors = [source for side in sides if "up" in directions for source, _ in self.iter_operands(side, name)]
        neighbors += [user for side in sides if "down" in directions for user in self._iter_users(side, name)]
        return [other for other in dict.fromkeys(neighbors) if other != name and self.is_node(other)]
