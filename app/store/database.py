"""The connection to SQLite on one machine, or to a team's PostgreSQL."""

import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import structlog
from sqlalchemy import URL, Engine, create_engine
from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import Session, sessionmaker

from passlens.compiler.api import InputError

Result = TypeVar("Result")
# Without these, an unreachable database host would block a request for 15 minutes.
CONNECTION_TIMEOUTS = {
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "tcp_user_timeout": 30_000,
}
SQLITE_FILE = "passlens.db"
_RETRY_SECONDS = 0.5
_log = structlog.get_logger()


def format_database_error(error: Exception) -> str:
    """Return the first line of the driver's message for `error`, without the query and its values."""
    return str(error.__cause__ or error).strip().partition("\n")[0]


def _create_postgresql_engine(address: str) -> Engine:
    try:
        import procrastinate  # noqa: F401
        import psycopg
    except ImportError:
        raise InputError("PostgreSQL needs the extra 'team': pip install '.[team]'") from None
    try:
        parameters = CONNECTION_TIMEOUTS | psycopg.conninfo.conninfo_to_dict(address)
    except psycopg.ProgrammingError:
        raise InputError("the database's address must look like postgresql://USER:PASSWORD@HOST/NAME") from None
    return create_engine("postgresql+psycopg://", connect_args=parameters, pool_pre_ping=True, hide_parameters=True)


class Database:
    def __init__(self, directory: Path, address: str | None) -> None:
        self.address = address
        """The libpq connection string; None for SQLite."""
        if address:
            self.engine = _create_postgresql_engine(address)
        else:
            url = URL.create("sqlite", database=str(directory / SQLITE_FILE))
            options = {"pool_size": 32, "max_overflow": -1, "hide_parameters": True}
            self.engine = create_engine(url, connect_args={"timeout": 30}, **options)
        self.transaction = sessionmaker(self.engine, expire_on_commit=False).begin
        self.closing = threading.Event()

    def close(self) -> None:
        """Close all connections, after a checkpoint that truncates SQLite's write-ahead log."""
        if not self.address:
            with suppress(OperationalError), self.engine.connect() as connection:
                connection.exec_driver_sql("PRAGMA busy_timeout = 200")
                connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")
        self.engine.dispose()

    def retry_transaction(self, change: Callable[[Session], Result]) -> Result:
        """Return `change(session)`, retrying during an outage. It must be idempotent: a commit may go unconfirmed."""
        has_warned = False
        while True:
            try:
                with self.transaction() as session:
                    return change(session)
            except OperationalError as error:
                if not has_warned:
                    _log.warning("waiting for the database", cause=format_database_error(error))
                    has_warned = True
                if self.closing.wait(_RETRY_SECONDS):
                    raise
