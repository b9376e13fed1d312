import re

import pytest

from tests.app.serving import EXAMPLES, get_step_path
from tests.browser.pages import (
    click_and_wait,
    expect,
    get_node,
    get_selection_heading,
    open_page,
    press_keys,
    search_instruction,
)

LAYERS = 300


@pytest.fixture(scope="module")
def deep_step(server):
    lines = ["HloModule deep", "ENTRY main {", "w = f32[4,4] parameter(0)", "h0 = f32[4,4] parameter(1)"]
    for n in range(LAYERS):
        lines += [f"p{n} = f32[4,4] dot(h{n}, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}"]
        lines += [f"h{n + 1} = f32[4,4] tanh(p{n})"]
    return get_step_path(
        server.trace_file("\n".join([*lines, "}"]), passes="gemm-rewriter", target="sm_70"), "gemm-rewriter"
    )


def get_view_box(page):
    return [float(number) for number in page.locator(".pane > svg").first.get_attribute("viewBox").split()]


def test_changes_have_non_color_markers_and_same_position_in_all_modes(page, dense_report):
    open_page(page, get_step_path(dense_report, "gemm-rewriter"))
    expect(get_node(page, "product").locator(".status-symbol")).to_have_text("−")  # noqa: RUF001
    expect(get_node(page, "product").locator(".name")).to_have_css("text-decoration-line", "line-through")
    expect(page.locator(".node.added .status-symbol")).to_have_text("+")
    expect(page.locator('.edge[data-source="x"]').first).to_have_text("f32[32,64]")
    bounding_box = get_node(page, "x").bounding_box()
    for key in "bao":
        press_keys(page, key)
        assert get_node(page, "x").bounding_box() == bounding_box
    press_keys(page, "s")
    expect(get_node(page.locator(".pane.before"), "product")).to_be_visible()
    expect(get_node(page.locator(".pane.after"), "product")).to_be_hidden()


def test_a_fusion_folds_and_unfolds(page, dense_report):
    open_page(page, get_step_path(dense_report, "fusion"))
    expect(get_node(page, "squares")).to_have_class(re.compile("fused"))
    click_and_wait(page, page.locator(".node-button[data-action=fold]"))
    expect(get_node(page, "squares")).to_have_count(0)
    page.locator(".node.container").dblclick()
    expect(get_node(page, "squares")).to_be_visible()


def test_a_loop_folds_and_unfolds(page, server):
    report = server.trace_file((EXAMPLES / "04-recurrence.hlo").read_text(), passes="dce")
    open_page(page, f"/runs/{report['id']}/steps/0?sel=loop")
    expect(get_node(page, "mixed")).to_have_count(0)
    press_keys(page, "x")
    expect(get_node(page, "mixed")).to_have_count(1)
    press_keys(page, "x")
    expect(get_node(page, "mixed")).to_have_count(0)


def test_large_module_opens_on_one_change_and_expands_neighbors(page, deep_step):
    open_page(page, deep_step)
    expect(page.locator("#changes .change-entry").first).to_contain_text(f"{LAYERS} ×dot → cublas-gemm")  # noqa: RUF001
    assert (node_count := page.locator(".node").count()) < 20
    click_and_wait(page, page.locator('.node-button[data-action=grow][data-name="w"]'))
    assert page.locator(".node").count() > node_count
    press_keys(page, "n", "n", "p")
    expect(page.locator(".toolbar")).to_contain_text(f"2 of {LAYERS}")
    search_instruction(page, r"^h25\d .*tanh")
    expect(get_selection_heading(page)).to_have_text("h250")
    expect(get_node(page, "h250")).to_be_in_viewport()


def test_pan_zoom_and_minimap(page, deep_step):
    open_page(page, deep_step)
    start = get_view_box(page)
    page.mouse.move(300, 200)
    page.mouse.down()
    page.mouse.move(360, 200, steps=3)
    page.mouse.up()
    assert get_view_box(page)[0] < start[0]
    page.mouse.wheel(0, -500)
    expect(page.locator(".minimap")).to_be_visible()
    page.wait_for_function("w => document.querySelector('.pane > svg').viewBox.baseVal.width < w", arg=start[2] / 2)
    zoomed = get_view_box(page)
    page.locator(".minimap").click(position={"x": 66, "y": 90})
    assert get_view_box(page)[1] > zoomed[1]
    press_keys(page, "f")
    expect(page.locator(".minimap")).to_be_hidden()


@pytest.mark.parametrize(("format", "start"), [("SVG", "<?xml"), ("DOT", "digraph")])
def test_graph_exports_as_svg_and_dot(page, dense_report, format, start):
    open_page(page, get_step_path(dense_report, "gemm-rewriter"))
    with page.expect_download() as download:
        page.get_by_role("link", name=f"Export {format}").click()
    text = download.value.path().read_text()
    assert text.startswith(start) and "product" in text
