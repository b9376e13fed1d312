import io
from xml.etree import ElementTree

import numpy as np
import pytest

from passlens.app.jobs.trace_job import store_timings
from passlens.app.store.runs import NewRun
from passlens.app.store.schema_upgrade import open_store
from passlens.app.store.tables import StoredStep
from passlens.compiler.driver.tracer import Tracer
from passlens.compiler.importers.builtin_pipeline import create_pipeline_source
from passlens.compiler.passes.pass_manager import parse_passes
from passlens.compiler.profiling.kernel_timing import KernelTimer
from tests.app.serving import DENSE, EXAMPLES, get_step_path
from tests.support import WITHOUT_TF32, as_module


@pytest.fixture(scope="module")
def dense_report(server):
    return server.trace_file(DENSE)


def test_rules_route_lists_rewrites_and_declines(server):
    report = server.trace_file((EXAMPLES / "02-unfused-bias.hlo").read_text(), passes="gemm-rewriter")
    rules = server.read(get_step_path(report, "gemm-rewriter") + "/rules")
    assert "fold-bias-into-gemm" in [rewrite["rule"] for rewrite in rules["rewrites"]]
    assert any("two users" in decline["reason"] for decline in rules["declines"])


def test_every_change_of_every_step_can_be_drawn_and_inspected(server, dense_report):
    for step in dense_report["steps"]:
        step_path = f"/api/runs/{dense_report['id']}/steps/{step['index']}"
        for number, group in enumerate(server.read(f"{step_path}/changes")["groups"]):
            graph = server.read(f"{step_path}/graph", group=number, index=-1)
            assert graph["centre"] and all(node["width"] > 0 for node in graph["nodes"])
            name = group["instructions"][0]
            assert server.read(f"{step_path}/instruction", name=name)["trail"][step["index"]] == name


def test_instruction_is_tracked_from_input_to_kernel(server, dense_report):
    last = len(dense_report["steps"]) - 1
    name = server.read(f"/api/runs/{dense_report['id']}/steps/0/instruction", name="product")["trail"][last]
    kernels = server.read(f"/api/runs/{dense_report['id']}/steps/{last}/kernels")
    assert kernels["clock"] == "cpu" and kernels["seconds"] > 0
    assert {kernel["name"]: kernel["role"] for kernel in kernels["kernels"]}[name] == "library"


def test_value_statistics_match_npy_download(server, dense_report):
    step_path = f"/api/runs/{dense_report['id']}/steps/0"
    x, weights, product = (
        np.load(io.BytesIO(server.get(f"{step_path}/value.npy", params={"name": name}).content))
        for name in ("x", "weights", "product")
    )
    np.testing.assert_allclose(product, x @ weights, atol=1e-4)
    value = server.read(f"{step_path}/value", name="product", at=[3, 5])
    assert value["statistics"]["after"]["max"] == product.max()
    assert np.float32(value["statistics"]["after"]["element"]) == product[3, 5]


def test_drift_shows_at_declared_precision_and_not_in_float64(server, dense_report):
    step_path = get_step_path(dense_report, "gemm-rewriter") + "/value"
    declared, float64 = (server.read(step_path, name="energy", float64=flag)["statistics"] for flag in (False, True))
    assert declared["difference"]["deviation"] > 1e-5 > 1e-10 > float64["difference"]["deviation"]


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("^zeros?\\b", {"zero", "zeros"}),
        ("broadcast.*DENSE/bias", {"rows"}),
        ("f32\\[64,", {"weights"}),
        ("(a*)*z$", set()),
    ],
)
def test_search_takes_a_pattern(server, dense_report, pattern, names):
    response = server.read(f"/api/runs/{dense_report['id']}/steps/0/search", q=pattern)
    assert {match["name"] for match in response["matches"]} == names


def test_invalid_pattern_reports_syntax_error(server, dense_report):
    assert "missing ]" in server.read(f"/api/runs/{dense_report['id']}/steps/0/search", q="absent[")["problem"]


def test_user_text_is_escaped_in_svg(server):
    scope = "<b>&amp;\\\\N{x}|"
    report = server.trace_file(DENSE.replace("dense/", f"{scope}/"), passes="dce")
    svg = server.get(f"/api/runs/{report['id']}/steps/0/graph.svg", params={"scopes": True}).text
    assert scope.replace("\\\\", "\\") in "".join(ElementTree.fromstring(svg).itertext())


@pytest.mark.parametrize("path", ["steps/99/ir", "steps/0/instruction?name=nobody", "steps/0/graph?group=7"])
def test_missing_resource_returns_404(server, dense_report, path):
    assert server.get(f"/api/runs/{dense_report['id']}/{path}").status_code == 404


def test_timings_are_added_to_steps_that_are_already_stored(tmp_path):
    store = open_store(tmp_path)
    store.queue_runs([NewRun("run", {}, {}, 3)])
    run = store.claim_run("me", ["auto"])
    steps = list(Tracer(create_pipeline_source(as_module(DENSE), parse_passes("dce,fusion"), 70), WITHOUT_TF32).run())
    for step in steps:
        store.add_step(run, StoredStep(run_id=run.id, number=step.index, summary={}, attachments={}), {})
    store_timings(store, run, steps, KernelTimer(WITHOUT_TF32))
    first, unchanged, fused = (step.summary["run_seconds"] for step in store.list_steps(run.id))
    assert first == unchanged != fused > 0
