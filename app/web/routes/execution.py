"""The routes that execute a step's snapshot on demand: values and kernels."""

from functools import lru_cache
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Response
from pydantic import TypeAdapter

from passlens.app.jobs.step_serializer import FILE_PREFIX
from passlens.app.views import kernels, reexecution
from passlens.app.views.array_summary import SliceSelection, Value, Version
from passlens.app.views.inspector import require_instruction
from passlens.app.views.precision import Precision, describe_precision
from passlens.app.views.reexecution import ExecutionConfig, PartSelection, ValueRequest
from passlens.app.views.step_loader import StoredSnapshot, get_step, load_steps
from passlens.app.web.file_responses import Download
from passlens.app.web.schemas import Report, load_report
from passlens.app.web.services import AllSteps, RequestedStep, RunId, Services, SharedServices, StepNumber
from passlens.compiler.api import PasslensError
from passlens.compiler.api.inspection import Trait, has_trait
from passlens.compiler.api.modules import parse_target
from passlens.compiler.api.profiling import KernelCode, OutputSummary, Timings, create_kernel_code
from passlens.compiler.api.tracing import FindingReport

router = APIRouter(prefix="/api/runs/{id}", tags=["Values and kernels"])
EXECUTION_SECONDS = 120
_MAX_RANK = 64
_OUTPUTS_ADAPTER = TypeAdapter(list[OutputSummary])
Name = Annotated[str, Query(description="The instruction.")]


def load_execution_config(services: SharedServices, id: RunId) -> ExecutionConfig:
    """Return how the snapshots of run `id` were executed."""
    report, steps = services.store.get_run(id).report, load_steps(services.store, id)
    inputs = next((step.attachments["inputs"] for step in steps if "inputs" in step.attachments), None)
    first, has_generated_inputs = get_step(steps, 0).snapshot, report["inputs"] == "generated"
    return ExecutionConfig(first, inputs, has_generated_inputs, report["device"] != "cpu", report["target"])


RunConfig = Annotated[ExecutionConfig, Depends(load_execution_config)]


def _load_run_report(services: SharedServices, id: RunId) -> Report:
    return load_report(services.store, id)


RunReport = Annotated[Report, Depends(_load_run_report)]


def _load_step_config(
    config: RunConfig,
    report: RunReport,
    steps: AllSteps,
    step: RequestedStep,
    n: StepNumber,
    ordinary: Annotated[bool, Query(description="Whether to ignore inputs that exposed a divergence.")] = False,
) -> ExecutionConfig:
    """Return `config` with the inputs that step `n` was checked on."""
    divergence = report.first_divergence
    if divergence and not ordinary and n < len(report.steps) and report.steps[n].check == "diverges":
        return config._replace(inputs=steps[divergence.step].attachments.get("inputs", config.inputs))
    return (
        config._replace(inputs=None) if divergence and divergence.provoked and config.has_generated_inputs else config
    )


StepConfig = Annotated[ExecutionConfig, Depends(_load_step_config)]


def _find_finding(report: RunReport, n: StepNumber, name: Name) -> FindingReport | None:
    """Return the most serious finding on instruction `name` of step `n`."""
    findings = report.first_divergence, report.first_instability, report.first_drift
    return next((x for x in (*findings, report.first_nan) if x and (x.step, x.name) == (n, name)), None)


RequestedFinding = Annotated[FindingReport | None, Depends(_find_finding)]


def _parse_value_request(
    step: RequestedStep,
    name: Name,
    finding: RequestedFinding,
    float64: Annotated[bool, Query(description="Whether to evaluate in float64.")] = False,
    iteration: Annotated[
        int | None, Query(alias="turn", ge=0, description="The iteration in a loop; by default the finding's.")
    ] = None,
) -> ValueRequest:
    require_instruction(step, name)
    return ValueRequest(
        step.snapshot, name, float64, ((finding and finding.turn) or 0) if iteration is None else iteration
    )


RequestedValue = Annotated[ValueRequest, Depends(_parse_value_request)]


def _declare_index_query(description: str) -> object:
    return Query(default_factory=list, max_length=_MAX_RANK, description=f"{description}; may repeat.")


@router.get("/inputs.npz", response_class=Download)
def get_inputs(services: SharedServices, config: RunConfig) -> Response:
    """The run's inputs: the given ones, or the generated ones that exposed the divergence."""
    return Download(services.compute_in_worker(reexecution.serialize_run_inputs, config, seconds=EXECUTION_SECONDS))


