"""Makes every reduction a row or column reduction, by merging adjacent dimensions that are all reduced or all kept."""

from collections.abc import Sequence
from typing import NamedTuple

from passlens.compiler.dialects.mlir.view_shapes import INDEX_TYPE, collapse_shape
from passlens.compiler.ir import DYNAMIC, Literal, Op, TensorType
from passlens.compiler.ir.dtypes import INDEX
from passlens.compiler.ops import Trait, has_trait
from passlens.compiler.ops.combiners import get_combiner_kind
from passlens.compiler.ops.constraints import get_other_dimensions
from passlens.compiler.passes.rewriting.matchers import is_identity_for
from passlens.compiler.passes.rewriting.pattern_driver import Rules, is_outside_kernels
from passlens.compiler.passes.rewriting.rewriter import Rewriter

rules = Rules()
Groups = Sequence[Sequence[int]]


class _Run(NamedTuple):
    is_reduced: bool
    dimensions: list[int]


def _find_runs(shape: Sequence[int], reduced: Sequence[int]) -> list[_Run]:
    """Split `shape` into runs of `reduced` and kept dimensions. A unit dimension joins the previous or first run."""
    runs: list[_Run] = []
    for dimension, size in enumerate(shape):
        if size != 1 and (not runs or runs[-1].is_reduced != (dimension in reduced)):
            runs.append(_Run(dimension in reduced, [] if runs else list(range(dimension))))
        if runs:
            runs[-1].dimensions.append(dimension)
    return runs


def _uses_reshape(x: Op, rewriter: Rewriter) -> bool:
    """Return whether `x` is regrouped by `reshape`. MHLO and dynamic shapes use the tensor dialect instead."""
    return rewriter.context.module.dialect != "mhlo" and x.tensor.is_static


def _collapse_dimensions(x: Op, groups: Groups, rewriter: Rewriter) -> Op:
    shape = collapse_shape(x.shape, groups)
    if len(shape) == len(x.shape) or _uses_reshape(x, rewriter):
        return rewriter.create_reshape(x, shape)
    return rewriter.create_op(
        "tensor.collapse_shape", x, type=x.tensor.with_shape(shape), groups=tuple(map(tuple, groups))
    )


def _create_sizes(x: Op, dimensions: Sequence[int], rewriter: Rewriter) -> list[Op]:
    """Return the sizes of `x` in `dimensions` as index values. Constants come first, as mlir-opt would hoist them."""
    numbers = [d if x.shape[d] == DYNAMIC else x.shape[d] for d in dimensions]
    constants = {
        n: rewriter.create_op("arith.constant", type=INDEX_TYPE, value=Literal(n, INDEX))
        for n in dict.fromkeys(numbers)
    }
    return [
        rewriter.create_op("tensor.dim", x, constants[n]) if x.shape[d] == DYNAMIC else constants[n]
        for d, n in zip(dimensions, numbers)
    ]


def _is_identity(init: Op, reduce: Op, rewriter: Rewriter) -> bool:
    return is_identity_for(get_combiner_kind(reduce.regions[0]), init, rewriter)


def _drop_reduction(reduce: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite a `reduce` over unit dimensions to its combiner, applied to the init value and each element."""
    (x, init), region = rewriter.get_operands(reduce), reduce.regions[0]
    kept = get_other_dimensions(len(x.shape), reduce.attrs["dimensions"])
    starts = [0, *kept[1:]] if kept else []
    squeezed = _collapse_dimensions(x, list(map(range, starts, [*starts[1:], len(x.shape)])), rewriter)
    if _is_identity(init, reduce, rewriter):
        return squeezed
    kind = get_combiner_kind(region)
    if not reduce.tensor.is_static or region.captures:
        return rewriter.decline_match("its init value is not the identity, and cannot be broadcast to this shape")
    broadcast_init = rewriter.create_op("broadcast", init, type=reduce.type, dimensions=()) if kept else init
    if kind and not region.ops[0].attrs and has_trait(region.ops[0], Trait.ELEMENTWISE):
        return rewriter.create_op(kind, broadcast_init, squeezed)
    return rewriter.create_op("map", broadcast_init, squeezed, regions=[region], dimensions=tuple(range(len(kept))))


@rules.on("reduce")
def group_dimensions(reduce: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite `reduce` to a reduction over the rows or columns of a matrix, between reshapes."""
    if len(reduce.operands) > 2:
        return rewriter.decline_match("it reduces several arrays at once")
    x, init = rewriter.get_operands(reduce)
    is_hlo = rewriter.context.module.dialect == "hlo"
    if not isinstance(x.type, TensorType) or x.dtype is not reduce.dtype or (is_hlo and not x.type.is_static):
        return rewriter.decline_match("it converts its elements, or its type cannot be regrouped")
    runs = _find_runs(x.shape, reduce.attrs["dimensions"])
    if not any(run.is_reduced for run in runs):
        return _drop_reduction(reduce, rewriter)
    if len(runs) == len(x.shape) <= 2:
        return None
    kept, dynamic_count = get_other_dimensions(len(x.shape), reduce.attrs["dimensions"]), reduce.shape.count(DYNAMIC)
    sizes = _create_sizes(x, kept, rewriter) if dynamic_count > 1 else []
    shape = rewriter.create_op("tensor.from_elements", *sizes, type=TensorType(INDEX, (len(sizes),))) if sizes else None

    grouped = _collapse_dimensions(x, [run.dimensions for run in runs], rewriter)
    is_column = runs[0].is_reduced
    if len(runs) > 2:
        is_column = rewriter.context.options["prefer-columns-reductions"]
        first, second = (
            [i for i, run in enumerate(runs) if run.is_reduced == role] for role in (is_column, not is_column)
        )
        transposed = rewriter.create_transpose(grouped, first + second)
        grouped = _collapse_dimensions(transposed, [range(len(first)), range(len(first), len(runs))], rewriter)
    axis = 0 if is_column else 1
    type = x.type.with_shape(grouped.shape[:axis] + grouped.shape[axis + 1 :])
    flat = rewriter.create_op("reduce", grouped, init, type=type, regions=reduce.regions, dimensions=(axis,))

    if shape:
        return rewriter.create_op("stablehlo.dynamic_reshape", flat, shape, type=reduce.type)
    if flat.type == reduce.type or _uses_reshape(reduce, rewriter):
        return rewriter.create_reshape(flat, reduce.shape)
    groups = (tuple(range(len(kept))),) if flat.shape else ()
    if rewriter.context.module.dialect == "mhlo":
        return rewriter.create_op("tensor.expand_shape", flat, type=reduce.type, groups=groups)
    sizes = _create_sizes(x, [d for d in kept if x.shape[d] == DYNAMIC], rewriter)
    output_shape = tuple(None if size == DYNAMIC else size for size in reduce.shape)
    return rewriter.create_op(
        "tensor.expand_shape", flat, *sizes, type=reduce.type, groups=groups, output_shape=output_shape
    )


PASS = rules.create_pass(
    "group-reduction-dimensions",
    "Merge dimensions so that each reduction is over rows or over columns.",
    is_outside_kernels,
    prefer_columns_reductions=True,
)
