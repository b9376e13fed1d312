"""Preloaded worker processes that run one function at a time, and can be killed while it runs."""

import atexit
import gc
import multiprocessing
import os
import queue
import secrets
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import psutil
import structlog

from passlens.app.logging_config import start_logging
from passlens.compiler.api import MEMORY, Limits, PasslensError, get_limits, use_limits
from passlens.compiler.api.execution import DeviceFault

from .fork_server import CONTEXT
from .gpus import VISIBLE_DEVICES_VARIABLE, release_gpu_memory

Result = TypeVar("Result")
# Starting a process polls all the others, and an exit code can be read only once.
_PROCESS_LOCK = threading.Lock()
_POLL_SECONDS = 0.02
_log = structlog.get_logger()


class WorkerFailed(PasslensError):
    """The job terminated its worker, or raised an internal error."""


class WorkerDied(WorkerFailed):
    """The process exited without a response, possibly for a reason unrelated to the job."""


class WorkerTimeout(PasslensError):
    """The worker was killed at its time limit."""


class _Response(NamedTuple):
    result: Any
    error: PasslensError | None
    is_unusable: bool
    """Whether the process must not be used again."""


@cache
def get_scratch_directory() -> Path:
    """Return the directory for temporary files, which contain users' modules. Workers remove it if we are killed."""
    directory = tempfile.mkdtemp(prefix="passlens-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)


def _exit_with_server(scratch: Path) -> None:
    server = multiprocessing.parent_process()
    assert server is not None
    server.join()
    shutil.rmtree(scratch.parent, ignore_errors=True)
    os._exit(1)


def _run_job(has_gpu: bool, function: Callable[..., Any], arguments: tuple[Any, ...]) -> _Response:
    try:
        response = _Response(function(*arguments), None, False)
    except DeviceFault as error:
        # Its kernel may still be running, so the GPU is not waited for.
        return _Response(None, error, True)
    except PasslensError as error:
        response = _Response(None, error, False)
    except MemoryError as error:
        response = _Response(None, WorkerFailed(f"it ran out of memory{f' ({error})' if str(error) else ''}"), True)
    except Exception as error:
        _log.exception("a job crashed", job=function.__name__)
        response = _Response(None, WorkerFailed(f"Passlens has a bug: {type(error).__name__}: {error}"), True)
    if fault := release_gpu_memory(has_gpu):
        return _Response(None, WorkerFailed(f"the GPU faulted: {fault}"), True)
    return response


def _run_worker_loop(
    connection: Connection,
    gc_thresholds: tuple[int, int, int],
    scratch: Path,
    visible_devices: str | None,
    niceness: int,
    limits: Limits,
) -> None:
    # Ctrl-C goes to the terminal's whole process group, and the server must receive it first.
    os.setpgid(0, 0)
    os.nice(niceness)
    # If the machine runs out of memory before our limit is reached, the OOM killer should choose this process.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    if visible_devices is not None:
        os.environ[VISIBLE_DEVICES_VARIABLE] = visible_devices
    gc.set_threshold(*gc_thresholds)
    start_logging()
    tempfile.tempdir = str(scratch)
    threading.Thread(target=_exit_with_server, args=(scratch,), daemon=True).start()
    with use_limits(limits), suppress(EOFError, ConnectionError):
        while True:
            connection.send(_run_job(bool(visible_devices), *connection.recv()))
            gc.collect()
    _exit_with_server(scratch)


def _describe_exit(exit_code: int | None) -> str:
    if exit_code is None or exit_code >= 0:
        return f"the worker exited with code {exit_code}"
    hint = ", as happens when memory runs out" if exit_code == -signal.SIGKILL else ""
    return f"the worker was killed by {signal.Signals(-exit_code).name}{hint}"


class Worker:
    """A worker process. Only one thread at a time may use `call`; any thread may use `kill`."""

    def __init__(self, visible_devices: str | None = None, niceness: int = 0) -> None:
        """Start the process. `visible_devices` overrides its CUDA_VISIBLE_DEVICES."""
        with _PROCESS_LOCK:
            self._scratch = get_scratch_directory() / secrets.token_hex(4)
            self._settings = gc.get_threshold(), self._scratch, visible_devices, niceness, get_limits()
            self._start_process()

    def _start_process(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._scratch.mkdir(parents=True, exist_ok=True)
        self._connection, child_connection = CONTEXT.Pipe()
        process = CONTEXT.Process(target=_run_worker_loop, args=(child_connection, *self._settings), daemon=True)
        with child_connection:
            process.start()
        self._process, self._is_killed = process, False

    def restart_if_dead(self) -> None:
        """Start a new process if the current one was killed or has exited."""
        with _PROCESS_LOCK:
            if self._is_killed or not self._process.is_alive():
                self._process.join()
                self._start_process()

    def _get_resident_bytes(self) -> int:
        """Return the resident set size. An address space limit would be simpler, but CUDA reserves terabytes."""
        try:
            return psutil.Process(self._process.pid).memory_info().rss
        except psutil.Error:
            return 0

    def _wait_for_response(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self._connection.poll(_POLL_SECONDS):
            if time.monotonic() > deadline:
                self.kill_process()
                raise WorkerTimeout(f"it took over {seconds:g} s")
            if self._get_resident_bytes() > MEMORY.value:
                self.kill_process()
                raise WorkerFailed(MEMORY.format_limit_error("it"))

    def call_function(self, function: Callable[..., Result], *arguments: Any, seconds: float) -> Result:
        """Return `function(*arguments)`, computed in the process. Raise WorkerTimeout after `seconds`."""
        try:
            self._connection.send((function, arguments))
            self._wait_for_response(seconds)
            response: _Response = self._connection.recv()
        except EOFError, OSError:
            self.kill_process()
            with _PROCESS_LOCK:
                self._process.join()
            raise WorkerDied(_describe_exit(self._process.exitcode)) from None
        # Memory that one job retains must not count against the next job's limit.
        if response.is_unusable or self._get_resident_bytes() > MEMORY.value // 2:
            self.kill_process()
        if response.error:
            raise response.error
        return cast(Result, response.result)

    def kill_process(self) -> None:
        """Kill the process without waiting for it."""
        self._is_killed = True
        self._process.kill()


class WorkerPool:
    """Workers for short jobs that a request waits for."""

    def __init__(self, size: int, niceness: int = 0) -> None:
        self._workers = [Worker(niceness=niceness) for _ in range(size)]
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def call_function(self, function: Callable[..., Result], *arguments: Any, seconds: float) -> Result:
        """Return `function(*arguments)`, computed by the next idle worker, with a timeout of `seconds`."""
        worker = self._idle.get()
        try:
            # One retry distinguishes a job that crashes its worker from a worker that was killed externally.
            with suppress(WorkerDied):
                worker.restart_if_dead()
                return worker.call_function(function, *arguments, seconds=seconds)
            worker.restart_if_dead()
            return worker.call_function(function, *arguments, seconds=seconds)
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        """Kill every worker."""
        for worker in self._workers:
            worker.kill_process()
