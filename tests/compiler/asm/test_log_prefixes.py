import pytest

from passlens.compiler.asm import format_module, parse_module
from passlens.compiler.asm.source_decoding import decode_source, split_parts
from passlens.compiler.errors import InputError
from tests.compiler.snapshots import LOOP

MLIR = "module {\n  func.func @main(%x: f32) -> f32 {\n\n    return %x : f32\n  }\n}\n"
MLIR_WITH_ALIASES = f'#loc = loc("a.py":1:2)\n{MLIR[:-1]} loc(#loc1)\n#loc1 = loc(unknown)\n'
LOG = f"// -----// IR Dump Before CSE (cse) //----- //\n{MLIR}\n// -----// IR Dump After CSE (cse) //----- //\n{MLIR}"
LINE_FORMATS = {
    "ansi": "\x1b[1;31m{line}\x1b[0m\x1b[K",
    "github-actions": "2027-01-06T06:15:{index:02}.1234567Z {line}",
    "gh-run-view": "build (3.14)\tRun tests\t2027-01-06T06:15:{index:02}.12Z {line}",
    "jenkins": "[2027-01-06T06:15:{index:02}.123Z] {line}",
    "docker-compose": "\x1b[36mtrainer-1  |\x1b[0m {line}",
    "journald": "Jan {index:2} 06:15:33 host python[4{index}]: {line}",
    "kubectl": "[pod/trainer-7d9f/main] {line}",
    "torchrun": "[rank0]:{line}",
    "ray": "(Worker pid=812) {line}",
    "glog": "I0106 06:15:33.{index:06} {index:7} gpu_compiler.cc:812] {line}",
    "tensorflow": "2027-01-06 06:15:33.{index:06}: I xla/service/dump.cc:51] {line}",
    "docker-build": "#12 9.{index:03} {line}",
    "buildkite": "\x1b_bk;t=17000000{index:05}\x07{line}",
    "docker-json": '{{"log":"{line}\\n","stream":"stderr"}}',
    "quotation": "> {line}",
}
GLOG = "I0106 06:15:33.000001  4312 gpu_compiler.cc:812] "


def format_lines(text, line_format):
    lines = (text.replace('"', '\\"') if '"log"' in line_format else text).splitlines()
    return "".join(line_format.format(index=i, line=line).rstrip() + "\n" for i, line in enumerate(lines))


def parse_modules(text):
    return [format_module(parse_module(part)) for part in split_parts(decode_source(text.encode(), "file"))]


@pytest.mark.parametrize("text", [LOOP, MLIR, LOG], ids=["hlo", "mlir", "log"])
@pytest.mark.parametrize("line_format", LINE_FORMATS.values(), ids=LINE_FORMATS)
def test_prefixed_text_decodes_to_clean_text(text, line_format):
    assert decode_source(format_lines(text, line_format).encode(), "file") == text


def test_hlo_modules_are_extracted_from_log_messages():
    other_message = "W0106 06:15:34.000001  4312 autotuner.cc:77] slow compilation\n"
    every_line = format_lines(f"After cse: {LOOP}", GLOG + "{line}")
    assert parse_modules(other_message + every_line + other_message + every_line) == parse_modules(LOOP) * 2
    assert parse_modules(f"{other_message}{GLOG}Module: {LOOP}{other_message}") == parse_modules(LOOP)


@pytest.mark.parametrize("module", [LOOP, MLIR, MLIR_WITH_ALIASES], ids=["hlo", "mlir", "aliases"])
@pytest.mark.parametrize("line_format", ["{line}", *LINE_FORMATS.values()], ids=["plain", *LINE_FORMATS])
def test_modules_are_extracted_from_messages_in_each_format(module, line_format):
    text = f"loading checkpoint\n{module}step 1: loss = 2.5\n{module}  compiled module @main in 3 s\n"
    assert parse_modules(format_lines(text, line_format)) == parse_modules(module) * 2


@pytest.mark.parametrize("line_format", ["{line}", GLOG + "{line}"])
def test_top_level_operations_are_not_messages(line_format):
    function = "func.func @main() {\n  return\n}\n"
    text = f"memref.global @first : memref<2xf32>\n{function}memref.global @last : memref<2xf32>\n"
    assert decode_source(format_lines(text, line_format).encode(), "file") == text


def test_error_in_prefixed_module_keeps_its_line():
    damaged = "started\n" + format_lines(LOOP.replace("tanh(v)", "tanh(w)"), GLOG + "{line}")
    with pytest.raises(InputError, match=":11:"):
        parse_modules(damaged)


def test_truncated_second_module_is_an_error():
    for text in (LOOP + LOOP[:-60], MLIR + MLIR[:-20]):
        with pytest.raises(InputError):
            parse_modules(format_lines(text, GLOG + "{line}"))


@pytest.mark.parametrize("text", [f"// CHECK: HloModule decay\n// CHECK: add\n{LOOP}", f'text = R"({LOOP})";\n'])
def test_comments_and_string_literals_are_not_prefixes(text):
    assert decode_source(text.encode(), "file") == text
