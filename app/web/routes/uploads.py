"""The route that accepts uploads."""

import os
import shutil
from itertools import chain, count
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import Annotated, Literal

from fastapi import APIRouter, File, Form, UploadFile

from passlens.app.jobs.upload_validation import NamedFile, RunOptions, Submission
from passlens.app.store.runs import Store
from passlens.app.views.schemas import Model
from passlens.app.web.schemas import RUN_STEP_PATTERN, get_run_url
from passlens.app.web.services import SharedServices
from passlens.compiler.api import InputError
from passlens.compiler.api.modules import DEFAULT_PASSES
from passlens.compiler.api.sources import is_dump_member

router = APIRouter(prefix="/api", tags=["Runs"])


class RunLink(Model):
    id: str
    url: str
    """The path of its page, from the server's root."""


class UploadResponse(Model):
    runs: list[RunLink]


def _spool_upload(upload: UploadFile, scratch_directory: Path) -> NamedFile:
    """Copy `upload` to `scratch_directory` and return its name and path. The name never becomes part of a path."""
    with NamedTemporaryFile(dir=scratch_directory, delete=False) as copy:
        shutil.copyfileobj(upload.file, copy)
    # A form has no modification times, and its part order must not be mistaken for the order of a dump's files.
    os.utime(copy.name, (0, 0))
    return upload.filename or "upload", Path(copy.name)


def _spool_uploads(uploads: list[UploadFile], scratch_directory: Path) -> dict[str, Path]:
    """Copy `uploads` to `scratch` and return their paths by name. A repeated name gets a number."""
    files: dict[str, Path] = {}
    has_loose_dump = len({upload.filename for upload in uploads if is_dump_member(upload.filename or "")}) > 1
    for upload in uploads:
        name, path = _spool_upload(upload, scratch_directory)
        if name in files and has_loose_dump and is_dump_member(name):
            raise InputError(f"two dump files are named {name}; send each dump as its own archive")
        labels = chain([name], (f"{name} ({number})" for number in count(2)))
        files[next(label for label in labels if label not in files)] = path
    return files


def _copy_origin_inputs(store: Store, origin: str, scratch_directory: Path) -> NamedFile | None:
    """Return the inputs file that the user uploaded for the run in `origin`, or None."""
    run = store.get_run(origin.partition(":")[0])
    if "inputs" not in run.files:
        return None
    store.get_blobs(run.id).copy_to(run.files["inputs"], scratch_directory / "inputs")
    return "the earlier run's inputs", scratch_directory / "inputs"


@router.post("/runs", status_code=202)
def create_runs(
    services: SharedServices,
    file: Annotated[list[UploadFile], File(description="A module, log, export, archive or dump file; may repeat.")],
    inputs: Annotated[UploadFile | None, File(description="An .npz file. Without it, inputs are seeded.")] = None,
    observed: Annotated[UploadFile | None, File(description="An .npz file with your own run's outputs.")] = None,
    passes: Annotated[str, Form(description="For a module, as in `cse,name{option=value}`.")] = DEFAULT_PASSES,
    target: Annotated[str | None, Form(description="Such as `sm_80`. Default: the GPU present, else sm_90.")] = None,
    device: Annotated[Literal["auto", "cpu", "cuda"], Form(description="Where to execute.")] = "auto",
    module: Annotated[str | None, Form(description="The name or number of the only module to trace.")] = None,
    origin: Annotated[str | None, Form(pattern=RUN_STEP_PATTERN, description="The `RUN:STEP` that was edited.")] = None,
    same_inputs: Annotated[bool, Form(description="Whether to use the inputs of `origin`.")] = False,
) -> UploadResponse:
    """Queues one run for each module. A dump, or a file with `// -----` lines, may contain several."""
    with TemporaryDirectory(prefix="passlens-") as directory:
        scratch_directory = Path(directory)
        inputs_file, observed_file = (
            _spool_upload(arrays, scratch_directory) if arrays else None for arrays in (inputs, observed)
        )
        if origin and same_inputs and not inputs_file:
            inputs_file = _copy_origin_inputs(services.store, origin, scratch_directory)
        options = RunOptions(passes, device, target)
        runs = services.submit_upload(
            Submission(
                _spool_uploads(file, scratch_directory),
                scratch_directory,
                options,
                inputs_file,
                observed_file,
                module,
                origin,
            )
        )
    return UploadResponse(runs=[RunLink(id=run.id, url=get_run_url(run)) for run in runs])
