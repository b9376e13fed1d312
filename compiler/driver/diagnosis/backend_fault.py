"""Finds the kernel that the real compiler gets wrong, by running each one alone on reference operands."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import compress, islice
from typing import NamedTuple

import numpy as np

from passlens.compiler.asm import format_module, parse_module
from passlens.compiler.checker.rounding.observed_outputs import check_observed_outputs
from passlens.compiler.checker.tolerance.array_comparison import all_true, is_equal
from passlens.compiler.driver.fault_localization import describe_culprit
from passlens.compiler.driver.reducer.reproducer import format_code
from passlens.compiler.driver.reducer.subgraph_extraction import AnnotationRemover
from passlens.compiler.driver.tracer import Tracer
from passlens.compiler.errors import PasslensError
from passlens.compiler.importers.observed_outputs import bind_observed
from passlens.compiler.ir import (
    Function,
    Module,
    NameUniquer,
    Op,
    Region,
    TensorType,
    TupleType,
    Type,
    create_element_op,
)
from passlens.compiler.ir.nodes import Layout
from passlens.compiler.ops import Trait, has_trait
from passlens.compiler.ops.eval_context import Array, Device, EvalContext, Value
from passlens.compiler.runtime.execution.uncached import run_uncached
from passlens.compiler.runtime.inputs.npz import HostArray, serialize_inputs, serialize_npz
from passlens.compiler.runtime.interpreter.devices import Platform
from passlens.compiler.runtime.interpreter.evaluator import Evaluator, Listener
from passlens.compiler.runtime.pjrt.executor import Job, PythonEnvironment, run_jobs
from passlens.compiler.trace.report import BackendFaultReport
from passlens.compiler.trace.step import Culprit

_MAX_RUNS_PER_KERNEL = 4
_MEMORY_DIVISOR = 4
_NON_KERNEL_TRAITS = (
    Trait.EFFECTS,
    Trait.COLLECTIVE,
    Trait.RANDOM,
    Trait.CONSTANT,
    Trait.DEVICE_AXIS,
    Trait.ALIASES,
    Trait.NO_KERNEL,
    Trait.PACKS,
    Trait.UNPACKS,
)


def _contains_kernels(op: Op) -> bool:
    return has_trait(op, Trait.CONTROL_FLOW) or (has_trait(op, Trait.INLINE) and not has_trait(op, Trait.FUSION))


def _split_by_device(operands: Sequence[HostArray], producers: Sequence[Op]) -> list[list[HostArray]]:
    """Return the `operands` of each device. One that differs between devices has a leading axis."""
    has_device_axis = [x.ndim > len(producer.shape) for x, producer in zip(operands, producers)]
    device_count = max((len(x) for x in compress(operands, has_device_axis)), default=1)
    return [
        [x[i, ...] if is_split else x for x, is_split in zip(operands, has_device_axis)] for i in range(device_count)
    ]


class _Kernel(NamedTuple):
    op: Op
    producers: list[Op]
    operand_sets: dict[int, list[list[HostArray]]]
    """By the number of its earlier runs, its operands on each device, or once if all devices have the same."""


class _KernelRecorder(Listener):
    """Keeps the operands of each kernel's first few runs and of its last, up to `max_bytes` in all."""

    def __init__(self, device: Device, max_bytes: int) -> None:
        self._device, self._remaining_bytes, self._depth = device, max_bytes, 0
        self.kernels: dict[str, _Kernel] = {}

    def enter_op(self, ctx: EvalContext) -> None:
        op = ctx.op
        if _contains_kernels(op):
            return
        self._depth += 1
        producers = [ctx.producers[name] for name in op.operands]
        if self._depth > 1 or any(has_trait(op, trait) for trait in _NON_KERNEL_TRAITS):
            return
        results = op.type.elements if isinstance(op.type, TupleType) else (op.type,)
        types = *results, *(producer.type for producer in producers)
        if self._remaining_bytes > 0 and results and all(isinstance(type, TensorType) for type in types):
            sets = self.kernels.setdefault(op.name, _Kernel(op, producers, {})).operand_sets
            run_index, operands = max(sets, default=-1) + 1, [ctx.values[name] for name in op.operands]
            if len(sets) == _MAX_RUNS_PER_KERNEL:
                sets.popitem()
            else:
                self._remaining_bytes -= sum(x.nbytes for x in operands)
            sets[run_index] = _split_by_device(list(map(self._device.to_host, operands)), producers)

    def exit_op(self, ctx: EvalContext, value: Value) -> None:
        self._depth -= not _contains_kernels(ctx.op)


