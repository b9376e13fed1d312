"""A GPU call that is bound to its buffers, and the allocation and conversion of those buffers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from passlens.compiler.errors import PasslensError
from passlens.compiler.ir import DType
from passlens.compiler.ir.dtypes import BF16
from passlens.compiler.ops.eval_context import Array, Device, Value
from passlens.compiler.ops.numerics import from_bits, to_bits

ALIGNMENT = 256
"""The pointer alignment that cuBLASLt assumes, which also satisfies cuDNN and 16-byte accesses."""


class DeviceFault(PasslensError):
    """The GPU failed, and this process cannot use it again."""


@dataclass
class BoundCall:
    runs_on: str
    launches: Sequence[Callable[[], None]]
    """One asynchronous launch function for each algorithm that the library offers, in heuristic order."""
    finish: Callable[[], Value]
    """Returns the instruction's value, and updates the buffers that it writes."""
    selected_index: int = 0


class DeviceMemory:
    """Converts between evaluator arrays (any strides, 16-bit floats as f32) and dense arrays of the declared type."""

    def __init__(self, device: Device) -> None:
        self.device, self.xp = device, device.xp

    def get_address(self, array: Array) -> int:
        """Return the device pointer of `array`."""
        return int(array.data.ptr)

    def allocate_array(self, shape: Sequence[int], dtype: Any) -> Array:
        """Return an uninitialized array of `shape` and NumPy `dtype`. CuPy's pool aligns it to 512 bytes."""
        return self.xp.empty(shape, dtype)

    def allocate_result(self, shape: Sequence[int], dtype: DType) -> Array:
        """Return an uninitialized array of `shape` in the storage type of `dtype`."""
        return self.allocate_array(shape, "u2" if dtype is BF16 else dtype.storage)

    def to_storage(self, x: Array, dtype: DType) -> Array:
        """Return `x` as a dense, aligned array in the storage type of `dtype`, copying only if necessary."""
        if dtype.storage == x.dtype and x.flags.c_contiguous and self.get_address(x) % ALIGNMENT == 0:
            return x
        copy = self.allocate_result(x.shape, dtype)
        copy[...] = to_bits(self.device, x, dtype) if dtype is BF16 else x
        return copy

    def to_compute_dtype(self, x: Array, dtype: DType) -> Array:
        """Return `x`, which has the storage type of `dtype`, in the compute dtype."""
        return self.xp.asarray(from_bits(self.device, x, dtype) if dtype is BF16 else x, dtype.compute_dtype)
