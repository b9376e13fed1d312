"""The dependencies that routes share: the store and the worker pools."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import lru_cache
from typing import Annotated, Any

from fastapi import Depends, Path, Request

from passlens.app.jobs.executor_slots import ExecutorSlot
from passlens.app.jobs.process_pool import Result, WorkerFailed, WorkerPool, WorkerTimeout
from passlens.app.jobs.supervisor import Supervisor
from passlens.app.jobs.upload_validation import Submission, plan_submission
from passlens.app.store.export_import import import_run
from passlens.app.store.runs import Store
from passlens.app.store.tables import Run
from passlens.app.views.graph import graphviz_layout
from passlens.app.views.schemas import Graph
from passlens.app.views.step_loader import StepFiles, ViewUnavailable, get_step, load_steps
from passlens.compiler.api import InputError

from .schemas import build_full_report

_UPLOAD_TIMEOUT_SECONDS = 300
_LAYOUT_TIMEOUT_SECONDS = 10
_BACKGROUND_TIMEOUT_SECONDS = 30
_BACKGROUND_NICENESS = 10


def _compute_view(
    pool: WorkerPool, function: Callable[..., Result], arguments: Sequence[Any], seconds: float
) -> Result:
    try:
        return pool.call_function(function, *arguments, seconds=seconds)
    except (WorkerTimeout, WorkerFailed) as error:
        raise ViewUnavailable(f"the view could not be computed: {error}") from None


class Services:
    def __init__(self, store: Store, slots: Sequence[ExecutorSlot]) -> None:
        self.store = store
        self.supervisor = Supervisor(store, slots)
        # The pools are separate, so that a slow upload never delays an interactive request.
        self._upload_pool, self._layout_pool, self._compute_pool = WorkerPool(2), WorkerPool(2), WorkerPool(2)
        self._background_pool = WorkerPool(1, _BACKGROUND_NICENESS)
        self.render_graph = lru_cache(maxsize=256)(self._render_in_worker)

    def submit_upload(self, submission: Submission) -> list[Run]:
        """Import the exports in `submission` and queue its modules, all or none. Return the new runs."""
        # With a shared store, the run stays queued until a GPU worker starts.
        requires_gpu = submission.options.device == "cuda"
        if requires_gpu and not self.store.is_shared and not any(slot.gpu for slot in self.supervisor.slots):
            raise InputError("no GPU is available to this server; choose the device auto or cpu")
        plan, runs = self.read_upload(plan_submission, submission), list[Run]()
        with ExitStack() as rollback:
            for name, path in plan.exports:
                with path.open("rb") as content:
                    runs.append(import_run(self.store, content, name, build_full_report))
                rollback.callback(self.store.delete_run, runs[-1].id)
            runs += self.store.queue_runs(plan.runs)
            rollback.pop_all()
        self.supervisor.notify_slots()
        return runs

    def read_upload(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Return `function(*arguments)` from a memory-limited worker. Raise InputError on timeout or worker failure."""
        try:
            return self._upload_pool.call_function(function, *arguments, seconds=_UPLOAD_TIMEOUT_SECONDS)
        except (WorkerTimeout, WorkerFailed) as error:
            raise InputError(f"the upload could not be read: {error}") from None

    def compute_in_worker(self, function: Callable[..., Result], *arguments: Any, seconds: float) -> Result:
        """Return `function(*arguments)` from a worker, with a timeout of `seconds`. A PasslensError propagates."""
        return _compute_view(self._compute_pool, function, arguments, seconds)

    def compute_in_background(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Return `function(*arguments)` from a worker of low priority, for a request that no user awaits."""
        return _compute_view(self._background_pool, function, arguments, _BACKGROUND_TIMEOUT_SECONDS)

    def _render_in_worker(self, source: str, format: str) -> bytes:
        try:
            return self._layout_pool.call_function(
                graphviz_layout.render_dot, source, format, seconds=_LAYOUT_TIMEOUT_SECONDS
            )
        except (WorkerTimeout, WorkerFailed) as error:
            raise ViewUnavailable(f"this graph could not be laid out: {error}; fold or narrow the view") from None

    def lay_out_graph(self, graph: Graph) -> Graph:
        """Compute the positions of `graph` in a worker, and return `graph`."""
        graphviz_layout.apply_layout(graph, self.render_graph(graphviz_layout.format_dot(graph), "json0"))
        return graph

    def close(self) -> None:
        """Stop the supervisor and the worker pools, and close the database."""
        pools = self._upload_pool, self._layout_pool, self._compute_pool, self._background_pool
        for component in (self.supervisor, *pools):
            component.close()
        self.store.database.close()


async def _get_services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


SharedServices = Annotated[Services, Depends(_get_services)]
RunId = Annotated[str, Path(description="The run's id.")]
StepNumber = Annotated[int, Path(ge=0, description="The step's index; 0 is the input.")]


def _load_all_steps(services: SharedServices, id: RunId, n: StepNumber) -> list[StepFiles]:
    steps = load_steps(services.store, id)
    get_step(steps, n)
    return steps


AllSteps = Annotated[list[StepFiles], Depends(_load_all_steps)]


async def _get_requested_step(steps: AllSteps, n: StepNumber) -> StepFiles:
    return steps[n]


RequestedStep = Annotated[StepFiles, Depends(_get_requested_step)]
