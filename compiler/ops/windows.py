"""The sliding windows of convolution and pooling."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from passlens.compiler.ir import Attrs, Shape

from .constraints import require, require_lengths
from .definition import Attr
from .eval_context import Array
from .indexing import Coordinate, apply_coordinate


def create_window_attrs(size: str | None, lhs_dilation: str | None, rhs_dilation: str | None) -> list[Attr]:
    """Return a window's attributes. The arguments are the MLIR names that differ between operations."""
    return [
        Attr("size", "ints", (), "window.size", size),
        Attr("strides", "ints", (), "window.stride", "window_strides"),
        Attr("padding", "pairs", (), "window.pad"),
        Attr("lhs_dilation", "ints", (), "window.lhs_dilate", lhs_dilation),
        Attr("rhs_dilation", "ints", (), "window.rhs_dilate", rhs_dilation),
    ]


class Window(NamedTuple):
    """A sliding window. `lhs_dilation` dilates the input, and `rhs_dilation` the window."""

    size: Shape
    strides: Shape
    padding: tuple[tuple[int, int], ...]
    lhs_dilation: Shape
    rhs_dilation: Shape

    @classmethod
    def from_attrs(cls, attrs: Attrs, size: Shape) -> "Window":
        """Return the window of `size` with the strides, padding and dilations in `attrs`, or their defaults."""
        ones = (1,) * len(size)
        padding = attrs["padding"] or ((0, 0),) * len(size)
        return cls(
            size, attrs["strides"] or ones, padding, attrs["lhs_dilation"] or ones, attrs["rhs_dilation"] or ones
        )

    def to_attrs(self) -> dict[str, Any]:
        """Return the window as attributes, in which a default value is ()."""
        values = {name: () if set(value) <= {1, (0, 0)} else value for name, value in self._asdict().items()}
        return {**values, "size": self.size}

    @property
    def extents(self) -> Shape:
        return tuple(map(get_dilated_size, self.size, self.rhs_dilation))

    def infer_output_shape(self, shape: Sequence[int]) -> Shape:
        """Verify the window against the input `shape`, and return the number of window positions in each dimension."""
        require_lengths(len(shape), **self._asdict())
        steps = self.strides + self.lhs_dilation + self.rhs_dilation
        require(min(steps, default=1) > 0, f"a window's strides and dilations {list(steps)} must be positive")
        padded = [
            low + get_dilated_size(n, step) + high
            for n, (low, high), step in zip(shape, self.padding, self.lhs_dilation)
        ]
        return tuple(
            0 if n < max(extent, 1) else (n - extent) // stride + 1
            for n, extent, stride in zip(padded, self.extents, self.strides)
        )

    def map_to_input(
        self, positions: Sequence[Array], offsets: Sequence[Array], shape: Sequence[int]
    ) -> tuple[list[Array], Array]:
        """Return the coordinates in an input of `shape` of `offsets` in the windows at `positions`, and which exist."""
        coordinates, is_inside = list[Array](), np.True_
        for d, (position, offset, size) in enumerate(zip(positions, offsets, shape)):
            coordinate = Coordinate(d, 1, -self.padding[d][0], self.lhs_dilation[d])
            dilated = position * self.strides[d] + (offset * self.rhs_dilation[d] if self.size[d] > 1 else 0)
            value, is_read = apply_coordinate(coordinate, dilated, size)
            coordinates, is_inside = [*coordinates, value], is_inside & is_read
        return coordinates, is_inside

    def pad_input(self, xp: Any, x: Array, fill: Any, first: int = 0) -> Array:
        """Return `x` dilated and padded with `fill` along the windowed axes, which start at axis `first`."""
        before, after = (0,) * first, (0,) * (x.ndim - first - len(self.size))
        low, high = ((*before, *(pair[side] for pair in self.padding), *after) for side in (0, 1))
        return pad_array(xp, x, fill, low, high, (1,) * first + self.lhs_dilation + (1,) * len(after))

    def get_sliding_view(self, xp: Any, x: Array, fill: Any, first: int = 0) -> Array:
        """Return a view of `x`, padded with `fill`, whose axes from `first` are (*positions, *window offsets, ...)."""
        last = first + len(self.size)
        positions = self.infer_output_shape(x.shape[first:last])
        x = xp.ascontiguousarray(self.pad_input(xp, x, fill, first)) if x.ndim else x
        inner = x.strides[first:last]
        position_strides = [a * b for a, b in zip(inner, self.strides)]
        element_strides = [a * b for a, b in zip(inner, self.rhs_dilation)]
        shape = (*x.shape[:first], *positions, *self.size, *x.shape[last:])
        return xp.lib.stride_tricks.as_strided(
            x, shape, (*x.strides[:first], *position_strides, *element_strides, *x.strides[last:])
        )


def get_dilated_size(size: int, dilation: int) -> int:
    """Return the extent of `size` elements that are `dilation` apart."""
    return max(size - 1, 0) * dilation + min(size, 1)


def pad_array(xp: Any, x: Array, fill: Any, low: Sequence[int], high: Sequence[int], steps: Sequence[int]) -> Array:
    """Return `x` dilated by `steps` and padded with `fill` by `low` and `high`; negative padding crops."""
    shape = tuple(a + get_dilated_size(n, step) + b for n, a, b, step in zip(x.shape, low, high, steps))
    if shape == x.shape and not any(low) and not any(high):
        return x
    result = xp.empty(shape, x.dtype)
    result[...] = fill
    source, target = [], []
    for n, start, size, step in zip(x.shape, low, shape, steps):
        first, last = max(0, -(start // step)), min(n - 1, (size - 1 - start) // step)
        if first > last:
            return result
        source.append(slice(first, last + 1))
        target.append(slice(start + first * step, start + last * step + 1, step))
    result[tuple(target)] = x[tuple(source)]
    return result
