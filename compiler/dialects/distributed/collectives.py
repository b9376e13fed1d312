"""Collective operations across replicas and partitions, and the operations that run a process grid."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from passlens.compiler.errors import CannotExecute, ProgramFault
from passlens.compiler.ir import DYNAMIC, Op, TensorType, TupleType, Type
from passlens.compiler.ir.dtypes import U32
from passlens.compiler.ir.types import pack_types
from passlens.compiler.ops.combiners import Arrays, Combiner, infer_combiner_types, pack_values, unpack_value
from passlens.compiler.ops.constraints import require, require_dimensions
from passlens.compiler.ops.custom_calls import has_type
from passlens.compiler.ops.definition import Attr, OpDef, Trait
from passlens.compiler.ops.dialect import Dialect
from passlens.compiler.ops.eval_context import Array, EvalContext, Value

from . import collective_elements as elements
from .device_groups import get_device_groups, get_permute_sources
from .process_grid import ProcessGrid, get_current_process

dialect = Dialect()

CHANNEL = [
    Attr("channel", "int", None, "channel_id", "channel_handle/channel_handle/handle"),
    Attr("channel_type", "int", None, None, "channel_handle/channel_handle/type"),
]
_GROUPS = [*CHANNEL, Attr("replica_groups", "groups", (), is_always_written=True)]
_GLOBAL_GROUPS = [*_GROUPS, Attr("use_global_device_ids", "flag", False)]
_TRAITS = Trait.EFFECTS | Trait.EXACT


def _define_collective(
    kind: str, attrs: Sequence[Attr], reduces: bool = False
) -> Callable[[Callable[..., Type]], OpDef]:
    return dialect.define_op(
        kind,
        attrs=attrs,
        regions=("to_apply",) * reduces,
        traits=_TRAITS | Trait.COLLECTIVE | Trait.COMBINERS * reduces,
    )


def _exchange_operands(ctx: EvalContext, operands: Arrays, is_optional: bool = False) -> tuple[int, list[Arrays]]:
    """Return this process's rank in its group and each member's operands; with `is_optional`, (0, []) if in none."""
    grid, number = get_current_process(ctx)
    if group := get_device_groups(ctx.op, (grid.replicas, grid.partitions)).get_group(number):
        return group.index(number), grid.exchange_values(number, group, ctx, operands)
    if not is_optional:
        raise ProgramFault(f"process {number} is in no group of {ctx.op.name}")
    return 0, []


def _pack_checked_results(ctx: EvalContext, results: Arrays) -> Value:
    """Pack `results`, checking their type, which depends on the process count if `replica_groups` is empty."""
    value = pack_values(results)
    if not has_type(value, ctx.op.type):
        raise ProgramFault(f"the group size of {ctx.op.name} does not match its result type {ctx.op.type}")
    return value


def _get_group_size(op: Op) -> int:
    """Verify `replica_groups` and return the group size, or DYNAMIC if it depends on the process count."""
    groups = op.attrs["replica_groups"]
    ids = [number for group in groups for number in group]
    require(len(set(ids)) == len(ids) and min(ids, default=0) >= 0, f"replica_groups {groups} need distinct ids >= 0")
    spans_partitions = op.attrs["channel"] and op.attrs.get("use_global_device_ids") is False
    return len(groups[0]) if ids and not spans_partitions else DYNAMIC


def _resize_axis(x: TensorType, axis: int, factor: int = 1, divisor: int = 1) -> TensorType:
    require_dimensions([axis], x.rank)
    size = x.shape[axis]
    require(
        divisor == DYNAMIC or (divisor > 0 and size % divisor == 0), f"{x} does not split into {divisor} along {axis}"
    )
    size = DYNAMIC if DYNAMIC in (size, factor, divisor) else size * factor // divisor
    return x.with_shape((*x.shape[:axis], size, *x.shape[axis + 1 :]))


def _get_chunk(ctx: EvalContext, x: Array, axis: int, index: int, count: int) -> Array:
    size = x.shape[axis] // count
    if size * count != x.shape[axis]:
        raise ProgramFault(f"{ctx.op.name} cannot split {x.shape[axis]} elements among {count} processes")
    return x[(slice(None),) * axis + (slice(index * size, (index + 1) * size),)]


def _infer_reduced_types(op: Op, *operands: TensorType) -> list[TensorType]:
    _get_group_size(op)
    return [x.with_dtype(infer_combiner_types(op.regions[0], [x])[0].dtype) for x in operands]


def _reduce_members(ctx: EvalContext, members: Sequence[Arrays]) -> Arrays:
    combiner = Combiner(ctx, ctx.op.regions[0])
    return [functools.reduce(combiner, (combiner.promote_arrays([x]) for x in column))[0] for column in zip(*members)]


@_define_collective("all-reduce", _GLOBAL_GROUPS, reduces=True)
def _infer_all_reduce_type(op: Op, x: TensorType, *rest: TensorType) -> Type:
    return pack_types(_infer_reduced_types(op, x, *rest))


@_infer_all_reduce_type.define_eval
def _evaluate_all_reduce(ctx: EvalContext, *operands: Array) -> Value:
    return pack_values(_reduce_members(ctx, _exchange_operands(ctx, operands)[1]))


@_define_collective("stablehlo.cross-replica-sum", _GROUPS)
def _infer_cross_replica_sum_type(op: Op, x: TensorType) -> Type:
    _get_group_size(op)
    return x


_infer_cross_replica_sum_type.define_eval(
    lambda ctx, x: ctx.xp.stack([y for (y,) in _exchange_operands(ctx, [x])[1]]).sum(0, x.dtype)
)


@_define_collective(
    "reduce-scatter", [*_GLOBAL_GROUPS, Attr("dimension", "int", hlo="dimensions{}", mlir="scatter_dimension")], True
)
def _infer_reduce_scatter_type(op: Op, x: TensorType, *rest: TensorType) -> Type:
    types = _infer_reduced_types(op, x, *rest)
    return pack_types([_resize_axis(y, op.attrs["dimension"], divisor=_get_group_size(op)) for y in types])


@_infer_reduce_scatter_type.define_eval
def _evaluate_reduce_scatter(ctx: EvalContext, *operands: Array) -> Value:
    group_rank, members = _exchange_operands(ctx, operands)
    axis = ctx.attrs["dimension"]
    return _pack_checked_results(
        ctx, [_get_chunk(ctx, x, axis, group_rank, len(members)) for x in _reduce_members(ctx, members)]
    )


@_define_collective(
    "all-gather", [*_GLOBAL_GROUPS, Attr("dimension", "int", hlo="dimensions{}", mlir="all_gather_dim")]
)
def _infer_all_gather_type(op: Op, x: TensorType, *rest: TensorType) -> Type:
    return pack_types([_resize_axis(y, op.attrs["dimension"], factor=_get_group_size(op)) for y in (x, *rest)])


@_infer_all_gather_type.define_eval
def _evaluate_all_gather(ctx: EvalContext, *operands: Array) -> Value:
    columns = zip(*_exchange_operands(ctx, operands)[1])
    return _pack_checked_results(ctx, [ctx.xp.concatenate(column, ctx.attrs["dimension"]) for column in columns])


@_define_collective(
    "all-to-all",
    [
        *_GROUPS,
        Attr("split", "int", None, "dimensions{}", "split_dimension"),
        Attr("concat", "int", None, None, "concat_dimension"),
        Attr("split_count", "int", None, None),
    ],
)
def _infer_all_to_all_type(op: Op, x: TensorType, *rest: TensorType) -> Type:
    """HLO concatenates along the split dimension. Without a split dimension, the operands are the chunks."""
    split, concat, count = (op.attrs[name] for name in ("split", "concat", "split_count"))
    require(count is None or _get_group_size(op) in (count, DYNAMIC), f"replica_groups must have size {count}")
    if split is None:
        require(set(rest) <= {x}, f"the operands {TupleType((x, *rest))} must have one type")
        return TupleType((x, *rest))
    if concat is None:
        require_dimensions([split], min(y.rank for y in (x, *rest)))
        return pack_types((x, *rest))
    require(count is not None, f"all-to-all with concat_dimension {concat} needs the attribute 'split_count'")
    return pack_types([_resize_axis(_resize_axis(y, split, divisor=count), concat, factor=count) for y in (x, *rest)])


@_infer_all_to_all_type.define_eval
def _evaluate_all_to_all(ctx: EvalContext, *operands: Array) -> Value:
    (group_rank, members), split, concat = _exchange_operands(ctx, operands), ctx.attrs["split"], ctx.attrs["concat"]
    if split is None:
        if len(members) != len(operands):
            raise ProgramFault(f"{ctx.op.name} has {len(operands)} operands for {len(members)} processes")
        return tuple(chunks[group_rank] for chunks in members)
    chunks = [[_get_chunk(ctx, x, split, group_rank, len(members)) for x in column] for column in zip(*members)]
    return _pack_checked_results(ctx, [ctx.xp.concatenate(row, split if concat is None else concat) for row in chunks])


@dialect.define_op("ragged-all-to-all", "mhlo.ragged_all_to_all", attrs=_GROUPS, traits=_TRAITS | Trait.COLLECTIVE)
def _infer_ragged_all_to_all_type(op: Op, x: TensorType, output: TensorType, *ranges: TensorType) -> Type:
    """`ranges` are the input offsets, send sizes, output offsets and receive sizes."""
    _get_group_size(op)
    has_same_rows = x.rank == output.rank > 0 and x.shape[1:] == output.shape[1:] and x.dtype is output.dtype
    require(has_same_rows, f"the rows of the input {x} and the output {output} must have one type")
    are_indices = len(ranges) == 4 and all(y.dtype.is_integer and y.shape == ranges[0].shape for y in ranges)
    require(are_indices, f"the offsets and sizes {pack_types(ranges)} must be 4 integer arrays of one shape")
    return output


@_infer_ragged_all_to_all_type.define_eval
def evaluate_ragged_all_to_all(ctx: EvalContext, x: Array, output: Array, *ranges: Array) -> Array:
    """Return `output` with the rows that each process sends. Each gives its output offsets in the receiver's terms."""
    index, members = _exchange_operands(ctx, (x, output, *ranges))
    if ranges[0].size % len(members):
        raise ProgramFault(f"{ctx.op.name} cannot split {ranges[0].size} ranges among {len(members)} processes")
    output = output.copy()
    for rows, _, *sent, _ in members:
        for start, size, offset in zip(*(ctx.to_python(y.reshape(len(members), -1)[index]) for y in sent)):
            if size and not (size > 0 and 0 <= start <= len(rows) - size and 0 <= offset <= len(output) - size):
                raise ProgramFault(f"{ctx.op.name} sends {size} rows from {start} to {offset}, which is out of bounds")
            output[offset : offset + size] = rows[start : start + size]
    return output


