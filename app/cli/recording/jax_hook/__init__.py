"""Saves the inputs and outputs of JAX's executions beside the dump files of their modules.

It runs in the recorded program, on Python 3.10 and later, and imports nothing from Passlens. It wraps private JAX
functions, so a failure here is reported on stderr and never reaches the program.

JAX's C++ dispatch stays on. A wrapper around each jitted function keeps the arguments, and the pytree of each
executable's outputs reports them when it is unflattened.
"""

import atexit
import functools
import importlib
import json
import os
import re
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from .array_files import ArrayWriter, is_token
from .execution_queue import ExecutionQueue
from .execution_window import ExecutionWindow
from .module_analysis import find_propagating_parameters, list_donated_parameters
from .module_recorder import ModuleRecorder

TRACEBACK_LIMIT = 60
"""The stack frames to keep for an instruction. JAX's default often ends inside a library, before the user's line."""
_CallKey = tuple[str | None, int]
"""A function's name and its number of flattened arguments, which calls of one executable share."""
_FIRST_SNAPSHOT = re.compile(r"(?:\d+\.)?(module_(\d+))\.(?:(.*)\.)?before_optimizations\.txt")


def _normalize_name(module_name: str) -> str:
    """Return `module_name` without the characters that XLA replaces in file names."""
    return re.sub(r"[^A-Za-z0-9]", "", module_name)


def _list_modules(directory: str, normalized_name: str) -> dict[int, str]:
    """Map the id of each module in `directory` with that name to its file name prefix, such as `module_0003`."""
    file_names = os.listdir(directory) if os.path.isdir(directory) else []
    matches = (_FIRST_SNAPSHOT.fullmatch(name) for name in file_names if name.endswith("before_optimizations.txt"))
    # XLA omits a module name that would make the file name too long.
    names = {normalized_name, ""} if len(normalized_name) > 100 else {normalized_name}
    return {int(match[2]): match[1] for match in matches if match and _normalize_name(match[3] or "") in names}


def _get_ref_buffer(value: Any) -> Any:
    """Return the array that `value` holds if it is a `jax.Ref`, or else `value`."""
    return getattr(getattr(value, "_refs", value), "_buf", value) if not is_token(value) else value


