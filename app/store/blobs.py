"""One run's blobs, compressed and content-addressed, so that a pass that changes nothing costs no space.

A blob may be compressed against another, its base. It then starts with a skippable zstd frame that names the base.
"""

import hashlib
import struct
from collections.abc import Callable, Iterable, Iterator
from compression import zstd
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, NamedTuple

from passlens.compiler.api import PasslensError

from .atomic_write import write_atomically

DIGEST_PATTERN = "[0-9a-f]{40}"
_HASH = partial(hashlib.blake2b, digest_size=20)
_LINK = struct.Struct("<8s20sHQ")
_LINK_START = struct.pack("<II", 0x184D2A50, _LINK.size - 8)
_MAX_LINKED_BYTES = 64 << 20
# Together these bound the time to decompress one blob.
_MAX_CHAIN_DEPTH = 64
_MAX_CHAIN_BYTES = 128 << 20
_MAX_WINDOW_LOG = 28
_MIN_PREFIX_BYTES = 8
_CHUNK_BYTES = 1 << 20


class CorruptBlob(PasslensError):
    """A stored blob is corrupt."""


class _Link(NamedTuple):
    base: str | None
    depth: int
    size: int
    """The total uncompressed size of the chain of bases."""


def _read_link(file: IO[bytes]) -> _Link:
    """Return the header of the blob in `file`, and leave the file positioned at the compressed content."""
    header = file.read(_LINK.size)
    if len(header) == _LINK.size and header.startswith(_LINK_START):
        _, base, depth, size = _LINK.unpack(header)
        return _Link(base.hex(), depth, size)
    file.seek(0)
    return _Link(None, 0, 0)


def _make_prefix(base: bytes) -> tuple[zstd.ZstdDict, int] | None:
    """Return `base` as a raw-content dictionary, or None if it is too short for zstd to use."""
    return zstd.ZstdDict(base, is_raw=True).as_prefix if len(base) >= _MIN_PREFIX_BYTES else None


def _create_compressor(size: int, base: bytes = b"") -> zstd.ZstdCompressor:
    """Return a compressor for one frame of `size` bytes, with `base` as its dictionary."""
    parameter = zstd.CompressionParameter
    options: dict[int, int] = {parameter.compression_level: 9 if size <= _MAX_LINKED_BYTES else 3}
    options[parameter.checksum_flag] = True
    if base:
        # The window and the hash table must span `base`, or it barely helps; the level must also be above 5.
        window_log = max((size + len(base)).bit_length(), 10)
        options |= {parameter.window_log: window_log, parameter.hash_log: max(window_log - 1, 10)}
    compressor = zstd.ZstdCompressor(options=options, zstd_dict=_make_prefix(base))
    compressor.set_pledged_input_size(size)
    return compressor


