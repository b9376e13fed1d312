"""A report in a real Jupyter kernel, and in the browser UI."""

import time
from pathlib import Path

import httpx
import numpy as np
from jupyter_client.manager import start_new_kernel

import passlens
from tests.dumps import build_dump_hlo, build_environment

MISCOMPILE = Path(__file__).parents[2] / "app" / "examples" / "00-miscompile.tar.xz"


def execute_cell(client, code):
    """Return the representations of the value of `code`, by MIME type."""
    messages = []
    reply = client.execute_interactive(code, output_hook=messages.append, timeout=120)
    assert reply["content"]["status"] == "ok", reply["content"]
    return next(message["content"]["data"] for message in messages if message["msg_type"] == "execute_result")


def test_kernel_displays_report_and_shows_it_in_the_browser_ui(tmp_path):
    environment = build_environment(BROWSER="true", IPYTHONDIR=str(tmp_path))
    manager, client = start_new_kernel(env=environment)
    try:
        html = execute_cell(client, f"import passlens; report = passlens.trace({str(MISCOMPILE)!r}); report")[
            "text/html"
        ]
        assert all(text in html for text in (">diverges</strong>", "<td>algsimp</td>", "<svg", "dynamic&#45;slice"))
        show = f"passlens.trace({build_dump_hlo('y = T negate(x)', size=1)!r}, [[1.0]], [[5.0]], 'cse').show()"
        url = execute_cell(client, show)["text/plain"].strip("'").replace("/runs/", "/api/runs/")
        deadline = time.monotonic() + 120
        while (run := httpx.get(url, timeout=60, trust_env=False).json())["status"] in ("queued", "running"):
            assert time.monotonic() < deadline
            time.sleep(0.1)
        assert (run["verdict"], [step["pass"] for step in run["steps"]]) == ("backend", ["input", "cse"])
    finally:
        client.stop_channels()
        manager.shutdown_kernel()


def test_users_text_stays_text_in_html():
    text = """module @"<script>" {
      func.func @main(%x: tensor<1xf32>) -> tensor<1xf32> {
        %y = stablehlo.log %x : tensor<1xf32> loc("<img src=x>":1:1)
        return %y : tensor<1xf32>
      }
    }"""
    html = passlens.trace(text, [np.float32([-1])], passes="")._repr_html_()
    assert "&lt;img src=x&gt;" in html and "<svg" in html
    assert "<script" not in html and "<img" not in html
