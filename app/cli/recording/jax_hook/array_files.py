"""Writes JAX arrays to .npz files."""

import importlib
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray


def copy_to_host(array: Any, require_equal_replicas: bool) -> NDArray[Any]:
    """Return the global value of the JAX `array`. Types that NumPy lacks become opaque bytes, as in `--inputs`."""
    if array.dtype.names == ("float0",):
        # The gradient of an integer has no data in JAX, and is all false in the module.
        return np.zeros(array.shape, np.bool_)
    if not array.is_fully_addressable:
        raise ValueError("an array has shards in another process")
    result: NDArray[Any]
    shards = array.addressable_shards
    if len(shards) == 1:
        result = np.asarray(array)
    elif type(array.sharding).__name__ == "PmapSharding":
        # A replicated module takes and returns one row per replica.
        result = np.stack([shard.data for shard in shards])
    else:
        # Under jax 0.11, `np.asarray(array)` would keep a sharded CPU array from being donated.
        result = np.empty(array.shape, array.dtype)
        for shard in sorted(shards, key=lambda shard: shard.replica_id):
            if shard.replica_id == 0:
                result[shard.index] = np.asarray(shard.data)
            elif require_equal_replicas and np.asarray(shard.data).tobytes() != result[shard.index].tobytes():
                raise ValueError("the replicas of an input differ from device to device")
    return result if result.dtype.isbuiltin == 1 else result.view(f"V{result.itemsize}")


def is_token(value: object) -> bool:
    """Return whether `value` is the token of an ordered effect, which has no data."""
    return type(value).__name__ == "Token"


class ArrayWriter:
    """Writes .npz files, up to `max_bytes` of arrays in all."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._sizes: dict[Path, int] = {}

    def write(self, path: Path, arrays: Sequence[Any], require_equal_replicas: bool = False) -> None:
        """Write the JAX `arrays` to `path` atomically, one at a time."""
        byte_count = sum(array.nbytes for array in arrays)
        if sum(self._sizes.copy().values()) + byte_count > self._max_bytes:
            raise ValueError(
                f"{byte_count:,} more bytes would exceed the limit of {self._max_bytes:,} bytes, which is the smaller "
                "of PASSLENS_MAX_UNPACKED and a quarter of the free disk space"
            )
        partial_path = path.with_name(f".{path.name}.partial")
        try:
            with importlib.import_module("jax").transfer_guard("allow"), zipfile.ZipFile(partial_path, "w") as archive:
                for index, array in enumerate(arrays):
                    with archive.open(f"arr_{index}.npy", "w", force_zip64=True) as member:
                        np.save(member, copy_to_host(array, require_equal_replicas))
            partial_path.replace(path)
        finally:
            partial_path.unlink(missing_ok=True)
        self._sizes[path] = byte_count

    def remove_file(self, path: Path) -> None:
        self._sizes.pop(path, None)
        path.unlink(missing_ok=True)
