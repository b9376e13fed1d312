"""The memory that pointers address. An address is an allocation's number and a 32-bit byte offset."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from passlens.compiler.dialects.mlir.memory.memref import compute_row_major_strides
from passlens.compiler.dialects.mlir.memory.strided_metadata import get_address, get_allocation
from passlens.compiler.errors import CannotExecute, ProgramFault
from passlens.compiler.ir import DType, Shape
from passlens.compiler.ops import Array, EvalContext

MAX_ACCESSES = 100_000
"""The number of accesses through pointers that one execution may make. Their loops run one iteration at a time."""
MAX_ALLOCATION_BYTES = 1 << 30
_OFFSET_BITS = 32
_FIRST_NUMBER = 0x5A5A5


@dataclass
class Allocation:
    byte_count: int
    dtype: DType | None = None
    """Set by the first access, which creates `elements`. Floats may be held in float64."""
    elements: Array = None


@dataclass
class Heap:
    allocations: list[Allocation] = field(default_factory=list)
    buffer_addresses: dict[int, int] = field(default_factory=dict)
    """The address of each allocation, by the `id` of the array that owns its elements."""
    access_count: int = 0


def _get_heap(ctx: EvalContext) -> Heap:
    heap: Heap = ctx.evaluator.memory.dialect_state.setdefault("llvm", Heap())
    return heap


def allocate_bytes(ctx: EvalContext, byte_count: int) -> int:
    """Return the address of a new allocation of `byte_count` zeroed bytes."""
    if not 0 <= byte_count <= MAX_ALLOCATION_BYTES:
        raise CannotExecute(f"{ctx.op.name} allocates {byte_count:,} bytes; the limit is {MAX_ALLOCATION_BYTES:,}")
    allocations = _get_heap(ctx).allocations
    allocations.append(Allocation(byte_count))
    return _FIRST_NUMBER + len(allocations) - 1 << _OFFSET_BITS


def find_allocation(ctx: EvalContext, address: int) -> tuple[Allocation, int]:
    """Return the allocation that contains `address`, and the byte offset in it."""
    allocations, (number, offset) = _get_heap(ctx).allocations, divmod(address, 1 << _OFFSET_BITS)
    if not 0 <= number - _FIRST_NUMBER < len(allocations):
        raise CannotExecute(f"{ctx.op.name} uses a pointer that no allocation returned")
    return allocations[number - _FIRST_NUMBER], offset


def get_elements(ctx: EvalContext, address: int, dtype: DType, count: int) -> Array:
    """Return a writable view of the `count` elements of `dtype` at `address`."""
    heap, (allocation, offset), width = _get_heap(ctx), find_allocation(ctx, address), dtype.storage.itemsize
    heap.access_count += 1
    if heap.access_count > MAX_ACCESSES:
        raise CannotExecute(f"{ctx.op.name} had not ended after {MAX_ACCESSES:,} accesses through pointers")
    if allocation.dtype is None:
        allocation.dtype, allocation.elements = dtype, ctx.create_zeros(allocation.byte_count // width, dtype)
        heap.buffer_addresses[id(allocation.elements)] = address - offset
    if allocation.dtype.storage != dtype.storage or offset % width:
        raise CannotExecute(f"{ctx.op.name} accesses memory of {allocation.dtype.mlir} as {dtype.mlir}")
    if count and offset + count * width > allocation.byte_count:
        raise ProgramFault(
            f"{ctx.op.name} is out of bounds: it accesses {count * width} bytes at offset {offset} of "
            f"{allocation.byte_count}"
        )
    return allocation.elements[offset // width :][:count]


def create_descriptor(ctx: EvalContext, x: Array, dtype: DType, vector_shape: Shape = ()) -> list[int]:
    """Return the descriptor fields of the buffer `x` of `dtype`, whose elements are vectors of `vector_shape`."""
    heap, base = _get_heap(ctx), get_allocation(x)
    if not base.flags.c_contiguous:
        raise CannotExecute(f"{ctx.op.name} depends on a layout that its buffer was not given")
    if id(base) not in heap.buffer_addresses:
        heap.buffer_addresses[id(base)] = allocate_bytes(ctx, base.size * dtype.storage.itemsize)
        heap.allocations[-1].dtype, heap.allocations[-1].elements = dtype, base.reshape(-1)
    address, width = heap.buffer_addresses[id(base)], x.itemsize * math.prod(vector_shape)
    shape = x.shape[: x.ndim - len(vector_shape)]
    strides = compute_row_major_strides(shape) if x.flags.c_contiguous else [step // width for step in x.strides]
    offset = get_address(x) - get_address(base) if x.size else 0
    if offset % width:
        raise CannotExecute(f"{ctx.op.name} is a buffer of vectors at an unaligned offset")
    return [address, address, offset // width, *shape, *strides[: len(shape)]]


def view_descriptor(ctx: EvalContext, fields: Sequence[int], dtype: DType, vector_shape: Shape = ()) -> Array:
    """Return the buffer of `dtype` that the descriptor `fields` describe, with vectors of `vector_shape`."""
    rank, lane_count = (len(fields) - 3) // 2, math.prod(vector_shape)
    shape = (*fields[3 : 3 + rank], *vector_shape)
    strides = (*(stride * lane_count for stride in fields[3 + rank :]), *compute_row_major_strides(vector_shape))
    if min((*shape, *strides), default=0) < 0:
        raise CannotExecute(f"{ctx.op.name} has a descriptor with a negative size or stride")
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides)) if all(shape) else 0
    elements = get_elements(ctx, fields[1] + fields[2] * lane_count * dtype.storage.itemsize, dtype, extent)
    return ctx.xp.lib.stride_tricks.as_strided(elements, shape, [stride * elements.itemsize for stride in strides])
