"""Values, kernels, timings and a dump's files."""

import re

import pytest

from tests.app.serving import EXAMPLES, get_step_path
from tests.browser.pages import (
    click_and_wait,
    expect,
    get_current_pass,
    get_selection_heading,
    open_example,
    open_page,
    press_keys,
)


def test_link_selects_element_with_largest_difference(page, server):
    report = server.trace_file((EXAMPLES / "03-attention.mlir").read_text(), passes="gemm-rewriter")
    step_path = get_step_path(report, "gemm-rewriter")
    open_page(page, step_path + "?view=values")
    click_and_wait(page, page.locator("#view td a").first)
    expect(page.locator(".heatmaplayer image")).to_be_visible()
    expect(page.locator(".barlayer .point").first).to_be_attached()
    worst = server.read(step_path + "/value", name=get_selection_heading(page).inner_text())["worst"]
    click_and_wait(page, page.get_by_role("link", name="Go to the largest difference"))
    for axis, index in enumerate(worst):
        expect(page.get_by_label(f"Index in dimension {axis}")).to_have_value(str(index))
    difference = float(page.locator(".element-table td[aria-current]").inner_text())
    exact = []
    for version in ("Before", "After"):
        click_and_wait(page, page.get_by_role("button", name=version))
        exact.append(float(page.locator(".element-table td[aria-current]").inner_text()))
    assert exact[1] - exact[0] == pytest.approx(difference, rel=0.01)
    page.get_by_label("Rows").select_option("0")
    expect(page.locator(".element-table tbody tr")).to_have_count(4)


def test_value_in_loop_has_selectable_iterations(page, server):
    report = server.trace_file((EXAMPLES / "04-recurrence.hlo").read_text(), passes="dce")
    open_page(page, f"/runs/{report['id']}/steps/0?view=values&sel=next_time")
    page.get_by_label("Iteration").fill("4")
    page.keyboard.press("Enter")
    expect(page.locator("#view tr[aria-current] td").last).to_have_text("5")


def test_kernels_sort_and_show_their_source(page, dense_report):
    open_page(page, get_step_path(dense_report, "fusions-to-kernels") + "?view=kernels")
    expect(page.locator("#view")).to_contain_text("Timed on the CPU")
    names = page.locator(".kernel-list tbody a")
    for first in ("cublas", "fusion"):
        click_and_wait(page, page.get_by_role("button", name="FLOPs"))
        expect(names.first).to_contain_text(first)
    click_and_wait(page, names.first)
    expect(page.locator(".listing")).to_contain_text("__global__")
    pytest.importorskip("cuda.bindings.nvrtc", reason="PTX needs NVRTC")
    click_and_wait(page, page.get_by_role("button", name="PTX for sm_90"))
    expect(page.locator(".listing")).to_contain_text(".target sm_90")


def test_roofline_is_drawn_from_gpu_response(page, server, dense_report):
    """The GPU measurements are mocked, because only the page is under test."""
    step_path = get_step_path(dense_report, "fusions-to-kernels")
    response = server.read(step_path + "/kernels") | {"clock": "gpu", "peak_flops": 6e13, "peak_bytes_per_second": 3e12}
    response["kernels"] = [kernel | {"roofline": 0.5, "bound": "memory"} for kernel in response["kernels"]]
    page.route("**/kernels", lambda route: route.fulfill(json=response))
    open_page(page, step_path + "?view=kernels")
    expect(page.locator(".kernel-list")).to_contain_text("50% memory")
    expect(page.locator(".scatterlayer .point")).to_have_count(len(response["kernels"]))


def test_timings_view_charts_every_metric_and_links_to_steps(page, dense_report):
    open_page(page, f"/runs/{dense_report['id']}?view=timings")
    for title in ("Instructions", "Peak memory", "Run time", "Error against float64"):
        expect(page.get_by_role("img", name=title).locator(".point").nth(1)).to_be_attached()
    expect(page.locator("#view")).to_contain_text("not a GPU time")
    slowest = max(dense_report["steps"], key=lambda step: step["seconds"] or 0)
    page.locator(".barlayer .point").nth(slowest["index"] - 1).click(force=True)
    expect(get_current_pass(page)).to_have_text(slowest["pass"])


def test_files_view_shows_dump_attachments(page):
    open_example(page, "A real miscompile")
    press_keys(page, "7")
    page.get_by_label("File", exact=True).select_option("cpu_after_optimizations-memory-usage-report.txt")
    expect(page.locator(".virtual-list")).to_contain_text(re.compile("Total bytes"))
