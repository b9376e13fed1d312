"""Assigns each value a buffer at an offset in one arena, and reuses the memory of dead values.

Operations still work on tensors here. Each reads its operands from their buffers just before it runs, and its result
is written to its own, so executing the snapshot shows whether an offset was reused too early.
"""

import bisect
from dataclasses import replace

from passlens.compiler.analysis.liveness import Liveness, count_result_bytes
from passlens.compiler.analysis.memory_effects import returns_buffer
from passlens.compiler.ir import VOID, MemRefType, Module, Op, Region
from passlens.compiler.ir.lineage import Rewrite
from passlens.compiler.ir.names import get_stem, sanitize_name
from passlens.compiler.ops import DEFINITIONS, is_pure
from passlens.compiler.passes.rewriting.matchers import is_static
from passlens.compiler.passes.rewriting.pattern_driver import Pass
from passlens.compiler.passes.rewriting.rewriter import PassContext

from .buffer_rewriting import CONTROL_FLOW, decline_if_multi_device

PEAK_BYTES = "passlens.peak_bytes"
ALIGNMENT = 128
_BUFFERIZED_IN_CONTROL_FLOW = ("fusion", "reduce", "cublas-gemm")
"""Only these kinds get a buffer inside control flow, where the copies to and from it run in every iteration."""
_TO_TENSOR_ATTRS = {"restrict": True, "writable": False}


class _Arena:
    def __init__(self) -> None:
        self.size = 0
        self._free_blocks: list[tuple[int, int]] = []
        self._allocations: dict[str, tuple[int, int]] = {}

    def allocate_block(self, name: str, size: int) -> int:
        """Allocate `size` bytes for value `name`, best-fit or else at the end of the arena, and return the offset."""
        size, blocks = -(-size // ALIGNMENT) * ALIGNMENT, self._free_blocks
        block = min((b for b in blocks if b[1] - b[0] >= size), key=lambda b: b[1] - b[0], default=None)
        if block is None and blocks and blocks[-1][1] == self.size:
            block = blocks[-1]
        start = block[0] if block else self.size
        if block:
            index = blocks.index(block)
            blocks[index : index + 1] = [(start + size, block[1])] if start + size < block[1] else []
        self.size, self._allocations[name] = max(self.size, start + size), (start, start + size)
        return start

    def free_block(self, name: str) -> None:
        """Free the block of value `name`, and coalesce it with adjacent free blocks."""
        (start, end), blocks = self._allocations.pop(name), self._free_blocks
        if start == end:
            return
        first = last = bisect.bisect(blocks, (start, end))
        if first and blocks[first - 1][1] == start:
            first, start = first - 1, blocks[first - 1][0]
        if last < len(blocks) and blocks[last][0] == end:
            last, end = last + 1, blocks[last][1]
        blocks[first:last] = [(start, end)]


class _Assigner:
    def __init__(self, context: PassContext) -> None:
        self._context, self._namer = context, context.namer
        self._cache: dict[Region, tuple[Region, int]] = {}

    def assign_function(self, name: str) -> tuple[Region, int]:
        return self._assign_cached(self._context.module.functions[name].body, is_nested=False)

    def _assign_cached(self, region: Region, is_nested: bool) -> tuple[Region, int]:
        """Return `region` with buffers assigned, and its peak size in bytes. Each region has its own arena."""
        if region not in self._cache:
            self._cache[region] = region, 0
            if not any(map(returns_buffer, region.by_name.values())):
                self._cache[region] = self._assign_region(region, is_nested)
        return self._cache[region]

    def _assign_region(self, region: Region, is_nested: bool) -> tuple[Region, int]:
        liveness, arena, nested_bytes = Liveness(region), _Arena(), 0
        buffers: dict[str, Op] = {}
        ops: list[Op] = []
        for op, expired in zip(region.ops, liveness.compute_last_uses(region.ops)):
            if op.kind in CONTROL_FLOW:
                nested = [self._assign_cached(inner, is_nested=True) for inner in op.regions]
                nested_bytes = max(nested_bytes, *(size for _, size in nested))
                regions = tuple(inner for inner, _ in nested)
                op = op if regions == op.regions else replace(op, regions=regions)
            elif "callee" in op.attrs:
                nested_bytes = max(nested_bytes, self.assign_function(op.attrs["callee"])[1])
            first, size = len(ops), liveness.sizes.get(op.name)
            offset = None if size is None else arena.allocate_block(op.name, size)
            if size and is_static(op) and is_pure(op) and (not is_nested or op.kind in _BUFFERIZED_IN_CONTROL_FLOW):
                buffers[op.name] = self._create_alloc(op, offset)
                ops.append(buffers[op.name])
            names = self._emit_reads(op.inputs, buffers, ops)
            ops.append(op.substitute_inputs(names) if names else op)
            if op.name in buffers:
                operands = op.name, buffers[op.name].name
                ops.append(
                    Op(self._namer.generate_name("write"), "bufferization.materialize_in_destination", VOID, operands)
                )
            if created := tuple(new.name for new in ops[first:] if new.name != op.name):
                self._context.lineage.rewrites.append(Rewrite("assign-buffer", op.name, op.name, created))
            for name in expired:
                arena.free_block(name)
        names = self._emit_reads(region.results, buffers, ops)
        results = tuple(names.get(name, name) for name in region.results)
        is_same = tuple(ops) == region.ops
        return region if is_same else replace(region, ops=tuple(ops), results=results), arena.size + nested_bytes

    def _create_alloc(self, op: Op, offset: int | None) -> Op:
        name = self._namer.generate_name(f"{sanitize_name(get_stem(op.name))}-buffer")
        attrs = DEFINITIONS["memref.alloc"].complete_attrs({"offset": offset})
        return Op(name, "memref.alloc", MemRefType(op.dtype, op.shape), (), attrs)

    def _emit_reads(self, values: tuple[str, ...], buffers: dict[str, Op], ops: list[Op]) -> dict[str, str]:
        names = {name: self._namer.generate_name("read") for name in dict.fromkeys(values) if name in buffers}
        kind = "bufferization.to_tensor"
        for name, new_name in names.items():
            buffer = buffers[name]
            ops.append(
                Op(new_name, kind, DEFINITIONS[kind].infer(buffer, buffer.type), (buffer.name,), _TO_TENSOR_ATTRS)
            )
        return names


def _run_pass(context: PassContext) -> Module:
    module, assigner = context.module, _Assigner(context)
    if module.dialect == "hlo" or any(key == PEAK_BYTES for key, _ in module.extra) or decline_if_multi_device(context):
        return module
    assigned = {name: assigner.assign_function(name) for name in module.functions}
    if all(assigned[name][0] is function.body for name, function in module.functions.items()):
        return module
    constants = sum(count_result_bytes(op) for op in module.iter_ops() if op.kind == "constant" and op.shape)
    peak = max((assigned[f.name][1] + sum(map(count_result_bytes, f.body.params)) for f in module.entries), default=0)
    functions = {name: replace(function, body=assigned[name][0]) for name, function in module.functions.items()}
    return replace(module, functions=functions, extra=(*module.extra, (PEAK_BYTES, f"{peak + constants} : i64")))


PASS = Pass("assign-buffers", "Assign a buffer to each value, and reuse the memory of dead values.", _run_pass)
