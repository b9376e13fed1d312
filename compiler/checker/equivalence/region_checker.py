"""Runs the stages `choose_methods`, `evaluate_region` and `compare_values` on one region."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from passlens.compiler.checker.regions.expression_graph import Expression
from passlens.compiler.checker.regions.region_pair import RegionPair
from passlens.compiler.checker.sampling.lazy_arrays import BudgetExceeded
from passlens.compiler.errors import CannotExecute
from passlens.compiler.runtime.inputs.npz import HostArray
from passlens.compiler.runtime.interpreter.devices import Platform
from passlens.compiler.trace.report import Method, UncheckedKind
from passlens.compiler.trace.step import Unchecked

from .method_selection import EVALUATORS, choose_methods
from .region_analysis import RegionAnalysis
from .region_evaluation import IterationLimitExceeded
from .region_inputs import RegionInputs, Trial
from .value_comparison import Inconclusive, Mismatch, compare_values

MAX_EDGE_CASE_ITERATIONS = 600
"""Edge-case inputs on which a loop runs longer are dropped."""
_COST_BUDGET = 3_000_000
_MAX_REPEATS, _MAX_SHORT_LOOP_ITERATIONS = 16, 100


class RegionResult(NamedTuple):
    """The result of checking one region. It is plain data, and holds for every region with the same digest."""

    method: Method | None = None
    mismatch: Mismatch | None = None
    trial: Trial = Trial()
    """The inputs that exposed `mismatch`."""
    constants: Sequence[float] = ()
    """The constants that the inputs were aimed at."""
    unchecked: Unchecked | None = None
    omits_terms: bool = False
    """Whether `mismatch` was seen on only some terms of a reduction, so that it may come from their order."""
    is_single_edit: bool = False
    """Whether `mismatch` stands even if the region's producers did not yield the values that show it."""
    needs_producers: bool = False
    """Whether the sides agree only on finite boundary values, which the producers may not give."""

    @property
    def is_refuted(self) -> bool:
        """Whether the region must grow: its sides differ, or its boundary values did not suit it."""
        return self.mismatch is not None or (self.unchecked is not None and self.unchecked.kind == "inconclusive")


def check_region(
    pair: RegionPair, platform: Platform, examples: Mapping[Expression, HostArray], max_iterations: int | None = None
) -> RegionResult:
    """Compare the sides of `pair` on inputs aimed at their difference.

    `examples` has ordinary values for some of the boundary. On those, loops may take `max_iterations` or the limit.
    """
    analysis = RegionAnalysis(pair)
    if reason := analysis.changed_call:
        return RegionResult(unchecked=Unchecked("changed-call", reason))
    try:
        for method, chosen_platform in choose_methods(pair, platform):
            with suppress(BudgetExceeded):
                return _run_trials(analysis, method, chosen_platform, examples, max_iterations)
    except CannotExecute as error:
        return RegionResult(unchecked=Unchecked("too-large", str(error)))
    raise AssertionError("the last method has no budget")


def _run_trials(
    analysis: RegionAnalysis,
    method: Method,
    platform: Platform,
    examples: Mapping[Expression, HostArray],
    max_iterations: int | None,
) -> RegionResult:
    evaluator = EVALUATORS[method](analysis, platform)
    inputs = RegionInputs(analysis, examples, uses_tables=method == "sampled")
    cost, conclusive_count, iteration_count, reason = 0, 0, 0, ""
    for index, trial in enumerate(inputs.list_trials(_MAX_REPEATS)):
        is_first = trial == Trial()
        # Even a large region gets one set of edge cases, unless a loop makes that slow.
        is_required = conclusive_count == 1 and index == 1 and iteration_count < _MAX_SHORT_LOOP_ITERATIONS
        if cost > _COST_BUDGET * (1 if conclusive_count else 10) and not is_required:
            break
        try:
            values = evaluator.evaluate_region(inputs, trial, max_iterations if is_first else MAX_EDGE_CASE_ITERATIONS)
            outcome = compare_values(values, analysis, trial.pattern, evaluator.platform.device)
        except CannotExecute as error:
            if is_first and isinstance(error, BudgetExceeded):
                raise
            if is_first:
                kind: UncheckedKind = "long-loop" if isinstance(error, IterationLimitExceeded) else "unsupported"
                return RegionResult(unchecked=Unchecked(kind, str(error)))
            cost += _COST_BUDGET // 2
            continue
        iteration_count = values.before.iteration_count
        if isinstance(outcome, Mismatch):
            is_edit = not is_first and analysis.is_single_edit
            return RegionResult(method, outcome, trial, analysis.constants, None, values.omits_terms, is_edit)
        if isinstance(outcome, Inconclusive):
            reason = reason or outcome.reason
        cost, conclusive_count = cost + values.cost, conclusive_count + (outcome is None)
    unchecked = None if conclusive_count else Unchecked("inconclusive", reason)
    return RegionResult(method, unchecked=unchecked, needs_producers=analysis.multiplies_by_mask)


def get_trial_arrays(pair: RegionPair, trial: Trial, examples: Mapping[Expression, HostArray]) -> list[HostArray]:
    """Return the boundary values on which `check_region` evaluated `pair` in `trial`."""
    return RegionInputs(RegionAnalysis(pair), examples).generate_arrays(trial)
