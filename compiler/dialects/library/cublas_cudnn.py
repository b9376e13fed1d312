"""cuBLAS gemm calls, and helpers shared with cuDNN. In HLO text they are custom calls; see `asm.backend_config`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from passlens.compiler.dialects.hlo.conversions import get_major_to_minor
from passlens.compiler.dialects.hlo.data_movement import broadcast_in_dim
from passlens.compiler.dialects.hlo.dot import DOT_ATTRS, compute_dot, contract_elements, infer_dot_shape
from passlens.compiler.ir import DType, Literal, Op, TensorType, TupleType, Type
from passlens.compiler.ir.types import iter_leaves
from passlens.compiler.ops.constraints import require, require_same_type
from passlens.compiler.ops.custom_calls import get_result_types
from passlens.compiler.ops.definition import Attr, Trait
from passlens.compiler.ops.dialect import Dialect
from passlens.compiler.ops.eval_context import Array, EvalContext, Value
from passlens.compiler.ops.indexing import ElementContext, ElementIndex, delinearize_coordinates
from passlens.compiler.ops.numerics import convert_to_type

dialect = Dialect()

LIBRARY_TRAITS = Trait.LIBRARY | Trait.ANY_TYPES | Trait.EXACT


def get_gelu_constants(dtype: DType) -> tuple[float, float]:
    """Return the scale and cubic coefficient of the tanh approximation of GELU, rounded to `dtype`."""
    scale, cubic = Literal([math.sqrt(2 / math.pi), 0.044715], dtype).array.tolist()
    return scale, cubic


def _evaluate_gelu(ctx: EvalContext, x: Array) -> Array:
    scale, cubic = get_gelu_constants(get_value_type(ctx.op).dtype)
    return x * (0.5 * (1 + ctx.xp.tanh(scale * (x + cubic * (x * x * x)))))


ACTIVATIONS: dict[str, Callable[[EvalContext, Array], Array]] = {
    "NONE": lambda ctx, x: x,
    "RELU": lambda ctx, x: ctx.xp.maximum(x, 0) + 0,  # the sum turns -0 into +0
    "RELU6": lambda ctx, x: ctx.xp.clip(x, 0, 6),
    "ELU": lambda ctx, x: ctx.xp.where(x > 0, x, ctx.xp.expm1(x)),
    "GELU": _evaluate_gelu,
    "SILU": lambda ctx, x: x / (1 + ctx.xp.exp(-x)),
}
ACTIVATION_ATTR = Attr("activation", "enum", "NONE", choices=tuple(ACTIVATIONS))
ORIGINAL_TEXT_ATTR = Attr("spelling", "raw", None)
"""The custom call's original attribute text. A pass that changes the call drops it."""


def get_value_type(op: Op) -> TensorType:
    """Return the type of the first result of the library call `op`, which scratch space may follow."""
    first = next(iter_leaves(op.type), None)
    require(isinstance(first, TensorType), f"a library call must return a tensor first, not {op.type}")
    assert isinstance(first, TensorType)
    return first


def pack_library_results(ctx: EvalContext, *values: Array) -> Value:
    """Return each of `values` in its result's type, followed by empty scratch space if the call declares any."""
    results = tuple(convert_to_type(ctx, value, type.dtype) for value, type in zip(values, get_result_types(ctx.op)))
    if not isinstance(ctx.op.type, TupleType):
        return results[0]
    return results + (ctx.xp.zeros(0, np.uint8),) * (len(ctx.op.type.elements) - len(results))


def apply_scale(x: Array, scale: complex) -> Array:
    """Return `x` times `scale`; a real `scale` keeps `x` real."""
    return x if scale == 1 else x * (scale if scale.imag else scale.real)


GEMM_ATTRS = [*DOT_ATTRS, Attr("alpha", "raw", 1 + 0j), Attr("beta", "float", 0.0)]


def get_batch_size(op: Op) -> int:
    """Return the number of matrices that the gemm `op` computes."""
    return math.prod(get_value_type(op).shape[: max(len(op.attrs["lhs_batch"]), len(op.attrs["rhs_batch"]))])


