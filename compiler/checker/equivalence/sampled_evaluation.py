"""The method `sampled`: evaluates chosen elements of a region's root, at its true shapes.

A survey evaluates many elements with a few terms of each reduction. Then a few elements, first those at which the
survey differs, are evaluated with all terms. Where even one is too costly, the survey is the result.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from passlens.compiler.checker.sampling.element_evaluator import ElementEvaluator, InstructionPlan, Sampling
from passlens.compiler.checker.sampling.lazy_arrays import (
    Budget,
    BudgetExceeded,
    HashedArray,
    LazyArray,
    MappedArray,
    StoredArray,
)
from passlens.compiler.checker.sampling.sample_selection import Edge, Samples, SampleSelector, concatenate_samples
from passlens.compiler.checker.sampling.term_selection import TermSelection, find_block
from passlens.compiler.checker.tolerance.array_comparison import are_comparable
from passlens.compiler.checker.tolerance.policy import TolerancePolicy
from passlens.compiler.dialects.distributed.process_grid import count_devices, is_partitioned
from passlens.compiler.errors import ProgramFault
from passlens.compiler.ir import Op, Shape, TensorType
from passlens.compiler.ops.eval_context import Array
from passlens.compiler.ops.indexing import ElementIndex
from passlens.compiler.ops.numerics import narrow_to_type
from passlens.compiler.runtime.inputs.edge_cases import InputPattern
from passlens.compiler.runtime.interpreter.devices import CPU, Platform
from passlens.compiler.trace.array_summary import Difference

from .region_analysis import RegionAnalysis
from .region_evaluation import Rerun, SideRunner, SideValues, split_region
from .region_inputs import RegionInputs, Trial

_LINE_LENGTHS = (2048, 256, 32, 4, 1)
_ROW_LINE_LENGTH = 32
_MAX_EXACT_COUNT, _MAX_SUSPECT_COUNT, _REPORTED_COUNT = 32, 4, 16
_EXACT_COST, _MAX_COST, _MAX_SUSPECT_COST = 1 << 19, 1 << 22, 1 << 24
"""In elements: the aim for one evaluation with all terms, the limit for any, and the limit to confirm a difference."""
_MAX_SUBDIVISIONS, _KEPT_COUNT = 8, 64
_SPREAD, _GROSS_DIFFERENCE = 0.125, 0.25
_RECURSION_LIMIT = 200_000


@contextmanager
def _allow_deep_recursion() -> Iterator[None]:
    """An element is pulled through each instruction of an unrolled loop by nested calls."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(_RECURSION_LIMIT)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        sys.setrecursionlimit(limit)


class _Boundary(NamedTuple):
    """The boundary values of one trial: each small array, and a table of elements for each large one."""

    arrays: Sequence[Array]
    pattern: InputPattern


def _create_substitute(type: TensorType, seed: int) -> LazyArray:
    table = np.random.default_rng(seed).uniform(0, 2, 256).astype(type.dtype.float64_dtype)
    return HashedArray(type, table, seed)


