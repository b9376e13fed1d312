"""Migrates a store to the current format. The format version is the Alembic revision."""

import secrets
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from platformdirs import user_data_path
from sqlalchemy import Connection, func, select
from sqlalchemy.exc import DatabaseError
from sqlalchemy.orm import Session

from passlens.compiler.api import InputError

from .atomic_write import DiskFull, sync_directories, write_atomically
from .database import SQLITE_FILE, format_database_error
from .runs import Store
from .tables import StoreProperty

FORMAT_VERSION = "1"
MIGRATIONS = Path(__file__).parent / "migrations"
_MIGRATION_LOCK = int.from_bytes(b"passlens")
_INSTALLATION_ID = "installation"


def _begin_exclusive(store: Store, connection: Connection) -> None:
    """Begin the single transaction of the migration, blocking any other process that migrates."""
    if store.is_shared:
        connection.execute(select(func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
    else:
        connection.exec_driver_sql("PRAGMA journal_mode=WAL")
        connection.exec_driver_sql("BEGIN IMMEDIATE")


def _check_files_have_database(store: Store) -> None:
    """Raise InputError if the directory of `store`, whose database is new, holds the runs of another PostgreSQL."""
    if store.is_shared and not (store.directory / SQLITE_FILE).exists() and any(store.directory.glob("runs/*")):
        raise InputError(
            f"the database is empty, but {store.directory} holds the runs of another one; "
            "restore that database, or give --data an empty directory"
        )


def _check_installation_id(session: Session, store: Store) -> None:
    """Require one id in the directory and the database, so that a worker with the wrong volume fails no run."""
    directory = store.directory
    path, stored_id = directory / _INSTALLATION_ID, session.get(StoreProperty, _INSTALLATION_ID)
    if stored_id is None:
        _check_files_have_database(store)
        (directory / "runs").mkdir(exist_ok=True)
        if not path.exists():
            with write_atomically(path, 0) as file:
                file.write(secrets.token_hex(16).encode())
            sync_directories(directory)
        session.add(StoreProperty(name=_INSTALLATION_ID, value=path.read_text()))
    elif not path.exists() or path.read_text() != stored_id.value:
        raise InputError(f"{directory} does not hold this database's files; give --data the directory that does")


def _migrate_store(store: Store) -> None:
    config = Config()
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    with store.database.engine.connect() as connection:
        _begin_exclusive(store, connection)
        config.attributes["connection"] = connection
        command.upgrade(config, FORMAT_VERSION)
        with Session(connection) as session:
            _check_installation_id(session, store)
            if store.is_shared:
                from .job_queue import migrate_queue

                migrate_queue(session)
            session.commit()
        connection.commit()


def open_store(directory: Path | None, address: str | None = None) -> Store:
    """Create or migrate the store in `directory` and return it. Rows are in PostgreSQL at `address`, else in SQLite."""
    directory = (directory or user_data_path("passlens")).resolve()
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        store = Store(directory, address or None)
        _migrate_store(store)
    except CommandError:
        raise InputError(f"{directory} was written by a newer Passlens; upgrade, or choose another --data") from None
    except DiskFull:
        raise InputError(f"cannot store runs in {directory}: its disk is full") from None
    except OSError as error:
        raise InputError(f"cannot store runs in {directory}: {error.strerror}") from None
    except DatabaseError as error:
        raise InputError(
            f"cannot open the database{'' if address else f' in {directory}'}: {format_database_error(error)}"
        ) from None
    return store
