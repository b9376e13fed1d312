"""The verdict, the pass list, the selection, the URL and the keyboard shortcuts."""

import re
import zipfile

import numpy as np
import pytest

from tests.app.serving import get_step_path
from tests.browser.pages import (
    click_and_wait,
    expect,
    get_current_pass,
    get_node,
    get_selection_heading,
    open_example,
    open_page,
    press_keys,
    search_instruction,
    wait_for_render,
)
from tests.compiler.snapshots import write_fma_case


def test_verdict_links_to_culprit(page):
    open_example(page, "A real miscompile")
    click_and_wait(page, page.locator("#verdict").get_by_role("link", name="algsimp"))
    expect(get_current_pass(page)).to_have_text("algsimp")
    expect(page.locator(".node.selected")).to_contain_text("CULPRIT")
    expect(page.locator("#inspector")).to_contain_text("miscompile_example.py:")
    expect(page.locator("#passes ol ol .pass[aria-current]")).to_be_visible()


def test_unstable_verdict_links_to_culprit(page, server, tmp_path):
    module, *arrays = write_fma_case(tmp_path)
    files = [(path.stem, (path.name, path.read_bytes())) for path in arrays]
    open_page(page, server.trace_file(module.read_text(), files=files, passes="cse")["url"])
    expect(page.locator("#verdict .badge")).to_have_text("unstable")
    expect(page.get_by_role("region", name="Overview")).to_contain_text(
        re.compile("The first instability.*FMA contraction")
    )
    click_and_wait(page, page.get_by_role("link", name="Show the culprit"))
    expect(page.locator(".node.selected")).to_contain_text("CULPRIT")


def test_divergence_offers_reproducer_and_inputs(page):
    open_example(page, "A real miscompile")
    expect(page.get_by_role("region", name="Overview")).to_contain_text(re.compile(r"Values.* before and .* after"))
    with page.expect_download() as download:
        page.get_by_role("link", name="Reduce").click()
    with zipfile.ZipFile(download.value.path()) as archive:
        assert archive.namelist() == ["before.hlo", "after.hlo", "inputs.npz", "report.md"]
    with page.expect_download() as download:
        page.get_by_role("link", name="download them").click()
    assert "arr_0" in np.load(download.value.path())


def test_unfused_bias_shows_decline_reason(page):
    open_example(page, "Why was this bias not fused?")
    search_instruction(page, "^logits")
    expect(page.locator("#inspector .history")).to_contain_text(re.compile("Declined: .*two users"))
    click_and_wait(page, page.locator("#inspector .history").get_by_role("link", name="gemm-rewriter").first)
    expect(page.locator("#inspector .note")).to_contain_text("fold-bias-into-gemm declined")
    expect(page.locator("#changes .change-entry[aria-current]")).to_contain_text("two users")


def test_j_and_k_skip_no_op_steps_and_update_url(page, dense_report):
    changed = [step["index"] for step in dense_report["steps"] if step["changed"]]
    open_page(page, f"/runs/{dense_report['id']}/steps/0")
    expect(page.locator(".pass")).to_have_count(1 + len(changed))
    press_keys(page, "j", "j", "k")
    assert page.url.endswith(f"/steps/{changed[0]}")
    expect(page.locator(".pass[aria-current]")).to_contain_text(re.compile(r"−\d+[\d.]+ [µm]s"))  # noqa: RUF001
    page.go_back()
    expect(page).to_have_url(re.compile(f"/steps/{changed[1]}$"))
    press_keys(page, "i")
    expect(page.locator(".pass")).to_have_count(len(dense_report["steps"]))


def test_one_selection_follows_its_instruction_through_passes_and_views(page, dense_report):
    open_page(page, f"/runs/{dense_report['id']}/steps/0")
    click_and_wait(page, get_node(page, "product"))
    expect(page.locator("#inspector")).to_contain_text("model.py:12")
    press_keys(page, "j")
    expect(get_selection_heading(page)).to_have_text(re.compile("cublas-lt-matmul"))
    call = get_selection_heading(page).inner_text()
    expect(page.locator(".node.selected")).to_have_attribute("data-name", call)
    press_keys(page, "3")
    expect(page.locator(".line.selected")).to_contain_text(f"%{call} = ")
    press_keys(page, "4")
    expect(page.locator("#view h2").first).to_have_text(call)
    press_keys(page, "5")
    expect(page.locator("#view tr[aria-current]")).to_contain_text(call)
    press_keys(page, "2", "k")
    expect(get_selection_heading(page)).to_have_text("product")
    press_keys(page, "u")
    expect(get_selection_heading(page)).to_have_text("x")
    press_keys(page, "Escape")
    expect(page.locator("#inspector")).to_be_hidden()


@pytest.mark.parametrize("keys", ["2 n s", "3 s m w", "4", "5", "1"])
def test_url_restores_view_and_json_link_resolves(page, server, dense_report, keys):
    open_page(page, get_step_path(dense_report, "fusion") + "?sel=squares")
    press_keys(page, *keys.split())
    text_before_reload = page.locator(".workspace").inner_text()
    page.reload()
    wait_for_render(page)
    assert page.locator(".workspace").inner_text() == text_before_reload
    assert server.get(page.locator("#json-link").get_attribute("href")).raise_for_status().json()


def test_help_dialog_lists_shortcuts(page, dense_report):
    open_page(page, f"/runs/{dense_report['id']}")
    press_keys(page, "?")
    expect(page.get_by_role("dialog")).to_contain_text("Next, previous change")
    press_keys(page, "Escape")
    expect(page.get_by_role("dialog")).to_have_count(0)


def test_theme_persists_across_pages(page, dense_report):
    open_page(page, f"/runs/{dense_report['id']}")
    press_keys(page, "t")
    page.goto("/")
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 18, 23)")


def test_missing_step_instruction_and_run_show_errors(page, dense_report, page_errors):
    page.goto(f"/runs/{dense_report['id']}/steps/999")
    expect(page.locator("#view")).to_have_text("The run has no such step.")
    open_page(page, f"/runs/{dense_report['id']}/steps/0?sel=nobody")
    expect(page.locator("#view")).to_contain_text("no instruction 'nobody'")
    page.goto("/runs/0123")
    expect(page.locator("main")).to_contain_text("There is no such run")
    assert all("404" in page_error for page_error in page_errors)
    page_errors.clear()


def test_unreachable_server_shows_error(page, dense_report, page_errors):
    open_page(page, f"/runs/{dense_report['id']}")
    page.context.set_offline(True)
    press_keys(page, "j")
    expect(page.get_by_role("alert")).to_contain_text("The server does not respond")
    page.context.set_offline(False)
    press_keys(page, "k", "j")
    expect(page.locator(".node").first).to_be_visible()
    page_errors.clear()


def test_prefetched_step_opens_without_a_request_for_its_graph(page, server, dense_report):
    changed = [step["index"] for step in dense_report["steps"] if step["changed"]]
    with page.expect_response(f"**/steps/{changed[-1]}/overview"):
        open_page(page, dense_report["url"] + "/steps/0")
    page.route(re.compile(r"/(graph|changes)$"), lambda route: route.abort())
    click_and_wait(page, page.locator(f".pass[data-step='{changed[-2]}']"))
    expected = server.read(f"/api/runs/{dense_report['id']}/steps/{changed[-2]}/graph")["nodes"]
    drawn = page.locator(".node").evaluate_all("nodes => nodes.map((node) => node.dataset.name)")
    assert sorted(drawn) == sorted(node["name"] for node in expected)
