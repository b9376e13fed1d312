"""The devices that store arrays and run arithmetic: NumPy on the CPU and CuPy on a GPU."""

import importlib
import importlib.util
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from passlens.compiler.errors import InputError
from passlens.compiler.limits import MEMORY
from passlens.compiler.ops.eval_context import Array, Device
from passlens.compiler.runtime.cuda.cupy_patches import ExactNamespace, keep_subnormals

if TYPE_CHECKING:
    from passlens.compiler.runtime.cuda.device import Gpu

DEFAULT_TARGET = 90


class Cpu:
    name = "cpu"
    xp: Any = np

    @property
    def special(self) -> Any:
        return importlib.import_module("scipy.special")

    def to_host(self, array: Array) -> Any:
        return np.asarray(array)

    def get_free_bytes(self) -> int:
        psutil = importlib.import_module("psutil")
        allowed = MEMORY.value - psutil.Process().memory_info().rss
        return max(0, int(min(psutil.virtual_memory().available, allowed)))


class Cuda:
    name = "cuda"

    def __init__(self) -> None:
        self.xp: Any = ExactNamespace(importlib.import_module("cupy"))
        self.target = int(self.xp.cuda.Device().compute_capability)
        keep_subnormals()

    @property
    def special(self) -> Any:
        return importlib.import_module("cupyx.scipy.special")

    def to_host(self, array: Array) -> Any:
        return self.xp.asnumpy(array)

    def get_free_bytes(self) -> int:
        return int(self.xp.cuda.Device().mem_info[0] + self.xp.get_default_memory_pool().free_bytes())


CPU = Cpu()


@dataclass(frozen=True)
class Platform:
    """The device that executes, and the GPU generation whose arithmetic it reproduces."""

    device: Device = CPU
    target: int = DEFAULT_TARGET
    gpu: "Gpu | None" = None
    """The GPU that runs library calls and compiled kernels."""
    launches_kernels: bool = False
    """Whether `gpu.launch` is compiled. The checker interprets it, to separate pass bugs from codegen bugs."""

    def with_kernel_launches(self) -> "Platform":
        """Return a copy that compiles and launches kernels."""
        return replace(self, launches_kernels=True)


def parse_target(target: str) -> int:
    """Return the compute capability in `target`: 90 for `sm_90`."""
    match = re.fullmatch(r"sm_(\d{2,3})[af]?", target)
    if match is None:
        raise InputError(f"the target must look like sm_90, not '{target}'")
    return int(match[1])


def has_cupy() -> bool:
    """Return whether CuPy is installed, without importing it."""
    return importlib.util.find_spec("cupy") is not None


@cache
def find_default_target() -> int:
    """Return the compute capability of the first GPU, or `DEFAULT_TARGET`. It creates no CUDA context."""
    if has_cupy():
        with suppress(ImportError, RuntimeError):
            runtime = importlib.import_module("cuda.bindings.runtime")
            status, properties = runtime.cudaGetDeviceProperties(0)
            if status == runtime.cudaError_t.cudaSuccess:
                return int(properties.major * 10 + properties.minor)
    return DEFAULT_TARGET


def open_platform(device: str = "auto", target: str | None = None) -> Platform:
    """Return the platform for `device`; `auto` prefers a GPU. `target` defaults to the GPU's, or else sm_90."""
    if device not in ("auto", "cpu", "cuda"):
        raise InputError(f"the device must be auto, cpu or cuda, not '{device}'")
    capability = parse_target(target) if target else None
    if device == "cpu":
        return Platform(CPU, capability or find_default_target())
    try:
        gpu = Cuda()
    except (ImportError, RuntimeError) as error:
        if device == "auto":
            return Platform(CPU, capability or DEFAULT_TARGET)
        cause = "install the extra 'cuda'" if isinstance(error, ImportError) else str(error)
        raise InputError(f"no GPU is available: {cause}") from None
    from passlens.compiler.runtime.cuda.device import Gpu  # only here, so that commands start quickly without a GPU

    return Platform(gpu, capability or gpu.target, Gpu(gpu, gpu.target))