class BlobStore(NamedTuple):
    directory: Path

    def get_path(self, digest: str) -> Path:
        """Return the path of the blob `digest`."""
        return self.directory / f"{digest}.zst"

    def put_blob(self, content: bytes | Path, base_digest: str | None = None) -> str:
        """Store `content` and return its digest. It is compressed against the similar blob `base_digest`, if given."""
        if isinstance(content, Path):
            if content.stat().st_size > _MAX_LINKED_BYTES:
                return self._put_large(content)
            content = content.read_bytes()
        digest = _HASH(content).hexdigest()
        if not self.get_path(digest).exists():
            header, base = (
                self._create_link(base_digest) if base_digest and len(content) <= _MAX_LINKED_BYTES else (b"", b"")
            )
            compressed = _create_compressor(len(content), base).compress(content, zstd.ZstdCompressor.FLUSH_FRAME)
            with write_atomically(self.get_path(digest), len(compressed)) as file:
                file.writelines((header, compressed))
        return digest

    def _put_large(self, source: Path) -> str:
        with source.open("rb") as content:
            digest, size = hashlib.file_digest(content, _HASH).hexdigest(), content.tell()
            if not self.get_path(digest).exists():
                content.seek(0)
                compressor = _create_compressor(size)
                with write_atomically(self.get_path(digest), size) as file:
                    while chunk := content.read(_CHUNK_BYTES):
                        file.write(compressor.compress(chunk))
                    file.write(compressor.flush())
        return digest

    def _create_link(self, digest: str) -> tuple[bytes, bytes]:
        """Return the header that names the base `digest`, and its content; both are empty if a new chain must start."""
        link, size = self._read_header(digest)
        if not 0 < size <= _MAX_LINKED_BYTES or link.depth >= _MAX_CHAIN_DEPTH or link.size + size > _MAX_CHAIN_BYTES:
            return b"", b""
        return _LINK.pack(_LINK_START, bytes.fromhex(digest), link.depth + 1, link.size + size), self.get_blob(digest)

    def _read_header(self, digest: str) -> tuple[_Link, int]:
        with self.get_path(digest).open("rb") as file:
            link = _read_link(file)
            try:
                size = zstd.get_frame_info(file.read(32)).decompressed_size
            except zstd.ZstdError:
                size = None
        if size is None:
            raise self._create_corruption_error(digest)
        return link, size

    def list_with_bases(self, digests: Iterable[str], fetch: Callable[[str], None] = lambda _: None) -> list[str]:
        """Return `digests` and all their bases, bases first. Each is passed to `fetch` before it is read."""
        depths: dict[str, int] = {}
        pending = sorted(digests)
        while pending:
            if (digest := pending.pop()) not in depths:
                fetch(digest)
                link, _ = self._read_header(digest)
                depths[digest] = link.depth
                pending += [link.base] if link.base else []
        return sorted(depths, key=depths.__getitem__)

    def get_size(self, digest: str) -> int:
        """Return the uncompressed size of the blob `digest`."""
        return self._read_header(digest)[1]

    def get_blob(self, digest: str) -> bytes:
        """Return the content of the blob `digest`."""
        return (
            _decompress_cached(self, digest)
            if self.get_size(digest) <= _MAX_LINKED_BYTES
            else self._decompress_blob(digest)
        )

    def copy_to(self, digest: str, target: Path) -> None:
        """Decompress the blob `digest` into the file `target`, in chunks."""
        with target.open("wb") as file:
            file.writelines(self._iter_chunks(digest))

    def verify_blob(self, digest: str) -> None:
        """Raise CorruptBlob unless the content of the blob hashes to `digest`."""
        hasher = _HASH()
        for chunk in self._iter_chunks(digest):
            hasher.update(chunk)
        if hasher.hexdigest() != digest:
            raise self._create_corruption_error(digest)

    def _iter_chunks(self, digest: str) -> Iterator[bytes]:
        link, remaining_bytes = self._read_header(digest)
        prefix = _make_prefix(self._read_base(digest, link))
        options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: _MAX_WINDOW_LOG}
        with self.get_path(digest).open("rb") as file:
            _read_link(file)
            try:
                with zstd.ZstdFile(file, options=options, zstd_dict=prefix) as reader:
                    while remaining_bytes >= 0 and (chunk := reader.read(_CHUNK_BYTES)):
                        remaining_bytes -= len(chunk)
                        yield chunk
            except zstd.ZstdError, EOFError:
                raise self._create_corruption_error(digest) from None
        if remaining_bytes:
            raise self._create_corruption_error(digest)

    def _decompress_blob(self, digest: str) -> bytes:
        return b"".join(self._iter_chunks(digest))

    def _read_base(self, digest: str, link: _Link) -> bytes:
        """Return the content of the base that `link`, the header of blob `digest`, names; empty if it names none."""
        if not link.base:
            return b""
        base_link, base_size = self._read_header(link.base)
        if not base_link.depth < link.depth <= _MAX_CHAIN_DEPTH or base_size > _MAX_LINKED_BYTES:
            raise self._create_corruption_error(digest)
        return self.get_blob(link.base)

    def _create_corruption_error(self, digest: str) -> CorruptBlob:
        return CorruptBlob(f"the run's file {digest}.zst is damaged")


# Snapshots are written and mostly read in order, so the next base was usually decompressed recently.
_decompress_cached = lru_cache(maxsize=8)(BlobStore._decompress_blob)
