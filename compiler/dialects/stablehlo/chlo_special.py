"""Special functions and the other elementwise operations of CHLO."""

from functools import partial

import numpy as np

from passlens.compiler.dialects.hlo import elementwise
from passlens.compiler.dialects.hlo.elementwise import (
    FLOAT,
    INEXACT,
    INTEGER,
    NUMBER,
    POINTWISE,
    Rule,
    define_pointwise,
    get_predicate_type,
    wrap_ufunc,
)
from passlens.compiler.ir import Op, TensorType, Type
from passlens.compiler.ops import Array, Dialect, EvalContext, Trait
from passlens.compiler.ops.chunking import in_chunks, override_elements
from passlens.compiler.ops.constraints import require, require_same_type
from passlens.compiler.ops.numerics import from_bits, to_bits

from .chlo_approximations import FORMULAS, use_formula

dialect = Dialect()


_define = partial(define_pointwise, dialect)


def _wrap_special(name: str) -> Rule:
    return lambda ctx, *operands: getattr(ctx.device.special, name)(*operands)


@in_chunks
def _evaluate_next_after(ctx: EvalContext, x: Array, toward: Array) -> Array:
    """Step `x` toward `toward` by one representable value of the declared type."""
    xp, device, dtype = ctx.xp, ctx.device, ctx.dtype
    bits, target_bits = to_bits(device, x, dtype), to_bits(device, toward, dtype)
    x, toward = from_bits(device, bits, dtype), from_bits(device, target_bits, dtype)
    stepped = bits - 1 + 2 * ((x < toward) == (x > 0)).astype(bits.dtype)
    stepped = override_elements(xp, stepped, x == 0, target_bits & 1 << dtype.bits - 1 | 1)
    result = from_bits(device, override_elements(xp, stepped, x == toward, target_bits), dtype)
    return override_elements(xp, result, (x != x) | (toward != toward), np.nan)


def _evaluate_mulhi(ctx: EvalContext, x: Array, y: Array) -> Array:
    """Return the high half of the double-width product of `x` and `y`."""
    if ctx.dtype.bits < 64:
        return x.astype(f"{x.dtype.kind}8") * y.astype(f"{x.dtype.kind}8") >> ctx.dtype.bits
    (x_low, x_high), (y_low, y_high) = ((v.astype(np.uint64) & 0xFFFFFFFF, v >> 32) for v in (x, y))
    middle = x_high * y_low.astype(x.dtype) + (x_low * y_low >> 32).astype(x.dtype)
    carried = (middle & 0xFFFFFFFF) + x_low.astype(x.dtype) * y_high
    return x_high * y_high + (middle >> 32) + (carried >> 32)


@dialect.define_op("fma", syntax="{operands} :same", traits=POINTWISE)
def _infer_fused_multiply_add_type(op: Op, x: TensorType, y: TensorType, addend: TensorType) -> Type:
    require_same_type(x, y)
    require_same_type(x, addend)
    require(x.dtype.kind in NUMBER, f"fma does not take {x.dtype.name}")
    return x


_infer_fused_multiply_add_type.define_eval(lambda ctx, x, y, addend: x.astype(ctx.dtype.float64_dtype) * y + addend)


def _evaluate_polygamma(ctx: EvalContext, order: Array, x: Array) -> Array:
    xp, special = ctx.xp, ctx.device.special
    derivative = xp.where(order % 2 == 1, 1, -1) * special.gamma(order + 1) * special.zeta(order + 1, x)
    return xp.where((order < 0) | (order % 1 != 0), np.nan, xp.where(order == 0, _evaluate_digamma(ctx, x), derivative))


def _evaluate_digamma(ctx: EvalContext, x: Array) -> Array:
    return ctx.xp.where(x == 0, np.nan, ctx.device.special.digamma(x))


for _name in ("asin", "acos", "asinh", "acosh", "atanh"):
    _define(_name, 1, INEXACT, wrap_ufunc("arc" + _name[1:]), f"chlo.{_name}")
for _name in ("sinh", "cosh"):
    _define(_name, 1, INEXACT, wrap_ufunc(_name), f"chlo.{_name}")
_define("erf", 1, FLOAT, _wrap_special("erf"), "chlo.erf", traits=Trait.COSTLY)
_define("chlo.atan", 1, INEXACT, wrap_ufunc("arctan"))
_define("chlo.tan", 1, INEXACT, wrap_ufunc("tan"))
_define("chlo.square", 1, NUMBER, lambda ctx, x: x * x)
_define("chlo.conj", 1, INEXACT, wrap_ufunc("conj"))
for _name, _rule in (
    ("erfc", _wrap_special("erfc")),
    ("erf_inv", _wrap_special("erfinv")),
    ("lgamma", _wrap_special("gammaln")),
    ("digamma", _evaluate_digamma),
    ("bessel_i1e", _wrap_special("i1e")),
):
    _define(f"chlo.{_name}", 1, FLOAT, _rule, traits=Trait.COSTLY)
_define("mulhi", 2, INTEGER, _evaluate_mulhi, "chlo.mulhi", traits=Trait.COMMUTATIVE)
_define("chlo.zeta", 2, FLOAT, _wrap_special("zeta"), traits=Trait.COSTLY)
_define("chlo.polygamma", 2, FLOAT, _evaluate_polygamma, traits=Trait.COSTLY)
_define("chlo.next_after", 2, FLOAT, _evaluate_next_after)
_define("chlo.is_inf", 1, FLOAT, wrap_ufunc("isinf"), result_type=get_predicate_type, traits=Trait.CLASSIFIES)
_define(
    "chlo.is_pos_inf", 1, FLOAT, lambda ctx, x: x == np.inf, result_type=get_predicate_type, traits=Trait.CLASSIFIES
)
_define(
    "chlo.is_neg_inf", 1, FLOAT, lambda ctx, x: x == -np.inf, result_type=get_predicate_type, traits=Trait.CLASSIFIES
)
for _name in FORMULAS:
    use_formula(dialect.definitions[_name])


POINTWISE_DEFINITIONS = elementwise.dialect.definitions | dialect.definitions
# A portable artifact, such as one from `jax.export`, encodes these MHLO operations as custom calls.
for _name in ("erf", "tan", "asin", "acos", "asinh", "acosh", "atanh", "sinh", "cosh", "mulhi"):
    _definition = POINTWISE_DEFINITIONS[_name]
    assert _definition.evaluate is not None
    dialect.custom_calls.add_entry(_definition.evaluate, f"mhlo.{_name}")
for _name, _rule in (("lgamma", _wrap_special("gammaln")), ("digamma", _evaluate_digamma)):
    dialect.custom_calls.add_entry(_rule, *(f"{platform}_{_name}_ffi" for platform in ("cpu", "cu", "hip")))
