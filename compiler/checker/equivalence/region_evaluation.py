"""What a method computes for a region, and the method `full`."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np

from passlens.compiler.checker.regions.expression_graph import Expression, flatten_tree
from passlens.compiler.checker.regions.region_side import RegionSide
from passlens.compiler.checker.tolerance.perturbation import Noise, Perturbation
from passlens.compiler.errors import CannotExecute, ProgramFault
from passlens.compiler.ir import TOKEN, DType, Region
from passlens.compiler.ir.types import count_elements, is_shaped, iter_leaves
from passlens.compiler.limits import ITERATIONS
from passlens.compiler.ops import Trait, has_trait
from passlens.compiler.ops.eval_context import Array, EvalContext, Value
from passlens.compiler.ops.numerics import narrow_to_type
from passlens.compiler.ops.op_queries import is_open_ended_loop
from passlens.compiler.ops.uninterpreted import get_call_identity, is_observable, is_uninterpreted
from passlens.compiler.runtime.inputs.npz import HostArray
from passlens.compiler.runtime.interpreter.devices import Platform
from passlens.compiler.runtime.interpreter.evaluator import Evaluate, Evaluator, Listener
from passlens.compiler.trace.array_summary import Difference

from .region_analysis import RegionAnalysis, find_constant_ops
from .region_inputs import RegionInputs, Trial
from .uninterpreted_calls import Token, evaluate_uninterpreted, flatten_value, join_tokens, project_operands

INSTRUCTION_COST = 2000
"""The time that the interpreter takes for one instruction, in array elements."""
_LOOP_GROWTH, _SPARE_ITERATIONS = 20, 1000
_MAX_CAPTURED_BYTES = 1 << 28


class IterationLimitExceeded(CannotExecute):
    """The earlier side's loops ran for longer than the caller allowed."""


class Event(NamedTuple):
    """One execution of an instruction that the host observes. Events of one callee sort by their operands."""

    callee: str
    projection: float
    instruction: str
    arrays: Sequence[Array]
    dtypes: Sequence[DType]
    predecessor_count: int
    """The number of effects that tokens put before it."""


@dataclass
class SideValues:
    """What one side of a region computed."""

    outputs: list[Value] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    iteration_count: int = 0
    fault: str | None = None
    """What the program did wrong, such as an access out of bounds."""
    captured: dict[Expression, list[Array]] = field(default_factory=dict)
    """The value of each watched expression at each of its executions."""
    executed_regions: set[Region] = field(default_factory=set)


class Rerun(NamedTuple):
    """How a side is evaluated again."""

    noise: Noise | None = None
    probe_index: int = 0
    is_declared: bool = False
    """Whether every instruction is rounded to its declared type."""
    listener: Listener | None = None


class RegionValues(Protocol):
    """The result of `evaluate_region`. The arrays of the two sides correspond element by element."""

    before: SideValues
    after: SideValues
    cost: int
    """The work that it took, in array elements."""
    omits_terms: bool
    """Whether reductions took only some of their terms, so that equal sides may differ."""

    def locate_difference(self, difference: Difference) -> Difference:
        """Return `difference`, which indexes the first of the outputs, with an index into the root."""

    def rerun_side(self, is_before: bool, rerun: Rerun) -> SideValues:
        """Evaluate the instructions that only one side has again, on the same boundary values."""


class RegionEvaluator(Protocol):
    """One method, prepared for one region."""

    platform: Platform

    def evaluate_region(self, inputs: RegionInputs, trial: Trial, max_iterations: int | None = None) -> RegionValues:
        """Evaluate both sides on the boundary values of `trial`.

        Raises `CannotExecute` if an instruction is unknown, or if the earlier side exceeds `max_iterations`.
        """


class _Meter(Listener):
    """Counts one side's work, limits its loops, and captures watched values."""

    def __init__(self, values: SideValues, max_iterations: float, is_fault: bool) -> None:
        self._values, self._max_iterations, self._is_fault = values, max_iterations, is_fault
        self.instruction_count = 0

    def enter_region(self, region: Region, args: Sequence[Value]) -> None:
        self.instruction_count += len(region.ops)
        self._values.executed_regions.add(region)

    def enter_iteration(self, site: EvalContext) -> None:
        self._values.iteration_count += is_open_ended_loop(site.op)
        if self._values.iteration_count > self._max_iterations:
            stopped = f"was stopped after {self._max_iterations:,} iterations"
            if self._is_fault:
                raise ProgramFault(f"{site.op.name} no longer ends: it {stopped}")
            raise IterationLimitExceeded(f"{site.op.name} {stopped}")


