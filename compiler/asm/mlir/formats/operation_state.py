"""The mutable state that an operation's parser fills in."""

from dataclasses import dataclass, field
from typing import Any

from passlens.compiler.ir import Region, Type
from passlens.compiler.ops import OpDef


@dataclass(slots=True)
class OperationState:
    """The parts of an operation that have been parsed so far."""

    name: str
    definition: OpDef | None
    operands: list[str] = field(default_factory=list)
    attrs: dict[str, Any] = field(default_factory=dict)
    """Declared attributes, decoded."""
    raw: dict[str, str] = field(default_factory=dict)
    """The undecoded text of the attribute dictionary, by key."""
    regions: list[Region] = field(default_factory=list)
    results: list[Type] = field(default_factory=list)
    operand_types: list[Type] | None = None
    """The operand types that the text declares, or None if it omits them."""
    result_count: int = 0
    is_terminator: bool = False
    template: tuple[str, ...] = ()
    container: str = ""
    """The symbol prefix of the functions in its regions."""
