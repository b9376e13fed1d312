"""The general dot product."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import Attrs, Op, Shape, TensorType, Type
from passlens.compiler.ir.types import count_elements, get_shape, shapes_match
from passlens.compiler.ops.combiners import SEQUENTIAL_ATTR
from passlens.compiler.ops.constraints import (
    get_other_dimensions,
    invert_permutation,
    require,
    require_dimensions,
    take_at,
)
from passlens.compiler.ops.definition import REQUIRED, Attr, Trait
from passlens.compiler.ops.dialect import Dialect
from passlens.compiler.ops.eval_context import Array, EvalContext
from passlens.compiler.ops.indexing import (
    DimensionMap,
    ElementContext,
    ElementIndex,
    IndexingMap,
    Terms,
    broadcast_terms,
    fill_whole_dimensions,
    map_dimensions,
    read_per_device,
)
from passlens.compiler.ops.numerics import MAX_SEQUENTIAL_TERMS

from .dot_precision import multiply_in_precision
from .elementwise import multiply_elements

dialect = Dialect()

_EXACT_BITS, _MAX_EXACT_FLOAT32 = 53, 1 << 24
_MAX_SEQUENTIAL_TERMS = 1 << 25
_PRECISIONS = ("DEFAULT", "HIGH", "HIGHEST", "PACKED_NIBBLE")
PRECISION = Attr("precision", "enums", (), "operand_precision", "precision_config", "precision", _PRECISIONS)
_NUMBERS = "dot_dimension_numbers/dot/"
DOT_ATTRS = [
    *(
        attr
        for side in ("lhs", "rhs")
        for attr in (
            Attr(f"{side}_batch", "ints", (), f"{side}_batch_dims", f"{_NUMBERS}{side}_batching_dimensions"),
            Attr(
                f"{side}_contracting",
                "ints",
                (),
                f"{side}_contracting_dims",
                f"{_NUMBERS}{side}_contracting_dimensions",
                is_always_written=True,
            ),
        )
    ),
    PRECISION,
]


class DotDimensions(NamedTuple):
    """The roles of one operand's dimensions."""

    batch: tuple[int, ...]
    free: tuple[int, ...]
    contracting: tuple[int, ...]

    @classmethod
    def from_attrs(cls, attrs: Attrs, side: str, rank: int) -> "DotDimensions":
        """Return the dimensions in `attrs` of the operand `side`, "lhs" or "rhs", which has `rank` dimensions."""
        batch, contracting = attrs[f"{side}_batch"], attrs[f"{side}_contracting"]
        return cls(batch, get_other_dimensions(rank, batch, contracting), contracting)


def infer_dot_shape(attrs: Attrs, lhs: Shape, rhs: Shape) -> Shape:
    """Verify `attrs` against the shapes `lhs` and `rhs`, and return (*batch, *lhs free, *rhs free).

    An operand without batch dimensions is broadcast over the batch.
    """
    left, right = DotDimensions.from_attrs(attrs, "lhs", len(lhs)), DotDimensions.from_attrs(attrs, "rhs", len(rhs))
    require_dimensions(left.batch + left.contracting, len(lhs), "left batch and contracting dimensions")
    require_dimensions(right.batch + right.contracting, len(rhs), "right batch and contracting dimensions")
    a, b = take_at(lhs, left.contracting), take_at(rhs, right.contracting)
    require(shapes_match(a, b), f"the contracted sizes differ: {list(a)} and {list(b)}")
    a, b = take_at(lhs, left.batch), take_at(rhs, right.batch)
    require(not a or not b or shapes_match(a, b), f"the batch sizes differ: {list(a)} and {list(b)}")
    return (a or b) + take_at(lhs, left.free) + take_at(rhs, right.free)


def _as_matrices(x: Array, *groups: tuple[int, ...]) -> Array:
    return x.transpose(sum(groups, ())).reshape([math.prod(take_at(x.shape, group)) for group in groups])


