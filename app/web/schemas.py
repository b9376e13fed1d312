"""A run as the API returns it: the compiler's report, with the fields that the server adds."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from pydantic import GetJsonSchemaHandler, TypeAdapter

from passlens.app.store.runs import UNFINISHED, Store
from passlens.app.store.tables import Run, RunStatus, StoredStep
from passlens.compiler.api.sources import Kind
from passlens.compiler.api.tracing import ReportDetails, StepReport, Verdict

RUN_STEP_PATTERN = r"^\w+:\d{1,9}$"
"""A run's id and a step's index."""


class _InheritsDescriptions:
    """Copies the base dataclass's field descriptions into the JSON schema; pydantic reads only a class's own."""

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        schema = handler(core_schema)
        properties = handler.resolve_ref_schema(schema)["properties"]
        for name, inherited in TypeAdapter(cls.__bases__[0]).json_schema()["properties"].items():
            if "description" in inherited:
                properties[name].setdefault("description", inherited["description"])
        return schema


@dataclass(frozen=True, kw_only=True)
class StepSummary(StepReport, _InheritsDescriptions):
    """A stored step."""

    failed: bool = False
    digest: str | None = None
    """Equal for modules that differ only in names and instruction order."""
    wrong_outputs: tuple[int, ...] = ()
    """The outputs that differ on the generated inputs that exposed this step's divergence."""
    run_seconds: float | None = None
    """The whole module's time on a GPU, measured after the verdict. `/kernels` measures on the CPU."""


@dataclass(frozen=True, kw_only=True)
class RunSummary(ReportDetails, _InheritsDescriptions):
    """A stored run, without its steps. The report's fields are null until the first step is stored."""

    id: str
    url: str
    name: str
    created: datetime
    status: RunStatus
    kind: Kind
    passes: str | None
    """Null for a dump or a log, which records its own passes."""
    origin: str | None
    """The `RUN:STEP` that the module was edited from."""
    position: int
    """The run's index in its upload; a dump's largest module has 0."""
    planned_steps: int
    verdict: Verdict | None
    """Null until it is final, which can be before the run ends."""
    reason: str | None
    problem: str | None
    """Why the run stopped early."""
    module: str | None = None
    device: str | None = None
    target: str | None = None
    inputs: str | None = None
    """`given` or `generated`."""
    attachments: tuple[str, ...] = ()
    """The other files of the dump or log."""
    reduced_to: int | None = None
    """The instruction count of the reproducer's larger module, once `/reproducer.zip` is ready."""


@dataclass(frozen=True, kw_only=True)
class Report(RunSummary):
    """A stored run with its steps."""

    steps: tuple[StepSummary, ...]


_SUMMARY_ADAPTER, _REPORT_ADAPTER = TypeAdapter(RunSummary), TypeAdapter(Report)


def get_run_url(run: Run) -> str:
    """Return the path of the page of `run`."""
    return f"/runs/{run.id}"


def _get_final_verdict(run: Run) -> tuple[str | None, str | None]:
    """Return the verdict and the reason of `run`, if final. Agreement so far says nothing about later passes."""
    if run.status == "done" or run.report.get("is_judged") or run.report.get("verdict") in ("diverges", "failed"):
        return run.report["verdict"], run.report["reason"]
    if run.status in UNFINISHED:
        return None, None
    return "unchecked", f"The run stopped before every pass was checked: {run.problem}."


def _collect_fields(run: Run) -> dict[str, Any]:
    verdict, reason = _get_final_verdict(run)
    columns = {name: getattr(run, name) for name in ("id", "name", "status", "planned_steps", "problem")}
    kind = run.options["found"]["kind"]
    derived = {"url": get_run_url(run), "created": run.created.replace(tzinfo=UTC), "kind": kind}
    derived |= {name: run.options[name] for name in ("origin", "position")}
    derived["passes"] = run.options["passes"] if kind == "module" else None
    return {**run.report, **columns, **derived, "verdict": verdict, "reason": reason}


def summarize_run(run: Run) -> RunSummary:
    """Return `run` as the API lists it."""
    return _SUMMARY_ADAPTER.validate_python(_collect_fields(run))


def build_full_report(run: Run, steps: Sequence[StoredStep]) -> Report:
    """Return `run` with its `steps`. Raise ValidationError if the stored data is malformed."""
    return _REPORT_ADAPTER.validate_python(_collect_fields(run) | {"steps": [step.summary for step in steps]})


def load_report(store: Store, run_id: str) -> Report:
    """Read the run `run_id` and its steps from `store`."""
    # The status is read first, so that a run that is done has all its steps.
    return build_full_report(store.get_run(run_id), store.list_steps(run_id))
