"""The `tensor` operations generate, pad, concat, pack and unpack."""

import math
from collections.abc import Sequence

from passlens.compiler.dialects.mlir.simt_state import use_lanes
from passlens.compiler.dialects.mlir.view_shapes import (
    GENERAL,
    INDEX_TYPE,
    evaluate_cast,
    get_allocated_shape,
    infer_allocation_type,
    require_indices,
    resolve_mixed,
)
from passlens.compiler.errors import ProgramFault
from passlens.compiler.ir import Op, ScalarType, Shape, TensorType, Type
from passlens.compiler.ops import Array, Attr, Dialect, EvalContext
from passlens.compiler.ops.constraints import (
    invert_permutation,
    require,
    require_dimensions,
    require_lengths,
    require_param_types,
    require_result_type,
)

from .loop_vectorizer import Lanes, analyze_body, iter_indices

dialect = Dialect()


def _require_generator(op: Op) -> None:
    require_param_types(op.regions[0], [INDEX_TYPE] * len(op.shape), "body")
    require_result_type(op.regions[0], ScalarType(op.dtype), "body")


def _generate_elements(ctx: EvalContext, shape: Shape, mask: Array | None = None) -> Array:
    """Return an array of `shape` with the region's value at each index; `mask` limits the indices evaluated."""
    xp, body = ctx.xp, ctx.op.regions[0]
    result = xp.zeros(shape, ctx.get_compute_dtype(ctx.dtype))
    if not analyze_body(body).is_lane_wise:
        for index in iter_indices(ctx, list(map(range, shape))):
            if mask is None or ctx.to_python(mask[tuple(index)]):
                result[tuple(index)] = ctx.run_region(0, *index)
    elif result.size:
        index = list(xp.ix_(*map(xp.arange, shape)))
        with use_lanes(ctx, Lanes(xp, shape, mask=mask)):
            result[...] = ctx.run_region(0, *index)
    return result


@dialect.define_op("tensor.generate", regions=("body",), traits=GENERAL)
def _infer_generate_type(op: Op, *sizes: Type) -> Type:
    _require_generator(op)
    return infer_allocation_type(op, *sizes)


_infer_generate_type.define_eval(lambda ctx, *sizes: _generate_elements(ctx, get_allocated_shape(ctx, sizes)))


@dialect.define_op(
    "tensor.pad",
    attrs=[Attr("low", "raw", mlir=None), Attr("high", "raw", mlir=None), Attr("nofold", "flag", False)],
    regions=("value",),
    traits=GENERAL,
)
def _infer_pad_type(op: Op, x: TensorType, *amounts: Type) -> Type:
    require_lengths(x.rank, low=op.attrs["low"], high=op.attrs["high"], result=op.shape)
    require_indices(amounts, (op.attrs["low"] + op.attrs["high"]).count(None))
    _require_generator(op)
    return op.type


@_infer_pad_type.define_eval
def _evaluate_pad(ctx: EvalContext, x: Array, *amounts: Array) -> Array:
    remaining = iter(amounts)
    low, high = (resolve_mixed(ctx, ctx.attrs[name], remaining) for name in ("low", "high"))
    if min(low + high, default=0) < 0:
        raise ProgramFault(f"{ctx.op.name} pads by the negative amounts {low} and {high}")
    interior = tuple(slice(before, before + size) for before, size in zip(low, x.shape))
    is_padding = ctx.xp.ones(tuple(map(sum, zip(low, x.shape, high))), bool)
    is_padding[interior] = False
    result = _generate_elements(ctx, is_padding.shape, is_padding)
    result[interior] = x
    return evaluate_cast(ctx, result)


