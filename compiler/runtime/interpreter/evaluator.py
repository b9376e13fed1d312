"""Evaluates instructions and regions by their definitions' rules."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from passlens.compiler.dialects.distributed.process_grid import get_declared_grid
from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import TOKEN, Module, Op, OpaqueType, Region, TupleType, Type
from passlens.compiler.ir.types import get_dtype, get_shape, is_future, iter_leaves
from passlens.compiler.limits import NESTING
from passlens.compiler.ops import DEFINITIONS, Trait, describe_unsupported, has_trait
from passlens.compiler.ops.eval_context import Array, EvalContext, Memory, Transcript, Value
from passlens.compiler.ops.numerics import round_to_type

from .devices import Platform
from .lock_step import LockStep
from .shape_refinement import evaluate_refined

LOOP_BUDGET = 5_000_000
"""The maximum number of instructions that one execution may evaluate in loops."""
_SCALAR_STRUCTURAL_KINDS = ("constant", "tuple", "get-tuple-element")


class _PlanEntry(NamedTuple):
    op: Op
    dead: tuple[str, ...]
    """The values whose last use is this instruction."""


def get_unsupported_reason(op: Op) -> str | None:
    """Return why `op` cannot be executed on any operands, or None if it can."""
    part = describe_unsupported(op)
    for type in iter_leaves(op.type):
        dtype = get_dtype(type)
        is_known = dtype.kind != "opaque" or dtype.quantization if dtype else type == TOKEN or is_future(type)
        is_known = is_known or (op.kind == "tensor.cast" and str(type).startswith("tensor<*x"))
        if op.kind == "parameter" and dtype and dtype.quantization:
            part = part or f"how to pass an array of '{dtype}'"
        elif not is_known:
            prefix = "" if op.kind == "parameter" else f"how to execute '{op.kind}' on "
            part = part or f"{prefix}the type '{dtype or type}'"
    if part is None and op.kind != "parameter" and DEFINITIONS[op.kind].evaluate is None:
        part = f"how to execute '{op.kind}'"
    return f"Passlens does not know {part} ({op.name})" if part else None


class Listener:
    """Observes an evaluation without changing its values. A method may raise to stop it."""

    def enter_region(self, region: Region, args: Sequence[Value]) -> None:
        """Called before `region` runs on `args`."""

    def enter_op(self, ctx: EvalContext) -> None:
        """Called before the instruction of `ctx` is evaluated."""

    def exit_op(self, ctx: EvalContext, value: Value) -> None:
        """Called once the instruction of `ctx` has produced `value`."""

    def enter_iteration(self, ctx: EvalContext) -> None:
        """Called before each iteration of the loop of `ctx`."""


type Evaluate = Callable[[EvalContext], Value]
type ValueHook = Callable[[EvalContext, Evaluate], Value]
"""Returns an instruction's value, given its context and the default evaluation, which accepts a modified context."""


def _apply_rule(ctx: EvalContext, evaluate: Evaluate) -> Value:
    return evaluate(ctx)


