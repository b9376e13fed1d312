"""Builds the expression graph of each snapshot."""

import itertools
from collections import ChainMap
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import partial

from passlens.compiler.analysis.entry_signature import get_input_params
from passlens.compiler.analysis.memory_effects import returns_buffer
from passlens.compiler.dialects.hlo.data_movement import format_elided_constant
from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import (
    DYNAMIC,
    TOKEN,
    MemRefType,
    Module,
    Op,
    Region,
    TensorType,
    TupleType,
    Type,
    create_element_op,
)
from passlens.compiler.ir.literal import Elided, TupleLiteral
from passlens.compiler.ir.names import ValueReference
from passlens.compiler.ir.types import get_dtype, is_future, is_shaped
from passlens.compiler.limits import NESTING
from passlens.compiler.ops import DEFINITIONS, REGISTRY, Branch, Loop, Trait, has_trait, is_pure
from passlens.compiler.ops.uninterpreted import (
    get_assumed_target,
    is_observable,
    list_call_dtypes,
    list_layout_constraints,
)
from passlens.compiler.runtime.execution.functionalization import functionalize_region, join_printed
from passlens.compiler.runtime.execution.value_numbering import MAX_NODES
from passlens.compiler.runtime.interpreter.evaluator import get_unsupported_reason

from .expression_graph import (
    Control,
    Expression,
    ExpressionGraph,
    Path,
    Tree,
    flatten_tree,
    get_index,
    get_leaves,
)
from .loop_counters import find_single_iteration_loops
from .operation_keys import OperationKeys, compute_digest

_create_reference = partial(tuple.__new__, ValueReference)
"""Several times as fast as the constructor."""


def _map_type(type: Type, create: Callable[[Type, Path], Expression], path: Path = ()) -> Tree:
    if isinstance(type, TupleType):
        return tuple(_map_type(element, create, (*path, index)) for index, element in enumerate(type.elements))
    return create(type, path)


def _select_element(tree: Tree, path: Path) -> Tree:
    for index in path:
        assert isinstance(tree, tuple)
        tree = tree[index]
    return tree


def _undo_bitcasts(op: Op, ops: Mapping[str, Op]) -> str | None:
    """Return the instruction among `ops` that a chain of bitcasts ending in `op` restores to its type and layout."""
    source = op
    while has_trait(source, Trait.MOVES | Trait.LAYOUTS) and source.operands[0] in ops:
        source = ops[source.operands[0]]
        if source.dtype is not op.dtype:
            break
        if (source.type, source.layout) == (op.type, op.layout):
            return source.name
    return None


def _trace_to_source(region: Region, name: str, path: Path) -> tuple[str, Path]:
    """Return the instruction of `region` that computes part `path` of `name`, past tuples and copies."""
    while op := region.by_name.get(name):
        if has_trait(op, Trait.UNPACKS):
            name, path = op.operands[0], (op.attrs["index"], *path)
        elif has_trait(op, Trait.PACKS) or (has_trait(op, Trait.IDENTITY) and len(op.operands) > 1):
            name, path = op.operands[path[0]], path[1:]
        elif has_trait(op, Trait.IDENTITY):
            name = op.operands[0]
        elif source := _undo_bitcasts(op, region.by_name):
            name = source
        else:
            break
    return name, path


def _has_buffers(region: Region) -> bool:
    return any(map(returns_buffer, region.by_name.values()))


def _has_closed_combiners(op: Op, traits: int) -> bool:
    """Return whether the regions of `op` are scalar functions that read and call nothing outside themselves."""
    return bool(traits & Trait.COMBINERS) and all(not region.captures and is_pure(op) for region in op.regions)


def _get_unsupported_reason(op: Op, module: Module) -> str | None:
    value, callee = op.attrs.get("value"), module.functions.get(op.attrs.get("callee", ""))
    if isinstance(value, Elided) and not isinstance(value, TupleLiteral):
        # A constant of an unsupported type, such as a vector, also has no parsed value.
        return get_unsupported_reason(op) or format_elided_constant(op, module)
    if callee and callee.is_external and callee.name not in REGISTRY.external_functions:
        return f"the function @{callee.name} has no body"
    return get_unsupported_reason(op)


