"""Elementwise arithmetic, logic and comparison."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from passlens.compiler.ir import Op, TensorType, Type
from passlens.compiler.ir.dtypes import C64, C128, F32, F64, PRED
from passlens.compiler.ir.types import shapes_match
from passlens.compiler.ops import Array, Attr, Dialect, EvalContext, OpDef, Trait, Unspecified
from passlens.compiler.ops.chunking import CHUNK_SIZE, in_chunks, select_elements
from passlens.compiler.ops.constraints import require, require_same_type
from passlens.compiler.ops.numerics import MAX_SEQUENTIAL_TERMS, get_total_order_key, get_unsigned_dtype, to_bits
from passlens.compiler.ops.unspecified_behavior import INVALID_DIVISION
from passlens.compiler.ops.vector_math import call_ufunc

dialect = Dialect()

INTEGER = ("int", "uint")
LOGICAL = ("bool", *INTEGER)
FLOAT = ("float",)
INEXACT = ("float", "complex")
NUMBER = (*INTEGER, *INEXACT)
ANY = ("bool", *NUMBER)
POINTWISE = Trait.ELEMENTWISE | Trait.DYNAMIC
Rule = Callable[..., Array]


def _get_same_type(x: TensorType) -> TensorType:
    return x


def _get_component_type(x: TensorType) -> TensorType:
    return x.with_dtype(x.dtype.component)


def get_predicate_type(x: TensorType) -> TensorType:
    """Return the boolean tensor type with the shape of `x`."""
    return x.with_dtype(PRED)


def with_single_rounding(rule: Rule) -> Rule:
    """Wrap `rule` to compute small float32 arrays in float64, so that results do not depend on the CPU's SIMD code."""

    def evaluate_in_float64(ctx: EvalContext, *operands: Array) -> Array:
        x = operands[0]
        if x.dtype.char in "fF" and x.size < CHUNK_SIZE:
            return rule(ctx, *(y.astype(np.promote_types(x.dtype, np.float64)) for y in operands))
        return rule(ctx, *operands)

    return evaluate_in_float64


def define_pointwise(
    dialect: Dialect,
    kind: str,
    arity: int,
    dtype_kinds: Sequence[str],
    rule: Rule,
    mlir: str = "",
    label: str = "",
    traits: int = 0,
    result_type: Callable[[TensorType], TensorType] = _get_same_type,
    unspecified: Unspecified | None = None,
) -> OpDef:
    """Define in `dialect` the operation `kind` on `arity` (1 or 2) equal types whose elements are of `dtype_kinds`."""

    def infer_unary_type(op: Op, x: TensorType) -> Type:
        require(x.dtype.kind in dtype_kinds, f"{kind} does not take {x.dtype.name}")
        return result_type(x)

    def infer_binary_type(op: Op, x: TensorType, y: TensorType) -> Type:
        require_same_type(x, y)
        return infer_unary_type(op, x)

    syntax = "{operands} :arrow" if (mlir or kind).startswith("chlo.") else "{operands} :same"
    if tuple(dtype_kinds) == INEXACT and result_type is _get_same_type:
        traits |= Trait.COSTLY
    register = dialect.define_op(
        kind, mlir, syntax=syntax, traits=POINTWISE | traits, label=label, unspecified=unspecified
    )
    definition = register(infer_unary_type if arity == 1 else infer_binary_type)
    definition.define_eval(with_single_rounding(rule) if traits & Trait.COSTLY or kind == "abs" else rule)
    return definition


_define = partial(define_pointwise, dialect)


def wrap_ufunc(name: str) -> Rule:
    """Return an evaluation rule that calls the array namespace's function `name`."""
    return lambda ctx, *operands: call_ufunc(ctx.xp, name, *operands)


def evaluate_divide(ctx: EvalContext, x: Array, y: Array) -> Array:
    """Return `x` / `y`. Integer division truncates toward zero, and by zero gives all ones."""
    if x.dtype.kind in "fc":
        return x / y
    return _divide_integers(ctx, x, y)


