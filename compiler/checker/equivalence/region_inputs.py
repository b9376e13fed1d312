"""Chooses the inputs on which a region is evaluated, according to what changed in it."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from passlens.compiler.analysis.entry_signature import InputSlot, get_input_slots
from passlens.compiler.checker.regions.expression_graph import Expression
from passlens.compiler.ir import DYNAMIC, TensorType
from passlens.compiler.ir.dtypes import INDEX
from passlens.compiler.ir.types import ArrayType
from passlens.compiler.runtime.inputs.edge_cases import (
    SMALL_ARRAY_SIZE,
    FloatPattern,
    InputPattern,
    InputVariation,
    IntegerPattern,
    list_boundary_values,
    list_neighbors,
)
from passlens.compiler.runtime.inputs.generator import generate_array
from passlens.compiler.runtime.inputs.input_constraints import InputConstraint, infer_input_constraints
from passlens.compiler.runtime.inputs.npz import HostArray

from .region_analysis import RegionAnalysis

type _Patterns = Sequence[tuple[FloatPattern, IntegerPattern]]
_ARITHMETIC_PATTERNS: _Patterns = (
    ("mixed", "mixed"),
    ("ties", "stray"),
    ("constants", "constants"),
    ("large", "extreme"),
    ("tiny", "small"),
    ("signed", "ordinary"),
)
_INDEX_PATTERNS: _Patterns = (("ordinary", "stray"), ("ordinary", "extreme"), ("ordinary", "constants"))
_REPEATED_PATTERNS: _Patterns = (("ordinary", "constants"), ("constants", "constants"), *_ARITHMETIC_PATTERNS)
_MAX_NON_FINITE_TRIALS, _MIN_UNIFORM_TRIALS, _EXTREME_TRIAL_COUNT = 49, 2, 8
_EARLY_ITERATION_COUNT, _MAX_THRESHOLD_ITERATION = 4, 512
_TABLE_SHAPE = (16, 64)
"""Floats of this shape are near 0.25, so that neither a product nor a long sum of them is extreme."""
_MAX_DEFINITE_SIZE = 1 << 24
_TYPE_LIMITS = (1 << 7, 1 << 8, 1 << 11, 1 << 15, 1 << 16, 1 << 24)
"""Where a narrower integer wraps, or a float stops representing every integer."""


class Trial(NamedTuple):
    """One set of boundary values."""

    pattern: InputPattern = InputPattern()
    counter_value: int | None = None
    """The value that one loop counter has in `iteration`."""
    iteration: int | None = None
    """The iteration of each loop that has so many. The others are in their first iterations."""
    loop_bound: int | None = None
    """The value of each input that bounds a loop. Otherwise, those are small."""


def _replace_by_table(slot: InputSlot, use: InputConstraint) -> InputSlot:
    is_kept = math.prod(slot.type.shape) <= (_MAX_DEFINITE_SIZE if use.is_definite else math.prod(_TABLE_SHAPE))
    return slot if is_kept else slot._replace(type=TensorType(slot.type.dtype, _TABLE_SHAPE))


class RegionInputs:
    """The boundary values of one region, for each trial."""

    def __init__(
        self,
        analysis: RegionAnalysis,
        examples: Mapping[Expression, HostArray],
        constants: Sequence[float] = (),
        uses_tables: bool = False,
    ) -> None:
        """`examples` has ordinary values for some of the boundary. `constants` are aimed at first, if there are any.

        With `uses_tables`, a large boundary value gets a table of elements to draw from, of `_TABLE_SHAPE`.
        """
        self._analysis, self._pair, self._examples = analysis, analysis.pair, examples
        self._aimed_constants = constants
        self._slots: list[InputSlot] = get_input_slots(self._pair.before.module.entries)
        if uses_tables:
            self._slots = [_replace_by_table(slot, use) for slot, use in zip(self._slots, self.uses)]

    @cached_property
    def uses(self) -> list[InputConstraint]:
        return infer_input_constraints(self._pair.before.module, self._slots)

    @cached_property
    def _ordinary_arrays(self) -> list[HostArray]:
        random, examples = np.random.default_rng(0), self._examples
        triples = zip(self._pair.boundary, self._slots, self.uses)
        return [
            examples[value] if value in examples else generate_array(slot, use, random) for value, slot, use in triples
        ]

    @cached_property
    def _constants(self) -> list[float]:
        return list_boundary_values(self._aimed_constants or self._analysis.constants)

    @cached_property
    def _bound_indices(self) -> list[int]:
        """The positions of the boundary values that bound a loop which is evaluated whole."""
        pairs = enumerate(zip(self._slots, self.uses))
        is_free = (i for i, (slot, use) in pairs if use.is_loop_bound and slot.type.dtype.is_integer)
        return [i for i in is_free if not self._slots[i].type.shape and self._slots[i].type.dtype is not INDEX]

    def _list_counter_trials(self) -> list[Trial]:
        """Return a trial for each late value of a loop counter at which a fault is likely to start, earliest first."""
        edges = [round(x) + step for x in (*self._constants, *_TYPE_LIMITS) for step in (-1, 0, 1)]
        trials: dict[int, Trial] = {}
        for values in self._pair.counter_ranges.values():
            for x in (x for x in (*edges, *values[-2:], *(-x for x in edges)) if x in values):
                trials[values.index(x)] = Trial(counter_value=x, iteration=values.index(x))
        return [trials[iteration] for iteration in sorted(trials)]

    def _list_threshold_trials(self, small: Sequence[ArrayType]) -> Iterator[Trial]:
        """Yield trials for each constant and its neighbors. `small` has the types of the small boundary values.

        Integers and floats are varied separately, since a selection between equal floats hides its predicate.
        """
        integer_sizes = [math.prod(slot.type.shape) for slot in self._slots if slot.type.dtype.is_integer]
        for seed, constant in enumerate(list_neighbors(self._constants)):
            if any(type.dtype.is_integer for type in small):
                yield Trial(InputPattern("ordinary", "sweep", seed))
            if any(not type.dtype.is_integer for type in small):
                yield Trial(InputPattern("sweep", "sweep", seed))
            if max(integer_sizes, default=0) > 1 and isinstance(constant, int):
                yield Trial(InputPattern("ordinary", "sparse", seed))

    def list_trials(self, max_repeats: int, is_aimed: bool = False) -> Iterator[Trial]:
        """Yield the trials, the most informative first. Small arrays get up to `max_repeats` more.

        Unless the change is in the arithmetic, or `is_aimed`, one random set of floats shows any fault.
        """
        analysis, types = self._analysis, [slot.type for slot in self._slots]
        yield Trial()
        if not types:
            return
        has_uniform = is_aimed or (analysis.drops_constants and (analysis.has_reductions or analysis.has_thresholds))
        is_aimed = is_aimed or analysis.changes_arithmetic
        has_indices = any(not type.dtype.is_inexact for type in types)
        patterns = _ARITHMETIC_PATTERNS if is_aimed else _INDEX_PATTERNS if has_indices else ()
        if self._bound_indices and (late := [x for x in analysis.constants if 1 < x <= _MAX_THRESHOLD_ITERATION]):
            yield Trial(loop_bound=round(max(late)) + 2)
        yield from (Trial(InputPattern(*pattern)) for pattern in patterns[:1])
        if analysis.tests_non_finite:
            seeds = range(min(_MAX_NON_FINITE_TRIALS, 1 + 3 * len(types)))
            yield from (Trial(InputPattern("non-finite", "ordinary", seed)) for seed in seeds)
        yield from (Trial(InputPattern(*pattern)) for pattern in patterns[1:])
        for sign in (0, 1):
            yield from (Trial(InputPattern("spike", "ordinary", sign, x)) for x in analysis.reduced_slice_edges)
        uniform = (Trial(InputPattern("uniform", "uniform", seed)) for seed in range(max_repeats * has_uniform))
        yield from itertools.islice(uniform, _MIN_UNIFORM_TRIALS)
        if analysis.routes_integers_through_floats:
            yield from (Trial(InputPattern("ordinary", "extreme", seed + 1)) for seed in range(_EXTREME_TRIAL_COUNT))
        yield from self._list_counter_trials()
        small = [type for type in types if math.prod(type.shape) < SMALL_ARRAY_SIZE]
        if is_aimed and analysis.has_thresholds:
            yield from self._list_threshold_trials(small)
        if small if is_aimed else any(not type.dtype.is_inexact for type in small):
            repeated = itertools.cycle(_REPEATED_PATTERNS if is_aimed else _INDEX_PATTERNS)
            for seed, pattern in zip(range(max_repeats if is_aimed else max_repeats // 2), repeated):
                yield Trial(InputPattern(*pattern, seed + 1))
                yield from itertools.islice(uniform, 1)
        yield from uniform

    def generate_arrays(self, trial: Trial) -> list[HostArray]:
        """Return one array for each boundary value."""
        arrays = list(self._ordinary_arrays)
        if not trial.pattern.is_ordinary:
            variation = InputVariation(trial.pattern, self._constants, self._analysis.allows_overflow)
            for index, (slot, use) in enumerate(zip(self._slots, self.uses)):
                if slot.type.dtype is not INDEX:
                    arrays[index] = variation.vary_array(arrays[index], slot.type.dtype, use)
        for index in self._bound_indices if trial.loop_bound else ():
            bound = min(trial.loop_bound or 0, self._slots[index].type.dtype.limits[1])
            arrays[index] = np.full_like(arrays[index], bound)
        for index, values in self._pair.counter_ranges.items():
            early = values[(trial.pattern.seed + 1) % min(len(values), _EARLY_ITERATION_COUNT)]
            late = values[trial.iteration :] if trial.iteration is not None else ()
            arrays[index] = np.asarray(late[0] if late else early, arrays[index].dtype)
        return arrays


def has_open_size(parameter: Expression) -> bool:
    """Return whether the value of `parameter` must be consistent with the sizes of other inputs."""
    return DYNAMIC in parameter.op.shape or parameter.op.dtype is INDEX
