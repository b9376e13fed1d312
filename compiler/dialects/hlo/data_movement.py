"""Constants, iota, and operations that rearrange elements by static indices."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import DYNAMIC, Elided, Literal, Module, Op, TensorType, TupleType, Type
from passlens.compiler.ir.literal import TupleLiteral
from passlens.compiler.ops import Array, Attr, Dialect, EvalContext, Trait, Value
from passlens.compiler.ops.constraints import (
    invert_permutation,
    require,
    require_dimensions,
    require_lengths,
    require_same_type,
    take_at,
)
from passlens.compiler.ops.indexing import Coordinate, ElementContext, IndexingMap, Relinearization, map_dimensions
from passlens.compiler.ops.windows import get_dilated_size, pad_array

dialect = Dialect()

_MOVES = Trait.MOVES


@dialect.define_op("constant", attrs=[Attr("value", "literal")], traits=Trait.EXACT | Trait.ANY_TYPES | Trait.CONSTANT)
def infer_constant_type(op: Op) -> Type:
    """Return the declared type of `op`."""
    return op.type


def format_elided_constant(op: Op, module: Module) -> str:
    """Return why the elided constant `op` of `module` has no value, and how to get one."""
    is_hlo = module.dialect == "hlo"
    remedy = "dump again with --xla_dump_large_constants" if is_hlo else "print the module without eliding it"
    return f"the text does not give the values of {op.name}; {remedy}"


@infer_constant_type.define_eval
def evaluate_constant(ctx: EvalContext) -> Array:
    """Return the instruction's literal as an array, or a tuple of arrays; raise CannotExecute if it is elided."""
    literal = ctx.attrs["value"]
    if isinstance(literal, TupleLiteral):
        return _materialize_literals(ctx, ctx.op.type, iter(literal.arrays))
    if isinstance(literal, Elided):
        raise CannotExecute(format_elided_constant(ctx.op, ctx.evaluator.module))
    return _materialize_literals(ctx, ctx.op.type, iter([literal]))


@infer_constant_type.define_elements
def _evaluate_constant_elements(ctx: ElementContext) -> Array:
    literal = ctx.op.attrs["value"]
    return ctx.evaluate_batch([], ())[0] if isinstance(literal, Literal) and literal.is_splat else None


def _materialize_literals(ctx: EvalContext, type: Any, literals: Iterator[Literal]) -> Value:
    if isinstance(type, TupleType):
        return tuple(_materialize_literals(ctx, element, literals) for element in type.elements)
    array = ctx.xp.asarray(next(literals).array, ctx.get_compute_dtype(type.dtype))
    return array if array.shape == type.shape else ctx.xp.broadcast_to(array, type.shape)


def create_iota(xp: Any, size: int, axis: int, rank: int) -> Array:
    """Return 0, 1, ..., `size` - 1 along `axis` of an array of `rank` dimensions, whose other sizes are 1."""
    return xp.arange(size).reshape([size if d == axis else 1 for d in range(rank)])


@dialect.define_op(
    "iota",
    attrs=[Attr("dimension", "int", hlo="iota_dimension", mlir="iota_dimension")],
    syntax="dim = {dimension} :result",
)
def _infer_iota_type(op: Op) -> Type:
    require_dimensions([op.attrs["dimension"]], op.tensor.rank)
    return op.type


@_infer_iota_type.define_eval
def _evaluate_iota(ctx: EvalContext) -> Array:
    axis = ctx.attrs["dimension"]
    counts = create_iota(ctx.xp, ctx.shape[axis], axis, len(ctx.shape))
    return ctx.xp.broadcast_to(counts.astype(ctx.get_compute_dtype(ctx.dtype)), ctx.shape)


@_infer_iota_type.define_elements
def _evaluate_iota_elements(ctx: ElementContext) -> Array:
    counts, dtype = ctx.index.coordinates[ctx.op.attrs["dimension"]], ctx.op.dtype
    compute_dtype = dtype.float64_dtype if ctx.evaluator.is_float64 else dtype.compute_dtype
    return ctx.evaluator.round_value(np.asarray(counts, np.int64).astype(compute_dtype), ctx.op.type)


