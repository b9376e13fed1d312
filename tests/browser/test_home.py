import re
import tarfile

import numpy as np

from tests.app.serving import DENSE, EXAMPLES, build_slow_module
from tests.browser.pages import click_trace, drop_files, expect, open_page, paste_module, wait_for_verdict

DYNAMIC = "func.func @main(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {\n  return %x : tensor<?x4xf32>\n}"


def extract_dump(tmp_path):
    with tarfile.open(EXAMPLES / "00-miscompile.tar.xz") as archive:
        archive.extractall(tmp_path / "dümp", filter="data")
    return tmp_path / "dümp"


def test_pasted_text_runs_with_the_chosen_passes_and_target(page):
    paste_module(page, DENSE)
    page.get_by_label("Passes, for a module").fill("gemm-rewriter")
    page.get_by_label("Target").select_option("sm_70")
    page.get_by_label("Device").select_option("cpu")
    click_trace(page)
    wait_for_verdict(page)
    expect(page.locator("#verdict .badge")).to_have_text("agrees")
    expect(page.locator("#run-config")).to_contain_text("on cpu as sm_70")
    expect(page.locator(".pass .truncate")).to_have_text(["input", "gemm-rewriter"])


def test_dynamic_sizes_are_shown(page):
    paste_module(page, DYNAMIC)
    click_trace(page)
    page.get_by_role("link", name="Overview").click()
    expect(page.locator("#view")).to_contain_text(re.compile(r"x\S* has the shape \[\d+, 4\]"))


def test_parse_error_shows_line_and_keeps_text(page, page_errors):
    paste_module(page, invalid_text := DENSE.replace("maximum(biased, zeros)", "maximum(biased, <img>)"))
    click_trace(page)
    expect(page.get_by_role("alert")).to_contain_text(re.compile(r"line 23, column.*<img>", re.DOTALL))
    expect(page.get_by_label("The module or log")).to_have_value(invalid_text)
    assert "400" in page_errors.pop()


def test_dropped_directory_is_one_dump(page, tmp_path):
    drop_files(page, extract_dump(tmp_path))
    click_trace(page)
    expect(page.locator("#verdict")).to_contain_text("algsimp changed what the module computes")


def test_chosen_directory_is_one_dump(page, tmp_path):
    page.goto("/")
    page.locator("#directory").set_input_files(extract_dump(tmp_path))
    click_trace(page)
    expect(page.locator("#verdict .badge")).to_have_text("diverges")


def test_dropped_arrays_become_the_inputs(page, tmp_path):
    np.savez(tmp_path / "mine.npz", *(np.ones(shape, np.float32) for shape in [(32, 64), (64, 128), (128,)]))
    drop_files(page, EXAMPLES / "01-dense-layer.hlo", tmp_path / "mine.npz")
    click_trace(page)
    wait_for_verdict(page)
    page.get_by_role("link", name="Values").click()
    expect(page.get_by_role("cell", name=str(65 * 65 * 128)).first).to_be_visible()


def test_several_modules_are_listed_and_can_be_searched_renamed_and_deleted(page):
    page.goto("/")
    parts = {"name": "triplets.hlo", "mimeType": "text/plain", "buffer": "\n// -----\n".join([DENSE] * 3).encode()}
    page.locator("#files").set_input_files(parts)
    click_trace(page)
    expect(page.locator("#runs a").first).to_have_text("triplets.hlo, part 1")
    page.get_by_label("Search the runs").fill("triplets")
    expect(page.locator("#runs .badge")).to_have_text(["drifts"] * 3)

    page.get_by_label("Rename triplets.hlo, part 1").click()
    page.get_by_label("Name", exact=True).fill("<i>triplets</i>")
    page.keyboard.press("Enter")
    page.get_by_label("Delete <i>triplets</i>").click()
    page.get_by_role("button", name="Delete", exact=True).click()
    expect(page.locator("#runs .badge")).to_have_count(2)
    page.reload()
    expect(page.locator("#runs .badge")).to_have_count(2)
    page.get_by_label("Search the runs").fill("no such name")
    expect(page.locator("#runs")).to_contain_text("No run name matches the search")


def test_dropped_export_is_imported(page, server, tmp_path):
    open_page(page, "/runs/" + server.trace_file(DENSE, "travels.hlo", passes="dce")["id"])
    with page.expect_download() as download:
        page.get_by_role("link", name="Export").click()
    download.value.save_as(path := tmp_path / download.value.suggested_filename)
    drop_files(page, path)
    click_trace(page)
    expect(page.locator("#name")).to_have_text("travels.hlo")


def test_steps_stream_in_and_a_run_can_be_cancelled(page, server):
    page.goto(server.submit_run(DENSE, passes=",".join(["cse"] * 999)).removeprefix("/api") + "?idle=1")
    expect(page.locator("#verdict")).to_contain_text(re.compile(r"Checked \d+ of 1,000 steps"))
    page.wait_for_function("n => document.querySelectorAll('.pass').length > n", arg=page.locator(".pass").count())
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#verdict .badge")).to_have_text("cancelled")
    assert 1 < page.locator(".pass").count() < 1000


def test_run_without_steps_shows_pending_message(page, server):
    run = server.submit_run(build_slow_module(), "endless.hlo")
    page.goto(run.removeprefix("/api"))
    expect(page.locator("#view")).to_contain_text("has not been reached yet")
    page.goto("/?search=endless")
    page.get_by_label("Cancel endless.hlo").click()
    expect(page.locator("#runs .badge")).to_have_text("cancelled")


def test_the_inputs_graph_is_drawn_before_it_has_been_executed(page):
    paste_module(page, build_slow_module())
    page.get_by_role("button", name="Trace").click()
    expect(page.locator('.node[data-name="loop"]')).to_be_visible()
    expect(page.locator("#verdict")).to_contain_text("Executing the first snapshot")
    page.request.post(page.url.replace("/runs/", "/api/runs/").replace("/steps/0", "/cancel"))


def test_new_run_opens_without_a_page_load_and_survives_back_and_forward(page):
    paste_module(page, DENSE)
    page.evaluate("window.isSameDocument = true")
    click_trace(page)
    wait_for_verdict(page)
    assert page.evaluate("window.isSameDocument")
    expect(page.locator("#name")).to_have_text("pasted")
    page.go_back()
    expect(page.locator("#runs a").first).to_have_text("pasted")
    page.go_forward()
    wait_for_verdict(page)
