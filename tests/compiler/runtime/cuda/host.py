"""Emulates a GPU with g++ and NumPy. All Passlens code above the CUDA driver runs on it unchanged."""

import ctypes
import hashlib
import math
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from passlens.compiler.runtime.cuda.bound_call import ALIGNMENT, DeviceMemory
from passlens.compiler.runtime.cuda.device import Gpu
from passlens.compiler.runtime.cuda.nvrtc import compile_cuda
from passlens.compiler.runtime.interpreter.devices import CPU

TARGETS = (80, 90)
_INCLUDE = Path(__file__).parent / "include"
_SANITIZERS = "alignment,bounds,float-cast-overflow,integer-divide-by-zero,shift,signed-integer-overflow"
_FLAGS = f"-std=c++17 -shared -fPIC -fno-gnu-unique -fno-strict-aliasing -ffp-contract=off -fsanitize={_SANITIZERS}"
# Linking the default libraries would double the build time, and this process has loaded them already.
_LINK_FLAGS = "-nodefaultlibs -lubsan -lgcc -lm"
_FAULTS = {1: "its threads deadlock", 2: "a shuffle's mask names the wrong lanes"}
_ATTRIBUTES = {
    "L2CacheSize": 1024,
    "MemoryClockRate": 1_000_000,
    "GlobalMemoryBusWidth": 4000,
    "MultiProcessorCount": 100,
    "ClockRate": 1_000_000,
}


class HostMemory(DeviceMemory):
    def get_address(self, array):
        return array.ctypes.data

    def allocate_array(self, shape, dtype):
        """Return an aligned array of random bytes."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        buffer = np.random.default_rng(size).integers(0, 2 if dtype == np.bool_ else 256, size + ALIGNMENT, np.uint8)
        start = -buffer.ctypes.data % ALIGNMENT
        return buffer[start : start + size].view(dtype).reshape(shape)


CUDA_SUCCESS, CUDA_ERROR_NOT_READY, CUDA_ERROR_ILLEGAL_ADDRESS = 0, 600, 700


class Event:
    status = CUDA_SUCCESS

    def __init__(self, disable_timing=False):
        self.timestamp, self.ptr = None, self

    def record(self):
        self.timestamp = time.perf_counter()

    def synchronize(self):
        assert self.timestamp is not None
        if self.status == CUDA_ERROR_ILLEGAL_ADDRESS:
            raise RuntimeError("cudaErrorIllegalAddress")


class HostGpu(Gpu):
    """Runs kernels on the host, after checking that NVRTC compiles them for each of TARGETS."""

    def __init__(self, directory, edit=lambda source: source):
        super().__init__(CPU, 90, HostMemory(CPU))
        self._directory, self._edit = directory, edit
        self.garbles_outputs = False
        """Whether to fill write-only buffers with random bytes, to check that a kernel overwrites them."""

    def _get_driver(self, device):
        return SimpleNamespace(
            Event=Event,
            runtime=SimpleNamespace(eventQuery=lambda event: event.status),
            Device=lambda: SimpleNamespace(attributes=_ATTRIBUTES),
            get_current_stream=lambda: SimpleNamespace(ptr=0),
            get_elapsed_time=lambda start, end: (end.timestamp - start.timestamp) * 1e3,
        )

    def load_kernel(self, kernel):
        for target in TARGETS:
            assert compile_cuda(kernel.source, target).cubin.startswith(b"\x7fELF")
        entry = f'extern "C" int launch(unsigned* s, void** a) {{ return host::launch({kernel.function}, s, a); }}'
        source = self._edit(kernel.source) + entry
        path = self._directory / f"{hashlib.sha256(source.encode()).hexdigest()}.so"
        command = ["g++", *_FLAGS.split(), f"-I{_INCLUDE}", "-include", "on_host.h", "-o", path, "-xc++", "-"]
        if not path.exists():
            process = subprocess.run([*command, *_LINK_FLAGS.split()], input=source, text=True, capture_output=True)
            assert process.returncode == 0, process.stderr + source
        library = ctypes.CDLL(path)

        def launch_kernel(grid, block, arguments):
            for x in (arguments[index] for index in kernel.written - kernel.read if self.garbles_outputs):
                x[...] = self.memory.allocate_array(x.shape, x.dtype)
            buffers = [np.array(x.ctypes.data if isinstance(x, np.ndarray) else x) for x in arguments]
            pointers = (ctypes.c_void_p * len(buffers))(*(x.ctypes.data for x in buffers))
            if fault := library.launch((ctypes.c_uint * 6)(*grid, *block), pointers):
                raise RuntimeError(_FAULTS[fault])

        return launch_kernel
