"""Captures the README's screenshot: the bundled miscompile, at its culprit. It needs Chromium on the PATH."""

import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from playwright.sync_api import ViewportSize, sync_playwright

SCREENSHOT_PATH = Path(__file__).parents[1] / "docs" / "screenshot.png"
BROWSER_COMMANDS = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
SERVE_COMMAND = [sys.executable, "-c", "from passlens.app.cli import main; main()", "serve", "--port", "0"]


def capture_screenshot(address: str) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=next(filter(None, map(shutil.which, BROWSER_COMMANDS)), None)
        )
        page = browser.new_page(viewport=ViewportSize(width=1360, height=800), device_scale_factor=2)
        page.goto(address)
        page.get_by_role("button", name="A real miscompile").click()
        page.get_by_role("link", name="Export", exact=True).wait_for()
        page.keyboard.press("c")
        page.locator("#inspector .history").wait_for()
        page.mouse.move(0, 0)
        page.screenshot(path=SCREENSHOT_PATH)


def main() -> None:
    with (
        TemporaryDirectory() as data,
        subprocess.Popen([*SERVE_COMMAND, "--data", data], stdout=subprocess.PIPE) as server,
    ):
        assert server.stdout is not None
        try:
            capture_screenshot(server.stdout.readline().decode().split()[-1])
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
