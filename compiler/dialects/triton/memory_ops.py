"""Triton's operations on global memory: loads, stores, atomics and tensor descriptors."""

import math
from collections.abc import Callable, Sequence

from passlens.compiler.dialects.mlir.memory.memref import EFFECTFUL
from passlens.compiler.errors import CannotExecute, ProgramFault
from passlens.compiler.ir import DType, Shape
from passlens.compiler.ops import Array, Attr, Dialect, EvalContext, Trait, Value
from passlens.compiler.ops.numerics import round_to_type, to_bits

from .global_memory import get_base_pointer
from .instances import append_axes, declare_ignored_attrs, define_ops, get_instances, get_word, group_operands
from .types import DESCRIPTOR_TYPE, MAX_DESCRIPTOR_RANK, get_pointee

dialect = Dialect()

CACHE_ATTRS = declare_ignored_attrs("cache cacheModifier cachePolicy evict evictionPolicy isVolatile ignore_cta")
_SCRATCH_ALLOCATION_INDEX = 4095


def load_tile(ctx: EvalContext, pointers: Array, dtype: DType, mask: Array | None, other: Array | None) -> Array:
    """Return the elements of `dtype` at `pointers` where `mask` is true, and elsewhere `other` or zero."""
    instances = get_instances(ctx)
    selected, keys = instances.select_elements(pointers, mask)
    result = ctx.create_zeros(selected.shape, dtype)
    if other is not None:
        result[...] = other
    result[selected] = instances.memory.load_elements(ctx, keys, dtype)
    return result


@define_ops(dialect, "tt.load", attrs=CACHE_ATTRS, traits=EFFECTFUL | Trait.MOVES)
def _evaluate_load(ctx: EvalContext, pointers: Array, mask: Array | None = None, other: Array | None = None) -> Array:
    return load_tile(ctx, pointers, ctx.dtype, mask, other)


def _store_tile(ctx: EvalContext, pointers: Array, values: Array, dtype: DType, mask: Array | None) -> Value:
    instances = get_instances(ctx)
    selected, keys = instances.select_elements(pointers, mask)
    instances.memory.store_elements(ctx, keys, instances.broadcast_value(values)[selected], dtype)
    return ()


@define_ops(dialect, "tt.store", attrs=CACHE_ATTRS, traits=EFFECTFUL)
def _evaluate_store(ctx: EvalContext, pointers: Array, values: Array, mask: Array | None = None) -> Value:
    return _store_tile(ctx, pointers, values, ctx.get_operand(1).dtype, mask)


def _update_atomically(
    ctx: EvalContext,
    pointers: Array,
    operands: Sequence[Array],
    dtype: DType,
    mask: Array | None,
    combine: Callable[..., Array],
) -> Array:
    """Replace each element x at `pointers` by `combine(x, *operands)`, in row-major order. Return each x."""
    xp, instances = ctx.xp, get_instances(ctx)
    selected, keys = instances.select_elements(pointers, mask)
    operands = [instances.broadcast_value(x)[selected] for x in operands]
    distinct, slots = xp.unique(keys, return_inverse=True)
    contents, previous = instances.memory.load_elements(ctx, distinct, dtype), ctx.create_zeros(keys.size, dtype)
    order = xp.argsort(slots, kind="stable")
    ranks = xp.arange(keys.size) - xp.searchsorted(slots[order], slots[order])
    for rank in range(ctx.to_python(ranks.max()) + 1 if keys.size else 0):
        chosen = order[ranks == rank]
        previous[chosen] = contents[slots[chosen]]
        updated = combine(previous[chosen], *(x[chosen] for x in operands))
        contents[slots[chosen]] = round_to_type(ctx.device, updated, dtype, ctx.is_float64)
    instances.memory.store_elements(ctx, distinct, contents, dtype)
    result = ctx.create_zeros(selected.shape, dtype)
    result[selected] = previous
    return result


