"""The dataflow graph of one snapshot's changed instructions, with calls and fusions inlined.

The parser shares the instructions and regions that two snapshots have in common. Those get a node only when a changed
instruction reaches them, so the cost is proportional to the size of the change.
"""

from collections.abc import Iterable, Mapping, Sequence, Set
from functools import cached_property

from passlens.compiler.ir import Module, Op, Region, Results
from passlens.compiler.limits import NESTING
from passlens.compiler.ops import DEFINITIONS, Trait

_MAX_INLINED_INSTRUCTIONS = 500_000
"""Inlining can grow a module exponentially, so calls are left opaque beyond this count."""


def has_no_value(op: Op) -> bool:
    """Return whether `op` has no results."""
    return isinstance(op.type, Results) and not op.type.elements


class Node:
    """An instruction, at one call site."""

    __slots__ = ("_operands", "inner", "is_kept", "is_matched", "match", "op", "scope", "value", "wrappers")

    def __init__(self, op: Op, scope: "Scope", is_kept: bool) -> None:
        self.op, self.scope = op, scope
        self.is_kept = is_kept
        """Whether the other snapshot has it under the same name."""
        self.is_matched = is_kept
        """Whether it has a match. A new node stores its one match; an old node may have several."""
        self.match: Node | None = None
        self.value = self
        """For a wrapper (a fusion, a call or an element of their results), the node that computes its value."""
        self.wrappers: tuple[Node, ...] = ()
        self.inner: Scope | None = None
        """The body of a fusion or call."""
        self._operands: list[Node] | None = None

    @property
    def operands(self) -> list["Node"]:
        if self._operands is None:
            self._operands = list(map(self.scope.get_value, self.op.operands))
        return self._operands


class Scope:
    """A region, at one call site."""

    __slots__ = ("_arguments", "_nodes", "_outer", "_values", "depth", "graph", "is_shared", "path", "region")

    def __init__(self, graph: "Graph", region: Region, path: str, outer: "Scope | None", caller: Op | None) -> None:
        self.graph, self.region, self.path, self._outer = graph, region, path, outer
        self.depth: int = outer.depth + 1 if outer else 0
        self.is_shared = region in graph.shared_regions
        self._arguments = {p.name: name for p, name in zip(region.params, caller.operands)} if caller else {}
        self._nodes: dict[str, Node] = {}
        self._values: dict[str, Node] = {}

    def get_value(self, name: str) -> Node:
        """Return the node that computes the value `name`, resolving wrappers and arguments."""
        node = self._values.get(name)
        if node is None:
            op = self.region.by_name.get(name)
            if op is None or name in self._arguments:
                assert self._outer is not None
                node = self._values[name] = self._outer.get_value(self._arguments.get(name, name))
            else:
                node = self.get_node(op).value
        return node

    def get_results(self) -> list[Node]:
        """Return the nodes that compute the region's results."""
        return list(map(self.get_value, self.region.results))

    def get_effects(self) -> list[Node]:
        """Return the nodes of the region's instructions that have no results."""
        return [self.get_node(op) for op in self.region.ops if has_no_value(op)]

    def get_node(self, op: Op) -> Node:
        """Return the node of `op`, creating it on first use."""
        node = self._nodes.get(op.name)
        if node is None:
            graph = self.graph
            node = self._nodes[op.name] = Node(op, self, self.is_shared or graph.is_kept(op))
            if node.is_kept:
                graph.kept[self.path + op.name] = node
            if op.kind in graph.wrapper_kinds:
                self._inline_wrapper(node)
            self._values[op.name] = node.value
        return node

    def _inline_wrapper(self, node: Node) -> None:
        op = node.op
        if op.kind == "get-tuple-element":
            producer = self.get_value(op.operands[0])
            if producer.op.kind == "tuple":
                node.value = producer.operands[op.attrs["index"]]
            elif producer.inner:
                node.value = producer.inner.get_results()[op.attrs["index"]]
        elif self.depth < NESTING.value and (body := self.graph.get_body(op)) and not self._is_inside(body):
            node.inner = Scope(self.graph, body, self.path if op.regions else f"{self.path}{op.name}/", self, op)
            if op not in self.graph.shared_ops:
                node.inner.create_nodes()
                if not op.regions:
                    self.graph.call_sites.setdefault(body.name, []).append(node.inner)
            if len(body.results) == 1:
                node.value = node.inner.get_value(body.results[0])
        if node.value is not node:
            node.value.wrappers += (node,)

    def _is_inside(self, region: Region) -> bool:
        return self.region is region or (self._outer is not None and self._outer._is_inside(region))

    def get_nested_scope(self, region: Region) -> "Scope":
        """Return the scope of `region`, such as a loop body or reducer. Several instructions may share it."""
        scopes = self.graph.nested
        if region not in scopes:
            scopes[region] = Scope(self.graph, region, self.path, self, None)
            scopes[region].create_nodes()
        return scopes[region]

    def create_nodes(self) -> None:
        """Create a node for each changed instruction of the region."""
        graph, region = self.graph, self.region
        graph.expanded.add(region)
        if self.is_shared:
            return
        shared_ops = graph.shared_ops
        for op in region.ops if self._arguments else region.params + region.ops:
            if op not in shared_ops:
                node = self.get_node(op)
                if node.inner is None:
                    for nested in op.regions:
                        self.get_nested_scope(nested)
                (graph.changed if node.value is node else graph.wrappers).append(node)


