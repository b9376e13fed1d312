"""Reductions over dimensions and over windows."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from passlens.compiler.ir import Op, TensorType, Type
from passlens.compiler.ir.dtypes import PRED
from passlens.compiler.ir.types import count_elements
from passlens.compiler.ops import Array, Attr, Dialect, EvalContext, Trait, Value
from passlens.compiler.ops.combiners import (
    Arrays,
    Combiner,
    get_combiner_kind,
    infer_combiner_types,
    pack_shaped_types,
    pack_values,
)
from passlens.compiler.ops.constraints import (
    get_other_dimensions,
    require,
    require_dimensions,
    require_param_types,
    require_result_type,
    require_same_type,
    take_at,
)
from passlens.compiler.ops.indexing import (
    ElementContext,
    ElementIndex,
    IndexingMap,
    Terms,
    broadcast_terms,
    delinearize_coordinates,
    fill_whole_dimensions,
    map_dimensions,
    map_elementwise,
    map_rows,
)
from passlens.compiler.ops.windows import Window, create_window_attrs

dialect = Dialect()

_TRAITS = Trait.COMBINERS | Trait.EXACT
_MAX_SELECTION_COUNT = 1024
"""Beyond this many comparisons for each element, select-and-scatter is sampled by whole rows."""


def _check_reduction(op: Op, operands: tuple[TensorType, ...]) -> list[TensorType]:
    count = len(operands) // 2
    require(len(operands) == 2 * count, f"each input needs an init value, but there are {len(operands)} operands")
    for x, init in zip(operands, operands[count:]):
        require_same_type(init, x.with_shape(()), "init value and input elements")
    return infer_combiner_types(op.regions[0], operands[:count])


def _prepare_reduction(ctx: EvalContext, operands: Arrays) -> tuple[Combiner, Arrays, Arrays]:
    combiner, count = Combiner(ctx, ctx.op.regions[0]), len(operands) // 2
    return combiner, combiner.promote_arrays(operands[:count]), combiner.promote_arrays(operands[count:])


@dialect.define_op(
    "reduce",
    attrs=[Attr("dimensions", "ints")],
    regions=("to_apply",),
    traits=_TRAITS | Trait.DYNAMIC,
    count_flops=lambda op, x, *rest: count_elements(x),
)
def _infer_reduce_type(op: Op, x: TensorType, *rest: TensorType) -> Type:
    require_dimensions(op.attrs["dimensions"], x.rank)
    return pack_shaped_types(
        _check_reduction(op, (x, *rest)), take_at(x.shape, get_other_dimensions(x.rank, op.attrs["dimensions"]))
    )


@_infer_reduce_type.define_eval
def _evaluate_reduce(ctx: EvalContext, *operands: Array) -> Value:
    combiner, inputs, inits = _prepare_reduction(ctx, operands)
    return pack_values(combiner.reduce_axes(inputs, inits, ctx.attrs["dimensions"]))


@_infer_reduce_type.define_indexing
def _map_reduce_indices(op: Op, operands: Sequence[Op]) -> Sequence[IndexingMap]:
    rank, count = len(operands[0].shape), len(operands) // 2
    kept = get_other_dimensions(rank, op.attrs["dimensions"])
    rows = map_dimensions(kept.index(d) if d in kept else None for d in range(rank))
    return [*[rows] * count, *[()] * count, *[map_rows(len(kept))] * (count - 1)]


def _read_terms(ctx: ElementContext, terms: Terms, index: ElementIndex, is_inside: Array = None) -> list[Array]:
    """Return the inputs at `index` in one shape, with `terms` on the first axis, and then the initial values."""
    count, scalar = len(ctx.operands) // 2, ctx.index.with_coordinates(())
    inits = [ctx.read_operand(count + position, scalar) for position in range(count)]
    inputs = [ctx.read_operand(position, index) if terms.size else inits[position] for position in range(count)]
    if is_inside is not None:
        inputs = [np.where(is_inside, x, init) for x, init in zip(inputs, inits)]
    if terms.weights is not None and get_combiner_kind(ctx.op.regions[0]) == "add":
        inputs = [x * terms.weights.astype(x.dtype) for x in inputs]
    arrays = np.broadcast_arrays(*(broadcast_terms(x, terms, ctx.index) for x in (*inputs, *inits)))
    return [*arrays[:count], *inits]


@_infer_reduce_type.define_elements
def _evaluate_reduce_elements(ctx: ElementContext) -> Array:
    terms = ctx.select_terms(take_at(ctx.operands[0].shape, sorted(ctx.op.attrs["dimensions"])))
    index = fill_whole_dimensions(_map_reduce_indices(ctx.op, ctx.operands)[0], ctx.index, terms.coordinates)
    arrays, count = _read_terms(ctx, terms, index), len(ctx.operands) // 2
    shape = arrays[0].shape[1:]
    inits = [np.broadcast_to(x, shape) if x.ndim else x for x in arrays[count:]]
    return ctx.evaluate_batch([*arrays[:count], *inits], shape, dimensions=(0,))[ctx.part]


def _get_window(op: Op) -> Window:
    return Window.from_attrs(op.attrs, op.attrs["size"])


@dialect.define_op(
    "reduce-window",
    attrs=create_window_attrs("window_dimensions", "base_dilations", "window_dilations"),
    regions=("to_apply",),
    traits=_TRAITS,
    count_flops=lambda op, *operands: count_elements(op.type) * math.prod(op.attrs["size"]),
)
def _infer_reduce_window_type(op: Op, x: TensorType, *rest: TensorType) -> Type:
    require(min(op.attrs["size"], default=1) > 0, f"the window sizes {op.attrs['size']} must be positive")
    return pack_shaped_types(_check_reduction(op, (x, *rest)), _get_window(op).infer_output_shape(x.shape))


def _iter_window_offsets(window: Window) -> "itertools.product[tuple[int, ...]]":
    return itertools.product(*map(range, window.size))


def _reduce_along(combiner: Combiner, arrays: Arrays, axis: int, window: Window, count: int) -> Arrays:
    """Reduce windows along the padded `axis` by doubling, so that a cumulative sum costs O(n log n)."""

    def slice_axis(arrays: Arrays, start: int, stop: int | None, step: int = 1) -> Arrays:
        return [x[(slice(None),) * axis + (slice(start, stop, step),)] for x in arrays]

    size, stride, dilation = window.size[axis], window.strides[axis], window.rhs_dilation[axis]
    total: Arrays = ()
    offset = 0
    for level in range(size.bit_length()):
        span = dilation << level
        if size >> level & 1:
            part = slice_axis(arrays, offset, offset + (count - 1) * stride + 1, stride)
            total, offset = combiner(total, part) if total else part, offset + span
        if size >> level + 1:
            arrays = combiner(slice_axis(arrays, 0, -span), slice_axis(arrays, span, None))
    return total


@_infer_reduce_window_type.define_eval
def _evaluate_reduce_window(ctx: EvalContext, *operands: Array) -> Value:
    xp, window = ctx.xp, _get_window(ctx.op)
    combiner, inputs, inits = _prepare_reduction(ctx, operands)
    shape = window.infer_output_shape(inputs[0].shape)
    total: Arrays = [xp.broadcast_to(init, shape) for init in inits]
    if 0 in shape:
        return pack_values(total)
    if combiner.combines_in_order(math.prod(window.size)):
        views = [window.get_sliding_view(xp, x, init) for x, init in zip(inputs, inits)]
        for offset in _iter_window_offsets(window):
            total = combiner(total, [view[(..., *offset)] for view in views])
        return pack_values(total)
    inputs = [window.pad_input(xp, x, init) for x, init in zip(inputs, inits)]
    for axis in reversed(range(len(shape))):
        inputs = _reduce_along(combiner, inputs, axis, window, shape[axis])
    return pack_values(combiner(total, inputs))


@_infer_reduce_window_type.define_elements
def _evaluate_reduce_window_elements(ctx: ElementContext) -> Array:
    window, count = _get_window(ctx.op), len(ctx.operands) // 2
    terms = ctx.select_terms(window.size)
    coordinates, is_inside = window.map_to_input(ctx.index.coordinates, terms.coordinates, ctx.operands[0].shape)
    arrays = _read_terms(ctx, terms, ctx.index.with_coordinates(coordinates), is_inside)
    if any(init.ndim for init in arrays[count:]) or not ctx.operands[0].tensor.size:
        return None
    shape = arrays[0].shape[1:]
    inputs = [x.reshape(terms.size, -1) for x in arrays[:count]]
    attrs = {**dict.fromkeys(Window._fields, ()), "size": (terms.size, 1)}
    return ctx.evaluate_batch([*inputs, *arrays[count:]], (1, math.prod(shape)), **attrs)[ctx.part].reshape(shape)


@dialect.define_op(
    "select-and-scatter",
    attrs=create_window_attrs("window_dimensions", None, None),
    regions=("select", "scatter"),
    traits=_TRAITS,
)
def _infer_select_and_scatter_type(op: Op, x: TensorType, source: TensorType, init: TensorType) -> Type:
    require_param_types(op.regions[0], [x.with_shape(())] * 2, "selector")
    require_result_type(op.regions[0], TensorType(PRED), "selector")
    require_same_type(source, x.with_shape(_get_window(op).infer_output_shape(x.shape)), "source and the windows")
    require_same_type(init, x.with_shape(()), "init value and input elements")
    return pack_shaped_types(infer_combiner_types(op.regions[1], [source]), x.shape)


@_infer_select_and_scatter_type.define_indexing
def _map_select_and_scatter_indices(op: Op, operands: Sequence[Op]) -> Sequence[IndexingMap]:
    window = _get_window(op)
    settings = enumerate(zip(window.size, window.strides, window.padding))
    rows = map_rows(len(op.shape), *(d for d, setting in settings if setting != (1, 1, (0, 0))))
    return [rows, rows, ()]


@_infer_select_and_scatter_type.define_eval
def _evaluate_select_and_scatter(ctx: EvalContext, x: Array, source: Array, init: Array) -> Array:
    xp, window = ctx.xp, _get_window(ctx.op)
    select = ctx.evaluator.vectorize_region(ctx.op.regions[0], ctx)
    values = window.get_sliding_view(xp, x, 0)
    positions = window.get_sliding_view(xp, xp.arange(x.size).reshape(x.shape), -1)
    best, selected = xp.zeros(source.shape, x.dtype), xp.full(source.shape, -1)
    for offset in _iter_window_offsets(window):
        value, position = values[(..., *offset)], positions[(..., *offset)]
        is_selected = (position >= 0) & ((selected < 0) | ~select(best, value))
        best, selected = xp.where(is_selected, value, best), xp.where(is_selected, position, selected)
    combiner, has_target = Combiner(ctx, ctx.op.regions[1]), selected >= 0
    targets = combiner.promote_arrays([xp.broadcast_to(init, (x.size,))])
    updates = combiner.promote_arrays([source[has_target]])
    return combiner.scatter_updates(targets, selected[has_target], updates)[0].reshape(x.shape)


@_infer_select_and_scatter_type.define_elements
def _evaluate_select_and_scatter_elements(ctx: ElementContext) -> Array:
    """Repeats the selection in each window that covers the requested elements, which lie along a new leading axis."""
    window, index, (x, source, _) = _get_window(ctx.op), ctx.index, ctx.operands
    counts = [-(-size // stride) for size, stride in zip(window.size, window.strides)]
    if math.prod(counts) * math.prod(window.size) > _MAX_SELECTION_COUNT or not source.tensor.size:
        return None
    site, positions, is_covering = EvalContext(ctx.op, ctx.op.attrs, np, ctx.evaluator, {}, {}), [], np.True_
    steps = delinearize_coordinates(np.arange(math.prod(counts)).reshape(-1, *(1,) * len(index.shape)), counts)
    for d, (coordinate, step) in enumerate(zip(index.coordinates, steps)):
        position = (coordinate + window.padding[d][0]) // window.strides[d] - (counts[d] - 1) + step
        positions.append(np.asarray(np.clip(position, 0, source.shape[d] - 1)))
        is_covering = is_covering & (positions[-1] == position)
    select = ctx.evaluator.vectorize_region(ctx.op.regions[0], site)
    best, has_best, is_best = None, np.asarray(False), np.asarray(False)
    for offset in _iter_window_offsets(window):
        coordinates, is_inside = window.map_to_input(positions, offset, x.shape)
        value = ctx.read_operand(0, index.with_coordinates(map(np.asarray, coordinates)))
        best = value if best is None else best
        is_selected = is_inside & (~has_best | ~select(*np.broadcast_arrays(best, value)))
        is_requested = functools.reduce(np.logical_and, map(np.equal, coordinates, index.coordinates), np.True_)
        best, is_best = np.where(is_selected, value, best), np.where(is_selected, is_requested, is_best)
        has_best = has_best | is_inside
    combiner, shape = Combiner(site, ctx.op.regions[1]), (math.prod(counts), *index.shape)
    total = combiner.promote_arrays([np.broadcast_to(ctx.read_operand(2, index.with_coordinates(())), index.shape)])[0]
    updates = combiner.promote_arrays([np.broadcast_to(ctx.read_operand(1, index.with_coordinates(positions)), shape)])
    for update, is_update in zip(updates[0], np.broadcast_to(is_best & is_covering, shape)):
        total = np.where(is_update, combiner([total], [np.asarray(update)])[0], total)
    return total


@dialect.define_op("map", attrs=[Attr("dimensions", "ints", ())], regions=("to_apply",), traits=_TRAITS | Trait.DYNAMIC)
def _infer_map_type(op: Op, *inputs: TensorType) -> Type:
    require_param_types(op.regions[0], [x.with_shape(()) for x in inputs], "mapped function")
    require_result_type(op.regions[0], TensorType(op.dtype), "mapped function")
    for x in inputs:
        require_same_type(x.with_dtype(op.dtype), op.type, "input and the result, apart from element types,")
    return op.type


@_infer_map_type.define_eval
def _evaluate_map(ctx: EvalContext, *inputs: Array) -> Array:
    result = ctx.evaluator.vectorize_region(ctx.op.regions[0], ctx)(*inputs)
    return result if inputs else ctx.xp.broadcast_to(result, ctx.shape)


_infer_map_type.define_indexing(map_elementwise)
