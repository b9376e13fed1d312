"""Cholesky factorization, triangular solves, and helpers that run LAPACK on batches of matrices."""

import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from passlens.compiler.ir import Op, TensorType, TupleType, Type
from passlens.compiler.ops.constraints import require
from passlens.compiler.ops.custom_calls import create_placeholder, parse_backend_config
from passlens.compiler.ops.definition import Attr
from passlens.compiler.ops.dialect import Dialect
from passlens.compiler.ops.eval_context import Array, EvalContext, Value

dialect = Dialect()

HostArray = NDArray[Any]
_TRANSPOSES = ("NO_TRANSPOSE", "TRANSPOSE", "ADJOINT")


def get_lapack_targets(real: str, complex: str = "") -> list[str]:
    """Return JAX's custom call targets for the LAPACK routine `real` and its `complex` variant."""
    return [f"lapack_{letter}{real if letter in 'sd' else complex or real}_ffi" for letter in "sdcz"]


def get_solver_targets(*names: str) -> list[str]:
    """Return JAX's cuSOLVER and hipSOLVER custom call targets for the routines `names`."""
    return [f"{platform}solver_{name}_ffi" for platform in ("cu", "hip") for name in names]


def get_routine(name: str, x: Array, library: str = "lapack") -> Callable[..., Any]:
    """Return the routine `name` of SciPy's `library` for the dtype of `x`. JAX calls the same one on a CPU."""
    find = getattr(importlib.import_module("scipy.linalg"), f"get_{library}_funcs")
    function: Callable[..., Any] = find(name, dtype=x.dtype)
    return function


def map_matrices(ctx: EvalContext, solve: Callable[..., Sequence[Any]], *operands: Array) -> tuple[Array, ...]:
    """Apply `solve` on the host to each matrix of `operands`, batched like the first, and stack its results."""
    batch = operands[0].shape[:-2]
    count = math.prod(batch)
    if not operands[0].size:
        return tuple(
            create_placeholder(ctx, index)
            for index in range(len(ctx.op.type.elements) if isinstance(ctx.op.type, TupleType) else 1)
        )
    flat = [ctx.device.to_host(x).reshape(count, *x.shape[len(batch) :]) for x in operands]
    columns = [np.array(column) for column in zip(*map(solve, *flat))]
    return tuple(ctx.xp.asarray(x.reshape(batch + x.shape[1:])) for x in columns)


def is_lower(op: Op) -> bool:
    """Return whether the custom call `op` uses the lower triangle."""
    config = parse_backend_config(op)
    return config["uplo"] == str(ord("L")) if "uplo" in config else config.get("lower") == "true"


def _require_square(x: TensorType) -> None:
    require(x.rank >= 2 and x.shape[-1] == x.shape[-2] and x.dtype.is_inexact, f"{x} is not a square float matrix")


def _factor_cholesky(ctx: EvalContext, x: Array, lower: bool) -> tuple[Array, ...]:
    """Return the Cholesky factor of `x`, with zeros in the other triangle, and LAPACK's status."""
    potrf = get_routine("potrf", x)
    return map_matrices(ctx, lambda matrix: potrf(matrix, lower), x)


@dialect.define_op("cholesky", attrs=[Attr("lower", "bool", False)], syntax="{operands}<<, lower = {lower}>> :same")
def _infer_cholesky_type(op: Op, x: TensorType) -> Type:
    _require_square(x)
    return x


@_infer_cholesky_type.define_eval
def _evaluate_cholesky(ctx: EvalContext, x: Array) -> Array:
    """A matrix that is not positive definite gives NaN, as in XLA."""
    if not x.size:
        return x
    factor, status = _factor_cholesky(ctx, x, ctx.attrs["lower"])
    return ctx.xp.where(status[..., None, None] == 0, factor, np.nan)


@dialect.custom_calls.register_handler(*get_lapack_targets("potrf"), *get_solver_targets("potrf"))
def _evaluate_potrf(ctx: EvalContext, x: Array) -> Value:
    """The other triangle keeps its input values."""
    factor, status = _factor_cholesky(ctx, x, is_lower(ctx.op))
    other = ctx.xp.triu(x, 1) if is_lower(ctx.op) else ctx.xp.tril(x, -1)
    return factor + other, status


@dialect.custom_calls.register_handler("__cusolver$cholesky")
def _evaluate_cusolver_cholesky(ctx: EvalContext, x: Array) -> Value:
    factor, status = _evaluate_potrf(ctx, x)
    return factor, create_placeholder(ctx, 1), status


