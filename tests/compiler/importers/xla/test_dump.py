import os

import pytest

from passlens.compiler.importers.xla.file_names import group_by_module
from tests.dumps import ADDED, DOUBLED, SQUARED, STEPS, build_dump_hlo, check_source, open_sources, write_dump

FAULTY = "0002.inner.after_algsimp.before_dce"


def open_single_source(tmp_path, steps=STEPS, others=()):
    (source,) = open_sources(write_dump(tmp_path / "dump", steps, others=others), tmp_path)
    return source


def test_steps_have_their_passes_pipelines_and_exact_text(tmp_path):
    snapshots = list(open_single_source(tmp_path).snapshots())
    assert [(s.pass_name, s.pipeline) for s in snapshots] == [
        ("input", None),
        ("outer", "outer"),
        ("inner", "outer/inner"),
        ("algsimp", "outer/inner"),
        ("inner", "outer"),
        ("after_optimizations", None),
    ]
    assert [s.text() for s in snapshots] == list(STEPS.values())
    assert snapshots[1].module is snapshots[0].module
    assert snapshots[3].lineage.compute_counterparts() == {"sum": "y"}


def test_faulty_pass_is_reported_with_its_file(tmp_path):
    report = check_source(
        open_single_source(tmp_path, {name: text.replace(ADDED, SQUARED) for name, text in STEPS.items()})
    )
    finding = report["first_divergence"]
    assert (finding["pass"], finding["instruction"]) == ("algsimp", "sum")
    assert finding["snapshot"] == f"module_0001.jit_scale.{FAULTY}.txt"


@pytest.mark.parametrize(
    "path, name, after, target",
    [
        ("module_0007.a.b.1234.0003.after_layout.after_cse.before_dce.txt", "a.b.1234", "cse", None),
        ("d/1700000000.module_0007.f.0003.copy-insertion.after_adding_copies.txt", "f", "adding_copies", None),
        ("module_0007.f.9.sm_9.0a_gpu_after_optimizations.txt", "f.9", "after_optimizations", 90),
        ("module_0007.f.sm_10.0_gpu_after_optimizations.txt", "f", "after_optimizations", 100),
        ("module_0007.0003.p.after_cse.before_dce.txt", "module_0007", "cse", None),
    ],
)
def test_file_name_yields_module_pass_and_target(path, name, after, target):
    (module,) = group_by_module([path, "module_0007.f.cpu_after_optimizations-buffer-assignment.txt"])
    assert (module.name, [file.after for file in module.snapshots], module.target) == (name, [after], target)


def test_processes_with_same_module_number_are_separated():
    files = [f"{time}.module_0000.f.before_optimizations.txt" for time in (11, 22)]
    modules = group_by_module([*files, "11.module_0000.f.ptx", "module_0000.f.snapshot.5.pb"])
    assert [(len(module.snapshots), list(module.others)) for module in modules] == [(1, ["ptx"]), (1, [])]


def test_pass_times_exclude_nested_passes(tmp_path):
    records = [
        ("inner", "outer", "0003.outer.after_inner.before_cse", 100, 1100),
        ("algsimp", "inner", FAULTY, 150, 1050),
    ]
    text = "".join(
        f'pass_metadata {{ pass_id: 1 pass_name: "{name}" pipeline_name: "{pipeline}" start_timestamp_usec: {start} '
        f'dump_filenames: "/x/module_0001.jit_scale.{file}.txt" end_timestamp_usec: {end} }}\n'
        for name, pipeline, file, start, end in records
    )
    (write_dump(tmp_path / "dump") / "module_0001.metadata.textproto").write_text(text)
    timed = [(s.pipeline, s.seconds) for s in open_single_source(tmp_path).snapshots() if s.seconds]
    assert timed == [("outer/inner", 0.0009), ("outer", 0.0001)]


