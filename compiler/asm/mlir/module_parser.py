"""Parses an MLIR file: aliases, the module and its functions."""

import re
from collections.abc import Iterable

from passlens.compiler.dialects.stablehlo.check import is_check
from passlens.compiler.errors import InputError, InvalidIR
from passlens.compiler.ir import Function, Module, Op
from passlens.compiler.ops import REGISTRY, Verifier

from .aliases import MlirSources, expand_aliases, normalize_pretty_locations
from .attributes import SYMBOL, parse_symbol
from .formats.operation_state import OperationState
from .function_parser import parse_function
from .op_parser import Parser

_ALIAS = re.compile(r"([#!][\w.$]+)\s*=")
_LOCATION_ALIASES = re.compile(r"(?:#loc\d* = loc\(.*\)\n)+")
_MODULE = re.compile(r'(?:builtin\.)?module\b|"builtin\.module"')
_MAX_VARIANTS = 12


def parse_mlir(text: str, file: str) -> Module:
    """Parse and verify the MLIR module in `text`, or raise an InputError with the source position in `file`."""
    needs_aliases = any(name in text for name in ("affine_", *REGISTRY.tensor_encodings))
    return _ModuleParser(Parser(expand_aliases(text) if needs_aliases else text, file)).parse_module()


def parse_logged_module(text: str, file: str) -> tuple[Module, InputError | None]:
    """Parse compiler output `text`, which may use newer syntax or be invalid. Return the module and the first error.

    Each kind of operation that fails to parse or verify is preserved verbatim instead.
    """
    return _parse_leniently(text, file)[:2]


def find_instruction_lines(text: str) -> dict[str, int]:
    """Return the 1-based line on which each instruction of the module in `text` starts, by name."""
    parser = _parse_leniently(text, "")[2]
    return _compute_line_numbers(parser, parser.positions)


def _compute_line_numbers(parser: Parser, names: Iterable[str]) -> dict[str, int]:
    lines, line, previous = {}, 1, 0
    for position, name in sorted((parser.positions[name], name) for name in names):
        line, previous = line + parser.text.count("\n", previous, position), position
        lines[name] = line
    return lines


def _parse_leniently(text: str, file: str) -> tuple[Module, InputError | None, Parser]:
    text, opaque_kinds, first_error = expand_aliases(normalize_pretty_locations(text)), frozenset[str](), None
    while True:
        parser = Parser(text, file, opaque_kinds)
        try:
            return _ModuleParser(parser).parse_module(), first_error, parser
        except RecursionError:
            raise parser.create_error("the module nests too deeply", 0) from None
        except InputError as error:
            first_error = first_error or error
            if not parser.current_kind or parser.current_kind in opaque_kinds or len(opaque_kinds) == _MAX_VARIANTS:
                raise first_error from None
            opaque_kinds |= {parser.current_kind}


class _ModuleParser:
    def __init__(self, parser: Parser) -> None:
        self._parser = parser
        self._name = ""
        self._attributes = OperationState("builtin.module", None)
        self._functions: dict[str, Function] = {}
        self._declarations: list[Op] = []
        self._module_count = 0
        self._resources = ""
        self._is_in_module = False
        parser.parse_function = self._parse_function

    def parse_module(self) -> Module:
        parser = self._parser
        while not parser.at_end:
            self._parse_item()
        if not self._functions and not self._declarations and not self._module_count:
            raise parser.create_error("expected a module or a function")
        public = [name for name, function in self._functions.items() if function.is_public]
        has_main = "main" in self._functions and not self._functions["main"].is_external
        module = Module(
            self._name,
            "mhlo" if "mhlo" in parser.dialects and "stablehlo" not in parser.dialects else "stablehlo",
            self._functions,
            "main" if has_main else public[0] if len(public) == 1 else None,
            tuple(self._attributes.raw.items()),
            MlirSources("\n".join(f"{name} = {value}" for name, value in parser.aliases.items())),
            tuple(self._declarations),
            self._resources,
        )
        if "check." in parser.text:
            self._record_check_positions(module)
        try:
            Verifier().verify_module(module)
        except InvalidIR as error:
            parser.current_kind = next((op.kind for op in module.iter_ops() if op.name == error.instruction), "")
            raise parser.create_error(
                error.message, parser.positions.get(error.instruction.partition("#")[0], 0)
            ) from None
        return module

    def _record_check_positions(self, module: Module) -> None:
        lines = _compute_line_numbers(self._parser, [op.name for op in module.iter_ops() if is_check(op)])
        module.sources.check_positions.update({name: f"{self._parser.file}:{line}" for name, line in lines.items()})

    def _parse_item(self) -> None:
        parser = self._parser
        start = parser.pos
        if match := parser.accept_pattern(_LOCATION_ALIASES):
            parser.aliases.update(line.partition(" = ")[::2] for line in match[0].splitlines())
        elif match := parser.accept_pattern(_ALIAS):
            parser.aliases[match[1]] = " ".join(parser.scan_until("\n").splitlines())
        elif parser.starts_with("{-#"):
            self._resources = parser.scan_brackets()
        elif not self._is_in_module and (match := parser.accept_pattern(_MODULE)):
            (self._parse_generic_module if match[0].startswith('"') else self._parse_custom_module)(start)
        elif not self._parse_function() and parser.parse_statement(self._declarations):
            raise parser.create_error("this belongs inside a function", start)

    def _parse_body(self, start: int) -> None:
        self._module_count += 1
        if self._module_count > 1:
            raise self._parser.create_error("a second module; put '// -----' on a line between modules", start)
        self._parser.expect_tokens("{")
        self._is_in_module = True
        while not self._parser.accept_token("}"):
            self._parse_item()
        self._is_in_module = False

    def _parse_custom_module(self, start: int) -> None:
        parser = self._parser
        if match := parser.accept_pattern(SYMBOL):
            self._name = parse_symbol(match[0])
        parser.parse_attr_dict(self._attributes, "attributes")
        self._parse_body(start)
        parser.parse_location()

    def _parse_generic_module(self, start: int) -> None:
        parser = self._parser
        parser.expect_tokens("(", ")")
        if parser.accept_token("<"):
            parser.parse_attr_dict(self._attributes)
            parser.expect_tokens(">")
        parser.expect_tokens("(")
        self._parse_body(start)
        parser.expect_tokens(")")
        parser.parse_attr_dict(self._attributes)
        parser.expect_tokens(":", "(", ")", "->", "(", ")")
        parser.parse_location()
        self._name = parse_symbol(self._attributes.raw.pop("sym_name", ""))

    def _parse_function(self) -> bool:
        start = self._parser.pos
        function = parse_function(self._parser)
        if function is None:
            return False
        if function.name in self._functions:
            raise self._parser.create_error(f"there already is a function @{function.name}", start)
        self._functions[function.name] = function
        self._parser.parse_location()
        return True
