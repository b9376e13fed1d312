"""Chooses the terms of a reduction that are evaluated."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np

from passlens.compiler.ir import Shape
from passlens.compiler.ops.eval_context import Array
from passlens.compiler.ops.indexing import Terms, delinearize_coordinates

from .lazy_arrays import PERIOD, Budget

type TermSelection = Literal["all", "subset", "periodic", "blocks"]
"""`subset` takes the same few terms of all equally long reductions. `periodic` takes one period and the last terms,
weighted so that the sum of a periodic array is exact, however a pass splits or reorders it. `blocks` takes the
same few terms of each device's block, so that a global sum and the devices' partial sums have equal terms."""
SUBSET_SIZE = 4
_GOLDEN_RATIO_FRACTION = 0.6180339887


def _select_subset(count: int) -> Array:
    inner = (int(count * (step * _GOLDEN_RATIO_FRACTION % 1)) for step in range(1, SUBSET_SIZE - 1))
    return np.array(sorted({0, *inner, count - 1}), np.int64)


def _select_period(size: int) -> tuple[Array, Array]:
    """Return coordinates in a dimension of `size`, and how many each stands for."""
    if size <= 2 * PERIOD:
        return np.arange(size), np.ones(size, np.int64)
    first, head_size = np.arange(PERIOD), size - PERIOD
    weights = head_size // PERIOD + (first < head_size % PERIOD)
    return np.concatenate([first, first + head_size]), np.concatenate([weights, np.ones(PERIOD, np.int64)])


def find_block(sizes: Sequence[int], local_sizes: Iterable[Shape], device_count: int) -> Shape:
    """Return the largest of `local_sizes` into which `device_count` devices can split `sizes`, or else `sizes`."""
    blocks = (x for x in local_sizes if len(x) == len(sizes) and all(0 < b <= n for b, n in zip(x, sizes)))
    fitting = (x for x in blocks if math.prod(-(-n // b) for b, n in zip(x, sizes)) <= device_count)
    return max(fitting, key=lambda block: (math.prod(block), block), default=tuple(sizes))


def select_block_terms(sizes: Sequence[int], block: Shape, rank: int) -> Terms:
    """Return the subset of terms of a reduction over `block`, in each such block of one over `sizes`."""
    counts, block_size = [-(-n // b) for b, n in zip(block, sizes)], math.prod(block)
    offsets = delinearize_coordinates(
        _select_subset(block_size) if block_size > SUBSET_SIZE else np.arange(block_size), block
    )
    tiles = delinearize_coordinates(np.arange(math.prod(counts))[:, None], counts)
    grid = np.stack(np.broadcast_arrays(*(tile * b + offset for tile, b, offset in zip(tiles, block, offsets))))
    coordinates = grid.reshape(len(sizes), -1)
    coordinates = coordinates[:, (coordinates < np.array(sizes)[:, None]).all(0)]
    return Terms([x.reshape(-1, *(1,) * rank) for x in coordinates], coordinates.shape[1])


def select_terms(sizes: Sequence[int], selection: TermSelection, rank: int, budget: Budget) -> Terms:
    """Return the terms of a reduction over dimensions of `sizes`, on an axis in front of `rank` others."""
    count, shape = math.prod(sizes), (-1,) + (1,) * rank
    if selection == "periodic" and count > SUBSET_SIZE:
        periods = [_select_period(size) for size in sizes]
        budget.charge_cost(count := math.prod(len(weights) for _, weights in periods))
        positions = delinearize_coordinates(np.arange(count).reshape(shape), [len(x) for x, _ in periods])
        weights = math.prod(weights[position] for (_, weights), position in zip(periods, positions))
        return Terms([x[position] for (x, _), position in zip(periods, positions)], count, weights)
    if selection in ("subset", "blocks") and count > SUBSET_SIZE:
        linear = _select_subset(count)
    else:
        budget.charge_cost(count)
        linear = np.arange(count)
    return Terms(delinearize_coordinates(linear.reshape(len(linear), *shape[1:]), sizes), len(linear))
