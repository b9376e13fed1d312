import json
import shutil
import tarfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from multiprocessing import get_context
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import inspect

from passlens.app.store import schema_upgrade
from passlens.app.store.runs import NewRun, Store
from passlens.app.store.schema_upgrade import FORMAT_VERSION, MIGRATIONS, open_store
from passlens.app.store.tables import Base
from passlens.compiler.errors import InputError
from tests.app.serving import run_server

FIXTURES = Path(__file__).parent / "formats"
VERSIONS = [script.revision for script in ScriptDirectory(MIGRATIONS).walk_revisions()]
NEXT_MIGRATION = f"""
import sqlalchemy as sa
from alembic import op
revision, down_revision = "next", "{FORMAT_VERSION}"
def upgrade():
    op.add_column("runs", sa.Column("color", sa.String))
"""


def assert_run_is_served(server, run_id, expected):
    report = server.read(f"/api/runs/{run_id}")
    assert (report["name"], report["verdict"]) == (expected["name"], expected["verdict"])
    assert [step["pass"] for step in report["steps"]] == expected["passes"]
    for step in report["steps"]:
        address = f"/api/runs/{run_id}/steps/{step['index']}"
        for view in ("diff", "graph", "changes", "outputs") if step["changed"] else ():
            server.read(f"{address}/{view}")
    assert server.get(f"{address}/ir").text == expected["last_ir"]


@pytest.mark.parametrize("version", VERSIONS)
def test_store_and_export_of_each_format_open(version, tmp_path):
    with tarfile.open(FIXTURES / f"{version}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    expected = json.loads((tmp_path / "expected.json").read_text())
    with run_server(tmp_path / "data") as server:
        for run in expected["ended"]:
            assert_run_is_served(server, run["id"], run)
            imported = server.post("/api/imports", files={"file": (tmp_path / f"{run['id']}.passlens").read_bytes()})
            assert_run_is_served(server, imported.json()["id"], run)
        assert server.wait_for_run(f"/api/runs/{expected['queued']}")["verdict"] == "agrees"


def test_migrated_schema_matches_table_definitions(tmp_path, database):
    assert VERSIONS[0] == FORMAT_VERSION
    with open_store(tmp_path, database).database.engine.connect() as connection:
        options = {"include_name": lambda name, *_: "procrastinate" not in str(name)}
        assert compare_metadata(MigrationContext.configure(connection, opts=options), Base.metadata) == []


@pytest.mark.parametrize("fails", [False, True])
def test_migration_is_atomic_and_preserves_runs(tmp_path, database, monkeypatch, fails):
    store = open_store(tmp_path / "data", database)
    [run] = store.queue_runs([NewRun("kept", {}, {}, 1)])
    migrations = shutil.copytree(MIGRATIONS, tmp_path / "migrations")
    (migrations / "versions" / "next.py").write_text(NEXT_MIGRATION + "    op.execute('invalid')\n" * fails)
    with monkeypatch.context() as patch:
        patch.setattr(schema_upgrade, "MIGRATIONS", migrations)
        patch.setattr(schema_upgrade, "FORMAT_VERSION", "next")
        with pytest.raises(InputError) if fails else nullcontext():
            open_store(store.directory, database)
    assert ("color" in [column["name"] for column in inspect(store.database.engine).get_columns("runs")]) != fails
    assert store.get_run(run.id).name == "kept"
    if not fails:
        with pytest.raises(InputError, match="written by a newer Passlens"):
            open_store(store.directory, database)


def test_empty_database_is_refused_for_directory_with_runs(tmp_path, postgres):
    open_store(tmp_path, postgres.create_database()).queue_runs([NewRun("kept", {}, {}, 1)])
    empty_database = postgres.create_database()
    with pytest.raises(InputError, match=r"the database is empty, but .* holds the runs of another one"):
        open_store(tmp_path, empty_database)
    assert inspect(Store(tmp_path, empty_database).database.engine).get_table_names() == []


def test_sqlite_directory_can_be_reused_with_postgresql(tmp_path, postgres):
    [run] = open_store(tmp_path).queue_runs([NewRun("kept", {}, {}, 1)])
    assert open_store(tmp_path, postgres.create_database()).search_runs("", 0, 1) == ([], 0)
    assert open_store(tmp_path).get_run(run.id).name == "kept"


def test_concurrent_processes_can_create_store(tmp_path, database):
    with ProcessPoolExecutor(3, get_context("spawn")) as processes:
        stores = [*processes.map(open_store, [tmp_path] * 3, [database] * 3)]
    assert stores[0].search_runs("", 0, 1) == ([], 0)


def test_non_database_file_is_rejected_unmodified(tmp_path):
    (tmp_path / "passlens.db").write_text("notes " * 100)
    with pytest.raises(InputError, match="not a database"):
        open_store(tmp_path)
    assert (tmp_path / "passlens.db").read_text() == "notes " * 100
