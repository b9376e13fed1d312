"""Times the algorithms that cuBLASLt offers for each gemm, and writes the fastest into `selected_algorithm`.

It is in no pipeline, since timing must not delay a verdict.
"""

from collections.abc import Hashable
from dataclasses import replace

from passlens.compiler.errors import Declined
from passlens.compiler.ir import Module, Op
from passlens.compiler.ops.eval_context import EvalContext
from passlens.compiler.passes.rewriting.matchers import is_static
from passlens.compiler.passes.rewriting.pattern_driver import Pass, Rules, is_outside_kernels, rewrite_regions
from passlens.compiler.passes.rewriting.rewriter import PassContext, Rewriter
from passlens.compiler.runtime.interpreter.cuda_evaluator import NativeCalls
from passlens.compiler.runtime.interpreter.devices import open_platform
from passlens.compiler.runtime.interpreter.evaluator import Evaluator


def _run_pass(context: PassContext) -> Module:
    platform, rules = replace(open_platform(), target=context.target), Rules()
    evaluator, xp = Evaluator(context.module, platform), platform.device.xp
    native_calls = NativeCalls(context.module, platform)
    fastest: dict[Hashable, int] = {}

    @rules.on("cublas-gemm", "cublas-lt-matmul")
    def pick_algorithm(op: Op, rewriter: Rewriter) -> Op | None:
        operands, gpu = rewriter.get_operands(op), platform.gpu
        if op.attrs["selected_algorithm"] >= 0 or not is_static(*operands):
            return None
        if gpu is None:
            return rewriter.decline_match("there is no GPU to time it on")
        key = op.get_signature(), *(x.type for x in operands)
        if key not in fastest:
            values = {x.name: xp.ones(x.shape, x.dtype.compute_dtype) for x in operands}
            ctx = EvalContext(op, op.attrs, xp, evaluator, values, {x.name: x for x in operands})
            try:
                with gpu.convert_faults(op.name):
                    fastest[key], _ = gpu.find_fastest_algorithm(native_calls.prepare_call(gpu, ctx))
            except Declined as reason:
                return rewriter.decline_match(str(reason))
        return rewriter.rebuild_op(op, selected_algorithm=fastest[key])

    return rewrite_regions(context, rules.apply_rules, is_outside_kernels)


PASS = Pass("pick-gemm-algorithms", "On a GPU, time cuBLASLt's algorithms and select each gemm's fastest.", _run_pass)
