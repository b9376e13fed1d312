"""Parses one HLO instruction. Parsing is context-free, so each distinct line is parsed once and cached."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from passlens.compiler.asm.scanner import STRING, Scanner
from passlens.compiler.errors import InputError, InvalidIR
from passlens.compiler.ir import Attrs, Op, OpaqueType, Type
from passlens.compiler.ir.nodes import NO_ATTRS, Layout, Verbatim
from passlens.compiler.ops import DEFINITIONS

from .attributes import CODEC, COMPUTATION_ATTRS, parse_constant
from .shapes import parse_shape

NAME = re.compile(r"%?([\w.\-]+)")
_OPERAND = re.compile(r"%?([\w.\-]+(?:#\d{1,9})*)(?![\w.\-]|\s*\[)")
_KEY = re.compile(r",\s*([\w\-]+)\s*=")
_OPCODE = re.compile(r"([a-z][\w\-]*)\s*(?=\()")
_CANONICAL_LINE = re.compile(
    r"\s*(ROOT )?%?([\w.\-]+) = (\S+|\([^=]*?(?:=\d+\*/[^=]*?)*?\)) ([a-z\-]+)\(([^()]*)\)(.*)"
)
_BARE_OPERANDS = re.compile(r"(?:%?[\w.\-]+(?:#\d{1,9})*(?:, (?!$)|$))*+")
_METADATA = re.compile(rf'(?:[^"{{}}]|{STRING})*+(?=\}})')
_MESH_AXES = re.compile(r"mesh\[[^{}\n]*\{[^{}\n]*\}")
_SHAPE_START = re.compile(r"\(|[a-z]\w*\s*\[|b\(")
_OPCODES_WITH_SHAPE = re.compile(
    r"bitcast.*|broadcast|constant|.*convert|custom-call|fusion|infeed|iota|parameter|recv|.*reshape|rng.*"
)
"""The opcodes whose result shape cannot be inferred from their operands."""
OMITTED_TYPE = OpaqueType("omitted")
"""The type of an instruction that is written without a shape, until its operands are known."""
_MAX_SCALAR_LENGTH = 32
_INDEX_COMMENT = re.compile(r"/\*index=\d+\*/")


@dataclass(slots=True)
class Instruction:
    op: Op
    """The operation, before its regions are linked."""
    is_root: bool
    parameter_number: int
    """-1 unless the instruction is a parameter."""
    calls: tuple[str, ...]
    """The computations that become its regions."""
    inline_computations: tuple[tuple[str, int], ...] = ()
    """The name and the text position of each computation that is written in an attribute, as `to_apply={...}`."""


class _Operation(NamedTuple):
    """The decoded opcode and attributes of an instruction."""

    kind: str
    attrs: Attrs
    extra: Verbatim
    calls: tuple[str, ...]
    location: str


def parse_attributes(scanner: Scanner) -> dict[str, str]:
    """Parse consecutive `, key=value` pairs from `scanner`, and return the text of each value by key."""
    raw = {}
    while scanner.starts_with(","):
        key = scanner.expect_pattern(_KEY, "an attribute, such as ', dimensions={0}'")
        if key[1] in raw:
            raise scanner.create_error(f"the attribute '{key[1]}' is given twice", key.start(1))
        mesh = scanner.accept_pattern(_MESH_AXES) if key[1] == "replica_groups" else None
        raw[key[1]] = mesh[0] if mesh else scanner.scan_until(", \t\n")
        if key[1] == "literal" and not raw["literal"].startswith("("):
            raw["literal"] += " " + scanner.scan_until(", \t\n")  # the value follows its shape
    return raw


def _find_inline_computations(raw: dict[str, str]) -> list[str]:
    """Return the keys in `raw` whose value is the body of a computation rather than its name."""
    return [key for key in COMPUTATION_ATTRS if "=" in raw.get(key, "")]


def _decode_operation(opcode: str, raw: dict[str, str]) -> _Operation:
    location = raw.pop("metadata", "{}")[1:-1]
    definition = DEFINITIONS.get(opcode)
    if definition is None or opcode == "constant":
        roles = [(key, raw.pop(key)) for key in COMPUTATION_ATTRS if key in raw]
        calls = tuple(name for _, text in roles for name in NAME.findall(text))
        shape = tuple((key + "*" * text.startswith("{"), len(NAME.findall(text))) for key, text in roles)
        return _Operation(opcode, {"roles": shape} if roles else NO_ATTRS, tuple(raw.items()), calls, location)
    if opcode == "broadcast":
        raw.setdefault("dimensions", "{}")  # optional for a scalar operand
    keys = [role.rstrip("*") for role in definition.regions]
    if opcode == "conditional" and "true_computation" in raw:
        keys = ["true_computation", "false_computation"]
    calls = tuple(name for key in keys for name in NAME.findall(raw.pop(key, "")))
    definition, attrs, extra = CODEC.decode_attrs(definition, raw, {})
    return _Operation(definition.kind, attrs, extra, calls, location)


@lru_cache(maxsize=1024)
def _parse_scalar_attrs(text: str, type: Type) -> Attrs:
    """Return the attributes of a short constant. They are cached, because each layer repeats the same constants."""
    return {"value": parse_constant(text, type)}


def _build_instruction(
    is_root: bool,
    name: str,
    shape: tuple[Type, Layout],
    arguments: str | tuple[str, ...],
    operation: _Operation,
    location: str = "",
) -> Instruction:
    """Build an instruction. `arguments` is the operand names, or the text of a constant or a parameter number."""
    (type, layout), (kind, attrs, extra, calls, own_location) = shape, operation
    location = location or own_location
    if not isinstance(arguments, str):
        return Instruction(Op(name, kind, type, arguments, attrs, (), extra, location, layout), is_root, -1, calls)
    if kind == "constant":
        is_short = len(arguments) < _MAX_SCALAR_LENGTH
        attrs = _parse_scalar_attrs(arguments, type) if is_short else {"value": parse_constant(arguments, type)}
    elif not arguments.strip().isdecimal():
        raise ValueError(f"expected the parameter's number, not '{arguments[:40]}'")
    number = int(arguments) if kind == "parameter" else -1
    return Instruction(Op(name, kind, type, (), attrs, (), extra, location, layout), is_root, number, ())


class InstructionParser:
    def __init__(self) -> None:
        self._lines: dict[str, Instruction | None] = {}
        self._shapes: dict[str, tuple[Type, Layout]] = {}
        self._operations: dict[tuple[str, str], _Operation] = {}

    def parse_line(self, line: str) -> Instruction | None:
        """Parse `line` on the fast path for XLA's canonical formatting. Return None if it needs `parse_instruction`."""
        instruction = self._lines.get(line)
        if instruction is None:
            try:
                instruction = self._lines[line] = self._split_line(line)
            except (InputError, InvalidIR, ValueError):
                return None
        return instruction

    def _split_line(self, line: str) -> Instruction | None:
        match = _CANONICAL_LINE.fullmatch(line)
        if match is None:
            return None
        root, name, shape_text, opcode, arguments, tail = match.groups()
        before, has_metadata, after = tail.partition(", metadata={")
        location = ""
        if has_metadata:
            metadata = _METADATA.match(after)
            if metadata is None or before.count("{") != before.count("}"):
                return None
            location, tail = metadata[0], before + after[metadata.end() + 1 :]
        shape = self._shapes.get(shape_text)
        if shape is None:
            scanner = Scanner(shape_text)
            shape = parse_shape(scanner)
            if not scanner.at_end:
                return None
            self._shapes[shape_text] = shape
        operation = self._operations.get((opcode, tail))
        if operation is None:
            scanner = Scanner(tail)
            raw = parse_attributes(scanner)
            if not scanner.at_end or _find_inline_computations(raw):
                return None
            operation = self._operations[opcode, tail] = _decode_operation(opcode, raw)
        if opcode in ("constant", "parameter"):
            return _build_instruction(bool(root), name, shape, arguments, operation, location)
        if "/" in arguments:
            arguments = _INDEX_COMMENT.sub("", arguments)
        if not _BARE_OPERANDS.fullmatch(arguments):
            return None
        operands = tuple(arguments.replace("%", "").split(", ")) if arguments else ()
        return _build_instruction(bool(root), name, shape, operands, operation, location)

    def parse_instruction(self, scanner: Scanner) -> list[Instruction]:
        """Parse an instruction in any formatting from `scanner`. Return it after those nested in its operand list."""
        is_root = scanner.accept_token("ROOT")
        name = scanner.expect_pattern(NAME, "an instruction or '}'")[1]
        scanner.expect_tokens("=")
        return _scan_definition(scanner, name, _scan_optional_shape(scanner), is_root, has_attributes=True)


