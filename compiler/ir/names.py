"""Friendly names: a stem that describes the instruction, and a number."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from .nodes import Op, Region

_SUFFIX = re.compile(r"(\.(\d+|clone))+$")
_INVALID_CHARACTER = re.compile(r"[^A-Za-z0-9_.-]")


class ValueReference(NamedTuple):
    """One array that a snapshot computes."""

    instruction: str
    part: tuple[int, ...] = ()
    """The array's position in the instruction's nested tuples."""
    iteration: int = 0
    """How often the instruction ran before, in a loop or in a function with several callers."""

    @classmethod
    def from_name(cls, name: str) -> "ValueReference":
        """Return the reference that the value `name` spells: part 1 of `pair` for `pair#1`.

        A suffix that is not a number names a value that legalization derived from the instruction.
        """
        instruction, *suffixes = name.split("#")
        return cls(instruction, tuple(int(suffix) for suffix in suffixes if suffix.isdecimal()))


def get_stem(name: str) -> str:
    """Return `name` without its trailing `.N` and `.clone` suffixes."""
    return _SUFFIX.sub("", name)


def sanitize_name(text: str) -> str:
    """Return `text` as a name that is valid in both HLO and MLIR."""
    name = _INVALID_CHARACTER.sub("_", text)
    return name if name[:1].isalpha() or name[:1] == "_" else f"_{name}"


class NameUniquer:
    """Generates names that are never reused, so a name in two snapshots identifies the same instruction."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._last: dict[str, int] = {}

    def generate_name(self, stem: str) -> str:
        """Return the next unused name of the form `stem.N`."""
        number = self._last.get(stem, 0) + 1
        while (name := f"{stem}.{number}") in self._taken:
            number += 1
        self._last[stem] = number
        return name

    def clone_op(self, op: Op, names: dict[str, str]) -> Op:
        """Return a renamed copy of `op` with its inputs mapped through `names`, and add the new names to `names`."""
        operands = tuple(names.get(name, name) for name in op.operands)
        # A region that captures nothing can be shared.
        regions = tuple(self.clone_region(region, names) if region.captures else region for region in op.regions)
        name = (
            f"{operands[0]}#{op.attrs['index']}"
            if op.is_implicit and op.operands
            else self.generate_name(sanitize_name(get_stem(op.name)))
        )
        names[op.name] = name
        return Op(name, op.kind, op.type, operands, op.attrs, regions, op.extra, op.location, op.layout)

    def clone_region(self, region: Region, names: dict[str, str]) -> Region:
        """Return a copy of `region` in which `clone_op` has copied each instruction, using and updating `names`."""
        params = tuple(self.clone_op(op, names) for op in region.params)
        ops = tuple(self.clone_op(op, names) for op in region.ops)
        return replace(region, params=params, ops=ops, results=tuple(names.get(n, n) for n in region.results))
