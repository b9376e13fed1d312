"""Elementary functions of large float32 arrays, composed of those that NumPy vectorizes on every CPU.

Without AVX-512, NumPy computes these one element at a time. The results here are within about 4 ULPs.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from .chunking import CHUNK_SIZE, map_chunks, select_elements
from .eval_context import Array

# A least-squares fit of (atan(t) / t - 1) / t^2, as a polynomial in t^2 on [0, 1].
_ATAN = (0.0028423243, -0.01605327, 0.04269874, -0.07508683, 0.10645598, -0.14205897, 0.19993146, -0.33333126)
_SIGN_BIT = np.uint32(1 << 31)


def evaluate_polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """Return the polynomial with `coefficients`, highest power first, at `x`."""
    total = x * coefficients[0] + coefficients[1]
    for coefficient in coefficients[2:]:
        total *= x
        total += coefficient
    return total


def _copy_sign(magnitude: Array, x: Array) -> Array:
    return (magnitude.view(np.uint32) | x.view(np.uint32) & _SIGN_BIT).view(np.float32)


def _compute_log1p(x: Array) -> Array:
    rounded = 1 + x
    return np.log(rounded) + (x - (rounded - 1)) / rounded


def _compute_asinh(x: Array) -> Array:
    square = x * x
    return _copy_sign(_compute_log1p(abs(x) + square / (1 + np.sqrt(1 + square))), x)


def _compute_atanh(x: Array) -> Array:
    magnitude = abs(x)
    return _copy_sign(0.5 * _compute_log1p((magnitude + magnitude) / (1 - magnitude)), x)


def _compute_atan(x: Array) -> Array:
    magnitude = abs(x)
    reduced = np.minimum(magnitude, 1 / magnitude)
    square = reduced * reduced
    angle = reduced + reduced * square * evaluate_polynomial(square, _ATAN)
    return _copy_sign(select_elements(np, magnitude > 1, np.pi / 2 - angle, angle), x)


_FORMULAS: dict[str, Callable[[Array], Array]] = {
    "log1p": _compute_log1p,
    "expm1": lambda x: np.tanh(0.5 * x) * (np.exp(x) + 1),
    "arcsinh": _compute_asinh,
    "arccosh": lambda x: _compute_log1p(x - 1 + np.sqrt(x - 1) * np.sqrt(x + 1)),
    "arctanh": _compute_atanh,
    "arctan": _compute_atan,
    "arcsin": lambda x: _compute_atan(x / np.sqrt((1 - x) * (1 + x))),
    "arccos": lambda x: 2 * _compute_atan(np.sqrt((1 - x) / (1 + x))),
}
"""By ufunc. Where a formula overflows, underflows or leaves its domain, it gives zero, an infinity or NaN."""


def _apply_formula(name: str, x: Array) -> Array:
    result = _FORMULAS[name](x)
    if (is_special := ~np.isfinite(result) | (result == 0)).any():
        result[is_special] = getattr(np, name)(x[is_special])
    return result


def call_ufunc(xp: Any, name: str, *operands: Array) -> Array:
    """Return the function `name` of the array namespace `xp` on `operands`. The caller suppresses NumPy's warnings."""
    if name in _FORMULAS and xp is np and operands[0].size >= CHUNK_SIZE and operands[0].dtype == np.float32:
        return map_chunks(partial(_apply_formula, name), *operands)
    return getattr(xp, name)(*operands)
