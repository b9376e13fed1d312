"""The routes about the server itself: its health, its metrics, and its queue with the workers."""

from datetime import UTC, datetime
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest
from pydantic import Field

from passlens.app.store.tables import Run
from passlens.app.views.schemas import Model
from passlens.app.web.services import SharedServices
from passlens.app.web.templating import templates

router = APIRouter(tags=["Server"])
Offset = Annotated[int, Query(ge=0, le=1 << 40)]
_PAGE_SIZE = 100


class Health(Model):
    status: Literal["ok"] = "ok"


class QueuedRun(Model):
    id: str
    name: str
    device: str
    since: datetime
    """The upload time or, if it is running, the start time of this attempt."""
    failure_count: int = Field(serialization_alias="deaths")
    """The number of worker failures during this run."""


class QueueWorker(Model):
    id: str
    host: str
    process: int
    gpu: str | None
    run: QueuedRun | None


class Queue(Model):
    workers: list[QueueWorker]
    waiting: list[QueuedRun]
    """Oldest first."""
    total: int
    next_offset: int | None


def _summarize_queued_run(run: Run) -> QueuedRun:
    since = (run.started if run.status == "running" else None) or run.created
    return QueuedRun(
        id=run.id, name=run.name, device=run.device, since=since.replace(tzinfo=UTC), failure_count=run.failure_count
    )


@router.get("/healthz")
async def get_health() -> Health:
    """The health check, which requires no token."""
    return Health()


@router.get("/metrics", response_class=PlainTextResponse)
def get_metrics(request: Request) -> bytes:
    """Runs, workers, free space and request times, for Prometheus."""
    return generate_latest(request.app.state.registry)


@router.get("/api/queue")
def get_queue(
    services: SharedServices, offset: Offset = 0, limit: Annotated[int, Query(ge=1, le=500)] = _PAGE_SIZE
) -> Queue:
    """The live workers with their runs, and the queued runs."""
    running = {run.owner: _summarize_queued_run(run) for run in services.store.list_runs_by_status("running")[0]}
    waiting, total = services.store.list_runs_by_status("queued", offset, limit)
    return Queue(
        workers=[
            QueueWorker(id=worker.id, host=worker.host, process=worker.pid, gpu=worker.gpu, run=running.get(worker.id))
            for worker in services.supervisor.registry.list_live_workers()
        ],
        waiting=[*map(_summarize_queued_run, waiting)],
        total=total,
        next_offset=offset + limit if offset + limit < total else None,
    )


@router.get("/queue", include_in_schema=False)
def render_queue_page(request: Request, services: SharedServices, offset: Offset = 0) -> Response:
    context = {"queue": get_queue(services, offset), "offset": offset, "now": datetime.now(UTC)}
    return templates.TemplateResponse(request, "queue.html", context)
