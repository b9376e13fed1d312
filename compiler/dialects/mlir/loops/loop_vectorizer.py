"""Evaluates the independent iterations of a loop together, as the lanes of arrays.

Each vectorized loop adds a leading axis, so values from enclosing scopes broadcast. Evaluation rules use `Lanes`
through the same methods as a kernel's `Threads`.
"""

import functools
import itertools
import math
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from passlens.compiler.dialects.mlir.affine_maps import (
    LinearForm,
    combine_linear_forms,
    parse_affine_map,
    to_linear_form,
)
from passlens.compiler.dialects.mlir.simt_state import use_lanes
from passlens.compiler.errors import CannotExecute, ProgramFault
from passlens.compiler.ir import VOID, Literal, Op, Region, ScalarType, Shape
from passlens.compiler.ir.types import iter_leaves
from passlens.compiler.ops import Array, EvalContext, Trait, Value
from passlens.compiler.ops.op_queries import has_trait

MAX_LANES = 1 << 21
_MAX_ITERATIONS = 1 << 32
_MIN_LANES = 3
_LOADS, _STORES = ("memref.load", "affine.load"), ("memref.store", "affine.store")
_ARITHMETIC = {"arith.addi": "+", "arith.subi": "-", "arith.muli": "*"}
_LANE_WISE = {
    *_LOADS,
    *_STORES,
    *("arith.constant", "get-tuple-element", "tensor.extract", "linalg.index", "cf.assert", "ub.poison"),
    *(f"scf.{name}" for name in ("if", "for", "while", "parallel", "reduce", "index_switch", "forall.in_parallel")),
    *(f"affine.{name}" for name in ("apply", "min", "max", "if", "for", "parallel", "delinearize_index")),
}


class Lanes:
    def __init__(self, xp: Any, shape: Shape = (), index: Sequence[Array] = (), mask: Array | None = None) -> None:
        self._xp, self.shape, self.index, self.mask = xp, shape, index, mask
        """`index` holds the loop indices of the enclosing structured operation."""

    def allocate_private(self, shape: Shape, dtype: Any) -> Array:
        """Return a zeroed buffer of `shape` and `dtype`. A body that allocates has only one lane."""
        return self._xp.zeros(shape, dtype)

    def apply_mask(self, condition: Array) -> Array:
        """Return `condition`, cleared in the inactive lanes."""
        return condition if self.mask is None else condition & self.mask

    def _check_indices(self, ctx: EvalContext, buffer: Array, indices: Sequence[Array]) -> tuple[Array, ...]:
        """Return `indices`, zeroed where out of bounds for `buffer`; raise ProgramFault if that lane is active."""
        safe = []
        for position, size in zip(indices, buffer.shape):
            out_of_bounds = (position < 0) | (position >= size)
            if ctx.to_python(out_of_bounds.any()):
                if ctx.to_python((faulting := self.apply_mask(out_of_bounds)).any()):
                    faulting, *columns = ctx.xp.broadcast_arrays(faulting, *indices)
                    index = [ctx.to_python(x[faulting].reshape(-1)[0]) for x in columns]
                    raise ProgramFault(
                        f"{ctx.op.name} is out of bounds: the index is {index}, and the shape {list(buffer.shape)}"
                    )
                position = ctx.xp.where(out_of_bounds, 0, position)
            safe.append(position)
        return tuple(safe)

    def load_elements(self, ctx: EvalContext, buffer: Array, indices: Sequence[Array]) -> Array:
        """Return the element of `buffer` at `indices` in each lane."""
        value = buffer[self._check_indices(ctx, buffer, indices)]
        return value if value.ndim else ctx.xp.array(value)

    def store_elements(self, ctx: EvalContext, value: Array, buffer: Array, indices: Sequence[Array]) -> None:
        """Write `value` to `buffer` at `indices` in each active lane."""
        index = self._check_indices(ctx, buffer, indices)
        if self.mask is None:
            value, *columns = ctx.xp.broadcast_arrays(value, *index)
        else:
            mask, *arrays = ctx.xp.broadcast_arrays(self.mask, value, *index)
            value, *columns = (x[mask] for x in arrays)
        buffer[tuple(columns)] = value if columns else value.reshape(-1)[-1]


