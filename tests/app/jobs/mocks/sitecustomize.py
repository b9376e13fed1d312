"""Injects the fault that a run's name selects, once two steps are stored.

The report's `device` becomes CUDA_VISIBLE_DEVICES, and its `module` the process id. Every run executes on the CPU.
"""

import ctypes
import os
import resource
import sys
import time

import cupy


def _crash_process():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def _leak_memory():
    buffers = []
    for _ in range(200):
        buffers.append(b"x" * 10**7)
        time.sleep(0.005)


def _raise_memory_error():
    raise MemoryError("Out of memory allocating 8,000,000,000 bytes")


def _raise_gpu_fault():
    cupy.has_faulted = True
    cupy.cuda.runtime.deviceSynchronize()


def _set_gpu_fault():
    cupy.has_faulted = True


def _time_out_kernel():
    from passlens.compiler.runtime.cuda.bound_call import DeviceFault

    cupy.cuda.runtime.deviceSynchronize = _block_forever
    raise DeviceFault("add-fusion.1 has not ended")


def _block_forever():
    time.sleep(600)


def _instrument_write(write):
    def write_and_inject_fault(store, run, step=None, **values):
        if values.get("report"):
            values["report"] |= {"device": os.environ.get("CUDA_VISIBLE_DEVICES"), "module": str(os.getpid())}
        is_claim_valid = write(store, run, step, **values)
        if step and step.number == 1:
            globals().get(f"_{run.name}", lambda: None)()
        return is_claim_valid

    return write_and_inject_fault


# Only workers execute runs, and the fork server is their parent.
if "multiprocessing.forkserver" in " ".join(sys.orig_argv):
    from passlens.app.store.runs import Store
    from passlens.compiler.runtime.interpreter import devices

    Store._write_if_claimed = _instrument_write(Store._write_if_claimed)
    devices.open_platform = lambda device, target: devices.Platform()
