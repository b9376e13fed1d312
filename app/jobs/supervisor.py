"""Registers a process's slots, dispatches runs to them, and requeues the runs of dead workers."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import structlog
from sqlalchemy.exc import SQLAlchemyError

from passlens.app.store.database import format_database_error
from passlens.app.store.runs import Store
from passlens.app.store.worker_registry import WorkerRegistry

from .executor_slots import ExecutorSlot

_MAINTENANCE_INTERVAL_SECONDS = 0.25
_QUEUE_POLL_SECONDS = 2
_HEARTBEATS_PER_LEASE = 6
_log = structlog.get_logger()


class Supervisor:
    """Polls the table of runs on a single machine. In a team, `consume_queue` dispatches to the slots instead."""

    def __init__(self, store: Store, slots: Sequence[ExecutorSlot]) -> None:
        self._store, self.slots, self.registry = store, slots, WorkerRegistry(store)
        self._closing = store.database.closing
        self._wake_events = [threading.Event() for _ in slots]
        self._connected_since: float | None = None
        self._call_ignoring_outage(self._send_heartbeat)
        self._threads = [threading.Thread(target=self._run_maintenance, daemon=True)]
        if not store.is_shared:
            self._threads += [
                threading.Thread(target=self._dispatch_runs, args=x, daemon=True) for x in zip(slots, self._wake_events)
            ]
        for thread in self._threads:
            thread.start()

    def notify_slots(self) -> None:
        """Make idle slots poll the queue now."""
        for wake_event in self._wake_events:
            wake_event.set()

    def cancel_run(self, run_id: str) -> None:
        """Cancel the run `run_id`. A worker in another process stops within one maintenance interval."""
        self._store.cancel_run(run_id)
        self._abort_lost_claims()

    def stop_slots(self) -> None:
        """Stop every slot. Runs in progress return to the queue."""
        self._closing.set()
        for slot in self.slots:
            slot.close()
        self.notify_slots()

    def close(self) -> None:
        """Stop every slot, join the threads and deregister the slots."""
        self.stop_slots()
        for thread in self._threads:
            thread.join()
        with suppress(SQLAlchemyError):
            self.registry.remove_workers([slot.id for slot in self.slots])

    def _call_ignoring_outage(self, action: Callable[[], object]) -> object:
        try:
            return action()
        except (SQLAlchemyError, OSError) as error:
            if self._connected_since is not None:
                _log.warning("the store cannot be used", cause=format_database_error(error))
            self._connected_since = None
            return None

    def _dispatch_runs(self, slot: ExecutorSlot, wake_event: threading.Event) -> None:
        while not self._closing.is_set():
            if not self._call_ignoring_outage(slot.execute_next_run):
                wake_event.wait(_QUEUE_POLL_SECONDS)
                wake_event.clear()

    def _run_maintenance(self) -> None:
        interval = self.registry.lease_seconds / _HEARTBEATS_PER_LEASE
        last_heartbeat = time.monotonic()
        while not self._closing.wait(min(_MAINTENANCE_INTERVAL_SECONDS, interval)):
            self._call_ignoring_outage(self._abort_lost_claims)
            if time.monotonic() - last_heartbeat >= interval:
                last_heartbeat = time.monotonic()
                self._call_ignoring_outage(self._send_heartbeat)

    def _abort_lost_claims(self) -> None:
        for slot in self.slots:
            slot.abort_if_claim_lost()

    def _send_heartbeat(self) -> None:
        self.registry.renew_leases({slot.id: slot.gpu.name if slot.gpu else None for slot in self.slots})
        self._connected_since = self._connected_since or time.monotonic()
        # After a database outage every lease has expired, so workers get one lease period to renew theirs.
        if not self._store.is_shared or time.monotonic() - self._connected_since > self.registry.lease_seconds:
            self._requeue_orphaned_runs()
        self._store.remove_orphan_directories()

    def _requeue_orphaned_runs(self) -> None:
        # The runs are read first, since a worker is registered before it claims one.
        running, _ = self._store.list_runs_by_status("running")
        live_worker_ids = {worker.id for worker in self.registry.list_live_workers()}
        for run in running:
            if run.owner not in live_worker_ids and self._store.release_run(
                run, "its worker's process or host went away"
            ):
                _log.warning("run taken back", run=run.id, worker=run.owner)
                self.notify_slots()
