"""The record of a pass: the rewrites that it applied, and the matches that it declined."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

INFERRED = "inferred"
"""The rule of a rewrite that was found by matching two snapshots."""


class Rewrite(NamedTuple):
    """One application of a rule. Instructions are identified by name."""

    rule: str
    anchor: str
    """The instruction that the rule matched."""
    result: str
    """The instruction that replaces the anchor; empty if the anchor was only removed."""
    created: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()


class Decline(NamedTuple):
    rule: str
    anchor: str
    reason: str


@dataclass
class Lineage:
    rewrites: list[Rewrite] = field(default_factory=list)
    declines: list[Decline] = field(default_factory=list)
    copies: dict[str, str] = field(default_factory=dict)
    """For each copy of an instruction, its original."""

    def compute_counterparts(self) -> dict[str, str]:
        """Map each replacement instruction to the instruction that computed its value before the pass.

        In an imported log, a new instruction may reuse an old name; it then maps to the empty string.
        """
        previous = {name: "" for rewrite in self.rewrites if rewrite.rule == INFERRED for name in rewrite.created}
        previous |= self.copies
        for rewrite in self.rewrites:
            if rewrite.result and rewrite.rule == INFERRED:
                previous[rewrite.result] = self.copies.get(rewrite.result, rewrite.anchor)
            elif rewrite.result and rewrite.result != rewrite.anchor:
                previous[rewrite.result] = previous.get(rewrite.anchor, rewrite.anchor)
        return previous

    def compute_origins(self) -> dict[str, tuple[str, ...]]:
        """Map each created or changed instruction to the instructions before the pass that it derives from."""
        created = {name for rewrite in self.rewrites for name in rewrite.created}
        origins: dict[str, dict[str, None]] = {copy: {original: None} for copy, original in self.copies.items()}
        for rewrite in self.rewrites:
            sources: dict[str, None] = {}
            for name in (rewrite.anchor, *rewrite.removed):
                sources |= origins.get(name, {}) if name in created and rewrite.rule != INFERRED else {name: None}
            for name in (*rewrite.created, rewrite.result):
                if name and name not in self.copies:
                    origins.setdefault(name, {}).update(sources)
        return {name: tuple(sources) for name, sources in origins.items()}

    def to_json(self) -> dict[str, Any]:
        """Return the lineage as JSON-serializable data."""
        return {
            "rewrites": [rewrite._asdict() for rewrite in self.rewrites],
            "declines": [decline._asdict() for decline in self.declines],
            "copies": self.copies,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Lineage":
        """Return the lineage that `to_json` serialized as `data`."""
        rewrites = [
            Rewrite(r["rule"], r["anchor"], r["result"], tuple(r["created"]), tuple(r["removed"]))
            for r in data["rewrites"]
        ]
        return cls(rewrites, [Decline(**decline) for decline in data["declines"]], data["copies"])
