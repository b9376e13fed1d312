"""A script that compiles programs for eight devices, and saves their dumps and arrays in a directory."""

import os
import sys
from pathlib import Path

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=8"

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

MESH = Mesh(np.array(jax.devices("cpu")).reshape(4, 2), ("data", "model"))


def shard_automatically(x, w):
    gradient = jax.grad(lambda w: jnp.tanh(x @ w).mean())(w)
    return w - gradient, jnp.roll(x, 1, 0), jnp.sort(x, 0)[:7].sum(0)


def shard_manually(x, w):
    def run_shard(x, w):
        ring = [(n, (n + 1) % 4) for n in range(4)]
        passed = lax.fori_loop(0, 3, lambda _, y: lax.ppermute(y, "data", ring) * 2, x)
        return lax.psum(passed @ w, "model") + lax.axis_index("data"), lax.all_to_all(x, "data", 1, 0, tiled=True)

    results = P("data"), P(None, ("model", "data"))
    return jax.shard_map(run_shard, mesh=MESH, in_specs=(P("data", "model"), P("model")), out_specs=results)(x * 2, w)


def shard_in_loop(x, w):
    return lax.fori_loop(0, 2, lambda _, y: shard_manually(y, w)[0] / 16, x)


for program in (shard_automatically, shard_manually, shard_in_loop):
    directory, random = Path(sys.argv[1], program.__name__), np.random.default_rng(0)
    arrays = [random.standard_normal(shape, np.float32) for shape in ((16, 8), (8, 8))]
    shardings = NamedSharding(MESH, P("data", "model")), NamedSharding(MESH, P(None, "model"))
    lowered = jax.jit(program, in_shardings=shardings).lower(*arrays)
    options = {"xla_dump_to": str(directory), "xla_dump_hlo_pass_re": ".*", "xla_dump_large_constants": True}
    np.savez(
        directory.with_suffix(".npz"), *arrays, *jax.tree.leaves(lowered.compile(compiler_options=options)(*arrays))
    )
    directory.with_suffix(".mlir").write_text(lowered.as_text())
