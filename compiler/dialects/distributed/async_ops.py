"""Asynchronous start and done operations. The interpreter computes the result at the start."""

from dataclasses import replace

from passlens.compiler.ir import Op, OpaqueType, TensorType, TupleType, Type
from passlens.compiler.ir.types import is_future, iter_leaves, pack_types
from passlens.compiler.ops.combiners import pack_values
from passlens.compiler.ops.constraints import require, require_param_types, require_same_type
from passlens.compiler.ops.definition import HLO_ONLY, Attr, Trait
from passlens.compiler.ops.dialect import Dialect
from passlens.compiler.ops.eval_context import EvalContext, Value

from . import collectives

dialect = Dialect()

_START_TRAITS = Trait.EXACT | Trait.ANY_TYPES | Trait.DYNAMIC
_TRAITS = _START_TRAITS | Trait.FORWARDS
_DONE_TRAITS = _TRAITS | Trait.COMPLETES


def _create_contexts(ctx: EvalContext) -> tuple[Value, ...]:
    """Return zeros for the context elements that follow the operands and the result in an HLO async tuple."""
    rest = ctx.op.type.elements[2:] if isinstance(ctx.op.type, TupleType) else ()
    return tuple(ctx.create_zeros(t.shape, t.dtype) if isinstance(t, TensorType) else () for t in rest)


@dialect.define_op("async-start", regions=("calls",), traits=_TRAITS)
def _infer_async_start_type(op: Op, *operands: Type) -> Type:
    """StableHLO returns a future; HLO returns the tuple (operands, result, contexts...)."""
    require_param_types(op.regions[0], operands, "body")
    if isinstance(op.type, TupleType):
        return TupleType((TupleType(operands), op.regions[0].type, *op.type.elements[2:]))
    require(is_future(op.type), f"async-start must return a future, not {op.type}")
    return op.type


@_infer_async_start_type.define_eval
def _evaluate_async_start(ctx: EvalContext, *operands: Value) -> Value:
    return operands, ctx.run_region(0, *operands), *_create_contexts(ctx)


_infer_async_start_type.to_synchronous = lambda op: replace(op, kind="fusion", type=op.regions[0].type)


def _infer_done_type(op: Op, future: Type) -> Type:
    if isinstance(future, OpaqueType):
        require(is_future(future), f"{op.kind} takes a future, not {future}")
        return op.type
    assert isinstance(future, TupleType)
    result: Type = future.elements[1]
    return result


def _infer_update_type(op: Op, future: Type) -> Type:
    return future


dialect.add_op("async-done", _infer_done_type, lambda ctx, future: future[1], traits=_DONE_TRAITS)
for _kind in ("async-update", "all-reduce-done"):
    dialect.add_op(
        _kind, _infer_update_type, lambda ctx, future: future, mlir=HLO_ONLY + _kind, traits=_TRAITS | Trait.IDENTITY
    )


@dialect.define_op(
    "copy-start", HLO_ONLY + "copy-start", attrs=[Attr("cross_program_prefetch_index", "int", None)], traits=_TRAITS
)
def _infer_copy_start_type(op: Op, x: Type) -> Type:
    assert isinstance(op.type, TupleType)
    return TupleType((x, x, *op.type.elements[2:]))


_infer_copy_start_type.define_eval(lambda ctx, x: (x, x, *_create_contexts(ctx)))
_infer_copy_start_type.to_synchronous = lambda op: replace(op, kind="copy", type=_infer_done_type(op, op.type))
dialect.add_op(
    "copy-done", _infer_done_type, lambda ctx, future: future[1], mlir=HLO_ONLY + "copy-done", traits=_DONE_TRAITS
)


def _define_start_and_done(kind: str) -> None:
    """Define HLO's `kind-start` and `kind-done`. Except for all-reduce, the start's result includes its operands."""
    sync_def, omits_operands = collectives.dialect.definitions[kind], kind == "all-reduce"

    def to_sync_op(op: Op) -> Op:
        return replace(op, kind=kind, type=op.type if omits_operands else _infer_done_type(op, op.type))

    def infer_start_type(op: Op, x: TensorType, *rest: TensorType) -> Type:
        require_same_type(
            sync_def.infer(to_sync_op(op), x, *rest), to_sync_op(op).type, "inferred and declared results"
        )
        if not omits_operands:
            assert isinstance(op.type, TupleType)
            operands = [x, *rest]
            require(
                [*iter_leaves(op.type.elements[0])] == operands, f"{op.type} must start with {pack_types(operands)}"
            )
        return op.type

    def evaluate_start(ctx: EvalContext, *operands: Value) -> Value:
        assert sync_def.evaluate is not None
        result = sync_def.evaluate(replace(ctx, op=to_sync_op(ctx.op)), *operands)
        if omits_operands:
            return result
        assert isinstance(ctx.op.type, TupleType)
        saved_operands = operands if isinstance(ctx.op.type.elements[0], TupleType) else pack_values(operands)
        return saved_operands, result, *_create_contexts(ctx)

    name = f"{kind}-start"
    register = dialect.define_op(
        name,
        HLO_ONLY + name,
        attrs=sync_def.attrs,
        regions=sync_def.regions,
        traits=sync_def.traits | _START_TRAITS,
    )
    start = register(infer_start_type)
    start.define_eval(evaluate_start)
    start.to_synchronous = to_sync_op
    if not omits_operands:
        done = dialect.define_op(f"{kind}-done", f"{HLO_ONLY}{kind}-done", traits=_DONE_TRAITS)(_infer_done_type)
        done.define_eval(lambda ctx, future: future[1])


for _kind in ("all-reduce", "all-gather", "collective-permute", "reduce-scatter", "all-to-all"):
    _define_start_and_done(_kind)
