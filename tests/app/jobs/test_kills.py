"""Seeded `kill -9`s of every kind of process, while runs are uploaded, executed and read.

KILL_ROUNDS multiplies the number of kills, and KILL_SEED changes their order and timing.
"""

import itertools
import os
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import psutil
import pytest
from sqlalchemy import text

from passlens.app.store.runs import MAX_WORKER_FAILURES, Store
from tests.app.serving import DENSE, Server, launch_passlens, stop_process, wait_until

SEED = int(os.environ.get("KILL_SEED", "1"))
ROUND_COUNT = int(os.environ.get("KILL_ROUNDS", "1"))
LOCAL_KILLS = {"server": 3, "children": 3}
TEAM_KILLS = {"server": 2, "worker": 3, "children": 2, "database": 3}
_MAX_QUEUE_LENGTH = 12
_MAX_UPLOADS = 5000
_ENDED = "('done', 'failed', 'cancelled')"
_RECORD_ENDING = "INSERT INTO endings VALUES (NEW.id)"
_TRIGGER = f"CREATE TRIGGER note AFTER UPDATE OF status ON runs FOR EACH ROW WHEN (NEW.status IN {_ENDED})"
_AUDIT = {
    "sqlite": [f"{_TRIGGER} BEGIN {_RECORD_ENDING}; END"],
    "postgresql": [
        f"CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN {_RECORD_ENDING}; RETURN NULL; END'",
        f"{_TRIGGER} EXECUTE FUNCTION note()",
    ],
}


class Installation(ExitStack):
    """A server, with two workers if it has PostgreSQL. Each killed process is restarted."""

    def __init__(self, data, database):
        super().__init__()
        self._options = ["--data", data, *(["--database", database] if database else [])]
        # The longest outage exceeds the lease.
        self._outage_seconds = itertools.cycle([0, 0.5, 3])
        self.start_server()
        self.workers = [self._start_process("worker", "--workers", "1") for _ in range(2 if database else 0)]

    def _start_process(self, *arguments):
        process = self.enter_context(
            launch_passlens(*arguments, *self._options, PASSLENS_LEASE="2", PASSLENS_LOG="error")
        )
        self.callback(stop_process, process)
        return process

    def start_server(self):
        self.server = self.enter_context(Server(self._start_process("serve", "--port", "0")))

    def kill_target(self, target, rng, postgres):
        if target == "server":
            self.server.process.kill()
            self.server.process.wait()
            self.start_server()
        elif target == "worker":
            self.workers.pop(rng.randrange(2)).kill()
            self.workers.append(self._start_process("worker", "--workers", "1"))
            self.workers[-1].stdout.readline()
        elif target == "database":
            with postgres.simulate_outage():
                time.sleep(next(self._outage_seconds))
        else:
            for process in (self.server.process, *self.workers):
                fork_servers = psutil.Process(process.pid).children()
                for child in (child for parent in fork_servers for child in parent.children()):
                    with suppress(psutil.NoSuchProcess):
                        child.kill()


def summarize_report(report):
    return report["verdict"], [(step["index"], step["pass"], step["check"]) for step in report["steps"]]


class LoadGenerator:
    """Clients that keep the queue full, and read each run's newest step as soon as it is listed."""

    def __init__(self, installation):
        self._installation, self.stop = installation, threading.Event()
        server = installation.server
        reference = server.trace_file(DENSE, passes="optimize")
        self.expected = summarize_report(reference)
        self.texts = [server.get(f"/api/runs/{reference['id']}/steps/{n}/ir").text for n, _, _ in self.expected[1]]
        self.accepted, self.steps_read = [reference["id"]], 0

    def repeat_until_stopped(self, action):
        while not self.stop.wait(0.02):
            with suppress(httpx.TransportError):
                action(self._installation.server)

    def upload_module(self, server):
        queue = server.get("/api/queue")
        if queue.is_success and queue.json()["total"] < _MAX_QUEUE_LENGTH and len(self.accepted) < _MAX_UPLOADS:
            response = server.upload_file(DENSE, passes="optimize")
            assert response.status_code in (202, 503) or "SIGKILL" in response.text, response.text
            self.accepted += [run["id"] for run in response.json().get("runs", ())]

    def read_latest_step(self, server):
        for worker in server.get("/api/queue").json().get("workers", ()):
            run = worker["run"] and f"/api/runs/{worker['run']['id']}"
            if run and (steps := server.get(run).json().get("steps")):
                assert [step["index"] for step in steps] == [*range(len(steps))]
                response = server.get(f"{run}/steps/{len(steps) - 1}/ir")
                if response.is_success:
                    assert response.text == self.texts[len(steps) - 1]
                    self.steps_read += 1
                else:
                    # The database is down, or the run has restarted.
                    assert response.status_code == 503 or "has no step" in response.text, response.text


@pytest.mark.slow
def test_every_accepted_run_ends_exactly_once(database, tmp_path, request):
    postgres = request.getfixturevalue("postgres") if database else None
    rng, store = random.Random(SEED), Store(tmp_path, database)
    targets = [*Counter(TEAM_KILLS if database else LOCAL_KILLS).elements()] * ROUND_COUNT
    rng.shuffle(targets)
    with Installation(tmp_path, database) as installation, ThreadPoolExecutor() as threads:
        with store.database.transaction() as session:
            for statement in ("CREATE TABLE endings (id TEXT)", *_AUDIT[store.database.engine.name]):
                session.execute(text(statement))
        clients = LoadGenerator(installation)
        futures = [
            threads.submit(clients.repeat_until_stopped, action)
            for action in (clients.upload_module, clients.read_latest_step)
        ]
        try:
            for target in targets:
                wait_until(
                    lambda before=clients.steps_read: clients.steps_read > before or any(a.done() for a in futures)
                )
                time.sleep(rng.uniform(0, 0.8))
                installation.kill_target(target, rng, postgres)
        finally:
            clients.stop.set()
        for future in futures:
            future.result()
        wait_until(lambda: not any(status in ("queued", "running") for status, _ in store.count_runs()))

        runs, _ = store.search_runs("", 0, 2 * _MAX_UPLOADS)
        assert set(clients.accepted) <= {run.id for run in runs}
        with store.database.transaction() as session:
            assert Counter(session.scalars(text("SELECT id FROM endings"))) == {run.id: 1 for run in runs}
        for run in runs:
            if run.failure_count < MAX_WORKER_FAILURES:
                assert summarize_report(installation.server.read(f"/api/runs/{run.id}")) == clients.expected, (
                    run.problem
                )
                blobs = store.get_blobs(run.id)
                assert [
                    blobs.get_blob(step.attachments["ir"]).decode() for step in store.list_steps(run.id)
                ] == clients.texts
            else:
                assert "lost its worker 3 times" in run.problem
        interrupted = sum(run.failure_count for run in runs)
        print(f"{len(targets)} kills, {len(runs)} runs, {interrupted} interruptions, {clients.steps_read} steps read")
        assert interrupted >= len(targets) // 4, f"only {interrupted} of {len(targets)} kills interrupted a run"