@in_chunks
def _divide_integers(ctx: EvalContext, x: Array, y: Array) -> Array:
    divisor = y | (y == 0)
    if x.itemsize < 8:
        quotient = (x.astype(np.float64) / divisor).astype(np.int64).astype(x.dtype)
    else:
        quotient = (x - evaluate_remainder(ctx, x, divisor)) // divisor
    return quotient | -(y == 0).astype(x.dtype)


@in_chunks
def evaluate_remainder(ctx: EvalContext, x: Array, y: Array) -> Array:
    """Return `x` modulo `y`, with the sign of `x`. An integer modulo zero is itself."""
    xp = ctx.xp
    if x.dtype.kind == "f":
        return xp.fmod(x, y)
    is_trivial = (y == 0) | (y == -1) if x.dtype.kind == "i" else y == 0
    if x.itemsize < 8:
        return xp.fmod(x, y * ~is_trivial + is_trivial) + x * (y == 0)
    divisor = xp.where(is_trivial, 1, y)
    # CuPy computes an integer `fmod` in float64, which is inexact for 64 bits; its `%` is exact.
    floored = x % divisor
    truncated = xp.where((floored != 0) & ((x < 0) != (divisor < 0)), floored - divisor, floored)
    return xp.where(y == 0, x, truncated)


def _evaluate_power(ctx: EvalContext, x: Array, y: Array) -> Array:
    xp = ctx.xp
    return xp.power(x, y) if x.dtype.kind in "fc" else _compute_integer_power(ctx, x, y)


@in_chunks
def _compute_integer_power(ctx: EvalContext, x: Array, y: Array) -> Array:
    """Exponentiate by squaring. A negative exponent gives 0, unless the base is 1 or -1."""
    exponent = select_elements(ctx.xp, y < 0, y & 1, y)
    total, square = ((y >= 0) | (abs(x) == 1)).astype(x.dtype), x
    for bit in range(ctx.to_python(exponent.max()).bit_length() if y.size else 0):
        square = square * square if bit else square
        total = total * ((square - 1) * (exponent >> bit & 1) + 1)
    return total


def _is_greater(x: Array, y: Array) -> Array:
    if x.dtype.kind == "c":
        return (x.real > y.real) | ((x.real == y.real) & (x.imag > y.imag))
    return x > y


def _create_min_max_rule(name: str, merge_signs: Callable[[Array, Array], Array]) -> Rule:
    """Return the rule for the ufunc `name`, which propagates NaN and orders -0 below +0."""

    @in_chunks
    def evaluate_min_max(ctx: EvalContext, x: Array, y: Array) -> Array:
        xp = ctx.xp
        if x.dtype.kind == "c":
            return xp.where(_is_greater(x, y) if name == "maximum" else _is_greater(y, x), x, y)
        result = getattr(xp, name)(x, y)
        if x.dtype.kind != "f" or (xp is np and x.size >= CHUNK_SIZE and not (x == y).any()):
            return result
        bits_dtype = get_unsigned_dtype(x.itemsize * 8)
        return xp.where(x == y, merge_signs(x.view(bits_dtype), y.view(bits_dtype)).view(x.dtype), result)

    return evaluate_min_max


evaluate_maximum = _create_min_max_rule("maximum", operator.and_)
evaluate_minimum = _create_min_max_rule("minimum", operator.or_)


@in_chunks
def _evaluate_sign(ctx: EvalContext, x: Array) -> Array:
    if x.dtype.kind in "iu":
        return ctx.xp.sign(x)
    if x.dtype.kind == "c":
        return ctx.xp.where(x == 0, x, make_complex(ctx, x.real / abs(x), x.imag / abs(x)))
    return ctx.xp.copysign(ctx.xp.sign(x), x)