def _scan_optional_shape(scanner: Scanner) -> tuple[Type, Layout]:
    """Parse the shape that may precede an opcode or an operand's name. Without one, the type is `OMITTED_TYPE`."""
    return parse_shape(scanner) if _SHAPE_START.match(scanner.text, scanner.pos) else (OMITTED_TYPE, None)


def _scan_definition(
    scanner: Scanner, name: str, shape: tuple[Type, Layout], is_root: bool = False, has_attributes: bool = False
) -> list[Instruction]:
    """Parse an opcode, its operands and, if `has_attributes`, its attributes. Nested instructions come first."""
    nested: list[Instruction] = []

    def scan_operand() -> str:
        if scanner.starts_with((",", ")")) or scanner.at_end:
            raise scanner.create_error("expected an operand")
        operand_shape = _scan_optional_shape(scanner)
        if not _OPCODE.match(scanner.text, scanner.pos):
            return scanner.expect_pattern(_OPERAND, "an operand")[1]
        nested.extend(_scan_definition(scanner, f"{name}.operand{len(nested)}", operand_shape))
        return nested[-1].op.name

    is_omitted = shape[0] is OMITTED_TYPE
    opcode = scanner.expect_pattern(
        _OPCODE, "a shape, such as f32[2,3]" if is_omitted else "an operation, such as add(x, y)"
    )
    if is_omitted and (opcode[1] not in DEFINITIONS or _OPCODES_WITH_SHAPE.fullmatch(opcode[1])):
        raise scanner.create_error(f"expected a shape, such as f32[2,3], before '{opcode[1]}'", opcode.start())
    arguments: str | tuple[str, ...]
    if opcode[1] in ("constant", "parameter"):
        arguments = scanner.scan_brackets()[1:-1]
    else:
        scanner.expect_tokens("(")
        arguments = tuple(scanner.parse_list(scan_operand, ")"))
    raw = parse_attributes(scanner) if has_attributes else {}
    inline_computations = []
    for key in _find_inline_computations(raw):
        position = scanner.text.index(raw[key], opcode.start())
        raw[key] = f"{name}.{position}"
        inline_computations.append((raw[key], position))
    with scanner.locate_errors(opcode.start()):
        instruction = _build_instruction(is_root, name, shape, arguments, _decode_operation(opcode[1], raw))
    instruction.inline_computations = tuple(inline_computations)
    return [*nested, instruction]
