"""Executor slots. Each executes one run at a time, in its own process and on at most one GPU."""

import importlib.util
import secrets
import threading
from contextlib import closing
from typing import IO

import structlog

from passlens.app.store.runs import Store
from passlens.app.store.tables import Run
from passlens.compiler.api import TIME, InputError, PasslensError, get_limits, use_limits

from .gpus import Gpu, find_gpus, lock_gpu
from .process_pool import Worker, WorkerDied, WorkerPool, WorkerTimeout
from .trace_job import trace_run

# Requests have priority over runs when every core is busy.
_NICENESS = 10
_GPU_DISCOVERY_TIMEOUT_SECONDS = 120
_log = structlog.get_logger()


class ExecutorSlot:
    def __init__(self, store: Store, devices: tuple[str, ...], gpu: Gpu | None = None, lock: IO[bytes] | None = None):
        self.id, self.gpu = secrets.token_hex(8), gpu
        self.devices = devices
        """The values of a run's `device` that this slot accepts."""
        self._store, self._gpu_lock, self._limits = store, lock, get_limits()
        # A run on the CPU still takes its default target from the GPU, but `auto` must not find one to execute on.
        self._worker = Worker(gpu.selector if gpu else "" if "auto" in devices else None, _NICENESS)
        self._lock = threading.Lock()
        self._run: Run | None = None
        self._is_closing = False

    def execute_next_run(self, run_id: str | None = None) -> bool:
        """Claim and execute the run `run_id`, or the oldest queued one. Return False if there is none to claim."""
        # The calling thread does not inherit the context that created this slot.
        with use_limits(self._limits):
            return self._claim_and_execute(run_id)

    def _claim_and_execute(self, run_id: str | None) -> bool:
        self._worker.restart_if_dead()
        run = self._store.claim_run(self.id, self.devices, run_id)
        if run is None:
            return False
        log = _log.bind(run=run.id, worker=self.id, attempt=run.attempts)
        log.info("run started")
        error = self._execute_run(run)
        if isinstance(error, WorkerDied):
            if self._store.release_run(run, None if self._is_closing else str(error)):
                log.warning("run interrupted", cause="shutdown" if self._is_closing else str(error))
        else:
            problem = (
                TIME.format_limit_error("it") if isinstance(error, WorkerTimeout) else str(error) if error else None
            )
            if self._store.finish_run(run, "failed" if error else "done", problem):
                log.info("run ended", status="failed" if error else "done")
        return True

    def _execute_run(self, run: Run) -> PasslensError | None:
        with self._lock:
            self._run = run
            if self._is_closing:
                self._worker.kill_process()
        try:
            self._worker.call_function(trace_run, self._store, run, seconds=TIME.value)
        except PasslensError as error:
            return error
        finally:
            with self._lock:
                self._run = None
        return None

    def abort_if_claim_lost(self) -> None:
        """Kill the worker if its run was cancelled, deleted or claimed by another slot."""
        run = self._run
        if run and not self._store.is_claim_valid(run):
            with self._lock:
                if self._run is run:
                    self._worker.kill_process()

    def close(self) -> None:
        """Kill the worker. A run in progress returns to the queue."""
        with self._lock:
            self._is_closing = True
            self._worker.kill_process()


def _discover_gpus() -> list[Gpu]:
    if importlib.util.find_spec("cupy") is None:
        return []
    with closing(WorkerPool(1)) as pool:
        return pool.call_function(find_gpus, seconds=_GPU_DISCOVERY_TIMEOUT_SECONDS)


def open_slots(store: Store, cpu_slot_count: int, device: str) -> list[ExecutorSlot]:
    """Return a slot for each free GPU, unless `device` is `cpu`, and `cpu_slot_count` more. `auto` prefers a GPU."""
    gpus = [] if device == "cpu" else _discover_gpus()
    slots = [
        ExecutorSlot(store, ("cuda", "auto"), gpu, lock) for gpu in gpus if (lock := lock_gpu(gpu, store.directory))
    ]
    if device == "cuda" and not slots:
        cause = "other workers have them all" if gpus else "it needs a driver and the extra 'cuda'"
        raise InputError(f"no GPU is available: {cause}")
    devices = ("cpu",) if slots else ("cpu", "auto")
    return slots + [ExecutorSlot(store, devices) for _ in range(cpu_slot_count)]
