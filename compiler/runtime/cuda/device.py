"""Launches and times compiled kernels and library calls on one GPU, through CuPy."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from passlens.compiler.codegen.kernel_emitter import MAX_BLOCKS, CudaKernel, generate_cuda
from passlens.compiler.dialects.mlir.gpu.ops import LAUNCH_SIZE_COUNT, MAX_BLOCK_THREADS, KernelParams
from passlens.compiler.errors import Declined
from passlens.compiler.ir import DYNAMIC, MemRefType
from passlens.compiler.limits import KERNEL_TIME
from passlens.compiler.ops import Trait, has_trait
from passlens.compiler.ops.eval_context import Array, Device, EvalContext, Value

from . import cudnn
from .bound_call import BoundCall, DeviceFault, DeviceMemory
from .cublaslt import CublasLt
from .cupy_patches import silence_destructor_errors
from .nvrtc import compile_cuda

GEMMS = ("cublas-gemm", "cublas-lt-matmul", "lmhlo_gpu.gemm")
_MAX_BLOCK_SIZES = (MAX_BLOCK_THREADS, MAX_BLOCK_THREADS, 64)
_MAX_REPEATS, _MIN_REPEATS, _TIMING_SECONDS = 21, 3, 0.05
_POLL_SECONDS = 0.002
_CUDA_ERROR_NOT_READY = 600
_LANES_BEFORE_SM86 = {70: 64, 72: 64, 75: 64, 80: 64}


def choose_repeat_count(seconds: float) -> int:
    """Return the number of timing repetitions for a call that takes about `seconds`."""
    return max(_MIN_REPEATS, min(_MAX_REPEATS, int(_TIMING_SECONDS / max(seconds, 1e-9))))


class Gpu:
    def __init__(self, device: Device, target: int, memory: DeviceMemory | None = None) -> None:
        """`target` is this GPU's compute capability."""
        self.target, self.memory = target, memory or DeviceMemory(device)
        self._device, self._cuda = device, self._get_driver(device)
        self._functions: dict[str, Callable[..., None]] = {}

    def _get_driver(self, device: Device) -> Any:
        return device.xp.cuda

    def _get_stream(self) -> int:
        return int(self._cuda.get_current_stream().ptr)

    @cached_property
    def cublas(self) -> CublasLt:
        return CublasLt(self.memory, self._get_stream)

    @cached_property
    def cudnn(self) -> cudnn.Cudnn:
        return cudnn.Cudnn(self.memory, self._get_stream)

    def prepare_call(self, ctx: EvalContext, operands: Sequence[Value]) -> BoundCall:
        """Return the launch or library call of `ctx` bound to `operands`. It and its launches may raise `Declined`."""
        if has_trait(ctx.op, Trait.LAUNCH):
            return self._prepare_kernel(ctx, operands)
        if not ctx.evaluator.module.is_static_unquantized:
            raise Declined("the module has dynamic sizes or quantized types")
        if self.target < 80 <= ctx.evaluator.target:
            raise Declined(f"this GPU lacks the TF32 of sm_{ctx.evaluator.target}")
        return (self.cublas if ctx.op.kind in GEMMS else self.cudnn).prepare_call(ctx, operands)

    def load_kernel(self, kernel: CudaKernel) -> Callable[..., None]:
        """Compile `kernel` for this GPU and return its launch function."""
        module = self._cuda.Module()
        module.load(compile_cuda(kernel.source, self.target).cubin)
        function: Callable[..., None] = module.get_function(kernel.function)
        return function

    def _prepare_kernel(self, ctx: EvalContext, operands: Sequence[Value]) -> BoundCall:
        sizes, values, memory = (
            tuple(map(ctx.to_python, operands[:LAUNCH_SIZE_COUNT])),
            operands[LAUNCH_SIZE_COUNT:],
            self.memory,
        )
        fits = all(0 < size <= max_size for size, max_size in zip(sizes, MAX_BLOCKS + _MAX_BLOCK_SIZES))
        if not fits or math.prod(sizes[3:]) > MAX_BLOCK_THREADS:
            raise Declined(f"CUDA cannot launch {list(sizes[:3])} blocks of {list(sizes[3:])} threads")
        kernel, params = generate_cuda(ctx.op, sizes), KernelParams.from_launch(ctx.op).arguments
        if kernel.prints:
            raise Declined("it prints, and Passlens compares what a program prints")
        buffers = [index for index, param in enumerate(params) if isinstance(param.type, MemRefType)]
        if kernel.source not in self._functions:
            self._functions[kernel.source] = self.load_kernel(kernel)
        stored = {index: memory.to_storage(values[index], params[index].dtype) for index in buffers}
        arguments: list[Any] = []
        for index, (param, value) in enumerate(zip(params, values)):
            if index in stored:
                arguments.append(stored[index])
                arguments += [
                    np.int64(size) for size, static_size in zip(value.shape, param.shape) if static_size == DYNAMIC
                ]
            else:
                # CuPy passes a scalar as its bytes, but only one of NumPy's own types.
                scalar = np.asarray(self._device.to_host(value)).astype(param.dtype.storage)
                arguments.append(scalar.view(f"u{scalar.itemsize}")[()])

        def finish_call() -> Value:
            for index in kernel.written:
                if stored[index] is not values[index]:
                    values[index][...] = memory.to_compute_dtype(stored[index], params[index].dtype)
            return ()

        function = self._functions[kernel.source]
        return BoundCall("kernel", [lambda: function(sizes[:3], sizes[3:], tuple(arguments))], finish_call)

    @contextmanager
    def convert_faults(self, name: str) -> Iterator[None]:
        """Convert a CuPy, cuBLASLt or cuDNN RuntimeError into a DeviceFault of instruction `name`."""
        try:
            yield
        except RuntimeError as error:
            silence_destructor_errors()
            raise DeviceFault(f"the GPU faulted in {name}: {error}") from None

    def wait_until_idle(self, name: str) -> None:
        """Wait for the queued work of instruction `name`. It polls, since a blocking wait has no timeout."""
        event, start = self._cuda.Event(disable_timing=True), time.monotonic()
        event.record()
        # CuPy's `Event.done` is also false after a fault, so this reads the status itself.
        while self._cuda.runtime.eventQuery(event.ptr) == _CUDA_ERROR_NOT_READY:
            if (elapsed := time.monotonic() - start) > KERNEL_TIME.value:
                raise DeviceFault(KERNEL_TIME.format_limit_error(f"{name} has not ended, and"))
            if elapsed > _POLL_SECONDS:
                time.sleep(min(elapsed / 16, _POLL_SECONDS))
        event.synchronize()  # raises the error of a kernel that faulted

    @cached_property
    def _attributes(self) -> dict[str, int]:
        return dict(self._cuda.Device().attributes)

    @cached_property
    def _l2_flush_buffer(self) -> Array:
        return self.memory.allocate_array([self._attributes["L2CacheSize"]], "u4")

    def _time_repeats(self, function: Callable[[], object], repeats: int) -> list[float]:
        spans = [(self._cuda.Event(), self._cuda.Event()) for _ in range(repeats)]
        for start, end in spans:
            # This flushes the L2 cache, and keeps the GPU busy while Python queues the timed call.
            self._l2_flush_buffer.fill(0)
            start.record()
            function()
            end.record()
        self.wait_until_idle("a timed kernel")
        return [self._cuda.get_elapsed_time(start, end) / 1e3 for start, end in spans]

    def measure_seconds(self, function: Callable[[], object]) -> float:
        """Return the median seconds of `function` between CUDA events, after one warm-up call."""
        function()
        return statistics.median(self._time_repeats(function, choose_repeat_count(self._time_repeats(function, 1)[0])))

    def find_fastest_algorithm(self, call: BoundCall) -> tuple[int, float]:
        """Return the index and the seconds of the fastest algorithm of `call`."""
        times = []
        for launch in call.launches:
            try:
                times.append(self.measure_seconds(launch))
            except Declined:
                times.append(math.inf)
        if min(times) == math.inf:
            raise Declined(f"{call.runs_on} declined each of its algorithms")
        return times.index(min(times)), min(times)

    @cached_property
    def peak_rates(self) -> tuple[float, float]:
        """The peak memory bytes per second and f32 FLOPs per second (no tensor cores), from device attributes."""
        attributes = self._attributes
        bandwidth = 2 * attributes["MemoryClockRate"] * 1e3 * attributes["GlobalMemoryBusWidth"] / 8
        lanes = attributes["MultiProcessorCount"] * _LANES_BEFORE_SM86.get(self.target, 128)
        return bandwidth, 2 * lanes * attributes["ClockRate"] * 1e3
