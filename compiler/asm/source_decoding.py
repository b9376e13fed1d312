"""Decodes a file's bytes to the text of the modules in it."""

import importlib
import io
import json
import re
from collections.abc import Iterator

from passlens.compiler.errors import InputError
from passlens.compiler.limits import UNPACKED

from .binary import convert_binary
from .log_prefixes import strip_log_prefixes

_ZSTD = "compression.zstd"
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\xfd7zXZ\0": "lzma", b"\x28\xb5\x2f\xfd": _ZSTD, b"BZh": "bz2"}
_CHUNK_BYTES = 1 << 24
_MAX_BUFFERED_BYTES = 1 << 27
_UNICODE_SPACES = "\u00a0\u2007\u2009\u202f\u3000\u200b\ufeff"
_SEPARATOR = re.compile(r"^[ \t]*// -----+[ \t]*$", re.MULTILINE)
_ONLY_COMMENTS = re.compile(r"(?:\s+|//[^\n]*)*+")
_WRAPPED = re.compile(
    r"^[ \t]*(?P<fence>```+|~~~+)[^\n`]*\n(?P<markdown>.*?)(?:(?P=fence)|\Z)"
    r'|(?<![\w."])R"(?P<tag>\w{0,16})\((?P<cpp>.*?)(?:\)(?P=tag)"|\Z)'
    r'|(?<!["\\])"""\\?(?P<python>.*?)(?:"""|\Z)',
    re.MULTILINE | re.DOTALL,
)
_MODULE_WORD = re.compile(r"\b(?:HloModule|ENTRY|ROOT|func\.func|builtin\.module)\b|\bfunc @|\bparameter\(\d")


def _iter_decompressed_chunks(content: bytes, library: str) -> Iterator[bytes]:
    module = importlib.import_module(library)
    # `zstd --long=31` needs a larger window than the default limit.
    settings = {"options": {module.DecompressionParameter.window_log_max: 31}} if library == _ZSTD else {}
    with module.open(io.BytesIO(content), **settings) as stream:
        yield from iter(lambda: stream.read(_CHUNK_BYTES), b"")


def decompress_content(content: bytes, file: str) -> bytes:
    """Return `content` decompressed if it is gzip, xz, zstd or bzip2, and otherwise unchanged. Errors name `file`."""
    library = next((name for magic, name in _COMPRESSIONS.items() if content.startswith(magic)), None)
    if library is None:
        UNPACKED.check_amount(len(content), file)
        return content
    chunks, size = [], 0
    try:
        for chunk in _iter_decompressed_chunks(content, library):
            size += len(chunk)
            UNPACKED.check_amount(size, file)
            # Large output is only counted in the first pass, so that rejecting it needs little memory.
            chunks += [chunk] * (size <= _MAX_BUFFERED_BYTES)
        return b"".join(chunks if size <= _MAX_BUFFERED_BYTES else _iter_decompressed_chunks(content, library))
    except (InputError, MemoryError):
        raise
    except ImportError:
        raise InputError(f"cannot decompress {file}: this Python lacks the module {library}") from None
    except Exception as error:  # each compression library has its own exception types
        raise InputError(f"cannot decompress {file}, which is corrupt or truncated: {error}") from None


def decode_source(content: bytes, file: str) -> str:
    """Return the text of `file`, whose `content` may be compressed, in any Unicode encoding, or in a binary format."""
    content = decompress_content(content, file)
    content = convert_binary(content, file) or content
    text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content), "replace").read()
    if not text.isascii():
        for space in _UNICODE_SPACES:
            text = text.replace(space, " ")
    if "\0" in text[:4096]:
        raise InputError(f"{file} is neither text nor a binary form of HLO or MLIR")
    return strip_log_prefixes(text)


def extract_embedded_modules(text: str) -> str:
    """Return the modules in Markdown fences, C++ raw strings or triple quotes, at their original lines, or `text`."""
    if not any(delimiter in text for delimiter in ("```", "~~~", 'R"', '"""')):
        return text
    pieces: list[str] = []
    consumed = 0
    for match in _WRAPPED.finditer(text):
        assert match.lastgroup is not None
        start, end = match.span(match.lastgroup)
        is_comment = "//" in text[max(text.rfind("\n", consumed, match.start()), consumed, start - 200) : match.start()]
        if not is_comment and _MODULE_WORD.search(text, start, end):
            line_count = text.count("\n", consumed, start)
            gap = "\n// -----" + "\n" * (line_count - 1) if pieces and line_count > 1 else "\n" * line_count
            inner = text[start:end]
            indent = " " * (start - text.rfind("\n", 0, start) - 1)
            pieces += [gap, indent, extract_embedded_modules(inner) if match["fence"] else inner]
            consumed = end
    return "".join(pieces) or text


def split_parts(text: str) -> list[str]:
    """Split `text` at `// -----` lines. Parts are padded with blank lines, so that errors keep their line numbers."""
    parts, line_count = [], 0
    for part in _SEPARATOR.split(extract_embedded_modules(text)):
        if not _ONLY_COMMENTS.fullmatch(part):
            parts.append("\n" * line_count + part)
        line_count += part.count("\n")
    return parts or [text]
