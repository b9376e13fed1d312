"""Binds each instruction to a lazy array, which pulls requested elements backward through its indexing maps."""

import math
import zlib
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import Op, Region, Shape, TensorType, TupleType, Type
from passlens.compiler.ir.types import get_static_arrays, iter_leaves
from passlens.compiler.limits import NESTING
from passlens.compiler.ops import DEFINITIONS, Trait, has_trait
from passlens.compiler.ops.eval_context import Array, EvalContext, EvaluatorProtocol, Value
from passlens.compiler.ops.indexing import (
    DimensionMap,
    ElementIndex,
    Terms,
    apply_indexing_map,
    choose_elements,
    map_dimensions,
    map_elementwise,
    read_per_device,
)
from passlens.compiler.ops.op_queries import get_indexing_maps
from passlens.compiler.ops.uninterpreted import is_observable, is_uninterpreted
from passlens.compiler.runtime.interpreter.evaluator import Evaluator, get_unsupported_reason

from .blocks import Block, count_block_elements
from .lazy_arrays import Budget, HashedArray, LazyArray, LazyValue, StoredArray, flatten_lazy_value, read_whole_array
from .stand_ins import TABLE_SIZE, create_stand_ins, read_samples
from .term_selection import TermSelection, select_block_terms, select_terms

READ_COST = 2000
"""The time that one request to one instruction takes, in elements."""
_MAX_COUNTING_TERMS, _MAX_TABLE_COUNT = 1024, 16
_SMALL_SIZE, _MAX_BLOCK_SIZE = 1 << 16, 1 << 21
_FORWARDING_TRAITS = Trait.PACKS | Trait.UNPACKS | Trait.IDENTITY | Trait.FORWARDS


@dataclass
class Sampling:
    """The state that all evaluators of one set of samples share."""

    budget: Budget
    branches: list[Array] = field(default_factory=list)
    """The selectors that element rules noted."""
    blocks: Mapping[Shape, Shape] = field(default_factory=dict)
    """For the sizes of each reduction that the partitioner split, those of one device's part."""
    plans: dict[Op, "InstructionPlan"] = field(default_factory=dict)
    """Shared by all samples of one region."""
    tables: dict[object, Any] = field(default_factory=dict)
    """What element rules computed from whole operands. Shared by all samples on the same boundary values."""


def _map_type(type: Type, create: Callable[[TensorType], Any]) -> Any:
    """Return a value with the structure of `type`, which has the result of `create` for each array."""
    if isinstance(type, TupleType):
        return tuple(_map_type(element, create) for element in type.elements)
    return create(type) if isinstance(type, TensorType) else ()


def _map_value(value: Value, transform: Callable[[Any], Any]) -> Value:
    return tuple(_map_value(x, transform) for x in value) if isinstance(value, tuple) else transform(value)


def _resize_type(type: Type, shapes: Iterator[Shape]) -> Type:
    """Return `type` with the next of `shapes` for each array, while there are any."""
    if isinstance(type, TupleType):
        return TupleType(tuple(_resize_type(element, shapes) for element in type.elements))
    return type.with_shape(next(shapes, type.shape)) if isinstance(type, TensorType) else type


