"""The routes for whole runs."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from fastapi.responses import PlainTextResponse
from pydantic import StringConstraints

from passlens.app.catalog import (
    Catalog,
    Example,
    PassEntry,
    get_example_path,
    list_examples,
    list_passes,
    list_planned_passes,
)
from passlens.app.jobs.step_serializer import FILE_PREFIX
from passlens.app.jobs.upload_validation import MAX_NAME_LENGTH, PREVIEW
from passlens.app.store.runs import NotFound
from passlens.app.views.schemas import Graph, Model
from passlens.app.views.step_loader import get_step, load_steps
from passlens.app.web.file_responses import Download
from passlens.app.web.schemas import Report, RunSummary, load_report, summarize_run
from passlens.app.web.services import RunId, SharedServices

router = APIRouter(prefix="/api", tags=["Runs"])
_MAX_OFFSET = 1 << 40


class RunPage(Model):
    runs: list[RunSummary]
    total: int
    next_offset: int | None


class RenameRequest(Model):
    name: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_NAME_LENGTH)]


@router.get("/runs")
def list_runs(
    services: SharedServices,
    search: Annotated[str, Query(max_length=MAX_NAME_LENGTH, description="Part of the name.")] = "",
    offset: Annotated[int, Query(ge=0, le=_MAX_OFFSET)] = 0,
    limit: Annotated[int, Query(ge=1, le=500)] = 50,
) -> RunPage:
    """The runs, newest first."""
    runs, total = services.store.search_runs(search, offset, limit)
    return RunPage(
        runs=[*map(summarize_run, runs)], total=total, next_offset=offset + limit if offset + limit < total else None
    )


@router.get("/runs/{id}")
def get_run(services: SharedServices, id: RunId) -> Report:
    """The run's report, with the steps that are stored so far."""
    return load_report(services.store, id)


@router.get("/runs/{id}/preview")
def get_preview(services: SharedServices, id: RunId) -> Graph | None:
    """The input's graph, available once the upload is accepted. Null except for an upload's first run."""
    if (digest := services.store.get_run(id).files.get(PREVIEW)) is None:
        return None
    return services.lay_out_graph(Graph.model_validate_json(services.store.get_blobs(id).get_blob(digest)))


@router.get("/runs/{id}/plan")
def get_plan(services: SharedServices, id: RunId) -> list[PassEntry]:
    """The run's passes with their options. For a dump or a log, the passes that a module would use."""
    return list_planned_passes(services.store.get_run(id).options["passes"])


@router.get("/runs/{id}/file", response_class=PlainTextResponse)
def get_file(
    services: SharedServices, id: RunId, name: Annotated[str, Query(description="One of `attachments`.")]
) -> Response:
    """Another file of the dump or log, such as PTX, a memory report or diagnostics."""
    return PlainTextResponse(get_step(load_steps(services.store, id), 0).read_attachment(FILE_PREFIX + name))


@router.get("/runs/{id}/reproducer.zip", response_class=Download)
def get_reproducer(services: SharedServices, id: RunId) -> Response:
    """What `passlens reduce` writes, once the report has `reduced_to`."""
    for step in load_steps(services.store, id):
        if "reproducer" in step.attachments:
            return Download(step.read_attachment("reproducer"))
    raise NotFound("the run has no reproducer; one is generated after a diverging run has been checked")


@router.patch("/runs/{id}")
def rename_run(services: SharedServices, id: RunId, body: RenameRequest) -> Report:
    """Changes the run's name."""
    services.store.rename_run(id, body.name)
    return load_report(services.store, id)


@router.post("/runs/{id}/cancel")
def cancel_run(services: SharedServices, id: RunId) -> Report:
    """Stops the run and keeps its steps. A finished run is unchanged."""
    services.supervisor.cancel_run(id)
    return load_report(services.store, id)


@router.delete("/runs/{id}", status_code=204)
def delete_run(services: SharedServices, id: RunId) -> None:
    """Stops the run, and removes it and its files."""
    services.supervisor.cancel_run(id)
    services.store.delete_run(id)


@router.get("/examples")
def get_examples() -> list[Example]:
    """The bundled examples."""
    return list_examples()


@router.get("/examples/{name}", response_class=Download)
def get_example(name: str) -> Response:
    """An example's file, ready to upload."""
    return Download(get_example_path(name).read_bytes())


@router.get("/passes")
def get_passes() -> Catalog:
    """The passes, their options and the pipelines."""
    return list_passes()
