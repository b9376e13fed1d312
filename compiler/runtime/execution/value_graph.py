"""A hash-consed computation graph with a value cache, shared by all snapshots of a trace."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from passlens.compiler.errors import CannotExecute, ProgramFault
from passlens.compiler.ir import DYNAMIC, Module, Op
from passlens.compiler.ir.types import get_shape
from passlens.compiler.ops import DEFINITIONS, Trait
from passlens.compiler.ops.eval_context import Array, Transcript, Value
from passlens.compiler.runtime.interpreter.cuda_evaluator import create_evaluator
from passlens.compiler.runtime.interpreter.devices import Platform
from passlens.compiler.runtime.interpreter.evaluator import Evaluator, ValueHook, get_unsupported_reason
from passlens.compiler.runtime.interpreter.iteration_limit import LoopBudget

_SERIALS = itertools.count()
_VALUE = attrgetter("value")
_CHEAP_TRAITS = Trait.ELEMENTWISE | Trait.MOVES
_SMALL_BYTES = 1 << 17
_MAX_RECOMPUTED_DEPTH = 12
_MIN_CHEAP_BYTES, _MIN_CHEAP_VALUES = 1 << 27, 4
"""Values that are cheap to compute again are evicted once they exceed both this size and this count."""


@dataclass(frozen=True)
class Missing:
    """A placeholder for a value that could not be computed."""

    reason: str
    is_fault: bool = False
    instruction: str = ""


class Node:
    """A computation: an instruction applied to other nodes. An input has no `module`."""

    __slots__ = ("cheap_depth", "inputs", "is_constant", "module", "op", "producers", "serial", "value")

    def __init__(
        self, op: Op, inputs: tuple["Node", ...] = (), producers: Sequence[Op] = (), module: Module | None = None
    ) -> None:
        self.op, self.inputs, self.producers, self.module = op, inputs, producers, module
        self.serial = next(_SERIALS)
        self.value: Value = None
        self.cheap_depth = 0
        """If its value is large and cheap, the longest chain of such values that ends in it."""
        self.is_constant: bool = module is not None and all([source.is_constant for source in inputs])  # noqa: C419

    def evaluate_op(self, evaluator: Evaluator, operands: Sequence[Value]) -> Value:
        """Return the instruction's value on `operands`, or `Missing` if it or an operand cannot be computed."""
        for operand in operands:
            if isinstance(operand, Missing):
                return operand
        names = self.op.inputs
        try:
            if reason := get_unsupported_reason(self.op):
                return Missing(reason)
            return evaluator.evaluate_op(self.op, dict(zip(names, operands)), dict(zip(names, self.producers)))
        except CannotExecute as error:
            return Missing(str(error), isinstance(error, ProgramFault), self.op.name)
        except (ValueError, IndexError):
            if not any(DYNAMIC in get_shape(op.type) for op in self.producers):
                raise
            shapes = ", ".join(str(list(x.shape)) for x in operands if hasattr(x, "shape"))
            return Missing(f"the shapes {shapes} do not fit together in {self.op.name}", True, self.op.name)
        except MemoryError:
            return Missing(f"there was not enough memory for {self.op.name}")


def allocate_serial() -> int:
    """Return a serial number that is less than that of every node created afterward."""
    return next(_SERIALS)


def find_ancestors(nodes: Iterable[Node], is_boundary: Callable[[Node], bool]) -> list[Node]:
    """Return `nodes` and their transitive inputs in topological order, stopping before `is_boundary` nodes."""
    visited = list({node: None for node in nodes if not is_boundary(node)})
    seen = set(visited)
    for node in visited:
        for source in node.inputs:
            if source not in seen and not is_boundary(source):
                seen.add(source)
                visited.append(source)
    return sorted(visited, key=attrgetter("serial"))


def _count_bytes(value: Value) -> int:
    if isinstance(value, tuple):
        return sum(map(_count_bytes, value))
    return 0 if 0 in getattr(value, "strides", (0,)) else int(value.nbytes)


def _get_owner(array: Array) -> Array:
    """Return the array that owns the memory of `array`."""
    return array if getattr(array, "base", None) is None else array.base


class _ValueCache:
    """The nodes that hold a value, least recently used first."""

    def __init__(self) -> None:
        self.sizes: OrderedDict[Node, int] = OrderedDict()
        self.byte_count = 0

    def add_node(self, node: Node, size: int) -> None:
        self.byte_count += size - self.sizes.pop(node, 0)
        self.sizes[node] = size

    def evict_node(self, node: Node) -> None:
        self.byte_count -= self.sizes.pop(node)
        node.value = None

    def evict_oldest(self, max_bytes: int, min_count: int = 0) -> None:
        while self.byte_count > max(max_bytes, 0) and len(self.sizes) > min_count:
            self.evict_node(next(iter(self.sizes)))


