"""Gives a multi-device module the signature of its caller, and makes its `shard_map` boundaries explicit.

No instruction is copied: the result has `passlens-shard` and `passlens-unshard` where global arrays become local ones
and back, and the device is an index in its evaluation.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from passlens.compiler.dialects.distributed.annotations import (
    REPLICATED,
    Sharding,
    get_manual_tilings,
    get_shardings,
    parse_shardy_tilings,
)
from passlens.compiler.dialects.distributed.device_axis import (
    FIRST_DEVICE,
    STACK,
    UNSTACK,
    create_shard_op,
    create_unshard_op,
    has_collective,
)
from passlens.compiler.dialects.distributed.process_grid import get_declared_grid, is_partitioned, mark_partitioned
from passlens.compiler.dialects.distributed.tiling import MAX_DEVICES, Tiling
from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import Module, Op, Region, Shape, TensorType, TupleType, Type, create_element_op
from passlens.compiler.ir.types import iter_leaves, unpack_type
from passlens.compiler.ops import Trait, has_trait

_TO_LOCAL_TARGETS = ("SPMDFullToShardShape", "xla.sdy.GlobalToLocalShape")
_TO_GLOBAL_TARGETS = ("SPMDShardToFullShape", "xla.sdy.LocalToGlobalShape")
_ANNOTATION_TARGETS = ("Sharding", "xla.sdy.FuncResultSharding", "xla.sdy.PropagationBarrier")


class _GlobalArray(NamedTuple):
    """How the caller sees an argument or a result."""

    shape: Shape
    tiling: Tiling | None
    """None if that is unknown, and `shape` has a leading device axis."""


def _iter_annotated_types(ops: Iterable[Op]) -> Iterator[tuple[Sharding | None, Type | None]]:
    """Yield the sharding and type of each array that `ops` produce, then (None, None) indefinitely."""
    for op in ops:
        yield from zip(get_shardings(op), iter_leaves(op.type))
    yield from itertools.repeat((None, None))


def _get_result_ops(body: Region) -> list[Op]:
    return [body.by_name[name] for name in body.results]


def _with_leaf_shapes(type: Type, shapes: Iterator[Shape]) -> Type:
    if isinstance(type, TupleType):
        return TupleType(tuple(_with_leaf_shapes(element, shapes) for element in type.elements))
    shape = next(shapes)
    return type.with_shape(shape) if isinstance(type, TensorType) else type


def _remove_shardings(combiner: Region) -> Region:
    """Return `combiner` without the annotations that would make it differ from itself before Shardy."""
    if not any(key == "sharding" for op in combiner.by_name.values() for key, _ in op.extra):
        return combiner
    params, ops = (
        tuple(replace(op, extra=tuple(x for x in op.extra if x[0] != "sharding")) for op in part)
        for part in (combiner.params, combiner.ops)
    )
    return replace(combiner, params=params, ops=ops)


class _Builder:
    """Accumulates the instructions of a region. New ones are named after `owner`, the one that they derive from."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.owner = ""
        self._name_counts = Counter[str]()

    def create_name(self, role: str) -> str:
        """The name depends on no other instruction, since equal names in two snapshots are taken as counterparts."""
        self._name_counts[prefix := f"{self.owner}#{role}"] += 1
        return f"{prefix}{self._name_counts[prefix]}"

    def add_op(self, op: Op) -> Op:
        self.ops.append(op)
        return op

    def unpack_leaves(self, op: Op) -> list[Op]:
        if not isinstance(op.type, TupleType):
            return [op]
        elements = (create_element_op(op, index, self.create_name("element")) for index in range(len(op.type.elements)))
        return [leaf for element in elements for leaf in self.unpack_leaves(self.add_op(element))]

    def pack_leaves(self, type: Type, parts: Iterator[Op]) -> Op:
        if not isinstance(type, TupleType):
            return next(parts)
        elements = [self.pack_leaves(element, parts) for element in type.elements]
        names, types = tuple(x.name for x in elements), tuple(x.type for x in elements)
        return self.add_op(Op(self.create_name("tuple"), "tuple", TupleType(types), names))

    def add_copy(self, op: Op, source: Op, name: str) -> Op:
        """Add the instruction `name`, which has the value of `source`, and the type and layout of `op`."""
        if source.type != op.type:
            raise ValueError(f"its sharding gives {source.type}, not {op.type}")
        return self.add_op(Op(name, "copy", op.type, (source.name,), location=op.location, layout=op.layout))

    def convert_to_local(self, x: Op, tiling: Tiling | None) -> Op:
        if not isinstance(x.type, TensorType) or (tiling and tiling.is_replicated):
            return x
        if tiling is None:
            return self.add_op(Op(self.create_name("local"), UNSTACK, x.type.with_shape(x.shape[1:]), (x.name,)))
        return self.add_op(create_shard_op(self.create_name("local"), x, tiling))

    def convert_to_global(self, x: Op, array: _GlobalArray) -> Op:
        if not isinstance(x.type, TensorType) or (array.tiling and array.tiling.is_replicated):
            return x
        if array.tiling is None:
            return self.add_op(Op(self.create_name("global"), STACK, x.type.with_shape(array.shape), (x.name,)))
        if array.tiling.get_block_shape(array.shape) != x.shape:
            raise ValueError(f"{x.type} is not a block of {list(array.shape)}")
        return self.add_op(create_unshard_op(self.create_name("global"), x, array.tiling, array.shape))

    def read_first_device(self, x: Op) -> Op:
        is_array = isinstance(x.type, TensorType)
        return self.add_op(Op(self.create_name("output"), FIRST_DEVICE, x.type, (x.name,))) if is_array else x


