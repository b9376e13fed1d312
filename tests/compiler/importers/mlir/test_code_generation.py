"""Tests real mlir-opt pipelines through `vector` and the LLVM dialect, with mlir-runner as the reference."""

import re
import subprocess
from functools import cache
from pathlib import Path
from textwrap import indent

import numpy as np
import pytest

from passlens.compiler.asm import format_module, parse_module
from passlens.compiler.importers.mlir.log import parse_log
from passlens.compiler.runtime.interpreter.evaluator import Evaluator
from tests.mlir_tools import (
    AFTER,
    BEFORE,
    WITHOUT_TF32,
    capture_pass_log,
    format_pipeline_option,
    run_mlir_opt,
    trace_log,
)

from .test_pipelines import MODULE_SCOPE, PROGRAMS, mutate_log

TO_LLVM = (
    "convert-vector-to-scf,expand-strided-metadata,lower-affine,convert-scf-to-cf,convert-vector-to-llvm,"
    "convert-to-llvm,reconcile-unrealized-casts"
)
PRINTING_PROGRAM = """
memref.global "private" constant @table : memref<2x3xf32> = dense<[[1.0, 2.0, 3.0], [4.0, 5.0, 6.5]]>
func.func @main() {
  %c0 = index.constant 0
  %c1 = index.constant 1
  %c2 = index.add %c1, %c1
  %is_less = index.cmp slt(%c1, %c2)
  vector.print %is_less : i1
  %padding = arith.constant -1.0 : f32
  %table = memref.get_global @table : memref<2x3xf32>
  %x = vector.transfer_read %table[%c0, %c1], %padding : memref<2x3xf32>, vector<2x4xf32>
  %y = vector.transpose %x, [1, 0] : vector<2x4xf32> to vector<4x2xf32>
  %initial = vector.broadcast %padding : f32 to vector<2x2xf32>
  %product = vector.contract {iterator_types = ["parallel", "parallel", "reduction"], indexing_maps = [
      affine_map<(i, j, k) -> (i, k)>, affine_map<(i, j, k) -> (k, j)>, affine_map<(i, j, k) -> (i, j)>]}
      %x, %y, %initial : vector<2x4xf32>, vector<4x2xf32> into vector<2x2xf32>
  %row = vector.extract %product[1] : vector<2xf32> from vector<2x2xf32>
  %shuffled = vector.shuffle %row, %row [1, 0, 3, 3] : vector<2xf32>, vector<2xf32>
  %mask = vector.create_mask %c2 : vector<4xi1>
  %buffer = memref.alloc() : memref<5xf32>
  %filler = arith.constant dense<[7.0, 8.0, 9.0, 10.0]> : vector<4xf32>
  vector.store %filler, %buffer[%c1] : memref<5xf32>, vector<4xf32>
  vector.maskedstore %buffer[%c1], %mask, %shuffled : memref<5xf32>, vector<4xi1>, vector<4xf32>
  %loaded = vector.load %buffer[%c1] : memref<5xf32>, vector<4xf32>
  vector.print %loaded : vector<4xf32>
  %sum = vector.reduction <add>, %loaded : vector<4xf32> into f32
  vector.print %sum : f32
  memref.dealloc %buffer : memref<5xf32>
  return
}
"""
TWO_RESULT_PROGRAM = """
func.func @main(%x: tensor<2x6xf32>, %y: tensor<2x6xf32>) -> (tensor<2x6xf32>, tensor<2x6xf32>) {
  %empty = tensor.empty() : tensor<2x6xf32>
  %sum = linalg.add ins(%x, %y : tensor<2x6xf32>, tensor<2x6xf32>) outs(%empty : tensor<2x6xf32>) -> tensor<2x6xf32>
  return %sum, %x : tensor<2x6xf32>, tensor<2x6xf32>
}
"""
RUNTIME_PROGRAM = """
memref.global "private" @state : memref<3xf32> = dense<[0.5, 2.0, 27.0]>
func.func private @printMemrefF32(memref<*xf32>) ATTRIBUTES
func.func @main() {
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %state = memref.get_global @state : memref<3xf32>
  %x = memref.load %state[%c2] : memref<3xf32>
  %root = math.cbrt %x : f32
  %is_smaller = arith.cmpf olt, %root, %x : f32
  cf.assert %is_smaller, "the root is too large"
  memref.store %root, %state[%c1] : memref<3xf32>
  vector.print str "state:"
  %unranked = memref.cast %state : memref<3xf32> to memref<*xf32>
  call @printMemrefF32(%unranked) : (memref<*xf32>) -> ()
  return
}
"""
STEPWISE_TO_LLVM = (
    "convert-math-to-libm,convert-vector-to-llvm,finalize-memref-to-llvm,convert-func-to-llvm,convert-arith-to-llvm,"
    "convert-cf-to-llvm,reconcile-unrealized-casts"
)
VECTORIZE = "func.func(convert-linalg-to-affine-loops,affine-super-vectorize{virtual-vector-size=4})"
CASES = {
    "runtime": (RUNTIME_PROGRAM.replace("ATTRIBUTES", ""), STEPWISE_TO_LLVM),
    "c-interface": (RUNTIME_PROGRAM.replace("ATTRIBUTES", "attributes {llvm.emit_c_interface}"), STEPWISE_TO_LLVM),
    "printing": (PRINTING_PROGRAM, TO_LLVM),
    "vectorized": (TWO_RESULT_PROGRAM, f"BUFFERIZE,{VECTORIZE},{TO_LLVM}"),
    "dynamic": (PROGRAMS["dynamic"], f"BUFFERIZE,convert-linalg-to-loops,{TO_LLVM}"),
}


