"""The verdict on a trace, and its reason in one sentence."""

from collections.abc import Mapping, Sequence

from passlens.compiler.trace.report import FindingReport, PrecisionLossReport, Verdict
from passlens.compiler.trace.step import BackendComparison, Step


def format_instruction(finding: FindingReport) -> str:
    """Return the culprit of `finding` with its enclosing instruction, label and source location."""
    name, label = finding.instruction, finding.label
    inside = f" in {finding.inside[0]}" if finding.inside else ""
    source = str(finding.source) if finding.source else None
    details = ", ".join(filter(None, [label if label != name else None, source]))
    return f"{name}{inside}{f' ({details})' if details else ''}"


def _format_divergence(step: Step, finding: FindingReport) -> str:
    subject = step.pass_name
    if finding.range:
        first, last = finding.range
        subject = f"One of the passes from {first.pass_name} (step {first.step}) to {last.pass_name} (step {last.step})"
    location = f", starting at {format_instruction(finding)}" if finding.instruction else ""
    if step.finding.is_hazard:
        return f"{subject} left a module that XLA's back end miscompiles{location}: {step.finding.note}."
    inputs = " on edge-case inputs" if step.finding.is_edge_case else ""
    return f"{subject} changed what the module computes{location}: {step.finding.note}{inputs}."


def _format_cause(finding: FindingReport) -> str:
    return f"{format_instruction(finding)} {finding.cause}, and " if finding.cause else ""


def _format_sampled(steps: Sequence[Step]) -> str:
    changed = [step.finding.coverage.method for step in steps if step.changed]
    if "sampled" not in changed:
        return ""
    drift = " end-to-end drift, nor" if any(step.finding.skipped for step in steps) else ""
    return (
        f" {changed.count('sampled')} of {len(changed)} changed steps were checked on sampled elements, "
        f"which does not show{drift} a fault that is confined to a few elements which no rule samples."
    )


def _format_skipped(steps: Sequence[Step]) -> str:
    skipped = [step for step in steps if step.finding.skipped]
    if not skipped:
        return ""
    scope = "" if len(skipped) == len(steps) else f" in {len(skipped)} of {len(steps)} steps"
    return f" Rounding was not fully measured{scope}: {skipped[0].finding.skipped}."


def format_precision_loss(loss: FindingReport | None) -> str:
    """Return a space and a sentence on the loss of precision `loss`, or "" if there is none."""
    if not isinstance(loss, PrecisionLossReport):
        return ""
    error = "is not finite, but its float64 value is" if loss.error is None else f"is off by {loss.error:,.0%}"
    cause = f", since {format_instruction(loss)} {loss.cause}" if loss.cause else ""
    return f" The program itself loses precision: output {loss.output} {error}{cause}."


def _format_progress(steps: Sequence[Step], first_unchecked: Step) -> str:
    """Say how far checking went, if it stopped for good at `first_unchecked`, as it does at target code."""
    index = first_unchecked.index
    if index < 2 or any(step.finding.check != "unchecked" for step in steps[index:]):
        return ""
    return f" The first {index} of {len(steps)} snapshots agree, through {steps[index - 1].pass_name}."


def decide_verdict(
    steps: Sequence[Step],
    first_findings: Mapping[str, FindingReport],
    backend: BackendComparison,
    assumed_calls: Sequence[str],
) -> tuple[Verdict, str]:
    """Return the verdict and its reason. `first_findings` holds the findings by report field, such as `first_drift`."""
    if divergence := first_findings.get("first_divergence"):
        return "diverges", _format_divergence(steps[divergence.step], divergence)
    if backend.differs:
        return "backend", f"The fault lies after the last pass: {backend.differs}."
    if instability := first_findings.get("first_instability"):
        subject, note = instability.pass_name, steps[instability.step].finding.note
        if not steps[instability.step].finding.instability:
            subject, note = "a rounding choice of the back end", backend.ruined_output
        return (
            "unstable",
            f"The mathematics is unchanged, but {subject} ruins a result: {_format_cause(instability)}{note}.",
        )
    if failure := next((step.snapshot.failure for step in steps if step.snapshot.failure), None):
        return "failed", f"{failure}."
    if step := next((step for step in steps if step.finding.check == "unchecked"), None):
        subject = f"The snapshot after {step.pass_name}" if step.index else "The module"
        return "unchecked", f"{subject} could not be checked: {step.finding.note}.{_format_progress(steps, step)}"
    if backend.unchecked:
        return "unchecked", f"Every snapshot agrees, but {backend.unchecked}."
    reason = "Every snapshot computes what the first does, up to rounding."
    if drift := first_findings.get("first_drift"):
        details = f"{_format_cause(drift)}{steps[drift.step].finding.note}"
        reason = f"No pass changed the mathematics, but {drift.pass_name} changed the rounding: {details}."
    reason += format_precision_loss(first_findings.get("first_precision_loss"))
    if assumed_calls:
        reason += f" These calls were treated as unknown functions of their operands: {', '.join(assumed_calls)}."
    reason += _format_sampled(steps) + _format_skipped(steps)
    return "agrees", f"{reason} The comparison left out {backend.skipped}." if backend.skipped else reason
