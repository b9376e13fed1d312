"""Replaces operations on tensors by operations on their buffers, for the passes after buffer assignment."""

import math
from collections.abc import Callable, Iterator, Sequence

from passlens.compiler.dialects.distributed.process_grid import get_declared_grid
from passlens.compiler.dialects.mlir.memory.memref import compute_row_major_strides
from passlens.compiler.dialects.mlir.view_shapes import INDEX_TYPE
from passlens.compiler.ir import VOID, Attrs, Literal, MemRefType, Module, Op, Region, Shape
from passlens.compiler.ir.dtypes import INDEX
from passlens.compiler.ir.lineage import Decline
from passlens.compiler.ops import DEFINITIONS
from passlens.compiler.passes.rewriting.matchers import is_a
from passlens.compiler.passes.rewriting.pattern_driver import rewrite_regions
from passlens.compiler.passes.rewriting.rewriter import PassContext, Rewriter

CONTROL_FLOW = ("while", "conditional", "stablehlo.if")
"""The operations whose regions get buffers of their own."""

_READ, _WRITE = "bufferization.to_tensor", "bufferization.materialize_in_destination"


def decline_if_multi_device(context: PassContext) -> bool:
    """Return whether `context.module` runs on several devices, which lowering does not support, and record that."""
    if get_declared_grid(context.module) == (1, 1):
        return False
    anchors = [name for function in context.module.entries for name in function.body.results[:1]]
    context.lineage.declines += [Decline("lower", name, "the module runs on several devices") for name in anchors]
    return True


class BufferRewriter:
    """Creates each view and constant once, before its first user, so operations must be replaced in program order."""

    def __init__(self, rewriter: Rewriter) -> None:
        self.rewriter = rewriter
        self._cache: dict[object, Op] = {}

    def iter_assigned(self) -> Iterator[tuple[Op, Op]]:
        """Yield (operation, buffer) for each operation whose only user writes it to an assigned buffer."""
        rewriter = self.rewriter
        for write in (op for op in rewriter.region.ops if op.kind == _WRITE):
            op, buffer = map(rewriter.find_op, write.operands)
            if op and buffer and buffer.attrs.get("offset") is not None and rewriter.count_users(op) == 1:
                yield op, buffer

    def _get_or_create(self, kind: str, *operands: Op, **attrs: object) -> Op:
        key = kind, *(x.name for x in operands), *attrs.values()
        if key not in self._cache:
            self._cache[key] = self.rewriter.create_op(kind, *operands, **attrs)  # type: ignore[arg-type]
        return self._cache[key]

    def get_index(self, value: int) -> Op:
        """Return the index constant `value`."""
        return self._get_or_create("arith.constant", type=INDEX_TYPE, value=Literal(value, INDEX))

    def get_view(self, buffer: Op, shape: Shape) -> Op:
        """Return `buffer` viewed in `shape`."""
        if buffer.shape == shape:
            return buffer
        type = MemRefType(buffer.dtype, shape)
        if buffer.shape and shape == (math.prod(shape),):
            return self._get_or_create(
                "memref.collapse_shape", buffer, type=type, groups=(tuple(range(len(buffer.shape))),)
            )
        layout = {"offsets": (0,), "sizes": shape, "strides": compute_row_major_strides(shape)}
        return self._get_or_create("memref.reinterpret_cast", buffer, type=type, **layout)

    def get_buffer(self, tensor: Op, shape: Shape) -> Op:
        """Return the buffer that holds `tensor`, viewed in `shape`."""
        rewriter = self.rewriter
        while is_a(tensor, "reshape") and rewriter.find_op(tensor.name):
            (tensor,) = rewriter.get_operands(tensor)
        if tensor.kind == _READ and rewriter.find_op(tensor.name):
            return self.get_view(rewriter[tensor.operands[0]], shape)
        type = MemRefType(tensor.dtype, tensor.shape)
        return self.get_view(self._get_or_create("bufferization.to_buffer", tensor, type=type, read_only=True), shape)

    def replace_op(
        self, op: Op, kind: str, operands: Sequence[Op], attrs: Attrs, regions: Sequence[Region] = ()
    ) -> None:
        """Replace `op` and its write by a `kind` operation on the buffers `operands`, keeping its name and lineage."""
        rewriter, reads = self.rewriter, []
        for x in rewriter.get_operands(op):
            while x.kind == "reshape":
                (x,) = rewriter.get_operands(x)
            reads.append(x)
        (write,) = rewriter.get_users(op)
        names, attrs = tuple(x.name for x in operands), DEFINITIONS[kind].complete_attrs(attrs)
        new = Op(op.name, kind, VOID, names, attrs, tuple(regions), (), op.location)
        rewriter.erase_op(write)
        rewriter.replace_op(op, rewriter.insert_op(new))
        for x in reads:
            if x.kind == _READ and rewriter.find_op(x.name) and not rewriter.count_users(x):
                rewriter.erase_op(x)


def replace_assigned(context: PassContext, rule: str, rewrite: Callable[[Op, Op, BufferRewriter], None]) -> Module:
    """Call `rewrite(op, buffer, buffers)` as `rule` on each operation with an assigned buffer. Return the module."""

    def rewrite_region(rewriter: Rewriter) -> None:
        buffers = BufferRewriter(rewriter)
        for op, buffer in buffers.iter_assigned():
            with rewriter.record_rewrite(rule, op):
                rewrite(op, buffer, buffers)

    return rewrite_regions(context, rewrite_region, lambda owner: owner.kind in CONTROL_FLOW)
