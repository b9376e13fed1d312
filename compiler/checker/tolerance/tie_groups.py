"""Finds which values an integer may take at a tie or a near tie, such as an index that an unstable sort returns."""

from collections import Counter

import numpy as np

from passlens.compiler.ops.eval_context import Array, Device, Value

from .array_comparison import are_comparable


class TieGroups:
    """While probes only permute an integer array, the values that they exchange form groups."""

    def __init__(self, device: Device) -> None:
        self._device, self._is_permuted = device, True
        self._parents: dict[int, int] = {}
        """A union-find forest of values."""

    @property
    def has_groups(self) -> bool:
        """Whether probes have exchanged elements, and done nothing else."""
        return self._is_permuted and bool(self._parents)

    def _find_root(self, value: int) -> int:
        parents = self._parents
        while (parent := parents.get(value, value)) != value:
            parents[value] = value = parents.get(parent, parent)
        return value

    def add_probe(self, value: Array, probed: Value) -> None:
        """Join the groups of the elements of `value` and those that `probed` has at the same indices."""
        self._is_permuted = self._is_permuted and are_comparable(value, probed) and value.dtype.kind in "iu"
        if not self._is_permuted:
            return
        is_moved = value != probed
        old_values, new_values = (self._device.to_host(x[is_moved]) for x in (value, probed))
        self._is_permuted = np.array_equal(np.sort(old_values), np.sort(new_values))
        for old, new in set(zip(old_values.tolist(), new_values.tolist())) if self._is_permuted else ():
            self._parents[self._find_root(old)] = self._find_root(new)

    def are_interchangeable(self, actual: Array, reference: Array) -> Array | bool:
        """Return where `actual` is in the group of `reference`, and is not a value that it has more often.

        Return True if probes did more than permute elements.
        """
        if not self.has_groups:
            return True
        find_roots = np.vectorize(self._find_root, otypes=[object])
        new, old = (self._device.to_host(x).astype(object) for x in (actual, reference))
        is_moved = new != old
        repeated = Counter(new[is_moved].tolist()) - Counter(old[is_moved].tolist())
        is_repeated = is_moved & np.vectorize(repeated.__contains__, otypes=[bool])(new)
        return self._device.xp.asarray((find_roots(new) == find_roots(old)) & ~is_repeated)


class IntegerRange:
    """The least and the greatest value that probes gave each element of an integer or Boolean array."""

    def __init__(self, device: Device) -> None:
        self._xp, self._has_many_values = device.xp, device.xp.zeros((), bool)
        self._bounds: tuple[Array, Array] | None = None

    def add_probe(self, value: Array, probed: Array) -> None:
        """Extend the ranges, which start at `value`, to `probed`."""
        low, high = self._bounds or (value, value)
        self._has_many_values = self._has_many_values | ((low != high) & (probed != low) & (probed != high))
        self._bounds = self._xp.minimum(low, probed), self._xp.maximum(high, probed)

    def contains_values(self, actual: Array, reference: Array) -> Array:
        """Return where `actual` is one of two probed values or, given more, within their range's width of it."""
        low, high = self._bounds or (reference, reference)
        x, start, stop = (array.astype(np.float64) for array in (actual, low, high))
        is_near = (x >= 2 * start - stop) & (x <= 2 * stop - start)
        return (actual == low) | (actual == high) | (self._has_many_values & is_near)