def _strip_roots(op: Op, operands: Sequence[TensorType]) -> Sequence[TensorType]:
    """Return `operands` without the last one if that holds the dynamic root rank of each of the others."""
    if not op.attrs["has_dynamic_root"]:
        return operands
    roots = operands[-1]
    require(roots.dtype.is_integer and roots.shape == (len(operands) - 1,), f"{roots} must hold one root per operand")
    return operands[:-1]


def _get_roots(ctx: EvalContext, operands: Arrays, members: Sequence[Arrays]) -> list[int]:
    roots: list[int] = ctx.to_python(operands[-1]) if ctx.attrs["has_dynamic_root"] else [0] * len(operands)
    if members and not all(0 <= root < len(members) for root in roots):
        raise ProgramFault(f"the roots {roots} of {ctx.op.name} are not in its group of {len(members)}")
    return roots


_DYNAMIC_ROOT = Attr("has_dynamic_root", "flag", False)


@_define_collective("collective-broadcast", [*_GROUPS, _DYNAMIC_ROOT])
def _infer_collective_broadcast_type(op: Op, x: TensorType, *rest: TensorType) -> Type:
    _get_group_size(op)
    return pack_types(_strip_roots(op, (x, *rest)))


@_infer_collective_broadcast_type.define_eval
def _evaluate_collective_broadcast(ctx: EvalContext, *operands: Array) -> Value:
    _, members = _exchange_operands(ctx, operands, is_optional=True)
    roots = enumerate(_get_roots(ctx, operands, members))
    return pack_values([members[root][n] if members else ctx.xp.zeros_like(operands[n]) for n, root in roots])


