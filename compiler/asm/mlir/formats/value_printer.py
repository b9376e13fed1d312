"""Formats the parts of an operation other than its regions: values, types and attributes."""

from collections.abc import Iterable, Sequence

from passlens.compiler.asm.mlir.attributes import format_attrs, format_dictionary
from passlens.compiler.asm.mlir.types import format_type, format_types
from passlens.compiler.ir import Module, Op, Type
from passlens.compiler.ir.types import unpack_type
from passlens.compiler.ops import DEFINITIONS


class ValuePrinter:
    def __init__(self, module: Module) -> None:
        self.dialect = "mhlo" if module.dialect == "mhlo" else "stablehlo"
        self._value_names: dict[str, str] = {}
        self._types: dict[str, Type] = {}
        self.indent = ""

    def format_value(self, name: str) -> str:
        """Return the printed name of the value `name`."""
        return self._value_names[name]

    def format_values(self, names: Iterable[str]) -> str:
        """Return the printed names of the values `names`, separated by commas."""
        return ", ".join([self._value_names[name] for name in names])

    def get_type(self, name: str) -> Type:
        """Return the type of the value `name`."""
        return self._types[name]

    def format_type(self, type: Type) -> str:
        """Return the text of `type` in the module's dialect."""
        return format_type(type, self.dialect)

    def format_types(self, types: Sequence[Type]) -> str:
        """Return the text of `types`, separated by commas."""
        return format_types(types, self.dialect)

    def format_results(self, types: Sequence[Type]) -> str:
        """Return the text of the result `types`, in parentheses unless there is exactly one."""
        return self.format_types(types) if len(types) == 1 else f"({self.format_types(types)})"

    def format_signature(self, op: Op) -> str:
        """Return the function type of `op`."""
        operands = self.format_types([self._types[name] for name in op.operands])
        return f"({operands}) -> {self.format_results(unpack_type(op.type))}"

    def format_attr_dict(self, op: Op, elided: Iterable[str] = (), keyword: str = "") -> str:
        """Return a space, `keyword` and the attributes of `op` except `elided`. The result is empty if none remain."""
        definition = DEFINITIONS.get(op.kind)
        declared = [attr for attr in definition.attrs if attr.name not in elided] if definition else []
        text = format_dictionary(sorted([*format_attrs(declared, op.attrs, self.dialect), *op.extra]))
        return f" {keyword}{text}" if keyword and text else text
