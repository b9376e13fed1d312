"""Folds a scale, a side input, a bias and a ReLU into a cuDNN forward convolution."""

import math
from typing import NamedTuple

from passlens.compiler.ir import Op
from passlens.compiler.passes.rewriting.matchers import (
    format_user_count,
    get_splat_value,
    is_a,
    iter_operand_orders,
    match_broadcast_vector,
    match_relu,
)
from passlens.compiler.passes.rewriting.pattern_driver import Rules, is_outside_kernels
from passlens.compiler.passes.rewriting.rewriter import Rewriter

rules = Rules()
_MAX_TERMS = 4


class _Term(NamedTuple):
    op: Op
    value: Op
    scale: float


def _match_convolution(value: Op, rewriter: Rewriter) -> Op | None:
    if (
        value.kind == "get-tuple-element"
        and value.attrs["index"] == 0
        and is_a(call := rewriter[value.operands[0]], "cudnn-conv")
    ):
        return call if call.attrs["activation"] == "NONE" else None
    return None


def _match_scaled_term(op: Op, rewriter: Rewriter) -> _Term:
    for value, factor in (
        iter_operand_orders(op, rewriter) if is_a(op, "multiply") and rewriter.count_users(op) == 1 else ()
    ):
        scale = get_splat_value(factor, rewriter)
        if isinstance(scale, float) and scale and math.isfinite(scale):
            return _Term(op, value, scale)
    return _Term(op, op, 1.0)


def _collect_terms(total: Op, rewriter: Rewriter) -> list[_Term]:
    """Return the terms of the sum `total`, descending only through partial sums with one user."""
    terms: list[_Term] = []
    pending = [total]
    while pending:
        op = pending.pop()
        if is_a(op, "add") and (op is total or rewriter.count_users(op) == 1) and len(terms + pending) < _MAX_TERMS:
            pending += reversed(rewriter.get_operands(op))
        else:
            terms.append(_match_scaled_term(op, rewriter))
    return terms


def _fuse_convolution(total: Op, activation: str, rewriter: Rewriter) -> Op | None:
    terms = _collect_terms(total, rewriter)
    candidates = [(term, call) for term in terms if (call := _match_convolution(term.value, rewriter))]
    if not candidates:
        return None
    product, call = min(candidates, key=lambda pair: rewriter.count_users(pair[0].value))
    terms.remove(product)
    features = call.attrs["labels"].output[-1]
    biases = [(term, vector) for term in terms if (vector := match_broadcast_vector(term.op, features, rewriter))]
    if biases:
        terms.remove(biases[0][0])
    elif activation == "NONE":
        return None
    shared = [op for op in (product.value, call) if rewriter.count_users(op) > 1]
    if shared or any(term.value is product.value for term in terms):
        return rewriter.decline_match(
            f"the convolution has {format_user_count(shared[0], rewriter) if shared else 'two uses'}"
        )
    if activation != "NONE" and rewriter.count_users(total) > 1:
        return rewriter.decline_match(f"the value before the ReLU has {format_user_count(total, rewriter)}")
    if len(terms) > 1:
        return rewriter.decline_match("cuDNN adds one bias vector and one side input, but this sum has more terms")
    bias = biases[0][1] if biases else rewriter.create_constant(0, total.tensor.with_shape([total.shape[features]]))
    scales = {"scale": call.attrs["scale"] * product.scale, "side_scale": terms[0].scale if terms else 0.0}
    attrs = {**call.attrs, **scales, "activation": activation, "spelling": None}
    operands = [*rewriter.get_operands(call), bias, *(term.value for term in terms)]
    return rewriter.create_element(
        rewriter.create_op("cudnn-conv-bias-activation", *operands, type=call.type, like=call, **attrs), 0
    )


@rules.on("maximum")
def fold_relu_into_convolution(op: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite max(a * conv + b * side + bias, 0) to one cuDNN call."""
    total = match_relu(op, rewriter)
    return _fuse_convolution(total, "RELU", rewriter) if total else None


@rules.on("add")
def fold_bias_into_convolution(op: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite a * conv + b * side + bias to one cuDNN call, unless its only user is another add or a ReLU."""
    users = rewriter.get_users(op)
    if users and rewriter.count_users(op) == 1 and (is_a(users[0], "add") or match_relu(users[0], rewriter)):
        return None
    return _fuse_convolution(op, "NONE", rewriter)


PASS = rules.create_pass(
    "conv-fusion", "Fold scales, side inputs, biases and ReLUs into cuDNN calls.", is_outside_kernels
)
