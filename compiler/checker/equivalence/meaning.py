"""The question of meaning: whether each snapshot, widened to float64, computes what the one before does."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple

from passlens.compiler.checker.regions.expression_graph import ExpressionGraph
from passlens.compiler.checker.regions.graph_builder import GraphBuilder
from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import Module
from passlens.compiler.runtime.inputs.npz import HostArray
from passlens.compiler.runtime.interpreter.devices import Platform
from passlens.compiler.trace.step import Coverage, Finding, Unchecked

from .comparison import Comparison, Deferred, Divergence
from .expanded_draws import find_expanded_draws, find_replaced_draws
from .region_cache import RegionCache
from .snapshot_comparison import SnapshotComparer


class Change(NamedTuple):
    """A snapshot that differs from the one before."""

    step: int
    module: Module
    counterparts: Mapping[str, str]
    """For an instruction that took over a value, the one that gave it before."""


class Agreement(NamedTuple):
    """Another process's proof that a snapshot means what that of the step `since` does."""

    since: int
    coverage: Coverage
    assumed_calls: Sequence[str]


class Baseline(NamedTuple):
    """A snapshot that later ones are compared with."""

    step: int
    get_graph: Callable[[], ExpressionGraph]
    counterparts: Mapping[str, str]
    """For each instruction of the latest snapshot, the one that gave its value here."""


def _compose_counterparts(earlier: Mapping[str, str], later: Mapping[str, str]) -> Mapping[str, str]:
    return {**earlier, **{new: earlier.get(old, old) for new, old in later.items()}}


def _get_unchecked_reason(graph: ExpressionGraph) -> Unchecked | None:
    if graph.unsupported_reason:
        return Unchecked("unsupported", graph.unsupported_reason)
    if not (graph.outputs or graph.effects or (graph.printed and graph.printed.inputs)):
        return Unchecked("no-outputs", "it has no outputs to compare")
    return None


