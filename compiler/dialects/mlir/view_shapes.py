"""The slicing and regrouping of dimensions that `tensor` and `memref` share."""

import math
from collections.abc import Iterator, Sequence

from passlens.compiler.errors import CannotExecute, InvalidIR, ProgramFault
from passlens.compiler.ir import DYNAMIC, ArrayType, MemRefType, Op, ScalarType, Shape, Type
from passlens.compiler.ir.dtypes import INDEX
from passlens.compiler.ir.types import is_shaped, shapes_match
from passlens.compiler.ops import Array, Attr, EvalContext, Trait
from passlens.compiler.ops.constraints import require, require_lengths

type Mixed = tuple[int | None, ...]
"""Static values, in which each None refers to the next dynamic operand."""
GENERAL = Trait.ANY_TYPES | Trait.DYNAMIC | Trait.EXACT
INDEX_TYPE = ScalarType(INDEX)
SLICE_ATTRS = [Attr(name, "raw", mlir=None) for name in ("offsets", "sizes", "strides")]
GROUPS = Attr("groups", "raw", mlir=None)
OUTPUT_SHAPE = Attr("output_shape", "raw", None, mlir=None)
"""None in the syntax of LLVM 18 and earlier."""


def require_indices(types: Sequence[Type], count: int) -> None:
    """Raise InvalidIR unless `types` is `count` times the index type."""
    require(len(types) == count, f"expected {count} indices, but there are {len(types)}")
    if types.count(INDEX_TYPE) != count:
        raise InvalidIR(f"indices and sizes must have the type index, not {', '.join(map(str, types))}")


def resolve_mixed(ctx: EvalContext, mixed: Mixed, operands: Iterator[Array]) -> list[int]:
    """Return `mixed` with each None replaced by the next value of `operands`."""
    return [ctx.to_python(next(operands)) if value is None else value for value in mixed]


def find_dropped_dimensions(full: Shape, reduced: Shape) -> list[int] | None:
    """Return the size-1 dimensions whose removal from `full` gives `reduced`, or None if there are none such."""
    dropped, remaining = [], list(reduced)
    for dimension, size in enumerate(full):
        if remaining and remaining[0] == size:
            remaining.pop(0)
        elif size == 1:
            dropped.append(dimension)
        else:
            return None
    return None if remaining else dropped


def get_slice_shape(op: Op) -> Shape:
    """Return the `sizes` attribute of `op` as a shape, with DYNAMIC for each dynamic size."""
    return tuple(DYNAMIC if size is None else size for size in op.attrs["sizes"])


def check_slice(op: Op, source: ArrayType, slice_type: ArrayType, indices: Sequence[Type]) -> None:
    """Verify that the offsets, sizes and strides of `op`, with dynamic `indices`, slice `source` to `slice_type`."""
    lists = {attr.name: op.attrs[attr.name] for attr in SLICE_ATTRS}
    require_lengths(len(source.shape), **lists)
    require_indices(indices, sum(values.count(None) for values in lists.values()))
    is_valid = (
        source.dtype is slice_type.dtype and find_dropped_dimensions(get_slice_shape(op), slice_type.shape) is not None
    )
    require(is_valid, f"{slice_type} is not a slice of {source} with sizes {op.attrs['sizes']}")


def get_slice_view(ctx: EvalContext, x: Array, slice_type: ArrayType, indices: Sequence[Array]) -> Array:
    """Return the writable slice of `x` for the dynamic `indices`, without the dimensions that `slice_type` drops."""
    remaining = iter(indices)
    offsets, sizes, strides = (resolve_mixed(ctx, ctx.attrs[attr.name], remaining) for attr in SLICE_ATTRS)
    dropped = find_dropped_dimensions(get_slice_shape(ctx.op), slice_type.shape) or ()
    index: list[int | slice] = []
    for dimension, (start, size, stride, extent) in enumerate(zip(offsets, sizes, strides, x.shape)):
        last = start + (size - 1) * stride
        if size < 0 or (size > 1 and not stride) or (size and not (0 <= start < extent and 0 <= last < extent)):
            raise ProgramFault(
                f"{ctx.op.name} is out of bounds: offsets {offsets}, sizes {sizes} and strides {strides} "
                f"do not fit the shape {list(x.shape)}"
            )
        stop = last + 1 if stride >= 0 else last - 1 if last else None
        index.append(start if dimension in dropped else slice(start, stop, stride or 1) if size else slice(0))
    return x[(*index, ...)]


def collapse_shape(shape: Shape, groups: Sequence[Sequence[int]]) -> Shape:
    """Return `shape` with each of the dimension `groups` merged into one dimension."""
    sizes = ([shape[d] for d in group] for group in groups)
    return tuple(DYNAMIC if DYNAMIC in group else math.prod(group) for group in sizes)