def _is_row_major(op: Op) -> bool:
    return op.layout in (None, ",".join(map(str, reversed(range(len(op.shape))))))


def extract_kernel(module: Module, op: Op, producers: Sequence[Op]) -> Module:
    """Return a scheduled module that runs only `op` of `module`, whose operands come from `producers`.

    Its parameters and results are row-major, and are copied from and to the layouts that `op` has.
    """
    remover, namer, ops = AnnotationRemover(), NameUniquer(x.name for x in module.iter_ops()), list[Op]()

    def append_op(kind: str, type: Type, operands: Sequence[Op], layout: Layout = None) -> Op:
        ops.append(Op(namer.generate_name(kind), kind, type, tuple(x.name for x in operands), layout=layout))
        return ops[-1]

    params = tuple(Op(namer.generate_name("operand"), "parameter", producer.type) for producer in producers)
    operands = [p if _is_row_major(x) else append_op("copy", x.type, [p], x.layout) for p, x in zip(params, producers)]
    ops.append(op := replace(remover.strip_op(op), operands=tuple(operand.name for operand in operands)))
    results = [op]
    if isinstance(op.type, TupleType):
        results = [
            create_element_op(op, index, namer.generate_name("result")) for index in range(len(op.type.elements))
        ]
        ops += results
    results = [x if _is_row_major(x) else append_op("copy", x.type, [x]) for x in results]
    root = results[0] if len(results) == 1 else append_op("tuple", op.type, results)
    callees = module.find_called_functions(op)
    functions = {x.name: Function(x.name, remover.strip_region(x.body), "private") for x in callees}
    entry = Function("passlens_main", Region(params, tuple(ops), (root.name,), (root.type,)))
    return Module("reproducer", "hlo", functions | {entry.name: entry}, entry.name, (("is_scheduled", "true"),))


def _iter_arrays(value: Value) -> Iterator[Array]:
    if isinstance(value, tuple):
        yield from (array for element in value for array in _iter_arrays(element))
    else:
        yield value


class _SubstitutingEvaluator(Evaluator):
    """Gives the arrays `real` for one run of one instruction, on all devices."""

    def __init__(self, module: Module, platform: Platform, name: str, run_index: int, real: Sequence[Array]) -> None:
        super().__init__(module, platform)
        self._name, self._earlier_runs, self._real = name, run_index, tuple(map(platform.device.xp.asarray, real))

    def evaluate_op(self, op: Op, values: Mapping[str, Value], producers: Mapping[str, Op]) -> Value:
        self._earlier_runs -= op.name == self._name
        if op.name != self._name or self._earlier_runs != -1:
            return super().evaluate_op(op, values, producers)
        return self._real if isinstance(op.type, TupleType) else self._real[0]


