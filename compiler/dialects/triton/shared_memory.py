"""The shared memory of each program instance, and the asynchronous operations in flight on it.

An address is a buffer index and an element offset, packed into one integer. An asynchronous operation takes effect at
once, and marks its elements so that using them before the matching wait is a fault.
"""

import math
from typing import Any, Literal

from passlens.compiler.errors import CannotExecute, ProgramFault
from passlens.compiler.ir import DType, Shape
from passlens.compiler.ops import Array, EvalContext

type QueueName = Literal["copy", "dot", "store"]
_OFFSET_BITS = 32
_MAX_ALLOCATED_ELEMENTS = 1 << 26


class AsyncQueue:
    """Counts, in each instance, the asynchronous operations of one kind. They complete in order."""

    def __init__(self, xp: Any, instance_count: int) -> None:
        self._xp = xp
        self.issued, self.completed = xp.zeros((2, instance_count), "i8")

    def wait_until_pending(self, rows: Array, max_pending: int) -> None:
        """Complete all but the latest `max_pending` operations of the instances `rows`."""
        self.completed[rows] = self._xp.maximum(self.completed[rows], self.issued[rows] - max_pending)


class Buffer:
    """One allocation. Each array has a row for each instance."""

    def __init__(self, name: str, values: Array, byte_range: range) -> None:
        self.name, self.values, self.byte_range = name, values, byte_range
        self.may_hold_values = False
        self.writers: Array = None
        """For each element, the number of the copy group that writes it, minus the address of its barrier, or 0."""
        self.readers: dict[QueueName, Array] = {}
        """For each element, the number of the latest operation of that queue that reads it."""
        self.barriers: Array = None
        """For each element, the state of the barrier that it holds."""

    def discard_values(self, rows: Array) -> None:
        """Make the contents undefined in the instances `rows`. NaN shows wherever a float is used nonetheless."""
        self.values[rows] = math.nan if self.values.dtype.kind == "f" else 0
        self.may_hold_values &= rows.size < len(self.values)


class SharedMemory:
    """`rows` are the indices of the instances that take part, and `addresses` has a leading instance axis."""

    def __init__(self, xp: Any, instance_count: int) -> None:
        self._xp, self._instance_count, self._element_count = xp, instance_count, 0
        self._buffers: list[Buffer] = []
        names: tuple[QueueName, ...] = ("copy", "dot", "store")
        self.queues = {name: AsyncQueue(xp, instance_count) for name in names}

    def allocate_buffer(self, ctx: EvalContext, rows: Array, shape: Shape, dtype: DType, offset: int | None) -> Array:
        """Return the addresses of a new buffer. If it has a byte `offset`, writing it destroys what else lies there."""
        size = math.prod(shape)
        self._element_count += size * self._instance_count
        if self._element_count > _MAX_ALLOCATED_ELEMENTS:
            raise CannotExecute(f"the kernel had not ended after allocating {self._element_count:,} elements")
        byte_range = range(0) if offset is None else range(offset, offset + size * dtype.bits // 8)
        self._buffers.append(Buffer(ctx.op.name, ctx.create_zeros((self._instance_count, size), dtype), byte_range))
        self._buffers[-1].discard_values(rows)
        return (len(self._buffers) << _OFFSET_BITS | self._xp.arange(size)).reshape(1, *shape)

    def locate_elements(self, ctx: EvalContext, rows: Array, addresses: Array) -> tuple[Buffer, tuple[Array, Array]]:
        """Return the buffer of `addresses`, and their index in its arrays, which selects one row for each of `rows`."""
        flat = addresses.reshape(len(addresses), -1)
        flat = flat if len(flat) == 1 else flat[rows]
        numbers = set(ctx.to_python(flat[:, 0] >> _OFFSET_BITS))
        if len(numbers) > 1:
            raise CannotExecute(f"{ctx.op.name} uses a different buffer in each program instance")
        if not 0 < (number := numbers.pop()) <= len(self._buffers):
            raise ProgramFault(f"{ctx.op.name} uses shared memory that was not allocated")
        return self._buffers[number - 1], (rows[:, None], flat & (1 << _OFFSET_BITS) - 1)

    def read_elements(self, ctx: EvalContext, rows: Array, addresses: Array, queue: QueueName | None = None) -> Array:
        """Return the elements at `addresses`. With a `queue`, its next operation keeps reading them until its wait."""
        xp, (buffer, index) = self._xp, self.locate_elements(ctx, rows, addresses)
        if buffer.writers is not None:
            writers = buffer.writers[index]
            if ctx.to_python(((writers < 0) | (writers > self.queues["copy"].completed[index[0]])).any()):
                raise ProgramFault(f"{ctx.op.name} reads {buffer.name} before the copy into it is waited for")
        if queue:
            readers: Array = buffer.readers.setdefault(queue, xp.zeros(buffer.values.shape, "i4"))
            readers[index] = self.queues[queue].issued[index[0]] + 1
        result = xp.zeros((self._instance_count, index[1].shape[1]), buffer.values.dtype)
        result[rows] = buffer.values[index]
        return result.reshape(-1, *addresses.shape[1:])

    def write_elements(
        self, ctx: EvalContext, rows: Array, addresses: Array, values: Array, writer: Array = None
    ) -> None:
        """Write `values` at `addresses`. An asynchronous copy gives its `writer` for each of `rows`; see `Buffer`."""
        xp, (buffer, index) = self._xp, self.locate_elements(ctx, rows, addresses)
        for queue, readers in buffer.readers.items():
            if ctx.to_python((readers[index] > self.queues[queue].completed[index[0]]).any()):
                raise ProgramFault(f"{ctx.op.name} overwrites {buffer.name} before a {queue} from it is waited for")
        own = buffer.byte_range
        for other in self._buffers if own else ():
            overlaps = max(other.byte_range.start, own.start) < min(other.byte_range.stop, own.stop)
            if overlaps and other.may_hold_values and other is not buffer:
                other.discard_values(rows)
        buffer.may_hold_values = True
        values = values.reshape(len(values), -1)
        buffer.values[index] = values if len(values) == 1 else values[rows]
        if writer is not None and buffer.writers is None:
            buffer.writers = xp.zeros(buffer.values.shape, "i8")
        if buffer.writers is not None:
            buffer.writers[index] = 0 if writer is None else writer[:, None]

    def complete_barrier_copies(self, rows: Array, barrier_addresses: Array) -> None:
        """Make visible, in each of `rows`, what the copies that signal its entry of `barrier_addresses` wrote."""
        for buffer in self._buffers:
            if buffer.writers is not None:
                writers = buffer.writers[rows]
                buffer.writers[rows] = self._xp.where(writers == -barrier_addresses[:, None], 0, writers)
