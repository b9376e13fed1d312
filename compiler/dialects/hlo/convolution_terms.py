"""The terms of single elements of a convolution y = conv(x, w), and of its gradients for x and w."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from passlens.compiler.ir import Attrs, Shape
from passlens.compiler.ops.constraints import invert_permutation, take_at
from passlens.compiler.ops.eval_context import Array
from passlens.compiler.ops.indexing import Coordinate, ElementContext, Terms, apply_coordinate
from passlens.compiler.ops.windows import Window


class Factors(NamedTuple):
    """For each requested element a row of each operand, whose inner product is that element."""

    first: Array
    second: Array
    attrs: dict[str, Any]
    """The attributes of a convolution without spatial dimensions that has a feature group for each row."""


class ConvolutionTerms:
    """Reads the two operands of the instruction of `ctx`, given the forward convolution's `attrs` and `shapes`."""

    def __init__(self, ctx: ElementContext, attrs: Attrs, shapes: Sequence[Shape]) -> None:
        """`shapes` are those of x, w and y."""
        self._ctx, self._attrs, self._labels = ctx, attrs, attrs["labels"]
        self._x, self._w, self._y = map(take_at, shapes, self._labels)
        self._window = Window.from_attrs(attrs, self._w[:-2])
        self._group_size = self._w[-1] // (attrs["feature_group_count"] * attrs["batch_group_count"])
        """The output features of one group."""

    def _reverse_offsets(self, offsets: Sequence[Array]) -> list[Array]:
        reversal = self._attrs["reversal"] or [False] * len(offsets)
        return [size - 1 - x if is_reversed else x for x, size, is_reversed in zip(offsets, self._w, reversal)]

    def _map_to_input(self, y: Sequence[Array], w: Sequence[Array]) -> tuple[list[Array], Array]:
        spatial, is_inside = self._window.map_to_input(y[1:-1], self._reverse_offsets(w[:-2]), self._x[1:-1])
        batch, feature, group = y[0], w[-2], y[-1] // self._group_size
        if self._attrs["batch_group_count"] > 1:
            batch = batch + group * self._y[0]
        if self._attrs["feature_group_count"] > 1:
            feature = feature + group * self._w[-2]
        return [batch, *spatial, feature], is_inside

    def _read_factors(
        self, terms: Terms, is_inside: Array, *operands: tuple[Sequence[int], Sequence[Array]]
    ) -> Factors:
        """`operands` gives the labels of each operand, and its coordinates in their order."""
        ctx, rows = self._ctx, []
        for position, (labels, coordinates) in enumerate(operands):
            index = ctx.index.with_coordinates(take_at(coordinates, invert_permutation(labels)))
            elements = np.where(is_inside, (x := ctx.read_operand(position, index)), np.zeros((), x.dtype))
            if position and terms.weights is not None:
                elements = elements * terms.weights.astype(x.dtype)
            rows.append(np.broadcast_to(elements, (terms.size, *ctx.index.shape)).reshape(terms.size, -1).T)
        attrs = dict.fromkeys((*Window._fields, "reversal"), ())
        labels = type(self._labels)((0, 1), (0, 1), (0, 1))
        counts = {"feature_group_count": len(rows[0]), "batch_group_count": 1}
        return Factors(rows[0], rows[1], {**attrs, **counts, "labels": labels})

    def read_forward_factors(self) -> Factors:
        """Return the factors, from x and w, of the requested elements of y."""
        y, terms = take_at(self._ctx.index.coordinates, self._labels.output), self._ctx.select_terms(self._w[:-1])
        w = [*terms.coordinates, y[-1]]
        x, is_inside = self._map_to_input(y, w)
        return self._read_factors(terms, is_inside, (self._labels.input, x), (self._labels.kernel, w))

    def read_kernel_gradient_factors(self) -> Factors:
        """Return the factors, from x and the gradient of y, of the requested elements of the gradient of w."""
        w = take_at(self._ctx.index.coordinates, self._labels.kernel)
        terms = self._ctx.select_terms((*self._y[1:-1], self._y[0]))
        y = [terms.coordinates[-1], *terms.coordinates[:-1], w[-1]]
        x, is_inside = self._map_to_input(y, w)
        return self._read_factors(terms, is_inside, (self._labels.input, x), (self._labels.output, y))

    def read_input_gradient_factors(self) -> Factors:
        """Return the factors, from the gradient of y and w, of the requested elements of the gradient of x."""
        x, window = take_at(self._ctx.index.coordinates, self._labels.input), self._window
        terms = self._ctx.select_terms((*window.size, self._group_size))
        *offsets, feature = terms.coordinates
        if self._attrs["feature_group_count"] > 1:
            feature = feature + x[-1] // self._w[-2] * self._group_size
        # The terms are in the order of the equivalent convolution, whose window is reversed.
        offsets = [size - 1 - offset for offset, size in zip(offsets, window.size)]
        positions, is_inside = list[Array](), np.True_
        for d, offset in enumerate(offsets):
            dilated = x[d + 1] * window.lhs_dilation[d] - offset * window.rhs_dilation[d]
            coordinate = Coordinate(d, 1, window.padding[d][0], window.strides[d])
            position, is_read = apply_coordinate(coordinate, dilated, self._y[d + 1])
            positions, is_inside = [*positions, position], is_inside & is_read
        y, w = [x[0], *positions, feature], [*self._reverse_offsets(offsets), x[-1] % self._w[-2], feature]
        return self._read_factors(terms, is_inside, (self._labels.output, y), (self._labels.kernel, w))
