"""Measures each operation's CPU time on a million elements, with XLA:CPU as the baseline.

Usage: python -m benchmarks.operations [WORD ...]
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import jax
import numpy as np
from rich.console import Console
from rich.table import Table
from threadpoolctl import threadpool_limits

from passlens.compiler.asm import parse_module
from passlens.compiler.ir import Module
from passlens.compiler.runtime.execution.program import execute_module
from passlens.compiler.runtime.inputs.npz import HostArray
from passlens.compiler.runtime.interpreter.devices import Platform
from tests.operations import CASES, build_operation_module, build_xla_module
from tests.programs.xla import compile_stablehlo, copy_to_device

MATRIX_SIZE = 1024
MAX_RATIO = 20
ROUND_COUNT, CALLS_PER_ROUND = 3, 5
PLATFORM = Platform(target=70)


def _measure_seconds(function: Callable[[], object]) -> float:
    """Return the mean over several calls, since the clock lags behind threads that are still running."""
    start = time.process_time()
    for _ in range(CALLS_PER_ROUND):
        function()
    return (time.process_time() - start) / CALLS_PER_ROUND


def _evaluate_dense(module: Module, inputs: list[HostArray]) -> list[HostArray]:
    """Evaluate `module` and materialize views, as XLA materializes its results."""
    return [np.ascontiguousarray(x) for x in execute_module(module, PLATFORM, inputs).outputs]


def measure_operation(name: str) -> tuple[float, float]:
    """Return the median times of Passlens and XLA for operation `name`, interleaved to see the same load."""
    module = parse_module(build_operation_module(name, MATRIX_SIZE))
    inputs = list(execute_module(module, PLATFORM).inputs)
    arguments = copy_to_device([x.astype(p.dtype.storage) for x, p in zip(inputs, module.entries[0].body.params)])
    passlens, xla = partial(_evaluate_dense, module, inputs), compile_stablehlo(build_xla_module(name, MATRIX_SIZE))
    threadpool_limits(1)  # idle BLAS threads spin, which counts as CPU time
    times = [
        (_measure_seconds(passlens), _measure_seconds(lambda: jax.block_until_ready(xla(*arguments))))
        for _ in range(ROUND_COUNT)
    ]
    return statistics.median(a for a, _ in times), statistics.median(b for _, b in times)


def main(filters: list[str]) -> int:
    times = {name: measure_operation(name) for name in CASES if not filters or any(text in name for text in filters)}
    table = Table("Operation", "Passlens (ms)", "XLA:CPU (ms)", "Ratio", box=None)
    ratios = {name: passlens / xla for name, (passlens, xla) in times.items()}
    for name in sorted(ratios, key=ratios.__getitem__, reverse=True):
        table.add_row(name, *(f"{seconds * 1e3:.2f}" for seconds in times[name]), f"{ratios[name]:.1f}")
    Console().print(table)
    return int(max(ratios.values()) > MAX_RATIO)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
