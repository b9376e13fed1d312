"""The pages lead from a finding to its evidence."""

import json

import pytest

from tests.app.serving import DENSE, get_step_path
from tests.app.web.programs import CANCELLATION, LOOP_LOG
from tests.browser.pages import (
    click_and_wait,
    click_trace,
    expect,
    get_node,
    open_page,
    paste_module,
    press_keys,
    search_instruction,
    wait_for_verdict,
)
from tests.dumps import build_dump_hlo


def test_values_link_opens_the_differing_element(page, server):
    open_page(page, server.trace_file(LOOP_LOG, "loop.log")["url"])
    click_and_wait(page, page.get_by_role("link", name="5 before and 6 after at [2]"))
    expect(page.locator(".element-table td[aria-current]")).to_have_text("6.0")


def test_precision_view_marks_the_cancellation_in_a_narrow_window(page, server):
    page.set_viewport_size({"width": 390, "height": 800})
    open_page(page, server.trace_file(CANCELLATION, passes="dce")["url"])
    click_and_wait(page, page.get_by_role("link", name="in output 0"))
    expect(page.locator("#view .toolbar")).to_contain_text("The error grows most at restored")
    expect(get_node(page, "restored")).to_contain_class("severe")
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_keys_unfold_and_scroll_without_focus(page, dense_report):
    open_page(page, get_step_path(dense_report, "fusion") + "?sel=squares")
    press_keys(page, "x")
    expect(get_node(page, "squares")).to_have_count(0)
    press_keys(page, "x")
    expect(get_node(page, "squares")).to_have_count(1)
    open_page(page, get_step_path(dense_report, "all-reduce-to-shuffles") + "?view=text&whole=1&line=1")
    press_keys(page, "End")
    assert page.locator(".virtual-list").evaluate("list => list.scrollTop") > 100


@pytest.mark.parametrize("path", ["/", "/queue"])
def test_list_shows_an_outage_and_recovers(page, page_errors, path):
    page.goto(path)
    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_contain_text("does not respond")
    page.context.set_offline(False)
    expect(page.get_by_role("alert")).to_have_count(0)
    page_errors[:] = [error for error in page_errors if "ERR_INTERNET_DISCONNECTED" not in error]


def test_recorded_workaround_and_source_are_shown_only_for_their_verdict(page, server):
    location = ', metadata={source_file="/home/me/model.py" source_line=7}'
    snapshots = build_dump_hlo("y = T negate(x)" + location), build_dump_hlo("y = T abs(x)" + location)
    stages = "0000.simplify.after_pipeline-start.before_algsimp", "0001.simplify.after_algsimp.before_dce"
    workaround = {"xla_flags": "--xla_disable_hlo_passes=algsimp", "confirmed": True, "reason": "It helps."}

    def trace_recording(verdict):
        files = {f"{stage}.txt": text for stage, text in zip(stages, snapshots)}
        files["diagnosis.json"] = json.dumps(
            {"verdict": verdict, "first_backend_fault": None, "workaround": workaround}
        )
        files["source_excerpts.json"] = json.dumps({"/home/me/model.py": {"6": "def f(x):", "7": "  return <b>-x"}})
        first, *others = (("file", (f"module_0001.jit_scale.{name}", text)) for name, text in files.items())
        return server.trace_file(first[1][1], first[1][0], others)

    open_page(page, trace_recording("diverges")["url"])
    expect(page.locator(".card", has_text="A confirmed workaround")).to_contain_text(workaround["xla_flags"])
    expect(page.locator(".excerpt mark")).to_have_text("7 return <b>-x")
    assert trace_recording("backend")["workaround"] is None


def test_search_scrolls_to_the_match_that_is_already_selected(page, dense_report):
    open_page(page, get_step_path(dense_report, "all-reduce-to-shuffles") + "?view=text&whole=1")
    search_instruction(page, "cublas")
    selected_line = page.locator(".line.selected").first
    expect(selected_line).to_be_in_viewport()
    page.locator(".virtual-list").evaluate("list => list.scrollTop = list.scrollHeight")
    expect(selected_line).not_to_be_in_viewport()
    search_instruction(page, "cublas")
    expect(selected_line).to_be_in_viewport()


def test_editor_fits_a_phone(page, dense_report):
    page.set_viewport_size({"width": 360, "height": 740})
    open_page(page, dense_report["url"] + "/steps/0?view=edit")
    for element in (page.get_by_label("The module"), page.get_by_role("button", name="Run and compare")):
        box = element.bounding_box()
        assert box["width"] > 100 and box["x"] + box["width"] <= 360


def test_upload_form_fits_a_phone(page, dense_report):
    page.set_viewport_size({"width": 360, "height": 740})
    paste_module(page, DENSE)
    expect(page.locator("#runs a").first).to_be_visible()
    boxes = [field.bounding_box() for field in page.locator("#upload :is(button, input, select):visible").all()]
    assert all(box["x"] >= 0 and box["x"] + box["width"] <= 360 and box["width"] > 40 for box in boxes)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    click_trace(page)
    wait_for_verdict(page)