def test_other_files_become_attachments_and_fusion_declines(tmp_path):
    reasons = 'fusion_steps {\n producer_ineligible {\n producer_name: "sum"\n reason: "it is the root"\n }\n}\n'
    steps = {"before_optimizations": DOUBLED, "0000.fusion.after_priority-fusion.before_dce": ADDED}
    others = {"priority_fusion_dump.txt": reasons, "1.ptx": ".version 8.0", "k.mlir": "module {}", "k.o": "\0"}
    source = open_single_source(tmp_path, steps, others)
    assert {name: get_text() for name, get_text in source.attachments.items()} == {
        n: others[n] for n in list(others)[:3]
    }
    assert list(source.snapshots())[1].lineage.declines == [("priority-fusion", "sum", "it is the root")]


HELPER = "HloModule scale\n\nhelper {\n  p = f32[4]{0} parameter(0)\n  ROOT n = f32[4]{0} negate(p)\n}\n"


@pytest.mark.parametrize("damaged", ["", ADDED[:-12], HELPER, "\0\1\2", ADDED.replace("x, x", "x, z")])
def test_malformed_snapshot_affects_only_its_step(tmp_path, damaged):
    report = check_source(open_single_source(tmp_path, {**STEPS, FAULTY: damaged}))
    assert [step["check"] for step in report["steps"]] == ["agrees"] * 3 + ["unchecked"] + ["agrees"] * 2
    assert report["verdict"] == "unchecked"
    assert FAULTY in report["reason"]


@pytest.mark.parametrize("lost", [{}, {FAULTY: ""}])
def test_step_after_missing_file_covers_several_passes(tmp_path, lost):
    steps = {name: text.replace(ADDED, SQUARED) for name, text in STEPS.items() if name != FAULTY}
    assert (
        check_source(open_single_source(tmp_path, steps | lost))["first_divergence"]["pass"] == "the passes up to inner"
    )


def test_dump_without_pass_files_compares_first_and_last_stage(tmp_path):
    report = check_source(
        open_single_source(tmp_path, {"before_optimizations": DOUBLED, "cpu_after_optimizations": SQUARED})
    )
    assert report["first_divergence"]["pass"] == "the passes up to after_optimizations"


@pytest.mark.parametrize("age, verdict", [(3600, "agrees"), (-3600, "unchecked")])
def test_stale_files_cause_no_false_alarm(tmp_path, age, verdict):
    stale = write_dump(tmp_path / "dump") / "module_0001.jit_scale.0002.inner.after_cse.before_dce.txt"
    stale.write_text(build_dump_hlo("y = T negate(x)"))
    os.utime(stale, (stale.stat().st_mtime - age,) * 2)
    assert check_source(open_single_source(tmp_path))["verdict"] == verdict


def test_change_at_pipeline_start_is_blamed_on_enclosing_pass(tmp_path):
    steps = {
        "before_optimizations": ADDED,
        "0000.outer.after_pipeline-start.before_verifier": ADDED,
        "0001.cleanup.after_pipeline-start.before_dce": SQUARED,
        "0002.cleanup.after_dce.before_pipeline-end": SQUARED,
        "0003.outer.after_partitioning.before_pipeline-end": SQUARED,
        "cpu_after_optimizations": SQUARED,
    }
    finding = check_source(open_single_source(tmp_path, steps))["first_divergence"]
    assert (finding["pass"], finding["step"]) == ("partitioning", 2)


@pytest.mark.parametrize("file_count", range(2, len(STEPS)))
def test_dump_that_stops_early_is_unchecked(tmp_path, file_count):
    report = check_source(open_single_source(tmp_path, dict(list(STEPS.items())[:file_count])))
    assert report["verdict"] == "unchecked"
    assert "has no after_optimizations file" in report["reason"]


def test_divergence_is_reported_in_dump_that_stops_early(tmp_path):
    steps = {name: text.replace(ADDED, SQUARED) for name, text in list(STEPS.items())[:4]}
    assert check_source(open_single_source(tmp_path, steps))["first_divergence"]["pass"] == "algsimp"
