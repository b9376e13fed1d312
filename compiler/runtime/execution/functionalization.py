"""Converts a function that writes buffers into a pure function on tensors, so that it can be value-numbered.

A buffer becomes the tensor that it holds at each program point. An instruction that accesses buffers becomes a pure one
that runs on copies and returns their new contents. A kernel is thus comparable with the fusion that it replaced.
"""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from passlens.compiler.analysis.entry_signature import get_output_index
from passlens.compiler.analysis.memory_effects import MemoryEffects, returns_buffer
from passlens.compiler.dialects.mlir.view_shapes import GENERAL
from passlens.compiler.errors import ProgramFault
from passlens.compiler.ir import DYNAMIC, MemRefType, Module, Op, Region, TensorType, Type, create_element_op
from passlens.compiler.ir.dtypes import F64
from passlens.compiler.ir.types import get_byte_size, pack_types, unpack_type
from passlens.compiler.ops import REGISTRY, Attr, Trait, describe_unsupported, has_trait
from passlens.compiler.ops.combiners import pack_values
from passlens.compiler.ops.eval_context import EvalContext, Value

_BODY_SUFFIX = "#body"
_PRINTED_TYPE = TensorType(F64, (DYNAMIC,))


@REGISTRY.define_op(
    "passlens.on_copies",
    attrs=[Attr("written", "ints"), Attr("prints", "bool")],
    regions=("body",),
    traits=GENERAL,
)
def infer_on_copies_type(op: Op, *operands: Type) -> Type:
    return op.type


@infer_on_copies_type.define_eval
def _evaluate_on_copies(ctx: EvalContext, *operands: Value) -> Value:
    """Return the region's results, then the written buffers' new contents, then all printed numbers."""
    xp, written, printed_arrays = ctx.xp, ctx.attrs["written"], ctx.evaluator.transcript.printed_arrays
    args = [xp.array(x, order="C") if index in written else x for index, x in enumerate(operands)]
    value = ctx.run_region(0, *args)
    results = [*([value] if len(ctx.op.regions[0].results) == 1 else value), *(args[index] for index in written)]
    if ctx.attrs["prints"]:
        results.append(xp.concatenate([xp.zeros(0), *(x.reshape(-1).astype("f8") for x in printed_arrays)]))
    printed_arrays.clear()
    return pack_values(results)


@REGISTRY.define_op("passlens.printed", traits=GENERAL | Trait.EXACT)
def infer_printed_type(op: Op, *parts: Type) -> Type:
    return _PRINTED_TYPE


infer_printed_type.define_eval(lambda ctx, *parts: ctx.xp.concatenate([ctx.xp.zeros(0), *parts]))


def is_whole_body(op: Op) -> bool:
    """Return whether `op` stands for all the instructions of a function whose buffers may alias."""
    return op.name.endswith(_BODY_SUFFIX)


def join_printed(count: int) -> Op:
    """Return an instruction that concatenates the numbers that `count` instructions printed."""
    return Op("printed", infer_printed_type.kind, _PRINTED_TYPE, tuple(map(str, range(count))))


class FunctionalRegion(NamedTuple):
    region: Region
    """Its results are the function's results, then the written arguments, then the printed values."""
    printed_count: int
    """The number of trailing results that are printed values."""


@dataclass
class _Buffer:
    op: Op
    contents: str
    reused_by: str = ""
    """The later buffer that was assigned this buffer's memory."""


def _to_tensor_type(type: Type) -> Type:
    return TensorType(type.dtype, type.shape) if isinstance(type, MemRefType) else type


def functionalize_region(region: Region, module: Module) -> FunctionalRegion:
    """Return the pure equivalent of `region`: the same object if it has no buffers and prints nothing."""
    if module.dialect == "hlo":
        return FunctionalRegion(region, 0)
    effects = MemoryEffects(module)
    has_buffers = any(isinstance(op.type, MemRefType) for op in region.by_name.values())
    if has_buffers or _uses_pointers(region) or any(map(effects.may_print, region.ops)):
        return _Functionalizer(region, effects).convert_region()
    return FunctionalRegion(region, 0)


