"""Tracks an instruction through a trace using only lineage, so that no snapshot has to be parsed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

from passlens.compiler.ir import Module, Op
from passlens.compiler.ir.lineage import Decline, Lineage, Rewrite
from passlens.compiler.ops import DEFINITIONS, Trait, has_trait

from .graph_diff import have_same_head
from .name_recovery import find_renames, rename_lineage

_MAX_RELATED_NAMES = 5
_TUPLE_ELEMENT = "get-tuple-element"
_CONTRACTION_KINDS = ("dot", "convolution")
_STRUCTURAL_KINDS = ("constant", "parameter", "tuple", _TUPLE_ELEMENT, "bitcast", "copy")


class Event(NamedTuple):
    step: int
    name: str
    """The instruction's name at that step."""
    what: Literal["created", "replaced", "removed", "moved", "changed", "took over", "renamed", "declined"]
    rule: str = ""
    others: tuple[str, ...] = ()
    """The instructions that replaced it, that it moved into, or that it took over from."""
    reason: str = ""


def get_ops_by_name(module: Module) -> dict[str, Op]:
    """Return the explicit instructions of `module` by name, those outside its functions included."""
    declared = list(module.declarations)
    for op in declared:
        declared += [inner for region in op.regions for inner in region.params + region.ops]
    return {op.name: op for op in (*module.iter_ops(), *declared) if not op.is_implicit}


def _get_fusion_owners(ops: Mapping[str, Op], other_ops: Mapping[str, Op]) -> dict[str, str]:
    """Return the fusion of each instruction in a fusion of `ops` that `other_ops` does not share."""
    return {
        inner.name: name
        for name, op in ops.items()
        if op.regions and other_ops.get(name) is not op and has_trait(op, Trait.FUSION)
        for inner in op.regions[0].ops
    }


