"""Triton's operations on shared memory: buffers and their views, asynchronous copies and dots, and barriers."""

from passlens.compiler.dialects.mlir.memory.memref import EFFECTFUL
from passlens.compiler.errors import ProgramFault
from passlens.compiler.ops import Array, Attr, Dialect, EvalContext, Trait, Value
from passlens.compiler.ops.combiners import pack_values

from .instances import append_axes, declare_ignored_attrs, define_ops, get_instances, get_word, group_operands
from .memory_ops import CACHE_ATTRS, load_block, load_tile, store_block
from .shared_memory import QueueName
from .tile_ops import DOT_ATTRS, ROUNDED, multiply_tiles
from .types import PointerDType, get_pointee

dialect = Dialect()

_PENDINGS = Attr("pendings", "int")
_ARRIVAL_COUNT, _PENDING_ARRIVALS, _PENDING_BYTES, _PHASE = range(4)
"""The fields of a barrier's state."""
UNMODELED_KINDS = (
    *("ttg.barrier", "ttg.local_barrier", "ttng.cluster_barrier", "ttng.fence_async_shared"),
    *("ttng.tensormap_fenceproxy_acquire", "ttng.inval_barrier", "tt.print", "tt.assert"),
)
"""These order the threads within one instance, which executes as a unit here, or only report to the host."""


@define_ops(dialect, *UNMODELED_KINDS, attrs=declare_ignored_attrs("bCluster relaxed hex isSigned"), traits=EFFECTFUL)
def _evaluate_unmodeled(ctx: EvalContext, *operands: Array) -> Value:
    return ()


def _create_token(ctx: EvalContext) -> Array:
    return ctx.xp.zeros((), "i4")


@define_ops(
    dialect,
    "ttg.local_alloc",
    attrs=[Attr("allocation.offset", "int", None), *declare_ignored_attrs("alignment")],
    traits=EFFECTFUL,
)
def _evaluate_local_alloc(ctx: EvalContext, values: Array | None = None) -> Array:
    instances = get_instances(ctx)
    rows, offset = instances.get_rows(), ctx.attrs["allocation.offset"]
    addresses = instances.shared.allocate_buffer(ctx, rows, ctx.shape, get_pointee(ctx.dtype), offset)
    if values is not None:
        instances.shared.write_elements(ctx, rows, addresses, values)
    return addresses


@define_ops(dialect, "ttg.local_dealloc", traits=EFFECTFUL)
def _evaluate_local_dealloc(ctx: EvalContext, addresses: Array) -> Value:
    instances = get_instances(ctx)
    rows = instances.get_rows()
    instances.shared.locate_elements(ctx, rows, addresses)[0].discard_values(rows)
    return ()


@define_ops(dialect, "ttg.local_load", traits=EFFECTFUL | Trait.MOVES)
def _evaluate_local_load(ctx: EvalContext, addresses: Array, token: Array | None = None) -> Array:
    instances = get_instances(ctx)
    return instances.shared.read_elements(ctx, instances.get_rows(), addresses)


@define_ops(dialect, "ttg.local_store", traits=EFFECTFUL)
def _evaluate_local_store(ctx: EvalContext, values: Array, addresses: Array) -> Value:
    instances = get_instances(ctx)
    instances.shared.write_elements(ctx, instances.get_rows(), addresses, values)
    return ()


@define_ops(dialect, "ttg.memdesc_index")
def _evaluate_memdesc_index(ctx: EvalContext, addresses: Array, index: Array) -> Array:
    size = addresses.shape[1]
    if ctx.to_python(get_instances(ctx).apply_mask((index < 0) | (index >= size)).any()):
        raise ProgramFault(f"the index of {ctx.op.name} is outside its {size} buffers")
    return addresses[ctx.xp.arange(len(addresses)), index % size].reshape(-1, *ctx.shape)


@define_ops(dialect, "ttg.memdesc_subslice")
def _evaluate_memdesc_subslice(ctx: EvalContext, addresses: Array) -> Array:
    starts = [int(get_word(ctx, axis)) for axis in range(len(ctx.shape))]
    view = addresses[:, *(slice(start, start + size) for start, size in zip(starts, ctx.shape))]
    if view.shape[1:] != ctx.shape:
        raise ProgramFault(f"{ctx.op.name} at {starts} does not fit into {list(addresses.shape[1:])}")
    return view


