from tests.app.serving import get_step_path
from tests.browser.pages import click_and_wait, expect, open_page, press_keys, wait_for_verdict


def run_and_compare(page):
    page.get_by_role("button", name="Run and compare").click()
    page.wait_for_url("**?view=compare")
    wait_for_verdict(page)


def test_disabling_pass_removes_drift_and_runs_differ_at_that_pass(page, dense_report):
    open_page(page, get_step_path(dense_report, "gemm-rewriter"))
    press_keys(page, "e")
    page.get_by_role("checkbox", name="gemm-rewriter").uncheck()
    run_and_compare(page)
    expect(page.locator("#view h2").first).to_contain_text("The runs first differ at gemm-rewriter")
    expect(page.locator("#view .badge")).to_have_text(["drifts", "agrees"])
    click_and_wait(page, page.get_by_role("link", name="Show the difference"))
    expect(page.locator(".line.removed", has_text="__cublas")).to_be_visible()


def test_passes_are_reordered_configured_and_added(page, dense_report):
    open_page(page, get_step_path(dense_report, "gemm-rewriter") + "?view=edit")
    page.get_by_label("Move gemm-rewriter down").click()
    page.keyboard.press("Enter")
    page.get_by_label("prefer-columns-reductions").uncheck()
    page.get_by_label("Add a pass").select_option("cse")
    run_and_compare(page)
    press_keys(page, "1")
    expect(page.locator("#view")).to_contain_text("{prefer-columns-reductions=false},gemm-rewriter,")
    expect(page.locator("#view")).to_contain_text("shuffles,cse")


def test_edit_is_kept_after_rejection_and_view_change(page, dense_report, page_errors):
    open_page(page, f"/runs/{dense_report['id']}/steps/0?view=edit")
    editor = page.get_by_label("The module")
    editor.fill(invalid_text := editor.input_value().replace("maximum(", "minimum(%x, "))
    page.get_by_role("button", name="Run and compare").click()
    expect(page.get_by_role("alert")).to_contain_text("line")
    assert "400" in page_errors.pop()
    click_and_wait(page, page.get_by_role("link", name="Graph"))
    press_keys(page, "e")
    expect(editor).to_have_value(invalid_text)
    editor.fill(invalid_text.replace("minimum(%x, ", "minimum("))
    run_and_compare(page)
    expect(page.locator("#view h2").first).to_contain_text("start from different modules")


def test_edit_is_kept_across_sides_and_passes_until_discarded(page, server, dense_report):
    step_path = get_step_path(dense_report, "gemm-rewriter")
    open_page(page, step_path + "?view=edit")
    editor, notice = page.get_by_label("The module"), page.get_by_text("This is your edit of step")
    editor.fill(edited := editor.input_value().replace("maximum(", "minimum("))
    page.get_by_label("Target").select_option("sm_70")
    page.get_by_role("checkbox", name="gemm-rewriter").uncheck()

    click_and_wait(page, page.get_by_role("button", name="After gemm-rewriter"))
    expect(notice).to_be_visible()
    expect(editor).to_have_value(edited)
    click_and_wait(page, page.get_by_role("button", name="Before gemm-rewriter"))
    expect(notice).to_be_hidden()
    expect(page.get_by_role("checkbox", name="gemm-rewriter")).not_to_be_checked()
    press_keys(page, "j")
    expect(editor).to_have_value(edited)
    expect(page.get_by_label("Target")).to_have_value("sm_70")

    page.once("dialog", lambda dialog: dialog.dismiss())
    with page.expect_event("dialog"):
        page.evaluate("setTimeout(() => location.reload())")
    expect(editor).to_have_value(edited)

    press_keys(page, "k")
    click_and_wait(page, page.get_by_role("button", name="After gemm-rewriter"))
    page.get_by_role("button", name="Discard the edit").click()
    expect(editor).to_have_value(server.get(step_path + "/module").text)


def test_edit_is_kept_when_next_module_fails_to_load(page, dense_report, page_errors):
    open_page(page, get_step_path(dense_report, "gemm-rewriter") + "?view=edit")
    page.get_by_label("The module").fill("typed text")
    page.route("**/module", lambda route: route.abort())
    click_and_wait(page, page.get_by_role("button", name="After gemm-rewriter"))
    expect(page.get_by_role("alert")).to_be_visible()
    assert "ERR_FAILED" in page_errors.pop()
    click_and_wait(page, page.get_by_role("button", name="Before gemm-rewriter"))
    expect(page.get_by_label("The module")).to_have_value("typed text")
