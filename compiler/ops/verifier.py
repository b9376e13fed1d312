"""Checks that a module is well formed: names, order, shapes and types."""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from weakref import WeakSet

from passlens.compiler.errors import InvalidIR
from passlens.compiler.ir import TOKEN, Module, Op, Region, TensorType, TupleType, Type
from passlens.compiler.ir.nodes import CALLING_ATTRS
from passlens.compiler.ir.types import (
    OpaqueType,
    is_future,
    is_static_unquantized,
    iter_leaves,
    pack_types,
    types_match,
)
from passlens.compiler.limits import NESTING
from passlens.compiler.ops.op_queries import dequantize_types

from .constraints import require, require_param_types, require_result_type, require_same_type
from .definition import OpDef, Trait
from .dialect import DEFINITIONS
from .op_queries import describe_unsupported, has_trait


class Verifier:
    """Caches verified regions and signatures, so that the next snapshot costs little more than its changes."""

    def __init__(self) -> None:
        self._signatures: set[Hashable] = set()
        self._regions: WeakSet[Region] = WeakSet()

    def verify_module(self, module: Module) -> None:
        """Raise InvalidIR if `module` is not well formed."""
        for function in module.functions.values():
            if not function.is_external:
                self._verify_region(function.body, {}, module, 0)
        if len(module.functions) > NESTING.value:
            _check_call_depth(module)

    def _verify_region(self, region: Region, outer: Mapping[str, Type], module: Module, depth: int) -> None:
        if region in self._regions:
            return
        types = {name: outer[name] for name in region.captures if name in outer} if outer else {}
        verified = self._signatures
        for op in region.params + region.ops:
            try:
                operands = tuple([types[name] for name in op.operands])
            except KeyError as missing:
                raise InvalidIR(f"the operand {missing} is not defined before this use", op.name) from None
            key = op.kind, op.type, operands, *op.attrs.values()
            if op.regions or key not in verified:
                self._verify_op(op, operands, types, module, depth)
                if CALLING_ATTRS.isdisjoint(op.attrs) and not op.extra:
                    verified.add(key)
            if op.name in types:
                raise InvalidIR("this name is defined twice", op.name)
            types[op.name] = op.type
        for name, declared in zip(region.results, region.result_types, strict=True):
            if name not in types:
                raise InvalidIR(f"the result '{name}' is not defined")
            if not types_match(types[name], declared):
                raise InvalidIR(f"it is {types[name]}, but is returned as {declared}", name)
        if not region.captures and not region.callees:
            self._regions.add(region)

    def _verify_op(
        self, op: Op, operands: tuple[Type, ...], scope: Mapping[str, Type], module: Module, depth: int
    ) -> None:
        try:
            if op.regions and depth >= NESTING.value:
                raise InvalidIR(NESTING.format_limit_error("the module"))
            for region in op.regions:
                self._verify_region(region, scope, module, depth + 1)
            if not CALLING_ATTRS.isdisjoint(op.attrs):
                _verify_call(op, operands, module)
            # A combiner's or a fusion's rule reads no more of its regions than their types.
            is_typed = op.regions and not op.extra and (has_trait(op, Trait.FUSION) or has_trait(op, Trait.COMBINERS))
            key = (
                (op.kind, op.type, operands, *op.attrs.values(), *map(_get_signature, op.regions)) if is_typed else None
            )
            if not describe_unsupported(op) and key not in self._signatures:
                verify_types(DEFINITIONS[op.kind], op, operands)
                self._signatures.update([key] if key else ())
        except InvalidIR as error:
            raise InvalidIR(error.message, error.instruction or op.name) from None


def _get_signature(region: Region) -> Hashable:
    return tuple([param.type for param in region.params]), region.result_types


def _check_call_depth(module: Module) -> None:
    """Limit the depth of the call graph. The evaluator applies the same limit to recursive functions."""
    calls = {name: function.body.callees for name, function in module.functions.items()}
    depths: dict[str, int] = {}
    with suppress(CycleError):
        for name in TopologicalSorter(calls).static_order():
            depths[name] = 1 + max((depths[callee] for callee in calls.get(name, ())), default=-1)
            if depths[name] > NESTING.value:
                raise InvalidIR(
                    NESTING.format_limit_error("the chain of calls"),
                    next(op.name for op in module.functions[name].body.ops if op.callees or op.regions),
                )


def _verify_call(op: Op, operands: tuple[Type, ...], module: Module) -> None:
    for name in op.callees:
        require(name in module.functions, f"there is no function '{name}'")
        if "callee" in op.attrs:
            require_param_types(module.functions[name].body, operands, f"function '{name}'")
            require_result_type(module.functions[name].body, op.type, f"function '{name}'")
    if "programs" in op.attrs:
        bodies = [module.functions[name].body for row in op.attrs["programs"] for name in row]
        param_types = TupleType(tuple(param.type for body in bodies for param in body.params))
        require_same_type(param_types, TupleType(operands), "programs' parameters and the operands")
        result_type = pack_types([type for body in bodies for type in body.result_types])
        require_same_type(result_type, op.type, "programs' results and the operation's")


def _is_opaque(type: Type) -> bool:
    if isinstance(type, OpaqueType):
        return type != TOKEN and not is_future(type)
    return not isinstance(type, TupleType) and type.dtype.kind == "opaque" and not type.dtype.quantization


def verify_types(definition: OpDef, op: Op, operands: tuple[Type, ...]) -> None:
    """Raise InvalidIR unless `op` and its `operands` types satisfy the arity and type inference of `definition`."""
    require(len(operands) in definition.arity, f"{op.kind} does not take {len(operands)} operands")
    if not any(role.endswith("*") for role in definition.regions):
        count = len(definition.regions)
        require(len(op.regions) == count, f"{op.kind} needs {count} regions, but has {len(op.regions)}")
    if not is_static_unquantized(TupleType((op.type, *operands))):
        op, operands = dequantize_types(op, operands)
    involved = [*iter_leaves(pack_types(operands)), *iter_leaves(op.type)]
    # HLO's structural operations accept any type; other dialects' rules read a type's shape and element type.
    is_structural = definition.has_trait(Trait.ANY_TYPES) and "." not in op.kind
    if not is_structural and any(map(_is_opaque, involved)):
        return
    if not definition.has_trait(Trait.ANY_TYPES):
        for type in (*operands, *iter_leaves(op.type)):
            require(isinstance(type, TensorType), f"{op.kind} works on tensors, not on {type}")
    if not definition.has_trait(Trait.DYNAMIC) and any(isinstance(t, TensorType) and not t.is_static for t in involved):
        return
    try:
        expected = definition.infer(op, *operands)
    except (AttributeError, AssertionError, IndexError, ValueError, ZeroDivisionError):
        # A rule assumes that its operands and result have the kinds of type that the operation is defined on.
        raise InvalidIR(f"{op.kind} cannot take {pack_types(operands)} and give {op.type}") from None
    require(types_match(expected, op.type), f"the result must be {expected}, but is declared {op.type}")
