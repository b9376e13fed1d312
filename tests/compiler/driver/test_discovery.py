import io
import json
import shutil
import tarfile
import zipfile

import numpy as np
import pytest
from compression import zstd

from passlens.compiler.driver.discovery import DiscoveredModule, find_modules, open_source
from passlens.compiler.errors import InputError
from tests.dumps import (
    ADDED,
    DOUBLED,
    STEPS,
    build_dump_hlo,
    check_source,
    check_without_times,
    find_in_path,
    open_sources,
    write_dump,
)


@pytest.fixture
def scratch(tmp_path):
    directory = tmp_path / "deep/scratch"
    directory.mkdir(parents=True)
    return directory


@pytest.fixture
def dump(tmp_path):
    small = {"before_optimizations": build_dump_hlo("y = T negate(x)", size=2)}
    write_dump(tmp_path / "dump", small, "module_0000.jit_small")
    return write_dump(tmp_path / "dump", others={"kernel.mlir": "module {}"})


@pytest.mark.parametrize("form", ["zip", "tar", "gztar", "xztar", "bztar", "zstd"])
def test_archive_is_detected_by_content(dump, scratch, form):
    archive_name = shutil.make_archive(dump.parent / "made", form.replace("zstd", "tar"), dump.parent, "dump")
    content = (dump.parent / archive_name).read_bytes()
    (archive := dump.parent / "upload").write_bytes(zstd.compress(content) if form == "zstd" else content)
    assert list(map(check_without_times, open_sources(archive, scratch))) == list(
        map(check_without_times, open_sources(dump, scratch))
    )
    assert [module.name for module in find_in_path(archive, scratch)] == ["jit_scale", "jit_small"]


def test_discovered_module_opens_after_serialization_and_move(dump, scratch):
    given = {f"dump/{path.name}": path for path in dump.iterdir()} | {"__MACOSX/dump/._x": next(dump.iterdir())}
    stored = json.dumps(find_modules(given, scratch)[0].to_json(dump))
    moved = dump.rename(dump.parent / "moved")
    assert len(
        check_source(open_source(DiscoveredModule.from_json(json.loads(stored), moved), [], 70))["steps"]
    ) == len(STEPS)


def test_archive_members_cannot_escape_scratch_directory(tmp_path, scratch):
    (secret := tmp_path / "secret").write_text("private")
    with tarfile.open(archive := tmp_path / "a.tar", "w") as tar:
        for kind, name in ((tarfile.SYMTYPE, "ptx"), (tarfile.LNKTYPE, "ll")):
            link = tarfile.TarInfo(f"../../module_0001.f.{name}")
            link.type, link.linkname = kind, str(secret)
            tar.addfile(link)
        for name in ("../../module_0001.f.before_optimizations.txt", str(tmp_path / "absolute")):
            member = tarfile.TarInfo(name)
            member.size = len(ADDED)
            tar.addfile(member, io.BytesIO(ADDED.encode()))
    (source,) = open_sources(archive, scratch)
    assert not source.attachments
    assert {path for path in tmp_path.rglob("*") if path.is_file() and scratch not in path.parents} == {secret, archive}


@pytest.mark.parametrize("form", ["zip", "gztar"])
def test_archive_over_size_limit_is_rejected_before_unpacking(tmp_path, scratch, set_limits, form):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/zeros").write_bytes(bytes(200_000))
    archive = tmp_path / shutil.make_archive(tmp_path / "a", form, tmp_path / "in")
    set_limits(max_unpacked=100_000)
    with pytest.raises(InputError, match="over the limit of 100 kB unpacked"):
        find_in_path(archive, scratch)
    assert not any(path.is_file() for path in scratch.rglob("*"))


@pytest.mark.parametrize("form", ["zip", "gztar", "tar"])
def test_truncated_archive_is_an_error(dump, scratch, form):
    (dump / "module_0001.jit_scale.noise").write_bytes(np.random.default_rng(0).bytes(400_000))
    archive = dump.parent / shutil.make_archive(dump.parent / "a", form, dump)
    archive.write_bytes(archive.read_bytes()[:200_000])
    with pytest.raises(InputError, match="damaged or truncated"):
        find_in_path(archive, scratch)


def test_directory_without_modules_reports_what_is_missing(tmp_path, scratch):
    with pytest.raises(InputError, match="holds no XLA dump"):
        find_in_path(scratch, scratch)
    write_dump(tmp_path / "d", {}, others={"before_optimizations.hlo.pb": "", "debug_options": ""})
    with pytest.raises(InputError, match="xla_dump_hlo_as_text"):
        find_in_path(tmp_path / "d", scratch)


def test_split_file_in_zip_yields_each_module(tmp_path, scratch):
    with zipfile.ZipFile(archive := tmp_path / "a.zip", "w") as files:
        files.writestr("two.hlo", f"{ADDED}// -----\n{DOUBLED.replace('scale', 'other')}")
        files.writestr("README.md", "Two modules.")
    assert [(source.name, source.step_count) for source in open_sources(archive, scratch)] == [
        ("scale", 2),
        ("other", 2),
    ]


