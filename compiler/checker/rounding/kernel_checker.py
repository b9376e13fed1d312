"""Compares each compiled kernel with the evaluation of its `gpu.launch`, on the same operands."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from passlens.compiler.checker.tolerance.array_comparison import all_true, format_first_difference, is_equal
from passlens.compiler.checker.tolerance.policy import TolerancePolicy
from passlens.compiler.errors import Declined
from passlens.compiler.ir import Module
from passlens.compiler.ops import Trait, has_trait
from passlens.compiler.ops.eval_context import EvalContext, Value
from passlens.compiler.runtime.execution.uncached import run_uncached
from passlens.compiler.runtime.inputs.npz import HostArray
from passlens.compiler.runtime.interpreter.cuda_evaluator import NativeCalls
from passlens.compiler.runtime.interpreter.devices import Platform
from passlens.compiler.runtime.interpreter.evaluator import Evaluate, Evaluator

if TYPE_CHECKING:
    from passlens.compiler.runtime.cuda.device import Gpu


class Mismatch(NamedTuple):
    instruction: str
    note: str
    """As a clause."""


class _Found(Exception):
    pass


class _KernelComparison:
    """A value hook. The program continues with the evaluated values, so a small difference never grows."""

    def __init__(self, module: Module, platform: Platform, gpu: "Gpu") -> None:
        self._platform, self._gpu, self._policy = platform, gpu, TolerancePolicy(platform.device)
        self._native_calls = NativeCalls(module, replace(platform, launches_kernels=False))
        self._compared: set[str] = set()

    def __call__(self, site: EvalContext, evaluate: Evaluate) -> Value:
        op, native_calls, device = site.op, self._native_calls, self._platform.device
        if not has_trait(op, Trait.LAUNCH) or op.name in self._compared:
            return native_calls(site, evaluate)
        self._compared.add(op.name)
        before, launched = (native_calls.copy_written_buffers(site) for _ in range(2))
        # First, since it explains an access out of bounds or a divergent barrier that would end the process.
        evaluate(site)
        try:
            native_calls.require_no_aliasing(site)
            native_calls.run_on_gpu(self._gpu, launched)
        except Declined:
            return ()
        declared, compiled, written = site.values, launched.values, native_calls.list_written_buffers(site)
        differing = [name for name in written if not all_true(device, is_equal(compiled[name], declared[name]))]
        if differing:
            wide = {name: x.astype(site.producers[name].dtype.float64_dtype) for name, x in before.values.items()}
            Evaluator(site.evaluator.module, self._platform, is_float64=True).evaluate_op(op, wide, site.producers)
        for name in differing:
            dtype = site.producers[name].dtype
            agree = self._policy.is_within_hardware_tolerance(compiled[name], declared[name], wide[name], dtype)
            agree |= self._policy.is_unmeasured(declared[name], wide[name])
            if not all_true(device, agree):
                difference = format_first_difference(device, agree, declared[name], compiled[name])
                raise _Found(Mismatch(op.name, f"with {op.name} compiled, its output {difference}"))
        return ()


def check_compiled(module: Module, platform: Platform, inputs: Sequence[HostArray] | None) -> Mismatch | None:
    """The first kernel that differs by more than rounding. Without a GPU no kernel is compiled, so there is none."""
    if platform.gpu is None or not any(has_trait(op, Trait.LAUNCH) for op in module.iter_ops()):
        return None
    try:
        run_uncached(
            Evaluator(module, platform, hook=_KernelComparison(module, platform, platform.gpu)), platform, inputs
        )
    except _Found as found:
        mismatch: Mismatch = found.args[0]
        return mismatch
    return None
