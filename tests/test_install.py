"""The wheel and a git URL both work outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SMOKE_TEST = """
import passlens
from passlens.app.catalog import get_example_path
from passlens.app.cli import cli
from passlens.app.web.templating import STATIC, templates
print(passlens.__file__, (STATIC / "js/run/main.js").is_file(), templates.get_template("run.html").name)
cli(["trace", str(get_example_path("01-dense-layer.hlo"))])
"""


def run_python(*arguments, **options):
    process = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr
    return process.stdout


def build_wheel_from_sdist(directory):
    run_python("-m", "build", "--no-isolation", "--outdir", directory, ROOT)
    return next(directory.glob("*.whl"))


def get_git_url(directory):
    if not shutil.which("git") or not (ROOT / ".git").exists():
        pytest.skip("needs git and a checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("package", [build_wheel_from_sdist, get_git_url])
def test_package_installs_under_one_name_and_traces(package, tmp_path):
    site = tmp_path / "site"
    run_python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, package(tmp_path))
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "passlens"}
    output = run_python("-c", SMOKE_TEST, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(site)})
    assert output.startswith(f"{site}/passlens/__init__.py True run.html")
    assert "agrees: " in output
