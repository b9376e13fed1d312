"""Symbolic linear indices into row-major arrays.

An index is a sum of digits, each `base // divisor % size`. Delinearizing an index and linearizing it again
cancels out, so a reshape is free and a kernel divides only where the element order changes.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from passlens.compiler.dialects.mlir.memory.memref import compute_row_major_strides
from passlens.compiler.ir import Shape


class Variable(NamedTuple):
    """A run-time value of the kernel in the range [0, `size`)."""

    name: str
    size: int


class Shifted(NamedTuple):
    """The expression `sign * source + offset`, which is in [0, `size`) wherever it is used."""

    source: "Index"
    sign: int
    offset: int
    size: int


class Digit(NamedTuple):
    base: "Variable | Shifted | Index"
    divisor: int
    size: int

    @property
    def is_leading(self) -> bool:
        """Whether the quotient is always less than `size`, so that the modulo can be omitted."""
        return self.divisor * self.size >= self.base.size


Term = tuple[Digit, int]


class Index(NamedTuple):
    terms: tuple[Term, ...] = ()
    offset: int = 0

    @property
    def size(self) -> int:
        """The exclusive upper bound of the index."""
        return sum((digit.size - 1) * weight for digit, weight in self.terms) + self.offset + 1


def create_index(base: Variable | Shifted) -> Index:
    """Return the index that equals `base`."""
    return _simplify_terms([(Digit(base, 1, base.size), 1)], 0)


def _simplify_terms(terms: Iterable[Term], offset: int) -> Index:
    """Return the sum of `terms` and `offset`, with adjacent digits of the same base merged."""
    kept = [(_tighten_digit(digit), weight) for digit, weight in terms]
    kept = [term for term in kept if term[0].size > 1]
    for (i, (low, weight)), (j, (high, high_weight)) in itertools.permutations(enumerate(kept), 2):
        if (high.base, high.divisor, high_weight) == (low.base, low.divisor * low.size, weight * low.size):
            rest = [term for k, term in enumerate(kept) if k not in (i, j)]
            return _simplify_terms([*rest, (low._replace(size=low.size * high.size), weight)], offset)
    for i, (digit, weight) in enumerate(kept):
        if isinstance(digit.base, Index) and digit.divisor == 1 and digit.is_leading:
            inner = [(part, weight * part_weight) for part, part_weight in digit.base.terms]
            return _simplify_terms([*kept[:i], *inner, *kept[i + 1 :]], offset + weight * digit.base.offset)
    return Index(tuple(sorted(kept, key=lambda term: -term[1])), offset)


def _tighten_digit(digit: Digit) -> Digit:
    return digit._replace(size=-(-digit.base.size // digit.divisor)) if digit.is_leading else digit


def sum_weighted(parts: Iterable[tuple[Index, int]], offset: int = 0) -> Index:
    """Return `offset` plus the sum of `index * factor` over `parts`."""
    terms = []
    for index, factor in parts:
        terms += [(digit, weight * factor) for digit, weight in index.terms]
        offset += index.offset * factor
    return _simplify_terms(terms, offset)


def divmod_index(index: Index, divisor: int) -> tuple[Index, Index]:
    """Return the quotient and the remainder of `index` by `divisor`."""
    high: list[Term] = []
    low: list[Term] = []
    for digit, weight in index.terms:
        radix = divisor // weight
        if weight % divisor == 0:
            high.append((digit, weight // divisor))
        elif divisor % weight == 0 and digit.size > radix and (digit.is_leading or digit.size % radix == 0):
            high.append((Digit(digit.base, digit.divisor * radix, -(-digit.size // radix)), 1))
            low.append((digit._replace(size=radix), weight))
        else:
            low.append((digit, weight))
    rest = _simplify_terms(low, index.offset % divisor)
    if rest.size > divisor:
        high.append((Digit(rest, divisor, rest.size), 1))
        rest = Index(((Digit(rest, 1, divisor), 1),) if divisor > 1 else ())
    return _simplify_terms(high, index.offset // divisor), rest


def delinearize_index(index: Index, shape: Shape) -> list[Index]:
    """Return the coordinates of the row-major `index` in `shape`."""
    minor_coordinates = []
    for size in reversed(shape[1:]):
        index, coordinate = divmod_index(index, size)
        minor_coordinates.append(coordinate)
    return [index, *reversed(minor_coordinates)] if shape else []


def linearize_index(position: Sequence[Index], shape: Shape) -> Index:
    """Return the row-major index of `position` in `shape`. Unit dimensions are read at 0, as a broadcast requires."""
    return sum_weighted(
        (x, stride) for x, stride, size in zip(position, compute_row_major_strides(shape), shape) if size > 1
    )
