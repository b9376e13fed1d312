"""The result of comparing two snapshots, and the failed regions that it rests on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from passlens.compiler.checker.regions.cut_points import GraphMatch
from passlens.compiler.checker.regions.expression_graph import Expression
from passlens.compiler.checker.regions.region_pair import (
    RegionPair,
)
from passlens.compiler.runtime.inputs.npz import HostArray
from passlens.compiler.trace.step import Coverage, Culprit, Unchecked

from .region_checker import RegionResult


class Failure(NamedTuple):
    """A region that was refuted."""

    pair: RegionPair
    result: RegionResult
    match: GraphMatch
    enlarged: tuple[RegionPair, RegionResult]
    """The same region with its nearest producers."""

    @property
    def roots(self) -> set[Expression]:
        """What a region that grew from this one contains. For a wrong duplicate, that is the value it merged with."""
        equality, duplicates = self.pair.equality, self.match.duplicates
        merged = (self.match.equivalents[duplicates[x]] for x in equality.before if duplicates.get(x) in equality.after)
        return {*equality.after, *merged}


@dataclass(frozen=True)
class Divergence:
    note: str
    culprit: Culprit
    inputs: Sequence[HostArray] | None = None
    """Inputs of the whole module that show it. None if it was shown on a region alone."""
    outputs: frozenset[int] = frozenset()
    """The outputs that differ on those inputs."""
    failures: Sequence[Failure] = ()
    """The regions that show it, from the culprit's on."""
    sizes: Mapping[Expression, HostArray] = field(default_factory=dict)
    """The values that those regions took from the module's inputs."""


class Comparison(NamedTuple):
    """The snapshots mean the same unless there is a `divergence`, or they are `unchecked`."""

    coverage: Coverage = Coverage()
    divergence: Divergence | None = None
    unchecked: Unchecked | None = None


class Deferred(Exception):
    """A speculative comparison needs the whole module or much memory, which only the main process may use."""
