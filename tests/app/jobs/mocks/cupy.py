"""A mock of CuPy's device discovery and fault reporting. It has two GPUs, and computes nothing."""

import os
from types import SimpleNamespace

has_faulted = False


def _list_visible_devices():
    return [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",") if name]


def _get_device_properties(index):
    name = _list_visible_devices()[index]
    return {"name": f"Mock GPU {name}".encode(), "uuid": name.encode() * 16, "pciBusID": int(name)}


def _synchronize_device():
    if has_faulted:
        raise RuntimeError("cudaErrorIllegalAddress: an illegal memory access was encountered")


def get_default_memory_pool():
    return SimpleNamespace(total_bytes=lambda: 0, free_all_blocks=lambda: None)


cuda = SimpleNamespace(
    runtime=SimpleNamespace(
        getDeviceCount=lambda: len(_list_visible_devices()),
        getDeviceProperties=_get_device_properties,
        deviceSynchronize=_synchronize_device,
    )
)
