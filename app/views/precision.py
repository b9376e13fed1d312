"""The Precision view: each instruction's error against float64, and the path of that error to an output."""

import math
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import pairwise

from passlens.compiler.api.execution import measure_instruction_errors
from passlens.compiler.api.inspection import FUNCTION, ModuleIndex, get_defining_name, is_transparent

from .reexecution import ExecutionConfig, load_executable_module, load_inputs
from .schemas import Model
from .step_loader import StoredSnapshot


class Precision(Model):
    errors: dict[str, float | None]
    """Each instruction's relative error in its last execution; null if it is not finite where float64 is."""
    path: list[str]
    """The instructions that lead to the output, each the least accurate operand of the next."""
    largest_increase: str | None
    """The instruction of `path` that adds the most error; null if none adds any."""


def _iter_error_path(index: ModuleIndex, errors: Mapping[str, float], output: str) -> Iterator[str]:
    """Yield `output` and then each least accurate operand, passing through fusions and calls."""
    arguments: dict[str, str] = {}
    visited: set[str] = set()
    name: str | None = output
    while name in index.ops and name not in visited:
        visited.add(name)
        op = index.ops[name]
        callee = index.ops.get(f"@{op.attrs.get('callee')}", op)
        if (callee.kind == FUNCTION or is_transparent(op)) and len(callee.regions[0].results) == 1:
            arguments |= zip((param.name for param in callee.regions[0].params), op.operands)
            sources = list(callee.regions[0].results)
        elif name in arguments:
            sources = [arguments[name]]
        else:
            sources = list(op.inputs)
            if name in errors:
                yield name
        name = max(map(get_defining_name, sources), key=lambda source: errors.get(source, -1), default=None)


@lru_cache(maxsize=4)
def _measure_errors(config: ExecutionConfig, snapshot: StoredSnapshot) -> dict[str, float]:
    module = load_executable_module(config, snapshot)
    return measure_instruction_errors(module, config.open_platform(), load_inputs(config))


def describe_precision(config: ExecutionConfig, snapshot: StoredSnapshot, output: str) -> Precision:
    """Return the errors in `snapshot`, and their path to the instruction `output`."""
    index = ModuleIndex(snapshot.load_module())
    errors = {name: error for name, error in _measure_errors(config, snapshot).items() if name in index.ops}
    path = list(_iter_error_path(index, errors, output))[::-1]
    # An error above 1 leaves no correct digit, so its further growth does not matter.
    increases = {new: min(errors[new], 1) - min(errors[old], 1) for old, new in pairwise(path)}
    largest = max(increases, key=increases.__getitem__, default=None)
    return Precision(
        errors={name: error if math.isfinite(error) else None for name, error in errors.items()},
        path=path,
        largest_increase=largest if largest and increases[largest] > 0 else None,
    )