def _explains_observed(
    tracer: Tracer, module: Module, name: str, run_index: int, real_by_device: Sequence[Sequence[HostArray]]
) -> bool:
    """Return whether the real results of run `run_index` of instruction `name` move an output toward the observed."""
    platform, device, xp = tracer.platform, tracer.platform.device, tracer.platform.device.xp
    real = real_by_device[0] if len(real_by_device) == 1 else list(map(np.stack, zip(*real_by_device)))
    reference, substituted = (
        _iter_arrays(tuple(run_uncached(evaluator, platform, tracer.source.inputs)))
        for evaluator in (Evaluator(module, platform), _SubstitutingEvaluator(module, platform, name, run_index, real))
    )
    for old, new, observed in zip(reference, substituted, map(xp.asarray, tracer.source.observed or ())):
        is_nearer = is_equal(new, observed)
        if old.dtype.kind in "fc":
            is_nearer |= abs(new - observed) < abs(old - observed) / 2
        if not all_true(device, is_equal(old, observed) | ~is_nearer):
            return True
    return False


class BackendFault(NamedTuple):
    finding: BackendFaultReport
    files: dict[str, bytes]
    """The files of a bug report, by name."""


def _build_files(fault: BackendFaultReport, inputs: bytes, outputs: Mapping[str, HostArray]) -> dict[str, bytes]:
    name = format_code(fault.instruction or "")
    parts = (
        f"# XLA compiles {name} wrongly",
        f"Compiled without HLO passes and run on `inputs.npz`, this module {fault.cause}. "
        "`observed.npz` holds its outputs.",
        format_code(fault.reproducer, is_block=True),
    )
    return {
        "kernel.hlo": fault.reproducer.encode(),
        "inputs.npz": inputs,
        "observed.npz": serialize_npz(list(outputs.values())),
        "report.md": "\n\n".join(parts).encode() + b"\n",
    }


def find_backend_fault(tracer: Tracer, environment: PythonEnvironment) -> BackendFault | str:
    """Return the first kernel of the last snapshot whose real result is wrong and explains the observed outputs.

    If there is none, return a clause that says what was tried.
    """
    module, platform, jobs, kernels = tracer.legalized_module, tracer.platform, [], []
    assert module is not None
    recorder = _KernelRecorder(platform.device, platform.device.get_free_bytes() // _MEMORY_DIVISOR)
    with suppress(PasslensError):
        run_uncached(Evaluator(module, platform, listeners=[recorder]), platform, tracer.source.inputs)
    for kernel in recorder.kernels.values():
        with suppress(PasslensError):
            text = format_module(extract_kernel(module, kernel.op, kernel.producers), keep_names=True)
            operand_sets = [operands for run in kernel.operand_sets.values() for operands in run]
            jobs.append(Job(text, parse_module(text), operand_sets, runs_passes=False))
            kernels.append(kernel)
    results = run_jobs(environment, jobs)
    for kernel, job, result in zip(kernels, jobs, results):
        output_sets = iter(result.output_sets)
        for run_index, operand_sets in kernel.operand_sets.items():
            saved_sets = list(islice(output_sets, len(operand_sets)))
            with suppress(PasslensError):
                reals = [bind_observed(saved, job.module, "the kernel's outputs") for saved in saved_sets]
                checks = (check_observed_outputs(job.module, *pair, platform) for pair in zip(operand_sets, reals))
                wrong = (x for x in zip((check.difference for check in checks), operand_sets, saved_sets) if x[0])
                difference, operands, saved = next(wrong, (None, [], {}))
                if difference and _explains_observed(tracer, module, kernel.op.name, run_index, reals):
                    cause = f"gives {difference.after}{difference.index_suffix}, where {difference.before} is right"
                    culprit = Culprit(kernel.op.name, None, run_index, difference, cause)
                    finding = replace(describe_culprit(tracer.steps[-1], culprit), execution=tracer.source.execution)
                    report = BackendFaultReport(**vars(finding), reproducer=job.text)
                    return BackendFault(report, _build_files(report, serialize_inputs(operands, job.module), saved))
    errors = [result.error for result in results if result.error]
    failures = f", and {len(errors):,} could not be run ({errors[0]})" if errors else ""
    return f"{len(jobs) - len(errors):,} kernels showed no fault when compiled alone{failures}"
