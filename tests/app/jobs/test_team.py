"""A web server and workers as separate processes, on one PostgreSQL and one directory."""

import json
import signal
from types import SimpleNamespace

import pytest

from tests.app.serving import (
    DENSE,
    MOCK_GPU_ENVIRONMENT,
    get_startup_error,
    get_worker_pid,
    is_running,
    run_server,
    run_worker,
    wait_until,
)

LEASE = {"PASSLENS_LEASE": "3"}


@pytest.fixture(scope="module")
def installation(postgres, tmp_path_factory):
    database, data = postgres.create_database(), tmp_path_factory.mktemp("data")

    def start_worker(*arguments, **settings):
        return run_worker(data, database, *arguments, **LEASE, **MOCK_GPU_ENVIRONMENT, **settings)

    with run_server(data, "--database", database, **LEASE) as server:
        yield SimpleNamespace(server=server, start_worker=start_worker, data=data, database=database)


@pytest.fixture
def team(installation):
    """A server with no runs and no workers."""
    yield installation
    server = installation.server
    for run in server.read("/api/runs")["runs"]:
        server.delete(f"/api/runs/{run['id']}").raise_for_status()
    wait_until(lambda: not server.read("/api/queue")["workers"])


def submit_hanging_run(server, device="cpu"):
    run = server.submit_run(DENSE, "block_forever", passes="cse,dce", device=device)
    return run, server.wait_for_run(run, lambda report: len(report["steps"]) == 2)


def test_cuda_run_waits_for_gpu_worker(team):
    server = team.server
    assert "No worker is running" in server.get("/queue").text
    gpu_run = server.submit_run(DENSE, "<b>wants a GPU</b>", passes="cse", device="cuda")
    with team.start_worker("--device", "cpu"):
        for device in ("auto", "cpu"):
            assert server.trace_file(DENSE, passes="cse", device=device)["device"] == ""
        assert server.read(gpu_run)["status"] == "queued"
        page = server.get("/queue").text
        assert "&lt;b&gt;wants a GPU" in page
        assert "no GPU worker is running" in page
        with team.start_worker("--workers", "0", CUDA_VISIBLE_DEVICES="1"):
            report = server.wait_for_run(gpu_run)
            assert (report["verdict"], report["device"]) == ("agrees", "1")
            assert sorted(str(w["gpu"]) for w in server.read("/api/queue")["workers"]) == ["Mock GPU 1", "None", "None"]
    assert server.read("/api/queue")["workers"] == []


def test_gpu_executes_one_run_at_a_time(team):
    server = team.server
    with team.start_worker("--workers", "0"):
        (first, first_report), (_, second_report) = (
            submit_hanging_run(server, "cuda"),
            submit_hanging_run(server, "cuda"),
        )
        assert {first_report["device"], second_report["device"]} == {"0", "1"}
        third = server.submit_run(DENSE, passes="cse", device="cuda")
        second_worker = "worker", "--data", team.data, "--database", team.database, "--device", "cuda"
        assert "other workers have them all" in get_startup_error(*second_worker, **MOCK_GPU_ENVIRONMENT)
        queue = server.read("/api/queue")
        assert [worker["run"]["name"] for worker in queue["workers"]] == ["block_forever", "block_forever"]
        assert [f"/api/runs/{run['id']}" for run in queue["waiting"]] == [third]
        server.post(f"{first}/cancel")
        assert server.wait_for_run(third)["device"] == first_report["device"]


def test_terminated_worker_requeues_run_without_counting_death(team):
    with team.start_worker() as worker:
        run, _ = submit_hanging_run(team.server)
    assert worker.returncode == 0
    assert [waiting["deaths"] for waiting in team.server.read("/api/queue")["waiting"]] == [0]
    with team.start_worker():
        team.server.wait_for_run(run, is_running)


def test_worker_with_expired_lease_cannot_finish_run(team):
    server = team.server
    with team.start_worker("--workers", "1", "--device", "cpu") as suspended:
        run, before = submit_hanging_run(server)
        suspended.send_signal(signal.SIGSTOP)
        try:
            server.wait_for_run(run, lambda report: report["status"] == "queued")
        finally:
            suspended.send_signal(signal.SIGCONT)
        after = server.wait_for_run(run, lambda report: get_worker_pid(report) not in (None, get_worker_pid(before)))
        assert after["status"] == "running"
        assert server.read("/api/queue")["workers"][0]["run"]["deaths"] == 1


def test_database_outage_does_not_restart_run(team, postgres):
    server = team.server
    with team.start_worker("--device", "cpu"):
        run, before = submit_hanging_run(server)
        with postgres.simulate_outage():
            for response in (server.get(run), server.upload_file(DENSE)):
                assert response.status_code == 503
                assert "the database cannot be used" in response.json()["error"]["message"]
        assert server.trace_file(DENSE, passes="cse")["verdict"] == "agrees"
        assert server.read(run) == before


def test_run_that_crashes_every_worker_fails_with_cause(team, tmp_path):
    with (tmp_path / "log").open("w") as log, team.start_worker(stderr=log):
        report = team.server.trace_file(DENSE, "crash_process", passes="cse,dce")
        assert "lost its worker 3 times" in report["problem"]
        wait_until(lambda: (tmp_path / "log").read_text().count("SIGSEGV") == 3)
    events = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert [event["attempt"] for event in events if event["event"] == "run started"] == [1, 2, 3]


def test_worker_reports_invalid_settings(team, tmp_path):
    def get_error(database, data=team.data):
        return get_startup_error("worker", "--data", data, "--database", database)

    assert "needs the server's --database" in get_startup_error("worker")
    assert "does not hold this database's files" in get_error(team.database, tmp_path / "other")
    assert "must look like postgresql://" in get_error("sqlite:///runs.db")
    message = get_error(f"postgresql://someone:hunter2@/runs?host={tmp_path}")
    assert "cannot open the database" in message
    assert "hunter2" not in message
