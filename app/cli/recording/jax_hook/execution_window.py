"""Examines consecutive executions of one module together, so that most cost no copy, no read and no wait.

A training loop passes outputs back as arguments. Where a non-finite argument always makes that same output non-finite,
the last execution of a window shows whether any was. Only then are the earlier ones replayed, from the window's first
arguments, to find the first.
"""

import importlib
import inspect
import math
import time
from collections.abc import Collection, Iterator, Sequence
from operator import is_
from typing import Any

import numpy as np

from .array_files import copy_to_host
from .module_recorder import ModuleRecorder, are_finite_on_host, get_device_functions

_MAX_LENGTH = 256
_MAX_SECONDS = 0.5
_MAX_RETAINED_BYTES = 32 << 20
_EXECUTIONS_PER_REPLAY = 8
"""A window grows by one for this many executions since the last replay, which bounds the cost of replays."""


def _have_equal_bits(a: Any, b: Any) -> bool:
    return copy_to_host(a, False).tobytes() == copy_to_host(b, False).tobytes()


def _count_bytes(value: Any) -> int:
    return int(getattr(getattr(value, "_base_array", value), "nbytes", 0))


class ExecutionWindow:
    """Executions of `module` that have been dispatched but not yet examined."""

    def __init__(
        self,
        module: ModuleRecorder,
        index: int,
        arguments: Sequence[Any],
        outputs: Sequence[Any],
        argument_ids: Sequence[int],
    ) -> None:
        """Start with execution `index`. The call and the program must not be able to change its `arguments`.

        `argument_ids` identify the arguments as they were passed. Without them, no later execution joins.
        """
        self.module, self.first_index, self._first_arguments = module, index, arguments
        self.deadline = time.monotonic() + _MAX_SECONDS
        # An execution whose index is a power of two is saved, so it has a window of its own.
        length = min(_MAX_LENGTH, (index - module.replayed_index) // _EXECUTIONS_PER_REPLAY)
        length = min(length, (1 << index.bit_length()) - index) if argument_ids and index & (index - 1) else 1
        self._executor = module.get_replay_executor() if length > 1 else None
        sources = enumerate(map(module.output_indices_by_id.get, argument_ids)) if self._executor else ()
        self._links = links = {parameter: output for parameter, output in sources if output is not None}
        """For each parameter that is expected to be an output of the previous execution, the index of that output."""
        self._linked_positions = [module.kept_positions[parameter] for parameter in links]
        self._other_parameters = [i for i in range(len(arguments)) if i not in links] if self._executor else []
        self.other_positions = [module.kept_positions[parameter] for parameter in self._other_parameters]
        persistent = {i for parameter, i in links.items() if parameter in module.propagating_parameters[i]}
        donated = {links.get(parameter) for parameter in module.donated_parameters}
        transient = [i for i in module.host_outputs if i not in persistent]
        self._donated_outputs = [i for i in transient if i in donated]
        self._retained_outputs = [i for i in transient if i not in donated]
        self._flagged_outputs = [i for i in module.device_outputs if i not in persistent]
        retained = [arguments[i] for i in self._other_parameters] + [outputs[i] for i in self._retained_outputs]
        byte_count = sum(map(_count_bytes, retained)) if self._executor else math.inf
        self.remaining_count = min(length, int(_MAX_RETAINED_BYTES / (byte_count + 1)))
        self._executions: list[tuple[int, Sequence[Any], Sequence[Any], Any]] = []
        """Of each execution: its index, its other arguments, its retained outputs and its device flag."""
        self.append_execution(index, (), outputs)

    def is_continued_by(self, call_arguments: Sequence[Any]) -> bool:
        """Return whether a call with these flattened arguments may join. Such a call may donate the latest outputs."""
        if self.remaining_count <= 0 or time.monotonic() > self.deadline:
            return False
        get_output, linked = self.outputs.__getitem__, map(call_arguments.__getitem__, self._linked_positions)
        return all(map(is_, linked, map(get_output, self._links.values()))) and (
            not self._donated_outputs or are_finite_on_host(map(get_output, self._donated_outputs))
        )

    def append_execution(self, index: int, other_arguments: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Add execution `index`, whose arguments at `other_positions` are `other_arguments`."""
        flagged = self._flagged_outputs
        flag = get_device_functions().are_finite([outputs[i] for i in flagged]) if flagged else True
        self._executions.append((index, other_arguments, [outputs[i] for i in self._retained_outputs], flag))
        self.outputs: Sequence[Any] = outputs
        self.remaining_count -= 1

    def has_ended(self) -> bool:
        """Return whether the last execution can be examined without waiting."""
        return all(x.is_deleted() or x.is_ready() for x in self.outputs[:1])

    def _are_finite(self, outputs: Sequence[Any], checked: Collection[int] = ()) -> bool:
        """Return whether the watched `outputs` of one execution are finite, except those at the indices `checked`."""
        on_device = [outputs[i] for i in self.module.device_outputs if i not in checked]
        return are_finite_on_host(outputs[i] for i in self.module.host_outputs if i not in checked) and (
            not on_device or bool(get_device_functions().are_finite(on_device))
        )

    def _are_all_finite(self) -> bool:
        _, _, retained, flags = zip(*self._executions)
        for series in zip(*retained):
            # Joining scalars through the buffer protocol costs a fifth of converting each.
            if not are_finite_on_host(series if series[0].ndim else [np.frombuffer(b"".join(series), series[0].dtype)]):
                return False
        return all(flags) and self._are_finite(self.outputs, {*self._retained_outputs, *self._flagged_outputs})

    def _run_again(self, arguments: Sequence[Any]) -> list[Any]:
        """Return the outputs of the module on `arguments`, which stay valid."""
        by_position = dict(zip(self.module.kept_positions, arguments))
        for position in (self.module.kept_positions[parameter] for parameter in self.module.donated_parameters):
            if isinstance(by_position[position], importlib.import_module("jax").Array):
                (by_position[position],) = get_device_functions().copy_arrays([by_position[position]])
        execute = inspect.unwrap(type(self._executor).__call__)
        results = execute(self._executor, *map(by_position.get, range(max(by_position, default=-1) + 1)))
        return [getattr(result, "_base_array", result) for result in results]

    def _replay_executions(self) -> Iterator[tuple[int, Sequence[Any], Sequence[Any]]]:
        """Yield the index, the arguments and the outputs of each execution."""
        arguments, outputs = self._first_arguments, list[Any]()
        for number, (index, other_arguments, retained, _) in enumerate(self._executions):
            if number:
                by_parameter = {parameter: outputs[i] for parameter, i in self._links.items()}
                by_parameter.update(zip(self._other_parameters, other_arguments))
                arguments = [by_parameter[parameter] for parameter in range(len(arguments))]
            outputs = self._run_again(arguments)
            is_last = number == len(self._executions) - 1
            real_outputs = enumerate(self.outputs) if is_last else zip(self._retained_outputs, retained)
            if not all(real.is_deleted() or _have_equal_bits(outputs[i], real) for i, real in real_outputs):
                raise ValueError(f"execution {index} gave other outputs when it was replayed")
            yield index, arguments, outputs

    def examine_executions(self) -> Sequence[Any]:
        """Wait for the executions, and save any that is to be kept. Return the last outputs, or their replay."""
        module, outputs, index = self.module, self.outputs, self.first_index
        module.output_indices_by_id = dict(zip(map(id, outputs), range(len(outputs))))
        try:
            is_finite = self._are_all_finite()
        except Exception:
            # Another module has donated an output, or the program has deleted it.
            if not self._executor:
                raise
            is_finite, module.replayed_index = False, self._executions[-1][0]
        else:
            if len(self._executions) == 1:
                if not is_finite or (module.is_active and not index & (index - 1)):
                    module.save_execution(index, self._first_arguments, outputs, is_finite)
                return outputs
        for index, arguments, outputs in () if is_finite else self._replay_executions():
            if (module.is_active or index < module.non_finite_index) and not self._are_finite(outputs):
                module.save_execution(index, arguments, outputs, False)
        return outputs

    def has_deleted_array(self) -> bool:
        """Return whether an array that this window holds is no longer valid."""
        others = (x for _, arguments, retained, _ in self._executions for x in (*arguments, *retained))
        return any(getattr(x, "is_deleted", bool)() for x in (*self._first_arguments, *self.outputs, *others))