def _iter_nested_ops(region: Region) -> Iterator[Op]:
    for op in region.ops:
        yield op
        for inner in op.regions:
            yield from _iter_nested_ops(inner)


class BodyAnalysis:
    """The buffer accesses of a loop body, and whether it can be vectorized."""

    def __init__(self, region: Region) -> None:
        self._ops = {op.name: op for op in _iter_nested_ops(region)}
        ops, self._captures = self._ops.values(), set(region.captures)
        self._counter = region.params[0].name if region.params else ""
        self.is_lane_wise = all(
            (op.kind in _LANE_WISE or has_trait(op, Trait.ELEMENTWISE))
            and all(isinstance(type, ScalarType) for type in iter_leaves(op.type))
            and not (op.kind.endswith(".parallel") and op.type != VOID)
            for op in ops
        )
        """Whether its evaluation rules stay correct when each scalar is an array of lanes."""
        self.written = {op.operands[1] for op in ops if op.kind in _STORES}
        self.accesses: dict[str, list[Op]] = {}
        for op in ops:
            if op.kind in _LOADS + _STORES:
                self.accesses.setdefault(op.operands[op.kind in _STORES], []).append(op)

    def _get_linear_form(self, name: str, depth: int = 0) -> LinearForm | None:
        op = self._ops.get(name)
        if op is None or depth > 16:
            return {name: 1}
        if op.kind == "arith.constant" and isinstance(value := op.attrs["value"], Literal):
            return {None: int(value.array)}
        if op.kind not in (*_ARITHMETIC, "affine.apply"):
            return None
        operands = [self._get_linear_form(operand, depth + 1) for operand in op.operands]
        if op.kind == "affine.apply":
            return to_linear_form(parse_affine_map(op.attrs["map"]).results[0], operands)
        return combine_linear_forms(_ARITHMETIC[op.kind], *operands)

    def _find_disjoint_indices(self, access: Op) -> set[Hashable]:
        """Return (dimension, linear form) for each index of `access` that is distinct in every iteration."""
        forms = [self._get_linear_form(name) for name in access.operands[1 + (access.kind in _STORES) :]]
        if "map" in access.attrs:
            forms = [to_linear_form(result, forms) for result in parse_affine_map(access.attrs["map"]).results]
        return {
            (dimension, frozenset(form.items()))
            for dimension, form in enumerate(forms)
            if form and form.get(self._counter) and form.keys() - {self._counter, None} <= self._captures
        }

    @functools.cached_property
    def is_independent(self) -> bool:
        """Whether the iterations access disjoint elements of every buffer that is written."""
        return self.is_lane_wise and all(
            name in self._captures
            and functools.reduce(operator.and_, map(self._find_disjoint_indices, self.accesses[name]))
            for name in self.written
        )


_BODIES: WeakKeyDictionary[Region, BodyAnalysis] = WeakKeyDictionary()


def analyze_body(region: Region) -> BodyAnalysis:
    """Return the cached analysis of the loop body `region`."""
    if region not in _BODIES:
        _BODIES[region] = BodyAnalysis(region)
    return _BODIES[region]


def _can_vectorize(ctx: EvalContext, region: Region) -> bool:
    return isinstance(ctx.evaluator.threads, Lanes | None) and analyze_body(region).is_lane_wise


def is_independent(ctx: EvalContext, region: Region) -> bool:
    """Return whether the body `region`, which carries no values, can be vectorized given the buffers in `ctx`."""
    body = analyze_body(region)
    if not _can_vectorize(ctx, region) or not body.is_independent:
        return False
    pairs = ((a, b) for a in body.written for b in body.accesses if a != b)
    return not any(b not in ctx.values or ctx.xp.may_share_memory(ctx.values[a], ctx.values[b]) for a, b in pairs)


