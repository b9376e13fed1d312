"""The passes that must preserve every result bitwise, for any input."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.compiler.passes.strategies import HloBuilder, format_list, sizes
from tests.support import assert_preserves_values

FLOATS = ["0", "-0", "1", "-1", "2", "0.5", "3", "inf", "-inf"]
INTEGERS = ["0", "1", "-1", "2", "127", "-128"]
ARITHMETIC = ["add", "subtract", "multiply", "divide", "maximum", "minimum"]
BITWISE = ["and", "or", "xor", "shift-left", "shift-right-logical", "shift-right-arithmetic"]


def draw_arithmetic(draw, hlo, x):
    is_integer, shape = hlo.dtype[0] == "s", hlo.shapes[x]
    opcode = draw(st.sampled_from(ARITHMETIC + BITWISE * is_integer))
    candidates = [name for name, type in hlo.types.items() if type == hlo.types[x]]
    constant = draw(st.sampled_from([None, *(INTEGERS if is_integer else FLOATS)]))
    other = hlo.add_splat(constant, shape) if constant else draw(st.sampled_from(candidates))
    return hlo.add_elementwise(opcode, *draw(st.permutations([x, other])))


def draw_negation(draw, hlo, x):
    return hlo.add_elementwise("negate", x)


def draw_convert_round_trip(draw, hlo, x):
    intermediate = draw(st.sampled_from(["f16", "bf16", "f32", "f64", "s8", "s32"]))
    return hlo.add_elementwise("convert", hlo.add_op("convert", hlo.shapes[x], x, dtype=intermediate))


def draw_transpose(draw, hlo, x):
    return hlo.add_transpose(x, draw(st.permutations(range(len(hlo.shapes[x])))))


def draw_reshape(draw, hlo, x):
    shape = hlo.shapes[x]
    return hlo.add_op("reshape", draw(st.sampled_from([(math.prod(shape),), (1, *shape), shape[::-1]])), x)


def draw_broadcast(draw, hlo, x):
    shape = hlo.shapes[x]
    new_axis = draw(st.integers(0, len(shape)))
    kept = [d for d in range(len(shape) + 1) if d != new_axis]
    return hlo.add_op("broadcast", (*shape[:new_axis], draw(st.integers(1, 2)), *shape[new_axis:]), x, dimensions=kept)


def draw_slice(draw, hlo, x):
    starts = [draw(st.integers(0, size - 1)) for size in hlo.shapes[x]]
    ranges = [range(a, draw(st.integers(a + 1, n)), draw(st.integers(1, 2))) for a, n in zip(starts, hlo.shapes[x])]
    bounds = format_list(f"[{r.start}:{r.stop}:{r.step}]" for r in ranges)
    return hlo.add_op("slice", list(map(len, ranges)), x, slice=bounds)


def draw_dynamic_slice(draw, hlo, x):
    window = [draw(st.integers(1, size)) for size in hlo.shapes[x]]
    starts = [hlo.add_op("constant", (), draw(st.integers(-2, 6)), dtype="s32") for _ in window]
    return hlo.add_op("dynamic-slice", window, x, *starts, dynamic_slice_sizes=window)


def draw_reverse(draw, hlo, x):
    dimensions = [d for d in range(len(hlo.shapes[x])) if draw(st.booleans())]
    return hlo.add_op("reverse", hlo.shapes[x], x, dimensions=dimensions)


def draw_row_maximum(draw, hlo, x):
    shape, init = hlo.shapes[x], hlo.add_op("constant", (), "-1")
    if len(shape) < 2:
        return x
    return hlo.add_op("reduce", shape[:-1], x, init, dimensions=[len(shape) - 1], to_apply="maximum_of_two")


STEPS = [draw_arithmetic] * 4 + [
    draw_negation,
    draw_convert_round_trip,
    draw_transpose,
    draw_reshape,
    draw_broadcast,
    draw_slice,
    draw_dynamic_slice,
]
STEPS += [draw_reverse, draw_row_maximum]


@st.composite
def draw_program(draw):
    hlo = HloBuilder(draw(st.sampled_from(["f32", "bf16", "f16", "s8", "s32"])))
    shape = draw(st.lists(sizes, min_size=1, max_size=3))
    flat = hlo.add_op("constant", [math.prod(shape)], format_list(range(-2, math.prod(shape) - 2)))
    values = [hlo.add_op("reshape", shape, flat), hlo.add_splat("2", shape), hlo.add_parameter(shape)]
    for _ in range(draw(st.integers(2, 10))):
        step, x = draw(st.sampled_from(STEPS)), draw(st.sampled_from([values[-1]] * len(values) + values))
        values.append(step(draw, hlo, x))
        if draw(st.booleans()):
            values.append(step(draw, hlo, draw(st.sampled_from([x, values[-1]]))))
    results = values[-1], draw(st.sampled_from(values))
    return hlo, results


@pytest.mark.parametrize("passes", ["algsimp", "constant-folding", "cse", "dce", "fusion", "optimize"])
@given(draw_program(), st.integers(0, 9))
def test_pass_preserves_values_bitwise(passes, program, seed):
    hlo, results = program
    module = hlo.format_module(*results, before=hlo.format_combiner("maximum"))
    assert_preserves_values(module, passes, *hlo.generate_edge_inputs(seed), exactly=True)


@given(draw_program(), st.integers(0, 9))
def test_inlining_preserves_values_bitwise(program, seed):
    hlo, results = program
    callee = hlo.format_module(*results, before=hlo.format_combiner("maximum")).replace("ENTRY main", "callee")
    x, pair = hlo.types["v4"], f"({', '.join(hlo.types[name] for name in results)})"
    calls = f"""ENTRY main {{
      x = {x} parameter(0)
      y = {x} negate(x)
      p = {pair} call(x), to_apply=callee
      q = {pair} call(y), to_apply=callee
      ROOT both = ({pair}, {pair}) tuple(p, q)
    }}"""
    inlined = assert_preserves_values(callee + calls, "inline-calls", *hlo.generate_edge_inputs(seed), exactly=True)
    assert all(op.kind != "call" for op in inlined.iter_ops())
