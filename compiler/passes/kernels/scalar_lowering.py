"""Lowers HLO elementwise operations to `arith` and `math` operations on scalars."""

import math
from collections.abc import Callable

from passlens.compiler.dialects.hlo.elementwise import is_total_order
from passlens.compiler.dialects.mlir.arith import FLAGS, HLO_EQUIVALENTS
from passlens.compiler.ir import DType, Op, ScalarType
from passlens.compiler.ir.dtypes import BF16, F16, F32, PRED
from passlens.compiler.ops import DEFINITIONS, get_label
from passlens.compiler.passes.rewriting.scalar_builder import Builder


class UnsupportedKernelError(Exception):
    """No kernel can be emitted for an instruction, for the reason in the message."""


_BOOLEAN_KINDS = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}
_ARITH_NAMES: dict[tuple[str, bool], dict[bool, str]] = {}
"""Maps (HLO kind, is float) and then is_unsigned to the name of the scalar operation."""
for _name, _meaning in HLO_EQUIVALENTS.items():
    _key = _meaning.kind, FLAGS["float"] in DEFINITIONS[_name].attrs
    _ARITH_NAMES.setdefault(_key, {}).setdefault(_meaning.is_unsigned, _name)


def is_kernel_dtype(dtype: DType) -> bool:
    """Return whether kernels can compute in `dtype`."""
    return dtype is PRED or dtype.bits >= {"float": 16, "int": 8, "uint": 8}.get(dtype.kind, math.inf)


def get_accumulator_dtype(dtype: DType) -> DType:
    """Return the type in which values of `dtype` are accumulated: f32 for 16-bit floats."""
    return F32 if dtype in (BF16, F16) else dtype


def get_arith_name(kind: str, dtype: DType) -> str:
    """Return the name of the scalar operation that implements the HLO `kind` on `dtype`."""
    names = _ARITH_NAMES.get((_BOOLEAN_KINDS.get(kind, kind) if dtype is PRED else kind, dtype.kind == "float"))
    if not names:
        raise UnsupportedKernelError(f"there is no scalar form of {kind} on {dtype.name}")
    return names.get(dtype.kind == "uint") or next(iter(names.values()))


def emit_arith(builder: Builder, kind: str, *operands: Op, stem: str = "") -> Op:
    """Emit and return the scalar form of the HLO `kind` on `operands`, named after `stem`."""
    return builder.emit_op(get_arith_name(kind, operands[0].dtype), *operands, stem=stem or kind)


def emit_constant_like(builder: Builder, x: Op, value: float) -> Op:
    """Return the constant `value` in the element type of `x`."""
    return builder.emit_constant(value, ScalarType(x.dtype))


def emit_compare(builder: Builder, direction: str, x: Op, y: Op) -> Op:
    """Emit and return the comparison of `x` and `y` in the HLO `direction`, such as `LT`."""
    relation = direction.lower()
    if x.dtype.kind == "float":
        return builder.emit_op(
            "arith.cmpf", x, y, predicate="une" if relation == "ne" else f"o{relation}", stem="compare"
        )
    sign = "" if relation in ("eq", "ne") else "s" if x.dtype.kind == "int" else "u"
    return builder.emit_op("arith.cmpi", x, y, predicate=sign + relation, stem="compare")


def emit_convert(builder: Builder, x: Op, target: DType) -> Op:
    """Return `x` converted to the element type `target`."""
    source = x.dtype
    if source is target:
        return x
    if target is PRED:
        return emit_compare(builder, "NE", x, emit_constant_like(builder, x, 0))
    if source.kind == target.kind == "float":
        if source.bits == target.bits:
            return emit_convert(builder, emit_convert(builder, x, F32), target)
        name = "extf" if source.bits < target.bits else "truncf"
    elif source.kind == "float":
        name = "fptosi" if target.kind == "int" else "fptoui"
    elif target.kind == "float":
        name = "sitofp" if source.kind == "int" else "uitofp"
    elif source.bits >= target.bits:
        name = "trunci" if source.bits > target.bits else "bitcast"
    else:
        name = "extsi" if source.kind == "int" else "extui"
    return builder.emit_op(f"arith.{name}", x, type=ScalarType(target), stem="convert")


