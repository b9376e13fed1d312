"""The LLVM dialect's memory operations, and the casts between its types and the builtin ones."""

from dataclasses import replace

from passlens.compiler.dialects.hlo.data_movement import evaluate_constant
from passlens.compiler.dialects.mlir.op_builders import define_rule
from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import MemRefType, Shape, Type
from passlens.compiler.ir.dtypes import S64
from passlens.compiler.ir.types import VectorMemRefType, get_dtype, unpack_type
from passlens.compiler.ops import Array, Dialect, EvalContext, Trait, Value

from .heap import allocate_bytes, create_descriptor, find_allocation, get_elements, view_descriptor
from .types import count_scalars, get_member

dialect = Dialect()

ACCESS = Trait.EXACT | Trait.EFFECTS | Trait.USES_POINTERS
CAST = "builtin.unrealized_conversion_cast"
_HINTS = "alignment nontemporal"


def _get_byte_size(type: Type) -> int:
    return count_scalars(type) * type.dtype.storage.itemsize  # type: ignore[union-attr]


@define_rule(dialect, "llvm.alloca", "alignment element_type", ACCESS)
def _allocate_on_stack(ctx: EvalContext, count: Array) -> Array:
    return ctx.xp.asarray(allocate_bytes(ctx, ctx.to_python(count) * _get_byte_size(ctx.attrs["element_type"])), "i8")


@define_rule(dialect, "llvm.mlir.addressof", "name value element_type", ACCESS)
def _get_global_address(ctx: EvalContext) -> Array:
    """The instruction holds the initial value of its global, so that its signature determines its result."""
    addresses, type = ctx.evaluator.memory.globals, ctx.attrs["element_type"]
    if (key := f"&{ctx.attrs['name']}") not in addresses:
        address = allocate_bytes(ctx, _get_byte_size(type))
        value = evaluate_constant(replace(ctx, op=replace(ctx.op, type=type)))
        get_elements(ctx, address, type.dtype, count_scalars(type))[...] = value
        addresses[key] = ctx.xp.asarray(address, "i8")
    return addresses[key]


@define_rule(dialect, "llvm.getelementptr", "position element_type")
def _compute_address(ctx: EvalContext, pointer: Array, *indices: Array) -> Array:
    dynamic, type = [ctx.to_python(index) for index in reversed(indices)], ctx.attrs["element_type"]
    first, *rest = [dynamic.pop() if entry is None else entry for entry in ctx.attrs["position"]]
    offset = first * _get_byte_size(type) + get_member(type, tuple(rest)).start * type.dtype.storage.itemsize
    return ctx.xp.asarray(pointer + ctx.xp.asarray(offset % (1 << 64), "u8").astype("i8"))


@define_rule(dialect, "llvm.load", _HINTS, ACCESS)
def _load_value(ctx: EvalContext, pointer: Array) -> Array:
    return ctx.xp.array(get_elements(ctx, ctx.to_python(pointer), ctx.dtype, count_scalars(ctx.op.type)))


@define_rule(dialect, "llvm.store", _HINTS, ACCESS)
def _store_value(ctx: EvalContext, value: Array, pointer: Array) -> Value:
    get_elements(ctx, ctx.to_python(pointer), ctx.get_operand(0).dtype, value.size)[...] = value
    return ()


def _get_masked_elements(ctx: EvalContext, pointer: Array, mask: Array, type: Type) -> tuple[Array, Array]:
    """Return the memory at `pointer` up to the last lane of `mask` that is set, and the indices of the set lanes."""
    lanes = ctx.xp.flatnonzero(mask)
    count = ctx.to_python(lanes[-1]) + 1 if lanes.size else 0
    return get_elements(ctx, ctx.to_python(pointer), type.dtype, count), lanes  # type: ignore[union-attr]


@define_rule(dialect, "llvm.intr.masked.load", _HINTS, ACCESS)
def _load_masked(ctx: EvalContext, pointer: Array, mask: Array, padding: Array = 0) -> Array:
    (elements, lanes), result = (
        _get_masked_elements(ctx, pointer, mask, ctx.op.type),
        ctx.create_zeros(ctx.shape, ctx.dtype),
    )
    result[...] = padding
    result[lanes] = elements[lanes]
    return result


@define_rule(dialect, "llvm.intr.masked.store", _HINTS, ACCESS)
def _store_masked(ctx: EvalContext, value: Array, pointer: Array, mask: Array) -> Value:
    elements, lanes = _get_masked_elements(ctx, pointer, mask, ctx.get_operand(0).type)
    elements[lanes] = value[lanes]
    return ()


@define_rule(dialect, "llvm.intr.memcpy", "isVolatile", ACCESS)
def _copy_bytes(ctx: EvalContext, target: Array, source: Array, byte_count: Array) -> Value:
    addresses = ctx.to_python(target), ctx.to_python(source)
    if dtype := find_allocation(ctx, addresses[1])[0].dtype or find_allocation(ctx, addresses[0])[0].dtype:
        count, remainder = divmod(ctx.to_python(byte_count), dtype.storage.itemsize)
        if remainder or count < 0:
            raise CannotExecute(f"{ctx.op.name} copies a part of an element")
        get_elements(ctx, addresses[0], dtype, count)[...] = get_elements(ctx, addresses[1], dtype, count)
    return ()


def read_unranked_descriptor(ctx: EvalContext, rank: int, address: int) -> list[int]:
    """Return the fields of the descriptor of `rank` at `address`."""
    return list(ctx.to_python(get_elements(ctx, address, S64, 3 + 2 * rank)))


def _get_vector_shape(type: Type) -> Shape:
    return type.vector_type.shape if isinstance(type, VectorMemRefType) else ()


def _cast_from_buffer(ctx: EvalContext, x: Array, source: MemRefType) -> Array:
    fields = create_descriptor(ctx, x, source.dtype, _get_vector_shape(source))
    if source.ranked:
        return ctx.xp.asarray(fields, "i8")
    address = allocate_bytes(ctx, 8 * len(fields))
    get_elements(ctx, address, S64, len(fields))[...] = ctx.xp.asarray(fields)
    return ctx.xp.asarray([x.ndim, address], "i8")


@define_rule(dialect, CAST, traits=ACCESS, writes=None)
def _cast_value(ctx: EvalContext, *operands: Array) -> Value:
    """Convert between a builtin type and its lowered form. A descriptor is one struct, or its fields."""
    source, target = ctx.get_operand(0).type, ctx.op.type
    if isinstance(source, MemRefType) and not isinstance(target, MemRefType):
        fields = _cast_from_buffer(ctx, *operands, source)  # type: ignore[call-arg]
        return tuple(fields) if len(unpack_type(target)) > 1 else fields
    if isinstance(target, MemRefType) and not isinstance(source, MemRefType):
        fields = ctx.to_python(ctx.xp.concatenate([x.reshape(-1) for x in operands]))
        if target.ranked and len(fields) != 3 + 2 * (len(target.shape) - len(_get_vector_shape(target))):
            raise CannotExecute(f"{ctx.op.name} casts a value that is not a descriptor to {target}")
        fields = fields if target.ranked else read_unranked_descriptor(ctx, *fields)
        return view_descriptor(ctx, fields, target.dtype, _get_vector_shape(target))
    dtypes = get_dtype(source), get_dtype(target)
    if len(operands) != 1 or not (dtypes[0] and dtypes[1] and dtypes[0].storage == dtypes[1].storage):
        raise CannotExecute(f"Passlens does not know how to cast {source} to {target} ({ctx.op.name})")
    return operands[0]