@router.get("/steps/{n}/value")
def get_value(
    services: SharedServices,
    config: StepConfig,
    steps: AllSteps,
    n: StepNumber,
    value_request: RequestedValue,
    finding: RequestedFinding,
    at: Annotated[list[int], _declare_index_query("An element's index in one dimension")],
    axes: Annotated[list[int], _declare_index_query("The dimension of the slice's rows, then of its columns")],
    version: Annotated[Version, Query(description="The version to slice.")] = "after",
    part: Annotated[int | None, Query(ge=0, description="Which array of a tuple; by default the finding's.")] = None,
) -> Value:
    """An instruction's value and its counterpart's before the pass, recomputed: statistics, histogram and a slice."""
    record, name = steps[n].load_record(), value_request.name
    earlier_step, counterpart, parts = n - 1, record.find_counterpart(name) if n else None, PartSelection(part)
    if finding:
        at, parts = at or list(finding.element or ()), PartSelection(part, finding.counterpart_part, finding.part)
    if finding and finding.counterpart and n:
        earlier_step, counterpart = n - 1 if finding.since is None else finding.since, finding.counterpart
    before = (
        value_request._replace(snapshot=steps[earlier_step].snapshot, name=counterpart)
        if counterpart
        else "no instruction computed this value before the pass"
    )
    after = "this pass removed it" if name in record.removed else value_request
    arguments = config, before, after, parts, SliceSelection(version, at, axes)
    return services.compute_in_worker(reexecution.describe_value, *arguments, seconds=EXECUTION_SECONDS)


@router.get("/steps/{n}/value.npy", response_class=Download)
def get_value_as_npy(
    services: SharedServices,
    config: StepConfig,
    value_request: RequestedValue,
    part: Annotated[int, Query(ge=0, description="Which array of a tuple.")] = 0,
) -> Response:
    """The whole value after the pass, for `numpy.load`. Types that NumPy lacks are converted to float32 or int8."""
    return Download(
        services.compute_in_worker(reexecution.serialize_value, config, value_request, part, seconds=EXECUTION_SECONDS)
    )


@router.get("/steps/{n}/inputs.npz", response_class=Download)
def get_step_inputs(services: SharedServices, config: StepConfig) -> Response:
    """The inputs of this step's values. For a step that diverges, they are those that exposed the divergence."""
    return get_inputs(services, config)


@router.get("/steps/{n}/outputs")
def get_outputs(
    services: SharedServices, config: StepConfig, report: RunReport, steps: AllSteps, step: RequestedStep
) -> list[OutputSummary]:
    """A summary of each output of the snapshot, on the step's inputs."""
    divergence = report.first_divergence
    is_exposing = divergence and config.inputs and config.inputs == steps[divergence.step].attachments.get("inputs")
    if not (divergence and divergence.provoked and is_exposing):
        return _OUTPUTS_ADAPTER.validate_json(step.read_attachment("outputs"))
    arguments = config, step.snapshot, report.steps[divergence.step].wrong_outputs
    return services.compute_in_worker(reexecution.summarize_outputs, *arguments, seconds=EXECUTION_SECONDS)


@router.get("/steps/{n}/precision")
def get_precision(services: SharedServices, config: StepConfig, step: RequestedStep, name: Name) -> Precision:
    """Each instruction's error against this snapshot's float64 values, and the error's path to instruction `name`."""
    require_instruction(step, name)
    return services.compute_in_worker(describe_precision, config, step.snapshot, name, seconds=EXECUTION_SECONDS)


_list_untimed_cached = lru_cache(maxsize=8)(kernels.list_untimed_kernels)


@lru_cache(maxsize=128)
def _time_on_cpu(services: Services, config: ExecutionConfig, snapshot: StoredSnapshot) -> Timings:
    try:
        return services.compute_in_worker(reexecution.time_kernels, config, snapshot, seconds=EXECUTION_SECONDS)
    except PasslensError as error:
        return {**_list_untimed_cached(snapshot), "problem": str(error)}


@router.get("/steps/{n}/kernels")
def get_kernels(
    services: SharedServices,
    config: RunConfig,
    step: RequestedStep,
    timed: Annotated[bool, Query(description="Whether to run the snapshot, if it has not been timed yet.")] = True,
) -> Timings:
    """The kernels and library calls, with their times and outputs."""
    snapshot = step.snapshot
    listed = _list_untimed_cached(snapshot)
    if "timings" in step.attachments:
        return kernels.merge_timings(listed, kernels.TIMINGS_ADAPTER.validate_json(step.read_attachment("timings")))
    return kernels.merge_timings(listed, _time_on_cpu(services, config, snapshot)) if timed else listed


@router.get("/steps/{n}/kernel")
def get_kernel(
    services: SharedServices, config: RunConfig, steps: AllSteps, step: RequestedStep, name: Name
) -> KernelCode:
    """One kernel's CUDA source and PTX; for a fusion in a dump, the PTX that XLA generated."""
    require_instruction(step, name)
    arguments = step.snapshot, name, parse_target(config.target)
    if has_trait(step.load_diff()[0].get_op(name), Trait.LAUNCH):
        code = services.compute_in_worker(kernels.generate_code, *arguments, seconds=EXECUTION_SECONDS)
        return code or create_kernel_code(config.target)
    files = (key for key in steps[0].attachments if key.startswith(FILE_PREFIX) and key.endswith(".ptx"))
    entries = (kernels.find_dumped_ptx(steps[0].read_attachment(key).decode(), name) for key in files)
    return create_kernel_code(config.target, next(filter(None, entries), None))
