"""Tests log splitting and module reconstruction on small handwritten logs."""

from textwrap import indent

import pytest

from passlens.compiler.asm.source_decoding import decode_source
from passlens.compiler.errors import InputError
from passlens.compiler.importers.mlir.log import is_log, is_tree_file, parse_log, parse_log_tree
from tests.mlir_tools import trace_log


def format_function(name="f", operation="addf", callee=None):
    call = f"  %1 = call @{callee}(%0) : (f32) -> f32\n" if callee else ""
    body = f"  %0 = arith.{operation} %arg0, %arg0 : f32\n{call}  return %{int(bool(callee))} : f32\n"
    return f"func.func @{name}(%arg0: f32) -> f32 {{\n{body}}}\n"


def format_mlir_module(*functions):
    return f"module {{\n{indent(''.join(functions or [format_function()]), '  ')}}}\n"


def format_dump(when, name, text, failed=""):
    return f"// -----// IR Dump {when} {name.title()}{failed} ({name}) //----- //\n{text}\n"


def format_dump_pair(name, before, after=None):
    return format_dump("Before", name, before) + format_dump("After", name, after or before)


def list_pass_checks(log):
    return [(step["pass"], step["check"]) for step in trace_log(log)["steps"]]


FAULTY_MODULE = format_mlir_module(format_function(operation="mulf"))


@pytest.mark.parametrize(
    ("header", "name"),
    [
        ("// -----// IR Dump After CSE (cse) //----- //", "cse"),
        ("// -----// IR Dump After CSEPass: cse{a=1 b={x (y)}} //----- //", "cse"),
        ("// -----// IR Dump After CSEPass: cse ('func.func' operation: @f) //----- //", "cse"),
        ("// -----// IR Dump After (anonymous namespace)::Mine () //----- //", "(anonymous namespace)::Mine"),
        ("// -----// IR Dump After CSE //----- //", "CSE"),
        ("// *** IR Dump After CSE *** ('func' operation: @f)", "CSE"),
    ],
)
def test_pass_name_is_parsed_from_each_header_format(header, name):
    log = f"starting\n{header}\n{format_mlir_module()}"
    assert is_log(log) and list_pass_checks(log) == [(name, "unchecked")]


@pytest.mark.parametrize("header", ["Mine Failed (mine)", "Mine Failed: mine{}", "Mine: mine{} Failed"])
def test_failure_reports_preceding_error(header):
    diagnostics = "a.mlir:1:1: warning: odd\n\x1b[1ma.mlir:2:3: \x1b[31merror: \x1b[0minvalid operand\n"
    log = (
        format_dump_pair("first", format_mlir_module())
        + f"{diagnostics}// -----// IR Dump After {header} //----- //\n{FAULTY_MODULE}"
    )
    report = trace_log(decode_source(log.encode(), "pass.log"))
    assert (report["verdict"], report["reason"]) == ("failed", "mine failed: invalid operand (at a.mlir:2:3).")


def test_invalid_ir_after_failure_is_parsed():
    report = trace_log(format_dump("After", "mine", format_mlir_module(format_function(operation="addi")), " Failed"))
    assert report["verdict"] == "failed" and report["steps"][0]["instructions"] == 2


def test_crash_is_attributed_to_running_pass():
    crash = "opt: Casting.h:566: Assertion `isa<To>(Val)' failed.\nPLEASE submit a bug report\n"
    assert trace_log(format_dump("Before", "mine", format_mlir_module()) + crash)["reason"].startswith(
        "mine crashed: opt: Casting.h"
    )
    assert trace_log(format_dump("After", "mine", format_mlir_module()) + crash)["reason"].startswith(
        "the pass after mine crashed"
    )


def test_a_log_without_the_input_or_the_result_expected_reason_what_to_add():
    after_only = trace_log(
        format_dump("After", "one", format_mlir_module()) + format_dump("After", "two", format_mlir_module())
    )
    assert after_only["verdict"] == "unchecked" and "--mlir-print-ir-before-all" in after_only["reason"]
    before_only = format_dump("Before", "one", format_mlir_module()) + format_dump(
        "Before", "two", format_mlir_module()
    )
    assert list_pass_checks(before_only) == [("input", "agrees"), ("one", "agrees"), ("two", "unchecked")]
    assert list_pass_checks(before_only + FAULTY_MODULE)[-1] == ("two", "diverges")


def test_function_dumps_merge_into_one_step_per_pass():
    f, g, faulty = format_function(callee="g"), format_function("g"), format_function("g", "mulf")
    log = (
        format_dump_pair("one", f)
        + format_dump_pair("two", f)
        + format_dump_pair("one", g)
        + format_dump_pair("two", g, faulty)
        + format_dump_pair("three", format_mlir_module(f, faulty))
    )
    assert list_pass_checks(log) == [("input", "agrees"), ("one", "agrees"), ("two", "diverges"), ("three", "diverges")]
    (source,) = parse_log(log, "pass.log")
    assert [snapshot.text() for snapshot in source.snapshots()][1:3] == [
        format_mlir_module(f, g),
        format_mlir_module(f, faulty),
    ]