@dialect.define_op(
    "tensor.concat", attrs=[Attr("dim", "int")], syntax="dim({dim}) {operands} :function", traits=GENERAL
)
def _infer_concat_type(op: Op, first: TensorType, *rest: TensorType) -> Type:
    require_dimensions([op.attrs["dim"]], first.rank)
    for x in (first, *rest):
        require((x.dtype, x.rank) == (op.dtype, len(op.shape)), f"{x} and {op.type} differ in element type or rank")
    return op.type


@_infer_concat_type.define_eval
def _evaluate_concat(ctx: EvalContext, *parts: Array) -> Array:
    axis = ctx.attrs["dim"]
    if len({x.shape[:axis] + x.shape[axis + 1 :] for x in parts}) > 1:
        raise ProgramFault(f"{ctx.op.name} cannot concatenate the shapes {[list(x.shape) for x in parts]}")
    return evaluate_cast(ctx, ctx.xp.concatenate(parts, axis))


_TILING = [
    Attr("tiled", "ints", mlir="inner_dims_pos"),
    Attr("order", "ints", (), mlir="outer_dims_perm"),
    Attr("tiles", "raw", mlir=None),
]
PACKS, UNPACKS = (("linalg.pack", "tensor.pack"), ("linalg.unpack", "tensor.unpack"))


def _infer_packing_type(op: Op, x: TensorType, out: TensorType, *rest: Type) -> Type:
    unpacked, packed = (x, out) if op.kind in PACKS else (out, x)
    require_dimensions(op.attrs["tiled"], unpacked.rank)
    order, size_count = op.attrs["order"], op.attrs["tiles"].count(None)
    require(sorted(order) in ([], [*range(unpacked.rank)]), f"outer_dims_perm {list(order)} is not a permutation")
    require_lengths(packed.rank - unpacked.rank, inner_dims_pos=op.attrs["tiled"], inner_tiles=op.attrs["tiles"])
    require(len(rest) - size_count in (0, op.kind in PACKS), f"expected {size_count} tile sizes, not {len(rest)}")
    return out


def _compute_tiling(ctx: EvalContext, unpacked: Shape, packed: Shape) -> tuple[list[int], list[int], list[int]]:
    """Return the padded shape, that shape with each tiled dimension split in two, and the packing permutation."""
    rank, tiled = len(unpacked), ctx.attrs["tiled"]
    order = ctx.attrs["order"] or range(rank)
    tiles = dict(zip(tiled, packed[rank:]))
    groups = [[packed[axis], *([tiles[d]] if d in tiles else [])] for d, axis in enumerate(invert_permutation(order))]
    starts = [sum(map(len, groups[:d])) for d in range(rank)]
    padded = list(map(math.prod, groups))
    if any(size > padded_size for size, padded_size in zip(unpacked, padded)):
        raise ProgramFault(f"in {ctx.op.name}, the packed shape {list(packed)} cannot hold {list(unpacked)}")
    return (
        padded,
        [n for group in groups for n in group],
        [*(starts[d] for d in order), *(starts[d] + 1 for d in tiled)],
    )


def _get_leading_slices(shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(map(slice, shape))


def _evaluate_pack(ctx: EvalContext, x: Array, out: Array, *rest: Array) -> Array:
    padded, split, order = _compute_tiling(ctx, x.shape, out.shape)
    result = ctx.xp.zeros(padded, x.dtype)
    result[...] = rest[0] if len(rest) > ctx.attrs["tiles"].count(None) else 0
    result[_get_leading_slices(x.shape)] = x
    return result.reshape(split).transpose(order)


def _evaluate_unpack(ctx: EvalContext, x: Array, out: Array, *tiles: Array) -> Array:
    padded, _, order = _compute_tiling(ctx, out.shape, x.shape)
    return x.transpose(invert_permutation(order)).reshape(padded)[_get_leading_slices(out.shape)]


for _kind in PACKS + UNPACKS:
    dialect.define_op(_kind, attrs=_TILING, traits=GENERAL)(_infer_packing_type).define_eval(
        _evaluate_pack if _kind in PACKS else _evaluate_unpack
    )