class SpmdNormalizer:
    """Normalizes the snapshots of one compilation, in order.

    After partitioning, the result still takes and returns global arrays where their shardings are known. Any other
    array gets a leading device axis.
    """

    def __init__(self) -> None:
        self.has_new_signature = False
        """Whether the latest snapshot's inputs or outputs cannot be compared with those of the one before."""
        self._global_body: Region | None = None
        self._is_partitioned = False
        self._signature: object = None
        self._rewritten: dict[Region, Region] = {}
        self._with_boundary: set[Region] = set()
        self._with_collective: dict[Region, bool] = {}

    def normalize_module(self, module: Module) -> Module:
        """Return an equivalent of `module` that takes and returns global arrays: the same object if it is one."""
        grid, self.has_new_signature = get_declared_grid(module), False
        if grid == (1, 1) or module.entry is None or is_partitioned(module):
            return module
        self._module, self._device_count, self._builder = module, math.prod(grid), _Builder()
        if not 0 < self._device_count <= MAX_DEVICES:
            raise CannotExecute(f"Passlens handles 1 to {MAX_DEVICES:,} devices, not {self._device_count:,}")
        try:
            module = self._convert_module(module.entry, grid[0] > 1)
        except (ValueError, LookupError) as error:
            raise CannotExecute(f"Passlens does not know how {self._builder.owner} is sharded: {error}") from None
        body = module.entries[0].body
        signature = [param.type for param in body.params], [*iter_leaves(body.type)]
        self.has_new_signature = self._is_partitioned and self._signature not in (None, signature)
        self._signature = signature
        return module

    def _convert_module(self, entry: str, has_replicas: bool) -> Module:
        module = self._module
        original, bodies = module.functions[entry].body, {x.name: x.body for x in module.functions.values()}
        rewritten = {name: self._rewrite_region(body) for name, body in bodies.items()}
        has_boundary = not self._with_boundary.isdisjoint(module.regions)
        communicates = has_replicas or any(has_collective(op, module, self._with_collective) for op in original.ops)
        self._is_partitioned |= entry.endswith("_spmd") or (communicates and not has_boundary)
        if self._is_partitioned:
            rewritten[entry], module = self._wrap_entry(rewritten[entry], has_replicas), mark_partitioned(module)
        else:
            self._global_body = original
            rewritten[entry] = self._select_outputs(rewritten[entry]) if has_boundary else rewritten[entry]
        if rewritten == bodies:
            return module
        functions = module.functions.items()
        changed = {name: replace(x, body=rewritten[name]) for name, x in functions if rewritten[name] is not x.body}
        return replace(module, functions={**module.functions, **changed})

    def _rewrite_region(self, region: Region) -> Region:
        """Return `region` with explicit `shard_map` boundaries, and with copies for sharding annotations."""
        if region not in self._rewritten:
            builder, outer = _Builder(), self._builder
            self._builder = builder
            for op in region.ops:
                builder.owner = op.name
                self._rewrite_op(op, region)
            self._builder, ops = outer, tuple(builder.ops)
            self._rewritten[region] = region if ops == region.ops else replace(region, ops=ops)
        return self._rewritten[region]

    def _rewrite_op(self, op: Op, region: Region) -> None:
        builder, target = self._builder, op.attrs["target"] if op.kind == "custom-call" else None
        if op.regions and (regions := tuple(map(self._rewrite_region, op.regions))) != op.regions:
            op = op.with_regions(regions)
        is_nested = op.kind == "sdy.manual_computation" or any(
            has_trait(op, x) for x in (Trait.CONTROL_FLOW, Trait.INLINE)
        )
        if not is_nested and (regions := tuple(map(_remove_shardings, op.regions))) != op.regions:
            op = op.with_regions(regions)
        is_boundary = target in _TO_LOCAL_TARGETS + _TO_GLOBAL_TARGETS
        if is_boundary or op.kind == "sdy.manual_computation" or has_trait(op, Trait.DEVICE_AXIS):
            self._with_boundary.add(region)
        if is_boundary:
            self._rewrite_boundary(op, [region.by_name[name] for name in op.operands])
        elif op.kind == "sdy.manual_computation":
            self._inline_manual_computation(op)
        elif target in _ANNOTATION_TARGETS and len(op.operands) == 1:
            builder.add_op(Op(op.name, "copy", op.type, op.operands, location=op.location, layout=op.layout))
        else:
            builder.add_op(op)

    def _rewrite_boundary(self, op: Op, operands: Sequence[Op]) -> None:
        builder, is_to_local = self._builder, op.attrs["target"] in _TO_LOCAL_TARGETS
        tilings, parts = get_manual_tilings(self._module, op), []
        outside = _iter_annotated_types(operands if is_to_local else [op])
        arrays = [leaf for operand in operands for leaf in builder.unpack_leaves(operand)]
        for index, (x, type) in enumerate(zip(arrays, iter_leaves(op.type), strict=True)):
            sharding = next(outside)[0]
            if not isinstance(type, TensorType):
                parts.append(x)
                continue
            shape, block = (x.shape, type.shape) if is_to_local else (type.shape, x.shape)
            if tilings:
                tiling = tilings[index]
            else:
                sharding = sharding if sharding and shape != block else REPLICATED
                tiling = sharding.get_tiling(len(shape), self._device_count).coarsen_to(shape, block)
            array = _GlobalArray(shape, tiling)
            parts.append(builder.convert_to_local(x, tiling) if is_to_local else builder.convert_to_global(x, array))
        builder.add_copy(op, builder.pack_leaves(op.type, iter(parts)), op.name)

    def _inline_manual_computation(self, op: Op) -> None:
        builder, body, (inputs, outputs, manual) = self._builder, op.regions[0], op.attrs.values()
        input_tilings, output_tilings = (parse_shardy_tilings(self._module, text, manual) for text in (inputs, outputs))
        for name, param, tiling in zip(op.operands, body.params, input_tilings, strict=True):
            type = _with_leaf_shapes(param.type, iter([tiling.get_global_shape(getattr(param.type, "shape", ()))]))
            builder.add_copy(param, builder.convert_to_local(Op(name, "parameter", type), tiling), param.name)
        builder.ops += body.ops
        results = [
            builder.convert_to_global(x, _GlobalArray(getattr(type, "shape", ()), tiling))
            for x, type, tiling in zip(_get_result_ops(body), unpack_type(op.type), output_tilings, strict=True)
        ]
        builder.add_copy(op, builder.pack_leaves(op.type, iter(results)), op.name)

    def _infer_global_arrays(
        self, op: Op, previous: Iterator[tuple[Sharding | None, Type | None]], has_replicas: bool
    ) -> list[_GlobalArray]:
        """Return the caller's view of each array of `op`. `previous` yields those of the unpartitioned entry."""
        arrays = []
        for own, type, (earlier, global_type) in zip(get_shardings(op), iter_leaves(op.type), previous):
            block, shape = getattr(type, "shape", ()), getattr(global_type, "shape", None)
            array = _GlobalArray((self._device_count, *block), None)
            if not has_replicas and (own or earlier or shape == block):
                tiling = (earlier or own or REPLICATED).get_tiling(len(block), self._device_count)
                if shape is None or (len(shape) == len(block) and tiling.get_block_shape(shape) == block):
                    array = _GlobalArray(tiling.get_global_shape(block) if shape is None else shape, tiling)
            arrays.append(array)
        return arrays

    def _wrap_entry(self, body: Region, has_replicas: bool) -> Region:
        """Return `body`, which each device runs on local blocks, with global parameters and results."""
        builder, before, params, names = self._builder, self._global_body, [], {}
        previous = _iter_annotated_types(before.params if before else ())
        for param in body.params:
            builder.owner = param.name
            arrays = self._infer_global_arrays(param, previous, has_replicas)
            params.append(Op(param.name, "parameter", _with_leaf_shapes(param.type, (x.shape for x in arrays))))
            leaves = zip(builder.unpack_leaves(params[-1]), arrays)
            local = builder.pack_leaves(param.type, iter([builder.convert_to_local(x, y.tiling) for x, y in leaves]))
            names[param.name] = builder.add_copy(param, local, f"{param.name}#block").name
        builder.ops += [op if names.keys().isdisjoint(op.inputs) else op.substitute_inputs(names) for op in body.ops]
        previous, results = _iter_annotated_types(_get_result_ops(before) if before else ()), []
        for result in _get_result_ops(body):
            builder.owner, arrays = result.name, self._infer_global_arrays(result, previous, has_replicas)
            leaves = zip(builder.unpack_leaves(replace(result, name=names.get(result.name, result.name))), arrays)
            parts = [builder.convert_to_global(x, array) for x, array in leaves]
            results.append(builder.pack_leaves(result.type, iter(parts)))
        result_names, types = tuple(x.name for x in results), tuple(x.type for x in results)
        return self._select_outputs(Region(tuple(params), tuple(builder.ops), result_names, types, body.name))

    def _select_outputs(self, body: Region) -> Region:
        """Return `body` with each output as the first device has it."""
        builder, names = _Builder(), []
        builder.ops += body.ops
        for result in _get_result_ops(body):
            builder.owner = result.name
            parts = [builder.read_first_device(x) for x in builder.unpack_leaves(result)]
            names.append(builder.pack_leaves(result.type, iter(parts)).name)
        return replace(body, ops=tuple(builder.ops), results=tuple(names))
