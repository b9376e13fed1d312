"""A Hypothesis strategy for well-typed StableHLO modules, with inputs.

Floats are small integers where possible, so that results do not depend on evaluation order, and only such exact values
reach comparisons. A test can therefore distinguish a wrong result from rounding error.
"""

import math
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

DTYPES = {"f32": np.float32, "i32": np.int32, "i8": np.int8, "ui8": np.uint8, "i1": np.bool_}
_MAX_EXACT_BOUND = 1 << 20
_MAX_ELEMENTS = 400
_GENERATORS = []


class Value(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    bound: float = 1
    """An upper bound on a float's magnitude, which scales its rounding error."""
    is_exact: bool = True

    @property
    def type(self):
        return f"tensor<{''.join(f'{size}x' for size in self.shape)}{self.dtype}>"


class RandomModule(NamedTuple):
    text: str
    inputs: list[np.ndarray]
    tolerances: list[float]

    def __repr__(self):
        return self.text


def _format_array(numbers):
    return f"array<i64: {', '.join(map(str, numbers))}>" if len(numbers) else "array<i64>"


def _register_generator(function):
    _GENERATORS.append(function)
    return function


class _Builder:
    def __init__(self, draw):
        self.draw, self.lines, self.functions, self.values, self.params, self.inputs = draw, [], [], [], [], []
        self.depth = self._count = 0

    def draw_choice(self, choices):
        return self.draw(st.sampled_from(list(choices)))

    def draw_integer(self, low, high):
        return self.draw(st.integers(low, high))

    def draw_subset(self, choices):
        return [choice for choice in choices if self.draw_integer(0, 1)]

    def assign_name(self, prototype):
        self._count += 1
        return prototype._replace(name=f"%v{self._count}")

    def emit_op(self, kind, operands, result, regions=(), **attrs):
        result, name = self.assign_name(result), kind if "." in kind else f"stablehlo.{kind}"
        listed = ", ".join(f"{key} = {value}" for key, value in attrs.items())
        self.lines.append(
            f'{result.name} = "{name}"({", ".join(x.name for x in operands)})'
            + f" ({', '.join(regions)})" * bool(regions)
            + f" {{{listed}}} : ({', '.join(x.type for x in operands)}) -> {result.type}"
        )
        return result

    def emit_constant(self, dtype, shape, number):
        value = Value("", dtype, shape, max(abs(number), 1))
        word = {"f32": float(number), "i1": str(bool(number)).lower(), "ui8": abs(number)}.get(dtype, number)
        return self.emit_op("constant", [], value, value=f"dense<{word}> : {value.type}")

    def add_param(self, dtype, shape):
        self.params.append(self.assign_name(Value("", dtype, tuple(shape), 5)))
        self.inputs.append(np.random.default_rng(self._count).integers(-3, 6, shape).astype(DTYPES[dtype]))
        return self.params[-1]

    def draw_value(self, x, dtype=None, shape=None):
        """Return a value typed like `x`: an existing one, a constant that rewrite rules match, or a new parameter."""
        dtype, shape = dtype or x.dtype, x.shape if shape is None else tuple(shape)
        earlier, source = [y for y in self.values if (y.dtype, y.shape) == (dtype, shape)], self.draw_integer(0, 3)
        if earlier and source < 2:
            return self.draw_choice(earlier)
        if source == 2 or self.depth:
            return self.emit_constant(dtype, shape, self.draw_choice([0, 1, -1, 2, 3]))
        return self.add_param(dtype, shape)

    def build_region(self, prototypes, body, terminator="stablehlo.return"):
        """Return the parameter text, body text and results of a region that captures nothing."""
        outer, params = (self.lines, self.values), [self.assign_name(x) for x in prototypes]
        self.lines, self.values, self.depth = [], list(params), self.depth + 1
        results = body(*params)
        last = f"{terminator} {', '.join(x.name for x in results)} : {', '.join(x.type for x in results)}"
        text = "\n".join([*self.lines, last])
        (self.lines, self.values), self.depth = outer, self.depth - 1
        return ", ".join(f"{x.name}: {x.type}" for x in params), text, results

    def build_block(self, prototypes, body):
        params, text, _ = self.build_region(prototypes, body)
        return f"{{\n^bb0({params}):\n{text}\n}}"

    def emit_compare(self, x, y, direction):
        word = f"#stablehlo<comparison_direction {direction}>"
        return self.emit_op("compare", [x, y], Value("", "i1", x.shape), comparison_direction=word)

    def build_combiner(self, x):
        """Return a combiner region for the elements of `x`, and its identity."""
        kinds = {"i1": {"or": 0, "and": 1}, "f32": {"add": 0}}.get(x.dtype, {"add": 0, "xor": 0, "multiply": 1})
        kind, scalar = self.draw_choice(kinds), x._replace(shape=())
        return self.build_block([scalar] * 2, lambda a, b: [self.emit_op(kind, [a, b], a)]), self.emit_constant(
            x.dtype, (), kinds[kind]
        )

    def extend_value(self, x):
        """Return a value computed from `x` by a random generator, or `x` if that generator does not apply."""
        y = self.draw_choice(_GENERATORS)(self, x)
        is_valid = y and math.prod(y.shape) <= _MAX_ELEMENTS and (y.dtype != "f32" or y.bound <= _MAX_EXACT_BOUND)
        self.values += [y] if is_valid else []
        return y if is_valid else x


def _merge_bounds(x, *others, bound=None):
    values = (x, *others)
    return x._replace(bound=bound or max(y.bound for y in values), is_exact=all(y.is_exact for y in values))


@_register_generator
@_register_generator
@_register_generator
def _emit_binary(builder, x):
    integer = "and or xor divide remainder shift_left shift_right_logical shift_right_arithmetic"
    kinds = "and or xor" if x.dtype == "i1" else f"add subtract multiply maximum minimum {integer * (x.dtype != 'f32')}"
    kind, y = builder.draw_choice(kinds.split()), builder.draw_value(x)
    bound = x.bound * y.bound if kind == "multiply" else x.bound + y.bound
    return builder.emit_op(
        kind, builder.draw_choice([(x, y), (y, x)]), _merge_bounds(x, y, bound=bound if x.dtype == "f32" else 1)
    )


@_register_generator
def _emit_unary(builder, x):
    kind = builder.draw_choice(
        {"f32": "negate abs tanh sine logistic", "i1": "not", "ui8": "not popcnt"}.get(
            x.dtype, "negate abs not sign"
        ).split()
    )
    return builder.emit_op(kind, [x], x._replace(is_exact=x.is_exact and kind not in ("tanh", "sine", "logistic")))


@_register_generator
def _emit_division(builder, x):
    if x.dtype == "f32":
        return builder.emit_op(
            "divide",
            [x, builder.emit_constant("f32", x.shape, builder.draw_choice([1, 2, -3]))],
            x._replace(is_exact=False),
        )
    return None


@_register_generator
def _emit_convert(builder, x):
    dtype = builder.draw_choice(DTYPES)
    if x.is_exact and (x.dtype, dtype) != ("i32", "f32"):
        return builder.emit_op("convert", [x], Value("", dtype, x.shape, x.bound if x.dtype == "f32" else 255))
    return None


@_register_generator
def _emit_select(builder, x):
    y, other = builder.draw_value(x), builder.draw_value(x)
    if x.is_exact and y.is_exact:
        selector = builder.emit_compare(x, y, builder.draw_choice(["EQ", "NE", "LT", "LE", "GT", "GE"]))
        return builder.emit_op("select", [selector, x, other], _merge_bounds(x, other))
    return builder.emit_op("clamp", [y, x, other], _merge_bounds(x, y, other))


@_register_generator
def _emit_iota(builder, x):
    if x.shape and x.dtype != "i1":
        axis = builder.draw_integer(0, len(x.shape) - 1)
        counts = builder.emit_op("iota", [], x._replace(bound=max(x.shape), is_exact=True), iota_dimension=axis)
        return builder.emit_op("add", [x, counts], x._replace(bound=x.bound + counts.bound))
    return None


@_register_generator
def _emit_transpose(builder, x):
    order = builder.draw(st.permutations(range(len(x.shape))))
    return builder.emit_op(
        "transpose", [x], x._replace(shape=tuple(x.shape[d] for d in order)), permutation=_format_array(order)
    )


@_register_generator
def _emit_reshape(builder, x):
    size = math.prod(x.shape)
    first = builder.draw_choice(n for n in range(1, max(size, 1) + 1) if size % n == 0)
    return builder.emit_op(
        "reshape",
        [x],
        x._replace(
            shape=builder.draw_choice([(size,), (first, size // first), (1, *x.shape)][: 3 - (len(x.shape) > 3)])
        ),
    )


@_register_generator
def _emit_broadcast(builder, x):
    dimensions = builder.draw(st.permutations(range(len(x.shape) + 1)))[1:]
    shape = [builder.draw_integer(1, 3)] * (len(x.shape) + 1)
    for dimension, size in zip(dimensions, x.shape):
        shape[dimension] = size if size != 1 else shape[dimension]
    result = x._replace(shape=tuple(shape))
    return (
        builder.emit_op("broadcast_in_dim", [x], result, broadcast_dimensions=_format_array(dimensions))
        if len(shape) < 5
        else None
    )


@_register_generator
def _emit_reverse(builder, x):
    return builder.emit_op("reverse", [x], x, dimensions=_format_array(builder.draw_subset(range(len(x.shape)))))


@_register_generator
def _emit_slice(builder, x):
    starts = [builder.draw_integer(0, size - 1) for size in x.shape]
    ranges = [
        range(start, builder.draw_integer(start + 1, size), builder.draw_integer(1, 2))
        for start, size in zip(starts, x.shape)
    ]
    limits, strides = _format_array([r.stop for r in ranges]), _format_array([r.step for r in ranges])
    result = x._replace(shape=tuple(map(len, ranges)))
    return builder.emit_op(
        "slice", [x], result, start_indices=_format_array(starts), limit_indices=limits, strides=strides
    )


@_register_generator
def _emit_pad(builder, x):
    fill, edges = (
        builder.draw_value(x, shape=()),
        [[builder.draw_integer(low, 1) for _ in x.shape] for low in (-1, -1, 0)],
    )
    shape = tuple(low + high + size + gap * (size - 1) for size, low, high, gap in zip(x.shape, *edges))
    attrs = dict(zip(("edge_padding_low", "edge_padding_high", "interior_padding"), map(_format_array, edges)))
    return (
        builder.emit_op("pad", [x, fill], _merge_bounds(x, fill)._replace(shape=shape), **attrs)
        if min(shape, default=1) > 0
        else None
    )


@_register_generator
def _emit_concatenate(builder, x):
    if not x.shape:
        return None
    axis, y = builder.draw_integer(0, len(x.shape) - 1), builder.draw_value(x)
    shape = tuple(size * 2 if d == axis else size for d, size in enumerate(x.shape))
    return builder.emit_op("concatenate", [x, y], _merge_bounds(x, y)._replace(shape=shape), dimension=axis)


@_register_generator
def _emit_dynamic_slice(builder, x):
    sizes, starts = (
        tuple(builder.draw_integer(1, size) for size in x.shape),
        [builder.draw_value(x, "i32", ()) for _ in x.shape],
    )
    if builder.draw_integer(0, 1):
        return builder.emit_op("dynamic_slice", [x, *starts], x._replace(shape=sizes), slice_sizes=_format_array(sizes))
    update = builder.draw_value(x, shape=sizes)
    return builder.emit_op("dynamic_update_slice", [x, update, *starts], _merge_bounds(x, update))


@_register_generator
def _emit_gather_or_scatter(builder, x):
    if not x.shape:
        return None
    axis, indices = (
        builder.draw_integer(0, len(x.shape) - 1),
        builder.draw_value(x, "i32", [builder.draw_integer(1, 4)]),
    )
    sizes = [1 if d == axis else builder.draw_integer(1, size) for d, size in enumerate(x.shape)]
    shape, window = (*indices.shape, *sizes[:axis], *sizes[axis + 1 :]), list(range(1, len(x.shape)))
    if builder.draw_integer(0, 1):
        fields = f"offset_dims = {window}, collapsed_slice_dims = [{axis}], start_index_map = [{axis}]"
        numbers = f"#stablehlo.gather<{fields}, index_vector_dim = 1>"
        return builder.emit_op(
            "gather", [x, indices], x._replace(shape=shape), dimension_numbers=numbers, slice_sizes=_format_array(sizes)
        )
    fields = f"update_window_dims = {window}, inserted_window_dims = [{axis}], scatter_dims_to_operand_dims = [{axis}]"
    updates, numbers = builder.draw_value(x, shape=shape), f"#stablehlo.scatter<{fields}, index_vector_dim = 1>"
    result = _merge_bounds(x, updates, bound=x.bound + 4 * updates.bound)
    return builder.emit_op(
        "scatter", [x, indices, updates], result, builder.build_combiner(x)[:1], scatter_dimension_numbers=numbers
    )


@_register_generator
def _emit_reduce(builder, x):
    axes, (region, identity) = builder.draw_subset(range(len(x.shape))), builder.build_combiner(x)
    shape = tuple(size for d, size in enumerate(x.shape) if d not in axes)
    result = x._replace(shape=shape, bound=x.bound * math.prod(x.shape) // math.prod(shape))
    return builder.emit_op("reduce", [x, identity], result, [region], dimensions=_format_array(axes))


@_register_generator
def _emit_reduce_window(builder, x):
    if not x.shape:
        return None
    sizes, strides, lows = ([builder.draw_integer(minimum, 2) for _ in x.shape] for minimum in (1, 1, 0))
    shape = tuple((n + low + 1 - size) // stride + 1 for n, size, stride, low in zip(x.shape, sizes, strides, lows))
    attrs = {"window_dimensions": _format_array(sizes), "window_strides": _format_array(strides)}
    padding, (region, identity) = (
        f"dense<{[[low, 1] for low in lows]}> : tensor<{len(lows)}x2xi64>",
        builder.build_combiner(x),
    )
    result = x._replace(shape=shape, bound=x.bound * math.prod(sizes))
    return builder.emit_op("reduce_window", [x, identity], result, [region], padding=padding, **attrs)


@_register_generator
@_register_generator
def _emit_dot(builder, x):
    if not x.shape or x.dtype not in ("f32", "i32"):
        return None
    summed, *rest = builder.draw(st.permutations(range(len(x.shape))))
    batch, columns = rest[: builder.draw_integer(0, min(len(rest), 1))], builder.draw_integer(1, 3)
    sizes, order = (
        [x.shape[summed], *(x.shape[d] for d in batch), columns],
        builder.draw(st.permutations(range(len(batch) + 2))),
    )
    y = builder.draw_value(x, shape=[sizes[n] for n in order])
    numbers = (
        f"#stablehlo.dot<lhs_batching_dimensions = {batch}, rhs_batching_dimensions = {[order.index(1)] * len(batch)}, "
        f"lhs_contracting_dimensions = [{summed}], rhs_contracting_dimensions = [{order.index(0)}]>"
    )
    shape = (*(x.shape[d] for d in batch + sorted(rest[len(batch) :])), columns)
    result = _merge_bounds(x, y, bound=x.bound * y.bound * sizes[0])._replace(shape=shape)
    return builder.emit_op("dot_general", [x, y], result, dot_dimension_numbers=numbers)


@_register_generator
def _emit_convolution(builder, x):
    if len(x.shape) != 3 or x.dtype != "f32":
        return None
    (batch, length, features), groups = x.shape, builder.draw_choice([1, x.shape[2]])
    size, stride, lhs_dilation, rhs_dilation = (builder.draw_integer(1, 2) for _ in range(4))
    kernel, low = builder.draw_value(x, shape=(size, features // groups, 2 * groups)), builder.draw_integer(0, 2)
    shape = batch, ((length - 1) * lhs_dilation + low + 2 - (size - 1) * rhs_dilation) // stride + 1, 2 * groups
    return builder.emit_op(
        "convolution",
        [x, kernel],
        _merge_bounds(x, kernel, bound=x.bound * kernel.bound * size * features)._replace(shape=shape),
        dimension_numbers="#stablehlo.conv<[b, 0, f]x[0, i, o]->[b, 0, f]>",
        window_strides=_format_array([stride]),
        lhs_dilation=_format_array([lhs_dilation]),
        rhs_dilation=_format_array([rhs_dilation]),
        padding=f"dense<[[{low}, 2]]> : tensor<1x2xi64>",
        feature_group_count=groups,
        batch_group_count=1,
    )


@_register_generator
def _emit_sort(builder, x):
    if not x.shape:
        return None
    order = builder.build_block(
        [x._replace(shape=())] * 2, lambda a, b: [builder.emit_compare(a, b, builder.draw_choice(["LT", "GT"]))]
    )
    return builder.emit_op(
        "sort", [x], x, [order], dimension=builder.draw_integer(0, len(x.shape) - 1), is_stable="true"
    )


@_register_generator
def _emit_call(builder, x):
    if builder.depth > 1:
        return None
    params, text, (result,) = builder.build_region(
        [x], lambda y: [builder.extend_value(builder.extend_value(y))], "return"
    )
    builder.functions.append(f"func.func private @f{len(builder.functions)}({params}) -> {result.type} {{\n{text}\n}}")
    return builder.emit_op("func.call", [x], result, callee=f"@f{len(builder.functions) - 1}")


@_register_generator
def _emit_case(builder, x):
    y, selector = builder.draw_value(x), builder.draw_value(x, "i32", ())
    branches = [
        f"{{\n{builder.build_region([], lambda z=z: [builder.emit_op('maximum', [x, z], x)])[1]}\n}}" for z in (x, y)
    ]
    return builder.emit_op("case", [selector], _merge_bounds(x, y), branches)


@_register_generator
def _emit_while(builder, x):
    if x.dtype == "i1":
        return None
    start, trip_count, y = builder.emit_constant("i32", (), 0), builder.draw_integer(0, 3), builder.draw_value(x)
    test = builder.build_block(
        [start, x], lambda i, _: [builder.emit_compare(i, builder.emit_constant("i32", (), trip_count), "LT")]
    )
    step = builder.build_block(
        [start, x],
        lambda i, z: [
            builder.emit_op("add", [i, builder.emit_constant("i32", (), 1)], i),
            builder.emit_op("subtract", [y, z], z),
        ],
    )
    result, types = (
        builder.assign_name(_merge_bounds(x, y, bound=x.bound + trip_count * y.bound)),
        f"({start.type}, {x.type})",
    )
    builder.lines.append(
        f'{result.name}_count, {result.name} = "stablehlo.while"({start.name}, {x.name}) ({test}, {step})'
        f" : {types} -> {types}"
    )
    return result


@st.composite
def generate_modules(draw, max_steps=14):
    builder = _Builder(draw)
    dtype, shape = builder.draw_choice(["f32", "f32", *DTYPES]), draw(st.lists(st.integers(1, 4), max_size=3))
    builder.values.append(x := builder.add_param(dtype, shape))
    for _ in range(builder.draw_integer(2, max_steps)):
        x = builder.extend_value(x if builder.draw_integer(0, 3) else builder.draw_choice(builder.values))
    results = [x, *(builder.draw_choice(builder.values) for _ in range(2))]
    params, types = ", ".join(f"{x.name}: {x.type}" for x in builder.params), ", ".join(x.type for x in results)
    terminator = f"return {', '.join(x.name for x in results)} : {types}\n}}"
    text = "\n".join([f"func.func @main({params}) -> ({types}) {{", *builder.lines, terminator, *builder.functions])
    return RandomModule(text, builder.inputs, [0 if x.is_exact else 1e-5 * x.bound for x in results])
