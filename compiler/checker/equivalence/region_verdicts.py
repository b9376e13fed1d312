"""Decides on failed regions alone, where the whole module cannot be evaluated to confirm them."""

from collections.abc import Sequence

from passlens.compiler.checker.regions.cut_points import GraphMatch
from passlens.compiler.checker.regions.discards import (
    can_dilute,
    find_discarding_cone,
    is_discardable,
    multiplies_padding,
)
from passlens.compiler.checker.regions.expression_graph import Expression
from passlens.compiler.checker.regions.isolation import is_edited_in_place, is_isolated, reads_failed_cut_point
from passlens.compiler.checker.regions.loop_counters import keeps_loop_structure
from passlens.compiler.checker.regions.region_pair import RegionPair, find_changed_regions
from passlens.compiler.trace.step import Unchecked

from .comparison import Comparison, Divergence, Failure
from .confirmation import changes_only_conditions
from .culprit_search import describe_culprit, locate_edit
from .region_checker import RegionResult
from .region_growth import FAR_DEPTH, FIRST_DISTANCES, NEAR_DEPTH, RegionGrowth
from .region_inputs import Trial

TOO_LARGE = "the module is too large to execute"
_MAX_DISCARD_ROUNDS = 10


class RegionVerdicts:
    """Reports or dismisses the failures of `growth`."""

    def __init__(self, growth: RegionGrowth) -> None:
        self._growth = growth

    def decide_on_isolated_failures(self) -> Comparison | None:
        """Report a failure that no nearby change can compensate. Growing it would only dilute it among the samples."""
        match, first_match = self._growth.match, self._growth.history[0].match
        if any(x.pair.equality.control for x in self._growth.failures) and not keeps_loop_structure(match):
            return None
        origins, first_by_digest = [x for x in self._growth.history if x.match is first_match], dict[str, Failure]()
        pairs = [x.pair for x in origins]
        for origin in (x for x in origins if x is first_by_digest.setdefault(x.pair.digest, x)):
            roots = origin.roots
            grown = [
                x for x in self._growth.failures if roots.intersection((*x.pair.after.expressions, *x.pair.after.roots))
            ]
            if (
                not grown
                or reads_failed_cut_point(origin.pair, pairs)
                or not is_isolated(origin.pair, pairs, match.after)
            ):
                continue
            if self._dismiss_if_discarded(origin):
                continue
            # Far producers of the users too would often make the difference vanish in the few samples.
            if origin.result.mismatch and is_edited_in_place(origin.pair) and self._survives_enlargement(origin):
                return self.report_origin(grown[0], TOO_LARGE)
            comparison = self._report_survivor(grown, TOO_LARGE)
            if comparison.divergence:
                return comparison
            self._growth.failures = [
                x for x in self._growth.failures if x not in grown or self._growth.regions[x.pair].is_refuted
            ]
        return None

    def _dismiss_if_discarded(self, origin: Failure) -> bool:
        """If what `origin` changes is discarded, drop the cut points before that and return True.

        The difference is followed through one product or reduction at a time, and must be seen in each result.
        """
        match, root = self._growth.match, origin.pair.equality.after[0]
        if not (origin.pair.equality.is_cut_point and origin.result.trial == Trial()):
            return False
        roots, refuted, differing = [root], dict(self._growth.refuted), {*origin.pair.after.expressions}
        for round_index in range(_MAX_DISCARD_ROUNDS):
            cone, can_discard = find_discarding_cone(roots, match.after)
            if not ((can_discard and not round_index) or is_discardable(roots, match.after)):
                return False
            # Growth may have passed a reduction already, and its result needs a cut point here.
            refuted = {
                x: n
                for x, n in refuted.items()
                if round_index or not (isinstance(x, Expression) and x.index > root.index)
            }
            refuted |= dict.fromkeys((*roots, *cone), 1)
            regions = find_changed_regions(GraphMatch(match.before, match.after, match.counterparts, refuted))
            roots = []
            for pair in (pair for pair in regions if root in pair.after.expressions):
                result = self._growth.check_region(pair)
                reductions = [x for x in pair.after.expressions if can_dilute(x) and x.inputs]
                reductions = [x for x in reductions if x not in differing and x not in pair.shared]
                if (
                    result.unchecked
                    or (result.mismatch and not pair.equality.is_cut_point)
                    or (reductions and not result.mismatch)
                ):
                    return False
                if result.mismatch and not self._is_cancelled_by_padding(pair, result, reductions):
                    roots += pair.equality.after
                differing.update(reductions)
            if not roots:
                self._growth.refuted |= refuted
                return True
        return False

    def _is_cancelled_by_padding(
        self, pair: RegionPair, result: RegionResult, reductions: Sequence[Expression]
    ) -> bool:
        return (
            any(map(multiplies_padding, reductions))
            and not self._growth.enlarge_region(pair, result, NEAR_DEPTH)[1].mismatch
        )

    def _survives_enlargement(self, failure: Failure) -> bool:
        """Producers would hide a fault on particular floats, such as 0, without making those floats impossible."""
        pair, result = failure.enlarged
        reads_floats = all(x.op.dtype.is_inexact for x in failure.pair.boundary)
        if result.mismatch and failure.result.trial != Trial() and reads_floats:
            return True
        return self._growth.enlarge_region(pair, result, FAR_DEPTH)[1].mismatch is not None

    def decide_on_regions(self, reason: str) -> Comparison:
        """Report what survives the largest enlargement, where the whole module cannot be evaluated for `reason`."""
        match = self._growth.match
        controls = [x.pair.equality.control for x in self._growth.failures if x.pair.equality.control]
        is_restructured = not (
            keeps_loop_structure(match) or changes_only_conditions([x.pair for x in self._growth.history])
        )
        if controls and is_restructured and not self._growth.refuted.keys() >= set(controls):
            # Induction does not fit a restructured loop, so it is evaluated whole.
            self._growth.refuted |= dict.fromkeys(controls, 1)
            self._growth.grow_regions(FIRST_DISTANCES)
            return self.decide_on_regions(reason)
        comparison = self._report_survivor(self._growth.failures, reason)
        origin = next(iter(self._growth.list_origins()), None)
        if comparison.divergence or comparison.unchecked or not (origin and (mismatch := origin.result.mismatch)):
            return comparison
        # Far producers may dilute a difference that reached a result, though they do not exclude it at its origin.
        if is_edited_in_place(origin.pair) and self._survives_enlargement(origin):
            name = describe_culprit(origin.pair, origin.match, None).instruction
            note = f"{name} differs ({mismatch.description}), but no samples were found on which an output shows it"
            return comparison._replace(unchecked=Unchecked("inconclusive", note))
        return comparison

    def _report_survivor(self, failures: Sequence[Failure], reason: str) -> Comparison:
        """Report the first of `failures` that survives the largest enlargement, if any does."""
        for failure in failures:
            self._growth.regions[failure.pair] = result = self._growth.enlarge_region(*failure.enlarged, FAR_DEPTH)[1]
            if result.mismatch:
                return self.report_origin(failure, reason)
        return self._growth.summarize_results()

    def report_origin(self, survivor: Failure, reason: str) -> Comparison:
        """Report the first failure that `survivor` grew from, as shown on its region alone for `reason`."""
        match, summary, origins = (
            self._growth.match,
            self._growth.summarize_results(),
            self._growth.list_origins([survivor]),
        )
        if unsupported_reason := match.after.unsupported_reason or match.before.unsupported_reason:
            return summary._replace(unchecked=Unchecked("unsupported", unsupported_reason))
        origin, mismatch = origins[0], origins[0].result.mismatch or self._growth.regions[survivor.pair].mismatch
        assert mismatch is not None
        if all(x.result.omits_terms for x in origins):
            name = describe_culprit(origin.pair, origin.match, None).instruction
            note = f"{name} differs on some terms of its reductions, and has too many terms to evaluate them all"
            return summary._replace(unchecked=Unchecked("inconclusive", note))
        subject = "its value " if mismatch.outputs else ""
        note = f"{subject}{mismatch.description}; this was shown on the region alone, because {reason}"
        is_at_root = locate_edit(origin.pair, origin.match) == origin.pair.equality.roots
        culprit = describe_culprit(origin.pair, origin.match, mismatch.difference if is_at_root else None)
        if mismatch.outputs and (difference := mismatch.difference):
            root = (origin if origin.result.mismatch else survivor).pair.equality.after[0]
            name = culprit.instruction if is_at_root and culprit.instruction else root.op.name
            culprit = culprit._replace(samples=(name, difference.samples or (difference,)))
        divergence = Divergence(note, culprit, failures=origins, sizes=self._growth.sizes)
        return summary._replace(divergence=divergence, unchecked=None)
