"""Parses MLIR operations and regions, and gives each value a friendly name."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from passlens.compiler.asm.scanner import STRING
from passlens.compiler.ir import Elided, Op, Region, Results, Type, create_element_op
from passlens.compiler.ir.nodes import NO_ATTRS
from passlens.compiler.ir.types import pack_types, types_match, unpack_type
from passlens.compiler.limits import INSTRUCTIONS, NESTING
from passlens.compiler.ops import DEFINITIONS, MLIR_DEFINITIONS, REGISTRY, get_label

from .attributes import CODEC, find_mesh_definitions, parse_mesh_axes_groups
from .blocks import LABEL, join_blocks
from .formats.assembly_format import parse_by_template
from .formats.operation_state import OperationState
from .formats.unregistered_ops import parse_unregistered_op, peek_symbol_name
from .formats.value_parser import Param, ValueParser
from .formats.verbatim import Placeholder, create_template
from .literals import resolve_resource
from .types import parse_types
from .value_names import NAME_ATTRIBUTE

OPERATION = re.compile(r'"([\w.$\-]+)"|[A-Za-z_][\w.$]*')
_RESULT = re.compile(r"%([\w.$\-]+)(?:\s*:\s*(\d{1,6}))?")
_ANY_VALUE = re.compile(r"(%[\w.$\-]+(?:#\d+)?)")
_BLOB = re.compile(rf'(?<![\w.$\-])([\w.$\-]++|{STRING})\s*:\s*"0x(\w*+)"')
_UNREGISTERED_TERMINATOR = re.compile(
    r"(?:(?: +%[\w.$\-#]+,?)+ *:[^\n{]*| *loc\(.*)?\s*[}^]|\([^()\n]*\) *:[^\n{]*\s*[}^]"
)
VARIANT = ".variant"
"""The name suffix of a registered operation whose syntax is not supported."""


class Block(NamedTuple):
    params: list[Op]
    ops: list[Op]
    terminator: OperationState | None


class _Line(NamedTuple):
    """A parsed single-line operation, cached independently of its operand names."""

    op: Op
    stem: str
    operand_types: list[Type]


class Parser(ValueParser):
    def __init__(self, text: str, file: str, opaque_kinds: frozenset[str] = frozenset()) -> None:
        """Create a parser for `text`. Operations of `opaque_kinds` are preserved verbatim, like unregistered ones."""
        super().__init__(text, file)
        self.dialects: set[str] = set()
        self.opaque_kinds = opaque_kinds
        self.current_kind = ""
        """The kind of the operation that is being parsed, excluding its regions."""
        self.container: str | None = ""
        """The prefix of the symbols defined in this scope, such as `kernels::`. None inside a function."""
        self.prefix = ""
        """The prefix of the symbols referenced in this scope."""
        self.parse_function: Callable[[], bool] = bool
        """Parses a function if one starts at the cursor, and returns whether it did."""
        self._region_depth = self._unregistered_depth = 0
        self._shadowed: list[tuple[str, Sequence[str] | None]] = []
        self._lines: dict[tuple[str, ...], _Line] = {}

    @cached_property
    def blobs(self) -> dict[str, str]:
        """The file's resources in hexadecimal, by name. They follow the constants that reference them."""
        return dict(_BLOB.findall(self.text.partition("dialect_resources")[2]))

    @cached_property
    def _meshes(self) -> dict[str, str]:
        return find_mesh_definitions(self.text)

    def _resolve_replica_groups(self, state: OperationState) -> None:
        """Replace `replica_groups` that name axes of a mesh by the device groups that they denote."""
        text = state.raw.get("replica_groups", "")
        if ".replica_group_mesh_axes<" in text and (groups := parse_mesh_axes_groups(text, self._meshes)):
            state.attrs["replica_groups"] = groups
            del state.raw["replica_groups"]

    def _bind_name(self, source_name: str, names: Sequence[str]) -> None:
        self._shadowed.append((source_name, self._scope.get(source_name)))
        self._scope[source_name] = names

    def parse_region(self, params: Sequence[Param] = ()) -> Region:
        """Parse and return `{ ... }`. Its parameters are those of the entry block's label, or else `params`."""
        start, scope_depth = self.pos, len(self._shadowed)
        self.expect_tokens("{")
        self._region_depth += 1
        if self._region_depth > NESTING.value:
            self.current_kind = ""
            raise self.create_error(NESTING.format_limit_error("the module"), start)
        outer = self.current_kind, self.placeholders, self._region_start
        self.current_kind, self.placeholders, self._region_start = "", [], self.end
        blocks = {0: self._parse_block(params)}
        if self.starts_with("^") or self._region_start in self._tables:
            table = self._get_block_table()
            for index in table.sort_by_dominance()[1:]:
                self.advance_to(table.starts[index])
                blocks[index] = self._parse_block(())
            if self.end < table.end and not self.starts_with(("^", "}")):
                raise self.create_error("expected a block or '}'")
            self.advance_to(table.end)
        self.expect_tokens("}")
        while len(self._shadowed) > scope_depth:
            source_name, names = self._shadowed.pop()
            self._scope[source_name] = names or ()
        self.current_kind, self.placeholders, self._region_start = outer
        self._region_depth -= 1
        self.placeholders.append(
            Placeholder(start, self.end, "region", tuple(source_name for source_name, _ in params))
        )
        regions = [self._build_region(blocks[index]) for index in range(len(blocks))]
        return regions[0] if len(regions) == 1 else join_blocks(regions, self.types, self.namer.generate_name("blocks"))

    def parse_unregistered_region(self, params: Sequence[Param]) -> Region:
        """Parse a region with `params` of an unregistered operation, in which the dialect prefix is optional."""
        self._unregistered_depth += 1
        region = self.parse_region(params)
        self._unregistered_depth -= 1
        return region

    def _parse_block(self, params: Sequence[Param]) -> Block:
        if self.accept_pattern(LABEL):
            params = self.parse_list(self.parse_param, ")") if self.accept_token("(") else params
            self.expect_tokens(":")
        for source_name, op in params:
            self._bind_name(source_name, (op.name,))
        ops: list[Op] = []
        terminator = None
        while terminator is None and not self.starts_with(("}", "^")):
            if self.container is None or not self.parse_function():
                terminator = self.parse_statement(ops)
        return Block([op for _, op in params], ops, terminator)

    def _build_region(self, block: Block) -> Region:
        params, ops, last_op = block
        results = tuple(last_op.operands) if last_op else ()
        kept = tuple(
            self._correct_guessed_type(op) for op in ops if "#" not in op.name or op.name in self._used_elements
        )
        terminator = REGISTRY.terminators.get(last_op.name, last_op.name) if last_op else ""
        types = tuple(self.types[name] for name in results)
        return Region(tuple(map(self._correct_guessed_type, params)), kept, results, types, "", terminator)

    def _correct_guessed_type(self, op: Op) -> Op:
        if op.name not in self._guessed:
            return op
        if isinstance(op.type, Results):
            return replace(op, type=Results(tuple(self.types[f"{op.name}#{i}"] for i in range(len(op.type.elements)))))
        return replace(op, type=self.types[op.name])

    def parse_statement(self, ops: list[Op]) -> OperationState | None:
        """Parse one operation. Return it if it is a terminator; otherwise append it to `ops` and return None."""
        start = self.pos
        results: list[tuple[str, int]] = []
        while self.starts_with("%"):
            match = self.expect_pattern(_RESULT, "a result's name")
            results.append((match[1], int(match[2] or 1)))
            if not self.accept_token(","):
                self.expect_tokens("=")
                break
        line = self._parse_cached_line() if results else None
        result_count = sum(count for _, count in results)
        source_name = results[0][0] if len(results) == 1 else ""
        if line is None:
            after_results = self.pos
            state = self._parse_operation(result_count)
            if state.is_terminator:
                self.parse_location()
                return state
            source_name = state.raw.pop(NAME_ATTRIBUTE, "").strip('"') or source_name
            line = self._build_op(state, after_results)
        template, types = line.op, unpack_type(line.op.type)
        if results and result_count != len(types):
            raise self.create_error(f"the operation has {len(types)} results, but {result_count} are named", start)
        name = self._assign_name(source_name, line.stem)
        parts = template.operands, template.attrs, template.regions, template.extra
        op = Op(name, template.kind, template.type, *parts, self.parse_location())
        values = [op] if len(types) == 1 else [create_element_op(op, index) for index in range(len(types))]
        ops += values if len(types) == 1 else [op, *values]
        self.positions[name] = start
        if "template" in op.attrs and op.kind not in DEFINITIONS:
            self._guessed.update([name, *(value.name for value in values)])
        for value in values:
            self.types[value.name] = value.type
        names = [value.name for value in values]
        for source_name, count in results:
            self._bind_name(source_name, names[:count])
            names = names[count:]
        self.current_kind = ""
        if len(self.positions) > INSTRUCTIONS.value:
            raise self.create_error(INSTRUCTIONS.format_limit_error("the module"), start)
        return None

    def _split_line(self, start: int) -> tuple[list[str], int]:
        """Return the line from `start` to its `loc(...)`, split around its SSA values, and its end offset."""
        end = self.text.find("\n", start)
        line = self.text[start:end].partition(" loc(")[0] if end >= 0 else ""
        return _ANY_VALUE.split(line), start + len(line)

    def _parse_cached_line(self) -> _Line | None:
        """Reuse an earlier line that differs only in its operand names, as repeated layers do, or return None."""
        parts, end = self._split_line(self.pos)
        line = self._lines.get((self.prefix, *parts[::2]))
        if line is None:
            return None
        operands = tuple([self.lookup_value(*source_name[1:].partition("#")[::2]) or "" for source_name in parts[1::2]])
        if [self.types.get(name) for name in operands] != line.operand_types:
            return None
        self.advance_to(end)
        op = line.op
        return _Line(Op("", op.kind, op.type, operands, op.attrs, op.regions, op.extra), *line[1:])

    def _parse_operation(self, result_count: int) -> OperationState:
        start = self.pos
        match = self.expect_pattern(OPERATION, "an operation or '}'")
        op_name = match[1] or match[0]
        definition = MLIR_DEFINITIONS.get("func.call" if op_name == "call" else op_name)
        if (definition.kind if definition else op_name) in self.opaque_kinds:
            op_name, definition = op_name + VARIANT, None
        state = OperationState(op_name, definition, result_count=result_count)
        state.is_terminator = op_name in REGISTRY.terminators or self._is_unregistered_terminator(state)
        self.current_kind, self.placeholders = definition.kind if definition else "", []
        if definition:
            self.dialects.add(op_name.partition(".")[0] if definition.mlir.startswith("stablehlo.") else "")
        outer = self.container, self.prefix
        if self.container is not None and definition is None:
            self.container = self.prefix = state.container = f"{self.container}{peek_symbol_name(self, op_name)}::"
        if match[1]:
            self.parse_generic(state)
            if definition and definition.kind in REGISTRY.generic_adapters:
                REGISTRY.generic_adapters[definition.kind](self, state)
        elif state.is_terminator:
            self._parse_terminator(state)
        elif definition and definition.kind in REGISTRY.parsers:
            REGISTRY.parsers[definition.kind](self, state)
        elif definition and definition.syntax is not None:
            parse_by_template(self, state)
        elif definition:
            raise self.create_error(f'{op_name} has only the generic form, "{op_name}"(...)', start)
        elif "." in op_name or op_name == "module" or self._unregistered_depth:
            parse_unregistered_op(self, state, self.parse_unregistered_region)
        else:
            raise self.create_error("expected an operation or '}'", start)
        self.container, self.prefix = outer
        if (
            state.definition.kind in REGISTRY.verbatim_kinds
            if state.definition
            else not match[1] and not state.is_terminator
        ):
            name = f'"{op_name}"' if match[1] else op_name
            state.template = create_template(name, self.text, match.end(), self.end, self.placeholders, state.operands)
        self._check_operand_types(state, start)
        return state

    def _is_unregistered_terminator(self, state: OperationState) -> bool:
        has_terminator_name = state.definition is None and state.name.endswith((".return", ".yield"))
        return has_terminator_name and bool(_UNREGISTERED_TERMINATOR.match(self.text, self.end))

    def parse_generic(self, state: OperationState) -> None:
        """Parse the generic form of an operation, after its quoted name, into `state`."""
        self.expect_tokens("(")
        state.operands = self.parse_list(self.parse_operand, ")")
        if self.accept_token("["):
            state.attrs["successors"] = tuple(self.parse_list(self.parse_successor, "]"))
        if self.accept_token("<"):
            self.parse_attr_dict(state)
            self.expect_tokens(">")
        if self.accept_token("("):
            state.regions = self.parse_list(self.parse_region, ")")
        self.parse_attr_dict(state)
        self.expect_tokens(":")
        self.parse_signature(state)

    def _parse_terminator(self, state: OperationState) -> None:
        condition = self.parse_list(self.parse_operand, ")") if self.accept_token("(") else []
        state.operands = self.parse_operands()
        self.parse_attr_dict(state)
        if state.operands:
            self.expect_tokens(":")
            state.operand_types = [*(self.types[name] for name in condition), *parse_types(self)]
        state.operands[:0] = condition

    def _check_operand_types(self, state: OperationState, start: int) -> None:
        if state.operand_types is None:
            return
        if len(state.operand_types) != len(state.operands):
            raise self.create_error(
                f"there are {len(state.operands)} operands but {len(state.operand_types)} types", start
            )
        for index, (name, declared) in enumerate(zip(state.operands, state.operand_types)):
            if name in self._guessed:
                self.types[name] = declared
            elif not types_match(self.types[name], declared):
                raise self.create_error(f"operand {index} is {self.types[name]}, but is used as {declared}", start)

    def _build_op(self, state: OperationState, start: int) -> _Line:
        kind, attrs, extra = state.name, state.attrs or NO_ATTRS, tuple(state.raw.items())
        if state.definition:
            with self.locate_errors(start):
                self._resolve_replica_groups(state)
                definition, attrs, extra = CODEC.decode_attrs(state.definition, state.raw, state.attrs)
                if isinstance(elided := attrs.get("value"), Elided) and len(state.results) == 1:
                    attrs = {**attrs, "value": resolve_resource(elided, state.results[0], self.blobs)}
            kind = definition.kind
        if self.prefix and "callee" in attrs:
            attrs = {**attrs, "callee": self.prefix + attrs["callee"]}
        if state.template:
            attrs = {**attrs, "template": state.template}
        if state.container and state.regions:
            attrs = {**attrs, "container": state.container}
        op = Op("", kind, pack_types(state.results), tuple(state.operands), attrs, tuple(state.regions), extra)
        line = _Line(op, get_label(op), [self.types[name] for name in state.operands])
        parts, end = self._split_line(start)
        named = [self.lookup_value(*source_name[1:].partition("#")[::2]) for source_name in parts[1::2]]
        if end == self.end and named == state.operands and state.definition:
            self._lines[self.prefix, *parts[::2]] = line
        return line
