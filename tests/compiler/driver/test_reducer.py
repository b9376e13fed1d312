import numpy as np
import pytest

from passlens.compiler.analysis.entry_signature import get_input_slots
from passlens.compiler.asm import parse_module
from passlens.compiler.driver.reducer.reproducer import build_reproducer_files, reduce_divergence
from passlens.compiler.runtime.inputs.npz import bind_arrays, read_npz
from tests.compiler.snapshots import LOOP, build_hlo, build_scaled_hlo, trace_snapshots
from tests.support import evaluate_module

CHAIN = [f"v{n + 1} = T {('sine', 'tanh')[n % 2]}(v{n})" for n in range(30)]


def reduce_and_verify(before, after):
    """Reduce the divergence, assert that the two modules disagree on their inputs, and return their texts."""
    tracer = trace_snapshots(before, after)
    files = build_reproducer_files(tracer.build_report(), reduce_divergence(tracer))
    texts = [content.decode() for name, content in files.items() if name.startswith(("before.", "after."))]
    inputs = bind_arrays(read_npz(files["inputs.npz"], ""), get_input_slots(parse_module(texts[0]).entries), "")
    assert not np.array_equal(*(evaluate_module(text, *inputs)[0] for text in texts))
    assert all(text in files["report.md"].decode() for text in texts)
    return texts


def list_op_kinds(text):
    return [op.kind for op in parse_module(text).iter_ops()]


@pytest.mark.parametrize("type", ["f32[64]", "bf16[64]"])
def test_wrong_constant_reduces_to_its_user(type):
    texts = reduce_and_verify(
        *(build_scaled_hlo(factor, "v0 = T sine(scaled)", *CHAIN, type=type) for factor in (0.75, 0.875))
    )
    assert [list_op_kinds(text) for text in texts] == [["parameter", "constant", "broadcast", "multiply"]] * 2


def test_fault_in_loop_body_reduces_without_loop():
    before, after = reduce_and_verify(LOOP, LOOP.replace("tanh", "sine"))
    assert (list_op_kinds(before), list_op_kinds(after)) == (["parameter", "tanh"], ["parameter", "sine"])


def test_wrong_trip_count_keeps_loop():
    before, after = reduce_and_verify(LOOP, LOOP[: LOOP.index("  zero =")] + "  ROOT y = f32[4] tanh(x)\n}")
    assert "while" in list_op_kinds(before)
    assert "while" not in list_op_kinds(after)


def test_instruction_bypassed_by_rewrite_is_kept():
    shared = "v0 = T sine(x)", *CHAIN, "n = T negate(v30)"
    before, after = (build_hlo(*shared, f"a = T {last}", "y = T add(a, n)") for last in ("abs(n)", "cosine(v30)"))
    before, after = reduce_and_verify(before, after)
    assert (list_op_kinds(before), list_op_kinds(after)) == (["parameter", "negate", "abs"], ["parameter", "cosine"])


def test_bitcast_keeps_operand_layout():
    lines = "e = f32[4,4]{0,1} exponential(x)", "y = f32[16]{0} bitcast(e)"
    original = build_hlo(*lines, type="f32[4,4]")
    assert all(
        "bitcast" in list_op_kinds(text) for text in reduce_and_verify(original, original.replace("{0,1}", "{1,0}"))
    )


def test_xla_parses_reduced_modules():
    pytest.importorskip("jax")
    from tests.programs.xla import parse_hlo

    for texts in (
        reduce_and_verify(LOOP, LOOP.replace("constant(5)", "constant(4)")),
        reduce_and_verify(build_scaled_hlo(2), build_scaled_hlo(3)),
    ):
        assert [parse_hlo(text).name for text in texts] == ["before", "after"]


def test_bufferized_program_yields_reproducer():
    program = """func.func @main(%x: memref<4xf32>) {
      %i = arith.constant 1 : index
      %a = memref.load %x[%i] : memref<4xf32>
      %b = arith.addf %a, %a : f32
      memref.store %b, %x[%i] : memref<4xf32>
      return
    }"""
    assert ["arith.mulf" in text for text in reduce_and_verify(program, program.replace("addf", "mulf"))] == [
        False,
        True,
    ]
