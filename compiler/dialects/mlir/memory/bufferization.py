"""Globals, and the less common allocations, copies and casts of `memref`, `bufferization` and `gpu`."""

from passlens.compiler.dialects.hlo.data_movement import evaluate_constant
from passlens.compiler.dialects.mlir import view_shapes
from passlens.compiler.dialects.mlir.view_shapes import GENERAL, INDEX_TYPE
from passlens.compiler.errors import CannotExecute, ProgramFault
from passlens.compiler.ir import VOID, ArrayType, Elided, MemRefType, Op, TensorType, Type
from passlens.compiler.ir.types import unpack_type
from passlens.compiler.ops import Array, Attr, Dialect, EvalContext, Value
from passlens.compiler.ops.combiners import pack_values
from passlens.compiler.ops.constraints import require, require_same_type

from . import memref, tensor
from .memref import EFFECTFUL, evaluate_noop, infer_buffer_use_type, require_buffer
from .strided_metadata import get_address, get_allocation

dialect = Dialect()

_ALIGNMENT = Attr("alignment", "int", None)


@dialect.define_op(
    "memref.get_global",
    attrs=[Attr("name", "symbol"), Attr("value", "literal", mlir=None), Attr("is_constant", "bool", mlir=None)],
    traits=EFFECTFUL,
    label="global",
)
def _infer_get_global_type(op: Op) -> Type:
    """The instruction holds the global's initial value, so that its signature determines its result."""
    require_buffer(op.type)
    return op.type


@_infer_get_global_type.define_eval
def _evaluate_get_global(ctx: EvalContext) -> Array:
    name, entries = ctx.attrs["name"], ctx.evaluator.module.entries
    if isinstance(ctx.attrs["value"], Elided):
        raise CannotExecute(f"the text does not give the value of @{name}")
    # An entry function that reads a global runs as one instruction, in one evaluator.
    bodies = [entries[0].body, *(op.regions[0] for op in entries[0].body.ops if op.kind == "passlens.on_copies")]
    is_persistent = len(entries) == 1 and any(op.kind == ctx.op.kind for body in bodies for op in body.ops)
    if not ctx.attrs["is_constant"] and not is_persistent:
        raise CannotExecute(f"the mutable global @{name} persists across calls")
    buffers = ctx.evaluator.memory.globals
    if name not in buffers:
        buffers[name] = ctx.xp.array(evaluate_constant(ctx), order="C")
    return buffers[name]


def _evaluate_copy(ctx: EvalContext, x: Array, *ignored: Value) -> Array:
    return ctx.xp.array(x, order="C")


def _infer_cast_type(op: Op, x: ArrayType) -> Type:
    require(x.dtype is op.dtype, f"{x} is incompatible with {op.type}")
    return op.type


def _infer_alignment_type(op: Op, x: ArrayType) -> Type:
    require_buffer(x)
    return op.type


dialect.add_op(
    "bufferization.clone", _infer_cast_type, _evaluate_copy, syntax="{operands} :to", traits=EFFECTFUL, writes=()
)
dialect.add_op("bufferization.to_memref", _infer_cast_type, _evaluate_copy, traits=EFFECTFUL, label="buffer")
dialect.add_op(
    "memref.memory_space_cast", _infer_cast_type, view_shapes.evaluate_cast, syntax="{operands} :to", traits=GENERAL
)
dialect.define_op("memref.assume_alignment", attrs=[_ALIGNMENT], traits=EFFECTFUL)(_infer_alignment_type).define_eval(
    lambda ctx, x: () if ctx.op.type == VOID else x
)


IN_TENSOR = "bufferization.materialize_in_tensor"
"""The kind of a `materialize_in_destination` whose destination is a tensor."""


@dialect.define_op(IN_TENSOR, traits=GENERAL, label="materialized")
def _infer_materialize_type(op: Op, source: TensorType, destination: TensorType) -> Type:
    require_same_type(source, destination)
    return destination


_infer_materialize_type.define_eval(lambda ctx, source, destination: source)


@dialect.define_op("bufferization.dealloc_tensor", syntax="{operands} :operands", traits=EFFECTFUL)
def _infer_dealloc_tensor_type(op: Op, x: TensorType) -> Type:
    return VOID


_infer_dealloc_tensor_type.define_eval(evaluate_noop)


@dialect.define_op(
    "bufferization.alloc_tensor",
    attrs=[Attr("copies", "bool", False, mlir=None), Attr("memory_space", "raw", None)],
    traits=GENERAL,
    label="empty",
)
def _infer_alloc_tensor_type(op: Op, *operands: Type) -> Type:
    return operands[0] if op.attrs["copies"] else view_shapes.infer_allocation_type(op, *operands)