@in_chunks
def _evaluate_round_afz(ctx: EvalContext, x: Array) -> Array:
    truncated = ctx.xp.trunc(x)
    return ctx.xp.copysign(abs(truncated) + (abs(x - truncated) >= 0.5), x)


def _evaluate_exponential(ctx: EvalContext, x: Array) -> Array:
    return _compute_complex_exponential(ctx, x) if x.dtype.char == "F" and ctx.xp is np else ctx.xp.exp(x)


@in_chunks
def _compute_complex_exponential(ctx: EvalContext, x: Array) -> Array:
    """NumPy vectorizes only the real functions. Its complex one handles a modulus that overflows, and NaN."""
    modulus = np.exp(x.real)
    if not np.isfinite(modulus + x.imag).all():
        return np.exp(x)
    return make_complex(ctx, modulus * np.cos(x.imag), modulus * np.sin(x.imag))


def _evaluate_cbrt(ctx: EvalContext, x: Array) -> Array:
    return x ** (1 / 3) if x.dtype.kind == "c" else ctx.xp.cbrt(x)


def _evaluate_atan2(ctx: EvalContext, y: Array, x: Array) -> Array:
    xp = ctx.xp
    return -1j * xp.log((x + 1j * y) / xp.sqrt(x * x + y * y)) if x.dtype.kind == "c" else xp.arctan2(y, x)


def _create_shift_rule(shift: Callable[[Array, Array], Array]) -> Rule:
    """Return the rule for the logical `shift`. An amount of at least the bit width gives 0."""

    @in_chunks
    def evaluate_shift(ctx: EvalContext, x: Array, amount: Array) -> Array:
        bits, amount = (to_bits(ctx.device, value, ctx.dtype) for value in (x, amount))
        return shift(bits, amount & ctx.dtype.bits - 1) * (amount < ctx.dtype.bits)

    return evaluate_shift


_evaluate_shift_left = _create_shift_rule(operator.lshift)
_evaluate_shift_right_logical = _create_shift_rule(operator.rshift)


def _evaluate_shift_right_arithmetic(ctx: EvalContext, x: Array, amount: Array) -> Array:
    width, signed = ctx.dtype.bits, f"i{x.itemsize}"
    unused_bits = x.itemsize * 8 - width
    amount = ctx.xp.minimum(to_bits(ctx.device, amount, ctx.dtype), width - 1)
    return x.astype(signed) << unused_bits >> unused_bits >> amount.astype(signed)


@in_chunks
def _evaluate_clz(ctx: EvalContext, x: Array) -> Array:
    bits = to_bits(ctx.device, x, ctx.dtype)
    for step in range((ctx.dtype.bits - 1).bit_length()):
        bits = bits | bits >> (1 << step)
    return ctx.dtype.bits - ctx.xp.bitwise_count(bits)


def _stack_complex(xp: Any, real: Array, imaginary: Array) -> Array:
    # real + 1j * imaginary would turn an infinite part into NaN.
    parts = xp.stack(xp.broadcast_arrays(real, imaginary), -1)
    return xp.ascontiguousarray(parts).view(f"c{parts.itemsize * 2}")[..., 0]


def make_complex(ctx: EvalContext, real: Array, imaginary: Array) -> Array:
    """Return the complex array with the parts `real` and `imaginary`."""
    return _stack_complex(ctx.xp, real, imaginary)


def multiply_elements(xp: Any, x: Array, y: Array) -> Array:
    """Return the elementwise product of `x` and `y`."""
    if x.dtype.kind != "c" or x.size > MAX_SEQUENTIAL_TERMS:
        return x * y
    # NumPy's complex product uses FMA on some CPUs only, and a small result must be reproducible.
    return _stack_complex(xp, x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real)


