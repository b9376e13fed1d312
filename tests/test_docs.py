"""Checks the documentation against the code."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from passlens.app.cli import cli
from passlens.compiler.passes.pass_manager import PASS_NAMES
from scripts.operations_page import PAGE, render_page
from tests.dumps import DOUBLED, build_environment
from tests.support import trace_passes

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text() for path in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))}


def test_operations_page_matches_definitions():
    assert PAGE.read_text() == render_page()


def test_every_command_option_pass_and_report_field_is_documented():
    options = {name for command in cli.commands.values() for p in command.params for name in p.opts if "-" in name}
    terms = [
        *(f"passlens {name}" for name in cli.commands),
        *options,
        *(report := trace_passes(DOUBLED, "cse")),
        *report["steps"][0],
    ]
    assert [term for term in terms if f"`{term}" not in PAGES["commands.md"]] == []
    assert [name for name in PASS_NAMES if f"`{name}`" not in PAGES["passes.md"] + PAGES["gpu.md"]] == []


@pytest.mark.parametrize("name", PAGES)
def test_links_resolve(name):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[name]):
        assert (ROOT / ("" if name == "README.md" else "docs") / (target or name)).exists(), target
        titles = re.findall(r"^#+ (.*)", PAGES.get(Path(target or name).name, ""), re.MULTILINE)
        assert not heading or heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_architecture_examples_run():
    script = """
from passlens.compiler.ir import *
from passlens.compiler.ops.constraints import require
from passlens.compiler.ops.definition import Attr, Trait
from passlens.compiler.ops.dialect import REGISTRY, Dialect
from passlens.compiler.ops.eval_context import Array, EvalContext
from passlens.compiler.passes.rewriting.pattern_driver import Rules
from passlens.compiler.passes.rewriting.rewriter import Rewriter
from passlens.compiler.passes.rewriting.matchers import get_splat_value
from passlens.compiler.passes.pass_manager import ScheduledPass, run_passes
from tests.dumps import DOUBLED, build_dump_hlo
from tests.support import as_module, evaluate_module
dialect = Dialect()
{}
REGISTRY.include_dialects(dialect)
print(*evaluate_module(build_dump_hlo("y = T halve(x), times=2", size=1), [8.0]))
print(next(run_passes(as_module(DOUBLED), [ScheduledPass(PASS, dict())], 90)).lineage.rewrites[0].rule)
""".format("\n".join(re.findall(r"```python\n(.*?)```", PAGES["architecture.md"], re.DOTALL)))
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=build_environment(), cwd=ROOT
    )
    assert process.stdout.split() == ["[2.]", "convert-double-to-add"], process.stderr
