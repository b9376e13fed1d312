"""`memref` and `bufferization`. A buffer is an array that is written in place, and a view shares its memory."""

import math

from passlens.compiler.dialects.mlir import view_shapes
from passlens.compiler.dialects.mlir.per_thread import has_per_thread_buffer, is_per_thread_view, run_per_thread
from passlens.compiler.dialects.mlir.view_shapes import GENERAL, GROUPS, OUTPUT_SHAPE, SLICE_ATTRS, require_indices
from passlens.compiler.errors import CannotExecute, ProgramFault
from passlens.compiler.ir import VOID, MemRefType, Op, ScalarType, TensorType, Type
from passlens.compiler.ir.types import VectorMemRefType, shapes_match
from passlens.compiler.ops import Array, Attr, Dialect, EvalContext, Trait, Value
from passlens.compiler.ops.constraints import require, require_same_type

dialect = Dialect()

EFFECTFUL = GENERAL | Trait.EFFECTS
_ALIGNMENT = Attr("alignment", "int", None)
_ACCESS = [_ALIGNMENT, Attr("nontemporal", "bool", False)]
OFFSET = Attr("offset", "int", None, mlir="passlens.offset")
"""The offset from buffer assignment. The interpreter allocates each buffer separately, to allow float64 elements."""


def require_buffer(x: Type) -> None:
    """Raise InvalidIR unless the type `x` is a memref."""
    require(isinstance(x, MemRefType), f"expected a memref, not {x}")


def _infer_alloc_type(op: Op, *sizes: Type) -> Type:
    require_buffer(op.type)
    return view_shapes.infer_allocation_type(op, *sizes)


def _evaluate_alloc(ctx: EvalContext, *sizes: Array) -> Value:
    shape, dtype = view_shapes.get_allocated_shape(ctx, sizes), ctx.get_compute_dtype(ctx.dtype)
    threads = ctx.evaluator.threads
    return threads.allocate_private(shape, dtype) if threads else ctx.xp.zeros(shape, dtype)


for _kind in ("memref.alloc", "memref.alloca"):
    _register = dialect.define_op(
        _kind,
        attrs=[_ALIGNMENT, OFFSET],
        syntax="({operands}) :result",
        traits=EFFECTFUL | Trait.ALLOCATES,
        label="buffer",
    )
    _register(_infer_alloc_type).define_eval(_evaluate_alloc)


def infer_buffer_use_type(op: Op, x: Type) -> Type:
    """Verify that the only operand type `x` is a memref, and return VOID."""
    require_buffer(x)
    return VOID


def evaluate_noop(ctx: EvalContext, *operands: Value) -> Value:
    """Ignore `operands` and return no results."""
    return ()


dialect.add_op(
    "memref.dealloc", infer_buffer_use_type, evaluate_noop, syntax="{operands} :operands", traits=EFFECTFUL, writes=()
)
dialect.define_op("memref.dim", traits=GENERAL, writes=())(view_shapes.infer_dim_type).define_eval(
    run_per_thread(view_shapes.evaluate_dim, has_per_thread_buffer)
)
dialect.define_op("memref.collapse_shape", attrs=[GROUPS], traits=GENERAL | Trait.VIEW, writes=())(
    view_shapes.infer_collapse_type
).define_eval(run_per_thread(view_shapes.evaluate_collapse, has_per_thread_buffer))
dialect.define_op("memref.expand_shape", attrs=[GROUPS, OUTPUT_SHAPE], traits=GENERAL | Trait.VIEW, writes=())(
    view_shapes.infer_expand_type
).define_eval(run_per_thread(view_shapes.evaluate_expand, has_per_thread_buffer))


@dialect.define_op("memref.cast", syntax="{operands} :to", traits=GENERAL | Trait.VIEW, writes=())
def _infer_cast_type(op: Op, x: MemRefType) -> Type:
    assert isinstance(op.type, MemRefType)
    is_valid = x.dtype is op.dtype and (not (x.ranked and op.type.ranked) or shapes_match(x.shape, op.shape))
    require(is_valid, f"{x} cannot be cast to {op.type}")
    return op.type


_infer_cast_type.define_eval(run_per_thread(view_shapes.evaluate_cast, has_per_thread_buffer))


@dialect.define_op("memref.subview", attrs=SLICE_ATTRS, traits=GENERAL | Trait.VIEW, writes=())
def _infer_subview_type(op: Op, x: MemRefType, *indices: Type) -> Type:
    assert isinstance(op.type, MemRefType)
    view_shapes.check_slice(op, x, op.type, indices)
    return op.type


