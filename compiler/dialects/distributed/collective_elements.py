"""Element rules of the collectives: each is a map of the index, which includes the device, or a sum over a group."""

import math

import numpy as np

from passlens.compiler.errors import ProgramFault
from passlens.compiler.ops.combiners import Combiner, get_combiner_kind
from passlens.compiler.ops.eval_context import Array, EvalContext
from passlens.compiler.ops.indexing import (
    ElementContext,
    ElementIndex,
    broadcast_terms,
    choose_elements,
    delinearize_coordinates,
    read_per_device,
)

from .device_axis import get_requested_device
from .device_groups import DeviceGroups, get_device_groups, get_permute_sources
from .process_grid import get_declared_grid


def _get_groups(ctx: ElementContext, is_optional: bool = False) -> tuple[DeviceGroups, Array]:
    """Return the groups of the collective, and the requested devices. The edges of groups are sampled."""
    groups, device = get_device_groups(ctx.op, get_declared_grid(ctx.evaluator.module)), get_requested_device(ctx)
    if not (is_optional or groups.sizes.all()):
        raise ProgramFault(f"process {groups.sizes.argmin()} is in no group of {ctx.op.name}")
    ctx.note_branch(np.asarray(groups.members[device, 0]))
    return groups, device


def _require_group_size(ctx: ElementContext, groups: DeviceGroups, whole_size: int, chunk_size: int) -> None:
    if (groups.sizes * chunk_size != whole_size).any():
        raise ProgramFault(f"the group size of {ctx.op.name} does not match its result type {ctx.op.type}")


def _get_result_size(ctx: ElementContext, axis: int) -> int:
    size: int = getattr(ctx.op.type, "elements", [ctx.op.type])[ctx.part].shape[axis]
    return size


def _read_source(ctx: ElementContext, position: int, coordinates: list[Array], source: Array) -> Array:
    return ctx.read_operand(position, ElementIndex(map(np.asarray, coordinates), np.asarray(source)))


def _read_or_zero(ctx: ElementContext, source: Array) -> Array:
    """Return the requested elements on the devices `source`, and zero where that is -1."""
    elements = _read_source(ctx, ctx.part, list(ctx.index.coordinates), np.maximum(source, 0))
    return np.where(source < 0, np.zeros((), elements.dtype), elements)


def _reduce_group(ctx: ElementContext, groups: DeviceGroups, index: ElementIndex) -> Array:
    """Return the combination of the operand's elements at `index` over the group of each of its devices."""
    terms = ctx.select_terms([int(groups.sizes[index.device].max())], index)
    members = groups.members[index.device, terms.coordinates[0]]
    elements = broadcast_terms(ctx.read_operand(ctx.part, index.with_device(members)), terms, index)
    is_sum = not ctx.op.regions or get_combiner_kind(ctx.op.regions[0]) == "add"
    if terms.weights is not None and is_sum:
        elements = elements * terms.weights.astype(elements.dtype)
    if not ctx.op.regions:
        return elements.sum(0, elements.dtype)
    combiner = Combiner(EvalContext(ctx.op, ctx.op.attrs, np, ctx.evaluator, {}, {}), ctx.op.regions[0])
    (elements,) = combiner.promote_arrays([elements])
    while len(elements) > 1:
        half = len(elements) // 2
        elements = np.concatenate([*combiner([elements[:half]], [elements[half : 2 * half]]), elements[2 * half :]])
    return elements[0, ...]


def evaluate_all_reduce_elements(ctx: ElementContext) -> Array:
    """Return the requested elements of an all-reduce, whose groups may differ in size."""
    groups, device = _get_groups(ctx)
    if groups.sizes.min() < groups.sizes.max():
        return read_per_device(ctx.index, lambda index: np.broadcast_to(_reduce_group(ctx, groups, index), index.shape))
    return _reduce_group(ctx, groups, ctx.index.with_device(device))


def evaluate_reduce_scatter_elements(ctx: ElementContext) -> Array:
    """Return the requested elements of a reduce-scatter."""
    (groups, device), axis, coordinates = _get_groups(ctx), ctx.op.attrs["dimension"], list(ctx.index.coordinates)
    size = _get_result_size(ctx, axis)
    _require_group_size(ctx, groups, ctx.operands[ctx.part].shape[axis], size)
    coordinates[axis] = np.asarray(coordinates[axis] + groups.ranks[device] * size)
    return _reduce_group(ctx, groups, ElementIndex(coordinates, device))


def evaluate_all_gather_elements(ctx: ElementContext) -> Array:
    """Return the requested elements of an all-gather."""
    (groups, device), axis, coordinates = _get_groups(ctx), ctx.op.attrs["dimension"], list(ctx.index.coordinates)
    size = ctx.operands[ctx.part].shape[axis]
    _require_group_size(ctx, groups, _get_result_size(ctx, axis), size)
    rank, coordinates[axis] = np.divmod(coordinates[axis], size)
    ctx.note_branch(np.asarray(rank))
    return _read_source(ctx, ctx.part, coordinates, groups.members[device, rank])


