"""Tests on the real compiler's logs, which scripts/iree_logs.py writes."""

import re

import pytest

import passlens
from passlens.compiler.asm.mlir.module_parser import parse_logged_module
from passlens.compiler.asm.mlir.printer import format_mlir
from scripts.iree_logs import PROGRAM_DIRECTORY, read_fixture

WORKGROUPS, OUTLINING = "iree-dispatch-creation-convert-dispatch-regions-to-workgroups", "iree-flow-outline-dispatch"


def split_dumps(name):
    return re.split(r"(?m)^(?=// -----// IR Dump)", read_fixture(name))[1:]


def find_last_dump(dumps, pass_name):
    return max(index for index, text in enumerate(dumps) if pass_name in text.partition("\n")[0])


@pytest.mark.parametrize("name", ["indexing", "loop", "stateful"])
def test_every_pass_before_stream_is_checked(name):
    header = "// -----// IR Dump After Input (input) //----- //\n"
    program = (PROGRAM_DIRECTORY / f"{name}.mlir").read_text()
    program = program if program.startswith("module") else f"module {{\n{program}}}\n"
    report, *nested = passlens.trace_all(f"{header}{program}\n{read_fixture(name)}", device="cpu")
    assert {step.check for step in report.steps[1:-1]} == {"agrees"}
    assert (report.steps[-1].pass_name, report.steps[-1].check) == ("iree-stream-conversion", "unchecked")
    assert [other.module for other in nested] == ["jit_eval"] * (name == "stateful")


@pytest.mark.parametrize(
    ("name", "pass_name", "pattern", "replacement"),
    [
        ("stateful", "iree-consteval-jit-globals", r"9\.0+e\+00", "9.5"),
        ("stateful", OUTLINING, r"util.global.store.*", ""),
        ("stateful", OUTLINING, r"(%arg0 : !hal.buffer_view>)\[0\]", r"\1[1]"),
        ("stateful", WORKGROUPS, r"arith.mulf", "arith.addf"),
        ("indexing", OUTLINING, r"\[%c2, %c0\]", "[%c1, %c0]"),
        ("indexing", OUTLINING, r"\[%c1, %c0 for", "[%c2, %c0 for"),
        ("indexing", OUTLINING, r"offsets = \[1, 1\]", "offsets = [0, 1]"),
        ("indexing", WORKGROUPS, r"sort dimension\(1\)", "sort dimension(0)"),
        ("indexing", WORKGROUPS, r"inclusive\(true\)", "inclusive(false)"),
        ("loop", OUTLINING, r"(flow.tensor.update %\w+, %\w+)\[%\w+\]", r"\1[%c3]"),
    ],
)
def test_fault_is_reported_at_its_pass(name, pass_name, pattern, replacement):
    dumps = split_dumps(name)
    index = find_last_dump(dumps, pass_name)
    edited, count = re.subn(pattern, replacement, dumps[index], count=1)
    report = passlens.trace_all("".join([*dumps[:index], edited]), device="cpu")[0]
    assert count and report.verdict == "diverges", report.reason
    assert report.first_divergence.pass_name.startswith(pass_name)


@pytest.mark.parametrize("name", ["indexing", "stateful"])
def test_printed_program_parses_to_same_text(name):
    dumps = split_dumps(name)
    module, error = parse_logged_module(dumps[find_last_dump(dumps, OUTLINING)], "")
    printed = format_mlir(module, keep_names=False)
    reparsed, second_error = parse_logged_module(printed, "")
    assert error is None and second_error is None
    assert format_mlir(reparsed, keep_names=False) == printed
