"""The threads of a GPU kernel, executing in lockstep as one array axis.

A scalar value is an array with one element per thread, or a 0-d array if it is uniform.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from passlens.compiler.errors import ProgramFault
from passlens.compiler.ir import Shape
from passlens.compiler.ops import Array, EvalContext

WARP_SIZE = 32


@dataclass(frozen=True)
class Scratch:
    """Shared or private memory: one copy of a buffer for each block or thread."""

    copies: Array
    owner: Array
    """For each thread, the index of its copy."""

    @property
    def shape(self) -> Shape:
        return tuple(self.copies.shape[1:])

    def reshape(self, shape: Sequence[int]) -> "Scratch":
        """Return this buffer with each copy reshaped to `shape`, like `ndarray.reshape`."""
        return replace(self, copies=self.copies.reshape(len(self.copies), *shape))


def _unravel_id(number: Any, sizes: Sequence[int]) -> tuple[Any, Any, Any]:
    if sizes[1] == sizes[2] == 1:
        return number, np.int64(0), np.int64(0)
    return number % sizes[0], number // sizes[0] % sizes[1], number // (sizes[0] * sizes[1])


class Threads:
    """The threads of a range of consecutive blocks."""

    def __init__(self, xp: Any, kernel: str, grid: Sequence[int], block: Sequence[int], blocks: range) -> None:
        self.xp, self.kernel, self.grid, self.block, self._blocks = xp, kernel, grid, block, blocks
        self.block_size = math.prod(block)
        self.count = len(blocks) * self.block_size
        self.mask: Array | None = None
        """The active threads; None if all are active."""
        self._number = xp.arange(self.count)
        self._block, self.in_block = self._number // self.block_size, self._number % self.block_size
        self.block_id = [xp.asarray(x) for x in _unravel_id(self._block + blocks.start, grid)]
        self.thread_id = [xp.asarray(x) for x in _unravel_id(self.in_block, block)]

    @functools.cached_property
    def lane(self) -> Array:
        return self.in_block % WARP_SIZE

    def broadcast_value(self, value: Array) -> Array:
        """Return `value` with one element per thread."""
        return value if value.ndim else self.xp.broadcast_to(value, (self.count,))

    def apply_mask(self, condition: Array) -> Array:
        """Return `condition`, cleared in the inactive threads."""
        return condition if self.mask is None else condition & self.mask

    def get_active_mask(self) -> Array:
        """Return a boolean array that marks the active threads."""
        return self.xp.ones(self.count, bool) if self.mask is None else self.mask

    def allocate_shared(self, shape: Shape, dtype: Any) -> Scratch:
        """Return a zeroed buffer of `shape` and `dtype` for each block."""
        return Scratch(self.xp.zeros((len(self._blocks), *shape), dtype), self._block)

    def allocate_private(self, shape: Shape, dtype: Any) -> Scratch:
        """Return a zeroed buffer of `shape` and `dtype` for each thread."""
        return Scratch(self.xp.zeros((self.count, *shape), dtype), self._number)

    def _find_first_thread(self, ctx: EvalContext, faulting: Array) -> tuple[int, str]:
        number = ctx.to_python(self.xp.argmax(self.broadcast_value(faulting)))
        block, thread = divmod(number, self.block_size)
        ids = _unravel_id(thread, self.block), _unravel_id(block + self._blocks.start, self.grid)
        return number, "thread {} of block {}".format(*(tuple(map(int, coordinates)) for coordinates in ids))

    def _check_indices(
        self, ctx: EvalContext, buffer: Array | Scratch, indices: Sequence[Array]
    ) -> tuple[Array, tuple[Array, ...]]:
        """Return the backing array and in-bounds indices; raise ProgramFault if an active thread is out of bounds."""
        index = tuple(indices)
        # Read as unsigned, a negative index is too large.
        outside = [position.view("u8") >= size for position, size in zip(index, buffer.shape)]
        if outside and ctx.to_python((out_of_bounds := functools.reduce(operator.or_, outside)).any()):
            if ctx.to_python((faulting := self.apply_mask(out_of_bounds)).any()):
                number, thread_name = self._find_first_thread(ctx, faulting)
                faulting_index = [ctx.to_python(self.broadcast_value(position)[number]) for position in index]
                raise ProgramFault(
                    f"{ctx.op.name} in {self.kernel} is out of bounds in {thread_name}: "
                    f"the index is {faulting_index}, and the shape {list(buffer.shape)}"
                )
            index = tuple(self.xp.where(out_of_bounds, 0, position) for position in index)
        return (buffer.copies, (buffer.owner, *index)) if isinstance(buffer, Scratch) else (buffer, index)

    def load_elements(self, ctx: EvalContext, buffer: Array | Scratch, indices: Sequence[Array]) -> Array:
        """Return the element of `buffer` at `indices` in each thread."""
        array, index = self._check_indices(ctx, buffer, indices)
        value = array[index]
        return value if value.ndim else self.xp.array(value)

    def store_elements(self, ctx: EvalContext, value: Array, buffer: Array | Scratch, indices: Sequence[Array]) -> None:
        """Write `value` to `buffer` at `indices` in each active thread."""
        array, index = self._check_indices(ctx, buffer, indices)
        selection = slice(None) if self.mask is None else self.mask
        values = self.broadcast_value(value)[selection]
        array[tuple(self.broadcast_value(position)[selection] for position in index)] = values if index else values[-1]

    def require_whole_blocks(self, ctx: EvalContext) -> None:
        """Raise ProgramFault if a block has both active and inactive threads."""
        if self.mask is not None:
            by_block = self.mask.reshape(-1, self.block_size)
            absent = (by_block.any(1)[:, None] & ~by_block).reshape(-1)
            if ctx.to_python(absent.any()):
                thread_name = self._find_first_thread(ctx, absent)[1]
                raise ProgramFault(
                    f"{ctx.op.name} in {self.kernel} is divergent: {thread_name} does not reach it, and others do"
                )

    def shuffle_lanes(self, value: Array, source: Array, width: Array) -> tuple[Array, Array]:
        """Return `value` from warp lane `source`, and whether that is below `width`; if not, the thread's own value."""
        step = source - self.lane
        valid = (source >= 0) & (source < self.xp.minimum(width, WARP_SIZE))
        reachable = valid & (self.in_block + step < self.block_size)
        return self.broadcast_value(value)[self._number + self.xp.where(reachable, step, 0)], self.broadcast_value(
            valid
        )

    def reduce_blocks(self, value: Array, combine: Callable[[Array, Array], Array]) -> Array:
        """Reduce `value` over the active threads of each block with `combine`, as an order-preserving tree."""
        xp = self.xp
        values, present = (
            x.reshape(-1, self.block_size) for x in (self.broadcast_value(value), self.get_active_mask())
        )
        while (width := values.shape[1]) > 1:
            (a, b), (has_a, has_b) = ((x[:, 0 : width - 1 : 2], x[:, 1::2]) for x in (values, present))
            merged = combine(a, b)
            pairs = (
                (merged, has_a)
                if self.mask is None
                else (xp.where(has_b, xp.where(has_a, merged, b), a), has_a | has_b)
            )
            values, present = (
                xp.concatenate([new, old[:, -1:]], 1) if width % 2 else new
                for new, old in zip(pairs, (values, present))
            )
        return values[:, 0][self._block]


@contextmanager
def use_lanes(ctx: EvalContext, lanes: object) -> Iterator[None]:
    """Make `lanes` the evaluator's current threads within the context."""
    outer, ctx.evaluator.threads = ctx.evaluator.threads, lanes
    try:
        yield
    finally:
        ctx.evaluator.threads = outer
