"""Reduces a divergence to a minimal pair of modules, with a report for an upstream bug tracker."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from passlens.compiler.asm import format_module, parse_module
from passlens.compiler.checker.equivalence.comparison import Divergence
from passlens.compiler.checker.equivalence.region_checker import RegionResult, check_region, get_trial_arrays
from passlens.compiler.checker.regions.cut_points import Equality
from passlens.compiler.checker.regions.graph_builder import GraphBuilder
from passlens.compiler.checker.regions.region_pair import WHOLE_MODULE, RegionExtractor, RegionPair
from passlens.compiler.checker.tolerance.array_comparison import all_true, are_comparable, is_equal
from passlens.compiler.checker.tolerance.policy import TolerancePolicy
from passlens.compiler.driver.tracer import Tracer
from passlens.compiler.errors import CannotExecute, PasslensError
from passlens.compiler.ir import Module
from passlens.compiler.ir.dtypes import F32
from passlens.compiler.runtime.execution.program import execute_module
from passlens.compiler.runtime.inputs.npz import HostArray, serialize_inputs
from passlens.compiler.runtime.interpreter.devices import Platform
from passlens.compiler.trace.array_summary import Difference
from passlens.compiler.trace.report import Report

from .device_shrinking import shrink_devices
from .shape_shrinking import Pair, count_largest_array, shrink_shapes
from .subgraph_extraction import create_standalone_module

TARGET_INSTRUCTION_COUNT = 15
"""The search continues while either module has more instructions than this."""
_MAX_ATTEMPTS = 24
_MAX_UNSHRUNK_SIZE, _MAX_WRITTEN_SIZE = 1 << 14, 1 << 24
_NO_INPUTS_PENALTY = 3
_MAX_QUOTED_LINES = 120
_BACKEND_ONLY = "--platform=PLATFORM --reference_platform=Interpreter --run_test_hlo_passes=false"


class Reduction(NamedTuple):
    before: Module
    after: Module
    inputs: Sequence[HostArray] | None
    """None if they are too large to write."""
    note: str
    """How the two disagree."""
    is_reduced: bool = True
    is_hazard: bool = False
    """Whether they differ only when XLA's back end compiles them."""

    @property
    def size(self) -> int:
        return max(self.before.instruction_count, self.after.instruction_count)


def _find_difference(reduction: Reduction, platform: Platform, wide: bool) -> Difference | None:
    """Return the first element at which the outputs of the two modules of `reduction` differ, in float64 if `wide`."""
    old, new = (execute_module(module, platform, reduction.inputs, wide).outputs[0] for module in reduction[:2])
    if not are_comparable(old, new):
        return None
    agree = TolerancePolicy(platform.device).is_within_base_tolerance(new, old, F32) if wide else is_equal(old, new)
    return None if all_true(platform.device, agree) else Difference.find_first(platform.device, agree, old, new)


def _check_modules(modules: Pair, platform: Platform) -> tuple[RegionPair, RegionResult]:
    """Return the region that consists of both `modules` whole, and its result."""
    before, after = map(GraphBuilder().build_graph, modules)
    extractor = RegionExtractor(before, after, dict(zip(after.parameters, before.parameters)))
    pair = extractor.extract_pair(Equality(tuple(before.outputs), tuple(after.outputs)), WHOLE_MODULE)
    return pair, check_region(pair, platform, {})


def _shrink_modules(modules: Pair, platform: Platform) -> Reduction:
    """Return `modules` with the fewest devices and the smallest shapes at which they still disagree."""
    for shrink in (shrink_shapes, shrink_devices):
        modules = shrink(modules, lambda smaller: _check_modules(smaller, platform)[1].mismatch is not None)
    pair, result = _check_modules(modules, platform)
    if not result.mismatch:
        raise CannotExecute("the modules agree without the ranges of their loop counters")
    fits = count_largest_array(modules) <= _MAX_WRITTEN_SIZE
    inputs = get_trial_arrays(pair, result.trial, {}) if fits else None
    return Reduction(*modules, inputs, f"the output {result.mismatch.description}")


def _list_candidates(divergence: Divergence, platform: Platform) -> Iterator[tuple[int, Reduction]]:
    """Yield each region that shows `divergence` and reads back from its text, with a penalty for showing it poorly."""
    regions = dict(item for x in divergence.failures for item in ((x.pair, x.result), x.enlarged))
    for pair, result in islice(regions.items(), _MAX_ATTEMPTS):
        if not (result.mismatch and result.mismatch.outputs):
            continue
        sides = (pair.before, "before"), (pair.after, "after")
        try:
            before, after = (parse_module(format_module(create_standalone_module(*side), True)) for side in sides)
            if count_largest_array((before, after)) > _MAX_UNSHRUNK_SIZE and not divergence.sizes:
                candidate = _shrink_modules((before, after), platform)
            else:
                candidate = Reduction(before, after, get_trial_arrays(pair, result.trial, divergence.sizes), "")
            if candidate.inputs is None:
                yield _NO_INPUTS_PENALTY, candidate
                continue
            wide, declared = (_find_difference(candidate, platform, wide) for wide in (True, False))
        except PasslensError:
            continue
        if wide or declared:
            # Two constants that differ show nothing that the snapshots' text does not.
            yield (not pair.boundary) + (not declared), candidate._replace(note=f"the output {wide or declared}")


