"""Loads stored steps. The caches are keyed by content digest, so they need no invalidation."""

import json
import re
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from passlens.app.store.blobs import BlobStore
from passlens.app.store.runs import NotFound, Store
from passlens.compiler.api import InputError, PasslensError
from passlens.compiler.api.inspection import (
    Change,
    Diff,
    HloParser,
    ModuleIndex,
    PassRecord,
    group_changes,
    parse_logged_module,
    recover_names,
    rename_module,
)
from passlens.compiler.api.modules import Module

T = TypeVar("T")
_HLO = re.compile(r"\s*+(?://.*\s*+)*+HloModule")


class ViewUnavailable(PasslensError):
    """The requested view of a step cannot be computed."""


@lru_cache(maxsize=4)
def _get_hlo_reader(blobs: BlobStore) -> HloParser:
    """Return the run's shared reader, because its snapshots have most of their lines in common."""
    return HloParser()


class StoredSnapshot(NamedTuple):
    """A snapshot's digests."""

    blobs: BlobStore
    text: str
    names: str | None

    def load_module(self) -> Module:
        """Return the parsed module, with its original instruction names."""
        return _parse_snapshot(self)[0]

    def get_restored_names(self) -> dict[str, str]:
        """Return the original name of each instruction that parsing renamed, by its parsed name."""
        return _parse_snapshot(self)[1] if self.names else {}


@lru_cache(maxsize=1024)
def _get_run_lock(blobs: BlobStore) -> AbstractContextManager[bool]:
    return threading.RLock()


def _cache_with_run_lock(size: int) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Return an LRU cache decorator that serializes misses per run, so nothing is parsed twice. Hits take no lock."""

    def wrap_function(function: Callable[..., T]) -> Callable[..., T]:
        cached = lru_cache(maxsize=size)(function)

        @lru_cache(maxsize=size)
        def call_with_lock(stored: StoredSnapshot, *others: Any) -> T:
            with _get_run_lock(stored.blobs):
                return cached(stored, *others)

        return call_with_lock

    return wrap_function


@_cache_with_run_lock(8)
def _parse_snapshot(stored: StoredSnapshot) -> tuple[Module, dict[str, str]]:
    text = stored.blobs.get_blob(stored.text).decode()
    try:
        module = (
            _get_hlo_reader(stored.blobs).parse_module(text, "snapshot")
            if is_hlo(text)
            else parse_logged_module(text, "snapshot")[0]
        )
    except InputError as error:
        raise ViewUnavailable(
            f"Passlens cannot parse this stored snapshot, so only its text is shown: {error}"
        ) from None
    renames = recover_names(module, json.loads(stored.blobs.get_blob(stored.names))) if stored.names else {}
    return rename_module(module, renames) if renames else module, renames


def is_hlo(text: str) -> bool:
    """Return whether `text` is HLO, as opposed to MLIR."""
    return _HLO.match(text) is not None


@lru_cache(maxsize=6)
def _load_outline(stored: StoredSnapshot) -> ModuleIndex:
    return ModuleIndex(stored.load_module())


@lru_cache(maxsize=2048)
def _load_record(blobs: BlobStore, digest: str) -> PassRecord:
    return PassRecord.from_json(json.loads(blobs.get_blob(digest)))


@_cache_with_run_lock(5)
def compute_diff(before: StoredSnapshot, after: StoredSnapshot, record: PassRecord) -> tuple[Diff, list[list[Change]]]:
    """Return the diff from `before` to `after`, and its changes in groups."""
    earlier = (
        ModuleIndex(rename_module(before.load_module(), record.renames)) if record.renames else _load_outline(before)
    )
    diff = Diff(earlier, _load_outline(after))
    return diff, group_changes(diff, record.lineage)


class StepFiles(NamedTuple):
    blobs: BlobStore
    attachments: dict[str, str]
    earlier_attachments: dict[str, str]
    """The previous step's attachments; for step 0, its own."""
    culprit: str | None = None
    """The instruction of the run's first divergence, if that is in this step."""

    @property
    def earlier(self) -> StepFiles:
        return self._replace(attachments=self.earlier_attachments)

    @property
    def snapshot(self) -> StoredSnapshot:
        return StoredSnapshot(self.blobs, self.attachments["module"], self.attachments.get("names"))

    def read_attachment(self, name: str) -> bytes:
        """Return the content of attachment `name`. Raise NotFound if the step has none."""
        if name not in self.attachments:
            raise NotFound(f"this step has no {name}")
        return self.blobs.get_blob(self.attachments[name])

    def load_record(self) -> PassRecord:
        """Return the record of the step's pass."""
        return _load_record(self.blobs, self.attachments["record"])

    def load_diff(self) -> tuple[Diff, list[list[Change]]]:
        """Return the diff against the previous snapshot, and its changes in groups, the culprit's first."""
        diff, groups = compute_diff(self.earlier.snapshot, self.snapshot, self.load_record())
        if self.culprit is None:
            return diff, groups

        def get_rank(change: Change) -> tuple[bool, bool]:
            return self.culprit not in change.primary_names, self.culprit not in change.members

        return diff, sorted((sorted(group, key=get_rank) for group in groups), key=lambda group: get_rank(group[0]))


def load_steps(store: Store, run_id: str) -> list[StepFiles]:
    """Return the files of each stored step of run `run_id`. The caller must not modify the list."""
    return (_query_steps_cached if store.has_ended(run_id) else _query_steps)(store, run_id)


def _query_steps(store: Store, run_id: str) -> list[StepFiles]:
    run = store.get_run(run_id)
    blobs, stored = store.get_blobs(run.id), [step.attachments for step in store.list_steps(run.id)]
    divergence = run.report.get("first_divergence") or {}
    culprits = {divergence.get("step"): divergence.get("instruction")}
    return [
        StepFiles(blobs, current, earlier, culprits.get(index))
        for index, (earlier, current) in enumerate(zip(stored[:1] + stored, stored))
    ]


# Besides taking time, SQLite releases the GIL for each row, which is slow while another thread parses.
_query_steps_cached = lru_cache(maxsize=16)(_query_steps)


def get_step(steps: Sequence[StepFiles], step_index: int) -> StepFiles:
    """Return `steps[step_index]`. Raise NotFound if that step is not stored."""
    if step_index >= len(steps):
        raise NotFound(f"the run has no step {step_index}; it has {len(steps)} so far")
    return steps[step_index]
