import json

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from passlens.app.views.array_summary import SliceSelection, Value, summarize_value

INDICES = st.lists(st.integers(-2, 6), max_size=5)
DTYPES = st.sampled_from([np.float32, np.float64, np.int64, np.uint64, np.int8, np.bool_, np.complex64])


def summarize_pair(before, after, version="after", at=(), axes=()):
    summarize_value(
        value := Value(earlier_name="x"), {"before": before, "after": after}, SliceSelection(version, at, axes)
    )
    return value


@given(st.data(), DTYPES, arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4), INDICES, INDICES)
def test_summary_of_any_two_arrays_is_valid_json(data, dtype, shape, at, axes):
    before, after = (data.draw(arrays.arrays(dtype, shape)) for _ in range(2))
    value = summarize_pair(before, after, data.draw(st.sampled_from(["after", "difference"])), at, axes)
    json.dumps(value.model_dump(), allow_nan=False)
    assert (value.worst is None) == np.array_equal(before, after, equal_nan=True)
    assert sum(value.counts) == after.size - value.statistics[value.version].not_finite


def test_slice_uses_requested_axes_and_index():
    x = np.arange(24).reshape(2, 3, 4)
    value = summarize_pair(x, x, at=[1, 2, 3], axes=[2, 0])
    assert value.plane.heat == x[:, 2, :].T.tolist()
    assert value.statistics["after"].element == "23"


def test_downsampled_heat_map_keeps_single_outlier():
    after = np.zeros((1000, 1000), np.float32)
    after[777, 123] = -5
    value = summarize_pair(np.zeros_like(after), after, "difference", at=[777, 123])
    (rows, columns), plane = value.plane.block, value.plane
    assert value.worst == [777, 123] and plane.heat[777 // rows][123 // columns] == -5
    assert plane.elements[777 - plane.corner[0]][123 - plane.corner[1]] == "-5"


def test_new_nan_is_largest_difference():
    assert summarize_pair(np.array([np.nan, 1, 1]), np.array([np.nan, 1e30, np.nan])).worst == [2]


def test_difference_of_large_integers_is_exact():
    assert summarize_pair(np.array([2**62]), np.array([2**62 + 1])).statistics["difference"].max == 1
