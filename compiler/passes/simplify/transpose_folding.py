"""Folds transposes into the dimension numbers of dots."""

from typing import Any

from passlens.compiler.dialects.hlo.dot import DotDimensions
from passlens.compiler.ir import Op
from passlens.compiler.ops.constraints import take_at
from passlens.compiler.passes.rewriting.matchers import format_user_count, is_a
from passlens.compiler.passes.rewriting.pattern_driver import Rules
from passlens.compiler.passes.rewriting.rewriter import Rewriter

rules = Rules()
_SIDES = ("lhs", "rhs")


@rules.on("dot")
def fold_operand_transpose(dot: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite dot(transpose(a), b) to dot(a, b) with permuted dimension numbers."""
    operands = rewriter.get_operands(dot)
    for index, (side, operand) in enumerate(zip(_SIDES, operands)):
        if is_a(operand, "transpose"):
            order = operand.attrs["dimensions"]
            batch, free, contracting = (
                take_at(order, roles) for roles in DotDimensions.from_attrs(dot.attrs, side, len(order))
            )
            if list(free) != sorted(free):
                rewriter.decline_match("the transpose reorders dimensions that reach the result")
            elif batch != dot.attrs[f"{side}_batch"] == tuple(range(len(batch))):
                rewriter.decline_match(
                    "the transpose brings the batch dimensions to the front, where cuBLAS needs them"
                )
            else:
                operands[index] = rewriter[operand.operands[0]]
                numbers: dict[str, Any] = {f"{side}_batch": batch, f"{side}_contracting": contracting}
                return rewriter.rebuild_op(dot, *operands, **numbers)
    return None


@rules.on("transpose")
def fold_result_transpose(op: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite transpose(dot(a, b)) to dot(b, a)."""
    (dot,) = rewriter.get_operands(op)
    if not is_a(dot, "dot") or dot.attrs["algorithm"]:
        return None
    lhs, rhs = rewriter.get_operands(dot)
    batch, rank = len(dot.attrs["lhs_batch"]), len(dot.shape)
    middle = len(lhs.shape) - len(dot.attrs["lhs_contracting"])
    if op.attrs["dimensions"] != (*range(batch), *range(middle, rank), *range(batch, middle)):
        return rewriter.decline_match("the transpose does more than swap the two operands' dimensions")
    if rewriter.count_users(dot) > 1:
        return rewriter.decline_match(f"the dot has {format_user_count(dot, rewriter)}")
    pairs = zip(_SIDES, reversed(_SIDES))
    swapped = {f"{a}_{role}": dot.attrs[f"{b}_{role}"] for a, b in pairs for role in ("batch", "contracting")}
    return rewriter.rebuild_op(dot, rhs, lhs, type=op.type, precision=dot.attrs["precision"][::-1], **swapped)


PASS = rules.create_pass("transpose-folding", "Fold transposes of a dot's operands and result into the dot.")