@dataclass(eq=False)
class PassRecord:
    """The changes made by one pass. All names except the keys of `renames` are those after the pass."""

    added: dict[str, str]
    """The kind of each added instruction, by name."""
    removed: dict[str, str]
    changed: set[str]
    """The surviving instructions whose operation, type or attributes changed."""
    renames: dict[str, str]
    lineage: Lineage
    fusions: dict[str, str] = field(default_factory=dict)
    """The fusion that each instruction entered, or with whose whole body it was removed."""
    successors: dict[str, str] = field(default_factory=dict)
    """The new instruction that continues each removed one, where the inferred rewrites do not name it."""

    @classmethod
    def from_snapshots(
        cls, before: Mapping[str, Op], after: Mapping[str, Op], lineage: Lineage, is_inferred: bool
    ) -> Self:
        """Compare `before` and `after`. Renames are detected only if `is_inferred`: built-in passes keep names."""
        renames = find_renames(lineage, before, after) if is_inferred else {}
        if renames:
            before = {renames.get(name, name): op for name, op in before.items()}
            lineage = rename_lineage(lineage, renames)
        added = {name: op.kind for name, op in after.items() if name not in before}
        removed = {name: op.kind for name, op in before.items() if name not in after}
        changed = {n for n, op in after.items() if (old := before.get(n, op)) is not op and not have_same_head(old, op)}
        old_owners = {renames.get(name, name): owner for name, owner in _get_fusion_owners(before, after).items()}
        new_owners = _get_fusion_owners(after, before)
        remaining_fusions = set(new_owners.values())
        fusions = {n: owner for n, owner in old_owners.items() if n in removed and owner not in remaining_fusions}
        fusions |= {name: owner for name, owner in new_owners.items() if old_owners.get(name) != owner}
        record = cls(added, removed, changed, renames, lineage, fusions)
        if is_inferred:
            record.successors = _infer_successors(record, before, after)
        return record

    def to_json(self) -> dict[str, Any]:
        """Return the record as JSON data, merged with its lineage."""
        fields = {
            "added": self.added,
            "removed": self.removed,
            "changed": sorted(self.changed),
            "renames": self.renames,
            "fusions": self.fusions,
            "successors": self.successors,
        }
        return fields | self.lineage.to_json()

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        """Return the record that `to_json` serialized as `data`."""
        changes = data["added"], data["removed"], set(data["changed"]), data["renames"]
        return cls(*changes, Lineage.from_json(data), data.get("fusions", {}), data.get("successors", {}))

    @cached_property
    def former_names(self) -> dict[str, str]:
        return {new: old for old, new in self.renames.items()}

    @cached_property
    def rewrites(self) -> dict[str, list[Rewrite]]:
        """The rewrites that involve each instruction, by name."""
        by_name: dict[str, list[Rewrite]] = {}
        for rewrite in self.lineage.rewrites:
            for name in {rewrite.anchor, rewrite.result, *rewrite.created, *rewrite.removed}:
                by_name.setdefault(name, []).append(rewrite)
        return by_name

    @cached_property
    def copies_by_original(self) -> dict[str, list[str]]:
        by_original: dict[str, list[str]] = {}
        for copy, original in self.lineage.copies.items():
            by_original.setdefault(original, []).append(copy)
        return by_original

    def get_declines(self, name: str) -> list[Decline]:
        """Return the declined rewrites whose anchor is `name`."""
        return [decline for decline in self.lineage.declines if decline.anchor == name]

    def is_new(self, name: str) -> bool:
        """Return whether the pass created `name`, even if it also removed it."""
        if name in self.added or name in self.removed:
            return name in self.added
        return name in self.lineage.copies or any(name in rewrite.created for rewrite in self.rewrites.get(name, ()))

    def _is_removed(self, name: str) -> bool:
        return name in self.removed or (self.is_new(name) and name not in self.added)

    def find_successors(self, name: str) -> list[str]:
        """Return the surviving instructions that replace the removed instruction `name`."""
        if name in self.successors:
            return [self.successors[name]]
        successors = dict.fromkeys(self.copies_by_original.get(name, ()))
        pending = [name]
        for removed_name in pending:
            for rewrite in self.rewrites.get(removed_name, ()):
                if rewrite.result and (removed_name == rewrite.anchor or removed_name in rewrite.removed):
                    unseen = [
                        successor for successor in (rewrite.result, *rewrite.created) if successor not in successors
                    ]
                    successors |= dict.fromkeys(unseen)
                    pending += filter(self._is_removed, unseen)
        return [successor for successor in successors if not self._is_removed(successor)]

    def find_main_successor(self, name: str) -> str | None:
        """Return the instruction that best represents the removed instruction `name`, such as its fusion's kernel."""
        successor = _select_closest(self.removed[name], self.find_successors(name), self.added)
        if successor or (fusion := self.fusions.get(name)) is None:
            return successor
        return self.find_main_successor(fusion) if fusion in self.removed else fusion

    def find_counterpart(self, name: str) -> str | None:
        """Return the earlier snapshot's name for the instruction that computed the value of `name`, or None."""
        counterparts = self.lineage.compute_counterparts()
        counterpart = counterparts.get(name)
        if name not in self.added:
            counterpart = counterpart if name in self.changed and counterpart in self.removed else name
        elif not counterpart and (definition := DEFINITIONS.get(self.added[name])):
            # A library call returns its result in a tuple, with its workspace.
            for rewrite in self.rewrites.get(name, ()) if definition.has_trait(Trait.LIBRARY) else ():
                if rewrite.created[:2] == (rewrite.result, name) and self.added.get(rewrite.result) == _TUPLE_ELEMENT:
                    counterpart = counterparts.get(rewrite.result)
        if not counterpart or self.is_new(counterpart):
            return None
        return self.former_names.get(counterpart, counterpart)

    def find_predecessors(self, name: str) -> list[str]:
        """Return the previous snapshot's instructions from which the new instruction `name` derives."""
        names = [name, *(old for old, new in self.successors.items() if new == name)]
        for new in filter(self.is_new, names):
            if new in self.lineage.copies:
                sources = [self.lineage.copies[new]]
            else:
                creators = [rewrite for rewrite in self.rewrites.get(new, ()) if new in rewrite.created]
                sources = [source for rewrite in creators for source in (rewrite.anchor, *rewrite.removed)]
            names += [source for source in dict.fromkeys(sources) if source and source not in names]
        return [source for source in names if not self.is_new(source)]