class _Capture(Listener):
    def __init__(self, side: RegionSide, watched: Collection[Expression], values: SideValues) -> None:
        self._captured, self._remaining_bytes = values.captured, _MAX_CAPTURED_BYTES
        self._by_name: dict[str, list[tuple[Expression, tuple[int, ...]]]] = {}
        for expression in watched:
            if expression in side.names:
                self._by_name.setdefault(side.names[expression], []).append((expression, ()))
            elif side.graph.contains_expression(expression) and expression.references:
                reference = expression.references[0]
                self._by_name.setdefault(reference.instruction, []).append((expression, reference.part))

    def exit_op(self, site: EvalContext, value: Value) -> None:
        for expression, part in self._by_name.get(site.op.name, ()):
            array = dict(flatten_tree(value)).get(part)
            if array is not None and self._remaining_bytes > 0:
                self._captured.setdefault(expression, []).append(array)
                self._remaining_bytes -= array.nbytes  # type: ignore[attr-defined]


class SideRunner:
    """Evaluates one side, as a value hook where the side has instructions that need one."""

    def __init__(self, side: RegionSide, analysis: RegionAnalysis, platform: Platform) -> None:
        self.side, self._analysis, self._platform = side, analysis, platform
        self._declared_names = analysis.find_declared_precision_ops(side)
        special = (op for op in side.module.iter_ops() if is_uninterpreted(op) or has_trait(op, Trait.RANDOM))
        self._destabilized_names = analysis.find_destabilized_ops(side)
        self._needs_hook = bool(self._declared_names or self._destabilized_names) or any(special)
        self._draws = {x.op.name: draw for x, draw in side.graph.draws.items()}
        for x in side.expressions if self._needs_hook else ():
            if draw := side.get_owner(x).draws.get(x):
                self._draws[side.names[x]] = draw
        self.element_count = sum(count_elements(x.op.type) for x in side.expressions)

    def create_evaluator(self, rerun: Rerun, values: SideValues, listeners: list[Listener]) -> Evaluator:
        """Return the evaluator for one run of the side, which appends its events to `values`."""
        side, self._events, self._noise = self.side, values.events, rerun.noise
        self._execution_counts = Counter[str]()
        if rerun.noise:
            self._perturbation = Perturbation(rerun.noise, rerun.probe_index)
            self._closed_perturbation = Perturbation(rerun.noise._replace(is_open=False), rerun.probe_index)
            self._determined_names = self._analysis.find_determined_ops(side) if rerun.noise.is_open else set()
            self._constant_names = find_constant_ops(side) if rerun.noise.is_folded else set()
        hook = self._evaluate_site if self._needs_hook or rerun.noise else None
        return Evaluator(side.module, self._platform, not rerun.is_declared, hook, listeners)

    def run(self, arguments: Sequence[Value], rerun: Rerun, values: SideValues, listeners: list[Listener]) -> None:
        """Store in `values` what the side computes from `arguments`."""
        side, evaluator = self.side, self.create_evaluator(rerun, values, listeners)
        if rerun.is_declared:
            pairs = zip(arguments, side.boundary)
            arguments = [
                narrow_to_type(self._platform.device, x, y.op.dtype) if is_shaped(y.op.type) else x for x, y in pairs
            ]
        try:
            result = evaluator.run_region(side.body, arguments)
        except ProgramFault as error:
            values.fault = str(error)
        except (ValueError, IndexError):
            if side.module.is_static_unquantized:
                raise
            values.fault = "the dynamic sizes of its operands do not fit together"
        except MemoryError:
            raise CannotExecute("there was not enough memory to evaluate it") from None
        else:
            values.outputs = [result] if len(side.roots) == 1 else list(result)
            values.events.sort(key=lambda event: event[:2])

    def _evaluate_site(self, site: EvalContext, evaluate: Evaluate) -> Value:
        op = site.op
        if is_uninterpreted(op):
            if is_observable(op):
                self._record_event(site)
            return evaluate_uninterpreted(site)
        if has_trait(op, Trait.RANDOM):
            return evaluate(replace(site, attrs={**site.attrs, "stream": self._advance_stream(op.name)}))
        if op.type == TOKEN:
            return value if isinstance(value := evaluate(site), Token) else join_tokens(site)
        if op.name in self._declared_names and site.evaluator.is_float64:
            is_explicit = has_trait(op, Trait.ROUNDS)  # which a wide evaluator skips
            value = evaluate(
                replace(site, evaluator=Evaluator(self.side.module, self._platform)) if is_explicit else site
            )
            return narrow_to_type(site.evaluator.device, value, op.dtype).astype(op.dtype.float64_dtype)
        if op.name in self._destabilized_names:
            return Perturbation(Noise(), probe_index=1)(site, evaluate)
        if self._noise is None:
            return evaluate(site)
        perturbation = self._closed_perturbation if op.name in self._determined_names else self._perturbation
        perturbation.is_declared = self._noise.is_declared or op.name in self._constant_names
        return perturbation(site, evaluate)

    def _advance_stream(self, name: str) -> int:
        """Return the seed of the next execution of `name`. A draw that a region took out of its loop is the second."""
        stream, loop_depth = self._draws.get(name, (0, 0))
        self._execution_counts[name] += 1
        is_extracted = loop_depth > 0 and name in self.side.body.by_name
        return (self._execution_counts[name] - 1 + is_extracted * loop_depth) << 32 | stream

    def _record_event(self, site: EvalContext) -> None:
        names = site.op.operands
        arrays = [*flatten_value(tuple(site.values[name] for name in names))]
        dtypes = [x.dtype for name in names for x in iter_leaves(site.producers[name].type) if is_shaped(x)]
        callee, count = get_call_identity(site.op), join_tokens(site).clock.total()
        self._events.append(Event(callee, project_operands(site), site.op.name, arrays, dtypes, count))


