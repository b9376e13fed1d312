"""Normalizes a module's calling convention across snapshots, so that their outputs are comparable.

Bufferization turns a tensor argument into a buffer that the function may overwrite, drops a result that aliases an
argument, or moves results into output arguments. None of that changes what the function computes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from passlens.compiler.analysis.entry_signature import get_output_index
from passlens.compiler.analysis.memory_effects import MemoryEffects
from passlens.compiler.checker.tolerance.array_comparison import is_equal
from passlens.compiler.dialects.mlir.llvm.signatures import restore_signature
from passlens.compiler.dialects.mlir.memory.memref import EFFECTFUL
from passlens.compiler.errors import ProgramFault, SignatureChanged
from passlens.compiler.ir import DYNAMIC, VOID, Function, MemRefType, Module, Op, Region, TensorType, Type
from passlens.compiler.ir.types import shapes_match
from passlens.compiler.ops import REGISTRY
from passlens.compiler.ops.definition import Attr
from passlens.compiler.ops.eval_context import Array, EvalContext, Value
from passlens.compiler.runtime.interpreter.evaluator import get_unsupported_reason


@REGISTRY.define_op("passlens.unwritten", attrs=[Attr("what", "string")], traits=EFFECTFUL, writes=())
def infer_assert_unwritten_type(op: Op, buffer: Type, original: Type) -> Type:
    return VOID


@infer_assert_unwritten_type.define_eval
def _evaluate_assert_unwritten(ctx: EvalContext, buffer: Array, original: Array) -> Value:
    if not ctx.to_python(is_equal(buffer, original).all()):
        raise ProgramFault(f"it writes {ctx.attrs['what']}, which was read-only before")
    return ()


class _OutputLocation(NamedTuple):
    is_result: bool
    position: int


@dataclass
class _Entry:
    """An entry function in its first and latest form, and the current location of each output."""

    first: Function
    latest: Function
    outputs: list[_OutputLocation]


def _is_buffer(type: Type) -> bool:
    return isinstance(type, MemRefType) and type.ranked


def _are_compatible_types(a: Type, b: Type) -> bool:
    if isinstance(a, TensorType | MemRefType) and isinstance(b, TensorType | MemRefType):
        return a.dtype is b.dtype and shapes_match(a.shape, b.shape)
    return a == b


def _find_returned_arguments(body: Region) -> dict[int, int]:
    """Map the index of each result of `body` that aliases a buffer argument to that argument's index."""
    positions = {param.name: index for index, param in enumerate(body.params) if _is_buffer(param.type)}
    for op in body.ops:
        if op.kind == "memref.cast" and op.operands[0] in positions:
            positions[op.name] = positions[op.operands[0]]
    return {index: positions[name] for index, name in enumerate(body.results) if name in positions}


def _has_writable_tensors(body: Region) -> bool:
    """Return whether `body` allows bufferization to overwrite a buffer that it reads as a tensor."""
    return any(op.attrs.get("writable") for op in body.ops)


def _find_moved_results(before: Region, after: Region) -> dict[int, int] | None:
    """Map each result of `before` that `after` lacks to the argument that holds it; None if no mapping fits."""
    added = range(len(before.params), len(after.params))
    buffers = [index for index, type in enumerate(before.result_types) if _is_buffer(type)]
    for dropped in ({}, _find_returned_arguments(before)):
        moved_indices = [index for index in buffers if index not in dropped] if added else []
        if len(moved_indices) == len(added) and len(before.results) - len(dropped) - len(moved_indices) == len(
            after.results
        ):
            return dropped | dict(zip(moved_indices, added))
    return None


