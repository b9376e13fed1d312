"""Generates seeded inputs when the user supplies none."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from passlens.compiler.analysis.entry_signature import InputSlot
from passlens.compiler.ir import DYNAMIC, DType, Module, Shape
from passlens.compiler.ops.numerics import narrow_to_type
from passlens.compiler.runtime.interpreter.devices import CPU

from .input_constraints import InputConstraint, infer_input_constraints
from .npz import HostArray

DYNAMIC_SIZE = 4
_INTEGER_BOUND = 8
_TRIP_COUNT_RANGE = 3, 6


def _generate_integers(
    random: np.random.Generator, shape: Shape, dtype: DType, constraint: InputConstraint
) -> HostArray:
    low, high = _TRIP_COUNT_RANGE if constraint.is_loop_bound else (int(constraint.is_positive), _INTEGER_BOUND)
    if constraint.bound is not None:
        high = min(high, constraint.bound) if constraint.is_loop_bound else max(constraint.bound, low + 1)
    high = min(high, dtype.limits[1] + 1)
    return random.integers(min(low, high - 1), high, shape)


def _generate_floats(random: np.random.Generator, shape: Shape, constraint: InputConstraint) -> HostArray:
    # Weights scaled by their fan-in keep a deep model's activations near 1.
    scale = 1 / math.sqrt(max(math.prod(shape[:-1]), 1))
    if constraint.bound is not None and not constraint.is_positive:
        return random.uniform(0, constraint.bound - 1, shape)
    if constraint.is_above_one or constraint.is_loop_bound:
        return random.uniform(1.25, 2.5, shape)
    if constraint.is_positive:
        return scale * random.uniform(0.25, 0.75, shape)
    return scale * (random.uniform(-0.9, 0.9, shape) if constraint.is_below_one else random.standard_normal(shape))


def generate_array(slot: InputSlot, constraint: InputConstraint, random: np.random.Generator) -> HostArray:
    """Return a random array for `slot` that satisfies `constraint`, in its compute dtype."""
    dtype = slot.type.dtype
    shape = tuple(DYNAMIC_SIZE if size == DYNAMIC else size for size in slot.type.shape)
    values = (
        _generate_floats(random, shape, constraint)
        if dtype.is_inexact
        else _generate_integers(random, shape, dtype, constraint)
    )
    if dtype.kind == "complex":
        values = values + 1j * _generate_floats(random, shape, InputConstraint())
    if constraint.is_definite and dtype.is_inexact and len(shape) > 1 and shape[-1] == shape[-2]:
        values = values @ values.conj().mT + np.eye(shape[-1])
    array: HostArray = narrow_to_type(CPU, np.asarray(values), dtype)
    return array


def generate_candidate_inputs(module: Module, slots: Sequence[InputSlot], seed: int = 0) -> Iterator[list[HostArray]]:
    """Yield input sets to try until the outputs are finite: as constrained, then with all floats positive."""
    constraints = infer_input_constraints(module, slots)
    for positive in (False, True):
        random = np.random.default_rng(seed)
        yield [
            generate_array(
                slot,
                constraint._replace(is_positive=True) if positive and slot.type.dtype.is_inexact else constraint,
                random,
            )
            for slot, constraint in zip(slots, constraints)
        ]
