"""Programs of integers, indices and control flow."""

import jax
import jax.numpy as jnp
from jax import lax


def build_k_means(sampler):
    def cluster_points(points, centers):
        def update_centers(_, centers):
            nearest = jnp.argmin(jnp.linalg.norm(points[:, None] - centers, axis=-1), 1)
            return jnp.zeros_like(centers).at[nearest].add(points) / jnp.bincount(nearest, length=3).clip(1)[:, None]

        return lax.fori_loop(0, 4, update_centers, centers)

    return cluster_points, (sampler.draw_normal(30, 2), sampler.draw_normal(3, 2))


def build_viterbi(sampler):
    """Argmax forward, and a backward walk through its indices."""

    def decode_symbols(transitions, emissions, symbols):
        def advance_scores(scores, symbol):
            candidates = scores[:, None] + transitions
            return candidates.max(0) + emissions[:, symbol], candidates.argmax(0)

        scores, pointers = lax.scan(advance_scores, jnp.zeros(4), symbols)
        return scores, lax.scan(lambda state, row: (row[state], state), scores.argmax(), pointers, reverse=True)[1]

    return decode_symbols, (sampler.draw_normal(4, 4), sampler.draw_normal(4, 6), sampler.draw_integers(6, 9))


def build_bloom_filter(sampler):
    """Shifts, wrapping products, bit counts and bit casts."""

    def insert_values(values):
        h = lax.bitcast_convert_type(values, jnp.uint32)
        h = (h ^ h >> 16) * jnp.uint32(0x85EBCA6B)
        h ^= h << 13 | h >> 19
        bits = jnp.packbits(jnp.zeros(64, bool).at[h % 64].set(True))
        ranks = jnp.zeros(4, jnp.uint32).at[h & 3].max(lax.clz(h))
        return bits, lax.population_count(bits), ranks, lax.bitcast_convert_type(h, jnp.uint8), h.astype(int) // -7

    return insert_values, (sampler.draw_normal(20),)


def build_stack_machine(sampler):
    """A switch inside a loop, batched so that each program stops at a different iteration."""

    def run_program(program, register):
        steps = [lambda x: x + 3, lambda x: x * -2, lambda x: lax.rem(x, 7), lambda x: jnp.abs(x) ** 2]

        def run_instruction(state):
            return state[0] + 1, lax.switch(program[state[0]], steps, state[1])

        return lax.while_loop(lambda state: (state[0] < len(program)) & (state[1] < 50), run_instruction, (0, register))

    def run_single_and_batched(programs, registers):
        return run_program(programs[0], registers[0]), jax.vmap(run_program)(programs, registers)

    return run_single_and_batched, (sampler.draw_integers(4, 3, 8), sampler.draw_integers(9, 3))


def build_box_suppression(sampler):
    """A sort by two keys, and a mask that a loop updates."""

    def suppress_boxes(corners, scores, classes):
        *_, order = lax.sort((classes, -scores, jnp.arange(len(scores))), num_keys=2)
        boxes = corners[order]
        overlaps = jnp.prod(jnp.maximum(1 - jnp.abs(boxes[:, None] - boxes), 0), -1) > 0.3
        later = jnp.triu(overlaps, 1)
        kept = lax.fori_loop(0, len(scores), lambda i, kept: kept & ~(later[i] & kept[i]), jnp.ones(len(scores), bool))
        return order[jnp.nonzero(kept, size=5)[0]], kept.all()

    return suppress_boxes, (sampler.draw_uniform(0, 2, 12, 2), sampler.draw_normal(12), sampler.draw_integers(2, 12))
