import gzip
import io
import tarfile
import zipfile

import pytest
from compression import zstd

from passlens.compiler.errors import InputError
from passlens.compiler.importers import archives
from passlens.compiler.importers.archives import MAX_ARCHIVE_DEPTH, MAX_HEADER_BYTES, expand_paths
from passlens.compiler.limits import Limits, use_limits
from tests.compiler.asm.test_log_prefixes import LOG
from tests.dumps import check_without_times, open_sources, write_dump


def build_tar(members, tar_format=tarfile.PAX_FORMAT):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", format=tar_format) as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def build_zip(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def expand_content(content, tmp_path):
    (path := tmp_path / "upload").write_bytes(content)
    return expand_paths({"upload": path}, tmp_path, lambda *_: False)["upload"]


@pytest.mark.parametrize("compress", [bytes, gzip.compress, zstd.compress], ids=["plain", "gzip", "zstd"])
@pytest.mark.parametrize("tar_format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT], ids=["pax", "gnu"])
@pytest.mark.parametrize("preceding", [{}, {"first": b"x"}], ids=["first", "second"])
def test_header_over_limit_is_refused(tmp_path, compress, tar_format, preceding):
    content = compress(build_tar(preceding | {"n" * (3 * MAX_HEADER_BYTES): b"x"}, tar_format))
    with pytest.raises(InputError, match="header in upload is over the limit of 1 MiB"):
        expand_content(content, tmp_path)


def test_chained_headers_share_one_limit(tmp_path):
    header = tarfile.TarInfo.create_pax_global_header({"comment": "c" * (MAX_HEADER_BYTES // 3)})
    with pytest.raises(InputError, match="over the limit of 1 MiB"):
        expand_content(header * 4 + build_tar({"file": b"x"}), tmp_path)


def test_header_limit_applies_to_each_member_and_not_to_content(tmp_path):
    members = {letter * (MAX_HEADER_BYTES // 2): bytes(2 * MAX_HEADER_BYTES) for letter in "abc"}
    files = expand_content(build_tar(members), tmp_path)
    assert [path.stat().st_size for path in files.values()] == [2 * MAX_HEADER_BYTES] * 3


@pytest.mark.parametrize("siblings", [{}, {"build.json": b"{}"}])
def test_nested_archive_gives_same_report_as_directory(tmp_path, siblings):
    dump = write_dump(tmp_path / "dump")
    inner = gzip.compress(build_tar({f"dump/{path.name}": path.read_bytes() for path in dump.iterdir()}))
    (outer := tmp_path / "artifact.zip").write_bytes(build_zip(siblings | {"dump.tgz" if siblings else "blob": inner}))
    assert list(map(check_without_times, open_sources(outer, tmp_path))) == list(
        map(check_without_times, open_sources(dump, tmp_path))
    )


def test_nested_archives_share_byte_and_file_limits(tmp_path, monkeypatch):
    inner = build_zip({"a": bytes(30_000), "b": bytes(30_000)})
    outer = build_zip({"first.zip": inner, "second.zip": inner})
    assert len(expand_content(outer, tmp_path)) == 4
    message = r"second\.zip is over the limit of 100 kB unpacked"
    with use_limits(Limits(max_unpacked=100_000)), pytest.raises(InputError, match=message):
        expand_content(outer, tmp_path)
    monkeypatch.setattr(archives, "MAX_FILES", 5)
    with pytest.raises(InputError, match="over the limit of 5 files"):
        expand_content(outer, tmp_path)


def test_nesting_depth_is_limited(tmp_path):
    content = b"text"
    for _ in range(MAX_ARCHIVE_DEPTH):
        content = build_zip({"inner": content})
    assert [path.read_bytes() for path in expand_content(content, tmp_path).values()] == [b"text"]
    with pytest.raises(InputError, match=f"limit of {MAX_ARCHIVE_DEPTH} nested archives"):
        expand_content(build_zip({"inner": content}), tmp_path)


def test_zip_without_archive_suffix_stays_packed_among_other_files(tmp_path):
    files = expand_content(build_tar({"weights.pt": build_zip({"data": b"x"}), "model.hlo": b""}), tmp_path)
    assert list(files) == ["upload/weights.pt", "upload/model.hlo"]


@pytest.mark.parametrize("compress", [gzip.compress, zstd.compress], ids=["gzip", "zstd"])
def test_compressed_zip_is_unpacked_alone_and_beside_other_files(tmp_path, compress):
    content = compress(build_zip({"a": b"first", "b": b"second"}))
    assert [path.read_bytes() for path in expand_content(content, tmp_path).values()] == [b"first", b"second"]
    files = expand_content(build_tar({"dump.zip.gz": content, "README": b""}), tmp_path)
    assert list(files) == ["upload/dump.zip.gz/a", "upload/dump.zip.gz/b", "upload/README"]


def test_compressed_log_is_found_beside_other_files(tmp_path):
    log = gzip.compress(("installing a package\n" * 10_000 + LOG).encode())
    members = {"build.log.gz": log, "damaged.log.gz": log[:12], "notes.txt": b"no IR"}
    (path := tmp_path / "artifacts.zip").write_bytes(build_zip(members))
    (source,) = open_sources(path, tmp_path)
    assert check_without_times(source)["verdict"] == "agrees"