class InstructionPlan:
    """What all executions of the instruction `op`, whose operands are among `producers`, have in common."""

    def __init__(self, op: Op, producers: Mapping[str, Op]) -> None:
        if reason := get_unsupported_reason(op):
            raise CannotExecute(reason)
        self.op, self.definition = op, DEFINITIONS[op.kind]
        self.operands: Sequence[Op] = [producers[name] for name in op.operands]
        self.types = [type for type in iter_leaves(op.type) if isinstance(type, TensorType)]
        self.is_opaque = is_uninterpreted(op) or has_trait(op, Trait.RANDOM)

    @cached_property
    def maps(self) -> Any:
        return get_indexing_maps(self.op, self.operands)

    @cached_property
    def is_elementwise(self) -> bool:
        return self.maps is not None and self.maps == map_elementwise(self.op, self.operands)

    @cached_property
    def result_maps(self) -> list[DimensionMap]:
        used = {x.dimension for map in self.maps for x in map if x}
        first = map_dimensions(d if d in used else None for d in range(self.types[0].rank))
        return [first, *self.maps[len(self.operands) :]]

    @cached_property
    def block_size(self) -> int:
        """How many elements are computed for one that is requested, without an element rule."""
        if self.maps is None:
            return sum(math.prod(type.shape) for x in (self.op, *self.operands) for type in get_static_arrays(x.type))
        shapes = [*(x.shape for x in self.operands), *(type.shape for type in self.types)]
        return count_block_elements([*self.maps[: len(self.operands)], *self.result_maps], shapes)


class _Instruction:
    """One execution of an instruction."""

    def __init__(
        self,
        owner: "ElementEvaluator",
        plan: InstructionPlan,
        scope: Mapping[str, LazyValue],
        producers: Mapping[str, Op],
    ) -> None:
        self.owner, self.plan, self.scope, self.producers = owner, plan, scope, producers
        self.op, self.definition, self.operands, self.types = plan.op, plan.definition, plan.operands, plan.types
        self.inputs: list[Any] = [scope[name] for name in plan.op.operands]
        self._whole_values: dict[int | None, list[Array]] = {}
        self.is_repeatable = owner.runs_once and not owner.evaluator.hook and owner.evaluator.is_float64
        """Whether its operands have the same values for other samples."""

    def evaluate_rule(
        self, operands: Sequence[Value], shapes: Sequence[Shape] = (), attrs: Mapping[str, Any] | None = None
    ) -> list[Array]:
        """Return the arrays that the ordinary rule gives for `operands`, with results of `shapes` and other `attrs`."""
        op, owner = self.op, self.owner
        names = tuple(f"#{position}" for position in range(len(operands)))
        values = dict(zip(names, operands))
        for name in op.inputs[len(op.operands) :]:
            values[name] = owner.read_whole_value(self.scope[name])
        producers = ChainMap(dict(zip(names, self.operands)), self.producers)  # type: ignore[arg-type]
        type, attrs = _resize_type(op.type, iter(shapes)), {**op.attrs, **attrs} if attrs else op.attrs
        resized = Op(op.name, op.kind, type, names, attrs, op.regions, op.extra, op.location, op.layout)
        return [*flatten_lazy_value(owner.evaluator.evaluate_op(resized, values, producers))]

    def evaluate_whole(self, device: Array | None = None) -> list[Array]:
        key = None if device is None else int(device)
        if key not in self._whole_values:
            self.owner.sampling.budget.charge_cost(sum(type.size for type in self.types))
            operands = [self.owner.read_whole_value(x, device) for x in self.inputs]
            self._whole_values[key] = self.evaluate_rule(operands)
        return self._whole_values[key]

    def read_operand_samples(self) -> tuple[Value, ...]:
        return _map_value(tuple(self.inputs), partial(read_samples, budget=self.owner.sampling.budget))  # type: ignore[no-any-return]

    @cached_property
    def stand_ins(self) -> list[LazyArray]:
        return create_stand_ins(self.op, self.types, flatten_lazy_value(self.read_operand_samples()))

    def read_block(self, part: int, index: ElementIndex) -> Array:
        """Return the elements of result `part` at `index`, which is on one device."""
        if self.plan.maps is None:
            result = self.evaluate_whole(index.device)[part]
            return result[index.coordinates] if result.size else np.zeros((), result.dtype)  # scratch space
        budget, result_maps = self.owner.sampling.budget, self.plan.result_maps
        coordinates = {x.dimension: c for x, c in zip(result_maps[part], index.coordinates) if x}
        block = Block([*self.plan.maps, result_maps[0]], coordinates)
        shapes = [block.get_shape(map, type.shape) for map, type in zip(result_maps, self.types)]
        budget.charge_cost(sum(map(math.prod, shapes)))
        operands = [block.read_block(x, map, budget, index.device) for x, map in zip(self.inputs, self.plan.maps)]
        return block.select_elements(self.evaluate_rule(operands, shapes)[part], result_maps[part], index)


