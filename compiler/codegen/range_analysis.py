"""Integer range analysis, which enables 32-bit indices, unchecked signed arithmetic and 16-byte accesses."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from passlens.compiler.ir import DType, Op
from passlens.compiler.ir.dtypes import S32


class Range(NamedTuple):
    low: int
    high: int
    factor: int = 1
    """A divisor of every value in the range."""

    @classmethod
    def from_dtype(cls, dtype: DType) -> "Range":
        """Return the range of all values of `dtype`."""
        return cls(*dtype.limits)

    @classmethod
    def from_value(cls, value: int) -> "Range":
        """Return the range that contains only `value`."""
        return cls(value, value, abs(value))

    def fits_in(self, dtype: DType = S32) -> bool:
        """Return whether `dtype` can represent every value in the range."""
        return dtype.limits[0] <= self.low and self.high <= dtype.limits[1]

    @property
    def value(self) -> int | None:
        return self.low if self.low == self.high else None


def _compute_unbounded_range(name: str, a: Range, b: Range) -> Range | None:
    is_natural = a.low >= 0 and b.low >= 0
    if name == "addi":
        return Range(a.low + b.low, a.high + b.high, math.gcd(a.factor, b.factor))
    if name == "subi":
        return Range(a.low - b.high, a.high - b.low, math.gcd(a.factor, b.factor))
    if name == "muli":
        corners = [x * y for x in a[:2] for y in b[:2]]
        return Range(min(corners), max(corners), a.factor * b.factor)
    if b.low > 0 and (name == "divsi" or (name == "divui" and is_natural)):
        return Range(min(a.low, 0), max(a.high, 0) // b.low)
    if b.low > 0 and (name == "remsi" or (name == "remui" and is_natural)):
        return Range(0 if is_natural else 1 - b.high, b.high - 1)
    if name == "minsi" or (name == "minui" and is_natural):
        return Range(min(a.low, b.low), min(a.high, b.high))
    if name == "maxsi" or (name == "maxui" and is_natural):
        return Range(max(a.low, b.low), max(a.high, b.high))
    if name in ("index_cast", "extsi", "trunci") or (name in ("index_castui", "extui") and is_natural):
        return a
    return None


def compute_exact_range(op: Op, operands: Sequence[Range]) -> Range | None:
    """Return the range of `op`'s result for the ranges `operands`, or None if it is unknown or may overflow."""
    result = _compute_unbounded_range(op.kind.removeprefix("arith."), operands[0], operands[-1])
    return result if result and result.fits_in(op.dtype) else None
