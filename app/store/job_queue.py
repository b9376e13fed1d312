"""A team's queue: Procrastinate, in the same PostgreSQL as the runs.

A job only tells a worker to try claiming a run, so duplicate delivery is harmless.
"""

import re
from functools import cache
from pathlib import Path
from typing import Any

from procrastinate import App, SyncPsycopgConnector
from procrastinate.schema import SchemaManager
from sqlalchemy.orm import Session

from passlens.compiler.api import InputError

from .tables import Run, StoreProperty

TASK = "run"
_SCHEMA_PROPERTY = "queue_schema"
_CONCURRENT_INDEX = re.compile(r"\bINDEX\s+CONCURRENTLY\b", re.IGNORECASE)


@cache
def _get_producer() -> App:
    return App(connector=SyncPsycopgConnector())


def _get_driver_connection(session: Session) -> Any:
    return session.connection().connection.driver_connection


def enqueue_run(session: Session, run: Run) -> None:
    """Defer a job for `run` in the transaction of `session`. Each device has its own queue."""
    # A GPU worker also accepts `auto`, but gives priority to the runs that need a GPU.
    options: dict[str, Any] = {"queue": run.device, "priority": int(run.device == "cuda")}
    _get_producer().configure_task(TASK, connection=_get_driver_connection(session), **options).defer(run_id=run.id)


def _execute_script(session: Session, script: str) -> None:
    """Execute the SQL statements in `script` in the transaction of `session`.

    PostgreSQL rejects CONCURRENTLY in a transaction. An ordinary index build blocks writes to the queue briefly, but
    it is atomic: an interrupted upgrade leaves no invalid index, and cannot deadlock with a process that waits for it.
    """
    statements = _CONCURRENT_INDEX.sub("INDEX", script)
    session.connection().exec_driver_sql(statements, execution_options={"no_parameters": True})


def migrate_queue(session: Session) -> None:
    """Create Procrastinate's tables, or apply the migrations that its installed release adds."""
    migrations = sorted(Path(SchemaManager.get_migrations_path()).glob("*.sql"))
    applied = session.get(StoreProperty, _SCHEMA_PROPERTY)
    if applied is None:
        _execute_script(session, SchemaManager.get_schema())
        session.add(StoreProperty(name=_SCHEMA_PROPERTY, value=migrations[-1].name))
        return
    if applied.value > migrations[-1].name:
        raise InputError(f"the queue's schema ({applied.value}) is from a newer Procrastinate; upgrade that package")
    for path in migrations:
        if path.name > applied.value:
            _execute_script(session, path.read_text())
            applied.value = path.name
