"""Turns `gpu.all_reduce` into warp shuffles and shared memory.

Each warp reduces into its first lane, which writes one slot of shared memory. After a barrier, every thread reduces
the slots. Lanes are combined in order and inactive ones are skipped, so no identity value is needed.
A block of one warp needs only the shuffles.
"""

import math
from dataclasses import replace

from passlens.compiler.dialects.mlir.gpu.ops import (
    LAUNCH_SIZE_COUNT,
    MAX_BLOCK_THREADS,
    WORKGROUP,
    KernelParams,
    get_constant_sizes,
    get_named_combiner,
)
from passlens.compiler.dialects.mlir.simt_state import WARP_SIZE
from passlens.compiler.ir import VOID, MemRefType, Module, Op, Region, ScalarType
from passlens.compiler.ir.dtypes import S32
from passlens.compiler.ops import describe_unsupported
from passlens.compiler.passes.rewriting.pattern_driver import Pass, rewrite_regions
from passlens.compiler.passes.rewriting.rewriter import PassContext, Rewriter
from passlens.compiler.passes.rewriting.scalar_builder import Builder

_I32 = ScalarType(S32)
Block = tuple[int, ...]
"""The sizes of a block; empty where they are not constants."""


def _emit_combiner(builder: Builder, reduce: Op, a: Op, b: Op) -> Op:
    if kind := get_named_combiner(reduce):
        return builder.emit_op(kind, a, b, stem="total")
    region = reduce.regions[0]
    names = {param.name: value.name for param, value in zip(region.params, (a, b))}
    for op in region.ops:
        builder.append_op(builder.namer.clone_op(op, names))
    return Op(names[region.results[0]], "", reduce.type)


def _reduce_warp(builder: Builder, reduce: Op, value: Op, lanes: Op, max_lanes: int, is_full: bool) -> Op:
    """Reduce `value` into the warp's first lane, which reads no inactive lane if `lanes` is a power of two."""
    for level in range((max_lanes - 1).bit_length()):
        shuffle = builder.emit_op("gpu.shuffle", value, builder.emit_constant(1 << level, _I32), lanes, mode="down")
        other, exists = builder.unpack_results(shuffle)
        merged = _emit_combiner(builder, reduce, value, other)
        value = merged if is_full else builder.emit_op("arith.select", exists, merged, value, stem="total")
    return value


def _all_reduce_single_warp(builder: Builder, reduce: Op, value: Op, count: int) -> Op:
    lanes = builder.emit_constant(count, _I32)
    total = _reduce_warp(builder, reduce, value, lanes, count, count.bit_count() == 1)
    return builder.unpack_results(
        builder.emit_op("gpu.shuffle", total, builder.emit_constant(0, _I32), lanes, mode="idx")
    )[0]


def _all_reduce_across_warps(
    builder: Builder, reduce: Op, value: Op, params: KernelParams, block: Block, slots: Op
) -> Op:
    (x, y, z), emit, warp_size = params.thread_id, builder.emit_op, builder.emit_constant(WARP_SIZE)
    width, height, depth = map(builder.emit_constant, block) if block else params.block_size
    thread = x
    if not block or math.prod(block) > block[0]:
        row = builder.emit_add(emit("arith.muli", z, height), y)
        thread = emit("arith.addi", emit("arith.muli", row, width), x, stem="thread")
    lane = emit("arith.remsi", thread, warp_size, stem="lane")
    is_full = bool(block) and math.prod(block) % WARP_SIZE == 0
    if block:
        count, warps = builder.emit_constant(math.prod(block)), builder.emit_constant(_count_warps(block))
    else:
        count = emit("arith.muli", emit("arith.muli", width, height), depth, stem="threads")
        warps = emit("arith.ceildivui", count, warp_size, stem="warps")
    if is_full:
        lanes = builder.emit_constant(WARP_SIZE, _I32)
    else:
        remaining = emit("arith.subi", count, emit("arith.subi", thread, lane))
        lanes = emit("arith.index_cast", emit("arith.minsi", remaining, warp_size), type=_I32, stem="lanes")
    value = _reduce_warp(builder, reduce, value, lanes, WARP_SIZE, is_full)

    def store_partial(builder: Builder) -> None:
        builder.emit_store(value, slots, builder.emit_op("arith.divsi", thread, warp_size, stem="warp"))

    def accumulate_partial(builder: Builder, warp: Op, total: Op) -> list[Op]:
        return [_emit_combiner(builder, reduce, total, builder.emit_op("memref.load", slots, warp))]

    builder.emit_if(emit("arith.cmpi", lane, builder.emit_constant(0), predicate="eq", stem="is-first"), store_partial)
    emit("gpu.barrier", type=VOID)
    first = emit("memref.load", slots, builder.emit_constant(0))
    return builder.emit_for(builder.emit_constant(1), warps, [first], accumulate_partial, "warp")[0]


