"""A step's kernels, as the API returns them."""

import re

from pydantic import TypeAdapter, with_config

from passlens.compiler.api.profiling import Kernel, KernelCode, Timings, generate_kernel_code, list_kernels

from .schemas import Model
from .step_loader import StoredSnapshot

# The compiler's types are the API's models, so their docstrings go into its schema.
for _model in (Kernel, KernelCode, Timings):
    with_config(Model.model_config)(_model)
TIMINGS_ADAPTER = TypeAdapter(Timings)


def list_untimed_kernels(snapshot: StoredSnapshot) -> Timings:
    """Return the kernels of `snapshot` without executing it."""
    kernels = list_kernels(snapshot.load_module())
    return Timings(clock=None, seconds=None, peak_bytes_per_second=None, peak_flops=None, kernels=kernels, problem=None)


def merge_timings(listed: Timings, timed: Timings) -> Timings:
    """Return `timed`, with the row from `listed` for each kernel that did not run."""
    rows = {kernel["name"]: kernel for kernel in timed["kernels"]}
    return {**timed, "kernels": [rows.get(kernel["name"], kernel) for kernel in listed["kernels"]]}


def generate_code(snapshot: StoredSnapshot, name: str, target: int) -> KernelCode | None:
    """Return the CUDA source and PTX of kernel `name` for `target`. This compiles, so call it in a worker."""
    return generate_kernel_code(snapshot.load_module(), name, target)


def find_dumped_ptx(ptx: str, name: str) -> str | None:
    """Return the entry in `ptx` for fusion `name`, after which XLA names its kernel, or None."""
    entry = re.sub(r"\W", "_", name)
    match = re.search(rf"^(?:\.visible )?\.entry {entry}\(.*?^}}", ptx, re.MULTILINE | re.DOTALL)
    return match[0] if match else None