def _check_groups(op: Op, expanded: ArrayType, collapsed: ArrayType) -> None:
    groups, shape = op.attrs["groups"], expanded.shape
    is_in_order = all(groups) and [d for group in groups for d in group] == list(range(len(shape)))
    require(is_in_order if groups else set(shape) <= {1}, f"groups {groups} must list each dimension once, in order")
    is_valid = expanded.dtype is collapsed.dtype and shapes_match(collapse_shape(shape, groups), collapsed.shape)
    require(is_valid, f"the groups {groups} do not collapse {expanded} to {collapsed}")


def infer_collapse_type(op: Op, x: ArrayType) -> Type:
    """Verify that the groups of `op` collapse `x` to its declared type, and return that type."""
    _check_groups(op, x, op.type)  # type: ignore[arg-type]
    return op.type


def evaluate_collapse(ctx: EvalContext, x: Array) -> Array:
    """Return `x` with each group of dimensions merged."""
    return x.reshape(collapse_shape(x.shape, ctx.attrs["groups"]))


def infer_expand_type(op: Op, x: ArrayType, *sizes: Type) -> Type:
    """Verify that `op` expands `x`, with the dynamic `sizes`, to its declared type, and return that type."""
    _check_groups(op, op.type, x)  # type: ignore[arg-type]
    output_shape = op.attrs["output_shape"]
    require_indices(sizes, (output_shape or ()).count(None))
    if output_shape is None:
        counts = [sum(op.shape[d] == DYNAMIC for d in group) for group in op.attrs["groups"]]
        require(max(counts, default=0) <= 1, f"without output_shape, {op.type} may have one dynamic size per group")
    else:
        shape = [DYNAMIC if n is None else n for n in output_shape]
        require(shapes_match(shape, op.shape), f"output_shape {shape} does not match {op.type}")
    return op.type


def evaluate_expand(ctx: EvalContext, x: Array, *sizes: Array) -> Array:
    """Return `x` with each dimension split into its group, given the dynamic `sizes`."""
    output_shape, groups = ctx.attrs["output_shape"], ctx.attrs["groups"]
    shape = list(ctx.shape) if output_shape is None else resolve_mixed(ctx, output_shape, iter(sizes))
    for group, size in zip(groups, x.shape) if output_shape is None else ():
        known = math.prod(shape[d] for d in group if shape[d] != DYNAMIC)
        for dimension in group:
            shape[dimension] = size // max(known, 1) if shape[dimension] == DYNAMIC else shape[dimension]
    if min(shape, default=0) < 0 or collapse_shape(tuple(shape), groups) != x.shape:
        raise ProgramFault(f"{ctx.op.name} cannot expand the shape {list(x.shape)} into {shape}")
    return x.reshape(shape)


def infer_dim_type(op: Op, x: ArrayType, index: Type) -> Type:
    """Verify that `index` is the index type, and return that type."""
    require_indices([index], 1)
    return INDEX_TYPE


def evaluate_dim(ctx: EvalContext, x: Array, index: Array) -> Array:
    """Return the size of dimension `index` of `x`."""
    dimension = ctx.to_python(index)
    if not 0 <= dimension < len(x.shape):
        raise ProgramFault(f"{ctx.op.name} asks for dimension {dimension} of an array of rank {len(x.shape)}")
    return ctx.xp.asarray(x.shape[dimension], INDEX.compute_dtype)


def evaluate_cast(ctx: EvalContext, x: Array) -> Array:
    """Return `x`, or raise ProgramFault if its shape does not match the declared type."""
    is_ranked = ctx.op.type.ranked if isinstance(ctx.op.type, MemRefType) else is_shaped(ctx.op.type)
    if is_ranked and not shapes_match(x.shape, ctx.shape):
        raise ProgramFault(f"{ctx.op.name} casts the shape {list(x.shape)} to {ctx.op.type}")
    return x


def infer_allocation_type(op: Op, *sizes: Type) -> Type:
    """Verify that `sizes` has an index for each dynamic dimension of `op`, and return its declared type."""
    require_indices(sizes, op.shape.count(DYNAMIC))
    return op.type


def get_allocated_shape(ctx: EvalContext, sizes: Sequence[Array]) -> Shape:
    """Return the declared shape with the dynamic `sizes` filled in, checking that it is valid and fits in memory."""
    shape = resolve_mixed(ctx, tuple(None if size == DYNAMIC else size for size in ctx.shape), iter(sizes))
    if min(shape, default=0) < 0:
        raise ProgramFault(f"{ctx.op.name} is given the negative sizes {shape}")
    if sizes and math.prod(shape) * 8 > ctx.device.get_free_bytes():
        raise CannotExecute(f"{ctx.op.name} would have {math.prod(shape):,} elements, which do not fit in memory")
    return tuple(shape)


def check_index(ctx: EvalContext, shape: Shape, indices: Sequence[Array]) -> tuple[int, ...]:
    """Return `indices` as Python integers, or raise ProgramFault if they are out of bounds for `shape`."""
    index = tuple(ctx.to_python(value) for value in indices)
    if not all(0 <= position < size for position, size in zip(index, shape)):
        raise ProgramFault(f"{ctx.op.name} is out of bounds: the index is {list(index)}, and the shape {list(shape)}")
    return index
