"""Expands CHLO operations into StableHLO operations, where the expansion is mathematically exact."""

from typing import Any

import numpy as np

from passlens.compiler.ir import Op, Region, TensorType
from passlens.compiler.ir.dtypes import PRED, S32
from passlens.compiler.passes.rewriting.matchers import is_static
from passlens.compiler.passes.rewriting.pattern_driver import Rules
from passlens.compiler.passes.rewriting.rewriter import Rewriter

rules = Rules()


def _get_real_operand(op: Op, rewriter: Rewriter) -> Op | None:
    x = rewriter[op.operands[0]]
    if x.dtype.kind != "float" or not is_static(x):
        return rewriter.decline_match(f"only real floats of a static shape are expanded, not {x.type}")
    return x


@rules.on("chlo.square")
def expand_square(op: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite square(x) to x * x."""
    x = rewriter[op.operands[0]]
    return rewriter.create_op("multiply", x, x)


@rules.on("chlo.tan")
def expand_tan(op: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite `chlo.tan` to `tan`."""
    return rewriter.create_op("tan", *rewriter.get_operands(op))


@rules.on("chlo.conj")
def expand_conjugate(op: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite conj(x) to complex(real(x), -imag(x)), or to x if it is real."""
    x = rewriter[op.operands[0]]
    if x.dtype.kind != "complex":
        return x
    return rewriter.create_op(
        "complex", rewriter.create_op("real", x), rewriter.create_op("negate", rewriter.create_op("imag", x))
    )


@rules.on("chlo.is_inf", "chlo.is_pos_inf", "chlo.is_neg_inf")
def expand_infinity_test(op: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite is_inf(x) and its signed variants to a comparison with infinity."""
    if not (x := _get_real_operand(op, rewriter)):
        return None
    if not np.isinf(np.float32("inf").astype(x.dtype.storage)):
        return rewriter.create_constant(False, op.tensor)
    infinity = rewriter.create_constant(-np.inf if op.kind == "chlo.is_neg_inf" else np.inf, x.tensor)
    return rewriter.create_op(
        "compare", rewriter.create_op("abs", x) if op.kind == "chlo.is_inf" else x, infinity, direction="EQ"
    )


@rules.on("chlo.atan", "asin", "acos")
def expand_inverse_trigonometric(op: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite atan, asin and acos to atan2. Unlike 1 - x * x, the product (1 - x)(1 + x) is accurate near 1."""
    if not (x := _get_real_operand(op, rewriter)):
        return None
    one = rewriter.create_constant(1, x.tensor)
    if op.kind == "chlo.atan":
        return rewriter.create_op("atan2", x, one)
    factors = rewriter.create_op("subtract", one, x), rewriter.create_op("add", one, x)
    other = rewriter.create_op("sqrt", rewriter.create_op("multiply", *factors))
    return rewriter.create_op("atan2", *((x, other) if op.kind == "asin" else (other, x)))


@rules.on("atanh")
def expand_atanh(op: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite atanh(x) to (log1p(x) - log1p(-x)) * 0.5."""
    if not (x := _get_real_operand(op, rewriter)):
        return None
    logs = [rewriter.create_op("log-plus-one", value) for value in (x, rewriter.create_op("negate", x))]
    return rewriter.create_op(
        "multiply", rewriter.create_op("subtract", *logs), rewriter.create_constant(0.5, x.tensor)
    )


@rules.on("erf", "chlo.erfc", "chlo.erf_inv", "chlo.lgamma", "chlo.digamma")
def expand_special_function(op: Op, rewriter: Rewriter) -> Op | None:
    """Decline to expand the special function `op`, and record the reason."""
    return rewriter.decline_match("any expansion would be an approximation, so it stays one operation")


def _build_top_k_comparator(rewriter: Rewriter, x: TensorType, largest: bool) -> Region:
    fresh = rewriter.context.namer.generate_name
    params = [Op(fresh("param"), "parameter", TensorType(dtype)) for dtype in (x.dtype, x.dtype, S32, S32)]
    order = "TOTALORDER" if x.dtype.kind == "float" else None
    attrs = {"direction": "GT" if largest else "LT", "compare_type": order, "order": None}
    compare = Op(fresh("compare"), "compare", TensorType(PRED), (params[0].name, params[1].name), attrs)
    return Region(tuple(params), (compare,), (compare.name,), (compare.type,), "top-k-order")


@rules.on("topk")
def expand_top_k(op: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite top-k to a stable sort of the values with their indices, sliced to the first k."""
    x, elements = rewriter[op.operands[0]], rewriter.get_users(op)
    if (
        not is_static(x)
        or len(elements) < rewriter.count_users(op)
        or any(e.kind != "get-tuple-element" for e in elements)
    ):
        return rewriter.decline_match("its shape is dynamic, or its result is used as a tuple")
    last = x.tensor.rank - 1
    indices = rewriter.create_op("iota", type=x.tensor.with_dtype(S32), dimension=last)
    order = _build_top_k_comparator(rewriter, x.tensor, op.attrs["largest"])
    ranked = rewriter.create_op("sort", x, indices, regions=[order], dimension=last, is_stable=True)
    bounds: dict[str, Any] = {
        "starts": (0,) * (last + 1),
        "limits": (*x.shape[:-1], op.attrs["k"]),
        "strides": (1,) * (last + 1),
    }
    for element in elements:
        rewriter.replace_op(
            element, rewriter.create_op("slice", rewriter.create_element(ranked, element.attrs["index"]), **bounds)
        )
    return None


PASS = rules.create_pass("expand-chlo", "Expand CHLO operations and top-k into basic ones, where that is exact.")
