"""Evaluates an instruction with dynamic sizes or quantized elements as its static, unquantized equivalent."""

from collections.abc import Sequence
from dataclasses import replace

from passlens.compiler.dialects.hlo.bounded_shapes import refine_bounded_op
from passlens.compiler.dialects.stablehlo.quantization import dequantize_array, quantize_array
from passlens.compiler.errors import CannotExecute, InvalidIR, ProgramFault
from passlens.compiler.ir import TensorType, TupleType, Type
from passlens.compiler.ir.types import is_static_unquantized, unpack_type
from passlens.compiler.ops import DEFINITIONS, Trait
from passlens.compiler.ops.combiners import pack_values
from passlens.compiler.ops.eval_context import EvalContext, Value
from passlens.compiler.ops.numerics import round_to_type
from passlens.compiler.ops.op_queries import dequantize_types
from passlens.compiler.ops.verifier import verify_types


def evaluate_refined(ctx: EvalContext, operands: Sequence[Value]) -> Value | None:
    """Return the value of the instruction of `ctx` on `operands`, or None if its own rule applies directly."""
    op, definition = ctx.op, DEFINITIONS[ctx.op.kind]
    declared: list[Type] = [ctx.producers[name].type for name in op.operands]
    if definition.has_trait(Trait.ANY_TYPES) or is_static_unquantized(TupleType((op.type, *declared))):
        return None
    assert definition.evaluate is not None
    if ctx.evaluator.module.dialect == "hlo":
        op, operands = refine_bounded_op(op, operands)
        ctx = replace(ctx, attrs=op.attrs)
    refined, types = dequantize_types(op, declared)
    if any(region.params and not region.is_static_unquantized for region in op.regions) and definition.has_trait(
        Trait.COMBINERS
    ):
        refined, types = op, tuple(declared)  # the combiner's own instructions dequantize
    actual = tuple(t.with_shape(x.shape) if isinstance(t, TensorType) else t for t, x in zip(types, operands))
    try:
        verify_types(definition, refined, actual)
        if any(isinstance(type, TensorType) and not type.is_static for type in unpack_type(refined.type)):
            refined = replace(refined, type=definition.infer(refined, *actual))
    except InvalidIR as error:
        raise ProgramFault(f"{op.name} cannot take the sizes that it is given: {error.message}") from None
    if not definition.has_trait(Trait.DYNAMIC) and any(
        isinstance(t, TensorType) and not t.is_static for t in unpack_type(refined.type)
    ):
        raise CannotExecute(f"the dynamic result sizes of {op.name} cannot be inferred")
    values = [
        dequantize_array(ctx, x, declared_type, refined_type)
        for x, declared_type, refined_type in zip(operands, declared, types)
    ]
    producers = {name: replace(ctx.producers[name], type=type) for name, type in zip(op.operands, actual)}
    result = definition.evaluate(replace(ctx, op=refined, producers={**ctx.producers, **producers}), *values)
    results = []
    for x, result_type, computed in zip(
        result if isinstance(result, tuple) else [result], *map(unpack_type, (op.type, refined.type))
    ):
        assert isinstance(computed, TensorType)
        if not computed.dtype.quantization:
            x = round_to_type(ctx.evaluator.device, x, computed.dtype, ctx.evaluator.is_float64)
        results.append(quantize_array(ctx, x, computed, result_type))
    return pack_values(results)
