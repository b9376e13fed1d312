"""Gives pipes, text and in-memory arrays a file, since discovery reads its input more than once."""

import os
import sys
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np
from numpy.typing import ArrayLike

from passlens.compiler.errors import InputError
from passlens.compiler.limits import UNPACKED
from passlens.compiler.runtime.inputs.npz import as_opaque_bytes

type PathOrText = str | os.PathLike[str]
type Arrays = str | os.PathLike[str] | Sequence[ArrayLike] | Mapping[str, ArrayLike]


def read_bytes(path: Path, max_size: int = -1) -> bytes:
    """Return at most `max_size` bytes of `path`, which is standard input if it is `-`."""
    try:
        if str(path) == "-":
            return sys.stdin.buffer.read(max_size)
        with path.open("rb") as file:
            return file.read(min(max_size, path.stat().st_size + 1) if path.is_file() else max_size)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _write_temporary_file(content: bytes, scratch: Path) -> Path:
    with NamedTemporaryFile(dir=scratch, delete=False) as file:
        file.write(content)
    return Path(file.name)


def stage_source(source: PathOrText, scratch: Path) -> tuple[str, Path]:
    """Return the name and the path of `source`. A pipe or a text is copied under `scratch`.

    A string is text if it has a newline or a brace and names no existing file.
    """
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"expected a path or a module's text, not {type(source).__name__}")
    if isinstance(source, str) and ("\n" in source or "{" in source) and not os.path.exists(source):
        return "<text>", _write_temporary_file(source.encode(errors="replace"), scratch)
    path = Path(source)
    if str(path) != "-" and (os.path.isfile(path) or os.path.isdir(path)):
        return str(path), path
    content = read_bytes(path, UNPACKED.value + 1)
    return "<stdin>" if str(path) == "-" else str(path), _write_temporary_file(content, scratch)


def stage_arrays(arrays: Arrays | None, name: str, scratch: Path) -> tuple[str, Path] | None:
    """Return the name and the path of an .npz file of `arrays`. Arrays in memory are saved as `name` in `scratch`."""
    if arrays is None:
        return None
    if isinstance(arrays, str | os.PathLike):
        return stage_source(Path(arrays), scratch)
    if not isinstance(arrays, Mapping):
        # A bare array is one value, not a sequence of its rows.
        values = arrays if isinstance(arrays, Sequence) else [arrays]
        arrays = {f"arr_{index}": value for index, value in enumerate(values)}
    with zipfile.ZipFile(scratch / f"{name}.npz", "w") as archive:
        for key, value in arrays.items():
            try:
                with archive.open(f"{key}.npy", "w", force_zip64=True) as file:
                    np.lib.format.write_array(file, as_opaque_bytes(np.asarray(value)), allow_pickle=False)
            except (TypeError, ValueError) as error:
                raise InputError(f"{name}: {key} is not a numeric array: {error}") from None
    return name, scratch / f"{name}.npz"
