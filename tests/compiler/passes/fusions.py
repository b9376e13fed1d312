"""Random HLO modules of the operations that kernels support."""

import math
from unittest import mock

from hypothesis import strategies as st

from passlens.compiler.passes.kernels import thread_mapping
from tests.compiler.passes.strategies import HloBuilder

_COMBINERS = ("add", "maximum", "minimum")
_sizes = st.sampled_from([1, 2, 3, 4, 6, 8, 35, 70])


def _draw_shape(draw):
    return draw(st.lists(_sizes, min_size=1, max_size=3).filter(lambda shape: math.prod(shape) < 3000))


def _draw_reshape(draw, hlo, x, shape):
    size, sizes = math.prod(shape), []
    for _ in range(draw(st.integers(0, 2))):
        sizes.append(draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0])))
        size //= sizes[-1]
    return hlo.add_op("reshape", [*sizes, size], x)


def _draw_transpose(draw, hlo, x, shape):
    return hlo.add_transpose(x, draw(st.permutations(range(len(shape)))))


def _draw_broadcast(draw, hlo, x, shape):
    new_axis = draw(st.integers(0, len(shape)))
    kept = [d + (d >= new_axis) for d in range(len(shape))]
    return hlo.add_op("broadcast", [*shape[:new_axis], draw(st.integers(1, 3)), *shape[new_axis:]], x, dimensions=kept)


def _draw_slice(draw, hlo, x, shape):
    ranges = [range(draw(st.integers(0, n - 1)), n, draw(st.integers(1, 3))) for n in shape]
    bounds = ",".join(f"[{r.start}:{r.stop}:{r.step}]" for r in ranges)
    return hlo.add_op("slice", list(map(len, ranges)), x, slice=f"{{{bounds}}}")


def _draw_reverse(draw, hlo, x, shape):
    return hlo.add_op("reverse", shape, x, dimensions=[draw(st.integers(0, len(shape) - 1))])


def _draw_pad(draw, hlo, x, shape):
    edges = st.integers(-1, 2)
    pads = [(draw(edges), draw(edges), draw(st.integers(0, 2))) if n > 2 else (0, 1, 0) for n in shape]
    padded = [low + n + (n - 1) * interior + high for n, (low, high, interior) in zip(shape, pads)]
    padding = "x".join("_".join(map(str, pad)) for pad in pads)
    return hlo.add_op("pad", padded, x, hlo.add_op("constant", (), 7), padding=padding)


def _draw_concatenate(draw, hlo, x, shape):
    axis = draw(st.integers(0, len(shape) - 1))
    other = hlo.add_parameter([*shape[:axis], 2, *shape[axis + 1 :]])
    return hlo.add_op(
        "concatenate", [*shape[:axis], 2 * shape[axis] + 2, *shape[axis + 1 :]], x, other, x, dimensions=[axis]
    )


def _draw_starts(draw, hlo, shape):
    return [hlo.add_op("constant", (), draw(st.integers(-1, n)), dtype="s32") for n in shape]


def _draw_dynamic_slice(draw, hlo, x, shape):
    sizes = [draw(st.integers(1, n)) for n in shape]
    return hlo.add_op("dynamic-slice", sizes, x, *_draw_starts(draw, hlo, shape), dynamic_slice_sizes=sizes)


def _draw_dynamic_update_slice(draw, hlo, x, shape):
    update = hlo.add_parameter([draw(st.integers(1, n)) for n in shape])
    return hlo.add_op("dynamic-update-slice", shape, x, update, *_draw_starts(draw, hlo, shape))


def _draw_gather(draw, hlo, x, shape):
    """Draw a gather whose start indices are out of bounds at both ends."""
    indexed = draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, unique=True))
    sizes, vector = [draw(st.integers(1, min(n, 4))) for n in shape], draw(st.integers(0, 1))
    collapsed = [d for d, size in enumerate(sizes) if size == 1 and draw(st.booleans())]
    index_shape = [5, len(indexed)] if vector else [len(indexed), 5]
    counts = hlo.add_op("iota", index_shape, dtype="s32", iota_dimension=1 - vector)
    starts = hlo.add_op(
        "subtract",
        index_shape,
        hlo.add_op("multiply", index_shape, counts, counts, dtype="s32"),
        hlo.add_op("iota", index_shape, dtype="s32", iota_dimension=vector),
        dtype="s32",
    )
    window = [size for d, size in enumerate(sizes) if d not in collapsed]
    new_axis = draw(st.integers(0, len(window)))
    numbers = {"offset_dims": [d + (d >= new_axis) for d in range(len(window))], "collapsed_slice_dims": collapsed}
    numbers |= {"start_index_map": indexed, "index_vector_dim": vector, "slice_sizes": sizes}
    return hlo.add_op("gather", [*window[:new_axis], 5, *window[new_axis:]], x, starts, **numbers)


