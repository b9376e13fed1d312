"""Applies a scalar combiner region to arrays, as a reduction along axes or a scatter at indices."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from passlens.compiler.ir import Op, Region, TensorType, Type
from passlens.compiler.ir.types import get_dtype, iter_leaves, pack_types

from .constraints import require, require_param_types
from .eval_context import Array, EvalContext, Value
from .numerics import MAX_SEQUENTIAL_TERMS, argsort_stable, get_total_order_key, round_to_type

type Arrays = Sequence[Array]

MAX_SEQUENTIAL_LENGTH = 32
"""Up to this many elements are combined left to right, as XLA:CPU does. More are combined as a tree."""

SEQUENTIAL_ATTR = "passlens.sequential"
"""If an `EvalContext` has this attribute, its elements are combined sequentially."""
_MAX_SEQUENTIAL = 1 << 16
_MAX_SHORT_AXIS = 8
_UFUNCS = {"add": "add", "multiply": "multiply", "maximum": "maximum", "minimum": "minimum"}
_BOOLEAN = {"and": "multiply", "or": "add", "maximum": "add", "minimum": "multiply", "add": "add"}


def get_combiner_kind(region: Region) -> str | None:
    """Return the kind of the only instruction of `region` if it combines the two parameters in order, else None."""
    if len(region.ops) == 1 and len(region.params) == 2:
        op = region.ops[0]
        if op.operands == tuple(param.name for param in region.params) and region.results == (op.name,):
            return op.kind
    return None


def get_returned_names(region: Region) -> list[str]:
    """Return the names of the results of `region`, looking through a root tuple."""
    root = region.by_name.get(region.results[0]) if len(region.results) == 1 else None
    return list(root.operands if root and root.kind == "tuple" else region.results)


def infer_combiner_types(region: Region, inputs: Sequence[TensorType]) -> list[TensorType]:
    """Verify the combiner `region` against `inputs`, and return its scalar types, which may be wider."""
    scalars = [t for t in iter_leaves(region.type) if isinstance(t, TensorType) and not t.shape]
    require(len(scalars) == len(inputs), f"the combiner must return {len(inputs)} scalars, not {region.type}")
    require_param_types(region, scalars * 2, "combiner")
    for x, scalar in zip(inputs, scalars):
        is_same_kind = x.dtype.kind == scalar.dtype.kind or (x.dtype.is_integer and scalar.dtype.is_integer)
        require(is_same_kind and x.dtype.bits <= scalar.dtype.bits, f"a combiner of {scalar} cannot take {x}")
        is_same_shape = x.shape == inputs[0].shape or not (x.is_static and inputs[0].is_static)
        require(x.rank == inputs[0].rank and is_same_shape, f"the inputs {inputs[0]} and {x} must have one shape")
    return scalars


def pack_shaped_types(scalars: Sequence[TensorType], shape: Sequence[int]) -> Type:
    """Return the result type that has each element type of `scalars` with `shape`."""
    return pack_types([scalar.with_shape(shape) for scalar in scalars])


def pack_values(arrays: Arrays) -> Array | tuple[Array, ...]:
    """Return the only element of `arrays`, or else a tuple of them."""
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def unpack_value(value: Value, count: int) -> Sequence[Value]:
    """Return the `count` results that `pack_values` packed into `value`."""
    return (value,) if count == 1 else value


def compute_prefix_scan(xp: Any, combine: Callable[[Arrays, Arrays], Arrays], rows: Arrays) -> Arrays:
    """Return the inclusive scan of `rows` along axis 0 by the associative `combine`, in about 2n applications."""
    count = len(rows[0])
    if count < 2:
        return rows
    odd = compute_prefix_scan(xp, combine, combine([x[0 : count - 1 : 2] for x in rows], [x[1::2] for x in rows]))
    even = combine([x[: (count - 1) // 2] for x in odd], [x[2::2] for x in rows])
    totals = [xp.empty(x.shape, x.dtype) for x in rows]
    for total, x, at_odd, at_even in zip(totals, rows, odd, even):
        total[0], total[1::2], total[2::2] = x[0], at_odd, at_even
    return totals


def _has_narrow_float_type(op: Op) -> bool:
    dtype = get_dtype(op.type)
    return dtype is not None and dtype.kind == "float" and dtype.bits < 32


class Combiner:
    def __init__(self, ctx: EvalContext, region: Region) -> None:
        self._ctx, self._xp = ctx, ctx.xp
        self._apply = ctx.evaluator.vectorize_region(region, ctx)
        self._dtypes = [param.dtype for param in region.params[: len(region.params) // 2]]
        table = {"bool": _BOOLEAN, "complex": {"add": "add"}}.get(self._dtypes[0].kind, _UFUNCS)
        self._ufunc = table.get(get_combiner_kind(region) or "")
        self._overwrites = get_returned_names(region) == [param.name for param in region.params[len(self._dtypes) :]]
        self._rounds = self._dtypes[0].is_inexact and self._ufunc in ("add", "multiply") and not ctx.is_float64
        self._is_sequential = SEQUENTIAL_ATTR in ctx.attrs
        self._rounds_narrowly = not ctx.is_float64 and any(map(_has_narrow_float_type, region.ops))

    def combines_in_order(self, count: int) -> bool:
        """Return whether `count` elements are to be combined left to right, and not as a tree."""
        return count <= (_MAX_SEQUENTIAL if self._is_sequential else MAX_SEQUENTIAL_LENGTH)

    def promote_arrays(self, arrays: Arrays) -> Arrays:
        """Return `arrays` converted to the compute dtypes of the combiner's parameters."""
        return [self._xp.asarray(x, self._ctx.get_compute_dtype(dtype)) for x, dtype in zip(arrays, self._dtypes)]

    def __call__(self, left: Arrays, right: Arrays) -> Arrays:
        result = self._apply(*left, *right)
        return result if isinstance(result, tuple) else (result,)

    def _round_result(self, x: Array) -> Arrays:
        return [round_to_type(self._ctx.device, x, self._dtypes[0], self._ctx.is_float64)]

    def reduce_axes(self, inputs: Arrays, inits: Arrays, axes: Sequence[int]) -> Arrays:
        """Return `inputs` reduced along `axes`, starting from `inits`."""
        xp, shape = self._xp, inputs[0].shape
        kept = [d for d in range(len(shape)) if d not in axes]
        kept_shape = [shape[d] for d in kept]
        total = [xp.broadcast_to(init, kept_shape) for init in inits]
        if inputs[0].size == 0:
            return total
        length = math.prod(shape[d] for d in axes)
        is_short = length <= MAX_SEQUENTIAL_LENGTH and inputs[0].size <= MAX_SEQUENTIAL_TERMS and self._rounds
        # NumPy is slow along a short last axis.
        is_short_axis = length <= _MAX_SHORT_AXIS and inputs[0].size > MAX_SEQUENTIAL_TERMS and len(shape) - 1 in axes
        is_sequential = self._is_sequential and length <= _MAX_SEQUENTIAL
        if self._is_sequential and self._ufunc == "add" and self._dtypes[0].bits >= 32:
            terms = inputs[0].transpose([*sorted(axes), *kept]).reshape(-1, *kept_shape)
            return self(total, [terms.cumsum(0, terms.dtype)[-1, ...]])
        if self._ufunc and not is_short and not is_short_axis and not is_sequential:
            return self(total, self._round_result(self._reduce_natively(inputs[0], tuple(axes))))
        rows = [x.transpose([*sorted(axes), *kept]).reshape(-1, *kept_shape) for x in inputs]
        if self.combines_in_order(length):
            for index in range(len(rows[0])):
                total = list(self(total, [x[index] for x in rows]))
            return total
        while (count := len(rows[0])) > 1:
            pairs = self([x[0 : count - 1 : 2] for x in rows], [x[1::2] for x in rows])
            rows = [xp.concatenate([p, x[-1:]]) for p, x in zip(pairs, rows)] if count % 2 else list(pairs)
        return self(total, [x[0] for x in rows])

    def _fix_zero_sign(self, x: Array, min_max: Callable[[Array], Array]) -> Array:
        """Return `min_max(x)` with -0 ordered below +0, which NumPy and CuPy do not guarantee."""
        result = min_max(x)
        if x.dtype.kind != "f" or not self._ctx.to_python((result == 0).any()):
            return result
        return self._xp.where(
            result == 0, self._xp.where(min_max(get_total_order_key(x)) < 0, -abs(result), abs(result)), result
        )

    def _reduce_natively(self, x: Array, axes: tuple[int, ...]) -> Array:
        if self._ufunc in ("maximum", "minimum"):
            return self._fix_zero_sign(x, lambda keys: keys.max(axes) if self._ufunc == "maximum" else keys.min(axes))
        if x.dtype.kind == "b":
            return x.any(axes) if self._ufunc == "add" else x.all(axes)
        return x.sum(axes, x.dtype) if self._ufunc == "add" else x.prod(axes, x.dtype)

    def scatter_updates(self, targets: Arrays, indices: Array, updates: Arrays) -> Arrays:
        """Return copies of the 1-D `targets`, with each of `updates` combined into the element at `indices`."""
        xp = self._xp
        targets = [x.copy() for x in targets]
        if not indices.size:
            return targets
        # CuPy has `at` only for these types.
        is_native = self._ufunc == "add" and targets[0].dtype.str[1:] in ("f4", "f8", "i4", "u4", "u8")
        # Every back end applies updates one at a time, so a narrow accumulator loses the small ones.
        is_sequential = self._rounds_narrowly and (indices.size <= MAX_SEQUENTIAL_TERMS or self._is_sequential)
        if is_native and not is_sequential:
            xp.add.at(targets[0], indices, updates[0])
            return self._round_result(targets[0])
        if self._overwrites and xp is np:  # NumPy keeps the last value of a repeated index, and CuPy any
            for target, x in zip(targets, updates):
                target[indices] = x
            return targets
        if self._overwrites and indices.size < 1 << 31:
            last = xp.full(targets[0].shape, -1, np.int32)
            xp.maximum.at(last, indices, xp.arange(indices.size, dtype=np.int32))
            return [xp.where(last < 0, target, x.take(last)) for target, x in zip(targets, updates)]
        if self._ufunc and xp is np and not self._rounds and not self._has_signed_zero_ties(targets[0], updates[0]):
            getattr(np, self._ufunc).at(targets[0], indices, updates[0])
            return self._round_result(targets[0])
        order = argsort_stable(xp, indices.astype(np.int32) if targets[0].size < 1 << 31 else indices)
        indices, updates = indices[order], [x[order] for x in updates]
        is_first = xp.concatenate([xp.ones(1, bool), indices[1:] != indices[:-1]])
        rank = xp.arange(indices.size) - xp.nonzero(is_first)[0][is_first.cumsum() - 1]
        rank_count = self._ctx.to_python(rank.max()) + 1
        if rank_count > (_MAX_SEQUENTIAL if is_sequential else MAX_SEQUENTIAL_LENGTH):
            self._merge_runs(updates, rank, rank_count)
            rank_count = 1
        by_rank = argsort_stable(xp, rank.astype(np.int32))
        for start, stop in itertools.pairwise(
            self._ctx.to_python(xp.searchsorted(rank[by_rank], xp.arange(rank_count + 1)))
        ):
            selected = by_rank[start:stop]
            target_indices = indices[selected]
            for target, merged in zip(
                targets, self([x[target_indices] for x in targets], [x[selected] for x in updates])
            ):
                target[target_indices] = merged
        return targets

    def _has_signed_zero_ties(self, *arrays: Array) -> bool:
        """Return whether a maximum or minimum of `arrays` may have to choose between +0 and -0."""
        is_min_max = self._ufunc in ("maximum", "minimum") and arrays[0].dtype.kind == "f"
        return is_min_max and any((get_total_order_key(x) == -1).any() for x in arrays)

    def _merge_runs(self, updates: Arrays, rank: Array, max_length: int) -> None:
        """Tree-reduce each run of `updates` with the same index into the run's first element, in place."""
        for level in range((max_length - 1).bit_length()):
            distance = 1 << level
            (right,) = self._xp.nonzero(rank % (2 * distance) == distance)
            left = right - distance
            for x, merged in zip(updates, self([x[left] for x in updates], [x[right] for x in updates])):
                x[left] = merged
