"""Times generated kernels against `jax.jit`, CuPy one operation at a time, and the GPU's peak bandwidth.

python -m benchmarks.gpu [large] [odd] [short-rows] [small]
"""

import argparse
import itertools
import os
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

from passlens.compiler.errors import InputError
from passlens.compiler.ir.dtypes import BF16, F32
from passlens.compiler.runtime.interpreter.devices import open_platform
from tests.compiler.runtime.cuda.measurement import measure_workload
from tests.compiler.runtime.cuda.workloads import WORKLOADS

SHAPES = {"large": (256 << 20, 4096), "odd": (256 << 20, 4099), "short-rows": (256 << 20, 128), "small": (1 << 20, 768)}
"""The matrix's size in bytes, rounded down to whole rows, and its number of columns."""
CALL_COUNT = 100
MIN_PEAK_FRACTION = 0.85
FUSED = ("softmax", "layer norm", "bias-GELU")


def profile_calls(function, wait):
    """Return the median GPU seconds of back-to-back calls of `function`; `wait(result)` blocks until one completes.

    JAX's profiler gets the duration of every kernel in the process from CUPTI, so CuPy's launches and JAX's are timed
    alike, and neither side's dispatch overhead counts.
    """
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    wait(function())
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory, profiler_options=options):
            for _ in range(CALL_COUNT):
                result = function()
            wait(result)
        profile = jax.profiler.ProfileData.from_file(str(next(Path(directory).rglob("*.xplane.pb"))))
    streams = [line for plane in profile.planes for line in plane.lines if line.name.startswith("Stream")]
    kernels = sorted((event.start_ns, event.duration_ns) for stream in streams for event in stream.events)
    assert kernels and len(kernels) % CALL_COUNT == 0, f"CUPTI recorded {len(kernels)} kernels in {CALL_COUNT} calls"
    return float(np.median(np.reshape([duration for _, duration in kernels], (CALL_COUNT, -1)).sum(1))) / 1e9


def find_missed_targets(name, dtype, shape_name, measured):
    targets = {
        "values": measured.error < (1e-4 if dtype.bits == 32 else 5e-2),
        "bandwidth": shape_name == "small" or measured.peak_fraction >= MIN_PEAK_FRACTION,
        "2x CuPy": name not in FUSED or measured.cupy_seconds >= 2 * measured.seconds,
        "jax.jit": measured.seconds <= measured.jax_seconds,
    }
    return [target for target, is_met in targets.items() if not is_met]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shapes", nargs="*", choices=list(SHAPES), help="default: all")
    shape_names = parser.parse_args().shapes or SHAPES
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        platform = open_platform("cuda")
    except InputError as error:
        sys.exit(str(error))
    gpu_name = platform.device.xp.cuda.runtime.getDeviceProperties(0)["name"].decode()
    print(f"{gpu_name}, peak {platform.gpu.peak_rates[0] / 1e9:.0f} GB/s, jax {jax.__version__}; times in µs\n")
    print("| Program | Matrix | Passlens | jax.jit | CuPy | Of peak | Targets missed |\n" + "|---" * 7 + "|")
    has_missed = False
    for shape_name, name, dtype in itertools.product(shape_names, WORKLOADS, (F32, BF16)):
        byte_count, columns = SHAPES[shape_name]
        rows = byte_count // dtype.storage.itemsize // columns
        measured = measure_workload(platform, name, dtype, rows, columns, profile_calls)
        missed = find_missed_targets(name, dtype, shape_name, measured)
        has_missed |= bool(missed)
        times = " | ".join(f"{seconds * 1e6:.1f}" for seconds in measured[:3])
        matrix = f"{dtype.name}[{rows},{columns}]"
        print(f"| {name} | {matrix} | {times} | {measured.peak_fraction:.0%} | {', '.join(missed)} |")
    sys.exit(has_missed)


if __name__ == "__main__":
    main()
