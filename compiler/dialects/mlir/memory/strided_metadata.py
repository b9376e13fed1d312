"""The `memref` operations that depend on a view's underlying allocation, offset and strides."""

import math
import re
import weakref
from collections.abc import Sequence

from passlens.compiler.dialects.mlir import view_shapes
from passlens.compiler.dialects.mlir.affine_maps import AffineInput, parse_affine_map
from passlens.compiler.dialects.mlir.per_thread import is_per_thread_view, run_per_thread
from passlens.compiler.dialects.mlir.simt_state import Scratch
from passlens.compiler.dialects.mlir.view_shapes import GENERAL, INDEX_TYPE, SLICE_ATTRS, require_indices
from passlens.compiler.errors import CannotExecute, ProgramFault
from passlens.compiler.ir import MemRefType, Op, Results, Type
from passlens.compiler.ir.dtypes import S8
from passlens.compiler.ir.types import shapes_match
from passlens.compiler.ops import Array, Attr, Dialect, EvalContext, Trait, Value
from passlens.compiler.ops.constraints import require, require_dimensions

from .memref import EFFECTFUL, compute_row_major_strides, require_buffer

dialect = Dialect()

_LAYOUT = re.compile(r"strided<\[(.*?)\](?:, *offset: *(\S+?))?>")


def get_allocation(x: Array) -> Array:
    """Return the array that owns the memory of the view `x`."""
    while hasattr(x.base, "base"):
        x = x.base
    return x


def get_address(x: Array) -> int:
    """Return the address of the first element of the NumPy or CuPy array `x`."""
    return int(x.data.ptr if hasattr(x.data, "ptr") else x.ctypes.data)


def _get_strided_layout(ctx: EvalContext, x: Array) -> tuple[Array, int, list[int]]:
    """Return the flattened base buffer of the first operand `x`, and the offset and strides of `x` in elements."""
    if "affine_map" in _get_layout_text(ctx):
        raise CannotExecute(f"{ctx.op.name} depends on a layout that is an affine map")
    layout = _LAYOUT.search(_get_layout_text(ctx))
    if layout is None and ctx.get_operand(0).shape and x.flags.c_contiguous:
        return x.reshape(-1), 0, list(compute_row_major_strides(x.shape))
    base = get_allocation(x)
    offset, strides = (get_address(x) - get_address(base)) // x.itemsize, [step // x.itemsize for step in x.strides]
    declared = [layout[2] or "0", *layout[1].replace(",", " ").split()] if layout else []
    # The stride of a dimension of size 0 or 1 is arbitrary.
    is_free = [not x.size, *(size <= 1 for size in x.shape)]
    differs = any(
        not free and text not in ("?", str(n)) for text, n, free in zip(declared, [offset, *strides], is_free)
    )
    if differs or not base.flags.c_contiguous:
        raise CannotExecute(f"{ctx.op.name} depends on a layout that its buffer was not given")
    return base.reshape(-1), offset, strides


def _is_reshape(
    ctx: EvalContext, x: Array, offsets: Sequence[int], sizes: Sequence[int], strides: Sequence[int]
) -> bool:
    """Return whether a `reinterpret_cast` with these arguments only reshapes the entire contiguous buffer `x`."""
    is_full = not any(offsets) and math.prod(sizes) == math.prod(x.shape) and "strided" not in _get_layout_text(ctx)
    return is_full and tuple(strides) == compute_row_major_strides(tuple(sizes))


def _get_layout_text(ctx: EvalContext) -> str:
    type = ctx.get_operand(0).type
    return type.suffix if isinstance(type, MemRefType) else ""


@dialect.define_op("memref.reinterpret_cast", attrs=SLICE_ATTRS, traits=GENERAL | Trait.VIEW, writes=())
def _infer_reinterpret_cast_type(op: Op, x: MemRefType, *indices: Type) -> Type:
    require_buffer(op.type)
    require_indices(indices, sum(values.count(None) for values in op.attrs.values()))
    is_valid = x.dtype is op.dtype and len(op.attrs["offsets"]) == 1 and len(op.attrs["strides"]) == len(op.shape)
    sizes = view_shapes.get_slice_shape(op)
    require(is_valid and shapes_match(sizes, op.shape), f"the sizes {sizes} do not match {op.type}")
    return op.type


def _is_per_thread_cast(ctx: EvalContext, operands: Sequence[Value]) -> bool:
    if isinstance(operands[0], Scratch) and len(operands) == 1:
        return not _is_reshape(ctx, operands[0], *ctx.attrs.values())
    return is_per_thread_view(ctx, operands)


