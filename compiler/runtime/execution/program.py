"""Executes a whole module: binds its inputs and collects its outputs."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np

from passlens.compiler.analysis.entry_signature import get_input_params, get_input_slots
from passlens.compiler.dialects.distributed.device_axis import count_evaluations
from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import DYNAMIC, TOKEN, MemRefType, Module, Op, OpaqueType, Region, TensorType, TupleType, Type
from passlens.compiler.ir.types import get_shape, iter_leaves
from passlens.compiler.ops.eval_context import Transcript, Value
from passlens.compiler.runtime.inputs.dynamic_sizes import is_dynamic_slot, iter_size_candidates, separate_sizes
from passlens.compiler.runtime.inputs.generator import DYNAMIC_SIZE
from passlens.compiler.runtime.inputs.npz import HostArray
from passlens.compiler.runtime.interpreter.devices import Platform
from passlens.compiler.runtime.interpreter.evaluator import get_unsupported_reason

from .functionalization import functionalize_region, join_printed
from .value_graph import Missing, Node, ValueGraph
from .value_numbering import ValueNumberer

_FAULT_SCORE = 2
_LIVE_COPY_COUNT = 6
"""The approximate number of live arrays of the largest size during evaluation and comparison."""
_UNCHECKED_BYTES = 1 << 28
_MIN_NARROW_INPUT_SIZE = 1 << 16
_LARGEST_ARRAYS: WeakKeyDictionary[Region, tuple[int, str]] = WeakKeyDictionary()
"""The byte size and name of each region's largest array, cached since snapshots share most regions."""


def _get_float64_bytes(type: Type) -> int:
    if isinstance(type, TupleType | OpaqueType):
        return max((_get_float64_bytes(leaf) for leaf in iter_leaves(type) if leaf is not type), default=0)
    return math.prod(DYNAMIC_SIZE if size < 0 else size for size in type.shape) * type.dtype.float64_dtype.itemsize


def require_fits_in_memory(module: Module, platform: Platform) -> None:
    """Raise CannotExecute if the largest array of `module` would exhaust the free memory of `platform`."""
    for region in module.regions:
        if region not in _LARGEST_ARRAYS:
            examples = {op.type: op for op in region.params + region.ops}
            _LARGEST_ARRAYS[region] = max(
                ((_get_float64_bytes(t), op.name) for t, op in examples.items()), default=(0, "")
            )
    size, name = max(map(_LARGEST_ARRAYS.__getitem__, module.regions), default=(0, ""))
    if (copy_count := count_evaluations(module)) > 1:
        # Parameters and what legalization added are global arrays, and any other is on each device.
        local = {op.type: op.name for region in module.regions for op in region.ops if not op.is_implicit}
        size, name = max([(size, name), *((_get_float64_bytes(type) * copy_count, local[type]) for type in local)])
    if (needed := size * _LIVE_COPY_COUNT) > _UNCHECKED_BYTES and needed > (free := platform.device.get_free_bytes()):
        op = next(op for op in module.iter_ops() if op.name == name)
        elements = max(math.prod(map(abs, get_shape(leaf))) for leaf in iter_leaves(op.type))
        raise CannotExecute(
            f"the module is too large to execute: {name} has {elements:,} elements, which needs about "
            f"{needed / 2**30:,.0f} GiB, and {free / 2**30:,.0f} GiB are free"
        )


def _list_output_names(body: Region) -> list[str]:
    names, pending = [], list(reversed(body.results))
    while pending:
        op = body.by_name[pending.pop()]
        if op.kind == "tuple":
            pending += reversed(op.operands)
        else:
            names += [op.name] * sum(type != TOKEN for type in iter_leaves(op.type))
    return names


