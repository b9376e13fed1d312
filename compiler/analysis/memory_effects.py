"""Which buffers an instruction may write, and whether it may print."""

from weakref import WeakKeyDictionary

from passlens.compiler.ir import MemRefType, Module, Op, Region
from passlens.compiler.ir.types import iter_leaves
from passlens.compiler.ops import DEFINITIONS, REGISTRY, Trait, has_trait

_PRINT_CACHE: WeakKeyDictionary[Region, bool] = WeakKeyDictionary()
"""The results of `may_print` for regions without calls, which snapshots share."""


def returns_buffer(op: Op) -> bool:
    """Return whether the type of `op` is or contains a memref."""
    return isinstance(op.type, MemRefType) or any(isinstance(type, MemRefType) for type in iter_leaves(op.type))


class MemoryEffects:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._written: dict[Region, set[str]] = {}
        self._prints: dict[Region, bool] = {}

    def _get_callee_body(self, op: Op) -> Region | None:
        """Return the kernel or callee body whose last parameters bind the last operands of `op`, or None."""
        if op.regions and has_trait(op, Trait.LAUNCH):
            return op.regions[0]
        callee = self._module.functions.get(op.attrs.get("callee", ""))
        return callee.body if callee and not callee.is_external else None

    def get_written_inputs(self, op: Op) -> list[str]:
        """Return the inputs of `op` that it may write if they are buffers."""
        captured = [
            name for region in op.regions for name in region.captures if name in self.get_written_values(region)
        ]
        if op.kind in DEFINITIONS and (indices := DEFINITIONS[op.kind].writes) is not None:
            return [*(op.operands[index] for index in (indices(op) if callable(indices) else indices)), *captured]
        if returns_buffer(op):
            return list(op.inputs)  # the result may alias any input and be written later
        if op.attrs.get("callee") in REGISTRY.external_functions:
            return []
        if body := self._get_callee_body(op):
            written = self.get_written_values(body)
            return [name for param, name in zip(body.params[::-1], op.operands[::-1]) if param.name in written]
        return [*op.operands, *captured]

    def get_written_values(self, region: Region) -> set[str]:
        """Return the names of the values that `region` may write, directly or through a view."""
        if region not in self._written:
            self._written[region] = {param.name for param in region.params}  # conservative during recursion
            names = set(() if region.terminator else region.results)  # successor blocks may write these
            for op in reversed(region.ops):
                is_written_view = op.name in names and has_trait(op, Trait.VIEW)
                names.update(op.operands[:1] if is_written_view else self.get_written_inputs(op))
            self._written[region] = names
        return self._written[region]

    def may_print(self, op: Op) -> bool:
        """Return whether `op`, its regions or its callees may write to standard output."""
        external = REGISTRY.external_functions.get(op.attrs.get("callee", ""))
        if has_trait(op, Trait.PRINTS) or (external and external.prints):
            return True
        bodies = op.regions or [self._module.functions[name].body for name in op.callees]
        return bool(bodies) and any(map(self._may_print_in, bodies))

    def _may_print_in(self, region: Region) -> bool:
        if not region.callees:
            if region not in _PRINT_CACHE:
                _PRINT_CACHE[region] = any(map(self.may_print, region.ops))
            return _PRINT_CACHE[region]
        if region not in self._prints:
            self._prints[region] = False
            self._prints[region] = any(map(self.may_print, region.ops))
        return self._prints[region]
