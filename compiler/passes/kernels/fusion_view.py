"""A uniform view of a fusion or a single instruction: the instructions that one kernel would compute."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from passlens.compiler.ir import Op, Region
from passlens.compiler.ops import is_pure
from passlens.compiler.passes.rewriting.matchers import get_literal, is_static
from passlens.compiler.passes.rewriting.rewriter import Rewriter


class FusionView(NamedTuple):
    operands: list[Op]
    params: list[Op]
    """One per operand. A splat constant operand is inlined into `scope` instead."""
    scope: dict[str, Op]
    root: Op

    @classmethod
    def from_op(cls, op: Op, rewriter: Rewriter) -> "FusionView | None":
        """Return the view of `op`, or None if it has side effects, captured values or dynamic shapes."""
        operands = rewriter.get_operands(op)
        if not is_pure(op) or not is_static(op, *operands) or op.inputs != op.operands:
            return None
        if op.kind == "fusion":
            params, ops, root = op.regions[0].params, op.regions[0].ops, op.regions[0].results[0]
        else:
            operands = list(dict.fromkeys(operands))
            params, ops, root = tuple(Op(x.name, "parameter", x.type) for x in operands), (op,), op.name
        scope, passed = {}, []
        for param, operand in zip(params, operands):
            if (literal := get_literal(operand)) and literal.is_splat:
                scope[param.name] = Op(param.name, "constant", operand.type, (), operand.attrs)
            else:
                scope[param.name] = param
                passed.append((operand, param))
        scope |= {inner.name: inner for inner in ops}
        return cls([operand for operand, _ in passed], [param for _, param in passed], scope, scope[root])

    def clone_ops(self, rewriter: Rewriter, args: Sequence[str], output_ops: list[Op]) -> str:
        """Append clones of the instructions, reading `args`, to `output_ops`. Return the name of the cloned root."""
        names = {param.name: arg for param, arg in zip(self.params, args)}
        for op in self.scope.values():
            if op.kind != "parameter":
                output_ops.append(rewriter.context.namer.clone_op(op, names))
                rewriter.context.lineage.copies[output_ops[-1].name] = op.name
        return names[self.root.name]


def create_parameters(rewriter: Rewriter, operands: Iterable[Op]) -> list[Op]:
    """Return a new parameter for each of `operands`."""
    return [Op(rewriter.context.namer.generate_name("param"), "parameter", x.type) for x in operands]


def insert_fusion(rewriter: Rewriter, stem: str, operands: Sequence[Op], params: Sequence[Op], ops: Sequence[Op]) -> Op:
    """Insert and return a `kInput` fusion of `ops` on `operands`, named after `stem`. Its root is the last of `ops`."""
    name, root = rewriter.context.namer.generate_name(stem), ops[-1]
    region = Region(tuple(params), tuple(ops), (root.name,), (root.type,), f"fused-{name}")
    operand_names = tuple(x.name for x in operands)
    return rewriter.insert_op(
        Op(name, "fusion", root.type, operand_names, {"kind": "kInput"}, (region,), (), root.location)
    )
