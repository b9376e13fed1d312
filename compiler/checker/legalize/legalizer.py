"""Turns the successive snapshots of a trace into programs that can be compared."""

from collections.abc import Sequence
from typing import NamedTuple

from passlens.compiler.analysis.entry_signature import InputSlot, get_input_slots
from passlens.compiler.errors import SignatureChanged
from passlens.compiler.ir import Module
from passlens.compiler.ir.types import shapes_match
from passlens.compiler.ops import Array

from .calling_convention import CallingConvention
from .spmd import SpmdNormalizer


class LegalModule(NamedTuple):
    module: Module
    """One program on one device, with the signature of the snapshot before unless `has_new_signature`."""
    has_new_signature: bool


def _accept_same_inputs(before: Sequence[InputSlot], after: Sequence[InputSlot]) -> bool:
    return len(before) == len(after) and all(
        shapes_match(a.type.shape, b.type.shape) and a.type.dtype.compute_dtype == b.type.dtype.compute_dtype
        for a, b in zip(before, after)
    )


class Legalizer:
    def __init__(self, inputs: Sequence[Array] | None) -> None:
        """Without the user's `inputs`, public functions that `main` does not call are entries too."""
        self._convention, self._program = CallingConvention(inputs is None, inputs), SpmdNormalizer()
        self._slots: Sequence[InputSlot] | None = None

    def legalize_module(self, module: Module) -> LegalModule:
        """Return the next snapshot, `module`, legalized. Raise CannotExecute if it cannot be."""
        module = self._program.normalize_module(module)
        has_new_signature = self._program.has_new_signature
        try:
            module = self._convention.normalize_module(module)
        except SignatureChanged:
            self._convention, has_new_signature = CallingConvention(runs_all=True), True
            module = self._convention.normalize_module(module)
        earlier, self._slots = self._slots, get_input_slots(module.entries)
        return LegalModule(
            module, earlier is not None and (has_new_signature or not _accept_same_inputs(earlier, self._slots))
        )