@_define_collective("collective-reduce", [*_GLOBAL_GROUPS, _DYNAMIC_ROOT], reduces=True)
def _infer_collective_reduce_type(op: Op, x: TensorType, *rest: TensorType) -> Type:
    return pack_types(_infer_reduced_types(op, *_strip_roots(op, (x, *rest))))


@_infer_collective_reduce_type.define_eval
def _evaluate_collective_reduce(ctx: EvalContext, *operands: Array) -> Value:
    """The root receives the reduction, and every other member zeros."""
    group_rank, members = _exchange_operands(ctx, operands)
    roots = _get_roots(ctx, operands, members)
    totals = _reduce_members(ctx, [member[: len(roots)] for member in members])
    return pack_values([x if root == group_rank else ctx.xp.zeros_like(x) for x, root in zip(totals, roots)])


@_define_collective("collective-permute", [*CHANNEL, Attr("source_target_pairs", "groups")])
def _infer_collective_permute_type(op: Op, x: TensorType, *rest: TensorType) -> Type:
    pairs = op.attrs["source_target_pairs"]
    require(all(len(pair) == 2 for pair in pairs), f"source_target_pairs {pairs} must be pairs")
    require(all(len(set(side)) == len(pairs) for side in zip(*pairs)), f"the pairs {pairs} repeat a source or target")
    return pack_types((x, *rest))


