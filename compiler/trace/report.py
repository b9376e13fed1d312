"""The report on a trace. The Python API returns these classes, and `--json` and the HTTP API serialize them.

A new field needs a default, because runs that an earlier version stored do not have it.
"""

from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal

from passlens.compiler.ir.names import ValueReference

Check = Literal["agrees", "drifts", "diverges", "unchecked"]
Verdict = Literal["agrees", "diverges", "backend", "unstable", "failed", "unchecked"]
VERDICTS_WORST_FIRST: tuple[Verdict, ...] = ("diverges", "backend", "unstable", "failed", "unchecked", "agrees")
Method = Literal["structural", "full", "sampled"]
METHODS_WEAKEST_FIRST: tuple[Method, ...] = ("sampled", "full", "structural")
UncheckedKind = Literal[
    "unsupported",
    "changed-call",
    "too-large",
    "long-loop",
    "inconclusive",
    "signature",
    "no-outputs",
    "missing-snapshot",
    "failed",
]
FINDING_FIELDS = ("first_nan", "first_precision_loss", "first_drift", "assumed_calls")
"""The fields that can be set under the verdict `agrees`, most serious first."""


def _get_json_key(field_name: str) -> str:
    return "pass" if field_name == "pass_name" else field_name


def _convert_to_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _convert_to_json(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_convert_to_json(item) for item in value]
    return value.to_dict() if isinstance(value, ReportModel) else value


@dataclass(frozen=True, kw_only=True)
class ReportModel:
    """The base class of the report's dataclasses."""

    # Pydantic reads this when the server validates or documents a subclass.
    __pydantic_config__: ClassVar[Any] = {
        "alias_generator": _get_json_key,
        "validate_by_name": True,
        "use_attribute_docstrings": True,
        "json_schema_serialization_defaults_required": True,
    }

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON data, with `pass_name` under the key `pass`."""
        return {_get_json_key(item.name): _convert_to_json(getattr(self, item.name)) for item in fields(self)}


@dataclass(frozen=True, kw_only=True)
class SourceLocation(ReportModel):
    """A position in the program that the module was generated from."""

    scope: str
    """The framework's name for the operation, such as `jit(step)/block0/mlp/dot_general`."""
    file: str
    line: int
    column: int
    caller: str | None = None
    """If `file` belongs to an installed package, the `file:line` of the program that calls into it."""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" + (f", called from {self.caller}" if self.caller else "")


@dataclass(frozen=True, kw_only=True)
class StepReference(ReportModel):
    """A step's index and its pass."""

    step: int
    pass_name: str


@dataclass(frozen=True, kw_only=True)
class SampledElement(ReportModel):
    """One element of an instruction's value, before and after a pass."""

    instruction: str
    element: tuple[int, ...]
    before: str
    after: str


@dataclass(frozen=True, kw_only=True)
class OperandValue(ReportModel):
    """An operand of a finding's instruction."""

    instruction: str
    value: str
    """Its element at the finding's index or, unless the instruction is elementwise, its range."""


@dataclass(frozen=True, kw_only=True)
class FindingReport(StepReference):
    """The step and the instruction at which a divergence, an instability, a drift or a NaN starts."""

    snapshot: str | None
    """The base name of the user's file."""
    instruction: str | None
    """The instruction's name in the snapshot's text."""
    name: str | None = None
    """The instruction's name in the HTTP routes."""
    label: str | None
    """The instruction's friendly name."""
    inside: tuple[str, ...] = ()
    """The enclosing fusions, loops and calls, innermost first."""
    turn: int | None = None
    """The zero-based iteration of the enclosing loop."""
    counterpart: str | None = None
    """The instruction that computed the value before the pass."""
    part: tuple[int, ...] = ()
    """The position of the differing array in the instruction's tuple."""
    counterpart_part: tuple[int, ...] = ()
    """That array's position in the counterpart's tuple."""
    element: tuple[int, ...] | None = None
    """The index of the first element that differs."""
    before: str | None = None
    """That element's value before the pass."""
    after: str | None = None
    """That element's value after the pass."""
    cause: str | None = None
    """Why the instruction drifts, or which non-finite value it produces."""
    source: SourceLocation | None = None
    since: int | None = None
    """For a divergence, the last step that was checked and correct."""
    range: tuple[StepReference, ...] | None = None
    """The first and last candidate step, where unchecked steps precede a divergence."""
    rule: str | None = None
    """The rewrite rule at fault, for a built-in pass."""
    anchor: str | None = None
    """The instruction that `rule` matched."""
    provoked: bool = False
    """Whether only edge-case inputs exposed the divergence."""
    operands: tuple[OperandValue, ...] = ()
    """For a NaN or a loss of precision, the operands' values at declared precision."""
    execution: int | None = None
    """The zero-based index of the recorded execution whose arrays were used."""
    region_only: bool = False
    """Whether the divergence was shown on a region alone, with no inputs of the whole module."""
    samples: tuple[SampledElement, ...] = ()
    """With `region_only`, some elements of the region's result. Those that differ come first."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", self.instruction and ValueReference.from_name(self.instruction).instruction)


@dataclass(frozen=True, kw_only=True)
class InstructionReference(ReportModel):
    """An instruction of a finding's snapshot."""

    instruction: str
    source: SourceLocation | None


@dataclass(frozen=True, kw_only=True)
class Widening(ReportModel):
    """Instructions that make the outputs accurate when they compute in a wider type."""

    type: str
    instructions: tuple[InstructionReference, ...]
    error: float
    """The outputs' largest relative error, evaluated with these instructions widened."""
    is_minimal: bool
    """Whether no fewer suffice. The search stops early in a large module."""


