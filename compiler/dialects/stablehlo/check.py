"""The `check` dialect of StableHLO's tests. A failure is recorded with its source position, element and error."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import VOID, DType, Elided, Op, TensorType, Type
from passlens.compiler.ops import Array, Attr, Dialect, EvalContext, Trait, Value
from passlens.compiler.ops.constraints import require, require_same_type

dialect = Dialect()

HostArray = NDArray[Any]
_TOLERANCE = 1e-4


class _Comparison(NamedTuple):
    passes: HostArray
    errors: HostArray
    unit: str
    allowed: str


Comparator = Callable[[HostArray, HostArray, DType], _Comparison]
"""Compares real arrays. The parts of a complex array are stacked along a last axis."""


def is_check(op: Op) -> bool:
    """Return whether `op` is a `check` operation, or a custom call to one."""
    return op.kind.startswith("check.") or (op.kind == "custom-call" and op.attrs["target"].startswith("check."))


def _compute_distance(a: HostArray, b: HostArray) -> HostArray:
    if a.dtype.kind == "f":
        return np.where(a == b, 0, abs(a.astype(np.float64) - b))
    errors: HostArray = np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)
    return errors


def _compare_exactly(actual: HostArray, expected: HostArray, dtype: DType) -> _Comparison:
    return _Comparison(actual == expected, _compute_distance(actual, expected), "", "they must be equal")


def _create_absolute_comparator(tolerance: float) -> Comparator:
    def compare_arrays(actual: HostArray, expected: HostArray, dtype: DType) -> _Comparison:
        if actual.dtype.kind != "f":
            return _compare_exactly(actual, expected, dtype)
        errors = _compute_distance(actual, expected)
        passes = (errors <= tolerance) | (np.isnan(actual) & np.isnan(expected))
        return _Comparison(passes, errors, "", f"{tolerance:g} is allowed")

    return compare_arrays


def _to_ulp_index(x: HostArray, dtype: DType) -> HostArray:
    """Return the signed distance of each element of `x` from zero, in representable values of `dtype`."""
    steps = abs(x).astype(dtype.storage).view(f"u{dtype.storage.itemsize}").astype(np.int64)
    return np.where(x < 0, -steps, steps)


def _create_ulp_comparator(min_ulps: int, max_ulps: int) -> Comparator:
    def compare_arrays(actual: HostArray, expected: HostArray, dtype: DType) -> _Comparison:
        if actual.dtype.kind != "f":
            return _compare_exactly(actual, expected, dtype)
        same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        steps = _compute_distance(_to_ulp_index(actual, dtype.component), _to_ulp_index(expected, dtype.component))
        errors = np.where(same, 0, np.where(np.isfinite(actual) & np.isfinite(expected), steps, np.inf))
        is_close = errors <= max_ulps
        # The largest error must be at least `min_ulps`.
        passes = is_close if errors.max(initial=0) >= min_ulps else np.zeros_like(is_close)
        return _Comparison(passes, errors, " ULP", f"{min_ulps} to {max_ulps} are allowed")

    return compare_arrays


def _run_check(ctx: EvalContext, actual: Array, expected: Array, compare_arrays: Comparator) -> bool:
    actual, expected = (np.asarray(ctx.device.to_host(x)) for x in (actual, expected))
    dtype, name = ctx.get_operand(0).dtype, ctx.attrs.get("target", ctx.op.kind)
    position = ctx.evaluator.module.sources.check_positions.get(ctx.op.name, ctx.op.name)
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        description = f"{ctx.get_operand(0).type} of shape {list(actual.shape)}"
        ctx.evaluator.transcript.failures.append(f"{position}: {name}: got {description}, not {list(expected.shape)}")
        return False
    parts = [np.stack([x.real, x.imag] if x.dtype.kind == "c" else [x], -1) for x in (actual, expected)]
    comparison = compare_arrays(parts[0], parts[1], dtype)
    failed = ~comparison.passes.all(-1)
    if failed.any():
        errors = np.where(failed, comparison.errors.max(-1).astype(np.float64), -1)
        worst = np.unravel_index(np.argmax(errors), errors.shape)
        ctx.evaluator.transcript.failures.append(
            f"{position}: {name}: {failed.sum()} of {failed.size} elements differ; the worst, "
            f"at {list(map(int, worst))}, is {actual[worst]!s} and not {expected[worst]!s}: "
            f"off by {errors[worst]:g}{comparison.unit}, where {comparison.allowed}"
        )
    return not failed.any()


def _define_check(
    kind: str, create_comparator: Callable[..., Comparator], *attrs: Attr, syntax: str | None = None
) -> None:
    def infer_check_type(op: Op, actual: TensorType, expected: TensorType) -> Type:
        require_same_type(actual, expected)
        return VOID

    def infer_const_check_type(op: Op, actual: TensorType) -> Type:
        shape = () if isinstance(value := op.attrs["value"], Elided) else value.array.shape
        require(shape in ((), actual.shape), f"the expected value's shape {list(shape)} does not match {actual}")
        return VOID

    def evaluate_check(ctx: EvalContext, actual: Array, expected: Array = None) -> Value:
        if expected is None:
            if isinstance(ctx.attrs["value"], Elided):
                raise CannotExecute(f"the text does not give the values that {ctx.op.name} expects")
            expected = ctx.xp.broadcast_to(ctx.xp.asarray(ctx.attrs["value"].array, actual.dtype), actual.shape)
        _run_check(ctx, actual, expected, create_comparator(*(ctx.attrs[attr.name] for attr in attrs)))
        return ()

    traits = Trait.EFFECTS | Trait.EXACT | Trait.DYNAMIC
    dialect.add_op(kind, infer_check_type, evaluate_check, attrs=attrs, syntax=syntax, traits=traits)
    if kind.endswith("eq"):
        dialect.define_op(f"{kind}_const", attrs=[Attr("value", "literal"), *attrs], traits=traits)(
            infer_const_check_type
        ).define_eval(evaluate_check)


_define_check("check.expect_eq", lambda: _compare_exactly)
_define_check("check.expect_almost_eq", _create_absolute_comparator, Attr("tolerance", "float", _TOLERANCE))
_define_check(
    "check.expect_close",
    _create_ulp_comparator,
    Attr("min_ulp_difference", "int", 0),
    Attr("max_ulp_difference", "int", 1),
    syntax="{operands}<<, max_ulp_difference = {max_ulp_difference}>>"
    "<<, min_ulp_difference = {min_ulp_difference}>> :operands",
)


def _create_custom_call_rule(compare_arrays: Comparator) -> Callable[..., Value]:
    def evaluate_check(ctx: EvalContext, actual: Array, expected: Array) -> Value:
        passes = _run_check(ctx, actual, expected, compare_arrays)
        return () if ctx.op.type == VOID else ctx.xp.asarray(passes)

    return evaluate_check


dialect.custom_calls.add_entry(_create_custom_call_rule(_compare_exactly), "check.expect_eq")
dialect.custom_calls.add_entry(_create_custom_call_rule(_create_absolute_comparator(1e-3)), "check.expect_almost_eq")
dialect.custom_calls.add_entry(_create_custom_call_rule(_create_ulp_comparator(0, 3)), "check.expect_close")
dialect.custom_calls.add_entry(_create_custom_call_rule(_create_absolute_comparator(_TOLERANCE)), "check.eq")
