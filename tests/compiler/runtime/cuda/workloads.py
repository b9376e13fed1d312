"""The memory-bound benchmark programs, as HLO for a given dtype and matrix size."""

import math

from tests.compiler.passes.strategies import HloBuilder


def _reduce_rows(text, x, combiner, init):
    shape = text.shapes[x]
    return text.add_op(
        "reduce", shape[:1], x, text.add_op("constant", (), init), dimensions=[1], to_apply=f"{combiner}_of_two"
    )


def _broadcast_vector(text, vector, like, dimension):
    return text.add_op("broadcast", text.shapes[like], vector, dimensions=[dimension])


def _apply_scalar(text, kind, x, number):
    return text.add_elementwise(kind, x, text.add_splat(number, text.shapes[x]))


def _add_vector_parameter(text, like):
    return _broadcast_vector(text, text.add_parameter(text.shapes[like][1:]), like, 1)


def _build_softmax(text, x):
    shifted = text.add_elementwise(
        "subtract", x, _broadcast_vector(text, _reduce_rows(text, x, "maximum", "-inf"), x, 0)
    )
    exp = text.add_elementwise("exponential", shifted)
    return text.add_elementwise("divide", exp, _broadcast_vector(text, _reduce_rows(text, exp, "add", 0), x, 0))


def _build_layer_norm(text, x):
    def compute_mean(y):
        return _apply_scalar(text, "multiply", _reduce_rows(text, y, "add", 0), 1 / text.shapes[x][1])

    centered = text.add_elementwise("subtract", x, _broadcast_vector(text, compute_mean(x), x, 0))
    scale = text.add_elementwise(
        "rsqrt", _apply_scalar(text, "add", compute_mean(text.add_elementwise("multiply", centered, centered)), 1e-5)
    )
    normal = text.add_elementwise("multiply", centered, _broadcast_vector(text, scale, x, 0))
    return text.add_elementwise(
        "add", text.add_elementwise("multiply", normal, _add_vector_parameter(text, x)), _add_vector_parameter(text, x)
    )


def _build_bias_gelu(text, x):
    x = text.add_elementwise("add", x, _add_vector_parameter(text, x))
    cubed = text.add_elementwise("multiply", text.add_elementwise("multiply", x, x), x)
    inner = _apply_scalar(
        text,
        "multiply",
        text.add_elementwise("add", x, _apply_scalar(text, "multiply", cubed, 0.044715)),
        math.sqrt(2 / math.pi),
    )
    return text.add_elementwise(
        "multiply",
        x,
        _apply_scalar(text, "multiply", _apply_scalar(text, "add", text.add_elementwise("tanh", inner), 1), 0.5),
    )


def _build_column_sum(text, x):
    return text.add_op(
        "reduce", text.shapes[x][1:], x, text.add_op("constant", (), 0), dimensions=[0], to_apply="add_of_two"
    )


def _wrap_in_module(build):
    def build_source(dtype, rows, columns):
        text = HloBuilder(dtype)
        return text.format_module(
            build(text, text.add_parameter([rows, columns])),
            before=text.format_combiner("add") + text.format_combiner("maximum"),
        )

    return build_source


WORKLOADS = {
    "softmax": _wrap_in_module(_build_softmax),
    "layer norm": _wrap_in_module(_build_layer_norm),
    "bias-GELU": _wrap_in_module(_build_bias_gelu),
    "row sum": _wrap_in_module(lambda text, x: _reduce_rows(text, x, "add", 0)),
    "column sum": _wrap_in_module(_build_column_sum),
}
