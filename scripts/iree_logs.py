"""Compiles the IREE tests' programs, and writes their logs as the tests' fixtures.

Usage: python scripts/iree_logs.py IREE_COMPILE, where IREE_COMPILE is the command from PyPI's iree-base-compiler.
"""

import lzma
import subprocess
import sys
from pathlib import Path

PROGRAM_DIRECTORY = Path(__file__).parents[1] / "tests" / "compiler" / "dialects" / "iree" / "programs"
_OPTIONS = (
    *("--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=vmvx", "--compile-to=stream"),
    *("--mlir-disable-threading", "--mlir-print-ir-after-all", "--mlir-print-ir-after-change"),
)


def write_fixture(compiler: str, program: Path) -> None:
    """Write the log of `compiler` on `program` beside it, through the last conversion to the stream dialect."""
    log = subprocess.run([compiler, program, *_OPTIONS], capture_output=True, text=True, check=True).stderr
    log = log[: log.index("// -----// IR Dump", log.rindex("iree-stream-conversion"))]
    program.with_suffix(".log.xz").write_bytes(lzma.compress(log.encode()))


def read_fixture(name: str) -> str:
    """Return the log of the program `name`."""
    return lzma.decompress((PROGRAM_DIRECTORY / f"{name}.log.xz").read_bytes()).decode()


if __name__ == "__main__":
    for path in PROGRAM_DIRECTORY.glob("*.mlir"):
        write_fixture(sys.argv[1], path)
