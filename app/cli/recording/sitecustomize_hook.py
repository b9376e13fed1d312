"""Copied to the front of a recorded program's PYTHONPATH as sitecustomize.py. It runs on Python 3.10 and later.

It gives each Python process a dump directory of its own, because every process numbers its modules from 0. It appends
the dump flags to any XLA_FLAGS that the program assigns, while `os.environ` keeps the program's own value. When the
program imports JAX, it installs `jax_hook`, and when it imports Triton, it makes Triton log each compilation
and installs `triton_hook`.
"""

import contextlib
import os
import sys
import time
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec, spec_from_file_location
from types import ModuleType

JAX_HOOK_PACKAGE = "passlens_jax_hook"
HOOK_PATHS = {"jax": f"{JAX_HOOK_PACKAGE}/__init__.py", "triton": "passlens_triton_hook.py"}
"""By the package that each hook records, its file relative to this one."""


def append_flags(user_flags: str, dump_flags: str) -> str:
    """Return `user_flags` followed by `dump_flags`. XLA reads a value that is not a flag as a file of flags."""
    if user_flags.strip() and not user_flags.lstrip().startswith("-") and os.path.isfile(user_flags):
        with open(user_flags) as file:
            user_flags = file.read()
    return user_flags if user_flags.endswith(dump_flags) else f"{user_flags.strip()} {dump_flags}".strip()


def format_dump_directory_flag(directory: str) -> str:
    """Return the flag that makes XLA dump into `directory`."""
    quote = "'" if '"' in directory else '"'
    return f"--xla_dump_to={quote}{directory}{quote}"


class _ProcessDump:
    """The dump directory of the current process, and the flags that select it. XLA creates it on first use."""

    def __init__(self, root_directory: str, flags: str) -> None:
        self._root_directory, self._flags = root_directory, flags
        self._putenv, self._unsetenv = os.putenv, os.unsetenv
        self.directory = ""
        self._logs_triton = False

    def install_hooks(self) -> None:
        vars(os).update(putenv=self._set_variable, unsetenv=self._unset_variable)
        os.register_at_fork(after_in_child=self._choose_directory)
        self._choose_directory()

    def _choose_directory(self) -> None:
        # The process id alone is not unique: it survives exec, and is reused.
        name = f"process_{time.time_ns() // 1000}_{os.getpid()}"
        self.directory = os.path.join(self._root_directory, name)
        self._set_variable("XLA_FLAGS", os.environ.get("XLA_FLAGS", ""))
        if self._logs_triton:
            self.enable_triton_log()

    def enable_triton_log(self) -> None:
        """Make Triton bypass its cache, and write the IR before each pass to a file of this process."""
        self._logs_triton = True
        # Triton opens the file only when it compiles, and creates no directory for it.
        path = f"{self.directory}_triton.log"
        os.environ.update(MLIR_ENABLE_DUMP="1", MLIR_DUMP_PATH=path, TRITON_ALWAYS_COMPILE="1")

    def _set_variable(self, name: "str | bytes", value: "str | bytes") -> None:
        if os.fsdecode(name) == "XLA_FLAGS":
            value = f"{append_flags(os.fsdecode(value), self._flags)} {format_dump_directory_flag(self.directory)}"
        self._putenv(name, value)

    def _unset_variable(self, name: "str | bytes") -> None:
        return self._set_variable(name, "") if os.fsdecode(name) == "XLA_FLAGS" else self._unsetenv(name)


class _ImportFinder:
    """A `sys.meta_path` finder that installs the hook of `jax` or `triton` after its import."""

    def __init__(self, dump: _ProcessDump, max_array_bytes: int) -> None:
        self._dump, self._max_array_bytes = dump, max_array_bytes
        self._hook_directory = os.path.dirname(__file__)

    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name == "triton":
            self._dump.enable_triton_log()
        if name not in HOOK_PATHS:
            return None
        finders = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is None or spec.loader is None:
            return spec
        execute_module = spec.loader.exec_module

        def execute_and_install(module: "ModuleType") -> None:
            execute_module(module)
            if module.__name__ == name:
                self._install_hook(name)

        vars(spec.loader).update(exec_module=execute_and_install)
        return spec

    def _install_hook(self, name: str) -> None:
        try:
            spec = spec_from_file_location(
                f"passlens_{name}_hook", os.path.join(self._hook_directory, HOOK_PATHS[name])
            )
            assert spec and spec.loader
            hook = sys.modules[spec.name] = module_from_spec(spec)
            spec.loader.exec_module(hook)
            hook.install_hook(*((lambda: self._dump.directory, self._max_array_bytes) if name == "jax" else ()))
        except Exception as error:
            print(f"passlens: cannot capture arrays under this version of {name}: {error!r}", file=sys.stderr)


def _import_shadowed_sitecustomize() -> None:
    """Import the environment's own sitecustomize, which this file shadows."""
    sys.path[:] = [directory for directory in sys.path if directory != os.path.dirname(__file__)]
    this_module = sys.modules.pop(__name__)
    with contextlib.suppress(ModuleNotFoundError):
        __import__(__name__)
    sys.modules.setdefault(__name__, this_module)


if __name__ == "sitecustomize":
    if "PASSLENS_DUMP_DIRECTORY" in os.environ:
        _dump = _ProcessDump(os.environ["PASSLENS_DUMP_DIRECTORY"], os.environ["PASSLENS_XLA_FLAGS"])
        _dump.install_hooks()
        sys.meta_path.insert(0, _ImportFinder(_dump, int(os.environ["PASSLENS_MAX_ARRAY_BYTES"])))
    _import_shadowed_sitecustomize()
