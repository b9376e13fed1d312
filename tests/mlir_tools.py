"""Runs LLVM's `mlir-opt`, to produce real logs and as a reference implementation."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from passlens.compiler.asm import format_module, parse_module
from passlens.compiler.driver.tracer import Tracer
from passlens.compiler.importers.mlir.log import parse_log
from tests.support import WITHOUT_TF32, evaluate_module

BEFORE, AFTER = "--mlir-print-ir-before-all", "--mlir-print-ir-after-all"
GENERIC = "--mlir-print-op-generic"


def run_mlir_opt(text, *options, version=22, may_fail=False):
    tool = Path(f"/usr/lib/llvm-{version}/bin/mlir-opt")
    if not tool.exists():
        pytest.skip(f"needs Debian's mlir-{version}-tools")
    process = subprocess.run([tool, *options], input=text, capture_output=True, text=True, timeout=60)
    assert may_fail or process.returncode == 0, process.stderr[-2000:]
    return process


def format_pipeline_option(passes):
    passes = passes.replace("BUFFERIZE", "one-shot-bufferize{bufferize-function-boundaries}")
    passes = re.sub(r"TRANSFORM\((\w+)\)", r"transform-interpreter{entry-point=\1}", passes)
    return f"--pass-pipeline=builtin.module({passes})"


def capture_pass_log(text, passes, *options, version=22):
    return run_mlir_opt(
        text, format_pipeline_option(passes), *(options or (BEFORE, AFTER)), version=version, may_fail=True
    ).stderr


def run_tracer(source):
    tracer = Tracer(source, WITHOUT_TF32)
    list(tracer.run())
    return tracer


def trace_log(log):
    (source,) = parse_log(log, "pass.log")
    return run_tracer(source).build_report().to_dict()


def assert_evaluates_to(text, inputs, *expected_outputs):
    """Assert that `text`, our printed form and mlir-opt's generic form map `inputs` to `expected_outputs`."""

    def assert_outputs(source, platform=WITHOUT_TF32):
        for actual, expected in zip(evaluate_module(source, *inputs, platform=platform), expected_outputs, strict=True):
            assert actual.shape == np.shape(expected)
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)

    printed = format_module(parse_module(text))
    assert format_module(parse_module(printed)) == printed
    assert_outputs(text)
    assert_outputs(printed)
    assert_outputs(run_mlir_opt(printed, GENERIC).stdout)
