"""The approximations that compilers expand special functions into, used for evaluation at declared precision.

They differ from the exact functions by up to thousands of ULPs. The float64 reference evaluation uses the exact ones.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from passlens.compiler.dialects.hlo.elementwise import Rule, make_complex, with_single_rounding, wrap_ufunc
from passlens.compiler.ops import Array, EvalContext, OpDef
from passlens.compiler.ops.chunking import in_chunks, override_elements, select_elements
from passlens.compiler.ops.vector_math import evaluate_polynomial

# fmt: off
# Highest power first. Those of erfc and the Bessel function are from Moshier's Cephes library.
_ERF_NUMERATOR = (
    -2.72614237e-10, 2.77068146e-8, -2.10102394e-6, -5.69250624e-5, -7.34990637e-4, -2.9546e-3, -0.0160960332,
)
_ERF_DENOMINATOR = (-1.45660715e-5, -2.13374049e-4, -0.00168282702, -0.00737332925, -0.0142647391)
_ERFC_TO_1 = (7.85386146e-5, -8.0101937e-4, 0.00518832775, -0.0268538129, 0.112835854, -0.37612626, 1.12837911)
_ERFC_TO_2 = (
    0.0232682, -0.138703942, 0.368742466, -0.582473278, 0.621000468, -0.494451523, 0.340488, -0.274112701, 0.563825965,
)
_ERFC_TAIL = (-10.477664, 12.9772, -7.49551868, 2.92101908, -1.01526523, 0.42184633, -0.282076746, 0.564189494)
# Giles, "Approximating the erfinv function".
_ERF_INV_CENTER = (
    2.81022636e-8, 3.43273939e-7, -3.5233877e-6, -4.39150654e-6, 2.1858087e-4, -0.00125372503, -0.00417768164,
    0.246640727, 1.50140941,
)
_ERF_INV_TAIL = (
    -2.00214257e-4, 1.00950558e-4, 0.00134934322, -0.00367342844, 0.00573950773, -0.0076224613, 0.00943887047,
    1.00167406, 2.83297682,
)
_I1E_TO_8 = (
    9.38153732e-9, -4.44505908e-8, 2.00329481e-7, -8.56872e-7, 3.47025139e-6, -1.32731639e-5, 4.78156508e-5,
    -1.61760821e-4, 5.12286e-4, -0.00151357241, 0.0041564228, -0.0105640851, 0.0247264486, -0.0529459827, 0.102643661,
    -0.176416516, 0.252587199,
)
_I1E_TAIL = (
    -3.83538046e-9, -2.63146891e-8, -2.51223611e-7, -3.88256467e-6, -1.10588939e-4, -0.00976109784, 0.778576254,
)
# Lanczos's series for g = 7.
_LANCZOS_BASE = 0.99999999999980993
_LANCZOS = (
    676.5203681218851, -1259.1392167224028, 771.32342877765313, -176.61502916214059, 12.507343278686905,
    -0.13857109526572012, 9.9843695780195716e-6, 1.5056327351493116e-7,
)
# fmt: on
_LOG_HALF = math.log(0.5)
_MAX_SAFE_MAGNITUDE = 1e15
"""Between this magnitude and its reciprocal, the squares in the complex formulas do not overflow or underflow."""
FORMULAS: dict[str, tuple[str, Rule]] = {}
"""By kind: the NumPy type codes of the compute dtypes that the formula applies to, and the formula."""


def _register_formula(kind: str, dtype_codes: str) -> Callable[[Rule], Rule]:
    def register_rule(rule: Rule) -> Rule:
        FORMULAS[kind] = dtype_codes, in_chunks(rule)
        return rule

    return register_rule


def _call_ufunc(ctx: EvalContext, name: str, *operands: Array) -> Array:
    return with_single_rounding(wrap_ufunc(name))(ctx, *operands).astype(operands[0].dtype, copy=False)


def _eval_chebyshev(x: Array, coefficients: Sequence[float]) -> Array:
    terms: tuple[Any, ...] = (0.0, 0.0, 0.0)
    for coefficient in coefficients:
        term = x * terms[0]
        term -= terms[1]
        term += coefficient
        terms = term, *terms[:2]
    return (terms[0] - terms[2]) * 0.5


@_register_formula("erf", "f")
def _approximate_erf(ctx: EvalContext, x: Array) -> Array:
    x = ctx.xp.clip(x, -4, 4)
    square = x * x
    return ctx.xp.clip(
        x * evaluate_polynomial(square, _ERF_NUMERATOR) / evaluate_polynomial(square, _ERF_DENOMINATOR), -1, 1
    )


@_register_formula("chlo.erfc", "f")
def _approximate_erfc(ctx: EvalContext, x: Array) -> Array:
    xp, magnitude, square = ctx.xp, abs(x), x * x
    reciprocal = 1 / xp.clip(square, 1, np.inf)
    series = select_elements(xp, magnitude < 2, *(evaluate_polynomial(reciprocal, c) for c in (_ERFC_TO_2, _ERFC_TAIL)))
    tail = override_elements(xp, _call_ufunc(ctx, "exp", -square) * (1 / magnitude) * series, square > 88.7228394, 0)
    return select_elements(
        xp, magnitude < 1, 1 - x * evaluate_polynomial(square, _ERFC_TO_1), select_elements(xp, x < 0, 2 - tail, tail)
    )


@_register_formula("chlo.erf_inv", "f")
def _approximate_erf_inv(ctx: EvalContext, x: Array) -> Array:
    xp, w = ctx.xp, -_call_ufunc(ctx, "log1p", x * -x)
    factor = xp.where(
        w < 5, evaluate_polynomial(w - 2.5, _ERF_INV_CENTER), evaluate_polynomial(xp.sqrt(w) - 3, _ERF_INV_TAIL)
    )
    return xp.where(abs(x) == 1, np.inf, factor) * x


@_register_formula("chlo.bessel_i1e", "f")
def _approximate_bessel_i1e(ctx: EvalContext, x: Array) -> Array:
    xp, magnitude = ctx.xp, abs(x)
    near, far = (
        magnitude * _eval_chebyshev(magnitude * 0.5 - 2, _I1E_TO_8),
        _eval_chebyshev(32 / magnitude - 2, _I1E_TAIL) / xp.sqrt(magnitude),
    )
    return xp.copysign(select_elements(xp, magnitude <= 8, near, far), x)


def _compute_lanczos(ctx: EvalContext, x: Array) -> tuple[Array, Array, Array]:
    """Return the argument z (reflected for `x` < 1/2), the Lanczos series at z, and log(z + g + 1/2)."""
    z = select_elements(ctx.xp, x < 0.5, -x, x - 1)
    series = sum((coefficient / (z + n) for n, coefficient in enumerate(_LANCZOS, 1)), _LANCZOS_BASE)
    return z, series, math.log(7.5) + _call_ufunc(ctx, "log1p", z / 7.5)


@_register_formula("chlo.lgamma", "fd")
def _approximate_lgamma(ctx: EvalContext, x: Array) -> Array:
    xp, (z, series, logarithm) = ctx.xp, _compute_lanczos(ctx, x)
    direct = math.log(2 * math.pi) / 2 + (z + 0.5 - (7.5 + z) / logarithm) * logarithm + _call_ufunc(ctx, "log", series)
    fraction = abs(x) - xp.floor(abs(x))
    sine = _call_ufunc(ctx, "log", _call_ufunc(ctx, "sin", math.pi * xp.minimum(fraction, 1 - fraction)))
    reflected = xp.where(xp.isfinite(sine), math.log(math.pi) - sine - direct, -sine)
    return xp.where(xp.isinf(x), np.inf, select_elements(xp, x < 0.5, reflected, direct))


@_register_formula("chlo.digamma", "fd")
def _approximate_digamma(ctx: EvalContext, x: Array) -> Array:
    xp, (z, series, logarithm) = ctx.xp, _compute_lanczos(ctx, x)
    slope = sum(-coefficient / ((z + n) * (z + n)) for n, coefficient in enumerate(_LANCZOS, 1))
    direct = logarithm + slope / series - 7 / (7.5 + z)
    angle = math.pi * (x + abs(xp.floor(x + 0.5)))
    reflected = direct - math.pi * _call_ufunc(ctx, "cos", angle) / _call_ufunc(ctx, "sin", angle)
    return xp.where((x <= 0) & (x == xp.floor(x)), np.nan, select_elements(xp, x < 0.5, reflected, direct))


@_register_formula("cosh", "fFD")
def _approximate_cosh(ctx: EvalContext, x: Array) -> Array:
    return _call_ufunc(ctx, "exp", x + _LOG_HALF) + _call_ufunc(ctx, "exp", _LOG_HALF - x)


@_register_formula("sinh", "fFD")
def _approximate_sinh(ctx: EvalContext, x: Array) -> Array:
    far = _call_ufunc(ctx, "exp", x + _LOG_HALF) - _call_ufunc(ctx, "exp", _LOG_HALF - x)
    if x.dtype.kind == "c":
        return far
    expm1 = _call_ufunc(ctx, "expm1", x)
    return select_elements(ctx.xp, abs(x) < 1, 0.5 * (expm1 + expm1 / (expm1 + 1)), far)


def _compute_hypot(ctx: EvalContext, a: Array, b: Array) -> Array:
    larger, smaller = ctx.xp.maximum(a, b), ctx.xp.minimum(a, b)
    ratio = (smaller / larger) * (smaller / larger)
    root = ctx.xp.sqrt(1 + ratio)
    return ctx.xp.where(root == 1, larger + larger * ratio / 2, larger * root)


def _compute_asin_terms(ctx: EvalContext, real: Array, imaginary: Array) -> tuple[Array, Array]:
    """Return the `arctan2` denominator of Re(asin z), and |Im(asin z)|, after Hull, Fairgrieve and Tang."""
    xp, x, y = ctx.xp, abs(real), abs(imaginary)
    r, s = _compute_hypot(ctx, x + 1, y), _compute_hypot(ctx, abs(x - 1), y)
    a = 0.5 * (r + s)
    half, right, inside, outside = 0.5 * (a + x), r + (x + 1), s - (x - 1), s + (x - 1)
    side = xp.where(x <= 1, xp.sqrt(half * (y * y / right + inside)), y * xp.sqrt(half / right + half / outside))
    near = 0.5 * (y * y) / right
    excess = xp.where(x >= 1, near + 0.5 * outside, xp.where(a <= 1.5, near + 0.5 * (y * y) / inside, a - 1))
    return side, _call_ufunc(ctx, "log1p", excess + xp.sqrt(excess * (a + 1)))


def _approximate_asin(ctx: EvalContext, x: Array, y: Array) -> tuple[Array, Array]:
    side, magnitude = _compute_asin_terms(ctx, x, y)
    return _call_ufunc(ctx, "arctan2", x, side), ctx.xp.copysign(magnitude, y)


def _approximate_acos(ctx: EvalContext, x: Array, y: Array) -> tuple[Array, Array]:
    side, magnitude = _compute_asin_terms(ctx, x, y)
    return _call_ufunc(ctx, "arctan2", side, x), ctx.xp.copysign(magnitude, -y)


def _approximate_acosh(ctx: EvalContext, x: Array, y: Array) -> tuple[Array, Array]:
    angle, magnitude = _approximate_acos(ctx, x, y)
    return abs(magnitude), ctx.xp.copysign(angle, y)


def _approximate_atanh(ctx: EvalContext, x: Array, y: Array) -> tuple[Array, Array]:
    magnitude = abs(x)
    real = _call_ufunc(ctx, "log1p", 4 * (magnitude / ((1 - magnitude) * (1 - magnitude) + y * y))) * 0.25
    return ctx.xp.copysign(real, x), _call_ufunc(ctx, "arctan2", y + y, (1 - magnitude) * (1 + magnitude) - y * y) * 0.5


def _evaluate_by_parts(
    name: str, parts: Callable[..., tuple[Array, Array]], order: int, ctx: EvalContext, z: Array
) -> Array:
    """Apply `parts` to `z`. An `order` of -1 swaps real and imaginary parts: asin becomes asinh, and atanh atan."""
    is_safe = (abs(z.real) + abs(z.imag) < _MAX_SAFE_MAGNITUDE) & (abs(z.imag * z.real) > 1 / _MAX_SAFE_MAGNITUDE)
    result = make_complex(ctx, *parts(ctx, *(z.real, z.imag)[::order])[::order])
    return ctx.xp.where(is_safe, result, getattr(ctx.xp, name)(z))


for _kind, _parts, _order in (
    ("asin", _approximate_asin, 1),
    ("asinh", _approximate_asin, -1),
    ("acos", _approximate_acos, 1),
    ("acosh", _approximate_acosh, 1),
    ("atanh", _approximate_atanh, 1),
    ("chlo.atan", _approximate_atanh, -1),
):
    _register_formula(_kind, "FD")(
        functools.partial(_evaluate_by_parts, "arc" + _kind.removeprefix("chlo.")[1:], _parts, _order)
    )


def use_formula(definition: OpDef) -> None:
    """Make `definition` evaluate its entry in FORMULAS at declared precision."""
    (dtype_codes, formula), exact = FORMULAS[definition.kind], definition.evaluate
    assert exact is not None

    def evaluate_op(ctx: EvalContext, x: Array) -> Array:
        # The `math` dialect reuses these rules, but lowers to an accurate math library.
        is_exact = ctx.is_float64 or x.dtype.char not in dtype_codes or ctx.op.kind.startswith("math.")
        return exact(ctx, x) if is_exact else formula(ctx, x)

    definition.evaluate = evaluate_op