def _infer_successors(record: PassRecord, before: Mapping[str, Op], after: Mapping[str, Op]) -> dict[str, str]:
    """Return the successors that the inferred rewrites of `record` miss, by the removed instruction's name.

    A partitioned instruction keeps only its metadata, and merged dots are each replaced by a slice of one dot.
    """
    groups: dict[tuple[str, str], tuple[list[str], list[str]]] = {}
    for side, (names, ops) in enumerate(((record.removed, before), (record.added, after))):
        for name in (name for name in names if ops[name].location and name not in record.lineage.copies):
            groups.setdefault((ops[name].kind, ops[name].location), ([], []))[side].append(name)
    known = {*record.copies_by_original, *(rewrite.anchor for rewrite in record.lineage.rewrites if rewrite.result)}
    successors = {old[0]: new[0] for old, new in groups.values() if len(old) == len(new) == 1 and old[0] not in known}
    for name in (name for name, kind in record.removed.items() if kind in _CONTRACTION_KINDS):
        source = successor = after.get(record.find_main_successor(name) or "")
        while source and source.operands and has_trait(source, Trait.MOVES):
            source = after.get(source.operands[0])
        if source and source is not successor and record.added.get(source.name) == record.removed[name]:
            successors[name] = source.name
    return successors


def _select_closest(kind: str, candidates: Sequence[str], kinds: Mapping[str, str]) -> str | None:
    """Return the candidate that best matches `kind`: for a dot, the gemm rather than a reshape around it."""

    def get_distance(name: str) -> int:
        definition = DEFINITIONS.get(kinds.get(name, ""))
        if kinds.get(name) == kind or definition is None:
            return 0 if kinds.get(name) == kind else 1
        is_trivial = definition.has_trait(Trait.MOVES) or kinds[name] in _STRUCTURAL_KINDS
        return 3 if is_trivial else 2 if definition.has_trait(Trait.ELEMENTWISE) else 1

    return min(candidates, key=get_distance, default=None)


def track_instruction_names(records: Sequence[PassRecord], step_index: int, name: str) -> list[str | None]:
    """Return the name in every step of instruction `name` of step `step_index`, or None where it is absent.

    The step that removes an instruction without a successor still has its name.
    """
    names: list[str | None] = [None] * len(records)
    current: str | None = name
    for index in range(step_index, len(records)):
        if current is None:
            break
        record = records[index]
        names[index] = current = current if index == step_index else record.renames.get(current, current)
        if current in record.removed:
            current = record.find_main_successor(current)
            names[index] = current if current and index > step_index else names[index]
    current = name
    for index in range(step_index, 0, -1):
        record = records[index]
        if current in record.added:
            current = _select_closest(record.added[current], record.find_predecessors(current), record.removed)
        if current is None:
            break
        names[index - 1] = current = record.former_names.get(current, current)
    return names


def iter_events(records: Sequence[PassRecord], names: Sequence[str | None]) -> Iterator[Event]:
    """Yield the events of the instruction whose name in each step is given by `names`."""
    current = names[0]
    for step, (record, name) in enumerate(zip(records[1:], names[1:]), 1):
        former, old = current, current and record.renames.get(current, current)
        current = new = record.find_main_successor(name) if name and name in record.removed else name
        if name is None:
            continue
        rewrites = [rewrite for end in (old, new) if end for rewrite in record.rewrites.get(end, ())]
        rule = ", ".join(dict.fromkeys(rewrite.rule for rewrite in rewrites))
        if old and new and old != new:
            yield Event(step, old, "replaced", rule, (new,))
            if new in record.fusions:
                yield Event(step, new, "moved", rule, (record.fusions[new],))
        elif old and not new:
            yield Event(step, old, "removed", rule)
        elif new and not old:
            yield Event(step, new, "created", rule)
        elif new and (destination := next((r.result for r in rewrites if new in r.removed), record.fusions.get(new))):
            yield Event(step, new, "moved", rule, (destination,))
        elif new and (new in record.changed or any(r.anchor == new == r.result for r in rewrites)):
            yield Event(step, new, "changed", rule)
        elif new and (anchors := [r.anchor for r in rewrites if r.result == new and not record.is_new(r.anchor)]):
            yield Event(step, new, "took over", rule, tuple(dict.fromkeys(anchors))[:_MAX_RELATED_NAMES])
        elif new and former and former != new:
            yield Event(step, former, "renamed", "", (new,))
        for decline in record.get_declines(new) if new else ():
            yield Event(step, decline.anchor, "declined", decline.rule, reason=decline.reason)
