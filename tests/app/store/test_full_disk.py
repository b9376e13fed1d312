"""The data directory is a small tmpfs in the server's own mount namespace."""

import contextlib
import shutil
import subprocess
from pathlib import Path

import pytest

from passlens.app.store.atomic_write import RESERVED_BYTES
from tests.app.serving import DENSE, build_slow_module, is_running, run_server

MOUNT = 'mount -t tmpfs -o size=48m tmpfs "$0" && exec "$@"'


@pytest.fixture
def small_disk_server(tmp_path):
    wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", MOUNT, tmp_path]
    if not shutil.which("unshare") or subprocess.run([*wrapper, "true"]).returncode:
        pytest.skip("a private file system needs Linux with user namespaces")
    with run_server(tmp_path, "--workers", "1", wrapper=wrapper) as server:
        yield server, Path(f"/proc/{server.process.pid}/root{tmp_path}") / "filler"


def fill_disk(filler, free_bytes):
    with contextlib.suppress(OSError), filler.open("ab", buffering=0) as file:
        file.write(bytes(shutil.disk_usage(filler.parent).free - free_bytes))


def test_full_disk_rejects_uploads_and_preserves_runs(small_disk_server):
    server, filler = small_disk_server
    kept, deleted = server.trace_file(DENSE), server.trace_file(DENSE)
    text = server.get(f"/api/runs/{kept['id']}/steps/3/ir").text
    for free_bytes in (RESERVED_BYTES // 2, 0):
        fill_disk(filler, free_bytes)
        response = server.upload_file(DENSE)
        assert response.status_code == 507
        assert "disk is full" in response.json()["error"]["message"]
        assert server.read(f"/api/runs/{kept['id']}") == kept
        assert server.get(f"/api/runs/{kept['id']}/steps/3/ir").text == text
    assert server.delete(f"/api/runs/{deleted['id']}").status_code == 204
    filler.unlink()
    assert server.trace_file(DENSE)["verdict"] == "agrees"
    assert server.read("/api/runs")["total"] == 2


def test_run_fails_with_cause_when_disk_is_full(small_disk_server):
    server, filler = small_disk_server
    blocking_run, run = server.submit_run(build_slow_module()), server.submit_run(DENSE)
    server.wait_for_run(blocking_run, is_running)
    fill_disk(filler, RESERVED_BYTES // 2)
    server.post(f"{blocking_run}/cancel")
    report = server.wait_for_run(run)
    assert (report["status"], report["verdict"]) == ("failed", "unchecked")
    assert "disk is full" in report["problem"]
