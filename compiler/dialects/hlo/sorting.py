"""Sorting with any comparator, and top-k."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from passlens.compiler.ir import Op, Region, Results, TensorType, Type
from passlens.compiler.ir.dtypes import PRED, S32
from passlens.compiler.ir.types import pack_types
from passlens.compiler.ops import Array, Attr, Dialect, EvalContext, Trait, Value
from passlens.compiler.ops.combiners import MAX_SEQUENTIAL_LENGTH, Arrays, pack_values
from passlens.compiler.ops.constraints import require, require_param_types, require_result_type, require_same_type
from passlens.compiler.ops.custom_calls import append_scratch, get_result_types, parse_backend_config
from passlens.compiler.ops.indexing import IndexingMap, map_rows
from passlens.compiler.ops.numerics import argsort_stable, get_total_order_key
from passlens.compiler.ops.unspecified_behavior import UNSTABLE_TIES

from .elementwise import is_total_order

dialect = Dialect()


@dialect.define_op(
    "sort",
    attrs=[Attr("dimension", "int", -1, hlo="dimensions{}", is_always_written=True), Attr("is_stable", "bool", False)],
    regions=("to_apply",),
    traits=Trait.COMBINERS | Trait.EXACT | Trait.DYNAMIC,
    unspecified=UNSTABLE_TIES,
)
def _infer_sort_type(op: Op, first: TensorType, *rest: TensorType) -> Type:
    require(-first.rank <= op.attrs["dimension"] < first.rank, f"{first} has no dimension {op.attrs['dimension']}")
    for x in rest:
        require_same_type(x.with_dtype(first.dtype), first, "inputs, apart from element types,")
    require_param_types(op.regions[0], [x.with_shape(()) for x in (first, *rest) for _ in range(2)], "comparator")
    require_result_type(op.regions[0], TensorType(PRED), "comparator")
    return pack_types((first, *rest))


class _Key(NamedTuple):
    """A comparison in a comparator of the form `key(left) < key(right)` or `>`, for one function `key`."""

    compare: Op
    is_descending: bool
    operand: int
    """The index of the first sort operand that the key depends on."""


def _find_sort_keys(region: Region) -> list[_Key]:
    """Return the distinct keys that the comparator `region` compares, in instruction order."""
    numbers: dict[Hashable, int] = {}
    # For each side: each instruction's value number, and the index of the first sort operand that it reads.
    sides: list[dict[str, tuple[int, int]]] = []
    for side in (0, 1):
        known = {p.name: (n // 2 if n % 2 == side else -1 - side, n // 2) for n, p in enumerate(region.params)}
        for op in region.ops:
            inputs = [known[name] for name in op.inputs]
            number = numbers.setdefault(
                (op.get_signature(), *(n for n, _ in inputs)), len(region.params) + len(numbers)
            )
            known[op.name] = number, min((first for _, first in inputs), default=len(region.params))
        sides.append(known)
    keys: dict[int, _Key] = {}
    for op in region.ops:
        if op.kind == "compare" and op.attrs["direction"] in ("LT", "GT"):
            for side in (0, 1):
                number, operand = sides[side][op.operands[0]]
                if number == sides[1 - side][op.operands[1]][0]:
                    keys.setdefault(number, _Key(op, (op.attrs["direction"] == "GT") != side, operand))
    return list(keys.values())


def _order_by_keys(ctx: EvalContext, rows: Arrays, region: Region, keys: Sequence[_Key]) -> Array:
    """Return the stable permutation that sorts `rows` lexicographically by `keys`."""
    xp, order = ctx.xp, None
    for compare, is_descending, _ in reversed(keys):
        result = replace(region, results=compare.operands[:1], result_types=(region.by_name[compare.operands[0]].type,))
        key = ctx.evaluator.vectorize_region(result, ctx)(*(x for x in rows for _ in range(2)))
        key = get_total_order_key(key) if is_total_order(compare) else key
        if is_descending:
            key = -key if key.dtype.kind == "f" else ~key
        if key.dtype == np.float32:
            key = get_total_order_key(xp.where(key != key, np.nan, key + 0))
        step = argsort_stable(xp, key if order is None else xp.take_along_axis(key, order, -1))
        order = step if order is None else xp.take_along_axis(order, step, -1)
    return order


def _is_stably_sorted(ctx: EvalContext, rows: Arrays, order: Array, precedes: Callable[..., Array]) -> bool:
    ordered = [ctx.xp.take_along_axis(x, order, -1) for x in rows]
    pairs = [(x[..., :-1], x[..., 1:]) for x in ordered]
    forward, backward = (precedes(*(x for pair in pairs for x in pair[::step])) for step in (1, -1))
    return bool(ctx.to_python((~backward & (forward | (order[..., :-1] < order[..., 1:]))).all()))


def _compute_order(ctx: EvalContext, rows: Arrays, region: Region) -> Array:
    """Return the sorting permutation. Try the comparator's keys first, validating them unless one is its root."""
    keys = [] if region.captures else _find_sort_keys(region)
    keys = [key for key in keys if region.by_name[key.compare.operands[0]].dtype.kind != "complex"]
    if root_keys := [key for key in keys if key.compare.name == region.results[0]]:
        return _order_by_keys(ctx, rows, region, root_keys)
    precedes = ctx.evaluator.vectorize_region(region, ctx)
    for step, is_flipped in (
        ((1, False), (-1, False), (1, True)) if keys and rows[0].shape[-1] > MAX_SEQUENTIAL_LENGTH else ()
    ):
        first, *rest = sorted(keys[::step], key=lambda key: key.operand)
        order = _order_by_keys(
            ctx, rows, region, [first._replace(is_descending=first.is_descending != is_flipped), *rest]
        )
        if _is_stably_sorted(ctx, rows, order, precedes):
            return order
    return _order_by_network(ctx, rows, precedes)