def _list_outputs(executor: Any, kept_arguments: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    """Return the module's output arrays: `results`, with updated `jax.Ref` arguments inserted and PRNG keys as data."""
    if executor.mut:
        remaining = iter(results)
        results = [
            next(remaining) if index is None else _get_ref_buffer(kept_arguments[index])
            for index in executor.mut.out_mut
        ]
    return [getattr(result, "_base_array", result) for result in results if not is_token(result)]


@functools.cache
def _save_environment(dump_directory: str, platform: str) -> None:
    """Describe this Python for compiling again. The file is outside the dump, since it names a program to run."""
    environment = {
        # A tool such as uv deletes its temporary environment on exit, but not the interpreter or the packages.
        "executables": [sys.executable, os.path.realpath(sys.executable)],
        "import_paths": [os.path.abspath(path) for path in sys.path],
        "platform": platform,
        "xla_flags": os.environ.get("XLA_FLAGS", ""),
    }
    hook_directory = Path(__file__).parents[1]
    (hook_directory / f"{Path(dump_directory).name}.json").write_text(json.dumps(environment))


class _OutputNode(NamedTuple):
    """A pytree node that passes its leaves to `on_outputs` when it is unflattened, and becomes the result."""

    leaves: Sequence[Any]
    on_outputs: Callable[[Sequence[Any]], Any]


class _ThreadState(threading.local):
    def __init__(self, queues: list[ExecutionQueue]) -> None:
        self.queue = ExecutionQueue()
        queues.append(self.queue)
        self.call: tuple[_CallKey, Sequence[Any], Sequence[Any], ExecutionWindow | None] | None = None
        """The innermost jitted call: its key, its arguments as passed and as preserved, and its window."""


class Recorder:
    """Pairs each executable with the dump files that appear, under its module's name, while it compiles."""

    def __init__(self, get_dump_directory: Callable[[], str], max_array_bytes: int) -> None:
        self._get_dump_directory, self._writer = get_dump_directory, ArrayWriter(max_array_bytes)
        self.on_compile: Callable[[str, str], None] = lambda directory, platform: None
        self._compile_locks: dict[str, threading.RLock] = {}
        # Executables support neither weak references nor attributes, and a strong reference would leak them.
        self._modules_by_executable_id: dict[int, ModuleRecorder] = {}
        self._jax = importlib.import_module("jax")
        self.queues: list[ExecutionQueue] = []
        self._thread = _ThreadState(self.queues)
        self._donated_positions: dict[_CallKey, frozenset[int]] = {}

    def examine_all_threads(self) -> None:
        """Examine every execution that is still queued."""
        for queue in self.queues:
            queue.examine_windows()

    def discard_all_threads(self) -> None:
        """Forget every execution that is still queued."""
        for queue in self.queues:
            queue.discard_windows()

    def _find_active_module(self, executable: Any) -> ModuleRecorder | None:
        module = self._modules_by_executable_id.get(id(executable))
        # A deserialized executable can reuse the id of a freed one.
        return module if module and module.is_active and executable.fingerprint == module.fingerprint else None

    def wrap_compile(self, compile_module: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(compile_module)
        def compile_and_pair(backend: Any, computation: Any, *arguments: Any, **options: Any) -> Any:
            name = computation.operation.attributes["sym_name"].value
            directory, normalized_name = self._get_dump_directory(), _normalize_name(name)
            with self._compile_locks.setdefault(normalized_name, threading.RLock()):
                earlier_modules = _list_modules(directory, normalized_name)
                executable = compile_module(backend, computation, *arguments, **options)
                modules = _list_modules(directory, normalized_name)
            self._modules_by_executable_id.pop(id(executable), None)
            # Modules that the compiler derives from this one, as for autotuning, have higher ids.
            if new_ids := modules.keys() - earlier_modules.keys():
                path_prefix = Path(directory, modules[min(new_ids)])
                module = ModuleRecorder(name, path_prefix, getattr(executable, "fingerprint", None), self._writer)
                with module.report_failure():
                    module.donated_parameters = list_donated_parameters(computation)
                    module.propagating_parameters = find_propagating_parameters(computation)
                    self.on_compile(directory, backend.platform)
                self._modules_by_executable_id[id(executable)] = module
            return executable

        return compile_and_pair

    def wrap_execute(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap the execution of JAX's Python dispatch, which takes a module's first call and those with effects."""

        @functools.wraps(call)
        def execute_and_capture(executor: Any, *arguments: Any) -> Any:
            if not (module := self._find_active_module(getattr(executor, "xla_executable", None))):
                return call(executor, *arguments)
            index, kept_arguments, preserved = next(module.execution_indices), [], list[Any]()
            with module.report_failure():
                kept_arguments = [x for position, x in enumerate(arguments) if position in executor.kept_var_idx]
                kept_arguments += executor.mut.in_mut if executor.mut else []
                # Tokens of ordered effects are the first parameters, and a `jax.Ref` is donated and then rebound.
                donated = [position - len(executor.ordered_effects) for position in module.donated_parameters]
                arrays = [_get_ref_buffer(x) for x in kept_arguments] if executor.mut else kept_arguments
                preserved, _ = self._thread.queue.prepare_call(None, arrays, {x for x in donated if x >= 0})
                if index == 0:
                    module.save_first_inputs(executor, kept_arguments)
            results = call(executor, *arguments)
            if module.is_active:
                with module.report_failure():
                    outputs = _list_outputs(executor, kept_arguments, results)
                    if index == 0:
                        module.save_first_outputs(outputs)
                    else:
                        self._thread.queue.open_window(module, index, preserved, outputs)
            return results

        return execute_and_capture

    def wrap_jitted_call(self, call: Callable[..., Any], is_untraced: Callable[[], bool]) -> Callable[..., Any]:
        """Wrap the call of every jitted function, so that its flattened arguments outlive the call."""
        thread, flatten_tree = self._thread, self._jax.tree_util.default_registry.flatten

        @functools.wraps(call)
        def call_and_keep_arguments(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            outer_call = thread.call
            try:
                leaves = preserved = flatten_tree(drop_static_arguments(function, args, kwargs))[0]
                key, window = (getattr(function, "__name__", None), len(leaves)), None
                if (donated := self._donated_positions.get(key)) is not None and (not donated or is_untraced()):
                    preserved, window = thread.queue.prepare_call(key, leaves, donated)
                thread.call = key, leaves, preserved, window
            except Exception:
                # JAX reports invalid arguments itself.
                thread.call = None
            try:
                return call(function, *args, **kwargs)
            finally:
                thread.call = outer_call

        return call_and_keep_arguments

    def wrap_fast_path(self, create_data: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap the constructor of the C++ dispatch's cache entry. A result of None keeps the Python dispatch."""

        def create_watched_data(executable: Any, out_tree: Any, *fields: Any) -> Any:
            data = create_data(executable, out_tree, *fields)
            if not (module := self._find_active_module(executable)):
                return data
            # Before Python 3.12, calls bypass the wrapper that sets the key.
            if self._thread.call is None or (key := self._thread.call[0])[1] != len(data.kept_var_bitvec):
                return None
            donated = (module.kept_positions[index] for index in module.donated_parameters)
            self._donated_positions[key] = self._donated_positions.get(key, frozenset()).union(donated)
            node = _OutputNode([0] * out_tree.num_leaves, functools.partial(self._capture_outputs, module, out_tree))
            return create_data(executable, self._jax.tree_util.tree_structure(node), *fields)

        return create_watched_data

    def _capture_outputs(self, module: ModuleRecorder, out_tree: Any, outputs: Sequence[Any]) -> Any:
        """Queue the execution that the C++ dispatch has just started, and return its result."""
        index, call = next(module.execution_indices), self._thread.call
        if module.is_active and call:
            key, passed, arguments, window = call
            try:
                if window and window.module is module:
                    window.append_execution(index, [arguments[i] for i in window.other_positions], outputs)
                else:
                    queue = self._thread.queue
                    arguments = queue.restore_arguments(window, arguments) if window else arguments
                    kept, ids = (
                        [arguments[i] for i in module.kept_positions],
                        [id(passed[i]) for i in module.kept_positions],
                    )
                    queue.open_window(module, index, kept, outputs, key, ids)
            except Exception as error:
                module.stop_capturing(error)
        return out_tree.unflatten(outputs)


def drop_static_arguments(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return those of `args` and `kwargs` that the jitted `function` passes to its module."""
    info = getattr(function, "_jit_info", None)
    if info is None or not (info.static_argnums or info.static_argnames):
        return args, kwargs
    static_positions = {number if number >= 0 else number + len(args) for number in info.static_argnums}
    dynamic_args = [x for position, x in enumerate(args) if position not in static_positions]
    return dynamic_args, {name: x for name, x in kwargs.items() if name not in info.static_argnames}


def install_hook(get_dump_directory: Callable[[], str], max_array_bytes: int) -> None:
    """Patch the imported JAX to save at most `max_array_bytes` of arrays in `get_dump_directory()`."""
    names = "compiler", "config", "core", "source_info_util", "traceback_util", "interpreters.pxla"
    modules: list[Any] = [importlib.import_module(f"jax._src.{name}") for name in names]
    compiler, config, core, source_info_util, traceback_util, pxla = modules
    recorder = Recorder(get_dump_directory, max_array_bytes)
    recorder.on_compile, jax = _save_environment, importlib.import_module("jax")
    exit_immediately = os._exit

    def examine_and_exit(status: int) -> None:
        with suppress(BaseException):
            recorder.examine_all_threads()
        exit_immediately(status)

    vars(os).update(_exit=examine_and_exit)
    atexit.register(recorder.examine_all_threads)
    os.register_at_fork(after_in_child=recorder.discard_all_threads)
    jax.tree_util.register_pytree_node(_OutputNode, tuple, lambda on_outputs, leaves: on_outputs(leaves))
    jitted_type: Any = type(jax.jit(abs))
    # Otherwise the wrapper of jitted calls would be the source line of every instruction.
    source_info_util.register_exclusion(__file__)
    traceback_util.register_exclusion(__file__)
    jitted_type.__call__ = recorder.wrap_jitted_call(jitted_type.__call__, core.trace_state_clean)
    pxla.MeshExecutableFastpathData = recorder.wrap_fast_path(pxla.MeshExecutableFastpathData)
    pxla.ExecuteReplicated.__call__ = recorder.wrap_execute(pxla.ExecuteReplicated.__call__)
    compiler.compile_or_get_cached = recorder.wrap_compile(compiler.compile_or_get_cached)
    # Inside `jax.no_tracing`, JAX rejects every call that misses the C++ dispatch.
    config.no_tracing = SimpleNamespace(value=False)
