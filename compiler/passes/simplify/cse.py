"""Common subexpression elimination, within each region."""

from collections.abc import Hashable

from passlens.compiler.ir import Elided, Op
from passlens.compiler.ops import Trait, has_trait, is_pure
from passlens.compiler.passes.rewriting.pattern_driver import Pass, rewrite_regions
from passlens.compiler.passes.rewriting.rewriter import Rewriter


def _merge_duplicates(rewriter: Rewriter) -> None:
    seen: dict[Hashable, Op] = {}
    for original in rewriter.region.ops:
        op = rewriter.find_op(original.name)
        if op is None or not is_pure(op):
            continue
        inputs = tuple(sorted(op.inputs)) if has_trait(op, Trait.COMMUTATIVE) else op.inputs
        first = seen.setdefault((op.get_signature(), inputs), op)
        # Elided constants have identical text, but their values may differ.
        if first is not op and not isinstance(op.attrs.get("value"), Elided):
            with rewriter.record_rewrite("merge-duplicates", op):
                rewriter.replace_op(op, first)


PASS = Pass(
    "cse",
    "Merge instructions that compute the same value.",
    lambda context: rewrite_regions(context, _merge_duplicates),
)
