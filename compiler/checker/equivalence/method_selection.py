"""Chooses the method for a region, by the cost of evaluating all of its elements."""

import math
from collections.abc import Callable, Iterator

from passlens.compiler.analysis.memory_effects import returns_buffer
from passlens.compiler.checker.regions.region_pair import RegionPair
from passlens.compiler.dialects.distributed.device_axis import count_evaluations
from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import TensorType
from passlens.compiler.ir.types import count_elements
from passlens.compiler.ops import get_loop
from passlens.compiler.runtime.execution.cost_limits import estimate_cost, require_affordable
from passlens.compiler.runtime.interpreter.devices import CPU, Platform
from passlens.compiler.trace.report import Method

from .region_analysis import RegionAnalysis
from .region_evaluation import FullEvaluator, RegionEvaluator
from .sampled_evaluation import SampledEvaluator

EVALUATORS: dict[Method, Callable[[RegionAnalysis, Platform], RegionEvaluator]] = {
    "full": FullEvaluator,
    "sampled": SampledEvaluator,
}
MAX_FULL_COST = 1 << 22
"""The elements beyond which sampling a region, or evaluating it on a GPU, is faster."""
_MAX_FULL_COST_FACTOR = 8
_SMALL_ARRAY_SIZE = 1 << 14
_MAX_LOCK_STEP_DEVICES = 16
"""Beyond this many devices, running each instruction on each of them is slower than sampling."""


def _estimate_full_cost(pair: RegionPair) -> float:
    values = {*pair.boundary, *pair.before.expressions, *pair.after.expressions}
    if any(count_evaluations(side.module) > _MAX_LOCK_STEP_DEVICES for side in (pair.before, pair.after)):
        return math.inf
    if all(count_elements(value.op.type) <= _SMALL_ARRAY_SIZE for value in values):
        return 0
    boundary_size = sum(count_elements(value.op.type) for value in pair.boundary)
    return boundary_size + sum(estimate_cost(side.module).work for side in (pair.before, pair.after))


def _can_be_sampled(pair: RegionPair) -> bool:
    """Return whether the region has no buffer and no dynamic size, and computes at most one array."""
    roots = (side.roots[: pair.equality.value_count] for side in (pair.before, pair.after))
    arrays = (*pair.boundary, *(root for side in roots for root in side))
    modules = pair.before.module, pair.after.module
    return all(isinstance(x.op.type, TensorType) for x in arrays) and all(
        module.is_static_unquantized and not any(map(returns_buffer, module.iter_ops())) for module in modules
    )


def choose_methods(pair: RegionPair, platform: Platform) -> Iterator[tuple[Method, Platform]]:
    """Yield the keys in `EVALUATORS` to try for `pair`, in order, each with the platform to evaluate on.

    Raises `CannotExecute` for a method that cannot fit.
    """
    if (cost := _estimate_full_cost(pair)) > MAX_FULL_COST:
        can_be_sampled = _can_be_sampled(pair)
        # A whole loop is a chain of reductions, of which sampling would take few terms.
        has_loop = any(get_loop(x.op) for side in (pair.before, pair.after) for x in side.expressions)
        if can_be_sampled and not has_loop:
            yield "sampled", platform
        try:
            for side in (pair.before, pair.after):
                require_affordable(side.module, platform)
            if cost > _MAX_FULL_COST_FACTOR * MAX_FULL_COST and not math.isinf(cost):
                # Such a region takes seconds and gigabytes, and a module that cannot be executed has many.
                require_affordable(pair.before.graph.module, platform)
        except CannotExecute:
            if can_be_sampled and has_loop:
                yield "sampled", platform
            raise
    elif platform.gpu:  # a small region would spend its time on launches and synchronization
        platform = Platform(CPU, platform.target)
    yield "full", platform