@cache
def capture_log(case):
    return capture_pass_log(*CASES[case], BEFORE, AFTER, *MODULE_SCOPE)


@pytest.mark.parametrize("case", CASES)
def test_pipeline_to_llvm_agrees(case):
    report = trace_log(capture_log(case))
    assert report["verdict"] == "agrees", report["reason"]
    assert report["steps"][-1]["pass"] == "reconcile-unrealized-casts"


@pytest.mark.parametrize(
    ("case", "pass_name", "old", "new"),
    [
        ("printing", "convert-vector-to-llvm", "[1, 0, 3, 3]", "[0, 0, 3, 3]"),
        ("printing", "convert-to-llvm", "6.500000e+00", "6.250000e+00"),
        ("runtime", "finalize-memref-to-llvm", "5.000000e-01", "7.500000e-01"),
        ("runtime", "convert-math-to-libm", "cbrtf", "sqrtf"),
        ("c-interface", "convert-arith-to-llvm", '"olt"', '"ogt"'),
        ("dynamic", "convert-to-llvm", "llvm.fmul", "llvm.fadd"),
        ("dynamic", "convert-to-llvm", '"slt"', '"sle"'),
    ],
)
def test_mutation_diverges_at_its_pass(case, pass_name, old, new):
    report = trace_log(mutate_log(capture_log(case), pass_name, old, new))
    assert report["verdict"] == "diverges", report["reason"]
    assert report["first_divergence"]["pass"] == pass_name


def run_mlir_runner(lowered):
    libraries = (next(Path("/usr/lib/llvm-22/lib").glob(f"libmlir_{x}runner_utils.so*")) for x in ("c_", ""))
    options = "--entry-point-result=void", f"--shared-libs={','.join(map(str, libraries))}"
    command = ["/usr/lib/llvm-22/bin/mlir-runner", *options]
    return subprocess.run(command, input=lowered, capture_output=True, text=True, check=True, timeout=60).stdout


def evaluate_printed_text(text):
    module = parse_module(text)
    evaluator = Evaluator(module, WITHOUT_TF32)
    with np.errstate(all="ignore"):
        evaluator.run_region(module.functions["main"].body, ())
    return "".join(evaluator.transcript.printed)


def test_printed_text_matches_mlir_runner():
    lowered = run_mlir_opt(PRINTING_PROGRAM, format_pipeline_option(TO_LLVM)).stdout
    for text in (run_mlir_opt(PRINTING_PROGRAM).stdout, lowered):
        printed = format_module(parse_module(text))
        run_mlir_opt(printed)
        assert evaluate_printed_text(printed) == run_mlir_runner(lowered)