def _get_atomic_function(ctx: EvalContext, dtype: DType) -> Callable[[Array, Array], Array]:
    xp = ctx.xp

    def is_below(x: Array, y: Array) -> Array:
        return to_bits(ctx.device, x, dtype) < to_bits(ctx.device, y, dtype)

    functions: dict[str, Callable[[Array, Array], Array]] = {
        "add": xp.add,
        "fadd": xp.add,
        "and": xp.bitwise_and,
        "or": xp.bitwise_or,
        "xor": xp.bitwise_xor,
        "max": xp.maximum,
        "min": xp.minimum,
        "umax": lambda x, y: xp.where(is_below(x, y), y, x),
        "umin": lambda x, y: xp.where(is_below(x, y), x, y),
        "exch": lambda x, y: y,
    }
    return functions[get_word(ctx, 0, list(functions))]


@define_ops(dialect, "tt.atomic_rmw", traits=EFFECTFUL)
def _evaluate_atomic_rmw(ctx: EvalContext, pointers: Array, values: Array, mask: Array | None = None) -> Array:
    return _update_atomically(ctx, pointers, [values], ctx.dtype, mask, _get_atomic_function(ctx, ctx.dtype))


@define_ops(dialect, "tt.atomic_cas", traits=EFFECTFUL)
def _evaluate_atomic_cas(ctx: EvalContext, pointers: Array, expected: Array, values: Array) -> Array:
    def swap_if_equal(current: Array, expected: Array, replacement: Array) -> Array:
        return ctx.xp.where(current == expected, replacement, current)

    return _update_atomically(ctx, pointers, [expected, values], ctx.dtype, None, swap_if_equal)


def create_descriptor(
    ctx: EvalContext, base: Array, shape: Sequence[Array], strides: Sequence[Array], pads_with_nan: bool
) -> Array:
    """Return the descriptor of the tensor at `base` with `shape` and `strides` in elements; see DESCRIPTOR_TYPE."""
    descriptor = ctx.xp.zeros((get_instances(ctx).count, *DESCRIPTOR_TYPE.shape), "i8")
    descriptor[:, 0], descriptor[:, 1] = base, pads_with_nan
    for axis, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        descriptor[:, 2 + axis], descriptor[:, 2 + MAX_DESCRIPTOR_RANK + axis] = size, stride
    return descriptor


@define_ops(dialect, "tt.make_tensor_descriptor", attrs=[Attr("padding", "raw", "zero")])
def _evaluate_make_descriptor(ctx: EvalContext, base: Array, *layout: Array) -> Array:
    rank, padding = len(layout) // 2, ctx.attrs["padding"]
    return create_descriptor(ctx, base, layout[:rank], layout[rank:], "nan" in padding or padding.startswith("2"))


def _locate_block(ctx: EvalContext, descriptor: Array, indices: Sequence[Array], shape: Shape) -> tuple[Array, Array]:
    """Return the pointers of the block of `shape` at `indices`, and the mask of those inside the tensor."""
    xp, block_shape = ctx.xp, (1,) * (len(indices) - len(shape)) + shape
    ndim, full_shape = 1 + len(block_shape), (get_instances(ctx).count, *block_shape)
    pointers, mask = append_axes(descriptor[:, 0], ndim), xp.asarray(True)
    for axis, (start, size) in enumerate(zip(indices, block_shape, strict=True)):
        positions = append_axes(start, ndim) + append_axes(xp.arange(size), ndim - 1 - axis)
        pointers = pointers + positions * append_axes(descriptor[:, 2 + MAX_DESCRIPTOR_RANK + axis], ndim)
        mask = mask & (positions >= 0) & (positions < append_axes(descriptor[:, 2 + axis], ndim))
    pointers, mask = (xp.broadcast_to(x, full_shape).reshape(-1, *shape) for x in (pointers, mask))
    return pointers, mask


def load_block(
    ctx: EvalContext, descriptor: Array, indices: Sequence[Array], shape: Shape, dtype: DType, predicate: Array = None
) -> Array:
    """Return the padded block of `shape` and `dtype` at `indices` of `descriptor`, where `predicate` is true."""
    pointers, mask = _locate_block(ctx, descriptor, indices, shape)
    padding = append_axes(ctx.xp.where(descriptor[:, 1], math.nan, 0), mask.ndim) if dtype.is_inexact else None
    mask = mask if predicate is None else mask & append_axes(predicate, mask.ndim)
    return load_tile(ctx, pointers, dtype, mask, padding)