class Graph:
    def __init__(
        self, module: Module, shared_regions: Set[Region], shared_ops: Set[Op], kinds: Mapping[str, str]
    ) -> None:
        """`shared_regions` and `shared_ops` are in both snapshots. `kinds` has the other one's remaining ops."""
        self._module, self.shared_regions, self.shared_ops, self._kinds = module, shared_regions, shared_ops, kinds
        self.wrapper_kinds = {
            "get-tuple-element",
            *(kind for kind, definition in DEFINITIONS.items() if definition.has_trait(Trait.INLINE)),
        }
        self._remaining_budget = _MAX_INLINED_INSTRUCTIONS
        self.changed: list[Node] = []
        """The changed nodes except wrappers, in topological order."""
        self.wrappers: list[Node] = []
        self.kept: dict[str, Node] = {}
        """The nodes whose names are in both snapshots, by call path and name."""
        self.nested: dict[Region, Scope] = {}
        self.call_sites: dict[str, list[Scope]] = {}
        self.expanded: set[Region] = set()
        self.functions: dict[str, Scope] = {}
        """The functions that no inlined call reaches and, under the empty name, the other module-level operations."""
        called = set[str]().union(*(function.body.callees for function in module.functions.values()))
        for name, function in sorted(module.functions.items(), key=lambda item: item[0] in called):
            if function.body not in self.expanded and (name not in called or function.body not in shared_regions):
                self.functions[name] = Scope(self, function.body, f"{name}/" * (name != module.entry), None, None)
                self.functions[name].create_nodes()
        if module.declarations:
            self.functions[""] = Scope(self, Region((), module.declarations, (), ()), "/", None, None)
            self.functions[""].create_nodes()

    def is_kept(self, op: Op) -> bool:
        """Return whether the other snapshot has an instruction with the name and kind of `op`."""
        return op in self.shared_ops or self._kinds.get(op.name) == op.kind

    def get_body(self, op: Op) -> Region | None:
        """Return the region to inline for the fusion or call `op`, or None if it stays opaque."""
        if op.regions:
            body = op.regions[0]
        else:
            callee = self._module.functions.get(op.attrs.get("callee", ""))
            if callee is None or callee.is_external or self._remaining_budget < 0:
                return None
            body = callee.body
            self._remaining_budget -= len(body.ops) + 1
        return body if len(body.params) == len(op.operands) else None

    @cached_property
    def users(self) -> Mapping[Node, Sequence[Node]]:
        """The changed users of each node."""
        users: dict[Node, list[Node]] = {}
        for node in self.changed:
            for operand in dict.fromkeys(node.operands):
                users.setdefault(operand, []).append(node)
        return users


def _collect_ops(regions: Iterable[Region]) -> set[Op]:
    return set[Op]().union(*(ops for region in regions for ops in (region.params, region.ops)))


def build_changed_graphs(before: Module, after: Module, has_stable_names: bool) -> tuple[Graph, Graph]:
    """Return the graphs of the instructions that differ between `before` and `after`."""
    shared = set(before.regions).intersection(after.regions) if has_stable_names else set()
    earlier, later = (_collect_ops(set(module.regions) - shared) for module in (before, after))
    shared_ops = earlier & later if has_stable_names else set()
    old_kinds, new_kinds = (
        {op.name: op.kind for op in ops - shared_ops if has_stable_names} for ops in (earlier, later)
    )
    return Graph(before, shared, shared_ops, new_kinds), Graph(after, shared, shared_ops, old_kinds)
