"""Reading and writing at indices that are known only at run time."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from passlens.compiler.ir import Attrs, Op, Shape, TensorType, Type
from passlens.compiler.ops import Array, Attr, Dialect, EvalContext, Trait, Value
from passlens.compiler.ops.combiners import Combiner, infer_combiner_types, pack_shaped_types, pack_values
from passlens.compiler.ops.constraints import (
    get_other_dimensions,
    invert_permutation,
    require,
    require_dimensions,
    require_index,
    require_lengths,
    require_same_type,
    take_at,
)
from passlens.compiler.ops.indexing import (
    ZERO,
    Coordinate,
    ElementContext,
    apply_coordinate,
    choose_elements,
    read_per_device,
)
from passlens.compiler.ops.unspecified_behavior import UPDATE_ORDER
from passlens.compiler.ops.windows import Window

from .data_movement import create_iota
from .scatter_windows import WindowSearch, clamp_start

dialect = Dialect()


def _check_starts(x: TensorType, starts: Sequence[TensorType], sizes: Shape) -> None:
    require_lengths(x.rank, start_indices=starts, sizes=sizes)
    for start in starts:
        require_index(start)
    require(all(0 <= size <= n for size, n in zip(sizes, x.shape)), f"a slice of {list(sizes)} does not fit in {x}")


def _clamp_slices(ctx: EvalContext, shape: Shape, starts: Sequence[Array], sizes: Shape) -> tuple[slice, ...]:
    offsets = [max(0, min(ctx.to_python(start), n - size)) for start, n, size in zip(starts, shape, sizes)]
    return tuple(slice(offset, offset + size) for offset, size in zip(offsets, sizes))


@dialect.define_op(
    "dynamic-slice",
    attrs=[Attr("sizes", "ints", hlo="dynamic_slice_sizes", mlir="slice_sizes")],
    syntax="{operands}, sizes = {sizes} :function",
    traits=Trait.SELECTS,
)
def _infer_dynamic_slice_type(op: Op, x: TensorType, *starts: TensorType) -> Type:
    _check_starts(x, starts, op.attrs["sizes"])
    return x.with_shape(op.attrs["sizes"])


@_infer_dynamic_slice_type.define_eval
def _evaluate_dynamic_slice(ctx: EvalContext, x: Array, *starts: Array) -> Array:
    return x[_clamp_slices(ctx, x.shape, starts, ctx.attrs["sizes"])]


def _read_starts(ctx: ElementContext, sizes: Shape) -> list[Array]:
    """Return the clamped start indices, which are the last operands, of a slice of `sizes`."""
    first, scalar = len(ctx.operands) - len(sizes), ctx.index.with_coordinates(())
    limits = (n - size for n, size in zip(ctx.operands[0].shape, sizes))
    return [clamp_start(ctx.read_operand(first + d, scalar), n) if n else ZERO for d, n in enumerate(limits)]


@_infer_dynamic_slice_type.define_elements
def _evaluate_dynamic_slice_elements(ctx: ElementContext) -> Array:
    pairs = zip(ctx.index.coordinates, _read_starts(ctx, ctx.op.shape))
    return ctx.read_operand(0, ctx.index.with_coordinates(x + start for x, start in pairs))


@dialect.define_op("dynamic-update-slice", syntax="{operands} :function", traits=Trait.MOVES)
def _infer_dynamic_update_slice_type(op: Op, x: TensorType, update: TensorType, *starts: TensorType) -> Type:
    require_same_type(x.with_shape(()), update.with_shape(()), "elements")
    _check_starts(x, starts, update.shape)
    return x


@_infer_dynamic_update_slice_type.define_eval
def _evaluate_dynamic_update_slice(ctx: EvalContext, x: Array, update: Array, *starts: Array) -> Array:
    result = ctx.xp.array(x)
    result[_clamp_slices(ctx, x.shape, starts, update.shape)] = update
    return result


@_infer_dynamic_update_slice_type.define_elements
def _evaluate_dynamic_update_slice_elements(ctx: ElementContext) -> Array:
    sizes, coordinates, conditions = ctx.operands[1].shape, list[Array](), list[Array]()
    for x, start, size, n in zip(ctx.index.coordinates, _read_starts(ctx, sizes), sizes, ctx.op.shape):
        if size < n:
            x, is_inside = apply_coordinate(Coordinate(0), x - start, size)
            conditions.append(is_inside)
            ctx.note_branch(ctx.index.coordinates[len(coordinates)] < start)
        coordinates.append(x)
    return choose_elements(ctx, [(1, ctx.index.with_coordinates(coordinates), conditions), (0, ctx.index, [])])


def _create_dimension_attrs(group: str, **text_names: str) -> list[Attr]:
    """Return the dimension-number attributes of gather or scatter, which differ only in `text_names`."""
    lists = [
        Attr(name, "ints", (), text_name, f"{group}/{text_name}", is_always_written="batching" not in name)
        for name, text_name in text_names.items()
    ]
    vector = Attr("index_vector_dim", "int", 0, mlir=f"{group}/index_vector_dim", is_always_written=True)
    return [*lists, vector, Attr("indices_are_sorted", "bool", False)]


def _infer_windowed_shape(attrs: Attrs, x: TensorType, indices: TensorType, window: Sequence[int]) -> Shape:
    """Verify the dimension numbers in `attrs`, and return the shape of the batch of windows."""
    vector, batching = attrs["index_vector_dim"], attrs["operand_batching"]
    require(
        indices.dtype.is_integer and 0 <= vector <= indices.rank, f"{indices} is invalid for index_vector_dim {vector}"
    )
    require_lengths((*indices.shape, 1)[vector], index_map=attrs["index_map"])
    require_dimensions(attrs["index_map"] + batching, x.rank, "indexed and batching dimensions")
    require_dimensions(attrs["collapsed"] + batching, x.rank, "collapsed and batching dimensions")
    require_dimensions((*attrs["index_batching"], vector), indices.rank + 1, "indices' batching dimensions")
    sizes, index_sizes = take_at(x.shape, batching), take_at(indices.shape, attrs["index_batching"])
    require(sizes == index_sizes, f"operand batch sizes {list(sizes)} must equal index batch sizes {list(index_sizes)}")
    require_lengths(x.rank - len(attrs["collapsed"] + batching), window_dimensions=attrs["window_dims"])
    batch = take_at(indices.shape, get_other_dimensions(indices.rank, [vector]))
    require_dimensions(attrs["window_dims"], len(batch) + len(window), "window dimensions")
    return take_at((*batch, *window), invert_permutation(_get_batch_first_order(attrs, len(batch) + len(window))))


def _get_batch_first_order(attrs: Attrs, rank: int) -> tuple[int, ...]:
    return (*get_other_dimensions(rank, attrs["window_dims"]), *attrs["window_dims"])


def _get_window_dimensions(attrs: Attrs, rank: int) -> tuple[int, ...]:
    """Return the operand dimensions that are neither collapsed nor batching dimensions."""
    return get_other_dimensions(rank, attrs["collapsed"], attrs["operand_batching"])


def _compute_starts(xp: Any, attrs: Attrs, indices: Array, rank: int) -> tuple[list[Array], Shape]:
    """Return the windows' start indices in each operand dimension, and the shape of the batch of windows."""
    vector = attrs["index_vector_dim"]
    indices = indices[..., None] if vector == indices.ndim else xp.moveaxis(indices, vector, -1)
    if indices.dtype == np.uint64:
        indices = xp.minimum(indices, 1 << 62)
    batch = indices.shape[:-1]
    starts = [xp.zeros((1,) * len(batch), np.int64)] * rank
    for component, dimension in enumerate(attrs["index_map"]):
        starts[dimension] = indices[..., component].astype(np.int64)
    for dimension, source in zip(attrs["operand_batching"], attrs["index_batching"]):
        axis = source - (source > vector)
        starts[dimension] = create_iota(xp, batch[axis], axis, len(batch))
    return starts, batch