@_infer_collective_permute_type.define_eval
def _evaluate_collective_permute(ctx: EvalContext, *operands: Array) -> Value:
    """A process that is not a target receives zeros."""
    grid, number = get_current_process(ctx)
    sources, peers = get_permute_sources(ctx.op, (grid.replicas, grid.partitions))
    group, source = peers[number].tolist(), int(sources[number])
    members = grid.exchange_values(number, group, ctx, operands)
    return pack_values(members[group.index(source)] if source >= 0 else [ctx.xp.zeros_like(x) for x in operands])


def _split_combined_collective(op: Op) -> list[Op]:
    """An all-to-all without a split dimension takes its chunks as operands, and so does not split."""
    if not isinstance(op.type, TupleType) or op.attrs.get("split", 0) is None:
        return []
    parts = enumerate(zip(op.operands, op.type.elements))
    return [replace(op, name=f"{op.name}#{n}", operands=(name,), type=type, layout=None) for n, (name, type) in parts]


def _define_id_op(role: str) -> None:
    definition = dialect.define_op(f"{role}-id", syntax=" :result", traits=Trait.COLLECTIVE)(lambda op: TensorType(U32))
    definition.define_eval(lambda ctx: ctx.xp.asarray(getattr(get_current_process(ctx), role)))
    definition.define_elements(elements.evaluate_id_elements)


_define_id_op("replica")
_define_id_op("partition")
for _kind in ("all-reduce", "reduce-scatter", "all-gather", "all-to-all", "collective-permute"):
    dialect.definitions[_kind].split_operands = _split_combined_collective
_infer_all_reduce_type.define_elements(elements.evaluate_all_reduce_elements)
_infer_cross_replica_sum_type.define_elements(elements.evaluate_all_reduce_elements)
_infer_reduce_scatter_type.define_elements(elements.evaluate_reduce_scatter_elements)
_infer_all_gather_type.define_elements(elements.evaluate_all_gather_elements)
_infer_all_to_all_type.define_elements(elements.evaluate_all_to_all_elements)
_infer_ragged_all_to_all_type.define_elements(elements.evaluate_ragged_all_to_all_elements)
_infer_collective_broadcast_type.define_elements(elements.evaluate_collective_broadcast_elements)
_infer_collective_reduce_type.define_elements(elements.evaluate_collective_reduce_elements)
_infer_collective_permute_type.define_elements(elements.evaluate_collective_permute_elements)


@dialect.define_op(
    "interpreter.run_parallel",
    attrs=[Attr("programs", "symbols"), Attr("infeed", "symbols", ())],
    traits=_TRAITS | Trait.ANY_TYPES | Trait.DYNAMIC,
)
def _infer_run_parallel_type(op: Op, *operands: Type) -> Type:
    """The verifier, which has the module, checks the types against the programs' signatures."""
    rows = op.attrs["programs"]
    is_grid = rows and all(row and len(row) == len(rows[0]) for row in rows)
    require(is_grid and not isinstance(op.attrs["infeed"], str), f"programs {rows} must form a grid, and infeed a list")
    return op.type


@_infer_run_parallel_type.define_eval
def _evaluate_run_parallel(ctx: EvalContext, *operands: Value) -> Value:
    """The operands and results are those of all processes, concatenated in process order."""
    functions, rows = ctx.evaluator.module.functions, ctx.attrs["programs"]
    infeed_names = replace(ctx.op, attrs={"infeed": ctx.attrs["infeed"]}).callees
    if any(functions[name].is_external for name in ctx.op.callees) or any(
        functions[n].body.params for n in infeed_names
    ):
        raise CannotExecute(f"{ctx.op.name} names a function that has no body, or an infeed that takes arguments")
    bodies, remaining = [functions[name].body for row in rows for name in row], iter(operands)
    grid = ProcessGrid(
        len(rows), len(rows[0]), [ctx.evaluator.run_region(functions[name].body, ()) for name in infeed_names]
    )
    results = grid.run(ctx, bodies, [list(itertools.islice(remaining, len(body.params))) for body in bodies])
    return pack_values([x for body, result in zip(bodies, results) for x in unpack_value(result, len(body.results))])
