"""The route that compares two runs."""

import re
from functools import lru_cache
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import Field

from passlens.app.jobs.step_serializer import FILE_PREFIX
from passlens.app.store.runs import NotFound
from passlens.app.views.reexecution import RunEnd, compare_run_outputs
from passlens.app.views.schemas import Model
from passlens.app.views.step_loader import load_steps
from passlens.app.web.schemas import Report, load_report
from passlens.app.web.services import RunId, Services, SharedServices
from passlens.compiler.api import PasslensError
from passlens.compiler.api.comparison import OutputComparison, create_incomparable
from passlens.compiler.api.inspection import align_traces

from .execution import EXECUTION_SECONDS, load_execution_config

router = APIRouter(prefix="/api", tags=["Runs"])
_RUN_OPTIONS = ("kind", "device", "target", "passes", "inputs")
_FLAGS_FILE = "debug_options"
_FLAG = re.compile(r"^(?!xla_dump_)(\w+): (.*)", re.MULTILINE)


class AlignedRow(Model):
    a: int | None
    """The first run's step; null if only the second has this pass."""
    b: int | None
    is_equal: bool = Field(serialization_alias="is_alike")
    """Whether the two modules are equal after this row, ignoring names and order."""


class Setting(Model):
    name: str
    first: str | None
    """Null if the first run does not set it."""
    second: str | None


class Comparison(Model):
    first: Report
    second: Report
    rows: list[AlignedRow]
    first_difference: int | None = Field(serialization_alias="parting")
    """The first row at which the modules differ."""
    reason: str
    settings: list[Setting]
    """The run options and XLA flags that differ."""
    outputs: OutputComparison | None
    """The last snapshots' outputs on the same inputs; null until both runs are done."""


def _get_first_step_index(report: Report, other: Report) -> int:
    """Return the first step of `report` to compare: the step that `other` was edited from, or else 0."""
    run_id, _, step = (other.origin or "").partition(":")
    return int(step) if run_id == report.id else 0


def _load_xla_flags(services: Services, report: Report) -> dict[str, str] | None:
    """Return the flags that the dump of `report` records, except those of dumping; None if it records none."""
    if _FLAGS_FILE not in report.attachments:
        return None
    text = load_steps(services.store, report.id)[0].read_attachment(FILE_PREFIX + _FLAGS_FILE).decode()
    flags: dict[str, list[str]] = {}
    for name, value in _FLAG.findall(text):
        flags.setdefault(name, []).append(value)
    return {name: ", ".join(values) for name, values in flags.items()}


def _list_differing_settings(services: Services, first: Report, second: Report) -> list[Setting]:
    a, b = ({name: getattr(report, name) for name in _RUN_OPTIONS} for report in (first, second))
    flags_a, flags_b = _load_xla_flags(services, first), _load_xla_flags(services, second)
    if flags_a is not None and flags_b is not None:
        a, b = a | flags_a, b | flags_b
    return [Setting(name=name, first=a.get(name), second=b.get(name)) for name in a | b if a.get(name) != b.get(name)]


def _load_run_end(services: Services, report: Report) -> RunEnd:
    config, last = load_execution_config(services, report.id), report.steps[-1]
    snapshot = load_steps(services.store, report.id)[-1].snapshot
    return RunEnd(config, snapshot, last.index, last.pass_name, last.snapshot, report.verdict == "backend")


@lru_cache(maxsize=32)
def _compare_in_worker(services: Services, first: RunEnd, second: RunEnd) -> OutputComparison:
    return services.compute_in_worker(compare_run_outputs, first, second, seconds=EXECUTION_SECONDS)


def _compare_outputs(services: Services, first: Report, second: Report) -> OutputComparison:
    for step in (first.steps[-1], second.steps[-1]):
        if step.unchecked_kind in ("failed", "missing-snapshot"):
            return create_incomparable(step.note or "a run has no last snapshot")
    try:
        return _compare_in_worker(services, _load_run_end(services, first), _load_run_end(services, second))
    except PasslensError as error:
        return create_incomparable(str(error))


@router.get("/runs/{id}/comparison")
def compare_runs(
    services: SharedServices,
    id: RunId,
    other: Annotated[str, Query(description="A run's id.")],
    outputs: Annotated[bool, Query(description="Whether to execute both runs and compare their outputs.")] = True,
) -> Comparison:
    """Aligns the passes of run `other` (`first`) with this run's (`second`), and compares their outputs."""
    first, second = load_report(services.store, other), load_report(services.store, id)
    a, b = first.steps[_get_first_step_index(first, second) :], second.steps[_get_first_step_index(second, first) :]
    if not (a and b):
        raise NotFound("one of the runs has no steps to compare yet")
    alignment = align_traces(*([step.to_dict() for step in steps] for steps in (a, b)))
    rows = [
        AlignedRow(a=None if i is None else a[i].index, b=None if j is None else b[j].index, is_equal=is_equal)
        for i, j, is_equal in alignment.rows
    ]
    is_done = first.status == second.status == "done"
    compared = _compare_outputs(services, first, second) if outputs and is_done else None
    return Comparison(
        first=first,
        second=second,
        rows=rows,
        first_difference=alignment.first_difference,
        reason=alignment.reason,
        settings=_list_differing_settings(services, first, second),
        outputs=compared,
    )
