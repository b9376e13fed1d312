"""A real `passlens serve`, for tests."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

SOURCE = Path(__file__).parents[2] / "src"
EXAMPLES = SOURCE / "passlens" / "app" / "examples"
MOCK_GPU_ENVIRONMENT = {"PYTHONPATH": os.pathsep.join((str(SOURCE), str(Path(__file__).parent / "jobs" / "mocks")))}
"""The environment for two mock GPUs, in which a run's name selects a fault to inject."""
DENSE = (EXAMPLES / "01-dense-layer.hlo").read_text()
_TIMEOUT_SECONDS = float(os.environ.get("TEST_TIMEOUT", "180"))


def _poll_until_timeout():
    """Yield at growing intervals, so that polling a long run takes little CPU time from its worker."""
    start = time.monotonic()
    while (elapsed := time.monotonic() - start) < _TIMEOUT_SECONDS:
        yield
        time.sleep(min(0.01 + elapsed / 10, 0.25))


class Server(httpx.Client):
    def __init__(self, process):
        self.process = process
        self.address = process.stdout.readline().split()[-1]
        # The server closes an idle connection after 5 s, which would race with its reuse at the default expiry.
        limits = httpx.Limits(keepalive_expiry=1)
        super().__init__(base_url=self.address, timeout=_TIMEOUT_SECONDS, limits=limits, trust_env=False)

    def upload_file(self, content, name="module.hlo", files=(), **options):
        return self.post("/api/runs", files=[("file", (name, content)), *files], data=options)

    def submit_run(self, content, name="module.hlo", files=(), **options):
        """Upload `content` and return the API path of the first run."""
        response = self.upload_file(content, name, files, **options)
        assert response.status_code == 202, response.text
        return "/api/runs/" + response.json()["runs"][0]["id"]

    def read(self, path, **query):
        response = self.get(path, params=query)
        assert response.status_code == 200, response.text
        return response.json()

    def wait_for_run(self, path, until=lambda report: report["status"] not in ("queued", "running")):
        for _ in _poll_until_timeout():
            if until(report := self.read(path)):
                return report
        raise AssertionError(f"timed out waiting for {path}: {report}")

    def trace_file(self, content, name="module.hlo", files=(), **options):
        return self.wait_for_run(self.submit_run(content, name, files, **options))


def launch_passlens(*arguments, wrapper=(), stderr=None, **environment):
    """Start the `passlens` command, without the user's PASSLENS_* variables."""
    # Without cached bytecode, each server and each fork server would compile a thousand modules again.
    excluded = ("PASSLENS_", "PYTHONDONTWRITEBYTECODE")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(excluded)}
    # Under the default iteration limit, `build_slow_module` would finish within seconds.
    defaults = {"PYTHONPATH": str(SOURCE), "BROWSER": "true", "PASSLENS_MAX_ITERATIONS": str(10**12)}
    return subprocess.Popen(
        [*wrapper, sys.executable, "-c", "from passlens.app.cli import main; main()", *arguments],
        env=inherited | defaults | environment,
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
    )


def stop_process(process):
    process.terminate()
    try:
        process.wait(_TIMEOUT_SECONDS)
    finally:
        process.kill()


@contextmanager
def run_passlens(*arguments, **settings):
    with launch_passlens(*arguments, **settings) as process:
        try:
            yield process
        finally:
            stop_process(process)


@contextmanager
def run_server(data, *arguments, **settings):
    with (
        run_passlens("serve", "--port", "0", "--data", data, *arguments, **settings) as process,
        Server(process) as server,
    ):
        yield server


@contextmanager
def run_worker(data, database, *arguments, **settings):
    with run_passlens("worker", "--data", data, "--database", database, *arguments, **settings) as process:
        assert process.stdout.readline().startswith("Taking runs")
        yield process


def get_startup_error(*arguments, **settings):
    """Return the stderr of a command that must exit with code 2."""
    with run_passlens(*arguments, stderr=subprocess.PIPE, **settings) as process:
        _, message = process.communicate(timeout=_TIMEOUT_SECONDS)
    assert process.returncode == 2, message
    return message


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(predicate):
    """Poll `predicate` and return its first true result."""
    for _ in _poll_until_timeout():
        if result := predicate():
            return result
    raise AssertionError(f"timed out waiting for {predicate}")


def is_running(report):
    return report["status"] == "running"


def get_worker_pid(report):
    """Return the id of the process that executed the run. The mock environment stores it as the module's name."""
    return report["module"]


def get_step_path(report, pass_name):
    """Return the API path of the first step in which `pass_name` changed the module."""
    index = next(step["index"] for step in report["steps"] if step["pass"] == pass_name and step["changed"])
    return f"/api/runs/{report['id']}/steps/{index}"


def build_slow_module(iteration_count=10**9):
    """Return a module whose loop runs for longer than any test's timeout."""
    return f"""HloModule slow
more {{
  seen = s32[] parameter(0)
  limit = s32[] constant({iteration_count})
  ROOT below = pred[] compare(seen, limit), direction=LT
}}
count {{
  done = s32[] parameter(0)
  one = s32[] constant(1)
  ROOT next = s32[] add(done, one)
}}
ENTRY main {{
  zero = s32[] constant(0)
  ROOT loop = s32[] while(zero), condition=more, body=count
}}"""
