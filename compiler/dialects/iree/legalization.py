"""Turns an IREE program into functions of tensors, which the checker treats like any other.

Calls, dispatches and initializers are inlined. A global or a dispatch's binding is a variable, whose loads are replaced
by the value stored last. A buffer view is the tensor that it is imported as. So a pass that only outlines, hoists or
annotates leaves the legalized program structurally equal.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from passlens.compiler.dialects.mlir.loops.cf import BLOCKS
from passlens.compiler.dialects.mlir.view_shapes import INDEX_TYPE, SLICE_ATTRS
from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import DYNAMIC, Attrs, Function, Literal, Module, Op, OpaqueType, Region, TensorType, Type
from passlens.compiler.ir.nodes import NO_ATTRS
from passlens.compiler.ir.types import get_dtype, get_shape, pack_types, unpack_type
from passlens.compiler.limits import INSTRUCTIONS, NESTING
from passlens.compiler.ops import Array, Dialect

from .ops import BINDING_LOADS, BINDING_STORES, FORWARDING_KINDS, select_operands

dialect = Dialect()

_BUFFER_VIEW = OpaqueType("!hal.buffer_view")
_BINDING_TYPES = ("!iree_tensor_ext.dispatch.tensor", "!flow.dispatch.tensor")
_IREE_PREFIXES = ("util.", "flow.", "hal.", "iree_")
_LATER_PREFIXES = ("stream.", "hal.executable", "vm.")
_IGNORED_ATTRS = ("lowering_config", "compilation_info", "root_op")


@dataclass
class _Variable:
    description: str
    value: Op | None
    depth: int
    """The nesting depth of the region in which it may be stored."""


type _Scope = dict[str, Any]
"""For each value of the original, its legalized instruction, its variable, or the list of its results."""


class _Inliner:
    """Builds the body of one legalized function."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._name_counts = Counter[str]()
        self._regions: list[list[Op]] = [[]]
        self._call_depth = self._op_count = 0
        self._globals = {op.attrs["symbols"][0]: op for op in module.declarations if op.kind == "util.global"}
        self._variables: dict[str, _Variable] = {}

    def _generate_name(self, name: str) -> str:
        """Return `name` at its first use, so that findings name the original instruction."""
        self._name_counts[name] += 1
        self._op_count += 1
        if self._op_count > INSTRUCTIONS.value:
            raise CannotExecute(INSTRUCTIONS.format_limit_error("the module, with its calls inlined,"))
        return name if self._name_counts[name] == 1 else f"{name}#copy{self._name_counts[name]}"

    def _emit_op(
        self,
        origin: Op,
        kind: str,
        type: Type,
        operands: Sequence[Op],
        attrs: Attrs = NO_ATTRS,
        regions: Sequence[Region] = (),
    ) -> Op:
        if not all(isinstance(operand, Op) for operand in operands):
            raise CannotExecute(f"Passlens does not know how to execute '{kind}' on a binding ({origin.name})")
        extra = [x for x in origin.extra if kind == origin.kind and "." not in x[0] and x[0] not in _IGNORED_ATTRS]
        names = tuple(operand.name for operand in operands)
        op = Op(self._generate_name(origin.name), kind, type, names, attrs, (*regions,), (*extra,), origin.location)
        self._regions[-1].append(op)
        return op

    def declare_param(self, param: Op, type: Type) -> Op:
        """Return a copy of `param` that has `type` and a unique name."""
        return replace(param, name=self._generate_name(param.name), type=type, extra=())

    def _inline_region(self, region: Region, args: Sequence[Any], scope: _Scope) -> list[Op]:
        self._call_depth += 1
        if self._call_depth > NESTING.value:
            raise CannotExecute(NESTING.format_limit_error("the chain of calls"))
        scope.update(zip((param.name for param in region.params), args, strict=True))
        for op in region.ops:
            try:
                scope[op.name] = self._legalize_op(op, [scope[name] for name in op.operands], scope)
            except (ValueError, LookupError, AttributeError, TypeError):
                # IREE's operations are not verified.
                raise CannotExecute(f"Passlens does not know this form of '{op.kind}' ({op.name})") from None
        self._call_depth -= 1
        return [scope[name] for name in region.results]

    def inline_function(self, function: Function, args: Sequence[Any]) -> list[Op]:
        """Append the body of `function` on `args`, and return its results."""
        if function.is_external:
            raise CannotExecute(f"the function @{function.name} has no body")
        return self._inline_region(function.body, args, {})

    def run_initializers(self) -> None:
        """Append the bodies of the module's initializers."""
        for op in self._module.declarations:
            if op.kind == "util.initializer":
                self._inline_region(op.regions[0], (), {})

    def finish_region(self, original: Region, params: Sequence[Op], results: Sequence[Op]) -> Region:
        """Return the innermost region under construction, with `params` and `results`."""
        if not all(isinstance(result, Op) for result in results):
            raise CannotExecute("Passlens does not know how to return a binding from a region")
        terminator = "return" if original.terminator.startswith(_IREE_PREFIXES) else original.terminator
        names, types = tuple(op.name for op in results), tuple(op.type for op in results)
        return Region(tuple(params), tuple(self._regions.pop()), names, types, original.name, terminator)

    def _legalize_region(self, region: Region, scope: _Scope) -> Region:
        params = [self.declare_param(param, param.type) for param in region.params]
        self._regions.append([])
        return self.finish_region(region, params, self._inline_region(region, params, scope))

    def _get_global(self, op: Op) -> _Variable:
        name = op.attrs["symbols"][0]
        if name not in self._globals:
            raise CannotExecute(f"there is no global @{name} in the log; add --mlir-print-ir-module-scope")
        return self._variables.setdefault(name, _Variable(f"the global @{name}", None, 1))

    def _load_global(self, op: Op) -> Op:
        variable, dtype = self._get_global(op), get_dtype(op.type)
        value = self._globals[op.attrs["symbols"][0]].attrs["value"]
        if not variable.value and (dtype is None or DYNAMIC in get_shape(op.type)):
            raise CannotExecute(f"Passlens does not know the initial value of {variable.description}")
        return variable.value or self._emit_op(
            op, "arith.constant", op.type, (), {"value": value or Literal(0, op.dtype)}
        )

    def _store_variable(self, op: Op, variable: _Variable, value: Op) -> None:
        if len(self._regions) != variable.depth:
            raise CannotExecute(f"{op.name} stores to {variable.description} inside a loop or a branch")
        variable.value = value

    def _find_exported_function(self, op: Op) -> Function:
        executable, export = op.attrs["symbols"]
        for name, function in self._module.functions.items():
            if name.startswith(f"{executable}::") and name.endswith(f"::{export}") and name.count("::") == 2:
                return function
        raise CannotExecute(f"{op.name} dispatches @{executable}::@{export}, which the module does not define")

    def _inline_dispatch(self, op: Op, operands: Sequence[Op]) -> list[Op]:
        """The body takes the operands, and then a binding for each result that is not tied to one of them."""
        body = op.regions[0] if op.regions else self._find_exported_function(op).body
        arguments, depth = select_operands(op, operands, "("), len(self._regions)
        args: list[Any] = [
            _Variable(param.name, value, depth) if str(param.type).startswith(_BINDING_TYPES) else value
            for param, value in zip(body.params, arguments)
        ]
        names, results = select_operands(op, op.operands, "("), []
        for index, type in enumerate(unpack_type(op.type)):
            if tied := select_operands(op, op.operands, f"tied {index}"):
                # The text names the tied operand by its value, which may be passed several times.
                positions = [i for i, name in enumerate(names) if name == tied[0] and i not in results]
                results.append(min(positions, key=lambda i: "<readonly" in str(body.params[i].type)))
            else:
                empty = self._emit_op(op, "tensor.empty", type, select_operands(op, operands, f"sizes {index}"))
                results.append(len(args))
                args.append(_Variable(body.params[len(args)].name, empty, depth))
        initial_values = {i: arg.value for i, arg in enumerate(args) if isinstance(arg, _Variable) and i not in results}
        self._inline_region(body, args, {})
        if overwritten := next((args[i] for i, value in initial_values.items() if args[i].value is not value), None):
            raise CannotExecute(f"{op.name} stores to {overwritten.description}, which is not one of its results")
        return [args[index].value for index in results]

    def _access_binding(self, op: Op, operands: Sequence[Any]) -> Op:
        *stored, variable = select_operands(op, operands, "")
        attrs, indices = {x.name: op.attrs[x.name] for x in SLICE_ATTRS}, select_operands(op, operands, "[")
        whole, tile_type = variable.value, stored[0].type if stored else op.type
        value: Op
        if not attrs["sizes"] or (
            (attrs["sizes"], tile_type) == (whole.shape, whole.type)
            and (set(attrs["offsets"]), set(attrs["strides"])) == ({0}, {1})
        ):
            value = stored[0] if stored else whole
        elif stored:
            value = self._emit_op(op, "tensor.insert_slice", whole.type, [stored[0], whole, *indices], attrs)
        else:
            value = self._emit_op(op, "tensor.extract_slice", op.type, [whole, *indices], attrs)
        if stored:
            self._store_variable(op, variable, value)
        return value

    def _declare_shapes(self, op: Op, operands: Sequence[Op], values: Sequence[Op]) -> Any:
        """Return `values` as the results of `op`, each checked against the shape that `op` declares for it."""
        results = list(values)
        for index, (value, type) in enumerate(zip(values, unpack_type(op.type), strict=True)):
            if isinstance(type, TensorType):
                if get_dtype(value.type) is not type.dtype:
                    raise CannotExecute(f"{op.name} reinterprets {value.type} as {type}")
                sizes = select_operands(op, operands, f"sizes {index}")
                if sizes or (type.is_static and value.type != type):
                    roles = ("", *["sizes 0"] * len(sizes))
                    results[index] = self._emit_op(op, "flow.tensor.tie_shape", type, [value, *sizes], {"roles": roles})
        return results[0] if len(results) == 1 else results

    def _legalize_op(self, op: Op, operands: list[Any], scope: _Scope) -> Any:
        def get_operands(role: str) -> list[Any]:
            return select_operands(op, operands, role)

        kind, type, attrs = op.kind, op.type, dict(op.attrs)
        if kind.startswith(_IREE_PREFIXES) and "roles" in attrs:
            attrs["template"] = None
        match kind:
            case "get-tuple-element" if isinstance(operands[0], list):
                return operands[0][attrs["index"]]
            case "util.call" | "func.call":
                args = get_operands("(") if kind == "util.call" else operands
                results = self.inline_function(self._module.functions[attrs["callee"]], args)
                return results[0] if len(results) == 1 else results
            case "flow.dispatch.region":
                return self._declare_shapes(op, operands, self._inline_region(op.regions[0], (), scope))
            case "flow.dispatch" | "flow.dispatch.workgroups":
                return self._declare_shapes(op, operands, self._inline_dispatch(op, operands))
            case "util.global.load":
                return self._load_global(op)
            case "util.global.store":
                return self._store_variable(op, self._get_global(op), *get_operands(""))
            case "util.unfoldable_constant" | "flow.tensor.constant":
                return self._emit_op(op, "arith.constant", type, (), {"value": attrs["value"]})
            case "flow.tensor.empty" | "flow.tensor.splat":
                return self._emit_op(op, kind.removeprefix("flow."), type, get_operands("") + get_operands("sizes 0"))
            case "hal.buffer_view.dim":
                axis = Literal(int(attrs["words"][0]), INDEX_TYPE.dtype)
                index = self._emit_op(op, "arith.constant", INDEX_TYPE, (), {"value": axis})
                return self._emit_op(op, "tensor.dim", type, [*operands, index])
            case _ if kind in BINDING_LOADS + BINDING_STORES:
                return self._access_binding(op, operands)
            case _ if kind in FORWARDING_KINDS:
                return self._declare_shapes(op, operands, get_operands(""))
        regions = [self._legalize_region(region, scope) for region in op.regions]
        if kind == BLOCKS:
            type = next((pack_types(region.result_types) for region in regions if region.terminator), type)
        elif kind == "get-tuple-element":
            type = operands[0].type.elements[attrs["index"]]
        return self._emit_op(op, kind, type, operands, attrs, regions)


