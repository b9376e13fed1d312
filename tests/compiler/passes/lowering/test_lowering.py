"""Each pass of `lower` preserves values, and its snapshot round-trips and gets the correct verdict."""

import re
import shutil
import subprocess

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from passlens.compiler.analysis.liveness import Liveness
from passlens.compiler.asm import format_module, parse_module
from passlens.compiler.errors import ProgramFault
from passlens.compiler.passes.kernels.index_expressions import (
    Index,
    Shifted,
    Variable,
    create_index,
    delinearize_index,
    linearize_index,
    sum_weighted,
)
from passlens.compiler.passes.pass_manager import PIPELINES
from passlens.compiler.profiling.kernel_info import get_peak_bytes, list_kernels
from tests.compiler.passes.fusions import draw_fusible_module, draw_large_reduction, treat_arrays_as_large
from tests.compiler.passes.strategies import HloBuilder, sizes
from tests.compiler.runtime.cuda.workloads import WORKLOADS
from tests.support import apply_passes, assert_preserves_values, evaluate_module, trace_passes

MLIR_OPT = shutil.which("mlir-opt") or shutil.which("/usr/lib/llvm-22/bin/mlir-opt")
LOWER = PIPELINES["lower"]
SHAPES = st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=4)


def get_passes_through(last, before="fusion"):
    return ",".join([*filter(None, [before]), *LOWER[: LOWER.index(last) + 1]])


