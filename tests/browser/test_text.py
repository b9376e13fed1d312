import re
import shutil
import subprocess

import pytest

from tests.app.serving import get_step_path
from tests.browser.pages import click_and_wait, expect, get_selection_heading, open_page, press_keys, wait_for_render

MLIR_OPT = shutil.which("mlir-opt") or shutil.which("mlir-opt-22") or shutil.which("/usr/lib/llvm-22/bin/mlir-opt")
COMMON_SUBEXPRESSION = """func.func @main(%x: f32, %y: f32) -> f32 {
  %a = arith.addf %x, %y : f32
  %b = arith.addf %x, %y : f32
  %c = arith.mulf %a, %a : f32
  %d = arith.addf %c, %x : f32
  %e = arith.subf %d, %b : f32
  return %e : f32
}"""
LONG_LINE_COUNT = 300_000


def test_marks_layouts_and_metadata(page, dense_report):
    open_page(page, get_step_path(dense_report, "gemm-rewriter") + "?view=text")
    squares = page.locator('.line.added[data-name="squares"]')
    expect(squares.locator("mark").first).to_contain_text("cublas-lt-matmul")
    expect(squares.locator(".token-type")).to_have_text("f32[32,128]")
    expect(squares).to_contain_text("metadata=")
    press_keys(page, "m", "s")
    expect(squares).not_to_contain_text("metadata=")
    opposite = page.locator('.line.removed[data-name="squares"]')
    assert opposite.bounding_box()["y"] == squares.bounding_box()["y"]
    click_and_wait(page, squares)
    expect(get_selection_heading(page)).to_have_text("squares")
    click_and_wait(page, page.locator(".line.gap").first)
    expect(page.locator(".line.gap")).to_have_count(0)


@pytest.mark.skipif(MLIR_OPT is None, reason="mlir-opt is not installed")
def test_renumbered_lines_in_log_are_unchanged(page, server):
    command = [MLIR_OPT, "--cse", "--mlir-print-ir-before-all", "--mlir-print-ir-after-all"]
    log = subprocess.run(command, input=COMMON_SUBEXPRESSION, capture_output=True, text=True, check=True).stderr
    open_page(page, get_step_path(server.trace_file(log, "cse.log"), "cse") + "?view=text")
    expect(page.locator(".line.removed").first).to_contain_text("%1 = arith.addf")
    expect(page.locator(".line.same", has_text="%1 = arith.mulf %0, %0")).to_be_visible()
    click_and_wait(page, page.locator(".line.same", has_text="%2 = arith.addf %1, %arg0"))
    press_keys(page, "k")
    expect(page.locator(".line.selected")).to_contain_text("%3 = arith.addf %2, %arg0")


def test_long_text_renders_only_visible_rows(page, server):
    comments = "".join(f"// remark {n}\n" for n in range(LONG_LINE_COUNT))
    dumps = [
        f"// -----// IR Dump {when} CSE (cse) //----- //\n{COMMON_SUBEXPRESSION[:-1]}{comments}}}\n"
        for when in ("Before", "After")
    ]
    report = server.trace_file("\n".join(dumps), "long.log")
    open_page(page, f"/runs/{report['id']}/steps/0?view=text")
    page.locator(".virtual-list").evaluate("box => box.scrollTop = box.scrollHeight / 2")
    expect(page.locator(".line").first).to_contain_text(re.compile(r"remark 1(49|50)\d{3}$"))
    expect(page).to_have_url(re.compile(r"line=1(49|50)\d{3}"))
    top = page.locator(".line").first.inner_text()
    page.reload()
    wait_for_render(page)
    assert page.locator(".line").first.inner_text() == top
    page.locator(".virtual-list").press("End")
    expect(page.get_by_text(f"remark {LONG_LINE_COUNT - 1}")).to_be_in_viewport()
    assert page.locator(".line").count() < 100
