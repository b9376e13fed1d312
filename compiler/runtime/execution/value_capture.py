"""Recomputes the value of any instruction, including one inside a fusion, a loop or a callee."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from passlens.compiler.analysis.entry_signature import get_input_slots
from passlens.compiler.analysis.memory_effects import MemoryEffects
from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import VOID, MemRefType, Module, Op, Region
from passlens.compiler.ir.types import shapes_match
from passlens.compiler.ops import Trait, has_trait
from passlens.compiler.ops.eval_context import Device, EvalContext, Value
from passlens.compiler.runtime.inputs.npz import HostArray
from passlens.compiler.runtime.interpreter.devices import Platform
from passlens.compiler.runtime.interpreter.evaluator import Evaluator, Listener

from .uncached import run_uncached


class CapturedValue(NamedTuple):
    arrays: list[HostArray]
    """The value's arrays or, for an instruction without a result, the buffers that it wrote."""
    run_count: int
    """The number of times that the instruction ran."""
    parts: list[tuple[int, ...]]
    """Each array's position in the value's tuple."""


class _CaptureComplete(Exception):
    pass


def iter_arrays(value: Value, part: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Value]]:
    """Yield each array of `value` with its position in nested tuples, which starts with `part`."""
    if isinstance(value, tuple):
        for index, element in enumerate(value):
            yield from iter_arrays(element, (*part, index))
    elif hasattr(value, "dtype"):
        yield part, value


def _restore_shape(ctx: EvalContext, name: str) -> Value:
    """Return the buffer `name` in its source's shape, if it is a flattened view such as a kernel writes through."""
    buffer, view = ctx.values[name], ctx.producers[name]
    source = ctx.producers.get(view.operands[0]) if view.operands and has_trait(view, Trait.VIEW) else None
    is_flattened = buffer.ndim == 1 and source and isinstance(source.type, MemRefType)
    return (
        buffer.reshape(source.shape) if source and is_flattened and math.prod(source.shape) == buffer.size else buffer
    )


def _may_repeat_regions(op: Op) -> bool:
    return not has_trait(op, Trait.FUSION) and bool(op.regions or op.callees)


class _ValueRecorder(Listener):
    """Copies the value of instruction `name` in one iteration, and stops the evaluation once it cannot run again."""

    def __init__(self, device: Device, name: str, iteration: int) -> None:
        self._device, self._name, self._iteration = device, name, iteration
        self._repeating_depth = 0
        """The number of instructions now running that may run their regions again."""
        self.arrays: list[HostArray] = []
        self.parts: list[tuple[int, ...]] = []
        self.run_count = 0

    def _record_value(self, value: Value) -> None:
        if self.run_count <= self._iteration:
            leaves = dict(iter_arrays(value))
            self.parts, self.arrays = list(leaves), [np.array(self._device.to_host(x)) for x in leaves.values()]
        self.run_count += 1
        if not self._repeating_depth:
            raise _CaptureComplete

    def enter_region(self, region: Region, args: Sequence[Value]) -> None:
        for param, arg in zip(region.params, args):
            if param.name == self._name:
                self._record_value(arg)

    def enter_op(self, ctx: EvalContext) -> None:
        self._repeating_depth += _may_repeat_regions(ctx.op)

    def exit_op(self, ctx: EvalContext, value: Value) -> None:
        op = ctx.op
        self._repeating_depth -= _may_repeat_regions(op)
        if op.name == self._name and op.type == VOID:
            written = dict.fromkeys(MemoryEffects(ctx.evaluator.module).get_written_inputs(op))
            buffers = [name for name in written if isinstance(ctx.producers[name].type, MemRefType)]
            self._record_value(tuple(_restore_shape(ctx, name) for name in buffers))
        elif op.name == self._name:
            self._record_value(value)


def require_matching_inputs(module: Module, inputs: Sequence[HostArray]) -> None:
    """Raise CannotExecute unless the shapes of `inputs` are those of the parameters of `module`."""
    slots = get_input_slots(module.entries)
    if len(slots) != len(inputs) or not all(shapes_match(x.shape, slot.type.shape) for x, slot in zip(inputs, slots)):
        raise CannotExecute("this snapshot's parameters differ from the first snapshot's")


def capture_value(
    module: Module,
    name: str,
    platform: Platform,
    inputs: Sequence[HostArray],
    is_float64: bool = False,
    iteration: int = 0,
) -> CapturedValue:
    """Return the value of instruction `name` in its zero-based `iteration`, or in the last if there are fewer."""
    require_matching_inputs(module, inputs)
    recorder = _ValueRecorder(platform.device, name, iteration)
    try:
        run_uncached(Evaluator(module, platform, is_float64, listeners=[recorder]), platform, inputs)
    except _CaptureComplete:
        pass
    except CannotExecute:
        if not recorder.run_count:
            raise
    if not recorder.arrays:
        raise CannotExecute(f"{name} {'produces no array' if recorder.run_count else 'does not run on these inputs'}")
    return CapturedValue(recorder.arrays, recorder.run_count, recorder.parts)
