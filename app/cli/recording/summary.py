"""The summary that ends a recording."""

from collections import Counter
from collections.abc import Sequence

from passlens.compiler.api.tracing import FINDING_FIELDS, Report, describe_findings

_MAX_FINDING_LINES = 10
_MAX_NAMES = 3


def is_unremarkable(report: Report) -> bool:
    """Return whether `report` agrees and has no finding, such as a drift or a NaN."""
    return report.verdict == "agrees" and not any(getattr(report, name, None) for name in FINDING_FIELDS)


def _format_names(reports: Sequence[Report]) -> str:
    """Return the first few distinct module names of `reports`, and how many other modules there are."""
    names = list(dict.fromkeys(report.module for report in reports))[:_MAX_NAMES]
    other_count = len(reports) - len(names)
    return ", ".join(names) + (f" and {other_count} more" if other_count else "")


def _format_finding(report: Report) -> str:
    details = filter(None, (report.reason, *describe_findings(report)))
    return f"  {report.verdict}: {report.module}. " + "\n    ".join(details)


def format_summary(reports: Sequence[Report], without_outputs: Sequence[Report]) -> str:
    """Return the verdict counts of `reports`, then a line for each module with a finding, worst first.

    `without_outputs` holds the reports whose inputs were captured but whose outputs were not.
    """
    ranked = sorted(reports, key=lambda report: report.rank)
    counts = ", ".join(f"{count} {verdict}" for verdict, count in Counter(r.verdict for r in ranked).items())
    lines = [f"{len(reports)} {'module' if len(reports) == 1 else 'modules'}: {counts}"]
    findings = [report for report in ranked if not is_unremarkable(report)]
    lines += map(_format_finding, findings[:_MAX_FINDING_LINES])
    if omitted := findings[_MAX_FINDING_LINES:]:
        lines.append(f"  Further findings, printed above: {_format_names(omitted)}")
    if agreeing := [report for report in ranked if is_unremarkable(report)]:
        lines.append(f"  agrees: {_format_names(agreeing)}")
    if generated := [report for report in reports if report.inputs != "given"]:
        lines.append(
            f"No arrays were captured for {_format_names(generated)}, so inputs were generated and the real outputs "
            "were not checked. Arrays are captured only from modules that JAX executes. For another framework, "
            "give them to 'passlens trace' with --inputs and --observed."
        )
    if without_outputs:
        lines.append(f"No outputs were captured for {_format_names(without_outputs)}, so only the passes were checked.")
    if not generated and not without_outputs:
        lines.append("Every module was checked on the inputs and outputs that it really had.")
    return "\n".join(lines)
