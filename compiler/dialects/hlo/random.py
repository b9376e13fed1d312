"""Random number generation. The bit generators reproduce XLA's streams."""

import math
from collections.abc import Sequence

import numpy as np

from passlens.compiler.errors import CannotExecute, ProgramFault
from passlens.compiler.ir import Op, Results, Shape, TensorType, TupleType, Type
from passlens.compiler.ir.dtypes import HLO_DTYPES
from passlens.compiler.ops import Array, Attr, Dialect, EvalContext, Trait, Value
from passlens.compiler.ops.constraints import require, require_same_type
from passlens.compiler.ops.indexing import map_elementwise
from passlens.compiler.ops.numerics import convert_to_type, from_bits, narrow_to_type
from passlens.compiler.ops.unspecified_behavior import RANDOM_VALUES

dialect = Dialect()

_LOW_MASK = 0xFFFFFFFF
_THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_THREEFRY_PARITY = 0x1BD11BDA
_PHILOX_FACTORS = (0xD2511F53, 0xCD9E8D57)
_INITIAL_GLOBAL_STATE = 0x7012395
_PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


_THREEFRY_TARGETS = "cu_threefry2x32_ffi", "cu_threefry2x32", "hip_threefry2x32_ffi"
dialect.custom_call_indexing.add_entry(map_elementwise, *_THREEFRY_TARGETS)


@dialect.custom_calls.register_handler(*_THREEFRY_TARGETS)
def _evaluate_threefry(ctx: EvalContext, key0: Array, key1: Array, x: Array, y: Array) -> Value:
    """Threefry-2x32 with 20 rounds, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"."""
    keys = key0, key1, key0 ^ key1 ^ _THREEFRY_PARITY
    x, y = x + key0, y + key1
    for block in range(1, 6):
        for rotation in _THREEFRY_ROTATIONS[1 - block % 2]:
            x += y
            wrapped = y >> 32 - rotation
            y <<= rotation
            y |= wrapped
            y ^= x
        x += keys[block % 3]
        y += keys[(block + 1) % 3] + block
    return x, y


def _split_words(x: Array) -> tuple[Array, Array]:
    return x.astype(np.uint32), (x >> 32).astype(np.uint32)


def _join_words(low: Array, high: Array) -> Array:
    return low.astype(np.uint64) | high.astype(np.uint64) << 32


