"""Upgrades of Procrastinate's schema, on a real PostgreSQL."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from passlens.app.store.runs import NewRun
from passlens.app.store.schema_upgrade import open_store
from passlens.compiler.errors import InputError
from tests.app.serving import DENSE, run_server, run_worker, wait_until

psycopg = pytest.importorskip("psycopg", reason="the extra 'team' is not installed")
SchemaManager = pytest.importorskip("procrastinate.schema").SchemaManager

LAST_MIGRATION_OF_3_10 = "03.04.00_50_post_add_retry_failed_job_procedure.sql"
SCHEMA_QUERY = """
    SELECT pg_get_indexdef(indexrelid) || indisvalid FROM pg_index WHERE indrelid = 'procrastinate_jobs'::regclass
    UNION SELECT oid::regprocedure::text FROM pg_proc WHERE proname LIKE 'procrastinate%'
    UNION SELECT typname::text FROM pg_type WHERE typname LIKE 'procrastinate%'
    UNION SELECT table_name || '.' || column_name FROM information_schema.columns WHERE table_schema = 'public'
"""
BLOCKED_SESSIONS = "FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"


def query_column(database, query):
    with psycopg.connect(database) as connection:
        return sorted(row[0] for row in connection.execute(query))


def downgrade_queue(database):
    """Rebuild the queue from the migrations of Procrastinate 3.10, with a job for each run."""
    with psycopg.connect(database, autocommit=True) as connection:
        for kind, query in {
            "TABLE": "SELECT tablename FROM pg_tables WHERE tablename LIKE 'procrastinate%'",
            "FUNCTION": "SELECT oid::regprocedure FROM pg_proc WHERE proname LIKE 'procrastinate%'",
            "TYPE": "SELECT typname FROM pg_type WHERE typname LIKE 'procrastinate%'",
        }.items():
            connection.execute(f"DROP {kind} {', '.join(query_column(database, query))} CASCADE")
        for path in sorted(Path(SchemaManager.get_migrations_path()).glob("*.sql")):
            if path.name <= LAST_MIGRATION_OF_3_10:
                connection.execute(path.read_text())
        connection.execute("UPDATE facts SET value = %s WHERE name = 'queue_schema'", [LAST_MIGRATION_OF_3_10])
        connection.execute(
            "INSERT INTO procrastinate_jobs (queue_name, task_name, args) "
            "SELECT device, 'run', jsonb_build_object('run_id', id) FROM runs"
        )


@pytest.fixture
def database(postgres, tmp_path):
    open_store(tmp_path, address := postgres.create_database()).database.close()
    return address


def test_run_queued_under_procrastinate_3_10_is_executed(database, tmp_path):
    with run_server(tmp_path, "--database", database) as server:
        queued = server.submit_run(DENSE, passes="cse")
        downgrade_queue(database)
        with run_worker(tmp_path, database):
            assert server.wait_for_run(queued)["verdict"] == "agrees"
            assert server.trace_file(DENSE, passes="cse")["verdict"] == "agrees"


def test_interrupted_upgrade_changes_nothing_and_concurrent_upgrades_finish(database, tmp_path):
    current_schema = query_column(database, SCHEMA_QUERY)
    downgrade_queue(database)
    old_schema = query_column(database, SCHEMA_QUERY)
    assert old_schema != current_schema
    with ThreadPoolExecutor() as threads, psycopg.connect(database) as blocker:
        # The lock stops an upgrade at its first ALTER TABLE, after it has replaced a function and created a type.
        blocker.execute("LOCK TABLE procrastinate_jobs IN ACCESS SHARE MODE")
        interrupted = threads.submit(open_store, tmp_path, database)
        wait_until(lambda: query_column(database, f"SELECT pg_terminate_backend(pid) {BLOCKED_SESSIONS}"))
        with pytest.raises(InputError, match="cannot open the database"):
            interrupted.result()
        assert query_column(database, SCHEMA_QUERY) == old_schema

        upgrades = [threads.submit(open_store, tmp_path, database) for _ in range(3)]
        wait_until(lambda: len(query_column(database, f"SELECT pid {BLOCKED_SESSIONS}")) == 3)
    for upgrade in upgrades:
        upgrade.result().queue_runs([NewRun("new", {}, {}, 1)])
    assert query_column(database, SCHEMA_QUERY) == current_schema
    assert query_column(database, "SELECT status FROM procrastinate_jobs") == ["todo"] * 3


def test_each_migration_is_applied_once_and_downgrade_is_refused(database, tmp_path, monkeypatch):
    (tmp_path / "00.00.00_01_old.sql").write_text("invalid SQL")
    (tmp_path / "99.00.00_01_new.sql").write_text("CREATE TABLE newer (share text); INSERT INTO newer VALUES ('5%');")
    with monkeypatch.context() as patch:
        patch.setattr(SchemaManager, "get_migrations_path", lambda: str(tmp_path))
        for _ in range(2):
            open_store(tmp_path, database)
    assert query_column(database, "SELECT share FROM newer") == ["5%"]
    with pytest.raises(InputError, match="from a newer Procrastinate"):
        open_store(tmp_path, database)
