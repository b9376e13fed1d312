"""The custom calls to CUB that XLA:GPU rewrites prefix sums and large sorts to."""

from collections.abc import Sequence

from passlens.compiler.dialects.hlo.conversions import get_major_to_minor
from passlens.compiler.ir import Op
from passlens.compiler.ops import Array, Dialect, EvalContext, Value
from passlens.compiler.ops.constraints import invert_permutation
from passlens.compiler.ops.custom_calls import append_scratch, parse_backend_config
from passlens.compiler.ops.indexing import IndexingMap, map_rows
from passlens.compiler.ops.numerics import argsort_stable, get_total_order_key

dialect = Dialect()

_PREFIX = "xla.gpu.ext.cub_"
_UNASSIGNED = "_unassigned_scratch_size"
_SORT_TARGETS = (
    *(f"{_PREFIX}sort{kind}" for kind in ("_keys", "_pairs")),
    *(f"{_PREFIX}sort{kind}{_UNASSIGNED}" for kind in ("", "_keys", "_pairs")),
    "__cub$DeviceRadixSort",
    "__cub$DeviceRadixSortUnassignedScratchSize",
)


@dialect.custom_calls.register_handler(f"{_PREFIX}scan", f"{_PREFIX}scan{_UNASSIGNED}")
def evaluate_cub_scan(ctx: EvalContext, x: Array) -> Value:
    """Return the inclusive prefix sums along the rows of `x`, viewed in memory order as (column, row, vector)."""
    config, order = parse_backend_config(ctx.op), get_major_to_minor(ctx.get_operand(0))
    if config["kind"] not in ("SUM", "1"):
        raise ValueError(f"unknown scan kind {config['kind']}")
    physical = x.transpose(order)
    rows = physical.reshape([int(config[f"{name}_length"]) for name in ("column", "row", "vector")])
    step = -1 if config.get("is_reverse") == "true" else 1
    sums = ctx.xp.cumsum(rows[:, ::step], 1, x.dtype)[:, ::step]
    return append_scratch(ctx, sums.reshape(physical.shape).transpose(invert_permutation(order)))


@dialect.custom_call_indexing.register_handler(*_SORT_TARGETS)
def _map_sort_indices(op: Op, operands: Sequence[Op]) -> Sequence[IndexingMap]:
    rank = len(operands[0].shape)
    return [map_rows(rank, rank - 1)] * (2 * len(operands) - 1)


@dialect.custom_calls.register_handler(*_SORT_TARGETS)
def evaluate_cub_sort(ctx: EvalContext, keys: Array, *values: Array) -> Value:
    """Return `keys` and `values`, stably sorted by `keys` along the last dimension.

    Floats are ordered by their bits, so a NaN is at the end that its sign gives, except that -0 equals +0.
    """
    ranks = get_total_order_key(ctx.xp.where(keys == 0, 0, keys))
    order = argsort_stable(ctx.xp, ~ranks if parse_backend_config(ctx.op).get("descending") == "true" else ranks)
    return append_scratch(ctx, *(ctx.xp.take_along_axis(x, order, -1) for x in (keys, *values)))