class MeaningChecker:
    """Checks successive snapshots that take the same inputs. NumPy's warnings are for the caller to silence."""

    def __init__(self, platform: Platform, region_cache: RegionCache | None = None) -> None:
        self._builder, self._comparer = GraphBuilder(), SnapshotComparer(platform, region_cache)
        self._speculative_comparer = SnapshotComparer(platform, region_cache, is_speculative=True)
        self._previous: Baseline | None = None
        self._last_correct: Baseline | None = None
        self._open_finding: Finding | None = None
        """The divergence that no later pass has reverted."""
        self.divergence: Divergence | None = None
        """The one that the latest snapshot introduced."""
        self.assumed_calls: dict[str, None] = {}
        """The targets of all uninterpreted calls so far."""

    def iter_agreements(
        self, changes: Sequence[Change], inputs: Sequence[HostArray] | None
    ) -> Iterator[tuple[int, Agreement | None]]:
        """Yield the step of each of `changes` after the first, with None unless its regions alone show agreement."""
        graph = None
        for last, (step, module, counterparts) in pairwise(changes):
            before, graph, agreement = graph, None, None
            with suppress(CannotExecute, Deferred):
                before = before or self._builder.build_graph(last.module)
                graph = self._builder.build_graph(module, before, counterparts)
                result = self._speculative_comparer.compare_graphs(before, graph, counterparts, inputs)
                if not (result.divergence or result.unchecked or _get_unchecked_reason(graph)):
                    agreement = Agreement(last.step, result.coverage, list(graph.assumed_calls.values()))
            yield step, agreement

    def check_snapshot(
        self, change: Change, inputs: Sequence[HostArray] | None, has_moved: bool, agreement: Agreement | None = None
    ) -> Finding:
        """Return `agrees`, `diverges` or `unchecked` for `change`, using its `agreement` on `inputs` if that suffices.

        See `compare_graphs` for `inputs` and `has_moved`.
        """
        step, module, counterparts = change
        previous, correct = (
            baseline and baseline._replace(counterparts=_compose_counterparts(baseline.counterparts, counterparts))
            for baseline in (self._previous, self._last_correct)
        )
        self._previous, self._last_correct, self._inputs, self.divergence = previous, correct, inputs, None
        follows_gap = bool(correct and previous and correct.step != previous.step and not self._open_finding)
        if agreement and previous and previous.step == agreement.since and not (has_moved or follows_gap):
            return self._accept_agreement(change, agreement)
        graph = self._build_graph(module, previous)
        self.assumed_calls |= dict.fromkeys(graph.assumed_calls.values())
        self._baseline, comparison = previous, Comparison(Coverage("structural"))
        if previous:
            comparison = self._comparer.compare_graphs(
                previous.get_graph(), graph, previous.counterparts, inputs, has_moved
            )
            if comparison.unchecked and graph.draws:
                comparison = self._compare_expanded_draws(previous, module) or comparison
        is_gap = follows_gap or comparison.unchecked or (comparison.divergence and self._open_finding)
        if is_gap and correct and previous and correct.step != previous.step and not graph.unsupported_reason:
            direct = self._comparer.compare_graphs(correct.get_graph(), graph, correct.counterparts, inputs)
            if not direct.unchecked:
                self._baseline, comparison, self._open_finding = correct, direct, None
        elif comparison.unchecked and not correct:  # the first snapshot that can be evaluated is the baseline
            comparison = Comparison(Coverage("structural"))
        self._previous = Baseline(step, lambda: graph, {})
        return self._classify_comparison(comparison, self._previous, _get_unchecked_reason(graph))

    def _compare_expanded_draws(self, previous: Baseline, module: Module) -> Comparison | None:
        """Return the agreement of `module` with `previous`, if its generators stand for the draws there."""
        before = previous.get_graph()
        if not (before.draws and (draws := find_expanded_draws(module))):
            return None
        counterparts = {**previous.counterparts, **find_replaced_draws(before.module, module, draws)}
        graph = self._builder.build_graph(module, before, counterparts, draws)
        result = self._comparer.compare_graphs(before, graph, counterparts, None)
        if result.unchecked or result.divergence:
            return None
        count = len(graph.draws) + result.coverage.region_count
        return Comparison(Coverage("full", count, count))

    def _build_graph(self, module: Module, earlier: Baseline | None) -> ExpressionGraph:
        """Return the graph of `module`, whose random draws continue those of `earlier`."""
        if earlier is None:
            return self._builder.build_graph(module)
        return self._builder.build_graph(module, earlier.get_graph(), earlier.counterparts)

    def _accept_agreement(self, change: Change, agreement: Agreement) -> Finding:
        self.assumed_calls |= dict.fromkeys(agreement.assumed_calls)
        # While a divergence is open, later snapshots are also compared with the last correct one.
        earlier = self._last_correct if self._open_finding else None
        self._previous = Baseline(change.step, cache(partial(self._build_graph, change.module, earlier)), {})
        return self._classify_comparison(Comparison(agreement.coverage), self._previous, None)

    def _classify_comparison(self, comparison: Comparison, latest: Baseline, unchecked: Unchecked | None) -> Finding:
        coverage, divergence = comparison.coverage, comparison.divergence
        if divergence and self._baseline:
            is_edge_case = divergence.inputs is not None and divergence.inputs is not self._inputs
            self.divergence = divergence
            self._open_finding = Finding(
                "diverges", divergence.note, divergence.culprit, self._baseline.step, is_edge_case
            )
        if self._open_finding:
            return replace(self._open_finding, coverage=coverage)
        if unchecked := unchecked or comparison.unchecked:
            return replace(unchecked.create_finding(), coverage=coverage)
        self._last_correct = latest
        return Finding("agrees", coverage=coverage)

    def has_divergence(self, module: Module, counterparts: Mapping[str, str]) -> bool:
        """Return whether `module`, another result of the latest pass, diverges from that pass's input."""
        assert self._baseline is not None
        before = self._baseline.get_graph()
        graph = self._builder.build_graph(module, before, counterparts)
        return bool(self._comparer.compare_graphs(before, graph, counterparts, self._inputs).divergence)
