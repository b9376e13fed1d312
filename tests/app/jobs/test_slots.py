"""A failing run reports its cause and keeps its steps, and the next run succeeds."""

import pytest

from tests.app.serving import DENSE, MOCK_GPU_ENVIRONMENT, get_worker_pid, run_server

SHORT_RUN_OPTIONS = {"passes": "cse,dce,algsimp", "device": "cuda"}


@pytest.fixture(scope="module")
def mock_gpu_server(tmp_path_factory):
    settings = {"CUDA_VISIBLE_DEVICES": "1", "PASSLENS_MAX_MEMORY": "600MB", **MOCK_GPU_ENVIRONMENT}
    with run_server(tmp_path_factory.mktemp("data"), **settings) as server:
        yield server


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (
            "crash_process",
            "lost its worker 3 times, and is not tried again; the last time, the worker was killed by SIGSEGV",
        ),
        ("leak_memory", "over the limit of 600 MB of memory; PASSLENS_MAX_MEMORY sets it"),
        ("raise_memory_error", "it ran out of memory (Out of memory allocating"),
        ("raise_gpu_fault", "the GPU faulted: cudaErrorIllegalAddress"),
        ("time_out_kernel", "add-fusion.1 has not ended"),
    ],
)
def test_failure_is_isolated_and_process_is_replaced(mock_gpu_server, name, cause):
    assert_failure_is_isolated(mock_gpu_server, name, cause)


def test_timeout_is_isolated(tmp_path):
    """It has its own server, since on a busy machine the limit would end the other tests' runs too."""
    with run_server(tmp_path, CUDA_VISIBLE_DEVICES="1", PASSLENS_MAX_TIME="6s", **MOCK_GPU_ENVIRONMENT) as server:
        assert_failure_is_isolated(
            server, "block_forever", "over the limit of 6 s of running time; PASSLENS_MAX_TIME sets it"
        )


def assert_failure_is_isolated(mock_gpu_server, name, cause):
    report = mock_gpu_server.trace_file(DENSE, name, **SHORT_RUN_OPTIONS)
    assert (report["status"], report["verdict"]) == ("failed", "unchecked")
    assert cause in report["problem"]
    assert len(report["steps"]) == 2
    assert mock_gpu_server.get(f"/api/runs/{report['id']}/steps/1/ir").text.startswith("HloModule")
    next_report = mock_gpu_server.trace_file(DENSE, **SHORT_RUN_OPTIONS)
    assert next_report["verdict"] == "agrees"
    assert get_worker_pid(next_report) != get_worker_pid(report)


def test_asynchronous_gpu_fault_fails_run(mock_gpu_server):
    report = mock_gpu_server.trace_file(DENSE, "set_gpu_fault", **SHORT_RUN_OPTIONS)
    assert report["status"] == "failed"
    assert "the GPU faulted" in report["problem"]
    assert mock_gpu_server.trace_file(DENSE, **SHORT_RUN_OPTIONS)["verdict"] == "agrees"


def test_healthy_process_is_reused_on_its_gpu(mock_gpu_server):
    first, second = (
        mock_gpu_server.trace_file(DENSE, **SHORT_RUN_OPTIONS),
        mock_gpu_server.trace_file(DENSE, passes="cse", device="auto"),
    )
    assert (get_worker_pid(first), "1") == (get_worker_pid(second), second["device"])


def test_server_without_gpu_rejects_cuda(tmp_path):
    with run_server(tmp_path, CUDA_VISIBLE_DEVICES="") as server:
        assert "no GPU is available" in server.upload_file(DENSE, device="cuda").json()["error"]["message"]
