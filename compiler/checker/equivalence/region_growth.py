"""Checks the changed regions of two snapshots, and grows those that fail toward their producers and their users."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from passlens.compiler.checker.regions.cut_points import GraphMatch
from passlens.compiler.checker.regions.expression_graph import Control, Expression, ExpressionGraph
from passlens.compiler.checker.regions.isolation import (
    is_edited_in_place,
)
from passlens.compiler.checker.regions.region_pair import (
    WHOLE_MODULE,
    RegionExtractor,
    RegionPair,
    find_changed_regions,
)
from passlens.compiler.ir.types import is_shaped
from passlens.compiler.runtime.inputs.npz import HostArray
from passlens.compiler.runtime.interpreter.devices import Platform
from passlens.compiler.trace.report import METHODS_WEAKEST_FIRST
from passlens.compiler.trace.step import Coverage

from .comparison import Comparison, Deferred, Failure
from .region_checker import RegionResult, check_region
from .region_inputs import has_open_size

FIRST_DISTANCES, LATER_DISTANCES = (1, 2), (6, 24)
"""In each round, how far from a refuted cut point the next may be."""
NEAR_DEPTH, FAR_DEPTH = 4, 48
_MAX_GENERATED_ITERATIONS = 200


class RegionChecker(NamedTuple):
    """What all comparisons of one trace share."""

    platform: Platform
    is_speculative: bool
    check_region: Callable[[RegionPair, Platform, Mapping[Expression, HostArray], int | None], RegionResult]
    results: dict[str, RegionResult]
    """By the digest of the region."""


class RegionGrowth:
    """The regions of one comparison and their results. `inputs` is None if the module is too large for any."""

    def __init__(
        self,
        checker: RegionChecker,
        before: ExpressionGraph,
        after: ExpressionGraph,
        counterparts: Mapping[str, str],
        inputs: Sequence[HostArray] | None,
    ) -> None:
        self._checker, self._inputs = checker, inputs
        self._before, self._after, self._counterparts = before, after, counterparts
        self.sizes = {x: array for x, array in zip(before.parameters, inputs or ()) if has_open_size(x)}
        """The parameters' values that regions must share with the whole module."""
        self.refuted: dict[Expression | Control, int] = {}
        self.failures: list[Failure] = []
        """Those of the latest round. `history` has those of all rounds."""
        self.history: list[Failure] = []
        self.dismissed: list[Failure] = []
        """The regions whose mismatch disappeared when they were enlarged."""
        self.first_match: GraphMatch | None = None

    def check_region(self, pair: RegionPair) -> RegionResult:
        result = self._checker.results.get(pair.digest)
        # A reason names instructions, and so is not shared among regions.
        if result is None or result.unchecked:
            has_real_values = self._inputs is not None and not any(root.loop for root in pair.equality.after)
            max_iterations = _MAX_GENERATED_ITERATIONS if has_real_values else None
            result = self._checker.check_region(pair, self._checker.platform, self.sizes, max_iterations)
            if has_real_values and result.unchecked and result.unchecked.kind == "long-loop":
                result = self._check_on_module_inputs(pair)
            self._checker.results[pair.digest] = result
        return result

    def _check_on_module_inputs(self, pair: RegionPair) -> RegionResult:
        """Check `pair` with all its producers. A loop that converges on real values may not on generated ones."""
        if self._checker.is_speculative:
            raise Deferred
        match = self.match
        extractor = RegionExtractor(match.before, match.after, match.equivalents)
        examples = dict(zip(match.before.parameters, self._inputs or ()))
        return check_region(extractor.extract_pair(pair.equality, WHOLE_MODULE), self._checker.platform, examples)

    def enlarge_region(self, pair: RegionPair, result: RegionResult, depth: int) -> tuple[RegionPair, RegionResult]:
        """Return `pair` with its producers up to `depth`, and the result for that, unless it cannot be checked."""
        match = self.match
        if result.is_single_edit and depth > NEAR_DEPTH:
            return pair, result
        extractor = RegionExtractor(match.before, match.after, match.equivalents, match.duplicates)
        # Sampling cuts a shared count short, so that it never reaches the values at which an edit matters.
        stops_at_counts = self._inputs is None and is_edited_in_place(pair)
        enlarged = extractor.extract_pair(pair.equality, depth, stops_at_counts)
        enlarged_result = self.check_region(enlarged)
        is_usable = not enlarged_result.unchecked or (result.unchecked and enlarged_result.is_refuted)
        if result.is_single_edit and not enlarged_result.mismatch:
            return pair, result
        return (enlarged, enlarged_result) if is_usable else (pair, result)

    def refute_cut_points(self, distance: int) -> bool:
        """Drop the cut points that failed, and those up to `distance` after them. Return whether any failed."""
        roots = [failure.pair.equality.after[0] for failure in self.failures if failure.pair.equality.is_cut_point]
        self.refuted |= dict.fromkeys(roots, distance)
        return bool(roots)

    def grow_regions(self, distances: Sequence[int]) -> None:
        """Check every region and then, for each of `distances`, the larger ones that result from those that fail."""
        for distance in (*distances, 0):
            self.match = match = GraphMatch(self._before, self._after, self._counterparts, self.refuted)
            self.first_match = self.first_match if self.refuted else match
            self.regions = {pair: self.check_region(pair) for pair in find_changed_regions(match)}
            self.failures = []
            for pair, result in self.regions.items():
                has_grown = any(x in self.refuted for x in pair.after.expressions)
                if has_grown and self._inputs is None and not result.is_refuted:
                    result = self._check_with_true_indices(pair, result)
                if not (result.is_refuted or result.needs_producers):
                    continue
                if changed_call := self._find_changed_operand(pair):
                    self.regions[pair] = changed_call
                    continue
                has_producers = has_grown and pair.equality.is_cut_point
                enlarged = (pair, result) if has_producers else self.enlarge_region(pair, result, NEAR_DEPTH)
                self.regions[pair] = enlarged[1]
                if enlarged[1].is_refuted:
                    self.failures.append(Failure(pair, result, match, enlarged))
                elif result.mismatch:
                    self.dismissed.append(Failure(pair, result, match, (pair, result)))
            self.history += self.failures
            if not distance or not self.refute_cut_points(distance):
                return

    def _check_with_true_indices(self, pair: RegionPair, result: RegionResult) -> RegionResult:
        """Return the mismatch of `pair` with the producers of its integers, such as a device's offsets, or `result`.

        A grown region gets few trials, in all of which clamping may hide a changed index.
        """
        if all(x.op.dtype.is_inexact for x in pair.boundary if is_shaped(x.op.type)):
            return result
        enlarged_result = self.enlarge_region(pair, result, 1)[1]
        return enlarged_result if enlarged_result.mismatch else result

    def _find_changed_operand(self, pair: RegionPair) -> RegionResult | None:
        """Return the result for changed unknown code that only one side of `pair` reads. Its match may be wrong."""
        before, after = (
            {*side.roots, *(source for x in side.expressions for source in side.get_inputs(x))}
            for side in (pair.before, pair.after)
        )
        for other, result in self.regions.items():
            is_changed = result.unchecked and result.unchecked.kind == "changed-call"
            if is_changed and not (before ^ after).isdisjoint(other.equality.before):
                return result
        return None

    def summarize_results(self, is_confirmed_equal: bool = False) -> Comparison:
        """With `is_confirmed_equal`, the whole module stands in for the regions that were refuted."""
        results = self.regions.values()
        gaps = [x.unchecked for x in results if x.unchecked and not (is_confirmed_equal and x.is_refuted)]
        methods = {result.method for result in results}
        method = next((x for x in METHODS_WEAKEST_FIRST if x in methods), None if results else "structural")
        return Comparison(Coverage(method, len(results) - len(gaps), len(results)), unchecked=next(iter(gaps), None))

    def list_origins(self, survivors: Sequence[Failure] = ()) -> list[Failure]:
        """Return the failures that `survivors`, or all surviving ones, grew from, and those, in program order."""
        survivors = survivors or self.failures
        contained = {x for failure in survivors for x in failure.pair.after.expressions}
        origins = [x for x in self.history if x in survivors or contained & x.roots]
        return sorted(origins, key=self.get_program_order)

    def get_program_order(self, failure: Failure) -> tuple[bool, int]:
        last = len(self.match.after.expressions)
        return not failure.result.mismatch, min((root.index for root in failure.pair.equality.after), default=last)
