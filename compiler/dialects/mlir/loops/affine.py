"""The `affine` dialect: `scf` and `memref` with their indices computed by maps."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

from passlens.compiler.dialects.mlir.affine_maps import parse_affine_map
from passlens.compiler.dialects.mlir.memory.atomics import ATOMIC_KINDS, apply_combiner, get_identity
from passlens.compiler.dialects.mlir.memory.memref import EFFECTFUL, require_buffer
from passlens.compiler.dialects.mlir.per_thread import has_per_thread_buffer, run_per_thread
from passlens.compiler.dialects.mlir.view_shapes import GENERAL, INDEX_TYPE, require_indices, resolve_mixed
from passlens.compiler.errors import ProgramFault
from passlens.compiler.ir import VOID, MemRefType, Op, ScalarType, Type
from passlens.compiler.ir.types import pack_types, unpack_type
from passlens.compiler.ops import DEFINITIONS, Array, Attr, Dialect, EvalContext, Loop, Trait, Value
from passlens.compiler.ops.combiners import pack_values
from passlens.compiler.ops.constraints import (
    require,
    require_lengths,
    require_param_types,
    require_result_type,
    require_same_type,
)

from .loop_vectorizer import LoopRange, iter_induction_values, run_parallel_loop
from .scf import evaluate_for, evaluate_if, require_branch_types, run_region_unpacked

dialect = Dialect()

_MAP = Attr("map", "raw")


def _check_map(text: str, operands: Sequence[Type], results: int | None = None) -> None:
    map = parse_affine_map(text)
    require_indices(operands, map.arity)
    count = len(map.results)
    require(count if results is None else count == results, f"{text} cannot have {count} results here")


def _apply_map(ctx: EvalContext, text: str, operands: Sequence[Array]) -> list[Array]:
    return [ctx.xp.asarray(value, "i8") for value in parse_affine_map(text)(operands)]


def _infer_index_type(op: Op, *operands: Type) -> Type:
    _check_map(op.attrs["map"], operands, 1 if op.kind == "affine.apply" else None)
    return INDEX_TYPE


def _evaluate_map(ctx: EvalContext, *operands: Array) -> Array:
    min_max = ctx.xp.maximum if ctx.op.kind == "affine.max" else ctx.xp.minimum
    return functools.reduce(min_max, _apply_map(ctx, ctx.attrs["map"], operands))


for _kind in ("affine.apply", "affine.min", "affine.max"):
    dialect.add_op(_kind, _infer_index_type, _evaluate_map, attrs=[_MAP], traits=GENERAL)


@dialect.define_op("affine.load", attrs=[_MAP], traits=EFFECTFUL, writes=())
def _infer_load_type(op: Op, x: MemRefType, *operands: Type) -> Type:
    require_buffer(x)
    _check_map(op.attrs["map"], operands, len(x.shape))
    return ScalarType(x.dtype)


@dialect.define_op("affine.store", attrs=[_MAP], traits=EFFECTFUL, writes=(1,))
def _infer_store_type(op: Op, value: Type, x: MemRefType, *operands: Type) -> Type:
    require_same_type(value, _infer_load_type.infer(op, x, *operands), "value and buffer elements")
    return VOID


def _evaluate_access(ctx: EvalContext, *operands: Array) -> Value:
    rule, first = (DEFINITIONS[ctx.op.kind.replace("affine", "memref")].evaluate, 1 + (ctx.op.kind == "affine.store"))
    assert rule is not None
    return rule(ctx, *operands[:first], *_apply_map(ctx, ctx.attrs["map"], operands[first:]))


_infer_load_type.define_eval(run_per_thread(_evaluate_access, has_per_thread_buffer))
_infer_store_type.define_eval(run_per_thread(_evaluate_access, has_per_thread_buffer))


@dialect.define_op(
    "affine.if", attrs=[Attr("condition", "raw")], regions=("then", "else"), traits=GENERAL | Trait.CONTROL_FLOW
)
def _infer_if_type(op: Op, *operands: Type) -> Type:
    require_indices(operands, parse_affine_map(op.attrs["condition"]).arity)
    require_branch_types(op)
    return op.type


@_infer_if_type.define_eval
def _evaluate_if(ctx: EvalContext, *operands: Array) -> Value:
    constraints = parse_affine_map(ctx.attrs["condition"])(operands)
    return evaluate_if(ctx, functools.reduce(ctx.xp.logical_and, constraints, ctx.xp.asarray(True)))


_BOUNDS = ("lower", "upper")


def _check_bounds(op: Op, operands: Sequence[Type]) -> Sequence[Type]:
    """Verify the lower and upper bound maps of `op`, and return the `operands` that they do not consume."""
    for name in _BOUNDS:
        count = parse_affine_map(op.attrs[name]).arity
        groups = op.attrs.get(f"{name}_groups")
        _check_map(op.attrs[name], operands[:count], None if groups is None else sum(groups))
        operands = operands[count:]
    return operands


def _iter_bounds(ctx: EvalContext, operands: Iterator[Array]) -> Iterator[list[Array]]:
    """Yield the lower bounds, each the maximum of a group of map results, and then the upper ones, each a minimum."""
    for name, min_max in zip(_BOUNDS, (ctx.xp.maximum, ctx.xp.minimum)):
        text = ctx.attrs[name]
        values = _apply_map(ctx, text, list(itertools.islice(operands, parse_affine_map(text).arity)))
        groups, remaining = ctx.attrs.get(f"{name}_groups", [len(values)]), iter(values)
        yield [functools.reduce(min_max, itertools.islice(remaining, count)) for count in groups]


@dialect.define_op(
    "affine.for",
    attrs=[Attr("lower", "raw", mlir="lowerBoundMap"), Attr("upper", "raw", mlir="upperBoundMap"), Attr("step", "int")],
    regions=("body",),
    traits=GENERAL | Trait.CONTROL_FLOW,
    loop=Loop(),
)
def _infer_for_type(op: Op, *operands: Type) -> Type:
    state = _check_bounds(op, operands)
    require_param_types(op.regions[0], (INDEX_TYPE, *state), "loop body")
    require_result_type(op.regions[0], pack_types(state), "loop body")
    return pack_types(state)


@_infer_for_type.define_eval
def _evaluate_for(ctx: EvalContext, *operands: Value) -> Value:
    remaining = iter(operands)
    (lower,), (upper,) = _iter_bounds(ctx, remaining)
    return evaluate_for(ctx, lower, upper, ctx.xp.asarray(ctx.attrs["step"], "i8"), *remaining)


@dialect.define_op(
    "affine.parallel",
    attrs=[
        *(Attr(name, "raw", mlir=f"{name}BoundsMap") for name in _BOUNDS),
        *(Attr(f"{name}_groups", "ints", mlir=f"{name}BoundsGroups") for name in _BOUNDS),
        Attr("steps", "ints"),
        Attr("reductions", "enums", (), mlir=None, choices=ATOMIC_KINDS),
    ],
    regions=("body",),
    traits=GENERAL | Trait.CONTROL_FLOW,
)
def _infer_parallel_type(op: Op, *operands: Type) -> Type:
    steps = op.attrs["steps"]
    require_indices(_check_bounds(op, operands), 0)
    groups = [op.attrs[f"{name}_groups"] for name in _BOUNDS]
    is_valid = all(len(counts) == len(steps) and min(counts, default=1) > 0 for counts in (*groups, steps))
    require(is_valid, f"the bound groups {groups} and steps {steps} must be positive and equal in number")
    require_param_types(op.regions[0], [INDEX_TYPE] * len(steps), "loop body")
    require_lengths(len(op.regions[0].results), reductions=op.attrs["reductions"])
    return op.regions[0].type


@_infer_parallel_type.define_eval
def _evaluate_parallel(ctx: EvalContext, *operands: Array) -> Value:
    steps = [ctx.xp.asarray(step, "i8") for step in ctx.attrs["steps"]]
    ranges = list(map(LoopRange, *_iter_bounds(ctx, iter(operands)), steps))
    kinds, types = ctx.attrs["reductions"], unpack_type(ctx.op.type)
    if not kinds:
        run_parallel_loop(ctx, ctx.op.regions[0], ranges)
        return ()
    totals = [get_identity(ctx, kind, type) for kind, type in zip(kinds, types)]
    for index in iter_induction_values(ctx, ranges):
        totals = [
            apply_combiner(ctx, *arguments)
            for arguments in zip(kinds, types, totals, run_region_unpacked(ctx, 0, *index))
        ]
    return pack_values(totals)


_BASIS = Attr("basis", "raw", mlir=None)


@dialect.define_op("affine.delinearize_index", attrs=[_BASIS], traits=GENERAL, label="indices")
def _infer_delinearize_type(op: Op, index: Type, *sizes: Type) -> Type:
    require_indices((index, *sizes), 1 + op.attrs["basis"].count(None))
    count, basis = len(unpack_type(op.type)), op.attrs["basis"]
    require(count - len(basis) in (0, 1), f"a basis of {len(basis)} sizes does not match {count} results")
    return op.type


def _compute_strides(ctx: EvalContext, count: int, operands: Iterator[Array]) -> list[int]:
    sizes = resolve_mixed(ctx, ctx.attrs["basis"], operands)
    sizes = sizes[len(sizes) - count + 1 :]
    if min(sizes, default=1) <= 0:
        raise ProgramFault(f"{ctx.op.name} has the sizes {sizes}, which are not all positive")
    return [math.prod(sizes[start:]) for start in range(count)]


@_infer_delinearize_type.define_eval
def _evaluate_delinearize(ctx: EvalContext, index: Array, *sizes: Array) -> Value:
    strides = _compute_strides(ctx, len(unpack_type(ctx.op.type)), iter(sizes))
    remainders = [index, *(index % stride for stride in strides[:-1])]
    return pack_values([remainder // stride for remainder, stride in zip(remainders, strides)])


@dialect.define_op("affine.linearize_index", attrs=[_BASIS], traits=GENERAL, label="index")
def _infer_linearize_type(op: Op, *operands: Type) -> Type:
    count, size_count = len(operands) - op.attrs["basis"].count(None), len(op.attrs["basis"])
    require_indices(operands, len(operands))
    require(count > 0 and count - size_count in (0, 1), f"a basis of {size_count} sizes does not match {count} indices")
    return INDEX_TYPE


@_infer_linearize_type.define_eval
def _evaluate_linearize(ctx: EvalContext, *operands: Array) -> Array:
    count = len(operands) - ctx.attrs["basis"].count(None)
    return sum(index * stride for index, stride in zip(operands, _compute_strides(ctx, count, iter(operands[count:]))))
