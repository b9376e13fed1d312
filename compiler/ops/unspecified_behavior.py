"""Alternative valid results of operations whose specification allows more than one."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from passlens.compiler.ir import Op, TupleType

from .definition import Unspecified
from .eval_context import Array, Value

Evaluate = Callable[[Sequence[Value]], Value]
_VECTORS = re.compile("syevd|heevd|gesdd|gesvd|geev|Eigh")
_ADJOINT, _TRANSPOSED = re.compile("gesdd|gesvd(?![jp])"), re.compile(r"transposed\W+true")


def _invert_where(xp: Any, is_unspecified: Array, value: Array) -> Array:
    return xp.where(is_unspecified, ~value, value)


def _reverse_ties(xp: Any, op: Op, operands: Sequence[Value], evaluate: Evaluate) -> Value:
    return evaluate(operands if op.attrs["is_stable"] else [xp.flip(x, op.attrs["dimension"]) for x in operands])


def _reverse_updates(xp: Any, op: Op, operands: Sequence[Value], evaluate: Evaluate) -> Value:
    count, attrs = len(operands) // 2, op.attrs
    indices, updates = operands[count], operands[count + 1 :]
    in_indices = [d for d in range(indices.ndim) if d != attrs["index_vector_dim"]]
    in_updates = [d for d in range(updates[0].ndim) if d not in attrs["window_dims"]]
    pairs = [pair for pair in zip(in_indices, in_updates) if pair[0] not in attrs["index_batching"]]
    first, second = (tuple(pair[side] for pair in pairs) for side in (0, 1))
    return evaluate([*operands[:count], xp.flip(indices, first), *(xp.flip(x, second) for x in updates)])


def _perturb_conversion(xp: Any, op: Op, operands: Sequence[Value], evaluate: Evaluate) -> Value:
    (x,), value = operands, evaluate(operands)
    if x.dtype.kind != "f" or not op.dtype.is_integer:
        return value
    low, high = op.dtype.limits
    return _invert_where(xp, ~((x > low - 1.0) & (x < high + 1.0)), value)


def _perturb_division(xp: Any, op: Op, operands: Sequence[Value], evaluate: Evaluate) -> Value:
    (x, y), value = operands, evaluate(operands)
    if not op.dtype.is_integer:
        return value
    return _invert_where(xp, (y == 0) | ((x == op.dtype.limits[0]) & (y.astype(np.int64) == -1)), value)


def _perturb_shift(xp: Any, op: Op, operands: Sequence[Value], evaluate: Evaluate) -> Value:
    return _invert_where(xp, (operands[1] < 0) | (operands[1] >= op.dtype.bits), evaluate(operands))


def _perturb_all(xp: Any, op: Op, operands: Sequence[Value], evaluate: Evaluate) -> Value:
    value = evaluate(operands)
    return value * np.nan if value.dtype.kind in "fc" else ~value


def has_free_basis(op: Op) -> bool:
    """Return whether `op` may return eigenvectors or singular vectors, which are not unique."""
    return op.kind == "custom-call" and isinstance(op.type, TupleType) and bool(_VECTORS.search(op.attrs["target"]))


def _flip_vector_signs(xp: Any, op: Op, operands: Sequence[Value], evaluate: Evaluate) -> Value:
    """Flip random signs of the vectors, which are the results with the operand's rank. U and V get the same signs."""
    value = evaluate(operands)
    if not has_free_basis(op):
        return value
    target, rank = op.attrs["target"], operands[0].ndim
    if target == "cusolver_geev_ffi":  # cuSOLVER does not specify the order of the eigenvalues
        return value[0], *(xp.roll(x, 1, -1) for x in value[1:4]), value[4]
    random = np.random.default_rng(abs(hash(float(xp.abs(operands[0]).sum()))))
    signs = xp.asarray(random.choice([-1.0, 1.0], (*operands[0].shape[:-2], 1, max(operands[0].shape[-2:]))))
    adjoint_index = (2 if _TRANSPOSED.search(repr(op.extra)) else 3) if _ADJOINT.search(target) else None

    def flip_signs(index: int, x: Array) -> Array:
        if x.dtype.kind not in "fc" or x.ndim != rank:
            return x
        return x * (signs[..., : x.shape[-2]].swapaxes(-1, -2) if index == adjoint_index else signs[..., : x.shape[-1]])

    return tuple(flip_signs(*result) for result in enumerate(value))


UNSTABLE_TIES = Unspecified(
    _reverse_ties, get_unordered_axis=lambda op: None if op.attrs["is_stable"] else op.attrs["dimension"]
)
UPDATE_ORDER = Unspecified(_reverse_updates)
RANDOM_VALUES = Unspecified(_perturb_all, is_arbitrary=True)
OUT_OF_RANGE_CONVERSION = Unspecified(_perturb_conversion, is_arbitrary=True)
INVALID_DIVISION = Unspecified(_perturb_division, is_arbitrary=True)
OVERSIZED_SHIFT = Unspecified(_perturb_shift, is_arbitrary=True)
EIGENVECTOR_SIGNS = Unspecified(_flip_vector_signs, is_backend_only=True)
