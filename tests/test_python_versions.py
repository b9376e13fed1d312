"""The files that run under an older Python than the project's use nothing that this Python lacks."""

import ast
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TARGET_VERSIONS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["ruff"]["per-file-target-version"]
ADDED_AFTER_3_12 = {"annotationlib", "compression", "concurrent.interpreters", "copy.replace", "string.templatelib"}
ADDED_AFTER_3_12 |= {"math.fma", "os.process_cpu_count", "typing.ReadOnly", "typing.TypeIs", "warnings.deprecated"}
ADDED_AFTER_3_10 = ADDED_AFTER_3_12 | {"contextlib.chdir", "datetime.UTC", "enum.StrEnum", "itertools.batched"}
ADDED_AFTER_3_10 |= {"tomllib", "typing.Never", "typing.Self", "typing.override"}


def expand_pattern(pattern):
    """Return the Python files that match a Ruff glob with at most one `{a,b}` group."""
    prefix, alternatives, suffix = re.fullmatch(r"([^{]*)(?:\{(.*)\})?(.*)", pattern).groups("")
    globs = [f"{prefix}{alternative}{suffix}" for alternative in alternatives.split(",")]
    paths = [[path for path in ROOT.glob(glob) if path.suffix == ".py"] for glob in globs]
    assert all(paths), f"an alternative of {pattern} matches no file"
    return [path for group in paths for path in group]


def list_top_level_imports(path):
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("version", "required_glob", "missing_names"),
    [("py312", "compiler/**/*.py", ADDED_AFTER_3_12), ("py310", "app/cli/recording/*_hook.py", ADDED_AFTER_3_10)],
    ids=["3.12", "3.10"],
)
def test_files_are_valid_under_their_target_version(version, required_glob, missing_names):
    patterns = [pattern for pattern, target in TARGET_VERSIONS.items() if target == version]
    paths = [path for pattern in patterns for path in expand_pattern(pattern)]
    assert set(ROOT.glob(required_glob)) <= set(paths)
    # Ruff reports newer syntax, and F821 reports an annotation that only lazy evaluation resolves.
    options = "--isolated", "--no-cache", f"--target-version={version}", "--select=F821"
    process = subprocess.run([sys.executable, "-m", "ruff", "check", *options, *paths], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    imports = ((path, name) for path in paths for name in list_top_level_imports(path))
    prefixes = tuple(f"{name}." for name in missing_names)
    assert [(path, name) for path, name in imports if f"{name}.".startswith(prefixes)] == []
