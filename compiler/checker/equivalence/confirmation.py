"""Searches for inputs of the whole module on which a region's mismatch reaches an output."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from passlens.compiler.checker.regions.cut_points import Equality, GraphMatch
from passlens.compiler.checker.regions.expression_graph import MAX_CONSTANT_SIZE, Control, Expression
from passlens.compiler.checker.regions.loop_counters import collect_ancestors, get_trip_count, keeps_loop_structure
from passlens.compiler.checker.regions.region_pair import WHOLE_MODULE, RegionExtractor, RegionPair
from passlens.compiler.checker.tolerance.array_comparison import all_true, are_comparable, compute_distance, compute_rms
from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import Literal
from passlens.compiler.ir.types import is_shaped
from passlens.compiler.limits import ITERATIONS
from passlens.compiler.ops import Trait, has_trait
from passlens.compiler.ops.eval_context import Array, Device
from passlens.compiler.runtime.execution.cost_limits import require_affordable
from passlens.compiler.runtime.inputs.edge_cases import InputPattern
from passlens.compiler.runtime.inputs.npz import HostArray
from passlens.compiler.runtime.interpreter.devices import Platform

from .culprit_search import find_first_difference, locate_edit
from .region_analysis import RegionAnalysis, list_constants
from .region_checker import MAX_EDGE_CASE_ITERATIONS, RegionResult, get_trial_arrays
from .region_evaluation import FullEvaluator
from .region_inputs import RegionInputs, Trial, has_open_size
from .uninterpreted_calls import flatten_value
from .value_comparison import Inconclusive, Mismatch, compare_values

_COST_BUDGET = 400_000_000
_MIN_TRIAL_COUNT, _MAX_REPEATS, _MASK_TRIAL_COUNT = 4, 96, 2
_MAX_GUARD_SIZE, _MAX_SENTINEL_COUNT = 32, 16
_MAX_AIMED_ITERATIONS = 5000
_GROSS_ERROR = 0.01


class Confirmation(NamedTuple):
    """Inputs on which the two snapshots give different outputs or effects."""

    inputs: Sequence[HostArray]
    note: str
    outputs: frozenset[int]
    captured: dict[Expression, list[Array]]
    """The values of the suspects' roots on these inputs."""


def _enters_loop(equality: Equality) -> bool:
    """Return whether `equality` is about a value in a loop, or about an initial value of one."""
    return any(root.loop for root in equality.after) or bool(equality.control and equality.control.states)


def _is_branch_result(equality: Equality) -> bool:
    """Return whether `equality` is about what a branch outside any loop returns."""
    control = equality.control
    return control is not None and not _enters_loop(equality) and set(control.guards).isdisjoint(equality.after)


def changes_only_conditions(suspects: Sequence[RegionPair]) -> bool:
    """Return whether each of `suspects` is part of a loop's condition, so that only a trip count has changed."""
    guards = [guard for pair in suspects if pair.equality.control for guard in pair.equality.control.guards]
    parts = {x for guard in guards for x in collect_ancestors([guard], _MAX_GUARD_SIZE) if x is guard or not x.loop}
    return all(parts.issuperset(pair.equality.after) for pair in suspects)


def _changes_only_counters(suspects: Sequence[RegionPair]) -> bool:
    """Return whether each of `suspects` computes an integer or Boolean scalar, unlike the body of an unrolled loop."""
    types = [root.op.type for pair in suspects for root in pair.equality.after]
    return all(is_shaped(type) and not type.shape and not type.dtype.is_inexact for type in types)


def _list_read_constants(roots: Iterable[Expression]) -> list[float]:
    """Return the constants among the nearest ancestors of `roots`."""
    values = (x.op.attrs.get("value") for root in roots for x in collect_ancestors([root], _MAX_GUARD_SIZE))
    return list_constants([value for value in values if isinstance(value, Literal)])


def _differ_grossly(device: Device, before: Array, after: Array) -> bool:
    is_measurable = are_comparable(before, after) and before.dtype.kind in "fc"
    return is_measurable and compute_distance(device, before, after) > _GROSS_ERROR * compute_rms(device, before)


