"""cuDNN's layouts for int8 convolutions: vectorized features, and the filter order of tensor cores."""

from typing import NamedTuple

from passlens.compiler.dialects.hlo.convolution import DimensionLabels, VectorizedLabels
from passlens.compiler.ir import Attrs, Shape
from passlens.compiler.ops import Array
from passlens.compiler.ops.constraints import get_other_dimensions, invert_permutation, require, take_at

_FILTER_PERMUTATION = (3, 4, 5, 0, 2, 6, 1, 7)
"""From [O/8, 4, 2, I/32, H, W, 8, 4] to the order in memory."""


class FeatureLayout(NamedTuple):
    """How an array stores features: along `feature_axis` or, if there is a `vector_axis`, in vectors along that."""

    feature_axis: int
    vector_axis: int | None = None

    def _get_permutation(self, rank: int) -> list[int]:
        """Return the permutation that moves the vector axis to just after the feature axis."""
        axes = [axis for axis in range(rank) if axis != self.vector_axis]
        if self.vector_axis is not None:
            axes.insert(axes.index(self.feature_axis) + 1, self.vector_axis)
        return axes

    def count_features(self, shape: Shape) -> int:
        """Return the number of features in an array of `shape`."""
        return shape[self.feature_axis] * (1 if self.vector_axis is None else shape[self.vector_axis])

    def merge_shape(self, shape: Shape) -> Shape:
        """Return `shape` with all features in one dimension."""
        if self.vector_axis is None:
            return shape
        require(self.vector_axis < len(shape), f"the shape {list(shape)} has no dimension {self.vector_axis}")
        kept_axes = get_other_dimensions(len(shape), [self.vector_axis])
        return tuple(self.count_features(shape) if axis == self.feature_axis else shape[axis] for axis in kept_axes)

    def merge_features(self, x: Array) -> Array:
        """Return `x` with all features in one dimension."""
        return x.transpose(self._get_permutation(x.ndim)).reshape(self.merge_shape(x.shape))

    def split_features(self, x: Array, shape: Shape) -> Array:
        """Return the array of `shape` that `merge_features` maps to `x`."""
        permutation = self._get_permutation(len(shape))
        return x.reshape(take_at(shape, permutation)).transpose(invert_permutation(permutation))


def get_feature_layouts(attrs: Attrs) -> tuple[list[FeatureLayout], Attrs]:
    """Return the layouts of a convolution's input, filter and output, and `attrs` for those arrays once merged."""
    labels = attrs["labels"]
    feature_axes = labels.input[-1], labels.kernel[-2], labels.output[-1]
    if not isinstance(labels, VectorizedLabels):
        return [FeatureLayout(axis) for axis in feature_axes], attrs
    vector_axes = [get_other_dimensions(len(order) + 1, order)[0] for order in labels]
    merged = (tuple(axis - (axis > vector_axis) for axis in order) for order, vector_axis in zip(labels, vector_axes))
    return list(map(FeatureLayout, feature_axes, vector_axes)), {**attrs, "labels": DimensionLabels(*merged)}


def _split_filter_shape(shape: Shape) -> Shape:
    return shape[0] // 8, 4, 2, *shape[1:4], 8, 4


def reorder_filter(w: Array) -> Array:
    """Return the filter `w`, of shape [O, I/32, H, W, 32], with its elements in the tensor cores' order."""
    return w.reshape(_split_filter_shape(w.shape)).transpose(_FILTER_PERMUTATION).reshape(w.shape)


def restore_filter(w: Array) -> Array:
    """Return the filter that `reorder_filter` maps to `w`."""
    reordered_shape = take_at(_split_filter_shape(w.shape), _FILTER_PERMUTATION)
    return w.reshape(reordered_shape).transpose(invert_permutation(_FILTER_PERMUTATION)).reshape(w.shape)


def reorder_bias(bias: Array) -> Array:
    """Return `bias` in the order that goes with a reordered filter."""
    return bias.reshape(-1, 4, 2, 4).swapaxes(1, 2).reshape(-1)


def restore_bias(bias: Array) -> Array:
    """Return the bias that `reorder_bias` maps to `bias`."""
    return bias.reshape(-1, 2, 4, 4).swapaxes(1, 2).reshape(-1)
