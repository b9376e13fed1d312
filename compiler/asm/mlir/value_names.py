"""Assigns the SSA names that the printer uses."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from passlens.compiler.ir import Op, Region, Results
from passlens.compiler.ir.types import VOID
from passlens.compiler.ops import REGISTRY, Trait, has_trait

NAME_ATTRIBUTE = "passlens.name"
NAMED_KINDS = ("gpu.launch", "lmhlo_gpu.gemm")
"""These operations have no result, so `NAME_ATTRIBUTE` stores their names."""


@dataclass
class Numbering:
    """Numbers values like mlir-opt: first those of a region, then each nested region from the next number."""

    keep_names: bool
    """Print every instruction's own name, not only those of library calls, fusions and kernels."""
    value_count: int = 0
    argument_count: int = 0
    conflict_count: int = 0
    hints: set[str] = field(default_factory=set)

    def create_nested(self) -> "Numbering":
        """Return the numbering of a nested region, which continues from the current counts."""
        return replace(self, hints=set())

    def name_region(self, region: Region, owner: Op | None, outer: Iterable["Numbering"]) -> dict[str, str]:
        """Return the printed name of each value in `region` of `owner`, avoiding the names in the `outer` scopes."""
        scopes = [self, *outer]
        names = {}
        hint = REGISTRY.parameter_hints.get(owner.kind, "") if owner else ""
        for param in region.params:
            names[param.name] = "%" + (
                param.name if self.keep_names else self._uniquify_hint(hint, scopes) or self._name_argument()
            )
        multi_result_ops = set()
        for op in region.ops:
            if op.kind == "get-tuple-element" and op.operands[0] in multi_result_ops:
                continue
            if isinstance(op.type, Results):
                multi_result_ops.add(op.name)
            if op.type != VOID or not isinstance(op.type, Results):
                names[op.name] = "%" + self._name_result(op, scopes)
        return names

    def _name_argument(self) -> str:
        self.argument_count += 1
        return f"arg{self.argument_count - 1}"

    def _name_result(self, op: Op, scopes: list["Numbering"]) -> str:
        if self.keep_names or has_trait(op, Trait.FUSION) or has_trait(op, Trait.LIBRARY):
            return op.name.replace("#", "_")
        if op.kind in REGISTRY.result_hints and (
            name := self._uniquify_hint(REGISTRY.result_hints[op.kind](op), scopes)
        ):
            return name
        self.value_count += 1
        return str(self.value_count - 1)

    def _uniquify_hint(self, hint: str, scopes: list["Numbering"]) -> str:
        name = hint
        while name and any(name in scope.hints for scope in scopes):
            name = f"{hint}_{self.conflict_count}"
            self.conflict_count += 1
        self.hints.add(name)
        return name
