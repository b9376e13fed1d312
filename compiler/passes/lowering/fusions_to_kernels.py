"""Turns fusions, and unfused instructions that could be in one, into `gpu.launch` kernels."""

from collections.abc import Hashable

from passlens.compiler.ir import Module, Op
from passlens.compiler.ops import Trait, has_trait
from passlens.compiler.passes.kernels.fusion_view import FusionView
from passlens.compiler.passes.kernels.scalar_lowering import UnsupportedKernelError
from passlens.compiler.passes.kernels.thread_mapping import Kernel, emit_kernel, get_flat_type
from passlens.compiler.passes.rewriting.pattern_driver import Pass
from passlens.compiler.passes.rewriting.rewriter import PassContext

from .buffer_rewriting import BufferRewriter, replace_assigned


def _compute_structure_key(view: FusionView) -> Hashable:
    """Return a key that is equal for views that need the same kernel."""
    indices = {name: index for index, name in enumerate(view.scope)}
    body = tuple((op.get_signature(), *[indices[name] for name in op.operands]) for op in view.scope.values())
    return body, indices[view.root.name]


def _run_pass(context: PassContext) -> Module:
    cache: dict[Hashable, Kernel | str] = {}

    def get_kernel(view: FusionView) -> Kernel | str:
        key = _compute_structure_key(view)
        if key not in cache:
            try:
                cache[key] = emit_kernel(context.namer, view.params, view.scope, view.root)
            except UnsupportedKernelError as reason:
                cache[key] = str(reason)
        return cache[key]

    def replace_with_launch(op: Op, output: Op, buffers: BufferRewriter) -> None:
        view = None if has_trait(op, Trait.LIBRARY) else FusionView.from_op(op, buffers.rewriter)
        if view is None:
            return
        kernel = get_kernel(view)
        if isinstance(kernel, str):
            buffers.rewriter.decline_match(kernel)
            return
        buffers.rewriter.begin_rewrite(f"{kernel.strategy}-kernel", op)
        sizes = [buffers.get_index(size) for size in (kernel.blocks, 1, 1, *kernel.threads, 1)]
        inputs = [buffers.get_buffer(x, get_flat_type(x.tensor).shape) for x in view.operands]
        operands = [*sizes, *inputs, buffers.get_view(output, get_flat_type(op.tensor).shape)]
        buffers.replace_op(op, "gpu.launch", operands, {"shared": kernel.shared}, [kernel.body])

    return replace_assigned(context, "write-kernel", replace_with_launch)


PASS = Pass("fusions-to-kernels", "Turn fusions and unfused instructions into gpu.launch kernels.", _run_pass)
