"""Tests logs of real mlir-opt pipelines: no false alarms, and each mutation is attributed to its pass."""

import re
from pathlib import Path

import pytest

from passlens.compiler.asm import format_module, parse_module
from passlens.compiler.importers.mlir.log import parse_log, parse_log_tree
from tests.mlir_tools import (
    AFTER,
    BEFORE,
    GENERIC,
    capture_pass_log,
    format_pipeline_option,
    run_mlir_opt,
    run_tracer,
    trace_log,
)

PROGRAMS = {path.stem: path.read_text() for path in sorted(Path(__file__).with_name("programs").glob("*.mlir"))}
PIPELINES = {
    f"{name}-{index}": (text, passes)
    for name, text in PROGRAMS.items()
    for index, passes in enumerate(re.findall(r"// PIPELINE: (.*)", text))
}
MODULE_SCOPE = ("--mlir-print-ir-module-scope", "--mlir-disable-threading")
CHANGES = "--mlir-print-ir-after-change"
NESTED = "func.func(canonicalize,cse),BUFFERIZE,func.func(convert-linalg-to-loops,canonicalize),convert-scf-to-cf"


def capture_log_and_output(text, passes, *options):
    process = run_mlir_opt(text, format_pipeline_option(passes), *options)
    return process.stderr + process.stdout


def list_pass_names(report):
    return [step["pass"] for step in report["steps"]]


@pytest.mark.parametrize("form", [(), (GENERIC, "--mlir-print-debuginfo")], ids=["custom", "generic"])
@pytest.mark.parametrize("case", PIPELINES)
def test_correct_pipeline_agrees(case, form):
    report = trace_log(capture_log_and_output(*PIPELINES[case], BEFORE, AFTER, *form))
    assert report["verdict"] == "agrees", report["reason"]
    assert sum(step["changed"] for step in report["steps"]) >= 2


@pytest.mark.parametrize("case", PIPELINES)
def test_printed_snapshots_are_valid_and_round_trip(case):
    (source,) = parse_log(capture_log_and_output(*PIPELINES[case], AFTER, *MODULE_SCOPE), "pass.log")
    texts = [format_module(module) for module in dict.fromkeys(snapshot.module for snapshot in source.snapshots())]
    for text in texts:
        assert format_module(parse_module(text)) == text
    run_mlir_opt("// -----\n".join(texts), "--split-input-file")


def mutate_log(log, pass_name, old, new):
    """Replace `old` by `new` in `log` from the dump after `pass_name` on."""
    start = re.search(rf"IR Dump After \w+ \({pass_name}\)", log).start()
    assert old in log[start : log.find("IR Dump", start + 1)]
    return log[:start] + log[start:].replace(old, new)


@pytest.mark.parametrize(
    ("case", "pass_name", "old", "new"),
    [
        ("mlp-0", "linalg-generalize-named-ops", "arith.addf", "arith.subf"),
        ("mlp-0", "one-shot-bufferize", "4.500000e+00", "4.510000e+00"),
        ("mlp-0", "convert-scf-to-cf", "arith.cmpi slt", "arith.cmpi sle"),
        ("mlp-1", "affine-loop-tile", "to 6 step 4", "to 4 step 4"),
        ("mlp-2", "gpu-kernel-outlining", "math.tanh", "math.sin"),
        ("tiled_matmul-0", "one-shot-bufferize", "linalg.exp", "linalg.abs"),
        ("tiled_matmul-0", "expand-strided-metadata", "[%strides#0, %strides#1]", "[%strides#1, %strides#1]"),
        ("stencil-0", "lower-affine", "arith.cmpi sge", "arith.cmpi sgt"),
        ("convnet-0", "convert-linalg-to-loops", "d0 * 2 + d1", "d0 + d1"),
        ("control-0", "arith-expand", "arith.divsi", "arith.divui"),
        ("kernel-0", "gpu-kernel-outlining", "all_reduce  add", "all_reduce  maxnumf"),
        ("dynamic-0", "convert-linalg-to-loops", "arith.mulf", "arith.divf"),
    ],
)
def test_mutation_diverges_at_its_pass(case, pass_name, old, new):
    report = trace_log(
        mutate_log(capture_log_and_output(*PIPELINES[case], BEFORE, AFTER, *MODULE_SCOPE), pass_name, old, new)
    )
    assert (report["verdict"], report["first_divergence"]["pass"]) == ("diverges", pass_name)


