"""Decides whether the values of a region's two sides differ by more than rounding."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from passlens.compiler.checker.tolerance.array_comparison import all_true, are_comparable, is_equal
from passlens.compiler.checker.tolerance.perturbation import Noise, explain_differences
from passlens.compiler.checker.tolerance.policy import HARDWARE_MARGIN, PASS_MARGIN, TolerancePolicy
from passlens.compiler.ir import DType
from passlens.compiler.ir.dtypes import F64
from passlens.compiler.ir.types import count_elements, get_dtype, is_shaped
from passlens.compiler.ops import Trait, has_trait
from passlens.compiler.ops.eval_context import Array, Device, EvalContext, Value
from passlens.compiler.runtime.inputs.edge_cases import InputPattern
from passlens.compiler.runtime.interpreter.evaluator import Listener
from passlens.compiler.trace.array_summary import Difference

from .region_analysis import RegionAnalysis
from .region_evaluation import RegionValues, Rerun, SideValues
from .uninterpreted_calls import flatten_value

_HUGE, _MINUTE = 1e150, 1e-290
"""Beyond these, float64 itself overflows or loses precision within one more operation."""
_MIN_UNDERFLOW_OPERAND = 700
_MIN_IDENTICAL_COUNT = 8


class Mismatch(NamedTuple):
    """A difference between the sides that rounding does not explain."""

    description: str
    """A predicate about the first of `outputs` or, without any, a whole clause."""
    outputs: Sequence[int] = ()
    """The positions of the roots that differ."""
    difference: Difference | None = None
    instruction: str | None = None
    """The instruction whose effect differs."""


class Inconclusive(NamedTuple):
    """The earlier side has no usable value on these inputs."""

    reason: str


class _RangeRecorder(Listener):
    """Notes how a side leaves the finite numbers."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.creates_non_finite = self.overflows = self.underflows = False

    def exit_op(self, site: EvalContext, value: Value) -> None:
        if isinstance(value, tuple) or not is_shaped(site.op.type) or not site.op.dtype.is_inexact:
            return
        operands = [x for name in site.op.operands for x in flatten_value(site.values[name]) if hasattr(x, "dtype")]
        if not operands or has_trait(site.op, Trait.MOVES):
            return
        is_elementwise = has_trait(site.op, Trait.ELEMENTWISE)
        xp, size = site.xp, abs(value)

        def test_operands(test: Array) -> Array:
            masks = (test(abs(x)) for x in operands if x.dtype.kind in "fc")
            combined = xp.asarray(True)
            for mask in masks:
                combined = combined & (mask if is_elementwise else mask.all())
            return combined

        def is_found(mask: Array) -> bool:
            return not all_true(self._device, ~mask)

        self.creates_non_finite |= is_found(~xp.isfinite(value) & test_operands(xp.isfinite))
        is_extreme = (size > _HUGE) | ((size > 0) & (size < _MINUTE))
        self.overflows |= is_found(is_extreme & test_operands(lambda x: (x >= _MINUTE) & (x <= _HUGE)))
        if len(operands) == 1:
            is_large = test_operands(lambda x: (x > _MIN_UNDERFLOW_OPERAND) & (x <= _HUGE))
            self.underflows |= is_found((size == 0) & is_large)


class _Item(NamedTuple):
    """One array that both sides compute: a root, or an operand of an event."""

    before: Value
    after: Value
    dtype: DType
    position: int
    """Its index among `_list_arrays`."""


def _list_arrays(values: SideValues, value_count: int) -> list[Value]:
    return [*values.outputs[:value_count], *(x for event in values.events for x in event.arrays)]


def _compare_event_counts(before: SideValues, after: SideValues) -> Mismatch | None:
    old, new = (Counter((event.callee, len(event.arrays)) for event in side.events) for side in (before, after))
    for event in (*after.events, *before.events):
        if (counts := (old[key := (event.callee, len(event.arrays))], new[key]))[0] != counts[1]:
            description = f"the side effect of {event.instruction} occurs {counts[1]} times, not {counts[0]}"
            return Mismatch(description, instruction=event.instruction)
    return None