def test_log_lineage_is_inferred_across_renumbering(tmp_path, scratch):
    def format_dump(when, *lines):
        body = "".join(f"  {line} : f32\n" for line in lines)
        return f"// -----// IR Dump {when} CSE (cse) //----- //\nfunc.func @f(%arg0: f32) -> f32 {{\n{body}}}\n\n"

    sums = "%0 = arith.addf %arg0, %arg0", "%1 = arith.addf %arg0, %arg0", "%2 = arith.addf %0, %1", "return %2"
    (log := tmp_path / "log").write_text(
        format_dump("Before", *sums) + format_dump("After", sums[0], "%1 = arith.addf %0, %0", "return %1")
    )
    before, after = open_sources(log, scratch)[0].snapshots()
    (first, duplicate, last), (kept, renumbered) = (
        [op.name for op in s.module.entries[0].body.ops] for s in (before, after)
    )
    assert after.lineage.copies[renumbered] == last
    assert {after.lineage.copies.get(kept, kept), after.lineage.rewrites[0].anchor} == {first, duplicate}


def save_arrays(path, *arrays):
    np.savez(path, *map(np.float32, arrays))
    return path


def test_arrays_bind_to_module_with_matching_signature(dump, scratch):
    inputs, observed = save_arrays(scratch / "in.npz", [1, 2]), save_arrays(scratch / "out.npz", [-1, -2])
    large, small = open_sources(dump, scratch, inputs=inputs, observed=observed)
    assert (large.inputs, large.observed) == (None, None)
    assert (small.inputs[0].tolist(), small.observed[0].tolist()) == ([1, 2], [-1, -2])
    with pytest.raises(InputError, match=r"the parameter x is f32\[4\]"):
        find_in_path(dump, scratch, inputs=save_arrays(scratch / "in.npz", [1, 2, 3]))
    with pytest.raises(InputError, match="without the inputs"):
        open_sources(dump, scratch, observed=observed)


def test_outputs_matching_two_modules_require_module_option(dump, scratch):
    write_dump(dump, module="module_0012.jit_again")
    arrays = dict.fromkeys(("inputs", "observed"), save_arrays(scratch / "in.npz", [1, 2, 3, 4]))
    with pytest.raises(InputError, match="--module"):
        find_in_path(dump, scratch, **arrays)
    for only in ("jit_again", "12", "module_0012"):
        assert [module.name for module in find_in_path(dump, scratch, only=only, **arrays)] == ["jit_again"]


def write_arrays(directory):
    save_arrays(directory / "inputs.npz", [1, 2])
    save_arrays(directory / "observed.npz", [-1, -2])


@pytest.mark.parametrize("is_beside_archive", [False, True])
def test_array_files_of_directory_go_to_module_that_they_fit(dump, scratch, tmp_path, is_beside_archive):
    directory = dump
    if is_beside_archive:
        (directory := tmp_path / "case").mkdir()
        shutil.make_archive(directory / "dump", "xztar", dump)
    write_arrays(directory)
    save_arrays(directory / "unrelated.npz", [7])
    large, small = open_sources(directory, scratch)
    assert (large.inputs, large.observed) == (None, None)
    assert (small.inputs[0].tolist(), small.observed[0].tolist()) == ([1, 2], [-1, -2])


def test_explicit_inputs_replace_both_array_files_of_directory(dump, scratch):
    write_arrays(dump)
    _, small = open_sources(dump, scratch, inputs=save_arrays(scratch / "in.npz", [3, 4]))
    assert (small.inputs[0].tolist(), small.observed) == ([3, 4], None)


def test_module_that_directory_arrays_do_not_fit_can_be_selected(dump, scratch):
    write_arrays(dump)
    assert open_sources(dump, scratch, only="jit_scale")[0].inputs is None
    assert open_sources(dump, scratch, only="jit_small")[0].inputs[0].tolist() == [1, 2]


def test_each_directory_keeps_its_own_inputs(tmp_path, scratch):
    for index in range(2):
        save_arrays(write_dump(tmp_path / f"cases/{index}") / "inputs.npz", [index] * 4)
    assert [source.inputs[0].tolist() for source in open_sources(tmp_path / "cases", scratch)] == [[0] * 4, [1] * 4]


def test_directory_inputs_that_fit_no_module_are_an_error(dump, scratch):
    save_arrays(dump / "inputs.npz", [1, 2, 3])
    with pytest.raises(InputError, match=r"dump/inputs\.npz"):
        find_in_path(dump, scratch)


def test_every_given_path_yields_modules_or_an_error(dump, scratch, tmp_path):
    (modules := tmp_path / "modules").mkdir()
    (modules / "added.hlo").write_text(ADDED)
    (modules / "notes").write_text("Not a module.")
    loose = {path.name: path for path in dump.iterdir()}
    given = loose | {"pasted": modules / "added.hlo", "notes": modules / "notes", "dump": dump, "modules": modules}
    assert [module.kind for module in find_modules(given, scratch)] == ["dump", "dump", "module"] * 2
    with pytest.raises(InputError, match="empty holds no XLA dump"):
        find_modules({"dump": dump, "empty": scratch}, scratch)
    with pytest.raises(InputError, match=r"mine\.npz holds arrays"):
        find_modules({"dump": dump, "mine.npz": save_arrays(tmp_path / "mine.npz", [1, 2])}, scratch)


def test_numbered_module_files_are_not_a_dump(tmp_path, scratch):
    for index in range(2):
        (tmp_path / f"module_{index}.hlo").write_text(ADDED)
    loose = {path.name: path for path in tmp_path.glob("*.hlo")}
    assert [module.kind for module in find_modules(loose, scratch) + find_in_path(tmp_path, scratch)] == ["module"] * 4


def test_dump_that_stops_before_its_first_pass_is_unchecked(tmp_path):
    directory = write_dump(tmp_path / "dump", {"before_optimizations": DOUBLED})
    assert check_source(open_sources(directory, tmp_path)[0])["verdict"] == "unchecked"
