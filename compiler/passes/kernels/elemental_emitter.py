"""Emits the scalar code that computes one element of any instruction in a fusion."""

import functools
from collections.abc import Callable, Mapping, Sequence

from passlens.compiler.dialects.mlir.view_shapes import INDEX_TYPE
from passlens.compiler.ir import Op, Region, ScalarType
from passlens.compiler.ir.dtypes import S32, S64
from passlens.compiler.ops import Trait, has_trait
from passlens.compiler.ops.combiners import MAX_SEQUENTIAL_LENGTH
from passlens.compiler.ops.constraints import get_other_dimensions
from passlens.compiler.ops.windows import get_dilated_size
from passlens.compiler.passes.rewriting.matchers import get_identity_element, get_literal
from passlens.compiler.passes.rewriting.scalar_builder import Builder

from .index_expressions import (
    Digit,
    Index,
    Shifted,
    Variable,
    create_index,
    delinearize_index,
    divmod_index,
    linearize_index,
    sum_weighted,
)
from .indexing_maps import Reduction, map_operand_index
from .scalar_lowering import UnsupportedKernelError, emit_arith, emit_convert, get_accumulator_dtype, lower_elementwise

_ZERO_INDEX = Index()
_MAX_SERIAL_REDUCTION = 256
_MAX_ELEMENTS = 4096
"""An instruction is emitted once per index at which it is read, and nested slices can multiply those indices."""


