"""Small handwritten XLA dumps, and helpers that trace a path or run the CLI."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from passlens.compiler.driver.discovery import find_modules, open_source
from passlens.compiler.driver.tracer import Tracer
from passlens.compiler.passes.pass_manager import parse_passes
from tests.support import WITHOUT_TF32

FULL_SIZE_DUMP = Path(__file__).parent / "compiler/importers/xla/dumps/sharded_transformer.tar.xz"
"""The snapshots of `python -m benchmarks.full_size_programs DIRECTORY sharded_transformer devices=8`, by jax 0.12.2."""
EVERY_PASS = {"xla_dump_hlo_pass_re": ".*", "xla_dump_hlo_as_text": True, "xla_dump_large_constants": True}


def build_dump_hlo(*lines, size=4):
    """Return an HLO module whose root is the last of `lines`. `T` is the type of parameter `x`."""
    *body, root = (line.replace("T ", f"f32[{size}]{{0}} ") for line in ("x = T parameter(0)", *lines))
    return "HloModule scale\n\nENTRY main {\n" + "".join(f"  {line}\n" for line in body) + f"  ROOT {root}\n}}\n"


DOUBLED = build_dump_hlo("two = f32[] constant(2)", "twos = T broadcast(two), dimensions={}", "y = T multiply(x, twos)")
ADDED = build_dump_hlo("sum = T add(x, x)")
SQUARED = build_dump_hlo("sum = T multiply(x, x)")
STEPS = {
    "before_optimizations": DOUBLED,
    "0000.outer.after_pipeline-start.before_inner": DOUBLED,
    "0001.inner.after_pipeline-start.before_algsimp": DOUBLED,
    "0002.inner.after_algsimp.before_dce": ADDED,
    "0003.outer.after_inner.before_cse": ADDED,
    "cpu_after_optimizations": ADDED,
}


def write_dump(directory, steps=STEPS, module="module_0001.jit_scale", others=()):
    directory.mkdir(parents=True, exist_ok=True)
    for name, text in {**{f"{step}.txt": text for step, text in steps.items()}, **dict(others)}.items():
        (directory / f"{module}.{name}").write_text(text)
    return directory


def find_in_path(path, scratch, **options):
    arrays = {key: (value.name, value) if isinstance(value, Path) else value for key, value in options.items()}
    return find_modules({path.name: path}, scratch, **arrays)


def open_sources(path, scratch, **options):
    return [open_source(module, parse_passes("cse"), 70) for module in find_in_path(path, scratch, **options)]


def check_source(source):
    tracer = Tracer(source, WITHOUT_TF32)
    for _ in tracer.run():
        pass
    return tracer.build_report().to_dict()


def check_without_times(source):
    """Return the report of `source` without the pass times, which are estimated from file times."""
    report = check_source(source)
    return report | {"compile_time": None, "steps": [step | {"estimated_seconds": None} for step in report["steps"]]}


def build_cli_command(*arguments):
    return [sys.executable, "-c", "from passlens.app.cli import main; main()", *map(str, arguments)]


def build_environment(**variables):
    path = os.pathsep.join([str(Path(__file__).parents[1] / "src"), *filter(None, [variables.pop("PYTHONPATH", None)])])
    return {**os.environ, "PYTHONPATH": path, "JAX_PLATFORMS": "cpu", "COLUMNS": "160", **variables}


def run_passlens(*arguments, stdin=None, **variables):
    process = subprocess.run(
        build_cli_command(*arguments), input=stdin, capture_output=True, text=True, env=build_environment(**variables)
    )
    assert "Traceback" not in process.stderr, process.stderr
    return process


def create_environment(directory, python_version, jax_version):
    """Return the interpreter of a new environment in `directory` that holds only that jax."""
    uv = sys.executable, "-m", "uv", "--quiet", "--no-config"
    if subprocess.run([*uv, "venv", "--no-python-downloads", "--python", python_version, directory]).returncode:
        pytest.skip(f"needs Python {python_version}")
    subprocess.run([*uv, "pip", "install", "--python", directory, f"jax=={jax_version}"], check=True)
    return directory / "bin/python"
