"""Decides whether a module can be evaluated in full, and whether that is quick."""

import math
from typing import NamedTuple
from weakref import WeakKeyDictionary

from passlens.compiler.analysis.cost_model import count_flops
from passlens.compiler.analysis.entry_signature import get_input_slots
from passlens.compiler.analysis.liveness import Liveness
from passlens.compiler.dialects.distributed.device_axis import count_evaluations
from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import Module, Op, Region
from passlens.compiler.ir.types import count_elements, get_static_arrays
from passlens.compiler.ops import Trait, has_trait
from passlens.compiler.runtime.interpreter.devices import Platform

from .program import require_fits_in_memory

MAX_FLOPS = {"cpu": 10**12, "cuda": 10**15}
"""For one evaluation, by device, with each loop body counted once."""
MAX_QUICK_WORK = {"cpu": 1 << 28, "cuda": 1 << 35}
"""By device, the `Cost.work` of an evaluation that takes a few seconds."""
_FLOPS_PER_ELEMENT = 200
_BYTES_PER_LIVE_ELEMENT = 24
"""An array exists at declared precision and in float64, and is compared with another."""
_FORWARDING_TRAITS = Trait.INLINE, Trait.ALIASES, Trait.CONTROL_FLOW
_MIN_CHECKED_BYTES = 1 << 26


class Cost(NamedTuple):
    """The cost of evaluating each instruction once."""

    element_count: int
    flop_count: int
    """Of products and convolutions."""
    live_count: int
    """The most elements that are live at once, apart from parameters."""

    @property
    def work(self) -> int:
        """The time, in elements of an elementwise operation."""
        return self.element_count + self.flop_count // _FLOPS_PER_ELEMENT


_REGION_COSTS: WeakKeyDictionary[Region, Cost] = WeakKeyDictionary()


def _count_result_elements(op: Op) -> int:
    return sum(math.prod(type.shape) for type in get_static_arrays(op.type))


def _estimate_region_cost(region: Region) -> Cost:
    if region not in _REGION_COSTS:
        products = (op for op in region.ops if "precision" in op.attrs and not region.captures)
        _REGION_COSTS[region] = Cost(
            sum(count_elements(op.type) for op in region.ops if not any(has_trait(op, x) for x in _FORWARDING_TRAITS)),
            sum(count_flops(op, region.by_name) for op in products),
            Liveness(region, _count_result_elements).compute_peak_bytes(region.ops),
        )
    return _REGION_COSTS[region]


def estimate_cost(module: Module) -> Cost:
    """Return the cost of `module` on all devices. The entry's arrays count as live while other regions run."""
    costs, entries = {x: _estimate_region_cost(x) for x in module.regions}, [x.body for x in module.entries]
    inner_count = max((cost.live_count for region, cost in costs.items() if region not in entries), default=0)
    counts = (
        sum(cost.element_count for cost in costs.values()),
        sum(cost.flop_count for cost in costs.values()),
        inner_count + sum(_estimate_region_cost(body).live_count for body in entries),
    )
    device_count = count_evaluations(module)
    return Cost(*(count * device_count for count in counts))


def require_affordable(module: Module, platform: Platform, is_optional: bool = False) -> None:
    """Raise `CannotExecute` if `module` would not fit in the memory of `platform`, or would take too long.

    If the evaluation `is_optional`, it must also be quick.
    """
    require_fits_in_memory(module, platform)
    cost, device = estimate_cost(module), platform.device
    count = cost.live_count + sum(math.prod(map(abs, slot.type.shape)) for slot in get_input_slots(module.entries))
    if (needed := count * _BYTES_PER_LIVE_ELEMENT) > _MIN_CHECKED_BYTES and needed > (free := device.get_free_bytes()):
        raise CannotExecute(
            f"the module is too large to execute: its {count:,} live elements need about "
            f"{needed / 2**30:,.1f} GiB, and {free / 2**30:,.1f} GiB are free"
        )
    if cost.flop_count > (limit := MAX_FLOPS.get(device.name, math.inf)):
        raise CannotExecute(
            f"the module is too large to execute: it needs {cost.flop_count:.1e} FLOPs, over the limit of {limit:.0e}"
        )
    if is_optional and cost.work > MAX_QUICK_WORK.get(device.name, math.inf):
        raise CannotExecute(
            "the module is too large to execute quickly, so it is executed only on inputs that you give"
        )
