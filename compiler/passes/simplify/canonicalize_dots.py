"""Rewrites every dot to the form that cuBLAS supports: a batch of matrix products."""

import math

from passlens.compiler.dialects.hlo.dot import DotDimensions, infer_dot_shape
from passlens.compiler.ir import Op
from passlens.compiler.ops.constraints import take_at
from passlens.compiler.passes.rewriting.matchers import is_static
from passlens.compiler.passes.rewriting.pattern_driver import Rules, is_outside_kernels
from passlens.compiler.passes.rewriting.rewriter import Rewriter

rules = Rules()


def is_matrix_product(dot: Op, rewriter: Rewriter) -> bool:
    """Return whether `dot` has leading batch dimensions, and one contracting and one free dimension per operand."""
    batch = tuple(range(len(dot.attrs["lhs_batch"])))
    has_one_contraction = len(dot.attrs["lhs_contracting"]) == 1
    are_matrices = all(len(x.shape) == len(batch) + 2 for x in rewriter.get_operands(dot))
    return dot.attrs["lhs_batch"] == dot.attrs["rhs_batch"] == batch and has_one_contraction and are_matrices


def _reshape_operand(x: Op, side: DotDimensions, rewriter: Rewriter) -> tuple[Op, tuple[int]]:
    """Return `x` as a batch of matrices, and its contracting dimension, chosen to avoid a transpose."""
    contracts_first = bool(side.contracting and side.free) and side.contracting[0] < side.free[0]
    first, second = (side.contracting, side.free) if contracts_first else (side.free, side.contracting)
    shape = (*take_at(x.shape, side.batch), math.prod(take_at(x.shape, first)), math.prod(take_at(x.shape, second)))
    matrices = rewriter.create_reshape(rewriter.create_transpose(x, side.batch + first + second), shape)
    return matrices, (len(shape) - 1 - contracts_first,)


@rules.on("dot")
def reshape_to_matrices(dot: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite `dot` to a batched matrix product between transposes and reshapes."""
    if is_matrix_product(dot, rewriter):
        return None
    lhs, rhs = rewriter.get_operands(dot)
    if not is_static(lhs, rhs, dot):
        return rewriter.decline_match("its shapes are dynamic")
    a, lhs_contracting = _reshape_operand(lhs, DotDimensions.from_attrs(dot.attrs, "lhs", len(lhs.shape)), rewriter)
    b, rhs_contracting = _reshape_operand(rhs, DotDimensions.from_attrs(dot.attrs, "rhs", len(rhs.shape)), rewriter)
    batch = tuple(range(len(a.shape) - 2))
    attrs = {**dot.attrs, "lhs_batch": batch, "rhs_batch": batch}
    attrs |= {"lhs_contracting": lhs_contracting, "rhs_contracting": rhs_contracting}
    product = rewriter.create_op(
        "dot", a, b, type=dot.tensor.with_shape(infer_dot_shape(attrs, a.shape, b.shape)), **attrs
    )
    return rewriter.create_reshape(product, dot.shape)


PASS = rules.create_pass("canonicalize-dots", "Reshape every dot into a batch of matrix products.", is_outside_kernels)