def _evaluate_subview(ctx: EvalContext, x: Array, *indices: Array) -> Array:
    if ctx.evaluator.threads and (not hasattr(x, "strides") or any(index.ndim for index in indices)):
        raise CannotExecute(f"{ctx.op.name} is a view that differs from thread to thread")
    return view_shapes.get_slice_view(ctx, x, ctx.op.type, indices)  # type: ignore[arg-type]


_infer_subview_type.define_eval(run_per_thread(_evaluate_subview, is_per_thread_view))


def compute_row_major_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the strides, in elements, of a contiguous row-major array of `shape`."""
    return tuple(math.prod(shape[dimension + 1 :]) for dimension in range(len(shape)))


@dialect.define_op("memref.load", attrs=_ACCESS, traits=EFFECTFUL, writes=())
def infer_load_type(op: Op, x: MemRefType, *indices: Type) -> Type:
    """Verify `indices` against the buffer type `x`, and return its element type."""
    require_buffer(x)
    element_type = x.vector_type if isinstance(x, VectorMemRefType) else ScalarType(x.dtype)
    require_indices(indices, len(x.shape) - len(element_type.shape))
    return element_type


def require_single_thread(ctx: EvalContext) -> None:
    """Raise CannotExecute if the instruction of `ctx` runs in a kernel or a vectorized loop."""
    if ctx.evaluator.threads:
        raise CannotExecute(f"Passlens does not know how to execute {ctx.op.name} in several threads")


def _evaluate_load(ctx: EvalContext, x: Array, *indices: Array) -> Array:
    if ctx.shape:
        require_single_thread(ctx)
    if ctx.evaluator.threads:
        return ctx.evaluator.threads.load_elements(ctx, x, indices)
    return ctx.xp.array(x[view_shapes.check_index(ctx, x.shape[: len(indices)], indices)])


infer_load_type.define_eval(run_per_thread(_evaluate_load, has_per_thread_buffer))


@dialect.define_op("memref.store", attrs=_ACCESS, traits=EFFECTFUL, writes=(1,))
def infer_store_type(op: Op, value: Type, x: MemRefType, *indices: Type) -> Type:
    """Verify `value` and `indices` against the buffer type `x`, and return VOID."""
    require_same_type(value, infer_load_type.infer(op, x, *indices), "value and buffer elements")
    return VOID


def _evaluate_store(ctx: EvalContext, value: Array, x: Array, *indices: Array) -> Value:
    if ctx.get_operand(0).shape:
        require_single_thread(ctx)
    if ctx.evaluator.threads:
        ctx.evaluator.threads.store_elements(ctx, value, x, indices)
    else:
        x[view_shapes.check_index(ctx, x.shape[: len(indices)], indices)] = value
    return ()


infer_store_type.define_eval(run_per_thread(_evaluate_store, has_per_thread_buffer))


def _infer_copy_type(op: Op, source: TensorType | MemRefType, target: MemRefType) -> Type:
    require_buffer(target)
    require(
        source.dtype is target.dtype and shapes_match(source.shape, target.shape), f"cannot copy {source} to {target}"
    )
    return VOID


def _evaluate_copy(ctx: EvalContext, source: Array, target: Array) -> Value:
    if ctx.evaluator.threads:
        raise CannotExecute(f"{ctx.op.name} copies a whole buffer inside a kernel")
    if source.shape != target.shape:
        raise ProgramFault(f"{ctx.op.name} copies the shape {list(source.shape)} into {list(target.shape)}")
    target[...] = source
    return ()


dialect.add_op("memref.copy", _infer_copy_type, run_per_thread(_evaluate_copy), traits=EFFECTFUL, writes=(1,))
dialect.define_op("bufferization.materialize_in_destination", traits=EFFECTFUL, label="write", writes=(1,))(
    _infer_copy_type
).define_eval(_evaluate_copy)


def _copy_array(ctx: EvalContext, x: Array) -> Array:
    return ctx.xp.array(x, order="C")


@dialect.define_op(
    "bufferization.to_tensor",
    attrs=[Attr(n, "bool", False) for n in ("restrict", "writable")],
    traits=EFFECTFUL,
    writes=(),
)
def _infer_to_tensor_type(op: Op, x: MemRefType) -> Type:
    require_buffer(x)
    return TensorType(x.dtype, x.shape)


@dialect.define_op(
    "bufferization.to_buffer", attrs=[Attr("read_only", "bool", False)], traits=EFFECTFUL, label="buffer"
)
def _infer_to_buffer_type(op: Op, x: TensorType) -> Type:
    require_same_type(x, _infer_to_tensor_type.infer(op, op.type), "tensor and the buffer")
    return op.type


_infer_to_tensor_type.define_eval(_copy_array)
_infer_to_buffer_type.define_eval(_copy_array)
