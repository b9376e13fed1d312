import re
from typing import override

import pytest

from tests.app.serving import DENSE, run_server
from tests.browser.pages import expect, wait_for_render

TOKEN = "a-token-for-tests"
SIGN_IN_URL = re.compile("/sign-in")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with run_server(tmp_path_factory.mktemp("data"), PASSLENS_TOKEN=TOKEN) as running:
        running.headers["Authorization"] = f"Bearer {TOKEN}"
        running.trace_file(DENSE, "private.hlo", passes="dce")
        yield running


@pytest.fixture
def signed_in_page(page):
    page.goto("/")
    page.get_by_label("Token").fill(TOKEN)
    page.keyboard.press("Enter")
    expect(page.locator("#runs")).to_contain_text("private.hlo")
    return page


def test_history_and_old_cookie_show_nothing_after_sign_out(signed_in_page):
    page = signed_in_page
    page.get_by_role("link", name="private.hlo", exact=True).click()
    wait_for_render(page)
    page.goto("/api/runs")
    page.goto("/")
    old_cookies = page.context.cookies()
    page.get_by_role("button", name="Sign out").click()
    expect(page).to_have_url(SIGN_IN_URL)
    # The home page, the API response, the run page and the home page again.
    for expected in ("Sign in", "sign in, or send", "Sign in", "Sign in"):
        page.go_back()
        expect(page.locator("body")).to_contain_text(expected)
        assert "private.hlo" not in page.content()
    page.context.add_cookies(old_cookies)
    page.goto("/")
    expect(page).to_have_url(SIGN_IN_URL)


def test_page_restored_from_back_forward_cache_checks_its_session(signed_in_page):
    """Playwright disables that cache, so the test sends the event with which a browser restores a page."""
    page = signed_in_page
    restore = "dispatchEvent(new PageTransitionEvent('pageshow', { persisted: true })), document.body.style.visibility"
    assert page.evaluate(restore) == "hidden"
    expect(page.locator("#runs")).to_be_visible()
    page.request.post("/sign-out")
    page.evaluate(restore)
    expect(page).to_have_url(SIGN_IN_URL)


@pytest.fixture
def page_errors():
    class WithoutUnauthorized(list):
        @override
        def append(self, page_error):
            if "status of 401" not in page_error:
                super().append(page_error)

    return WithoutUnauthorized()
