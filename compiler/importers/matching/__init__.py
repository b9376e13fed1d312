"""Infers the lineage that another compiler did not record, by matching two snapshots' instructions."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from passlens.compiler.ir import Module
from passlens.compiler.ir.lineage import Lineage
from passlens.compiler.trace.snapshot import Snapshot

from .flat_graph import build_changed_graphs
from .lineage_builder import LineageBuilder
from .matcher import Matcher


def infer_lineage(before: Module, after: Module, has_stable_names: bool = True) -> Lineage:
    """Return the lineage from `before` to `after`. Renames count as copies, and every rule is `inferred`.

    Anchors and removed instructions have their names in `before`; results and created ones, those in `after`.
    `has_stable_names` is false if the printer numbers values by position, as MLIR's does.
    """
    graphs = build_changed_graphs(before, after, has_stable_names)
    return LineageBuilder(*graphs, Matcher(*graphs)).build_lineage()


def attach_lineage(snapshots: Iterable[Snapshot]) -> Iterator[Snapshot]:
    """Yield `snapshots`, each with the lineage inferred from the previous readable one."""
    before = None
    for snapshot in snapshots:
        after = snapshot.module
        if before and after and after is not before:
            lineage = infer_lineage(before, after, has_stable_names=after.dialect == "hlo")
            snapshot = replace(snapshot, lineage=replace(lineage, declines=snapshot.lineage.declines))
        before = after or before
        yield snapshot
