"""Estimated pass times, growth and oscillation."""

import os

import pytest

import passlens
from tests.dumps import ADDED, DOUBLED, STEPS, write_dump


def trace_with_file_times(directory, times):
    write_dump(directory)
    for step, time in zip(STEPS, times):
        os.utime(directory / f"module_0001.jit_scale.{step}.txt", (time, time))
    return passlens.trace(directory)


def test_times_are_estimated_from_file_times(tmp_path):
    report = trace_with_file_times(tmp_path, [10, 10.5, 10.75, 13, 13.5, 20])
    assert [step.estimated_seconds for step in report.steps] == [None, None, 0.25, 2.25, 0.5, None]
    times = report.compile_time
    assert (times.seconds, times.is_estimated, times.slowest[0].pass_name) == (3, True, "algsimp")
    assert all(step.seconds is None for step in report.steps)


@pytest.mark.parametrize("times", [[1, 2, 3, 4, 5, 6], [1.5, 4.5, 3.5, 2.5, 5.5, 6.5]], ids=["rounded", "reordered"])
def test_lost_file_times_give_no_estimate(tmp_path, times):
    assert trace_with_file_times(tmp_path, times).compile_time.seconds is None


@pytest.mark.parametrize("round_count", [2, 5])
def test_passes_that_keep_undoing_each_other_oscillate(tmp_path, round_count):
    steps = {"before_optimizations": ADDED}
    one_round = {
        "pipeline-start.before_expand": ADDED,
        "expand.before_fold": DOUBLED,
        "fold.before_pipeline-end": ADDED,
    }
    for number, (name, text) in enumerate([*one_round.items()] * round_count):
        steps[f"{number:04}.simplify.after_{name}"] = text
    times = passlens.trace(write_dump(tmp_path, steps | {"cpu_after_optimizations": ADDED})).compile_time
    assert [(x.pass_name, x.added_instructions) for x in times.growing] == [("expand", 2 * round_count)]
    expected = [("simplify", ("expand", "fold"), 5, 2, 15)] if round_count == 5 else []
    assert [tuple(vars(oscillation).values()) for oscillation in times.oscillations] == expected
