"""The `vector` operations that read and write buffers and tensors."""

from collections.abc import Sequence

from passlens.compiler.dialects.mlir.affine_maps import AffineInput, parse_affine_map
from passlens.compiler.dialects.mlir.op_builders import define_rule
from passlens.compiler.errors import CannotExecute, ProgramFault
from passlens.compiler.ir import Shape
from passlens.compiler.ir.types import VectorMemRefType
from passlens.compiler.ops import Array, Dialect, EvalContext, Trait, Value

dialect = Dialect()

_ACCESS = Trait.EXACT | Trait.EFFECTS
_TRANSFER_ATTRS = "in_bounds permutation_map"
_HINTS = "alignment nontemporal"


def _get_source_axes(ctx: EvalContext, source_rank: int, vector_rank: int) -> list[int | None]:
    """Return the source axis along which each vector axis runs, or None where it is broadcast."""
    if text := ctx.attrs.get("permutation_map"):
        return [x.position if isinstance(x, AffineInput) else None for x in parse_affine_map(text).results]
    return list(range(source_rank - vector_rank, source_rank))


def _compute_addresses(
    ctx: EvalContext, source: Array, shape: Shape, indices: Sequence[Array], mask: Array | None
) -> tuple[tuple[Array, ...], Array]:
    """Return the index into `source` of each accessed lane of a vector of `shape`, and the mask of those lanes."""
    if any(isinstance(ctx.producers[name].type, VectorMemRefType) for name in ctx.op.operands):
        raise CannotExecute(f"{ctx.op.name} accesses a buffer of vectors")
    xp, axes = ctx.xp, _get_source_axes(ctx, source.ndim, len(shape))
    positions = [xp.full(shape, index) for index in indices]
    for axis, lanes in zip(axes, xp.indices(shape)):
        if axis is not None:
            positions[axis] += lanes
    active = xp.ones(shape, bool)
    if mask is not None:  # a mask's axes are in the order of the source's
        used = sorted(axis for axis in axes if axis is not None)
        active &= mask[tuple(positions[axis] - indices[axis] for axis in used)] if used else mask.reshape(())
    is_transfer = "in_bounds" in ctx.attrs
    for axis, is_in_bounds in zip(axes, (ctx.attrs["in_bounds"] or [False] * len(shape)) if is_transfer else ()):
        if axis is not None and not is_in_bounds:
            active &= positions[axis] < source.shape[axis]
    index = tuple(position[active] for position in positions)
    if any(ctx.to_python(((x < 0) | (x >= size)).any()) for x, size in zip(index, source.shape)):
        # What an out-of-bounds load does is up to the target, so only a transfer has a fault.
        raise (ProgramFault if is_transfer else CannotExecute)(
            f"{ctx.op.name} is out of bounds: it accesses {list(shape)} elements at "
            f"{[ctx.to_python(x) for x in indices]}, and the shape is {list(source.shape)}"
        )
    return index, active


def _read_lanes(ctx: EvalContext, source: Array, indices: Sequence[Array], padding: Array, mask: Array | None) -> Array:
    index, active = _compute_addresses(ctx, source, ctx.shape, indices, mask)
    result = ctx.create_zeros(ctx.shape, ctx.dtype)
    result[...] = padding
    result[active] = source[index]
    return result


def _write_lanes(ctx: EvalContext, value: Array, target: Array, indices: Sequence[Array], mask: Array | None) -> Value:
    index, active = _compute_addresses(ctx, target, value.shape, indices, mask)
    if index or ctx.to_python(active.any()):
        target[index] = value[active] if index else value.reshape(())
    return ()


@define_rule(dialect, "vector.transfer_read", _TRANSFER_ATTRS, _ACCESS)
def _read_transfer(ctx: EvalContext, source: Array, *rest: Array) -> Array:
    padding, mask = (*rest[source.ndim :], None)[:2]
    return _read_lanes(ctx, source, rest[: source.ndim], padding, mask)


@define_rule(dialect, "vector.store", _HINTS, _ACCESS, writes=(1,))
@define_rule(dialect, "vector.transfer_write", _TRANSFER_ATTRS, _ACCESS, writes=(1,))
def _write_transfer(ctx: EvalContext, value: Array, target: Array, *rest: Array) -> Value:
    is_tensor = ctx.op.type == ctx.get_operand(1).type
    target = ctx.xp.array(target) if is_tensor else target
    _write_lanes(ctx, value, target, rest[: target.ndim], (*rest, None)[target.ndim])
    return target if is_tensor else ()


@define_rule(dialect, "vector.load", _HINTS, _ACCESS)
def _load_vector(ctx: EvalContext, source: Array, *indices: Array) -> Array:
    return _read_lanes(ctx, source, indices, 0, None)


@define_rule(dialect, "vector.maskedload", _HINTS, _ACCESS)
def _load_masked(ctx: EvalContext, source: Array, *rest: Array) -> Array:
    return _read_lanes(ctx, source, rest[:-2], rest[-1], rest[-2])


@define_rule(dialect, "vector.maskedstore", _HINTS, _ACCESS, writes=(0,))
def _store_masked(ctx: EvalContext, target: Array, *rest: Array) -> Value:
    return _write_lanes(ctx, rest[-1], target, rest[:-2], rest[-2])


define_rule(dialect, "vector.type_cast", traits=Trait.EXACT | Trait.VIEW)(lambda ctx, x: x)
