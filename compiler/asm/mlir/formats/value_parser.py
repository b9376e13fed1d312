"""Parses the parts of an operation other than its regions: values, successors, attributes, types and locations."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from passlens.compiler.asm.mlir.attributes import decode_attr, parse_dictionary
from passlens.compiler.asm.mlir.blocks import LABEL, BlockTable
from passlens.compiler.asm.mlir.types import parse_function_type, parse_type
from passlens.compiler.asm.scanner import STRING, Scanner
from passlens.compiler.ir import NameUniquer, Op, Type
from passlens.compiler.ir.names import get_stem, sanitize_name
from passlens.compiler.ir.nodes import NO_ATTRS
from passlens.compiler.ops import Attr

from .operation_state import OperationState
from .verbatim import Placeholder

VALUE = re.compile(r"%([\w.$\-]+)(?:#(\d{1,9}))?")
FRIENDLY = re.compile(r"[A-Za-z_][\w.\-]*\.\d+", re.ASCII)
_SHORT_ATTRIBUTE = re.compile(rf"@?(?:[\w.$+\-]+|{STRING})")
_ASSIGNMENT = re.compile(r"%[^=\n(){}<\[]*=")
_SIMPLE_LOCATION = re.compile(r"loc\((#\w+)\)")


class Param(NamedTuple):
    """A block argument and its name in the source text."""

    source_name: str
    op: Op


class ValueParser(Scanner):
    def __init__(self, text: str, file: str) -> None:
        super().__init__(text, file, angles=True)
        self._friendly = set(re.findall(rf'(?:%|passlens\.name = ")({FRIENDLY.pattern})(?![\w.$\-])', text))
        self.namer = NameUniquer(self._friendly)
        self.positions: dict[str, int] = {}
        self.types: dict[str, Type] = {}
        self.placeholders: list[Placeholder] = []
        """The spans of the values and regions parsed so far in the current operation."""
        self._region_start = 0
        self._tables: dict[int, BlockTable] = {}
        self._scope: dict[str, Sequence[str]] = {}
        self._used_elements: set[str] = set()
        self._guessed: set[str] = set()

    def starts_with_tokens(self, tokens: Sequence[str]) -> bool:
        """Return whether `tokens` follow the cursor, without consuming them."""
        start = self.end
        is_match = all(self.accept_token(token) for token in tokens)
        self.advance_to(start)
        return is_match

    def lookup_value(self, source_name: str, index: str | None) -> str | None:
        """Return the IR name of the value `%source_name#index`, or None if it is not in scope."""
        names = self._scope.get(source_name, ())
        position = int(index) if index else 0
        if position >= len(names):
            return None
        if "#" in names[position]:
            self._used_elements.add(names[position])
        return names[position]

    def parse_operand(self) -> str:
        """Parse a use of an SSA value, and return its IR name."""
        match = self.expect_pattern(VALUE, "a value, such as %0")
        name = self.lookup_value(match[1], match[2])
        if name is None:
            raise self.create_error(f"the value {match[0]} is not defined before this use", match.start())
        self.placeholders.append(Placeholder(match.start(), match.end(), "operand", name))
        return name

    def parse_successor(self) -> int:
        """Parse a block label, and return the block's index in the region."""
        match = self.expect_pattern(LABEL, "a block, such as ^bb1")
        index = self._get_block_table().indices.get(match[0])
        if index is None:
            raise self.create_error(f"this region has no block {match[0]}", match.start())
        self.placeholders.append(Placeholder(match.start(), match.end(), "text", f"^bb{index}"))
        return index

    def _get_block_table(self) -> BlockTable:
        if self._region_start not in self._tables:
            self._tables[self._region_start] = BlockTable(self.text, self._region_start)
        return self._tables[self._region_start]

    def parse_operands(self) -> list[str]:
        """Parse zero or more comma-separated operands, and return their names. A trailing comma is not consumed."""
        names = [self.parse_operand()] if self.starts_with("%") and not self._is_at_next_statement() else []
        while names and self.starts_with(","):
            before = self.end
            self.advance_to(self.pos + 1)
            if not self.starts_with("%"):
                self.advance_to(before)
                break
            names.append(self.parse_operand())
        return names

    def _is_at_next_statement(self) -> bool:
        return self.on_new_line and bool(_ASSIGNMENT.match(self.text, self.pos))

    def parse_short_attr(self, attr: Attr) -> Any:
        """Parse and return the value of `attr` in short form."""
        start = self.pos
        is_bracketed = self.starts_with(("[", "<"))
        text = self.scan_brackets() if is_bracketed else self.expect_pattern(_SHORT_ATTRIBUTE, f"the {attr.name}")[0]
        with self.locate_errors(start):
            return decode_attr(attr, text)

    def parse_attr_dict(self, state: OperationState, keyword: str = "") -> None:
        """Parse an optional attribute dictionary into `state.raw`. If `keyword` is given, it must come first."""
        if self.accept_token(keyword) if keyword else self.starts_with("{"):
            state.raw |= {key: self.aliases.get(value, value) for key, value in parse_dictionary(self).items()}

    def parse_signature(self, state: OperationState) -> None:
        """Parse a function type into the operand and result types of `state`."""
        state.operand_types, state.results = parse_function_type(self)

    def parse_location(self) -> str:
        """Parse an optional `loc(...)`, and return its content or an empty string."""
        if not self.starts_with("loc"):
            return ""
        if match := self.accept_pattern(_SIMPLE_LOCATION):
            return match[1]
        if not self.starts_with_tokens(("loc", "(")):
            return ""
        self.expect_tokens("loc")
        return self.scan_brackets()[1:-1]

    def _assign_name(self, source_name: str, stem: str) -> str:
        """Return `source_name` if it is a friendly name, so that a round trip preserves it, or else a new name."""
        if source_name in self._friendly:
            self._friendly.remove(source_name)
            return source_name
        return self.namer.generate_name(stem)

    def declare_param(
        self, source_name: str, type: Type, location: str = "", extra: dict[str, str] | None = None
    ) -> Param:
        """Create the parameter `source_name` of `type`. A name in `location`, as JAX writes it, is preferred."""
        named = re.fullmatch(STRING, self.aliases.get(location, location).removeprefix("loc(").removesuffix(")"))
        hint = get_stem(
            sanitize_name(named[0][1:-1] if named else "param" if source_name[0].isdigit() else source_name)
        )
        name = self._assign_name(source_name, hint)
        self.types[name], self.positions[name] = type, self.end - 1
        return Param(source_name, Op(name, "parameter", type, (), NO_ATTRS, (), tuple((extra or {}).items()), location))

    def parse_value_name(self) -> str:
        """Parse the name and optional location of a new value, and return the name."""
        match = self.expect_pattern(VALUE, "a name, such as %arg0")
        self.parse_location()
        self.placeholders.append(Placeholder(match.start(), self.end, "parameter", match[1]))
        return match[1]

    def parse_param(self) -> Param:
        """Parse `%name: type {attributes} loc(...)`, and return the parameter."""
        source_name = self.parse_value_name()
        self.expect_tokens(":")
        type = parse_type(self)
        extra = parse_dictionary(self) if self.starts_with("{") else None
        return self.declare_param(source_name, type, self.parse_location(), extra)

    def mark_type_guessed(self, name: str) -> None:
        """Mark the type of value `name` as a guess, which the next typed use corrects."""
        self._guessed.add(name)