def _solve_triangular(
    ctx: EvalContext, a: Array, b: Array, left_side: bool, lower: bool, unit_diagonal: bool, transpose: str
) -> Array:
    if not b.size:
        return b
    if a.shape[-1] != a.shape[-2] or a.shape[-1] != b.shape[-2 if left_side else -1]:
        raise ValueError(f"the shapes {a.shape} and {b.shape} are incompatible")
    trsm = get_routine("trsm", b, "blas")
    flags = int(not left_side), lower, _TRANSPOSES.index(transpose), unit_diagonal
    return map_matrices(ctx, lambda matrix, right: [trsm(1, matrix, right, *flags)], a, b)[0]


@dialect.define_op(
    "triangular-solve",
    attrs=[
        *(Attr(name, "bool", False, is_always_written=True) for name in ("left_side", "lower", "unit_diagonal")),
        Attr("transpose_a", "enum", "NO_TRANSPOSE", enum="transpose", choices=_TRANSPOSES, is_always_written=True),
    ],
)
def _infer_triangular_solve_type(op: Op, a: TensorType, b: TensorType) -> Type:
    _require_square(a)
    is_valid = a.rank == b.rank and a.shape[:-1] == (*b.shape[:-2], b.shape[-2 if op.attrs["left_side"] else -1])
    require(is_valid and a.dtype is b.dtype, f"the matrix {a} does not match the right-hand side {b}")
    return b


_infer_triangular_solve_type.define_eval(lambda ctx, a, b: _solve_triangular(ctx, a, b, *ctx.attrs.values()))


@dialect.custom_calls.register_handler(*get_lapack_targets("trsm"))
def _evaluate_trsm(ctx: EvalContext, a: Array, b: Array, scale: Array = 1) -> Array:
    side, triangle, diagonal, transpose = (
        chr(int(parse_backend_config(ctx.op)[key])) for key in ("side", "uplo", "diag", "trans_x")
    )
    return _solve_triangular(
        ctx, a, b * scale, side == "L", triangle == "L", diagonal == "U", _TRANSPOSES["NTC".index(transpose)]
    )


@dialect.custom_calls.register_handler("__cublas$triangularSolve")
def _evaluate_cublas_triangular_solve(ctx: EvalContext, a: Array, b: Array) -> Value:
    config = parse_backend_config(ctx.op)
    left_side, lower, unit_diagonal = (config.get(key) == "true" for key in ("left_side", "lower", "unit_diagonal"))
    solution = _solve_triangular(ctx, a, b, left_side, lower, unit_diagonal, config["transpose_a"])
    return solution, create_placeholder(ctx, 1)


@dialect.custom_calls.register_handler(*get_lapack_targets("gtsv"), "cusparse_gtsv2_ffi", "hipsparse_gtsv2_ffi")
def _evaluate_tridiagonal_solve(ctx: EvalContext, below: Array, diagonal: Array, above: Array, b: Array) -> Value:
    """The LAPACK target also returns the overwritten diagonals and a status."""
    gtsv = get_routine("gtsv", b)

    def solve_system(right: HostArray, below: HostArray, diagonal: HostArray, above: HostArray) -> Sequence[HostArray]:
        if len(diagonal) == 1:
            return right / diagonal, np.array(diagonal[0] == 0, np.int32)
        solution: Sequence[HostArray] = gtsv(below[1:], diagonal, above[:-1], right)[3:]
        return solution

    x, status = map_matrices(ctx, solve_system, b, below, diagonal, above)[-2:]
    return (below, diagonal, above, x, status) if ctx.attrs["target"].startswith("lapack") else x


@dialect.custom_calls.register_handler(*get_solver_targets("syrk"))
def evaluate_symmetric_product(ctx: EvalContext, a: Array, c: Array, alpha: Array, beta: Array) -> Array:
    """Return `c` with its lower triangle replaced by that of alpha * a @ a.T + beta * c."""
    xp, a = ctx.xp, a.swapaxes(-1, -2) if parse_backend_config(ctx.op).get("transpose") == "true" else a
    return xp.tril(alpha * (a @ a.swapaxes(-1, -2)) + xp.where(beta == 0, 0, beta * c)) + xp.triu(c, 1)


@dialect.custom_calls.register_handler("cu_cholesky_update_ffi", "hip_cholesky_update_ffi")
def evaluate_cholesky_update(ctx: EvalContext, factor: Array, vector: Array) -> Value:
    """Return the upper factor of factor.T @ factor + outer(vector, vector), by one Givens rotation for each row."""
    xp, factor, vector = ctx.xp, factor.copy(), vector.copy()
    for k in range(len(vector)):
        row, rest, norm = factor[k, k:], vector[k:], xp.hypot(factor[k, k], vector[k])
        cosine, sine = xp.where(rest[0] == 0, 1, row[0] / norm), xp.where(rest[0] == 0, 0, rest[0] / norm)
        factor[k, k:], vector[k:] = cosine * row + sine * rest, cosine * rest - sine * row
    return factor, create_placeholder(ctx, 1)
