"""The custom calls that JAX's LU, QR, eig, eigh and SVD lower to, on CPU and CUDA.

Eigenvectors and singular vectors are not unique, and a tiny perturbation can flip those that LAPACK returns. The
float64 reference evaluation therefore replaces them by a canonical basis that depends only on the subspaces.
"""

import importlib
from collections.abc import Sequence

import numpy as np

from passlens.compiler.ops.custom_calls import create_placeholder, get_result_types, parse_backend_config
from passlens.compiler.ops.dialect import Dialect
from passlens.compiler.ops.eval_context import Array, EvalContext, Value

from .cholesky_trsm import HostArray, get_lapack_targets, get_routine, get_solver_targets, is_lower, map_matrices

dialect = Dialect()

_DEGENERACY_TOLERANCE = 1e-5
"""Eigenvalues or singular values this close, relative to the largest, share a subspace."""
_WORKSPACE_COLUMNS = 64
"""Enough workspace columns for LAPACK to use its blocked algorithms."""


@dialect.custom_calls.register_handler(*get_lapack_targets("getrf"), *get_solver_targets("getrf"))
def _evaluate_lu(ctx: EvalContext, x: Array) -> Value:
    """Pivot indices are 1-based."""
    factors, pivots, status = map_matrices(ctx, get_routine("getrf", x), x)
    return factors, pivots + 1, status


@dialect.custom_calls.register_handler("cu_lu_pivots_to_permutation", "hip_lu_pivots_to_permutation")
def _evaluate_pivots_to_permutation(ctx: EvalContext, pivots: Array) -> Array:
    xp, size = ctx.xp, ctx.shape[-1]
    swaps = pivots.reshape(-1, pivots.shape[-1])
    rows = xp.arange(len(swaps))
    order = xp.broadcast_to(xp.arange(size), (len(swaps), size)).copy()
    for step in range(swaps.shape[1]):
        other = xp.where((swaps[:, step] >= 0) & (swaps[:, step] < size), swaps[:, step], step)
        order[rows, step], order[rows, other] = order[rows, other], order[rows, step]
    return order.reshape(*pivots.shape[:-1], size)


@dialect.custom_calls.register_handler(*get_lapack_targets("geqrf"), *get_solver_targets("geqrf"), "Qr")
def _evaluate_qr(ctx: EvalContext, x: Array) -> Value:
    geqrf = get_routine("geqrf", x)
    return map_matrices(ctx, lambda matrix: geqrf(matrix, _WORKSPACE_COLUMNS * x.shape[-1])[:2], x)


@dialect.custom_calls.register_handler(*get_lapack_targets("geqp3"), "cuhybrid_geqp3", "hiphybrid_geqp3")
def _evaluate_pivoted_qr(ctx: EvalContext, x: Array, fixed: Array) -> Value:
    if ctx.to_python(fixed.any()):
        raise ValueError("fixed pivot columns are not supported")
    geqp3 = get_routine("geqp3", x)
    return map_matrices(ctx, lambda matrix: geqp3(matrix, _WORKSPACE_COLUMNS * (x.shape[-1] + 1))[:3], x)


@dialect.custom_calls.register_handler(*get_lapack_targets("ormqr", "unmqr"), *get_solver_targets("ormqr"))
def _evaluate_ormqr(ctx: EvalContext, x: Array, scales: Array, other: Array) -> Array:
    ormqr, config = get_routine("ormqr", x), parse_backend_config(ctx.op)
    side = "L" if config["left"] == "true" else "R"
    transpose = "N" if config["transpose"] != "true" else "C" if x.dtype.kind == "c" else "T"

    def apply_reflectors(c: HostArray, matrix: HostArray, tau: HostArray) -> Sequence[HostArray]:
        return [ormqr(side, transpose, matrix[:, : len(tau)], tau, c, _WORKSPACE_COLUMNS * max(c.shape))[0]]

    return map_matrices(ctx, apply_reflectors, other, x, scales)[0]


