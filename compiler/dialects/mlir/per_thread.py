"""Evaluates a whole-array rule once per thread, for operations in a kernel that cannot be vectorized."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from passlens.compiler.ir import Results, ScalarType, Type
from passlens.compiler.ops import Array, EvalContext, Value

from .simt_state import Scratch, Threads, use_lanes


@dataclass(frozen=True)
class _PerThreadArray:
    """A value that is a different array in each thread, keyed by thread number."""

    arrays: dict[int, Array]
    ndim = 1


def _get_thread_value(value: Value, type: Type, thread: int) -> Value:
    if isinstance(value, _PerThreadArray):
        return value.arrays[thread]
    if isinstance(value, Scratch):
        copy = value.copies[int(value.owner[thread]), ...]
        return np.asarray(copy.data) if isinstance(copy, np.ndarray) else copy  # detached from its base array
    return value[thread] if isinstance(type, ScalarType) and value.ndim else value


def _gather_thread_values(ctx: EvalContext, type: Type, values: dict[int, Value], threads: Threads) -> Value:
    if isinstance(type, Results):
        columns = ({thread: value[index] for thread, value in values.items()} for index in range(len(type.elements)))
        return tuple(_gather_thread_values(ctx, part, column, threads) for part, column in zip(type.elements, columns))
    if not isinstance(type, ScalarType):
        return _PerThreadArray(values)
    result = ctx.create_zeros(threads.count, type.dtype)
    result[list(values)] = ctx.xp.stack(list(values.values()))
    return result


def _evaluate_each_thread(ctx: EvalContext, rule: Callable[..., Value]) -> Value:
    threads, results = ctx.evaluator.threads, {}
    with use_lanes(ctx, None):
        for thread in ctx.to_python(ctx.xp.flatnonzero(threads.get_active_mask())):
            ctx.evaluator.count_iteration(ctx)
            values = {
                name: _get_thread_value(ctx.values[name], ctx.producers[name].type, thread) for name in ctx.op.inputs
            }
            results[thread] = rule(replace(ctx, values=values), *(values[name] for name in ctx.op.operands))
    return _gather_thread_values(ctx, ctx.op.type, results, threads)


def run_per_thread(
    rule: Callable[..., Value], condition: Callable[[EvalContext, Sequence[Value]], bool] | None = None
) -> Callable[..., Value]:
    """Return a rule that, inside a kernel, runs `rule` once per thread: always, or only where `condition` is true."""

    def evaluate_op(ctx: EvalContext, *operands: Value) -> Value:
        if isinstance(ctx.evaluator.threads, Threads) and (condition is None or condition(ctx, operands)):
            return _evaluate_each_thread(ctx, rule)
        return rule(ctx, *operands)

    return evaluate_op


def has_per_thread_buffer(ctx: EvalContext, operands: Sequence[Value]) -> bool:
    """Return whether one of the first two `operands` is a different array in each thread."""
    return _PerThreadArray in map(type, operands[:2])


def is_per_thread_view(ctx: EvalContext, operands: Sequence[Value]) -> bool:
    """Return whether the view of `operands`, a buffer and indices, differs between threads."""
    return isinstance(operands[0], _PerThreadArray | Scratch) or any(index.ndim for index in operands[1:])
