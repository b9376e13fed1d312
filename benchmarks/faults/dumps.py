"""Compiles the benchmark's programs with the real XLA, in seeded variants of size, type and flags."""

import os
import random
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies

from tests.dumps import EVERY_PASS

from .programs import PROGRAMS, Sampler

_SIZES = (5, 6, 7, 8, 9, 12, 16, 17, 24, 33)
_DTYPES = ("float32", "float32", "bfloat16", "float16")
_FLAGS: dict[str, Sequence[dict[str, Any]]] = {
    "cpu": (
        {},
        {"xla_cpu_copy_insertion_use_region_analysis": True},
        {"xla_allow_excess_precision": False},
        {"xla_cpu_enable_fast_min_max": True},
        {"xla_disable_hlo_passes": "algsimp"},
        {"xla_disable_hlo_passes": "fusion"},
    ),
    "gpu": (
        {},
        {"xla_gpu_copy_insertion_use_region_analysis": True},
        {"xla_allow_excess_precision": False},
        {"xla_gpu_enable_triton_gemm": False},
        {"xla_gpu_enable_while_loop_double_buffering": True},
        {"xla_gpu_deterministic_ops": True},
    ),
}
_CPU_ONLY = frozenset({"logged_step"})
"""Without a device, JAX lowers no callback for a GPU."""
_H100 = """
    platform_name: "CUDA"
    device_description_str: "NVIDIA H100 80GB HBM3"
    dnn_version_info { major: 9 minor: 10 }
    gpu_device_info {
      cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
      driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0" dnn_version: "9.10.0"
      core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
      device_memory_size: 85000000000 memory_bandwidth: 3350000000000 l2_cache_size: 52428800
      threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
      thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
      block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
      registers_per_block_limit: 65536 registers_per_core_limit: 65536
      shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
    }
"""


class Variant(NamedTuple):
    program: str
    platform: str
    size: int
    dtype: str
    flag_index: int
    is_donating: bool
    """Whether the arguments may be overwritten."""

    def __str__(self) -> str:
        return "-".join(map(str, self))


class Dump(NamedTuple):
    variant: Variant
    directory: Path
    input_sets: list[list[np.ndarray]]
    """The ordinary inputs, and then the witnesses."""


def list_variants(programs: Sequence[str], platforms: Sequence[str], count: int, seed: int) -> list[Variant]:
    """Return `count` distinct variants that cycle through `programs` and `platforms`."""
    rng, variants = random.Random(seed), dict[Variant, None]()
    pairs = [(name, x) for name in programs for x in platforms if x == "cpu" or name not in _CPU_ONLY]
    while len(variants) < count:
        name, platform = pairs[len(variants) % len(pairs)]
        options = rng.choice(_SIZES), rng.choice(_DTYPES), rng.randrange(len(_FLAGS[platform])), rng.random() < 0.3
        variants[Variant(name, platform, *options)] = None
    return list(variants)


@cache
def _get_device(platform: str) -> Any:
    cpu = jax.devices("cpu")[0]
    if platform == "cpu":
        return cpu
    return topologies.get_topology_desc("h100", "cuda", target_config=_H100, topology="1x1x1").devices[0]


def generate_dump(variant: Variant, parent_directory: Path) -> Dump:
    """Compile `variant` into a directory in `parent_directory`, unless it is there. A CPU dump holds one execution."""
    function, *argument_sets = PROGRAMS[variant.program](Sampler(variant.size, variant.size, variant.dtype))
    ordinary, directory = argument_sets[0], parent_directory / str(variant)
    input_sets = [[np.asarray(x, y.dtype) for x, y in zip(arguments, ordinary)] for arguments in argument_sets]
    if not any(directory.glob("*after_optimizations.txt")):
        options = {**EVERY_PASS, **_FLAGS[variant.platform][variant.flag_index], "xla_dump_to": str(directory)}
        if variant.platform == "gpu":
            options |= {"xla_gpu_autotune_level": 0, "xla_gpu_cuda_data_dir": os.environ["CUDA_HOME"]}
        else:
            options["xla_dump_hlo_snapshots"] = True
        sharding = jax.sharding.SingleDeviceSharding(_get_device(variant.platform))
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in ordinary]
        donated = range(len(ordinary) * variant.is_donating)
        compiled = jax.jit(function, keep_unused=True, donate_argnums=donated).lower(*shapes).compile(options)
        if variant.platform == "cpu":
            jax.block_until_ready(compiled(*(jax.device_put(x.copy()) for x in input_sets[0])))
    return Dump(variant, directory, input_sets)
