"""Every dropped, chosen or pasted input creates a run or shows an error."""

import json
import os
import re
import shutil

import numpy as np
import pytest

from scripts.triton_logs import read_fixture
from tests.app.serving import DENSE
from tests.browser.pages import click_trace, drop_files, expect, open_page, paste_module
from tests.dumps import ADDED, DOUBLED, SQUARED, STEPS, build_dump_hlo, run_passlens, write_dump


def submit_upload(page, server):
    """Click Trace, and return the final report of each new run."""
    with page.expect_response(lambda response: response.request.method == "POST") as response:
        count_before = server.read("/api/runs")["total"]
        click_trace(page)
    assert response.value.status == 202, response.value.text()
    listed = server.read("/api/runs")
    return [server.wait_for_run(f"/api/runs/{run['id']}") for run in listed["runs"][: listed["total"] - count_before]]


def get_sorted(reports, field):
    return sorted(report[field] for report in reports)


def trace_with_command_line(path):
    return json.loads(run_passlens("trace", path, "--json").stdout)


@pytest.fixture(scope="module")
def exports(server, tmp_path_factory):
    directory = tmp_path_factory.mktemp("exports")
    for name in "abc":
        run = server.trace_file(ADDED, name, passes="dce")
        (directory / f"{name}.passlens").write_bytes(server.get(f"/api/runs/{run['id']}/export").content)
    return sorted(directory.iterdir())


@pytest.mark.parametrize("is_archived", [False, True])
def test_array_files_in_directory_are_used(page, server, tmp_path, is_archived):
    directory = write_dump(tmp_path / "dump")
    if is_archived:
        shutil.make_archive(tmp_path / "case" / "dump", "xztar", directory)
        directory = tmp_path / "case"
    np.savez(directory / "inputs.npz", np.float32([1, 2, 3, 4]))
    np.savez(directory / "observed.npz", np.float32([2, 4, 6, 99]))
    drop_files(page, directory)
    [report] = submit_upload(page, server)
    assert (report["verdict"], report["inputs"]) == ("backend", "given")
    expect(page.locator("#verdict .badge")).to_have_text("backend")


@pytest.fixture(scope="module")
def reused_dump(tmp_path_factory):
    """A directory with a file from an earlier compilation, written in the same second as the later one."""
    directory = write_dump(tmp_path_factory.mktemp("reused") / "dump")
    write_dump(directory, {"0002.inner.after_stale.before_dce": SQUARED})
    for path in directory.iterdir():
        os.utime(path, (0, 1_700_000_000.2 if "stale" in path.name else 1_700_000_000.7))
    report = trace_with_command_line(directory)
    assert report["verdict"] == "agrees"
    return directory, [step["pass"] for step in report["steps"]]


@pytest.mark.parametrize("method", ["directory", "loose files", "directory chooser"])
def test_file_times_select_latest_compilation(page, server, reused_dump, method):
    directory, expected_passes = reused_dump
    if method == "directory chooser":
        page.goto("/")
        page.locator("#directory").set_input_files(directory)
        expect(page.locator("#staged li")).to_have_count(1)
    else:
        drop_files(page, *([directory] if method == "directory" else directory.iterdir()), row_count=1)
    [report] = submit_upload(page, server)
    assert (report["verdict"], [step["pass"] for step in report["steps"]]) == ("agrees", expected_passes)


def test_several_exports_give_one_run_each(page, server, exports):
    drop_files(page, *exports)
    assert get_sorted(submit_upload(page, server), "name") == ["a", "b", "c"]


def test_module_renamed_export_and_directory_of_exports_give_one_run_each(page, server, exports, tmp_path):
    (module := tmp_path / "module.hlo").write_text(DOUBLED)
    drop_files(page, module, shutil.copy(exports[0], tmp_path / "renamed.zip"), exports[0].parent)
    assert get_sorted(submit_upload(page, server), "name") == ["a", "a", "b", "c", "module.hlo"]


def test_corrupt_export_rejects_whole_upload_and_keeps_list(page, server, exports, tmp_path, page_errors):
    (damaged := tmp_path / "truncated.passlens").write_bytes(exports[0].read_bytes()[:-100])
    run_count = server.read("/api/runs")["total"]
    drop_files(page, exports[0], damaged)
    click_trace(page)
    expect(page.get_by_role("alert")).to_contain_text("runcated.passlens is not a complete export")
    expect(page.locator("#staged li")).to_have_count(2)
    assert server.read("/api/runs")["total"] == run_count
    assert "400" in page_errors.pop()


