"""Finds the XLA flag that avoids a fault, and confirms it by compiling the module again."""

import re

from passlens.compiler.checker.rounding.observed_outputs import check_observed_outputs
from passlens.compiler.dialects.distributed.process_grid import get_declared_grid
from passlens.compiler.driver.fault_localization import ParentIndex
from passlens.compiler.driver.tracer import Tracer
from passlens.compiler.errors import CannotExecute, PasslensError
from passlens.compiler.importers.observed_outputs import bind_observed, to_global_signature
from passlens.compiler.runtime.pjrt.executor import Job, PythonEnvironment, run_jobs
from passlens.compiler.trace.report import Report, Workaround

_PASS_NAME = re.compile(r"[A-Za-z0-9_][\w.-]*", re.ASCII)
_REQUIRED_PASSES = frozenset({"spmd-partitioning", "layout-assignment", "copy-insertion", "shardy-xla"})
"""Without one of these a module may still compile, but is not safe to run."""
_NO_LLVM_OPTIMIZATION = "--xla_backend_optimization_level=0"


def _get_culprit_pass(tracer: Tracer, report: Report) -> str | None:
    """Return the pass that diverges or ruins a result, or that created the faulty kernel."""
    if fault := report.first_backend_fault:
        changed = (step for step in tracer.steps[1:] if step.changed)
        return next((x.pass_name for x in changed if ParentIndex(x.module).get_op(fault.instruction or "")), None)
    if report.first_divergence:
        return None if report.first_divergence.range else report.first_divergence.pass_name
    finding = report.first_instability
    return finding.pass_name if finding and tracer.steps[finding.step].finding.instability else None


class _Recompiler:
    """Compiles the first snapshot with the real compiler, and checks its outputs against our evaluation."""

    def __init__(self, tracer: Tracer, environment: PythonEnvironment) -> None:
        first = tracer.steps[0]
        if not first.snapshot.text or first.module.dialect != "hlo" or tracer.inputs is None:
            raise CannotExecute("there is no HLO module with inputs to compile")
        replica_count, partition_count = get_declared_grid(first.module)
        if replica_count > 1:
            raise CannotExecute("a module with several replicas cannot be compiled again")
        module = to_global_signature(first.module)
        self._job = Job(first.snapshot.text(), module, [tracer.inputs], device_count=partition_count)
        self._environment, self._platform = environment, tracer.platform

    def gives_reference_outputs(self, flags: str) -> bool:
        """Return whether the outputs are right with the XLA `flags`. Raise PasslensError if that cannot be told."""
        (result,), module = run_jobs(self._environment, [self._job], flags), self._job.module
        if result.error:
            raise CannotExecute(result.error)
        outputs = bind_observed(result.output_sets[0], module, "the real outputs")
        comparison = check_observed_outputs(module, self._job.input_sets[0], outputs, self._platform)
        if comparison.skipped and not comparison.differs:
            raise CannotExecute(f"the comparison left out {comparison.skipped}")
        return not (comparison.differs or comparison.instability)


def find_workaround(tracer: Tracer, report: Report, environment: PythonEnvironment) -> Workaround:
    """Return the first flag that makes the real compiler give the reference outputs, or else why none does."""
    culprit, candidates = _get_culprit_pass(tracer, report), []
    if culprit and _PASS_NAME.fullmatch(culprit) and culprit not in _REQUIRED_PASSES:
        candidates.append(f"--xla_disable_hlo_passes={culprit}")
    if not report.first_divergence:
        candidates.append(_NO_LLVM_OPTIMIZATION)
    if not candidates:
        cause = f"XLA requires {culprit}" if culprit in _REQUIRED_PASSES else "no single pass is known to be at fault"
        return Workaround(xla_flags="", confirmed=False, reason=f"No flag avoids this: {cause}.")
    try:
        recompiler = _Recompiler(tracer, environment)
        if recompiler.gives_reference_outputs(""):
            raise CannotExecute("compiled again without it, the module gives the right outputs too")
    except PasslensError as error:
        reason = f"XLA_FLAGS={candidates[0]} may avoid this, but is not confirmed: {error}."
        return Workaround(xla_flags=candidates[0], confirmed=False, reason=reason)
    failures = []
    for flags in candidates:
        try:
            if recompiler.gives_reference_outputs(flags):
                reason = f"Workaround: XLA_FLAGS={flags}. Compiled again with it, the module gives the right outputs."
                return Workaround(xla_flags=flags, confirmed=True, reason=reason)
            failures.append(f"with {flags} the outputs are still wrong")
        except PasslensError as error:
            failures.append(f"{flags} fails ({error})")
    return Workaround(xla_flags="", confirmed=False, reason=f"No workaround was found: {'; '.join(failures)}.")