def _count_warps(block: Block) -> int:
    return -(-(math.prod(block) if block else MAX_BLOCK_THREADS) // WARP_SIZE)


class _KernelLowering:
    def __init__(self, launch: Op, block: Block, context: PassContext) -> None:
        self._context, self._params, self._block = context, KernelParams.from_launch(launch), block
        self.slots: list[Op] = []

    def lower_region(self, region: Region, outer: Rewriter | None = None) -> Region:
        rewriter = Rewriter(region, self._context, outer=outer)
        for op in region.ops:
            op = rewriter[op.name]
            if op.kind == "gpu.all_reduce":
                with rewriter.record_rewrite("all-reduce-to-shuffles", op):
                    self._lower_all_reduce(op, rewriter, is_top_level=outer is None)
            elif (regions := tuple(self.lower_region(nested, rewriter) for nested in op.regions)) != op.regions:
                rewriter.update_op(replace(op, regions=regions))
        return rewriter.build_region()

    def _lower_all_reduce(self, reduce: Op, rewriter: Rewriter, is_top_level: bool) -> None:
        if not is_top_level and not reduce.attrs["uniform"]:
            rewriter.decline_match("it is inside control flow and not marked uniform, so a barrier could hang")
        elif reduce.regions[0].captures or describe_unsupported(reduce):
            rewriter.decline_match("its combiner reads values from outside, or it has an unknown attribute")
        else:
            builder = Builder(self._context.namer)
            builder.location = reduce.location
            value = rewriter[reduce.operands[0]]
            if _count_warps(self._block) == 1:
                total = _all_reduce_single_warp(builder, reduce, value, math.prod(self._block))
            else:
                self.slots.append(
                    builder.create_param("slots", MemRefType(reduce.dtype, (_count_warps(self._block),), WORKGROUP))
                )
                total = _all_reduce_across_warps(builder, reduce, value, self._params, self._block, self.slots[-1])
                if not is_top_level:
                    # A loop around this would otherwise overwrite slots that slower warps have yet to read.
                    builder.emit_op("gpu.barrier", type=VOID)
            for op in builder.ops:
                rewriter.insert_op(op)
            rewriter.replace_op(reduce, total)


def _run_pass(context: PassContext) -> Module:
    cache: dict[tuple[Region, Block], tuple[Region, int]] = {}

    def lower_launches(rewriter: Rewriter) -> None:
        for launch in (rewriter[op.name] for op in rewriter.region.ops if op.kind == "gpu.launch"):
            (region,), shared = launch.regions, launch.attrs["shared"]
            block = get_constant_sizes([rewriter[name] for name in launch.operands[3:LAUNCH_SIZE_COUNT]])
            block = block if 0 < math.prod(block) <= MAX_BLOCK_THREADS else ()
            if (region, block) not in cache:
                kernel = _KernelLowering(launch, block, context)
                body, split = kernel.lower_region(region), 12 + shared
                params = (*body.params[:split], *kernel.slots, *body.params[split:])
                cache[region, block] = replace(body, params=params) if kernel.slots else body, len(kernel.slots)
            body, added = cache[region, block]
            if body is not region:
                with rewriter.record_rewrite("all-reduce-to-shuffles", launch):
                    lowered = replace(launch, regions=(body,), attrs={**launch.attrs, "shared": shared + added})
                    rewriter.update_op(lowered)
                    rewriter.replace_op(launch, lowered)

    return rewrite_regions(context, lower_launches, lambda owner: owner.kind != "gpu.launch")


PASS = Pass("all-reduce-to-shuffles", "Turn gpu.all_reduce into warp shuffles and shared memory.", _run_pass)
