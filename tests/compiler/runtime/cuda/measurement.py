"""Runs one workload as generated kernels, in CuPy and under `jax.jit`, and compares times and values."""

from typing import NamedTuple

import jax

from passlens.compiler.ops.numerics import narrow_to_type
from passlens.compiler.runtime.execution.uncached import run_uncached
from passlens.compiler.runtime.interpreter.cuda_evaluator import NativeCalls
from passlens.compiler.runtime.interpreter.evaluator import Evaluator
from tests.compiler.runtime.cuda.workloads import WORKLOADS
from tests.support import apply_passes


def compute_softmax(xp, x):
    exp = xp.exp(x - x.max(1, keepdims=True))
    return exp / exp.sum(1, keepdims=True)


def compute_layer_norm(xp, x, scale, shift):
    centered = x - x.mean(1, keepdims=True)
    return centered * ((centered * centered).mean(1, keepdims=True) + 1e-5) ** -0.5 * scale + shift


def compute_bias_gelu(xp, x, bias):
    x = x + bias
    return x * (0.5 * (1 + xp.tanh(0.7978845608 * (x + 0.044715 * (x * x * x)))))


ARRAY_FUNCTIONS = dict(
    zip(
        WORKLOADS,
        (compute_softmax, compute_layer_norm, compute_bias_gelu, lambda xp, x: x.sum(1), lambda xp, x: x.sum(0)),
    )
)


class Measurement(NamedTuple):
    seconds: float
    jax_seconds: float
    cupy_seconds: float
    peak_fraction: float
    """The bytes of the inputs and the result, per second, over the GPU's peak bandwidth."""
    error: float
    """The largest difference from CuPy's result in f32, over that result's largest element."""


class Recorder(NativeCalls):
    """Records each launch, bound to its buffers, so that the launches can be replayed back to back."""

    def __init__(self, module, platform):
        super().__init__(module, platform.with_kernel_launches())
        self.launches = []

    def prepare_call(self, *arguments):
        call = super().prepare_call(*arguments)
        self.launches.append(call.launches[call.selected_index])
        return call


def measure_workload(platform, name, dtype, rows, columns, time_calls):
    """Run workload `name`; `time_calls(function, wait)` returns the seconds that a call of `function` takes."""
    device, xp, function = platform.device, platform.device.xp, ARRAY_FUNCTIONS[name]
    module = apply_passes(WORKLOADS[name](dtype.name, rows, columns), "optimize,lower")
    random = xp.random.default_rng(0)
    shapes = [param.shape for param in module.entries[0].body.params]
    inputs = [narrow_to_type(device, random.standard_normal(shape, dtype="f4"), dtype) for shape in shapes]
    recorder = Recorder(module, platform)
    ((result,),) = run_uncached(Evaluator(module, platform, hook=recorder), platform, inputs)
    assert recorder.launches, "no kernel ran; is NVRTC installed?"
    expected = function(xp, *inputs)
    # CuPy gets f16 for bf16: it moves the same bytes, and every operation has it.
    cupy_inputs = [x.astype("f4" if dtype.bits == 32 else "f2") for x in inputs]
    jax_inputs = [jax.device_put(device.to_host(x), jax.devices(device.name)[0]).astype(dtype.storage) for x in inputs]
    compiled = jax.jit(lambda *arguments: function(jax.numpy, *arguments))

    def wait_for_result(result):
        jax.block_until_ready(result)
        platform.gpu.wait_until_idle(name)

    calls = [
        lambda: [launch() for launch in recorder.launches],
        lambda: compiled(*jax_inputs),
        lambda: function(xp, *cupy_inputs),
    ]
    times = [time_calls(call, wait_for_result) for call in calls]
    byte_count = (sum(x.size for x in inputs) + result.size) * dtype.storage.itemsize
    error = float(abs(result - expected).max() / abs(expected).max())
    return Measurement(*times, byte_count / times[0] / platform.gpu.peak_rates[0], error)
