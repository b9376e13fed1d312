"""Sharding annotations, which are the identity, and Shardy's manual computation, which runs once per partition."""

from passlens.compiler.dialects.hlo.data_movement import infer_constant_type
from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import VOID, Op, Type
from passlens.compiler.ops.combiners import pack_values, unpack_value
from passlens.compiler.ops.constraints import require_lengths
from passlens.compiler.ops.custom_calls import has_type
from passlens.compiler.ops.definition import Attr, Trait
from passlens.compiler.ops.dialect import Dialect
from passlens.compiler.ops.eval_context import Array, EvalContext, Value
from passlens.compiler.ops.indexing import map_elementwise

from .annotations import parse_shardy_tilings
from .process_grid import ProcessGrid, require_process_count
from .tiling import Tiling

dialect = Dialect()

_TRAITS = Trait.EXACT | Trait.ANY_TYPES | Trait.DYNAMIC


_ANNOTATION_TARGETS = (
    "Sharding",
    "LayoutConstraint",
    "annotate_device_placement",
    "MoveToDevice",
    "MoveToHost",
    "xla.sdy.FuncResultSharding",
    "xla.sdy.PropagationBarrier",
)
dialect.custom_call_indexing.add_entry(map_elementwise, *_ANNOTATION_TARGETS)


@dialect.custom_calls.register_handler(*_ANNOTATION_TARGETS)
def _evaluate_annotation(ctx: EvalContext, *operands: Value) -> Value:
    return pack_values(operands)


def _infer_annotation_type(op: Op, x: Type) -> Type:
    return x


for _kind in ("sdy.sharding_constraint", "sdy.reshard"):
    dialect.define_op(
        _kind, attrs=[Attr("sharding", "raw")], syntax="{operands} {sharding} :same", traits=_TRAITS | Trait.IDENTITY
    )(_infer_annotation_type).define_eval(_evaluate_annotation)
dialect.define_op(
    "sdy.propagation_barrier",
    attrs=[Attr("allowed_direction", "raw")],
    syntax="{operands} allowed_direction={allowed_direction} :same",
    traits=_TRAITS | Trait.IDENTITY,
)(_infer_annotation_type).define_eval(_evaluate_annotation)
dialect.mlir_definitions.add_entry(infer_constant_type, "sdy.constant")


@dialect.define_op(
    "sdy.sharding_group",
    attrs=[Attr("group_id", "int")],
    syntax="{operands} group_id={group_id} :operands",
    traits=_TRAITS | Trait.EFFECTS,
)
def _infer_sharding_group_type(op: Op, x: Type) -> Type:
    return VOID


@_infer_sharding_group_type.define_eval
@dialect.custom_calls.register_handler("xla.sdy.ShardingGroup", "dce_sink")
def _evaluate_noop(ctx: EvalContext, *operands: Value) -> Value:
    return ()


@dialect.define_op(
    "sdy.manual_computation",
    attrs=[Attr("in_shardings", "raw"), Attr("out_shardings", "raw"), Attr("manual_axes", "raw")],
    regions=("body",),
    traits=_TRAITS,
)
def _infer_manual_computation_type(op: Op, *operands: Type) -> Type:
    require_lengths(len(op.regions[0].params), operands=operands)
    return op.type


def _assemble_blocks(ctx: EvalContext, tiling: Tiling, blocks: tuple[Array, ...]) -> Array:
    result = ctx.xp.empty(tiling.get_global_shape(blocks[0].shape), blocks[0].dtype)
    # For a replicated block, the lowest partition's copy is written last.
    for partition in reversed(range(len(blocks))):
        result[tiling.get_block_slices(partition, blocks[0].shape)] = blocks[partition]
    return result


@_infer_manual_computation_type.define_eval
def _evaluate_manual_computation(ctx: EvalContext, *operands: Array) -> Value:
    """Run the body on each partition's blocks. `jax.shard_map` and `jax.pmap` lower to this operation."""
    body, (inputs, outputs, manual) = ctx.op.regions[0], ctx.attrs.values()
    unsupported = CannotExecute(f"Passlens does not know how {ctx.op.name} is sharded over its mesh")
    try:
        input_tilings, output_tilings = (
            parse_shardy_tilings(ctx.evaluator.module, text, manual) for text in (inputs, outputs)
        )
        (count,) = {len(tiling.tiles) for tiling in input_tilings + output_tilings}
        require_process_count(count)
        sharded = list(zip(operands, input_tilings, body.params, strict=True))
        if ctx.evaluator.process or any(
            x.shape != tiling.get_global_shape(param.shape) for x, tiling, param in sharded
        ):
            raise unsupported
        arguments = [[x[tiling.get_block_slices(n, param.shape)] for x, tiling, param in sharded] for n in range(count)]
        results = [
            unpack_value(x, len(body.results)) for x in ProcessGrid(1, count).run(ctx, [body] * count, arguments)
        ]
        pairs = zip(output_tilings, zip(*results), strict=True)
        value = pack_values([_assemble_blocks(ctx, tiling, blocks) for tiling, blocks in pairs])
    except (ValueError, LookupError, AttributeError) as error:
        raise unsupported from error
    if not has_type(value, ctx.op.type):
        raise unsupported
    return value