@define_ops(
    dialect,
    "ttg.async_copy_global_to_local",
    attrs=[*CACHE_ATTRS, *declare_ignored_attrs("contiguity")],
    traits=EFFECTFUL,
)
def _evaluate_async_copy(ctx: EvalContext, pointers: Array, addresses: Array, *optional: Array) -> Array:
    instances, groups = get_instances(ctx), group_operands(ctx, [pointers, addresses, *optional])
    (mask,), (other,) = groups.get("mask", [None]), groups.get("other", [None])
    values, rows = load_tile(ctx, pointers, get_pointee(ctx.get_operand(0).dtype), mask, other), instances.get_rows()
    instances.shared.write_elements(ctx, rows, addresses, values, instances.shared.queues["copy"].issued[rows] + 1)
    return _create_token(ctx)


def _issue_operation(ctx: EvalContext, queue: QueueName) -> None:
    instances = get_instances(ctx)
    instances.shared.queues[queue].issued[instances.get_rows()] += 1


def _wait_for_queue(ctx: EvalContext, queue: QueueName, max_pending: int) -> None:
    instances = get_instances(ctx)
    instances.shared.queues[queue].wait_until_pending(instances.get_rows(), max_pending)


@define_ops(dialect, "ttg.async_commit_group", traits=EFFECTFUL)
def _evaluate_commit_group(ctx: EvalContext, *tokens: Array) -> Array:
    _issue_operation(ctx, "copy")
    return _create_token(ctx)


@define_ops(dialect, "ttg.async_wait", attrs=[Attr("num", "int")], traits=EFFECTFUL)
def _evaluate_async_wait(ctx: EvalContext, *tokens: Array) -> Array:
    """As on the hardware, only `num` decides which groups complete."""
    _wait_for_queue(ctx, "copy", ctx.attrs["num"])
    return _create_token(ctx)


@define_ops(
    dialect, "ttng.warp_group_dot", attrs=[*DOT_ATTRS, Attr("isAsync", "bool", False)], traits=ROUNDED | Trait.EFFECTS
)
def _evaluate_warp_group_dot(
    ctx: EvalContext, lhs: Array, rhs: Array, accumulator: Array, uses_accumulator: Array | None = None
) -> Array:
    instances = get_instances(ctx)
    lhs, rhs = (
        instances.shared.read_elements(ctx, instances.get_rows(), x, "dot")
        if isinstance(ctx.get_operand(index).dtype, PointerDType)
        else x
        for index, x in enumerate((lhs, rhs))
    )
    _issue_operation(ctx, "dot")
    if not ctx.attrs["isAsync"]:
        _wait_for_queue(ctx, "dot", 0)
    if uses_accumulator is not None:
        accumulator = ctx.xp.where(append_axes(uses_accumulator, accumulator.ndim), accumulator, 0)
    return multiply_tiles(ctx, lhs, rhs) + accumulator


@define_ops(
    dialect, "ttng.warp_group_dot_wait", attrs=[_PENDINGS, *declare_ignored_attrs("warpGroupLocal")], traits=EFFECTFUL
)
def _evaluate_dot_wait(ctx: EvalContext, *operands: Array) -> Value:
    _wait_for_queue(ctx, "dot", ctx.attrs["pendings"])
    return pack_values(operands)


def _locate_barrier(ctx: EvalContext, rows: Array, addresses: Array) -> tuple[Array, tuple[Array, Array]]:
    """Return the states of all barriers in the buffer of `addresses`, and the index of this one in each of `rows`."""
    buffer, (_, offsets) = get_instances(ctx).shared.locate_elements(ctx, rows, addresses)
    if buffer.barriers is None:
        buffer.barriers = ctx.xp.zeros((*buffer.values.shape, 4), "i8")
    return buffer.barriers, (rows, offsets[:, 0])


