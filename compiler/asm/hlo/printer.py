"""Prints HLO text that XLA's parser accepts."""

from collections.abc import Iterator

from passlens.compiler.asm.backend_config import TARGETS, format_backend_config, get_outer_attrs
from passlens.compiler.ir import Module, NameUniquer, Op, Region, TensorType
from passlens.compiler.ir.dtypes import PRED
from passlens.compiler.ir.names import get_stem, sanitize_name
from passlens.compiler.ops import DEFINITIONS, Trait

from .attributes import format_attrs, format_constant, quote_string
from .instruction_parser import NAME
from .shapes import format_shape


def format_hlo(module: Module) -> str:
    """Return `module` as HLO text."""
    return _Printer(module).format_module()


class _Printer:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._names = {function.body: name for name, function in module.functions.items()}
        self._used_names = set(module.functions)
        self._namer = NameUniquer([*self._used_names, *(region.name for region in module.regions)])
        self._visited: set[Region] = set()
        self._chunks: list[str] = []
        self._attrs_cache: dict[tuple[str, int], dict[str, str]] = {}

    def format_module(self) -> str:
        module = self._module
        header = "".join(f", {key}={value}" for key, value in module.extra)
        self._chunks += filter(None, [f"HloModule {module.name}{header}", module.sources.tables])
        for name in sorted(module.functions, key=lambda name: name == module.entry):
            self._emit_computation(module.functions[name].body)
        return "\n\n".join(self._chunks) + "\n"

    def _emit_computation(self, region: Region) -> str:
        """Emit `region` once, after the computations that it calls, and return its name."""
        if region not in self._names:
            is_unused = region.name and region.name not in self._used_names
            self._names[region] = (
                region.name
                if is_unused
                else self._namer.generate_name(sanitize_name(get_stem(region.name or "region")))
            )
            self._used_names.add(self._names[region])
        name = self._names[region]
        if region not in self._visited:
            self._visited.add(region)
            body = "\n".join(self._format_instructions(region))
            params = ", ".join(f"{param.name}: {param.type}" for param in region.params)
            entry = "ENTRY " if name == self._module.entry else ""
            # XLA compares a signature with the instructions' shapes, whose bounds the types lack.
            signature = f" ({params}) -> {region.type}" if region.is_static_unquantized else ""
            self._chunks.append(f"{entry}%{name}{signature} {{\n{body}\n}}")
        return name

    def _format_instructions(self, region: Region) -> Iterator[str]:
        root = region.results[0]
        printed_names: dict[str, str] = {}
        for number, op in enumerate(region.params + region.ops):
            if op.kind == "parameter":
                arguments = str(number)
            elif op.kind == "constant":
                arguments = format_constant(op.attrs["value"], op.type)
            else:
                arguments = ", ".join([printed_names[name] for name in op.operands])
            opcode = "custom-call" if op.kind in TARGETS else op.kind
            tail = "".join(
                [f", {key}={value}" for key, value in self._format_attributes(op, region, printed_names).items()]
            )
            # Only recent releases of XLA parse inline tuple elements such as `%pair#1`.
            printed_names[op.name] = name = "%" + op.name.replace("#", "-element")
            root_marker = "ROOT " if op.name == root else ""
            yield f"  {root_marker}{name} = {format_shape(op.type, op.layout)} {opcode}({arguments}){tail}"

    def _format_attributes(self, op: Op, region: Region, printed_names: dict[str, str]) -> dict[str, str]:
        definition = DEFINITIONS.get(op.kind)
        entries: dict[str, str] = {}
        config = None
        if definition and definition.traits & Trait.LIBRARY:
            entries = {
                **format_attrs(get_outer_attrs(definition), op.attrs),
                "custom_call_target": quote_string(TARGETS[op.kind]),
            }
            config = format_backend_config(op, [region.by_name[name].type for name in op.operands])
        elif definition and op.attrs and op.kind != "constant":
            key = op.kind, id(op.attrs)
            if key not in self._attrs_cache:
                self._attrs_cache[key] = format_attrs(definition.attrs, op.attrs)
            entries = dict(self._attrs_cache[key])
            if "callee" in op.attrs:
                self._emit_computation(self._module.functions[op.attrs["callee"]].body)
        if op.regions:
            entries |= self._format_called_computations(op, region)
        entries.update(op.extra)
        if "control-predecessors" in entries:
            # A pass may have removed some predecessors.
            names = [
                printed_names[name] for name in NAME.findall(entries["control-predecessors"]) if name in printed_names
            ]
            entries["control-predecessors"] = f"{{{', '.join(names)}}}"
        if op.location:
            entries["metadata"] = f"{{{op.location}}}"
        if config is not None:
            entries["backend_config"] = quote_string(config)
        return entries

    def _format_called_computations(self, op: Op, region: Region) -> dict[str, str]:
        names = [f"%{self._emit_computation(nested)}" for nested in op.regions]
        if op.kind == "conditional" and region.by_name[op.operands[0]].type == TensorType(PRED):
            return {"true_computation": names[0], "false_computation": names[1]}
        roles = op.attrs.get("roles") or [(r, len(names) if "*" in r else 1) for r in DEFINITIONS[op.kind].regions]
        entries = {}
        for role, count in roles:
            text, names = ", ".join(names[:count]), names[count:]
            entries[role.rstrip("*")] = f"{{{text}}}" if role.endswith("*") else text
        return entries
