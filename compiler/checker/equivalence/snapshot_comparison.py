"""Decides whether two snapshots mean the same, region by region.

A mismatch in a region is only a suspicion, since the region's boundary values may be impossible, and its root may be a
wrong guess. It must survive enlargement toward the producers, growth toward the outputs, and the whole module.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from passlens.compiler.checker.partitioning.graph_lifting import lift_partitioned_graph
from passlens.compiler.checker.regions.effect_order import find_reversed_effects, find_unordered_effects
from passlens.compiler.checker.regions.expression_graph import ExpressionGraph
from passlens.compiler.checker.regions.isolation import (
    have_common_edit,
    is_edited_in_place,
    is_isolated,
    keeps_mask,
    reads_failed_cut_point,
    reads_mask,
)
from passlens.compiler.checker.regions.loop_counters import keeps_loop_structure
from passlens.compiler.checker.regions.loop_unrolling import unroll_restructured_loops
from passlens.compiler.checker.regions.region_pair import (
    RegionPair,
)
from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir.types import count_elements
from passlens.compiler.ops import Trait, has_trait
from passlens.compiler.runtime.inputs.npz import HostArray
from passlens.compiler.runtime.interpreter.devices import Cpu, Platform
from passlens.compiler.trace.step import Culprit, Unchecked

from .changed_calls import REPLACED_GENERATOR, reads_random_state, replaces_generator
from .comparison import Comparison, Deferred, Divergence, Failure
from .confirmation import Confirmation, EndToEndSearch
from .culprit_search import describe_culprit, find_first_difference, locate_edit
from .edited_operands import blame_edited_operand
from .region_analysis import RegionAnalysis
from .region_cache import RegionCache
from .region_checker import RegionResult, check_region
from .region_evaluation import INSTRUCTION_COST
from .region_growth import FAR_DEPTH, FIRST_DISTANCES, LATER_DISTANCES, RegionChecker, RegionGrowth
from .region_inputs import Trial
from .region_verdicts import TOO_LARGE, RegionVerdicts
from .value_comparison import Inconclusive

_CHANGED_STATE_READS = "the pass merged, moved or changed a read of the global random state, which is not specified"
_AMPLIFYING_LOOP = "a loop that the pass restructured amplifies rounding errors"
_LAST_DISTANCES = 2, 24, 48
_MAX_SMALL_MODULE_COST, _DISMISSED_COST_BUDGET = 1_000_000, 100_000_000


class _SpeculativeCpu(Cpu):
    def get_free_bytes(self) -> int:
        raise Deferred


def _replaces_generator(before: ExpressionGraph, after: ExpressionGraph) -> bool:
    return replaces_generator(*([x.op for x in graph.expressions] for graph in (before, after)))


class SnapshotComparer:
    """Use one for all snapshots of a trace, so that a region that recurs is checked once."""

    def __init__(self, platform: Platform, cache: RegionCache | None = None, is_speculative: bool = False) -> None:
        """If it `is_speculative`, it evaluates only small regions, on the CPU, and raises `Deferred` for more."""
        self._platform = Platform(_SpeculativeCpu(), platform.target) if is_speculative else platform
        self._is_speculative = is_speculative
        self._checker = RegionChecker(self._platform, is_speculative, cache.check_region if cache else check_region, {})
        self._searched: set[str] = set()

    def compare_graphs(
        self,
        before: ExpressionGraph,
        after: ExpressionGraph,
        counterparts: Mapping[str, str],
        inputs: Sequence[HostArray] | None,
        has_moved: bool = False,
    ) -> Comparison:
        """Compare two snapshots. `inputs` are ordinary inputs of both, or None if the module is too large for any.

        `has_moved` says that the outputs on `inputs` moved markedly at declared precision, which a fault could explain.
        """
        if len(before.outputs) != len(after.outputs):
            note = f"it has {len(after.outputs)} outputs, not {len(before.outputs)}"
            if before.unsupported_reason or after.unsupported_reason:
                return Comparison(unchecked=Unchecked("signature", note))
            return Comparison(divergence=Divergence(note, Culprit(), inputs))
        if inputs is None:
            before, after = unroll_restructured_loops(before, after)
        after, counterparts = lift_partitioned_graph(before, after, counterparts)
        self._inputs = inputs
        self._growth = RegionGrowth(self._checker, before, after, counterparts, inputs)
        self._growth.grow_regions(FIRST_DISTANCES)
        if names := find_reversed_effects(self._growth.match):
            note = f"the side effects of {names[0]} now occur before those of {names[1]}"
            return self._growth.summarize_results()._replace(divergence=Divergence(note, Culprit(names[0]), inputs))
        comparison = self._decide_on_regions(has_moved)
        if not (comparison.divergence or comparison.unchecked) and (gap := find_unordered_effects(self._growth.match)):
            return comparison._replace(unchecked=Unchecked("inconclusive", gap))
        return comparison

    def _decide_on_regions(self, has_moved: bool) -> Comparison:
        """Confirm, grow or dismiss the regions that failed in the first rounds."""
        before, after, inputs = self._growth.match.before, self._growth.match.after, self._inputs
        if self._growth.history and _replaces_generator(before, after):
            # The new draws cannot be matched with the old ones, so a mismatch after them shows nothing.
            return self._growth.summarize_results()._replace(unchecked=Unchecked("changed-call", REPLACED_GENERATOR))
        if self._may_permute_state_reads():
            return self._growth.summarize_results()._replace(unchecked=Unchecked("changed-call", _CHANGED_STATE_READS))
        # A fault makes every later region fail, so confirming it is cheaper than growing those.
        if self._growth.failures and (confirmed := self._confirm_on_ordinary_inputs()):
            return confirmed
        if (
            self._growth.failures
            and inputs is None
            and (confirmed := RegionVerdicts(self._growth).decide_on_isolated_failures())
        ):
            return confirmed
        if self._growth.refute_cut_points(LATER_DISTANCES[0]):
            self._growth.grow_regions(LATER_DISTANCES[1:])
        # Without the whole module nothing else refutes a long chain of wrong cut points, as of transposed matrices.
        if inputs is None and self._has_wrong_cut_points() and self._growth.refute_cut_points(_LAST_DISTANCES[0]):
            self._growth.grow_regions(_LAST_DISTANCES[1:])
        if self._growth.failures:
            return self._confirm_failures()
        has_mismatches = self._growth.history or self._growth.dismissed
        if has_mismatches and (comparison := self._search_dismissed_failures() or self._report_masked_failure()):
            return comparison
        return self._check_moved_outputs() if has_moved and self._growth.regions else self._growth.summarize_results()

    def _has_wrong_cut_points(self) -> bool:
        """Return whether a region failed after a failed cut point. The users of a faulty value would be unchanged."""
        first = [x.pair for x in self._growth.history if x.match is self._growth.first_match]
        return bool(self._growth.failures) and any(reads_failed_cut_point(pair, first) for pair in first)

    def _may_permute_state_reads(self) -> bool:
        """Return whether a mismatch may come from matching a read of the random state with another read.

        Reads have no operands to be matched by, and inlining or unrolling gives them new names.
        """
        before, after, failures = (
            self._growth.match.before,
            self._growth.match.after,
            [*self._growth.history, *self._growth.dismissed],
        )
        if not (failures and any(reads_random_state(x.op) for x in before.draws)):
            return False
        read_counts = (sum(map(reads_random_state, RegionAnalysis(x.pair).all_ops)) for x in failures)
        return before.random_streams.keys() != after.random_streams.keys() or any(count > 1 for count in read_counts)

    def _create_search(self, origins: Sequence[Failure]) -> EndToEndSearch:
        if self._inputs is None:
            raise CannotExecute(TOO_LARGE)
        if self._is_speculative:
            raise Deferred
        untrusted = [root for x in origins if x.pair.equality.is_cut_point for root in x.pair.equality.after]
        return EndToEndSearch(self._growth.match, untrusted, self._inputs, self._platform)

    def _confirm_on_ordinary_inputs(self) -> Comparison | None:
        origins = self._growth.list_origins()
        if not any(failure.pair.equality.is_cut_point for failure in self._growth.failures):
            return None
        try:
            outcome = self._create_search(origins).find_inputs([origin.pair for origin in origins], None)
        except CannotExecute:
            return None
        return self._report_divergence(outcome, origins) if isinstance(outcome, Confirmation) else None

    def _search_dismissed_failures(self) -> Comparison | None:
        """Search a small module for inputs that confirm a mismatch which larger regions no longer showed.

        Their generated boundary values may have masked it. Each edit in place gets one search in a trace.
        """
        origins = sorted([*self._growth.history, *self._growth.dismissed], key=self._growth.get_program_order)
        first = origins[0]
        if not first.result.mismatch or first.pair.digest in self._searched:
            return None
        if (analysis := RegionAnalysis(first.pair)).may_approximate and not analysis.rounds_one_constant:
            return None
        self._searched.add(first.pair.digest)
        expressions = self._growth.match.after.expressions
        cost = sum(INSTRUCTION_COST + count_elements(x.op.type) for x in expressions)
        if cost > _MAX_SMALL_MODULE_COST or self._growth.summarize_results().unchecked:
            return None
        try:
            search, suspects = self._create_search(origins), [origin.pair for origin in origins]
            outcome = search.find_inputs(suspects, self._choose_example(origins), _DISMISSED_COST_BUDGET)
        except CannotExecute:
            return None
        return self._report_divergence(outcome, origins) if isinstance(outcome, Confirmation) else None

    def _confirm_failures(self) -> Comparison:
        origins = self._growth.list_origins()
        try:
            search = self._create_search(origins)
            outcome = search.find_inputs([origin.pair for origin in origins], self._choose_example(origins))
        except CannotExecute as error:
            return RegionVerdicts(self._growth).decide_on_regions(str(error))
        if isinstance(outcome, Confirmation):
            return self._report_divergence(outcome, origins)
        if isinstance(outcome, Inconclusive):
            return self._growth.summarize_results()._replace(unchecked=Unchecked("inconclusive", outcome.reason))
        if control := search.find_unexecuted_control([failure.pair for failure in self._growth.failures]):
            note = f"a region of {control.op.name} differs, but no inputs were found on which it runs"
            return self._growth.summarize_results()._replace(unchecked=Unchecked("inconclusive", note))
        if search.amplifies_rounding and not keeps_loop_structure(self._growth.match):
            return self._compare_unrolled_loops()
        comparison = self._report_unconfirmed(origins) or self._report_masked_failure()
        return comparison or self._growth.summarize_results(is_confirmed_equal=True)

    def _compare_unrolled_loops(self) -> Comparison:
        """Compare the iterations one by one, where rounding would explain any difference in the outputs."""
        match, unchecked = self._growth.match, Unchecked("inconclusive", _AMPLIFYING_LOOP)
        before, after = unroll_restructured_loops(match.before, match.after)
        if before is match.before:
            return self._growth.summarize_results()._replace(unchecked=unchecked)
        growth = RegionGrowth(self._checker, before, after, match.counterparts, None)
        growth.grow_regions(())
        if not growth.failures:
            return growth.summarize_results()
        first = min(growth.failures, key=growth.get_program_order)
        if first.result.mismatch and is_edited_in_place(first.pair):
            return RegionVerdicts(growth).report_origin(first, _AMPLIFYING_LOOP)
        return growth.summarize_results()._replace(unchecked=unchecked)

    def _report_unconfirmed(self, origins: Sequence[Failure]) -> Comparison | None:
        """Return `unchecked` if a mismatch needs particular values that may be possible, though no inputs gave them.

        One on ordinary values would have shown, so the match was wrong there, or no output depends on it.
        """
        pair, result = self._choose_example(origins)
        if not (mismatch := result.mismatch):
            return None
        if result.trial == Trial() or any(x.result.trial == Trial() for x in self._growth.failures):
            return None
        if not all(self._growth.enlarge_region(*x.enlarged, FAR_DEPTH)[1].mismatch for x in self._growth.failures):
            return None
        name = describe_culprit(pair, self._growth.match, None).instruction
        note = f"{name} differs on some operands ({mismatch.description}), but no inputs were found that produce them"
        return self._growth.summarize_results()._replace(unchecked=Unchecked("inconclusive", note))

    def _report_masked_failure(self) -> Comparison | None:
        """Return `unchecked` if a changed value has unchanged users, and only a mask of the inputs hid it from them."""
        first = [x for x in (*self._growth.history, *self._growth.dismissed) if x.match is self._growth.first_match]
        grown = [
            x for x in (*self._growth.failures, *self._growth.dismissed) if x.result.mismatch and reads_mask(x.pair)
        ]
        for origin in first if first and keeps_loop_structure(first[0].match) else ():
            roots, mismatch = set(origin.pair.equality.after), origin.enlarged[1].mismatch
            if origin in self._growth.dismissed:
                is_masked = origin.result.trial == Trial() and keeps_mask(origin.pair)
            else:
                is_masked = any(roots.intersection(x.pair.after.expressions) for x in grown if x not in first)
            if not (mismatch and is_masked) or reads_failed_cut_point(origin.pair, pairs := [x.pair for x in first]):
                continue
            if is_isolated(origin.pair, [x for x in pairs if not have_common_edit(origin.pair, x)], origin.match.after):
                if confirmed := self._confirm_on_non_finite_inputs(origin):
                    return confirmed
                name = describe_culprit(origin.pair, origin.match, None).instruction
                note = f"{name} differs ({mismatch.description}), but no inputs were found on which an output shows it"
                return self._growth.summarize_results()._replace(unchecked=Unchecked("inconclusive", note))
        return None

    def _confirm_on_non_finite_inputs(self, origin: Failure) -> Comparison | None:
        """Where the module tests for NaN or infinity, such a value may open the mask that hides `origin`."""
        if any(has_trait(x.op, Trait.CLASSIFIES) for x in origin.match.before.expressions):
            with suppress(CannotExecute):
                search = self._create_search([origin])
                outcome = search.find_inputs([origin.pair], origin.enlarged, needs_non_finite=True)
                if isinstance(outcome, Confirmation):
                    return self._report_divergence(outcome, [origin])
        return None

    def _choose_example(self, origins: Sequence[Failure]) -> tuple[RegionPair, RegionResult]:
        """Return the region whose failure guides the search for inputs: the first that needed particular values."""
        examples = [origin.enlarged for origin in origins]
        pair, result = next((x for x in examples if x[1].trial != Trial()), examples[0])
        return pair, result._replace(constants=[*result.constants, *(c for _, x in examples for c in x.constants)])

    def _report_divergence(self, confirmation: Confirmation, origins: Sequence[Failure]) -> Comparison:
        """The culprit is the first origin that differs on the confirming inputs: grossly, if any does."""
        device, captured = self._platform.device, confirmation.captured
        roots = [origin.pair.equality.roots for origin in origins]
        differences = [pair and find_first_difference(*pair, captured, device) for pair in roots]

        def get_rank(index: int) -> int:
            pair, difference = roots[index], differences[index]
            if origins[index].result.mismatch and (difference or not pair or pair[1] not in captured):
                return 0
            return 3 if not difference else 1 if difference[2] else 2

        index = min(range(len(origins)), key=get_rank)
        origin, at_root = origins[index], differences[index]
        edit = locate_edit(origin.pair, origin.match)
        at_edit = edit and find_first_difference(*edit, captured, device)
        culprit = describe_culprit(
            origin.pair, origin.match, at_edit[1] if at_edit else None, at_root[0] if at_root else 0
        )
        if (mismatch := origin.result.mismatch) and not culprit.instruction and mismatch.instruction:
            culprit = Culprit(counterpart=mismatch.instruction)
        else:
            culprit = blame_edited_operand(culprit, origin.match)
        failures = origins[index:]
        divergence = Divergence(
            confirmation.note, culprit, confirmation.inputs, confirmation.outputs, failures, self._growth.sizes
        )
        return self._growth.summarize_results(is_confirmed_equal=True)._replace(divergence=divergence, unchecked=None)

    def _check_moved_outputs(self) -> Comparison:
        """Every region agrees on generated values, so check that the change is also harmless on the module's inputs."""
        match, summary = self._growth.match, self._growth.summarize_results()
        if summary.unchecked or self._inputs is None:
            return summary
        try:
            search = EndToEndSearch(match, match.cut_points, self._inputs, self._platform)
            outcome = search.find_inputs(
                [pair for pair in self._growth.regions if not any(x.loop for x in pair.equality.after)], None
            )
        except CannotExecute:
            return summary
        if not isinstance(outcome, Confirmation):
            return summary
        origins = [Failure(pair, result, match, (pair, result)) for pair, result in self._growth.regions.items()]
        return self._report_divergence(outcome, origins)
