"""Operations between global arrays and the arrays on each device, with which a multi-device module runs as one.

In full evaluation, a value that differs between devices has a leading device axis, which its type does not show. In
sampled evaluation, the device is part of an element's index.
"""

import math
from typing import Any

import numpy as np

from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import Module, Op, Region, Shape, TensorType, Type
from passlens.compiler.ops.constraints import require
from passlens.compiler.ops.definition import Attr, Trait
from passlens.compiler.ops.dialect import Dialect
from passlens.compiler.ops.eval_context import Array, EvalContext
from passlens.compiler.ops.indexing import ZERO, ElementContext, ElementIndex, linearize_coordinates
from passlens.compiler.ops.op_queries import has_trait

from .device_groups import Grid, get_device_groups
from .process_grid import count_devices, get_declared_grid, is_partitioned
from .tiling import Tiling, intern_tiling

dialect = Dialect()

SHARD, UNSHARD, FIRST_DEVICE = "passlens-shard", "passlens-unshard", "passlens-first-device"
STACK, UNSTACK = "passlens-stack-devices", "passlens-unstack-devices"
_TRAITS = Trait.MOVES | Trait.COLLECTIVE | Trait.DEVICE_AXIS
_TILING = [Attr("tile_counts", "ints"), Attr("tiles", "ints")]


def _get_tiling(op: Op) -> Tiling:
    return intern_tiling(op.attrs["tile_counts"], op.attrs["tiles"])


def create_shard_op(name: str, operand: Op, tiling: Tiling, repeats_edge: bool = False) -> Op:
    """Return the instruction `name` that gives each device its block of the global `operand` under `tiling`."""
    attrs = {"tile_counts": tiling.tile_counts, "tiles": tiling.tiles, "repeats_edge": repeats_edge}
    return Op(name, SHARD, operand.tensor.with_shape(tiling.get_block_shape(operand.shape)), (operand.name,), attrs)


def create_unshard_op(name: str, operand: Op, tiling: Tiling, shape: Shape) -> Op:
    """Return the instruction `name` that assembles the global array of `shape` from the blocks `operand`."""
    attrs = {"tile_counts": tiling.tile_counts, "tiles": tiling.tiles}
    return Op(name, UNSHARD, operand.tensor.with_shape(shape), (operand.name,), attrs)


def get_conversion_tiling(op: Op) -> Tiling | None:
    """Return the tiling of `op` if it shards or unshards an array."""
    return _get_tiling(op) if op.kind in (SHARD, UNSHARD) else None


def _verify_tiling(op: Op, global_type: Type, block: Type) -> Type:
    tiling = _get_tiling(op)
    is_valid = isinstance(global_type, TensorType) and len(tiling.tile_counts) == global_type.rank
    require(is_valid and min(tiling.tile_counts, default=1) > 0, f"{tiling.tile_counts} do not tile {global_type}")
    assert isinstance(global_type, TensorType)
    count = math.prod(tiling.tile_counts)
    is_even = 0 < count <= len(tiling.tiles) and sorted(tiling.tiles) == [
        index * count // len(tiling.tiles) for index in range(len(tiling.tiles))
    ]
    require(is_even and not len(tiling.tiles) % count, f"tiles must assign {count} blocks to equally many devices")
    expected = global_type.with_shape(tiling.get_block_shape(global_type.shape))
    require(block == expected, f"a block of {global_type} is {expected}, not {block}")
    return op.type


def _require_all_devices(ctx: EvalContext | ElementContext, device_count: int) -> None:
    declared = count_devices(ctx.evaluator.module)
    if ctx.evaluator.process or declared != device_count:
        raise CannotExecute(f"{ctx.op.name} needs {device_count} devices that take the same path through the module")


def get_requested_device(ctx: ElementContext) -> Array:
    """Return the devices of the request `ctx`. It names none where the elements must be equal on all of them."""
    if ctx.index.device is not None:
        return ctx.index.device
    if not gives_uniform_result(ctx.op, get_declared_grid(ctx.evaluator.module)):
        raise CannotExecute(f"sampling cannot follow control flow or a call that depends on the device ({ctx.op.name})")
    return ZERO