class ElementalEmitter:
    def __init__(self, scope: Mapping[str, Op], buffers: Mapping[str, Op]) -> None:
        """Create an emitter for the instructions in `scope`. `buffers` has the flat memref of each parameter."""
        self._scope, self._buffers = scope, buffers
        self._variables: dict[str, Op] = {}
        self._emitted_count = 0

    def bind_variable(self, value: Op, size: int) -> Index:
        """Return a symbolic index for the run-time `value`, which must be in [0, `size`)."""
        self._variables[value.name] = value
        return create_index(Variable(value.name, size))

    def emit_index(self, builder: Builder, index: Index) -> Op:
        """Emit and return the value of `index`. Loop-invariant terms are added first, so that they are hoisted."""
        parts = [builder.emit_scaled(self._emit_digit(builder, digit), weight) for digit, weight in index.terms]
        parts += [builder.emit_constant(index.offset)] if index.offset or not parts else []
        return functools.reduce(builder.emit_add, sorted(parts, key=builder.get_depth))

    def _emit_digit(self, builder: Builder, digit: Digit) -> Op:
        base = digit.base
        if isinstance(base, Variable):
            value = self._variables[base.name]
        elif isinstance(base, Index):
            value = self.emit_index(builder, base)
        else:
            kind = "arith.addi" if base.sign > 0 else "arith.subi"
            value = builder.emit_op(
                kind, builder.emit_constant(base.offset), self.emit_index(builder, base.source), stem="index"
            )
        if digit.divisor > 1:
            value = builder.emit_op("arith.divsi", value, builder.emit_constant(digit.divisor), stem="index")
        if digit.is_leading:
            return value
        return builder.emit_op("arith.remsi", value, builder.emit_constant(digit.size), stem="index")

    def emit_element(self, builder: Builder, op: Op, index: Index) -> Op:
        """Emit and return the element of `op` at `index`, or reuse the one that `builder` has cached."""
        cached: Op | None = builder.lookup_cached((op.name, index))
        if cached is None:
            self._emitted_count += 1
            if self._emitted_count > _MAX_ELEMENTS:
                raise UnsupportedKernelError(f"its kernel would have over {_MAX_ELEMENTS:,} instructions")
            cached = builder.cache[op.name, index] = self._emit_op(builder, op, index)
        return cached

    def _emit_op(self, builder: Builder, op: Op, index: Index) -> Op:
        if op.kind in _EMITTERS:
            return _EMITTERS[op.kind](self, builder, op, index)
        is_data_movement = has_trait(op, Trait.MOVES) and op.kind != "bitcast" and len(op.operands) == 1
        if not (is_data_movement or op.kind == "map" or has_trait(op, Trait.ELEMENTWISE)):
            raise UnsupportedKernelError(f"there is no kernel for {op.kind}")
        values = []
        for operand in self._get_operands(op):
            source = map_operand_index(op, operand.shape, index)
            if source is None:
                raise UnsupportedKernelError(f"there is no kernel for {op.kind}")
            values.append(self.emit_element(builder, operand, source))
        if op.kind == "map":
            return inline_region(builder, op.regions[0], values)
        return values[0] if is_data_movement else lower_elementwise(builder, op, *values)

    def _get_operands(self, op: Op) -> list[Op]:
        return [self._scope[name] for name in op.operands]

    def _emit_load(self, builder: Builder, op: Op, index: Index) -> Op:
        buffer = self._buffers[op.name]
        return builder.emit_op(
            "memref.load", buffer, *[self.emit_index(builder, index)][: len(buffer.shape)], stem="load"
        )

    def emit_store(self, builder: Builder, value: Op, buffer: Op, index: Index) -> None:
        """Emit a store of `value` to the flat `buffer` at `index`."""
        builder.emit_op("memref.store", value, buffer, *[self.emit_index(builder, index)][: len(buffer.shape)])

    def _emit_iota(self, builder: Builder, op: Op, index: Index) -> Op:
        axis = op.attrs["dimension"]
        type = ScalarType(S32 if op.shape[axis] <= S32.limits[1] else S64)
        count = self.emit_index(builder, delinearize_index(index, op.shape)[axis])
        return emit_convert(builder, builder.emit_op("arith.index_cast", count, type=type, stem="iota"), op.dtype)

    def _emit_bound_check(self, builder: Builder, index: Index, predicate: str, bound: int) -> Op:
        return builder.emit_op(
            "arith.cmpi", self.emit_index(builder, index), builder.emit_constant(bound), predicate=predicate
        )

    def _emit_conditional(self, builder: Builder, conditions: Sequence[Op], *cases: Callable[[Builder], Op]) -> Op:
        """Emit the first of `cases` if all `conditions` are true, and otherwise the second."""
        if not conditions:
            return cases[0](builder)
        all_true = functools.reduce(lambda a, b: builder.emit_op("arith.andi", a, b, stem="inside"), conditions)
        return builder.emit_if(all_true, lambda inner: [cases[0](inner)], lambda inner: [cases[1](inner)])[0]

    def _emit_pad(self, builder: Builder, op: Op, index: Index) -> Op:
        (x, fill), conditions, source = self._get_operands(op), [], []
        for coordinate, size, low, high, interior in zip(
            delinearize_index(index, op.shape), x.shape, *op.attrs.values()
        ):
            extent = get_dilated_size(size, interior + 1)
            conditions += [self._emit_bound_check(builder, coordinate, "sge", low)] if low > 0 else []
            conditions += [self._emit_bound_check(builder, coordinate, "slt", low + extent)] if high > 0 else []
            if low > 0 or high > 0:
                coordinate = create_index(Shifted(coordinate, 1, -low, extent))
            elif low:
                coordinate = sum_weighted([(coordinate, 1)], -low)
            coordinate, remainder = divmod_index(coordinate, interior + 1)
            conditions += [self._emit_bound_check(builder, remainder, "eq", 0)] if interior else []
            source.append(coordinate)
        source_index = linearize_index(source, x.shape)
        cases = lambda b: self.emit_element(b, x, source_index), lambda b: self.emit_element(b, fill, _ZERO_INDEX)
        return self._emit_conditional(builder, conditions, *cases)

    def _emit_concatenate(self, builder: Builder, op: Op, index: Index) -> Op:
        axis, position = op.attrs["dimension"], delinearize_index(index, op.shape)

        def emit_operands(parts: Sequence[Op], start: int, builder: Builder) -> Op:
            if len(parts) == 1:
                (x,) = parts
                coordinate = create_index(Shifted(position[axis], 1, -start, x.shape[axis]))
                return self.emit_element(
                    builder, x, linearize_index([*position[:axis], coordinate, *position[axis + 1 :]], x.shape)
                )
            first, second = parts[: len(parts) // 2], parts[len(parts) // 2 :]
            middle = start + sum(x.shape[axis] for x in first)
            cases = functools.partial(emit_operands, first, start), functools.partial(emit_operands, second, middle)
            return self._emit_conditional(
                builder, [self._emit_bound_check(builder, position[axis], "slt", middle)], *cases
            )

        return emit_operands(self._get_operands(op), 0, builder)

    def _emit_clamped_start(self, builder: Builder, start: Op, max_start: int, index: Index = _ZERO_INDEX) -> Index:
        """Return the run-time start index `start`, clamped to [0, `max_start`] so that the slice is in bounds."""
        value = self.emit_element(builder, start, index)
        is_signed = value.dtype.kind == "int"
        value = builder.emit_op("arith.index_cast" if is_signed else "arith.index_castui", value, type=INDEX_TYPE)
        value = builder.emit_op("arith.maxsi", value, builder.emit_constant(0)) if is_signed else value
        return self.bind_variable(
            builder.emit_op("arith.minui", value, builder.emit_constant(max_start), stem="start"), max_start + 1
        )

    def _emit_dynamic_slice(self, builder: Builder, op: Op, index: Index) -> Op:
        (x, *starts), position = self._get_operands(op), delinearize_index(index, op.shape)
        source = [
            sum_weighted([(coordinate, 1), (self._emit_clamped_start(builder, start, size - slice_size), 1)])
            for coordinate, start, size, slice_size in zip(position, starts, x.shape, op.shape)
        ]
        return self.emit_element(builder, x, linearize_index(source, x.shape))

    def _emit_gather(self, builder: Builder, op: Op, index: Index) -> Op:
        (x, starts), attrs, position = self._get_operands(op), op.attrs, delinearize_index(index, op.shape)
        vector, sizes = attrs["index_vector_dim"], attrs["slice_sizes"]
        if 0 in sizes:
            raise UnsupportedKernelError("it gathers empty slices")
        batch = [position[d] for d in get_other_dimensions(len(position), attrs["window_dims"])]
        kept = get_other_dimensions(len(sizes), attrs["collapsed"], attrs["operand_batching"])
        source = {d: position[window_dim] for d, window_dim in zip(kept, attrs["window_dims"])}
        source |= {d: batch[b - (b > vector)] for d, b in zip(attrs["operand_batching"], attrs["index_batching"])}
        for component, d in enumerate(attrs["index_map"]):
            start_index = linearize_index([*batch[:vector], Index((), component), *batch[vector:]], starts.shape)
            start = self._emit_clamped_start(builder, starts, x.shape[d] - sizes[d], start_index)
            source[d] = sum_weighted([(source.get(d, _ZERO_INDEX), 1), (start, 1)])
        return self.emit_element(
            builder, x, linearize_index([source.get(d, _ZERO_INDEX) for d in range(len(sizes))], x.shape)
        )

    def _emit_dynamic_update_slice(self, builder: Builder, op: Op, index: Index) -> Op:
        (x, update, *starts), conditions, source = self._get_operands(op), [], []
        for coordinate, start, size, slice_size in zip(
            delinearize_index(index, op.shape), starts, x.shape, update.shape
        ):
            if slice_size < size:
                first = self.emit_index(builder, self._emit_clamped_start(builder, start, size - slice_size))
                distance = builder.emit_op("arith.subi", self.emit_index(builder, coordinate), first, stem="index")
                conditions.append(
                    builder.emit_op("arith.cmpi", distance, builder.emit_constant(slice_size), predicate="ult")
                )
                coordinate = self.bind_variable(distance, slice_size)
            source.append(coordinate)
        source_index = linearize_index(source, update.shape)
        cases = lambda b: self.emit_element(b, update, source_index), lambda b: self.emit_element(b, x, index)
        return self._emit_conditional(builder, conditions, *cases)

    def _emit_reduce(self, builder: Builder, op: Op, index: Index) -> Op:
        """Emit a serial reduction, in which one thread combines all elements in order."""
        reduction = Reduction(op, self._scope)
        if not reduction.kind and (reduction.length > MAX_SEQUENTIAL_LENGTH or op.dtype is not reduction.input.dtype):
            raise UnsupportedKernelError("its combiner is not one operation that may be applied in any order")
        if reduction.length > _MAX_SERIAL_REDUCTION:
            raise UnsupportedKernelError(f"each thread would repeat a reduction of {reduction.length} elements")

        def emit_step(builder: Builder, counter: Op, total: Op) -> list[Op]:
            input_index = reduction.map_input_index(index, self.bind_variable(counter, reduction.length))
            if reduction.kind:
                return [self.emit_accumulation(builder, reduction, total, input_index)]
            return [
                inline_region(builder, op.regions[0], [total, self.emit_element(builder, reduction.input, input_index)])
            ]

        if not reduction.kind:
            return builder.emit_repeat(
                reduction.length, [self.emit_element(builder, reduction.init, _ZERO_INDEX)], emit_step
            )[0]
        (total,) = builder.emit_repeat(reduction.length, [self.emit_identity(builder, reduction)], emit_step)
        return self.emit_final_value(builder, reduction, total)

    def emit_identity(self, builder: Builder, reduction: Reduction) -> Op:
        """Return the initial value of each thread's partial `reduction`. 16-bit floats accumulate in f32."""
        dtype = get_accumulator_dtype(reduction.op.dtype)
        value = _get_identity_init(reduction)
        return builder.emit_constant(
            get_identity_element(reduction.kind or "", dtype) if value is None else value, ScalarType(dtype)
        )

    def emit_accumulation(self, builder: Builder, reduction: Reduction, total: Op, index: Index) -> Op:
        """Return `total` combined with the input element of `reduction` at `index`."""
        element = emit_convert(builder, self.emit_element(builder, reduction.input, index), total.dtype)
        return emit_arith(builder, reduction.kind or "", total, element, stem="total")

    def emit_final_value(self, builder: Builder, reduction: Reduction, total: Op) -> Op:
        """Return `total` in the result type of `reduction`, combined with an init value that is not the identity."""
        total = emit_convert(builder, total, reduction.op.dtype)
        if _get_identity_init(reduction) is not None:
            return total
        return emit_arith(builder, reduction.kind or "", self.emit_element(builder, reduction.init, _ZERO_INDEX), total)


def _get_identity_init(reduction: Reduction) -> float | None:
    """Return the init value of `reduction` if it is the identity, so that every thread can start from it, or None."""
    literal = get_literal(reduction.init)
    value: float | None = literal.array.item() if literal else None
    return value if value == get_identity_element(reduction.kind or "", reduction.op.dtype) else None


def _emit_constant(builder: Builder, op: Op) -> Op:
    literal = get_literal(op)
    if literal is None or not literal.is_splat:
        raise UnsupportedKernelError("it holds a constant array")
    return builder.emit_constant(literal.array, ScalarType(op.dtype))


def inline_region(builder: Builder, region: Region, args: Sequence[Op]) -> Op:
    """Emit the scalar function `region` applied to `args`, and return its result."""
    values = {param.name: arg for param, arg in zip(region.params, args)}
    for op in region.ops:
        if region.captures or not (op.kind == "constant" or has_trait(op, Trait.ELEMENTWISE)):
            raise UnsupportedKernelError("its region is more than arithmetic on its parameters")
        operands = [values[name] for name in op.operands]
        values[op.name] = lower_elementwise(builder, op, *operands) if operands else _emit_constant(builder, op)
    return values[region.results[0]]


_EMITTERS: dict[str, Callable[[ElementalEmitter, Builder, Op, Index], Op]] = {
    "parameter": ElementalEmitter._emit_load,
    "constant": lambda emitter, builder, op, index: _emit_constant(builder, op),
    "iota": ElementalEmitter._emit_iota,
    "pad": ElementalEmitter._emit_pad,
    "concatenate": ElementalEmitter._emit_concatenate,
    "dynamic-slice": ElementalEmitter._emit_dynamic_slice,
    "dynamic-update-slice": ElementalEmitter._emit_dynamic_update_slice,
    "gather": ElementalEmitter._emit_gather,
    "reduce": ElementalEmitter._emit_reduce,
}