def evaluate_index(index, variables):
    def evaluate_base(x):
        if isinstance(x, Shifted):
            return x.sign * evaluate_index(x.source, variables) + x.offset
        return evaluate_index(x, variables) if isinstance(x, Index) else variables[x.name]

    return (
        sum(evaluate_base(digit.base) // digit.divisor % digit.size * weight for digit, weight in index.terms)
        + index.offset
    )


@given(st.data(), SHAPES)
def test_symbolic_indices_follow_reshapes_and_transposes(data, shape):
    size = int(np.prod(shape))
    lanes = data.draw(st.sampled_from([n for n in (1, 2, 3, 4) if size % n == 0]))
    index = sum_weighted(
        [(create_index(Variable("thread", size // lanes)), lanes), (create_index(Variable("lane", lanes)), 1)]
    )
    expected = np.arange(size)
    for _ in range(3):
        shape, order = (data.draw(st.permutations(x)) for x in (shape, range(len(shape))))
        position = delinearize_index(index, tuple(shape))
        index = linearize_index([position[d] for d in order], tuple(shape[d] for d in order))
        expected = np.ravel_multi_index(
            [np.unravel_index(expected, shape)[d] for d in order], [shape[d] for d in order]
        )
    variables = {"thread": np.arange(size) // lanes, "lane": np.arange(size) % lanes}
    np.testing.assert_array_equal(evaluate_index(index, variables), expected)


@given(SHAPES)
def test_reshape_emits_no_index_arithmetic(shape):
    index = create_index(Variable("thread", int(np.prod(shape))))
    assert linearize_index(delinearize_index(index, tuple(shape)), tuple(shape)) == index


@pytest.mark.parametrize("last", [name for name in LOWER if name not in ("split-reductions", "gemm-to-lmhlo")])
@given(draw_fusible_module(), st.sampled_from(["fusion", "optimize", ""]))
def test_each_pass_preserves_values(last, source, before):
    assert_preserves_values(source, get_passes_through(last, before))


@given(draw_fusible_module())
def test_the_mappings_for_large_arrays_preserve_values(source):
    with treat_arrays_as_large():
        assert_preserves_values(source, "optimize,lower")


@given(draw_fusible_module())
def test_fusible_module_lowers_to_kernels_and_agrees(source):
    assert {kernel["role"] for kernel in list_kernels(apply_passes(source, "optimize,lower"))} <= {"kernel"}
    assert trace_passes(source, "optimize,lower")["verdict"] == "agrees"


@pytest.mark.parametrize("last", ["split-reductions", LOWER[-1]])
@settings(max_examples=settings().max_examples // 2)
@given(draw_large_reduction())
def test_large_reductions_preserve_values(last, source):
    assert_preserves_values(source, get_passes_through(last))


@given(st.lists(sizes, max_size=2), sizes, sizes, sizes, st.booleans(), st.booleans())
def test_lmhlo_gemm_is_bitwise_identical(batch, rows, columns, depth, is_transposed, has_addend):
    hlo, rank = HloBuilder(), len(batch)
    lhs = hlo.add_parameter([*batch, depth, rows] if is_transposed else [*batch, rows, depth])
    rhs = hlo.add_op("reshape", [*batch, depth, columns], hlo.add_parameter([int(np.prod(batch)) * depth * columns]))
    numbers = {f"{side}_batch_dims": list(range(rank)) for side in ("lhs", "rhs")}
    numbers |= {"lhs_contracting_dims": [rank + (not is_transposed)], "rhs_contracting_dims": [rank]}
    result = hlo.add_op("dot", [*batch, rows, columns], lhs, rhs, **numbers)
    if has_addend:
        result = hlo.add_elementwise("add", result, hlo.add_parameter([*batch, rows, columns]))
    with_calls = apply_passes(hlo.format_module(result), "gemm-rewriter")
    lowered = assert_preserves_values(with_calls, get_passes_through("gemm-to-lmhlo", ""), exactly=True)
    assert "__cublas$gemm" not in format_module(lowered)


@given(draw_fusible_module(["f32"]))
def test_schedule_never_increases_peak_memory_and_arena_covers_it(source):
    before, scheduled = (apply_passes(source, passes).entries[0].body for passes in ("dce", "dce,schedule"))
    min_bytes = Liveness(scheduled).compute_peak_bytes(scheduled.ops)
    assert min_bytes <= Liveness(before).compute_peak_bytes(before.ops)
    assert (get_peak_bytes(apply_passes(source, "dce,hlo-to-stablehlo,schedule,assign-buffers")) or 0) >= min_bytes


CHAIN = """ENTRY main {
  x = f32[64] parameter(0)
  a = f32[64] sine(x)
  b = f32[64] cosine(a)
  c = f32[64] sine(b)
  ROOT d = f32[64] add(c, a)
}"""


@pytest.mark.parametrize("last", ["assign-buffers", "fusions-to-kernels"])
def test_premature_buffer_reuse_is_reported(last):
    corrupted = re.sub(
        r"passlens.offset = 512",
        "passlens.offset = 0",
        format_module(apply_passes(CHAIN, get_passes_through(last, ""))),
    )
    with pytest.raises(ProgramFault, match=r"is used after .* was assigned its memory"):
        evaluate_module(corrupted)


def test_identical_kernels_are_shared_and_names_round_trip():
    lowered = apply_passes(CHAIN, "lower")
    launches = {op.name: op for op in lowered.iter_ops() if op.kind == "gpu.launch"}
    assert launches["a"].regions == launches["c"].regions != launches["b"].regions
    lowered = apply_passes(CHAIN, "optimize,lower")
    names = [[kernel["name"] for kernel in list_kernels(x)] for x in (lowered, parse_module(format_module(lowered)))]
    assert names[0] == names[1] == ["sin-add-fusion.1"]


def test_lowering_is_idempotent():
    lowered = apply_passes(CHAIN, "lower")
    assert apply_passes(lowered, "lower") is lowered


@pytest.mark.skipif(not MLIR_OPT, reason="mlir-opt is not installed")
@pytest.mark.parametrize("last", LOWER[-2:])
@pytest.mark.parametrize("name", WORKLOADS)
def test_mlir_opt_accepts_the_kernels(name, last):
    source = re.sub(r"ROOT all = \((.*)\) tuple", r"ROOT all = \1 negate", WORKLOADS[name]("bf16", 4100, 520))
    text = format_module(apply_passes(source, get_passes_through(last)))
    process = subprocess.run([MLIR_OPT, "--allow-unregistered-dialect"], input=text, text=True, capture_output=True)
    assert "gpu.launch" in process.stdout, process.stderr
