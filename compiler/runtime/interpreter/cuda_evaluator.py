"""Creates evaluators. On a GPU, library calls and kernels run natively."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from passlens.compiler.analysis.memory_effects import MemoryEffects
from passlens.compiler.dialects.mlir.gpu.outlined_kernels import inline_kernel
from passlens.compiler.errors import CannotExecute, Declined
from passlens.compiler.ir import MemRefType, Module, Op
from passlens.compiler.ops import Trait, has_trait
from passlens.compiler.ops.eval_context import EvalContext, Value
from passlens.compiler.runtime.cuda.bound_call import BoundCall

from .devices import Platform
from .evaluator import Evaluate, Evaluator

if TYPE_CHECKING:
    from passlens.compiler.runtime.cuda.device import Gpu


def inline_launch(op: Op, scope: Mapping[str, Op], module: Module) -> Op:
    """Return `op` as a `gpu.launch` if it launches an outlined kernel, and otherwise unchanged."""
    if op.regions or not has_trait(op, Trait.LAUNCH):
        return op
    try:
        return inline_kernel(op, [scope[name].type for name in op.operands], module)
    except CannotExecute as error:
        raise Declined(str(error)) from None


def is_library_call(op: Op) -> bool:
    """Return whether `op` is a cuBLAS or cuDNN call."""
    return has_trait(op, Trait.LIBRARY) or op.kind == "lmhlo_gpu.gemm"


class NativeCalls:
    """A value hook that runs library calls and kernels on the GPU. Declined ones take the default evaluation."""

    def __init__(self, module: Module, platform: Platform) -> None:
        self._platform, self._effects = platform, MemoryEffects(module)

    def __call__(self, ctx: EvalContext, evaluate: Evaluate) -> Value:
        if gpu := self.get_gpu(ctx.op):
            try:
                return self.run_on_gpu(gpu, ctx)
            except Declined:
                pass
        return evaluate(ctx)

    def get_gpu(self, op: Op) -> "Gpu | None":
        """Return the GPU if `op` should run natively, or else None."""
        is_native = is_library_call(op) or (self._platform.launches_kernels and has_trait(op, Trait.LAUNCH))
        return self._platform.gpu if is_native else None

    def prepare_call(self, gpu: "Gpu", ctx: EvalContext) -> BoundCall:
        """Bind the instruction of `ctx` to its operands on `gpu`. Raises `Declined` if it cannot run there."""
        self.require_no_aliasing(ctx)
        op = inline_launch(ctx.op, ctx.producers, ctx.evaluator.module)
        return gpu.prepare_call(replace(ctx, op=op, attrs=op.attrs), [ctx.values[name] for name in op.operands])

    def run_on_gpu(self, gpu: "Gpu", ctx: EvalContext) -> Value:
        """Run the instruction of `ctx` on `gpu`, wait for it, and return its value."""
        with gpu.convert_faults(ctx.op.name):
            call = self.prepare_call(gpu, ctx)
            call.launches[call.selected_index]()
            gpu.wait_until_idle(ctx.op.name)
            return call.finish()

    def list_written_buffers(self, ctx: EvalContext) -> list[str]:
        """Return the names of the buffers that the instruction of `ctx` may write."""
        written = dict.fromkeys(self._effects.get_written_inputs(ctx.op))
        return [name for name in written if isinstance(ctx.producers[name].type, MemRefType)]

    def require_no_aliasing(self, ctx: EvalContext) -> None:
        """Raise `Declined` if a written buffer overlaps another operand, which kernels and libraries rule out."""
        buffers = [ctx.values[name] for name in ctx.op.operands if isinstance(ctx.producers[name].type, MemRefType)]
        for name in self.list_written_buffers(ctx):
            if sum(bool(ctx.xp.may_share_memory(ctx.values[name], other)) for other in buffers) > 1:
                raise Declined("a buffer that it writes overlaps another of its arguments")

    def copy_written_buffers(self, ctx: EvalContext) -> EvalContext:
        """Return `ctx` with copies of the buffers that it writes, so that running it has no effect."""
        copies = {name: ctx.xp.array(ctx.values[name], order="C") for name in self.list_written_buffers(ctx)}
        return replace(ctx, values={name: ctx.values[name] for name in ctx.op.inputs} | copies)


def create_evaluator(module: Module, platform: Platform, is_float64: bool) -> Evaluator:
    """Return an evaluator of `module` that uses the libraries of the platform's GPU, unless `is_float64` is set."""
    return Evaluator(
        module, platform, is_float64, NativeCalls(module, platform) if platform.gpu and not is_float64 else None
    )
