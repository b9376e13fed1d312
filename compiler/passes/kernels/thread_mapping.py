"""Maps a fusion to threads by strategy: a loop, a group of threads for each row, or a tile of columns."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from passlens.compiler.dialects.mlir.gpu.ops import MAX_BLOCK_THREADS, WORKGROUP, get_reduction_name
from passlens.compiler.dialects.mlir.simt_state import WARP_SIZE
from passlens.compiler.dialects.mlir.view_shapes import INDEX_TYPE
from passlens.compiler.ir import VOID, MemRefType, NameUniquer, Op, Region, ScalarType, TensorType
from passlens.compiler.ir.dtypes import S32
from passlens.compiler.ops import describe_unsupported
from passlens.compiler.passes.rewriting.matchers import is_static
from passlens.compiler.passes.rewriting.scalar_builder import NO_REGION, Builder

from . import scalar_lowering
from .elemental_emitter import ElementalEmitter
from .index_expressions import Index, sum_weighted
from .indexing_maps import Reduction, find_reductions
from .row_cache import MAX_CACHED_ELEMENTS, RowCache, find_reused_ops
from .scalar_lowering import UnsupportedKernelError

_LOOP_BLOCK_THREADS, _SHORT_ROW_BLOCK_THREADS, _COLUMN_BLOCK_THREADS = 256, 128, 256
MIN_VECTORIZED_ELEMENTS = 1 << 16
"""With at least this many elements, each thread accesses 16 bytes at a time."""
_ACCESS_BYTES, _MAX_LANES = 16, 8
_ROW_THREAD_BYTES = 64
"""The bytes of the largest array that one thread reads, provided that `_MIN_THREAD_COUNT` threads remain."""
_MIN_THREAD_COUNT = 1 << 16
_MIN_SHARED_ROWS, _MIN_ROW_THREADS = 128, 4
"""The row count from which short rows share a block, and the minimum threads per row for coalesced accesses."""
_MIN_COLUMN_STEPS = 4
_MIN_COLUMN_BLOCKS, _MIN_TILE_BYTES = 128, 32
"""A tile of columns is narrowed until the block count or the tile width in bytes reaches its minimum."""
_SHORT_COLUMN = 32
_MAX_BLOCKS = (1 << 31) - 1
Step = Callable[..., Sequence[Op] | None]


class Kernel(NamedTuple):
    body: Region
    """Its arguments are the flat buffers of the fusion's parameters, then that of its result."""
    blocks: int
    threads: tuple[int, int]
    shared: int
    strategy: str


def get_flat_type(type: TensorType) -> MemRefType:
    """Return the memref type that holds a tensor of `type` in one dimension, or in none for a scalar."""
    return MemRefType(type.dtype, (type.size,) if type.shape else ())


def emit_kernel(namer: NameUniquer, params: Sequence[Op], scope: Mapping[str, Op], root: Op) -> Kernel:
    """Return the kernel that computes `root`. `scope` has the fusion's instructions in order, including `params`."""
    for op in scope.values():
        if reason := describe_unsupported(op):
            raise UnsupportedKernelError(f"Passlens does not know {reason}")
        if not is_static(op) or not op.tensor.size:
            raise UnsupportedKernelError(f"it works on {op.type}, which is not a static, nonempty array")
        if not scalar_lowering.is_kernel_dtype(op.dtype):
            raise UnsupportedKernelError(f"kernels do not compute in {op.dtype.name}")
    try:
        return _KernelEmitter(namer, params, scope, root).emit_kernel()
    except RecursionError:
        raise UnsupportedKernelError("its chain of instructions is too long") from None