@pytest.mark.parametrize(
    "options",
    [(BEFORE,), (AFTER,), (AFTER, CHANGES), (BEFORE, AFTER), (BEFORE, AFTER, CHANGES), (AFTER, *MODULE_SCOPE)],
    ids=" ".join,
)
def test_every_log_format_blames_same_pass(options):
    log = capture_pass_log(PROGRAMS["mlp"], NESTED, *options)
    assert trace_log(log)["first_divergence"] is None
    # This store exists only in loops, so it first appears after the pass that creates them.
    report = trace_log(re.sub(r"memref.store %\d+, (%\w+\[%\w+\] : memref<6xf32>)", r"memref.store %cst, \1", log))
    assert report["first_divergence"]["pass"] == "convert-linalg-to-loops"


@pytest.mark.parametrize("options", [(AFTER,), (BEFORE, AFTER), (BEFORE, AFTER, CHANGES)], ids=" ".join)
def test_tree_directory_matches_log(options, tmp_path):
    capture_pass_log(PROGRAMS["mlp"], NESTED, *options, f"--mlir-print-ir-tree-dir={tmp_path}")
    files = {path.relative_to(tmp_path).as_posix(): path.read_text for path in tmp_path.rglob("*.mlir")}
    (source,) = parse_log_tree(files, "tree")
    from_tree, from_log = (
        run_tracer(source).build_report().to_dict(),
        trace_log(capture_pass_log(PROGRAMS["mlp"], NESTED, *options)),
    )
    assert list_pass_names(from_tree) == list_pass_names(from_log)
    assert [step["check"] for step in from_tree["steps"]] == [step["check"] for step in from_log["steps"]]
    assert from_tree["steps"][-1]["snapshot"].endswith("_convert-scf-to-cf.mlir")


@pytest.mark.parametrize("style", [(), ("--mlir-output-format=json",), MODULE_SCOPE], ids=" ".join)
def test_each_pass_is_timed_once(style):
    report = trace_log(capture_pass_log(PROGRAMS["mlp"], NESTED, BEFORE, AFTER, "--mlir-timing", *style))
    timed = [step["pass"] for step in report["steps"] if step["seconds"] is not None]
    assert timed == re.findall(r"[\w-]+", NESTED.replace("func.func", "").replace("BUFFERIZE", "one-shot-bufferize"))


@pytest.mark.parametrize("options", [(BEFORE,), (AFTER,), ("--mlir-print-ir-after-failure",)], ids=" ".join)
def test_failed_pass_reports_its_error(options):
    report = trace_log(capture_pass_log(PROGRAMS["convnet"], "cse,BUFFERIZE,cse", *options))
    assert report["verdict"] == "failed"
    assert report["reason"].startswith("one-shot-bufferize failed: op was not bufferized (at <stdin>:")


@pytest.mark.parametrize(
    ("passes", "expected_note"),
    [
        ("convert-linalg-to-parallel-loops,convert-scf-to-openmp", "omp."),
    ],
)
def test_unsupported_dialect_is_parsed_and_reported(passes, expected_note):
    report = trace_log(capture_pass_log(PROGRAMS["mlp"], f"BUFFERIZE,{passes}"))
    *earlier, last = report["steps"]
    assert report["verdict"] == last["check"] == "unchecked"
    assert expected_note in last["note"] and last["instructions"] > earlier[-1]["instructions"]
    assert {step["check"] for step in earlier} == {"agrees"}
    assert report["reason"].endswith(f"snapshots agree, through {earlier[-1]['pass']}.")


@pytest.mark.parametrize("form", [(), (GENERIC,)], ids=["custom", "generic"])
def test_llvm_16_pipeline_agrees(form):
    passes = (
        "inline,empty-tensor-to-alloc-tensor,one-shot-bufferize{bufferize-function-boundaries allow-return-allocs},"
        "func.func(buffer-deallocation,convert-linalg-to-parallel-loops,gpu-map-parallel-loops),"
        "convert-parallel-loops-to-gpu,gpu-kernel-outlining,lower-affine,convert-scf-to-cf"
    )
    report = trace_log(capture_pass_log(PROGRAMS["mlp"], passes, BEFORE, AFTER, *form, version=16))
    assert report["verdict"] == "agrees", report["reason"]
    assert list_pass_names(report)[-1] == "convert-scf-to-cf"
