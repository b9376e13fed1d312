"""Reads and writes the files that a command names."""

from collections.abc import Iterator
from pathlib import Path

from passlens.compiler.api import UNPACKED, InputError
from passlens.compiler.api.modules import (
    HostArray,
    Module,
    bind_arrays,
    decode_source,
    get_input_slots,
    parse_module,
    read_bytes,
    read_npz,
    split_parts,
)


def write_bytes(path: Path, content: bytes) -> None:
    """Write `content` to `path`, creating its directory. Raise InputError on failure."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def read_modules(path: Path, split: bool) -> Iterator[Module]:
    """Yield the module in `path` or, with `split`, each module between `// -----` lines."""
    name = "<stdin>" if str(path) == "-" else str(path)
    text = decode_source(read_bytes(path, UNPACKED.value + 1), name)
    for part in split_parts(text) if split else [text]:
        yield parse_module(part, name)


def read_inputs(path: Path | None, module: Module) -> list[HostArray] | None:
    """Return the arrays in the .npz file `path` in the parameter order of `module`, or None without a path."""
    if path is None:
        return None
    return bind_arrays(read_npz(read_bytes(path), str(path)), get_input_slots(module.entries), str(path))
