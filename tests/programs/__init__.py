"""JAX programs for tests and benchmarks. Importing this package requires jax.

Each `build_<name>` function takes an `ArgumentSampler` and returns a function and its arguments.
"""

import inspect
from functools import cache
from typing import NamedTuple

import jax
import numpy as np

from . import algorithms, linear_algebra, models, science

PROGRAMS = {
    name.removeprefix("build_"): program
    for family in (models, linear_algebra, science, algorithms)
    for name, program in inspect.getmembers(family, inspect.isfunction)
    if program.__module__ == family.__name__ and name.startswith("build_")
}


class ArgumentSampler:
    """Generates seeded arguments."""

    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)

    def draw_normal(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def draw_weights(self, *shape):
        return self.draw_normal(*shape) / np.float32(np.prod(shape[:-1]) ** 0.5)

    def draw_uniform(self, low, high, *shape):
        return self.random.uniform(low, high, shape).astype(np.float32)

    def draw_integers(self, bound, *shape):
        return self.random.integers(0, bound, shape, np.int32)

    def draw_key(self):
        return self.random.integers(0, 1 << 32, 2, np.uint32)


class Example(NamedTuple):
    lowered: jax.stages.Lowered
    arguments: tuple

    @property
    def inputs(self):
        return [np.asarray(x) for x in jax.tree.leaves(self.arguments)]

    @property
    def stablehlo(self):
        return self.lowered.as_text(debug_info=True)

    @property
    def hlo(self):
        return self.lowered.compiler_ir("hlo").as_hlo_text(print_large_constants=True)

    def compute_outputs(self, **compiler_options):
        """Compile with `compiler_options`, such as `xla_dump_to`, and return XLA's outputs."""
        compiled = self.lowered.compile(compiler_options=compiler_options)
        return [np.asarray(x) for x in jax.tree.leaves(compiled(*self.arguments))]


@cache
def lower_example(name, platform="cpu"):
    """Return program `name` lowered for `platform`. `cuda` needs no GPU if jaxlib has the lowering rules."""
    function, arguments = PROGRAMS[name](ArgumentSampler())
    function.__name__ = name
    traced = jax.jit(function, keep_unused=True).trace(*arguments)
    return Example(traced.lower(lowering_platforms=(platform,)), arguments)
