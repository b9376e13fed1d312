import json

from prometheus_client.parser import text_string_to_metric_families

from tests.app.serving import DENSE, build_slow_module, is_running, run_server, wait_until


def test_metrics_and_logs_describe_runs_without_module_text(tmp_path):
    log, scratch = tmp_path / "log", tmp_path / ("a directory with a path too long for a socket" * 2)
    scratch.mkdir()
    settings = {"PASSLENS_LOG": "info", "TMPDIR": str(scratch)}
    with log.open("w") as file, run_server(tmp_path / "data", "--workers", "1", stderr=file, **settings) as server:
        done = server.trace_file(DENSE, "secret.hlo", passes="cse")
        server.read(f"/api/runs/{done['id']}/steps/0/search", q="secret")
        server.upload_file("HloModule secret\nENTRY secret {")
        server.wait_for_run(server.submit_run(build_slow_module()), is_running)
        server.submit_run(DENSE)
        metrics = server.get("/metrics").text
        server.process.kill()
    samples = {
        (sample.name, *sorted(sample.labels.values())): sample.value
        for family in text_string_to_metric_families(metrics)
        for sample in family.samples
    }
    assert [samples["passlens_runs", "auto", status] for status in ("queued", "running", "done", "failed")] == [
        1,
        1,
        1,
        0,
    ]
    assert samples["passlens_workers", "cpu"] == 1
    assert samples["passlens_queue_wait_seconds",] > 0
    assert samples["passlens_request_seconds_count", "/api/runs", "202", "POST"] == 3
    assert samples["passlens_request_seconds_count", "/api/runs/{id}/steps/{n}/search", "200", "GET"] == 1
    events = [json.loads(line) for line in log.read_text().splitlines()]
    assert {"run started", "run ended", "request"} <= {e["event"] for e in events if e.get("run") == done["id"]}
    assert "secret" not in log.read_text() + metrics
    assert wait_until(lambda: not any(scratch.glob("passlens-*"))), "a killed server left temporary files"


def test_error_response_has_message_and_source_position(server):
    error = server.upload_file("HloModule m\nENTRY e {\n  ROOT x = f32[] negate(y)\n}", "mine.hlo").json()["error"]
    assert (error["file"], error["line"]) == ("mine.hlo", 3)
    assert server.get("/api/queue?limit=0").json()["error"]["field"] == "limit"
    assert server.get("/nowhere").json()["error"]["message"] == "Not Found"
    assert "GET" in server.put("/api/queue").headers["allow"]