_EXACT, _COMMUTATIVE = Trait.EXACT, Trait.COMMUTATIVE
_define("add", 2, ANY, lambda ctx, x, y: x + y, traits=_COMMUTATIVE | Trait.ADDS)
_define("subtract", 2, NUMBER, lambda ctx, x, y: x - y, traits=Trait.ADDS)
_define("multiply", 2, ANY, lambda ctx, x, y: multiply_elements(ctx.xp, x, y), traits=_COMMUTATIVE | Trait.MULTIPLIES)
_define("divide", 2, NUMBER, evaluate_divide, traits=Trait.COSTLY, unspecified=INVALID_DIVISION)
_define(
    "remainder",
    2,
    (*INTEGER, "float"),
    evaluate_remainder,
    traits=Trait.CORRECTLY_ROUNDED,
    unspecified=INVALID_DIVISION,
)
_define("power", 2, NUMBER, _evaluate_power, traits=Trait.COSTLY)
_define("maximum", 2, ANY, evaluate_maximum, label="max", traits=_COMMUTATIVE | _EXACT)
_define("minimum", 2, ANY, evaluate_minimum, label="min", traits=_COMMUTATIVE | _EXACT)
_define("atan2", 2, INEXACT, _evaluate_atan2)
_define("and", 2, LOGICAL, lambda ctx, x, y: x & y, traits=_COMMUTATIVE | _EXACT)
_define("or", 2, LOGICAL, lambda ctx, x, y: x | y, traits=_COMMUTATIVE | _EXACT)
_define("xor", 2, LOGICAL, lambda ctx, x, y: x ^ y, traits=_COMMUTATIVE | _EXACT)
_define("not", 1, LOGICAL, lambda ctx, x: ~x)
_define("shift-left", 2, INTEGER, _evaluate_shift_left)
_define("shift-right-logical", 2, INTEGER, _evaluate_shift_right_logical)
_define("shift-right-arithmetic", 2, INTEGER, _evaluate_shift_right_arithmetic)
_define("popcnt", 1, INTEGER, lambda ctx, x: ctx.xp.bitwise_count(to_bits(ctx.device, x, ctx.dtype)))
_define("count-leading-zeros", 1, INTEGER, _evaluate_clz, label="clz")
_define("negate", 1, NUMBER, lambda ctx, x: -x)
_define("abs", 1, NUMBER, lambda ctx, x: abs(x), result_type=_get_component_type)
_define("sign", 1, NUMBER, _evaluate_sign)
_define("floor", 1, FLOAT, wrap_ufunc("floor"), traits=Trait.CORRECTLY_ROUNDED)
_define("ceil", 1, FLOAT, wrap_ufunc("ceil"), traits=Trait.CORRECTLY_ROUNDED)
_define("round-nearest-even", 1, FLOAT, wrap_ufunc("rint"), label="round-even", traits=Trait.CORRECTLY_ROUNDED)
_define("round-nearest-afz", 1, FLOAT, _evaluate_round_afz, label="round", traits=Trait.CORRECTLY_ROUNDED)
_define("sqrt", 1, INEXACT, wrap_ufunc("sqrt"))
_define("rsqrt", 1, INEXACT, lambda ctx, x: 1 / ctx.xp.sqrt(x))
_define("cbrt", 1, INEXACT, _evaluate_cbrt)
_define("exponential", 1, INEXACT, _evaluate_exponential, label="exp")
_define("exponential-minus-one", 1, INEXACT, wrap_ufunc("expm1"), label="expm1")
_define("exp2", 1, INEXACT, wrap_ufunc("exp2"))
_define("log2", 1, INEXACT, wrap_ufunc("log2"))
_define("log", 1, INEXACT, wrap_ufunc("log"))
_define("log-plus-one", 1, INEXACT, wrap_ufunc("log1p"), label="log1p")
_define("logistic", 1, INEXACT, lambda ctx, x: 1 / (1 + ctx.xp.exp(-x)))
_define("sine", 1, INEXACT, wrap_ufunc("sin"), label="sin")
_define("cosine", 1, INEXACT, wrap_ufunc("cos"), label="cos")
_define("tan", 1, INEXACT, wrap_ufunc("tan"))
_define("tanh", 1, INEXACT, wrap_ufunc("tanh"))
_define("is-finite", 1, FLOAT, wrap_ufunc("isfinite"), result_type=get_predicate_type, traits=_EXACT | Trait.CLASSIFIES)
_define("real", 1, INEXACT, wrap_ufunc("real"), result_type=_get_component_type, traits=_EXACT)
_define("imag", 1, INEXACT, wrap_ufunc("imag"), result_type=_get_component_type, traits=_EXACT)


