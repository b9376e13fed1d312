"""A snapshot as one graph of expressions, in which equal expressions are one node.

Calls, fusions, copies, tuples and layouts leave no node. A loop or a branch has a node for the whole instruction, and
its regions are part of the same graph: a loop's carried state is a leaf, and its invariants are their initial values.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from passlens.compiler.ir import Module, Op
from passlens.compiler.ir.names import ValueReference

type Path = tuple[int, ...]
"""Indices into nested tuples."""
type Tree = Expression | tuple[Tree, ...]
"""The value of an instruction, which has the structure of its type."""
MAX_CONSTANT_SIZE = 1 << 20


class LoopCounters(NamedTuple):
    """The carried states of a loop that have a constant step."""

    ranges: Mapping["Expression", range]
    max_trip_count: int = 0
    is_exact: bool = False
    """Whether the loop always runs `max_trip_count` times."""


class Expression:
    """An instruction applied to other expressions. A leaf is a parameter of the module or a loop's carried state."""

    __slots__ = (
        "arguments",
        "constant_size",
        "control",
        "index",
        "inputs",
        "is_leaf",
        "key",
        "loop",
        "op",
        "operand_layouts",
        "references",
    )

    def __init__(self, op: Op, key: str, inputs: tuple["Expression", ...], index: int, is_leaf: bool = False) -> None:
        self.op, self.key, self.inputs, self.is_leaf = op, key, inputs, is_leaf
        self.index = index
        """The position in a topological order of the graph."""
        self.references: list[ValueReference] = []
        """The instructions that have this value, in program order."""
        self.operand_layouts: Sequence[object] = ()
        """Set where the meaning depends on them."""
        self.control: Control | None = None
        """The loop or branch that this is, or of which it is a result or a carried state."""
        self.arguments: tuple[Expression, ...] = ()
        """For a result, what the regions return for it. For a carried state, its initial and its next value."""
        self.loop: Control | None = None
        """The innermost loop whose state this depends on."""
        size = MAX_CONSTANT_SIZE if is_leaf else 1
        for source in inputs:
            size += source.constant_size
            if source.loop and (self.loop is None or source.loop.depth > self.loop.depth):
                self.loop = source.loop
        self.constant_size: int = min(size, MAX_CONSTANT_SIZE)
        """The size of the expression as a tree, or `MAX_CONSTANT_SIZE` if it depends on a leaf."""

    def __repr__(self) -> str:
        return f"<{self.op.name}: {self.op.type} {self.op.kind}>"


@dataclass(eq=False)
class Control:
    """A loop or a branch whose regions are in the graph."""

    op: Op
    iteration: int
    depth: int
    guards: tuple[Expression, ...] = ()
    """What decides which region runs and how often: a selector, a loop's condition, or its bounds."""
    states: list[Expression] = field(default_factory=list)
    """An induction variable is one of them, and has no `arguments`."""
    effects: list[list[Expression]] = field(default_factory=list)
    """For each region."""
    counters: LoopCounters | None = None
    """Set once the loop is analyzed."""


@dataclass(eq=False)
class ExpressionGraph:
    module: Module
    expressions: list[Expression] = field(default_factory=list)
    """In topological order."""
    by_key: dict[tuple[str, tuple[Expression, ...]], Expression] = field(default_factory=dict)
    values: dict[str, list[Tree]] = field(default_factory=dict)
    """For each instruction's name, its value at each call of its function."""
    parameters: list[Expression] = field(default_factory=list)
    """One for each input array, in the order of `input_slots`."""
    outputs: list[Expression] = field(default_factory=list)
    printed: Expression | None = None
    """All numbers that the module prints, as one array."""
    effects: list[Expression] = field(default_factory=list)
    """The outermost instructions that the host can observe."""
    effect_paths: dict[Expression, tuple[str, ...]] = field(default_factory=dict)
    """For each effect at any depth, the names of its callers and its own."""
    controls: list[Control] = field(default_factory=list)
    random_streams: dict[tuple[str, ...], int] = field(default_factory=dict)
    """For each random draw, by the names of its callers and its own, a number that its counterparts share."""
    draws: dict[Expression, tuple[int, int]] = field(default_factory=dict)
    """The stream of each random draw, and the number of loops around it."""
    assumed_calls: dict[str, str] = field(default_factory=dict)
    """The target of each uninterpreted call, by key."""
    unsupported_reason: str | None = None
    """Why the first instruction that cannot be evaluated cannot be."""
    is_unrolled: bool = False
    """Whether a loop was unrolled, so that a name does not tell which iteration's value is meant."""

    def contains_expression(self, expression: Expression) -> bool:
        """Return whether `expression` belongs to this graph."""
        return expression.index < len(self.expressions) and self.expressions[expression.index] is expression


def flatten_tree(tree: Tree, path: Path = ()) -> Iterator[tuple[Path, Expression]]:
    """Yield each expression in `tree` with its position."""
    if isinstance(tree, tuple):
        for index, element in enumerate(tree):
            yield from flatten_tree(element, (*path, index))
    else:
        yield path, tree


def get_leaves(tree: Tree) -> list[Expression]:
    """Return the expressions in `tree`, in order."""
    return [expression for _, expression in flatten_tree(tree)]


def get_index(expression: Expression) -> int:
    return expression.index