def evaluate_all_to_all_elements(ctx: ElementContext) -> Array:
    """Return the requested elements of an all-to-all."""
    (groups, device), split, coordinates = _get_groups(ctx), ctx.op.attrs["split"], list(ctx.index.coordinates)
    if split is None:
        _require_group_size(ctx, groups, len(ctx.operands), 1)

        def read_chunk(index: ElementIndex) -> Array:
            source = groups.members[index.device, ctx.part]
            return _read_source(ctx, int(groups.ranks[index.device]), list(index.coordinates), source)

        return read_per_device(ctx.index, read_chunk)
    concat = split if ctx.op.attrs["concat"] is None else ctx.op.attrs["concat"]
    shape, count = ctx.operands[ctx.part].shape, int(groups.sizes[0])
    _require_group_size(ctx, groups, shape[split], shape[split] // count)
    rank, coordinates[concat] = np.divmod(coordinates[concat], _get_result_size(ctx, concat) // count)
    coordinates[split] = coordinates[split] + groups.ranks[device] * (shape[split] // count)
    ctx.note_branch(np.asarray(rank))
    return _read_source(ctx, ctx.part, coordinates, groups.members[device, rank])


def evaluate_ragged_all_to_all_elements(ctx: ElementContext) -> Array:
    """Return the requested elements of a ragged all-to-all. Of the ranges that cover a row, the last counts."""
    (groups, device), (row, *rest), shape = _get_groups(ctx), ctx.index.coordinates, ctx.operands[2].shape
    range_count, group_size = math.prod(shape), groups.members.shape[1]
    if not range_count or range_count % group_size or groups.sizes.min() < group_size:
        raise ProgramFault(f"{ctx.op.name} cannot split {range_count} ranges among {groups.sizes.min()} processes")
    count = range_count // group_size
    ranks, positions = np.divmod(np.arange(range_count).reshape(-1, *(1,) * len(ctx.index.shape)), count)
    senders = groups.members[device, ranks]
    coordinates = delinearize_coordinates(groups.ranks[device] * count + positions, shape)
    starts, sizes, offsets = (_read_source(ctx, n, coordinates, senders).astype(np.int64) for n in (2, 3, 4))
    ends = starts + sizes > ctx.operands[0].shape[0], offsets + sizes > ctx.op.shape[0]
    if ((sizes != 0) & ((sizes < 0) | (starts < 0) | (offsets < 0) | ends[0] | ends[1])).any():
        raise ProgramFault(f"{ctx.op.name} sends a range of rows that is out of bounds")
    is_covered, senders, rows = np.broadcast_arrays(
        (offsets <= row) & (row < offsets + sizes), senders, starts + row - offsets
    )
    last = range_count - 1 - is_covered[::-1].argmax(0, keepdims=True)
    is_received, sender, row = (np.take_along_axis(x, last, 0)[0] for x in (is_covered, senders, rows))
    ctx.note_branch(last[0])
    received = ElementIndex([np.where(is_received, row, 0), *rest], np.asarray(sender))
    return choose_elements(ctx, [(0, received, [np.asarray(is_received)]), (1, ctx.index, [])])


def _read_root_ranks(ctx: ElementContext, groups: DeviceGroups, device: Array) -> Array:
    if not ctx.op.attrs["has_dynamic_root"]:
        return np.zeros((), np.int64)
    ranks = _read_source(ctx, len(ctx.operands) - 1, [ctx.part], device).astype(np.int64)
    if ((ranks < 0) | (ranks >= groups.sizes[device]) & (groups.sizes[device] > 0)).any():
        raise ProgramFault(f"a root of {ctx.op.name} is not in its group")
    return np.minimum(ranks, groups.members.shape[1] - 1)


def evaluate_collective_broadcast_elements(ctx: ElementContext) -> Array:
    """Return the requested elements of a collective broadcast."""
    groups, device = _get_groups(ctx, is_optional=True)
    return _read_or_zero(ctx, groups.members[device, _read_root_ranks(ctx, groups, device)])


def evaluate_collective_reduce_elements(ctx: ElementContext) -> Array:
    """Return the requested elements of a reduction to one member of each group."""
    (groups, device), total = _get_groups(ctx), evaluate_all_reduce_elements(ctx)
    return np.where(groups.ranks[device] == _read_root_ranks(ctx, groups, device), total, np.zeros((), total.dtype))


def evaluate_collective_permute_elements(ctx: ElementContext) -> Array:
    """Return the requested elements of a collective permute."""
    device = get_requested_device(ctx)
    source = get_permute_sources(ctx.op, get_declared_grid(ctx.evaluator.module))[0][device]
    ctx.note_branch(np.asarray(source - device))
    return _read_or_zero(ctx, source)


def evaluate_id_elements(ctx: ElementContext) -> Array:
    """Return the replica or partition of each requested device."""
    ids = np.divmod(get_requested_device(ctx), get_declared_grid(ctx.evaluator.module)[1])
    return np.asarray(ids[ctx.op.kind == "partition-id"], np.uint32)
