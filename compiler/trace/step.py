"""The steps of a trace, independent of the source of their snapshots."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from passlens.compiler.ir import Module
from passlens.compiler.ir.lineage import Lineage
from passlens.compiler.trace.array_summary import Difference, OutputSummary

from .report import Check, Method, StepReport, UncheckedKind
from .snapshot import Snapshot


class Culprit(NamedTuple):
    """The instruction at which a divergence, drift or NaN starts."""

    instruction: str | None = None
    counterpart: str | None = None
    """The instruction that computed the value before the pass."""
    iteration: int = 0
    """The number of earlier executions of its region, such as the loop iteration."""
    difference: Difference | None = None
    cause: str | None = None
    """The cause, as a verb phrase whose subject is the instruction."""
    part: tuple[int, ...] = ()
    """The position of the differing array in the instruction's tuple."""
    counterpart_part: tuple[int, ...] = ()
    operands: tuple[tuple[str, str], ...] = ()
    """Each operand's name and value."""
    samples: tuple[str, tuple[Difference, ...]] | None = None
    """If no inputs of the whole module show it, an instruction that has the difference, and some of its elements."""
    call_sites: tuple[str, ...] = ()
    """The calls that ended after it, in order. The first call of a function that encloses it is the one that ran it."""


class PrecisionLoss(NamedTuple):
    """Where a module loses accuracy at declared precision, and what restores it."""

    culprit: Culprit
    output: int
    error: float
    """The relative error of `output`; infinite if that is not finite where float64 is."""
    wide_type: str = ""
    widened: Sequence[str] = ()
    """The instructions that make the outputs accurate when they compute in `wide_type`."""
    widened_error: float = 0
    is_minimal: bool = False


class Coverage(NamedTuple):
    """How a snapshot was compared with the one before."""

    method: Method | None = None
    """The weakest that a region needed."""
    checked_count: int = 0
    region_count: int = 0


class Unchecked(NamedTuple):
    """Why a region or a step could not be checked."""

    kind: UncheckedKind
    message: str
    """A clause."""

    def create_finding(self) -> "Finding":
        return Finding("unchecked", self.message, unchecked_kind=self.kind)


@dataclass(frozen=True)
class Finding:
    """The result of checking one snapshot."""

    check: Check
    note: str | None = None
    """Why it drifts, diverges or is unchecked, as a clause."""
    culprit: Culprit | None = None
    since: int | None = None
    """For a divergence, the last step that was checked and correct."""
    is_edge_case: bool = False
    """Whether only edge-case inputs exposed the divergence."""
    error: float | None = None
    """The largest of the outputs' errors."""
    outputs: Sequence[OutputSummary] = ()
    first_nan: Culprit | None = None
    """The instruction at which previously finite outputs become non-finite."""
    instability: Culprit | None = None
    """Set while the drift ruins an output: the instruction at which that started."""
    skipped: str | None = None
    """Why the rounding of some or all outputs was not measured, as a clause."""
    coverage: Coverage = field(default_factory=Coverage)
    unchecked_kind: UncheckedKind | None = None
    is_hazard: bool = False
    """Whether the dataflow is correct, and the divergence is in what XLA's back end would make of it."""


class BackendComparison(NamedTuple):
    """The result of comparing the last snapshot with real outputs: the user's, or those of our compiled kernels."""

    differs: str | None = None
    """A difference that rounding does not explain, as a clause."""
    unchecked: str | None = None
    """Why they could not be compared, as a clause."""
    instability: Culprit | None = None
    """The instruction at which a legal choice of the back end ruins an output."""
    ruined_output: str | None = None
    """What became of that output, as a clause."""
    skipped: str | None = None
    """The observed outputs that were not compared, and why."""
    difference: Difference | None = None
    """For observed outputs that differ, the first wrong element."""
    first_nan: Culprit | None = None
    """Where an output stops being finite under the choice of the back end that ruins it."""


@dataclass(frozen=True)
class Step:
    index: int
    snapshot: Snapshot
    module: Module
    """The snapshot's module or, if that cannot be parsed, the last one that could."""
    changed: bool
    finding: Finding
    instructions: int
    peak_bytes: int | None

    @property
    def pass_name(self) -> str:
        return self.snapshot.pass_name

    @property
    def lineage(self) -> Lineage:
        return self.snapshot.lineage

    def build_report(self) -> StepReport:
        """Return this step's entry in the report."""
        coverage = self.finding.coverage
        if self.index and not self.changed and self.finding.check != "unchecked":
            coverage = Coverage("structural")
        return StepReport(
            index=self.index,
            pass_name=self.pass_name,
            pipeline=self.snapshot.pipeline,
            snapshot=self.snapshot.file,
            changed=self.changed,
            seconds=self.snapshot.seconds,
            estimated_seconds=self.snapshot.estimated_seconds,
            instructions=self.instructions,
            peak_bytes=self.peak_bytes,
            check=self.finding.check,
            note=self.finding.note,
            error=self.finding.error,
            unchecked_kind=self.finding.unchecked_kind,
            method=coverage.method,
            regions_checked=coverage.checked_count,
            regions_total=coverage.region_count,
            rewrites=len(self.lineage.rewrites),
            declines=len(self.lineage.declines),
        )