class SampledValues:
    """The elements of both sides' root at `samples`, with the `selection` of terms in the reductions that differ."""

    def __init__(
        self, owner: "SampledEvaluator", boundary: _Boundary, samples: Samples, selection: TermSelection, limit: int
    ) -> None:
        self._owner, self.samples, self._selection = owner, samples, selection
        self._index, self.sampling = (
            ElementIndex(samples.points),
            Sampling(
                Budget(limit), [], owner.blocks, owner.plans, owner.tables.setdefault(selection == "periodic", {})
            ),
        )
        self._arguments = owner.create_arguments(boundary, selection == "periodic")
        self._reductions: dict[SideRunner, set[Shape]] = {}
        self.reduction_sizes: dict[SideRunner, set[Shape]] = {}
        try:
            if owner.shared:
                # Any value serves both sides alike, so a shared reduction is cut short.
                evaluator = owner.shared.create_evaluator(Rerun(), SideValues(), [])
                shared = ElementEvaluator(evaluator, self.sampling, "subset", _create_substitute)
                self._arguments += self._bind_roots(shared, owner.shared, self._arguments)
            self.before = self.after = self._run_side(owner.before, Rerun())
            if not self.before.fault:
                self.after = self._run_side(owner.after, Rerun())
        finally:
            owner.cost += self.sampling.budget.spent
        self.cost, self.omits_terms = self.sampling.budget.spent, any(self._reductions.values())

    def _bind_roots(self, evaluator: ElementEvaluator, runner: SideRunner, arguments: Sequence[Any]) -> list[Any]:
        result = evaluator.bind_region(runner.side.body, arguments)
        return [result] if len(runner.side.roots) == 1 else list(result)

    def _run_side(self, runner: SideRunner, rerun: Rerun) -> SideValues:
        values, arguments = SideValues(), self._arguments
        if rerun.is_declared:
            arguments = [
                x if isinstance(x, tuple) else MappedArray(x, partial(narrow_to_type, CPU, dtype=x.type.dtype))
                for x in arguments
            ]
        listeners = [rerun.listener] if rerun.listener else []
        evaluator = ElementEvaluator(runner.create_evaluator(rerun, values, listeners), self.sampling, self._selection)
        try:
            for root in self._bind_roots(evaluator, runner, arguments)[: self._owner.value_count]:
                if root.type.shape != self._owner.shape:
                    raise ProgramFault(f"its shape was {list(self._owner.shape)} and is {list(root.type.shape)}")
                elements = root.read_elements(self._index) if root.type.size else np.zeros(())
                values.outputs.append(np.broadcast_to(elements, self.samples.lines.shape))
        except ProgramFault as error:
            values.fault = str(error)
        values.events.sort(key=lambda event: event[:2])
        self._reductions[runner] = evaluator.shortened_reductions
        self.reduction_sizes[runner] = evaluator.reduction_sizes
        return values

    @property
    def has_same_reductions(self) -> bool:
        """Whether both sides left out terms of reductions of the same sizes, so that the others correspond."""
        return self._reductions[self._owner.before] == self._reductions.get(self._owner.after)

    @property
    def is_identical(self) -> bool:
        """Whether both sides gave the same numbers."""
        return not self.after.fault and all(map(np.array_equal, self.before.outputs, self.after.outputs))

    def rerun_side(self, is_before: bool, rerun: Rerun) -> SideValues:
        budget = self.sampling.budget
        budget.limit, spent = budget.spent + _MAX_SUSPECT_COST, budget.spent
        with _allow_deep_recursion():
            values = self._run_side(self._owner.before if is_before else self._owner.after, rerun)
        self.cost += budget.spent - spent
        return values

    def find_suspects(self) -> Array:
        """Return the positions among the samples at which the sides differ by more than the base tolerance."""
        for before, after in zip(self.before.outputs, self.after.outputs):
            if are_comparable(before, after):
                return np.flatnonzero(~TolerancePolicy(CPU).is_within_base_tolerance(after, before, self._owner.dtype))
        return np.zeros(0, np.int64)

    def has_moderate_difference(self) -> bool:
        """Return whether the sides differ, but nowhere by over `_GROSS_DIFFERENCE` of their value."""
        if not self.find_suspects().size or self._owner.dtype.kind != "float":
            return False
        (before,), (after,) = self.before.outputs, self.after.outputs
        return bool((abs(after - before) <= _GROSS_DIFFERENCE * abs(before)).all())

    def locate_difference(self, difference: Difference) -> Difference:
        """Return `difference`, which has a position among the samples, with its index and other sampled elements."""
        (before,), (after,), suspects = self.before.outputs, self.after.outputs, self.find_suspects()
        others = np.setdiff1d(np.arange(len(before)), suspects)

        def describe_sample(position: int) -> Difference:
            element = tuple(self.samples.points[:, position].tolist())
            return Difference.from_values(element, before[position].item(), after[position].item())

        positions = [*suspects[: max(_REPORTED_COUNT // 2, _REPORTED_COUNT - len(others))], *others][:_REPORTED_COUNT]
        samples = tuple(dict.fromkeys(map(describe_sample, positions)))
        return describe_sample(difference.element[0])._replace(samples=samples)


class SampledEvaluator:
    """The method `sampled`, prepared for one region. It runs on the CPU."""

    def __init__(self, analysis: RegionAnalysis, platform: Platform) -> None:
        self._analysis, self.platform, pair = analysis, Platform(CPU, platform.target), analysis.pair
        self.shared, self.before, self.after = split_region(analysis, self.platform)
        self.value_count = pair.equality.value_count
        self.shape = pair.before.roots[0].op.shape if self.value_count else ()
        self.dtype: Any = pair.after.roots[0].op.dtype if self.value_count else None
        self.cost = 0
        """The elements that the latest trial computed."""
        self.blocks: dict[Shape, Shape] = {}
        """For the sizes of each reduction that the partitioner split, those of one device's part."""
        self.plans: dict[Op, InstructionPlan] = {}
        self._random = np.random.default_rng(0)
        self._line_lengths = list(_LINE_LENGTHS)
        self._costly_dimensions: set[int] = set()
        self._edge_points: Samples | None = None
        """Those of the first trial, unless integer boundary values may move the edges."""
        self._exact_count: int | None = None
        """Once known, how many elements can be evaluated with all terms."""

    def create_arguments(self, boundary: _Boundary, is_periodic: bool) -> list[LazyArray]:
        """Return a lazy array for each boundary value."""
        analysis, (floats, _, seed, index) = self._analysis, boundary.pattern
        # A scaled element is not representable in its declared type.
        can_scale = floats in ("ordinary", "spike") and not analysis.drops_rounding
        edge = (index, 2.0 * (-1) ** seed) if floats == "spike" and not is_periodic else None
        arguments: list[LazyArray] = []
        for position, (value, array) in enumerate(zip(analysis.pair.boundary, boundary.arrays)):
            type, is_float = value.op.tensor, value.op.dtype.kind == "float"
            array = np.asarray(array, type.dtype.float64_dtype)
            if array.shape == type.shape:
                arguments.append(StoredArray(type, array))
            else:
                spread, own_edge = (_SPREAD * can_scale, edge) if is_float else (0, None)
                table = array.reshape(-1)
                arguments.append(HashedArray(type, table, position, spread, is_periodic=is_periodic, edge=own_edge))
        return arguments

    def evaluate_region(self, inputs: RegionInputs, trial: Trial, max_iterations: int | None = None) -> SampledValues:
        """Evaluate samples of both sides. The budget of elements limits loops too, in place of `max_iterations`."""
        is_edge = trial.pattern.floats == "spike"
        arrays = inputs.generate_arrays(Trial() if is_edge else trial)
        boundary, self.cost = _Boundary(arrays, trial.pattern), 0
        self.tables: dict[bool, dict[object, Any]] = {}
        """Those of `Sampling` in this trial, by whether the boundary values are periodic."""
        if trial != Trial() and self._line_lengths[0] == _LINE_LENGTHS[0]:
            # The first trial covers the positions, and the later ones the values.
            del self._line_lengths[0]
            self._exact_count = self._exact_count and max(self._exact_count // 4, 1)
        if is_edge:
            varied = inputs.generate_arrays(trial)
            shapes = (value.op.shape for value in self._analysis.pair.boundary)
            boundary = boundary._replace(arrays=[y if y.shape == n else x for x, y, n in zip(arrays, varied, shapes)])
        with _allow_deep_recursion():
            values, edge_count = self._record_root_ranges(boundary)
            if values.omits_terms:
                values = self._evaluate_all_terms(boundary, values, edge_count)
            else:
                values = self._keep_suspects(boundary, values)
        values.cost = self.cost
        return values

    def _keep_suspects(self, boundary: _Boundary, values: SampledValues) -> SampledValues:
        """Return fewer samples of `values` if most differ, since the comparison evaluates them again for each probe."""
        suspects, count = values.find_suspects(), len(values.samples.lines)
        if values.cost < _EXACT_COST // 4 or len(suspects) < max(count // 2, 4 * _MAX_EXACT_COUNT):
            return values
        points = values.samples.points[:, np.sort(self._random.choice(count, _MAX_EXACT_COUNT, replace=False))]
        return SampledValues(self, boundary, Samples.from_points(points), "subset", _MAX_SUSPECT_COST)

    def _record_root_ranges(self, boundary: _Boundary) -> tuple[SampledValues, int]:
        """Return the values on lines and at edges, and how many of the last samples are at edges."""
        selector = SampleSelector(self.shape, self._random, 0 in self._analysis.pair.stacked_roots)
        longest = _LINE_LENGTHS[0]
        while True:
            limit = _MAX_COST if len(self._line_lengths) > 1 else _MAX_SUSPECT_COST
            length = self._line_lengths[0]
            try:
                samples = selector.select_lines(length)
                values = SampledValues(self, boundary, samples, "subset", _EXACT_COST if length == longest else limit)
                break
            except BudgetExceeded:
                if len(self._line_lengths) == 1:
                    raise
                del self._line_lengths[0]
        for dimension, size in enumerate(self.shape):
            # An instruction that takes whole rows makes only the lines across them costly.
            if self._line_lengths[0] < min(size, _ROW_LINE_LENGTH) and dimension not in self._costly_dimensions:
                samples = concatenate_samples([values.samples, selector.select_line(dimension, _ROW_LINE_LENGTH)])
                try:
                    values = SampledValues(self, boundary, samples, "subset", values.cost + _MAX_COST // 2)
                except BudgetExceeded:
                    self._costly_dimensions.add(dimension)
        with suppress(BudgetExceeded):
            points = self._edge_points
            if points is None and (edges := self._find_edges(boundary, selector, values)):
                points = selector.select_edge_points(edges)
                if all(value.op.dtype.is_inexact for value in self._analysis.pair.boundary):
                    self._edge_points = points
            if points is not None:
                samples = values.samples
                if values.is_identical and len(samples.lines) > _KEPT_COUNT:  # the lines need no second evaluation
                    samples = Samples.from_points(self._random.choice(samples.points, _KEPT_COUNT, False, axis=1))
                samples = concatenate_samples([samples, points])
                return SampledValues(self, boundary, samples, "subset", 2 * limit), len(points.lines)
        return values, 0

    def _find_edges(self, boundary: _Boundary, selector: SampleSelector, values: SampledValues) -> list[Edge]:
        edges = selector.find_edges(values.samples, values.sampling.branches)
        for _ in range(_MAX_SUBDIVISIONS):
            wide = [edge for edge in edges if edge.high - edge.low > 1]
            if not wide:
                break
            values = SampledValues(self, boundary, selector.subdivide_edges(wide), "subset", _MAX_COST)
            edges = [x for x in edges if x not in wide] + selector.find_edges(values.samples, values.sampling.branches)
        return edges

    def _find_blocks(self, initial_values: SampledValues) -> bool:
        """Set `blocks` from the reductions in `survey`, and return whether the partitioner split any."""
        before, after = (side.graph.module for side in (self._analysis.pair.before, self._analysis.pair.after))
        if is_partitioned(after) and not is_partitioned(before) and self.after in initial_values.reduction_sizes:
            local, device_count = initial_values.reduction_sizes[self.after], count_devices(after)
            self.blocks = {x: find_block(x, local, device_count) for x in initial_values.reduction_sizes[self.before]}
        return any(sizes != block for sizes, block in self.blocks.items())

    def _evaluate_all_terms(self, boundary: _Boundary, initial_values: SampledValues, edge_count: int) -> SampledValues:
        """Return the values of a few samples of `survey` with all terms, or else the best evidence with fewer."""
        random, count = self._random, len(initial_values.samples.lines)
        suspects = random.permutation(initial_values.find_suspects())[:_MAX_SUSPECT_COUNT]
        at_edges = count - 1 - random.permutation(edge_count)[: _MAX_EXACT_COUNT // 2]
        positions = list(dict.fromkeys([*suspects, *at_edges, *random.integers(0, count, _MAX_EXACT_COUNT)]))

        def evaluate_samples(count: int, selection: TermSelection, limit: int, start: int = 0) -> SampledValues:
            samples = Samples.from_points(initial_values.samples.points[:, positions[start : start + count]])
            return SampledValues(self, boundary, samples, selection, limit)

        def retry_samples(values: SampledValues) -> SampledValues:
            """Rounding may explain a moderate difference in one or two samples by chance."""
            size = len(values.samples.lines)
            for start in range(size, min(_MAX_SUSPECT_COUNT, len(positions)), size):
                if values.has_moderate_difference():
                    with suppress(BudgetExceeded):
                        other = evaluate_samples(size, "all", _MAX_SUSPECT_COST, start)
                        values = other if other.find_suspects().size else values
            return values

        with suppress(BudgetExceeded):
            if self._exact_count is None:
                self._exact_count = 0
                values = evaluate_samples(1, "all", _MAX_COST)
                self._exact_count = min(max(_EXACT_COST // values.cost, 1), _MAX_EXACT_COUNT)
                if min(self._exact_count, len(positions)) == 1:
                    return retry_samples(values)
            if self._exact_count:
                return retry_samples(evaluate_samples(self._exact_count, "all", _MAX_SUSPECT_COST))
        if suspects.size:
            # The sides may only have selected different terms.
            with suppress(BudgetExceeded):
                if self._find_blocks(initial_values):
                    values = evaluate_samples(_MAX_EXACT_COUNT // 2, "blocks", _MAX_COST)
                    if not values.find_suspects().size:
                        return values
                    if len(initial_values.reduction_sizes[self.before]) == len(
                        initial_values.reduction_sizes[self.after]
                    ):
                        values.omits_terms = False
                        return values
            with suppress(BudgetExceeded):
                values = evaluate_samples(len(suspects), "periodic", _MAX_COST)
                if not values.find_suspects().size:
                    return values
                if values.has_same_reductions:
                    initial_values.omits_terms = False
                    return initial_values
            with suppress(BudgetExceeded):
                return retry_samples(evaluate_samples(1, "all", _MAX_SUSPECT_COST))
        return initial_values