@dialect.define_op(SHARD, "passlens.shard", attrs=[*_TILING, Attr("repeats_edge", "flag", False)], traits=_TRAITS)
def _infer_shard_type(op: Op, x: TensorType) -> Type:
    """The padding of an uneven split is zero or, with `repeats_edge`, the last element, which no result may use."""
    return _verify_tiling(op, x, op.type)


@_infer_shard_type.define_eval
def _evaluate_shard(ctx: EvalContext, x: Array) -> Array:
    tiling, rank = _get_tiling(ctx.op), len(ctx.shape)
    _require_all_devices(ctx, len(tiling.tiles))
    widths = [(0, padded - size) for padded, size in zip(tiling.get_global_shape(ctx.shape), ctx.get_operand(0).shape)]
    if any(high for _, high in widths):
        x = ctx.xp.pad(x, [(0, 0)] * (x.ndim - rank) + widths, "edge" if ctx.attrs["repeats_edge"] else "constant")
    devices = range(len(tiling.tiles))
    return ctx.xp.stack([(x[n] if x.ndim > rank else x)[tiling.get_block_slices(n, ctx.shape)] for n in devices])


@_infer_shard_type.define_elements
def _evaluate_shard_elements(ctx: ElementContext) -> Array:
    tiling, device, coordinates, is_inside = _get_tiling(ctx.op), get_requested_device(ctx), [], np.True_
    _require_all_devices(ctx, len(tiling.tiles))
    for x, position, block, size in zip(ctx.index.coordinates, tiling.coordinates, ctx.op.shape, ctx.operands[0].shape):
        x = x + position[device] * block if block < size else x
        if block * (position.max() + 1) > size:
            ctx.note_branch(x < size)
            x, is_inside = np.minimum(x, size - 1), is_inside & (x < size)
        coordinates.append(np.asarray(x))
    elements = ctx.read_operand(0, ctx.index.with_coordinates(coordinates))
    if ctx.op.attrs["repeats_edge"] or is_inside.all():
        return elements
    return np.where(is_inside, elements, np.zeros((), elements.dtype))


@dialect.define_op(UNSHARD, "passlens.unshard", attrs=_TILING, traits=_TRAITS)
def _infer_unshard_type(op: Op, x: TensorType) -> Type:
    """Where several devices hold a block, a device reads the copy that has its own rank among them."""
    return _verify_tiling(op, op.type, x)


@_infer_unshard_type.define_eval
def _evaluate_unshard(ctx: EvalContext, x: Array) -> Array:
    tiling, block, xp = _get_tiling(ctx.op), ctx.get_operand(0).shape, ctx.xp
    _require_all_devices(ctx, len(tiling.tiles))
    copies = xp.broadcast_to(x, (len(tiling.tiles), *block))[xp.asarray(tiling.holders.T)]
    if ctx.to_python(((copies == copies[0]) | ((copies != copies) & (copies[0] != copies[0]))).all()):
        copies = copies[:1]
    order = [0, *(axis + 1 for d in range(len(block)) for axis in (d, d + len(block)))]
    joined = copies.reshape(len(copies), *tiling.tile_counts, *block).transpose(order)
    joined = joined.reshape(len(copies), *tiling.get_global_shape(block))[(slice(None), *map(slice, ctx.shape))]
    return joined[0, ...] if len(copies) == 1 else joined[xp.asarray(tiling.replica_ranks)]


