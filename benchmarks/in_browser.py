"""Measures page latency in Chromium, with Model Explorer as a baseline."""

import os
import random
import shutil
import socket
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

from playwright.sync_api import Page, sync_playwright

from benchmarks.rows import Row
from benchmarks.workloads import Workload
from tests.app.serving import DENSE, Server, find_free_port, run_server, wait_until
from tests.browser.conftest import BROWSER_COMMANDS
from tests.dumps import FULL_SIZE_DUMP

_THINK_SECONDS = 0.5
"""The simulated user's pause before each click."""
_ROUND_COUNT = 8
_ROUND_ACTIONS = {
    "Select": ".node[data-action=select]:not(.selected)",
    "Next change": "n",
    "Unfold": "[data-action=unfold]",
    "Next pass": "j",
}
"""The key or the CSS selector of each action that follows a jump."""
_TIME_ACTION_SCRIPT = """async (key) => {
  const view = document.getElementById("view"), start = performance.now();
  const address = location.href;
  const click = new MouseEvent("click", { bubbles: true, cancelable: true });
  if (key.length > 1) document.querySelector(key)?.dispatchEvent(click);
  else dispatchEvent(new KeyboardEvent("keydown", { key }));
  if (location.href === address) return null;
  do await new Promise((done) => setTimeout(done)); while (view.ariaBusy === "true");
  await new Promise(requestAnimationFrame);
  return (performance.now() - start) / 1000;
}"""


@contextmanager
def _open_page(address: str) -> Iterator[Page]:
    with sync_playwright() as playwright:
        # Model Explorer draws with WebGL, which needs this flag where there is no GPU.
        browser = playwright.chromium.launch(
            executable_path=next(filter(None, map(shutil.which, BROWSER_COMMANDS))),
            args=["--enable-unsafe-swiftshader", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
        )
        page = browser.new_page(base_url=address, viewport={"width": 1280, "height": 800})
        page.set_default_timeout(120_000)
        yield page


def _time_until_drawn(page: Page, file: Path, button: str, drawing: str, finish: Callable[[], object]) -> float:
    """Return the median of three times from clicking `button` to `drawing`. Each upload differs, to avoid caches."""
    times = []
    for iteration in range(3):
        page.goto("/")
        upload = {"name": file.name, "mimeType": "text/plain", "buffer": file.read_bytes() + b"\n" * iteration}
        page.locator("input[type=file]").first.set_input_files(upload)
        page.wait_for_timeout(1000)
        page.keyboard.press("Escape")
        box, start = page.get_by_role("button", name=button).bounding_box(), time.perf_counter()
        page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        page.wait_for_function(f"() => document.querySelector('{drawing}') !== null", polling=5)
        times.append(time.perf_counter() - start)
        finish()
    return statistics.median(times)


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _time_model_explorer(file: Path) -> float | None:
    if not (command := os.environ.get("MODEL_EXPLORER") or shutil.which("model-explorer")):
        return None
    options = (
        "--no_open_in_browser",
        "--skip_health_check",
        "--host",
        "127.0.0.1",
        "--port",
        str(port := find_free_port()),
    )
    with subprocess.Popen([command, *options], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: _is_listening(port))
            with _open_page(f"http://127.0.0.1:{port}") as page:
                return _time_until_drawn(page, file, "View selected models", "webgl-renderer canvas", lambda: None)
        finally:
            process.terminate()


@contextmanager
def start_warm_server() -> Iterator[Server]:
    with TemporaryDirectory() as data, run_server(data) as server:
        server.read(f"/api/runs/{server.trace_file(DENSE)['id']}/steps/0/graph")
        yield server


def _cancel_runs(server: Server) -> None:
    for run in server.read("/api/runs")["runs"]:
        server.post(f"/api/runs/{run['id']}/cancel")


def measure_first_graph(load: Callable[[str], Workload]) -> Iterator[Row]:
    for name in ("gpt-2", "gpt-36"):
        with start_warm_server() as server, _open_page(server.address) as page:
            seconds = _time_until_drawn(page, load(name).stablehlo, "Trace", ".node", partial(_cancel_runs, server))
        baseline = _time_model_explorer(load(name).stablehlo)
        yield Row("Upload to first graph, against Model Explorer", name, seconds, baseline, baseline and 0.1)


def upload_workload(server: Server, path: Path, workload: Workload) -> dict:
    files = [("file", (file.name, file.read_bytes())) for file in (sorted(path.iterdir()) if path.is_dir() else [path])]
    response = server.post("/api/runs", files=[*files, ("inputs", ("inputs.npz", workload.inputs.read_bytes()))])
    return server.wait_for_run(f"/api/runs/{response.raise_for_status().json()['runs'][0]['id']}")


def _time_clicks(server: Server, page: Page, report: dict) -> dict[str, list[float | None]]:
    """Return each action's times in rounds that start with a jump to a random step, without hovering over it first."""
    changed = [step["index"] for step in report["steps"] if step["changed"]]
    times: dict[str, list[float | None]] = {}
    for step in random.Random(0).sample(changed, _ROUND_COUNT):
        for action, key in ({"Jump": f".pass[data-step='{step}']"} | _ROUND_ACTIONS).items():
            page.wait_for_timeout(1000 * _THINK_SECONDS)
            times.setdefault(action, []).append(page.evaluate(_TIME_ACTION_SCRIPT, key))
        page.keyboard.press("Escape")
        page.wait_for_timeout(1000 * _THINK_SECONDS)
        search_path, start = f"/api{urlsplit(page.url).path}/search", time.perf_counter()
        server.read(search_path, q=f"dot|gemm.*{step}")
        times.setdefault("Search", []).append(time.perf_counter() - start)
    return times


def measure_clicks(load: Callable[[str], Workload]) -> Iterator[Row]:
    uploads: dict[str, Callable[[Server], dict]] = {
        "gpt-36 hlo": lambda server: upload_workload(server, load("gpt-36").hlo, load("gpt-36")),
        "gpt-12 dump": lambda server: upload_workload(server, load("gpt-12").dump, load("gpt-12")),
        "full-size dump": lambda server: server.trace_file(FULL_SIZE_DUMP.read_bytes(), FULL_SIZE_DUMP.name),
    }
    with start_warm_server() as server, _open_page(server.address) as page:
        for name, upload in uploads.items():
            report = upload(server)
            last_step = max(step["index"] for step in report["steps"] if step["changed"])
            with page.expect_response(f"**/steps/{last_step}/overview"):
                page.goto(f"/runs/{report['id']}/steps/0")
                start = time.perf_counter()
            yield Row("The page's prefetch of every step", name, time.perf_counter() - start)
            times = {action: [*filter(None, samples)] for action, samples in _time_clicks(server, page, report).items()}
            for action, samples in times.items():
                if samples:
                    yield Row(f"{action}, slowest of {len(samples)}", name, max(samples))
            samples = [sample for samples in times.values() for sample in samples]
            p95 = statistics.quantiles(samples, n=20, method="inclusive")[-1]
            yield Row(f"All {len(samples)} clicks, 95th percentile", name, p95, limit=0.1)
