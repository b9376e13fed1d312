"""The built-in pass pipeline as a source of snapshots."""

from collections.abc import Iterator, Sequence
from functools import partial

from passlens.compiler.ir import Module, NameUniquer
from passlens.compiler.ir.lineage import Lineage
from passlens.compiler.passes.pass_manager import ScheduledPass, run_passes
from passlens.compiler.passes.rewriting.rewriter import PassContext
from passlens.compiler.trace.snapshot import Snapshot, Source


def _replay_pass(module: Module, scheduled: ScheduledPass, target: int, fuel: int) -> tuple[Module, Lineage]:
    context = PassContext(
        module, NameUniquer(op.name for op in module.iter_ops()), target, scheduled.options, fuel=fuel
    )
    return scheduled.definition.run(context), context.lineage


def create_pipeline_source(module: Module, passes: Sequence[ScheduledPass], target: int) -> Source:
    """Return a source that lazily runs `passes` on `module` for the GPU generation `target`."""

    def iter_snapshots() -> Iterator[Snapshot]:
        yield Snapshot("input", module)
        before = module
        for scheduled, (after, seconds, lineage, failure) in zip(passes, run_passes(module, passes, target)):
            name, replay = scheduled.definition.name, partial(_replay_pass, before, scheduled, target)
            yield Snapshot(name, after, seconds, scheduled.pipeline, lineage, failure, replay=replay)
            before = after

    name = module.name or next((function.name for function in module.entries), "module")
    return Source(name, len(passes) + 1, iter_snapshots)
