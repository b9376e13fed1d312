"""The GPUs of this host. Only worker processes load CUDA, since it does not survive a fork."""

import fcntl
import importlib
import os
import sys
from pathlib import Path
from typing import IO, NamedTuple

VISIBLE_DEVICES_VARIABLE = "CUDA_VISIBLE_DEVICES"
_NO_DRIVER, _NO_DEVICE = 35, 100
"""Values of cudaError_t."""


class Gpu(NamedTuple):
    name: str
    selector: str
    """The value of CUDA_VISIBLE_DEVICES that exposes only this GPU."""
    identity: str
    """An identifier that is the same in every container."""


def find_gpus() -> list[Gpu]:
    """Return the visible GPUs; none without CuPy or a driver."""
    try:
        runtime = importlib.import_module("cupy").cuda.runtime
        properties = [runtime.getDeviceProperties(index) for index in range(runtime.getDeviceCount())]
    except ImportError, RuntimeError:
        return []
    selectors = (
        os.environ[VISIBLE_DEVICES_VARIABLE].split(",")
        if VISIBLE_DEVICES_VARIABLE in os.environ
        else map(str, range(len(properties)))
    )
    return [
        Gpu(gpu["name"].decode(), selector.strip(), f"{gpu['uuid'][:16].hex()}-{gpu['pciBusID']}")
        for gpu, selector in zip(properties, selectors)
    ]


def lock_gpu(gpu: Gpu, data_directory: Path) -> IO[bytes] | None:
    """Return an open file that locks `gpu` until it is closed, or None if a worker of `data_directory` holds it."""
    (data_directory / "gpus").mkdir(exist_ok=True)
    lock = (data_directory / "gpus" / gpu.identity).open("ab")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        return None
    return lock


def release_gpu_memory(owns_gpu: bool) -> str | None:
    """Free the GPU memory that a job left. Return the error message if the CUDA context is corrupt, else None."""
    cupy = sys.modules.get("cupy")
    if cupy is None:
        return None
    try:
        pool = cupy.get_default_memory_pool()
        # Synchronizing would create a context, and allocate memory, on a GPU that this process has not used.
        if owns_gpu or pool.total_bytes():
            cupy.cuda.runtime.deviceSynchronize()
            pool.free_all_blocks()
    except RuntimeError as error:
        return None if getattr(error, "status", None) in (_NO_DRIVER, _NO_DEVICE) else str(error)
    return None
