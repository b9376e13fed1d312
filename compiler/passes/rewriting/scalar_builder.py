"""Builds the scalar code of kernels."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from passlens.compiler.dialects.mlir.view_shapes import INDEX_TYPE
from passlens.compiler.ir import VOID, Literal, NameUniquer, Op, Region, Results, ScalarType, Type, create_element_op
from passlens.compiler.ir.nodes import NO_ATTRS
from passlens.compiler.ir.types import pack_types, unpack_type
from passlens.compiler.ops import DEFINITIONS, Trait, get_label

NO_REGION = Region((), (), (), (), terminator="")
Body = Callable[..., Sequence[Op] | None]


class Builder:
    """Appends instructions to a region. Pure ones are deduplicated, and hoisted as far as their operands allow."""

    def __init__(self, namer: NameUniquer, outer: "Builder | None" = None) -> None:
        self.namer = namer
        self.location: str = outer.location if outer else ""
        self.ops: list[Op] = []
        self.cache: dict[Hashable, Any] = {}
        self._chain: list[Builder] = [*outer._chain, self] if outer else [self]
        self._depths: dict[str, int] = outer._depths if outer else {}

    def lookup_cached(self, key: Hashable) -> Any:
        """Return the value cached under `key` in this region or an enclosing one, or None."""
        return next((builder.cache[key] for builder in self._chain if key in builder.cache), None)

    def get_depth(self, value: Op) -> int:
        """Return the nesting depth of the region that defines `value`."""
        return self._depths.get(value.name, 0)

    def append_op(self, op: Op) -> Op:
        """Append `op` to this region, without deduplication or hoisting, and return it."""
        self.ops.append(op)
        self._depths[op.name] = len(self._chain) - 1
        return op

    def emit_op(
        self,
        kind: str,
        *operands: Op,
        type: Type | None = None,
        regions: Sequence[Region] = (),
        stem: str = "",
        **attrs: Any,
    ) -> Op:
        """Emit and return a `kind` instruction named after `stem`. `type` is inferred from `operands` by default."""
        definition, names = DEFINITIONS[kind], tuple([operand.name for operand in operands])
        is_pure = not definition.traits & Trait.EFFECTS and not regions
        owner = self._chain[max(map(self.get_depth, operands), default=0)] if is_pure else self
        key = kind, names, type, *attrs.items()
        if is_pure and key in owner.cache:
            return owner.cache[key]  # type: ignore[no-any-return]
        parts = names, definition.complete_attrs(attrs), tuple(regions), (), self.location
        prototype = Op("", kind, type or operands[0].type, *parts)
        type = type or definition.infer(prototype, *(operand.type for operand in operands))
        op = owner.append_op(Op(self.namer.generate_name(stem or get_label(prototype)), kind, type, *parts))
        if is_pure:
            owner.cache[key] = op
        return op

    def emit_constant(self, value: Any, type: ScalarType = INDEX_TYPE) -> Op:
        """Return the constant `value` of `type`, emitted once in the outermost region."""
        key = repr(value), type
        cache = self._chain[0].cache
        if key not in cache:
            cache[key] = self.emit_op("arith.constant", type=type, value=Literal(value, type.dtype))
        return cache[key]  # type: ignore[no-any-return]

    def emit_add(self, a: Op, b: Op) -> Op:
        """Return the integer sum `a + b`."""
        return self.emit_op("arith.addi", a, b, stem="index")

    def emit_scaled(self, index: Op, factor: int) -> Op:
        """Return `index * factor`."""
        return index if factor == 1 else self.emit_op("arith.muli", index, self.emit_constant(factor), stem="index")

    def emit_store(self, value: Op, buffer: Op, *indices: Op) -> None:
        """Emit a store of `value` to `buffer[indices]`."""
        self.emit_op("memref.store", value, buffer, *indices, type=VOID)

    def create_param(self, stem: str, type: Type) -> Op:
        """Return a new region parameter of `type`, named after `stem`."""
        return Op(self.namer.generate_name(stem), "parameter", type, (), NO_ATTRS)

    def unpack_results(self, op: Op) -> list[Op]:
        """Return one value for each result of `op`."""
        if not isinstance(op.type, Results):
            return [op]
        return [self.append_op(create_element_op(op, index)) for index in range(len(unpack_type(op.type)))]

    def build_region(self, params: Sequence[Op], results: Sequence[Op], terminator: str) -> Region:
        """Return the emitted instructions as a region with `params`, whose `terminator` yields `results`."""
        names, types = tuple(op.name for op in results), tuple(op.type for op in results)
        return Region(tuple(params), tuple(self.ops), names, types, terminator=terminator)

    def _build_nested(self, params: Sequence[Op], body: Body) -> Region:
        inner = Builder(self.namer, self)
        self._depths.update((param.name, len(self._chain)) for param in params)
        return inner.build_region(params, body(inner, *params) or (), "scf.yield")

    def emit_if(self, condition: Op, then: Body, otherwise: Body | None = None) -> list[Op]:
        """Emit an `scf.if` on `condition` and return its results. `then` and `otherwise` each take a builder."""
        regions = [self._build_nested((), then), self._build_nested((), otherwise) if otherwise else NO_REGION]
        return self.unpack_results(
            self.emit_op("scf.if", condition, type=regions[0].type, regions=regions, stem="chosen")
        )

    def emit_for(self, start: Op, stop: Op, state: Sequence[Op], body: Body, stem: str = "i") -> list[Op]:
        """Emit an `scf.for` and return its final state. `body(builder, induction_var, *state)` returns the next one."""
        params = [self.create_param(stem, INDEX_TYPE), *(self.create_param("total", value.type) for value in state)]
        region, type = self._build_nested(params, body), pack_types([value.type for value in state])
        bounds = start, stop, self.emit_constant(1)
        return self.unpack_results(self.emit_op("scf.for", *bounds, *state, type=type, regions=[region], stem="total"))

    def emit_repeat(self, count: int, state: Sequence[Op], body: Body, stem: str = "i") -> Sequence[Op]:
        """Emit a loop of `count` iterations like `emit_for`, or only `body` if `count` is 1. Return the final state."""
        if count == 1:
            return body(self, self.emit_constant(0), *state) or ()
        return self.emit_for(self.emit_constant(0), self.emit_constant(count), state, body, stem)