def test_undumped_callee_comes_from_later_dump_or_is_reported():
    f, g = format_function(callee="g"), format_function("g")
    alone = format_dump("After", "one", f) + format_dump("After", "two", f)
    assert "--mlir-print-ir-module-scope" in trace_log(alone)["reason"]
    assert list_pass_checks(alone + format_dump("After", "three", format_mlir_module(f, g)))[1] == ("two", "agrees")


def test_unlogged_change_is_not_attributed_to_logged_pass():
    assert list_pass_checks(format_dump_pair("one", format_mlir_module()) + format_dump_pair("two", FAULTY_MODULE))[
        2
    ] == ("(passes not in the log)", "diverges")
    inside = (
        format_dump("Before", "outer", format_mlir_module())
        + format_dump_pair("inner", format_function(operation="mulf"))
        + format_dump("After", "outer", FAULTY_MODULE)
    )
    assert trace_log(inside)["first_divergence"]["pass"] == "outer"


def test_uncalled_public_function_is_checked():
    before, after = (
        format_mlir_module(format_function("main"), format_function("g", operation)) for operation in ("addf", "mulf")
    )
    assert trace_log(format_dump_pair("one", before, after))["verdict"] == "diverges"


def test_renumbering_and_locations_leave_step_unchanged():
    moved = format_mlir_module().replace("%0", "%7").replace("%arg0 : f32", '%arg0 : f32 loc("a.py":1:2)')
    assert not trace_log(format_dump_pair("one", format_mlir_module(), moved))["steps"][1]["changed"]


@pytest.mark.parametrize(
    ("broken", "expected_reason"),
    [
        (format_mlir_module()[:60], "from pass.log:18 on, is truncated"),
        (format_mlir_module().replace("return", "?"), "at pass.log:21"),
    ],
)
def test_malformed_snapshot_affects_only_its_step(broken, expected_reason):
    report = trace_log(
        format_dump_pair("one", format_mlir_module())
        + format_dump("After", "two", broken)
        + format_dump("After", "three", format_mlir_module())
    )
    assert [step["check"] for step in report["steps"]] == ["agrees", "agrees", "unchecked", "agrees"]
    assert expected_reason in report["reason"]


def test_log_truncated_at_any_offset_yields_steps():
    log = format_dump_pair("one", format_function()) + format_dump_pair(
        "two", format_mlir_module(), format_mlir_module(format_function(callee="g"), format_function("g"))
    )
    for end in range(log.index("\n"), len(log), 7):
        assert trace_log(log[:end])["steps"]


def test_each_compilation_is_a_separate_source():
    log = (
        format_dump_pair("one", format_mlir_module())
        + format_dump_pair("two", format_mlir_module())
        + format_dump_pair("one", format_mlir_module(format_function("g", "mulf")))
    )
    assert [(source.name, source.step_count) for source in parse_log(log, "pass.log")] == [("f", 3), ("g", 2)]


def test_tree_files_are_sorted_numerically():
    files = {f"m/{n}_p{n}.mlir": format_dump("After", f"p{n}", format_mlir_module()).__str__ for n in (10, 2, 9)}
    files["m/f/2_0_inner.mlir"] = format_dump("After", "inner", format_function()).__str__
    assert all(map(is_tree_file, files)) and not is_tree_file("m/model.mlir")
    (source,) = parse_log_tree(files, "tree")
    assert [snapshot.pass_name for snapshot in source.snapshots()] == ["p2", "inner", "p9", "p10"]
    with pytest.raises(InputError, match="holds no IR dump"):
        parse_log_tree({"0_a.mlir": format_mlir_module}, "tree")


def test_compilations_with_same_function_name_are_separated():
    wider = format_mlir_module().replace("f32", "f64")
    named = [
        text.replace("module", f"module @{name}") for name, text in (("a", format_mlir_module()), ("b", FAULTY_MODULE))
    ]
    for log in (
        format_dump_pair("one", format_mlir_module()) + format_dump_pair("one", FAULTY_MODULE),
        "".join(format_dump("After", name, text) for text in (format_mlir_module(), wider) for name in ("one", "two")),
        "".join(format_dump("After", "one", text) for text in named),
    ):
        assert len(parse_log(log, "pass.log")) == 2
    assert (
        len(parse_log("".join(format_dump("After", name, FAULTY_MODULE) for name in ("one", "two") * 2), "pass.log"))
        == 1
    )
