"""Turns cuBLAS calls on tensors into `lmhlo_gpu.gemm` on their buffers."""

from passlens.compiler.asm.backend_config import compute_batch_stride
from passlens.compiler.dialects.library.cublas_cudnn import get_batch_size
from passlens.compiler.ir import VOID, Op
from passlens.compiler.passes.rewriting.matchers import is_static
from passlens.compiler.passes.rewriting.pattern_driver import Pass

from .buffer_rewriting import BufferRewriter, replace_assigned


def _convert_to_lmhlo(op: Op, output: Op, buffers: BufferRewriter) -> None:
    rewriter, attrs = buffers.rewriter, op.attrs
    if op.kind not in ("cublas-gemm", "cublas-lt-matmul") or not is_static(*rewriter.get_operands(op)):
        return
    lhs, rhs, *rest = rewriter.get_operands(op)
    if attrs["has_bias"] or attrs["activation"] != "NONE":
        rewriter.decline_match("lmhlo_gpu.gemm has no epilogue, so it stays a call of cuBLASLt")
    elif rest and rest[0].dtype is not op.dtype:
        rewriter.decline_match(f"the addend is {rest[0].dtype.name}, but the result is {op.dtype.name}")
    else:
        if rest:
            rewriter.create_op("memref.copy", buffers.get_buffer(rest[0], op.shape), output, type=VOID)
        gemm_attrs = {
            **attrs,
            "alpha_real": attrs["alpha"].real,
            "alpha_imag": attrs["alpha"].imag,
            "batch_size": get_batch_size(op),
            "lhs_stride": compute_batch_stride(op, "lhs", lhs.type),
            "rhs_stride": compute_batch_stride(op, "rhs", rhs.type),
            "algorithm": attrs["selected_algorithm"],
        }
        operands = [buffers.get_buffer(lhs, lhs.shape), buffers.get_buffer(rhs, rhs.shape), output]
        buffers.replace_op(op, "lmhlo_gpu.gemm", operands, gemm_attrs)


PASS = Pass(
    "gemm-to-lmhlo",
    "Turn cuBLAS calls into lmhlo_gpu.gemm on buffers.",
    lambda context: replace_assigned(context, "gemm-to-lmhlo", _convert_to_lmhlo),
)
