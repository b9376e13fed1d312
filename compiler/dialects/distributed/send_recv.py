"""Tokens, and the transfers that they order: to and from the host, and between processes."""

from collections.abc import Sequence

from passlens.compiler.errors import CannotExecute, ProgramFault
from passlens.compiler.ir import TOKEN, Op, TensorType, TupleType, Type
from passlens.compiler.ir.dtypes import U32
from passlens.compiler.ir.types import iter_leaves
from passlens.compiler.ops.constraints import require
from passlens.compiler.ops.custom_calls import has_type
from passlens.compiler.ops.definition import HLO_ONLY, Attr, Trait
from passlens.compiler.ops.dialect import Dialect
from passlens.compiler.ops.eval_context import EvalContext, Value

from .collectives import CHANNEL
from .process_grid import get_current_process

dialect = Dialect()

_STRUCTURAL = Trait.EXACT | Trait.ANY_TYPES | Trait.DYNAMIC
_TRAITS = _STRUCTURAL | Trait.EFFECTS
_ROUTE = [*CHANNEL, Attr("is_host_transfer", "bool", False), Attr("source_target_pairs", "groups", (), None)]
_TOKEN_VALUE = ()


def _require_tokens(*types: Type) -> None:
    for type in types:
        require(type == TOKEN, f"expected a token, not {type}")


def _infer_token_type(op: Op, *tokens: Type) -> Type:
    _require_tokens(*tokens)
    return TOKEN


for _kind in ("after-all", "stablehlo.create_token"):
    dialect.add_op(
        _kind, _infer_token_type, lambda ctx, *_: _TOKEN_VALUE, syntax="{operands} :same", traits=_STRUCTURAL
    )


def _flatten_value(value: Value) -> list[Value]:
    return [leaf for part in value for leaf in _flatten_value(part)] if isinstance(value, tuple) else [value]


def _unflatten_value(ctx: EvalContext, arrays: Sequence[Value]) -> Value:
    """Return a value of the instruction's type whose tensors are `arrays`, in order."""
    types = [type for type in iter_leaves(ctx.op.type) if type != TOKEN]
    if not has_type(tuple(arrays), TupleType(tuple(types))) or any(
        x.dtype != ctx.get_compute_dtype(type.dtype) for x, type in zip(arrays, types) if isinstance(type, TensorType)
    ):
        raise ProgramFault(f"the data that {ctx.op.name} receives does not have the type {ctx.op.type}")
    remaining = iter(arrays)

    def build_value(type: Type) -> Value:
        if isinstance(type, TupleType):
            return tuple(map(build_value, type.elements))
        return _TOKEN_VALUE if type == TOKEN else next(remaining)

    return build_value(ctx.op.type)


def _infer_recv_type(op: Op, token: Type) -> Type:
    _require_tokens(token, [*iter_leaves(op.type)][-1])
    return op.type


@dialect.define_op(
    "infeed",
    attrs=[Attr("infeed_config", "string", ""), Attr("layout", "raw", None, hlo=None)],
    traits=_TRAITS | Trait.HOST_TRANSFER,
)
def _infer_infeed_type(op: Op, token: Type) -> Type:
    return _infer_recv_type(op, token)


@_infer_infeed_type.define_eval
def _evaluate_infeed(ctx: EvalContext, token: Value) -> Value:
    queue = get_current_process(ctx).grid.infeed
    if not queue:
        raise CannotExecute(f"{ctx.op.name} reads from the host, and nothing is queued for it")
    return _unflatten_value(ctx, _flatten_value(queue.popleft()))


@dialect.define_op(
    "outfeed",
    attrs=[Attr("outfeed_shape", "raw", None, mlir=None), Attr("outfeed_config", "string", "")],
    traits=_TRAITS | Trait.HOST_TRANSFER,
)
def _infer_outfeed_type(op: Op, first: Type, *rest: Type) -> Type:
    return _infer_token_type(op, (first, *rest)[-1])


@_infer_outfeed_type.define_eval
def _evaluate_outfeed(ctx: EvalContext, *operands: Value) -> Value:
    ctx.evaluator.transcript.printed_arrays += _flatten_value(operands)
    return _TOKEN_VALUE


def _get_channel_key(ctx: EvalContext, side: int) -> tuple[int, int | None] | None:
    """Return (channel, target or None), or None if this process is not at index `side` of any source-target pair."""
    pairs, process = ctx.attrs["source_target_pairs"], get_current_process(ctx)
    if not pairs:
        return ctx.attrs["channel"], None
    process_id = process.partition if ctx.attrs["channel"] else process.replica
    return next(
        ((ctx.attrs["channel"], pair[1]) for pair in pairs if len(pair) == 2 and pair[side] == process_id), None
    )


@dialect.define_op("send", attrs=_ROUTE, traits=_TRAITS | Trait.COLLECTIVE | Trait.HOST_TRANSFER)
def _infer_send_type(op: Op, first: Type, *rest: Type) -> Type:
    """In HLO, the result is (data, context, token), which `send-done` consumes."""
    _require_tokens((first, *rest)[-1])
    return TOKEN if op.type == TOKEN else TupleType((first, TensorType(U32), TOKEN))


@_infer_send_type.define_eval
def _evaluate_send(ctx: EvalContext, *operands: Value) -> Value:
    if channel := _get_channel_key(ctx, 0):
        get_current_process(ctx).grid.channels[channel].append(_flatten_value(operands))
    return _TOKEN_VALUE if ctx.op.type == TOKEN else (operands[0], ctx.xp.zeros((), U32.compute_dtype), _TOKEN_VALUE)


dialect.define_op("recv", attrs=_ROUTE, traits=_TRAITS | Trait.COLLECTIVE | Trait.HOST_TRANSFER)(
    _infer_recv_type
).define_eval(lambda ctx, token: _evaluate_recv(ctx))


def _evaluate_recv(ctx: EvalContext) -> Value:
    if ctx.evaluator.process is None:
        raise CannotExecute(f"{ctx.op.name} receives from outside the module")
    grid, number = get_current_process(ctx)
    if channel := _get_channel_key(ctx, 1):
        grid.wait_until(number, lambda: grid.channels[channel], ctx.op.name)
        arrays = grid.channels[channel].popleft()
    else:
        types = [type for type in iter_leaves(ctx.op.type) if isinstance(type, TensorType)]
        arrays = [ctx.create_zeros([max(n, 0) for n in type.shape], type.dtype) for type in types]
    return _unflatten_value(
        ctx, arrays + [ctx.xp.zeros((), U32.compute_dtype)] * (ctx.evaluator.module.dialect == "hlo")
    )


@dialect.define_op("send-done", HLO_ONLY + "send_done", attrs=_ROUTE, traits=_TRAITS)
def _infer_send_done_type(op: Op, future: Type) -> Type:
    return TOKEN


@dialect.define_op("recv-done", HLO_ONLY + "recv_done", attrs=_ROUTE, traits=_TRAITS)
def _infer_recv_done_type(op: Op, future: TupleType) -> Type:
    return TupleType((future.elements[0], TOKEN))


_infer_send_done_type.define_eval(lambda ctx, future: _TOKEN_VALUE)
_infer_recv_done_type.define_eval(lambda ctx, future: (future[0], _TOKEN_VALUE))