GATHER_ATTRS = _create_dimension_attrs(
    "dimension_numbers/gather",
    window_dims="offset_dims",
    collapsed="collapsed_slice_dims",
    operand_batching="operand_batching_dims",
    index_batching="start_indices_batching_dims",
    index_map="start_index_map",
)


@dialect.define_op("gather", attrs=[*GATHER_ATTRS, Attr("slice_sizes", "ints")], traits=Trait.SELECTS)
def _infer_gather_type(op: Op, x: TensorType, indices: TensorType) -> Type:
    sizes, window_dims = op.attrs["slice_sizes"], _get_window_dimensions(op.attrs, x.rank)
    require_lengths(x.rank, slice_sizes=sizes)
    is_valid = all(
        0 <= size <= (n if d in window_dims else min(n, 1)) for d, (size, n) in enumerate(zip(sizes, x.shape))
    )
    require(is_valid, f"slices of {list(sizes)} do not fit in {x}, or a collapsed dimension is over 1")
    return x.with_shape(_infer_windowed_shape(op.attrs, x, indices, take_at(sizes, window_dims)))


def _gather_slices(ctx: EvalContext, x: Array, indices: Array, sizes: Shape) -> Array:
    """Return the slices of `x` of shape `sizes` at `indices`, which are clamped so that each is in bounds."""
    xp, attrs = ctx.xp, ctx.attrs
    starts, batch = _compute_starts(xp, attrs, indices, x.ndim)
    shape = (*batch, *take_at(sizes, _get_window_dimensions(attrs, x.ndim)))
    if 0 in shape or 0 in sizes:
        slices = xp.zeros(shape, x.dtype)
    else:
        ones = (1,) * x.ndim
        windows = Window(sizes, ones, ((0, 0),) * x.ndim, ones, ones).get_sliding_view(xp, x, 0)
        clamped = tuple(xp.clip(start, 0, n - size) for start, n, size in zip(starts, x.shape, sizes))
        slices = xp.broadcast_to(windows[clamped], (*batch, *sizes)).reshape(shape)
    return slices.transpose(invert_permutation(_get_batch_first_order(attrs, len(shape))))


