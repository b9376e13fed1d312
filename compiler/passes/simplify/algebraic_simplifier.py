"""Algebraic simplification. Every rule holds for every input: overflow, NaN, signed zero and clamped indices too."""

import math
from typing import Any

from passlens.compiler.ir import DType, Op, TensorType
from passlens.compiler.ops import DEFINITIONS, Trait
from passlens.compiler.ops.constraints import invert_permutation, take_at
from passlens.compiler.passes.rewriting.matchers import (
    get_identity_element,
    get_splat_value,
    is_a,
    is_static,
    iter_operand_orders,
)
from passlens.compiler.passes.rewriting.pattern_driver import Rules
from passlens.compiler.passes.rewriting.rewriter import Rewriter

rules = Rules()


def _is_same_number(a: Any, b: Any) -> bool:
    return a is not None and b is not None and a == b and math.copysign(1, a) == math.copysign(1, b)


def _forward_if_same_type(op: Op, x: Op) -> Op | None:
    return x if x.type == op.type else None


# Arithmetic


@rules.on("add", "subtract", "multiply", "divide", "maximum", "minimum", "and", "or", "xor")
@rules.on("shift-left", "shift-right-logical", "shift-right-arithmetic")
def drop_identity(op: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite x * 1, x + -0, max(x, -inf) and other operations with an identity operand to x."""
    pairs = list(iter_operand_orders(op, rewriter))
    for x, other in pairs if DEFINITIONS[op.kind].has_trait(Trait.COMMUTATIVE) else pairs[:1]:
        value = get_splat_value(other, rewriter)
        if value is None:
            continue
        if _is_same_number(value, get_identity_element(op.kind, op.dtype)):
            return _forward_if_same_type(op, x)
        if op.kind == "add" and value == 0 and op.dtype.kind == "float":
            return rewriter.decline_match("-0 + 0 is +0, so adding +0 can change a value")
    return None


@rules.on("multiply", "and")
def fold_zero_operand(op: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite x * 0 and x & 0 to 0, for integers and booleans."""
    for _, other in iter_operand_orders(op, rewriter):
        if get_splat_value(other, rewriter) == 0:
            if op.dtype.is_inexact:
                return rewriter.decline_match("infinity or NaN times 0 is NaN")
            return _forward_if_same_type(op, other)
    return None


@rules.on("divide")
def convert_divide_to_multiply(op: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite a division by a power of two to a multiplication: x / 4 becomes x * 0.25."""
    x, divisor = rewriter.get_operands(op)
    value = get_splat_value(divisor, rewriter)
    if not value or not is_static(op) or op.dtype.kind != "float" or not math.isfinite(value):
        return None
    smallest = float(op.dtype.finfo.smallest_normal)
    if abs(math.frexp(value)[0]) != 0.5 or not smallest < abs(value) < 1 / smallest:
        return rewriter.decline_match(f"1 / {value:g} is not exact in {op.dtype.name}")
    return rewriter.create_op("multiply", x, rewriter.create_constant(1 / value, op.tensor))


@rules.on("negate", "not")
def cancel_double_negation(op: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite -(-x) and not(not(x)) to x."""
    (inner,) = rewriter.get_operands(op)
    return _forward_if_same_type(op, rewriter[inner.operands[0]]) if is_a(inner, op.kind) else None


@rules.on("select")
def fold_select(op: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite a select with a constant predicate or identical branches to the selected branch."""
    predicate, on_true, on_false = rewriter.get_operands(op)
    selected = True if on_true is on_false else get_splat_value(predicate, rewriter)
    return None if selected is None else _forward_if_same_type(op, on_true if selected else on_false)


def _is_lossless_widening(wider: DType, dtype: DType) -> bool:
    if dtype.kind == wider.kind == "float":
        return dtype.bits < wider.bits >= 32
    is_integral = dtype.kind in ("bool", "int", "uint") and wider.is_integer
    return is_integral and wider.limits[0] <= dtype.limits[0] and dtype.limits[1] <= wider.limits[1]


@rules.on("convert")
def merge_converts(op: Op, rewriter: Rewriter) -> Op | None:
    """Remove a convert to the same type, or a lossless convert whose user is another convert."""
    (x,) = rewriter.get_operands(op)
    if x.type == op.type or not is_a(x, "convert"):
        return _forward_if_same_type(op, x)
    (source,) = rewriter.get_operands(x)
    if not _is_lossless_widening(x.dtype, source.dtype):
        return rewriter.decline_match(f"the conversion through {x.dtype.name} can change a value")
    return rewriter.rebuild_op(op, source)


@rules.on(*(kind for kind, definition in DEFINITIONS.items() if definition.has_trait(Trait.ELEMENTWISE)))
def compute_before_broadcast(op: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite f(broadcast(a), broadcast(b)) of scalars to broadcast(f(a, b))."""
    operands = rewriter.get_operands(op)
    if not operands or "." in op.kind or not all(is_a(x, "broadcast") and not x.attrs["dimensions"] for x in operands):
        return None
    if not is_static(op) or not op.shape or any(x.shape != op.shape for x in operands):
        return None
    scalar = rewriter.create_op(
        op.kind, *(rewriter[x.operands[0]] for x in operands), type=TensorType(op.dtype), **op.attrs
    )
    return rewriter.create_op("broadcast", scalar, type=op.type, dimensions=())


# Shapes


@rules.on("reshape", "slice", "broadcast", "transpose", "concatenate", "pad", "reverse")
def drop_trivial_shape_op(op: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite a shape operation that preserves the row-major element order to a reshape, or remove it."""
    x = rewriter[op.operands[0]]
    if not is_static(op, x) or x.tensor.size != op.tensor.size or not x.tensor.size:
        return None
    if op.kind == "pad" and any(map(any, op.attrs.values())):
        return None
    if op.kind in ("broadcast", "transpose", "reverse"):
        sizes = x.shape if op.kind != "broadcast" else op.shape
        moved = [d for d in op.attrs["dimensions"] if sizes[d] > 1]
        if moved != sorted(moved) or (moved and op.kind == "reverse"):
            return None
    return None if op.kind == "reshape" and x.shape != op.shape else rewriter.create_reshape(x, op.shape)


@rules.on("reshape", "transpose", "slice")
def merge_shape_ops(op: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite two consecutive reshapes, transposes or slices to one."""
    (inner,) = rewriter.get_operands(op)
    if not is_a(inner, op.kind):
        return None
    (x,) = rewriter.get_operands(inner)
    if op.kind == "reshape":
        return rewriter.rebuild_op(op, x)
    if op.kind == "transpose":
        return rewriter.rebuild_op(op, x, dimensions=take_at(inner.attrs["dimensions"], op.attrs["dimensions"]))
    if not is_static(op) or not op.tensor.size:
        return None
    ranges = [range(*a)[slice(*b)] for a, b in zip(zip(*inner.attrs.values()), zip(*op.attrs.values()))]
    starts, limits, strides = zip(*((r[0], r[-1] + 1, r.step) for r in ranges)) if ranges else ((), (), ())
    return rewriter.rebuild_op(op, x, starts=starts, limits=limits, strides=strides)


def _get_nonunit_dimensions(op: Op) -> list[int]:
    return [d for d, size in enumerate(op.shape) if size != 1]


def _match_broadcast(op: Op, rewriter: Rewriter) -> tuple[Op, tuple[int, ...]] | None:
    """Return the source and its dimensions in `op`, if `op` is a broadcast or a reshape that adds unit dimensions."""
    if not is_a(op, "broadcast", "reshape") or not is_static(op, x := rewriter[op.operands[0]]):
        return None
    if op.kind == "broadcast":
        return x, op.attrs["dimensions"]
    nonunit = _get_nonunit_dimensions(op)
    return (x, tuple(nonunit)) if take_at(op.shape, nonunit) == x.shape else None


@rules.on("broadcast", "transpose", "reshape", "slice")
def merge_into_broadcast(op: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite a shape operation on a broadcast to one broadcast."""
    (inner,) = rewriter.get_operands(op)
    match = _match_broadcast(inner, rewriter) if is_static(op) else None
    if match is None or (inner.kind == "reshape" and op.kind != "broadcast"):
        return None
    x, dimensions = match
    if op.kind == "broadcast":
        return rewriter.rebuild_op(op, x, dimensions=take_at(op.attrs["dimensions"], dimensions))
    if op.kind == "transpose":
        dimensions = take_at(invert_permutation(op.attrs["dimensions"]), dimensions)
    is_in_order = list(dimensions) == sorted(dimensions) if op.kind == "transpose" else not dimensions
    return rewriter.create_op("broadcast", x, type=op.type, dimensions=dimensions) if is_in_order else None


@rules.on("dynamic-slice")
def make_slice_static(op: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite a dynamic-slice with constant start indices to a slice, clamping them as at run time."""
    x, *indices = rewriter.get_operands(op)
    if not is_static(op, x):
        return None
    starts = [
        0 if size == n else get_splat_value(index, rewriter) for index, size, n in zip(indices, op.shape, x.shape)
    ]
    if None in starts:
        return None
    clamped = tuple(max(0, min(start, n - size)) for start, size, n in zip(starts, op.shape, x.shape))
    limits = tuple(start + size for start, size in zip(clamped, op.shape))
    return rewriter.create_op("slice", x, starts=clamped, limits=limits, strides=(1,) * len(limits))


@rules.on("dynamic-update-slice")
def fold_full_update(op: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite a dynamic-update-slice that overwrites its entire operand to the update."""
    return _forward_if_same_type(op, rewriter[op.operands[1]]) if is_static(op) else None


@rules.on("get-tuple-element")
def fold_tuple_element(op: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite get-tuple-element(tuple(a, b), 0) to a."""
    (operand,) = rewriter.get_operands(op)
    return rewriter[operand.operands[op.attrs["index"]]] if is_a(operand, "tuple") else None


PASS = rules.create_pass("algsimp", "Apply algebraic identities that hold for every input.")
