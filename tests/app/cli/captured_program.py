"""A JAX program with every kind of argument that the recording hook must capture. It runs on Python 3.10."""

import os
from concurrent.futures import ThreadPoolExecutor

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

mesh = Mesh(np.array(jax.devices()), ("rows",))


def update_weights(weights, unused, key, scale):
    return weights * scale.astype(jnp.float32), key, scale + 1


def widen_types(small_float, small_integer):
    return small_float.astype(jnp.float32) + small_integer.astype(jnp.float32), small_float


def print_and_double(x):
    jax.debug.print("{}", x, ordered=True)
    return x * 2


def scale_by_count(count, x):
    return count * x


def sum_replicas(x):
    return jax.lax.psum(x, "replicas")


def increment_reference(reference):
    reference[...] += 1
    return reference[...].sum()


def create_shift(offset):
    def add_offset(x):
        return x + offset

    return jax.jit(add_offset)


def negate_replicated(x):
    return -x


weights = jax.device_put(np.arange(8, dtype="f"), NamedSharding(mesh, PartitionSpec("rows")))
key = jax.device_put(jax.random.wrap_key_data(np.uint32([7, 9])), NamedSharding(mesh, PartitionSpec()))
scale = jax.device_put(np.asarray(2, jnp.bfloat16), key.sharding)
update_in_place = jax.jit(update_weights, donate_argnums=0)
with jax.transfer_guard_device_to_host("disallow"):
    for _ in range(3):
        donated = weights
        weights, key, scale = update_in_place(weights, 5.0, key, scale)
        assert donated.is_deleted()
with jax.no_tracing(True):
    update_in_place(weights, 5.0, key, scale)

arguments = np.asarray([1.5, -2], jnp.float8_e5m2), np.asarray([-3, 7], jnp.int4)
jax.jit(widen_types).lower(*arguments).compile()(*arguments)
jax.jit(print_and_double)(np.float32(21))
jax.jit(jax.grad(scale_by_count, (0, 1), allow_int=True))(np.int32(3), np.float32(5))
jax.pmap(sum_replicas, "replicas")(np.arange(4, dtype="f"))
if hasattr(jax, "new_ref"):
    jax.jit(increment_reference)(jax.new_ref(np.ones(2, "f")))

# Modules of one name and signature, compiled concurrently and executed in another order.
with ThreadPoolExecutor(3) as pool:
    shifts = list(pool.map(lambda offset: create_shift(offset).lower(np.float32(0)).compile(), (10, 20, 30)))
for shift in shifts[::-1]:
    shift(np.float32(1))

replicas = [jax.device_put(np.float32([index]), device) for index, device in enumerate(jax.devices())]
jax.jit(negate_replicated)(jax.make_array_from_single_device_arrays((1,), key.sharding, replicas))