def _lower_compare(builder: Builder, op: Op, x: Op, y: Op) -> Op:
    if x.dtype.kind == "float" and is_total_order(op):
        raise UnsupportedKernelError("there is no scalar form of a comparison in total order")
    return emit_compare(builder, op.attrs["direction"], x, y)


def _lower_bitcast(builder: Builder, op: Op, x: Op) -> Op:
    if x.dtype.bits != op.dtype.bits:
        raise UnsupportedKernelError(f"a bitcast from {x.dtype.name} to {op.dtype.name} changes the element count")
    return builder.emit_op("arith.bitcast", x, type=ScalarType(op.dtype))


def _lower_reduce_precision(builder: Builder, op: Op, x: Op) -> Op:
    """Lower to converts, which float64 evaluation also skips. f16 is excluded, because `op` flushes subnormals."""
    format = {(8, 7): BF16, (8, 23): F32}.get((op.attrs["exponent_bits"], op.attrs["mantissa_bits"]))
    if format is None or op.dtype not in (BF16, F32):
        raise UnsupportedKernelError("there is no scalar form of reduce-precision to this format")
    return emit_convert(builder, emit_convert(builder, x, format), op.dtype)


def _lower_sign(builder: Builder, op: Op, x: Op) -> Op:
    one = emit_constant_like(builder, x, 1)
    if x.dtype.kind == "float":
        is_nonzero = builder.emit_op("arith.cmpf", x, emit_constant_like(builder, x, 0), predicate="one")
        return builder.emit_op("arith.select", is_nonzero, builder.emit_op("math.copysign", one, x), x, stem="sign")
    low = emit_constant_like(builder, x, -(x.dtype.kind == "int"))
    return emit_arith(builder, "minimum", emit_arith(builder, "maximum", x, low), one)


def _lower_logistic(builder: Builder, op: Op, x: Op) -> Op:
    """Compute in at least f32, because `op` rounds only once."""
    x = emit_convert(builder, x, get_accumulator_dtype(x.dtype))
    one = emit_constant_like(builder, x, 1)
    exp_negated = emit_arith(builder, "exponential", emit_arith(builder, "negate", x), stem="exp")
    result = emit_arith(builder, "divide", one, emit_arith(builder, "add", one, exp_negated), stem="logistic")
    return emit_convert(builder, result, op.dtype)


def _lower_negate(builder: Builder, op: Op, x: Op) -> Op:
    if x.dtype.kind == "float":
        return emit_arith(builder, "negate", x)
    return emit_arith(builder, "subtract", emit_constant_like(builder, x, 0), x, stem="negate")


def _lower_not(builder: Builder, op: Op, x: Op) -> Op:
    all_ones = emit_constant_like(builder, x, -1 if x.dtype.kind == "int" else x.dtype.limits[1])
    return emit_arith(builder, "xor", x, all_ones, stem="not")


_LOWERINGS: dict[str, Callable[..., Op]] = {
    "compare": _lower_compare,
    "convert": lambda builder, op, x: emit_convert(builder, x, op.dtype),
    "bitcast-convert": _lower_bitcast,
    "select": lambda builder, op, *operands: builder.emit_op("arith.select", *operands),
    "clamp": lambda builder, op, low, x, high: emit_arith(
        builder, "minimum", emit_arith(builder, "maximum", x, low), high
    ),
    "reduce-precision": _lower_reduce_precision,
    "sign": _lower_sign,
    "logistic": _lower_logistic,
    "negate": _lower_negate,
    "not": _lower_not,
    "is-finite": lambda builder, op, x: emit_compare(
        builder, "LT", emit_arith(builder, "abs", x), emit_constant_like(builder, x, math.inf)
    ),
    "real": lambda builder, op, x: x,
    "imag": lambda builder, op, x: emit_constant_like(builder, x, 0),
}


def lower_elementwise(builder: Builder, op: Op, *operands: Op) -> Op:
    """Emit and return one element of the elementwise instruction `op`, given the scalar `operands`."""
    if op.kind in _LOWERINGS:
        return _LOWERINGS[op.kind](builder, op, *operands)
    return emit_arith(builder, op.kind, *operands, stem=get_label(op))
