"""The status of each instruction between two snapshots. Names identify instructions, so no matching is needed."""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from typing import Literal

from passlens.compiler.analysis.module_index import FUNCTION, SCOPE, ModuleIndex
from passlens.compiler.ir import Op
from passlens.compiler.ops import Trait, has_trait

Status = Literal["same", "added", "removed", "changed", "fused", "rewired"]
"""`fused` means moved into a new fusion or kernel; `rewired` means that only the operands changed."""


def have_same_head(a: Op, b: Op) -> bool:
    """Return whether `a` and `b` are equal apart from their operands and regions."""
    return (a.kind, a.type, a.attrs, a.extra, a.layout) == (b.kind, b.type, b.attrs, b.extra, b.layout)


def _have_same_regions(a: Op, b: Op) -> bool:
    return len(a.regions) == len(b.regions) and all(
        x is y or x.digest == y.digest for x, y in zip(a.regions, b.regions)
    )


class Diff:
    def __init__(self, before: ModuleIndex, after: ModuleIndex) -> None:
        self.before, self.after = before, after
        self.statuses: dict[str, Status] = {}
        """The statuses other than `same`, by instruction name."""
        if before is after:
            return
        # Inside an unchanged region only the names can differ: MLIR's text repeats a shared region under new ones.
        unchanged: set[str] = set()
        for name, op in after.ops.items():
            old = before.ops.get(name)
            if after.parents[name] in unchanged:
                unchanged.add(name)
                continue
            if (status := self._classify_op(old, op)) != "same":
                self.statuses[name] = status
            if old and op.regions and op.kind != FUNCTION and old.inputs == op.inputs and _have_same_regions(old, op):
                unchanged.add(name)
        for name, parent in before.parents.items():
            if parent in unchanged:
                unchanged.add(name)
            elif name not in after.ops:
                self.statuses[name] = "removed"

    def _classify_op(self, old: Op | None, new: Op) -> Status:
        if old is None:
            return "added"
        if new.kind == FUNCTION:
            is_rewired = old.regions[0].results != new.regions[0].results
            return "changed" if not have_same_head(old, new) else "rewired" if is_rewired else "same"
        if old is not new and not (have_same_head(old, new) and _have_same_regions(old, new)):
            return "changed"
        old_parent, new_parent = self.before.parents[new.name], self.after.parents[new.name]
        if old_parent != new_parent and new_parent and old_parent and self._has_moved(old_parent, new_parent):
            return (
                "fused"
                if has_trait(self.after.ops[new_parent], Trait.FUSION) or new_parent not in self.before.ops
                else "changed"
            )
        return "same" if old is new or old.inputs == new.inputs else "rewired"

    def _has_moved(self, old_parent: str, new_parent: str) -> bool:
        """Return whether a change of parent is a move. It is not if a shared or unused region changed owner."""
        old, new = self.before.ops[old_parent], self.after.ops[new_parent]
        if new.kind == FUNCTION and new_parent not in self.before.ops:
            return False
        return not has_trait(new, Trait.COMBINERS) and (old.kind != new.kind or has_trait(new, Trait.FUSION))

    @cached_property
    def size(self) -> int:
        """The number of distinct instructions in both snapshots."""
        removed = [self.before.ops[name] for name, status in self.statuses.items() if status == "removed"]
        return sum(op.kind not in (FUNCTION, SCOPE) for op in chain(self.after.ops.values(), removed))

    def __contains__(self, name: str) -> bool:
        return name in self.after.ops or name in self.before.ops

    def get_index(self, name: str) -> ModuleIndex:
        """Return the index of the latest snapshot that contains instruction `name`."""
        return self.after if name in self.after.ops else self.before

    def get_op(self, name: str) -> Op:
        """Return the latest version of instruction `name`."""
        return self.get_index(name).ops[name]

    def get_status(self, name: str) -> Status:
        """Return the status of instruction `name`."""
        return self.statuses.get(name, "same")

    def get_parent(self, name: str) -> str:
        """Return the name of the instruction or function that encloses `name`."""
        return self.get_index(name).parents[name]

    def iter_ancestors(self, name: str) -> Iterator[str]:
        """Yield the names of the instructions and the function that enclose `name`, innermost first."""
        while name := self.get_parent(name):
            yield name

    def get_children(self, name: str) -> list[str]:
        """Return the names of the instructions directly inside `name`, the removed ones first."""
        removed = [child for child in self.before.children.get(name, ()) if self.get_status(child) == "removed"]
        return removed + self.after.children.get(name, [])