class ValueGraph:
    """Computes values on demand and caches them up to `budget` bytes. An evicted value is recomputed."""

    def __init__(self, platform: Platform, is_float64: bool, budget: int = 0) -> None:
        self.platform, self.is_float64 = platform, is_float64
        self.transcript = Transcript()
        self.loops = LoopBudget()
        self.hook: ValueHook | None = None
        """If set, replaces the evaluators' hook."""
        self.nodes: dict[Hashable, Node] = {}
        self._budget, self._cheap, self._costly = budget, _ValueCache(), _ValueCache()
        self._input_owners: dict[int, Array] = {}
        self._narrow_inputs: dict[Node, Array] = {}
        self._evaluators: dict[Module | None, Evaluator] = {}

    def add_input(self, op: Op, value: Value) -> Node:
        """Return a new input node for the parameter `op` that holds `value`."""
        node = Node(op)
        node.value = value
        self._input_owners[id(_get_owner(value))] = _get_owner(value)
        return node

    def add_narrow_input(self, op: Op, array: Array) -> Node:
        """Return a new input node for the parameter `op`, which widens `array` to float64 only while that is read."""
        self._narrow_inputs[node := Node(op)] = array
        return node

    def begin_execution(self) -> None:
        """Start a new execution, resetting the evaluators' loop budgets."""
        self._evaluators.clear()

    def get_value(self, node: Node) -> Value:
        """Return the value of `node`, or `Missing`. The caller must suppress NumPy's warnings."""
        if node.value is not None:
            return node.value
        operands = list(map(_VALUE, node.inputs))
        for operand in operands:
            if operand is None:
                return self.compute_values([node])[0]
        return self._compute_node(node, operands)

    def compute_values(self, nodes: Sequence[Node]) -> list[Value]:
        """Return the value of each of `nodes`, or `Missing`."""
        pending = find_ancestors(nodes, lambda node: node.value is not None)
        use_counts = Counter([source for node in pending for source in node.inputs])
        use_counts.update(nodes)
        live = {node: node.value for node in use_counts if node.value is not None}
        for cache in (self._cheap, self._costly):
            for node in [node for node in live if node in cache.sizes]:
                cache.sizes.move_to_end(node)

        def read_value(node: Node) -> Value:
            return live[node] if node in live else live.setdefault(node, self._compute_node(node, ()))

        with np.errstate(all="ignore"):
            for node in pending:
                if node.module is None:
                    continue
                live[node] = self._compute_node(node, list(map(read_value, node.inputs)))
                for source in node.inputs:
                    use_counts[source] -= 1
                    if not use_counts[source] or source in self._narrow_inputs:
                        live.pop(source, None)
        return list(map(read_value, nodes))

    def _compute_node(self, node: Node, operands: Sequence[Value]) -> Value:
        if node.module is None:
            return self._narrow_inputs[node].astype(node.op.dtype.float64_dtype)
        evaluator = self._evaluators.get(node.module)
        if evaluator is None:
            evaluator = self._evaluators[node.module] = create_evaluator(node.module, self.platform, self.is_float64)
            evaluator.transcript, evaluator.listeners = self.transcript, [self.loops]
            evaluator.hook = self.hook or evaluator.hook
        value = node.evaluate_op(evaluator, operands)
        self.loops.end_instruction()
        self._cache_value(node, value)
        return value

    def _cache_value(self, node: Node, value: Value) -> None:
        node.value = value
        size = _count_bytes(value)
        if not size or id(_get_owner(value)) in self._input_owners:
            return
        if size > _SMALL_BYTES and DEFINITIONS[node.op.kind].traits & _CHEAP_TRAITS:
            depth = 1 + max((source.cheap_depth for source in node.inputs), default=0)
            node.cheap_depth = depth if depth <= _MAX_RECOMPUTED_DEPTH else 0
        (self._cheap if node.cheap_depth else self._costly).add_node(node, size)
        if node.cheap_depth:
            self._cheap.evict_oldest(_MIN_CHEAP_BYTES, _MIN_CHEAP_VALUES)
        if self._cheap.byte_count + self._costly.byte_count > self._budget:
            self._cheap.evict_oldest(max(self._budget - self._costly.byte_count, self._budget // 4))
            self._costly.evict_oldest(self._budget - self._cheap.byte_count)

    def retain_values(self, retained: set[Node]) -> None:
        """Evict the cached values of all nodes that are not in `retained`."""
        for cache in (self._cheap, self._costly):
            for node in cache.sizes.keys() - retained:
                cache.evict_node(node)
