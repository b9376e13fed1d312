"""`scf`, `affine`, and the `cf` that they are lowered to."""

import numpy as np
import pytest

from passlens.compiler.asm import parse_module
from passlens.compiler.runtime.execution.program import execute_module
from tests.mlir_tools import assert_evaluates_to, run_mlir_opt
from tests.support import WITHOUT_TF32, evaluate_module

X = np.float32([3, -1, 4, -1, 5, -9, 2])
T, M = "tensor<?xf32>", "memref<?xf32>"


def build_function(body, type, argument=T):
    """Return a `main` that runs `body`. With an empty `type`, its output is the buffer that it writes."""
    head = "".join(f"%c{n} = arith.constant {n} : index\n" for n in range(4))
    head += f"%zero = arith.constant 0.0 : f32\n%n = {argument[:6]}.dim %x, %c0 : {argument}\n"
    arrow, result = (f" -> {type}", f" %r : {type}") if type else ("", "")
    return f"func.func @main(%x: {argument}){arrow} {{\n{head}{body}\nreturn{result}\n}}"


def build_shift_loop(loop, store="%i", load="%j"):
    return f"""{loop} {{
      %j = arith.subi %i, %c1 : index
      %v = memref.load %x[{load}] : {M}
      %w = arith.addf %v, %v : f32
      memref.store %w, %x[{store}] : {M}
    }}"""


CASES = {
    "for and if": (
        f"""%r = scf.for %i = %c0 to %n step %c1 iter_args(%sum = %zero) -> f32 {{
          %v = tensor.extract %x[%i] : {T}
          %is_positive = arith.cmpf ogt, %v, %zero : f32
          %next = scf.if %is_positive -> f32 {{
            %more = arith.addf %sum, %v : f32
            scf.yield %more : f32
          }} else {{
            scf.yield %sum : f32
          }}
          scf.yield %next : f32
        }}""",
        "f32",
        14,
    ),
    "no iterations": (
        "%r = scf.for %i = %n to %c1 step %c2 iter_args(%last = %c3) -> index {\nscf.yield %i : index\n}",
        "index",
        3,
    ),
    "while": (
        """%s, %r = scf.while (%k = %n, %steps = %c0) : (index, index) -> (index, index) {
          %going = arith.cmpi ne, %k, %c0 : index
          scf.condition(%going) %k, %steps : index, index
        } do {
        ^bb0(%k: index, %steps: index):
          %half = arith.divui %k, %c2 : index
          %more = arith.addi %steps, %c1 : index
          scf.yield %half, %more : index, index
        }""",
        "index",
        3,
    ),
    "index_switch": (
        """%r = scf.index_switch %n -> index
        case 2 {
          scf.yield %c1 : index
        }
        case 7 {
          scf.yield %c2 : index
        }
        default {
          scf.yield %c3 : index
        }""",
        "index",
        2,
    ),
    "parallel with a reduction": (
        f"""%r = scf.parallel (%i) = (%c0) to (%n) step (%c2) init (%zero) -> f32 {{
          %v = tensor.extract %x[%i] : {T}
          scf.reduce(%v : f32) {{
          ^bb0(%a: f32, %b: f32):
            %sum = arith.addf %a, %b : f32
            scf.reduce.return %sum : f32
          }}
        }}""",
        "f32",
        14,
    ),
    "indices": (
        """%d:2 = affine.delinearize_index %n into (2, 4) : index, index
        %l = affine.linearize_index [%d#1, %d#0] by (4, %c3) : index
        %r = affine.max affine_map<(d)[s] -> (-d floordiv 3, (s - d) mod 4 + d ceildiv 3)>(%l)[%n]""",
        "index",
        5,
    ),
    "a loop-carried dependence": (build_shift_loop("scf.for %i = %c1 to %n step %c1"), "", 3 * 2.0 ** np.arange(7)),
    "an independent loop": (build_shift_loop("scf.for %i = %c1 to %n step %c1", "%j"), "", [*2 * X[:-1], X[-1]]),
    "a loop over two views of one buffer": (
        f"%y = memref.cast %x : {M} to memref<7xf32>\n"
        + build_shift_loop("scf.for %i = %c1 to %n step %c1").replace(
            f"load %x[%j] : {M}", "load %y[%j] : memref<7xf32>"
        ),
        "",
        3 * 2.0 ** np.arange(7),
    ),
    "partial tiles": (
        f"""affine.parallel (%t) = (0) to (symbol(%n)) step (3) {{
          affine.for %i = affine_map<(t) -> (t)>(%t) to min affine_map<(t)[n] -> (t + 3, n)>(%t)[%n] {{
            affine.if affine_set<(i) : (i mod 2 == 0)>(%i) {{
              affine.store %zero, %x[%i] : {M}
            }}
          }}
        }}""",
        "",
        [0, -1, 0, -1, 0, -9, 0],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_control_flow_matches_after_lowering_to_cf(name):
    body, type, expected = CASES[name]
    text = build_function(body, type, T if type else M)
    assert_evaluates_to(text, [X], expected)
    for extra_flags in ((), ("--canonicalize",)):
        assert_evaluates_to(
            run_mlir_opt(text, "--lower-affine", "--convert-scf-to-cf", *extra_flags).stdout, [X], expected
        )


def test_forall_inserts_partial_tiles():
    body = f"""%r = scf.forall (%i) = (0) to (%n) step (3) shared_outs(%out = %x) -> {T} {{
      %size = affine.min affine_map<(i)[n] -> (3, n - i)>(%i)[%n]
      %piece = tensor.extract_slice %x[0] [%size] [1] : {T} to {T}
      scf.forall.in_parallel {{
        tensor.parallel_insert_slice %piece into %out[%i] [%size] [1] : {T} into {T}
      }}
    }}"""
    assert_evaluates_to(build_function(body, T), [X], [3, -1, 4, 3, -1, 4, 3])


def test_block_reads_value_defined_later_in_text():
    text = """func.func @main(%x: i32) -> i32 {
      cf.br ^define
    ^use(%y: i32):
      %r = arith.muli %y, %twice : i32
      return %r : i32
    ^define:
      %twice = arith.addi %x, %x : i32
      cf.switch %x : i32, [default: ^other, 3: ^use(%x : i32)]
    ^other:
      return %twice : i32
    }"""
    assert_evaluates_to(text, [np.int32(3)], 18)
    assert_evaluates_to(text, [np.int32(4)], 8)


@pytest.mark.parametrize("lowering", [(), ("--convert-scf-to-cf",)])
def test_infinite_loop_is_fault(lowering):
    text = build_function(
        CASES["while"][0].replace("divui %k, %c2", "remui %k, %c3").replace("%steps, %c1", "%c0, %c1"), "index"
    )
    missing = execute_module(parse_module(run_mlir_opt(text, *lowering).stdout), WITHOUT_TF32, [X]).missing
    assert missing.is_fault and "never ends" in missing.reason


@pytest.mark.parametrize("lowering", [(), ("--convert-scf-to-cf",)])
def test_long_independent_loop_is_vectorized(lowering):
    text = build_function(CASES["an independent loop"][0], "", M)
    (result,) = evaluate_module(run_mlir_opt(text, *lowering).stdout, np.ones(3_000_000, "f4"))
    assert result.sum(dtype="f8") == 5_999_999


def test_out_of_bounds_access_in_one_lane_is_reported():
    text = build_function(build_shift_loop("scf.for %i = %c0 to %n step %c1", "%j"), "", M)
    assert (
        "the index is [-1], and the shape [7]" in execute_module(parse_module(text), WITHOUT_TF32, [X]).missing.reason
    )