def get_accumulator_dtype(*dtypes: np.dtype[np.generic]) -> np.dtype[np.generic]:
    """Return the accumulation dtype for `dtypes`: the compute dtypes of the operands, then that of the result."""
    return dtypes[-1] if dtypes[-1].kind in "iu" and dtypes[0].kind in "iub" else np.result_type(*dtypes)


def _find_max_magnitude(x: Array) -> int:
    return int(max(x.max().item(), -x.min().item()))


def _split_digits(x: Array, width: int) -> list[Array]:
    """Return the digits of `x` in base 2 ** `width` as floats, least significant first; only the last is signed."""
    digits = []
    while width < x.itemsize * 8 and _find_max_magnitude(x) >> width:
        digits.append((x & (1 << width) - 1).astype(np.float64))
        x = x >> width
    return [*digits, x.astype(np.float64)]


def _multiply_integers(xp: Any, a: Array, b: Array) -> Array:
    """Multiply integer matrices with BLAS, in float32 if that is exact, and else as float64 digits."""
    if a.shape[-1] * _find_max_magnitude(a) * _find_max_magnitude(b) <= _MAX_EXACT_FLOAT32:
        return xp.matmul(a.astype(np.float32), b.astype(np.float32)).astype(np.int32).astype(a.dtype, copy=False)
    width = (_EXACT_BITS - a.shape[-1].bit_length()) // 2
    total: Array = 0
    for (i, x), (j, y) in itertools.product(*(enumerate(_split_digits(side, width)) for side in (a, b))):
        if (i + j) * width < a.itemsize * 8:
            total = total + (xp.matmul(x, y).astype(np.int64) << (i + j) * width)
    return total.astype(a.dtype)


def multiply_matrices(xp: Any, a: Array, b: Array, max_ordered_terms: int = MAX_SEQUENTIAL_TERMS) -> Array:
    """Multiply two batches of matrices. Up to `max_ordered_terms` terms are summed in order, whatever the BLAS."""
    term_count = max(len(a), len(b)) * a.shape[1] * math.prod(b.shape[1:])
    if a.dtype.kind not in "fc" and term_count > MAX_SEQUENTIAL_TERMS:
        return _multiply_integers(xp, a, b)
    if a.dtype.kind not in "fc" or not 0 < term_count <= max_ordered_terms:
        return xp.matmul(a, b)
    left, right = a.transpose(2, 0, 1)[..., None], b.transpose(1, 0, 2)[:, :, None]
    terms = xp.ascontiguousarray(multiply_elements(xp, left, right))
    # NumPy sums an outer axis sequentially, but a 1-D array pairwise.
    return (terms.sum(0) if terms[0].size > 1 else terms.cumsum(0)[-1]) + 0


def compute_dot(ctx: EvalContext, lhs: Array, rhs: Array, result: np.dtype[np.generic]) -> Array:
    """Return the product of `lhs` and `rhs` in the precision of the instruction in `ctx`, for the dtype `result`."""
    return multiply_in_precision(ctx, lhs, rhs, lambda a, b: _contract_operands(ctx, a, b, result))


def _contract_operands(ctx: EvalContext, lhs: Array, rhs: Array, result: np.dtype[np.generic]) -> Array:
    left = DotDimensions.from_attrs(ctx.attrs, "lhs", lhs.ndim)
    right = DotDimensions.from_attrs(ctx.attrs, "rhs", rhs.ndim)
    common = get_accumulator_dtype(lhs.dtype, rhs.dtype, result)
    a = _as_matrices(lhs.astype(common, copy=False), *left)
    b = _as_matrices(rhs.astype(common, copy=False), right.batch, right.contracting, right.free)
    batch = take_at(lhs.shape, left.batch) or take_at(rhs.shape, right.batch)
    products = multiply_matrices(
        ctx.xp, a, b, _MAX_SEQUENTIAL_TERMS if SEQUENTIAL_ATTR in ctx.attrs else MAX_SEQUENTIAL_TERMS
    )
    return products.reshape(batch + take_at(lhs.shape, left.free) + take_at(rhs.shape, right.free))


