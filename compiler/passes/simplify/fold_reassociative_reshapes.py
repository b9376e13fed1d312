"""Folds reshapes that only add or drop dimensions of size 1 into the adjacent slice operations."""

from passlens.compiler.dialects.mlir.view_shapes import find_dropped_dimensions, get_slice_shape
from passlens.compiler.ir import Op
from passlens.compiler.passes.rewriting.matchers import format_user_count, is_a
from passlens.compiler.passes.rewriting.pattern_driver import Rules
from passlens.compiler.passes.rewriting.rewriter import Rewriter

rules = Rules()
_INSERTS = ("tensor.insert_slice", "tensor.parallel_insert_slice")


def _changes_only_unit_dims(expanded: Op, collapsed: Op, reshape: Op) -> bool:
    """Return whether `reshape` between `expanded` and `collapsed` only adds or drops unit dimensions."""
    sizes = ([expanded.shape[d] for d in group] for group in reshape.attrs["groups"])
    is_unsplit = all(len(group) - group.count(1) <= 1 for group in sizes)
    return is_unsplit and find_dropped_dimensions(expanded.shape, collapsed.shape) is not None


@rules.on(*_INSERTS)
def fold_expand_into_insert(insert: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite insert_slice(expand_shape(x)) to insert_slice(x), if the expansion only adds unit dimensions."""
    source, *rest = rewriter.get_operands(insert)
    if not is_a(source, "tensor.expand_shape"):
        return None
    x = rewriter[source.operands[0]]
    if not _changes_only_unit_dims(source, x, source):
        return rewriter.decline_match("the expansion splits a dimension into several non-unit dimensions")
    return rewriter.rebuild_op(insert, x, *rest)


@rules.on(*_INSERTS)
def fold_collapse_into_insert(insert: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite insert_slice(collapse_shape(x)) to insert_slice(x), if the insert restores the unit dimensions."""
    source, *rest = rewriter.get_operands(insert)
    if not is_a(source, "tensor.collapse_shape"):
        return None
    x = rewriter[source.operands[0]]
    if x.shape != get_slice_shape(insert) or not _changes_only_unit_dims(x, source, source):
        return rewriter.decline_match("the slice does not have the shape from before the collapse")
    return rewriter.rebuild_op(insert, x, *rest)


@rules.on("tensor.expand_shape")
def fold_expand_into_extract(expand: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite expand_shape(extract_slice(x)) to extract_slice(x), if it restores the dropped unit dimensions."""
    extract = rewriter[expand.operands[0]]
    if not is_a(extract, "tensor.extract_slice"):
        return None
    if expand.shape != get_slice_shape(extract) or not _changes_only_unit_dims(expand, extract, expand):
        return rewriter.decline_match("the expansion does not restore the slice's own shape")
    return rewriter.create_op(extract.kind, *rewriter.get_operands(extract), type=expand.type, **extract.attrs)


@rules.on("tensor.collapse_shape")
def fold_collapse_into_extract(collapse: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite collapse_shape(extract_slice(x)) to extract_slice(x), if it only drops unit dimensions."""
    (extract,) = rewriter.get_operands(collapse)
    if not is_a(extract, "tensor.extract_slice"):
        return None
    if not _changes_only_unit_dims(extract, collapse, collapse):
        return rewriter.decline_match("the collapse merges several non-unit dimensions")
    if rewriter.count_users(extract) > 1:
        return rewriter.decline_match(f"the slice has {format_user_count(extract, rewriter)}")
    return rewriter.create_op(extract.kind, *rewriter.get_operands(extract), type=collapse.type, **extract.attrs)


PASS = rules.create_pass("fold-reassociative-reshapes", "Fold reshapes of unit dimensions into tensor slices.")
