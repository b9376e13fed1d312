"""Reads and writes runs. Each change of status is one conditional update, so a run ends exactly once."""

import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, bindparam, delete, func, or_, select, update
from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import Session

from passlens.compiler.api import PasslensError

from .atomic_write import DiskFull, has_free_space, remove_partial_files, sync_directories
from .blobs import BlobStore
from .database import Database
from .tables import OrphanDirectory, Run, RunStatus, StoredStep, get_utc_now

UNFINISHED = ("queued", "running")
MAX_WORKER_FAILURES = 3
_STATUS_QUERY = select(Run.status).where(Run.id == bindparam("id"))
_MAX_UPLOAD_DURATION = timedelta(days=1)


class NotFound(PasslensError):
    """There is no such run, step or instruction."""


class NewRun(NamedTuple):
    name: str
    options: dict[str, Any]
    files: Mapping[str, bytes | Path]
    """Each is compressed against the previous one, so a dump's snapshots should be in order."""
    planned_steps: int


def _update_run(session: Session, *conditions: ColumnElement[bool], **values: Any) -> Run | None:
    return session.scalars(update(Run).where(*conditions).values(**values).returning(Run)).first()


def _build_claim_conditions(run: Run) -> list[ColumnElement[bool]]:
    """Return conditions that are false once `run` is cancelled, deleted or claimed by another worker."""
    return [Run.id == run.id, Run.status == "running", Run.attempts == run.attempts]


