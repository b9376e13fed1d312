"""Measures how far rounding alone can move a float64 value, by evaluating it again with small errors put in."""

from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from passlens.compiler.dialects.hlo.dot_precision import get_operand_precision
from passlens.compiler.ir import DType, Literal, MemRefType, Op, Shape, Type
from passlens.compiler.ir.dtypes import F32
from passlens.compiler.ir.types import get_dtype
from passlens.compiler.ops import Trait, get_unspecified, has_trait
from passlens.compiler.ops.eval_context import Array, Device, EvalContext, Value
from passlens.compiler.ops.numerics import narrow_to_type
from passlens.compiler.runtime.interpreter.evaluator import Evaluate

from .array_comparison import all_true, are_comparable
from .policy import TolerancePolicy
from .tie_groups import IntegerRange, TieGroups
from .unspecified_results import evaluate_alternative

FLOAT64_NOISE = 2.0**-46
"""Several of float64's roundings, since one instruction can be a long sum."""
_MAX_PROBES, _MIN_TIE_PROBES = 32, 6
_MAX_EXACT_TERM, _MAX_EXACT_RESULT = 256, 2**24
_HALF_ULP = 0.505
"""With room for a result that was first rounded to float32."""
_MAX_SCALED_ERROR = 2.0**-5


class Noise(NamedTuple):
    """What a probe takes to be rounded, besides float64's own arithmetic."""

    constants: Set[Literal] = frozenset()
    """These constants, once, in their declared type."""
    is_folded: bool = False
    """Each step of an expression in constants, in its declared type."""
    is_declared: bool = False
    """Every instruction, as on hardware."""
    is_open: bool = True
    """Whether to take other choices where the specification leaves them open."""
    reorders_ties: bool = True
    """Whether those choices include the order of an unstable sort's ties."""
    is_nearest: bool = False
    """Whether each of `constants` is off by half an ulp, which is the most for the nearest value."""
    scale: float = 1
    """The factor on each error at declared precision."""
    max_roundoff: float = 1
    """The largest relative error at declared precision, before `scale`."""
    keeps_exact: bool = False
    """Whether a correctly rounded elementwise result is left alone where its type can represent it."""


def _has_rounding(op: Op) -> bool:
    if has_trait(op, Trait.COMBINERS):
        inner = (inner for region in op.regions for inner in region.ops)
        return any(_has_rounding(one) for one in inner if (get_dtype(one.type) or F32).is_inexact)
    return has_trait(op, Trait.LIBRARY) or not has_trait(op, Trait.EXACT)


def _narrows_operand(site: EvalContext) -> bool:
    """Return whether the instruction of `site` converts one float operand to a type with fewer mantissa bits."""
    source = get_dtype(site.get_operand(0).type) if len(site.op.operands) == 1 else None
    return source is not None and 0 < source.unit_roundoff < (get_dtype(site.op.type) or source).unit_roundoff


def _draw_factors(shape: Shape, size: float, random: np.random.Generator) -> Array:
    """Return host factors that differ from 1 by 1 to 1.5 times `size`, in either direction."""
    draw = random.uniform(-0.5, 0.5, shape)
    return np.asarray(1 + size * (draw + np.copysign(1, draw)))


