"""Compiles the kernels of benchmarks/triton_kernels.py, and writes their logs as the tests' fixtures.

Usage: python scripts/triton_logs.py PYTHON, where PYTHON is an interpreter that has Triton. No GPU is needed.
"""

import lzma
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
LOG_DIRECTORY = ROOT / "tests" / "compiler" / "dialects" / "triton" / "logs"
LOG_NAMES = (
    *(f"{kernel}-{target}" for kernel in ("softmax", "matmul", "layer_norm", "attention") for target in (80, 90)),
    *("descriptor_matmul-80", "descriptor_matmul-90", "precise_matmul-90", "locked_scan-80"),
)
_LLVM_SNAPSHOT = re.compile(r"(?<=\n)// -----// IR Dump (?:(?!IR Dump).)*?llvm\.func", re.DOTALL)


def compile_kernel(python: str, name: str) -> tuple[str, float]:
    """Return the log of `name`, such as `matmul-90`, from the Triton of `python`, and the CPU seconds it took."""
    environment = os.environ | {"MLIR_ENABLE_DUMP": "1", "TRITON_ALWAYS_COMPILE": "1"}
    command = [python, str(ROOT / "benchmarks" / "triton_kernels.py"), *name.split("-")]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    return result.stderr, float(result.stdout)


def write_fixture(name: str, log: str) -> None:
    """Write `log` up to its first LLVM snapshot, with base names for paths, as the fixture `name`."""
    log = re.sub(r'"/[^"\n]*/([^"/\n]+\.py)"', r'"\1"', _LLVM_SNAPSHOT.split(log, maxsplit=1)[0])
    (LOG_DIRECTORY / f"{name}.log.xz").write_bytes(lzma.compress(log.encode()))


def read_fixture(name: str) -> str:
    """Return the text of the fixture `name`."""
    return lzma.decompress((LOG_DIRECTORY / f"{name}.log.xz").read_bytes()).decode()


def split_snapshots(log: str) -> list[str]:
    """Return each snapshot in `log` with its header. The pipeliner's intermediate states are left out."""
    return [part for part in re.split(r"(?m)^(?=// -----// )", log) if part.startswith("// -----// IR Dump")]


if __name__ == "__main__":
    for log_name in LOG_NAMES:
        write_fixture(log_name, compile_kernel(sys.argv[1], log_name)[0])
