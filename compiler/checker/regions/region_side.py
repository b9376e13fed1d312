"""Converts a part of an expression graph back to IR."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from passlens.compiler.ir import Function, Module, Op, Region
from passlens.compiler.ir.types import is_shaped

from .expression_graph import Expression, ExpressionGraph


class RegionSide:
    """One snapshot's part of a region. Its IR is built on first use, since most regions are known by their digest."""

    def __init__(
        self,
        graph: ExpressionGraph,
        boundary: Sequence[Expression],
        expressions: Sequence[Expression],
        roots: Sequence[Expression],
        equivalents: Mapping[Expression, Expression] | None = None,
        earlier: ExpressionGraph | None = None,
    ) -> None:
        """`equivalents` resolves the inputs that are not among `expressions` to those of the `earlier` graph."""
        self.graph, self.boundary, self.expressions, self.roots = graph, boundary, expressions, roots
        self._equivalents, self._earlier = equivalents or {}, earlier or graph

    def select_part(self, boundary: Sequence[Expression], expressions: Sequence[Expression]) -> "RegionSide":
        """Return the side that computes the same roots with only `expressions`, from `boundary`."""
        return self.replace_parts(boundary, expressions, self.roots)

    def replace_parts(
        self,
        boundary: Sequence[Expression],
        expressions: Sequence[Expression],
        roots: Sequence[Expression],
        equivalents: Mapping[Expression, Expression] | None = None,
    ) -> "RegionSide":
        """Return a side of the same graphs with other parts. By default, it resolves inputs as this one does."""
        equivalents = self._equivalents if equivalents is None else equivalents
        return RegionSide(self.graph, boundary, expressions, roots, equivalents, self._earlier)

    def get_owner(self, expression: Expression) -> ExpressionGraph:
        """Return the graph that `expression` belongs to."""
        return self.graph if self.graph.contains_expression(expression) else self._earlier

    def get_inputs(self, expression: Expression) -> list[Expression]:
        """Return the members of `boundary` and `expressions` that `expression` reads."""
        return [self._equivalents.get(source, source) for source in expression.inputs]

    @cached_property
    def names(self) -> dict[Expression, str]:
        """Each value's name in `module`: its instruction's, unless that is taken."""
        regions = [region for x in self.expressions for region in x.op.regions]
        for region in regions:
            regions += [nested for op in region.ops for nested in op.regions]
        taken = {name for region in regions for name in region.by_name}
        names: dict[Expression, str] = {}
        for index, expression in enumerate([*reversed(self.expressions), *self.boundary]):
            name = expression.op.name
            while name in taken:
                name = f"{name}.{index}"
            taken.add(name)
            names[expression] = name
        return names

    def _convert_expression(self, expression: Expression, ops: dict[str, Op]) -> Op:
        """Return the instruction for `expression`. Adds to `ops` what gives its operands their type and layout."""
        op, operands = expression.op, []
        for position, (original, source) in enumerate(zip(expression.inputs, self.get_inputs(expression))):
            operand = ops[self.names[source]]
            if is_shaped(operand.type) and operand.dtype is not original.op.dtype:
                operand = Op(f"{operand.name}.{len(ops)}.convert", "convert", original.op.type, (operand.name,))
                ops[operand.name] = operand
            if expression.operand_layouts and operand.layout != (layout := expression.operand_layouts[position]):
                operand = Op(f"{operand.name}.{len(ops)}.copy", "copy", operand.type, (operand.name,), layout=layout)  # type: ignore[arg-type]
                ops[operand.name] = operand
            operands.append(operand.name)
        count = len(op.operands)
        captures = dict(zip(op.inputs[count:], operands[count:]))
        regions = tuple(region.substitute_captures(captures) for region in op.regions)
        name = self.names[expression]
        return Op(name, op.kind, op.type, tuple(operands[:count]), op.attrs, regions, op.extra, op.location, op.layout)

    @cached_property
    def module(self) -> Module:
        """The entry takes the boundary values and returns the roots."""
        ops = {self.names[x]: Op(self.names[x], "parameter", x.op.type) for x in self.boundary}
        functions: dict[str, Function] = {}
        for expression in self.expressions:
            op = self._convert_expression(expression, ops)
            ops[op.name] = op
            if op.regions or op.callees:
                functions |= {
                    callee.name: callee for callee in self.get_owner(expression).module.find_called_functions(op)
                }
        params, body = (
            tuple(ops.values())[part] for part in (slice(len(self.boundary)), slice(len(self.boundary), None))
        )
        results = tuple(self.names[root] for root in self.roots)
        entry = Function("region", Region(params, body, results, tuple(ops[name].type for name in results)))
        while entry.name in functions:
            entry = replace(entry, name=f"{entry.name}_")
        return replace(self.graph.module, functions={**functions, entry.name: entry}, entry=entry.name)

    @property
    def body(self) -> Region:
        return self.module.entries[0].body

    def list_structure(self) -> list[object]:
        """Return plain data that is equal for sides that differ only in names."""
        numbers = {x: number for number, x in enumerate((*self.boundary, *self.expressions))}
        rows = [(x.key, [numbers[source] for source in self.get_inputs(x)]) for x in self.expressions]
        return [rows, [numbers[root] for root in self.roots]]


def walk_expression(side: RegionSide, expression: Expression) -> Iterator[Op]:
    """Yield the instruction of `expression` in `side`, and those in its regions and callees."""
    yield (op := expression.op)
    if op.regions or op.callees:
        regions = [
            *op.regions,
            *(callee.body for callee in side.get_owner(expression).module.find_called_functions(op)),
        ]
        for region in regions:
            yield from region.ops
            regions += [nested for inner in region.ops for nested in inner.regions]
