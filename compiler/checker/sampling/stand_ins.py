"""Pseudo-random functions that stand in for an instruction which is unknown, or too costly to evaluate."""

import math
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from passlens.compiler.ir import Op, TensorType
from passlens.compiler.ops.eval_context import Array
from passlens.compiler.ops.indexing import ElementIndex, delinearize_coordinates
from passlens.compiler.ops.uninterpreted import get_call_identity

from .lazy_arrays import Budget, HashedArray, LazyArray, read_whole_array

TABLE_SIZE = 256
_SAMPLE_COUNT = 16
_NON_FINITE_STAND_IN = 1e3


def project_arrays(xp: Any, arrays: Iterable[Array]) -> float:
    """Return a random linear combination of the elements of `arrays`, compressed in magnitude."""
    random, total = np.random.default_rng(0), 0.0
    for x in arrays:
        real = (x.real + x.imag / 3 if x.dtype.kind == "c" else x).astype(np.float64).reshape(-1)
        compressed = xp.where(xp.isfinite(real), xp.arcsinh(real), _NON_FINITE_STAND_IN)
        weights = xp.asarray(random.standard_normal(x.size) / math.sqrt(max(x.size, 1)))
        total += (compressed * weights).sum().item()
    return total


def read_samples(array: LazyArray, budget: Budget) -> Array:
    """Return the elements of `array` if they are few, or else some at positions that depend only on its size."""
    if array.type.size <= TABLE_SIZE:
        return read_whole_array(array, budget)
    linear = np.random.default_rng(0).integers(0, array.type.size, _SAMPLE_COUNT)
    elements = array.read_elements(ElementIndex(delinearize_coordinates(linear, array.type.shape)))
    return np.broadcast_to(elements, linear.shape)


def create_stand_ins(op: Op, types: Sequence[TensorType], samples: Iterable[Array]) -> list[LazyArray]:
    """Return an array of each of `types` that depends on the operation of `op` and on `samples` of its operands."""
    is_call = op.kind == "custom-call"
    identity = get_call_identity(op) if is_call else repr((op.kind, dict(op.attrs), [x.digest for x in op.regions]))
    random, phase = np.random.default_rng(zlib.crc32(identity.encode())), project_arrays(np, samples)
    waves = (np.sin(random.uniform(0, 2 * np.pi, TABLE_SIZE) + phase) + 1 for _ in types)
    return [HashedArray(type, wave.astype(type.dtype.float64_dtype)) for type, wave in zip(types, waves)]
