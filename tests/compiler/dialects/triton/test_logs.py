"""Tests on the real compiler's logs, which scripts/triton_logs.py writes."""

import re

import pytest

import passlens
from passlens.compiler.asm.mlir.module_parser import parse_logged_module
from passlens.compiler.asm.mlir.printer import format_mlir
from passlens.compiler.driver.reducer.reproducer import reduce_divergence
from passlens.compiler.driver.tracer import Tracer
from passlens.compiler.importers.mlir.log import parse_log
from passlens.compiler.runtime.interpreter.devices import Platform
from scripts.triton_logs import LOG_NAMES, read_fixture, split_snapshots


def trace_last_snapshot(name, pattern="$^", replacement=""):
    """Trace the first snapshot of the log `name` and its last, in which the first match of `pattern` is replaced."""
    first, *_, last = split_snapshots(read_fixture(name))
    return passlens.trace(first + re.sub(pattern, replacement, last, count=1), device="cpu")


def test_every_pass_before_llvm_is_checked():
    steps = passlens.trace(read_fixture("softmax-80"), device="cpu").steps
    assert steps[-1].pass_name == "convert-triton-gpu-to-llvm"
    assert {step.check for step in steps[:-1]} == {"agrees"}
    assert next(step for step in steps if step.pass_name == "tritongpu-coalesce").method == "structural"


@pytest.mark.parametrize("name", LOG_NAMES)
def test_last_snapshot_agrees_with_first(name):
    step = trace_last_snapshot(name).steps[1]
    assert (step.check, step.method) == ("agrees", "full")


@pytest.mark.parametrize(
    ("name", "pattern", "replacement", "message"),
    [
        ("matmul-80", r"num = 2", "num = 4", "before the copy into it is waited for"),
        ("matmul-90", r"pendings = 1", "pendings = 2", "before a dot from it is waited for"),
        ("matmul-90", r"pendings = 0", "pendings = 1", "before its dot is waited for"),
        ("attention-90", r"pendings = 0", "pendings = 1", "before its dot is waited for"),
        ("matmul-90", r"allocation.offset = [1-9]\d+", "allocation.offset = 64", "NaN|nan"),
        ("descriptor_matmul-90", r"ttng.wait_barrier.*", "", "before the copy into it is waited for"),
        ("descriptor_matmul-90", r", 8192,", ", 16384,", "a phase of its barrier that nothing completes"),
        ("softmax-80", r" mask %\w+", "", r"reads logits_ptr\[\d+\], which the first snapshot does not access"),
        ("softmax-90", r"subi (%row_count), (%\w+)", r"subi \2, \1", "does not access"),
        ("softmax-80", r"cmpi slt(, %\w+, %row_count)", r"cmpi sle\1", "with row_count = (0|16)"),
        ("matmul-80", r"constant 63 : i32", "constant 64 : i32", r"with m = 192,"),
        ("locked_scan-80", r"reverse = true", "reverse = false", "output 0"),
        ("precise_matmul-90", r"atomic_rmw fadd", "atomic_rmw exch", "output 0"),
    ],
)
def test_fault_is_reported(name, pattern, replacement, message):
    report = trace_last_snapshot(name, pattern, replacement)
    assert report.verdict == "diverges"
    assert re.search(message, report.reason)


def test_prefetch_predicate_is_checked_on_its_bound():
    *_, before, after = split_snapshots(read_fixture("softmax-80"))
    report = passlens.trace(before + after.replace("%15 = arith.cmpi slt", "%15 = arith.cmpi sle"), device="cpu")
    assert report.verdict == "diverges"
    assert "row_count = 16" in report.reason


def test_finding_has_python_source_line():
    *_, before, after = split_snapshots(read_fixture("softmax-80"))
    finding = passlens.trace(before + after.replace("math.exp ", "math.exp2 "), device="cpu").first_divergence
    with open("benchmarks/triton_kernels.py") as file:
        assert "tl.exp(" in file.readlines()[finding.source.line - 1]
    assert finding.source.file == "triton_kernels.py"


def test_reducer_keeps_whole_kernels():
    *_, before, after = split_snapshots(read_fixture("softmax-80"))
    (source,) = parse_log(before + after.replace("math.exp ", "math.exp2 "), "softmax.log")
    tracer = Tracer(source, Platform())
    steps = list(tracer.run())
    reduction = reduce_divergence(tracer)
    assert (reduction.is_reduced, reduction.after) == (False, steps[1].module)


def test_each_compilation_of_one_kernel_is_a_run():
    first, second, *_ = split_snapshots(read_fixture("softmax-80"))
    lowered = "// -----// IR Dump Before CSEPass: cse ('builtin.module' operation) //----- //\n"
    lowered += "module {\n  llvm.func @softmax() {\n    llvm.return\n  }\n}\n\n"
    reports = passlens.trace_all((first + second + lowered) * 3, device="cpu")
    assert [len(report.steps) for report in reports] == [4, 4, 4]


def test_printed_kernel_parses_to_same_body():
    text = split_snapshots(read_fixture("descriptor_matmul-90"))[-1]
    module, error = parse_logged_module(text, "")
    reparsed, second_error = parse_logged_module(format_mlir(module, keep_names=False), "")
    assert error is None and second_error is None
    assert reparsed.entries[0].body.digest == module.entries[0].body.digest


@pytest.mark.parametrize(("old", "new", "check"), [("", "", "agrees"), ("predicate = 2", "predicate = 3", "diverges")])
def test_generic_form_with_pretty_locations_is_checked(old, new, check):
    """The fixture has two snapshots of a `triton-to-llvm.txt` that jax 0.12.2 dumped for an H100."""
    first, last = split_snapshots(read_fixture("xla_gemm-90"))
    assert passlens.trace(first + last.replace(old, new, 1), device="cpu").steps[1].check == check
