"""Recovers `scf.for` and `scf.if` from the control-flow graph that they were lowered to, so that loops vectorize."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from passlens.compiler.ir import Op, Region, Type, create_element_op
from passlens.compiler.ir.types import pack_types

_EXIT = -1
_MAX_DEPTH = 32


class _Unstructured(Exception):
    pass


class _Edge(NamedTuple):
    target: int
    values: Sequence[str]
    types: Sequence[Type]
    branch_count: int = 1
    """How many branches to the target have been merged into this edge."""


def iter_edges(branch: Op) -> Iterator[tuple[int, slice]]:
    """Yield each successor of `branch` with the slice of the operands that it receives."""
    start = int(branch.kind != "cf.br")
    for successor, count in zip(branch.attrs["successors"], branch.attrs["counts"]):
        yield successor, slice(start, start + count)
        start += count


def _get_successors(block: Region) -> Sequence[int]:
    return () if block.terminator else block.ops[-1].attrs.get("successors", ())


def compute_reverse_postorder(blocks: Sequence[Region]) -> list[int]:
    """Return the rank of each of `blocks` in a reverse postorder, with loop bodies before their exits."""
    order, seen, path = [0] * len(blocks), {0}, [(0, reversed(_get_successors(blocks[0])))]
    for rank in range(len(blocks), 0, -1):
        while path and (successor := next((s for s in path[-1][1] if s not in seen), None)) is not None:
            seen.add(successor)
            path.append((successor, reversed(_get_successors(blocks[successor]))))
        if path:
            order[path.pop()[0]] = rank
    return order


def structurize_blocks(op: Op, blocks: Sequence[Region]) -> Region | None:
    """Return one region equivalent to the `blocks` of `op`, or None unless they form only counted loops and ifs."""
    try:
        region, edge = _Builder(op.name, blocks).build_region((), _Edge(0, (), ()), 0)
    except _Unstructured:
        return None
    # A use outside the scope of its definition appears as an additional capture.
    return region if edge.target == _EXIT and set(region.captures) <= set(op.inputs) else None


class _Builder:
    def __init__(self, name: str, blocks: Sequence[Region]) -> None:
        self._blocks, order = blocks, compute_reverse_postorder(blocks)
        edges = [(order[index], target) for index, block in enumerate(blocks) for target in _get_successors(block)]
        self._forward = Counter(target for rank, target in edges if 0 < rank < order[target])
        self._backward = Counter(target for rank, target in edges if rank >= order[target] > 0)
        self._new_names = (f"{name}/{number}" for number in itertools.count())
        self._names: dict[str, str] = {}
        self._visited = {_EXIT}

    def build_region(self, params: Sequence[Op], edge: _Edge, depth: int) -> tuple[Region, _Edge]:
        """Return a region of the blocks along `edge`, up to one with another predecessor, and the edge to that one."""
        if depth > _MAX_DEPTH:
            raise _Unstructured
        ops: list[Op] = []
        while edge.target not in self._visited and edge.branch_count >= self._forward[edge.target]:
            self._visited.add(edge.target)
            edge = (self._build_loop if self._backward[edge.target] else self._build_block)(edge, ops, depth)
        return Region(tuple(params), tuple(ops), tuple(edge.values), tuple(edge.types)), edge

    def _get_edges(self, branch: Op) -> list[_Edge]:
        if branch.kind not in ("cf.br", "cf.cond_br"):
            raise _Unstructured
        values = branch.substitute_inputs(self._names).operands
        return [
            _Edge(to, values[operand_slice], [p.type for p in self._blocks[to].params])
            for to, operand_slice in iter_edges(branch)
        ]

    def _emit_op(
        self, ops: list[Op], kind: str, operands: Sequence[str], types: Sequence[Type], *regions: Region
    ) -> list[str]:
        op = Op(next(self._new_names), kind, pack_types(types), tuple(operands), regions=regions)
        elements = [] if len(types) == 1 else [create_element_op(op, index) for index in range(len(types))]
        ops += [op, *elements]
        return [op.name] if len(types) == 1 else [element.name for element in elements]

    def _build_block(self, edge: _Edge, ops: list[Op], depth: int) -> _Edge:
        block = self._blocks[edge.target]
        self._names.update(zip((param.name for param in block.params), edge.values))
        ops += [op.substitute_inputs(self._names) for op in (block.ops if block.terminator else block.ops[:-1])]
        if block.terminator:
            return _Edge(_EXIT, [self._names.get(name, name) for name in block.results], block.result_types)
        edges = self._get_edges(block.ops[-1])
        if len(edges) == 1:
            return edges[0]
        condition = block.ops[-1].substitute_inputs(self._names).operands[:1]
        (then, a), (otherwise, b) = (self.build_region((), arm, depth + 1) for arm in edges)
        if a.target != b.target:
            raise _Unstructured
        values = self._emit_op(ops, "scf.if", condition, a.types, then, otherwise)
        return _Edge(a.target, values, a.types, a.branch_count + b.branch_count)

    def _build_loop(self, edge: _Edge, ops: list[Op], depth: int) -> _Edge:
        header = self._blocks[edge.target]
        if [op.kind for op in header.ops] != ["arith.cmpi", "cf.cond_br"] or not header.params:
            raise _Unstructured
        (test, branch), (counter, *state) = header.ops, header.params
        if (test.attrs["predicate"], test.operands[0], branch.operands[0]) != ("slt", counter.name, test.name):
            raise _Unstructured
        body, back = self.build_region(header.params, self._get_edges(branch)[0], depth + 1)
        is_back_edge = back.target == edge.target and back.branch_count == self._backward[edge.target]
        increment = body.by_name.get(back.values[0]) if is_back_edge else None
        if increment is None or increment.kind != "arith.addi" or increment.operands[0] != counter.name:
            raise _Unstructured
        bounds = edge.values[0], test.substitute_inputs(self._names).operands[1], increment.operands[1]
        body = Region(body.params, body.ops, body.results[1:], body.result_types[1:])
        results = self._emit_op(ops, "scf.for", (*bounds, *edge.values[1:]), body.result_types, body)
        self._names.update(zip((param.name for param in state), results))
        return self._get_edges(branch)[1]
