"""Extracts the computation of one small value, such as a loop counter, through tuples, fusions and calls."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from passlens.compiler.ir import Module, Op, Region, TensorType
from passlens.compiler.ops import Trait, Value, has_trait, is_pure
from passlens.compiler.runtime.interpreter.evaluator import Evaluator

from .alias_info import ShapeIndex

_MAX_ELEMENT_COUNT = 16
_MAX_DEPTH = 96


class Leaf(NamedTuple):
    """A value that the slice does not compute: a loop's state at `index`, the program's data, or one unknown here."""

    kind: Literal["state", "data", "unknown"]
    index_in_state: ShapeIndex = ()


@dataclass(frozen=True, eq=False)
class Application:
    op: Op
    operands: tuple["Term", ...]
    producers: Mapping[str, Op]
    leaves: frozenset[Leaf]


type Term = Leaf | Application
DATA, UNKNOWN = Leaf("data"), Leaf("unknown")


def get_leaves(term: Term) -> frozenset[Leaf]:
    """Return the leaves that `term` depends on."""
    return term.leaves if isinstance(term, Application) else frozenset([term])


@dataclass
class Scope:
    """One execution of `region`. `get_argument` takes a parameter number, an index in it and the recursion depth."""

    module: Module
    region: Region
    get_argument: Callable[[int, ShapeIndex, int], Term]
    _terms: dict[tuple[str, ShapeIndex], Term] = field(default_factory=dict)
    _callees: dict[Op, "Scope"] = field(default_factory=dict)

    def enter_callee(self, op: Op, region: Region, first_operand: int = 0) -> "Scope":
        """Return the scope of `region`, whose arguments are the operands of `op` from `first_operand` on."""
        operands = op.operands[first_operand:]
        return Scope(self.module, region, lambda number, *rest: self.extract_term(operands[number], *rest))

    def extract_result(self, index: ShapeIndex = (), depth: int = 0) -> Term:
        """Return the term of the array at `index` in the region's result."""
        return self.extract_term(self.region.results[0], index, depth)

    def extract_term(self, name: str, index: ShapeIndex = (), depth: int = 0) -> Term:
        """Return the term of the array at `index` in instruction `name`."""
        if (name, index) not in self._terms:
            is_too_deep = depth > _MAX_DEPTH
            self._terms[name, index] = UNKNOWN if is_too_deep else self._build_term(name, index, depth + 1)
        return self._terms[name, index]

    def _build_term(self, name: str, index: ShapeIndex, depth: int) -> Term:
        op = self.region.by_name[name]
        if op in self.region.params:
            return self.get_argument(self.region.params.index(op), index, depth)
        if has_trait(op, Trait.PACKS):
            is_valid = index and index[0] < len(op.operands)
            return self.extract_term(op.operands[index[0]], index[1:], depth) if is_valid else UNKNOWN
        if has_trait(op, Trait.UNPACKS):
            return self.extract_term(op.operands[0], (op.attrs["index"], *index), depth)
        if has_trait(op, Trait.IDENTITY):
            return self.extract_term(op.operands[0], index, depth)
        if has_trait(op, Trait.INLINE):
            if op not in self._callees:
                callee = op.regions[0] if op.regions else self.module.functions[op.callees[0]].body
                self._callees[op] = self.enter_callee(op, callee)
            return self._callees[op].extract_result(index, depth)
        if not isinstance(op.type, TensorType) or has_trait(op, Trait.CONTROL_FLOW) or not is_pure(op):
            return UNKNOWN
        operands = tuple(self.extract_term(operand, (), depth) for operand in op.operands)
        leaves = frozenset[Leaf]().union(*map(get_leaves, operands))
        if op.type.size > _MAX_ELEMENT_COUNT or has_trait(op, Trait.COLLECTIVE):
            leaves |= {UNKNOWN}
        return Application(op, operands, self.region.by_name, leaves)


def iter_applications(term: Term) -> Iterator[Application]:
    """Yield each application in `term` once."""
    worklist, seen = [term], set[Term]()
    while worklist:
        if isinstance(term := worklist.pop(), Application) and term not in seen:
            seen.add(term)
            worklist += term.operands
            yield term


def evaluate_term(evaluator: Evaluator, term: Term, values: dict[Term, Value]) -> Value:
    """Return the value of `term`. `values` holds those of its leaves, and receives the intermediate ones."""
    if term not in values and isinstance(term, Application):
        operands = {name: evaluate_term(evaluator, x, values) for name, x in zip(term.op.operands, term.operands)}
        values[term] = evaluator.evaluate_op(term.op, operands, term.producers)
    return values[term]
