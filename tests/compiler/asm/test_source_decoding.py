import bz2
import gzip
import importlib.util
import io
import lzma
import re

import numpy as np
import pytest
from compression import zstd

from passlens.compiler.asm import format_module, parse_module
from passlens.compiler.asm.source_decoding import decode_source, split_parts
from passlens.compiler.errors import InputError
from tests.support import evaluate_module

HLO = """HloModule m

%sum (a: f32[], b: f32[]) -> f32[] {
  %a = f32[] parameter(0)
  %b = f32[] parameter(1)
  ROOT %s = f32[] add(f32[] %a, f32[] %b)
}

ENTRY %main (x: f32[2,3]) -> f32[2] {
  %x = f32[2,3]{1,0} parameter(0), metadata={op_name="größe/変数"}
  %zero = f32[] constant(0)
  %pool = f32[2,2]{1,0} reduce-window(f32[2,3]{1,0} %x, f32[] %zero), window={size=1x2 stride=1x1}, to_apply=%sum
  ROOT %r = f32[2]{0} reduce(f32[2,2]{1,0} %pool, f32[] %zero), dimensions={1}, to_apply=%sum
}
"""
MLIR = """#loc1 = loc("größe/変数")
module @m {
  func.func public @main(%arg0: tensor<2x3xf32> loc("x")) -> tensor<2xf32> {
    %w = stablehlo.constant dense<[1.0, 2.0, 1.0]> : tensor<3xf32> loc(#loc1)
    %0 = stablehlo.dot_general %arg0, %w, contracting_dims = [1] x [0]
      : (tensor<2x3xf32>, tensor<3xf32>) -> tensor<2xf32>
    return %0 : tensor<2xf32>
  }
}
"""
X = np.arange(6, dtype=np.float32).reshape(2, 3)
ENCODERS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 after a blank line": lambda text: f"\n{text}".encode("utf-16-le"),
    "windows-1252": lambda text: text.encode("cp1252", "replace"),
    "tabs": lambda text: text.replace(" ", "\t").encode(),
    "wide gaps": lambda text: text.replace(" ", "  ").replace("\n", " \n").encode(),
    "non-breaking spaces": lambda text: text.replace(" ", "\u00a0").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "fence": lambda text: f"```mlir\n{text}```".encode(),
    "fence that is never closed": lambda text: f"```\n{text}".encode(),
    "bug report": lambda text: f"It's wrong:\n```python\nf(x)\n```\nsee\n~~~\n{text}~~~\nThanks!".encode(),
    "raw string": lambda text: f'const char* kModule = R"(\n{text})";\n'.encode(),
    "tagged raw string in a fence": lambda text: f'```c++\nauto m = R"hlo({text})hlo";\n```\n'.encode(),
    "python string": lambda text: f'module = """\\\n{text}"""\n'.encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode("utf-8-sig")),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "zstd": lambda text: zstd.compress(text.encode()),
    "zstd in two frames": lambda text: b"".join(zstd.compress(p.encode()) for p in (text[:40], text[40:])),
}


def evaluate_content(content):
    return evaluate_module(decode_source(content, "file"), X)[0].tolist()


@pytest.mark.parametrize("text", [HLO, MLIR], ids=["hlo", "mlir"])
@pytest.mark.parametrize("encoding", ENCODERS)
def test_encoded_file_evaluates_like_plain_text(text, encoding):
    assert evaluate_content(ENCODERS[encoding](text)) == [4, 16]


@pytest.mark.parametrize(
    "dropped", ["%", r"(?<=[( ])f32\[[\d,]*\](\{[\d,]*\})? (?=%)", r"(?<=\])\{[\d,]*\}", "HloModule m", r" \(\w:.*\]"]
)
def test_hlo_parses_without_optional_syntax(dropped):
    text = re.sub(dropped, "", HLO)
    assert text != HLO and evaluate_content(text.encode()) == [4, 16]


def test_non_ascii_names_round_trip():
    assert "größe/変数" in format_module(parse_module(decode_source(HLO.encode("utf-16"), "file")))


def test_error_in_fenced_module_keeps_its_line():
    with pytest.raises(InputError, match=r"^<text>:8:"):
        parse_module("Look:\n```\n" + HLO.replace("add(f32[] %a", "add(f32[] %c") + "```")


def test_fenced_modules_split_into_parts():
    text = f"Before:\n```\n{HLO}```\nAfter:\n```\n{HLO}```\n"
    assert [parse_module(part).name for part in split_parts(text)] == ["m", "m"]
    with pytest.raises(InputError, match="a second module"):
        parse_module(text)


def test_string_delimiters_in_comments_are_ignored():
    assert evaluate_content(f'// R"(ROOT)" and """ROOT"""\n{HLO}'.encode()) == [4, 16]


@pytest.mark.parametrize("encoding", ["gzip", "xz", "bzip2", "zstd"])
def test_truncated_archive_is_rejected(encoding):
    with pytest.raises(InputError, match="truncated"):
        decode_source(ENCODERS[encoding](HLO)[:-12], "file")


def test_decompression_stops_at_the_limit(set_limits):
    set_limits(max_unpacked=10**6)
    with pytest.raises(InputError, match="over the limit of 1 MB unpacked"):
        decode_source(zstd.compress(bytes(1 << 26)), "file")


def test_unknown_binary_format_is_rejected():
    with pytest.raises(InputError, match="neither text nor"):
        decode_source(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "file")


def encode_length_delimited(content):
    assert 1 << 7 <= len(content) < 1 << 14
    return bytes([0x0A, len(content) & 0x7F | 0x80, len(content) >> 7]) + content


@pytest.fixture(scope="module")
def binaries():
    jax = pytest.importorskip("jax")
    pytest.importorskip("flatbuffers")
    weights = np.float32([[1, 2, 1]] * 8).T
    function = jax.jit(lambda x: (x @ weights)[:, 0])
    lowered, bytecode = function.lower(X), io.BytesIO()
    lowered.compiler_ir().operation.write_bytecode(bytecode)
    proto, exported = lowered.compiler_ir("hlo").as_serialized_hlo_module_proto(), jax.export.export(function)(X)
    return {
        "HloModuleProto": proto,
        "HloProto": encode_length_delimited(proto),
        "MLIR bytecode": gzip.compress(bytecode.getvalue()),
        "jax.export": bytes(exported.serialize(vjp_order=1)),
    }


@pytest.mark.parametrize("format", ["HloModuleProto", "HloProto", "MLIR bytecode", "jax.export"])
def test_binary_format_is_converted_or_named_in_error(binaries, format, monkeypatch):
    assert evaluate_content(binaries[format]) == [4, 16]
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=rf"{format}.*passlens\[xla\].*save it as text"):
        decode_source(binaries[format], "file")


def test_corrupt_proto_error_names_its_format(binaries):
    with pytest.raises(InputError, match=r"looks like an HloProto.*cannot read it"):
        decode_source(binaries["HloModuleProto"][:-40], "file")
