"""Executes a snapshot without the value cache, to time each kernel and summarize its outputs."""

import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Literal, NamedTuple, TypedDict

import numpy as np

from passlens.compiler.checker.tolerance.array_comparison import summarize_array
from passlens.compiler.dialects.mlir.gpu.ops import LAUNCH_SIZE_COUNT
from passlens.compiler.errors import CannotExecute, Declined
from passlens.compiler.ir import Module, Op
from passlens.compiler.ir.types import iter_leaves
from passlens.compiler.ops import Trait, has_trait
from passlens.compiler.ops.eval_context import EvalContext, Value
from passlens.compiler.runtime.cuda.device import GEMMS, choose_repeat_count
from passlens.compiler.runtime.execution.uncached import run_uncached
from passlens.compiler.runtime.inputs.npz import HostArray
from passlens.compiler.runtime.interpreter.cuda_evaluator import NativeCalls
from passlens.compiler.runtime.interpreter.devices import Platform
from passlens.compiler.runtime.interpreter.evaluator import Evaluate, Evaluator
from passlens.compiler.trace.array_summary import ArraySummary

from .kernel_info import Kernel, contains_kernels, is_kernel, list_kernels

_SINGLE_RUN_SECONDS = 0.25
"""A slower CPU kernel is timed only once, since warm-up is negligible for it."""


class Timings(TypedDict):
    """A snapshot's kernels. `clock` is null if it was not executed."""

    clock: Literal["cpu", "gpu"] | None
    """CPU times measure NumPy and simulated threads, and do not predict GPU times."""
    seconds: float | None
    """The sum over all kernels of time multiplied by call count."""
    peak_bytes_per_second: float | None
    peak_flops: float | None
    kernels: list[Kernel]
    problem: str | None
    """Why execution stopped early."""


class _Timing(NamedTuple):
    seconds: float
    runs_on: str
    note: str | None = None
    algorithm: int = -1


def _measure_cpu_seconds(function: Callable[[], object]) -> float:
    def measure_once() -> float:
        start = time.perf_counter()
        function()
        return time.perf_counter() - start

    first = measure_once()
    return (
        first
        if first > _SINGLE_RUN_SECONDS
        else statistics.median(measure_once() for _ in range(min(choose_repeat_count(first), 5)))
    )


class _TimingHook:
    """A value hook that times each outermost kernel on its first call, and counts its calls."""

    def __init__(self, module: Module, platform: Platform, timing_cache: dict[Hashable, _Timing]) -> None:
        self._module, self._platform, self._native_calls = module, platform, NativeCalls(module, platform)
        self._timing_cache, self._is_inside = timing_cache, False
        self.calls: dict[str, int] = {}
        self.profiles: dict[str, tuple[_Timing, list[ArraySummary], list[int]]] = {}

    def __call__(self, ctx: EvalContext, evaluate: Evaluate) -> Value:
        op = ctx.op
        if self._is_inside or contains_kernels(op):
            return self._native_calls(ctx, evaluate)
        self._is_inside = True
        try:
            if not is_kernel(op):
                return self._native_calls(ctx, evaluate)
            self.calls[op.name] = self.calls.get(op.name, 0) + 1
            return (
                self._native_calls(ctx, evaluate) if op.name in self.profiles else self._profile_kernel(ctx, evaluate)
            )
        finally:
            self._is_inside = False

    def _profile_kernel(self, ctx: EvalContext, evaluate: Evaluate) -> Value:
        op, values, producers, device = ctx.op, ctx.values, ctx.producers, self._platform.device
        sizes = [
            int(device.to_host(values[name])) for name in op.operands[: LAUNCH_SIZE_COUNT * has_trait(op, Trait.LAUNCH)]
        ]
        key = (
            op.get_signature(),
            *sizes,
            *[
                function.body.digest
                for function in self._module.find_reachable_functions(frozenset(op.attrs.get("callees", ())))
            ],
            *[(producers[name].type, getattr(values[name], "shape", ())) for name in op.inputs],
        )
        if key not in self._timing_cache:
            self._timing_cache[key] = self._time_kernel(ctx)
        value = self._native_calls(ctx, evaluate)
        written = self._native_calls.list_written_buffers(ctx)
        results = [*zip(_flatten_value(value), iter_leaves(op.type))]
        results += [(values[name], _get_uncollapsed_buffer(producers[name], producers).type) for name in written]
        outputs = [summarize_array(device, x, str(type).removeprefix("memref ")) for x, type in results if x.size]
        self.profiles[op.name] = self._timing_cache[key], outputs, sizes
        return value

    def _time_kernel(self, ctx: EvalContext) -> _Timing:
        gpu, native_calls = self._platform.gpu, self._native_calls
        copy = native_calls.copy_written_buffers(ctx)

        def evaluate_copy() -> None:
            # A new evaluator, so that repetitions neither print nor use up the loop budget.
            Evaluator(self._module, self._platform).evaluate_op(ctx.op, copy.values, ctx.producers)

        if gpu is None:
            return _Timing(_measure_cpu_seconds(evaluate_copy), "NumPy")
        note = None
        with gpu.convert_faults(ctx.op.name):
            try:
                if native_calls.get_gpu(ctx.op):
                    native_calls.require_no_aliasing(ctx)
                    call = native_calls.prepare_call(gpu, copy)
                    algorithm, seconds = gpu.find_fastest_algorithm(call)
                    return _Timing(seconds, call.runs_on, None, algorithm)
            except Declined as reason:
                note = str(reason)
            return _Timing(gpu.measure_seconds(evaluate_copy), "CuPy", note)


