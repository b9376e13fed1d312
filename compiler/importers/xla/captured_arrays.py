"""Reads the inputs and outputs that `passlens record` saved beside a module's dump files."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from passlens.compiler.analysis.entry_signature import get_input_slots
from passlens.compiler.errors import InputError
from passlens.compiler.importers.observed_outputs import bind_observed
from passlens.compiler.ir import Module
from passlens.compiler.runtime.inputs.npz import HostArray, bind_arrays, read_npz

from .file_names import parse_execution_file_name


def read_captured_execution(
    files: Mapping[str, Path], get_module: Callable[[], Module]
) -> tuple[list[HostArray], list[HostArray] | None, int] | None:
    """Return the inputs, outputs and index of the earliest execution in `files` whose inputs fit `get_module()`.

    The outputs are None if the execution did not finish. The result is None if there is no such execution.
    """
    names = {parsed: name for name in files if (parsed := parse_execution_file_name(name))}

    def read_arrays(name: str) -> dict[str, HostArray]:
        return read_npz(files[name], name)

    for (index, role), name in sorted(names.items()):
        if role == "inputs":
            with suppress(InputError):
                module = get_module()
                inputs, outputs = bind_arrays(read_arrays(name), get_input_slots(module.entries), name), None
                if outputs_name := names.get((index, "outputs")):
                    with suppress(InputError):
                        outputs = bind_observed(read_arrays(outputs_name), module, outputs_name)
                return inputs, outputs, index
    return None