class EndToEndSearch:
    """Evaluates what depends on the `untrusted` expressions of `match` in both snapshots, and all else once."""

    def __init__(
        self, match: GraphMatch, untrusted: Collection[Expression], inputs: Sequence[HostArray], platform: Platform
    ) -> None:
        """`inputs` are the user's, or ordinary generated ones. Raises `CannotExecute` if the module does not fit."""
        before, after = match.before, match.after
        self._match, self._inputs, self._platform = match, inputs, platform
        self._executed_digests: set[str] = set()
        self.amplifies_rounding = False
        """Whether rounding was taken to explain a gross difference in an output."""
        tainted = {*untrusted, *match.projected, *after.effects}
        for new in after.expressions:
            if new.loop or not tainted.isdisjoint(new.inputs):
                tainted.add(new)
        self._equivalents = equivalents = {new: old for new, old in match.equivalents.items() if new not in tainted}
        has_effects = not (before.unsupported_reason or after.unsupported_reason)
        printed = [(before.printed, after.printed)] if has_effects and before.printed and after.printed else []
        outputs = [*zip(before.outputs, after.outputs), *printed]
        self._indices = [index for index, (old, new) in enumerate(outputs) if equivalents.get(new) is not old]
        old_values, new_values = (
            (*(outputs[index][side] for index in self._indices), *(graph.effects if has_effects else ()))
            for side, graph in enumerate((before, after))
        )
        equality = Equality(old_values, new_values, value_count=len(self._indices))
        self._pair = RegionExtractor(before, after, equivalents).extract_pair(equality, WHOLE_MODULE)
        for side in (self._pair.before, self._pair.after):
            require_affordable(side.module, platform)
        for loop in (x.control for x in self._pair.before.expressions if x.control):
            if (trip_count := get_trip_count(before, loop) or 0) > ITERATIONS.value:
                raise CannotExecute(f"{loop.op.name} runs {trip_count:,} iterations")
        self._analysis = RegionAnalysis(self._pair)
        if reason := self._analysis.changed_call:
            raise CannotExecute(reason)
        self._evaluator = FullEvaluator(self._analysis, platform)

    def find_unexecuted_control(self, suspects: Sequence[RegionPair]) -> Control | None:
        """Return a loop or branch of `suspects` with a region that no inputs have run, though some could."""
        for control in filter(None, (pair.equality.control for pair in suspects)):
            is_constant = all(guard.constant_size < MAX_CONSTANT_SIZE for guard in control.guards)
            if not is_constant and not self._executed_digests.issuperset(x.digest for x in control.op.regions):
                return control
        return None

    def _list_guard_constants(self) -> list[float]:
        """Return the constants that decide whether the branches and loops of the module run."""
        controls = self._match.after.controls
        constants = _list_read_constants(guard for control in controls for guard in control.guards)
        # The index of a branch may be an input plus or minus a constant.
        offsets = [
            sign * constant + index
            for control in controls
            for constant in (_list_read_constants(control.guards) if len(control.op.regions) > 2 else ())
            if abs(constant) > len(control.op.regions)
            for index in range(1, len(control.op.regions), 3)
            for sign in (1, -1)
        ]
        return [*offsets, *constants]

    def _list_compared_constants(self) -> list[float]:
        """Return the constants that the module compares values with, such as a sentinel that opens a mask."""
        comparisons = (x for x in self._match.before.expressions if has_trait(x.op, Trait.COMPARES))
        return _list_read_constants(y for x in comparisons for y in x.inputs if y.constant_size < MAX_CONSTANT_SIZE)

    def _list_sentinel_input_sets(self, known: Sequence[float]) -> Iterator[tuple[InputPattern, list[HostArray]]]:
        """Yield ordinary inputs in which a few integers equal a compared constant that is not among `known`."""
        parameters = self._match.before.parameters
        if not any(x.op.dtype.is_integer for x in parameters):
            return
        constants = {x for x in self._list_compared_constants() if isinstance(x, int)}.difference(known)
        for constant in sorted(constants, key=abs, reverse=True)[:_MAX_SENTINEL_COUNT]:
            inputs = RegionInputs(self._analysis, dict(zip(parameters, self._inputs)), [constant])
            pattern = InputPattern("ordinary", "sparse")
            yield pattern, inputs.generate_arrays(Trial(pattern))

    def _list_input_sets(
        self, pair: RegionPair, result: RegionResult
    ) -> Iterator[tuple[InputPattern, list[HostArray]]]:
        """Yield inputs that resemble the boundary values on which `pair` failed, and then others."""
        parameters = self._match.before.parameters
        examples = dict(zip(parameters, self._inputs))
        guard_constants = self._list_guard_constants()
        inputs = RegionInputs(self._analysis, examples, [*result.constants, *guard_constants])
        witness: dict[Expression, HostArray] = {}
        if not result.trial.pattern.is_ordinary:
            sizes = {x: array for x, array in examples.items() if has_open_size(x)}
            witness = dict(zip(pair.boundary, get_trial_arrays(pair, result.trial, sizes)))
        bounds = [x for x, use in zip(parameters, inputs.uses) if use.is_loop_bound and x.op.dtype.is_integer]

        def get_bounds_past(iteration: float) -> dict[Expression, HostArray]:
            return {x: np.full_like(examples[x], min(abs(iteration) + 2, x.op.dtype.limits[1])) for x in bounds}

        if (counter := result.trial.loop_bound or result.trial.counter_value) is not None:
            witness = get_bounds_past(counter)
        thresholds = (*guard_constants, *self._list_compared_constants()) if bounds else ()
        if late := [x for x in thresholds if (counter or 1) < x <= _MAX_AIMED_ITERATIONS]:
            # A branch or a selection in the loop may be taken only from that iteration on.
            self._late_iteration = round(max(late))
            yield InputPattern(), list((examples | get_bounds_past(self._late_iteration)).values())
        # The seed of a sweep indexes the region's own constants.
        similar = [] if result.trial.pattern.integers in ("sweep", "sparse") else [Trial(result.trial.pattern)]
        has_witness = not witness.keys().isdisjoint(parameters)
        sentinel_sets = self._list_sentinel_input_sets(result.constants)
        # Floats may be masks of 0 and 1. Where the outputs are all 0, other values probably disable the program.
        masks = [
            Trial(InputPattern("binary", "ordinary", seed)) for seed in range(_MASK_TRIAL_COUNT * self._is_vacuous)
        ]
        for index, trial in enumerate((Trial(), *masks, *similar, *inputs.list_trials(_MAX_REPEATS, is_aimed=True))):
            arrays = inputs.generate_arrays(trial)
            if has_witness:
                pattern = result.trial.pattern if trial.pattern.is_ordinary else trial.pattern
                yield pattern, [witness.get(x, array) for x, array in zip(parameters, arrays)]
            if not trial.pattern.is_ordinary and parameters:
                yield trial.pattern, arrays
            # Sentinels come after the first trials, and get no more than half of the budget.
            if index >= _MIN_TRIAL_COUNT:
                yield from itertools.islice(sentinel_sets, 1)
        yield from sentinel_sets

    def find_inputs(
        self,
        suspects: Sequence[RegionPair],
        failure: tuple[RegionPair, RegionResult] | None,
        max_cost: int = _COST_BUDGET,
        needs_non_finite: bool = False,
    ) -> Confirmation | Inconclusive | None:
        """Try the ordinary inputs and then, given a `failure`, variations of them. Return the first that confirms it.

        Raises `CannotExecute` if the ordinary inputs cannot be evaluated, or the failure needs too many iterations.
        """
        outcome, cost = self._compare_snapshots(self._inputs, InputPattern(), suspects, None)
        if isinstance(outcome, Confirmation) or failure is None:
            return outcome
        self._late_iteration = abs(failure[1].trial.counter_value or 0)
        if self._late_iteration > _MAX_AIMED_ITERATIONS and self._has_loop_bound_input():
            raise CannotExecute(f"the fault needs {self._late_iteration:,} iterations")
        max_iterations = MAX_EDGE_CASE_ITERATIONS + 2 * self._iteration_count
        # What fails on ordinary boundary values needs no long search.
        budget = max_cost // 8 if failure[1].trial == Trial() else max_cost
        # A correct rewrite may spread a NaN that is among the inputs.
        needs_non_finite |= failure[1].trial.pattern.floats == "non-finite"
        needs_non_finite |= self.find_unexecuted_control(suspects) is not None
        input_sets = (x for x in self._list_input_sets(*failure) if needs_non_finite or x[0].floats != "non-finite")
        for count, (pattern, arrays) in enumerate(input_sets, 1):
            if cost > budget and count > _MIN_TRIAL_COUNT:
                break
            try:
                latest, latest_cost = self._compare_snapshots(
                    arrays, pattern, suspects, max_iterations + self._late_iteration
                )
            except CannotExecute:
                latest, latest_cost = outcome, budget // 8
            if isinstance(latest, Confirmation):
                return latest._replace(inputs=self._restore_unread_inputs(latest.inputs))
            outcome, cost = outcome and latest, cost + latest_cost
        return outcome

    def _restore_unread_inputs(self, arrays: Sequence[HostArray]) -> list[HostArray]:
        """Return `arrays`, with the ordinary input for each that no instruction reads, such as a kernel's grid."""
        graphs = self._match.before, self._match.after
        regions = [region for graph in graphs for region in graph.module.regions]
        read = {name for x in regions for names in (x.results, *(op.operands for op in x.ops)) for name in names}
        params = [[x for entry in graph.module.entries for x in entry.body.params] for graph in graphs]
        if any(len(side) != len(arrays) for side in params):
            return list(arrays)
        inputs = zip(*params, arrays, self._inputs)
        return [array if read & {old.name, new.name} else ordinary for old, new, array, ordinary in inputs]

    def _has_loop_bound_input(self) -> bool:
        return any(use.is_loop_bound for use in RegionInputs(self._analysis, {}).uses)

    def _compare_snapshots(
        self,
        arrays: Sequence[HostArray],
        pattern: InputPattern,
        suspects: Sequence[RegionPair],
        max_iterations: int | None,
    ) -> tuple[Confirmation | Inconclusive | None, int]:
        device = self._platform.device
        roots = [pair.equality.roots for pair in suspects if pair.equality.roots]
        edits = [edit for pair in suspects if (edit := locate_edit(pair, self._match))]
        watched = {self._equivalents.get(x, x) for pair in (*roots, *edits) for x in pair}
        values = self._evaluator.evaluate_arrays(arrays, max_iterations, watched)
        self._iteration_count = values.before.iteration_count
        if arrays is self._inputs:
            self._is_vacuous = all(all_true(device, x == 0) for x in flatten_value(tuple(values.before.outputs)))
        self._executed_digests.update(region.digest for region in values.after.executed_regions)
        captured = values.before.captured | values.after.captured
        captured |= {
            new: captured[old] for _, new in (*roots, *edits) if (old := self._equivalents.get(new)) in captured
        }
        # A loop can amplify rounding until it explains anything, so there the first iteration that differs decides.
        looped = [pair.equality.roots for pair in suspects if _enters_loop(pair.equality)]
        differences = (find_first_difference(*pair, captured, device) for pair in looped if pair)
        is_gross = any(difference and difference[2] for difference in differences) and (
            keeps_loop_structure(self._match) or changes_only_conditions(suspects) or _changes_only_counters(suspects)
        )
        # Other constants that the pass rounded would explain one that it rounded wrongly.
        folds = (pair.equality.roots for pair in suspects if RegionAnalysis(pair).rounds_one_constant)
        fold_differences = (find_first_difference(*pair, captured, device) for pair in folds if pair)
        is_gross = is_gross or any(difference and not difference[2] for difference in fold_differences)
        # Only edge cases may take a branch, and an approximation elsewhere does not explain its changed result.
        branch_results = (pair.equality.roots for pair in suspects if _is_branch_result(pair.equality))
        is_exact = any(pair and find_first_difference(*pair, captured, device) for pair in branch_results)
        is_exact = is_exact and not any(RegionAnalysis(pair).may_approximate for pair in suspects)
        outcome = compare_values(
            values, self._analysis, pattern, device, explains=not is_gross, allows_approximation=not is_exact
        )
        if not isinstance(outcome, Mismatch):
            if arrays is self._inputs:
                sides = (flatten_value(tuple(side.outputs)) for side in (values.before, values.after))
                self.amplifies_rounding = any(_differ_grossly(device, *pair) for pair in zip(*sides))
            return outcome, values.cost
        outputs, note = [self._indices[position] for position in outcome.outputs], outcome.description
        if outputs:
            is_printed = outputs[0] == len(self._match.after.outputs)
            note = f"{'what it prints' if is_printed else f'output {outputs[0]}'} {note}"
        return Confirmation(arrays, note, frozenset(outputs), captured), values.cost
