"""Stands in for code that Passlens does not know, with a pseudo-random function of the call's operands.

The function is continuous in float operands, so that rounding before a call does not become a divergence after it.
"""

import zlib
from collections import Counter
from collections.abc import Iterator

import numpy as np

from passlens.compiler.checker.sampling.stand_ins import project_arrays
from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import DYNAMIC, TOKEN, TupleType, Type
from passlens.compiler.ir.types import is_shaped
from passlens.compiler.ops.eval_context import Array, EvalContext, Value
from passlens.compiler.ops.numerics import round_to_type
from passlens.compiler.ops.uninterpreted import get_call_identity

_MAX_INTEGER_RESULT = 8


class Token(tuple[()]):
    """The value of a token that an effect produced. Like any token, it is an empty tuple."""

    clock: Counter[str]
    """A vector clock: for each instruction with effects, how many of its executions precede the token."""


def _merge_clocks(value: Value) -> Counter[str]:
    if isinstance(value, Token):
        return value.clock
    clock = Counter[str]()
    for element in value if isinstance(value, tuple) else ():
        clock |= _merge_clocks(element)
    return clock


def join_tokens(site: EvalContext) -> Token:
    """Return a new token that follows those among the operands of `site`."""
    token = Token()
    token.clock = _merge_clocks(tuple(site.values[name] for name in site.op.operands))
    return token


def flatten_value(value: Value) -> Iterator[Array]:
    """Yield the arrays in `value`, in order."""
    if isinstance(value, tuple):
        for element in value:
            yield from flatten_value(element)
    else:
        yield value


def project_operands(site: EvalContext) -> float:
    """Return a random linear combination of the elements of the operands of `site`, compressed in magnitude."""
    return project_arrays(site.xp, flatten_value(tuple(site.values[name] for name in site.op.operands)))


def evaluate_uninterpreted(site: EvalContext) -> Value:
    """Return the value of the uninterpreted instruction of `site`. It depends on the callee and on each operand."""
    token = join_tokens(site)
    token.clock[site.op.name] += 1
    # Successive reads from one queue give different values.
    random = np.random.default_rng([zlib.crc32(get_call_identity(site.op).encode()), token.clock.total()])
    phase = project_operands(site)

    def generate_value(type: Type) -> Value:
        if type == TOKEN:
            return token
        if not is_shaped(type):
            return tuple(map(generate_value, type.elements)) if isinstance(type, TupleType) else ()
        if DYNAMIC in type.shape:
            raise CannotExecute(f"nothing says what the dynamic sizes of {site.op.name} are")
        wave = np.sin(random.uniform(0, 2 * np.pi, type.shape) + phase)
        if not type.dtype.is_inexact:
            wave = np.floor((wave + 1) / 2.001 * (min(_MAX_INTEGER_RESULT, type.dtype.limits[1]) + 1))
        array = site.xp.asarray(np.asarray(wave).astype(type.dtype.float64_dtype))
        return round_to_type(site.evaluator.device, array, type.dtype, site.evaluator.is_float64)

    return generate_value(site.op.type)
