"""The input of a trace: a sequence of snapshots from the built-in pipeline, an XLA dump or an MLIR log."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from passlens.compiler.ir import Module
from passlens.compiler.ir.lineage import Lineage
from passlens.compiler.runtime.inputs.npz import HostArray

type Text = Callable[[], str]
"""A lazily loaded text, so that a trace does not keep a whole dump in memory."""
type Invariant = Literal["trip-count", "induction", "interference", "special-case", "layout"]
"""What XLA's back ends assume: correct loop annotations, no write to a live buffer, and matching layouts.

`special-case` is what the last phase of copy insertion establishes: no write to a read-only buffer, and none to an
operand that the instruction reads out of order.
"""


@dataclass(frozen=True)
class Snapshot:
    """A module after one pass."""

    pass_name: str
    module: Module | None
    """The previous snapshot's object if nothing changed, and None if the text cannot be parsed."""
    seconds: float | None = None
    pipeline: str | None = None
    """The pipelines around the pass, outermost first, joined by `/`."""
    lineage: Lineage = field(default_factory=Lineage)
    """The lineage from the last readable snapshot."""
    failure: str | None = None
    """Why the pass failed, as a clause that names it."""
    problem: str | None = None
    """Why the pass cannot be checked, such as an unreadable file or a missing input, and what to do about it."""
    file: str | None = None
    """The base name of the user's file."""
    text: Text | None = None
    """The original text, unmodified."""
    replay: Callable[[int], tuple[Module, Lineage]] | None = None
    """Runs the pass again with the given fuel, which is the maximum number of rewrites."""
    invariants: frozenset[Invariant] = frozenset()
    """Those that must hold, because no later pass establishes them."""
    estimated_seconds: float | None = None
    """An estimate from file times, where the source records no `seconds`."""


@dataclass(frozen=True)
class Source:
    """One module's compilation."""

    name: str
    step_count: int
    snapshots: Callable[[], Iterator[Snapshot]]
    inputs: Sequence[HostArray] | None = None
    """The inputs of a real execution, if the source has them."""
    observed: Sequence[HostArray] | None = None
    """The outputs of that execution."""
    target: int | None = None
    """The GPU generation that the module was compiled for, if known."""
    attachments: Mapping[str, Text] = field(default_factory=dict)
    """Other files about the module, by name."""
    load_final_module: Callable[[], Module | None] = lambda: None
    """Returns the module that XLA's back end received, if the source has it."""
    execution: int | None = None
    """The zero-based index of the recorded execution that `inputs` belong to."""
