"""The `tensor` dialect."""

from passlens.compiler.dialects.mlir import view_shapes
from passlens.compiler.dialects.mlir.view_shapes import (
    GENERAL,
    GROUPS,
    OUTPUT_SHAPE,
    SLICE_ATTRS,
    check_slice,
    get_slice_view,
    require_indices,
)
from passlens.compiler.errors import ProgramFault
from passlens.compiler.ir import VOID, Op, ScalarType, TensorType, Type
from passlens.compiler.ops import Array, Dialect, EvalContext, Trait, Value
from passlens.compiler.ops.constraints import require, require_same_type

dialect = Dialect()

dialect.add_op("tensor.dim", view_shapes.infer_dim_type, view_shapes.evaluate_dim, traits=GENERAL)
dialect.define_op("tensor.collapse_shape", attrs=[GROUPS], traits=GENERAL | Trait.ALIASES)(
    view_shapes.infer_collapse_type
).define_eval(view_shapes.evaluate_collapse)
dialect.define_op("tensor.expand_shape", attrs=[GROUPS, OUTPUT_SHAPE], traits=GENERAL | Trait.ALIASES)(
    view_shapes.infer_expand_type
).define_eval(view_shapes.evaluate_expand)
empty = dialect.define_op("tensor.empty", syntax="({operands}) :result", traits=GENERAL | Trait.NO_KERNEL)(
    view_shapes.infer_allocation_type
)


@empty.define_eval
def _evaluate_empty(ctx: EvalContext, *sizes: Array) -> Array:
    """The contents are unspecified; zeros keep runs deterministic."""
    return ctx.xp.broadcast_to(ctx.create_zeros((), ctx.dtype), view_shapes.get_allocated_shape(ctx, sizes))


@dialect.define_op("tensor.cast", syntax="{operands} :to", traits=GENERAL | Trait.NO_KERNEL)
def _infer_cast_type(op: Op, x: TensorType) -> Type:
    return x


_infer_cast_type.define_eval(view_shapes.evaluate_cast)


@dialect.define_op("tensor.from_elements", syntax="{operands} :result", traits=GENERAL)
def _infer_from_elements_type(op: Op, *elements: Type) -> Type:
    require(op.tensor.is_static and len(elements) == op.tensor.size, f"{len(elements)} elements do not fill {op.type}")
    for element in elements:
        require_same_type(element, ScalarType(op.dtype), "elements")
    return op.type


@_infer_from_elements_type.define_eval
def _evaluate_from_elements(ctx: EvalContext, *elements: Array) -> Array:
    if not ctx.shape:
        return elements[0]  # in a kernel, this holds one value for each thread
    return ctx.xp.stack(elements).reshape(ctx.shape) if elements else _evaluate_empty(ctx)


@dialect.define_op("tensor.splat", traits=GENERAL)
def _infer_splat_type(op: Op, element: Type, *sizes: Type) -> Type:
    require_same_type(element, ScalarType(op.dtype), "value and tensor elements")
    return view_shapes.infer_allocation_type(op, *sizes)


@_infer_splat_type.define_eval
def _evaluate_splat(ctx: EvalContext, element: Array, *sizes: Array) -> Array:
    return ctx.xp.broadcast_to(element, view_shapes.get_allocated_shape(ctx, sizes))


@dialect.define_op("tensor.extract", traits=GENERAL)
def _infer_extract_type(op: Op, x: TensorType, *indices: Type) -> Type:
    require_indices(indices, x.rank)
    return ScalarType(x.dtype)


@_infer_extract_type.define_eval
def _evaluate_extract(ctx: EvalContext, x: Array, *indices: Array) -> Array:
    if indices and ctx.evaluator.threads:
        return ctx.evaluator.threads.load_elements(ctx, x, indices)
    return x[view_shapes.check_index(ctx, x.shape, indices)] if indices else x


@dialect.define_op("tensor.insert", traits=GENERAL)
def _infer_insert_type(op: Op, element: Type, x: TensorType, *indices: Type) -> Type:
    require_same_type(element, _infer_extract_type.infer(op, x, *indices), "value and tensor elements")
    return x


@_infer_insert_type.define_eval
def _evaluate_insert(ctx: EvalContext, element: Array, x: Array, *indices: Array) -> Array:
    result = ctx.xp.array(x)
    result[view_shapes.check_index(ctx, x.shape, indices)] = element
    return result


@dialect.define_op("tensor.extract_slice", attrs=SLICE_ATTRS, traits=GENERAL)
def _infer_extract_slice_type(op: Op, x: TensorType, *indices: Type) -> Type:
    check_slice(op, x, op.tensor, indices)
    return op.type


@_infer_extract_slice_type.define_eval
def _evaluate_extract_slice(ctx: EvalContext, x: Array, *indices: Array) -> Array:
    return get_slice_view(ctx, x, ctx.op.tensor, indices)


@dialect.define_op("tensor.insert_slice", attrs=SLICE_ATTRS, traits=GENERAL)
def _infer_insert_slice_type(op: Op, source: TensorType, target: TensorType, *indices: Type) -> Type:
    check_slice(op, target, source, indices)
    return target


@dialect.define_op("tensor.parallel_insert_slice", attrs=SLICE_ATTRS, traits=GENERAL | Trait.EFFECTS)
def _infer_parallel_insert_slice_type(op: Op, source: TensorType, target: TensorType, *indices: Type) -> Type:
    check_slice(op, target, source, indices)
    return VOID


@_infer_parallel_insert_slice_type.define_eval
def _evaluate_parallel_insert_slice(ctx: EvalContext, source: Array, target: Array, *indices: Array) -> Value:
    """Write `source` into `target` in place; `scf.forall` passes its body a private copy."""
    view = get_slice_view(ctx, target, ctx.get_operand(0).tensor, indices)
    if view.shape != source.shape:
        raise ProgramFault(f"{ctx.op.name} inserts the shape {list(source.shape)} into a slice of {list(view.shape)}")
    view[...] = source
    return ()


@_infer_insert_slice_type.define_eval
def _evaluate_insert_slice(ctx: EvalContext, source: Array, target: Array, *indices: Array) -> Array:
    result = ctx.xp.array(target)
    _evaluate_parallel_insert_slice(ctx, source, result, *indices)
    return result
