"""Sentences about a report's findings, for the terminal, notebooks and test failures."""

from collections.abc import Iterator

from passlens.compiler.driver.verdict import format_instruction, format_precision_loss
from passlens.compiler.trace.report import CompileTime, FindingReport, Report, Widening

_MAX_LISTED_INSTRUCTIONS = 12
_MAX_LISTED_PASSES = 3


def _describe_nan(nan: FindingReport) -> str:
    when = f"At step {nan.step}" if nan.execution is None else f"In execution {nan.execution}"
    operands = " and ".join(f"{operand.instruction} = {operand.value}" for operand in nan.operands)
    iteration = "" if nan.turn is None else f" in iteration {nan.turn}"
    origin = f"{format_instruction(nan)} {nan.cause}{iteration}{f', from {operands}' if operands else ''}"
    return f"{when}, the first value that is not finite and reaches an output: {origin}."


def _describe_widening(widening: Widening) -> str:
    names_by_line: dict[str, list[str]] = {}
    for item in widening.instructions[:_MAX_LISTED_INSTRUCTIONS]:
        line = f" ({item.source})" if item.source else ""
        names_by_line.setdefault(line, []).append(item.instruction)
    listed = "; ".join(", ".join(names) + line for line, names in names_by_line.items())
    if (omitted_count := len(widening.instructions) - _MAX_LISTED_INSTRUCTIONS) > 0:
        listed += f"; and {omitted_count:,} more"
    note = "" if widening.is_minimal else " Fewer may suffice."
    return f"The error falls to {widening.error:.1e} with these instructions in {widening.type}: {listed}.{note}"


def describe_findings(report: Report) -> Iterator[str]:
    """Yield a sentence for each finding of `report` that its `reason` does not cover."""
    if report.first_nan:
        yield _describe_nan(report.first_nan)
    elif report.main_finding and report.main_finding.execution:
        yield f"This was found in execution {report.main_finding.execution}."
    if report.first_precision_loss and report.verdict != "agrees":
        yield format_precision_loss(report.first_precision_loss).strip()
    if report.first_precision_loss and report.first_precision_loss.widening:
        yield _describe_widening(report.first_precision_loss.widening)
    if fault := report.first_backend_fault:
        yield f"Compiled alone, {format_instruction(fault)} {fault.cause}."
    if report.workaround:
        yield report.workaround.reason


def describe_compile_time(times: CompileTime) -> Iterator[str]:
    """Yield sentences on the slowest passes, those that grow the module, and the oscillations in `times`."""
    if times.seconds:
        total = f"{times.seconds * 1000:,.0f} ms"
        total = f"about {total}, estimated from file times that include dumping" if times.is_estimated else total
        slowest = times.slowest[:_MAX_LISTED_PASSES]
        shares = ", ".join(f"{cost.pass_name} ({(cost.seconds or 0) / times.seconds:.0%})" for cost in slowest)
        yield f"The passes took {total}. Slowest: {shares}."
    if growing := times.growing[:_MAX_LISTED_PASSES]:
        yield f"Most instructions added: {', '.join(f'{x.pass_name} ({x.added_instructions:+,})' for x in growing)}."
    for x in times.oscillations:
        yield (
            f"{x.pipeline} oscillates for {x.round_count} rounds, from step {x.first_step} to {x.last_step}: "
            f"the changes of {', '.join(x.passes)} keep restoring an earlier module."
        )
