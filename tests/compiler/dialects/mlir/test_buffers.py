"""Views, globals and ownership."""

import numpy as np
import pytest

from passlens.compiler.asm import parse_module
from passlens.compiler.runtime.execution.program import execute_module
from tests.mlir_tools import assert_evaluates_to, run_mlir_opt
from tests.support import WITHOUT_TF32

X = np.arange(24, dtype=np.float32).reshape(4, 6)
M = "memref<4x6xf32>"


def get_execution_failure(text):
    return execute_module(parse_module(text), WITHOUT_TF32).missing


def test_nested_views_match_after_expand_strided_metadata():
    part, transposed = "memref<2x3xf32, strided<[6, 2], offset: ?>>", "memref<3x2xf32, strided<[2, 6], offset: ?>>"
    row = "memref<2xf32, strided<[6], offset: ?>>"
    text = f"""func.func @main(%x: {M}, %n: index, %v: f32) {{
      %part = memref.subview %x[%n, 1] [2, 3] [1, 2] : {M} to {part}
      %turned = memref.transpose %part (i, j) -> (j, i) : {part} to {transposed}
      %row = memref.subview %turned[%n, 0] [1, 2] [1, 1] : {transposed} to {row}
      linalg.fill ins(%v : f32) outs(%row : {row})
      return
    }}"""
    expected = X.copy()
    expected[2:4, 5] = -1
    for source in (text, run_mlir_opt(text, "--expand-strided-metadata").stdout):
        assert_evaluates_to(source, [X, np.int64(2), np.float32(-1)], expected)


def test_view_beyond_allocation_is_fault():
    view = "memref<4xf32, strided<[7], offset: 3>>"
    text = f"""func.func @main(%x: {M}) -> {view} {{
      %y = memref.reinterpret_cast %x to offset: [3], sizes: [4], strides: [7] : {M} to {view}
      return %y : {view}
    }}"""
    assert "elements 3 to 24 of a buffer of 24" in get_execution_failure(text).reason


COUNTER = """
func.func private @count() -> i32 {
  %cell = memref.get_global @counter : memref<i32>
  %one = arith.constant 1 : i32
  %old = memref.atomic_rmw addi %one, %cell[] : (i32, memref<i32>) -> i32
  return %old : i32
}
func.func @main() -> i32 {
  OWN
  %a = call @count() : () -> i32
  %b = call @count() : () -> i32
  return %b : i32
}
memref.global "private" @counter : memref<i32> = dense<40>
"""


def test_mutable_global_persists_or_is_unsupported():
    assert_evaluates_to(COUNTER.replace("OWN", "%cell = memref.get_global @counter : memref<i32>"), [], 41)
    assert "persists across calls" in get_execution_failure(COUNTER.replace("OWN", "")).reason


def test_dealloc_returns_ownership_of_retained_buffers():
    text = f"""func.func @main(%x: {M}, %is_owned: i1) -> (i1, i1) {{
      %copy = bufferization.clone %x : {M} to {M}
      %r:2 = bufferization.dealloc (%copy : {M}) if (%is_owned) retain (%x, %copy : {M}, {M})
      return %r#0, %r#1 : i1, i1
    }}"""
    assert [bool(x) for x in execute_module(parse_module(text), WITHOUT_TF32, [X, np.array(True)]).outputs[:2]] == [
        False,
        True,
    ]


@pytest.mark.parametrize(("shift", "message"), [(96, None), (8, "written as another type"), (104, "does not fit")])
def test_typed_views_of_byte_buffer_reject_overlap_and_overflow(shift, message):
    text = f"""func.func @main(%x: {M}) -> {M} {{
      %bytes = memref.alloc() : memref<192xi8>
      %c0 = arith.constant 0 : index
      %shift = arith.constant {shift} : index
      %a = memref.view %bytes[%c0][] : memref<192xi8> to {M}
      %b = memref.view %bytes[%shift][] : memref<192xi8> to {M}
      %again = memref.view %bytes[%c0][] : memref<192xi8> to {M}
      memref.copy %x, %a : {M} to {M}
      linalg.negf ins(%again : {M}) outs(%b : {M})
      return %b : {M}
    }}"""
    if message:
        assert message in get_execution_failure(text).reason
    else:
        assert_evaluates_to(text, [X], -X)
