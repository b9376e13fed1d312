"""The custom calls that JAX and XLA:GPU emit for CUDA, checked by the identities that their results satisfy."""

import re

import numpy as np
import pytest

from passlens.compiler.asm import parse_module
from tests.compiler.dialects.helpers import build_hlo_entry, evaluate_to_lists, execute_text
from tests.support import evaluate_module

A = np.random.default_rng(0).standard_normal((4, 4)).astype(np.float32)
DEFINITE = A @ A.T + np.eye(4, dtype=np.float32)
MATRIX, VECTOR = "f32[4,4]", "f32[4]"


def run_custom_call(target, results, *operands, config="{}", **options):
    names = {"f": "f32", "i": "s32", "u": "u32"}
    types = [f"{names[x.dtype.kind]}[{','.join(map(str, x.shape))}]" for x in operands]
    lines = [f"p{n} = {type} parameter({n})" for n, type in enumerate(types)]
    names_text = ", ".join(f"p{n}" for n in range(len(operands)))
    root = f'r = {results} custom-call({names_text}), custom_call_target="{target}", backend_config={config}'
    return evaluate_module(build_hlo_entry(*lines, root), *operands, **options)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-5)


def test_cholesky_and_triangular_solve_reconstruct_input(platform):
    factor, status = run_custom_call(
        "cusolver_potrf_ffi", f"({MATRIX}, s32[])", DEFINITE, config="{lower = true}", platform=platform
    )
    assert_close(np.tril(factor) @ np.tril(factor).T, DEFINITE)
    config = '{"left_side":true,"lower":true,"transpose_a":"TRANSPOSE","unit_diagonal":false}'
    x, _ = run_custom_call(
        "__cublas$triangularSolve", f"({MATRIX}, s8[0])", factor, A, config=config, platform=platform
    )
    assert_close(np.tril(factor).T @ x, A)
    assert status == 0


def test_lu_factors_reconstruct_input(platform):
    lu, pivots, _ = run_custom_call("cusolver_getrf_ffi", f"({MATRIX}, s32[4], s32[])", A, platform=platform)
    (order,) = run_custom_call("cu_lu_pivots_to_permutation", "s32[4]", pivots - 1, platform=platform)
    assert_close((np.tril(lu, -1) + np.eye(4)) @ np.triu(lu), A[order])


def test_qr_factors_reconstruct_input(platform):
    packed, scales = run_custom_call("cusolver_geqrf_ffi", f"({MATRIX}, {VECTOR})", A, platform=platform)
    (q,) = run_custom_call("cusolver_orgqr_ffi", MATRIX, packed, scales, platform=platform)
    assert_close(q @ np.triu(packed), A)
    config = "{left = true, transpose = true}"
    assert_close(run_custom_call("cusolver_ormqr_ffi", MATRIX, packed, scales, A, config=config)[0], np.triu(packed))


@pytest.mark.parametrize("is_float64", [False, True])
def test_eigh_and_svd_reconstruct_input(is_float64, platform):
    options = {"platform": platform, "is_float64": is_float64}
    results = f"({MATRIX}, {VECTOR}, s32[])"
    vectors, values, _ = run_custom_call("cusolver_syevd_ffi", results, DEFINITE, config="{lower = true}", **options)
    assert_close(vectors * values @ vectors.T, DEFINITE)
    results, config = f"({MATRIX}, {VECTOR}, {MATRIX}, {MATRIX}, s32[])", "{compute_uv = true, full_matrices = false}"
    _, values, u, v, _ = run_custom_call("cusolver_gesvdj_ffi", results, A, config=config, **options)
    assert_close(u * values @ v.T, A)
    _, values, u, adjoint, _ = run_custom_call("cusolver_gesvd_ffi", results, A, config=config, **options)
    assert_close(u * values @ adjoint, A)


def test_float64_eigenvectors_are_stable_under_perturbation():
    """For a repeated eigenvalue, LAPACK may return any basis."""
    q = np.linalg.qr(A)[0]
    matrix, results = q * np.float32([1, 1, 1, 3]) @ q.T, f"({MATRIX}, {VECTOR}, s32[])"
    one, other = (
        run_custom_call("cusolver_syevd_ffi", results, x, is_float64=True)[0]
        for x in (matrix, matrix + DEFINITE * 1e-7)
    )
    assert_close(one, other)


def test_threefry_matches_published_test_vector(platform):
    words = [np.uint32([word]) for word in (0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3)]
    actual = run_custom_call("cu_threefry2x32_ffi", "(u32[1], u32[1])", *words, platform=platform)
    assert [int(x[0]) for x in actual] == [0xC4923A9C, 0x483DF7A0]


def test_sort_calls_with_scratch_results_are_stable(platform):
    keys, indices = np.float32([0, 3, -0.0, 3, -1]), np.arange(5, dtype=np.int32)
    results, config = "(f32[5], s32[5], u8[9])", "{descending = true, batch_size = 1 : i64}"
    assert run_custom_call("xla.gpu.ext.cub_sort_pairs", results, keys, indices, config=config)[1].tolist() == [
        1,
        3,
        0,
        2,
        4,
    ]
    assert run_custom_call("__gpu$TopK", "(f32[2], s32[2], u8[9])", keys, platform=platform)[1].tolist() == [1, 3]


@pytest.mark.parametrize(
    ("target", "results", "message"),
    [
        ("my_kernel", "f32[2]", "does not know the custom call 'my_kernel'"),
        ("cusolver_getrf_ffi", "f32[2]", "with these operands, options and results"),
        ("xla_ffi_python_cpu_callback", "(f32[2])", "calls a Python function"),
    ],
)
def test_unsupported_custom_call_reports_reason(target, results, message):
    text = build_hlo_entry("x = f32[2] parameter(0)", f'r = {results} custom-call(x), custom_call_target="{target}"')
    assert message in execute_text(text).missing.reason


def test_uncommon_custom_calls_match_jax():
    jax = pytest.importorskip("jax")
    jnp = jax.numpy

    def compute_outputs(a):
        jax.debug.print("{}", a[0, 0])
        values, vectors = jnp.linalg.eig(a)
        bands = a[0].at[0].set(0), a[1] + 9, a[2].at[-1].set(0)
        rows = jax.lax.ragged_dot(a, jnp.stack([a, a.T]), jnp.array([1, 3]))
        solved = jax.lax.linalg.tridiagonal_solve(*bands, a), jax.scipy.linalg.qr(a, pivoting=True)
        return values, abs(vectors), solved, rows, jax.lax.approx_max_k(a, 2)

    lowered = jax.jit(compute_outputs).lower(A)
    for actual, expected in zip(
        evaluate_module(lowered.as_text(), A), jax.tree.leaves(compute_outputs(jnp.asarray(A))), strict=True
    ):
        assert_close(actual, expected)


def test_export_with_symbolic_sizes_matches_jax():
    jax = pytest.importorskip("jax")

    def compute_outputs(x):
        bits = jax.random.bits(jax.random.key(1, impl="rbg"), x.shape)
        return jax.numpy.cumsum(x, 0), jax.lax.top_k(x.T, x.shape[0] - 1), bits, x.reshape(-1)[::2]

    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4", constraints=["n >= 2"]), np.float32)
    module = parse_module(jax.export.export(jax.jit(compute_outputs))(shape).mlir_module())
    for actual, expected in zip(evaluate_module(module, A[:3]), jax.tree.leaves(compute_outputs(A[:3])), strict=True):
        assert_close(actual, expected)
    with pytest.raises(AssertionError, match=re.escape("break a constraint")):
        evaluate_to_lists(module, A[:1])