class Program:
    """Snapshots of one module, on one set of inputs, at one precision."""

    def __init__(
        self, module: Module, arrays: Sequence[HostArray], graph: ValueGraph, with_printed: bool = False
    ) -> None:
        """With `with_printed`, the numbers that the program prints count as one more output."""
        self.graph, self._arrays, self._with_printed = graph, arrays, with_printed
        remaining = iter(arrays)
        self._args = []
        for function in module.entries:
            given = {param: self._add_input(param, remaining) for param in get_input_params(function)}
            self._args.append(
                [given.get(p) or graph.add_input(p, self._create_output_buffer(p)) for p in function.body.params]
            )

    def _add_input(self, param: Op, arrays: Iterator[HostArray]) -> Node:
        graph, type = self.graph, param.type
        is_large = isinstance(type, TensorType) and type.dtype.is_inexact and type.size >= _MIN_NARROW_INPUT_SIZE
        if is_large and graph.is_float64:
            return graph.add_narrow_input(param, graph.platform.device.xp.asarray(next(arrays)))
        return graph.add_input(param, self._bind_argument(param, type, arrays))

    def _create_output_buffer(self, param: Op) -> Value:
        if not isinstance(param.type, MemRefType) or DYNAMIC in param.shape or get_unsupported_reason(param):
            return Missing(f"the output {param.name} is not a buffer of a known size")
        return self._bind_argument(param, param.type, iter([np.zeros(param.shape, param.dtype.compute_dtype)]))

    def _bind_argument(self, param: Op, type: Type, arrays: Iterator[HostArray]) -> Value:
        if isinstance(type, TupleType):
            return tuple(self._bind_argument(param, element, arrays) for element in type.elements)
        if isinstance(type, OpaqueType) or type.dtype.kind == "opaque":
            reason = get_unsupported_reason(param)
            return Missing(reason) if reason else ()
        return self.graph.platform.device.xp.asarray(
            next(arrays), type.dtype.float64_dtype if self.graph.is_float64 else None
        )

    def run(self, module: Module, numberer: ValueNumberer | None = None) -> "Execution":
        """Evaluate the entries of `module`, reusing the nodes that `numberer` has from earlier snapshots."""
        if not module.entries:
            raise CannotExecute("the module has no function to run")
        outputs: list[Node] = []
        names: list[str] = []
        numberer = numberer or ValueNumberer(self.graph)
        numberer.begin_snapshot(module)
        for function, args in zip(module.entries, self._args):
            body, printed = functionalize_region(function.body, module)
            if printed and not self._with_printed:
                body = replace(body, results=body.results[:-printed], result_types=body.result_types[:-printed])
            elif printed > 1:  # a pass may group the printing instructions in another way
                joined = replace(join_printed(printed), operands=body.results[-printed:])
                results, types = (*body.results[:-printed], joined.name), (*body.result_types[:-printed], joined.type)
                body = replace(body, ops=(*body.ops, joined), results=results, result_types=types)
            outputs += [node for node in numberer.number_outputs(body, args) if node.op.type != TOKEN]
            names += _list_output_names(body)
        values = self.graph.compute_values(outputs + numberer.get_extra_roots())
        missing = next((value for value in values if isinstance(value, Missing)), None)
        return Execution(self._arrays, outputs, names, values[: len(outputs)], missing, self.graph.transcript)


@dataclass
class Execution:
    inputs: Sequence[HostArray]
    nodes: list[Node]
    names: list[str]
    """Each output's instruction in this snapshot. Its node may come from an earlier snapshot."""
    outputs: list[Value]
    """Arrays on the device, or `Missing`."""
    missing: Missing | None
    """The first value that could not be computed."""
    transcript: Transcript

    def compute_non_finite_fraction(self, platform: Platform) -> float:
        """Return the mean non-finite fraction of the outputs, or _FAULT_SCORE if the program faulted."""
        if self.missing and self.missing.is_fault:
            return _FAULT_SCORE
        arrays = [x for x in self.outputs if not isinstance(x, Missing) and x.dtype.kind in "fc" and x.size]
        to_host, xp = platform.device.to_host, platform.device.xp
        return sum(1 - float(to_host(xp.isfinite(x).mean())) for x in arrays) / max(len(arrays), 1)


def run_on_best_inputs[T](
    module: Module,
    platform: Platform,
    inputs: Sequence[HostArray] | None,
    run_program: Callable[[Sequence[HostArray]], tuple[Execution, T]],
) -> tuple[Execution, T]:
    """Call `run_program` on `inputs` or on generated candidates; return the result with the most finite outputs."""
    require_fits_in_memory(module, platform)
    if inputs is not None:
        return run_program(inputs)
    best: tuple[float, tuple[Execution, T]] | None = None
    slots = get_input_slots(module.entries)
    for sets in iter_size_candidates(module, slots):
        for arrays in sets:
            if (
                best
                and sum(x.size for x in arrays) * 8 * _LIVE_COPY_COUNT > _UNCHECKED_BYTES
                and best[0] >= _FAULT_SCORE
            ):
                return best[1]
            result = run_program(arrays)
            score = result[0].compute_non_finite_fraction(platform) if arrays else 0
            if best is None or score < best[0]:
                best = score, result
            if score in (0, _FAULT_SCORE):
                break
        if best and best[0] < _FAULT_SCORE:
            break
    assert best is not None
    best_score, chosen = best

    def try_inputs(arrays: Sequence[HostArray]) -> bool:
        nonlocal chosen
        result = run_program(arrays)
        is_usable = not result[0].missing and result[0].compute_non_finite_fraction(platform) <= best_score
        chosen = result if is_usable else chosen
        return is_usable

    if any(map(is_dynamic_slot, slots)) and not chosen[0].missing:
        separate_sizes(module, slots, chosen[0].inputs, try_inputs)
    return chosen


def execute_module(
    module: Module, platform: Platform, inputs: Sequence[HostArray] | None = None, is_float64: bool = False
) -> Execution:
    """Execute `module` on `inputs`, which default to generated ones, at declared precision or in float64."""

    def run_program(arrays: Sequence[HostArray]) -> tuple[Execution, None]:
        return Program(module, arrays, ValueGraph(platform, is_float64)).run(module), None

    return run_on_best_inputs(module, platform, inputs, run_program)[0]
