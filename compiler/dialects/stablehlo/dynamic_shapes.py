"""Operations that take as operands what their static variants have as attributes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from passlens.compiler.dialects.hlo import convolution, data_movement, dynamic_indexing
from passlens.compiler.errors import CannotExecute, InvalidIR, ProgramFault
from passlens.compiler.ir import Op, Results, TensorType, Type
from passlens.compiler.ir.dtypes import S32
from passlens.compiler.ir.types import shapes_match, types_match
from passlens.compiler.ops import DEFINITIONS, Array, Attr, Dialect, EvalContext, Trait, Value
from passlens.compiler.ops.constraints import require, require_dimensions
from passlens.compiler.ops.custom_calls import get_result_types

dialect = Dialect()

MAX_ELEMENTS = 1 << 31
_STATIC_DEFINITIONS = Dialect(convolution.dialect, data_movement.dialect, dynamic_indexing.dialect).definitions


def evaluate_as(
    ctx: EvalContext, kind: str, operands: Sequence[Array], shape: Sequence[int] | None = None, **attrs: Any
) -> Value:
    """Verify and evaluate the instruction as an operation `kind` on `operands`, with result `shape` and `attrs`."""
    definition, op = DEFINITIONS[kind], ctx.op
    types = [TensorType(ctx.get_operand(index).dtype, x.shape) for index, x in enumerate(operands)]
    try:
        require(shape is None or min(shape, default=0) >= 0, f"{shape} is not a shape")
        type = op.type if shape is None else op.tensor.with_shape(shape)
        static = replace(op, kind=kind, type=type, attrs=definition.complete_attrs({**op.attrs, **attrs}))
        static = replace(static, type=definition.infer(static, *types))
        require(types_match(static.type, op.type), f"the result is {static.type}, but is declared {op.type}")
    except InvalidIR as error:
        raise ProgramFault(f"{op.name} cannot take the sizes that it is given: {error.message}") from None
    if isinstance(static.type, TensorType) and static.type.size > MAX_ELEMENTS:
        raise CannotExecute(f"{op.name} would have {static.type.size:,} elements, and the limit is {MAX_ELEMENTS:,}")
    assert definition.evaluate is not None
    return definition.evaluate(replace(ctx, op=static, attrs=static.attrs), *operands)


def _as_attrs(ctx: EvalContext, names: Sequence[str], arrays: Sequence[Array]) -> dict[str, Any]:
    rows = (tuple(tuple(row) if isinstance(row, list) else row for row in ctx.to_python(x)) for x in arrays)
    return dict(zip(names, rows))


def _define_dynamic_variant(
    name: str, kind: str, count: int, lists: Sequence[str], syntax: str | None, *extra: Attr
) -> None:
    """Define `name` as `kind` with `count` operands, plus one operand per attribute or result "shape" in `lists`."""

    def infer_type(op: Op, *operands: TensorType) -> Type:
        require(len(operands) == count + len(lists), f"{op.kind} does not take {len(operands)} operands")
        rank = operands[0].rank if kind == "gather" else op.tensor.rank
        for role, x in zip(lists, operands[count:]):
            expected = (rank - 2, 2) if role == "padding" else (rank,)
            require(x.dtype.is_integer and shapes_match(x.shape, expected), f"{x} cannot be the {role} of {op.type}")
        return op.type if kind in ("iota", "convolution") else op.tensor.with_dtype(operands[0].dtype)

    def evaluate_op(ctx: EvalContext, *operands: Array) -> Value:
        return evaluate_as(ctx, kind, operands[:count], **_as_attrs(ctx, lists, operands[count:]))

    static = _STATIC_DEFINITIONS[kind]
    attrs = [*(attr for attr in static.attrs if attr.name not in lists), *extra]
    traits = Trait.DYNAMIC | static.traits & Trait.MOVES
    dialect.add_op(f"stablehlo.{name}", infer_type, evaluate_op, attrs=attrs, syntax=syntax, traits=traits)


_OPERANDS = "{operands} :function"
_define_dynamic_variant("dynamic_reshape", "reshape", 1, ["shape"], _OPERANDS)
_define_dynamic_variant("dynamic_iota", "iota", 0, ["shape"], "{operands}, dim = {dimension} :function")
_define_dynamic_variant("dynamic_pad", "pad", 2, ["low", "high", "interior"], _OPERANDS)
_define_dynamic_variant("real_dynamic_slice", "slice", 1, ["starts", "limits", "strides"], _OPERANDS)
_define_dynamic_variant("dynamic_gather", "gather", 2, ["slice_sizes"], None)
_define_dynamic_variant("dynamic_conv", "convolution", 2, ["padding"], None)
_define_dynamic_variant(
    "dynamic_broadcast_in_dim",
    "broadcast",
    1,
    ["shape"],
    "{operands}, dims = {dimensions} :function",
    Attr("known_expanding_dimensions", "ints", None),
    Attr("known_nonexpanding_dimensions", "ints", None),
)


@dialect.define_op(
    "get-dimension-size",
    attrs=[Attr("dimension", "int", hlo="dimensions{}")],
    syntax="{operands}, dim = {dimension} :function",
    traits=Trait.DYNAMIC,
)
def _infer_get_dimension_size_type(op: Op, x: TensorType) -> Type:
    require_dimensions([op.attrs["dimension"]], x.rank)
    return TensorType(S32)


_infer_get_dimension_size_type.define_eval(lambda ctx, x: ctx.xp.asarray(x.shape[ctx.attrs["dimension"]]))


@dialect.custom_calls.register_handler("shape_assertion")
def _evaluate_shape_assertion(ctx: EvalContext, condition: Array, *sizes: Array) -> Value:
    if not ctx.to_python(condition):
        raise ProgramFault(
            f"the inputs' sizes break a constraint of the module ({ctx.op.name}); give --inputs that fit"
        )
    return ()


@dialect.custom_calls.register_handler("stablehlo.dynamic_reduce_window")
def _evaluate_dynamic_reduce_window(ctx: EvalContext, *operands: Array) -> Value:
    (reducer,) = ctx.op.regions or [ctx.evaluator.module.functions[name].body for name in ctx.op.callees]
    lists = _as_attrs(ctx, ("size", "strides", "lhs_dilation", "rhs_dilation", "padding"), operands[-5:])
    return evaluate_as(replace(ctx, op=replace(ctx.op, regions=(reducer,))), "reduce-window", operands[:-5], **lists)


@dialect.custom_calls.register_handler("stablehlo.dynamic_rng_bit_generator")
def _evaluate_dynamic_rng_bit_generator(ctx: EvalContext, state: Array, shape: Array) -> Value:
    first, bits = get_result_types(ctx.op)
    sized = replace(ctx, op=replace(ctx.op, type=Results((first, bits.with_shape(ctx.to_python(shape))))))
    return evaluate_as(sized, "rng-bit-generator", [state], algorithm=ctx.attrs["rng_algorithm"])
