"""`arith` and `math`. Most operations map to an HLO elementwise operation on signed or unsigned integers or floats."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from passlens.compiler.dialects.hlo.conversions import reinterpret_bits
from passlens.compiler.dialects.hlo.data_movement import evaluate_constant
from passlens.compiler.dialects.hlo.elementwise import (
    DIRECTIONS,
    POINTWISE,
    evaluate_divide,
    evaluate_maximum,
    evaluate_minimum,
    evaluate_remainder,
)
from passlens.compiler.dialects.stablehlo.chlo_special import POINTWISE_DEFINITIONS
from passlens.compiler.ir import ArrayType, DType, Op, Results, ScalarType, TensorType, Type
from passlens.compiler.ir.dtypes import HLO_DTYPES, INDEX, PRED
from passlens.compiler.ops import Array, Attr, Dialect, EvalContext, Trait, Value
from passlens.compiler.ops.constraints import require, require_same_type
from passlens.compiler.ops.numerics import convert_to_type, to_bits
from passlens.compiler.ops.unspecified_behavior import INVALID_DIVISION, OUT_OF_RANGE_CONVERSION, OVERSIZED_SHIFT

dialect = Dialect()

_TRAITS = POINTWISE | Trait.ANY_TYPES
FLAGS = {"float": Attr("fastmath", "raw", None, mlir=None), "integer": Attr("overflow", "raw", None, mlir=None)}
"""Optimization flags, which do not affect evaluation."""
_DIVISIONS = ("divsi", "divui", "remsi", "remui", "floordivsi", "ceildivsi", "ceildivui")
_UNSPECIFIED = {
    "arith.fptosi": OUT_OF_RANGE_CONVERSION,
    **{f"arith.{name}": INVALID_DIVISION for name in _DIVISIONS},
    **{f"arith.{name}": OVERSIZED_SHIFT for name in ("shli", "shrsi", "shrui")},
}


class HloEquivalent(NamedTuple):
    kind: str
    """The HLO opcode."""
    is_unsigned: bool = False


HLO_EQUIVALENTS: dict[str, HloEquivalent] = {}


def _is_in_family(x: Type, family: str) -> bool:
    kinds = ("float",) if family == "float" else ("int", "uint", "bool")
    return isinstance(x, ScalarType | TensorType) and x.dtype.kind in kinds


def with_dtype(x: ArrayType, dtype: DType) -> Type:
    """Return the type `x` with the element type `dtype`."""
    return x._replace(dtype=dtype)


def _apply_signedness(ctx: EvalContext, x: Array, dtype: DType, is_unsigned: bool) -> Array:
    """Interpret the signless integers `x` as signed or unsigned. A signed i1 true is -1."""
    if is_unsigned:
        return to_bits(ctx.device, x, dtype)
    return -x.astype("i1") if dtype is PRED else x


def _define_elementwise(name: str, family: str, arity: int, rule: Callable[..., Array], traits: int = 0) -> None:
    def infer_type(op: Op, x: Type, *rest: Type) -> Type:
        require(len(rest) == arity - 1, f"{name} takes {arity} operands, not {len(rest) + 1}")
        require(_is_in_family(x, family), f"{name} does not take {x}")
        for other in rest:
            require_same_type(x, other)
        return x

    flags = FLAGS[family]
    syntax = f"{{operands}}<< {flags.name}{{{flags.name}}}>> :same"
    register = dialect.define_op(
        name, attrs=[flags], syntax=syntax, traits=_TRAITS | traits, unspecified=_UNSPECIFIED.get(name)
    )
    register(infer_type).define_eval(rule)


def _define_hlo_alias(name: str, family: str, kind: str, is_unsigned: bool = False) -> None:
    hlo_definition = POINTWISE_DEFINITIONS[kind]
    HLO_EQUIVALENTS[name] = HloEquivalent(kind, is_unsigned)

    def evaluate_on_integers(ctx: EvalContext, *operands: Array) -> Array:
        assert hlo_definition.evaluate is not None
        dtype = ctx.dtype
        if dtype is PRED:
            ctx = replace(ctx, op=replace(ctx.op, type=ScalarType(HLO_DTYPES["s8"])))
        result = hlo_definition.evaluate(ctx, *(_apply_signedness(ctx, x, dtype, is_unsigned) for x in operands))
        return result & 1 if dtype is PRED else result

    rule = hlo_definition.evaluate if family == "float" else evaluate_on_integers
    assert rule is not None
    _define_elementwise(
        name, family, hlo_definition.arity.start, rule, hlo_definition.traits & (Trait.COMMUTATIVE | Trait.COSTLY)
    )


_FLOAT = {
    "arith": "addf:add subf:subtract mulf:multiply divf:divide remf:remainder negf:negate"
    " maximumf:maximum minimumf:minimum maxf:maximum minf:minimum",
    "math": "absf:abs ceil floor roundeven:round-nearest-even round:round-nearest-afz sqrt rsqrt cbrt exp:exponential"
    " expm1:exponential-minus-one log log1p:log-plus-one sin:sine cos:cosine tan tanh sinh cosh asin acos"
    " atan:chlo.atan asinh acosh atanh atan2 powf:power erf erfc:chlo.erfc",
}
_SIGNED = {
    "arith": "addi:add subi:subtract muli:multiply divsi:divide remsi:remainder andi:and ori:or xori:xor"
    " shli:shift-left shrsi:shift-right-arithmetic maxsi:maximum minsi:minimum",
    "math": "absi:abs ipowi:power ctpop:popcnt ctlz:count-leading-zeros",
}
_UNSIGNED = {"arith": "divui:divide remui:remainder shrui:shift-right-logical maxui:maximum minui:minimum"}
for _family, _table in (("float", _FLOAT), ("integer", _SIGNED), ("integer", _UNSIGNED)):
    for _dialect, _words in _table.items():
        for _name, _, _kind in (word.partition(":") for word in _words.split()):
            _define_hlo_alias(f"{_dialect}.{_name}", _family, _kind or _name, _table is _UNSIGNED)


def _ignore_nan(min_max: Callable[..., Array]) -> Callable[..., Array]:
    return lambda ctx, x, y: ctx.xp.where(x != x, y, ctx.xp.where(y != y, x, min_max(ctx, x, y)))


def _create_rounding_division(direction: int, is_unsigned: bool = False) -> Callable[..., Array]:
    def evaluate_division(ctx: EvalContext, x: Array, y: Array) -> Array:
        x, y = (_apply_signedness(ctx, value, ctx.dtype, is_unsigned) for value in (x, y))
        steps = (evaluate_remainder(ctx, x, y) != 0) & (((x < 0) == (y < 0)) == (direction > 0))
        return evaluate_divide(ctx, x, y) + steps if direction > 0 else evaluate_divide(ctx, x, y) - steps

    return evaluate_division


def _count_trailing_zeros(ctx: EvalContext, x: Array) -> Array:
    count_ones = dialect.definitions["math.ctpop"].evaluate
    assert count_ones is not None
    return ~x if ctx.dtype is PRED else count_ones(ctx, ~x & (x - 1))


_define_elementwise("math.cttz", "integer", 1, _count_trailing_zeros)
_define_elementwise("arith.maxnumf", "float", 2, _ignore_nan(evaluate_maximum))
_define_elementwise("arith.minnumf", "float", 2, _ignore_nan(evaluate_minimum))
_define_elementwise("arith.floordivsi", "integer", 2, _create_rounding_division(-1))
_define_elementwise("arith.ceildivsi", "integer", 2, _create_rounding_division(1))
_define_elementwise("arith.ceildivui", "integer", 2, _create_rounding_division(1, is_unsigned=True))
_define_elementwise("math.fma", "float", 3, lambda ctx, x, y, z: x.astype("f8") * y + z)
_define_elementwise("math.copysign", "float", 2, lambda ctx, x, y: ctx.xp.copysign(x, y))
_define_elementwise(
    "math.clampf", "float", 3, lambda ctx, x, low, high: evaluate_minimum(ctx, evaluate_maximum(ctx, x, low), high)
)
for _name in ("exp2", "log2", "log10", "trunc"):
    _define_elementwise(f"math.{_name}", "float", 1, lambda ctx, x, name=_name: getattr(ctx.xp, name)(x))


@dialect.define_op(
    "arith.constant",
    attrs=[Attr("value", "literal")],
    traits=Trait.EXACT | Trait.ANY_TYPES | Trait.CONSTANT,
    label="constant",
)
def _infer_constant_type(op: Op) -> Type:
    return op.type


_infer_constant_type.define_eval(evaluate_constant)

PREDICATES = {
    "arith.cmpi": ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"),
    "arith.cmpf": (
        *("false", "oeq", "ogt", "oge", "olt", "ole", "one", "ord"),
        *("ueq", "ugt", "uge", "ult", "ule", "une", "uno", "true"),
    ),
}
"""Ordered by their integer values in the generic form."""


def _compare_integers(ctx: EvalContext, x: Array, y: Array) -> Array:
    predicate, dtype = ctx.attrs["predicate"], ctx.get_operand(0).dtype
    return DIRECTIONS[predicate[-2:].upper()](*(_apply_signedness(ctx, v, dtype, predicate[0] == "u") for v in (x, y)))


def _compare_floats(ctx: EvalContext, x: Array, y: Array) -> Array:
    predicate, unordered = ctx.attrs["predicate"], (x != x) | (y != y)
    relation = DIRECTIONS.get(predicate[1:].upper())
    result: Any = relation(x, y) if relation else predicate in ("ord", "true")
    return unordered | result if predicate[0] in "ut" else ~unordered & result


def _define_comparison(name: str, family: str, rule: Callable[..., Array]) -> None:
    def infer_type(op: Op, x: ArrayType, y: Type) -> Type:
        require(_is_in_family(x, family), f"{name} does not take {x}")
        require_same_type(x, y)
        return with_dtype(x, PRED)

    attrs = [Attr("predicate", "enum", mlir=None, choices=PREDICATES[name]), FLAGS[family]]
    dialect.add_op(name, infer_type, rule, attrs=attrs, traits=_TRAITS | Trait.EXACT | Trait.COMPARES)


_define_comparison("arith.cmpi", "integer", _compare_integers)
_define_comparison("arith.cmpf", "float", _compare_floats)


@dialect.define_op("arith.select", syntax="{operands} :result", traits=_TRAITS | Trait.EXACT)
def _infer_select_type(op: Op, condition: ArrayType, on_true: ArrayType, on_false: Type) -> Type:
    require_same_type(on_true, on_false, "true and false operands")
    require(condition in (ScalarType(PRED), with_dtype(on_true, PRED)), f"{condition} cannot select from {on_true}")
    return on_true


@_infer_select_type.define_eval
def _evaluate_select(ctx: EvalContext, condition: Array, on_true: Array, on_false: Array) -> Array:
    if not condition.ndim:
        return on_true if ctx.to_python(condition) else on_false
    return ctx.xp.where(condition, on_true, on_false)


class Cast(NamedTuple):
    source: str
    target: str
    is_unsigned: bool = False


CASTS = {
    "arith.extf": Cast("float", "float"),
    "arith.truncf": Cast("float", "float"),
    "arith.extsi": Cast("integer", "integer"),
    "arith.extui": Cast("integer", "integer", True),
    "arith.trunci": Cast("integer", "integer"),
    "arith.index_cast": Cast("integer", "integer"),
    "arith.index_castui": Cast("integer", "integer", True),
    "arith.sitofp": Cast("integer", "float"),
    "arith.uitofp": Cast("integer", "float", True),
    "arith.fptosi": Cast("float", "integer"),
    "arith.fptoui": Cast("float", "integer", True),
}


def _infer_cast_type(op: Op, x: ArrayType) -> Type:
    source, target, _ = CASTS[op.kind]
    is_valid = (
        _is_in_family(x, source)
        and _is_in_family(op.type, target)
        and ("index" in op.kind) == (INDEX in (x.dtype, op.dtype))
    )
    require(is_valid, f"{op.kind} cannot convert {x} to {op.type}")
    return with_dtype(x, op.dtype)


def _evaluate_cast(ctx: EvalContext, x: Array) -> Array:
    source, target, is_unsigned = CASTS[ctx.op.kind]
    if source == "integer":
        x = _apply_signedness(ctx, x, ctx.get_operand(0).dtype, is_unsigned)
    elif target == "integer":
        x = convert_to_type(ctx, x, HLO_DTYPES[f"{'u' if is_unsigned else 's'}{max(ctx.dtype.bits, 8)}"])
    return convert_to_type(ctx, x & 1 if ctx.dtype is PRED else x, ctx.dtype)


for _name, _cast_kinds in CASTS.items():
    _flags = FLAGS[_cast_kinds.source]
    _syntax = f"{{operands}}<< {_flags.name}{{{_flags.name}}}>> :to"
    _register = dialect.define_op(
        _name, attrs=[_flags], syntax=_syntax, traits=_TRAITS | Trait.EXACT, unspecified=_UNSPECIFIED.get(_name)
    )
    _register(_infer_cast_type).define_eval(_evaluate_cast)


@dialect.define_op("arith.bitcast", syntax="{operands} :to", traits=_TRAITS | Trait.EXACT)
def _infer_bitcast_type(op: Op, x: ArrayType) -> Type:
    require(x.dtype.bits == op.dtype.bits, f"{x} and {op.type} differ in width")
    return with_dtype(x, op.dtype)


@_infer_bitcast_type.define_eval
def _evaluate_bitcast(ctx: EvalContext, x: Array) -> Array:
    return reinterpret_bits(ctx, x[..., None], ctx.get_operand(0).dtype, ctx.dtype)[..., 0]


@dialect.define_op("math.fpowi", attrs=[FLAGS["float"]], traits=_TRAITS)
def _infer_fpowi_type(op: Op, x: ArrayType, exponent: ArrayType) -> Type:
    require(_is_in_family(x, "float") and _is_in_family(exponent, "integer"), f"cannot raise {x} to {exponent}")
    return x


_infer_fpowi_type.define_eval(lambda ctx, x, exponent: x ** exponent.astype("f8"))


@dialect.define_op("ub.poison", traits=Trait.EXACT | Trait.ANY_TYPES, syntax=" :result")
def _infer_poison_type(op: Op) -> Type:
    return op.type


@_infer_poison_type.define_eval
def _evaluate_poison(ctx: EvalContext) -> Array:
    """Any value is valid; return zeros."""
    return ctx.create_zeros([max(size, 0) for size in ctx.shape], ctx.dtype)


def _infer_float_test_type(op: Op, x: ArrayType) -> Type:
    require(_is_in_family(x, "float"), f"{op.kind} does not take {x}")
    return with_dtype(x, PRED)


FLOAT_TESTS = ("math.isnan", "math.isinf", "math.isfinite")
for _name in FLOAT_TESTS:
    _register = dialect.define_op(_name, attrs=[FLAGS["float"]], traits=_TRAITS | Trait.EXACT | Trait.CLASSIFIES)
    _register(_infer_float_test_type).define_eval(lambda ctx, x: getattr(ctx.xp, ctx.op.kind.removeprefix("math."))(x))


def _infer_extended_type(op: Op, x: ArrayType, y: Type) -> Type:
    require(_is_in_family(x, "integer") and x.dtype is not PRED, f"{op.kind} does not take {x}")
    require_same_type(x, y)
    return Results((x, with_dtype(x, PRED) if op.kind == EXTENDED[0] else x))


def _multiply_high(x: Array, y: Array) -> Array:
    """Return the high 64 bits of the product of the unsigned 64-bit integers `x` and `y`."""
    low = (1 << 32) - 1
    middle = (x >> 32) * (y & low) + ((x & low) * (y & low) >> 32)
    return (x >> 32) * (y >> 32) + (middle >> 32) + ((x & low) * (y >> 32) + (middle & low) >> 32)


def _evaluate_extended(ctx: EvalContext, x: Array, y: Array) -> Value:
    dtype, device = ctx.get_operand(0).dtype, ctx.device
    a, b = (to_bits(device, value, dtype) for value in (x, y))
    if ctx.op.kind == EXTENDED[0]:
        return x + y, to_bits(device, x + y, dtype) < a
    a, b = a.astype("u8"), b.astype("u8")
    high = _multiply_high(a, b) if dtype.bits == 64 else a * b >> dtype.bits
    if ctx.op.kind == "arith.mulsi_extended":
        high = high - (x < 0) * b - (y < 0) * a
    return x * y, high.astype(x.dtype)


EXTENDED = ("arith.addui_extended", "arith.mulsi_extended", "arith.mului_extended")
for _name in EXTENDED:
    dialect.add_op(_name, _infer_extended_type, _evaluate_extended, traits=Trait.ANY_TYPES | Trait.DYNAMIC)
