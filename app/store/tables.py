"""The database's tables. A change here needs a migration in `migrations/versions`."""

import json
from datetime import UTC, datetime
from typing import Any, Literal

from sqlalchemy import Dialect, ForeignKey, String, Text, TypeDecorator
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

RunStatus = Literal["queued", "running", "done", "failed", "cancelled"]


def get_utc_now() -> datetime:
    """Return the current time as a naive UTC datetime, as the tables store it."""
    return datetime.now(UTC).replace(tzinfo=None)


class _Json(TypeDecorator[Any]):
    """JSON stored as text, since PostgreSQL's JSON type rejects NaN and infinities."""

    impl, cache_ok = Text, True

    def process_bind_param(self, value: Any, dialect: Dialect) -> str:
        return json.dumps(value, separators=(",", ":"))

    def process_result_value(self, value: Any, dialect: Dialect) -> Any:
        return json.loads(value)


class _Text(TypeDecorator[str]):
    """Text in which NUL characters and lone surrogates, which a database rejects, are replaced."""

    impl, cache_ok = String, True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and value.encode(errors="replace").decode().replace("\0", "?")


class Base(DeclarativeBase):
    type_annotation_map = {str: _Text}  # noqa: RUF012


class Run(Base):
    __tablename__ = "runs"

    id: Mapped[str] = mapped_column(primary_key=True)
    created: Mapped[datetime] = mapped_column(index=True, default=get_utc_now)
    started: Mapped[datetime | None]
    """When the latest attempt began."""
    ended: Mapped[datetime | None]
    name: Mapped[str]
    status: Mapped[RunStatus] = mapped_column(String, index=True, default="queued")
    device: Mapped[str]
    """`auto`, `cpu` or `cuda`, which determines the workers that may claim it."""
    options: Mapped[dict[str, Any]] = mapped_column(_Json)
    """`passes`, `device` and `target`, as requested."""
    files: Mapped[dict[str, str]] = mapped_column(_Json)
    """The digest of each uploaded file, by name."""
    planned_steps: Mapped[int]
    attempts: Mapped[int] = mapped_column(default=0)
    """The number of claims. Only the latest claim may write."""
    failure_count: Mapped[int] = mapped_column("deaths", default=0)
    """The number of attempts that ended with a worker's death."""
    owner: Mapped[str | None]
    """The id of the worker that claimed it last."""
    report: Mapped[dict[str, Any]] = mapped_column(_Json, default=dict)
    """The tracer's report so far, without its steps."""
    problem: Mapped[str | None]
    """Why it stopped early."""


class StoredStep(Base):
    __tablename__ = "steps"

    run_id: Mapped[str] = mapped_column(ForeignKey("runs.id"), primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    summary: Mapped[dict[str, Any]] = mapped_column(_Json)
    """Its entry in the report."""
    attachments: Mapped[dict[str, str]] = mapped_column(_Json)
    """The digest of each blob, by name."""


class RegisteredWorker(Base):
    """An executor slot, which executes one run at a time."""

    __tablename__ = "workers"

    id: Mapped[str] = mapped_column(primary_key=True)
    host: Mapped[str]
    process: Mapped[str]
    """The id and start time of the `serve` or `worker` process that it belongs to."""
    gpu: Mapped[str | None]
    seen: Mapped[datetime]
    """The last heartbeat by the database's clock, since hosts' clocks differ."""

    @property
    def pid(self) -> int:
        return int(self.process.partition("@")[0])


class OrphanDirectory(Base):
    """A run's directory during its upload or deletion. No other directory is ever removed."""

    __tablename__ = "loose_folders"

    run_id: Mapped[str] = mapped_column(primary_key=True)
    expires: Mapped[datetime]


class StoreProperty(Base):
    """A key-value property of the store."""

    __tablename__ = "facts"

    name: Mapped[str] = mapped_column(primary_key=True)
    value: Mapped[str]
