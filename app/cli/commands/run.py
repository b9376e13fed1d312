"""`passlens run`."""

import sys
from pathlib import Path

import numpy as np

from passlens.app.cli.files import read_inputs, read_modules, write_bytes
from passlens.app.cli.progress import progress_bar
from passlens.compiler.api.execution import (
    REGISTRY,
    Execution,
    Missing,
    Platform,
    SpmdNormalizer,
    execute_module,
    is_dynamic_slot,
)
from passlens.compiler.api.modules import HostArray, get_input_slots, open_platform, parse_passes, serialize_npz

from .opt import apply_passes


def _copy_outputs_to_host(execution: Execution, platform: Platform) -> list[HostArray | None]:
    return [
        None if isinstance(value, Missing) else platform.device.to_host(value).astype(node.op.dtype.storage, copy=False)
        for node, value in zip(execution.nodes, execution.outputs)
    ]


def run_file(
    file: Path, passes: str, inputs: Path | None, output: Path | None, split: bool, device: str, target: str | None
) -> int:
    """Execute `file` after `passes`, print its outputs or save them to `output`. Return the exit code."""
    scheduled, platform = parse_passes(passes), open_platform(device, target).with_kernel_launches()
    arrays: list[HostArray | None] = []
    has_failed = is_incomplete = False
    for module in read_modules(file, split):
        input_arrays = read_inputs(inputs, SpmdNormalizer().normalize_module(module))
        module = SpmdNormalizer().normalize_module(apply_passes(module, scheduled, platform.target))
        if adapt_entry := REGISTRY.create_entry_adapter(module, input_arrays, is_traced=False):
            module = adapt_entry(module)
        with progress_bar("Executing"):
            execution = execute_module(module, platform, input_arrays)
        print("".join(execution.transcript.printed), end="")
        outputs = _copy_outputs_to_host(execution, platform)
        for index, (node, array) in enumerate(zip(execution.nodes, outputs) if output is None else (), len(arrays)):
            text = "not computed" if array is None else np.array2string(array, threshold=64, separator=", ")
            print(f"output {index}: {node.op.type}\n{text}")
        arrays += outputs
        for slot, array in zip(get_input_slots(module.entries), execution.inputs):
            if input_arrays is None and is_dynamic_slot(slot):
                description = f"the shape {list(array.shape)}" if array.ndim else f"the value {array}"
                print(f"{slot.name}: {slot.type} was given {description}", file=sys.stderr)
        for failure in execution.transcript.failures:
            print(f"failed: {failure}", file=sys.stderr)
        if execution.missing:
            print(f"error: {execution.missing.reason}", file=sys.stderr)
        has_failed |= bool(execution.transcript.failures)
        is_incomplete |= execution.missing is not None
    if output:
        write_bytes(output, serialize_npz(arrays))
    if device == "auto":
        print(
            f"Ran on the {'GPU' if platform.device.name == 'cuda' else 'CPU'}, as sm_{platform.target}.",
            file=sys.stderr,
        )
    return 1 if has_failed else 3 if is_incomplete else 0
