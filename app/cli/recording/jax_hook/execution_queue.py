"""Holds one thread's unexamined executions. A host callback must not wait for the execution that runs it."""

import importlib
import time
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .execution_window import ExecutionWindow
from .module_recorder import ModuleRecorder, get_device_functions, is_host_array


class ExecutionQueue:
    """The open window of each module, oldest first."""

    def __init__(self) -> None:
        self._jax = importlib.import_module("jax")
        self._windows: dict[ModuleRecorder, ExecutionWindow] = {}
        self._windows_by_key: dict[Hashable, ExecutionWindow] = {}
        self._buffers: dict[int, NDArray[Any]] = {}

    def prepare_call(
        self, key: Hashable, arguments: Sequence[Any], donated_positions: Collection[int]
    ) -> tuple[list[Any], ExecutionWindow | None]:
        """Return `arguments`, with copies of those that may change, and the window that the call is expected to join.

        Calls of one module share a `key`. Arguments that the window can replay are not copied.
        """
        window = self._windows_by_key.get(key)
        if window is not None and not window.is_continued_by(arguments):
            window = None
        if donated_positions and len(self._windows) > (window is not None):
            # The call may delete arrays that other windows hold.
            self.examine_windows(window)
        preserved, on_device = list(arguments), []
        for position in window.other_positions if window else range(len(arguments)):
            if type(array := arguments[position]) is np.ndarray:
                preserved[position] = array.copy()
            elif position in donated_positions and isinstance(array, self._jax.Array) and not array.is_deleted():
                if not is_host_array(array):
                    on_device.append(position)
                else:
                    preserved[position] = np.array(array) if window else self._copy_into_buffer(position, array)
        if on_device:
            for position, copy in zip(on_device, get_device_functions().copy_arrays([arguments[i] for i in on_device])):
                preserved[position] = copy
        return preserved, window

    def _copy_into_buffer(self, position: int, array: Any) -> NDArray[Any]:
        """Return a copy of `array`. It reuses the last window's memory, since page faults cost more than copying."""
        buffer, values = self._buffers.get(position), np.asarray(array)
        if buffer is None or buffer.shape != values.shape or buffer.dtype != values.dtype:
            buffer = self._buffers[position] = np.empty_like(values)
        np.copyto(buffer, values)
        return buffer

    def restore_arguments(self, window: ExecutionWindow, arguments: Sequence[Any]) -> list[Any]:
        """Return the `arguments` of a call that was expected to join `window`, with those that it donated replayed."""
        replayed = dict(zip(map(id, window.outputs), self._examine_window(window)))
        return [replayed.get(id(x), x) for x in arguments]

    def open_window(
        self,
        module: ModuleRecorder,
        index: int,
        arguments: Sequence[Any],
        outputs: Sequence[Any],
        key: Hashable = None,
        argument_ids: Sequence[int] = (),
    ) -> None:
        """Start a window with execution `index` of `module`. Later calls with `key` may join it.

        The device has this execution to run, so the module's previous window and all completed ones are examined now.
        """
        now = time.monotonic()
        for window in list(self._windows.values()):
            is_complete = window.remaining_count <= 0 or now > window.deadline
            if window.module is module or (is_complete and window.has_ended()):
                self._examine_window(window)
        if module.is_active:
            window = self._windows[module] = ExecutionWindow(module, index, arguments, outputs, argument_ids)
            if window.remaining_count > 0:
                self._windows_by_key[key] = window

    def _examine_window(self, window: ExecutionWindow) -> Sequence[Any]:
        """Close `window`, and return the outputs of its last execution."""
        module = window.module
        self._windows.pop(module, None)
        self._windows_by_key = {key: x for key, x in self._windows_by_key.items() if x is not window}
        # Another thread may have found a later execution that is not finite.
        if module.is_active or window.first_index < module.non_finite_index:
            try:
                with self._jax.transfer_guard("allow"):
                    return window.examine_executions()
            except Exception as error:
                # The program may delete an array, which costs only this window.
                if not window.has_deleted_array():
                    module.stop_capturing(error)
        return window.outputs

    def examine_windows(self, excluded: ExecutionWindow | None = None) -> None:
        """Examine and close every window but `excluded`."""
        for window in list(self._windows.values()):
            if window is not excluded:
                self._examine_window(window)

    def discard_windows(self) -> None:
        self._windows.clear()
        self._windows_by_key.clear()
