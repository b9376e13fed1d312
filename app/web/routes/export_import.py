"""The routes that export and import a run."""

import re
import tempfile
from collections.abc import Iterator
from typing import IO, Annotated

from fastapi import APIRouter, File, Response, UploadFile
from fastapi.responses import StreamingResponse

from passlens.app.store import export_import
from passlens.app.web.schemas import RunSummary, build_full_report, summarize_run
from passlens.app.web.services import RunId, SharedServices

router = APIRouter(prefix="/api", tags=["Runs"])


class ZipResponse(StreamingResponse):
    media_type = "application/zip"


def _iter_chunks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        while chunk := file.read(1 << 20):
            yield chunk


@router.get("/runs/{id}/export", response_class=ZipResponse)
def export_run(services: SharedServices, id: RunId) -> Response:
    """The run as one file, once it has ended."""
    run = services.store.get_run(id)
    # An anonymous file is deleted when it is closed, even if the request is aborted.
    file = tempfile.TemporaryFile()  # noqa: SIM115
    export_import.export_run(services.store, run, file)
    name = re.sub(r"[^\w.\-]+", "-", run.name, flags=re.ASCII).strip(".-")[-80:] or "run"
    headers = {"Content-Disposition": f'attachment; filename="{name}.passlens"', "Content-Length": str(file.tell())}
    return ZipResponse(_iter_chunks(file), headers=headers)


@router.post("/imports", status_code=201)
def import_run(
    services: SharedServices, file: Annotated[UploadFile, File(description="An exported run.")]
) -> RunSummary:
    """Stores an exported run under a new id, without executing it again."""
    return summarize_run(
        export_import.import_run(services.store, file.file, file.filename or "the upload", build_full_report)
    )
