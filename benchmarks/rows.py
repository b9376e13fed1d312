"""One row of the speed benchmark's table."""

from typing import NamedTuple

HEADER = "| Job | Program | Passlens | Peer | Ratio | Target | Met |\n|---|---|---|---|---|---|---|"


class Row(NamedTuple):
    job: str
    program: str
    measured: float
    peer: float | None = None
    limit: float | None = None
    """The upper bound for the ratio or, without a peer, for `measured`."""
    unit: str = "s"

    @property
    def is_met(self) -> bool:
        return self.limit is None or self.measured / (self.peer or 1) <= self.limit

    def _format_value(self, value: float) -> str:
        if self.unit == "s":
            return f"{value * 1000:.0f} ms" if value < 1 else f"{value:.1f} s"
        return f"{value:,.{0 if value > 20 else 2}f} {self.unit}"

    def __str__(self) -> str:
        peer = (self._format_value(self.peer), f"{self.measured / self.peer:.3g}") if self.peer else ("", "")
        target = (
            ("", "")
            if self.limit is None
            else (
                f"{self.limit:g}" if self.peer else self._format_value(self.limit),
                "yes" if self.is_met else "**no**",
            )
        )
        return f"| {' | '.join((self.job, self.program, self._format_value(self.measured), *peer, *target))} |"
