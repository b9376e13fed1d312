"""Forms that XLA's parser takes although its printer never writes them."""

import numpy as np
import pytest

from passlens.compiler.asm import format_module, parse_module
from passlens.compiler.errors import InputError
from tests.compiler.dialects.helpers import build_hlo_entry, evaluate_to_lists

COMPUTATIONS = """
sum { a = f32[] parameter(0) b = f32[] parameter(1) ROOT c = add(a, b) }
total { v = f32[3] parameter(0) ROOT t = reduce(v, f32[] constant(0)), dimensions={0}, to_apply=sum }
"""


def create_vector_module(*lines):
    return COMPUTATIONS + build_hlo_entry("x = f32[3] parameter(0)", *lines)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["c = f32[] constant(7)", "r = f32[2] broadcast(c)"], [[7, 7]]),
        (["r = f32[3] add(negate(f32[3] multiply(x, x)), f32[3] broadcast(f32[] constant(1)))"], [[0, -3, -8]]),
        (["t = tuple(x, negate(x))", "r = get-tuple-element(t), index=1"], [[-1, -2, -3]]),
        (["r = compare(x, multiply(x, x)), direction=LT"], [[False, True, True]]),
        (["r = dot(x, x), lhs_contracting_dims={0}, rhs_contracting_dims={0}"], [14]),
        (["r = call(x), to_apply=total"], [6]),
        (["r = conditional(pred[] constant(true), x, x), true_computation=total, false_computation=total"], [6]),
        (["r = topk(x), k=1"], [[3], [2]]),
        (
            [
                "r = f32[] reduce(x, f32[] constant(1)), dimensions={0}, to_apply={",
                "  p = f32[] parameter(0)",
                "  q = f32[] parameter(1)",
                "  ROOT m = f32[] multiply(p, q) }",
            ],
            [6],
        ),
    ],
)
def test_shorthand_is_evaluated_and_printed_as_xla_reads_it(lines, expected):
    pytest.importorskip("jax")
    from tests.programs.xla import parse_hlo

    text = create_vector_module(*lines)
    for equivalent in (text, *(parse_hlo(x).to_string() for x in (text, format_module(parse_module(text))))):
        assert evaluate_to_lists(equivalent, np.float32([1, 2, 3])) == expected


def test_buffer_types_and_literal_attributes_are_kept():
    text = create_vector_module(
        'pinned = b(f32[3]) custom-call(x), custom_call_target="Pin"',
        'r = f32[3] custom-call(b(f32[3]) pinned), custom_call_target="Unpin", literal=s32[2] {1, 2}',
    )
    printed = format_module(parse_module(text))
    assert "%pinned = b(f32[3]{0}) custom-call" in printed
    assert "literal=s32[2] {1, 2}" in printed
    assert format_module(parse_module(printed)) == printed


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("r = convert(x)", r"6:7: expected a shape, such as f32\[2,3\], before 'convert'"),
        ("r = add(x)", r"6:3: cannot infer the shape of add"),
        ("r = call(x), to_apply=absent", r"6:3: the computation 'absent' is not defined"),
        ("r = f32[3,2] broadcast(x)", r"6:3: .*dimensions"),
    ],
)
def test_invalid_shorthand_is_reported_with_its_position(line, message):
    with pytest.raises(InputError, match=message):
        parse_module(create_vector_module(line))
