"""Kernel metadata, generated code and timings."""

from passlens.compiler.profiling.kernel_info import (
    Kernel,
    KernelCode,
    create_kernel_code,
    generate_kernel_code,
    get_peak_bytes,
    list_kernels,
)
from passlens.compiler.profiling.kernel_timing import KernelTimer, Timings
from passlens.compiler.trace.array_summary import ArraySummary, OutputSummary