def parse_printed_numbers(text):
    text = re.sub(r"base@ = .* data =", "", text)
    return [float(number) for number in re.findall(r"-?(?:\d[\d.]*(?:e[-+]\d+)?|inf|nan)", text)]


@pytest.mark.parametrize("path", sorted(Path(__file__).with_name("runnable").glob("*.mlir")), ids=lambda x: x.stem)
def test_numbers_match_mlir_runner_before_and_after_lowering(path):
    pipeline = f"BUFFERIZE,convert-linalg-to-loops,arith-expand,{TO_LLVM}"
    lowered = run_mlir_opt(path.read_text(), format_pipeline_option(pipeline)).stdout
    expected = parse_printed_numbers(run_mlir_runner(lowered))
    assert len(expected) > 10
    for text in (path.read_text(), lowered):
        np.testing.assert_allclose(parse_printed_numbers(evaluate_printed_text(text)), expected, rtol=2e-5)


def test_verdict_reports_how_far_checking_went_in_nvvm_lowering():
    pipeline = "gpu-kernel-outlining,canonicalize,convert-scf-to-cf,gpu.module(convert-gpu-to-nvvm),cse"
    report = trace_log(capture_pass_log(PROGRAMS["kernel"], pipeline, BEFORE, AFTER, *MODULE_SCOPE))
    assert [step["check"] for step in report["steps"]] == ["agrees"] * 4 + ["unchecked"] * 3
    assert report["verdict"] == "unchecked"
    assert report["reason"].startswith("The snapshot after convert-gpu-to-nvvm could not be checked")
    assert report["reason"].endswith("The first 4 of 7 snapshots agree, through convert-scf-to-cf.")


def test_operands_may_start_on_next_line():
    text = """func.func @main(%x: index, %y: index) -> index {
      %0:2 = util.assume.int
          %x<umin = 0, umax = 0>,
          %y<umin = 0, umax = 8>
        : index, index
      return %0#1 : index
    }"""
    body = parse_module(text).functions["main"].body
    assert body.ops[0].operands == tuple(param.name for param in body.params)


def test_operands_in_braces_are_not_a_region():
    text = """func.func @main(%view: !hal.buffer_view, %size: index) -> !stream.resource<external> {
      %0 = stream.tensor.import %view : !hal.buffer_view -> tensor<4xf32> in !stream.resource<external>{%size}
      return %0 : !stream.resource<external>
    }"""
    body = parse_module(text).functions["main"].body
    assert body.ops[0].operands == tuple(param.name for param in body.params)


def test_dump_of_initializer_replaces_only_that_initializer():
    def format_initializer(value):
        return f"util.initializer {{\n  %0 = arith.constant {value} : index\n  util.return\n}}\n"

    function = "func.func @main(%x: f32) -> f32 {\n  return %x : f32\n}\n"
    header = "// -----// IR Dump After CSE (cse) //----- //\n"
    log = f"{header}module {{\n{format_initializer(1)}{function}}}\n\n{header}{format_initializer(2)}\n"
    (source,) = parse_log(log, "pass.log")
    module = list(source.snapshots())[-1].module
    assert list(module.functions) == ["main"]
    assert "constant 2" in format_module(module) and "constant 1" not in format_module(module)


def test_multiline_alias_and_operand_table_parse():
    log = """// -----// IR Dump After CSE (cse) //----- //
#composite = #util.composite<64xi8, [
    dense<1.0> : tensor<4xf32>,
]>
module {
  func.func @main(%size: index) {
    %0:2 = stream.resource.pack slices({
      [0, 0] = %size
    }) : index
    return
  }
}
"""
    (source,) = parse_log(log, "pass.log")
    body = next(source.snapshots()).module.functions["main"].body
    assert body.ops[0].operands == (body.params[0].name,)


def test_function_of_earlier_nested_module_starts_no_compilation():
    header = "// -----// IR Dump After CSE (cse) //----- //\n"
    first, second = (f"func.func @{name}() {{\n  return\n}}\n" for name in ("first", "second"))
    nested = indent(f"module {{\n{indent(first + second, '  ')}}}\n", "  ")
    dumps = first, f"module {{\n{nested}}}\n", f"module {{\n{first}}}\n", second
    assert len(parse_log("".join(f"{header}{dump}\n" for dump in dumps), "pass.log")) == 1