def _generate_threefry_bits(ctx: EvalContext, state: Sequence[int], shape: Shape, width: int) -> tuple[Array, int]:
    """Return the bits and the number of counters used. 32-bit word pairs are adjacent in the first even dimension."""
    xp, sizes = ctx.xp, shape or (1,)
    axis = next((d for d, size in enumerate(sizes) if size % 2 == 0), sizes.index(max(sizes)))
    counters = sizes if width == 64 else (*sizes[:axis], (sizes[axis] + 1) // 2, *sizes[axis + 1 :])
    count = math.prod(counters)
    key = _split_words(xp.asarray([state[0]], np.uint64))
    words = _evaluate_threefry(ctx, *key, *_split_words(xp.arange(count, dtype=np.uint64) + state[1]))
    if width == 64:
        return _join_words(*words), count
    paired = xp.stack([word.reshape(counters) for word in words], axis + 1)
    paired = paired.reshape(*sizes[:axis], 2 * counters[axis], *sizes[axis + 1 :])
    return paired[(slice(None),) * axis + (slice(sizes[axis]),)], count


def _generate_philox_bits(ctx: EvalContext, state: Sequence[int], shape: Shape, width: int) -> tuple[Array, int]:
    """Philox-4x32 with 10 rounds (Salmon et al.). For a two-word `state`, the key is also the counter's high word."""
    xp, size = ctx.xp, math.prod(shape)
    count = -(-size // (2 if width == 64 else 4))
    low = xp.arange(count, dtype=np.uint64) + state[1]
    high = (low < state[1]).astype(np.uint64) + state[2 % len(state)]
    a, b, c, d = (*_split_words(low), *_split_words(high))
    for step in range(10):
        keys = [(state[0] >> 32 * n) + step * _PHILOX_KEY_STEPS[n] & _LOW_MASK for n in (0, 1)]
        first, second = (_split_words(x.astype(np.uint64) * factor) for x, factor in zip((a, c), _PHILOX_FACTORS))
        a, b, c, d = second[1] ^ b ^ keys[0], second[0], first[1] ^ d ^ keys[1], first[0]
    words = [_join_words(a, b), _join_words(c, d)] if width == 64 else [a, b, c, d]
    return xp.stack(words, -1).reshape(-1)[:size], count


_ALGORITHMS = ("DEFAULT", "THREE_FRY", "PHILOX")


@dialect.define_op(
    "rng-bit-generator",
    attrs=[
        Attr("algorithm", "enum", mlir="rng_algorithm", enum="rng_algorithm", choices=_ALGORITHMS, hlo_prefix="rng_")
    ],
    syntax="{operands}, algorithm = {algorithm} :function",
)
def _infer_rng_bit_generator_type(op: Op, state: TensorType) -> Type:
    assert isinstance(op.type, TupleType)
    _, bits = op.type.elements
    is_valid = state.dtype.is_integer and state.rank == 1 and state.size * state.dtype.bits in range(128, 385, 64)
    require(is_valid and state.dtype.bits >= 32, f"the state {state} must be 2 to 6 64-bit words of integers")
    require(
        isinstance(bits, TensorType) and bits.dtype.kind in ("int", "uint", "float"), f"{bits} is not a real tensor"
    )
    return Results((state, bits))


@_infer_rng_bit_generator_type.define_eval
def _evaluate_rng_bit_generator(ctx: EvalContext, state: Array) -> Value:
    """The default is Philox, as on XLA's CPU and GPU."""
    assert isinstance(ctx.op.type, TupleType)
    type, device = ctx.op.type.elements[1], ctx.device
    assert isinstance(type, TensorType)
    words = np.ascontiguousarray(device.to_host(state)).view(np.uint64).tolist()
    generate = _generate_threefry_bits if ctx.attrs["algorithm"] == "THREE_FRY" else _generate_philox_bits
    bits, count = generate(ctx, words, type.shape, type.dtype.bits)
    carry, words[1] = divmod(words[1] + count, 1 << 64)
    words[2:3] = [(word + carry) % (1 << 64) for word in words[2:3]]
    bits = from_bits(device, bits.reshape(type.shape) & (1 << type.dtype.bits) - 1, type.dtype)
    return ctx.xp.asarray(np.array(words, np.uint64).view(state.dtype)), bits


@dialect.define_op(
    "rng",
    attrs=[
        Attr(
            "distribution",
            "enum",
            mlir="rng_distribution",
            enum="rng_distribution",
            choices=("UNIFORM", "NORMAL"),
            hlo_prefix="rng_",
        )
    ],
    syntax="{operands}, distribution = {distribution} :function",
    traits=Trait.EFFECTS | Trait.DYNAMIC | Trait.RANDOM,
    unspecified=RANDOM_VALUES,
)
def _infer_rng_type(op: Op, a: TensorType, b: TensorType, shape: TensorType | None = None) -> Type:
    require_same_type(a, b)
    kinds = ("float",) if op.attrs["distribution"] == "NORMAL" else ("bool", "int", "uint", "float")
    require(not a.shape and a.dtype.kind in kinds, f"the distribution {op.attrs['distribution']} does not take {a}")
    require(shape is None or (shape.dtype.is_integer and shape.shape == (op.tensor.rank,)), f"{shape} is not a shape")
    require(op.tensor.is_static, f"the result of rng must have a static shape, not {op.type}")
    return a.with_shape(op.shape)


@_infer_rng_type.define_eval
def _evaluate_rng(ctx: EvalContext, a: Array, b: Array, shape: Array = None) -> Array:
    """The stream is unspecified. It is seeded by the element count, and by the `stream` that the checker sets."""
    xp, random = ctx.xp, np.random.default_rng([math.prod(ctx.shape), ctx.attrs.get("stream", 0)])
    if ctx.attrs["distribution"] == "NORMAL":
        return a + b * xp.asarray(random.standard_normal(ctx.shape, np.float32))
    low, high = ctx.to_python(a), ctx.to_python(b)
    if not low < high:
        raise ProgramFault(f"{ctx.op.name} samples the empty interval [{low}, {high})")
    if not ctx.dtype.is_inexact:
        return xp.asarray(random.integers(low, high, ctx.shape, ctx.dtype.compute_dtype))
    samples = a + (b - a) * xp.asarray(random.random(ctx.shape, np.float32))
    return xp.where(narrow_to_type(ctx.device, samples, ctx.dtype) < b, samples, a)


@dialect.define_op(
    "rng-get-and-update-state",
    "mhlo.xla.rng_get_and_update_state",
    attrs=[Attr("delta", "int")],
    traits=Trait.EFFECTS | Trait.RANDOM,
    unspecified=RANDOM_VALUES._replace(is_backend_only=True),
)
def _infer_rng_get_and_update_state_type(op: Op) -> Type:
    return TensorType(HLO_DTYPES["u64"], (2,))


@_infer_rng_get_and_update_state_type.define_eval
def evaluate_rng_get_and_update_state(ctx: EvalContext) -> Array:
    """Return XLA's initial state. The actual one depends on earlier executions and on the schedule.

    Where the checker sets a `stream`, the state is a hash of that and of `delta`.
    """
    if "stream" in ctx.attrs:
        random = np.random.default_rng([ctx.attrs["stream"], ctx.attrs["delta"] % 2**64])
        return ctx.xp.asarray(random.integers(2**64, size=2, dtype=np.uint64))
    return ctx.xp.asarray([_INITIAL_GLOBAL_STATE, 0], np.uint64)


@dialect.define_op("stochastic-convert", "mhlo.stochastic_convert")
def _infer_stochastic_convert_type(op: Op, x: TensorType, bits: TensorType) -> Type:
    require(x.dtype.kind == "float", f"the operand {x} must hold floats")
    is_matching = (bits.dtype.kind, bits.dtype.bits, bits.shape) == ("uint", x.dtype.bits, x.shape)
    require(is_matching, f"the random bits {bits} must be unsigned, with the width and shape of {x}")
    return x.with_dtype(op.dtype)


@_infer_stochastic_convert_type.define_eval
def evaluate_stochastic_convert(ctx: EvalContext, x: Array, bits: Array) -> Array:
    """Round `x` away from zero where `bits`, as a fraction of their range, are less than its fractional part."""
    if not ctx.dtype.is_integer:
        raise CannotExecute(f"{ctx.op.name} rounds stochastically to {ctx.dtype}, which XLA does not define")
    xp, magnitude = ctx.xp, abs(x).astype(np.float64)
    integer_part = xp.floor(magnitude)
    threshold = xp.nan_to_num((magnitude - integer_part) * 2.0 ** ctx.get_operand(1).dtype.bits).astype(np.uint64)
    return convert_to_type(ctx, xp.copysign(integer_part + (bits < threshold), x), ctx.dtype)
