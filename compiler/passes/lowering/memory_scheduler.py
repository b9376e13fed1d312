"""Orders instructions to reduce peak memory."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from passlens.compiler.analysis.liveness import Liveness
from passlens.compiler.analysis.memory_effects import returns_buffer
from passlens.compiler.ir import Module, Op, Region
from passlens.compiler.ir.lineage import Rewrite
from passlens.compiler.ops import is_pure
from passlens.compiler.passes.rewriting.pattern_driver import Pass
from passlens.compiler.passes.rewriting.rewriter import PassContext

from .buffer_rewriting import CONTROL_FLOW


def _compute_predecessors(region: Region) -> dict[str, set[str]]:
    """Return the instructions that must precede each one: its inputs, and the previous one with side effects."""
    names = {op.name for op in region.ops}
    predecessors = {op.name: names.intersection(op.inputs) for op in region.ops}
    effects = [op.name for op in region.ops if not is_pure(op)]
    for earlier, later in itertools.pairwise(effects):
        predecessors[later].add(earlier)
    return predecessors


def _schedule_greedily(region: Region, liveness: Liveness) -> Iterator[Op]:
    """Yield the instructions in order, but hoist each one that frees at least as many bytes as it allocates."""
    pending, positions = _compute_predecessors(region), {op.name: position for position, op in enumerate(region.ops)}
    successors: defaultdict[str, list[str]] = defaultdict(list)
    readers: defaultdict[str, set[str]] = defaultdict(set)
    for op in region.ops:
        for name in pending[op.name]:
            successors[name].append(op.name)
        for name in liveness.reads[op.name] - liveness.live_out:
            readers[name].add(op.name)
    ready: list[tuple[bool, int]] = []

    def enqueue_if_ready(name: str) -> None:
        if name in pending and not pending[name]:
            freed = sum(liveness.sizes[source] for source in liveness.reads[name] if len(readers[source]) == 1)
            frees_memory = liveness.reads[name] and freed >= liveness.sizes.get(name, 0)
            heapq.heappush(ready, (not frees_memory, positions[name]))

    for name in positions:
        enqueue_if_ready(name)
    while ready:
        op = region.ops[heapq.heappop(ready)[1]]
        if pending.pop(op.name, None) is None:
            continue
        yield op
        for source in liveness.reads[op.name]:
            readers[source].discard(op.name)
            if len(readers[source]) == 1:
                enqueue_if_ready(*readers[source])
        for name in successors[op.name]:
            pending[name].remove(op.name)
            enqueue_if_ready(name)


def _schedule_depth_first(region: Region) -> Iterator[Op]:
    """Yield each instruction as late as its first user allows."""
    pending, positions = _compute_predecessors(region), {op.name: position for position, op in enumerate(region.ops)}
    unused = positions.keys() - {name for names in pending.values() for name in names}
    stack = [(name, False) for name in sorted(unused, key=positions.__getitem__, reverse=True)]
    while stack:
        name, is_ready = stack.pop()
        if is_ready:
            yield region.by_name[name]
        elif name in pending:
            stack.append((name, True))
            stack += [(source, False) for source in sorted(pending.pop(name), key=positions.__getitem__, reverse=True)]


def _run_pass(context: PassContext) -> Module:
    cache: dict[Region, Region] = {}

    def schedule_nested(op: Op) -> Op:
        regions = tuple(map(schedule_region, op.regions)) if op.kind in CONTROL_FLOW else op.regions
        return op if regions == op.regions else replace(op, regions=regions)

    def schedule_region(region: Region) -> Region:
        if region not in cache:
            ops = tuple(map(schedule_nested, region.ops))
            cache[region] = _reorder_region(region if ops == region.ops else replace(region, ops=ops), context)
        return cache[region]

    functions = context.module.functions
    changed = {
        name: replace(f, body=body) for name, f in functions.items() if (body := schedule_region(f.body)) is not f.body
    }
    return replace(context.module, functions={**functions, **changed}) if changed else context.module


def _reorder_region(region: Region, context: PassContext) -> Region:
    if not region.ops or any(map(returns_buffer, region.by_name.values())):
        return region
    liveness, last = Liveness(region), region.ops[-1].name
    depth_first = replace(region, ops=tuple(_schedule_depth_first(region)))
    schedules = [tuple(_schedule_greedily(initial, liveness)) for initial in (region, depth_first)]
    best = min(region.ops, *schedules, key=liveness.compute_peak_bytes)
    if best is region.ops:
        return region
    context.lineage.rewrites.append(Rewrite("lower-peak-memory", last, last))
    return replace(region, ops=best)


PASS = Pass("schedule", "Order instructions to reduce peak memory.", _run_pass)
