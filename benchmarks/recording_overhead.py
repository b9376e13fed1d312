"""Measures what `passlens record` adds to the CPU time of a training step: python benchmarks/recording_overhead.py

One recorded process alternates between a watched copy of the step and a copy that bypasses the hook, so that both meet
the same load. The time is that of all threads, summed over the rounds.
"""

import functools
import inspect
import os
import statistics
import subprocess
import sys
import tempfile
import time

MODELS = (1, 8, 8), (4, 64, 128), (4, 256, 128), (50, 64, 256)
"""The layer count, width and batch size of each MLP."""
WARM_UP_STEP_COUNT, SECONDS_PER_ROUND, ROUND_COUNT = 600, 0.2, 7


def measure_step(layer_count, width, batch_size, donates):
    """Return the CPU seconds of an MLP's SGD step, and the ratio of a watched step to that."""
    import jax
    import jax.numpy as jnp

    def compute_loss(layers, x):
        for weights, bias in layers:
            x = jnp.tanh(x @ weights + bias)
        return (x**2).mean()

    def train_step(layers, x):
        loss, gradients = jax.value_and_grad(compute_loss)(layers, x)
        return jax.tree.map(lambda value, gradient: value - 1e-6 * gradient, layers, gradients), loss

    def measure_round(step, step_count):
        layers, start = states[step], time.process_time()
        for _ in range(step_count):
            layers, loss = step(layers, x)
        states[step] = jax.block_until_ready((layers, loss))[0]
        return (time.process_time() - start) / step_count

    jit = functools.partial(jax.jit, donate_argnums=(0,) * donates)
    # The hook watches only modules that XLA dumps.
    undumped = jit(lambda *args: train_step(*args), compiler_options={"xla_dump_hlo_module_re": "^$"})
    steps = functools.partial(inspect.unwrap(type(undumped).__call__), undumped), jit(train_step)
    states = {step: [(jnp.eye(width), jnp.zeros(width)) for _ in range(layer_count)] for step in steps}
    x = jnp.ones((batch_size, width))
    measure_round(steps[0], 2)
    measure_round(steps[1], WARM_UP_STEP_COUNT)
    step_count = int(SECONDS_PER_ROUND / measure_round(steps[0], 10))
    rounds = [[measure_round(step, step_count) for step in steps] for _ in range(ROUND_COUNT)]
    return statistics.median(plain for plain, _ in rounds), sum(b for _, b in rounds) / sum(a for a, _ in rounds)


def print_overheads():
    for model in MODELS:
        (seconds, ratio), (_, donated_ratio) = (measure_step(*model, donates) for donates in (False, True))
        name = "{} layers of {}, batch {}".format(*model)
        print(f"{name:<32}{seconds * 1e6:9,.0f} us{ratio - 1:+8.0%}{donated_ratio - 1:+8.0%} with donation", flush=True)


def main():
    # No module has this name, so nothing is traced after the run.
    record = [sys.executable, "-c", "from passlens.app.cli import main; main()", "record", "--module", "-", "--"]
    with tempfile.TemporaryDirectory() as directory:
        command = [*record, sys.executable, __file__, "--measure"]
        subprocess.run(command, stderr=subprocess.DEVNULL, env={**os.environ, "TMPDIR": directory})


if __name__ == "__main__":
    print_overheads() if "--measure" in sys.argv else main()