@dialect.define_op(
    "dot",
    "stablehlo.dot_general",
    attrs=[*DOT_ATTRS, Attr("algorithm", "raw", None)],
    syntax="{operands}<<, batching_dims = {lhs_batch} x {rhs_batch}>>"
    ", contracting_dims = {lhs_contracting} x {rhs_contracting}<<, precision = {precision}>>"
    "<<, algorithm = {algorithm}>> :function",
    traits=Trait.DYNAMIC,
)
def _infer_dot_type(op: Op, lhs: TensorType, rhs: TensorType) -> Type:
    lhs_batch, rhs_batch = op.attrs["lhs_batch"], op.attrs["rhs_batch"]
    require(len(lhs_batch) == len(rhs_batch), f"the batch dimensions {lhs_batch} and {rhs_batch} differ in number")
    return TensorType(op.dtype, infer_dot_shape(op.attrs, lhs.shape, rhs.shape))


@_infer_dot_type.define_eval
def _evaluate_dot(ctx: EvalContext, lhs: Array, rhs: Array) -> Array:
    return compute_dot(ctx, lhs, rhs, ctx.get_compute_dtype(ctx.dtype))


def _map_factor(attrs: Attrs, side: str, rank: int, first_free: int) -> DimensionMap:
    batch, free, _ = DotDimensions.from_attrs(attrs, side, rank)
    dimensions = dict(zip(batch, itertools.count())) | dict(zip(free, itertools.count(first_free)))
    return map_dimensions(map(dimensions.get, range(rank)))


@_infer_dot_type.define_indexing
def map_dot_indices(op: Op, operands: Sequence[Op]) -> Sequence[IndexingMap]:
    """Return the indexing maps of the two factors among `operands`."""
    attrs, lhs_rank, rhs_rank = op.attrs, len(operands[0].shape), len(operands[1].shape)
    batch_rank = max(len(attrs["lhs_batch"]), len(attrs["rhs_batch"]))
    rhs_start = batch_rank + len(DotDimensions.from_attrs(attrs, "lhs", lhs_rank).free)
    return [_map_factor(attrs, "lhs", lhs_rank, batch_rank), _map_factor(attrs, "rhs", rhs_rank, rhs_start)]


def contract_elements(
    ctx: ElementContext,
    index: ElementIndex,
    addends: Sequence[Array] = (),
    scales: Sequence[Array] = (),
    mask_terms: Callable[[Terms], Array] | None = None,
    **attrs: Any,
) -> Sequence[Array]:
    """Evaluate the product of `ctx` at `index`, as one batched product of the rows and columns that it needs.

    The operands after the factors are `addends`, which are given at `index`, and `scales`. Returns each result.
    `mask_terms` says which terms count for each element, if not all do.
    """
    terms = ctx.select_terms(take_at(ctx.operands[0].shape, ctx.op.attrs["lhs_contracting"]), index)
    factors = []
    for position, (side, indexing_map) in enumerate(zip(("lhs", "rhs"), map_dot_indices(ctx.op, ctx.operands))):
        contracted = dict(zip(ctx.op.attrs[f"{side}_contracting"], terms.coordinates))
        factor_index = fill_whole_dimensions(indexing_map, index, (contracted[d] for d in sorted(contracted)))
        elements = ctx.read_operand(position, factor_index) if terms.size else np.zeros(())
        factors.append(broadcast_terms(elements, terms, index))
    if mask_terms:
        factors = [
            broadcast_terms(np.where(mask_terms(terms), x, np.zeros((), x.dtype)), terms, index) for x in factors
        ]
    lhs, rhs = factors
    if terms.weights is not None:
        lhs = lhs * terms.weights.astype(lhs.dtype)
    shape = np.broadcast_shapes(lhs.shape[1:], rhs.shape[1:], *(x.shape for x in addends))
    axes = range(len(shape))
    columns = [axis for axis in axes if lhs.shape[axis + 1] == 1 and rhs.shape[axis + 1] != 1]
    rows = [axis for axis in axes if rhs.shape[axis + 1] == 1]
    groups = get_other_dimensions(len(shape), rows, columns), rows, columns
    order, sizes = [axis for group in groups for axis in group], [math.prod(take_at(shape, x)) for x in groups]
    lhs = np.broadcast_to(lhs, (terms.size, *(1 if axis in columns else shape[axis] for axis in axes)))
    lhs, rhs = (
        x.transpose(0, *(axis + 1 for axis in order)).reshape(terms.size, sizes[0], size)
        for x, size in zip((lhs, rhs), sizes[1:])
    )
    addends = [np.broadcast_to(x, shape).transpose(order).reshape(sizes) for x in addends]
    numbers = {"lhs_batch": (1,), "rhs_batch": (1,), "lhs_contracting": (0,), "rhs_contracting": (0,)}
    results = ctx.evaluate_batch([lhs, rhs, *addends, *scales], tuple(sizes), **numbers, **attrs)
    restored = invert_permutation(order)
    return [x.reshape(take_at(shape, order)).transpose(restored) if x.ndim == len(sizes) else x for x in results]


