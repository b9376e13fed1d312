from pathlib import Path

import pytest

from tests.app.serving import EXAMPLES, get_step_path
from tests.browser.pages import expect, wait_for_render

AXE = Path(__file__).parents[2] / "node_modules" / "axe-core" / "axe.min.js"
FIND_VIOLATIONS = """async () => (await axe.run({ resultTypes: ["violations"] })).violations
  .filter(({ impact }) => ["serious", "critical"].includes(impact))
  .flatMap(({ id, nodes }) => nodes.slice(0, 3).map((node) => `${id}: ${node.html} ${node.failureSummary}`))"""
NEXT_FRAME = "new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)))"
IS_DARK = "getComputedStyle(document.body).backgroundColor === 'rgb(15, 18, 23)'"
FIND_OVERFLOWS = """() => [...document
  .querySelectorAll("html, .page-header, .tabs, .toolbar, .content-panel, .sidebar > *")]
  .filter((box) => box.scrollWidth > box.clientWidth + 1).map((box) => box.className || box.tagName)"""


@pytest.mark.skipif(not AXE.exists(), reason="axe-core is not installed; run `npm install`")
def test_no_page_has_serious_violation_or_overflow_at_1280_pixels(page, server, dense_report):
    miscompile = server.trace_file((EXAMPLES / "00-miscompile.tar.xz").read_bytes())
    run, gemm = f"/runs/{miscompile['id']}", get_step_path(dense_report, "gemm-rewriter").removeprefix("/api")
    lowered = get_step_path(dense_report, "fusions-to-kernels").removeprefix("/api")
    urls = ["/", "/docs", run, f"{run}?view=files", f"{run}?view=compare&with={dense_report['id']}"]
    urls += [f"{gemm}?sel=squares&view={view}" for view in ("graph", "text", "values", "timings", "edit")]
    urls += [f"{gemm}?view=values", f"{lowered}?view=kernels&sel=squares&since=0"]
    violations = {}
    for url in urls:
        page.goto(url)
        if url.startswith("/runs"):
            wait_for_render(page)
        expect(page.locator(".loading")).to_have_count(0)
        if url.endswith("graph"):
            page.locator("#search").fill("f32")
            expect(page.get_by_role("option").first).to_be_visible()
        page.evaluate(AXE.read_text())
        for scheme in ("dark", "light"):
            page.emulate_media(color_scheme=scheme)
            page.evaluate(NEXT_FRAME)
            assert page.evaluate(IS_DARK) == (scheme == "dark")
            violations[url, scheme] = page.evaluate(FIND_VIOLATIONS) + page.evaluate(FIND_OVERFLOWS)
    assert not any(violations.values()), "\n".join(
        f"{key}: {messages}" for key, messages in violations.items() if messages
    )