@dataclass(frozen=True, kw_only=True)
class PrecisionLossReport(FindingReport):
    """Where the input program itself loses accuracy. `before` is the float64 value, and `after` the declared one."""

    output: int
    """The index of the least accurate output."""
    error: float | None
    """That output's relative error; null if it is not finite where float64 is."""
    widening: Widening | None


@dataclass(frozen=True, kw_only=True)
class BackendFaultReport(FindingReport):
    """The instruction that the real compiler gets wrong. `before` is the right value, and `after` the real one."""

    reproducer: str
    """An HLO module of that instruction alone."""


@dataclass(frozen=True, kw_only=True)
class Workaround(ReportModel):
    """The result of compiling again with the culprit disabled."""

    xla_flags: str
    """What to add to XLA_FLAGS; empty if no flag is known."""
    confirmed: bool
    """Whether the real compiler gave wrong outputs without `xla_flags`, and the reference outputs with them."""
    reason: str


@dataclass(frozen=True, kw_only=True)
class PassCost(ReportModel):
    """All runs of one pass."""

    pass_name: str
    run_count: int
    seconds: float | None
    added_instructions: int
    """The net change in the number of instructions."""


@dataclass(frozen=True, kw_only=True)
class Oscillation(ReportModel):
    """A pipeline whose rounds keep changing the module, and keep returning to the same one."""

    pipeline: str
    passes: tuple[str, ...]
    """The passes that undo each other."""
    round_count: int
    first_step: int
    last_step: int


@dataclass(frozen=True, kw_only=True)
class CompileTime(ReportModel):
    """Where the passes spend their time."""

    seconds: float | None
    """The sum of the steps' times."""
    is_estimated: bool
    """Whether the times come from the dump's file times, and so include writing the files."""
    slowest: tuple[PassCost, ...]
    growing: tuple[PassCost, ...]
    """The passes that add the most instructions."""
    oscillations: tuple[Oscillation, ...]


@dataclass(frozen=True, kw_only=True)
class StepReport(ReportModel):
    """One pass, and the result of checking its snapshot."""

    index: int
    pass_name: str
    pipeline: str | None
    """The enclosing pipelines, outermost first, joined by `/`."""
    snapshot: str | None = None
    """The base name of the user's file."""
    changed: bool
    seconds: float | None
    estimated_seconds: float | None = None
    """Where a dump records no times, the time since its previous file was written."""
    instructions: int
    peak_bytes: int | None = None
    """Peak memory once buffers are assigned. For earlier steps, the server estimates it from live ranges."""
    check: Check
    note: str | None
    """Why the step drifts, diverges, failed or is unchecked."""
    error: float | None
    """The outputs' largest relative error against the first snapshot's float64 results."""
    unchecked_kind: UncheckedKind | None = None
    """The category of `note`, for an unchecked step."""
    method: Method | None = None
    """The weakest method that a changed region needed. `structural` means equal for all inputs, with no evaluation."""
    regions_checked: int = 0
    regions_total: int = 0
    """The number of regions in which the snapshot differs from the one before."""
    rewrites: int
    declines: int


@dataclass(frozen=True, kw_only=True)
class ReportDetails(ReportModel):
    """The fields that a `Report` shares with a stored run, which may not have started."""

    dynamic_sizes: dict[str, tuple[int, ...] | int] = field(default_factory=dict)
    """The shape or value that was used for each parameter with a dynamic size."""
    first_divergence: FindingReport | None = None
    first_instability: FindingReport | None = None
    """Where a change of rounding starts that makes an output non-finite or grossly inaccurate."""
    first_drift: FindingReport | None = None
    first_nan: FindingReport | None = None
    """The first instruction that produces a NaN or an infinity that reaches an output."""
    first_precision_loss: PrecisionLossReport | None = None
    """Set if an output of the first snapshot is more than 10% from its float64 value."""
    first_backend_fault: BackendFaultReport | None = None
    workaround: Workaround | None = None
    """Like `first_backend_fault`, it needs the real compiler, so a server has it only for a dump from `record`."""
    compile_time: CompileTime | None = None
    assumed_calls: tuple[str, ...] = ()
    """The custom-call targets that were treated as uninterpreted functions."""
    peak_bytes: int | None = None
    """The last snapshot's peak memory, once buffers are assigned."""


@dataclass(frozen=True, kw_only=True)
class Report(ReportDetails):
    """The result of tracing one module."""

    module: str
    device: str
    target: str
    inputs: Literal["given", "generated"]
    verdict: Verdict
    reason: str
    """The verdict's explanation, for a person."""
    steps: tuple[StepReport, ...] = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `passlens trace --json` prints."""
        return dict.fromkeys(("module", "device", "target", "inputs", "verdict", "reason")) | super().to_dict()

    @property
    def main_finding(self) -> FindingReport | None:
        """The most serious finding."""
        faults = self.first_divergence or self.first_backend_fault or self.first_instability
        return faults or self.first_nan or self.first_precision_loss or self.first_drift

    @property
    def rank(self) -> tuple[int, list[bool]]:
        """A sort key that puts the worst verdict first and, within a verdict, the most serious finding."""
        makes_nan = bool(self.first_nan and self.first_nan.operands)
        findings = makes_nan, *(getattr(self, name) for name in FINDING_FIELDS)
        return VERDICTS_WORST_FIRST.index(self.verdict), [not finding for finding in findings]
