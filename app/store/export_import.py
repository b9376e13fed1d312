"""Export and import of a run as a zip archive of `run.json` and the run's blobs."""

import shutil
import zipfile
import zlib
from collections.abc import Callable
from typing import IO, Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NaiveDatetime, ValidationError

from passlens.compiler.api import UNPACKED, InputError

from .atomic_write import write_atomically
from .blobs import DIGEST_PATTERN, BlobStore, CorruptBlob
from .runs import UNFINISHED, Store
from .tables import Run, StoredStep, get_utc_now

EXPORT_VERSION = 1
_MANIFEST = "run.json"
_MAX_MANIFEST_BYTES = 256 << 20
Digests = dict[str, Annotated[str, Field(pattern=f"^{DIGEST_PATTERN}$")]]


class _Record(BaseModel):
    model_config = ConfigDict(from_attributes=True, ser_json_inf_nan="constants")


class _Version(_Record):
    passlens_export: int


class _Step(_Record):
    summary: dict[str, Any]
    attachments: Digests


class _Run(_Record):
    name: Annotated[str, Field(max_length=1000)]
    status: Literal["done", "failed", "cancelled"]
    device: Literal["auto", "cpu", "cuda"]
    started: NaiveDatetime | None
    ended: NaiveDatetime | None
    options: dict[str, Any]
    files: Digests
    planned_steps: Annotated[int, Field(ge=0, lt=1 << 31)]
    report: dict[str, Any]
    problem: str | None


class _Manifest(_Version):
    run: _Run
    steps: list[_Step]

    def collect_digests(self) -> set[str]:
        return {*self.run.files.values(), *(digest for step in self.steps for digest in step.attachments.values())}


def export_run(store: Store, run: Run, target: IO[bytes]) -> None:
    """Write the finished `run` to `target` as a zip archive."""
    if run.status in UNFINISHED:
        raise InputError(f"the run has not ended (it is {run.status}); wait for it, or cancel it")
    steps = [_Step.model_validate(step) for step in store.list_steps(run.id)]
    manifest = _Manifest(passlens_export=EXPORT_VERSION, run=_Run.model_validate(run), steps=steps)
    with zipfile.ZipFile(target, "w") as archive:
        archive.writestr(_MANIFEST, manifest.model_dump_json(), zipfile.ZIP_DEFLATED)
        blobs = store.get_blobs(run.id)
        for digest in blobs.list_with_bases(manifest.collect_digests()):
            archive.write(blobs.get_path(digest), blobs.get_path(digest).name)


def _read_manifest(archive: zipfile.ZipFile, name: str) -> _Manifest:
    UNPACKED.check_amount(sum(member.file_size for member in archive.infolist()), name)
    if archive.getinfo(_MANIFEST).file_size > _MAX_MANIFEST_BYTES:
        raise InputError(f"{_MANIFEST} in {name} is over the limit of {_MAX_MANIFEST_BYTES >> 20} MiB")
    text = archive.read(_MANIFEST)
    if _Version.model_validate_json(text).passlens_export > EXPORT_VERSION:
        raise InputError(f"{name} was exported by a newer Passlens; upgrade this one")
    return _Manifest.model_validate_json(text)


def _copy_blobs(archive: zipfile.ZipFile, name: str, digests: set[str], blobs: BlobStore) -> None:
    """Copy and verify the blobs `digests` and their bases. Paths derive from digests, never from archive names."""

    def copy_blob(digest: str) -> None:
        member = archive.getinfo(blobs.get_path(digest).name)
        with archive.open(member) as content, write_atomically(blobs.get_path(digest), member.file_size) as file:
            shutil.copyfileobj(content, file)

    copied = blobs.list_with_bases(digests, copy_blob)
    UNPACKED.check_amount(sum(map(blobs.get_size, copied)), name)
    for digest in copied:
        blobs.verify_blob(digest)


def import_run(store: Store, content: IO[bytes], name: str, check: Callable[[Run, list[StoredStep]], object]) -> Run:
    """Store the export in `content` under a new id and return the run. `check` raises if it cannot be displayed."""
    try:
        with zipfile.ZipFile(content) as archive:
            manifest = _read_manifest(archive, name)
            run, steps = Run(**dict(manifest.run), created=get_utc_now()), list[StoredStep]()
            with store.insert_runs([run], steps):
                steps += [StoredStep(run_id=run.id, number=n, **dict(step)) for n, step in enumerate(manifest.steps)]
                check(run, steps)
                _copy_blobs(archive, name, manifest.collect_digests(), store.get_blobs(run.id))
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc'])) or _MANIFEST}: {first['msg']}"
    except KeyError as error:
        cause = f"something is missing ({error.args[0]})"
    except (zipfile.BadZipFile, zlib.error, CorruptBlob, EOFError, RuntimeError, ValueError, TypeError) as error:
        cause = str(error)
    else:
        return run
    raise InputError(f"{name} is not a complete export of a run: {cause}")
