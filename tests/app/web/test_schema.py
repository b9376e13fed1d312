"""Schemathesis sends valid and invalid requests, generated from the OpenAPI schema, to a server with a stored run."""

import os
import subprocess
import sys

import pytest

from tests.app.serving import DENSE, EXAMPLES, get_step_path, run_server


@pytest.mark.slow
def test_no_request_gets_a_server_error(database, tmp_path, server):
    pytest.importorskip("schemathesis")
    # The target may have no workers, so the run is traced on another server and imported.
    report = server.trace_file((EXAMPLES / "00-miscompile.tar.xz").read_bytes() if database else DENSE)
    exported = server.get(f"/api/runs/{report['id']}/export").content
    step = (
        report["first_divergence"]["step"] if database else int(get_step_path(report, "gemm-rewriter").split("/")[-1])
    )
    with run_server(tmp_path / "data", *(["--database", database] if database else [])) as target:
        run = target.post("/api/imports", files={"file": exported}).json()["id"]
        (tmp_path / "schemathesis.toml").write_text(
            f'[parameters]\n"path.id" = "{run}"\n"path.n" = {step}\n\n'
            '[[operations]]\ninclude-method = "DELETE"\nparameters = { "path.id" = "none" }\n'
        )
        options = ["--checks", "not_a_server_error", "--phases", "coverage,fuzzing", "--request-timeout", "120"]
        options += ["--max-examples", os.environ.get("SCHEMA_EXAMPLES", "3"), "--seed", "1"]
        command = [sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()", "run"]
        done = subprocess.run(
            [*command, f"{target.address}/openapi.json", *options, "--suppress-health-check", "all"],
            cwd=tmp_path,
            env={**os.environ, "NO_PROXY": "127.0.0.1"},
            capture_output=True,
            text=True,
        )
        print(done.stdout, done.stderr)
        assert done.returncode == 0
        metrics = target.get("/metrics").text
        assert 'route="/api/runs/{id}/steps/{n}/graph",status="200"' in metrics, "no graph request succeeded"
        assert 'status="5' not in metrics