_infer_dot_type.define_elements(lambda ctx: contract_elements(ctx, ctx.index)[0])


_RAGGED = "ragged_dot_dimension_numbers/ragged_dot/"


@dialect.define_op(
    "ragged-dot",
    "chlo.ragged_dot",
    attrs=[
        *(attr._replace(mlir=(attr.mlir or "").replace(_NUMBERS, _RAGGED), dialect="chlo") for attr in DOT_ATTRS),
        Attr("lhs_ragged", "ints", REQUIRED, "lhs_ragged_dims", _RAGGED + "lhs_ragged_dimensions", dialect="chlo"),
        Attr("rhs_group", "ints", (), "rhs_group_dims", _RAGGED + "rhs_group_dimensions", dialect="chlo"),
    ],
)
def _infer_ragged_dot_type(op: Op, lhs: TensorType, rhs: TensorType, sizes: TensorType) -> Type:
    """One free, contracting or batch dimension of `lhs` is split into groups of the given `sizes`."""
    attrs, (ragged,) = op.attrs, op.attrs["lhs_ragged"]
    require_dimensions([ragged], lhs.rank)
    require(sizes.rank and sizes.dtype.is_integer, f"the group sizes must be an integer array, not {sizes}")
    is_free = ragged not in attrs["lhs_batch"] + attrs["lhs_contracting"]
    require(take_at(rhs.shape, attrs["rhs_group"]) == sizes.shape[-1:] * is_free, f"rhs {rhs} does not match {sizes}")
    require_dimensions(attrs["rhs_group"] + attrs["rhs_batch"] + attrs["rhs_contracting"], rhs.rank)
    shape = infer_dot_shape(attrs, lhs.shape, rhs.shape)
    shape = take_at(
        shape, get_other_dimensions(len(shape), [_get_group_axis(attrs, len(shape), rhs.rank)] if is_free else [])
    )
    return TensorType(op.dtype, sizes.shape[-1:] * (ragged in attrs["lhs_contracting"]) + shape)


def _get_group_axis(attrs: Attrs, rank: int, rhs_rank: int) -> int:
    """Return the axis that the rhs group dimension has in a non-ragged product of `rank` dimensions."""
    free = DotDimensions.from_attrs(attrs, "rhs", rhs_rank).free
    return rank - len(free) + free.index(attrs["rhs_group"][0])