@pytest.mark.parametrize("is_one_drop", [True, False])
def test_directories_with_same_name_give_one_run_each(page, server, tmp_path, is_one_drop):
    first = write_dump(tmp_path / "first/dump")
    second = write_dump(tmp_path / "second/dump", {key: text.replace(ADDED, SQUARED) for key, text in STEPS.items()})
    if is_one_drop:
        drop_files(page, first, second)
    else:
        drop_files(page, first)
        drop_files(page, second, row_count=2)
    assert get_sorted(submit_upload(page, server), "verdict") == ["agrees", "diverges"]


def test_loose_dump_files_module_and_pasted_text_give_one_run_each(page, server, tmp_path):
    (module := tmp_path / "module.hlo").write_text(DOUBLED)
    paste_module(page, ADDED)
    drop_files(page, *write_dump(tmp_path / "dump").iterdir(), module, row_count=2)
    assert get_sorted(submit_upload(page, server), "name") == ["jit_scale in 6 files.tar", "module.hlo", "pasted"]


def test_directory_without_modules_is_named_in_error(page, tmp_path, page_errors):
    (notes := tmp_path / "notes").mkdir()
    for name in "ab":
        (notes / name).write_text("Not a module.")
    drop_files(page, write_dump(tmp_path / "dump"), notes)
    click_trace(page)
    expect(page.get_by_role("alert")).to_contain_text("otes.tar holds no XLA dump")
    assert "400" in page_errors.pop()


def test_overwritten_file_replaces_its_earlier_version(page, server, tmp_path):
    (module := tmp_path / "module.hlo").write_text("broken")
    os.utime(module, (0, 1_700_000_000))
    drop_files(page, module)
    module.write_text(ADDED)
    drop_files(page, module)
    expect(page.locator("#staged li")).to_contain_text([f"{len(ADDED)} B"])
    assert get_sorted(submit_upload(page, server), "verdict") == ["agrees"]


@pytest.mark.parametrize("module_count", [1, 2])
def test_traced_text_is_not_sent_with_next_upload(page, server, tmp_path, module_count):
    paste_module(page, "// -----\n".join([ADDED] * module_count))
    assert len(submit_upload(page, server)) == module_count
    if module_count == 1:
        page.wait_for_url("**/steps/0")
        page.go_back()
    expect(page.get_by_label("The module or log")).to_have_value("")
    (module := tmp_path / "next.hlo").write_text(DOUBLED)
    drop_files(page, module)
    assert get_sorted(submit_upload(page, server), "name") == ["next.hlo"]


def test_typed_text_survives_paste_outside_text_box_and_leaving(page):
    paste_module(page, DENSE)
    page.evaluate("""() => {
      const clipboardData = new DataTransfer();
      clipboardData.setData("text", "HloModule other");
      document.body.dispatchEvent(new ClipboardEvent("paste", { clipboardData, bubbles: true }));
    }""")
    expect(page.locator("#staged li")).to_contain_text(["pasted"])
    page.once("dialog", lambda dialog: dialog.dismiss())
    with page.expect_event("dialog"):
        page.get_by_role("link", name="Queue").click(no_wait_after=True)
    expect(page.get_by_label("The module or log")).to_have_value(DENSE)


def test_triton_stages_open_from_their_fusion(page, server, tmp_path):
    fused = "fused {\n  p = f32[4]{0} parameter(0)\n  ROOT sum = f32[4]{0} add(p, p)\n}\n\nENTRY"
    module = build_dump_hlo("gemm.1 = T fusion(x), kind=kCustom, calls=fused").replace("ENTRY", fused)
    directory = write_dump(tmp_path / "dump", {"before_optimizations": module, "cpu_after_optimizations": module})
    (directory / "jit_scale.gemm_1.triton-to-llvm.txt").write_text(read_fixture("xla_gemm-90"))
    drop_files(page, directory)
    [report] = submit_upload(page, server)
    open_page(page, f"/runs/{report['id']}/steps/0?sel=gemm.1")
    page.get_by_role("button", name="Open its Triton stages").click()
    expect(page.locator("body")).to_contain_text("gemm_1.triton-to-llvm.txt")
    expect(page).not_to_have_url(re.compile(report["id"]))