@_infer_gather_type.define_eval
def _evaluate_gather(ctx: EvalContext, x: Array, indices: Array) -> Array:
    return _gather_slices(ctx, x, indices, ctx.attrs["slice_sizes"])


def _read_index_vectors(ctx: ElementContext, position: int, batch: Sequence[Array]) -> dict[int, Array]:
    """Return the start in each indexed or batching dimension of the windows at `batch`, from operand `position`."""
    attrs, rank = ctx.op.attrs, len(ctx.operands[position].shape)
    vector, starts = attrs["index_vector_dim"], {}
    for component, dimension in enumerate(attrs["index_map"]):
        coordinates = [*batch[:vector], np.asarray(component), *batch[vector:]][:rank]
        starts[dimension] = ctx.read_operand(position, ctx.index.with_coordinates(coordinates))
    sources = (batch[source - (source > vector)] for source in attrs["index_batching"])
    return starts | dict(zip(attrs["operand_batching"], sources))


@_infer_gather_type.define_elements
def _evaluate_gather_elements(ctx: ElementContext) -> Array:
    attrs, shape, position = ctx.op.attrs, ctx.operands[0].shape, ctx.index.coordinates
    if 0 in attrs["slice_sizes"]:
        return None
    starts = _read_index_vectors(ctx, 1, take_at(position, get_other_dimensions(len(position), attrs["window_dims"])))
    offsets = dict(zip(_get_window_dimensions(attrs, len(shape)), take_at(position, attrs["window_dims"])))
    coordinates = [offsets.get(d, ZERO) for d in range(len(shape))]
    for d, start in starts.items():
        coordinates[d] = coordinates[d] + clamp_start(start, shape[d] - attrs["slice_sizes"][d])
    return ctx.read_operand(0, ctx.index.with_coordinates(coordinates))


@dialect.define_op(
    "scatter",
    attrs=[
        *_create_dimension_attrs(
            "scatter_dimension_numbers/scatter",
            window_dims="update_window_dims",
            collapsed="inserted_window_dims",
            operand_batching="input_batching_dims",
            index_batching="scatter_indices_batching_dims",
            index_map="scatter_dims_to_operand_dims",
        ),
        Attr("unique_indices", "bool", False),
    ],
    regions=("to_apply",),
    traits=Trait.COMBINERS | Trait.EXACT,
    unspecified=UPDATE_ORDER,
)
def _infer_scatter_type(op: Op, x: TensorType, *rest: TensorType) -> Type:
    count = len(rest) // 2
    require(count and len(rest) == 2 * count, f"scatter takes 2n + 1 operands for n inputs, not {len(rest) + 1}")
    inputs, indices, updates = (x, *rest[: count - 1]), rest[count - 1], rest[count:]
    require_dimensions(op.attrs["window_dims"], updates[0].rank, "window dimensions")
    window = take_at(updates[0].shape, op.attrs["window_dims"])
    shape = _infer_windowed_shape(op.attrs, x, indices, window)
    for target, update in zip(inputs, updates):
        require_same_type(update, target.with_shape(shape), "updates and the windows")
    bounds = take_at(x.shape, _get_window_dimensions(op.attrs, x.rank))
    require(all(size <= n for size, n in zip(window, bounds)), f"a window of {list(window)} does not fit in {x}")
    return pack_shaped_types(infer_combiner_types(op.regions[0], inputs), x.shape)


