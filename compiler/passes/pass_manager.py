"""The pass registry, the pipelines, and the loop that runs one pass at a time."""

import importlib
import re
import time
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from typing import Any, NamedTuple

from passlens.compiler.errors import InputError, InvalidIR, PassFailed
from passlens.compiler.ir import Module, NameUniquer
from passlens.compiler.ir.lineage import Lineage
from passlens.compiler.ops import Verifier

from .rewriting.pattern_driver import Pass
from .rewriting.rewriter import PassContext

PIPELINES = {
    "optimize": (
        "inline-calls",
        "expand-chlo",
        "algsimp",
        "constant-folding",
        "cse",
        "transpose-folding",
        "canonicalize-dots",
        "algsimp",
        "conv-rewriter",
        "conv-fusion",
        "gemm-rewriter",
        "fold-reassociative-reshapes",
        "group-reduction-dimensions",
        "algsimp",
        "cse",
        "dce",
        "fusion",
    ),
    "lower": (
        "hlo-to-stablehlo",
        "fuse-rows",
        "split-reductions",
        "schedule",
        "assign-buffers",
        "gemm-to-lmhlo",
        "fusions-to-kernels",
        "all-reduce-to-shuffles",
    ),
}
DEFAULT_PASSES = "optimize,lower"
_PASS_MODULES = {
    "inline-calls": "simplify.inline_calls",
    "expand-chlo": "simplify.expand_chlo",
    "algsimp": "simplify.algebraic_simplifier",
    "constant-folding": "simplify.constant_folding",
    "cse": "simplify.cse",
    "transpose-folding": "simplify.transpose_folding",
    "canonicalize-dots": "simplify.canonicalize_dots",
    "conv-rewriter": "library.conv_rewriter",
    "conv-fusion": "library.conv_fusion",
    "gemm-rewriter": "library.gemm_rewriter",
    "fold-reassociative-reshapes": "simplify.fold_reassociative_reshapes",
    "group-reduction-dimensions": "simplify.group_reduction_dimensions",
    "dce": "simplify.dce",
    "fusion": "fusion.instruction_fusion",
    "hlo-to-stablehlo": "lowering.hlo_to_stablehlo",
    "fuse-rows": "fusion.row_reduction_fusion",
    "split-reductions": "fusion.split_reductions",
    "schedule": "lowering.memory_scheduler",
    "assign-buffers": "lowering.buffer_assignment",
    "gemm-to-lmhlo": "lowering.gemm_to_lmhlo",
    "fusions-to-kernels": "lowering.fusions_to_kernels",
    "all-reduce-to-shuffles": "lowering.all_reduce_to_shuffles",
    "pick-gemm-algorithms": "library.gemm_algorithm_picker",
}
PASS_NAMES = tuple(_PASS_MODULES)
MAX_PASSES = 1000
_ITEM = re.compile(r"\s*([\w-]+)\s*(?:\{([^{}]*)\})?\s*(?:,|$)")


def find_pass(name: str) -> Pass:
    """Return the pass called `name`, importing its module on first use."""
    if name not in PASS_NAMES:
        suggestions = get_close_matches(name, [*PASS_NAMES, *PIPELINES], 1)
        hint = f"did you mean '{suggestions[0]}'?" if suggestions else "`passlens passes` lists them"
        raise InputError(f"there is no pass '{name}'; {hint}")
    definition: Pass = importlib.import_module(f".{_PASS_MODULES[name]}", __package__).PASS
    return definition


class ScheduledPass(NamedTuple):
    definition: Pass
    options: dict[str, Any]
    pipeline: str | None = None


def _parse_option(definition: Pass, text: str) -> tuple[str, Any]:
    key, _, value = text.partition("=")
    if key not in definition.options:
        known = f"it has {', '.join(definition.options)}" if definition.options else "it has none"
        raise InputError(f"{definition.name} has no option '{key}'; {known}")
    kind = type(definition.options[key])
    try:
        return key, {"true": True, "": True, "false": False}[value] if kind is bool else kind(value)
    except (KeyError, ValueError):
        expected = "true or false" if kind is bool else f"an {kind.__name__}"
        raise InputError(f"the option '{key}' of {definition.name} must be {expected}, not '{value}'") from None


def parse_passes(text: str) -> list[ScheduledPass]:
    """Return the passes in `text`, such as `optimize,cse,name{option=value}`, with pipelines expanded."""
    scheduled: list[ScheduledPass] = []
    position, text = 0, text.strip()
    while position < len(text):
        item = _ITEM.match(text, position)
        if item is None:
            raise InputError(f"cannot read the list of passes at '{text[position : position + 40]}'")
        position, name, option_texts = item.end(), item[1], (item[2] or "").replace(",", " ").split()
        if name in PIPELINES and option_texts:
            raise InputError(f"the pipeline '{name}' takes no options; list its passes instead")
        for definition in map(find_pass, PIPELINES.get(name, (name,))):
            options = {**definition.options, **dict(_parse_option(definition, option) for option in option_texts)}
            scheduled.append(ScheduledPass(definition, options, name if name in PIPELINES else None))
        if len(scheduled) > MAX_PASSES:
            raise InputError(f"the list has over {MAX_PASSES} passes")
    return scheduled


class PassResult(NamedTuple):
    module: Module
    """The input module, if the pass changed nothing or failed."""
    seconds: float
    lineage: Lineage
    failure: str | None = None


def run_passes(module: Module, passes: Sequence[ScheduledPass], target: int) -> Iterator[PassResult]:
    """Run `passes` on `module` for compute capability `target`, and yield each result through the first failure."""
    namer, verifier = NameUniquer(op.name for op in module.iter_ops()), Verifier()
    for definition, options, _ in passes:
        context, start = PassContext(module, namer, target, options), time.perf_counter()
        seconds = failure = None
        try:
            result = definition.run(context)
            seconds = time.perf_counter() - start
            if result is not module:
                verifier.verify_module(result)
            module = result
        except InvalidIR as error:
            failure = f"{definition.name} left invalid IR: {error}"
        except PassFailed as error:
            failure = f"{definition.name} failed: {error}"
        except Exception as error:  # a crash must not discard the earlier steps
            failure = f"{definition.name} crashed: {type(error).__name__}: {error}"
        yield PassResult(module, seconds or time.perf_counter() - start, context.lineage, failure)
        if failure:
            return