def _evaluate_reinterpret_cast(ctx: EvalContext, x: Array, *indices: Array) -> Array:
    remaining = iter(indices)
    (offset,), sizes, strides = (view_shapes.resolve_mixed(ctx, values, remaining) for values in ctx.attrs.values())
    if _is_reshape(ctx, x, [offset], sizes, strides):
        return x.reshape(sizes)
    memory = _get_strided_layout(ctx, x)[0]
    extents = [(size - 1) * stride for size, stride in zip(sizes, strides)]
    first, last = (offset + sum(min_max(step, 0) for step in extents) for min_max in (min, max))
    if min(sizes, default=1) < 0 or (all(sizes) and not 0 <= first <= last < memory.size):
        raise ProgramFault(f"{ctx.op.name} reaches elements {first} to {last} of a buffer of {memory.size}")
    steps = [stride * x.itemsize for stride in strides]
    return ctx.xp.lib.stride_tricks.as_strided(memory[offset if all(sizes) else 0 :], sizes, steps)


_infer_reinterpret_cast_type.define_eval(run_per_thread(_evaluate_reinterpret_cast, _is_per_thread_cast))


@dialect.define_op("memref.extract_strided_metadata", syntax="{operands} :arrow", traits=GENERAL, label="metadata")
def _infer_metadata_type(op: Op, x: MemRefType) -> Type:
    require_buffer(x)
    assert isinstance(op.type, Results)
    return Results((op.type.elements[0], *[INDEX_TYPE] * (1 + 2 * len(x.shape))))


def _evaluate_metadata(ctx: EvalContext, x: Array) -> Value:
    memory, offset, strides = _get_strided_layout(ctx, x)
    if memory.size != get_allocation(memory).size:
        raise CannotExecute(f"{ctx.op.name} depends on a layout that its buffer was not given")
    base = memory[:1].reshape(()) if memory.size else ctx.xp.zeros((), x.dtype)
    return (base, *(ctx.xp.asarray(n, "i8") for n in (offset, *x.shape, *strides)))


_infer_metadata_type.define_eval(run_per_thread(_evaluate_metadata, is_per_thread_view))


@dialect.define_op(
    "memref.extract_aligned_pointer_as_index", syntax="{operands} :arrow", traits=GENERAL, label="pointer", writes=()
)
def _infer_pointer_type(op: Op, x: Type) -> Type:
    require_buffer(x)
    return INDEX_TYPE


_infer_pointer_type.define_eval(lambda ctx, x: ctx.xp.asarray(get_address(get_allocation(x)), "i8"))


@dialect.define_op("memref.transpose", attrs=[Attr("permutation", "raw")], traits=GENERAL)
def _infer_transpose_type(op: Op, x: MemRefType) -> Type:
    require_dimensions(_get_permutation(op), len(x.shape))
    require(len(_get_permutation(op)) == len(x.shape), f"{op.attrs['permutation']} is not a permutation for {x}")
    return op.type


def _get_permutation(op: Op) -> Sequence[int]:
    results = parse_affine_map(op.attrs["permutation"]).results
    return [result.position if isinstance(result, AffineInput) else -1 for result in results]


_infer_transpose_type.define_eval(
    run_per_thread(lambda ctx, x: x.transpose(_get_permutation(ctx.op)), is_per_thread_view)
)


@dialect.define_op("memref.view", traits=EFFECTFUL)
def _infer_view_type(op: Op, x: MemRefType, shift: Type, *sizes: Type) -> Type:
    require(x.dtype is S8 and len(x.shape) == 1, f"the source of a view must be a 1-D buffer of i8, not {x}")
    return view_shapes.infer_allocation_type(op, *sizes)


def _evaluate_view(ctx: EvalContext, x: Array, shift: Array, *sizes: Array) -> Array:
    """Each view has separate storage, to allow float64 elements. That is valid unless another type reads its bytes."""
    shape, base, width = view_shapes.get_allocated_shape(ctx, sizes), get_allocation(x), ctx.dtype.storage.itemsize
    start = ctx.to_python(shift)
    if not 0 <= start <= start + math.prod(shape) * width <= x.size:
        raise ProgramFault(f"{ctx.op.name} does not fit in its {x.size} bytes")
    typed_views = ctx.evaluator.memory.typed_views
    if id(base) not in typed_views:
        weakref.finalize(base, typed_views.pop, id(base))
    start += get_address(x) - get_address(base)
    views, span = typed_views.setdefault(id(base), {}), range(start, start + math.prod(shape) * width)
    if (key := (span, ctx.dtype.name)) not in views:
        if ctx.to_python(x.any()) or any(max(other.start, start) < min(other.stop, span.stop) for other, _ in views):
            raise CannotExecute(f"{ctx.op.name} reads bytes that were written as another type or shape")
        views[key] = ctx.create_zeros(math.prod(shape), ctx.dtype)
    return views[key].reshape(shape)


_infer_view_type.define_eval(run_per_thread(_evaluate_view, is_per_thread_view))
