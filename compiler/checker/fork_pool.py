"""Runs tasks in forked processes, which inherit the parsed snapshots instead of receiving copies."""

import gc
import logging
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from passlens.compiler.limits import CORES

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

MAX_TASKS = 256
_THREADED_RUNTIMES = "jax", "torch", "tensorflow"

type Task[T] = Callable[[], Iterable[tuple[int, T]]]
"""Yields results, each with its key."""


def count_usable_cores() -> int:
    """Return the number of processes to fork. Forking is unsafe on macOS, and under another runtime's threads."""
    if sys.platform != "linux" or any(name in sys.modules for name in _THREADED_RUNTIMES):
        return 1
    return min(CORES.value, len(os.sched_getaffinity(0)))


class ForkPool[T]:
    """A process that fails, or cannot start, only withholds its results. Each exits if its parent does."""

    def __init__(self, tasks: Sequence[Task[T]], process_count: int) -> None:
        """Start `tasks`, at most `MAX_TASKS`, in order."""
        from multiprocessing.connection import Pipe

        import threadpoolctl

        self._results: dict[int, T] = {}
        self._connections: list[Connection] = []
        self._process_ids: list[int] = []
        self._thread_limit = threadpoolctl.threadpool_limits(1)
        # The queue is a pipe with one byte for each task, so a read claims a task atomically.
        queue, queue_input = os.pipe()
        os.write(queue_input, bytes(range(len(tasks))))
        os.close(queue_input)
        with suppress(OSError), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            for _ in range(min(process_count, len(tasks))):
                receiver, sender = Pipe(duplex=False)
                with sender:
                    self._connections.append(receiver)
                    self._process_ids.append(os.fork() or self._run_tasks(tasks, queue, sender))
        os.close(queue)

    def _run_tasks(self, tasks: Sequence[Task[T]], queue: int, sender: "Connection") -> NoReturn:
        try:
            gc.freeze()  # a collection would copy the parent's pages, and finalize its objects
            logging.disable()
            for connection in self._connections:
                connection.close()
            while index := os.read(queue, 1):
                for item in tasks[index[0]]():
                    sender.send(item)
        finally:
            os._exit(0)

    def take_result(self, key: int) -> T | None:
        """Wait for the result with `key` and return it, or None once no process is left."""
        from multiprocessing.connection import wait

        while key not in self._results and self._connections:
            ready = wait(self._connections)
            for connection in [x for x in self._connections if x in ready]:
                try:
                    self._results.update([connection.recv()])
                except (EOFError, OSError):
                    self._connections.remove(connection)
                    connection.close()
        return self._results.pop(key, None)

    def close(self) -> None:
        """Stop the processes."""
        for process_id in self._process_ids:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(process_id, signal.SIGKILL)
                os.waitpid(process_id, 0)
        for connection in self._connections:
            connection.close()
        self._thread_limit.restore_original_limits()