def iter_indices(ctx: EvalContext, ranges: Sequence[range]) -> Iterator[list[Array]]:
    """Yield each index in the product of `ranges` as scalar arrays, counting each against the iteration budget."""
    if not all(ranges):
        return
    if any((r.stop - r.start) // r.step > 1 << 24 for r in ranges):
        raise CannotExecute(f"{ctx.op.name} has too many iterations")
    for index in itertools.product(*ranges):
        ctx.evaluator.count_iteration(ctx)
        yield [ctx.xp.asarray(position, "i8") for position in index]


class LoopRange(NamedTuple):
    """The bounds and step of a loop, which may differ between lanes."""

    lower: Array
    upper: Array
    step: Array

    @property
    def is_varying(self) -> bool:
        return any(x.ndim for x in self)

    def get_max_trip_count(self, ctx: EvalContext) -> int:
        """Return the largest trip count of any active lane; raise ProgramFault for a non-positive step."""
        if ctx.to_python((self.step <= 0).any()):
            raise ProgramFault(f"a step of {ctx.op.name} is not positive")
        counts = -((self.lower.astype("i8") - self.upper) // self.step)
        if counts.ndim:
            counts = (counts * ctx.evaluator.threads.apply_mask(counts > 0)).max()
        return max(int(ctx.to_python(counts)), 0)

    def get_induction_value(self, iteration: Array) -> Array:
        """Return the induction variable's value in iteration number `iteration`."""
        return (self.lower + self.step * iteration).astype(self.lower.dtype)


def iter_induction_values(ctx: EvalContext, loops: Sequence[LoopRange]) -> Iterator[list[Array]]:
    """Yield the induction variables of the nest `loops` in sequential order."""
    if any(loop.is_varying for loop in loops):
        raise CannotExecute(f"the bounds of {ctx.op.name} differ from thread to thread")
    for iterations in iter_indices(ctx, [range(loop.get_max_trip_count(ctx)) for loop in loops]):
        yield [loop.get_induction_value(iteration) for loop, iteration in zip(loops, iterations)]


def run_parallel_loop(ctx: EvalContext, region: Region, loops: Sequence[LoopRange], *args: Value) -> None:
    """Run `region`, which has no results, on each index of the nest `loops` and `args`, vectorizing if possible."""
    counts = [loop.get_max_trip_count(ctx) for loop in loops]
    count, is_varying = math.prod(counts), any(loop.is_varying for loop in loops)
    if (count < _MIN_LANES and not is_varying) or not _can_vectorize(ctx, region):
        for index in iter_induction_values(ctx, loops):
            ctx.evaluator.run_region(region, [*index, *args], ctx)
        return
    if count > _MAX_ITERATIONS:
        raise CannotExecute(f"{ctx.op.name} has too many iterations")
    outer = ctx.evaluator.threads or Lanes(ctx.xp)
    axes, capacity = len(outer.shape), max(MAX_LANES // math.prod(outer.shape), 1)
    for start in range(0, count, capacity):
        ctx.evaluator.count_iteration(ctx)
        numbers = ctx.xp.arange(start, min(start + capacity, count)).reshape(-1, *[1] * axes)
        iterations = ctx.xp.unravel_index(numbers.reshape(-1), counts)
        lanes = Lanes(ctx.xp, (len(numbers), *outer.shape), outer.index, outer.mask)
        index = [
            loop.get_induction_value(iteration.reshape(numbers.shape)) for loop, iteration in zip(loops, iterations)
        ]
        for loop, counter in zip(loops, index):
            if loop.is_varying and not ctx.to_python((is_inside := counter < loop.upper).all()):
                lanes.mask = lanes.apply_mask(is_inside)
        with use_lanes(ctx, lanes):
            ctx.evaluator.run_region(region, [*index, *args], ctx)
