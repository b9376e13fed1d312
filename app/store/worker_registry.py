"""Tracks live workers: by heartbeat in a team, and by process lookup on a single machine."""

import os
import socket
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any

import psutil
from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from passlens.compiler.api import InputError

from .runs import Store
from .tables import RegisteredWorker, get_utc_now

_RETENTION_PERIOD = timedelta(days=1)


def _read_lease_seconds() -> float:
    text = os.environ.get("PASSLENS_LEASE") or "30"
    if not text.isdecimal() or not 0 < int(text) <= 3600:
        raise InputError(f"PASSLENS_LEASE must be a number of seconds from 1 to 3600, not '{text}'")
    return int(text)


def _get_process_identity(pid: int) -> str | None:
    """Return the id and start time of the live process `pid`, which distinguish it from an earlier one, or None."""
    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else f"{pid}@{process.create_time():.0f}"
    except psutil.Error:
        return None


class WorkerRegistry:
    def __init__(self, store: Store) -> None:
        self._store, self._process = store, str(_get_process_identity(os.getpid()))
        self.lease_seconds = _read_lease_seconds()
        """The time without a heartbeat after which a team's worker counts as dead."""

    def _get_database_time(self, session: Session) -> datetime:
        query: Any = select(func.timezone("UTC", func.now()))
        return session.scalar(query) if self._store.is_shared else get_utc_now()

    def renew_leases(self, gpus: Mapping[str, str | None]) -> None:
        """Record a heartbeat for this process's workers. `gpus` maps each worker's id to its GPU's name."""
        with self._store.database.transaction() as session:
            clock, host = self._get_database_time(session), socket.gethostname()
            for id, gpu in gpus.items():
                session.merge(RegisteredWorker(id=id, host=host, process=self._process, gpu=gpu, seen=clock))
            session.execute(delete(RegisteredWorker).where(RegisteredWorker.seen < clock - _RETENTION_PERIOD))

    def remove_workers(self, ids: Iterable[str]) -> None:
        """Deregister the workers `ids`."""
        with self._store.database.transaction() as session:
            session.execute(delete(RegisteredWorker).where(RegisteredWorker.id.in_(ids)))

    def list_live_workers(self) -> list[RegisteredWorker]:
        """Return the registered workers that are alive."""
        with self._store.database.transaction() as session:
            registered = session.scalars(
                select(RegisteredWorker).order_by(RegisteredWorker.host, RegisteredWorker.id)
            ).all()
            earliest = self._get_database_time(session) - timedelta(seconds=self.lease_seconds)
        if self._store.is_shared:
            return [worker for worker in registered if worker.seen >= earliest]
        return [worker for worker in registered if worker.process in (self._process, _get_process_identity(worker.pid))]