def _draw_arithmetic(draw, hlo, x, shape):
    earlier = [name for name, known in hlo.shapes.items() if hlo.types[name] == hlo.types[x]]
    counts = hlo.add_op("iota", shape, iota_dimension=draw(st.integers(0, len(shape) - 1)))
    other = draw(st.sampled_from([*earlier, counts]))
    return hlo.add_elementwise(draw(st.sampled_from(["add", "subtract", "maximum"])), x, other)


def _draw_reduce_over(draw, hlo, x, shape, axes):
    kept = [n for d, n in enumerate(shape) if d not in axes]
    init = hlo.add_op("constant", (), draw(st.sampled_from([0, 3])))
    return hlo.add_op("reduce", kept, x, init, dimensions=axes, to_apply=f"{draw(st.sampled_from(_COMBINERS))}_of_two")


def _draw_reduce(draw, hlo, x, shape):
    return _draw_reduce_over(draw, hlo, x, shape, sorted(draw(st.sets(st.integers(0, len(shape) - 1), min_size=1))))


def _draw_centering(draw, hlo, x, shape):
    """Subtract a broadcast reduction from `x`, as softmax does, but sometimes along another dimension."""
    axis = draw(st.sampled_from([len(shape) - 1, len(shape) - 1, 0]))
    kept = [d for d in range(len(shape)) if d != axis]
    broadcast = hlo.add_op("broadcast", shape, _draw_reduce_over(draw, hlo, x, shape, [axis]), dimensions=kept)
    return hlo.add_elementwise("subtract", x, broadcast)


_STEPS = [
    _draw_centering,
    _draw_reduce,
    _draw_arithmetic,
    _draw_reshape,
    _draw_transpose,
    _draw_broadcast,
    _draw_slice,
    _draw_reverse,
    _draw_pad,
    _draw_concatenate,
]
_STEPS += [_draw_dynamic_slice, _draw_dynamic_update_slice, _draw_gather, _draw_centering, _draw_reshape]


def treat_arrays_as_large():
    """Return a context in which small arrays get vector accesses, several steps per thread and shared blocks."""
    return mock.patch.multiple(thread_mapping, MIN_VECTORIZED_ELEMENTS=1, _MIN_THREAD_COUNT=1, _MIN_SHARED_ROWS=2)


def format_with_combiners(hlo, *results):
    return hlo.format_module(*results, before="".join(map(hlo.format_combiner, _COMBINERS)))


@st.composite
def draw_fusible_module(draw, dtypes=("f32", "s32", "bf16")):
    hlo = HloBuilder(draw(st.sampled_from(dtypes)))
    values = [hlo.add_parameter(_draw_shape(draw))]
    for _ in range(draw(st.integers(1, 7))):
        x = values[-1] if 0 < math.prod(hlo.shapes[values[-1]]) < 20_000 and hlo.shapes[values[-1]] else values[0]
        values.append(draw(st.sampled_from(_STEPS))(draw, hlo, x, hlo.shapes[x]))
    return format_with_combiners(hlo, *dict.fromkeys([values[-1], draw(st.sampled_from(values[-1:] * 3 + values))]))


@st.composite
def draw_large_reduction(draw):
    """Draw a reduction that is large enough to be vectorized and split, with even and uneven divisions."""
    hlo = HloBuilder(draw(st.sampled_from(["f32", "s32", "bf16"])))
    short = draw(st.sampled_from([1, 3, 8, 40, 132]))
    shape = [short, 66_000 // short + draw(st.integers(1, 17))][:: draw(st.sampled_from([1, -1]))]
    x = hlo.add_elementwise("negate", hlo.add_parameter(shape))
    return format_with_combiners(
        hlo, draw(st.sampled_from([_draw_reduce, _draw_reduce, _draw_centering]))(draw, hlo, x, shape)
    )
