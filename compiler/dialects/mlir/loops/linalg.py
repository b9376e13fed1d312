"""Evaluates a structured operation: a scalar body over an iteration space, with indexing maps to its operands."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from passlens.compiler.dialects.mlir.affine_maps import AffineInput, AffineMap, parse_affine_maps
from passlens.compiler.dialects.mlir.memory.atomics import apply_combiner
from passlens.compiler.dialects.mlir.memory.memref import EFFECTFUL
from passlens.compiler.dialects.mlir.per_thread import run_per_thread
from passlens.compiler.dialects.mlir.simt_state import use_lanes
from passlens.compiler.dialects.mlir.view_shapes import INDEX_TYPE
from passlens.compiler.errors import CannotExecute, ProgramFault
from passlens.compiler.ir import MemRefType, Op, Region, ScalarType, TensorType, Type
from passlens.compiler.ir.types import get_shape, pack_types
from passlens.compiler.ops import Array, Attr, Dialect, EvalContext, Value
from passlens.compiler.ops.combiners import pack_values
from passlens.compiler.ops.constraints import require, require_param_types, require_result_type

from .loop_vectorizer import MAX_LANES, Lanes, analyze_body, iter_indices

dialect = Dialect()

INPUTS = Attr("inputs", "int", mlir=None)
"""How many operands are `ins`; the rest are `outs`."""
_SEQUENTIAL_COMBINERS = {"arith.addf": "cumsum", "arith.mulf": "cumprod"}
_ASSOCIATIVE_COMBINERS = {
    *(f"arith.{name}i" for name in ("add", "mul", "and", "or", "xor", "maxs", "mins", "maxu", "minu")),
    *(f"arith.{extreme}{name}f" for extreme in ("max", "min") for name in ("", "imum", "num")),
}
_MAX_ROUNDED_LENGTH = 1 << 13
"""A longer reduction in a type narrower than its compute dtype is not rounded after each step."""
_MIN_BLAS_POINTS = 1 << 24


class StructuredOp(NamedTuple):
    maps: Sequence[AffineMap]
    body: Region


def infer_structured_type(op: Op, operands: Sequence[Type], structure: StructuredOp) -> Type:
    """Verify the `operands` types of `op` against `structure`, and return the types of its tensor outputs."""
    maps, outs = structure.maps, operands[op.attrs["inputs"] :]
    arities = [map.arity for map in maps]
    require(len(maps) == len(operands), f"{len(operands)} operands need as many indexing maps, not {len(maps)}")
    require(len(set(arities)) == 1, f"the indexing maps must have one dimension count, but have {arities}")
    elements = [ScalarType(x.dtype) for x in operands]  # type: ignore[union-attr]
    for index, (map, x) in enumerate(zip(maps, operands)):
        require(len(map.results) == len(get_shape(x)), f"map {index} does not fit the rank of {x}")
    sized_loops = {result for map in maps for result in map.results if isinstance(result, AffineInput)}
    require(len(sized_loops) == arities[0], f"the operands give sizes for {len(sized_loops)} of {arities[0]} loops")
    count = len(structure.body.params)
    require_param_types(structure.body, elements[: max(count, op.attrs["inputs"])], "body")
    require_result_type(structure.body, pack_types(elements[op.attrs["inputs"] :]), "body")
    return pack_types([x for x in outs if isinstance(x, TensorType)])


def get_output_indices(op: Op) -> range:
    """Return the indices of the `outs` operands of `op`."""
    return range(op.attrs["inputs"], len(op.operands))


def _get_loop_sizes(ctx: EvalContext, maps: Sequence[AffineMap], operands: Sequence[Array]) -> list[int]:
    sizes: dict[int, int] = {}
    for map, x in zip(maps, operands):
        for result, size in zip(map.results, x.shape):
            if isinstance(result, AffineInput) and sizes.setdefault(result.position, size) != size:
                shapes = ", ".join(str(list(x.shape)) for x in operands)
                raise ProgramFault(f"the shapes {shapes} are inconsistent in {ctx.op.name}")
    return [sizes[loop] for loop in range(len(sizes))]


def _get_loops(map: AffineMap) -> list[int]:
    return [result.position for result in map.results if isinstance(result, AffineInput)]


class _IterationSpace:
    """The part of an iteration space where the loops in `fixed` have one index each, and the others are array axes."""

    def __init__(self, ctx: EvalContext, sizes: Sequence[int], fixed: dict[int, Array]) -> None:
        self._ctx, self._fixed = ctx, fixed
        self.axes = [loop for loop in range(len(sizes)) if loop not in fixed]
        self.shape = tuple(sizes[loop] for loop in self.axes)
        counters = dict(zip(self.axes, ctx.xp.ix_(*map(ctx.xp.arange, self.shape))))
        self.lanes = Lanes(ctx.xp, self.shape, [(counters | fixed)[loop] for loop in range(len(sizes))])

    def _get_view(self, x: Array, map: AffineMap) -> Array | None:
        loops = _get_loops(map)
        if len(set(loops)) != len(map.results):
            return None
        index = tuple(self._ctx.to_python(self._fixed[loop]) if loop in self._fixed else slice(None) for loop in loops)
        kept = [loop for loop in loops if loop not in self._fixed]
        view = self._ctx.xp.asarray(x)[(*index, ...)].transpose([kept.index(loop) for loop in sorted(kept)])
        return view[(*(slice(None) if loop in kept else None for loop in self.axes), ...)]

    def _compute_indices(self, map: AffineMap) -> list[Array]:
        return [self._ctx.xp.asarray(position) for position in map(self.lanes.index)]

    def read(self, x: Array, map: AffineMap) -> Array:
        """Return the elements of `x` that `map` selects at each point."""
        view = self._get_view(x, map)
        return self.lanes.load_elements(self._ctx, x, self._compute_indices(map)) if view is None else view

    def write(self, x: Array, map: AffineMap, value: Array) -> None:
        """Store `value` in the elements of `x` that `map` selects at each point."""
        if (view := self._get_view(x, map)) is None:
            self.lanes.store_elements(self._ctx, value, x, self._compute_indices(map))
        else:
            view[...] = value


class _Reduction(NamedTuple):
    """A body that only combines one term into each output."""

    terms: Region
    combiners: list[Op]


def _as_reduction(ctx: EvalContext, body: Region, inputs: int, length: int) -> _Reduction | None:
    outs, combiners = body.params[inputs:], [body.by_name.get(name) for name in body.results]
    reads = [name for op in body.ops for name in op.inputs] + list(body.results)
    matched, terms = [], []
    for out, op in zip(outs, combiners):
        if op is None or out.name not in op.operands or reads.count(out.name) != 1 or reads.count(op.name) != 1:
            return None
        rounds_each_step = (
            op.dtype.storage != op.dtype.compute_dtype and not ctx.is_float64 and length <= _MAX_ROUNDED_LENGTH
        )
        if op.kind not in _ASSOCIATIVE_COMBINERS and (op.kind not in _SEQUENTIAL_COMBINERS or rounds_each_step):
            return None
        matched.append(op)
        terms.append(op.operands[op.operands[0] == out.name])
    ops = tuple(op for op in body.ops if op not in matched)
    return _Reduction(replace(body, ops=ops, results=tuple(terms)), matched) if matched else None


def _fold_terms(
    ctx: EvalContext, combiner: Op, start: Array, terms: Array, space: _IterationSpace, reduced: Sequence[int]
) -> Array:
    """Reduce `terms` into `start`. Floats are combined in loop order, so that lowering to loops is bit-exact."""
    xp, axes = ctx.xp, [axis for axis, loop in enumerate(space.axes) if loop in reduced]
    shape = [1 if axis in axes else size for axis, size in enumerate(space.shape)]
    rows = xp.moveaxis(xp.broadcast_to(terms, space.shape), axes, range(len(axes))).reshape(-1, math.prod(shape))
    rows = xp.concatenate([xp.broadcast_to(start, shape).reshape(1, -1), rows])
    name = combiner.kind.removeprefix("arith.")
    if combiner.kind in _SEQUENTIAL_COMBINERS:
        rows = xp.stack([getattr(xp, _SEQUENTIAL_COMBINERS[combiner.kind])(rows[:-1], 0)[-1], rows[-1]])
    while len(rows) > 1:
        half = len(rows) // 2
        rows = xp.concatenate(
            [apply_combiner(ctx, name, combiner.type, rows[:half], rows[half : 2 * half]), rows[2 * half :]]
        )
    return rows.reshape(shape)


def _is_product(reduction: _Reduction) -> bool:
    body = reduction.terms
    if [op.kind for op in (*body.ops, *reduction.combiners)] != ["arith.mulf", "arith.addf"] or len(body.params) != 3:
        return False
    return {*body.ops[0].operands} == {p.name for p in body.params[:2]} and body.results == (body.ops[0].name,)


def _contract_with_blas(
    ctx: EvalContext, space: _IterationSpace, maps: Sequence[AffineMap], operands: Sequence[Array], type: Type
) -> None:
    a, b, start = (space.read(x, map) for x, map in zip(operands, maps))
    a, b, out = (([axis for axis, size in enumerate(x.shape) if size > 1], x.squeeze()) for x in (a, b, start))
    product = ctx.xp.einsum(a[1], a[0], b[1], b[0], out[0], optimize=True)
    space.write(operands[2], maps[2], apply_combiner(ctx, "addf", type, start, product.reshape(start.shape)))


def evaluate_structured_op(ctx: EvalContext, structure: StructuredOp, arrays: Sequence[Array]) -> Value:
    """Evaluate `structure` on `arrays`, and return its tensor outputs.

    Loops that carry a dependence other than a reduction run sequentially. The others are vectorized, up to MAX_LANES.
    """
    (maps, body), outs, xp = structure, get_output_indices(ctx.op), ctx.xp
    is_tensor = [not isinstance(ctx.get_operand(index).type, MemRefType) for index in range(len(arrays))]
    operands = [xp.array(x) if index in outs and is_tensor[index] else x for index, x in enumerate(arrays)]
    result = pack_values([operands[index] for index in outs if is_tensor[index]])
    sizes = _get_loop_sizes(ctx, maps, operands)
    loops, points = range(len(sizes)), math.prod(sizes)
    carried = [loop for loop in loops if any(loop not in _get_loops(maps[out]) for out in outs)]
    reduction = None
    if not analyze_body(body).is_lane_wise or analyze_body(body).written:
        carried = list(loops)
    elif carried and all(maps[out] == maps[outs[0]] and maps[out](sizes) == [*operands[out].shape] for out in outs):
        reduction = _as_reduction(ctx, body, outs.start, math.prod(sizes[loop] for loop in carried))
    if (
        reduction
        and points > _MIN_BLAS_POINTS
        and _is_product(reduction)
        and len({*_get_loops(maps[2])}) == operands[2].ndim
    ):
        _contract_with_blas(ctx, _IterationSpace(ctx, sizes, {}), maps, operands, reduction.combiners[0].type)
        return result
    if points > 1 << 32:
        raise CannotExecute(f"{ctx.op.name} has {points:,} points, which is too many")
    sequential = [] if reduction else carried
    for loop in loops[:-1]:
        if math.prod(sizes[other] for other in loops if other not in sequential) > MAX_LANES:
            sequential = sorted({*sequential, loop})
    for index in iter_indices(ctx, [range(sizes[loop]) for loop in sequential]) if points else ():
        space = _IterationSpace(ctx, sizes, dict(zip(sequential, index)))
        args = [space.read(x, map) for x, map in zip(operands, maps)]
        with use_lanes(ctx, space.lanes):
            value = ctx.evaluator.run_region(reduction.terms if reduction else body, args, ctx)
        values = [value] if len(outs) == 1 else [xp.array(x) for x in value]
        if reduction:
            starts = args[outs.start :]
            values = [
                _fold_terms(ctx, *arguments, space, carried) for arguments in zip(reduction.combiners, starts, values)
            ]
        for out, value in zip(outs, values):
            space.write(operands[out], maps[out], value)
    return result


def _get_generic_structure(op: Op) -> StructuredOp:
    return StructuredOp(parse_affine_maps(op.attrs["indexing_maps"]), op.regions[0])


@dialect.define_op(
    "linalg.generic",
    attrs=[INPUTS, Attr("indexing_maps", "raw"), Attr("iterator_types", "enums", ())],
    regions=("body",),
    traits=EFFECTFUL,
    writes=get_output_indices,
)
def _infer_generic_type(op: Op, *operands: Type) -> Type:
    return infer_structured_type(op, operands, _get_generic_structure(op))


_infer_generic_type.define_eval(
    run_per_thread(lambda ctx, *operands: evaluate_structured_op(ctx, _get_generic_structure(ctx.op), operands))
)


@dialect.define_op("linalg.index", attrs=[Attr("dim", "int")], syntax="{dim} :result", traits=EFFECTFUL)
def _infer_index_type(op: Op) -> Type:
    return INDEX_TYPE


@_infer_index_type.define_eval
def _evaluate_index(ctx: EvalContext) -> Array:
    lanes = ctx.evaluator.threads
    if not isinstance(lanes, Lanes) or not 0 <= ctx.attrs["dim"] < len(lanes.index):
        raise CannotExecute(f"{ctx.op.name} refers to loop {ctx.attrs['dim']}, which does not enclose it")
    return lanes.index[ctx.attrs["dim"]]
