import random
import tarfile
from pathlib import Path

import pytest

from passlens.app.store import blobs as module
from passlens.app.store.blobs import BlobStore, CorruptBlob


def iter_snapshots(count, lines=3000):
    """Yield `count` versions of a nearly incompressible text, each with one line changed."""
    rng = random.Random(0)
    text = [rng.randbytes(20).hex() for _ in range(lines)]
    for _ in range(count):
        text[rng.randrange(lines)] = rng.randbytes(20).hex()
        yield "\n".join(text).encode()


def put_all(blobs, contents):
    digest = None
    return [digest := blobs.put_blob(content, digest) for content in contents]


def test_similar_blobs_compress_well_and_decompress_independently(tmp_path):
    blobs, contents = BlobStore(tmp_path), [*iter_snapshots(150)]
    digests = put_all(blobs, contents)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 0.02 * sum(map(len, contents))
    for digest, content in zip(digests, contents):
        module._decompress_cached.cache_clear()
        assert blobs.get_blob(digest) == content
        assert len(blobs.list_with_bases([digest])) <= 65


def test_empty_blob_may_be_or_have_base(tmp_path):
    blobs, contents = BlobStore(tmp_path), [b"a", b"", b"bc", b"a"]
    assert [*map(blobs.get_blob, put_all(blobs, contents))] == contents


def test_large_blob_is_streamed_in_and_out(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_MAX_LINKED_BYTES", 1000)
    blobs, content = BlobStore(tmp_path), next(iter_snapshots(1))
    (tmp_path / "in").write_bytes(content)
    digest = blobs.put_blob(tmp_path / "in", blobs.put_blob(b"small"))
    blobs.copy_to(digest, tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == blobs.get_blob(digest) == content
    assert blobs.put_blob(content) == digest


@pytest.mark.parametrize(
    "corrupt", [lambda data: data[:-9], lambda data: data[:500] + b"?" + data[501:], lambda _: b""]
)
@pytest.mark.parametrize(
    "read", [BlobStore.get_blob, BlobStore.verify_blob, lambda blobs, x: blobs.copy_to(x, blobs.directory / "out")]
)
def test_corrupt_blob_raises(tmp_path, corrupt, read):
    blobs = BlobStore(tmp_path)
    first, second = put_all(blobs, iter_snapshots(2))
    blobs.get_path(first).write_bytes(corrupt(blobs.get_path(first).read_bytes()))
    module._decompress_cached.cache_clear()
    for digest in (first, second):
        with pytest.raises(CorruptBlob):
            read(blobs, digest)


def test_base_that_starts_like_a_trained_dictionary_is_raw_content(tmp_path):
    blobs, contents = BlobStore(tmp_path), [b"\x37\xa4\x30\xec" + text for text in iter_snapshots(2)]
    assert [*map(blobs.get_blob, put_all(blobs, contents))] == contents


def test_format_1_blobs_decode_and_compress_to_the_same_size(tmp_path):
    with tarfile.open(Path(__file__).parent / "formats" / "1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    stored_bytes = recompressed_bytes = linked_count = 0
    for index, path in enumerate(tmp_path.glob("data/runs/*/*.zst")):
        stored = BlobStore(path.parent)
        stored.verify_blob(path.stem)
        chain = stored.list_with_bases([path.stem])[-2:]
        (recompressed := BlobStore(tmp_path / str(index))).directory.mkdir()
        assert put_all(recompressed, map(stored.get_blob, chain)) == chain
        stored_bytes += path.stat().st_size
        recompressed_bytes += recompressed.get_path(path.stem).stat().st_size
        linked_count += len(chain) > 1
    assert linked_count > 10
    assert recompressed_bytes <= 1.02 * stored_bytes