@_infer_scatter_type.define_eval
def _evaluate_scatter(ctx: EvalContext, *operands: Array) -> Value:
    """As in XLA, a window that is partly out of bounds is skipped entirely."""
    xp, attrs, count = ctx.xp, ctx.attrs, len(operands) // 2
    shape, combiner = operands[0].shape, Combiner(ctx, ctx.op.regions[0])
    starts, batch = _compute_starts(xp, attrs, operands[count], len(shape))
    updates = [x.transpose(_get_batch_first_order(attrs, x.ndim)) for x in operands[count + 1 :]]
    sizes = dict(zip(_get_window_dimensions(attrs, len(shape)), updates[0].shape[len(batch) :]))
    origins, offsets, in_bounds = xp.zeros(batch, np.int64), xp.zeros(1, np.int64), xp.ones(batch, bool)
    for dimension, start in enumerate(starts):
        size, stride = sizes.get(dimension, 1), math.prod(shape[dimension + 1 :])
        origins = origins + start * stride
        offsets = (offsets[:, None] + xp.arange(size) * stride).reshape(-1)
        in_bounds = in_bounds & (start >= 0) & (start <= shape[dimension] - size)
    selection = slice(None) if ctx.to_python(in_bounds.all()) else in_bounds.reshape(-1)
    indices = (origins.reshape(-1)[selection][:, None] + offsets).reshape(-1)
    updates = [x.reshape(in_bounds.size, offsets.size)[selection].reshape(-1) for x in updates]
    targets = combiner.promote_arrays([x.reshape(-1) for x in operands[:count]])
    return pack_values(
        [x.reshape(shape) for x in combiner.scatter_updates(targets, indices, combiner.promote_arrays(updates))]
    )


@_infer_scatter_type.define_elements
def _evaluate_scatter_elements(ctx: ElementContext) -> Array:
    """Scatters the updates that hit the requested elements into a flat array of those."""
    attrs, count, index = ctx.op.attrs, len(ctx.operands) // 2, ctx.index
    if index.device is not None and index.device.ndim:
        return read_per_device(index, ctx.read_result)
    shape, update_shape = ctx.operands[0].shape, ctx.operands[-1].shape
    if 0 in update_shape:
        return None
    order = _get_batch_first_order(attrs, len(update_shape))
    window_dimensions = _get_window_dimensions(attrs, len(shape))
    window_sizes = dict(zip(window_dimensions, take_at(update_shape, attrs["window_dims"])))
    batch_shape = take_at(update_shape, order[: len(order) - len(window_dimensions)])
    sizes = tuple(window_sizes.get(d, 1) for d in range(len(shape)))
    search = WindowSearch(ctx, sizes, batch_shape, partial(_read_index_vectors, ctx, count))
    batch, offsets, is_inside = search.find_windows()
    is_inside = np.broadcast_to(is_inside, np.broadcast_shapes(is_inside.shape, index.shape))
    (targets,) = np.nonzero(is_inside.reshape(-1))
    coordinates = take_at([*batch, *take_at(offsets, window_dimensions)], invert_permutation(order))
    update_index = index.with_coordinates(np.broadcast_to(x, is_inside.shape)[is_inside] for x in coordinates)
    if not targets.size:
        return ctx.read_operand(ctx.part, index)
    inputs = [np.broadcast_to(ctx.read_operand(i, index), index.shape).reshape(-1) for i in range(count)]
    updates = [np.broadcast_to(ctx.read_operand(count + 1 + i, update_index), targets.shape) for i in range(count)]
    numbers = {"window_dims": (), "collapsed": (0,), "index_map": (0,), "operand_batching": (), "index_batching": ()}
    arrays = [*inputs, targets % inputs[0].size, *updates]
    return ctx.evaluate_batch(arrays, inputs[0].shape, index_vector_dim=1, **numbers)[ctx.part].reshape(index.shape)
