"""The operations of each dialect, composed from the `dialect` objects of its files."""

from passlens.compiler.ops import Dialect, custom_calls

from .distributed import async_ops, collectives, device_axis, send_recv, sharding
from .hlo import (
    bounded_shapes,
    control_flow,
    conversions,
    convolution,
    data_movement,
    dot,
    dynamic_indexing,
    elementwise,
    fft,
    random,
    reductions,
    scaled_dot,
    sorting,
)
from .iree import legalization as iree_legalization
from .iree import ops as iree_ops
from .library import (
    cholesky_trsm,
    cub,
    cublas_cudnn,
    cublaslt_scaled,
    cudnn_attention,
    cudnn_convolution,
    factorizations,
)
from .mlir import arith, index, print_ops
from .mlir.gpu import lmhlo, outlined_kernels
from .mlir.gpu import ops as gpu_ops
from .mlir.llvm import calls, value_ops
from .mlir.llvm import memory_ops as llvm_memory_ops
from .mlir.loops import affine, cf, linalg, linalg_named, scf, tensor_packing
from .mlir.memory import atomics, bufferization, memref, strided_metadata, tensor
from .mlir.vector import computation, shapes, transfers
from .stablehlo import (
    batch_norm,
    check,
    chlo_broadcast,
    chlo_special,
    deprecated_ops,
    dynamic_shapes,
    quantization,
    scan,
)
from .triton import async_ops as triton_async_ops
from .triton import async_results, launch, legalization, memory_ops, tile_ops

HLO = Dialect(
    custom_calls.dialect,
    bounded_shapes.dialect,
    control_flow.dialect,
    conversions.dialect,
    convolution.dialect,
    data_movement.dialect,
    dot.dialect,
    dynamic_indexing.dialect,
    elementwise.dialect,
    fft.dialect,
    random.dialect,
    reductions.dialect,
    scaled_dot.dialect,
    sorting.dialect,
)
STABLEHLO = Dialect(
    batch_norm.dialect,
    check.dialect,
    chlo_broadcast.dialect,
    chlo_special.dialect,
    deprecated_ops.dialect,
    dynamic_shapes.dialect,
    quantization.dialect,
    scan.dialect,
)
LIBRARY = Dialect(
    cholesky_trsm.dialect,
    cub.dialect,
    cublas_cudnn.dialect,
    cublaslt_scaled.dialect,
    cudnn_attention.dialect,
    cudnn_convolution.dialect,
    factorizations.dialect,
)
DISTRIBUTED = Dialect(async_ops.dialect, collectives.dialect, device_axis.dialect, send_recv.dialect, sharding.dialect)
ARITH = arith.dialect
INDEX = index.dialect
VECTOR = Dialect(computation.dialect, shapes.dialect, transfers.dialect)
LLVM = Dialect(calls.dialect, llvm_memory_ops.dialect, value_ops.dialect)
SCF = scf.dialect
CF = cf.dialect
AFFINE = affine.dialect
LINALG = Dialect(linalg.dialect, linalg_named.dialect, tensor_packing.dialect)
MEMORY = Dialect(tensor.dialect, memref.dialect, strided_metadata.dialect, atomics.dialect, bufferization.dialect)
GPU = Dialect(gpu_ops.dialect, outlined_kernels.dialect, lmhlo.dialect, print_ops.dialect)
TRITON = Dialect(
    tile_ops.dialect,
    memory_ops.dialect,
    triton_async_ops.dialect,
    async_results.dialect,
    launch.dialect,
    legalization.dialect,
)
IREE = Dialect(iree_ops.dialect, iree_legalization.dialect)