class Evaluator:
    """Values are arrays in their compute dtypes, or in float64 if `is_float64`. No rule mutates a tensor."""

    def __init__(
        self,
        module: Module,
        platform: Platform,
        is_float64: bool = False,
        hook: ValueHook | None = None,
        listeners: Sequence[Listener] = (),
    ) -> None:
        self.module, self.device, self.target, self.is_float64 = module, platform.device, platform.target, is_float64
        self.hook, self.listeners = hook, listeners
        self.transcript, self.memory = Transcript(), Memory()
        self.threads: Any = None
        self.process: Any = None
        self.lock_step = None if (grid := get_declared_grid(module)) == (1, 1) else LockStep(grid)
        """If set, values may have a leading device axis."""
        self._plans: dict[Region, list[_PlanEntry]] = {}
        self._vectorizable: dict[Region, bool] = {}
        self._instruction_count = self._depth = 0
        self._is_vectorized = False

    def fork_process(self, process: Any) -> "Evaluator":
        """Return an evaluator for `process`. It shares the listeners and the transcript, and has no hook."""
        forked = Evaluator(self.module, Platform(self.device, self.target), self.is_float64, listeners=self.listeners)
        forked.transcript, forked.process, forked._depth = self.transcript, process, self._depth
        forked.lock_step = None
        return forked

    def evaluate_op(self, op: Op, values: Mapping[str, Value], producers: Mapping[str, Op]) -> Value:
        """Return the value of the supported instruction `op`. The caller must suppress NumPy's warnings."""
        ctx = EvalContext(op, op.attrs, self.device.xp, self, values, producers)
        for listener in self.listeners:
            listener.enter_op(ctx)
        if self.lock_step:
            value = self.lock_step.evaluate_op(ctx, self.hook or _apply_rule, self._evaluate_rule)
        else:
            value = self.hook(ctx, self._evaluate_rule) if self.hook else self._evaluate_rule(ctx)
        for listener in self.listeners:
            listener.exit_op(ctx, value)
        return value

    def _evaluate_rule(self, ctx: EvalContext) -> Value:
        op, values = ctx.op, ctx.values
        definition = DEFINITIONS[op.kind]
        operands = [values[name] for name in op.operands]
        if self._is_vectorized and len(operands) == 1 and definition.has_trait(Trait.MOVES):
            if op.kind != "bitcast":
                return operands[0]
            definition = DEFINITIONS["bitcast-convert"]
        assert definition.evaluate is not None
        if (
            not self.module.is_static_unquantized
            and not self._is_vectorized
            and (refined := evaluate_refined(ctx, operands)) is not None
        ):
            return refined
        value = definition.evaluate(ctx, *operands)
        return value if definition.traits & Trait.EXACT else self.round_value(value, op.type)

    def round_value(self, value: Value, type: Type) -> Value:
        """Return `value` rounded to `type`, elementwise for a tuple."""
        if isinstance(type, TupleType):
            return tuple(map(self.round_value, value, type.elements))
        return value if isinstance(type, OpaqueType) else round_to_type(self.device, value, type.dtype, self.is_float64)

    def run_region(self, region: Region, args: Sequence[Value], ctx: EvalContext | None = None) -> Value:
        """Return the result of `region` on `args`. `ctx` supplies the values that it captures."""
        values = {param.name: arg for param, arg in zip(region.params, args)}
        producers = region.by_name
        if region.captures and ctx:
            values |= {name: ctx.values[name] for name in region.captures}
            producers = {**{name: ctx.producers[name] for name in region.captures}, **producers}
        if self._depth > NESTING.value:
            raise CannotExecute(NESTING.format_limit_error("the chain of calls"))
        for listener in self.listeners:
            listener.enter_region(region, args)
        self._depth += 1
        try:
            for op, dead in self._plans.get(region) or self._plan_region(region):
                values[op.name] = self.evaluate_op(op, values, producers)
                for name in dead:
                    del values[name]
        finally:
            self._depth -= 1
        self._instruction_count += len(region.ops) + 1
        results = tuple([values[name] for name in region.results])
        return results[0] if len(results) == 1 else results

    def _plan_region(self, region: Region) -> list[_PlanEntry]:
        needed, steps = set(region.results), []
        for op in reversed(region.ops):
            if reason := get_unsupported_reason(op):
                raise CannotExecute(reason)
            dead = tuple({op.name, *op.inputs} - needed)
            needed.update(dead)
            steps.append(_PlanEntry(op, dead))
        self._plans[region] = steps = steps[::-1]
        return steps

    def count_iteration(self, ctx: EvalContext) -> None:
        """Count one iteration of the loop of `ctx`, and raise CannotExecute beyond LOOP_BUDGET."""
        for listener in self.listeners:
            listener.enter_iteration(ctx)
        if self._instruction_count > LOOP_BUDGET:
            raise CannotExecute(f"{ctx.op.name} had not ended after {LOOP_BUDGET:,} instructions")

    def vectorize_region(self, region: Region, ctx: EvalContext) -> Callable[..., Value]:
        """Return a function that applies the scalar `region` to each element of its array arguments."""
        xp = self.device.xp

        def broadcast_value(value: Value, shape: tuple[int, ...]) -> Value:
            if isinstance(value, tuple):
                return tuple(broadcast_value(element, shape) for element in value)
            return value if value.shape == shape else xp.broadcast_to(value, shape)

        def run_vectorized(*arrays: Array) -> Value:
            outer, self._is_vectorized = self._is_vectorized, True
            try:
                return broadcast_value(self.run_region(region, arrays, ctx), arrays[0].shape if arrays else ())
            finally:
                self._is_vectorized = outer

        def run_per_element(*arrays: Array) -> Value:
            shape = arrays[0].shape if arrays else ()
            results = [xp.empty(shape, ctx.get_compute_dtype(type.dtype)) for type in iter_leaves(region.type)]  # type: ignore[union-attr]
            for index in np.ndindex(shape):
                self.count_iteration(ctx)
                value = self.run_region(region, [x[index] for x in arrays], ctx)
                for result, element in zip(results, value if isinstance(value, tuple) else (value,)):
                    result[index] = element
            return tuple(results) if isinstance(region.type, TupleType) else results[0]

        return run_vectorized if self._can_vectorize_region(region) else run_per_element

    def _can_vectorize_region(self, region: Region) -> bool:
        """Return whether `region` stays correct when each scalar is an array. Control flow does not."""
        if region not in self._vectorizable:
            self._vectorizable[region] = False
            self._vectorizable[region] = all(map(self._can_vectorize_op, region.ops))
        return self._vectorizable[region]

    def _can_vectorize_op(self, op: Op) -> bool:
        if any(get_shape(type) for type in iter_leaves(op.type)):
            return False
        if has_trait(op, Trait.INLINE):
            return self._can_vectorize_region(
                op.regions[0] if op.regions else self.module.functions[op.attrs["callee"]].body
            )
        is_identity = has_trait(op, Trait.MOVES) and len(op.operands) == 1
        return is_identity or has_trait(op, Trait.ELEMENTWISE) or op.kind in _SCALAR_STRUCTURAL_KINDS
