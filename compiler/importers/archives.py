"""Expands input paths into files, by listing directories and unpacking archives."""

import bz2
import gzip
import io
import lzma
import os
import re
import shutil
import tarfile
import tempfile
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple, cast

from passlens.compiler.asm.source_decoding import decode_source, decompress_content
from passlens.compiler.errors import InputError
from passlens.compiler.limits import UNPACKED

MAX_FILES = 200_000
MAX_ARCHIVE_DEPTH = 4
MAX_HEADER_BYTES = 1 << 20
_CHUNK_BYTES = 1 << 20
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".txz", ".tbz2", ".tzst")
_COMPRESSION_SUFFIX = re.compile(r"\.(?:gz|xz|bz2|zst)$")
_ZIP_MAGIC = (b"PK\3\4", b"PK\5\6")
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ|\x5d\x00\x00": lzma.open,
}
_ARCHIVE_ERRORS = (
    tarfile.TarError,
    zipfile.BadZipFile,
    lzma.LZMAError,
    zlib.error,
    EOFError,
    OSError,
    RuntimeError,
    ValueError,
    OverflowError,
)
"""zipfile raises a RuntimeError for an encrypted member or an unknown method."""


def read_content(path: Path, name: str, limit: int = -1) -> bytes:
    """Return the bytes of `path`, at most `limit` if that is non-negative. Errors refer to the file as `name`."""
    try:
        with path.open("rb") as file:
            return file.read(min(limit, path.stat().st_size))
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from None


def read_text(path: Path, name: str) -> str:
    """Return the decoded text of `path`, subject to the size limit. Errors refer to the file as `name`."""
    UNPACKED.check_amount(path.stat().st_size if path.exists() else 0, name)
    return decode_source(read_content(path, name), name)


class _HeaderLimitedStream:
    """A decompressed tar stream that bounds the bytes read for one member's headers.

    tarfile loads extended headers and sparse maps whole, before its caller can inspect their size.
    """

    def __init__(self, stream: IO[bytes], archive_name: str) -> None:
        self._stream, self._archive_name = stream, archive_name
        self._remaining_bytes: int | None = None
        self.seek, self.tell, self.seekable = stream.seek, stream.tell, stream.seekable

    @contextmanager
    def limit_reads(self) -> Iterator[None]:
        """Make `read` raise InputError once the reads in the block exceed MAX_HEADER_BYTES in total."""
        self._remaining_bytes = MAX_HEADER_BYTES
        yield
        self._remaining_bytes = None

    def read(self, size: int) -> bytes:
        if self._remaining_bytes is not None:
            if not 0 <= size <= self._remaining_bytes:
                limit = f"{MAX_HEADER_BYTES >> 20} MiB"
                raise InputError(f"a member's header in {self._archive_name} is over the limit of {limit}")
            self._remaining_bytes -= size
        return self._stream.read(size)


@contextmanager
def _open_decompressed(path: Path) -> Iterator[IO[bytes]]:
    """Open `path` through the decompressor that its magic number selects, if any."""
    with path.open("rb") as file:
        start = file.peek(10)
        if start.startswith(b"\x28\xb5\x2f\xfd"):
            # Imported here, since this package must also import on Python 3.12.
            from compression import zstd

            window = zstd.DecompressionParameter.window_log_max
            try:
                with zstd.open(file, options={window: window.bounds()[1]}) as stream:
                    yield cast(IO[bytes], stream)
            except zstd.ZstdError as error:
                raise ValueError(error) from None
        elif decompress := next((opener for magic, opener in _DECOMPRESSORS.items() if re.match(magic, start)), None):
            with decompress(file) as decompressed:
                yield decompressed
        else:
            yield file


def read_decompressed_start(path: Path, name: str, size: int) -> bytes:
    """Return the first `size` bytes of `path` after decompression, or of its raw content if that fails."""
    try:
        with _open_decompressed(path) as stream:
            return stream.read(size)
    except _ARCHIVE_ERRORS:
        return read_content(path, name, size)


def remove_compression_suffix(name: str) -> str:
    return _COMPRESSION_SUFFIX.sub("", name)


class _Member(NamedTuple):
    name: str
    size: int
    mtime: float
    content: IO[bytes] | str
    """A file's stream, a hard link's target name, or "" for any other member."""


def _iter_tar_members(path: Path, name: str) -> Iterator[_Member]:
    with _open_decompressed(path) as decompressed:
        stream = _HeaderLimitedStream(decompressed, name)
        with stream.limit_reads():
            tar = tarfile.TarFile(fileobj=cast(IO[bytes], stream))
            member = tar.next()
        while member:
            content = tar.extractfile(member) if member.isfile() else None
            yield _Member(member.name, member.size, member.mtime, content or member.linkname * member.islnk())
            # TarFile would otherwise keep every member's headers in memory.
            vars(tar)["members"].clear()
            with stream.limit_reads():
                member = tar.next()


