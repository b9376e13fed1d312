import io
import tarfile
from pathlib import Path

import numpy as np

from tests.app.serving import DENSE, EXAMPLES

MISCOMPILE = (EXAMPLES / "00-miscompile.tar.xz").read_bytes()
NEGATE = "HloModule m\nENTRY e {\n  x = f32[3] parameter(0)\n  ROOT y = f32[3] negate(x)\n}"


def build_npz(*arrays):
    np.savez(file := io.BytesIO(), *(np.array(x, np.float32) for x in arrays))
    return file.getvalue()


def test_invalid_module_is_rejected_with_source_position(server):
    response = server.upload_file(NEGATE.replace("negate(x)", "negate(z)"), "mine.hlo")
    error = response.json()["error"]
    assert (response.status_code, error["file"], error["line"]) == (400, "mine.hlo", 4)
    assert "negate(z)" in error["excerpt"]


def test_misspelled_pass_is_rejected(server):
    assert "did you mean 'cse'" in server.upload_file(NEGATE, passes="csee").json()["error"]["message"]


def test_each_part_of_a_file_is_a_run(server):
    runs = server.upload_file(f"{NEGATE}\n// -----\n{DENSE}", "two.hlo", passes="dce").json()["runs"]
    reports = [server.wait_for_run(f"/api/runs/{run['id']}") for run in runs]
    assert [(r["name"], r["module"]) for r in reports] == [("two.hlo, part 1", "m"), ("two.hlo, part 2", "dense_layer")]


def test_files_with_same_name_create_separate_runs(server):
    assert len(server.upload_file(NEGATE, "m.hlo", [("file", ("m.hlo", DENSE))], passes="dce").json()["runs"]) == 2


def test_dump_uploaded_as_separate_files_keeps_text_verbatim(server):
    with tarfile.open(fileobj=io.BytesIO(MISCOMPILE)) as archive:
        files = {member.name: archive.extractfile(member).read() for member in archive}
    first, *rest = files.items()
    report = server.trace_file(first[1], first[0], [("file", item) for item in rest])
    divergence = report["first_divergence"]
    assert (report["kind"], report["inputs"], divergence["pass"]) == ("dump", "given", "algsimp")
    assert (
        server.get(f"/api/runs/{report['id']}/steps/{divergence['step']}/ir").content == files[divergence["snapshot"]]
    )
    name = next(name for name in report["attachments"] if "memory" in name)
    assert server.get(f"/api/runs/{report['id']}/file", params={"name": name}).content in files.values()


def test_an_edited_run_keeps_the_inputs(server):
    first = server.trace_file(NEGATE, files=[("inputs", ("in.npz", build_npz([1, 2, 3])))], passes="dce")
    edited = server.trace_file(
        NEGATE.replace("negate", "abs"), passes="dce", origin=f"{first['id']}:0", same_inputs="true"
    )
    assert server.read(f"/api/runs/{edited['id']}/steps/0/outputs")[0]["max"] == 3
    comparison = server.read(f"/api/runs/{edited['id']}/comparison", other=first["id"])
    outputs = comparison["outputs"]
    assert (comparison["parting"], outputs["result"], outputs["max_error"]) == (0, "different", 2)
    assert "output 0 was -3 and is 3" in outputs["reason"] and outputs["first_difference"]["counterpart"]
    assert server.read(f"/api/runs/{edited['id']}/comparison", other=first["id"], outputs=False)["outputs"] is None


def test_only_miscompile_example_diverges(server):
    examples = server.read("/api/examples")
    runs = [
        server.submit_run(
            server.get(f"/api/examples/{e['name']}").content, e["name"], passes=e["passes"], target=e["target"]
        )
        for e in examples
    ]
    assert [server.wait_for_run(run)["verdict"] for run in runs] == ["diverges"] + ["agrees"] * (len(examples) - 1)
    assert server.get("/api/examples/00-miscompile.txt").status_code == 404


def test_every_route_is_in_the_manual(server):
    manual = (Path(__file__).parents[3] / "docs" / "api.md").read_text()
    paths = [path for path in server.read("/openapi.json")["paths"] if path.startswith("/api/")]
    assert [path for path in paths if f"/{path.rpartition('/')[2]}`" not in manual] == []


def test_deleted_run_is_not_served_from_response_cache(server):
    run = f"/api/runs/{server.trace_file(NEGATE, passes='dce')['id']}"
    first, second = (server.get(f"{run}/steps/0/graph") for _ in range(2))
    assert (second.content, second.headers["content-type"]) == (first.content, "application/json")
    server.delete(run)
    assert server.get(f"{run}/steps/0/graph").status_code == 404