def _iter_nested_ops(region: Region) -> Iterator[Op]:
    for op in region.ops:
        yield op
        for nested in op.regions:
            yield from _iter_nested_ops(nested)


def list_imported_inputs(function: Function) -> list[tuple[str, Type]]:
    """Return the name of each parameter of `function`, with the tensor type that it is imported as or else its own."""
    ops = _iter_nested_ops(function.body)
    imports = {name: op.type for op in ops if op.kind == "hal.tensor.import" for name in op.operands[:1]}
    return [(param.name, imports.get(param.name, param.type)) for param in function.body.params]


class ProgramAdapter:
    """Legalizes the successive snapshots of one program."""

    def __init__(self, inputs: Sequence[Array] | None, is_traced: bool) -> None:
        """A trace without `inputs` runs every public function. Otherwise only the module's entry runs, once."""
        self._runs_all = is_traced and inputs is None
        self._param_types: dict[tuple[str, int], Type] = {}
        """By function and index. An argument loses its import, and so its type, once it is unused."""
        self._is_stateful: bool | None = None
        self._has_ended = False

    def _declare_params(self, inliner: _Inliner, function: Function) -> list[Op]:
        params = []
        for index, (param, (_, type)) in enumerate(zip(function.body.params, list_imported_inputs(function))):
            if type != _BUFFER_VIEW:
                self._param_types[function.name, index] = type
            params.append(inliner.declare_param(param, self._param_types.get((function.name, index), type)))
        return params

    def _legalize_entries(self, module: Module, entries: Sequence[Function]) -> Function:
        """Return a function that calls `entries` in order; twice if they have state, so that its faults show."""
        inliner = _Inliner(module)
        params = [self._declare_params(inliner, entry) for entry in entries]
        inliner.run_initializers()
        calls = list(zip(entries, params)) * (2 if self._is_stateful and self._runs_all else 1)
        results = [result for entry, args in calls for result in inliner.inline_function(entry, args)]
        body = inliner.finish_region(entries[0].body, [param for group in params for param in group], results)
        return Function(entries[0].name, body)

    def __call__(self, module: Module) -> Module:
        """Return `module` as functions that take and return tensors, and have no globals."""
        entries = module.entries
        kinds = [op.kind for op in (*module.declarations, *(op for f in entries for op in f.body.ops))]
        self._has_ended |= any(kind.startswith(_LATER_PREFIXES) for kind in kinds)
        if self._has_ended or not entries:
            raise CannotExecute("IREE programs are checked up to their conversion to the stream dialect")
        if module.entry and self._runs_all:
            called = module.find_reachable_functions(frozenset([module.entry]))
            entries += [
                function for function in module.functions.values() if function.is_public and function not in called
            ]
        if self._is_stateful is None:
            self._is_stateful = any(op.kind == "util.global.store" for op in module.iter_ops())
        groups = [entries] if self._is_stateful else [[entry] for entry in entries]
        functions = {group[0].name: self._legalize_entries(module, group) for group in groups}
        entry = next(iter(functions)) if len(functions) == 1 else None
        return replace(module, functions=functions, entry=entry, declarations=())


dialect.entry_adapters.add_entry(ProgramAdapter, "util.func", "util.global")
dialect.entry_inputs.add_entry(list_imported_inputs, "util.func")