@_infer_ragged_dot_type.define_eval
def _evaluate_ragged_dot(ctx: EvalContext, lhs: Array, rhs: Array, sizes: Array) -> Array:
    xp, attrs, (ragged,), dtype = ctx.xp, ctx.attrs, ctx.attrs["lhs_ragged"], ctx.get_compute_dtype(ctx.dtype)
    if ragged in attrs["lhs_batch"]:
        return compute_dot(ctx, lhs, rhs, dtype)
    if sizes.ndim > 1:
        raise CannotExecute(f"Passlens does not know groups whose sizes vary across a batch ({ctx.op.name})")

    def slice_axis(x: Array, axis: int, start: int, stop: int) -> Array:
        return x[(slice(None),) * axis + (slice(start, stop),)]

    bounds = list(itertools.pairwise(itertools.accumulate((max(size, 0) for size in ctx.to_python(sizes)), initial=0)))
    result = xp.zeros(ctx.shape, dtype)
    for group, (start, stop) in enumerate(bounds):
        rows = slice_axis(lhs, ragged, start, stop)
        if ragged in attrs["lhs_contracting"]:
            axis = attrs["rhs_contracting"][attrs["lhs_contracting"].index(ragged)]
            result[group] = compute_dot(ctx, rows, slice_axis(rhs, axis, start, stop), dtype)
        else:
            product = compute_dot(ctx, rows, slice_axis(rhs, attrs["rhs_group"][0], group, group + 1), dtype)
            axis = len(attrs["lhs_batch"]) + DotDimensions.from_attrs(attrs, "lhs", lhs.ndim).free.index(ragged)
            slice_axis(result, axis, start, stop)[...] = product.squeeze(_get_group_axis(attrs, product.ndim, rhs.ndim))
    return result


@_infer_ragged_dot_type.define_elements
def _evaluate_ragged_dot_elements(ctx: ElementContext) -> Array:
    attrs, (ragged,), index, shape = ctx.op.attrs, ctx.op.attrs["lhs_ragged"], ctx.index, ctx.operands[2].shape
    if index.device is not None and index.device.ndim:
        return read_per_device(index, ctx.read_result)
    if len(shape) > 1 or not shape[0]:
        return None
    sizes = np.broadcast_to(ctx.read_operand(2, index.with_coordinates([np.arange(shape[0])])), shape)
    bounds, coordinates = np.cumsum([0, *np.maximum(sizes, 0).tolist()]), list(index.coordinates)
    contract = partial(contract_elements, ctx, scales=[sizes], lhs_ragged=(1,))  # a ragged batch is a plain product
    if ragged in attrs["lhs_batch"]:
        return contract(index)[0]
    if ragged in attrs["lhs_contracting"]:
        group, position = coordinates.pop(0), attrs["lhs_contracting"].index(ragged)

        def mask_terms(terms: Terms) -> Array:
            return (bounds[group] <= terms.coordinates[position]) & (terms.coordinates[position] < bounds[group + 1])

        return contract(index.with_coordinates([*coordinates, group]), mask_terms=mask_terms)[0]
    free = DotDimensions.from_attrs(attrs, "lhs", len(ctx.operands[0].shape)).free
    group = np.asarray(np.searchsorted(bounds[1:], coordinates[len(attrs["lhs_batch"]) + free.index(ragged)], "right"))
    ctx.note_branch(group)
    axis = _get_group_axis(attrs, len(coordinates) + 1, len(ctx.operands[1].shape))
    coordinates.insert(axis, np.asarray(np.minimum(group, shape[0] - 1)))
    product = contract(index.with_coordinates(coordinates))[0]
    return np.where(group < shape[0], product, np.zeros((), product.dtype))


def count_dot_flops(op: Op, lhs: Type, result: Type) -> int:
    """Return 2 for each term of the product `op`, given the types `lhs` and `result`; 0 for a dynamic size."""
    return max(2 * count_elements(result) * math.prod(take_at(get_shape(lhs), op.attrs["lhs_contracting"])), 0)
