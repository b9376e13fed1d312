"""Re-executes stored snapshots for values and kernel times. Call it in a worker, which can be killed on timeout."""

import io
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from passlens.compiler.api import CannotExecute
from passlens.compiler.api.comparison import Finding, FinishedRun, OutputComparison, Snapshot, Step, compare_outputs
from passlens.compiler.api.execution import (
    CallingConvention,
    CapturedValue,
    Platform,
    RoundingChecker,
    SpmdNormalizer,
    capture_value,
    execute_module,
)
from passlens.compiler.api.modules import (
    HostArray,
    Module,
    bind_arrays,
    get_input_slots,
    open_platform,
    read_npz,
    serialize_inputs,
)
from passlens.compiler.api.profiling import KernelTimer, OutputSummary, Timings

from .array_summary import SliceSelection, Value, Version, summarize_value
from .step_loader import StoredSnapshot


class ExecutionConfig(NamedTuple):
    """How a run's snapshots were executed."""

    first: StoredSnapshot
    inputs: str | None
    """The digest of the inputs, if they were stored."""
    has_generated_inputs: bool
    used_gpu: bool
    target: str

    def open_platform(self) -> Platform:
        """Return the platform with the run's device and target."""
        return open_platform("auto" if self.used_gpu else "cpu", self.target)


class ValueRequest(NamedTuple):
    snapshot: StoredSnapshot
    name: str
    is_float64: bool
    iteration: int


def load_executable_module(config: ExecutionConfig, snapshot: StoredSnapshot) -> Module:
    """Return the module of `snapshot` with the first snapshot's signature, even if it is partitioned or bufferized."""
    inputs = None if config.has_generated_inputs else load_inputs(config)
    convention, program = CallingConvention(config.has_generated_inputs, inputs), SpmdNormalizer()
    modules = [stored.load_module() for stored in dict.fromkeys([config.first, snapshot])]
    return [convention.normalize_module(program.normalize_module(module)) for module in modules][-1]


@lru_cache(maxsize=1)
def load_inputs(config: ExecutionConfig) -> Sequence[HostArray]:
    """Return the stored inputs of the run that `config` describes, or else regenerate them."""
    first = SpmdNormalizer().normalize_module(config.first.load_module())
    if config.has_generated_inputs or config.inputs is None:
        first = CallingConvention(config.has_generated_inputs).normalize_module(first)
    if config.inputs is None:
        return execute_module(first, config.open_platform()).inputs
    arrays = read_npz(config.first.blobs.get_blob(config.inputs), "the inputs")
    return bind_arrays(arrays, get_input_slots(first.entries), "the inputs")


def serialize_run_inputs(config: ExecutionConfig) -> bytes:
    """Return the inputs of the run that `config` describes as an .npz file."""
    if config.inputs:
        return config.first.blobs.get_blob(config.inputs)
    return serialize_inputs(load_inputs(config), load_executable_module(config, config.first))


@lru_cache(maxsize=4)
def _capture_cached(config: ExecutionConfig, request: ValueRequest) -> CapturedValue:
    module = load_executable_module(config, request.snapshot)
    return capture_value(
        module, request.name, config.open_platform(), load_inputs(config), request.is_float64, request.iteration
    )


def _get_array(captured: CapturedValue, part: int) -> HostArray:
    return captured.arrays[min(part, len(captured.arrays) - 1)]


class PartSelection(NamedTuple):
    """Which array of a tuple to compare."""

    requested: int | None
    """The array's index after the pass. The default is `after`."""
    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    """With `before`, the tuple positions that the checker paired."""

    def find_index(self, version: Version, captured: CapturedValue) -> int:
        """Return the index of the array at the checker's position in `captured`, the value of `version`."""
        position = self.before if version == "before" else self.after
        return captured.parts.index(position) if position in captured.parts else 0


def describe_value(
    config: ExecutionConfig,
    before: ValueRequest | str,
    after: ValueRequest | str,
    parts: PartSelection,
    selection: SliceSelection,
) -> Value:
    """Return the summary of one array of `before` and `after`. A string is the reason that one is unavailable."""
    value = Value(earlier_name=before.name if isinstance(before, ValueRequest) else None)
    captures: dict[Version, CapturedValue] = {}
    requests: dict[Version, ValueRequest | str] = {"before": before, "after": after}
    for version, request in requests.items():
        if isinstance(request, str):
            value.missing[version] = request
            continue
        try:
            captures[version] = captured = _capture_cached(config, request)
        except CannotExecute as error:
            value.missing[version] = str(error)
        else:
            value.parts, value.run_count, value.iteration = len(captured.arrays), captured.run_count, request.iteration
    indices = {version: parts.find_index(version, captured) for version, captured in captures.items()}
    if parts.requested not in (None, indices.get("after")):
        indices = dict.fromkeys(indices, parts.requested or 0)
        if len(captures) == 2 and len(captures["before"].arrays) != value.parts:
            del indices["before"]
            value.missing["before"] = "the tuple has another length, so this element's counterpart is unknown"
    value.part = max(0, min(indices.get("after", indices.get("before", 0)), value.parts - 1))
    summarize_value(value, {version: _get_array(captures[version], i) for version, i in indices.items()}, selection)
    return value


def summarize_outputs(
    config: ExecutionConfig, snapshot: StoredSnapshot, wrong_outputs: Collection[int]
) -> list[OutputSummary]:
    """Return the outputs of `snapshot` on the inputs of `config`, with those in `wrong_outputs` marked `diverges`."""
    checker = RoundingChecker(config.open_platform(), load_inputs(config))
    with np.errstate(all="ignore"):
        checker.check_snapshot(load_executable_module(config, config.first), {})
        outputs = checker.check_snapshot(load_executable_module(config, snapshot), {}).outputs
    return [replace(output, check="diverges") if output.index in wrong_outputs else output for output in outputs]


def serialize_value(config: ExecutionConfig, request: ValueRequest, part: int) -> bytes:
    """Return array `part` of the value that `request` selects as an .npy file."""
    file = io.BytesIO()
    np.save(file, _get_array(_capture_cached(config, request), part))
    return file.getvalue()


@lru_cache(maxsize=1)
def _get_timer(config: ExecutionConfig) -> KernelTimer:
    """Return a CPU timer, because a GPU may be busy with a run. A GPU run is timed by its own worker."""
    return KernelTimer(open_platform("cpu", config.target), load_inputs(config))


def time_kernels(config: ExecutionConfig, snapshot: StoredSnapshot) -> Timings:
    """Return the CPU time of each kernel of `snapshot`."""
    return _get_timer(config).time_module(load_executable_module(config, snapshot))


class RunEnd(NamedTuple):
    """A finished run's last step."""

    config: ExecutionConfig
    snapshot: StoredSnapshot
    step_index: int
    pass_name: str
    file: str | None
    has_backend_fault: bool


def compare_run_outputs(first: RunEnd, second: RunEnd) -> OutputComparison:
    """Compare the outputs of two runs on the stored inputs of either, or else on generated ones."""
    runs = []
    for end in (first, second):
        module = end.snapshot.load_module()
        snapshot = Snapshot(end.pass_name, module, file=end.file)
        step = Step(end.step_index, snapshot, module, False, Finding("agrees"), 0, None)
        executable = load_executable_module(end.config, end.snapshot)
        runs.append(FinishedRun(step, executable, end.config.open_platform(), None, end.has_backend_fault))
    config = min(first.config, second.config, key=lambda config: (config.has_generated_inputs, config.inputs is None))
    return compare_outputs(runs[0], runs[1], load_inputs(config))
