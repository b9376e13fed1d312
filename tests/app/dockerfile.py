"""Reads the Dockerfile and its build context, for checks that have no Docker engine."""

import re
import shutil

from tests.app.serving import SOURCE

ROOT = SOURCE.parent
_TEXT = (ROOT / "Dockerfile").read_text()
SYSTEM_PACKAGES = re.search(r'^ARG SYSTEM_PACKAGES="(.*)"', _TEXT, re.MULTILINE)[1]


def read_stage(target):
    """Return the instructions of stage `target` as (keyword, arguments) pairs, starting with its FROM."""
    [stage] = [text for text in re.split(r"^(?=FROM )", _TEXT, flags=re.MULTILINE) if f" AS {target}\n" in text]
    return re.findall(r"^([A-Z]+) (.*)", stage.replace(f" AS {target}\n", "\n"), re.MULTILINE)


def read_commands(target):
    """Return the shell commands that stage `target` runs."""
    return [arguments for keyword, arguments in read_stage(target) if keyword == "RUN"]


def copy_context(output_directory):
    """Create `output_directory` with the files that .dockerignore lets into a build."""
    output_directory.mkdir()
    for name in re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        if (ROOT / name).is_dir():
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(ROOT / name, output_directory / name, symlinks=True, ignore=ignore)
        else:
            shutil.copy(ROOT / name, output_directory)
