"""The global memory of one launch.

A pointer is an allocation index and an element offset, packed into one integer. An allocation is unbounded: until it is
written, an element is the entry of the allocation's table that its address selects. Each program instance sees only its
own stores, as if it ran first. So no result depends on a race between instances, whatever the generated strides are.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from passlens.compiler.errors import CannotExecute, ProgramFault
from passlens.compiler.ir import DType
from passlens.compiler.ops import Array, EvalContext
from passlens.compiler.ops.numerics import from_bits, to_bits

_OFFSET_BITS, _INSTANCE_SHIFT = 44, 56
_ADDRESS_MASK = (1 << _INSTANCE_SHIFT) - 1
_MAX_ACCESSES, _MAX_ACCESSED_ELEMENTS = 10_000, 1 << 25


class Allocation(NamedTuple):
    """The memory behind one argument."""

    name: str
    dtype: DType
    table: Array
    is_bounded: bool = False
    """Whether `table` is all of it, so that another address is a fault."""


class Access(NamedTuple):
    """One execution of an instruction that reads or writes global memory."""

    instruction: str
    keys: Array
    is_store: bool


def get_base_pointer(allocation_index: int) -> int:
    """Return the pointer to element 0 of the allocation with `allocation_index`."""
    return (2 * allocation_index + 1) << _OFFSET_BITS - 1


def create_keys(pointers: Array, instance_indices: Array) -> Array:
    """Return the keys that identify the elements at `pointers` as `instance_indices` see them."""
    return pointers & _ADDRESS_MASK | instance_indices << _INSTANCE_SHIFT


def get_offsets(keys: Array, allocation_index: int) -> Array:
    """Return the element offsets of `keys` in the allocation with `allocation_index`."""
    return (keys & _ADDRESS_MASK) - get_base_pointer(allocation_index)


def _reinterpret_elements(ctx: EvalContext, x: Array, source: DType, target: DType) -> Array:
    if source is target:
        return x
    if source.storage.itemsize != target.storage.itemsize:
        raise CannotExecute(f"{ctx.op.name} converts between {source.mlir} and {target.mlir} through memory")
    if source.is_inexact or target.is_inexact:
        x = from_bits(ctx.device, to_bits(ctx.device, x, source), target)
    return x.astype(ctx.get_compute_dtype(target))


class GlobalMemory:
    """Elements are identified by flat arrays of keys; see `create_keys`."""

    def __init__(self, xp: Any, allocations: Sequence[Allocation]) -> None:
        self._xp, self._allocations = xp, allocations
        self._stores = [[(xp.zeros(0, "i8"), allocation.table[:0])] for allocation in allocations]
        """For each allocation, pairs of keys and values in program order. The first has sorted, distinct keys."""
        self.accesses: list[Access] = []
        self._element_count = 0

    def format_key(self, key: int) -> str:
        """Return the element that `key` identifies, such as `x_ptr[7]`."""
        index = (key & _ADDRESS_MASK) >> _OFFSET_BITS
        return f"{self._allocations[index].name}[{get_offsets(key, index)}]"

    def _record_access(self, ctx: EvalContext, keys: Array, is_store: bool) -> Iterator[tuple[int, Any]]:
        """Record the access, and yield the index of each allocation in `keys` with the selection of its elements."""
        self.accesses.append(Access(ctx.op.name, keys, is_store))
        self._element_count += keys.size
        if len(self.accesses) > _MAX_ACCESSES or self._element_count > _MAX_ACCESSED_ELEMENTS:
            raise CannotExecute(
                f"the kernel had not ended after {len(self.accesses):,} accesses to {self._element_count:,} elements"
            )
        if not keys.size:
            return
        indices = (keys & _ADDRESS_MASK) >> _OFFSET_BITS
        first, last = ctx.to_python(indices.min()), ctx.to_python(indices.max())
        if last >= len(self._allocations):
            raise ProgramFault(f"{ctx.op.name} accesses memory that belongs to no argument")
        for index in range(first, last + 1):
            selection, allocation = slice(None) if first == last else indices == index, self._allocations[index]
            if allocation.is_bounded:
                offsets = get_offsets(keys[selection], index)
                if (outside := keys[selection][(offsets < 0) | (offsets >= allocation.table.size)]).size:
                    element = self.format_key(ctx.to_python(outside[0]))
                    raise ProgramFault(f"{ctx.op.name} accesses {element}, of {allocation.table.size} elements")
            yield index, selection

    def get_stored_elements(self, allocation_index: int) -> tuple[Array, Array]:
        """Return the sorted keys of the elements written in the allocation, and their latest values."""
        stores = self._stores[allocation_index]
        if len(stores) > 1:
            keys, values = (self._xp.concatenate(parts)[::-1] for parts in zip(*stores))
            keys, latest = self._xp.unique(keys, return_index=True)
            stores[:] = [(keys, values[latest])]
        return stores[0]

    def load_elements(self, ctx: EvalContext, keys: Array, dtype: DType) -> Array:
        """Return the elements at `keys`, read as `dtype` by the instruction of `ctx`."""
        xp, result = self._xp, ctx.create_zeros(keys.size, dtype)
        for index, selection in self._record_access(ctx, keys, is_store=False):
            allocation, selected = self._allocations[index], keys[selection]
            values = allocation.table[get_offsets(selected, index) % allocation.table.size]
            stored_keys, stored_values = self.get_stored_elements(index)
            if stored_keys.size:
                positions = xp.minimum(xp.searchsorted(stored_keys, selected), stored_keys.size - 1)
                values = xp.where(stored_keys[positions] == selected, stored_values[positions], values)
            result[selection] = _reinterpret_elements(ctx, values, allocation.dtype, dtype)
        return result

    def store_elements(self, ctx: EvalContext, keys: Array, values: Array, dtype: DType) -> None:
        """Write `values` of `dtype` at `keys`. Among equal keys, the last wins."""
        for index, selection in self._record_access(ctx, keys, is_store=True):
            converted = _reinterpret_elements(ctx, values[selection], dtype, self._allocations[index].dtype)
            self._stores[index].append((keys[selection], converted))
