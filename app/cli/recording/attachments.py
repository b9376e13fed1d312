"""Saves into a dump what only `record` can know, for the browser: source lines, and the real compiler's results."""

import json
import linecache

from passlens.compiler.api.sources import DiscoveredModule, get_module_prefix
from passlens.compiler.api.tracing import FindingReport, Report

_CONTEXT_LINES = 4


def _write_attachment(discovered: DiscoveredModule, name: str, content: object) -> None:
    path = next(iter(discovered.files.values()))
    path.with_name(f"{get_module_prefix(path.name)}.{discovered.name}.{name}").write_text(json.dumps(content, indent=1))


def save_source_excerpts(discovered: DiscoveredModule, report: Report) -> None:
    """Write `source_excerpts.json` beside the files of `discovered`: line texts by file name and line number."""
    excerpts: dict[str, dict[int, str]] = {}
    for finding in vars(report).values():
        if isinstance(finding, FindingReport) and (source := finding.source):
            for number in range(source.line - _CONTEXT_LINES, source.line + _CONTEXT_LINES + 1):
                if text := linecache.getline(source.file, number):
                    excerpts.setdefault(source.file, {})[number] = text.rstrip()
    if excerpts:
        _write_attachment(discovered, "source_excerpts.json", excerpts)


def save_diagnosis(discovered: DiscoveredModule, report: Report) -> None:
    """Write `diagnosis.json` beside the files of `discovered`, if `report` has results of the real compiler."""
    if report.first_backend_fault or report.workaround:
        fields = report.to_dict()
        diagnosis = {name: fields[name] for name in ("verdict", "first_backend_fault", "workaround")}
        _write_attachment(discovered, "diagnosis.json", diagnosis)
