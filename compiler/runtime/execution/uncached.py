"""Executes a module as written, on real buffers and without the value cache, so that hooks see every instruction."""

from collections.abc import Sequence

import numpy as np

from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import MemRefType, Op
from passlens.compiler.ops.eval_context import Array, Value
from passlens.compiler.runtime.inputs.npz import HostArray
from passlens.compiler.runtime.interpreter.devices import Platform
from passlens.compiler.runtime.interpreter.evaluator import Evaluator

from .program import Program, execute_module, require_fits_in_memory
from .value_graph import Missing, Node, ValueGraph


class _ArgumentRecorder(ValueGraph):
    """Records the value that a `Program` binds to each parameter."""

    def __init__(self, platform: Platform, is_float64: bool) -> None:
        super().__init__(platform, is_float64)
        self.values: dict[Op, Value] = {}

    def add_input(self, op: Op, value: Value) -> Node:
        if isinstance(value, Missing):
            raise CannotExecute(value.reason)
        self.values[op] = self.platform.device.xp.array(value, order="C") if isinstance(op.type, MemRefType) else value
        return super().add_input(op, value)

    def add_narrow_input(self, op: Op, array: Array) -> Node:
        return self.add_input(op, array.astype(op.dtype.float64_dtype))


def run_uncached(evaluator: Evaluator, platform: Platform, inputs: Sequence[HostArray] | None) -> list[Value]:
    """Return each entry's value under `evaluator`. `inputs` default to those that `execute_module` generates."""
    module, arguments = evaluator.module, _ArgumentRecorder(platform, evaluator.is_float64)
    require_fits_in_memory(module, platform)
    Program(module, execute_module(module, Platform(platform.device)).inputs if inputs is None else inputs, arguments)
    try:
        with np.errstate(all="ignore"):
            return [
                evaluator.run_region(f.body, [arguments.values[param] for param in f.body.params])
                for f in module.entries
            ]
    except MemoryError:
        raise CannotExecute("there was not enough memory to run it") from None
