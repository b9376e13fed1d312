import math
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from passlens.app.store import runs
from passlens.app.store.runs import NewRun, NotFound
from passlens.app.store.schema_upgrade import open_store
from passlens.app.store.tables import StoredStep

ALL_DEVICES = ("auto", "cpu", "cuda")


def create_run(name, device="auto", content=None):
    return NewRun(name, {"device": device}, {"module": content or name.encode(errors="replace")}, 1)


def create_step(run, number=0, **summary):
    return StoredStep(run_id=run.id, number=number, summary=summary, attachments={})


@pytest.fixture
def store(tmp_path, database):
    store = open_store(tmp_path, database)
    store.queue_runs([create_run("first"), create_run("second")])
    yield store
    store.database.engine.dispose()


def list_run_directories(store):
    return {path.name for path in (store.directory / "runs").iterdir()}


def test_runs_are_claimed_oldest_first_by_device(store):
    store.queue_runs([create_run("third", "cuda")])
    assert [store.claim_run(owner, ["auto"]).name for owner in "ab"] == ["first", "second"]
    assert store.claim_run("c", ["auto", "cpu"]) is None
    assert store.claim_run("c", ["cuda"]).name == "third"


def test_exactly_one_concurrent_claim_succeeds(store):
    run_id = store.search_runs("first", 0, 1)[0][0].id
    with ThreadPoolExecutor(8) as threads:
        claims = threads.map(lambda owner: store.claim_run(owner, ALL_DEVICES, run_id), "abcdefgh")
    assert sum(map(bool, claims)) == 1


def test_unacknowledged_claim_can_be_repeated(store):
    lost = store.claim_run("me", ALL_DEVICES)
    assert store.claim_run("me", ALL_DEVICES, lost.id).attempts == 2
    assert not store.is_claim_valid(lost)


def test_cancelled_run_rejects_writes(store):
    run = store.claim_run("me", ALL_DEVICES)
    store.cancel_run(run.id)
    assert not store.add_step(run, create_step(run), {})
    assert not store.finish_run(run, "done")
    assert (store.get_run(run.id).status, store.list_steps(run.id)) == ("cancelled", [])


def test_stale_claim_cannot_write(store):
    stale = store.claim_run("me", ALL_DEVICES)
    store.add_step(stale, create_step(stale), {})
    assert store.release_run(stale, "it died")
    fresh = store.claim_run("you", ALL_DEVICES, stale.id)
    assert store.list_steps(fresh.id) == []
    assert store.add_step(fresh, create_step(fresh, by="you"), {"by": "you"})
    assert not store.add_step(stale, create_step(stale, by="me"), {})
    assert not store.amend_step(stale, 0, {"by": "me"}, {})
    assert not store.amend_report(stale, {"by": "me"})
    assert not store.release_run(stale, "again")
    assert not store.finish_run(stale, "failed")
    assert store.finish_run(fresh, "done")
    assert store.get_run(fresh.id).report == store.list_steps(fresh.id)[0].summary == {"by": "you"}


def test_amend_step_merges_fields(store):
    run = store.claim_run("me", ALL_DEVICES)
    store.add_step(run, create_step(run, error=math.inf), {})
    assert store.amend_step(run, 0, {"seconds": 1}, {"timings": "digest"})
    [amended] = store.list_steps(run.id)
    assert (amended.summary, amended.attachments) == ({"error": math.inf, "seconds": 1}, {"timings": "digest"})


def test_name_with_special_characters_is_stored_and_found(store):
    store.queue_runs([create_run("100%\0\ud800")])
    assert [run.name for run in store.search_runs("%\0", 0, 9)[0]] == ["100%??"]


def test_upload_is_stored_atomically(store, tmp_path):
    before = list_run_directories(store)
    with pytest.raises(FileNotFoundError):
        store.queue_runs([create_run("third"), create_run("fourth", content=tmp_path / "missing")])
    assert (store.search_runs("", 0, 9)[1], list_run_directories(store)) == (2, before)


def test_delete_removes_run_files(store):
    run = store.claim_run("me", ALL_DEVICES)
    store.add_step(run, create_step(run), {})
    store.delete_run(run.id)
    assert run.id not in list_run_directories(store)
    with pytest.raises(NotFound):
        store.get_run(run.id)


def test_cleanup_removes_only_orphan_directories(store, monkeypatch):
    (store.directory / "runs" / "unknown").mkdir()
    deleted, before = store.claim_run("me", ALL_DEVICES), list_run_directories(store)
    with monkeypatch.context() as patch:
        patch.setattr(store, "remove_orphan_directories", lambda: None)
        store.delete_run(deleted.id)
    upload = store.insert_runs([interrupted := runs.Run()], [])
    upload.__enter__()
    store.remove_orphan_directories()
    assert list_run_directories(store) == before - {deleted.id} | {interrupted.id}
    monkeypatch.setattr(runs, "get_utc_now", lambda now=runs.get_utc_now: now() + timedelta(days=2))
    store.remove_orphan_directories()
    assert list_run_directories(store) == before - {deleted.id}