class Store:
    """The runs and their steps. A row refers only to blobs that are already durable, so no partial step is visible."""

    def __init__(self, directory: Path, address: str | None = None) -> None:
        self.directory, self.database = directory, Database(directory, address)
        self._transaction, self._retry_transaction = self.database.transaction, self.database.retry_transaction

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen_store, (self.directory, self.database.address)

    @property
    def is_shared(self) -> bool:
        return self.database.address is not None

    def get_blobs(self, run_id: str) -> BlobStore:
        """Return the blob store of the run `run_id`."""
        return BlobStore(self.directory / "runs" / run_id)

    @contextmanager
    def insert_runs(self, runs: Sequence[Run], steps: list[StoredStep]) -> Iterator[None]:
        """Give each of `runs` an id and a directory for the block to fill, then insert them and `steps` atomically."""
        if not has_free_space(self.directory):
            raise DiskFull
        for run in runs:
            run.id = secrets.token_hex(16)
        directories = [self.get_blobs(run.id).directory for run in runs]
        with self._transaction() as session:
            session.add_all(
                OrphanDirectory(run_id=run.id, expires=get_utc_now() + _MAX_UPLOAD_DURATION) for run in runs
            )
        try:
            for directory in directories:
                directory.mkdir()
            yield
            sync_directories(*directories, self.directory / "runs")
        except BaseException:
            for directory in directories:
                shutil.rmtree(directory, ignore_errors=True)
            raise
        with self._transaction() as session:
            session.execute(delete(OrphanDirectory).where(OrphanDirectory.run_id.in_([run.id for run in runs])))
            session.add_all(runs)
            session.flush()
            session.add_all(steps)
            for run in runs:
                self._enqueue_run(session, run)

    def queue_runs(self, new_runs: Sequence[NewRun]) -> list[Run]:
        """Queue `new_runs` atomically and return their rows."""
        runs = [Run(name=new.name, options=new.options, planned_steps=new.planned_steps) for new in new_runs]
        with self.insert_runs(runs, []):
            for run, new in zip(runs, new_runs):
                blobs, digest = self.get_blobs(run.id), None
                run.files = {name: (digest := blobs.put_blob(content, digest)) for name, content in new.files.items()}
                run.created, run.device = get_utc_now(), new.options.get("device", "auto")
        return runs

    def _enqueue_run(self, session: Session, run: Run) -> None:
        if self.is_shared and run.status == "queued":
            from .job_queue import enqueue_run

            enqueue_run(session, run)

    def get_run(self, run_id: str) -> Run:
        """Return the run `run_id`, or raise NotFound."""
        with self._transaction() as session:
            run = session.get(Run, run_id)
        if run is None:
            raise NotFound("there is no such run; it may have been deleted")
        return run

    def has_ended(self, run_id: str) -> bool:
        """Return whether the run `run_id` exists and is neither queued nor running."""
        with self.database.engine.connect() as connection:
            return connection.scalar(_STATUS_QUERY, {"id": run_id}) not in (None, *UNFINISHED)

    def list_steps(self, run_id: str) -> Sequence[StoredStep]:
        """Return the stored steps of the run `run_id`, in order."""
        with self._transaction() as session:
            return session.scalars(select(StoredStep).filter_by(run_id=run_id).order_by(StoredStep.number)).all()

    def search_runs(self, search: str, offset: int, limit: int) -> tuple[Sequence[Run], int]:
        """Return a page of the runs whose name contains `search`, newest first, and the total number of matches."""
        return self._query_page(Run.name.icontains(search, autoescape=True), Run.created.desc(), offset, limit)

    def list_runs_by_status(
        self, status: RunStatus, offset: int = 0, limit: int | None = None
    ) -> tuple[Sequence[Run], int]:
        """Return a page of the runs with `status`, oldest first, and their total number."""
        return self._query_page(Run.status == status, Run.created.asc(), offset, limit)

    def _query_page(
        self, matches: ColumnElement[bool], order: ColumnElement[Any], offset: int, limit: int | None
    ) -> tuple[Sequence[Run], int]:
        with self._transaction() as session:
            runs = session.scalars(select(Run).where(matches).order_by(order, Run.id).offset(offset).limit(limit))
            return runs.all(), session.scalar(select(func.count(Run.id)).where(matches)) or 0

    def count_runs(self) -> dict[tuple[RunStatus, str], int]:
        """Return the number of runs by status and device."""
        with self._transaction() as session:
            rows = session.execute(select(Run.status, Run.device, func.count()).group_by(Run.status, Run.device))
            return {(status, device): count for status, device, count in rows}

    def rename_run(self, run_id: str, name: str) -> None:
        """Set the `name` of the run `run_id`."""
        with self._transaction() as session:
            _update_run(session, Run.id == run_id, name=name)

    def cancel_run(self, run_id: str) -> None:
        """Mark the run `run_id` as cancelled, unless it has ended."""
        with self._transaction() as session:
            unfinished = Run.id == run_id, Run.status.in_(UNFINISHED)
            _update_run(session, *unfinished, status="cancelled", ended=get_utc_now(), problem="it was cancelled")

    def delete_run(self, run_id: str) -> None:
        """Delete the rows and the files of the run `run_id`."""
        run = self.get_run(run_id)
        try:
            self._delete_rows(run)
        except OperationalError:
            if has_free_space(self.directory):
                raise
            # The database needs free space even to delete rows.
            shutil.rmtree(self.get_blobs(run.id).directory, ignore_errors=True)
            self._delete_rows(run)
        self.remove_orphan_directories()

    def _delete_rows(self, run: Run) -> None:
        with self._transaction() as session:
            # The update locks the row against a worker that is adding a step.
            if _update_run(session, Run.id == run.id, status="cancelled"):
                session.execute(delete(StoredStep).filter_by(run_id=run.id))
                session.execute(delete(Run).filter_by(id=run.id))
                session.add(OrphanDirectory(run_id=run.id, expires=get_utc_now()))

    def remove_orphan_directories(self) -> None:
        """Remove the directories of deleted runs and of interrupted uploads."""
        with self._transaction() as session:
            expired = session.scalars(
                select(OrphanDirectory.run_id).where(OrphanDirectory.expires <= get_utc_now())
            ).all()
        for run_id in expired:
            directory = self.get_blobs(run_id).directory
            shutil.rmtree(directory, ignore_errors=True)
            if not directory.exists():
                with self._transaction() as session:
                    session.execute(delete(OrphanDirectory).filter_by(run_id=run_id))

    def claim_run(self, owner: str, devices: Sequence[str], run_id: str | None = None) -> Run | None:
        """Claim the run `run_id`, or the oldest for `devices`, for `owner`, and return it.

        Its earlier steps are deleted, since the checker's state was lost with the previous process.
        """
        # The calling worker is idle, so a run that it owns is one whose claim was never acknowledged.
        is_free = or_(Run.status == "queued", (Run.status == "running") & (Run.owner == owner))
        is_claimable = is_free & Run.device.in_(devices)
        requested_id = run_id or select(Run.id).where(is_claimable).order_by(Run.created).limit(1).scalar_subquery()

        def update_claim(session: Session) -> Run | None:
            values = {"owner": owner, "attempts": Run.attempts + 1, "started": get_utc_now(), "report": {}}
            run = _update_run(session, Run.id == requested_id, is_claimable, status="running", **values)
            if run:
                session.execute(delete(StoredStep).filter_by(run_id=run.id))
            return run

        run = self._retry_transaction(update_claim)
        if run and run.attempts > 1:
            with suppress(OSError):
                remove_partial_files(self.get_blobs(run.id).directory)
        return run

    def is_claim_valid(self, run: Run) -> bool:
        """Return whether the claim on `run` is still the latest."""
        with self._transaction() as session:
            return session.scalar(select(Run.id).where(*_build_claim_conditions(run))) is not None

    def _write_if_claimed(self, run: Run, step: StoredStep | None = None, **values: Any) -> bool:
        """Update `run` with `values` and merge `step`. Return False, changing nothing, if the claim is lost."""

        def write_rows(session: Session) -> bool:
            is_claim_valid = (
                _update_run(session, *_build_claim_conditions(run), **{"status": "running", **values}) is not None
            )
            if is_claim_valid and step:
                session.merge(step)
            return is_claim_valid

        if step:
            sync_directories(self.get_blobs(run.id).directory)
        return self._retry_transaction(write_rows)

    def add_step(self, run: Run, step: StoredStep, report: dict[str, Any]) -> bool:
        """Store `step` and the `report` so far. Like each write below, return False if the claim on `run` is lost."""
        return self._write_if_claimed(run, step, report=report)

    def amend_step(self, run: Run, number: int, summary: Mapping[str, Any], attachments: Mapping[str, str]) -> bool:
        """Merge `summary` and `attachments` into the stored step `number` of `run`."""
        step = self._retry_transaction(lambda session: session.get(StoredStep, (run.id, number)))
        if step is None:
            return False
        step.summary, step.attachments = {**step.summary, **summary}, {**step.attachments, **attachments}
        return self._write_if_claimed(run, step)

    def amend_report(self, run: Run, report: dict[str, Any]) -> bool:
        """Replace the stored report of `run` with `report`."""
        return self._write_if_claimed(run, report=report)

    def finish_run(self, run: Run, status: RunStatus, problem: str | None = None) -> bool:
        """End `run` with `status` and, if it stopped early, the `problem`."""
        return self._write_if_claimed(run, status=status, problem=problem, ended=get_utc_now())

    def release_run(self, run: Run, death_cause: str | None = None) -> bool:
        """Requeue `run`. `death_cause` counts a worker death, and the run fails after `MAX_WORKER_FAILURES` of them."""
        failure_count = run.failure_count + bool(death_cause)
        if failure_count >= MAX_WORKER_FAILURES:
            problem = f"it lost its worker {failure_count} times, and is not tried again; the last time, {death_cause}"
            return self._write_if_claimed(
                run, status="failed", problem=problem, failure_count=failure_count, ended=get_utc_now()
            )

        def requeue_run(session: Session) -> bool:
            if queued := _update_run(
                session, *_build_claim_conditions(run), status="queued", report={}, failure_count=failure_count
            ):
                session.execute(delete(StoredStep).filter_by(run_id=run.id))
                self._enqueue_run(session, queued)
            return queued is not None

        return self._retry_transaction(requeue_run)


@cache
def _reopen_store(directory: Path, address: str | None) -> Store:
    """Return an unpickled store, cached so that a worker process connects once."""
    return Store(directory, address)
