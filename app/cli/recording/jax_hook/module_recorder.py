"""Chooses and saves the executions of one compiled module."""

import functools
import importlib
import itertools
import math
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from .array_files import ArrayWriter, copy_to_host, is_token


def is_host_array(array: Any) -> bool:
    """Return whether NumPy can read the JAX `array` in place."""
    is_native = isinstance(array.dtype, np.dtype) and array.dtype.isbuiltin == 1
    devices = array.sharding.device_set
    return is_native and len(devices) == 1 and next(iter(devices)).platform == "cpu"


def are_finite_on_host(arrays: Iterable[Any]) -> bool:
    """Return whether all elements of the JAX `arrays`, which NumPy can read in place, are finite."""
    # One pass, with no temporary array. Only an overflow or a non-finite element needs the exact test.
    return all(math.isfinite(abs(np.vdot(x, x))) or np.isfinite(x).all() for x in map(np.asarray, arrays))


@functools.cache
def get_device_functions() -> SimpleNamespace:
    """Return the functions that the hook itself runs on a device. XLA does not dump them."""
    jax, jnp = importlib.import_module("jax"), importlib.import_module("jax.numpy")
    jit = functools.partial(jax.jit, compiler_options={"xla_dump_hlo_module_re": "^$"})
    return SimpleNamespace(
        are_finite=jit(lambda arrays: jnp.stack([jnp.isfinite(x).all() for x in arrays]).all()),
        copy_arrays=jit(lambda arrays: [jnp.copy(x) for x in arrays]),
    )


class ModuleRecorder:
    """Saves execution 0 of a compiled module, the latest whose index is a power of two, and the first in which an
    output stops being finite. It saves none after that one.
    """

    def __init__(self, name: str, path_prefix: Path, fingerprint: bytes | None, writer: ArrayWriter) -> None:
        self._name, self._path_prefix, self.fingerprint, self._writer = name, path_prefix, fingerprint, writer
        self.execution_indices = itertools.count()
        self.is_active = True
        self.non_finite_index = 0
        """The execution that ended the watch, or 0."""
        self.donated_parameters: Sequence[int] = ()
        self.propagating_parameters: Sequence[set[int]] = ()
        self.kept_positions: Sequence[int] = ()
        """The position of each parameter among the arguments of the call."""
        self.host_outputs: list[int] = []
        self.device_outputs: list[int] = []
        """With `host_outputs`, the floating-point outputs that were finite in execution 0."""
        self.get_replay_executor: Callable[[], Any] = lambda: None
        """Returns JAX's executor, if running it again gives the same outputs and has no other effect."""
        self.output_indices_by_id: dict[int, int] = {}
        """The outputs of the latest examined execution."""
        self.replayed_index = 0
        """The latest execution whose outputs were deleted before they were examined."""
        self._sampled_index = 0

    def save_first_inputs(self, executor: Any, kept_arguments: Sequence[Any]) -> None:
        """Save the inputs of execution 0. This comes before the call, which may crash."""
        self._transfer_arguments = executor.in_handler
        self.kept_positions = sorted(executor.kept_var_idx)
        # A GPU's atomic additions are not deterministic.
        if executor.backend.platform == "cpu" and not executor.has_host_callbacks:
            self.get_replay_executor = weakref.ref(executor)
        self._save_inputs(0, kept_arguments)

    def save_first_outputs(self, outputs: Sequence[Any]) -> None:
        """Save the `outputs` of execution 0, and choose those to watch. An infinity in them may be a mask."""
        self._writer.write(self._get_path(0, "outputs"), outputs)
        jax = importlib.import_module("jax")
        for index, output in enumerate(outputs):
            if jax.dtypes.issubdtype(output.dtype, np.inexact):
                with jax.transfer_guard("allow"):
                    values = copy_to_host(output, False).view(output.dtype)
                if np.isfinite(values).all():
                    (self.host_outputs if is_host_array(output) else self.device_outputs).append(index)
                elif np.isnan(values).any():
                    self.is_active = False

    def save_execution(self, index: int, arguments: Sequence[Any], outputs: Sequence[Any], is_finite: bool) -> None:
        """Save execution `index` instead of the one saved last. Unless `is_finite`, stop watching."""
        if not is_finite:
            self.is_active, self.non_finite_index = False, index
        for role in ("inputs", "outputs") if self._sampled_index else ():
            self._writer.remove_file(self._get_path(self._sampled_index, role))
        self._sampled_index = index
        self._save_inputs(index, arguments)
        self._writer.write(self._get_path(index, "outputs"), outputs)

    def _save_inputs(self, index: int, kept_arguments: Sequence[Any]) -> None:
        with importlib.import_module("jax").transfer_guard("allow"):
            buffers = self._transfer_arguments(list(kept_arguments))
        inputs = [buffer for value, buffer in zip(kept_arguments, buffers) if not is_token(value)]
        self._writer.write(self._get_path(index, "inputs"), inputs, require_equal_replicas=True)

    def _get_path(self, index: int, role: str) -> Path:
        return Path(f"{self._path_prefix}.execution_{index}.{role}.npz")

    def stop_capturing(self, error: Exception) -> None:
        self.is_active = False
        print(f"passlens: stopped capturing the arrays of {self._name}: {error}", file=sys.stderr)

    @contextmanager
    def report_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.stop_capturing(error)
