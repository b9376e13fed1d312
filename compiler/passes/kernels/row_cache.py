"""Keeps the elements of a row in registers, from the sweep that computes them to the later sweeps that read them."""

import math
from collections.abc import Mapping, Sequence

from passlens.compiler.ir import MemRefType, Op
from passlens.compiler.ops import Trait, has_trait
from passlens.compiler.passes.rewriting.scalar_builder import Builder

from .index_expressions import Index

MAX_CACHED_ELEMENTS, _MAX_CACHED_BYTES = 32, 128
"""A thread's limits for one array, and for all arrays that one sweep reads. Larger caches would spill."""


def find_reused_ops(scope: Mapping[str, Op], roots: Sequence[Op], size: int) -> list[list[Op]]:
    """Return, for each of `roots`, its nearest inputs of `size` elements that an earlier root also depends on."""
    computed: set[str] = set()
    reused: list[list[Op]] = []
    for root in roots:
        reached = [root]
        for op in reached:
            if op.name not in computed and (has_trait(op, Trait.ELEMENTWISE) or op.kind == "reshape"):
                reached += [scope[name] for name in dict.fromkeys(op.operands) if scope[name] not in reached]
        reached = [op for op in reached if op.tensor.size == size and op.kind not in ("broadcast", "constant", "iota")]
        reused.append([op for op in reached if op.name in computed])
        computed.update(op.name for op in reached)
    return reused


class RowCache:
    """One private array of `shape`, indexed by step and lane, for each instruction that several sweeps read."""

    def __init__(self, builder: Builder, reused: Sequence[Sequence[Op]], shape: tuple[int, int]) -> None:
        element_count = math.prod(shape)
        byte_count = element_count * max(sum(op.dtype.storage.itemsize for op in ops) for ops in reused)
        fits = element_count <= MAX_CACHED_ELEMENTS and byte_count <= _MAX_CACHED_BYTES
        self._reused = reused if fits else [()] * len(reused)
        self._arrays = {
            op.name: builder.emit_op("memref.alloca", type=MemRefType(op.dtype, shape), stem="cached")
            for op in dict.fromkeys(op for ops in self._reused for op in ops)
        }
        self._first_sweep: dict[str, int] = {}

    def load_elements(self, builder: Builder, sweep: int, index: Index, slot: Sequence[Op]) -> None:
        """Load from `slot` the elements that sweep number `sweep` reads at `index`, into the cache of `builder`."""
        for op in self._reused[sweep]:
            if self._first_sweep.get(op.name, sweep) < sweep:
                builder.cache[op.name, index] = builder.emit_op(
                    "memref.load", self._arrays[op.name], *slot, stem="load"
                )

    def store_elements(self, builder: Builder, sweep: int, index: Index, slot: Sequence[Op]) -> None:
        """Cache, at `slot`, the elements at `index` that sweep number `sweep` is the first to compute."""
        for name, array in self._arrays.items():
            value = builder.lookup_cached((name, index))
            if value and self._first_sweep.setdefault(name, sweep) == sweep:
                builder.emit_store(value, array, *slot)
