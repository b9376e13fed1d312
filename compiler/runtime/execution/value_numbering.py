"""Value numbering: maps each instruction of a snapshot to its node, with calls and fusions inlined."""

from collections import ChainMap
from collections.abc import Hashable, Iterator, Mapping, Sequence

from passlens.compiler.dialects.hlo.dot_precision import get_compiled_body
from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import MemRefType, Module, Op, Region, TupleType, Type, create_element_op
from passlens.compiler.limits import NESTING
from passlens.compiler.ops import DEFINITIONS, Trait

from .value_graph import Node, ValueGraph

MAX_NODES = 5_000_000
type InstructionId = str | tuple[str, int]
"""An instruction's name, with the iteration index if its region has run before."""
_CONTEXT_DEPENDENT_TRAITS = Trait.LAYOUTS | Trait.EFFECTS | Trait.INLINE


def split_instruction_id(instruction_id: InstructionId) -> tuple[str, int]:
    """Return the name and the iteration index in `instruction_id`."""
    return (instruction_id, 0) if isinstance(instruction_id, str) else instruction_id


class Frame:
    """The values and producers in scope while a region is numbered."""

    __slots__ = ("depth", "producers", "scope")

    def __init__(self, scope: dict[str, Node], producers: Mapping[str, Op], depth: int) -> None:
        self.scope, self.producers, self.depth = scope, producers, depth


