"""Traces one claimed run in a worker, and stores each step as soon as it is checked."""

import io
import os
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import BaseModel, ValidationError

from passlens.app.store.runs import Store
from passlens.app.store.tables import Run, StoredStep
from passlens.app.views.kernels import TIMINGS_ADAPTER
from passlens.compiler.api import InputError, PasslensError
from passlens.compiler.api.profiling import KernelTimer
from passlens.compiler.api.sources import DiscoveredModule
from passlens.compiler.api.tracing import (
    BackendFaultReport,
    Session,
    Step,
    Tracer,
    Workaround,
    build_reproducer_files,
    reduce_divergence,
)

from .step_serializer import StepSerializer


def _restore_files(store: Store, run: Run, directory: Path) -> DiscoveredModule:
    """Write the uploaded files of `run` to `directory`, preserving the order of their modification times."""
    written: dict[str, Path] = {}
    for key, digest in run.files.items():
        path = directory / key
        if digest in written:
            path.hardlink_to(written[digest])
        else:
            written[digest] = path
            store.get_blobs(run.id).copy_to(digest, path)
            os.utime(path, (0, int(key) if key.isdigit() else 0))
    return DiscoveredModule.from_json(run.options["found"], directory)


def store_timings(store: Store, run: Run, steps: Sequence[Step], timer: KernelTimer) -> None:
    """Time `steps` with `timer` and store the results. GPU runs do this at once, while their worker owns the GPU."""
    summary: dict[str, float | None] = {}
    attachments: dict[str, str] = {}
    for step in steps:
        if step.finding.check == "unchecked":
            continue
        if step.changed or not attachments:
            timings = timer.time_module(step.module)
            summary = {"run_seconds": timings["seconds"]}
            attachments = {
                "timings": store.get_blobs(run.id).put_blob(
                    TIMINGS_ADAPTER.dump_json(timings), attachments.get("timings")
                )
            }
        if not store.amend_step(run, step.index, summary, attachments):
            return


def _serialize_report(tracer: Tracer) -> dict[str, Any]:
    """Return the report so far, without its steps, which have rows of their own."""
    fields = replace(tracer.build_report(), steps=()).to_dict()
    del fields["steps"]
    return fields | {"attachments": sorted(tracer.source.attachments)}


class _RecordedDiagnosis(BaseModel):
    """The results of the real compiler, which a server never runs, as `record` saved them in the dump."""

    verdict: str
    first_backend_fault: BackendFaultReport | None
    workaround: Workaround | None


def _read_diagnosis(tracer: Tracer, verdict: str) -> dict[str, Any]:
    """Return the report fields that `record` saved, or none if they are malformed or explain another `verdict`."""
    read_text = tracer.source.attachments.get("diagnosis.json")
    try:
        diagnosis = _RecordedDiagnosis.model_validate_json(read_text() if read_text else "")
    except ValidationError, InputError:
        return {}
    fault = diagnosis.first_backend_fault
    if diagnosis.verdict != verdict or (fault and not 0 <= fault.step < len(tracer.steps)):
        return {}
    return {name: value.to_dict() for name, value in diagnosis if value and name != "verdict"}


def _store_reproducer(store: Store, run: Run, tracer: Tracer, step_index: int, stored_report: dict[str, Any]) -> None:
    """Reduce the divergence at `step_index` now, while both snapshots and their lineage are in memory."""
    reduction, content = reduce_divergence(tracer), io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, file in build_reproducer_files(tracer.build_report(), reduction).items():
            archive.writestr(name, file)
    attachments = {"reproducer": store.get_blobs(run.id).put_blob(content.getvalue())}
    if store.amend_step(run, step_index, {}, attachments):
        store.amend_report(run, stored_report | {"reduced_to": reduction.size})


def _trace_module(store: Store, run: Run, module: DiscoveredModule) -> None:
    session = Session(run.options["device"], run.options["target"], prefers_gpu=True)
    source = session.open_source(module, run.options["passes"])
    serializer = StepSerializer(store.get_blobs(run.id), source, module.kind != "module")

    def store_step(tracer: Tracer, step: Step) -> bool:
        summary = step.build_report().to_dict() | serializer.build_summary(step)
        attachments = serializer.store_attachments(step, tracer.inputs)
        if "inputs" in attachments and tracer.divergence:
            summary["wrong_outputs"] = sorted(tracer.divergence.outputs)
        stored = StoredStep(run_id=run.id, number=step.index, summary=summary, attachments=attachments)
        return store.add_step(run, stored, _serialize_report(tracer))

    tracer = session.trace_source(source, store_step)
    stored_report: dict[str, Any] = _serialize_report(tracer) | {"is_judged": True}
    stored_report |= _read_diagnosis(tracer, stored_report["verdict"])
    # If `store_step` stopped the trace, the claim is lost, and this write is rejected too.
    if not store.amend_report(run, stored_report):
        return
    if divergence := tracer.build_report().first_divergence:
        _store_reproducer(store, run, tracer, divergence.step, stored_report)
    if tracer.platform.gpu:
        store_timings(store, run, tracer.steps, KernelTimer(tracer.platform, source.inputs))


def trace_run(store: Store, run: Run) -> None:
    """Trace the claimed `run`, and write its steps and its report to `store`."""
    try:
        with TemporaryDirectory(prefix="passlens-") as scratch:
            _trace_module(store, run, _restore_files(store, run, Path(scratch)))
    except OSError as error:
        raise PasslensError(f"its files could not be read or written: {error.strerror}") from None