def store_block(ctx: EvalContext, descriptor: Array, indices: Sequence[Array], values: Array) -> Value:
    """Write the block `values` at `indices` of `descriptor`, or combine it with that block if `ctx.op` reduces."""
    source = next(index for index, role in enumerate(ctx.attrs["roles"]) if index and not role)
    dtype = get_pointee(ctx.get_operand(source).dtype)
    pointers, mask = _locate_block(ctx, descriptor, indices, values.shape[1:])
    if not ctx.op.kind.endswith("reduce"):
        return _store_tile(ctx, pointers, values, dtype, mask)
    _update_atomically(ctx, pointers, [values], dtype, mask, _get_atomic_function(ctx, dtype))
    return ()


@define_ops(dialect, "tt.descriptor_load", attrs=CACHE_ATTRS, traits=EFFECTFUL | Trait.MOVES)
def _evaluate_descriptor_load(ctx: EvalContext, descriptor: Array, *indices: Array) -> Array:
    return load_block(ctx, descriptor, indices, ctx.shape, ctx.dtype)


@define_ops(dialect, "tt.descriptor_store", "tt.descriptor_reduce", traits=EFFECTFUL)
def _evaluate_descriptor_store(ctx: EvalContext, *operands: Array) -> Value:
    groups = group_operands(ctx, operands)
    descriptor, values = groups[""]
    return store_block(ctx, descriptor, groups["[0"], values)


@define_ops(dialect, "ttg.global_scratch_alloc", attrs=declare_ignored_attrs("alignment nbytes"), traits=EFFECTFUL)
def _evaluate_scratch_alloc(ctx: EvalContext) -> Array:
    """Only tensor maps may be stored in scratch memory."""
    tensor_maps = get_instances(ctx).tensor_maps
    address = get_base_pointer(_SCRATCH_ALLOCATION_INDEX) + (len(tensor_maps) << 20)
    tensor_maps[address] = None
    return ctx.xp.asarray(address, "i8")


@define_ops(
    dialect,
    "ttng.tensormap_create",
    attrs=[Attr("fill_mode", "int", 0), *declare_ignored_attrs("elem_type interleave_layout swizzle_mode")],
    traits=EFFECTFUL,
)
def _evaluate_tensormap_create(ctx: EvalContext, address: Array, base: Array, *layout: Array) -> Value:
    """Dimensions are listed innermost first. Strides are in bytes, and the innermost is omitted."""
    instances, groups = get_instances(ctx), group_operands(ctx, [address, base, *layout])
    item_size = get_pointee(ctx.get_operand(1).dtype).storage.itemsize
    strides = [1, *(stride // item_size for stride in groups.get("[2", []))]
    descriptor = create_descriptor(ctx, base, groups["[1"][::-1], strides[::-1], bool(ctx.attrs["fill_mode"]))
    addresses = ctx.to_python(instances.broadcast_value(address))
    for row in ctx.to_python(instances.get_rows()):
        if instances.tensor_maps.get(addresses[row]) is None:
            instances.tensor_maps[addresses[row]] = ctx.xp.zeros_like(descriptor)
        instances.tensor_maps[addresses[row]][row] = descriptor[row]
    return ()


@define_ops(dialect, "ttng.reinterpret_tensor_descriptor", traits=EFFECTFUL)
def _evaluate_reinterpret_descriptor(ctx: EvalContext, address: Array) -> Array:
    instances = get_instances(ctx)
    descriptor = create_descriptor(ctx, address, (), (), False)
    addresses = ctx.to_python(instances.broadcast_value(address))
    for row in ctx.to_python(instances.get_rows()):
        if addresses[row] not in instances.tensor_maps:
            raise CannotExecute(f"{ctx.op.name} reads a tensor map that the kernel did not create")
        if (tensor_map := instances.tensor_maps[addresses[row]]) is None:
            raise ProgramFault(f"{ctx.op.name} reads a tensor map before it is created")
        descriptor[row] = tensor_map[row]
    return descriptor
