"""Writes the fixture for the current store format: a data directory, its runs' exports, and their expected content.

Run `python -m scripts.freeze_store` once for each format version. Never regenerate a released version's fixture.
"""

import json
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

from passlens.app.jobs.upload_validation import RunOptions, Submission, plan_submission
from passlens.app.store.schema_upgrade import FORMAT_VERSION, open_store
from tests.app.serving import EXAMPLES, run_server

MODULE, DUMP = EXAMPLES / "01-dense-layer.hlo", EXAMPLES / "00-miscompile.tar.xz"


def write_fixture(directory: Path) -> None:
    ended = []
    with run_server(directory / "data") as server:
        for path in (MODULE, DUMP):
            report = server.trace_file(path.read_bytes(), path.name, device="cpu")
            run, passes = f"/api/runs/{report['id']}", [step["pass"] for step in report["steps"]]
            (directory / f"{report['id']}.passlens").write_bytes(server.get(f"{run}/export").content)
            last_ir = server.get(f"{run}/steps/{len(passes) - 1}/ir").text
            ended.append(
                {key: report[key] for key in ("id", "name", "verdict")} | {"passes": passes, "last_ir": last_ir}
            )
    store = open_store(directory / "data")
    [queued] = store.queue_runs(
        plan_submission(Submission({MODULE.name: MODULE}, directory, RunOptions("optimize", "cpu", None))).runs
    )
    # Free database pages would still contain this host's name.
    with store.database.engine.connect() as connection:
        connection.exec_driver_sql("VACUUM")
    store.database.engine.dispose()
    (directory / "expected.json").write_text(json.dumps({"ended": ended, "queued": queued.id}))


if __name__ == "__main__":
    fixture = Path("tests/app/store/formats") / f"{FORMAT_VERSION}.tar.xz"
    with TemporaryDirectory() as scratch, tarfile.open(fixture, "x:xz") as archive:
        write_fixture(Path(scratch))
        archive.add(scratch, ".")