def compute_scaled_product(ctx: EvalContext, lhs: Array, rhs: Array, addend: Array | None, result: Any) -> Array:
    """Return alpha * dot(`lhs`, `rhs`) + beta * `addend` for the dtype `result`; with beta 0, `addend` is not read."""
    product = compute_dot(ctx, lhs, rhs, result)
    product = apply_scale(product, ctx.attrs["alpha"])
    return product + apply_scale(addend, ctx.attrs["beta"]) if ctx.attrs["beta"] else product


def infer_gemm_type(op: Op, lhs: TensorType, rhs: TensorType, *rest: TensorType) -> Type:
    """Verify the factors `lhs` and `rhs` and the addend and bias in `rest`, and return the type of `op`."""
    value, attrs = get_value_type(op), op.attrs
    require_same_type(value, value.with_shape(infer_dot_shape(attrs, lhs.shape, rhs.shape)), "result and the product")
    expected = bool(attrs["beta"]) + attrs["has_bias"]
    require(len(rest) == expected, f"beta and the epilogue need {2 + expected} operands, not {2 + len(rest)}")
    if attrs["beta"]:
        require_same_type(rest[0].with_dtype(value.dtype), value, "addend and the result")
    if attrs["has_bias"]:
        require(rest[-1].size in value.shape or rest[-1].size == 1, f"{rest[-1]} is not a bias for {value}")
    return op.type


def _get_bias_axis(op: Op) -> int:
    layout = op.layout[0] if isinstance(op.layout, tuple) else op.layout
    return get_major_to_minor(Op(op.name, op.kind, get_value_type(op), layout=layout))[-1]


def apply_epilogue(ctx: EvalContext, product: Array, bias: Array = None) -> tuple[Array, Array]:
    """Return activation(product + bias), and the sum before the activation."""
    if bias is not None:
        product = product + broadcast_in_dim(ctx.xp, bias.reshape(-1), [_get_bias_axis(ctx.op)], product.shape)
    return ACTIVATIONS[ctx.attrs["activation"]](ctx, product), product


def _evaluate_gemm(ctx: EvalContext, lhs: Array, rhs: Array, *rest: Array) -> Value:
    """activation(alpha * dot(lhs, rhs) + beta * addend + bias)."""
    product = compute_scaled_product(
        ctx, lhs, rhs, rest[0] if rest else None, ctx.get_compute_dtype(get_value_type(ctx.op).dtype)
    )
    results = apply_epilogue(ctx, product, rest[-1] if ctx.attrs["has_bias"] else None)
    return pack_library_results(ctx, *results[: 1 + ctx.attrs["has_aux"]])


def compute_gemm_elements(
    ctx: ElementContext, index: ElementIndex, bias_position: int, scales: Sequence[Array] = ()
) -> Sequence[Array]:
    """Return the results of the gemm of `ctx` at `index`, given its `scales`. The bias joins the addend."""
    attrs, addends = ctx.op.attrs, []
    if attrs["beta"]:
        addends.append(apply_scale(ctx.read_operand(2, index), attrs["beta"]))
    if attrs["has_bias"]:
        coordinates = delinearize_coordinates(
            index.coordinates[_get_bias_axis(ctx.op)], ctx.operands[bias_position].shape
        )
        addends.append(ctx.read_operand(bias_position, index.with_coordinates(coordinates)))
    total = [np.asarray(sum(addends[1:], addends[0]))] if addends else []
    return contract_elements(ctx, index, total, scales, beta=float(bool(addends)), has_bias=False)


def _evaluate_gemm_elements(ctx: ElementContext) -> Array:
    return compute_gemm_elements(ctx, ctx.index, len(ctx.operands) - 1)[ctx.part]


_EPILOGUE = [Attr("has_bias", "bool", False), ACTIVATION_ATTR, Attr("has_aux", "bool", False)]
MATMUL_ATTRS = [
    *GEMM_ATTRS,
    *_EPILOGUE,
    Attr("selected_algorithm", "int", -1),
    Attr("algorithm", "raw", None),
    ORIGINAL_TEXT_ATTR,
]
for _kind, _label in (
    ("cublas-gemm", lambda op: "cublas-batch-gemm" if get_batch_size(op) > 1 else "cublas-gemm"),
    ("cublas-lt-matmul", lambda op: "cublas-lt-matmul"),
):
    dialect.add_op(_kind, infer_gemm_type, _evaluate_gemm, attrs=MATMUL_ATTRS, traits=LIBRARY_TRAITS, label=_label)
    dialect.definitions[_kind].define_elements(_evaluate_gemm_elements)
