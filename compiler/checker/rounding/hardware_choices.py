"""Rounding choices that a back end may legally make, as value hooks that reproduce them at declared precision."""

import weakref
from collections.abc import Callable, Container
from dataclasses import replace
from functools import partial

import numpy as np

from passlens.compiler.dialects.hlo.dot_precision import TF32, get_operand_precision, truncate_mantissa
from passlens.compiler.ir import Op, TensorType
from passlens.compiler.ops import Trait, has_trait
from passlens.compiler.ops.combiners import SEQUENTIAL_ATTR
from passlens.compiler.ops.eval_context import Array, EvalContext, Value
from passlens.compiler.runtime.interpreter.evaluator import Evaluate
from passlens.compiler.trace.step import Culprit

_SPLIT_FACTOR = 2.0**27 + 1
"""Splits a float64 into two halves whose products are exact (Veltkamp)."""


def _is_real_array(value: Value) -> bool:
    return not isinstance(value, tuple) and value.dtype.kind == "f"


def _replace_operands(site: EvalContext, operands: list[Value]) -> EvalContext:
    """The operands get distinct names, since one value may be passed twice."""
    op = site.op
    names = [f"{name}#{index}" for index, name in enumerate(op.operands)]
    captures = op.inputs[len(names) :]
    values = {name: site.values[name] for name in captures} | dict(zip(names, operands))
    producers = {new: site.producers[old] for new, old in zip([*names, *captures], op.inputs)}
    return replace(site, op=replace(op, operands=tuple(names)), values=values, producers=producers)


def _get_operands(site: EvalContext) -> list[Value]:
    return [site.values[name] for name in site.op.operands]


def _get_first_array(value: Value) -> Array:
    return _get_first_array(value[0]) if isinstance(value, tuple) else value


class HardwareChoice:
    """A value hook that makes one choice wherever it applies, and records how far that moves each instruction."""

    cause = ""
    """What an affected instruction does, as a predicate."""
    can_ruin = False
    """Whether a large error that it causes is an instability. Otherwise the program asked for that error."""

    def __init__(self) -> None:
        self.moves: dict[str, float] = {}
        """For each instruction that changed, the largest relative change of an element."""

    def applies_to(self, op: Op) -> bool:
        """Return whether the choice may change `op`."""
        raise NotImplementedError

    def evaluate_choice(self, site: EvalContext, evaluate: Evaluate, default: Value) -> Value:
        """Return the value of the instruction of `site` under this choice, or `default` if that is unaffected."""
        raise NotImplementedError

    def __call__(self, site: EvalContext, evaluate: Evaluate) -> Value:
        default = evaluate(site)
        value = self.evaluate_choice(site, evaluate, default) if self.applies_to(site.op) else default
        if value is not default and (new := _get_first_array(value)).size:
            xp, name = site.xp, site.op.name
            new, old = (xp.asarray(x, np.result_type(x.dtype, np.float64)) for x in (new, _get_first_array(default)))
            change = abs(new - old) / xp.maximum(abs(new), abs(old))
            change = xp.where(change == change, change, (new != old) & ((new == new) | (old == old)))
            if move := site.to_python(change.max()):
                self.moves[name] = max(move, self.moves.get(name, 0))
        return value

    def find_culprit(self, names: Container[str]) -> Culprit:
        """Return the instruction among `names` that this choice moved most."""
        moved = [name for name in self.moves if name in names]
        return Culprit(max(moved, key=self.moves.__getitem__, default=None), cause=self.cause)


def _compute_product_residual(x: Array, y: Array, product: Array) -> Array:
    """Return x * y - `product` without rounding the multiplication (Dekker)."""
    x, y = (z.astype(np.float64) for z in (x, y))
    x_high, y_high = (z * _SPLIT_FACTOR - (z * _SPLIT_FACTOR - z) for z in (x, y))
    x_low, y_low = x - x_high, y - y_high
    return x_high * y_high - product + x_high * y_low + x_low * y_high + x_low * y_low