@_infer_unshard_type.define_elements
def _evaluate_unshard_elements(ctx: ElementContext) -> Array:
    tiling, positions, coordinates = _get_tiling(ctx.op), [], []
    _require_all_devices(ctx, len(tiling.tiles))
    for x, count, size in zip(ctx.index.coordinates, tiling.tile_counts, ctx.operands[0].shape):
        positions.append(position := np.asarray(x // size) if count > 1 else ZERO)
        coordinates.append(np.asarray(x - position * size) if count > 1 else x)
        ctx.note_branch(position)
    rank = tiling.replica_ranks[get_requested_device(ctx)] if tiling.has_replicas else ZERO
    source = tiling.holders[linearize_coordinates(positions, tiling.tile_counts), rank]
    return ctx.read_operand(0, ElementIndex(coordinates, np.asarray(source)))


def _verify_device_axis(op: Op, stacked: Type, local: Type) -> Type:
    is_valid = isinstance(stacked, TensorType) and stacked.rank and stacked.with_shape(stacked.shape[1:]) == local
    require(bool(is_valid), f"{stacked} must be {local} with a leading device dimension")
    return op.type


@dialect.define_op(STACK, "passlens.stack_devices", traits=_TRAITS)
def _infer_stack_type(op: Op, x: TensorType) -> Type:
    """Row i of the result is the operand on device i."""
    return _verify_device_axis(op, op.type, x)


@_infer_stack_type.define_eval
def _evaluate_stack(ctx: EvalContext, x: Array) -> Array:
    _require_all_devices(ctx, ctx.shape[0])
    return ctx.xp.broadcast_to(x, ctx.shape)


@_infer_stack_type.define_elements
def _evaluate_stack_elements(ctx: ElementContext) -> Array:
    _require_all_devices(ctx, ctx.op.shape[0])
    return ctx.read_operand(0, ElementIndex(ctx.index.coordinates[1:], ctx.index.coordinates[0]))


@dialect.define_op(UNSTACK, "passlens.unstack_devices", traits=_TRAITS)
def _infer_unstack_type(op: Op, x: TensorType) -> Type:
    """Device i takes row i of the operand, which is equal on all devices."""
    return _verify_device_axis(op, x, op.type)


@_infer_unstack_type.define_eval
def _evaluate_unstack(ctx: EvalContext, x: Array) -> Array:
    _require_all_devices(ctx, len(x))
    return x


@_infer_unstack_type.define_elements
def _evaluate_unstack_elements(ctx: ElementContext) -> Array:
    _require_all_devices(ctx, ctx.operands[0].shape[0])
    return ctx.read_operand(0, ElementIndex((get_requested_device(ctx), *ctx.index.coordinates)))


@dialect.define_op(FIRST_DEVICE, "passlens.first_device", traits=Trait.MOVES | Trait.IDENTITY | Trait.DYNAMIC)
def _infer_first_device_type(op: Op, x: TensorType) -> Type:
    """The caller reads an output from the first device. Regions see through this, and so compare all devices."""
    return x


@_infer_first_device_type.define_eval
def _evaluate_first_device(ctx: EvalContext, x: Any) -> Array:
    return x[0, ...] if getattr(x, "ndim", 0) > len(ctx.shape) else x


def gives_uniform_result(op: Op, grid: Grid) -> bool:
    """Return whether the collective `op` has the same result on all devices of `grid`, for any operands."""
    if op.kind == UNSHARD:
        return not _get_tiling(op).has_replicas
    if op.kind in ("all-reduce", "all-gather", "stablehlo.cross-replica-sum"):
        return bool((get_device_groups(op, grid).sizes == grid[0] * grid[1]).all())
    return op.kind == STACK or grid == (1, 1)


def _has_collective_region(region: Region, module: Module, known: dict[Region, bool]) -> bool:
    if region not in known:
        known[region] = False
        known[region] = any(has_collective(op, module, known) for op in region.ops)
    return known[region]


def has_collective(op: Op, module: Module, known: dict[Region, bool]) -> bool:
    """Return whether `op`, its regions or its callees in `module` depend on the device. `known` caches by region."""
    if has_trait(op, Trait.COLLECTIVE):
        return not op.attrs.get("is_host_transfer")
    regions = [*op.regions, *(module.functions[name].body for name in op.callees if name in module.functions)]
    return any(_has_collective_region(region, module, known) for region in regions)


def count_evaluations(module: Module) -> int:
    """Return how often full evaluation of `module` may run an instruction: once on each device, if they differ."""
    if not is_partitioned(module):
        return 1
    known: dict[Region, bool] = {}
    ops = (op for function in module.entries for op in function.body.ops)
    return count_devices(module) if any(has_collective(op, module, known) for op in ops) else 1
