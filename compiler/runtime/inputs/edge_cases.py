"""Variations of ordinary inputs that expose faults: ties, extreme magnitudes, stray indices and given constants."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from passlens.compiler.ir import DType, Shape
from passlens.compiler.ops.numerics import narrow_to_type
from passlens.compiler.runtime.interpreter.devices import CPU

from .input_constraints import InputConstraint
from .npz import HostArray

type FloatPattern = Literal[
    "ordinary",
    "mixed",
    "ties",
    "constants",
    "large",
    "tiny",
    "signed",
    "spike",
    "non-finite",
    "sweep",
    "uniform",
    "binary",
]
type IntegerPattern = Literal[
    "ordinary", "mixed", "constants", "small", "stray", "extreme", "sweep", "uniform", "sparse"
]
_NEIGHBORHOOD = 8
_MAX_CONSTANTS = 32
_SPARSE_FRACTION = 0.1
_MAX_COMBINED_CONSTANTS = 4
_BLOCK_SIZE = 16_381
"""A larger array repeats a block of edge cases. The size is prime, so that rows differ."""
_WHOLE_ARRAY_PATTERNS = ("large", "tiny", "spike", "non-finite")
_NON_FINITE = (np.nan, np.inf, -np.inf)
SMALL_ARRAY_SIZE = 32
"""One set of inputs does not cover the interesting values of a smaller array."""
_LARGE_SCALES, _TINY_SCALES = (8, 100, 1e4), (1e-20, 1e-8, 1e-4, 1e-12)


class InputPattern(NamedTuple):
    """How one set of inputs differs from ordinary ones."""

    floats: FloatPattern = "ordinary"
    integers: IntegerPattern = "ordinary"
    seed: int = 0
    spike_index: int = 0
    """For `spike`, the index along each axis of the elements that dominate. An odd seed makes them the smallest."""

    @property
    def is_ordinary(self) -> bool:
        return self.floats == self.integers == "ordinary"


def list_boundary_values(constants: Iterable[float]) -> list[float]:
    """Return the finite `constants` and, where they are few, the values at which two of them meet in one operation."""
    values = [x for x in dict.fromkeys(constants) if math.isfinite(x)][:_MAX_CONSTANTS]
    pairs = itertools.permutations(values, 2) if len(values) <= _MAX_COMBINED_CONSTANTS else ()
    combined = [x for a, b in pairs if a and b for x in (a + b, a - b, a / b) if math.isfinite(x)]
    return values * (1 + len(combined) // max(len(values), 1)) + combined


def list_neighbors(constants: Iterable[float]) -> list[float]:
    """Return each of `constants` and the numbers 1 away from it. `sweep` and `sparse` take one for each seed."""
    return list(dict.fromkeys(constant + step for constant in constants for step in (0, -1, 1)))


class InputVariation:
    """Varies the arrays of one set of inputs according to `pattern`."""

    def __init__(self, pattern: InputPattern, constants: Sequence[float], allows_overflow: bool) -> None:
        """Without `allows_overflow` integers stay small, since outside HLO a pass may assume that none overflows."""
        self._pattern, self._constants, self._allows_overflow = pattern, constants, allows_overflow
        self._random = np.random.default_rng(pattern.seed)
        self._float_count = 0

    def vary_array(self, ordinary: HostArray, dtype: DType, constraint: InputConstraint) -> HostArray:
        """Return a variation of `ordinary`, which satisfies `constraint`, with its shape and its type `dtype`."""
        if not ordinary.size or constraint.is_definite:
            return ordinary
        if self._pattern.floats == "uniform":
            return self._fill_array(ordinary, dtype)
        if self._pattern.floats == "spike" and ordinary.ndim and dtype.kind == "bool":
            return np.asarray((self._mark_spike(ordinary.shape) > 0) ^ bool(self._pattern.seed % 2))
        if dtype.kind == "bool":
            return np.asarray(self._random.random(ordinary.shape) < 0.5)
        pattern = self._pattern.integers if dtype.is_integer else self._pattern.floats
        if pattern == "ordinary" or (pattern == "sweep" and ordinary.size >= SMALL_ARRAY_SIZE):
            return ordinary
        if pattern == "sparse":
            return self._insert_constant(ordinary, dtype)
        if ordinary.size > _BLOCK_SIZE and pattern not in _WHOLE_ARRAY_PATTERNS:
            return np.resize(self.vary_array(ordinary.reshape(-1)[:_BLOCK_SIZE], dtype, constraint), ordinary.shape)
        if dtype.is_integer:
            varied = self._vary_integers(ordinary, dtype, constraint, pattern)
        elif dtype.kind == "float":
            largest = float(dtype.finfo.max) / 2
            varied = self._vary_floats(ordinary.astype(np.float64), dtype, constraint, pattern)
            varied = np.where(np.isfinite(varied), np.clip(varied, -largest, largest), varied)
        elif dtype.kind == "complex":
            parts = (self.vary_array(np.array(x), dtype.component, constraint) for x in (ordinary.real, ordinary.imag))
            varied = np.stack([*parts], -1).view(ordinary.dtype)[..., 0]
        else:
            return ordinary
        array: HostArray = narrow_to_type(CPU, np.asarray(varied), dtype)
        return array

    def _replace_some(self, x: HostArray, replacements: HostArray, fraction: float = 0.3) -> HostArray:
        return np.where(self._random.random(x.shape) < (0.8 if x.size < _NEIGHBORHOOD else fraction), replacements, x)

    def _insert_constant(self, x: HostArray, dtype: DType) -> HostArray:
        """Put one constant into a few elements of the integers `x`. Many sentinels would mask each other."""
        constants, (low, high) = list_neighbors(self._constants), dtype.limits
        is_chosen = self._random.random(x.shape) < max(_SPARSE_FRACTION, 1 / x.size)
        value = min(max(round(constants[self._pattern.seed % len(constants)]), low), high)
        return np.where(is_chosen, np.asarray(value, x.dtype), x)

    def _mix_patterns[T](self, vary: Callable[[T], HostArray], patterns: Sequence[T]) -> HostArray:
        arrays = [vary(pattern) for pattern in patterns]
        return np.asarray(np.choose(self._random.integers(0, len(arrays), arrays[0].shape, np.int8), arrays))

    def _insert_non_finite(self, x: HostArray) -> HostArray:
        """Seed 0 affects every array. Later ones affect one element of one array, which leaves other results finite."""
        array_index, kind = divmod(self._pattern.seed - 1, len(_NON_FINITE))
        self._float_count += 1
        if array_index < 0:
            return self._replace_some(x, self._random.choice(_NON_FINITE, x.shape))
        if array_index == self._float_count - 1:
            x.flat[self._random.integers(x.size)] = _NON_FINITE[kind]
        return x

    def _vary_floats(self, x: HostArray, dtype: DType, constraint: InputConstraint, pattern: str) -> HostArray:
        random, seed = self._random, self._pattern.seed
        if pattern == "mixed":
            patterns = ("ties", "constants", "signed", "spread")
            return self._mix_patterns(lambda other: self._vary_floats(x, dtype, constraint, other), patterns)
        if pattern == "ties":
            return random.integers(-5, 6, x.shape) / 2
        if pattern == "binary":
            return (random.random(x.shape) < (0.25, 0.75)[seed % 2]).astype(np.float64)
        if pattern == "signed":
            return np.asarray(random.uniform(-4, 4, x.shape))
        if pattern == "non-finite":
            return self._insert_non_finite(x)
        if pattern == "sweep":
            return np.full(x.shape, list_neighbors(self._constants)[seed], np.float64)
        if pattern == "constants":
            step = 2 * dtype.unit_roundoff
            near = [c * factor for c in (*self._constants, 0) for factor in (1, 1, 1 - step, 1 + step, 0.9, 1.1, -1)]
            return self._replace_some(x, random.choice(near, x.shape), 0.7)
        magnitude = float(abs(x).mean())
        unit = x / magnitude if 0 < magnitude < math.inf else x
        if pattern == "spread":
            return np.asarray(unit * 10 ** random.uniform(-14, 4, x.shape))
        if pattern == "large":
            return np.asarray(unit * _LARGE_SCALES[seed % len(_LARGE_SCALES)])
        if pattern == "tiny":
            return np.asarray(unit * max(_TINY_SCALES[seed % len(_TINY_SCALES)], float(dtype.finfo.smallest_normal)))
        return np.asarray(unit / 16 + self._mark_spike(x.shape) * 2 * (-1) ** seed)

    def _mark_spike(self, shape: Shape) -> HostArray:
        """Return, for each element, how many of its indices are the pattern's. Such slices dominate any reduction."""
        counts, index = np.zeros(shape, np.int8), self._pattern.spike_index
        for axis, size in enumerate(shape):
            if index < size:
                counts[(slice(None),) * axis + (index,)] += 1
        return counts

    def _fill_array(self, ordinary: HostArray, dtype: DType) -> HostArray:
        """Seeds 0 and 1 fill every array with 0 and -1. Later ones draw a value near a constant for each array."""
        value: float = -self._pattern.seed
        if self._pattern.seed > 1:
            value = self._random.choice([*self._constants, 0, 1, -1])
            value += self._random.choice([0, 0, 0, -1, 1]) * (1 if dtype.is_integer else abs(value) / 2)
        if dtype.kind == "bool":
            value = bool(value) if self._pattern.seed < 2 else self._random.random() < 0.5
        elif dtype.is_integer:
            value = min(max(round(value), dtype.limits[0]), dtype.limits[1])
        else:
            largest = float(dtype.component.finfo.max) / 2
            value = min(max(value, -largest), largest)
        array: HostArray = narrow_to_type(CPU, np.full(ordinary.shape, value, ordinary.dtype), dtype)
        return array

    def _vary_integers(self, x: HostArray, dtype: DType, constraint: InputConstraint, pattern: str) -> HostArray:
        random, (low, high), bound = self._random, dtype.limits, constraint.bound or _NEIGHBORHOOD
        if pattern == "sweep":
            return np.full(
                x.shape, min(max(round(list_neighbors(self._constants)[self._pattern.seed]), low), high), x.dtype
            )
        if constraint.is_loop_bound and pattern != "constants":
            return x
        if pattern == "mixed":
            patterns = ("constants", "stray", "extreme")
            return self._mix_patterns(lambda other: self._vary_integers(x, dtype, constraint, other), patterns)
        if pattern == "constants":
            near = [n for c in (*self._constants, 0) for n in range(round(c) - 1, round(c) + 2) if low <= n <= high]
            return self._replace_some(x, random.choice(np.array(near, x.dtype), x.shape), 0.7)
        if pattern == "extreme" and self._allows_overflow:
            inward = random.integers(0, min(_NEIGHBORHOOD, high) + 1, x.shape).astype(x.dtype)
            inward = inward * (random.random(x.shape) < 0.7)
            limits = np.where(random.random(x.shape) < 0.5, high - inward, low + inward)
            shifts = random.integers(0, dtype.bits // 2 + 1, x.shape).astype(x.dtype)
            anywhere = random.integers(low, high, x.shape, x.dtype, endpoint=True) >> shifts
            return self._replace_some(x, np.where(random.random(x.shape) < 0.6, limits, anywhere), 0.5)
        is_out_of_range = pattern == "stray" and self._allows_overflow
        start, stop = (-bound - 2, 2 * bound + 2) if is_out_of_range else (-2, bound + 2)
        return self._replace_some(x, random.integers(max(low, start), min(high, stop) + 1, x.shape).astype(x.dtype))