def split_region(analysis: RegionAnalysis, platform: Platform) -> tuple[SideRunner | None, SideRunner, SideRunner]:
    """Return runners for what the sides share, and for the rest of each, which takes the shared roots last."""
    pair = analysis.pair
    sides, shared = [pair.before, pair.after], None
    if pair.shared:
        own = [[x for x in side.expressions if x not in pair.shared] for side in sides]
        read = [source for side, part in zip(sides, own) for x in part for source in side.get_inputs(x)]
        frontier = [x for x in dict.fromkeys([*read, *pair.before.roots, *pair.after.roots]) if x in pair.shared]
        shared_side = pair.before.replace_parts(pair.boundary, list(pair.shared), frontier)
        shared = SideRunner(shared_side, analysis, platform)
        sides = [side.select_part([*pair.boundary, *frontier], part) for side, part in zip(sides, own)]
    before, after = (SideRunner(side, analysis, platform) for side in sides)
    return shared, before, after


class FullEvaluator:
    """The method `full`: evaluates every element in float64. What the sides share is evaluated once."""

    def __init__(self, analysis: RegionAnalysis, platform: Platform) -> None:
        self.analysis, self.platform = analysis, platform
        self.shared, self.before, self.after = split_region(analysis, platform)

    def evaluate_region(self, inputs: RegionInputs, trial: Trial, max_iterations: int | None = None) -> RegionValues:
        return self.evaluate_arrays(inputs.generate_arrays(trial), max_iterations)

    def evaluate_arrays(
        self, arrays: Sequence[HostArray], max_iterations: int | None = None, watched: Collection[Expression] = ()
    ) -> RegionValues:
        """Evaluate both sides on the boundary values `arrays`, and capture the values of `watched` expressions."""
        return _FullValues(self, arrays, max_iterations or ITERATIONS.value, watched)


class _FullValues:
    omits_terms = False

    def __init__(
        self,
        evaluator: FullEvaluator,
        arrays: Sequence[HostArray],
        max_iterations: int,
        watched: Collection[Expression],
    ) -> None:
        self._evaluator, self._max_iterations, self.cost = evaluator, max_iterations, 0
        xp, boundary = evaluator.platform.device.xp, evaluator.analysis.pair.boundary
        self._arguments = [xp.asarray(x, value.op.dtype.float64_dtype) for x, value in zip(arrays, boundary)]
        self.before = self.after = shared = SideValues()
        if evaluator.shared:
            self.before = self.after = shared = self._run_side(evaluator.shared, Rerun(), watched)
            self._arguments += shared.outputs
        if not shared.fault:
            self.before = self.after = self._run_side(evaluator.before, Rerun(), watched)
            self.before.captured |= shared.captured
        if not self.before.fault:
            self.after = self._run_side(evaluator.after, Rerun(), watched)

    def _run_side(self, runner: SideRunner, rerun: Rerun, watched: Collection[Expression] = ()) -> SideValues:
        values, is_after = SideValues(), runner is self._evaluator.after
        limit: float = self._max_iterations
        if is_after or rerun.noise:
            limit = _LOOP_GROWTH * self.before.iteration_count + _SPARE_ITERATIONS
            limit = math.inf if is_after and self._evaluator.analysis.adds_loops else limit
        meter = _Meter(values, limit, is_after or bool(rerun.noise))
        listeners = [meter, rerun.listener, _Capture(runner.side, watched, values) if watched else None]
        with np.errstate(all="ignore"):
            runner.run(self._arguments, rerun, values, [listener for listener in listeners if listener])
        self.cost += runner.element_count + INSTRUCTION_COST * meter.instruction_count
        return values

    def rerun_side(self, is_before: bool, rerun: Rerun) -> SideValues:
        return self._run_side(self._evaluator.before if is_before else self._evaluator.after, rerun)

    def locate_difference(self, difference: Difference) -> Difference:
        return difference
