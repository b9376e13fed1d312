"""A run whose arrays are too large to allocate."""

from tests.app.serving import get_step_path
from tests.browser.pages import expect, open_page
from tests.dumps import build_dump_hlo


def test_values_show_sampled_elements_of_divergence(page, server):
    before, after = (build_dump_hlo(f"y = T {kind}(x)", size=2**33) for kind in ("negate", "abs"))
    later_file = "file", ("module_0001.jit_scale.0001.simplify.after_algsimp.before_dce.txt", after)
    report = server.trace_file(
        before, "module_0001.jit_scale.0000.simplify.after_pipeline-start.before_algsimp.txt", [later_file]
    )
    open_page(page, get_step_path(report, "algsimp") + "?view=values")
    expect(page.locator("#view")).to_contain_text("Sampled elements of y")
    sample = report["first_divergence"]["samples"][0]
    cells = [f"[{sample['element'][0]}]", sample["before"], sample["after"]]
    expect(page.locator("#view tbody tr").first.locator("td")).to_contain_text(cells)
    open_page(page, get_step_path(report, "algsimp") + "?view=values&sel=y")
    expect(page.locator("#view")).to_contain_text("too large to execute")
