"""Passes that keep a module's dataflow, but break an invariant that XLA's back end relies on."""

import numpy as np
import pytest

from passlens.compiler.asm import parse_module
from passlens.compiler.checker.hazards.buffers import BufferAnalysis
from passlens.compiler.checker.hazards.loop_annotations import find_loop_hazards
from passlens.compiler.driver.reducer.reproducer import build_reproducer_files, reduce_divergence
from passlens.compiler.driver.tracer import Tracer
from tests.compiler.checker.hazard_cases import ANNOTATED_LOOP, CASES, build_scheduled_hlo
from tests.dumps import check_source, open_sources, write_dump
from tests.programs.xla import run_scheduled_hlo
from tests.support import WITHOUT_TF32

UPDATE = CASES["update"]


def open_dump(directory, first, passes, last_stage="cpu_after_optimizations"):
    """Return the source of a dump whose input is `first`. `passes` maps each pass name to the text after it."""
    steps = {f"{i:04}.main.after_{name}.before_next": text for i, (name, text) in enumerate(passes.items())}
    ending = {last_stage: [*passes.values()][-1]} if last_stage else {}
    dump = write_dump(directory / "dump", {"before_optimizations": first, **steps, **ending})
    return open_sources(dump, directory)[0]


def check_dump(directory, first, passes, **options):
    return check_source(open_dump(directory, first, passes, **options))


def remove_schedule(text):
    return text.replace(", is_scheduled=true", "")


@pytest.mark.parametrize("name", CASES)
def test_pass_diverges_where_xla_miscompiles_its_result(name, tmp_path):
    case = CASES[name]
    report = check_dump(tmp_path, case.before, {"harmless": case.before, "faulty": case.after})
    finding = report["first_divergence"]
    assert (report["verdict"], finding["pass"], finding["instruction"]) == ("diverges", "faulty", case.culprit)
    assert case.message in report["reason"]
    shape = parse_module(case.before).entries[0].body.params[0].shape
    inputs = np.random.default_rng(0).normal(size=(2, *shape)).astype(np.float32)
    assert not np.allclose(run_scheduled_hlo(case.before, *inputs), run_scheduled_hlo(case.after, *inputs))


@pytest.mark.parametrize("name", CASES)
def test_pass_that_removes_hazard_agrees(name, tmp_path):
    assert check_dump(tmp_path, CASES[name].after, {"repair": CASES[name].before})["verdict"] == "agrees"


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (
            "c = M copy(x); r = M fuse(update, c, u)",
            "r overwrites x in place, which is an argument that is not donated",
        ),
        (
            "x2 = M fuse(doubling, x); c = M copy(x2); f = M fuse(update, c, u); r = (f32[4,4], f32[4,4]) tuple(f, x2)",
            "f overwrites x2 in place, but the old value is returned too",
        ),
    ],
)
def test_update_of_argument_or_result_diverges(entry, message, tmp_path):
    before = build_scheduled_hlo(f"u = f32[1,4] fuse(first_row, y); {entry}")
    after = before.replace("fusion(c, u)", f"fusion({message.split()[2]}, u)")
    assert message in check_dump(tmp_path, before, {"faulty": after})["reason"]


def test_copy_may_be_removed_if_old_value_is_read_first(tmp_path):
    before = build_scheduled_hlo(
        "e = M fuse(doubling, x); u = f32[1,4] fuse(first_row, y); c = M copy(e); g = M fuse(flipping, e); "
        "f = M fuse(update, c, u); r = M fuse(adding, f, g)"
    )
    assert check_dump(tmp_path, before, {"dce": before.replace("fusion(c, u)", "fusion(e, u)")})["verdict"] == "agrees"


def test_copy_may_be_removed_before_copy_insertion(tmp_path):
    passes = {"algsimp": UPDATE.after, "copy-insertion": UPDATE.before}
    assert check_dump(tmp_path, UPDATE.before, passes)["verdict"] == "agrees"


def test_copy_insertion_that_changes_nothing_is_blamed(tmp_path):
    text = remove_schedule(UPDATE.after)
    report = check_dump(tmp_path, text, {"algsimp": text, "copy-insertion": text, "scheduler": UPDATE.after})
    assert report["first_divergence"]["pass"] == "copy-insertion"


@pytest.mark.parametrize(("is_read_first", "expected_pass"), [(True, None), (False, "dce")])
def test_unordered_read_is_blamed_only_if_it_is_scheduled_late(is_read_first, expected_pass, tmp_path):
    read, update = "g = M fuse(flipping, e)", "f = M fuse(update, c, u)"
    order = "; ".join([read, update] if is_read_first else [update, read])
    before = build_scheduled_hlo(
        f"e = M fuse(doubling, x); u = f32[1,4] fuse(first_row, y); c = M copy(e); {order}; r = M fuse(adding, f, g)"
    )
    after = before.replace("fusion(c, u)", "fusion(e, u)")
    passes = {"copy-insertion": remove_schedule(before), "dce": remove_schedule(after), "scheduler": after}
    finding = check_dump(tmp_path, remove_schedule(before), passes)["first_divergence"]
    assert (finding and finding["pass"]) == expected_pass


def test_hazard_is_reported_without_final_snapshot(tmp_path):
    report = check_dump(tmp_path, UPDATE.before, {"faulty": UPDATE.after}, last_stage=None)
    assert report["first_divergence"]["pass"] == "faulty"


def test_stale_trip_count_may_be_annotated_again(tmp_path):
    passes = {"peel": CASES["trip-count"].after, "annotate": ANNOTATED_LOOP}
    assert check_dump(tmp_path, ANNOTATED_LOOP, passes)["verdict"] == "agrees"


