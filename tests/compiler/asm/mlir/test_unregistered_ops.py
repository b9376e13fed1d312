"""Unregistered dialects and multi-block regions."""

import pytest

from passlens.compiler.asm import format_module, parse_module
from passlens.compiler.asm.mlir.module_parser import find_instruction_lines, parse_logged_module
from passlens.compiler.errors import InputError

UNREGISTERED = """\
module {
  toy.func public @main(%arg0: !toy.ptr<f32>, %arg1: i32) attributes {noinline = false} {
    %0 = toy.load %arg0[%arg1] {note = "%5 {"} : !toy.ptr<f32> -> f32
    %1:2 = toy.loop %arg2 in 0 upto %arg1 carrying (%arg3 = %0) -> (f32, i1) {
      %3 = arith.addf %arg3, %0 : f32
      toy.yield %3, %arg2 : f32, i32
    } otherwise {
    ^bb0(%arg2: f32):
      toy.yield %arg2 : f32
    }
    toy.jump %1#1, ^bb1(%1#0 : f32), ^bb2
  ^bb1(%2: f32):
    toy.store %2, %arg0
    toy.jump ^bb2
  ^bb2:
    toy.return
  }
}
"""


def test_unregistered_values_regions_and_blocks_round_trip():
    module = parse_module(UNREGISTERED)
    ops = {op.name: op for op in module.iter_ops()}
    assert ops["load.1"].operands == ("arg0.1", "arg1.1")
    assert [len(region.params) for region in ops["loop.1"].regions] == [2, 1]
    assert ops["addf.1"].operands == ("arg3.1", "load.1")
    assert format_module(module) == UNREGISTERED
    named = format_module(module, keep_names=True)
    assert format_module(parse_module(named), keep_names=True) == named


def test_digest_depends_on_verbatim_text_but_not_on_value_names():
    def compute_digest(text):
        return parse_module(text).functions["main"].body.digest

    assert compute_digest(UNREGISTERED) == compute_digest(
        UNREGISTERED.replace("%arg3", "%carried").replace("^bb2", "^exit")
    )
    assert compute_digest(UNREGISTERED) != compute_digest(UNREGISTERED.replace("upto", "downto"))


def test_instruction_lines_match_source():
    lines = find_instruction_lines(UNREGISTERED)
    assert (lines["arg0.1"], lines["addf.1"], lines["store.1"]) == (2, 5, 13)


def test_callees_resolve_within_nested_module():
    inner = "func.func @f() {\ncall @g() : () -> ()\nreturn\n}\nfunc.func @g() {\nreturn\n}\n"
    module = parse_module(f"module {{\ntoy.device @a {{\nmodule @b {{\n{inner}}}\n}}\n{inner}}}")
    assert [function.name for function in module.entries] == ["f", "g"]
    assert module.functions["a::b::f"].body.callees == {"a::b::g"}
    assert parse_module(format_module(module)).functions.keys() == module.functions.keys()


def test_log_parser_preserves_unsupported_syntax_verbatim():
    text = "func.func @f(%x: f32) -> f32 {\n  %y = arith.negf %x saturating : f32\n  return %y : f32\n}"
    with pytest.raises(InputError, match=":2:22"):
        parse_module(text)
    module, error = parse_logged_module(text, "")
    assert error.position.line == 2
    assert "arith.negf.variant %arg0 saturating" in format_module(parse_module(format_module(module)))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("cf.br ^nowhere", "has no block"),
        ("cf.br ^next(%x : i32)\n^next:\nreturn", "block 1's arguments"),
        ("cf.br ^next\n^next:\n%y = arith.addi %x, %x : i32", "does not end in a branch"),
        ("toy.open (%x", "expected|never closed"),
    ],
)
def test_invalid_blocks_are_rejected(body, message):
    with pytest.raises(InputError, match=message):
        parse_module(f"func.func @f(%x: i32) {{\n{body}\n}}")
