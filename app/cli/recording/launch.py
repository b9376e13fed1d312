"""Starts the recorded command with dumping enabled, and waits for it."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from passlens.compiler.api import InputError
from passlens.compiler.api.real_compiler import PythonEnvironment
from passlens.compiler.api.sources import DUMP_FLAGS

from . import jax_hook, sitecustomize_hook, triton_hook
from .pruner import Pruner

_MIN_SCAN_INTERVAL_SECONDS = 0.05
_IDLE_TO_SCAN_RATIO = 5


def format_dump_flags(directory: Path) -> str:
    """Return the XLA flags that dump every pass, with its time, into `directory`."""
    return f"{sitecustomize_hook.format_dump_directory_flag(str(directory))} {DUMP_FLAGS} --xla_dump_module_metadata"


def _build_environment(directory: Path, hook_directory: Path, max_array_bytes: int) -> dict[str, str]:
    # A program can re-enable JAX's cache. The cache key omits the dump flags, but includes this unique path.
    flags = f'{format_dump_flags(directory)} --xla_gpu_dump_autotune_logs_to="{hook_directory / "autotuning.txt"}"'
    shutil.copyfile(sitecustomize_hook.__file__, hook_directory / "sitecustomize.py")
    shutil.copytree(Path(jax_hook.__file__).parent, hook_directory / sitecustomize_hook.JAX_HOOK_PACKAGE)
    shutil.copyfile(triton_hook.__file__, hook_directory / sitecustomize_hook.HOOK_PATHS["triton"])
    return {
        "JAX_TRACEBACK_IN_LOCATIONS_LIMIT": str(jax_hook.TRACEBACK_LIMIT),
        **os.environ,
        "XLA_FLAGS": sitecustomize_hook.append_flags(os.environ.get("XLA_FLAGS", ""), flags),
        "PASSLENS_XLA_FLAGS": flags,
        "PASSLENS_DUMP_DIRECTORY": str(directory),
        "PASSLENS_MAX_ARRAY_BYTES": str(max_array_bytes),
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        # Inductor must compile in the process that launches, and launch through Triton.
        "TORCHINDUCTOR_FORCE_DISABLE_CACHES": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER": "0",
        "PYTHONPATH": os.pathsep.join(filter(None, (str(hook_directory), os.environ.get("PYTHONPATH")))),
    }


@contextmanager
def _forward_signals(process: subprocess.Popen[bytes]) -> Iterator[None]:
    """Forward SIGINT and SIGTERM to `process`, so that the verdict is still printed. Ctrl-C reaches it directly."""

    def forward_signal(signal_number: int, _: object) -> None:
        if signal_number != signal.SIGINT or not _is_in_foreground():
            process.send_signal(signal_number)

    previous_handlers = {
        signal_number: signal.signal(signal_number, forward_signal) for signal_number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


def _is_in_foreground() -> bool:
    try:
        with open(os.ctermid(), "rb") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


class Recording(NamedTuple):
    exit_code: int
    """Negative for a signal."""
    environments: dict[str, PythonEnvironment]
    """The Python of each process that used JAX, by the name of its dump directory."""


def _read_environments(hook_directory: Path) -> dict[str, PythonEnvironment]:
    environments = {}
    for path in hook_directory.glob("process_*.json"):
        # A process may have been killed while it wrote the file.
        with suppress(ValueError):
            fields = json.loads(path.read_text())
            executables = fields.pop("executables")
            environments[path.stem] = PythonEnvironment(
                next(filter(os.path.exists, executables), executables[0]), **fields
            )
    return environments


def run_with_dump(command: Sequence[str], directory: Path, pruner: Pruner, keep_stdout_clean: bool) -> Recording:
    """Run `command`, dumping into `directory`, and wait for it."""
    with TemporaryDirectory(prefix="passlens-") as hook_directory:
        try:
            environment = _build_environment(directory, Path(hook_directory), pruner.budget)
            process = subprocess.Popen(command, env=environment, stdout=sys.stderr if keep_stdout_clean else None)
        except OSError as error:
            raise InputError(f"cannot run {command[0]}: {error.strerror}") from None
        with process, _forward_signals(process):
            while process.poll() is None:
                start = time.thread_time()
                pruner.prune_modules()
                time.sleep(max(_MIN_SCAN_INTERVAL_SECONDS, _IDLE_TO_SCAN_RATIO * (time.thread_time() - start)))
        environments = _read_environments(Path(hook_directory))
    pruner.prune_modules()
    return Recording(process.returncode, environments)
