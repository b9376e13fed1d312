"""Writes to the data directory that survive a crash and never fill the disk."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from passlens.compiler.api import PasslensError

RESERVED_BYTES = 32 << 20
"""Kept free for the database, so that a run can still be finished or deleted."""
_PARTIAL_SUFFIX = ".part"


class DiskFull(PasslensError):
    """Nothing more can be stored."""

    def __str__(self) -> str:
        return "the server's disk is full; delete some runs or free space, and try again"


def has_free_space(directory: Path, size: int = 0) -> bool:
    """Return whether `size` more bytes fit in `directory` without using the reserve."""
    return shutil.disk_usage(directory).free >= size + RESERVED_BYTES


@contextmanager
def write_atomically(path: Path, size: int) -> Iterator[IO[bytes]]:
    """Yield a file for up to about `size` bytes, which is synced and then renamed to `path`. May raise DiskFull."""
    if not has_free_space(path.parent, size):
        raise DiskFull
    descriptor, name = tempfile.mkstemp(_PARTIAL_SUFFIX, dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        os.replace(name, path)
    finally:
        Path(name).unlink(missing_ok=True)


def sync_directories(*directories: Path) -> None:
    """Make the entries of `directories` durable, which they must be before the database refers to them."""
    for directory in directories:
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove_partial_files(directory: Path) -> None:
    """Delete the temporary files that interrupted writes left in `directory`."""
    for path in directory.glob(f"*{_PARTIAL_SUFFIX}"):
        path.unlink(missing_ok=True)
