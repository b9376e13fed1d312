"""Matches the tanh approximation of GELU, with its products in any association order."""

from typing import NamedTuple

from passlens.compiler.dialects.library.cublas_cudnn import get_gelu_constants
from passlens.compiler.ir import Op
from passlens.compiler.passes.rewriting.matchers import get_splat_value, is_a, is_static, iter_operand_orders
from passlens.compiler.passes.rewriting.rewriter import Rewriter

_MAX_FACTORS = 4


class Gelu(NamedTuple):
    x: Op
    ops: list[Op]
    """The result, followed by the instructions between it and `x`."""


class _Product(NamedTuple):
    constants: list[float]
    factors: list[Op]
    ops: list[Op]


def _flatten_product(op: Op, rewriter: Rewriter) -> _Product:
    product, pending = _Product([], [], []), [op]
    while pending:
        op = pending.pop()
        if (value := get_splat_value(op, rewriter)) is not None:
            product.constants.append(value)
        elif is_a(op, "multiply") and len(product.ops) < _MAX_FACTORS:
            product.ops.append(op)
            pending += rewriter.get_operands(op)
        elif is_a(op, "power") and get_splat_value(rewriter[op.operands[1]], rewriter) == 3:
            product.ops.append(op)
            product.factors.extend([rewriter[op.operands[0]]] * 3)
        else:
            product.factors.append(op)
    return product


def _match_tanh_argument(argument: Op, x: Op, rewriter: Rewriter) -> list[Op] | None:
    """Return the instructions of `argument` if it is scale * (x + cubic * x^3), or None."""
    scale, cubic = get_gelu_constants(x.dtype)
    outer = _flatten_product(argument, rewriter)
    if outer.constants != [scale] or len(outer.factors) != 1 or not is_a(outer.factors[0], "add"):
        return None
    for first, second in iter_operand_orders(outer.factors[0], rewriter):
        inner = _flatten_product(second, rewriter)
        if first is x and inner.constants == [cubic] and inner.factors == [x] * 3:
            return [*outer.ops, outer.factors[0], *inner.ops]
    return None


def match_gelu(op: Op, rewriter: Rewriter) -> Gelu | None:
    """Return the match if `op` computes x * 0.5 * (1 + tanh(...)), or None."""
    outer = _flatten_product(op, rewriter)
    if outer.constants != [0.5] or len(outer.factors) != 2 or not is_static(op) or op.dtype.kind != "float":
        return None
    for x, gate in (outer.factors, outer.factors[::-1]):
        for one, tanh in iter_operand_orders(gate, rewriter) if is_a(gate, "add") else ():
            if get_splat_value(one, rewriter) == 1 and is_a(tanh, "tanh"):
                inner = _match_tanh_argument(rewriter[tanh.operands[0]], x, rewriter)
                if inner is not None:
                    return Gelu(x, [*outer.ops, gate, tanh, *inner])
    return None
