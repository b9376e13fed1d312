"""Freshly generated programs of several kinds and sizes, with their modules, dumps and XLA's compile times."""

import time
from collections.abc import Callable
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.dumps import EVERY_PASS
from tests.programs import ArgumentSampler, Example

Program = tuple[Callable[..., Any], tuple[Any, ...]]


def build_gpt(
    sampler: ArgumentSampler,
    layers: int,
    width: int = 32,
    heads: int = 4,
    tokens: int = 16,
    vocabulary_size: int = 96,
    is_training: bool = True,
) -> Program:
    def apply_layer_norm(x, gain, bias):
        centered = x - x.mean(-1, keepdims=True)
        return centered * lax.rsqrt((centered**2).mean(-1, keepdims=True) + 1e-5) * gain + bias

    def compute_loss(weights, text):
        x = weights["words"][text[:, :-1]] + weights["positions"]
        for number, layer in enumerate(weights["layers"]):
            x = jax.named_scope(f"layer{number}")(apply_block)(x, *layer)
        return -jnp.take_along_axis(jax.nn.log_softmax(x @ weights["words"].T), text[:, 1:, None], -1).mean()

    def apply_block(x, first, mix, out, second, up, bias, down):
        q, k, v = (
            part.reshape(len(x), tokens, heads, -1) for part in jnp.split(apply_layer_norm(x, *first) @ mix, 3, -1)
        )
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * (width // heads) ** -0.5
        attention = jax.nn.softmax(jnp.where(jnp.tri(tokens, dtype=bool), scores, -jnp.inf))
        x += jnp.einsum("bhqk,bkhd->bqhd", attention, v).reshape(x.shape) @ out
        return x + jax.nn.gelu(apply_layer_norm(x, *second) @ up + bias) @ down

    def create_layer():
        first, second = ((1 + sampler.draw_normal(width) / 9, sampler.draw_normal(width) / 9) for _ in range(2))
        mix, out, up, down = (sampler.draw_weights(a * width, b * width) for a, b in ((1, 3), (1, 1), (1, 4), (4, 1)))
        return first, mix, out, second, up, sampler.draw_normal(4 * width) / 9, down

    weights = {
        "words": sampler.draw_weights(vocabulary_size, width),
        "positions": sampler.draw_weights(tokens, width),
        "layers": [create_layer() for _ in range(layers)],
    }
    return jax.value_and_grad(compute_loss) if is_training else compute_loss, (
        weights,
        sampler.draw_integers(vocabulary_size, 2, tokens + 1),
    )


def build_resnet(sampler: ArgumentSampler, pixels: int, width: int, is_training: bool) -> Program:
    """ResNet-18, with its batch normalization folded into a gain and a bias."""

    def apply_convolution(x, kernel, gain, bias, stride=1):
        layout = "NHWC", "HWIO", "NHWC"
        return lax.conv_general_dilated(x, kernel, (stride, stride), "SAME", dimension_numbers=layout) * gain + bias

    def compute_logits(weights, x):
        stem, blocks, head = weights
        x = lax.reduce_window(
            jax.nn.relu(apply_convolution(x, *stem, 2)), -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME"
        )
        for first, second, shortcut in blocks:
            y = apply_convolution(jax.nn.relu(apply_convolution(x, *first, 2 if shortcut else 1)), *second)
            x = jax.nn.relu(y + (apply_convolution(x, *shortcut, 2) if shortcut else x))
        return x.mean((1, 2)) @ head

    def create_unit(side, a, b):
        return sampler.draw_weights(side, side, a, b), 1 + sampler.draw_normal(b) / 9, sampler.draw_normal(b) / 9

    sizes = [width * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
    blocks = [
        (create_unit(3, a, b), create_unit(3, b, b), create_unit(1, a, b) if a != b else ()) for a, b in pairwise(sizes)
    ]
    weights = create_unit(7, 3, width), blocks, sampler.draw_weights(8 * width, 1000)
    function = (
        jax.value_and_grad(lambda *args: -jax.nn.log_softmax(compute_logits(*args))[:, 0].mean())
        if is_training
        else compute_logits
    )
    return function, (weights, sampler.draw_normal(1, pixels, pixels, 3))


def build_gru(sampler: ArgumentSampler, layers: int, width: int = 32, steps: int = 12) -> Program:
    """A training step of stacked gated recurrent units, each a loop."""

    def compute_loss(weights, xs):
        for gates, mix in weights:

            def apply_cell(h, x, gates=gates, mix=mix):
                keep, reset = jnp.split(jax.nn.sigmoid(jnp.concatenate([h, x], -1) @ gates), 2, -1)
                return (keep * h + (1 - keep) * jnp.tanh(jnp.concatenate([reset * h, x], -1) @ mix),) * 2

            xs = lax.scan(apply_cell, jnp.zeros_like(xs[0]), xs)[1]
        return (xs**2).mean()

    weights = [
        (sampler.draw_weights(2 * width, 2 * width), sampler.draw_weights(2 * width, width)) for _ in range(layers)
    ]
    return jax.value_and_grad(compute_loss), (weights, sampler.draw_normal(steps, 4, width))


def build_chain(sampler: ArgumentSampler, size: int) -> Program:
    """Ten elementwise operations on one large array."""

    def apply_chain(x):
        y = jnp.tanh(x / 3 + 1) * x
        return jnp.abs(jnp.exp(-jnp.square(y)) - y) + x

    return apply_chain, (sampler.draw_normal(size),)


def build_long_loop(sampler: ArgumentSampler, iterations: int) -> Program:
    """A damped oscillator, integrated in `iterations` steps."""

    def integrate_motion(position, velocity):
        def advance_state(_, state):
            x, v = state
            return x + v / 512, v - (jnp.sin(x) + 0.0625 * v) / 512

        return lax.fori_loop(0, iterations, advance_state, (position, velocity))

    return integrate_motion, (sampler.draw_normal(64), sampler.draw_normal(64))


PROGRAMS: dict[str, Callable[[ArgumentSampler], Program]] = {
    **{f"gpt-{layers}": partial(build_gpt, layers=layers) for layers in (2, 12, 20, 36)},
    "resnet-32px": partial(build_resnet, pixels=32, width=8, is_training=True),
    "gru-4": partial(build_gru, layers=4),
    "gpt2-small": partial(
        build_gpt, layers=12, width=768, heads=12, tokens=128, vocabulary_size=50257, is_training=False
    ),
    "gpt2-small-training": partial(build_gpt, layers=12, width=768, heads=12, tokens=1024, vocabulary_size=50257),
    "resnet-224px": partial(build_resnet, pixels=224, width=64, is_training=False),
    "chain": partial(build_chain, size=1 << 25),
    "loop-20000": partial(build_long_loop, iterations=20_000),
}


class Workload:
    """A program whose files are generated on first access."""

    def __init__(self, name: str, directory: Path) -> None:
        self.name, self.directory = name, directory / name
        self.directory.mkdir(parents=True, exist_ok=True)
        self._function, self._arguments = PROGRAMS[name](ArgumentSampler())
        self._example = self._lower_program()

    def _lower_program(self) -> Example:
        jax.clear_caches()
        return Example(jax.jit(self._function, keep_unused=True).lower(*self._arguments), self._arguments)

    def measure_compile_seconds(self, **options: Any) -> float:
        lowered, start = self._lower_program().lowered, time.perf_counter()
        lowered.compile(compiler_options=options)
        return time.perf_counter() - start

    def _write_file(self, name: str, text: str) -> Path:
        (path := self.directory / name).write_text(text)
        return path

    @cached_property
    def hlo(self) -> Path:
        return self._write_file("module.hlo", self._example.hlo)

    @cached_property
    def stablehlo(self) -> Path:
        return self._write_file("module.mlir", self._example.stablehlo)

    @cached_property
    def inputs(self) -> Path:
        np.savez(path := self.directory / "inputs.npz", *self._example.inputs)
        return path

    @cached_property
    def dumping_seconds(self) -> float:
        return self.measure_compile_seconds(xla_dump_to=str(self.directory / "dump"), **EVERY_PASS)

    @property
    def dump(self) -> Path:
        assert self.dumping_seconds
        return self.directory / "dump"