def _compare_event_order(before: SideValues, after: SideValues) -> Mismatch | None:
    """Find an event that tokens put after fewer effects than before. A pass may add to their order."""
    # Events with equal operands are interchangeable.
    for _, group in itertools.groupby(zip(before.events, after.events), lambda pair: pair[0][:2]):
        old_events, new_events = (sorted(side, key=lambda event: event.predecessor_count) for side in zip(*group))
        for old, new in zip(old_events, new_events):
            if new.predecessor_count < old.predecessor_count:
                counts = f"tokens put it after {new.predecessor_count} effects, not {old.predecessor_count}"
                description = f"the side effect of {new.instruction} occurs in another order: {counts}"
                return Mismatch(description, instruction=new.instruction)
    return None


class _Comparison:
    def __init__(self, values: RegionValues, analysis: RegionAnalysis, pattern: InputPattern, device: Device) -> None:
        self._values, self._analysis, self._pattern, self._device = values, analysis, pattern, device
        self._count = count = analysis.pair.equality.value_count
        dtypes = [get_dtype(root.op.type) for root in analysis.pair.after.roots[:count]]
        dtypes += [dtype for event in values.after.events for dtype in event.dtypes]
        arrays = zip(_list_arrays(values.before, count), _list_arrays(values.after, count), dtypes)
        self.items = [_Item(old, new, dtype, index) for index, (old, new, dtype) in enumerate(arrays) if dtype]
        if analysis.changes_long_sum:  # the base tolerance of float64
            self.items = [x._replace(dtype=F64) if x.dtype.kind == "float" else x for x in self.items]

    def describe_items(self, items: Sequence[_Item], description: str, difference: Difference | None) -> Mismatch:
        outputs = [item.position for item in items if item.position < self._count]
        if outputs:
            return Mismatch(description, outputs, difference)
        names = [event.instruction for event in self._values.after.events for _ in event.arrays]
        name = names[items[0].position - self._count]
        return Mismatch(f"an operand of {name} {description}", (), difference, name)

    def _select_arrays(self, values: SideValues, items: Sequence[_Item]) -> list[Value]:
        arrays = _list_arrays(values, self._count)
        return [arrays[item.position] if item.position < len(arrays) else () for item in items]

    def find_ignore_masks(self, items: Sequence[_Item]) -> list[Array | bool] | None:
        """Return the elements whose difference is not a change of meaning, or None if that holds for all.

        A NaN or an infinity that the earlier side created may go. Overflow in float64 is a matter of rounding.
        """
        xp = self._device.xp
        before, after = _RangeRecorder(self._device), _RangeRecorder(self._device)
        for is_before, initial_values in ((True, before), (False, after)):
            self._values.rerun_side(is_before, Rerun(listener=initial_values))
        overflows = before.overflows or after.overflows
        if overflows and not self._pattern.is_ordinary:
            return None
        ignores_new = overflows or after.underflows > before.underflows
        ignores_old = overflows or before.creates_non_finite or self._pattern.floats == "non-finite"
        return [
            item.dtype.is_inexact
            and (ignores_old & ~xp.isfinite(item.before)) | (ignores_new & ~xp.isfinite(item.after))
            for item in items
        ]

    def are_identical_when_declared(self, items: Sequence[_Item]) -> bool:
        """Return whether the sides give the same bits at declared precision, as after constant folding."""
        roots = self._analysis.pair.before.roots[: self._count]
        sizes = (min(count_elements(root.op.type), _MIN_IDENTICAL_COUNT) for root in roots)
        if any(item.before.size < size for item, size in zip(self.items, sizes)):
            return False  # a few samples may round alike by chance
        sides = (self._values.rerun_side(is_before, Rerun(is_declared=True)) for is_before in (True, False))
        pairs = zip(*(self._select_arrays(side, items) for side in sides))
        return all(are_comparable(*pair) and all_true(self._device, is_equal(*pair)) for pair in pairs)

    def explain_items(
        self, items: Sequence[_Item], noises: tuple[Noise, Noise], margin: float, masks: Sequence[Array | bool]
    ) -> list[Array]:
        def run_probes(index: int) -> Iterator[Iterator[tuple[Array, Value]]]:
            for is_before, noise in zip((True, False), noises):
                probed = self._select_arrays(self._values.rerun_side(is_before, Rerun(noise, index)), items)
                yield zip((item.before if is_before else item.after for item in items), probed)

        pairs, dtypes = [(item.after, item.before) for item in items], [item.dtype for item in items]
        return explain_differences(self._device, pairs, dtypes, run_probes, margin, masks)


