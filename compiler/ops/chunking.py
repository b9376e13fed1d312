"""Cache-friendly evaluation of elementwise rules on a CPU. It changes no result, and has no effect on a GPU."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from .eval_context import Array, EvalContext

CHUNK_SIZE = 1 << 15
"""An element count at which a rule's operands and temporaries fit in the CPU cache."""


def map_chunks(function: Callable[..., Array], *operands: Array) -> Array:
    """Apply the elementwise `function`, which makes many passes over `operands`, to about CHUNK_SIZE at a time."""
    shape, count = operands[0].shape, operands[0].size // CHUNK_SIZE
    if count < 2 or any(x.shape != shape or not isinstance(x, np.ndarray) for x in operands):
        return function(*operands)
    values = map(function, *(np.array_split(x.reshape(-1), count) for x in operands))
    first = next(values)
    result = np.empty(shape, first.dtype)
    for chunk, value in zip(np.array_split(result.reshape(-1), count), itertools.chain([first], values)):
        chunk[...] = value
    return result


def in_chunks(rule: Callable[..., Array]) -> Callable[..., Array]:
    """Wrap the elementwise `rule` to be evaluated by `map_chunks`."""

    @functools.wraps(rule)
    def evaluate_chunks(ctx: EvalContext, *operands: Array) -> Array:
        if operands[0].size < 2 * CHUNK_SIZE:
            return rule(ctx, *operands)
        return map_chunks(functools.partial(rule, ctx), *operands)

    return evaluate_chunks


def select_elements(xp: Any, condition: Array, on_true: Array, on_false: Array) -> Array:
    """Return `where(condition, on_true, on_false)` without branches, which NumPy mispredicts on a random mask."""
    if xp is not np or condition.size < CHUNK_SIZE or on_true.itemsize > 8 or on_true.dtype != on_false.dtype:
        return xp.where(condition, on_true, on_false)
    if not condition.shape == on_true.shape == on_false.shape:
        return np.where(condition, on_true, on_false)
    bits_dtype = f"u{on_true.itemsize}"
    bits = on_true.view(bits_dtype) ^ on_false.view(bits_dtype)
    bits *= condition
    bits ^= on_false.view(bits_dtype)
    return bits.view(on_true.dtype)


def override_elements(xp: Any, x: Array, condition: Array, replacement: Array | float) -> Array:
    """Return `where(condition, replacement, x)` for a `condition` that is rarely true. `replacement` fits `x`."""
    if xp is np and x.size >= CHUNK_SIZE and not condition.any():
        return x
    return xp.where(condition, replacement, x)