def _choose_region(divergence: Divergence, platform: Platform) -> Reduction | None:
    """Return the first small candidate without a penalty or else, small ones first, the one with the least."""
    ranked = []
    for penalty, candidate in _list_candidates(divergence, platform):
        if candidate.size <= TARGET_INSTRUCTION_COUNT and not penalty:
            return candidate
        ranked.append(((candidate.size > TARGET_INSTRUCTION_COUNT, penalty, candidate.size), candidate))
    return min(ranked, key=itemgetter(0))[1] if ranked else None


def reduce_divergence(tracer: Tracer) -> Reduction:
    """Return the smallest region that shows the divergence in `tracer`, or the two snapshots if none does alone."""
    with np.errstate(all="ignore"):
        if tracer.divergence and (region := _choose_region(tracer.divergence, tracer.platform)):
            return region
    finding = tracer.build_report().first_divergence
    assert finding is not None and finding.since is not None
    before, after = tracer.steps[finding.since], tracer.steps[finding.step]
    note = after.finding.note or ""
    return Reduction(before.module, after.module, tracer.inputs, note, False, after.finding.is_hazard)


def format_code(text: str, is_block: bool = False) -> str:
    """Return `text` as a Markdown code span or, if `is_block`, a code block."""
    ticks, gap = "`" * (1 + max([2 * is_block, *map(len, re.findall("`+", text))])), " " * ("`" in text)
    return f"{ticks}\n{text}{ticks}" if is_block else f"{ticks}{gap}{' '.join(text.split())}{gap}{ticks}"


def _format_report(report: Report, reduction: Reduction, texts: dict[str, str]) -> str:
    finding, options = report.first_divergence, f"--inputs inputs.npz --target {report.target}"
    assert finding is not None
    pass_names = " to ".join(format_code(end.pass_name) for end in finding.range or [finding])
    source = finding.source and f"{finding.source.file}:{finding.source.line}"
    facts = {
        "Snapshot": finding.snapshot,
        "First wrong instruction": finding.instruction,
        "Its counterpart before the pass": finding.counterpart,
        "Rewrite": finding.rule,
        "Source": source,
    }
    relation, difference = (
        ("are cut from", reduction.note) if reduction.is_reduced else ("are", format_code(reduction.note))
    )
    summary = (
        f"The two modules {relation} the snapshots before and after. They should give the same result, but on "
        f"`inputs.npz` {difference}. Both were evaluated in float64, so rounding is not the cause."
    )
    commands = [f"passlens run {name} {options}" for name in texts]
    if reduction.inputs is None:
        summary = summary.replace("on `inputs.npz`", "on sampled elements of inputs that are too large to write,")
        commands = ["passlens trace DUMP"]
    if reduction.is_hazard:
        summary = (
            f"The two modules are the snapshots before and after. An interpreter gives the same result for both, but "
            f"XLA's back end miscompiles the second: {difference}. Run it without HLO passes, which could repair it."
        )
        commands = [f"run_hlo_module {_BACKEND_ONLY} after.hlo"]
    parts = [
        f"# {'A pass from ' * bool(finding.range)}{pass_names} changes what {format_code(report.module)} computes",
        summary,
        "\n".join(f"- {title}: {format_code(value)}" for title, value in facts.items() if value),
    ]
    for name, text in texts.items():
        is_short = text.count("\n") <= _MAX_QUOTED_LINES and max(map(len, text.splitlines())) < 2000
        parts += [f"## {name}", format_code(text, True) if is_short else "It is too long to quote."]
    parts += ["## To reproduce", format_code("".join(f"{command}\n" for command in commands), True)]
    return "\n\n".join(filter(None, parts)) + "\n"


def build_reproducer_files(report: Report, reduction: Reduction) -> dict[str, bytes]:
    """Return the files of the reproducer for `reduction`, by name."""
    texts = {
        f"{name}.{'hlo' if module.dialect == 'hlo' else 'mlir'}": format_module(module, keep_names=True)
        for name, module in (("before", reduction.before), ("after", reduction.after))
    }
    files = {name: text.encode() for name, text in texts.items()}
    markdown = _format_report(report, reduction, texts).encode()
    if reduction.inputs is not None:
        files["inputs.npz"] = serialize_inputs(reduction.inputs, reduction.before)
    return files | {"report.md": markdown}