@pytest.mark.parametrize(("platform", "verdict"), [("cpu", "agrees"), ("sm_9.0_gpu", "diverges")])
def test_wrong_counter_annotation_matters_only_on_gpu(platform, verdict, tmp_path):
    counter = '"known_induction_variable":{},"known_init_step":{"step":"1"},"known_trip_count"'
    before = ANNOTATED_LOOP.replace('"known_trip_count"', counter)
    passes = {"unroll": before.replace('"step":"1"', '"step":"2"')}
    assert check_dump(tmp_path, before, passes, last_stage=f"{platform}_after_optimizations")["verdict"] == verdict


@pytest.mark.parametrize(
    ("replacements", "count", "message"),
    [
        ({}, 3, None),
        ({}, 0, "ends it after 3 iterations"),
        ({"constant(3)": "constant(2000000000)"}, 2_000_000_000, None),
        ({"constant(3)": "constant(2000000000)"}, 1_999_999_999, "still holds after 1,999,999,999"),
        ({"constant(3)": "constant(100)", "constant(1)": "constant(7)"}, 15, None),
        ({"constant(3)": "constant(100)", "constant(1)": "constant(7)"}, 14, "ends it after 15 iterations"),
        ({"constant(3)": "constant(-5)", "add(p, one)": "subtract(p, one)", "=LT": "=GT"}, 6, "after 5 iterations"),
        ({"constant(3)": "constant(100)", "constant(0)": "constant(1)", "add(p, one)": "add(p, p)"}, 7, None),
        ({"constant(3)": "constant(100)", "constant(0)": "constant(1)", "add(p, one)": "add(p, p)"}, 8, "after 7 "),
        ({"constant(1)": "constant(0)"}, 3, "still holds after 3 iterations"),
        ({"s32[] constant(0)": "s32[] parameter(2)"}, 3, "depends on the program's arguments"),
    ],
)
def test_trip_count_is_derived_without_running_loop(replacements, count, message):
    text = ANNOTATED_LOOP.replace('"n":"3"', f'"n":"{count}"')
    for old, new in replacements.items():
        text = text.replace(old, new)
    messages = [hazard.message for hazard in find_loop_hazards(parse_module(text))]
    assert [message in x for x in messages] == [True] if message else not messages


@pytest.mark.parametrize("config", ['{"known_trip_count":[]}', '{"known_trip_count":{"n":"many"}}', '"text"', "[1]"])
def test_malformed_annotation_is_ignored(config):
    assert not find_loop_hazards(parse_module(ANNOTATED_LOOP.replace('{"known_trip_count":{"n":"3"}}', config)))


def test_layout_of_tuple_element_alone_does_not_matter(tmp_path):
    before = build_scheduled_hlo(
        "e = M fuse(doubling, x); t = (f32[4,4]) tuple(e); g = M get-tuple-element(t), index=0; "
        "r = M fuse(adding, g, y)"
    )
    after = before.replace("g = f32[4,4] ", "g = f32[4,4]{0,1} ")
    assert check_dump(tmp_path, before, {"relayout": after})["verdict"] == "agrees"
    inputs = np.random.default_rng(0).normal(size=(2, 4, 4)).astype(np.float32)
    np.testing.assert_array_equal(run_scheduled_hlo(before, *inputs), run_scheduled_hlo(after, *inputs))


def test_changed_layout_of_bitcast_operand_diverges(tmp_path):
    before = build_scheduled_hlo("c = M copy(x); r = f32[16] bitcast(c)")
    report = check_dump(tmp_path, before, {"relayout": before.replace("c = f32[4,4] ", "c = f32[4,4]{0,1} ")})
    assert (report["first_divergence"]["pass"], report["first_divergence"]["instruction"]) == ("relayout", "c")


def test_reproducer_keeps_schedule_and_includes_run_command(tmp_path):
    tracer = Tracer(open_dump(tmp_path, UPDATE.before, {"faulty": UPDATE.after}), WITHOUT_TF32)
    list(tracer.run())
    files = build_reproducer_files(tracer.build_report(), reduce_divergence(tracer))
    assert UPDATE.message in files["report.md"].decode() and b"--run_test_hlo_passes=false" in files["report.md"]
    inputs = np.random.default_rng(0).normal(size=(2, 4, 4)).astype(np.float32)
    assert not np.allclose(*(run_scheduled_hlo(files[name].decode(), *inputs) for name in ("before.hlo", "after.hlo")))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (
            "s = (f32[4,4], f32[4,4], u32[]) copy-start(e); f = M fuse(update, c, u); g = M copy-done(s)",
            "f overwrites e in place, but g reads the old value afterwards",
        ),
        (
            "s = ((f32[4,4], f32[1,4]), f32[4,4]) async-start(c, u), calls=wrapped; f = M async-done(s); g = M copy(e)",
            "s overwrites e in place, but g reads the old value afterwards",
        ),
    ],
    ids=["pending read", "asynchronous write"],
)
def test_asynchronous_call_needs_its_copy(entry, message, tmp_path):
    wrapped = "p = M parameter(0); u = f32[1,4] parameter(1); ROOT w = M fuse(update, p, u)"
    start = "e = M fuse(doubling, x); u = f32[1,4] fuse(first_row, y); c = M copy(e)"
    before = build_scheduled_hlo(f"{start}; {entry}; r = M fuse(adding, f, g)", wrapped=wrapped)
    assert not BufferAnalysis().find_hazards(parse_module(before))
    assert message in check_dump(tmp_path, before, {"faulty": before.replace("(c, u)", "(e, u)")})["reason"]


def test_alias_that_replaces_a_copy_is_the_culprit(tmp_path):
    report = check_dump(tmp_path, UPDATE.before, {"faulty": UPDATE.before.replace(" copy(", " bitcast(")})
    assert report["first_divergence"]["instruction"] == "c"