class _Request:
    """The `ElementContext` of one request for elements."""

    def __init__(self, instruction: _Instruction, part: int, index: ElementIndex) -> None:
        self._instruction, self._owner, self.part, self.index = instruction, instruction.owner, part, index
        self.op, self.operands = instruction.op, instruction.operands
        self.evaluator: EvaluatorProtocol = instruction.owner.evaluator

    def read_operand(self, position: int, index: ElementIndex) -> Array:
        self._owner.sampling.budget.charge_cost(math.prod(index.shape))
        return self._instruction.inputs[position].read_elements(index)

    def read_result(self, index: ElementIndex) -> Array:
        return _Result(self._instruction, self.part).read_elements(index)

    def select_terms(self, sizes: Sequence[int], index: ElementIndex | None = None) -> Terms:
        owner, index = self._owner, index or self.index
        selection, block = owner.selection, tuple(sizes)
        if has_trait(self.op, Trait.COLLECTIVE):
            selection = "all" if selection == "blocks" else selection
        else:
            owner.reduction_sizes.add(block)
            block = owner.sampling.blocks.get(block, block) if selection == "blocks" else block
        if owner.substitute and math.prod(sizes) <= _MAX_COUNTING_TERMS and self._instruction.types[0].dtype.is_integer:
            selection = "all"  # a side may rely on how shared counts and their prefix sums are related
        if block == tuple(sizes):
            terms = select_terms(sizes, selection, len(index.shape), owner.sampling.budget)
        else:
            terms = select_block_terms(sizes, block, len(index.shape))
        if terms.size < math.prod(sizes):
            owner.shortened_reductions.add(tuple(size for size in sizes if size > 1))
        # An operand's coordinates may combine the terms with any of the samples.
        owner.sampling.budget.charge_cost(terms.size * max((x.size for x in index.arrays), default=1) // 2)
        return terms

    def evaluate_batch(self, arrays: Sequence[Array], shape: Shape, **attrs: Any) -> Sequence[Array]:
        self._owner.sampling.budget.charge_cost(math.prod(shape))
        return self._instruction.evaluate_rule(arrays, [shape] * len(self._instruction.types), attrs)

    def get_table[T](self, compute: Callable[[], T]) -> T:
        owner, device = self._owner, self.index.device
        tables, key = owner.sampling.tables, (self.op, owner.selection, None if device is None else int(device))
        if not self._instruction.is_repeatable or owner.evaluator.listeners:
            return compute()
        if key in tables:
            return tables[key]  # type: ignore[no-any-return]
        table = compute()
        # A shortened reduction must be recorded for each set of samples, unless both sides share it.
        if (owner.substitute or not owner.shortened_reductions) and len(tables) < _MAX_TABLE_COUNT:
            tables[key] = table
        return table

    def note_branch(self, selector: Array) -> None:
        self._owner.sampling.branches.append(selector)


def _move_elements(request: _Request, instruction: _Instruction) -> Array:
    pairs = enumerate(zip(instruction.plan.maps, request.operands))
    sources = [(i, *apply_indexing_map(map, request.index, request.op.shape, x.shape)) for i, (map, x) in pairs]
    if len(sources) == 1:
        return request.read_operand(0, sources[0][1])
    return choose_elements(request, sources)


def _evaluate_elementwise(request: _Request, instruction: _Instruction) -> Array:
    index, scalar = request.index, request.index.with_coordinates(())
    arrays = [request.read_operand(i, index if x.shape else scalar) for i, x in enumerate(request.operands)]
    shapes = {x.shape for x in arrays}
    arrays = list(np.broadcast_arrays(*arrays)) if len(shapes) > 1 else arrays
    result = request.evaluate_batch(arrays, arrays[0].shape if arrays else ())[request.part]
    if instruction.definition.has_trait(Trait.COMPARES) and arrays[0].dtype.kind in "iu":
        request.note_branch(result)
    return result


class _Result:
    """One array that an instruction computes."""

    def __init__(self, instruction: _Instruction, part: int) -> None:
        self._instruction, self._part, self.type = instruction, part, instruction.types[part]
        self._cache: dict[object, Array] = {}

    def read_elements(self, index: ElementIndex) -> Array:
        instruction = self._instruction
        instruction.owner.sampling.budget.charge_cost(READ_COST)
        if instruction.definition.has_trait(Trait.MOVES):
            return np.asarray(self._compute_elements(index))
        shape = index.shape
        if 1 in shape:
            # Requests that differ only in unused axes share their result.
            axes = [axis for axis, size in enumerate(shape) if size != 1]

            def drop_axes(x: Array) -> Array:
                sizes = (1,) * (len(shape) - x.ndim) + x.shape
                return x.reshape([sizes[axis] for axis in axes] if x.size != 1 else ())

            elements = self._read_cached(index.transform_arrays(drop_axes))
            sizes = dict(zip(reversed(axes), reversed(elements.shape)))
            return elements.reshape([sizes.get(axis, 1) for axis in range(len(shape))])
        return self._read_cached(index)

    def _read_cached(self, index: ElementIndex) -> Array:
        if index.key not in self._cache:
            self._cache[index.key] = np.asarray(self._compute_elements(index))
        return self._cache[index.key]

    def _compute_elements(self, index: ElementIndex) -> Array:
        instruction, part = self._instruction, self._part
        definition, maps, request = instruction.definition, instruction.plan.maps, _Request(instruction, part, index)
        is_scratch = part > 0 and definition.has_trait(Trait.LIBRARY) and self.type.dtype.name in ("s8", "u8")
        is_scratch = is_scratch and part == len(instruction.types) - 1
        if is_scratch or (maps is not None and part > len(maps) - len(instruction.inputs)):
            return np.zeros((), self.type.dtype.compute_dtype)
        if definition.evaluate_elements and (elements := definition.evaluate_elements(request)) is not None:
            return elements
        if maps is not None and definition.has_trait(Trait.MOVES):
            return _move_elements(request, instruction)
        if instruction.plan.is_elementwise:
            return _evaluate_elementwise(request, instruction)
        substitute = instruction.owner.substitute
        if substitute and instruction.plan.block_size > _SMALL_SIZE:
            return substitute(self.type, zlib.crc32(f"{instruction.op.name} {part}".encode())).read_elements(index)
        if instruction.plan.block_size > _MAX_BLOCK_SIZE and instruction.owner.selection != "all":
            # The marker is unique, so that a difference between the sides is not taken as certain.
            instruction.owner.shortened_reductions.add((id(instruction),))
            return instruction.stand_ins[part].read_elements(index)
        if definition.has_trait(Trait.CONSTANT):  # such as a table of offsets, which each device reads
            return instruction.read_block(part, index.with_device(None))
        return read_per_device(index, partial(instruction.read_block, part))


@dataclass
class _ForwardingContext(EvalContext):
    """Lets a rule that only passes values on take lazy values."""

    owner: "ElementEvaluator"

    def run_region(self, region: int, *args: Value) -> Value:
        return self.owner.bind_region(self.op.regions[region], args, self)

    def to_python(self, array: Array) -> Any:
        return self.owner.read_whole_value(array).tolist()

    def create_zeros(self, shape: Sequence[int] | int, dtype: Any) -> Array:
        assert not isinstance(shape, int)
        zeros = np.broadcast_to(np.zeros((), self.get_compute_dtype(dtype)), shape)
        return StoredArray(TensorType(dtype, tuple(shape)), zeros)


class ElementEvaluator:
    """Evaluates requested elements with the rules, the hook and the listeners of `evaluator`, which is on the CPU."""

    def __init__(
        self,
        evaluator: Evaluator,
        sampling: Sampling,
        selection: TermSelection = "all",
        substitute: Callable[[TensorType, int], LazyArray] | None = None,
    ) -> None:
        """`substitute` gives an array, by type and seed, in place of a result that needs large blocks."""
        self.evaluator, self.sampling, self.selection, self.substitute = evaluator, sampling, selection, substitute
        self.reduction_sizes: set[Shape] = set()
        """The sizes of all reductions so far, other than those over devices."""
        evaluator.lock_step = None  # the device is part of the index
        self.shortened_reductions: set[Shape] = set()
        """The sizes of the reductions of which `selection` left out terms."""
        self._depth = 0

    @property
    def runs_once(self) -> bool:
        """Whether the instructions being bound are outside all calls and loops."""
        return self._depth == 1

    def read_whole_value(self, value: LazyValue, device: Array | None = None) -> Value:
        """Return `value` with all of its elements allocated, on the one `device`."""
        return _map_value(value, lambda x: read_whole_array(x, self.sampling.budget, device))

    def bind_region(self, region: Region, arguments: Sequence[LazyValue], ctx: EvalContext | None = None) -> Value:
        """Return the lazy result of `region` on `arguments`. Only side effects and control flow are evaluated now."""
        scope = {param.name: argument for param, argument in zip(region.params, arguments)}
        producers: Mapping[str, Op] = region.by_name
        if region.captures and ctx:
            scope |= {name: ctx.values[name] for name in region.captures}
            producers = ChainMap(region.by_name, ctx.producers)  # type: ignore[arg-type]
        if self._depth > NESTING.value:
            raise CannotExecute(NESTING.format_limit_error("the chain of calls"))
        self.sampling.budget.charge_cost(READ_COST // 8 * len(region.ops))
        self._depth += 1
        try:
            for op in region.ops:
                scope[op.name] = self._bind_op(op, scope, producers)
        finally:
            self._depth -= 1
        results = tuple(scope[name] for name in region.results)
        return results[0] if len(results) == 1 else results

    def _bind_op(self, op: Op, scope: Mapping[str, LazyValue], producers: Mapping[str, Op]) -> LazyValue:
        if op not in (plans := self.sampling.plans):
            plans[op] = InstructionPlan(op, producers)
        instruction = _Instruction(self, plans[op], scope, producers)
        definition, parts = instruction.definition, iter(range(len(instruction.types)))
        ctx = _ForwardingContext(op, op.attrs, np, self.evaluator, scope, producers, self)
        if definition.has_trait(Trait.INLINE):
            body = op.regions[0] if op.regions else self.evaluator.module.functions[op.attrs["callee"]].body
            return self.bind_region(body, instruction.inputs, ctx)  # type: ignore[no-any-return]
        is_small_loop = definition.loop is not None and instruction.plan.block_size <= _SMALL_SIZE
        if definition.traits & _FORWARDING_TRAITS and definition.evaluate and not is_small_loop:
            return definition.evaluate(ctx, *instruction.inputs)  # type: ignore[no-any-return]
        if instruction.plan.is_opaque:
            return self._bind_opaque_op(instruction)
        if is_small_loop and any(is_observable(inner) for inner in self.evaluator.module.iter_ops()):
            instruction.evaluate_whole()
        return _map_type(op.type, lambda _: _Result(instruction, next(parts)))  # type: ignore[no-any-return]

    def _bind_opaque_op(self, instruction: _Instruction) -> LazyValue:
        """Each result is a hash into a table, which the instruction computes from samples of its operands."""
        operands = instruction.read_operand_samples()
        tables = iter(instruction.evaluate_rule(operands, [(TABLE_SIZE,)] * len(instruction.types)))
        return _map_type(instruction.op.type, lambda type: HashedArray(type, next(tables)))  # type: ignore[no-any-return]
