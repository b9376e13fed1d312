"""Tests kernels on the user's arguments and grid: from `--inputs`, and as `record` captures them."""

import json
import sys

import numpy as np
import pytest
from scipy.special import softmax

import passlens
from scripts.triton_logs import read_fixture, split_snapshots
from tests.dumps import run_passlens

LOGITS = np.random.default_rng(0).normal(size=(208, 48)).astype("f4")
SOFTMAX_ARGUMENTS = {
    "logits_ptr": LOGITS,
    "result_ptr": np.zeros((208, 32), "f4"),
    "row_count": 208,
    "width": 32,
    "logits_stride": 48,
    "result_stride": 32,
    "grid": [70],
}
TRITON_STAND_IN = """
import os, shutil, sys, types

class ASTSource:
    fn = types.SimpleNamespace(arg_names=["x", "y", "rows", "width", "strides", "TILE"])
    signature = dict(zip(fn.arg_names, ["*fp32", "*fp32", "i32", "i32", ("i32", "i32"), "constexpr"]))

    def make_ir(self):
        assert os.environ["MLIR_ENABLE_DUMP"] == os.environ["TRITON_ALWAYS_COMPILE"] == "1"
        with open(os.environ["MLIR_DUMP_PATH"], "a") as log, open(os.path.dirname(__file__) + "/kernel.txt") as text:
            shutil.copyfileobj(text, log)
        return types.SimpleNamespace(get_entry_func_name=lambda: "softmax")

class IRSource(ASTSource):
    pass

class CompiledKernel:
    name, run = "softmax", property(lambda self: lambda *args: None)

    def __init__(self):
        self.src = ASTSource()
        self.src.make_ir()

sys.modules["triton.compiler.compiler"] = sys.modules[__name__]
"""
RECORDED_PROGRAM = """
import sys, types, numpy as np, triton

sys.modules["torch"] = types.SimpleNamespace(uint8="u1", cuda=types.SimpleNamespace(is_initialized=bool))

class Tensor(np.ndarray):
    detach = cpu = lambda self: self
    numpy = lambda self: np.asarray(self)
    numel = lambda self: self.size
    stride = lambda self: [stride // self.itemsize for stride in self.strides]
    as_strided = lambda self, shape, _: np.lib.stride_tricks.as_strided(self, shape, (self.itemsize,), subok=True)

x = np.arange(16 * 48, dtype="f4").reshape(16, 48).view(Tensor)
never_launched, kernel = triton.CompiledKernel(), triton.CompiledKernel()
for row_count in (16, 32):
    kernel.run(5, 1, 1, "stream", x[:, 16:32], x * 0, row_count, 16, (48, 48), 256)
"""


def run_kernel(tmp_path, name, arguments):
    (tmp_path / "kernel.mlir").write_text(split_snapshots(read_fixture(name))[-1].partition("\n")[2])
    np.savez(tmp_path / "inputs.npz", **arguments)
    paths = [tmp_path / file for file in ("kernel.mlir", "inputs.npz", "outputs.npz")]
    return run_passlens("run", paths[0], "--inputs", paths[1], "--output", paths[2], "--device", "cpu")


def test_run_executes_whole_grid(tmp_path):
    assert run_kernel(tmp_path, "softmax-80", SOFTMAX_ARGUMENTS).returncode == 0
    result = np.load(tmp_path / "outputs.npz")["arr_0"]
    np.testing.assert_allclose(result.reshape(208, 32), softmax(LOGITS[:, :32], 1), rtol=1e-5)


def test_run_accumulates_atomics_of_all_instances(tmp_path):
    lhs, rhs = LOGITS[:64, :16], LOGITS[64:128, :16].T
    arguments = {"lhs_ptr": lhs, "rhs_ptr": rhs, "result_ptr": np.ones((64, 64), "f4"), "k": 16, "grid": [3, 2]}
    assert run_kernel(tmp_path, "precise_matmul-90", arguments).returncode == 0
    result = np.load(tmp_path / "outputs.npz")["arr_0"]
    np.testing.assert_allclose(result.reshape(64, 64), 1 + 6 * lhs @ rhs, atol=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"row_count": 224}, "of 9984 elements"), ({"grid": [0]}, "1 to 3 positive sizes"), ({"width": 0.5}, "width")],
)
def test_run_rejects_invalid_arguments(tmp_path, change, message):
    process = run_kernel(tmp_path, "softmax-80", SOFTMAX_ARGUMENTS | change)
    assert process.returncode in (2, 3) and message in process.stderr


def test_trace_finds_fault_that_only_given_arguments_reach():
    """The edit wraps the row's offset at 2^20, which generated sizes stay below."""
    first, second, *_ = split_snapshots(read_fixture("softmax-80"))
    line = next(line for line in second.splitlines() if "arith.muli" in line and "%logits_stride" in line)
    name = line.split()[0]
    wrapping = f"\n%low_bits = arith.constant 1048575 : i32\n{name} = arith.andi %wide, %low_bits : i32"
    log = first + second.replace(line, line.replace(name, "%wide", 1) + wrapping)
    assert passlens.trace(log, device="cpu").steps[1].check == "agrees"
    report = passlens.trace(log, inputs=SOFTMAX_ARGUMENTS | {"logits_stride": 1 << 16}, device="cpu")
    assert (report.verdict, report.inputs) == ("diverges", "given")
    assert "logits_stride = 65536" in report.reason


def test_record_gives_each_compilation_its_first_launch(tmp_path):
    """The stand-ins have the interfaces of Triton and PyTorch that the hook uses."""
    lowered = "// -----// IR Dump Before CSEPass: cse ('builtin.module' operation) //----- //\n"
    lowered += "module {\n  llvm.func @softmax() {\n    llvm.return\n  }\n}\n\n"
    (tmp_path / "kernel.txt").write_text("".join(split_snapshots(read_fixture("softmax-80"))[:2]) + lowered)
    (tmp_path / "triton.py").write_text(TRITON_STAND_IN)
    (tmp_path / "program.py").write_text(RECORDED_PROGRAM)
    process = run_passlens("record", "--json", "-o", tmp_path / "out", "--", sys.executable, tmp_path / "program.py")
    reports = [json.loads(line) for line in process.stdout.splitlines()]
    assert [(x["inputs"], x["steps"][1]["check"]) for x in reports] == [("generated", "agrees"), ("given", "agrees")]
    (path,) = (tmp_path / "out").glob("*.npz")
    logits, _, *scalars, grid = np.load(path).values()
    assert (logits[0], logits.size, scalars, list(grid)) == (16, 15 * 48 + 16, [16, 16, 48, 48], [5, 1, 1])
