"""Predicates and pattern matchers for rewrite rules."""

import math
from collections.abc import Iterator
from typing import Any

from passlens.compiler.ir import DType, Literal, Op, TensorType
from passlens.compiler.ops import DEFINITIONS, Trait, describe_unsupported

from .rewriter import Rewriter

_NUMBER_WORDS = ("no", "one", "two", "three", "four")


def is_a(op: Op, *kinds: str) -> bool:
    """Return whether `op` is one of `kinds` and has no unknown attribute that could change its semantics."""
    return op.kind in kinds and not (op.extra and describe_unsupported(op))


def is_static(*ops: Op) -> bool:
    """Return whether all `ops` are tensors with a static shape and a known element type."""
    return all(isinstance(op.type, TensorType) and op.type.is_static and op.dtype.kind != "opaque" for op in ops)


def get_literal(op: Op) -> Literal | None:
    """Return the value of `op` if it is a constant that is not elided, or None."""
    value = op.attrs["value"] if is_a(op, "constant") else None
    return value if isinstance(value, Literal) else None


def get_splat_value(op: Op, rewriter: Rewriter) -> Any:
    """Return the scalar that all elements of `op` equal, looking through broadcasts and reshapes, or None."""
    while is_a(op, "broadcast", "reshape"):
        op = rewriter[op.operands[0]]
    literal = get_literal(op)
    return literal.array.item() if literal and literal.is_splat else None


def get_identity_element(kind: str, dtype: DType) -> Any:
    """Return the e for which `kind`(x, e) equals x for every x of `dtype`, or None if there is none."""
    if dtype.kind == "float":
        has_infinity = math.isinf(float(dtype.storage.type("inf")))
        bound = math.inf if has_infinity else float(dtype.finfo.max)
        return {"add": -0.0, "subtract": 0.0, "multiply": 1.0, "divide": 1.0, "maximum": -bound, "minimum": bound}.get(
            kind
        )
    if dtype.kind in ("complex", "opaque"):
        return None
    low, high = dtype.limits
    zero_kinds = ("add", "subtract", "or", "xor", "shift-left", "shift-right-logical", "shift-right-arithmetic")
    identities = {"multiply": 1, "divide": 1, "maximum": low, "minimum": high, "and": -1 if low else high}
    return 0 if kind in zero_kinds else identities.get(kind)


def is_identity_for(kind: str | None, init: Op, rewriter: Rewriter) -> bool:
    """Return whether `init` is the identity of a reduction with the combiner `kind`. For a sum, +0 also counts."""
    value = get_splat_value(init, rewriter)
    if not kind or kind not in DEFINITIONS or value is None or not DEFINITIONS[kind].has_trait(Trait.COMMUTATIVE):
        return False
    return bool(value == (0 if kind == "add" else get_identity_element(kind, init.dtype)))


def iter_operand_orders(op: Op, rewriter: Rewriter) -> Iterator[tuple[Op, Op]]:
    """Yield the two operands of `op` in both orders."""
    a, b = rewriter.get_operands(op)
    yield a, b
    yield b, a


def format_user_count(op: Op, rewriter: Rewriter) -> str:
    """Return the number of users of `op` as a phrase, such as `two users`."""
    count = rewriter.count_users(op)
    return f"{_NUMBER_WORDS[count] if count < len(_NUMBER_WORDS) else count} users"


def match_broadcast_vector(op: Op, dimension: int, rewriter: Rewriter) -> Op | None:
    """Return the vector that `op` broadcasts or reshapes so that only `dimension` varies, or None."""
    if is_a(op, "broadcast") and op.attrs["dimensions"] == (dimension,):
        vector = rewriter[op.operands[0]]
        return vector if vector.shape == (op.shape[dimension],) else None
    is_one_row = is_a(op, "reshape") and rewriter[op.operands[0]].shape == (op.shape[dimension],)
    return rewriter[op.operands[0]] if is_one_row else None


def match_relu(op: Op, rewriter: Rewriter) -> Op | None:
    """Return x if `op` is max(x, 0), or None."""
    if is_a(op, "maximum"):
        for x, bound in iter_operand_orders(op, rewriter):
            if repr(get_splat_value(bound, rewriter)) == "0.0":
                return x
    return None
