"""Static information about a snapshot's kernels: launch sizes, costs, CUDA source and PTX."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Literal, TypedDict

from passlens.compiler.analysis.cost_model import count_bytes_accessed, count_flops
from passlens.compiler.codegen.kernel_emitter import generate_cuda
from passlens.compiler.dialects.mlir.gpu.ops import LAUNCH_SIZE_COUNT, get_constant_sizes
from passlens.compiler.errors import Declined
from passlens.compiler.ir import Module, Op, Region, ScalarType
from passlens.compiler.ir.names import sanitize_name
from passlens.compiler.ops import Trait, has_trait
from passlens.compiler.passes.lowering.buffer_assignment import PEAK_BYTES
from passlens.compiler.runtime.cuda.nvrtc import compile_cuda
from passlens.compiler.runtime.interpreter.cuda_evaluator import inline_launch, is_library_call
from passlens.compiler.trace.array_summary import ArraySummary

_NO_KERNEL_TRAITS = (Trait.ALIASES, Trait.CONSTANT, Trait.NO_KERNEL)
# Prefixes, since these also cover operations that have no definition.
_CONTROL_FLOW_PREFIXES = ("scf.", "affine.", "cf.")
_STRUCTURAL_PREFIXES = ("memref.", "bufferization.", "gpu.host_", "gpu.alloc", "gpu.dealloc", "gpu.wait", "check.")


class Kernel(TypedDict):
    """A kernel or library call. The fields from `calls` on are null or empty until it has been timed."""

    name: str
    operation: str
    role: Literal["kernel", "library", "fusion", "operation"]
    grid: list[int] | None
    block: list[int] | None
    """The launch sizes, if they are constants."""
    bytes: int
    flops: int
    calls: int | None
    """The call count. The other fields describe the first call."""
    seconds: float | None
    runs_on: str | None
    """`kernel`, `cuBLASLt`, `cuDNN`, or the fallback: `CuPy` or `NumPy`."""
    note: str | None
    """Why a kernel or library call used the fallback on a GPU."""
    selected_algorithm: int | None
    """For a gemm, the index of the fastest cuBLASLt algorithm; -1 if cuBLASLt did not run it."""
    roofline: float | None
    """On a GPU, the roofline time divided by the measured time. Tensor cores can exceed 1."""
    bound: Literal["memory", "compute"] | None
    outputs: list[ArraySummary]


class KernelCode(TypedDict):
    """A kernel's generated code. Unavailable fields are None, and `problem` gives the reason."""

    source: str | None
    target: str
    ptx: str | None
    registers: int | None
    shared_bytes: int | None
    spill_bytes: int | None
    problem: str | None


def contains_kernels(op: Op) -> bool:
    """Return whether `op` is control flow or a call, whose nested instructions are listed instead."""
    is_call = has_trait(op, Trait.INLINE) and not has_trait(op, Trait.FUSION)
    return is_call or has_trait(op, Trait.CONTROL_FLOW) or op.kind.startswith(_CONTROL_FLOW_PREFIXES)


def is_kernel(op: Op) -> bool:
    """Return whether `op` would run as a separate kernel or library call."""
    if (
        any(has_trait(op, trait) for trait in _NO_KERNEL_TRAITS)
        or isinstance(op.type, ScalarType)
        or contains_kernels(op)
    ):
        return False
    return op.kind == "memref.copy" or not op.kind.startswith(_STRUCTURAL_PREFIXES)


def _iter_kernel_ops(module: Module) -> Iterator[tuple[Op, Mapping[str, Op]]]:
    seen: set[Region] = set()

    def visit_region(region: Region, outer: Mapping[str, Op]) -> Iterator[tuple[Op, Mapping[str, Op]]]:
        if region in seen:
            return
        seen.add(region)
        scope = {**{name: outer[name] for name in region.captures}, **region.by_name}
        for op in region.ops:
            if is_kernel(op):
                yield op, scope
            for nested in op.regions if contains_kernels(op) else ():
                yield from visit_region(nested, scope)

    for function in module.find_reachable_functions(frozenset(entry.name for entry in module.entries)):
        yield from visit_region(function.body, {})


def _get_launch_sizes(op: Op, scope: Mapping[str, Op]) -> tuple[int, ...]:
    return (
        get_constant_sizes([scope[name] for name in op.operands[:LAUNCH_SIZE_COUNT]])
        if has_trait(op, Trait.LAUNCH)
        else ()
    )


def list_kernels(module: Module) -> list[Kernel]:
    """Return the kernels and library calls of `module`, in program order."""
    kernels = []
    for op, scope in _iter_kernel_ops(module):
        sizes, costed = _get_launch_sizes(op, scope), op
        with contextlib.suppress(Declined):
            costed = inline_launch(op, scope, module)
        kernel = Kernel(
            name=op.name,
            operation=op.kind,
            role="library" if is_library_call(op) else "fusion" if has_trait(op, Trait.FUSION) else "operation",
            grid=list(sizes[:3]) or None,
            block=list(sizes[3:]) or None,
            bytes=count_bytes_accessed(op, scope),
            flops=count_flops(costed, scope),
            calls=None,
            seconds=None,
            runs_on=None,
            note=None,
            selected_algorithm=None,
            roofline=None,
            bound=None,
            outputs=[],
        )
        if has_trait(op, Trait.LAUNCH):
            kernel["role"] = "kernel"
        kernels.append(kernel)
    return kernels


def create_kernel_code(target: str, ptx: str | None = None) -> KernelCode:
    """Return the code of a kernel of which only `target` and `ptx` are known."""
    return KernelCode(
        source=None, target=target, ptx=ptx, registers=None, shared_bytes=None, spill_bytes=None, problem=None
    )


def generate_kernel_code(module: Module, name: str, target: int) -> KernelCode | None:
    """Compile the launch `name` for `target` (about 50 ms uncached). Return None if it is not a launch."""
    op, scope = next((entry for entry in _iter_kernel_ops(module) if entry[0].name == name), (None, {}))
    if op is None or not has_trait(op, Trait.LAUNCH):
        return None
    code = create_kernel_code(f"sm_{target}")
    sizes = _get_launch_sizes(op, scope)
    shape = f": {list(sizes[:3])} blocks of {list(sizes[3:])} threads" if sizes else ""
    try:
        source = generate_cuda(inline_launch(op, scope, module), sizes if min(sizes, default=0) > 0 else ()).source
        code["source"] = f"// {sanitize_name(name)}{shape}\n{source}"
        code["ptx"], _, code["registers"], code["shared_bytes"], code["spill_bytes"] = compile_cuda(source, target)
    except Declined as reason:
        code["problem"] = str(reason)
    return code


def get_peak_bytes(module: Module) -> int | None:
    """Return the peak size of the arguments, constants and buffers of `module`; None before buffer assignment."""
    match = re.match(r"\d{1,30}", dict(module.extra).get(PEAK_BYTES, ""))
    return int(match[0]) if match else None
