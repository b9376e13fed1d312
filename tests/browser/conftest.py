import shutil
from functools import cache

import pytest

from tests.app.conftest import server  # noqa: F401

# The headless shell has no browser interface to draw, and so takes less CPU time.
BROWSER_COMMANDS = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
VIEWPORT = {"width": 1280, "height": 800}


@pytest.fixture(scope="session")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not (path := next(filter(None, map(shutil.which, BROWSER_COMMANDS)), None)):
        pytest.skip("Chromium is not on the PATH")
    with api.sync_playwright() as playwright:
        api.expect.set_options(timeout=60_000)
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def page_errors():
    """Collect the page's logged errors and requests to other hosts. A test removes the ones that it expects."""
    return []


@pytest.fixture(scope="session")
def get_shared_page(browser):
    """Return a function that gives the one page for a server address.

    A new browser window costs three times the CPU time of a page load, and starts with empty script caches.
    """

    @cache
    def open_page(url):
        context = browser.new_context(base_url=url, viewport=VIEWPORT, reduced_motion="reduce")
        context.set_default_timeout(60_000)
        return context.new_page()

    return open_page


def reset_page(page, url):
    """Remove all state that a test can leave in `page` but the cache of static files."""
    page.unroute_all()
    page.context.set_offline(False)
    # Unlike about:blank, a document of the same origin keeps the renderer process.
    page.goto("/static/icon.svg")
    page.context.clear_cookies()
    page.emulate_media(color_scheme="light")
    if page.viewport_size != VIEWPORT:
        page.set_viewport_size(VIEWPORT)
    devtools = page.context.new_cdp_session(page)
    devtools.send("Page.resetNavigationHistory")
    devtools.send("Storage.clearDataForOrigin", {"origin": url, "storageTypes": "local_storage"})
    devtools.detach()


@pytest.fixture
def page(get_shared_page, server, page_errors):  # noqa: F811
    page = get_shared_page(server.address)
    listeners = {
        "pageerror": lambda error: page_errors.append(error.stack),
        "console": lambda message: message.type == "error" and page_errors.append(message.text),
        "request": lambda r: r.url.startswith((server.address, "data:", "blob:")) or page_errors.append(r.url),
    }
    for event, listener in listeners.items():
        page.on(event, listener)
    yield page
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    reset_page(page, server.address)
    assert page_errors == []


@pytest.fixture(scope="session")
def dense_report(server):  # noqa: F811
    from tests.app.serving import DENSE

    return server.trace_file(DENSE, "dense.hlo", target="sm_90", device="cpu")
