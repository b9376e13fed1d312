"""The report on how the outputs of two runs differ."""

from dataclasses import dataclass
from typing import Literal

from .report import FindingReport, ReportModel, SourceLocation

OutputResult = Literal["identical", "rounding", "different", "incomparable"]


@dataclass(frozen=True, kw_only=True)
class DifferenceReport(FindingReport):
    """An instruction of the second run's last snapshot. Its `counterpart` is in the first run's."""

    counterpart_source: SourceLocation | None


@dataclass(frozen=True, kw_only=True)
class OutputComparison(ReportModel):
    """The outputs of two runs on the same inputs."""

    result: OutputResult
    reason: str
    max_error: float | None = None
    """The largest root-mean-square difference of an output, relative to its magnitude."""
    first_difference: DifferenceReport | None = None