@dialect.custom_calls.register_handler(
    *get_lapack_targets("orgqr", "ungqr"), *get_solver_targets("orgqr"), "ProductOfElementaryHouseholderReflectors"
)
def _evaluate_householder_product(ctx: EvalContext, x: Array, scales: Array) -> Array:
    if not scales.shape[-1] <= x.shape[-1] <= x.shape[-2]:
        raise ValueError(f"expected reflectors <= columns <= rows, but the shapes are {scales.shape} and {x.shape}")
    orgqr = get_routine("orgqr", x)
    return map_matrices(ctx, lambda matrix, tau: orgqr(matrix, tau, _WORKSPACE_COLUMNS * x.shape[-1])[:1], x, scales)[0]


def _create_probe_vectors(size: int, count: int) -> HostArray:
    """Return `count` pseudo-random columns of length `size`, which are unlikely to be orthogonal to an eigenvector."""
    vectors: HostArray = np.sin(np.arange(1.0, size * count + 1) ** 2).reshape(count, size).T
    return vectors


def _compute_canonical_rotation(vectors: HostArray, values: HostArray) -> HostArray:
    """Return the unitary matrix that maps the columns of `vectors` to the canonical basis of each subspace.

    That basis is the Gram-Schmidt orthonormalization of the projected probe vectors. Missing `values` count as 0.
    """
    size, count = vectors.shape
    values = np.pad(values, (0, count - len(values)))
    space = np.cumsum(abs(np.diff(values, prepend=values[0])) > _DEGENERACY_TOLERANCE * abs(values).max())
    fixed = _create_probe_vectors(size, count)
    rotation, triangle = np.linalg.qr(np.where(space[:, None] == space, vectors.conj().T @ fixed, 0))
    result: HostArray = rotation * np.sign(np.diagonal(triangle))
    return result


def _replace_non_finite(matrix: HostArray) -> tuple[HostArray, float]:
    """Return (`matrix`, 1), or (zeros, NaN) if it is not finite, since LAPACK may then not terminate."""
    return (matrix, 1) if np.isfinite(matrix).all() else (np.zeros_like(matrix), np.nan)


@dialect.custom_calls.register_handler(*get_lapack_targets("syevd", "heevd"), *get_solver_targets("syevd"))
def _evaluate_eigh(ctx: EvalContext, x: Array) -> Value:
    syevd, lower = get_routine("heevd" if x.dtype.kind == "c" else "syevd", x), is_lower(ctx.op)

    def factor_matrix(matrix: HostArray) -> Sequence[HostArray]:
        matrix, factor = _replace_non_finite(np.tril(matrix) if lower else np.triu(matrix))
        values, vectors, status = syevd(matrix, True, lower)
        if ctx.is_float64:
            vectors = vectors @ _compute_canonical_rotation(vectors, values)
        return vectors * factor, values * factor, status

    if x.shape[-1] != x.shape[-2]:
        raise ValueError(f"the matrix of shape {x.shape} is not square")
    return map_matrices(ctx, factor_matrix, x)


@dialect.custom_calls.register_handler(
    *get_lapack_targets("geev"), *(f"{p}hybrid_eig_{kind}" for p in ("cu", "hip") for kind in ("real", "comp"))
)
def _evaluate_eig(ctx: EvalContext, x: Array) -> Value:
    """Return the eigenvalues (as two parts for a real `x`), the left and right eigenvectors, and the status."""
    eig = importlib.import_module("scipy.linalg").eig
    needs_vectors = any(
        parse_backend_config(ctx.op).get(key) in (str(ord("V")), "true")
        for key in ("compute_left", "compute_right", "left", "right")
    )

    def factor_matrix(matrix: HostArray) -> Sequence[HostArray]:
        matrix, factor = _replace_non_finite(matrix)
        values, *vectors = (
            eig(matrix, left=True, right=True) if needs_vectors else (eig(matrix, right=False), matrix, matrix)
        )
        if ctx.is_float64:
            vectors = [v * np.exp(-1j * np.angle(_create_probe_vectors(len(v), 1)[:, 0] @ v)) for v in vectors]
        parts = [values] if x.dtype.kind == "c" else [values.real, values.imag]
        return *(part * factor for part in (*parts, *vectors)), np.zeros((), np.int32)

    return map_matrices(ctx, factor_matrix, x)


