import io
import json
import zipfile

import pytest

from tests.app.serving import DENSE, build_slow_module, is_running, run_server


@pytest.fixture(scope="module")
def exported(server):
    report = server.trace_file(DENSE, 'my "model".hlo', passes="optimize")
    response = server.get(f"/api/runs/{report['id']}/export")
    assert response.headers["content-disposition"].endswith('.hlo.passlens"')
    return report, response.content


def edit_export(content, edit):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members.pop("run.json"))
    edit(manifest, members)
    with zipfile.ZipFile(result := io.BytesIO(), "w") as archive:
        for name, member in {"run.json": json.dumps(manifest), **members}.items():
            archive.writestr(name, member)
    return result.getvalue()


def test_imported_run_equals_original(server, exported, database, tmp_path):
    report, content = exported
    with run_server(tmp_path, *(["--database", database] if database else [])) as other:
        response = other.post("/api/imports", files={"file": content})
        assert response.status_code == 201
        original_path, imported_path = f"/api/runs/{report['id']}", f"/api/runs/{response.json()['id']}"
        assert original_path != imported_path
        assert other.read(imported_path) | {key: report[key] for key in ("id", "url", "created")} == report
        for step in report["steps"]:
            for view in ("ir", "diff", "outputs"):
                path = f"/steps/{step['index']}/{view}"
                assert other.get(imported_path + path).content == server.get(original_path + path).content
        assert other.delete(imported_path).status_code == 204
        assert not any((tmp_path / "runs").iterdir())


def test_unfinished_run_cannot_be_exported(server):
    run = server.submit_run(build_slow_module())
    server.wait_for_run(run, is_running)
    assert "has not ended" in server.get(f"{run}/export").json()["error"]["message"]
    server.post(f"{run}/cancel")
    assert (
        server.post("/api/imports", files={"file": server.get(f"{run}/export").content}).json()["status"] == "cancelled"
    )


def swap_two_members(manifest, members):
    first, second, *_ = members
    members[first], members[second] = members[second], members[first]


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda manifest, _: manifest.update(passlens_export=99), "a newer Passlens"),
        (lambda manifest, _: manifest["run"].update(status="queued"), "run.status"),
        (lambda manifest, _: manifest["run"].update(files={"0": "../../installation"}), "run.files.0"),
        (lambda manifest, _: manifest["run"].update(options={}), "missing"),
        (lambda manifest, _: manifest["steps"][0].update(summary={}), "Field required"),
        (lambda _, members: members.popitem(), "missing"),
        (swap_two_members, "damaged"),
    ],
)
def test_corrupt_export_is_rejected_without_creating_run(server, exported, edit, cause):
    total = server.read("/api/runs")["total"]
    response = server.post("/api/imports", files={"file": edit_export(exported[1], edit)})
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]
    assert server.read("/api/runs")["total"] == total


def test_truncated_export_or_other_file_is_rejected(server, exported):
    for content in (exported[1][:-100], DENSE):
        message = server.post("/api/imports", files={"file": ("mine", content)}).json()["error"]["message"]
        assert message.startswith("mine is not a complete export")