@dialect.define_op(
    "broadcast",
    "stablehlo.broadcast_in_dim",
    attrs=[Attr("dimensions", "ints", mlir="broadcast_dimensions")],
    syntax="{operands}, dims = {dimensions} :function",
    traits=_MOVES,
)
def _infer_broadcast_type(op: Op, x: TensorType) -> Type:
    dimensions = op.attrs["dimensions"]
    require_lengths(x.rank, dimensions=dimensions)
    require_dimensions(dimensions, op.tensor.rank)
    is_valid = all(size in (1, target) for size, target in zip(x.shape, take_at(op.shape, dimensions)))
    require(is_valid, f"{x} does not broadcast to {op.type} along {list(dimensions)}")
    return x.with_shape(op.shape)


def broadcast_in_dim(xp: Any, x: Array, dimensions: Sequence[int], shape: Sequence[int]) -> Array:
    """Return a view of `x` broadcast to `shape`, in which axis i of `x` is dimension `dimensions[i]`."""
    if dimensions:
        sizes = dict(zip(dimensions, x.shape))
        x = x.transpose(invert_permutation(dimensions)).reshape([sizes.get(d, 1) for d in range(len(shape))])
    return x if x.shape == shape else xp.broadcast_to(x, shape)


@_infer_broadcast_type.define_indexing
def _map_broadcast_indices(op: Op, operands: Sequence[Op]) -> Sequence[IndexingMap]:
    pairs = zip(op.attrs["dimensions"], operands[0].shape)
    return [map_dimensions(dimension if size != 1 else None for dimension, size in pairs)]


@_infer_broadcast_type.define_eval
def _evaluate_broadcast(ctx: EvalContext, x: Array) -> Array:
    return broadcast_in_dim(ctx.xp, x, ctx.attrs["dimensions"], ctx.shape)


@dialect.define_op("reshape", syntax="{operands} :function", traits=_MOVES | Trait.ALIASES)
def _infer_reshape_type(op: Op, x: TensorType) -> Type:
    require(x.size == op.tensor.size, f"{x} and {op.type} differ in their number of elements")
    return x.with_shape(op.shape)


@_infer_reshape_type.define_indexing
def _map_reshape_indices(op: Op, operands: Sequence[Op]) -> Sequence[IndexingMap]:
    return [Relinearization(range(len(op.shape)), range(len(operands[0].shape)))]


@_infer_reshape_type.define_eval
def _evaluate_reshape(ctx: EvalContext, x: Array) -> Array:
    return x.reshape(ctx.shape)


@dialect.define_op(
    "transpose",
    attrs=[Attr("dimensions", "ints", mlir="permutation")],
    syntax="{operands}, dims = {dimensions} :function",
    traits=_MOVES | Trait.DYNAMIC,
)
def _infer_transpose_type(op: Op, x: TensorType) -> Type:
    require_lengths(x.rank, dimensions=op.attrs["dimensions"])
    require_dimensions(op.attrs["dimensions"], x.rank)
    return x.with_shape(take_at(x.shape, op.attrs["dimensions"]))


@_infer_transpose_type.define_indexing
def _map_transpose_indices(op: Op, operands: Sequence[Op]) -> Sequence[IndexingMap]:
    return [map_dimensions(invert_permutation(op.attrs["dimensions"]))]


@_infer_transpose_type.define_eval
def _evaluate_transpose(ctx: EvalContext, x: Array) -> Array:
    return x.transpose(ctx.attrs["dimensions"])


@dialect.define_op(
    "reverse",
    attrs=[Attr("dimensions", "ints")],
    syntax="{operands}, dims = {dimensions} :same",
    traits=_MOVES | Trait.DYNAMIC,
)
def _infer_reverse_type(op: Op, x: TensorType) -> Type:
    require_dimensions(op.attrs["dimensions"], x.rank)
    return x


def reverse_axes(x: Array, axes: Sequence[int]) -> Array:
    """Return a view of `x` that is reversed along `axes`."""
    return x[tuple(slice(None, None, -1 if d in axes else 1) for d in range(x.ndim))]


@_infer_reverse_type.define_indexing
def _map_reverse_indices(op: Op, operands: Sequence[Op]) -> Sequence[IndexingMap]:
    reversed_dimensions, sizes = op.attrs["dimensions"], enumerate(op.shape)
    return [[Coordinate(d, -1, size - 1) if d in reversed_dimensions else Coordinate(d) for d, size in sizes]]


@_infer_reverse_type.define_eval
def _evaluate_reverse(ctx: EvalContext, x: Array) -> Array:
    return reverse_axes(x, ctx.attrs["dimensions"])


@dialect.define_op(
    "copy", "mhlo.copy", syntax="{operands} :same", traits=_MOVES | Trait.ANY_TYPES | Trait.DYNAMIC | Trait.IDENTITY
)
def _infer_copy_type(op: Op, x: Type) -> Type:
    return x


