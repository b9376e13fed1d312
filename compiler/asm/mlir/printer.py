"""Prints MLIR modules."""

from collections.abc import Sequence
from dataclasses import replace

from passlens.compiler.asm.backend_config import TARGETS, format_backend_config, get_outer_attrs
from passlens.compiler.dialects.mlir.symbol_table import ForeignFunction
from passlens.compiler.ir import Function, Module, Op, Region, Results
from passlens.compiler.ir.types import unpack_type
from passlens.compiler.ops import DEFINITIONS, REGISTRY, OpDef, Trait

from .attributes import CODEC, format_attrs, format_dictionary, format_symbol
from .blocks import split_blocks
from .formats.assembly_format import format_by_template
from .formats.value_printer import ValuePrinter
from .formats.verbatim import fill_template
from .literals import quote_string
from .value_names import NAME_ATTRIBUTE, NAMED_KINDS, Numbering

# MHLO is printed as it was in 2022, when few of its operations had a custom form.
_CUSTOM_IN_MHLO = ("constant", "reduce", "reduce-precision", "while", "tuple", "get-tuple-element", "custom-call")
_RETURNS = {"fusion": "mhlo.return", "sdy.manual_computation": "sdy.return"}


def format_mlir(module: Module, keep_names: bool) -> str:
    """Return `module` as MLIR text, with the instructions' own names if `keep_names` is set."""
    return Printer(module, keep_names).format_module()


