"""Decides for `--device auto` whether a trace gains more from a GPU than starting CUDA costs."""

from passlens.compiler.ops import Trait, has_trait
from passlens.compiler.runtime.execution.cost_limits import MAX_QUICK_WORK, estimate_cost
from passlens.compiler.trace.snapshot import Source

MIN_GPU_WORK = 1 << 27
"""An estimate of the `Cost.work` from which a verdict is faster on a GPU."""


def benefits_from_gpu(source: Source) -> bool:
    """Return whether `source` has kernels of its own to compile, or is large and would be executed whole on a GPU."""
    module = next((snapshot.module for snapshot in source.snapshots() if snapshot.module), None)
    if module is None:
        return False
    if any(has_trait(op, Trait.LAUNCH) for op in module.iter_ops()):
        return True
    work = estimate_cost(module).work
    return work >= MIN_GPU_WORK and (source.inputs is not None or work <= MAX_QUICK_WORK["cuda"])
