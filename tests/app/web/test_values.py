"""The values that the pages show are those that the checker compared."""

import pytest

from tests.app.serving import EXAMPLES, get_step_path
from tests.app.web.programs import CANCELLATION, LOOP_LOG, RARE_FAULT_LOG, TUPLE_LOG

SEMANTIC_TOLERANCE = 1e-9


@pytest.fixture(scope="module", params=["01-dense-layer.hlo", "03-attention.mlir", "11-convolution-block.hlo"])
def example_report(server, request):
    return server.trace_file((EXAMPLES / request.param).read_text(), request.param, target="sm_90", device="cpu")


def test_no_change_of_an_agreeing_run_differs_from_its_counterpart(server, example_report):
    compared_passes = set()
    for step in filter(lambda step: step["changed"], example_report["steps"]):
        path = f"/api/runs/{example_report['id']}/steps/{step['index']}"
        for name in {group["instructions"][0] for group in server.read(path + "/changes")["groups"]}:
            value = server.read(path + "/value", name=name, float64=True)
            if difference := value["statistics"].get("difference"):
                assert max(-difference["min"], difference["max"]) < SEMANTIC_TOLERANCE, (step["pass"], name)
                compared_passes.add(step["pass"])
            assert value["missing"].get("difference") != "the shapes differ", (step["pass"], name)
    assert {"gemm-rewriter", "fusions-to-kernels"} <= compared_passes


def test_unedited_snapshot_with_kernels_equals_its_origin(server, example_report):
    path = get_step_path(example_report, "fusions-to-kernels")
    origin = f"{example_report['id']}:{path.rpartition('/')[2]}"
    rerun = server.trace_file(server.get(path + "/module").text, "edited.mlir", passes="dce", origin=origin)
    comparison = server.read(f"/api/runs/{rerun['id']}/comparison", other=example_report["id"], outputs=False)
    assert comparison["rows"][0]["is_alike"]
    assert "passes" in [setting["name"] for setting in comparison["settings"]]


@pytest.mark.parametrize("log", [LOOP_LOG, TUPLE_LOG, RARE_FAULT_LOG], ids=["loop", "tuple", "rare"])
def test_divergence_opens_on_its_values_and_inputs(server, log):
    report = server.trace_file(log, "fault.log")
    finding = report["first_divergence"]
    path = f"/api/runs/{report['id']}/steps/{finding['step']}"
    value = server.read(path + "/value", name=finding["name"], float64=True)
    assert (value["earlier_name"], value["at"]) == (finding["counterpart"], finding["element"])
    for version in ("before", "after"):
        assert float(value["statistics"][version]["element"]) == pytest.approx(float(finding[version]), rel=1e-5)
    assert any(output["check"] == "diverges" and output["error"] != 0 for output in server.read(path + "/outputs"))
    assert server.read(path + "/graph")["centre"][0] == finding["name"]


def test_precision_locates_the_cancellation(server):
    report = server.trace_file(CANCELLATION, passes="dce")
    precision = server.read(f"/api/runs/{report['id']}/steps/0/precision", name="scaled")
    assert precision["largest_increase"] == report["first_precision_loss"]["name"] == "restored"
    assert precision["path"][-3:] == ["shifted", "restored", "scaled"]
    assert precision["errors"]["x"] == 0 < precision["errors"]["shifted"] < 0.01 < precision["errors"]["restored"]


def test_search_finds_what_the_text_shows(server):
    report = server.trace_file(CANCELLATION, passes="dce")
    for pattern in ("%restored", "bf16[64]", "bf16[", "ШАГ", "subtract(%shifted", "^RESTORED"):
        matches = server.read(f"/api/runs/{report['id']}/steps/0/search", q=pattern)
        assert "restored" in [match["name"] for match in matches["matches"]], pattern
        assert matches["problem"] is None


def test_blank_run_name_is_refused(server):
    assert server.patch(server.submit_run(CANCELLATION, passes="dce"), json={"name": " \t"}).is_client_error


def test_undefined_operand_is_located(server):
    error = server.upload_file("HloModule m\nENTRY e {\n  ROOT y = f32[] negate(absent)\n}").json()["error"]
    assert (error["line"], error["column"]) == (3, 25)