class Perturbation:
    """A value hook for a wide evaluator, which injects the errors that `noise` describes.

    Consecutive probes push each constant in opposite directions. The second also varies unspecified behavior.
    """

    def __init__(self, noise: Noise, probe_index: int) -> None:
        self.is_declared, self._is_nearest = noise.is_declared, noise.is_nearest
        self._random, self._constants, self._probe = np.random.default_rng(probe_index), noise.constants, probe_index
        self._is_open, self._reorders_ties, self._scale = noise.is_open, noise.reorders_ties, noise.scale
        self._max_roundoff, self._keeps_exact = noise.max_roundoff, noise.keeps_exact

    def _perturb_value(self, xp: Any, value: Value, size: float, max_exact_integer: float) -> Value:
        """Integers up to `max_exact_integer` were not rounded, and an error would turn an index into the next."""
        if isinstance(value, tuple):
            return tuple(self._perturb_value(xp, element, size, max_exact_integer) for element in value)
        if getattr(value, "dtype", np.dtype(bool)).kind not in "fc":
            return value
        perturbed = value * xp.asarray(_draw_factors(value.shape, size, self._random))
        if value.dtype.kind == "c" or not max_exact_integer:
            return perturbed
        return xp.where((xp.rint(value) == value) & (abs(value) <= min(max_exact_integer, 1 / size)), value, perturbed)

    def _scale_error(self, error: float) -> float:
        error = min(error, self._max_roundoff)
        return max(error, min(error * self._scale, _MAX_SCALED_ERROR))

    def _get_error_size(self, type: Type) -> float:
        return max(FLOAT64_NOISE, self._scale_error((get_dtype(type) or F32).unit_roundoff) if self.is_declared else 0)

    def _perturb_constant(self, site: EvalContext, literal: Literal, value: Array) -> Array:
        """The error is the same each time that `literal` is read."""
        if not site.dtype.is_inexact:
            return value
        if self._is_nearest:
            info = site.dtype.finfo
            exponent = site.xp.maximum(site.xp.floor(site.xp.log2(abs(value))), info.minexp) - info.nmant
            return value + site.xp.where(site.xp.isfinite(value), _HALF_ULP * (-1) ** self._probe * 2.0**exponent, 0)
        random = np.random.default_rng([self._probe // 2, *literal.array.tobytes()[:64]])
        factor = _draw_factors(literal.array.shape, site.dtype.unit_roundoff * (-1) ** self._probe, random)
        return value * site.xp.asarray(factor).reshape(value.shape if factor.ndim else ())

    def _get_dot_error(self, site: EvalContext) -> float:
        """In float64 only the products that an algorithm drops count, since a pass may expand it into the others."""
        precision = get_operand_precision(site) if "precision" in site.attrs else None
        return self._scale_error(precision.error) if precision and (self.is_declared or precision.part_count > 1) else 0

    def _perturb_terms(self, site: EvalContext, dot_error: float) -> EvalContext:
        """A sum's error is proportional to its terms, which may cancel."""
        values = {name: site.values[name] for name in site.op.inputs}
        for name in dict.fromkeys(site.op.operands):
            if not isinstance(type := site.producers[name].type, MemRefType):
                size = max(dot_error, self._get_error_size(type))
                values[name] = self._perturb_value(site.xp, values[name], size, _MAX_EXACT_TERM)
        return replace(site, values=values)

    def _evaluate_alternative(self, site: EvalContext, evaluate: Evaluate) -> Value:
        op, unspecified = site.op, get_unspecified(site.op) if self._is_open else None
        if not unspecified or unspecified.is_backend_only:
            return evaluate(site)
        operands, axis = [site.values[name] for name in op.operands], unspecified.get_unordered_axis(op)
        if axis is not None and self._reorders_ties and self._probe > 1:
            order = site.xp.asarray(self._random.permutation(operands[0].shape[axis]))
            operands = [x.take(order, axis) for x in operands]
        elif self._probe % 2 == 0 or (axis is not None and not self._reorders_ties):
            return evaluate(site)
        return evaluate_alternative(site, evaluate, operands)

    def __call__(self, site: EvalContext, evaluate: Evaluate) -> Value:
        op = site.op
        if isinstance(literal := op.attrs.get("value"), Literal):
            value = evaluate(site)
            return self._perturb_constant(site, literal, value) if literal in self._constants else value
        is_elementwise = has_trait(op, Trait.ELEMENTWISE)
        if not _has_rounding(op) and not (self.is_declared and is_elementwise and _narrows_operand(site)):
            return self._evaluate_alternative(site, evaluate)
        dot_error = self._get_dot_error(site)
        value = self._evaluate_alternative(site if is_elementwise else self._perturb_terms(site, dot_error), evaluate)
        if isinstance(op.type, MemRefType):
            return value
        # Dropped products have the sign of the full ones, so their error does not average out.
        size = max(self._get_error_size(op.type), 0 if self.is_declared else dot_error)
        is_correctly_rounded = has_trait(op, Trait.CORRECTLY_ROUNDED) or has_trait(op, Trait.EXACT)
        is_approximate = self.is_declared and is_elementwise and not is_correctly_rounded
        perturbed = self._perturb_value(site.xp, value, size, 0 if is_approximate else _MAX_EXACT_RESULT)
        dtype = get_dtype(op.type)
        if self._keeps_exact and is_elementwise and is_correctly_rounded and dtype and dtype.kind == "float":
            return site.xp.where(narrow_to_type(site.device, value, dtype) == value, value, perturbed)
        return perturbed


class _Movement:
    """How the probes have moved one array."""

    def __init__(self, device: Device, is_observed: bool) -> None:
        self._policy, self._xp, self._is_observed = TolerancePolicy(device), device.xp, is_observed
        self.distance, self._changes_finiteness = device.xp.zeros(()), device.xp.zeros((), bool)
        self.ties, self._integers = TieGroups(device), IntegerRange(device)

    def add_probe(self, value: Array, probed: Value) -> None:
        xp = self._xp
        self.ties.add_probe(value, probed)
        if not are_comparable(value, probed):
            return
        if value.dtype.kind in "fc":
            moved = abs(probed - value)
            self.distance = xp.maximum(self.distance, xp.where(xp.isfinite(moved), moved, 0))
            self._changes_finiteness = self._changes_finiteness | (xp.isfinite(value) != xp.isfinite(probed))
        else:
            self.distance = xp.maximum(self.distance, probed != value)
            if self._is_observed:
                self._integers.add_probe(value, probed)

    def explain_difference(self, new: Array, old: Array, dtype: DType, margin: float) -> Array:
        """Return where the probes explain the difference between `new` and `old`."""
        xp, is_unbounded = self._xp, self._changes_finiteness
        if self._is_observed and new.dtype.kind in "fc":
            is_unbounded = is_unbounded & ~(xp.isfinite(new) & xp.isfinite(old))
        elif self._is_observed and not self.ties.has_groups:
            return self._integers.contains_values(new, old)
        tolerance = xp.where(is_unbounded, np.inf, self._policy.get_probe_tolerance(self.distance, margin))
        is_near = self._policy.is_within_base_tolerance(new, old, dtype, tolerance)
        return is_near & self.ties.are_interchangeable(new, old)


def explain_differences(
    device: Device,
    pairs: Sequence[tuple[Array, Array]],
    dtypes: Sequence[DType],
    run_probes: Callable[[int], Iterable[Iterable[tuple[Array, Value]]]],
    margin: float,
    ignore_masks: Sequence[Array | bool],
    is_observed: bool = False,
) -> list[Array]:
    """For each pair of a new and an old value, return where they differ by at most `margin` times what probes show.

    `run_probes(index)` yields, for each probe of one round, a value and its perturbed version for each pair. Rounds
    continue while they explain more, since a tie falls the other way only every other time.

    A pass may give any value to an integer that probes change, and to a float that they make non-finite: other inputs
    test those. If the new values `is_observed` there are no other inputs, so they must resemble the probes' values.
    """
    total = min_unexplained = sum(new.size for new, _ in pairs)
    idle_rounds, agree, movements = 0, [], [_Movement(device, is_observed) for _ in pairs]
    for index in range(_MAX_PROBES):
        for values in run_probes(index):
            for movement, (value, probed) in zip(movements, values):
                movement.add_probe(value, probed)
        agree = [
            movement.explain_difference(*pair, dtype, margin) | mask
            for pair, dtype, movement, mask in zip(pairs, dtypes, movements, ignore_masks)
        ]
        unexplained_count = sum(int(device.to_host((~x).sum())) for x in agree)
        min_unexplained, idle_rounds = (
            (unexplained_count, 0) if unexplained_count < 0.9 * min_unexplained else (min_unexplained, idle_rounds + 1)
        )
        is_widespread = unexplained_count > max(16, total // 4)
        # Groups of ties and ranges of integers grow for several rounds before they explain anything.
        is_growing = index < (_MAX_PROBES if is_observed else _MIN_TIE_PROBES) and any(
            not dtype.is_inexact and not all_true(device, mask | (movement.distance == 0))
            for dtype, mask, movement in zip(dtypes, agree, movements)
        )
        if not unexplained_count or (idle_rounds >= (2 if is_widespread else 8) and not is_growing):
            break
    return agree
