"""Bounds the size of a dump while XLA writes it."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from passlens.compiler.api import UNPACKED
from passlens.compiler.api.sources import get_module_prefix, parse_execution_file_name


class Pruner:
    """Deletes the modules that XLA dumps after the dump has reached its size budget."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.budget = min(UNPACKED.value, shutil.disk_usage(directory).free // 4)
        self._is_dropped: dict[str, bool] = {}
        self._sizes: dict[str, int] = {}
        self._recent_paths: list[str] = []
        self._total_bytes = 0

    @property
    def dropped(self) -> int:
        """The number of modules that were deleted."""
        return sum(self._is_dropped.values())

    def prune_modules(self) -> None:
        """Delete the files of every module that first appears after the dump has reached `budget` bytes."""
        paths = (f"{parent}/{name}" for parent, _, names in os.walk(self._directory) for name in names)
        new_paths = sorted(path for path in paths if path not in self._sizes)
        for path in self._recent_paths:
            self._update_size(path)
        self._recent_paths = []
        for path in new_paths:
            module = get_module_prefix(path)
            if module and self._is_dropped.setdefault(module, self._total_bytes > self.budget):
                Path(path).unlink(missing_ok=True)
            # The hook bounds the arrays itself, so that large ones displace no later module.
            elif not (parse_execution_file_name(path) or path.endswith(".partial")):
                self._update_size(path)
                self._recent_paths.append(path)

    def _update_size(self, path: str) -> None:
        with suppress(FileNotFoundError):
            size = os.stat(path).st_size
            self._total_bytes += size - self._sizes.get(path, 0)
            self._sizes[path] = size