class CallingConvention:
    def __init__(self, runs_all: bool = False, inputs: Sequence[Array] | None = None) -> None:
        """With `runs_all`, public functions that `main` does not call are entries too. `inputs` are the user's."""
        self._runs_all_public, self._inputs = runs_all, inputs
        self._entries: list[_Entry] = []
        self._adapter: Callable[[Module], Module] | None = None

    def normalize_module(self, module: Module) -> Module:
        """Return the next snapshot, `module`, in the first one's calling convention: the same object if unchanged."""
        self._adapter = self._adapter or REGISTRY.create_entry_adapter(module, self._inputs)
        if self._adapter:
            return self._adapter(module)
        params = [param for function in module.entries for param in function.body.params]
        if module.dialect == "hlo" or any(get_output_index(param) is not None for param in params):
            return module
        effects = MemoryEffects(module)
        if not self._entries or any(
            get_unsupported_reason(p) for entry in self._entries for p in entry.first.body.params
        ):
            self._entries = [self._create_entry(function, effects) for function in self._select_entries(module)]
        entries = [self._wrap_entry(entry, self._update_entry(entry, module), effects) for entry in self._entries]
        if entries == module.entries:
            return module
        # The original functions remain, since other functions may call them.
        functions = {name: replace(function, visibility="private") for name, function in module.functions.items()}
        functions |= {f"{f.name}#entry": Function(f"{f.name}#entry", f.body, extra=f.extra) for f in entries}
        return replace(module, functions=functions, entry=None)

    def _select_entries(self, module: Module) -> list[Function]:
        if not self._runs_all_public or module.entry is None:
            return module.entries
        called = module.find_reachable_functions(frozenset([module.entry]))
        return [*module.entries, *(f for f in module.functions.values() if f.is_public and f not in called)]

    def _create_entry(self, function: Function, effects: MemoryEffects) -> _Entry:
        body = function.body
        buffers = [index for index, param in enumerate(body.params) if _is_buffer(param.type)]
        written = [
            _OutputLocation(False, index)
            for index in buffers
            if body.params[index].name in effects.get_written_values(body)
        ]
        return _Entry(
            function, function, [*(_OutputLocation(True, index) for index in range(len(body.results))), *written]
        )

    def _update_entry(self, entry: _Entry, module: Module) -> Function:
        """Return the function of `entry` in `module`, and update the locations of its outputs."""
        name, before = entry.latest.name, entry.latest.body
        function = module.functions.get(name)
        if function is None and len(self._entries) == len(module.entries) == 1:
            (function,) = module.entries
        if function is None or function.is_external:
            raise SignatureChanged(f"the function @{name} is no longer defined")
        function = restore_signature(function, entry.latest)
        after, moved = function.body, _find_moved_results(before, function.body)
        has_same_params = all(_are_compatible_types(a.type, b.type) for a, b in zip(before.params, after.params))
        added = after.params[len(before.params) :]
        can_add = all(_is_buffer(param.type) and DYNAMIC not in param.shape for param in added)
        if not (has_same_params and can_add and len(after.params) >= len(before.params)):
            unknown = next(filter(None, map(get_unsupported_reason, (*after.ops, *after.params))), None)
            raise SignatureChanged(unknown or f"@{name} takes other arguments than before")
        if moved:
            remaining = [index for index in range(len(before.results)) if index not in moved]
            locations = {old: _OutputLocation(True, new) for new, old in enumerate(remaining)}
            locations |= {result: _OutputLocation(False, argument) for result, argument in moved.items()}
            entry.outputs = [
                locations[location.position] if location.is_result else location for location in entry.outputs
            ]
        elif moved is None:
            raise SignatureChanged(f"@{name} has other arguments and results than before")
        entry.latest = function
        return function

    def _wrap_entry(self, entry: _Entry, function: Function, effects: MemoryEffects) -> Function:
        """Return a variant of `function` that takes tensors and returns all outputs of `entry`."""
        body, original_params = function.body, entry.first.body.params
        if not any(_is_buffer(param.type) for param in body.params):
            return function
        params, prologue, epilogue = [], [], []
        for index, param in enumerate(body.params):
            if not _is_buffer(param.type):
                params.append(param)
                continue
            tensor = Op(f"{param.name}#given", "parameter", TensorType(param.dtype, param.shape))
            if index < len(original_params):
                params.append(tensor)
            else:
                prologue.append(replace(tensor, kind="tensor.empty"))
            prologue.append(Op(param.name, "bufferization.to_buffer", param.type, (tensor.name,), {"read_only": False}))
            was_read_only = (
                index < len(original_params)
                and _is_buffer(original_params[index].type)
                and (False, index) not in entry.outputs
            )
            if (
                was_read_only
                and not _has_writable_tensors(entry.first.body)
                and param.name in effects.get_written_values(body)
            ):
                attrs = {"what": f"argument {index} of @{function.name}"}
                epilogue.append(
                    Op(f"{param.name}#kept", infer_assert_unwritten_type.kind, VOID, (param.name, tensor.name), attrs)
                )
        results = tuple(
            body.results[position] if is_result else body.params[position].name for is_result, position in entry.outputs
        )
        types = tuple(body.by_name[name].type for name in results)
        ops = (*prologue, *body.ops, *epilogue)
        return replace(function, body=replace(body, params=tuple(params), ops=ops, results=results, result_types=types))