class FmaContraction(HardwareChoice):
    """A sum reads a product before it is rounded. Of two products, it contracts operand `preferred_index`."""

    cause = "reads an unrounded product (FMA contraction)"
    can_ruin = True

    def __init__(self, preferred_index: int, flushes_subnormals: bool = False) -> None:
        super().__init__()
        self._inner = FlushedSubnormals() if flushes_subnormals else None
        self._order = preferred_index, 1 - preferred_index
        self._factors: dict[int, list[Array]] = {}
        """The operands of each live product, by its `id`."""

    def __call__(self, site: EvalContext, evaluate: Evaluate) -> Value:
        return super().__call__(site, partial(self._inner, evaluate=evaluate) if self._inner else evaluate)

    def applies_to(self, op: Op) -> bool:
        return has_trait(op, Trait.ADDS) or has_trait(op, Trait.MULTIPLIES)

    def evaluate_choice(self, site: EvalContext, evaluate: Evaluate, default: Value) -> Value:
        xp, operands = site.xp, _get_operands(site)
        if not _is_real_array(default):
            return default
        if has_trait(site.op, Trait.MULTIPLIES):
            self._factors[id(default)] = operands
            weakref.finalize(default, self._factors.pop, id(default), None)
            return default
        index = next((index for index in self._order if id(operands[index]) in self._factors), None)
        if index is None:
            return default
        x, y = self._factors[id(operands[index])]
        residual = xp.asarray(_compute_product_residual(x, y, operands[index]), default.dtype)
        residuals = [xp.zeros_like(residual)] * 2
        residuals[index] = xp.where(xp.isfinite(residual), residual, 0)
        # The operation is linear, so applying it to the residual alone gives that the right sign.
        return site.evaluator.round_value(default + evaluate(_replace_operands(site, residuals)), site.op.type)


def _flush_subnormals(site: EvalContext, value: Value) -> Value:
    if isinstance(value, tuple) or value.dtype.kind != "f":
        return value
    is_subnormal = (abs(value) < np.finfo(value.dtype).smallest_normal) & (value != 0)
    return site.xp.where(is_subnormal, value * 0, value) if site.to_python(is_subnormal.any()) else value


class FlushedSubnormals(HardwareChoice):
    """Arithmetic reads and writes subnormal numbers as zeros, as XLA:CPU does."""

    cause = "flushes subnormal numbers to zero"
    can_ruin = True

    def applies_to(self, op: Op) -> bool:
        is_arithmetic = has_trait(op, Trait.ELEMENTWISE) or has_trait(op, Trait.COMBINERS) or "precision" in op.attrs
        return is_arithmetic and isinstance(op.type, TensorType)

    def evaluate_choice(self, site: EvalContext, evaluate: Evaluate, default: Value) -> Value:
        operands = _get_operands(site)
        flushed = [_flush_subnormals(site, x) for x in operands]
        is_unchanged = all(x is y for x, y in zip(flushed, operands))
        return _flush_subnormals(site, default if is_unchanged else evaluate(_replace_operands(site, flushed)))


class SequentialAccumulation(HardwareChoice):
    """A reduction, a scatter or a dot combines its elements one at a time, and rounds each partial result."""

    cause = "accumulates one element at a time in its declared type"

    def applies_to(self, op: Op) -> bool:
        accumulates = has_trait(op, Trait.COMBINERS) or "precision" in op.attrs
        return accumulates and isinstance(op.type, TensorType) and op.dtype.is_inexact

    def evaluate_choice(self, site: EvalContext, evaluate: Evaluate, default: Value) -> Value:
        return evaluate(replace(site, attrs={**site.attrs, SEQUENTIAL_ATTR: True}))


class Tf32Truncation(HardwareChoice):
    """Tensor cores ignore the low bits of operands that the kernel did not round."""

    cause = "truncates its operands to TF32"

    def applies_to(self, op: Op) -> bool:
        return "precision" in op.attrs and not has_trait(op, Trait.EFFECTS)

    def evaluate_choice(self, site: EvalContext, evaluate: Evaluate, default: Value) -> Value:
        lhs, rhs, *rest = _get_operands(site)
        if get_operand_precision(site) != TF32 or not lhs.dtype == rhs.dtype == np.float32:
            return default
        return evaluate(
            _replace_operands(site, [*(truncate_mantissa(x, TF32.mantissa_bits) for x in (lhs, rhs)), *rest])
        )


HARDWARE_CHOICES: tuple[Callable[[], HardwareChoice], ...] = (
    FlushedSubnormals,
    partial(FmaContraction, 0),
    partial(FmaContraction, 1),
    partial(FmaContraction, 0, flushes_subnormals=True),
    partial(FmaContraction, 1, flushes_subnormals=True),
    SequentialAccumulation,
    Tf32Truncation,
)