class GraphBuilder:
    """Use one for all snapshots of a trace."""

    def __init__(self) -> None:
        self._keys, self._streams = OperationKeys(), itertools.count()
        self._supported_keys: set[str] = set()
        self._synchronous_ops: dict[Op, Op] = {}
        self._plain_keys: dict[Op, tuple[str, bool, Sequence[object]]] = {}
        """The key of each instruction that needs no context, whether it commutes, and its operands' layouts."""

    def build_graph(
        self,
        module: Module,
        before: ExpressionGraph | None = None,
        counterparts: Mapping[str, str] | None = None,
        replacements: Mapping[str, Op] | None = None,
    ) -> ExpressionGraph:
        """Return the graph of `module`. Its random draws continue those of `before`, according to `counterparts`.

        `replacements` has, by name, the instructions that stand for calls and effects.
        """
        self._replacements = replacements or {}
        if not module.entries:
            raise CannotExecute("the module has no function to run")
        self._inlined_loops: Container[Op] = ()
        graph = self._convert_module(module, before, counterparts)
        # A pass inlines such a loop, after which it would be compared whole with its body.
        self._inlined_loops = find_single_iteration_loops(graph)
        return self._convert_module(module, before, counterparts) if self._inlined_loops else graph

    def _convert_module(
        self, module: Module, before: ExpressionGraph | None, counterparts: Mapping[str, str] | None
    ) -> ExpressionGraph:
        self._graph = graph = ExpressionGraph(module)
        self._effects, self._iterations, self._depth = graph.effects, dict[Region, int](), 0
        self._earlier_streams, self._counterparts = before.random_streams if before else {}, counterparts or {}
        self._streams = self._streams if before else itertools.count()
        self._instruction_count, self._loop_depth, self._callers = 0, 0, list[str]()
        printed: list[Expression] = []
        for function in module.entries:
            body, printed_count = functionalize_region(function.body, module)
            given = {param: self._add_parameter(param) for param in get_input_params(function)}
            arguments = [given[param] if param in given else self._add_output_buffer(param) for param in body.params]
            results = [x for x in get_leaves(self._add_region(body, arguments, {}, {})) if x.op.type != TOKEN]
            graph.outputs += results[: len(results) - printed_count]
            printed += results[len(results) - printed_count :]
        if module.dialect != "hlo":
            graph.printed = self._add_operation(join_printed(len(printed)), tuple(printed))
        return graph

    def _add_leaf(self, name: str, type: Type) -> Expression:
        type = TensorType(type.dtype, type.shape) if isinstance(type, MemRefType) else type
        leaf = Expression(Op(name, "parameter", type), "", (), len(self._graph.expressions), is_leaf=True)
        self._graph.expressions.append(leaf)
        return leaf

    def _add_parameter(self, param: Op) -> Tree:
        def add_array(type: Type, path: Path) -> Expression:
            dtype = get_dtype(type)
            if dtype is None or dtype.kind == "opaque":
                self._graph.unsupported_reason = self._graph.unsupported_reason or get_unsupported_reason(param)
                return self._add_operation(Op(param.name, "after-all", type), ())
            self._graph.parameters.append(leaf := self._add_leaf(param.name, type))
            leaf.references.append(ValueReference(param.name, path))
            return leaf

        return _map_type(param.type, add_array)

    def _add_output_buffer(self, param: Op) -> Expression:
        if not is_shaped(param.type) or DYNAMIC in param.shape:
            raise CannotExecute(f"the output {param.name} is not a buffer of a known size")
        return self._add_operation(Op(param.name, "tensor.empty", TensorType(param.dtype, param.shape)), ())

    def _add_expression(self, op: Op, key: str, inputs: tuple[Expression, ...]) -> Expression:
        graph = self._graph
        expression = graph.by_key.get((key, inputs))
        if expression is None:
            graph.by_key[key, inputs] = expression = Expression(op, key, inputs, len(graph.expressions))
            graph.expressions.append(expression)
        return expression

    def _add_operation(self, op: Op, inputs: tuple[Expression, ...]) -> Expression:
        return self._add_expression(op, self._keys.get_key(op, self._graph.module), inputs)

    def _pack_tuple(self, tree: Tree) -> Expression:
        if not isinstance(tree, tuple):
            return tree
        elements = tuple(map(self._pack_tuple, tree))
        type = TupleType(tuple(element.op.type for element in elements))
        op = Op("tuple", "tuple", type, tuple(map(str, range(len(elements)))))
        return self._add_expression(op, "tuple", elements)

    def _unpack_tuple(self, expression: Expression) -> Tree:
        op = expression.op
        if not isinstance(op.type, TupleType):
            return expression
        return tuple(
            self._unpack_tuple(self._add_expression(create_element_op(op, index), f"element {index}", (expression,)))
            for index in range(len(op.type.elements))
        )

    def _add_region(
        self, region: Region, arguments: Sequence[Tree], outer: Mapping[str, Tree], outer_ops: Mapping[str, Op]
    ) -> tuple[Tree, ...]:
        """Return the values of the results of `region`. `outer` and `outer_ops` hold what it captures."""
        graph, plain_keys = self._graph, self._plain_keys
        self._instruction_count += len(region.ops)
        if self._instruction_count > MAX_NODES:
            raise CannotExecute(f"the module has over {MAX_NODES:,} instructions once its calls are inlined")
        iteration = self._iterations[region] = self._iterations.get(region, -1) + 1
        scope = {param.name: argument for param, argument in zip(region.params, arguments)}
        ops: Mapping[str, Op] = region.by_name
        if region.captures:
            scope |= {name: outer[name] for name in region.captures}
            ops = ChainMap(region.by_name, outer_ops)  # type: ignore[arg-type]
        self._depth += 1
        read, values, by_key = scope.__getitem__, graph.values, graph.by_key
        for op in region.ops:
            name, value = op.name, None
            if plain := plain_keys.get(op):
                key, is_commutative, layouts = plain
                if not layouts or layouts == [ops[operand].layout for operand in op.operands]:
                    inputs: tuple[Expression, ...] = tuple(map(read, op.operands))  # type: ignore[arg-type]
                    if is_commutative and inputs[0].index > inputs[1].index:
                        inputs = inputs[::-1]
                    if (value := by_key.get((key, inputs))) is None:
                        by_key[key, inputs] = value = Expression(op, key, inputs, len(graph.expressions))
                        value.operand_layouts = layouts
                        graph.expressions.append(value)
            scope[name] = tree = self._add_instruction(op, scope, ops, iteration) if value is None else value
            if iteration:
                values[name].append(tree)
            else:
                values[name] = [tree]
            if not isinstance(tree, tuple):
                tree.references.append(_create_reference((name, (), iteration)))
            elif not has_trait(op, Trait.PACKS):
                for path, leaf in flatten_tree(tree):
                    leaf.references.append(ValueReference(name, path, iteration))
        self._depth -= 1
        return tuple(scope[name] for name in region.results)

    def _add_instruction(self, op: Op, scope: Mapping[str, Tree], ops: Mapping[str, Op], iteration: int) -> Tree:
        op = self._replacements.get(op.name, op)
        definition = DEFINITIONS.get(op.kind)
        traits = definition.traits if definition else Trait.EFFECTS
        operands = [scope[name] for name in op.operands]
        if traits & Trait.UNPACKS:
            return _select_element(operands[0], (op.attrs["index"],))
        if traits & (Trait.PACKS | Trait.IDENTITY):
            return operands[0] if traits & Trait.IDENTITY and len(operands) == 1 else tuple(operands)
        if traits & Trait.LAYOUTS and (source := _undo_bitcasts(op, ops)):
            return scope[source]
        if traits & Trait.COMPLETES and isinstance(operands[0], tuple):
            return operands[0][1]
        if definition and definition.to_synchronous and not is_future(op.type):
            if op not in self._synchronous_ops:
                self._synchronous_ops[op] = definition.to_synchronous(op)
            return self._add_start(op, self._synchronous_ops[op], scope, ops, iteration)
        if definition and definition.split_operands and (parts := definition.split_operands(op)):
            return tuple(self._add_whole(part, traits, scope, ops) for part in parts)
        can_nest = self._depth < NESTING.value
        if traits & Trait.INLINE and can_nest and (body := self._get_inlined_body(op)):
            self._callers.append(op.name)
            results = self._add_region(body, operands, scope, ops)
            self._callers.pop()
            return results[0] if len(results) == 1 else results
        interface = definition and (definition.loop or definition.branch)
        if isinstance(interface, Loop) and op in self._inlined_loops:
            results = self._add_region(op.regions[interface.body], operands, scope, ops)
            return results[0] if len(results) == 1 else results
        if interface and can_nest and not get_unsupported_reason(op) and not any(map(_has_buffers, op.regions)):
            return self._add_control(op, interface, scope, ops, iteration)
        return self._unpack_tuple(self._add_whole(op, traits, scope, ops))

    def _add_start(self, op: Op, inner: Op, scope: Mapping[str, Tree], ops: Mapping[str, Op], iteration: int) -> Tree:
        """Return the value of the asynchronous start `op`, which delivers the result of `inner`."""
        result = self._add_instruction(inner, scope, ops, iteration)
        if inner.type == op.type:
            return result
        assert isinstance(op.type, TupleType)
        operands = tuple(scope[name] for name in op.operands)
        is_packed = op.type.elements[0] == TupleType(tuple(ops[name].type for name in op.operands))

        def add_context(type: Type, path: Path) -> Expression:
            return self._add_operation(Op(op.name, "tensor.empty" if is_shaped(type) else "after-all", type), ())

        contexts = (_map_type(type, add_context) for type in op.type.elements[2:])
        return operands if is_packed else operands[0], result, *contexts

    def _get_inlined_body(self, op: Op) -> Region | None:
        if op.regions:
            return op.regions[0]
        callee = self._graph.module.functions[op.attrs["callee"]]
        is_hlo = self._graph.module.dialect == "hlo"
        return None if callee.is_external or (not is_hlo and _has_buffers(callee.body)) else callee.body

    def _add_whole(
        self, op: Op, traits: int, scope: Mapping[str, Tree], ops: Mapping[str, Op], control: Control | None = None
    ) -> Expression:
        graph = self._graph
        key = self._keys.get_key(op, graph.module)
        inputs = tuple([self._pack_tuple(scope[name]) for name in op.inputs])
        is_supported = control is not None or key in self._supported_keys or self._check_support(op, key)
        if traits & Trait.COMMUTATIVE:
            inputs = tuple(sorted(inputs, key=get_index))
        layouts = [ops[name].layout for name in op.operands] if traits & Trait.LAYOUTS else []
        if layouts:
            key = f"{key} {op.layout} {layouts}"
        if get_assumed_target(op):
            key = f"{key} {list_call_dtypes(op, [x.op.type for x in inputs])} {list_layout_constraints(op)}"
        draw = (self._claim_random_stream(op.name), self._loop_depth) if traits & Trait.RANDOM else None
        if draw:
            key = f"{key} {draw}"
        nested = [op] if control or not (op.regions or op.callees) else [*self._walk_nested(op)]
        for inner in nested:
            if target := get_assumed_target(inner):
                graph.assumed_calls[self._keys.get_key(inner, graph.module)] = target
        has_effects = any(control.effects) if control else any(map(is_observable, nested))
        while has_effects and (key, inputs) in graph.by_key:
            key = compute_digest(key)
        # Other snapshots share the instruction, and give it the same key unless that depends on their other parts.
        is_plain = is_supported and not (has_effects or traits & (Trait.EFFECTS | Trait.CONTROL_FLOW) or op.callees)
        is_plain = is_plain and (not op.regions or _has_closed_combiners(op, traits))
        if is_plain and all(is_shaped(x.type) for x in (op, *(source.op for source in inputs))):
            self._plain_keys[op] = key, bool(traits & Trait.COMMUTATIVE), layouts
        expression = self._add_expression(op, key, inputs)
        expression.operand_layouts = layouts
        if draw:
            graph.draws[expression] = draw
        if has_effects:
            self._effects.append(expression)
            graph.effect_paths[expression] = (*self._callers, op.name)
        return expression

    def _walk_nested(self, op: Op) -> Iterator[Op]:
        yield op
        regions = [*op.regions, *(function.body for function in self._graph.module.find_called_functions(op))]
        for region in regions:
            yield from region.ops
            regions += [nested for inner in region.ops for nested in inner.regions]

    def _check_support(self, op: Op, key: str) -> bool:
        graph = self._graph
        reasons = (_get_unsupported_reason(inner, graph.module) for inner in self._walk_nested(op))
        if reason := next(filter(None, reasons), None):
            graph.unsupported_reason = graph.unsupported_reason or reason
        else:
            self._supported_keys.add(key)
        return reason is None

    def _claim_random_stream(self, name: str) -> int:
        """Return the stream of the earlier draw that most resembles `name` and is unclaimed, or else a new one."""
        streams, earlier, path = self._graph.random_streams, self._earlier_streams, (*self._callers, name)
        if path not in streams:
            names, claimed = {self._counterparts.get(x, x) for x in path}, set(streams.values())
            unclaimed = (old for old, stream in earlier.items() if stream not in claimed)
            old = max(unclaimed, key=lambda old: (old == path, len(names.intersection(old))), default=None)
            streams[path] = next(self._streams) if old is None else earlier[old]
        return streams[path]

    def _add_control(
        self, op: Op, interface: Loop | Branch, scope: Mapping[str, Tree], ops: Mapping[str, Op], iteration: int
    ) -> Tree:
        control, outer_effects = Control(op, iteration, self._depth), self._effects
        self._graph.controls.append(control)

        def add_region(index: int, arguments: Sequence[Tree]) -> tuple[Tree, ...]:
            self._effects = []
            control.effects.append(self._effects)
            return self._add_region(op.regions[index], arguments, scope, ops)

        operands = [scope[name] for name in op.operands]
        if isinstance(interface, Loop):
            self._loop_depth += 1
            returned = [self._add_loop(control, interface, operands, add_region)]
            self._loop_depth -= 1
        else:
            control.guards = tuple(get_leaves(operands[0]))
            indices = range(len(op.regions))
            returned = [get_leaves(add_region(index, interface.get_arguments(operands, index))) for index in indices]
        self._effects = outer_effects
        whole = self._add_whole(op, Trait.CONTROL_FLOW, scope, ops, control)
        results, tree = list[Expression](), self._unpack_tuple(whole)
        for result, *arguments in zip(get_leaves(tree), *returned):
            if result.control is None:
                result.control, result.arguments = control, tuple(arguments)
            # A loop returns an invariant as it is.
            is_invariant = isinstance(interface, Loop) and not interface.forwards_results
            results.append(arguments[0] if is_invariant and arguments[0] not in control.states else result)
        whole.control = whole.control or control
        remaining = iter(results)
        return _map_type(op.type, lambda type, path: next(remaining))

    def _add_loop(
        self,
        control: Control,
        loop: Loop,
        operands: Sequence[Tree],
        add_region: Callable[[int, Sequence[Tree]], tuple[Tree, ...]],
    ) -> list[Expression]:
        """Return, for each result of the loop, the expression whose value in the last iteration it is."""
        op = control.op
        body = op.regions[loop.body]
        first = len(operands) - len(body.results)
        params = body.params[len(body.params) - len(body.results) :]
        carried: list[tuple[Expression, Expression, Path]] = []

        def add_state(type: Type) -> Expression:
            state = self._add_leaf(op.name, type)
            state.control = state.loop = control
            control.states.append(state)
            return state

        def carry_value(type: Type, path: Path) -> Expression:
            initial = _select_element(tuple(operands[first:]), path)
            assert isinstance(initial, Expression)
            source = _trace_to_source(body, body.results[path[0]], path[1:])
            returned = body.by_name.get(source[0])
            is_constant = returned is not None and has_trait(returned, Trait.CONSTANT)
            is_kept = source == (params[path[0]].name, path[1:]) or (
                returned and is_constant and self._keys.get_key(returned, self._graph.module) == initial.key
            )
            # A token has no value to carry: the effects of one iteration are compared among themselves.
            if type == TOKEN or (not loop.forwards_results and is_kept):
                return initial
            carried.append((add_state(type), initial, path))
            return control.states[-1]

        state = _map_type(TupleType(body.result_types), carry_value)
        assert isinstance(state, tuple)
        if loop.condition is None:
            control.guards = tuple(get_leaves(tuple(operands[:first])))
            arguments, results = (add_state(body.params[0].type), *state), state
        else:
            condition, *forwarded = add_region(loop.condition, state)
            control.guards = tuple(get_leaves(condition))
            arguments = results = tuple(forwarded) if loop.forwards_results else state
        next_state = add_region(loop.body, arguments)
        for leaf, initial, path in carried:
            leaf.arguments = initial, *get_leaves(_select_element(next_state, path))
        return get_leaves(results)