@_infer_copy_type.define_eval
def _evaluate_copy(ctx: EvalContext, x: Value) -> Value:
    return x


@dialect.define_op(
    "slice",
    attrs=[
        Attr("starts", "ints", hlo="slice.starts", mlir="start_indices"),
        Attr("limits", "ints", hlo="slice.limits", mlir="limit_indices"),
        Attr("strides", "ints", hlo="slice.strides"),
    ],
    traits=_MOVES | Trait.SELECTS,
)
def _infer_slice_type(op: Op, x: TensorType) -> Type:
    require_lengths(x.rank, **op.attrs)
    ranges = list(zip(*op.attrs.values()))
    for (start, limit, stride), size in zip(ranges, x.shape):
        require(0 <= start <= limit <= size and stride > 0, f"[{start}:{limit}:{stride}] is invalid for size {size}")
    return x.with_shape([len(range(*bounds)) for bounds in ranges])


@_infer_slice_type.define_indexing
def _map_slice_indices(op: Op, operands: Sequence[Op]) -> Sequence[IndexingMap]:
    return [[Coordinate(d, *pair) for d, pair in enumerate(zip(op.attrs["strides"], op.attrs["starts"]))]]


@_infer_slice_type.define_eval
def _evaluate_slice(ctx: EvalContext, x: Array) -> Array:
    return x[tuple(map(slice, *ctx.attrs.values()))]


@dialect.define_op(
    "concatenate",
    attrs=[Attr("dimension", "int", hlo="dimensions{}")],
    syntax="{operands}, dim = {dimension} :function",
    traits=_MOVES | Trait.DYNAMIC,
)
def _infer_concatenate_type(op: Op, first: TensorType, *rest: TensorType) -> Type:
    axis = op.attrs["dimension"]
    require_dimensions([axis], first.rank)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for x in rest:
        require_same_type(x, first.with_shape((*before, *x.shape[axis : axis + 1], *after)), "other dimensions")
    sizes = [x.shape[axis] for x in (first, *rest)]
    return first.with_shape((*before, DYNAMIC if DYNAMIC in sizes else sum(sizes), *after))


@_infer_concatenate_type.define_indexing
def _map_concatenate_indices(op: Op, operands: Sequence[Op]) -> Sequence[IndexingMap]:
    axis = op.attrs["dimension"]
    starts = itertools.accumulate((x.shape[axis] for x in operands[:-1]), initial=0)
    return [[Coordinate(d, 1, -start * (d == axis)) for d in range(len(op.shape))] for start in starts]


@_infer_concatenate_type.define_eval
def _evaluate_concatenate(ctx: EvalContext, *parts: Array) -> Array:
    return ctx.xp.concatenate(parts, ctx.attrs["dimension"])


@dialect.define_op(
    "pad",
    attrs=[
        Attr("low", "ints", hlo="padding.low", mlir="edge_padding_low"),
        Attr("high", "ints", hlo="padding.high", mlir="edge_padding_high"),
        Attr("interior", "ints", hlo="padding.interior", mlir="interior_padding"),
    ],
    syntax="{operands}, low = {low}, high = {high}, interior = {interior} :function",
    traits=_MOVES,
)
def _infer_pad_type(op: Op, x: TensorType, fill: TensorType) -> Type:
    require_same_type(fill, x.with_shape(()), "padding value and operand elements")
    require_lengths(x.rank, **op.attrs)
    require(min(op.attrs["interior"], default=0) >= 0, f"interior padding {op.attrs['interior']} cannot be negative")
    shape = [
        low + get_dilated_size(n, interior_size + 1) + high
        for n, low, high, interior_size in zip(x.shape, *op.attrs.values())
    ]
    require(min(shape, default=0) >= 0, f"padding {x} gives the negative sizes {shape}")
    return x.with_shape(shape)


@_infer_pad_type.define_indexing
def _map_pad_indices(op: Op, operands: Sequence[Op]) -> Sequence[IndexingMap]:
    pairs = enumerate(zip(op.attrs["low"], op.attrs["interior"]))
    return [[Coordinate(d, 1, -low, interior + 1) for d, (low, interior) in pairs], []]


@_infer_pad_type.define_eval
def _evaluate_pad(ctx: EvalContext, x: Array, fill: Array) -> Array:
    low, high, interior = ctx.attrs.values()
    return pad_array(ctx.xp, x, fill, low, high, [interior_size + 1 for interior_size in interior])