@dialect.custom_calls.register_handler("cusolver_geev_ffi")
def evaluate_cusolver_eig(ctx: EvalContext, x: Array) -> Value:
    """Return the overwritten operand, the eigenvalues, the left and right eigenvectors, and the status.

    If `x` is real, the two columns of a conjugate pair hold the real and imaginary parts of its first vector.
    """
    xp, (*parts, left, right, status) = ctx.xp, _evaluate_eig(ctx, x)
    if x.dtype.kind == "c":
        return x, parts[0], left, right, status
    is_second_of_pair = parts[1][..., None, :] < 0
    packed = (xp.where(is_second_of_pair, xp.roll(v, 1, -1).imag, v.real) for v in (left, right))
    return x, parts[0] + 1j * parts[1], *packed, status


def _canonicalize_singular_vectors(left: HostArray, values: HostArray, right: HostArray) -> tuple[HostArray, HostArray]:
    """Rotate `left` and `right` to the canonical basis; a pair with a nonzero singular value rotates together."""
    paired = np.count_nonzero(values > _DEGENERACY_TOLERANCE * values[0])
    left_rotation, right_rotation = (_compute_canonical_rotation(x, values) for x in (left, right))
    right_rotation[:paired, :paired] = left_rotation[:paired, :paired]
    return left @ left_rotation, right @ right_rotation


@dialect.custom_calls.register_handler(
    *get_lapack_targets("gesdd"),
    *get_lapack_targets("gesvd"),
    *get_solver_targets("gesdd", "gesvd", "gesvdj", "gesvdp"),
)
def _evaluate_svd(ctx: EvalContext, x: Array) -> Value:
    """Return the overwritten operand, the singular values, U, V or its adjoint, and the status."""
    config, target = parse_backend_config(ctx.op), ctx.attrs["target"]
    mode = chr(int(config.get("mode", 0)))
    has_vectors = mode in "AS" or config.get("compute_uv") == "true"
    is_full = mode == "A" or config.get("full_matrices") == "true"
    gesdd = get_routine("gesvd" if target.startswith("lapack") and "gesvd" in target else "gesdd", x)

    def factor_matrix(matrix: HostArray) -> Sequence[HostArray]:
        matrix, factor = _replace_non_finite(matrix)
        left, values, adjoint, status = gesdd(matrix, has_vectors, is_full)
        right = adjoint.conj().T
        if ctx.is_float64 and has_vectors:
            left, right = _canonicalize_singular_vectors(left, values, right)
        returns_adjoint = not target.endswith(("gesvdj_ffi", "gesvdp_ffi"))
        return values * factor, left * factor, (right.conj().T if returns_adjoint else right) * factor, status

    if not x.size:
        return tuple(create_placeholder(ctx, index) for index in range(len(get_result_types(ctx.op))))
    values, left, right, status = map_matrices(ctx, factor_matrix, x)
    vectors = (left, right) if has_vectors else (create_placeholder(ctx, 2), create_placeholder(ctx, 3))
    return x, values, *(vectors[::-1] if has_vectors and config.get("transposed") == "true" else vectors), status


@dialect.custom_calls.register_handler(*get_lapack_targets("sytrd", "hetrd"), *get_solver_targets("sytrd"))
def evaluate_tridiagonal_reduction(ctx: EvalContext, x: Array) -> Value:
    """Return the reflectors, the diagonal, the off-diagonal, the reflectors' scales and the status."""
    sytrd = get_routine("hetrd" if x.dtype.kind == "c" else "sytrd", x)
    return map_matrices(ctx, lambda matrix: sytrd(matrix, is_lower(ctx.op), _WORKSPACE_COLUMNS * len(matrix)), x)