def _iter_zip_members(path: Path, name: str) -> Iterator[_Member]:
    is_compressed = not read_content(path, name, 4).startswith(_ZIP_MAGIC)
    file = io.BytesIO(decompress_content(read_content(path, name), name)) if is_compressed else path
    with zipfile.ZipFile(file) as archive:
        UNPACKED.check_amount(sum(info.file_size for info in archive.infolist()), name)
        for info in archive.infolist():
            with archive.open(info) as content:
                mtime = time.mktime((*info.date_time, 0, 0, -1))
                yield _Member(info.filename, info.file_size, mtime, "" if info.is_dir() else content)


def _is_tar(path: Path) -> bool:
    try:
        with _open_decompressed(path) as stream:
            tarfile.TarInfo.frombuf(stream.read(tarfile.BLOCKSIZE), "utf-8", "surrogateescape")
    except _ARCHIVE_ERRORS:
        return False
    return True


def _is_archive(path: Path, name: str) -> bool:
    """Return whether the content of `path` is a zip or tar archive."""
    return read_decompressed_start(path, name, 4).startswith(_ZIP_MAGIC) or _is_tar(path)


def _list_files(directory: Path, name: str) -> dict[str, Path]:
    files = {}
    for parent, _, names in os.walk(directory):
        for path in (Path(parent, child) for child in names):
            if path.is_file():
                files[path.relative_to(directory).as_posix()] = path
        if len(files) > MAX_FILES:
            raise InputError(f"{name} is over the limit of {MAX_FILES:,} files; give the dump's own directory")
    return files


def _is_macos_metadata(name: str) -> bool:
    path = PurePosixPath(name)
    return "__MACOSX" in path.parts or path.name.startswith("._") or path.name == ".DS_Store"


class _Expander:
    """Expands directories and archives. All archives share one limit on bytes and one on files."""

    def __init__(self, scratch: Path, is_opaque: Callable[[str, Path], bool]) -> None:
        self._scratch, self._is_opaque = scratch, is_opaque
        self._byte_count = self._file_count = 0

    def _unpack_archive(self, path: Path, name: str) -> dict[str, Path]:
        """Store each member under its index, so that no name or link in the archive selects an output path."""
        directory = Path(tempfile.mkdtemp(dir=self._scratch))
        files: dict[str, Path] = {}
        try:
            members = _iter_tar_members(path, name) if _is_tar(path) else _iter_zip_members(path, name)
            for index, (member, size, mtime, content) in enumerate(members):
                self._byte_count += max(size, 0) + len(member)
                self._file_count += 1
                UNPACKED.check_amount(self._byte_count, name)
                if self._file_count > MAX_FILES:
                    raise InputError(f"{name} is over the limit of {MAX_FILES:,} files")
                if not isinstance(content, str):
                    files[member] = directory / str(index)
                    with files[member].open("wb") as file:
                        shutil.copyfileobj(content, file, _CHUNK_BYTES)
                    os.utime(files[member], (mtime, mtime))
                elif content in files:
                    files[member] = files[content]
        except _ARCHIVE_ERRORS as error:
            raise InputError(f"cannot unpack {name}, which may be damaged or truncated: {error}") from None
        return files

    def expand_path(self, name: str, path: Path, depth: int = 0) -> dict[str, Path]:
        """Return the files in `path` by name. `depth` is the number of archives that enclose it."""
        if path.is_dir():
            members = _list_files(path, name)
        elif not _is_archive(path, name) or self._is_opaque(name, path):
            return {name: path}
        elif depth < MAX_ARCHIVE_DEPTH:
            members, depth = self._unpack_archive(path, name), depth + 1
        else:
            raise InputError(f"{name[:200]} is over the limit of {MAX_ARCHIVE_DEPTH} nested archives")
        labeled = {f"{name.rstrip('/')}/{member}".replace("\\", "/"): file for member, file in members.items()}
        labeled = {label: file for label, file in labeled.items() if not _is_macos_metadata(label)}
        files: dict[str, Path] = {}
        for label, file in labeled.items():
            # Checkpoints and wheels are zip files too, so among several files the suffix must also match.
            is_candidate = len(labeled) == 1 or remove_compression_suffix(label.lower()).endswith(_ARCHIVE_SUFFIXES)
            files |= self.expand_path(label, file, depth) if is_candidate else {label: file}
        return files


def expand_paths(
    given: Mapping[str, Path], scratch: Path, is_opaque: Callable[[str, Path], bool]
) -> dict[str, dict[str, Path]]:
    """Return the files of each entry in `given`, with archives unpacked under `scratch`, nested ones included.

    A file's name is only a label, in which `/` separates directories. An archive for which `is_opaque(name, path)`
    holds stays one file.
    """
    expander = _Expander(scratch, is_opaque)
    return {name: expander.expand_path(name, path) for name, path in given.items() if not _is_macos_metadata(name)}
