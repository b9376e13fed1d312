"""Tracing: the loop that the command line, the workers and the Python API share."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from passlens.compiler.cache_directory import get_cache_directory
from passlens.compiler.checker.equivalence.region_cache import RegionCache
from passlens.compiler.checker.fork_pool import count_usable_cores
from passlens.compiler.driver.device_selection import benefits_from_gpu
from passlens.compiler.driver.diagnosis.explanation import describe_compile_time, describe_findings
from passlens.compiler.driver.discovery import DiscoveredModule, find_modules, open_source
from passlens.compiler.driver.reducer.reproducer import build_reproducer_files, reduce_divergence
from passlens.compiler.driver.tracer import Tracer
from passlens.compiler.driver.verdict import format_instruction
from passlens.compiler.errors import InputError, PasslensError
from passlens.compiler.importers.staging import Arrays, PathOrText, stage_arrays, stage_source
from passlens.compiler.limits import Limits, use_limits
from passlens.compiler.passes.pass_manager import DEFAULT_PASSES, parse_passes
from passlens.compiler.runtime.interpreter.devices import (
    DEFAULT_TARGET,
    find_default_target,
    has_cupy,
    open_platform,
    parse_target,
)
from passlens.compiler.trace.report import (
    FINDING_FIELDS,
    BackendFaultReport,
    FindingReport,
    Report,
    ReportDetails,
    StepReport,
    Verdict,
    Workaround,
)
from passlens.compiler.trace.snapshot import Source
from passlens.compiler.trace.step import Step

_ANY_TARGET = f"sm_{DEFAULT_TARGET}"
"""Spares `open_platform` the query for a target, where each source has its own."""


@contextmanager
def open_modules(
    sources: Sequence[PathOrText],
    inputs: Arrays | None = None,
    observed: Arrays | None = None,
    module: str | None = None,
) -> Iterator[list[DiscoveredModule]]:
    """Yield the modules in `sources` whose name or number is `module`, or all. Temporary files are removed on exit."""
    with TemporaryDirectory(prefix="passlens-") as directory:
        scratch = Path(directory)
        files = dict(stage_source(source, scratch) for source in sources)
        staged = stage_arrays(inputs, "inputs", scratch), stage_arrays(observed, "observed", scratch)
        yield find_modules(files, scratch, *staged, module)


def require_passes_apply(passes: str | None, modules: Sequence[DiscoveredModule]) -> None:
    """Raise InputError if `passes` is given but `modules` are all dumps or logs."""
    if passes is not None and all(found.kind != "module" for found in modules):
        raise InputError(f"a {modules[0].kind} has been through its own passes; --passes is for a single module")


@contextmanager
def _reduce_garbage_collection() -> Iterator[None]:
    """Collect young objects while they are in the CPU's cache, and rarely the snapshots' millions of old ones."""
    thresholds = gc.get_threshold()
    gc.set_threshold(10_000, 200, 100)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


class Session:
    """Opens and traces modules."""

    def __init__(self, device: str = "auto", target: str | None = None, prefers_gpu: bool = False) -> None:
        """`target` defaults to the one that a dump was compiled for, else to the GPU present, else to sm_90.

        The `device` auto takes a GPU only for a module that benefits from it, unless `prefers_gpu` is set.
        """
        self._target, self._open_platform = parse_target(target) if target else None, cache(open_platform)
        self._device, self._chooses_device = device, device == "auto" and not prefers_gpu
        if not self._chooses_device:
            self._open_platform(device, _ANY_TARGET)  # reports a missing GPU before any module is read
        self._region_cache = RegionCache(get_cache_directory("regions"))

    def open_source(self, found: DiscoveredModule, passes: str | None = None) -> Source:
        """Return the snapshots of `found`. A single module goes through `passes`, by default `DEFAULT_PASSES`."""
        target = self._target or (find_default_target() if found.kind == "module" else DEFAULT_TARGET)
        return open_source(found, parse_passes(DEFAULT_PASSES if passes is None else passes), target)

    def trace_source(self, source: Source, on_step: Callable[[Tracer, Step], bool] = lambda *_: True) -> Tracer:
        """Check each snapshot of `source` and return the tracer. Stop early once `on_step` returns False."""
        device = "cpu" if self._chooses_device and not (has_cupy() and benefits_from_gpu(source)) else self._device
        target = self._target or source.target or find_default_target()
        platform = replace(self._open_platform(device, _ANY_TARGET), target=target)
        tracer = Tracer(source, platform, self._region_cache, count_usable_cores())
        with _reduce_garbage_collection(), closing(tracer.run()) as steps:
            for step in steps:
                if not on_step(tracer, step):
                    break
        return tracer
