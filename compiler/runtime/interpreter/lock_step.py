"""Evaluates a multi-device module one instruction at a time, for all devices.

An array that differs between devices has a leading device axis. Any other is computed once.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from passlens.compiler.dialects.distributed.device_axis import gives_uniform_result, has_collective
from passlens.compiler.dialects.distributed.device_groups import Grid
from passlens.compiler.dialects.distributed.process_grid import Process, ProcessGrid
from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import Op, Region, TensorType, TupleType, Type
from passlens.compiler.ops import DEFINITIONS, Trait
from passlens.compiler.ops.eval_context import Array, EvalContext, Value

type _Evaluate = Callable[[EvalContext], Value]
_PASSES_VALUES_ON = Trait.PACKS | Trait.UNPACKS | Trait.IDENTITY | Trait.INLINE | Trait.FORWARDS | Trait.DEVICE_AXIS


class _PathsDiffer(Exception):
    """The devices take different branches, or leave a loop in different iterations."""


class _UniformContext(EvalContext):
    """Lets a control-flow rule run once for all devices."""

    def to_python(self, array: Array) -> Any:
        value = EvalContext.to_python(self, array)
        if isinstance(value, list) and any(other != value[0] for other in value):
            raise _PathsDiffer
        return value[0] if isinstance(value, list) else value


def _has_device_axis(value: Value, type: Type) -> bool:
    if isinstance(type, TupleType):
        return any(map(_has_device_axis, value, type.elements))
    return isinstance(type, TensorType) and value.ndim > type.rank


def _select_device(value: Value, type: Type, device: int) -> Value:
    if isinstance(type, TupleType):
        return tuple(_select_device(x, element, device) for x, element in zip(value, type.elements))
    return value[device, ...] if _has_device_axis(value, type) else value


def _stack_values(xp: Any, values: Sequence[Value], op: Op) -> Value:
    if isinstance(values[0], tuple):
        return tuple(_stack_values(xp, column, op) for column in zip(*values))
    if any(x.shape != values[0].shape for x in values):
        raise CannotExecute(f"the dynamic size of {op.name} differs between devices")
    return values[0] if all(x is values[0] for x in values) else xp.stack(values)


class _DeviceScope(Mapping[str, Value]):
    """The values of `ctx` on one device."""

    def __init__(self, ctx: EvalContext, device: int) -> None:
        self._ctx, self._device = ctx, device

    def __getitem__(self, name: str) -> Value:
        return _select_device(self._ctx.values[name], self._ctx.producers[name].type, self._device)

    def __iter__(self) -> Iterator[str]:
        return iter(self._ctx.values)

    def __len__(self) -> int:
        return len(self._ctx.values)


class _ArrivedGrid(ProcessGrid):
    """A grid in which every process has reached the collective, with `operands`."""

    def __init__(self, grid: Grid, operands: Sequence[Sequence[Value]]) -> None:
        self.replicas, self.partitions = grid
        self._operands = operands

    def exchange_values(self, index: int, group: Sequence[int], ctx: EvalContext, value: Value) -> list[Value]:
        return [self._operands[member] for member in group]


class LockStep:
    """Applies an evaluator's rules on each device of `grid`."""

    def __init__(self, grid: Grid) -> None:
        self._grid, self._devices = grid, range(math.prod(grid))
        self._is_on_one_device = False
        self._with_collective: dict[Region, bool] = {}

    def evaluate_op(
        self, ctx: EvalContext, evaluate_hook: Callable[[EvalContext, _Evaluate], Value], rule: _Evaluate
    ) -> Value:
        """Return the value of the instruction of `ctx` on all devices. `evaluate_hook` wraps the evaluation `rule`."""
        if self._is_on_one_device:
            return evaluate_hook(ctx, rule)
        op, definition = ctx.op, DEFINITIONS[ctx.op.kind]
        if definition.loop or definition.branch:
            try:
                return evaluate_hook(
                    _UniformContext(op, ctx.attrs, ctx.xp, ctx.evaluator, ctx.values, ctx.producers), rule
                )
            except _PathsDiffer:
                pass
        elif definition.traits & _PASSES_VALUES_ON:
            return evaluate_hook(ctx, rule)
        self._is_on_one_device = True
        try:
            if has_collective(op, ctx.evaluator.module, self._with_collective):
                if definition.has_trait(Trait.HOST_TRANSFER):
                    raise CannotExecute(f"Passlens does not simulate transfers between devices ({op.name})")
                if definition.has_trait(Trait.COLLECTIVE):
                    return evaluate_hook(ctx, lambda site: self._evaluate_collective(site, rule))
                return self._evaluate_concurrently(ctx)
            if not any(_has_device_axis(ctx.values[name], ctx.producers[name].type) for name in op.inputs):
                return evaluate_hook(ctx, rule)
            values = [evaluate_hook(replace(ctx, values=_DeviceScope(ctx, n)), rule) for n in self._devices]
            return _stack_values(ctx.xp, values, op)
        finally:
            self._is_on_one_device = False

    def _evaluate_collective(self, ctx: EvalContext, rule: _Evaluate) -> Value:
        scopes, values = [_DeviceScope(ctx, device) for device in self._devices], []
        grid = _ArrivedGrid(self._grid, [[scope[name] for name in ctx.op.operands] for scope in scopes])
        try:
            for device in self._devices[: 1 if gives_uniform_result(ctx.op, self._grid) else None]:
                ctx.evaluator.process = Process(grid, device)
                values.append(rule(replace(ctx, values=scopes[device])))
        finally:
            ctx.evaluator.process = None
        return _stack_values(ctx.xp, values, ctx.op)

    def _evaluate_concurrently(self, ctx: EvalContext) -> Value:
        """Run a loop or a branch that contains collectives as one process for each device."""
        op = ctx.op
        params = tuple(replace(ctx.producers[name], name=name) for name in dict.fromkeys(op.inputs))
        body, scopes = Region(params, (op,), (op.name,), (op.type,)), (_DeviceScope(ctx, n) for n in self._devices)
        arguments = [[scope[param.name] for param in params] for scope in scopes]
        return _stack_values(ctx.xp, ProcessGrid(*self._grid).run(ctx, [body] * len(arguments), arguments), op)
