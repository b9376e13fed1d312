"""Summaries of arrays, as findings report them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from passlens.compiler.ops.eval_context import Array, Device

from .report import Check, ReportModel


class Difference(NamedTuple):
    """The first element at which two arrays disagree."""

    element: tuple[int, ...]
    before: str
    after: str
    samples: tuple["Difference", ...] = ()
    """If the arrays were sampled, some of the sampled elements. Those that differ come first."""

    @classmethod
    def find_first(cls, device: Device, agree: Array, before: Array, after: Array) -> "Difference":
        """Return the first element of `before` and `after` at which `agree` is false."""
        index = tuple(map(int, np.unravel_index(int(device.to_host(device.xp.argmin(agree))), agree.shape)))
        return cls.from_values(index, *(device.to_host(x[index]).item() for x in (before, after)))

    @classmethod
    def from_values(cls, index: tuple[int, ...], old: complex, new: complex) -> "Difference":
        """Return the element at `index`, with enough digits to tell `old` from `new`."""
        if isinstance(old, int):
            return cls(index, str(old).lower(), str(new).lower())
        digits = next((n for n in (6, 10) if f"{old:.{n}g}" != f"{new:.{n}g}"), 6 if old == new else 17)
        return cls(index, f"{old:.{digits}g}", f"{new:.{digits}g}")

    @property
    def index_suffix(self) -> str:
        return f" at [{', '.join(map(str, self.element))}]" if self.element else ""

    def __str__(self) -> str:
        return f"was {self.before} and is {self.after}{self.index_suffix}"


@dataclass(frozen=True, kw_only=True)
class ArraySummary(ReportModel):
    """Statistics of an array's finite elements at declared precision, by magnitude if they are complex."""

    type: str
    min: float | None
    max: float | None
    mean: float | None
    not_finite: int
    first: list[str]
    """The first elements."""


@dataclass(frozen=True, kw_only=True)
class OutputSummary(ArraySummary):
    """One output of a snapshot."""

    index: int
    name: str
    check: Check
    missing: str | None
    """Why the output has no value."""
    error: float | None
    """The relative error against the first snapshot's float64 result."""