class _KernelEmitter:
    def __init__(self, namer: NameUniquer, params: Sequence[Op], scope: Mapping[str, Op], root: Op) -> None:
        self._builder = builder = Builder(namer)
        self._root, self._scope = root, scope
        stems = [f"{role}-{axis}" for role in ("block", "thread", "blocks", "threads") for axis in "xyz"]
        self._ids = [builder.create_param(stem, INDEX_TYPE) for stem in stems]
        self._block, self._x, self._y = self._ids[0], self._ids[3], self._ids[4]
        self._inputs = {param.name: builder.create_param("input", get_flat_type(param.tensor)) for param in params}
        self._output = builder.create_param("output", get_flat_type(root.tensor))
        self._shared: list[Op] = []
        self._elements = ElementalEmitter(scope, self._inputs)
        arrays = [op.tensor for op in (*params, root)]
        self._largest_size = max(type.size for type in arrays)
        self._element_bytes = min(type.dtype.storage.itemsize for type in arrays if type.size == self._largest_size)

    def emit_kernel(self) -> Kernel:
        size = self._root.tensor.size
        parallel = [r for r in find_reductions([*self._scope.values()], self._scope) if r.kind and r.length > 1]
        last = parallel[-1] if parallel else None
        if last and last.inner_size == 1 and size in (last.output_count, last.output_count * last.length):
            compatible = [
                r for r in parallel if (r.inner_size, r.output_count, r.length) == (1, last.output_count, last.length)
            ]
            strategy, (blocks, threads) = "rows", self._emit_row_kernel(compatible)
        elif last and last.output_count == size and last.length > _SHORT_COLUMN:
            strategy, (blocks, threads) = "columns", self._emit_column_kernel(last)
        else:
            strategy, (blocks, threads) = "loop", self._emit_loop_kernel(is_elementwise=not last)
        if blocks > _MAX_BLOCKS:
            raise UnsupportedKernelError(f"it would need {blocks:,} blocks")
        params = [*self._ids, *self._shared, *self._inputs.values(), self._output]
        return Kernel(
            self._builder.build_region(params, (), "gpu.terminator"), blocks, threads, len(self._shared), strategy
        )

    def _choose_vector_width(self, run: int) -> int:
        """Return how many adjacent elements a thread accesses at once, in contiguous runs of `run` elements."""
        if self._largest_size < MIN_VECTORIZED_ELEMENTS:
            return 1
        return math.gcd(run, _ACCESS_BYTES // self._element_bytes, _MAX_LANES)

    def _count_steps(self, size: int, lanes: int, thread_bytes: int) -> int:
        """Return how many accesses of `lanes` elements each thread makes to an array of `size` elements."""
        elements = min(thread_bytes // self._element_bytes, size // _MIN_THREAD_COUNT, MAX_CACHED_ELEMENTS)
        return 1 << (max(1, elements // lanes).bit_length() - 1)

    def _emit_guarded(
        self, builder: Builder, offset: Op, width: int, count: int, body: Callable[[Builder, Index], None]
    ) -> None:
        """Run `body` on item `block * width + offset` of `count`, where there is such an item."""
        item = offset if count <= width else builder.emit_add(builder.emit_scaled(self._block, width), offset)
        index = self._elements.bind_variable(item, count)
        if count % width == 0:
            body(builder, index)
        else:
            exists = builder.emit_op("arith.cmpi", item, builder.emit_constant(count), predicate="slt", stem="inside")
            builder.emit_if(exists, lambda builder: body(builder, index))

    def _emit_strided_loop(
        self, builder: Builder, thread: Op, threads: int, count: int, state: Sequence[Op], body: Step
    ) -> Sequence[Op]:
        """Run `body(builder, step, index, *state)` on `count` items, `threads` in each step.

        A partial last step is peeled, since a bounds check in the loop would serialize its loads.
        """
        full_steps, remainder = divmod(count, threads)

        def run_step(builder: Builder, step: Op, *state: Op) -> Sequence[Op]:
            item = thread if count <= threads else builder.emit_add(builder.emit_scaled(step, threads), thread)
            return body(builder, step, self._elements.bind_variable(item, count), *state) or ()

        state = builder.emit_repeat(full_steps, state, run_step) if full_steps else state
        if not remainder:
            return state
        exists = builder.emit_op("arith.cmpi", thread, builder.emit_constant(remainder), predicate="slt", stem="inside")
        last_step = builder.emit_constant(full_steps)
        return builder.emit_if(exists, lambda b: run_step(b, last_step, *state), (lambda b: state) if state else None)

    def _emit_store(self, builder: Builder, index: Index) -> None:
        self._elements.emit_store(builder, self._elements.emit_element(builder, self._root, index), self._output, index)

    def _emit_loop_kernel(self, is_elementwise: bool) -> tuple[int, tuple[int, int]]:
        """Each thread writes one vector of lanes, and the first threads also write the elements after the last one."""
        builder, size = self._builder, self._root.tensor.size
        lanes = self._choose_vector_width(_MAX_LANES) if is_elementwise and size >= _MAX_LANES else 1
        groups, remainder = divmod(size, lanes)
        threads = min(groups, _LOOP_BLOCK_THREADS)

        def store_group(builder: Builder, group: Index) -> None:
            def store_lane(builder: Builder, lane: Op) -> None:
                self._emit_store(
                    builder, sum_weighted([(group, lanes), (self._elements.bind_variable(lane, lanes), 1)])
                )

            builder.emit_repeat(lanes, (), store_lane, "lane")

        def store_remainder(builder: Builder, step: Op, index: Index) -> None:
            self._emit_store(builder, sum_weighted([(index, 1)], groups * lanes))

        self._emit_guarded(builder, self._x, threads, groups, store_group)
        if remainder:
            builder.emit_if(
                _emit_is_first(builder, self._block),
                lambda builder: self._emit_strided_loop(builder, self._x, threads, remainder, (), store_remainder),
            )
        return -(-groups // threads), (threads, 1)

    def _emit_row_kernel(self, reductions: Sequence[Reduction]) -> tuple[int, tuple[int, int]]:
        """Map a long row to one block. Short rows share a block, with a power-of-two group of lanes each."""
        builder, rows, length = self._builder, reductions[0].output_count, reductions[0].length
        lanes = self._choose_vector_width(length)
        groups = length // lanes
        steps = self._count_steps(rows * length, lanes, _ROW_THREAD_BYTES)
        threads = -(-groups // steps)
        if threads > WARP_SIZE or rows < _MIN_SHARED_ROWS:
            threads = min(groups, -(-threads // WARP_SIZE) * WARP_SIZE, MAX_BLOCK_THREADS)

            def reduce_block(total: Op, kind: str) -> Op:
                name = get_reduction_name(scalar_lowering.get_arith_name(kind, total.dtype))
                return builder.emit_op("gpu.all_reduce", total, regions=[NO_REGION], op=name, uniform=True)

            self._emit_row(reductions, self._elements.bind_variable(self._block, rows), threads, lanes, reduce_block)
            return rows, (threads, 1)
        threads = 1 << (max(threads, min(groups, _MIN_ROW_THREADS)) - 1).bit_length()
        height = _SHORT_ROW_BLOCK_THREADS // threads
        row, exists = builder.emit_add(builder.emit_scaled(self._block, height), self._y), None
        if rows % height:
            # Threads past the last row repeat it without storing, since a shuffle needs the whole warp.
            exists = builder.emit_op("arith.cmpi", row, builder.emit_constant(rows), predicate="slt", stem="inside")
            row = builder.emit_op("arith.minsi", row, builder.emit_constant(rows - 1), stem="row")
        reduce_lanes = functools.partial(_reduce_lanes, builder, threads)
        self._emit_row(reductions, self._elements.bind_variable(row, rows), threads, lanes, reduce_lanes, exists)
        return -(-rows // height), (threads, height)

    def _emit_row(
        self,
        reductions: Sequence[Reduction],
        row: Index,
        threads: int,
        lanes: int,
        reduce_threads: Callable[[Op, str], Op],
        exists: Op | None = None,
    ) -> None:
        """Emit one sweep per reduction, combined across threads by `reduce_threads`, and one sweep for the output."""
        builder, elements, length = self._builder, self._elements, reductions[0].length
        has_output_sweep = self._root.tensor.size > reductions[0].output_count
        steps = -(-length // (lanes * threads))
        roots = [reduction.input for reduction in reductions] + [self._root] * has_output_sweep
        reused = find_reused_ops(self._scope, roots, reductions[0].input.tensor.size)
        cache = RowCache(builder, reused, (steps, lanes))

        def emit_sweep(builder: Builder, number: int, state: Sequence[Op], body: Step) -> Sequence[Op]:
            def visit_lane(step: Op, group: Index, builder: Builder, lane: Op, *state: Op) -> Sequence[Op] | None:
                column = sum_weighted([(group, lanes), (elements.bind_variable(lane, lanes), 1)])
                index = sum_weighted([(row, length), (column, 1)])
                cache.load_elements(builder, number, index, (step, lane))
                results = body(builder, column, *state)
                cache.store_elements(builder, number, index, (step, lane))
                return results

            def visit_group(builder: Builder, step: Op, group: Index, *state: Op) -> Sequence[Op]:
                return builder.emit_repeat(lanes, state, functools.partial(visit_lane, step, group), "lane")

            return self._emit_strided_loop(builder, self._x, threads, length // lanes, state, visit_group)

        for number, reduction in enumerate(reductions):

            def accumulate_element(
                builder: Builder, column: Index, total: Op, reduction: Reduction = reduction
            ) -> list[Op]:
                return [elements.emit_accumulation(builder, reduction, total, reduction.map_input_index(row, column))]

            (total,) = emit_sweep(builder, number, [elements.emit_identity(builder, reduction)], accumulate_element)
            total = reduce_threads(total, reduction.kind or "") if threads > 1 else total
            builder.cache[reduction.op.name, row] = elements.emit_final_value(builder, reduction, total)

        def store_output(builder: Builder) -> None:
            if has_output_sweep:
                emit_sweep(
                    builder,
                    len(reductions),
                    (),
                    lambda b, column: self._emit_store(b, sum_weighted([(row, length), (column, 1)])),
                )
            else:
                builder.emit_if(_emit_is_first(builder, self._x), lambda builder: self._emit_store(builder, row))

        if exists:
            builder.emit_if(exists, store_output)
        else:
            store_output(builder)

    def _emit_column_kernel(self, reduction: Reduction) -> tuple[int, tuple[int, int]]:
        """Map adjacent columns to threads along x and rows along y, and combine partial results in shared memory."""
        builder, elements, lanes = self._builder, self._elements, self._choose_vector_width(reduction.inner_size)
        groups, width = reduction.output_count // lanes, WARP_SIZE
        while groups < _MIN_COLUMN_BLOCKS * width and width * lanes * self._element_bytes > _MIN_TILE_BYTES:
            width //= 2
        width = min(width, reduction.inner_size // lanes)
        height = min(_COLUMN_BLOCK_THREADS // width, reduction.length // _MIN_COLUMN_STEPS)
        neutral, x, y = elements.emit_identity(builder, reduction), self._x, self._y
        tile = builder.create_param("tile", MemRefType(neutral.dtype, (height, width * lanes), WORKGROUP))
        self._shared.append(tile)

        def accumulate_columns(builder: Builder, group: Index) -> None:
            totals = builder.emit_op("memref.alloca", type=MemRefType(neutral.dtype, (lanes,)), stem="totals")

            def accumulate_element(row: Index, builder: Builder, lane: Op) -> None:
                column = sum_weighted([(group, lanes), (elements.bind_variable(lane, lanes), 1)])
                total = builder.emit_op("memref.load", totals, lane, stem="total")
                total = elements.emit_accumulation(builder, reduction, total, reduction.map_input_index(column, row))
                builder.emit_store(total, totals, lane)

            def add_row(builder: Builder, step: Op, row: Index) -> None:
                builder.emit_repeat(lanes, (), lambda builder, lane: accumulate_element(row, builder, lane), "lane")

            def store_partial(builder: Builder, lane: Op) -> None:
                total = builder.emit_op("memref.load", totals, lane)
                builder.emit_store(total, tile, y, builder.emit_add(builder.emit_scaled(x, lanes), lane))

            builder.emit_repeat(lanes, (), lambda builder, lane: builder.emit_store(neutral, totals, lane), "lane")
            self._emit_strided_loop(builder, y, height, reduction.length, (), add_row)
            builder.emit_repeat(lanes, (), store_partial, "lane")

        def fold_tile_column(builder: Builder, step: Op, index: Index) -> None:
            offset = elements.emit_index(builder, index)

            def accumulate_element(builder: Builder, row: Op, total: Op) -> list[Op]:
                partial = builder.emit_op("memref.load", tile, row, offset)
                return [scalar_lowering.emit_arith(builder, reduction.kind or "", total, partial, stem="total")]

            def store_total(builder: Builder, column: Index) -> None:
                (total,) = builder.emit_repeat(height, [neutral], accumulate_element)
                builder.cache[reduction.op.name, column] = elements.emit_final_value(builder, reduction, total)
                self._emit_store(builder, column)

            self._emit_guarded(builder, offset, width * lanes, reduction.output_count, store_total)

        self._emit_guarded(builder, x, width, groups, accumulate_columns)
        builder.emit_op("gpu.barrier", type=VOID)
        thread = builder.emit_add(builder.emit_scaled(y, width), x)
        self._emit_strided_loop(builder, thread, width * height, width * lanes, (), fold_tile_column)
        return -(-groups // width), (width, height)


def _reduce_lanes(builder: Builder, lane_count: int, total: Op, kind: str) -> Op:
    """Combine `total` over each aligned group of `lane_count` lanes with a butterfly, so that all get the result."""
    for level in range(lane_count.bit_length() - 1):
        offset, width = (builder.emit_constant(value, ScalarType(S32)) for value in (1 << level, WARP_SIZE))
        other, _ = builder.unpack_results(builder.emit_op("gpu.shuffle", total, offset, width, mode="xor"))
        total = scalar_lowering.emit_arith(builder, kind, total, other, stem="total")
    return total


def _emit_is_first(builder: Builder, thread: Op) -> Op:
    return builder.emit_op("arith.cmpi", thread, builder.emit_constant(0), predicate="eq", stem="is-first")
