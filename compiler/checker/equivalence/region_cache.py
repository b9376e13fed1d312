"""Remembers on disk which regions agree, for later traces and for the other processes of one trace.

The cache is a log with one line for each region. When it is full, it replaces the one earlier log.
"""

import hashlib
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import cast

import ml_dtypes
import numpy as np

from passlens.compiler.checker.regions.expression_graph import Expression
from passlens.compiler.checker.regions.operation_keys import compute_digest
from passlens.compiler.checker.regions.region_pair import RegionPair
from passlens.compiler.dialects.distributed.process_grid import get_declared_grid, is_partitioned
from passlens.compiler.limits import ITERATIONS
from passlens.compiler.runtime.inputs.npz import HostArray
from passlens.compiler.runtime.interpreter.devices import Platform
from passlens.compiler.trace.report import Method

from .region_checker import RegionResult, check_region

MAX_LOG_BYTES = 1 << 20
_LINE = re.compile(r"^([0-9a-f]{24}) (full|sampled) ([01])$", re.MULTILINE)


@cache
def compute_version_digest() -> str:
    """Return a digest of this installation's checker, which changes with any of its source files."""
    digest = hashlib.blake2b(f"{np.__version__} {ml_dtypes.__version__}".encode())
    for path in sorted(Path(__file__).parents[2].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


class RegionCache:
    """A missing, corrupt or unwritable log only causes regions to be checked again."""

    def __init__(self, directory: Path) -> None:
        self._path, self._earlier_path = directory / "latest.log", directory / "earlier.log"
        self._entries: dict[str, tuple[str, str]] = {}
        self._offset = 0
        self._read_log(self._earlier_path, 0)

    def check_region(
        self, pair: RegionPair, platform: Platform, examples: Mapping[Expression, HostArray], max_iterations: int | None
    ) -> RegionResult:
        """Return the result of `check_region`, which is stored if the sides of `pair` agree."""
        modules = pair.before.graph.module, pair.after.graph.module
        # MLIR regions may read module-level state that their digest does not cover.
        if examples or any(module.dialect != "hlo" for module in modules):
            return check_region(pair, platform, examples, max_iterations)
        grids = [(get_declared_grid(module), is_partitioned(module)) for module in modules]
        options = platform.target, max_iterations, ITERATIONS.value
        key = compute_digest(compute_version_digest(), pair.digest, grids, options)
        if key not in self._entries:
            self._offset = self._read_log(self._path, self._offset)
        if entry := self._entries.get(key):
            return RegionResult(cast("Method", entry[0]), needs_producers=entry[1] == "1")
        result = check_region(pair, platform, examples, max_iterations)
        if result == RegionResult(result.method, needs_producers=result.needs_producers):
            self._append_line(f"{key} {result.method} {result.needs_producers:d}\n")
        return result

    def _read_log(self, path: Path, offset: int) -> int:
        """Add the entries of `path` from `offset`, and return the offset of its end."""
        with suppress(OSError), path.open("rb") as file:
            file.seek(offset if offset <= file.seek(0, os.SEEK_END) else 0)
            text = file.read(2 * MAX_LOG_BYTES).decode("latin-1")
            self._entries |= {key: (method, flag) for key, method, flag in _LINE.findall(text)}
            return file.tell()
        return 0

    def _append_line(self, line: str) -> None:
        with suppress(OSError):
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self._path.open("a") as file:
                file.write(line)
                is_full = file.tell() > MAX_LOG_BYTES
            if is_full:
                self._path.replace(self._earlier_path)
