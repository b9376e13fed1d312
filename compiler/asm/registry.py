"""The list of dialects, each with its operations, types and formats."""

from functools import cache

from passlens.compiler import dialects
from passlens.compiler.ops import REGISTRY, Dialect

from .mlir.dialects import (
    affine,
    arith,
    cf,
    check,
    globals_and_views,
    gpu,
    iree,
    linalg,
    llvm,
    scf,
    sdy,
    stablehlo,
    tensor_memref,
    triton,
    vector,
)

DIALECTS = (
    Dialect(dialects.HLO, dialects.STABLEHLO, stablehlo.dialect, check.dialect),
    dialects.LIBRARY,
    Dialect(dialects.DISTRIBUTED, sdy.dialect),
    Dialect(dialects.ARITH, arith.dialect),
    Dialect(dialects.INDEX, dialects.VECTOR, vector.dialect),
    Dialect(dialects.LLVM, llvm.dialect),
    Dialect(dialects.SCF, scf.dialect),
    Dialect(dialects.CF, cf.dialect),
    Dialect(dialects.AFFINE, affine.dialect),
    Dialect(dialects.LINALG, linalg.dialect),
    Dialect(dialects.MEMORY, tensor_memref.dialect, globals_and_views.dialect),
    Dialect(dialects.GPU, gpu.dialect),
    Dialect(dialects.TRITON, triton.dialect),
    Dialect(dialects.IREE, iree.dialect),
)


@cache
def register_dialects() -> None:
    """Include `DIALECTS` in the registry, once. Each package that looks operations up calls this on import."""
    REGISTRY.include_dialects(*DIALECTS)