def _signal_barrier(ctx: EvalContext, rows: Array, addresses: Array, arrival_count: int, byte_count: int) -> None:
    """Count arrivals, and add `byte_count` to the pending bytes. The phase ends when nothing is pending."""
    states, index = _locate_barrier(ctx, rows, addresses)
    state = states[index]
    if not ctx.to_python(state[:, _ARRIVAL_COUNT].all()):
        raise ProgramFault(f"{ctx.op.name} uses a barrier that is not initialized")
    state[:, _PENDING_ARRIVALS] -= arrival_count
    state[:, _PENDING_BYTES] += byte_count
    has_ended = (state[:, _PENDING_ARRIVALS] == 0) & (state[:, _PENDING_BYTES] == 0)
    state[:, _PHASE] ^= has_ended
    state[:, _PENDING_ARRIVALS] += has_ended * state[:, _ARRIVAL_COUNT]
    states[index] = state


@define_ops(dialect, "ttng.init_barrier", traits=EFFECTFUL)
def _evaluate_init_barrier(ctx: EvalContext, addresses: Array) -> Value:
    states, index = _locate_barrier(ctx, get_instances(ctx).get_rows(), addresses)
    arrival_count = int(get_word(ctx, 0))
    states[index] = ctx.xp.asarray([arrival_count, arrival_count, 0, 0])
    return ()


@define_ops(dialect, "ttng.barrier_expect", "ttng.arrive_barrier", traits=EFFECTFUL)
def _evaluate_arrival(ctx: EvalContext, addresses: Array, predicate: Array | None = None) -> Value:
    rows, count = get_instances(ctx).get_rows(predicate), int(get_word(ctx, 0))
    if rows.size:
        _signal_barrier(ctx, rows, addresses, *((1, count) if ctx.op.kind == "ttng.barrier_expect" else (count, 0)))
    return ()


def _get_barrier_addresses(ctx: EvalContext, rows: Array, addresses: Array) -> Array:
    return get_instances(ctx).broadcast_value(addresses.reshape(len(addresses), -1))[rows, 0]


@define_ops(dialect, "ttng.wait_barrier", traits=EFFECTFUL)
def _evaluate_wait_barrier(ctx: EvalContext, addresses: Array, phase: Array, *optional: Array) -> Value:
    instances, positional = get_instances(ctx), group_operands(ctx, [addresses, phase, *optional])[""]
    rows = instances.get_rows(*positional[2:3])
    if rows.size:
        states, index = _locate_barrier(ctx, rows, addresses)
        state = states[index]
        if ctx.to_python((state[:, _PHASE] == instances.broadcast_value(phase)[rows] & 1).any()):
            raise ProgramFault(f"{ctx.op.name} waits for a phase of its barrier that nothing completes")
        rows = rows[(state[:, _PENDING_BYTES] == 0) & (state[:, _PENDING_ARRIVALS] == state[:, _ARRIVAL_COUNT])]
        instances.shared.complete_barrier_copies(rows, _get_barrier_addresses(ctx, rows, addresses))
    return ()


@define_ops(dialect, "ttng.async_tma_copy_global_to_local", attrs=CACHE_ATTRS, traits=EFFECTFUL)
def _evaluate_tma_load(ctx: EvalContext, *operands: Array) -> Value:
    instances, groups = get_instances(ctx), group_operands(ctx, operands)
    descriptor, addresses, barrier, predicate = groups[""]
    rows, dtype = instances.get_rows(predicate), get_pointee(ctx.get_operand(-3).dtype)
    if rows.size:
        values = load_block(ctx, descriptor, groups["[0"], addresses.shape[1:], dtype, predicate)
        instances.shared.write_elements(ctx, rows, addresses, values, -_get_barrier_addresses(ctx, rows, barrier))
        _signal_barrier(ctx, rows, barrier, 0, -addresses[0].size * dtype.storage.itemsize)
    return ()


@define_ops(dialect, "ttng.async_tma_copy_local_to_global", "ttng.async_tma_reduce", traits=EFFECTFUL)
def _evaluate_tma_store(ctx: EvalContext, *operands: Array) -> Value:
    instances, groups = get_instances(ctx), group_operands(ctx, operands)
    descriptor, addresses = groups[""]
    values = instances.shared.read_elements(ctx, instances.get_rows(), addresses, "store")
    _issue_operation(ctx, "store")
    return store_block(ctx, descriptor, groups["[0"], values)


@define_ops(
    dialect, "ttng.async_tma_store_wait", attrs=[_PENDINGS, *declare_ignored_attrs("read_only")], traits=EFFECTFUL
)
def _evaluate_store_wait(ctx: EvalContext) -> Value:
    _wait_for_queue(ctx, "store", ctx.attrs["pendings"])
    return ()