class _Functionalizer:
    def __init__(self, region: Region, effects: MemoryEffects) -> None:
        self._region, self._effects = region, effects
        self._ops: list[Op] = []
        self._types = {param.name: param.type for param in region.params}
        self._renamed: dict[str, str] = {}
        self._buffers = {p.name: _Buffer(p, p.name) for p in region.params if isinstance(p.type, MemRefType)}
        self._views: dict[str, Op] = {}
        self._printed: list[str] = []
        self._extents: list[tuple[int, int, str]] = []

    def convert_region(self) -> FunctionalRegion:
        region = self._region
        if _uses_pointers(region) or any(
            returns_buffer(op) and (not _is_tracked_buffer(op) or describe_unsupported(op)) for op in region.ops
        ):
            # The aliases of such a buffer are unknown, so the whole function runs as one instruction.
            results = self._run_on_copies(region.name + _BODY_SUFFIX, region.ops, region.results)
        else:
            for op in region.ops:
                self._convert_op(op)
            results = [self._get_contents(name) for name in region.results]
        arguments = [self._buffers[param.name] for param in region.params if param.name in self._buffers]
        outputs = [b for b in arguments if b.contents != b.op.name or get_output_index(b.op) is not None]
        outputs.sort(key=lambda buffer: get_output_index(buffer.op) or ())
        names = (*results, *(buffer.contents for buffer in outputs), *self._printed)
        types = tuple(self._types[name] for name in names)
        return FunctionalRegion(
            replace(region, ops=tuple(self._ops), results=names, result_types=types), len(self._printed)
        )

    def _emit_op(self, op: Op) -> str:
        self._ops.append(op)
        self._types[op.name] = op.type
        return op.name

    def _get_buffer(self, name: str) -> _Buffer:
        while name in self._views:
            name = self._views[name].operands[0]
        buffer = self._buffers[name]
        if buffer.reused_by:
            raise ProgramFault(f"{name} is used after {buffer.reused_by} was assigned its memory")
        return buffer

    def _is_buffer(self, name: str) -> bool:
        return name in self._buffers or name in self._views

    def _get_contents(self, name: str) -> str:
        if name in self._views:
            return self._run_on_copies(f"{name}#contents", (), [name])[0]
        return self._get_buffer(name).contents if name in self._buffers else self._renamed.get(name, name)

    def _convert_op(self, op: Op) -> None:
        first, last = op.operands[:1], op.operands[-1:]
        if has_trait(op, Trait.ALLOCATES):
            empty = Op(op.name, "tensor.empty", _to_tensor_type(op.type), tuple(map(self._get_contents, op.operands)))
            self._buffers[op.name] = _Buffer(op, self._emit_op(empty))
            self._claim_memory(op)
        elif has_trait(op, Trait.VIEW):
            self._views[op.name] = op
        elif op.kind == "bufferization.to_buffer":
            self._buffers[op.name] = _Buffer(op, self._get_contents(*first))
        elif op.kind == "bufferization.to_tensor":
            self._renamed[op.name] = self._get_contents(*first)
        elif op.kind in ("bufferization.materialize_in_destination", "memref.copy") and self._is_full_static_copy(
            op, *last
        ):
            self._get_buffer(*last).contents = self._get_contents(*first)
        elif any(map(self._is_buffer, op.inputs)) or self._effects.may_print(op):
            self._convert_effect(op)
        elif op.name not in self._renamed:
            self._emit_op(op if self._renamed.keys().isdisjoint(op.inputs) else op.substitute_inputs(self._renamed))

    def _is_full_static_copy(self, op: Op, target: str) -> bool:
        return target in self._buffers and DYNAMIC not in self._buffers[target].op.shape + self._get_shape(
            op.operands[0]
        )

    def _get_shape(self, name: str) -> tuple[int, ...]:
        return self._region.by_name[name].shape

    def _convert_effect(self, op: Op) -> None:
        count = len(unpack_type(op.type))
        elements = [] if count == 1 else [create_element_op(op, index) for index in range(count)]
        names = [op.name] if count == 1 else [element.name for element in elements]
        self._renamed.update(zip(names, self._run_on_copies(op.name, (op, *elements), names)))

    def _claim_memory(self, op: Op) -> None:
        assert isinstance(op.type, MemRefType)
        if op.attrs["offset"] is None or get_byte_size(op.type) <= 0:
            return
        start, extents = op.attrs["offset"], self._extents
        end = start + get_byte_size(op.type)
        first = bisect.bisect_right(extents, start, key=lambda extent: extent[1])
        last = bisect.bisect_left(extents, end, key=lambda extent: extent[0])
        for _, _, name in extents[first:last]:
            self._buffers[name].reused_by = op.name
        extents[first:last] = [(start, end, op.name)]

    def _collect_view_chains(self, names: Sequence[str]) -> list[Op]:
        views: dict[str, Op] = {}
        for name in names:
            chain = []
            while name in self._views:
                chain.append(self._views[name])
                name = chain[-1].operands[0]
            views |= {view.name: view for view in reversed(chain)}
        return list(views.values())

    def _run_on_copies(self, name: str, ops: Sequence[Op], results: Sequence[str]) -> list[str]:
        """Emit one pure instruction `name` that runs `ops`, and return the new names of `results`."""
        body = Region((), tuple(ops), tuple(results), ())
        body = replace(body, ops=(*self._collect_view_chains(body.captures), *ops))
        ops_by_name = {**{name: self._region.by_name[name] for name in body.captures}, **body.by_name}
        params = tuple(
            Op(name, "parameter", ops_by_name[name].type, layout=ops_by_name[name].layout) for name in body.captures
        )
        body = replace(body, params=params, result_types=tuple(ops_by_name[name].type for name in results))
        written_names = self._effects.get_written_values(body)
        written = tuple(index for index, p in enumerate(params) if p.name in written_names and p.name in self._buffers)
        prints = any(map(self._effects.may_print, ops))
        types = [*body.result_types, *(params[index].type for index in written), *[_PRINTED_TYPE] * prints]
        operands = tuple(self._get_contents(param.name) for param in params)
        attrs = {"written": written, "prints": prints}
        op = Op(
            name, infer_on_copies_type.kind, pack_types(list(map(_to_tensor_type, types))), operands, attrs, (body,)
        )
        self._emit_op(op)
        values = (
            [name] if len(types) == 1 else [self._emit_op(create_element_op(op, index)) for index in range(len(types))]
        )
        for index, value in zip(written, values[len(results) :]):
            self._buffers[params[index].name].contents = value
        self._printed += values[-1:] if prints else []
        return values[: len(results)]


def _uses_pointers(region: Region) -> bool:
    return any(has_trait(op, Trait.USES_POINTERS) or any(map(_uses_pointers, op.regions)) for op in region.ops)


def _is_tracked_buffer(op: Op) -> bool:
    return has_trait(op, Trait.ALLOCATES) or has_trait(op, Trait.VIEW) or op.kind == "bufferization.to_buffer"
