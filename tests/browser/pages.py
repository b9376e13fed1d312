"""Shared actions and locators of the browser tests."""

import pytest

expect = pytest.importorskip("playwright.sync_api").expect


def wait_for_render(page):
    """Wait until the run page has rendered the view that its URL selects."""
    expect(page.locator("#view")).to_have_attribute("aria-busy", "false")


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)
        wait_for_render(page)


def click_and_wait(page, locator):
    locator.click()
    wait_for_render(page)


def open_page(page, url):
    """Open the run page `url`, ignoring an `/api` prefix, and wait until it has rendered."""
    page.goto(url.removeprefix("/api"))
    wait_for_render(page)


def wait_for_verdict(page):
    expect(page.get_by_role("link", name="Export", exact=True)).to_be_visible()
    wait_for_render(page)


def open_example(page, title):
    page.goto("/")
    page.get_by_role("button", name=title).click()
    wait_for_verdict(page)


def get_node(page, name):
    return page.locator(f'.node[data-name="{name}"]')


def get_current_pass(page):
    return page.locator(".pass[aria-current] .truncate")


def get_selection_heading(page):
    return page.locator("#inspector h2")


def search_instruction(page, pattern):
    page.keyboard.press("/")
    page.keyboard.type(pattern)
    page.keyboard.press("Enter")
    expect(page.locator("#search")).not_to_be_focused()
    wait_for_render(page)


def paste_module(page, text):
    page.goto("/")
    page.get_by_role("button", name="Paste text").click()
    page.get_by_label("The module or log").fill(text)


def click_trace(page):
    page.get_by_role("button", name="Trace", exact=True).click()


def drop_files(page, *paths, row_count=None):
    """Drop `paths` on the home page, and wait until it lists `row_count` files: by default one for each path."""
    if not page.locator("#upload").count():
        page.goto("/")
    devtools = page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(path) for path in paths], "dragOperationsMask": 1}
    for type in ("dragEnter", "dragOver", "drop"):
        devtools.send("Input.dispatchDragEvent", {"type": type, "x": 600, "y": 260, "data": data})
    expect(page.locator("#staged li")).to_have_count(row_count or len(paths))