def _order_by_network(ctx: EvalContext, rows: Arrays, precedes: Callable[..., Array]) -> Array:
    """Sort indices with a bitonic network, which yields a permutation even if `precedes` is not a strict order."""
    xp, length = ctx.xp, rows[0].shape[-1]
    indices = xp.arange(length)
    order = xp.broadcast_to(indices, rows[0].shape).copy()
    for level in range(1, (length - 1).bit_length() + 1):
        for mask in [(1 << level) - 1, *(1 << step for step in reversed(range(level - 1)))]:
            (low,) = xp.nonzero(((indices ^ mask) > indices) & ((indices ^ mask) < length))
            a, b = order[..., low], order[..., low ^ mask]
            earlier, later = xp.minimum(a, b), xp.maximum(a, b)
            # Testing precedes(later, earlier) keeps the sort stable.
            swap = precedes(*(xp.take_along_axis(x, index, -1) for x in rows for index in (later, earlier)))
            order[..., low], order[..., low ^ mask] = xp.where(swap, later, earlier), xp.where(swap, earlier, later)
    return order


def _sort_arrays(ctx: EvalContext, inputs: Arrays, axis: int, comparator: Region, keep: int | None = None) -> Value:
    xp = ctx.xp
    rows = [xp.moveaxis(x, axis, -1) for x in inputs]
    order = _compute_order(ctx, rows, comparator)
    return pack_values([xp.moveaxis(xp.take_along_axis(x, order[..., :keep], -1), -1, axis) for x in rows])


_infer_sort_type.define_eval(lambda ctx, *inputs: _sort_arrays(ctx, inputs, ctx.attrs["dimension"], ctx.op.regions[0]))


@dialect.custom_calls.register_handler("ApproxTopK", "stablehlo.dynamic_approx_top_k")
def _evaluate_approximate_top_k(ctx: EvalContext, *operands: Array) -> Value:
    """Compute the exact top-k, as XLA does on CPU and GPU. The second half of `operands` are unused init values."""
    functions, axis = ctx.evaluator.module.functions, int(parse_backend_config(ctx.op)["reduction_dim"])
    (comparator,) = ctx.op.regions or [functions[name].body for name in ctx.op.callees]
    return _sort_arrays(ctx, operands[: len(operands) // 2], axis, comparator, get_result_types(ctx.op)[0].shape[axis])


@dialect.define_op(
    "topk",
    "chlo.top_k",
    attrs=[Attr("k", "int"), Attr("largest", "bool", True), Attr("is_stable", "bool", None)],
    syntax="({operands}, k = {k}) :arrow",
    traits=Trait.EXACT,
    label="top-k",
)
def _infer_top_k_type(op: Op, x: TensorType) -> Type:
    require(x.rank and 0 <= op.attrs["k"] <= x.shape[-1], f"k = {op.attrs['k']} is out of range for {x}")
    require(x.dtype.kind != "complex", f"topk cannot order the complex elements of {x}")
    values = x.with_shape((*x.shape[:-1], op.attrs["k"]))
    return Results((values, values.with_dtype(S32)))


def _compute_top_k(ctx: EvalContext, x: Array, k: int, largest: bool = True) -> Value:
    """Return the `k` largest or smallest elements of `x` and their indices; ties go to the lower index."""
    key = get_total_order_key(x)
    order = argsort_stable(ctx.xp, ~key if largest else key, k)
    return ctx.xp.take_along_axis(x, order, -1), order.astype(np.int32)


_infer_top_k_type.define_eval(lambda ctx, x: _compute_top_k(ctx, x, ctx.attrs["k"], ctx.attrs["largest"]))


@dialect.custom_calls.register_handler("TopK", "__gpu$TopK", "mhlo.topk", "stablehlo.dynamic_top_k")
def _evaluate_top_k_call(ctx: EvalContext, x: Array, k: Array = None) -> Value:
    count = get_result_types(ctx.op)[0].shape[-1] if k is None else ctx.to_python(k)
    return append_scratch(ctx, *_compute_top_k(ctx, x, count, parse_backend_config(ctx.op).get("largest") != "false"))


@_infer_sort_type.define_indexing
def _map_sort_indices(op: Op, operands: Sequence[Op]) -> Sequence[IndexingMap]:
    rank = len(operands[0].shape)
    return [map_rows(rank, op.attrs["dimension"] % rank)] * (2 * len(operands) - 1)


@_infer_top_k_type.define_indexing
@dialect.custom_call_indexing.register_handler("TopK", "__gpu$TopK", "mhlo.topk")
def _map_top_k_indices(op: Op, operands: Sequence[Op]) -> Sequence[IndexingMap]:
    (rank,) = (len(x.shape) for x in operands)
    return [map_rows(rank, rank - 1)] * 2
