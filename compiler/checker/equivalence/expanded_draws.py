"""Recognizes a random draw that a pass expanded into a generator, by testing the distribution of its samples."""

import math
from collections import Counter
from collections.abc import Container

import numpy as np

from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import Module, Op, Region
from passlens.compiler.ir.types import is_shaped
from passlens.compiler.ops.eval_context import EvalContext, Value
from passlens.compiler.ops.uninterpreted import is_uninterpreted
from passlens.compiler.runtime.interpreter.devices import Platform
from passlens.compiler.runtime.interpreter.evaluator import Evaluate, Evaluator

from .changed_calls import reads_random_state
from .uninterpreted_calls import evaluate_uninterpreted

_PARAMETERS = (2, 7)
"""The bounds of a uniform distribution, or the mean and standard deviation of a normal one."""
_MIN_SAMPLE_COUNT, _MIN_STATE_COUNT, _MAX_ELEMENT_COUNT = 1024, 2, 1 << 22
_MAX_DEVIATION = 3.0
"""Of the Kolmogorov-Smirnov statistic, times the root of the sample count. Chance exceeds it once in 3e7 tests."""


def _evaluate_seed(site: EvalContext, evaluate: Evaluate) -> Value:
    return evaluate_uninterpreted(site) if is_uninterpreted(site.op) else evaluate(site)


def _find_distribution(module: Module, generator: Region) -> str | None:
    """Return the distribution that `generator`, a function of a seed, a state and `_PARAMETERS`, samples."""
    evaluator, random = Evaluator(module, Platform(), False, _evaluate_seed), np.random.default_rng(0)
    result, (seed, state, *_) = generator.by_name[generator.results[0]], generator.params
    dtype, size = result.dtype, math.prod(result.shape)
    if not 0 < size <= _MAX_ELEMENT_COUNT or dtype.kind not in ("float", "int", "uint"):
        return None
    arrays = []
    for _ in range(max(_MIN_STATE_COUNT, math.ceil(_MIN_SAMPLE_COUNT / size))):
        integers = [random.integers(1 << 63, size=x.shape, dtype=np.uint64) for x in (seed, state)]
        parameters = [np.asarray(x, dtype.compute_dtype) for x in _PARAMETERS]
        arrays.append(evaluator.run_region(generator, [*map(np.asarray, integers), *parameters]))
    samples, (first, second) = np.stack(arrays).astype(np.float64).reshape(-1), _PARAMETERS
    if all(np.array_equal(x, arrays[0]) for x in arrays):
        return None
    samples = np.sort(samples + random.random(samples.size) * dtype.is_integer)
    quantiles = {"NORMAL": (1 + np.vectorize(math.erf)((samples - first) / second / math.sqrt(2))) / 2}
    if first <= samples[0] and samples[-1] <= second:
        quantiles = {"UNIFORM": (samples - first) / (second - first)}
    (distribution, values), ranks = quantiles.popitem(), (np.arange(samples.size) + 0.5) / samples.size
    tolerance = _MAX_DEVIATION / math.sqrt(samples.size) + 4 * dtype.unit_roundoff
    return distribution if abs(values - ranks).max() <= tolerance else None


def find_expanded_draws(module: Module) -> dict[str, Op]:
    """Return an `rng` for each call in `module` that samples a distribution from its own read of the random state.

    That read gets a placeholder.
    """
    draws, distributions = dict[str, Op](), dict[str, str | None]()
    for region in module.regions:
        use_counts = Counter(name for op in region.ops for name in op.inputs)
        for op in (op for op in region.ops if len(op.callees) == 1 and len(op.operands) == 4 and is_shaped(op.type)):
            state, generator = region.by_name.get(op.operands[1]), module.functions[op.callees[0]].body
            if not (state and reads_random_state(state) and use_counts[state.name] == 1):
                continue
            if generator.digest not in distributions:
                try:
                    distributions[generator.digest] = _find_distribution(module, generator)
                except CannotExecute:
                    return {}
            if distribution := distributions[generator.digest]:
                draws[op.name] = Op(op.name, "rng", op.type, op.operands[2:], {"distribution": distribution})
                draws[state.name] = Op(state.name, "tensor.empty", state.type)
    return draws


def find_replaced_draws(before: Module, after: Module, draws: Container[str]) -> dict[str, str]:
    """Map each of the calls `draws` in `after` to the instruction that its users read in `before`."""
    earlier = {op.name: op.operands for op in before.iter_ops()}
    pairs = (pair for op in after.iter_ops() for pair in zip(op.operands, earlier.get(op.name, ())))
    return {new: old for new, old in pairs if new in draws}
