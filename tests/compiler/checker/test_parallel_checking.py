"""Other processes and the cache on disk never change a report."""

import os
import signal

import pytest

from passlens.compiler.checker import checker
from passlens.compiler.checker.equivalence import meaning, region_cache
from passlens.compiler.checker.equivalence.region_cache import RegionCache
from passlens.compiler.checker.fork_pool import ForkPool
from passlens.compiler.driver.tracer import Tracer
from passlens.compiler.runtime.interpreter.devices import Platform
from tests.dumps import ADDED, DOUBLED, SQUARED, build_dump_hlo, open_sources, write_dump

pytestmark = pytest.mark.filterwarnings("ignore:os.fork")

NEGATED = build_dump_hlo("minus = T negate(x)", "sum = T subtract(x, minus)")
SQUARED_NEGATIVE = build_dump_hlo("minus = T negate(x)", "sum = T multiply(minus, minus)")
UNKNOWN = build_dump_hlo('sum = T custom-call(x), custom_call_target="double"')
DRAW = "zero = f32[] constant(0)", "one = f32[] constant(1)", "r = T rng(zero, one), distribution=rng_uniform"
RANDOM = [build_dump_hlo(*DRAW, f"y = T {text}") for text in ("add(x, r)", "add(r, x)", "subtract(r, x)", "add(x, r)")]
SEQUENCES = {
    "clean": [DOUBLED, ADDED, NEGATED, DOUBLED, ADDED],
    "fault": [DOUBLED, ADDED, SQUARED, SQUARED_NEGATIVE, SQUARED],
    "reverted fault": [DOUBLED, ADDED, SQUARED, SQUARED_NEGATIVE, NEGATED, ADDED],
    "unchecked step": [DOUBLED, ADDED, UNKNOWN, NEGATED, ADDED],
    "unreadable snapshot": [DOUBLED, ADDED, "HloModule scale\n", NEGATED, SQUARED],
    "new signature": [DOUBLED, ADDED, NEGATED, *(x.replace("[4]", "[8]") for x in (ADDED, NEGATED, SQUARED))],
    "random draws": RANDOM,
}


def trace_texts(directory, texts, cache=None, process_count=1, target=90):
    steps = {f"{index:04}.main.after_p{index}.before_p{index + 1}": text for index, text in enumerate(texts)}
    dump = directory / "dump"
    if not dump.exists():
        write_dump(dump, {"before_optimizations": texts[0], **steps, "cpu_after_optimizations": texts[-1]})
    tracer = Tracer(open_sources(dump, directory)[0], Platform(target=target), cache, process_count)
    for _ in tracer.run():
        pass
    return tracer.build_report()


def record_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or original(*arguments))
    return calls


@pytest.fixture
def forks_for_any_size(monkeypatch):
    monkeypatch.setattr(checker, "MIN_PARALLEL_INSTRUCTIONS", 0)


@pytest.mark.parametrize("name", SEQUENCES)
def test_report_does_not_depend_on_process_count_or_cache(name, tmp_path, monkeypatch, forks_for_any_size):
    expected = trace_texts(tmp_path, SEQUENCES[name])
    accepted = record_calls(monkeypatch, meaning.MeaningChecker, "_accept_agreement")
    for _ in range(2):
        assert trace_texts(tmp_path, SEQUENCES[name], RegionCache(tmp_path / "cache"), 3) == expected
    assert accepted


def test_steps_of_a_killed_process_are_checked_again(tmp_path, monkeypatch, forks_for_any_size):
    expected = trace_texts(tmp_path, SEQUENCES["fault"])
    monkeypatch.setattr(meaning.MeaningChecker, "iter_agreements", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    assert trace_texts(tmp_path, SEQUENCES["fault"], process_count=2) == expected
    assert expected.verdict == "diverges"


def test_closing_a_pool_stops_its_processes():
    def report_and_wait():
        yield 0, os.getpid()
        signal.pause()

    pool = ForkPool([report_and_wait], 2)
    process_id = pool.take_result(0)
    pool.close()
    with pytest.raises(ProcessLookupError):
        os.kill(process_id, 0)


def test_second_trace_checks_only_new_regions(tmp_path, monkeypatch):
    trace_texts(tmp_path / "first", [DOUBLED, ADDED], RegionCache(tmp_path))
    calls = record_calls(monkeypatch, region_cache, "check_region")
    assert trace_texts(tmp_path / "second", [DOUBLED, ADDED, NEGATED], RegionCache(tmp_path)).verdict == "agrees"
    assert [pair.after.roots[0].op.kind for pair, *_ in calls] == ["subtract"]


@pytest.mark.parametrize("difference", ["version", "target", "corruption"])
def test_entry_holds_only_for_its_version_and_target(difference, tmp_path, monkeypatch):
    trace_texts(tmp_path, [DOUBLED, ADDED], RegionCache(tmp_path))
    if difference == "version":
        monkeypatch.setattr(region_cache, "compute_version_digest", lambda: "another")
    if difference == "corruption":
        (tmp_path / "latest.log").write_bytes((tmp_path / "latest.log").read_bytes()[:-4] + b"\xff\0")
    calls = record_calls(monkeypatch, region_cache, "check_region")
    target = 80 if difference == "target" else 90
    assert trace_texts(tmp_path, [], RegionCache(tmp_path), target=target).verdict == "agrees"
    assert len(calls) == 1


def test_cache_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(region_cache, "MAX_LOG_BYTES", 100)
    for size in range(2, 12):
        texts = [text.replace("[4]", f"[{size}]") for text in (DOUBLED, ADDED, NEGATED)]
        trace_texts(tmp_path / str(size), texts, RegionCache(tmp_path / "logs"))
    assert 100 < sum(path.stat().st_size for path in (tmp_path / "logs").iterdir()) < 300


def test_unwritable_cache_is_ignored(tmp_path):
    (tmp_path / "file").touch()
    assert trace_texts(tmp_path, [DOUBLED, ADDED], RegionCache(tmp_path / "file" / "logs")).verdict == "agrees"