def compare_values(
    values: RegionValues,
    analysis: RegionAnalysis,
    pattern: InputPattern,
    device: Device,
    explains: bool = True,
    allows_approximation: bool = True,
) -> Mismatch | Inconclusive | None:
    """Return how the sides in `values` differ on inputs of `pattern`, or None if rounding explains every difference.

    Unless `explains`, only the base tolerance applies. Unless `allows_approximation`, edge cases get no wider one.
    """
    if values.before.fault:
        return Inconclusive(values.before.fault)
    if values.after.fault:
        return Mismatch(values.after.fault)
    if mismatch := _compare_event_counts(values.before, values.after):
        return mismatch
    comparison, policy = _Comparison(values, analysis, pattern, device), TolerancePolicy(device)
    items, masks = [], []
    for item in comparison.items:
        if not are_comparable(item.before, item.after):
            before, after = (f"{x.dtype}{list(x.shape)}" for x in (item.before, item.after))
            return comparison.describe_items([item], f"was {before} and is {after}", None)
        if all_true(device, item.after == item.before):
            continue
        if not all_true(device, mask := policy.is_within_base_tolerance(item.after, item.before, item.dtype)):
            items.append(item)
            masks.append(mask)
    arrays = [item.before for item in comparison.items if item.before.size]
    is_all_nan = arrays and analysis.pair.boundary and all(all_true(device, x != x) for x in arrays)
    if items and explains:
        ignore_masks = comparison.find_ignore_masks(items)
        if ignore_masks is None:
            return Inconclusive("float64 overflows")
        masks = [mask | ignore_mask for mask, ignore_mask in zip(masks, ignore_masks)]
        folded = analysis.folded_constants
        # Only what the earlier snapshot left open is the pass's to choose. A broken comparator leaves everything open.
        is_nearest = analysis.rounds_one_constant
        noises = Noise(is_folded=bool(folded) and not is_nearest), Noise(folded, is_open=False, is_nearest=is_nearest)
        probes = [(noises, 1 if is_nearest else PASS_MARGIN)]
        if allows_approximation and not pattern.is_ordinary and analysis.may_approximate:
            # A fault that needs particular values is gross, whereas an approximation may be poor only there.
            probes.append(((Noise(is_declared=True), Noise(folded, is_declared=True, is_open=False)), HARDWARE_MARGIN))
        if folded and comparison.are_identical_when_declared(items):
            items = []
        for noises, margin in probes:
            if items and not all(all_true(device, mask) for mask in masks):
                masks = comparison.explain_items(items, noises, margin, masks)
    wrong = [(item, mask) for item, mask in zip(items, masks) if not all_true(device, mask)]
    if not wrong:
        order = _compare_event_order(values.before, values.after)
        return order or (Inconclusive("every result is NaN") if is_all_nan else None)
    difference = Difference.find_first(device, wrong[0][1], wrong[0][0].before, wrong[0][0].after)
    if wrong[0][0].position < analysis.pair.equality.value_count:
        difference = values.locate_difference(difference)
    description = str(difference)
    if wrong[0][0].position in analysis.pair.stacked_roots:
        description = f"{difference._replace(element=difference.element[1:])} on device {difference.element[0]}"
    return comparison.describe_items([item for item, _ in wrong], description, difference)
