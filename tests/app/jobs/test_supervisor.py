from tests.app.serving import DENSE, build_slow_module, is_running, run_server


def test_cancelled_run_frees_its_worker(server):
    runs = [server.submit_run(build_slow_module()) for _ in range(2)]
    for run in runs:
        server.wait_for_run(run, is_running)
    for run in runs:
        report = server.post(f"{run}/cancel").json()
        assert (report["status"], report["verdict"]) == ("cancelled", "unchecked")
    assert server.trace_file(DENSE)["verdict"] == "agrees"


def test_runs_persist_after_server_is_killed(tmp_path):
    with run_server(tmp_path, "--workers", "1") as server:
        done = server.trace_file(DENSE)
        slow, queued = server.submit_run(build_slow_module()), server.submit_run(DENSE)
        server.wait_for_run(slow, is_running)
        server.process.kill()
    with run_server(tmp_path) as server:
        assert server.read(f"/api/runs/{done['id']}") == done
        assert server.wait_for_run(queued)["verdict"] == "agrees"
        server.wait_for_run(slow, is_running)
