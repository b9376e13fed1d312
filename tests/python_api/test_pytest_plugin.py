"""`pytest --passlens`, in a pytest of its own, which finds the plugin through its installed entry point."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.dumps import build_environment

TESTS = """
import jax, numpy as np
from tests.python_api.miscompile import miscompile_cosine

def test_correct():
    jax.jit(lambda x: x * 2)(np.ones(3))

def test_without_compilation():
    pass

def test_miscompiled():
    with miscompile_cosine():
        jax.jit(lambda x: jax.numpy.cos(x))(np.ones(3))

def test_failing():
    with miscompile_cosine():
        assert jax.jit(lambda x: jax.numpy.cos(x))(1.0) > 0
"""


@pytest.fixture(scope="module")
def run_pytest(tmp_path_factory):
    """Install the project into a directory, and return a function that runs pytest with that on its path."""
    root, packages = Path(__file__).parents[2], tmp_path_factory.mktemp("site-packages")
    options = "--quiet", "--no-config", "--offline", "--no-deps", "--no-build-isolation", "--python", sys.executable
    subprocess.run([sys.executable, "-m", "uv", "pip", "install", *options, "--target", packages, root], check=True)

    def run(directory, source, *options):
        (directory / "test_user.py").write_text(source)
        environment = build_environment(PYTHONPATH=f"{packages}{os.pathsep}{root}")
        command = [sys.executable, "-m", "pytest", "-q", "-rf", *options]
        return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True).stdout

    return run


def test_option_fails_only_the_tests_that_compile_a_faulty_module(tmp_path, run_pytest):
    output = run_pytest(tmp_path, TESTS, "--passlens")
    assert "2 failed, 2 passed" in output, output
    miscompiled, failing = output.partition("_ test_miscompiled _")[2].split("_ test_failing _")
    assert "passlens: diverges" in miscompiled and "passlens: diverges" in failing and "assert" in failing


def test_nothing_is_imported_without_the_option(tmp_path, run_pytest):
    source = """
import sys
def test_modules():
    assert [m for m in sys.modules if m.startswith(("jax", "numpy", "passlens."))] == ["passlens.pytest_plugin"]
"""
    assert "1 passed" in run_pytest(tmp_path, source)
