"""An index of a module's instructions by name, with their parents, children and users."""

from functools import cached_property

from passlens.compiler.ir import Literal, Module, Op
from passlens.compiler.ops import Trait, has_trait

FUNCTION = "function"
"""The kind of the pseudo-instruction, named `@name`, whose region is a function's body."""
SCOPE = "scope"
"""The kind of the pseudo-instruction that groups a name scope. Its operands are the scope's external inputs."""


def get_defining_name(name: str) -> str:
    """Return the instruction that defines the value `name`: `pair` for `pair#1`."""
    return name.partition("#")[0]


def is_transparent(op: Op) -> bool:
    """Return whether `op` only wraps one single-result region, as a fusion does, so that edges can cross it."""
    if len(op.regions) != 1 or not has_trait(op, Trait.INLINE):
        return False
    return len(op.regions[0].params) == len(op.operands) and len(op.regions[0].results) == 1


class ModuleIndex:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.ops: dict[str, Op] = {}
        """In pre-order: a parent precedes its children."""
        self.parents: dict[str, str] = {}
        """Empty for a top-level entry. A shared region belongs to the first instruction that uses it."""
        self.children: dict[str, list[str]] = {}
        functions = sorted(module.functions.values(), key=lambda function: function.name != module.entry)
        for f in functions:
            self._add_op(Op(f"@{f.name}", FUNCTION, f.body.type, regions=(f.body,), extra=f.extra), "")
        for op in module.declarations:
            self._add_op(op, "")

    def _add_op(self, op: Op, parent: str) -> None:
        name = op.name
        if name in self.ops or "#" in name:
            return
        self.ops[name], self.parents[name] = op, parent
        self.children.setdefault(parent, []).append(name)
        for region in op.regions:
            for inner in region.params + region.ops:
                self._add_op(inner, name)

    @cached_property
    def users(self) -> dict[str, list[str]]:
        users: dict[str, list[str]] = {}
        for name, op in self.ops.items():
            for source in op.inputs if op.kind != FUNCTION else ():
                source_users = users.setdefault(get_defining_name(source), [])
                if name not in source_users[-1:]:
                    source_users.append(name)
        return users

    def get_region_results(self, owner: str) -> list[str]:
        """Return the instructions whose values the regions of the instruction or function `owner` return."""
        return [get_defining_name(name) for region in self.ops[owner].regions for name in region.results]

    def format_splat(self, name: str) -> str | None:
        """Return the value of instruction `name` as text if it is a splat constant or its broadcast, else None."""
        op = self.ops[name]
        if op.kind == "broadcast" and op.operands:
            op = self.ops[get_defining_name(op.operands[0])]
        value = op.attrs.get("value") if has_trait(op, Trait.CONSTANT) else None
        if not isinstance(value, Literal) or not value.is_splat:
            return None
        return f"{value.array.item():.6g}" if value.array.dtype.kind in "fc" else str(value.array.item())
