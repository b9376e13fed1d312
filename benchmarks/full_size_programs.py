"""JAX programs at production sizes, and a script that has XLA dump one of them without allocating its arrays.

Usage: python -m benchmarks.full_size_programs DIRECTORY PROGRAM [devices=1] [SIZE=VALUE...]

It compiles for an H100 ahead of time, so it needs no GPU, only jax, jax-cuda13-plugin, jax-cuda13-pjrt and
nvidia-cuda-nvcc. A program takes `declare(shape, dtype, *mesh_axes)` and sizes, and returns a function and arguments.
"""

import json
import os
import sys
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import topologies

BLOCK_AXES = {"qkv": ("data", "model"), "expand": ("data", "model"), "merge": ("model", "data")}
BLOCK_AXES |= {"contract": ("model", "data"), "gain": (), "bias": ("model",)}
H100 = {
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "thread_dim_limit_x": 1024,
    "thread_dim_limit_y": 1024,
    "thread_dim_limit_z": 64,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 79 * 2**30,
    "memory_bandwidth": 3350 * 10**9,
    "cuda_compute_capability": "{major: 9 feature_extension: ACCELERATED_FEATURES}",
    "dnn_version": '"9.10.0"',
    **dict.fromkeys(("driver_version", "runtime_version", "compile_time_toolkit_version"), '"13.0.0"'),
}