def _get_uncollapsed_buffer(buffer: Op, producers: Mapping[str, Op]) -> Op:
    """Return the source of `buffer` if it is a flattened view, so that outputs keep their declared shape."""
    return producers.get(buffer.operands[0], buffer) if buffer.kind == "memref.collapse_shape" else buffer


def _flatten_value(value: Value) -> list[Value]:
    """Return the arrays in `value`. A token, which is an empty tuple, becomes an empty array."""
    if not isinstance(value, tuple):
        return [value]
    return [leaf for element in value for leaf in (_flatten_value(element) or [np.zeros(0)])]


class KernelTimer:
    """Times snapshots of one module. Identical kernels are timed once, so that steps differ only where they changed."""

    def __init__(self, platform: Platform, inputs: Sequence[HostArray] | None = None) -> None:
        self._platform, self._inputs = platform.with_kernel_launches(), inputs
        self._timing_cache: dict[Hashable, _Timing] = {}

    def time_module(self, module: Module) -> Timings:
        """Execute `module` and return the timings of its kernels."""
        hook, gpu, problem = _TimingHook(module, self._platform, self._timing_cache), self._platform.gpu, None
        try:
            run_uncached(Evaluator(module, self._platform, hook=hook), self._platform, self._inputs)
        except CannotExecute as error:
            problem = str(error)
        kernels = [self._build_row(kernel, hook) for kernel in list_kernels(module) if kernel["name"] in hook.profiles]
        return Timings(
            clock="gpu" if gpu else "cpu",
            seconds=None if problem else sum((row["seconds"] or 0) * (row["calls"] or 0) for row in kernels),
            peak_bytes_per_second=gpu.peak_rates[0] if gpu else None,
            peak_flops=gpu.peak_rates[1] if gpu else None,
            kernels=kernels,
            problem=problem,
        )

    def _build_row(self, kernel: Kernel, hook: _TimingHook) -> Kernel:
        (timing, outputs, sizes), gpu = hook.profiles[kernel["name"]], self._platform.gpu
        kernel["grid"], kernel["block"] = sizes[:3] or None, sizes[3:] or None
        memory_seconds, compute_seconds = (
            (kernel["bytes"] / gpu.peak_rates[0], kernel["flops"] / gpu.peak_rates[1]) if gpu else (0, 0)
        )
        return {
            **kernel,
            "calls": hook.calls[kernel["name"]],
            "seconds": timing.seconds,
            "runs_on": timing.runs_on,
            "note": timing.note,
            "selected_algorithm": timing.algorithm if kernel["operation"] in GEMMS else None,
            "roofline": max(memory_seconds, compute_seconds) / timing.seconds if gpu and timing.seconds else None,
            "bound": None if not gpu else "memory" if memory_seconds >= compute_seconds else "compute",
            "outputs": list(outputs),
        }
