"""`lmhlo_gpu.gemm`: a cuBLAS call on buffers."""

from dataclasses import replace

from passlens.compiler.dialects.hlo.dot import DOT_ATTRS, count_dot_flops, infer_dot_shape
from passlens.compiler.dialects.library.cublas_cudnn import compute_scaled_product
from passlens.compiler.dialects.mlir.memory.memref import EFFECTFUL, require_buffer
from passlens.compiler.ir import VOID, MemRefType, Op, Type
from passlens.compiler.ir.types import shapes_match
from passlens.compiler.ops import Array, Attr, Dialect, EvalContext, Value
from passlens.compiler.ops.constraints import require
from passlens.compiler.ops.numerics import convert_to_type

dialect = Dialect()


@dialect.define_op(
    "lmhlo_gpu.gemm",
    attrs=[
        *DOT_ATTRS,
        *(Attr(name, "float") for name in ("alpha_real", "alpha_imag")),
        Attr("beta", "float", 0.0, is_always_written=True),
        *(Attr(name, "int", None) for name in ("batch_size", "lhs_stride", "rhs_stride", "algorithm")),
    ],
    traits=EFFECTFUL,
    label=lambda op: "cublas-batch-gemm" if (op.attrs["batch_size"] or 1) > 1 else "cublas-gemm",
    writes=(2,),
    count_flops=lambda op, lhs, rhs, output: count_dot_flops(op, lhs, output),
)
def _infer_gemm_type(op: Op, lhs: MemRefType, rhs: MemRefType, output: MemRefType) -> Type:
    for buffer in (lhs, rhs, output):
        require_buffer(buffer)
    shape = infer_dot_shape(op.attrs, lhs.shape, rhs.shape)
    require(shapes_match(shape, output.shape), f"the product has the shape {list(shape)}, but the output is {output}")
    return VOID


@_infer_gemm_type.define_eval
def _evaluate_gemm(ctx: EvalContext, lhs: Array, rhs: Array, output: Array) -> Value:
    """output = alpha * dot(lhs, rhs) + beta * output."""
    ctx = replace(ctx, attrs={**ctx.attrs, "alpha": complex(ctx.attrs["alpha_real"], ctx.attrs["alpha_imag"])})
    output[...] = convert_to_type(
        ctx, compute_scaled_product(ctx, lhs, rhs, output, output.dtype), ctx.get_operand(2).dtype
    )
    return ()