class Printer(ValuePrinter):
    def __init__(self, module: Module, keep_names: bool) -> None:
        super().__init__(module)
        self._module = module
        self.keep_names = keep_names
        self._numberings: list[Numbering] = []
        self._container = ""
        self._functions: dict[str, list[Function]] = {}
        """The functions by symbol prefix."""
        for function in module.functions.values():
            self._functions.setdefault(getattr(function, "container", ""), []).append(function)

    def format_module(self) -> str:
        """Return the text of the module, with its aliases and resources."""
        module = self._module
        aliases = module.sources.tables.splitlines()
        location_aliases = [line for line in aliases if line.startswith("#loc")]
        other_aliases = [line for line in aliases if not line.startswith("#loc")]
        name = f" {format_symbol(module.name)}" if module.name else ""
        header = f"module{name}{' attributes' * bool(module.extra)}{format_dictionary(module.extra)} {{"
        self.indent = "  "
        self._enter_region(Region((), module.declarations, (), ()), None)
        body = [*self._format_statements(module.declarations), *map(self._format_function, self._functions.pop("", ()))]
        text = "\n".join([*other_aliases, header, *body, "}", *location_aliases]) + "\n"
        return f"{text}\n{module.resources}\n" if module.resources and "dense_resource<" in text else text

    def format_param(self, op: Op) -> str:
        """Return the declaration of the parameter `op`: its name, type, attributes and location."""
        # A parameter cannot reference a location alias that is defined later, so its name is inlined.
        scope = self._module.sources.resolve_location(op.location).scope if "#" in op.location else ""
        location = f" loc({quote_string(scope)})" if scope else "" if "#" in op.location else _format_location(op)
        return f"{self._value_names[op.name]}: {self.format_type(op.type)}{format_dictionary(op.extra)}{location}"

    def _enter_region(self, region: Region, owner: Op | None) -> None:
        numbering = self._numberings[-1].create_nested() if self._numberings else Numbering(self.keep_names)
        self._value_names |= numbering.name_region(region, owner, self._numberings)
        self._numberings.append(numbering)
        self._types.update((op.name, op.type) for op in region.params + region.ops)

    def format_region(
        self, region: Region, owner: Op | None, with_label: bool = False, elide_terminator: bool = False
    ) -> str:
        """Return the text of `region` of `owner`, and name its parameters.

        `with_label` declares them in a block label, and `elide_terminator` omits a terminator without operands.
        """
        blocks = split_blocks(region)
        successor_ops = tuple(op for block in blocks[1:] for op in block.params + block.ops)
        self._enter_region(replace(region, ops=blocks[0].ops + successor_ops) if successor_ops else blocks[0], owner)
        outer, self.indent = self.indent, self.indent + "  "
        lines = []
        for index, block in enumerate(blocks):
            if index or (with_label and block.params):
                params = f"({', '.join(map(self.format_param, block.params))})" if block.params else ""
                lines.append(f"{outer}^bb{index}{params}:")
            lines += self._format_statements(block.ops)
            if owner and "container" in owner.attrs:
                lines += map(self._format_function, self._functions.pop(owner.attrs["container"], ()))
            if block.terminator and (block.results or not elide_terminator or len(blocks) > 1):
                lines.append(self.indent + self._format_terminator(block, owner))
        self.indent = outer
        self._numberings.pop()
        return "\n".join(["{", *lines, outer + "}"])

    def _format_terminator(self, region: Region, owner: Op | None) -> str:
        name, values = region.terminator, region.results
        if name == "return" and owner is not None:
            name = _RETURNS.get(owner.kind, f"{self.dialect}.return")
        if name == "scf.condition":
            name, values = f"{name}({self.format_value(values[0])})", values[1:]
        types = self.format_types([self._types[value] for value in values])
        if name in ("mhlo.return", "lmhlo.terminator"):
            return f'"{name}"({self.format_values(values)}) : ({types}) -> ()'
        return f"{name} {self.format_values(values)} : {types}" if values else name

    def _format_function(self, function: Function) -> str:
        foreign = function if isinstance(function, ForeignFunction) else ForeignFunction(function.name, function.body)
        self._container = foreign.container
        outer, self._numberings = self._numberings, [Numbering(self.keep_names)]
        body = "" if function.is_external else " " + self.format_region(function.body, None)
        self._numberings = outer
        params = [
            self.format_type(op.type) + format_dictionary(op.extra) if function.is_external else self.format_param(op)
            for op in function.body.params
        ]
        memory = ""
        for keyword, count in (("private", foreign.private), ("workgroup", foreign.shared)):
            if count:
                memory, params = f" {keyword}({', '.join(params[-count:])}){memory}", params[:-count]
        types = function.body.result_types
        extras = function.result_extra or ((),) * len(types)
        results = ", ".join(self.format_type(type) + format_dictionary(extra) for type, extra in zip(types, extras))
        arrow = "" if not types else f" -> {results}" if len(types) == 1 and not any(extras) else f" -> ({results})"
        name = format_symbol(function.name.removeprefix(foreign.container))
        head = " ".join(filter(None, [foreign.op_name, function.visibility, name]))
        attributes = " attributes" * bool(function.extra) + format_dictionary(function.extra)
        return f"{self.indent}{head}({', '.join(params)}){arrow}{memory}{foreign.keywords}{attributes}{body}"

    def _format_statements(self, ops: Sequence[Op]) -> list[str]:
        lines = []
        for op in ops:
            if op.kind == "get-tuple-element" and isinstance(self._types[op.operands[0]], Results):
                self._value_names[op.name] = f"{self._value_names[op.operands[0]]}#{op.attrs['index']}"
                continue
            if op.kind in NAMED_KINDS:
                op = replace(op, extra=(*op.extra, (NAME_ATTRIBUTE, quote_string(op.name))))
            count = len(unpack_type(op.type))
            result = "" if not count else f"{self._value_names[op.name]}{f':{count}' * (count > 1)} = "
            lines.append(f"{self.indent}{result}{self._format_operation(op)}{_format_location(op)}")
        return lines

    def get_op_name(self, definition: OpDef) -> str:
        """Return the MLIR name of `definition` in the module's dialect."""
        return definition.mlir.replace("stablehlo.", f"{self.dialect}.")

    def _format_operation(self, op: Op) -> str:
        definition = DEFINITIONS.get(op.kind)
        if "template" in op.attrs:
            return fill_template(self, op, self.format_region)
        if self._container and "callee" in op.attrs:
            op = replace(op, attrs={**op.attrs, "callee": op.attrs["callee"].removeprefix(self._container)})
        if definition is None:
            return self._format_generic(op, op.kind)
        if definition.traits & Trait.LIBRARY:
            return self._format_library_call(op, definition)
        name, custom = self.get_op_name(definition), None
        if name == "func.call" and len(self._numberings) == 2:
            name = "call"  # `func` is the default dialect directly inside a function
        is_simple = definition.has_trait(Trait.ELEMENTWISE) and not definition.attrs
        has_form = not name.startswith("mhlo.") or is_simple or op.kind in _CUSTOM_IN_MHLO
        if has_form and not (op.extra and _has_verbatim_declared_attr(op, definition)):
            if op.kind in REGISTRY.printers:
                custom = REGISTRY.printers[op.kind](self, op)
            elif definition.syntax is not None and not op.regions:
                custom = format_by_template(self, op, definition)
        return self._format_generic(op, name) if custom is None else name + custom

    def _format_generic(self, op: Op, name: str) -> str:
        regions = ", ".join(self.format_region(region, op, with_label=True) for region in op.regions)
        definition = DEFINITIONS.get(op.kind)
        dialect = "mhlo" if name.startswith("mhlo.") else self.dialect
        entries = sorted(
            dict([*format_attrs(definition.attrs if definition else (), op.attrs, dialect), *op.extra]).items()
        )
        operands = f'"{name}"({self.format_values(op.operands)})'
        if "successors" in op.attrs:
            operands += f"[{', '.join(f'^bb{index}' for index in op.attrs['successors'])}]"
        return f"{operands}{f' ({regions})' * bool(regions)}{format_dictionary(entries)} : {self.format_signature(op)}"

    def _format_library_call(self, op: Op, definition: OpDef) -> str:
        config = format_backend_config(op, [self._types[name] for name in op.operands])
        entries = [
            *format_attrs(get_outer_attrs(definition), op.attrs, self.dialect),
            ("backend_config", quote_string(config)),
        ]
        call = f"{self.dialect}.custom_call {format_symbol(TARGETS[op.kind])}({self.format_values(op.operands)})"
        return f"{call}{format_dictionary(sorted([*entries, *op.extra]))} : {self.format_signature(op)}"


def _has_verbatim_declared_attr(op: Op, definition: OpDef) -> bool:
    """Return whether a declared attribute of `op` is preserved verbatim, which only the generic form can print."""
    keys = {key for attr in definition.attrs for key in CODEC.get_path(attr)[:1]}
    return any(key in keys for key, _ in op.extra)


def _format_location(op: Op) -> str:
    return f" loc({op.location})" if op.location else ""