@_infer_alloc_tensor_type.define_eval
def _evaluate_alloc_tensor(ctx: EvalContext, *operands: Array) -> Array:
    assert tensor.empty.evaluate is not None
    return operands[0] if ctx.attrs["copies"] else tensor.empty.evaluate(ctx, *operands)


@dialect.define_op("bufferization.dealloc", traits=EFFECTFUL, writes=())
def _infer_dealloc_type(op: Op, *operands: Type) -> Type:
    """The operands are n buffers, n conditions, and the retained buffers, each of which has a result."""
    count = len(operands) - len(unpack_type(op.type))
    require(count % 2 == 0, f"each buffer needs a condition, but there are {count} buffers and conditions")
    return op.type


@_infer_dealloc_type.define_eval
def _evaluate_dealloc(ctx: EvalContext, *operands: Array) -> Value:
    """Return, for each retained buffer, whether its ownership passes to the caller."""
    count = (len(operands) - len(unpack_type(ctx.op.type))) // 2
    owned = {get_address(get_allocation(x)) for x, is_owned in zip(operands, operands[count : 2 * count]) if is_owned}
    return pack_values([ctx.xp.asarray(get_address(get_allocation(x)) in owned) for x in operands[2 * count :]])


@dialect.define_op("memref.realloc", attrs=[_ALIGNMENT], traits=EFFECTFUL, writes=())
def _infer_realloc_type(op: Op, x: MemRefType, *sizes: Type) -> Type:
    require(x.dtype is op.dtype and len(x.shape) == len(op.shape) == 1, f"{x} is incompatible with {op.type}")
    return view_shapes.infer_allocation_type(op, *sizes)


@_infer_realloc_type.define_eval
def _evaluate_realloc(ctx: EvalContext, x: Array, *sizes: Array) -> Array:
    result = ctx.xp.zeros(view_shapes.get_allocated_shape(ctx, sizes), x.dtype)
    result[: len(x)] = x[: len(result)]
    return result


def _infer_reshape_type(op: Op, x: ArrayType, shape: ArrayType) -> Type:
    require(len(shape.shape) == 1 and shape.dtype.is_integer, f"the shape must be an integer vector, not {shape}")
    return _infer_cast_type(op, x)


def _evaluate_reshape(ctx: EvalContext, x: Array, sizes: Array) -> Array:
    shape = ctx.to_python(sizes)
    if min(shape, default=0) < 0 or ctx.to_python(sizes.prod()) != x.size:
        raise ProgramFault(f"{ctx.op.name} cannot reshape {list(x.shape)} to {shape}")
    return view_shapes.evaluate_cast(ctx, x.reshape(shape))


def _infer_rank_type(op: Op, x: ArrayType) -> Type:
    return INDEX_TYPE


for _dialect in ("tensor", "memref"):
    dialect.add_op(f"{_dialect}.reshape", _infer_reshape_type, _evaluate_reshape, traits=GENERAL)
    dialect.add_op(
        f"{_dialect}.rank", _infer_rank_type, lambda ctx, x: ctx.xp.asarray(x.ndim, "i8"), traits=GENERAL, writes=()
    )


def _define_alias(kind: str, original: str, *attrs: Attr) -> None:
    """Define the operation `kind` with the rules of the `memref` operation `original`."""
    definition = memref.dialect.definitions[original]
    assert definition.evaluate is not None
    dialect.define_op(kind, attrs=attrs, traits=EFFECTFUL, label=definition.label, writes=definition.writes)(
        definition.infer
    ).define_eval(definition.evaluate)


_define_alias("gpu.alloc", "memref.alloc", Attr("hostShared", "flag", False))
_define_alias("memref.tensor_store", "memref.copy")
dialect.add_op(
    "gpu.dealloc", infer_buffer_use_type, evaluate_noop, syntax="{operands} :operands", traits=EFFECTFUL, writes=()
)


def _infer_fill_type(op: Op, target: MemRefType, source: ArrayType) -> Type:
    require_buffer(target)
    require(target.dtype is source.dtype, f"cannot write {source} to {target}")
    return VOID


def _evaluate_fill(ctx: EvalContext, target: Array, source: Array) -> Value:
    if source.ndim and source.shape != target.shape:
        raise ProgramFault(f"{ctx.op.name} copies the shape {list(source.shape)} into {list(target.shape)}")
    target[...] = source
    return ()


for _kind in ("gpu.memcpy", "gpu.memset"):
    dialect.add_op(
        _kind, _infer_fill_type, _evaluate_fill, syntax="{operands} :operands", traits=EFFECTFUL, writes=(0,)
    )