class ValueNumberer:
    """Numbers successive snapshots, reusing the results for the previous one."""

    module: Module
    max_unrolled_instructions = 200_000
    """Beyond this count, the remaining iterations of a loop become one opaque node."""

    def __init__(self, graph: ValueGraph) -> None:
        self.graph = graph
        self.keeps_dot_precision = not graph.is_float64
        """Whether a dot in a Triton or cuDNN fusion is distinct from the same dot outside one."""
        self.visited: list[tuple[InstructionId, Node]] = []
        """The latest snapshot's instructions, in the order of execution."""
        self.effects: list[Node] = []
        """The nodes that must run even if no output depends on them."""
        self._chosen: dict[Node, Node] = {}
        self._iterations: dict[Region, int] = {}
        self._known: dict[Hashable, Node] = {}
        self._fused: dict[Hashable, tuple[Node, list[tuple[InstructionId, Node]]]] = {}

    def begin_snapshot(self, module: Module) -> None:
        """Start numbering `module`, the next snapshot."""
        self.graph.begin_execution()
        self.module, self.visited, self.effects, self._iterations = module, [], [], {}
        self._earlier_known, self._known = self._known, {}
        self._earlier_fused, self._fused = self._fused, {}

    def get_extra_roots(self) -> list[Node]:
        """Return the nodes to evaluate in addition to the outputs."""
        return self.effects

    def choose_node(self, instruction_id: InstructionId, node: Node) -> Node:
        """Return the node that users should read instead of the new `node`."""
        return node

    def number_regions(self, op: Op, inputs: tuple[Node, ...], frame: Frame) -> Node | None:
        """Return the node of `op` with its regions numbered too, or None to keep it opaque."""
        return None

    def number_outputs(self, body: Region, args: Sequence[Node]) -> list[Node]:
        """Number `body` on `args`, and return its result nodes with tuples flattened."""
        results = self.number_region(body, args, Frame({}, {}, 0))
        return [leaf for node, type in zip(results, body.result_types) for leaf in self._flatten_node(node, type)]

    def number_region(self, region: Region, args: Sequence[Node], outer: Frame) -> list[Node]:
        """Number `region` on `args` within the frame `outer`, and return its result nodes."""
        if len(self.visited) > MAX_NODES:
            raise CannotExecute(f"the module has over {MAX_NODES:,} instructions once its calls are inlined")
        iteration = self._iterations[region] = self._iterations.get(region, -1) + 1
        scope = {param.name: arg for param, arg in zip(region.params, args)}
        frame = Frame(scope, region.by_name, outer.depth + 1)
        if outer.scope and region.captures:
            scope |= {name: outer.scope[name] for name in region.captures}
            frame.producers = ChainMap(region.by_name, outer.producers)  # type: ignore[arg-type]
        known, earlier, visited, read = self._known, self._earlier_known, self.visited, scope.__getitem__
        for op in region.ops:
            instruction_id = (op.name, iteration) if iteration else op.name
            inputs = tuple(map(read, op.inputs if op.regions else op.operands))
            node = earlier.get(key := (op, inputs))
            if node is None:
                node = self._number_op(instruction_id, op, inputs, frame)
            else:
                known[key] = node
            scope[op.name] = node
            visited.append((instruction_id, node))
        return [scope[name] for name in region.results]

    def _number_op(self, instruction_id: InstructionId, op: Op, inputs: tuple[Node, ...], frame: Frame) -> Node:
        definition = DEFINITIONS.get(op.kind)
        traits = definition.traits if definition else Trait.EFFECTS
        if traits & Trait.INLINE and frame.depth < NESTING.value and (body := self._get_inline_body(op)):
            return self._inline_body(op, body, inputs, frame)
        if op.kind == "get-tuple-element" and inputs[0].op.kind == "tuple":
            element: Node = inputs[0].inputs[op.attrs["index"]]
            self._known[op, inputs] = element
            return element
        is_control = bool(op.regions) and not traits & Trait.COMBINERS
        if is_control and (entered := self.number_regions(op, inputs, frame)):
            return entered
        node = self.get_node(op, inputs, frame)
        chosen = self._chosen.get(node)
        if chosen is None:
            chosen = self._chosen[node] = self.choose_node(instruction_id, node)
        if is_control or traits & (Trait.EFFECTS | Trait.INLINE):
            self.effects.append(chosen)
        elif not (traits & _CONTEXT_DEPENDENT_TRAITS or (op.regions and op.regions[0].callees)):
            self._known[op, inputs] = chosen
        return chosen

    def get_node(self, op: Op, inputs: tuple[Node, ...], frame: Frame) -> Node:
        """Return the node of `op` on `inputs`, treating its regions as opaque."""
        definition = DEFINITIONS.get(op.kind)
        traits = definition.traits if definition else Trait.EFFECTS
        key: Hashable = op.get_signature(), inputs
        if traits & _CONTEXT_DEPENDENT_TRAITS or op.regions:
            key = key, self._get_context_key(op, frame.producers, traits)
        return self.graph.nodes.get(key) or self._add_node(
            key, op, inputs, [frame.producers[name] for name in op.inputs]
        )

    def _get_inline_body(self, op: Op) -> Region | None:
        if op.regions:
            body = get_compiled_body(op) if self.keeps_dot_precision else op.regions[0]
            return None if body.captures else body
        callee = self.module.functions[op.attrs["callee"]]
        has_buffers = any(isinstance(inner.type, MemRefType) for inner in callee.body.by_name.values())
        return None if callee.is_external or has_buffers else callee.body

    def _inline_body(self, op: Op, body: Region, inputs: tuple[Node, ...], frame: Frame) -> Node:
        key, is_reusable = (body, inputs), body not in self._iterations and not body.callees
        if is_reusable and (fused := self._earlier_fused.get(key)):
            self._fused[key], self._iterations[body] = fused, 0
            self.visited += fused[1]
            return fused[0]
        start, effects = len(self.visited), len(self.effects)
        node = self.pack_nodes(op, self.number_region(body, inputs, Frame({}, {}, frame.depth)))
        if is_reusable and len(self.effects) == effects:
            self._fused[key] = node, self.visited[start:]
        return node

    def _get_context_key(self, op: Op, producers: Mapping[str, Op], traits: int) -> Hashable:
        """Return the other dependencies of `op`: operand layouts, callee bodies, and its index among effects."""
        return (
            tuple(producers[name].layout for name in op.operands) if traits & Trait.LAYOUTS else (),
            tuple(function.body.digest for function in self.module.find_called_functions(op)),
            len(self.effects) if traits & Trait.EFFECTS else 0,
        )

    def _add_node(self, key: Hashable, op: Op, inputs: tuple[Node, ...], producers: Sequence[Op]) -> Node:
        return self.graph.nodes.setdefault(key, Node(op, inputs, producers, self.module))

    def pack_nodes(self, op: Op, results: Sequence[Node]) -> Node:
        """Return the single node of `op` for its region's `results`: a tuple if there are several."""
        if len(results) == 1:
            return results[0]
        packed = Op(op.name, "tuple", op.type, tuple(map(str, range(len(results)))))
        return self._add_node(
            (packed.get_signature(), tuple(results)), packed, tuple(results), [node.op for node in results]
        )

    def _flatten_node(self, node: Node, type: Type) -> Iterator[Node]:
        if not isinstance(type, TupleType):
            yield node
            return
        for index, part in enumerate(type.elements):
            if node.op.kind == "tuple":
                yield from self._flatten_node(node.inputs[index], part)
            else:
                element = create_element_op(node.op, index)
                yield from self._flatten_node(
                    self._add_node((element.get_signature(), (node,)), element, (node,), [node.op]), part
                )