@dialect.define_op("complex", syntax="{operands} :result", traits=POINTWISE | _EXACT)
def _infer_complex_type(op: Op, real: TensorType, imaginary: TensorType) -> Type:
    require_same_type(real, imaginary)
    require(real.dtype in (F32, F64), f"the parts of a complex number must be f32 or f64, not {real.dtype.name}")
    return real.with_dtype(C64 if real.dtype is F32 else C128)


_infer_complex_type.define_eval(make_complex)

DIRECTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "EQ": operator.eq,
    "NE": operator.ne,
    "GT": _is_greater,
    "LT": lambda x, y: _is_greater(y, x),
    "GE": lambda x, y: _is_greater(x, y) | (x == y) if x.dtype.kind == "c" else x >= y,
    "LE": lambda x, y: _is_greater(y, x) | (x == y) if x.dtype.kind == "c" else x <= y,
}
_COMPARISONS = ("NOTYPE", "FLOAT", "TOTALORDER", "SIGNED", "UNSIGNED")


@dialect.define_op(
    "compare",
    attrs=[
        Attr("direction", "enum", mlir="comparison_direction", enum="comparison_direction", choices=tuple(DIRECTIONS)),
        Attr("compare_type", "enum", None, hlo="type", enum="comparison_type", choices=_COMPARISONS),
        Attr("order", "enum", None, mlir=None, choices=("TOTAL", "PARTIAL")),
    ],
    syntax="{direction}, {operands}<<, {compare_type}>> :function",
    traits=POINTWISE | _EXACT | Trait.COMPARES,
)
def _infer_compare_type(op: Op, x: TensorType, y: TensorType) -> Type:
    require_same_type(x, y)
    return get_predicate_type(x)


def is_total_order(op: Op) -> bool:
    """Return whether the comparison `op` uses the IEEE 754 total order."""
    return bool(op.attrs["compare_type"] == "TOTALORDER" or op.attrs["order"] == "TOTAL")


@_infer_compare_type.define_eval
def _evaluate_compare(ctx: EvalContext, x: Array, y: Array) -> Array:
    if is_total_order(ctx.op):
        x, y = get_total_order_key(x), get_total_order_key(y)
    return DIRECTIONS[ctx.attrs["direction"]](x, y)


@dialect.define_op("select", syntax="{operands} :select", traits=POINTWISE | _EXACT)
def _infer_select_type(op: Op, pred: TensorType, on_true: TensorType, on_false: TensorType) -> Type:
    require_same_type(on_true, on_false, "true and false operands")
    is_valid = not pred.shape or shapes_match(pred.shape, on_true.shape)
    require(pred.dtype is PRED and is_valid, f"a predicate of type {pred} cannot select elements of {on_true}")
    return on_true


_infer_select_type.define_eval(lambda ctx, *operands: select_elements(ctx.xp, *operands))


@dialect.define_op("clamp", syntax="{operands} :same", traits=POINTWISE | _EXACT)
def _infer_clamp_type(op: Op, low: TensorType, x: TensorType, high: TensorType) -> Type:
    for bound in (low, high):
        require_same_type(bound if bound.shape else bound.with_shape(x.shape), x)
    return x


@_infer_clamp_type.define_eval
@in_chunks
def _evaluate_clamp(ctx: EvalContext, low: Array, x: Array, high: Array) -> Array:
    return evaluate_minimum(ctx, evaluate_maximum(ctx, x, low), high)