def get_head_size(width):
    return min(128, width // 4)


def normalize_rows(x, gain):
    centered = x.astype(jnp.float32) - x.mean(-1, keepdims=True, dtype=jnp.float32)
    return (centered * lax.rsqrt(jnp.square(centered).mean(-1, keepdims=True) + 1e-6) * gain).astype(jnp.bfloat16)


def attend_in_window(query, key, value, first_position, window):
    """Causal attention to the last `window` positions, with a bias that falls with distance."""
    distance = first_position + jnp.arange(query.shape[1])[:, None] - jnp.arange(key.shape[1])
    slopes = 0.5 ** jnp.linspace(0.25, 8, query.shape[2])[:, None, None]
    logits = jnp.einsum("nqhd,nkhd->nhqk", query, key).astype(jnp.float32) / np.sqrt(key.shape[-1]) - slopes * distance
    probabilities = jax.nn.softmax(logits, where=(distance >= 0) & (distance < window))
    return jnp.einsum("nhqk,nkhd->nqhd", probabilities.astype(value.dtype), value)


def run_block(x, block, attend):
    """A transformer block whose attention and feed-forward branches run in parallel."""
    normalized = normalize_rows(x, block["gain"])
    projected = (normalized @ block["qkv"].astype(x.dtype)).reshape(*x.shape[:2], 3, -1, get_head_size(x.shape[-1]))
    attention_output = attend(*jnp.unstack(projected, axis=2)).reshape(x.shape)
    hidden = jax.nn.gelu(normalized @ block["expand"].astype(x.dtype) + block["bias"].astype(x.dtype))
    return x + attention_output @ block["merge"].astype(x.dtype) + hidden @ block["contract"].astype(x.dtype)


def declare_block(declare_argument, dtype, width, *leading):
    shapes = {"qkv": (width, 3 * width), "expand": (width, 4 * width), "merge": (width, width)}
    shapes |= {"contract": (4 * width, width), "gain": (width,), "bias": (4 * width,)}
    return {name: declare_argument((*leading, *shape), dtype) for name, shape in shapes.items()}


def transformer_training(
    declare_argument, layers=24, width=5120, vocabulary=50304, batch=4, length=4096, constrain=lambda *state: state
):
    """A momentum step with gradient clipping, of 7.8 billion parameters in scanned, rematerialized blocks."""

    def compute_loss(weights, tokens):
        def run_layer(x, block):
            return run_block(*constrain(x, block), lambda *qkv: attend_in_window(*qkv, 0, length // 4)), None

        table = weights["table"].astype(jnp.bfloat16)
        x = lax.scan(jax.remat(run_layer), table[tokens], weights["blocks"])[0]
        logits = jnp.einsum("ntd,vd->ntv", x, table, preferred_element_type=jnp.float32)
        targets = jax.nn.one_hot(jnp.roll(tokens, -1, 1), vocabulary)
        return (jax.nn.logsumexp(logits, -1) - (logits * targets).sum(-1))[:, :-1].mean()

    def update_weights(weights, momentum, tokens):
        loss, gradients = jax.value_and_grad(compute_loss)(weights, tokens)
        norm = jnp.sqrt(sum(jnp.square(x).sum() for x in jax.tree.leaves(gradients)))
        momentum = jax.tree.map(lambda old, x: 0.9 * old + x / jnp.maximum(norm, 1), momentum, gradients)
        return loss, jax.tree.map(lambda x, step: 0.999 * x - 1e-4 * step, weights, momentum), momentum

    blocks = declare_block(declare_argument, jnp.float32, width, layers)
    weights = {"table": declare_argument((vocabulary, width), jnp.float32), "blocks": blocks}
    return update_weights, (weights, weights, declare_argument((batch, length), jnp.int32, "data"))


def transformer_decoding(declare_argument, layers=12, width=6144, vocabulary=100352, batch=24, length=16384):
    """One token through unrolled blocks with a key-value cache, and its 40 likeliest successors."""

    def decode_token(table, blocks, caches, tokens, position):
        x, new_caches = table[tokens][:, None], []
        for block, cache in zip(blocks, caches):

            def attend_to_cache(query, *entries, cache=cache):
                new_caches.append([lax.dynamic_update_slice(a, b, (0, position, 0, 0)) for a, b in zip(cache, entries)])
                return attend_in_window(query, *new_caches[-1], position, length // 4)

            x = run_block(x, block, attend_to_cache)
        return lax.top_k(jnp.einsum("nd,vd->nv", x[:, 0], table).astype(jnp.float32), 40), new_caches

    head_size = get_head_size(width)
    cache = declare_argument((batch, length, width // head_size, head_size), jnp.bfloat16, "data")
    state = [declare_block(declare_argument, jnp.bfloat16, width)] * layers, [[cache, cache]] * layers
    scalars = declare_argument((batch,), jnp.int32, "data"), declare_argument((), jnp.int32)
    return decode_token, (declare_argument((vocabulary, width), jnp.bfloat16), *state, *scalars)


def routed_experts(declare_argument, experts=64, width=4096, hidden=2816, batch=65536):
    """The gradients of a layer that sorts tokens by their expert, and drops those beyond an expert's capacity."""
    capacity = 2 * batch // experts

    def compute_loss(weights, x):
        scores = jax.nn.softmax((x @ weights["router"]).astype(jnp.float32))
        choices = scores.argmax(-1)
        order = jnp.argsort(choices)
        starts = jnp.cumsum(counts := jnp.bincount(choices, length=experts)) - counts
        slots = choices[order], jnp.arange(batch) - starts[choices[order]]
        queues = jnp.zeros((experts, capacity, width), x.dtype).at[slots].set(x[order], mode="drop")
        outputs = jax.nn.relu(queues @ weights["expand"]) @ weights["contract"]
        combined = outputs.at[slots].get(mode="fill", fill_value=0) * scores.max(-1)[order, None]
        return jnp.abs(combined - x[order]).mean()

    shapes = {"router": (width, experts), "expand": (experts, width, hidden), "contract": (experts, hidden, width)}
    weights = {name: declare_argument(shape, jnp.bfloat16) for name, shape in shapes.items()}
    return jax.value_and_grad(compute_loss), (weights, declare_argument((batch, width), jnp.bfloat16, "data"))


def image_network(declare_argument, stages=3, features=128, batch=64, side=512):
    """The gradients of a residual convolutional network with batch statistics, strides and pooling."""

    def apply_convolution(x, kernel, stride=1):
        y = lax.conv_general_dilated(x, kernel, (stride,) * 2, "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        y = y.astype(jnp.float32)
        return jax.nn.relu((y - y.mean((0, 1, 2))) * lax.rsqrt(y.var((0, 1, 2)) + 1e-3)).astype(x.dtype)

    def compute_loss(weights, images):
        x = apply_convolution(images, weights["stem"])
        x = lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
        for inner, outer in weights["stages"]:
            x = apply_convolution(x + apply_convolution(x, inner), outer, 2)
        return jnp.square(x.mean((1, 2), dtype=jnp.float32) - 1).sum()

    sizes = [features << stage for stage in range(stages)]
    kernels = [[declare_argument((3, 3, size, factor * size), jnp.bfloat16) for factor in (1, 2)] for size in sizes]
    weights = {"stem": declare_argument((5, 5, 3, features), jnp.bfloat16), "stages": kernels}
    return jax.value_and_grad(compute_loss), (weights, declare_argument((batch, side, side, 3), jnp.bfloat16, "data"))


def sharded_transformer(declare_argument, layers=48, width=8192, vocabulary=65536, batch=128, length=2048, **options):
    """`transformer_training` with its batch and weights split over `data`, and its matrices also over `model`."""
    sizes = layers, width, vocabulary, batch, length
    function, (weights, _, tokens) = transformer_training(declare_argument, *sizes, **options)
    blocks = {
        name: declare_argument(x.shape, x.dtype, None, *BLOCK_AXES[name]) for name, x in weights["blocks"].items()
    }
    weights = {"table": declare_argument((vocabulary, width), jnp.float32, "model", "data"), "blocks": blocks}
    return function, (weights, weights, tokens)


def pipelined_transformer(declare_argument, **sizes):
    """`sharded_transformer`, whose layers gather their weights. XLA pipelines those collectives, and double-buffers."""

    def constrain_array(x, *axes):
        return lax.with_sharding_constraint(x, declare_argument(x.shape, x.dtype, *axes).sharding)

    def gather_weights(x, block):
        axes = {name: [None if axis == "data" else axis for axis in BLOCK_AXES[name]] for name in block}
        return constrain_array(x, "data"), {name: constrain_array(block[name], *axes[name]) for name in block}

    return sharded_transformer(declare_argument, **sizes, constrain=gather_weights)


def windowed_transformer(declare_argument, **sizes):
    """`sharded_transformer` with its sequences split over `model`. XLA overlaps collectives and products in loops."""

    def split_sequences(x, block):
        return lax.with_sharding_constraint(x, declare_argument(x.shape, x.dtype, "data", "model").sharding), block

    return sharded_transformer(declare_argument, **sizes, constrain=split_sequences)


def expert_parallel_layer(declare_argument, experts=128, width=4096, hidden=3072, batch=131072):
    """The gradients of a mixture of experts, whose devices exchange tokens by all-to-all in a `shard_map`."""
    tokens = declare_argument((batch, width), jnp.bfloat16, "data")
    capacity = 2 * batch // tokens.sharding.mesh.shape["data"] // experts

    def run_experts(router, expand, contract, x):
        scores = jax.nn.softmax((x @ router).astype(jnp.float32))
        choices = scores.argmax(-1)
        ranks = jnp.cumsum(jax.nn.one_hot(choices, experts, dtype=jnp.int32), 0) - 1
        slots = choices, jnp.take_along_axis(ranks, choices[:, None], 1)[:, 0]
        queues = jnp.zeros((experts, capacity, width), x.dtype).at[slots].add(x, mode="drop")
        received = lax.all_to_all(queues, "data", 0, 1, tiled=True)
        outputs = lax.psum(jax.nn.gelu(received @ expand) @ contract, "model")
        returned = lax.all_to_all(outputs, "data", 1, 0, tiled=True)
        return returned.at[slots].get(mode="fill", fill_value=0) * scores.max(-1, keepdims=True)

    weights = (
        declare_argument((width, experts), jnp.bfloat16),
        declare_argument((experts, width, hidden), jnp.bfloat16, "data", None, "model"),
        declare_argument((experts, hidden, width), jnp.bfloat16, "data", "model"),
    )
    specs = tuple(x.sharding.spec for x in (*weights, tokens))
    run_layer = jax.shard_map(run_experts, mesh=tokens.sharding.mesh, in_specs=specs, out_specs=specs[-1])
    return jax.value_and_grad(lambda weights, x: jnp.square(run_layer(*weights, x) - x).mean()), (weights, tokens)


def spatially_sharded_network(declare_argument, stages=2, features=64, batch=16, side=2048):
    """`image_network` with its images' rows split over `data` and columns over `model`, which needs halo exchanges."""
    function, (weights, images) = image_network(declare_argument, stages, features, batch, side)
    return function, (weights, declare_argument(images.shape, images.dtype, None, "data", "model"))


PROGRAMS = {x.__name__: x for x in (transformer_training, transformer_decoding, routed_experts, image_network)}
PROGRAMS |= {x.__name__: x for x in (sharded_transformer, expert_parallel_layer, spatially_sharded_network)}
PROGRAMS |= {x.__name__: x for x in (pipelined_transformer, windowed_transformer)}
COMPILER_OPTIONS = {
    pipelined_transformer: {
        "xla_gpu_enable_while_loop_double_buffering": True,
        **dict.fromkeys(
            ("xla_gpu_pipeline_all_gather", "xla_gpu_pipeline_all_reduce", "xla_gpu_pipeline_reduce_scatter"),
            "COLLECTIVE_PIPELINING_MODE_ON",
        ),
    },
    windowed_transformer: {
        "xla_gpu_threshold_for_windowed_einsum_mib": 0,
        "xla_gpu_multi_streamed_windowed_einsum": True,
    },
}


def create_mesh(device_count):
    """Return a mesh of `device_count` H100s that are not present, with the axes `data` and `model`."""
    description = " ".join(f"{key}: {value}" for key, value in H100.items())
    config = f'platform_name: "CUDA" device_description_str: "NVIDIA H100" gpu_device_info {{{description}}}'
    jax.devices()  # loads the CUDA plugin
    host_size = min(device_count, 8)
    topology = topologies.get_topology_desc(
        platform="cuda",
        target_config=config + " dnn_version_info {major: 9 minor: 10}",
        topology=f"{device_count // host_size}x1x{host_size}",
    )
    return jax.sharding.Mesh(np.reshape(topology.devices, (-1, min(device_count, 2))), ("data", "model"))


def dump_program(directory, program, devices=1, **sizes):
    """Write the dump of `program` to `directory`, and return the CPU seconds that XLA took to compile it."""
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    jax.config.update("jax_platforms", "cpu")
    mesh = create_mesh(devices)

    def declare_argument(shape, dtype, *axes):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P(*axes)))

    function, arguments = program(declare_argument, **sizes)
    lowered, start = jax.jit(function).lower(*arguments), sum(os.times()[:4])
    options = {"xla_dump_to": str(directory), "xla_dump_hlo_pass_re": ".*", "xla_dump_large_constants": True}
    toolkit = find_spec("nvidia.cu13").submodule_search_locations[0]
    options |= COMPILER_OPTIONS.get(program, {})
    lowered.compile(options | {"xla_gpu_autotune_level": 0, "xla_gpu_cuda_data_dir": toolkit})
    return sum(os.times()[:4]) - start


if __name__ == "__main__":
    settings = {key: int(value) for key, value in (argument.split("=") for argument in sys.argv[3:])}
    print(json.dumps(dump_program(sys.argv[1], PROGRAMS[sys.argv[2]], **settings)))
