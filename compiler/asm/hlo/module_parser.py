"""Parses HLO modules. The modules of one parser share their identical instructions and computations."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from passlens.compiler.asm.scanner import STRING, Scanner, count_instructions
from passlens.compiler.errors import InputError, InvalidIR
from passlens.compiler.ir import TOKEN, Function, Module, NameUniquer, Op, Region, TupleType, Type, create_element_op
from passlens.compiler.ir.names import get_stem
from passlens.compiler.limits import INSTRUCTIONS
from passlens.compiler.ops import DEFINITIONS, Verifier

from .instruction_parser import NAME, OMITTED_TYPE, Instruction, InstructionParser, parse_attributes
from .locations import HloSources
from .shapes import parse_shape

_MODULE_NAME = re.compile(r"%?([^\s,]+)")
_HEADER = re.compile(r"%?([\w.\-]+) (?:\([^\n{]*+(?:\{[\d,]*\}[^\n{]*+)*+)?\{\n  ")
_TABLE = re.compile(
    rf"(?:FileNames|FunctionNames|FileLocations|StackFrames)\b(?:\s*\d+ (?:{STRING}|\{{.*\}}))*+(?!\s*[({{])"
)


@dataclass(frozen=True, eq=False)
class _Computation:
    name: str
    instructions: tuple[Instruction, ...]
    calls: tuple[str, ...]
    names: list[str]


class HloParser:
    def __init__(self) -> None:
        self._instructions = InstructionParser()
        self._verifier = Verifier()
        self._computations: dict[str, _Computation] = {}
        self._regions: dict[tuple[_Computation, tuple[Region, ...]], Region] = {}
        self._linked: dict[tuple[Op, object], Op] = {}

    def parse_module(self, text: str, file: str) -> Module:
        """Parse and verify the HLO module in `text`, or raise an InputError with the source position in `file`."""
        INSTRUCTIONS.check_amount(count_instructions(text), file)
        scanner = Scanner(text, file)
        name, header = "module", {}
        if scanner.accept_token("HloModule"):
            name, header = scanner.expect_pattern(_MODULE_NAME, "the module's name")[1], parse_attributes(scanner)
        tables = []
        while table := scanner.accept_pattern(_TABLE):
            tables.append(table[0])
        computations: dict[str, _Computation] = {}
        starts: dict[str, int] = {}
        entry = None
        while not scanner.at_end or not computations:
            start, is_entry = scanner.pos, False
            if not scanner.starts_with("%"):
                if scanner.starts_with("HloModule "):
                    raise scanner.create_error("a second module; put '// -----' on a line between modules")
                is_entry = scanner.accept_token("ENTRY")
            computation = self._parse_canonical_computation(scanner)
            if computation is None:
                computation = self._parse_computation(scanner)
                for inline in self._parse_inline_computations(scanner, computation):
                    computations[inline.name], starts[inline.name] = inline, start
            if scanner.starts_with(","):
                parse_attributes(scanner)
            if computation.name in computations or (is_entry and entry):
                problem = "a second ENTRY" if is_entry and entry else f"duplicate computation '{computation.name}'"
                raise scanner.create_error(problem, start)
            computations[computation.name], starts[computation.name] = computation, start
            entry = computation.name if is_entry else entry
        entry = entry or next(reversed(computations))
        renamed = _make_names_unique(computations, entry)
        try:
            functions = self._link_computations(computations, entry)
            module = Module(name, "hlo", functions, entry, tuple(header.items()), HloSources("\n\n".join(tables)))
            self._verifier.verify_module(module)
        except InvalidIR as error:
            owner, source_name = renamed.get(error.instruction) or (
                _find_computation_name(computations, error.instruction),
                error.instruction,
            )
            raise _create_located_error(scanner, error, starts.get(owner, 0), source_name) from None
        return module

    def _parse_computation(self, scanner: Scanner) -> _Computation:
        name = scanner.expect_pattern(NAME, "a computation, such as 'ENTRY main {'")[1]
        if scanner.starts_with("("):
            scanner.scan_brackets()
            scanner.expect_tokens("->")
            parse_shape(scanner)
        scanner.expect_tokens("{")
        return _create_computation(name, self._parse_instructions(scanner))

    def _parse_canonical_computation(self, scanner: Scanner) -> _Computation | None:
        """Parse XLA's canonical formatting (one instruction per line, `}` in column 1), or return None."""
        header = _HEADER.match(scanner.text, scanner.pos)
        end = scanner.text.find("\n}", header.end()) if header else -1
        if header is None or end < 0:
            return None
        computation = self._computations.get(text := scanner.text[scanner.pos : end])
        if computation is None:
            lines = list(map(self._instructions.parse_line, text.split("\n")[1:]))
            if None in lines:
                return None
            computation = self._computations[text] = _create_computation(header[1], list(filter(None, lines)))
        scanner.advance_to(end + 2)
        return computation

    def _parse_instructions(self, scanner: Scanner) -> list[Instruction]:
        instructions: list[Instruction] = []
        while not instructions or not scanner.accept_token("}"):
            start, end = scanner.pos, scanner.text.find("\n", scanner.pos)
            instruction = self._instructions.parse_line(scanner.text[start:end]) if end >= 0 else None
            if instruction:
                scanner.advance_to(end)
            if instruction is None or scanner.starts_with(","):
                scanner.advance_to(start)
                instructions += self._instructions.parse_instruction(scanner)
            else:
                instructions.append(instruction)
        return instructions

    def _parse_inline_computations(self, scanner: Scanner, owner: _Computation) -> Iterator[_Computation]:
        """Yield the computations that are written in the attributes of `owner`, at any depth."""
        for instruction in owner.instructions:
            for name, position in instruction.inline_computations:
                end = scanner.pos
                scanner.advance_to(position)
                scanner.expect_tokens("{")
                computation = _create_computation(name, self._parse_instructions(scanner))
                scanner.advance_to(end)
                yield from self._parse_inline_computations(scanner, computation)
                yield computation

    def _link_computations(self, computations: dict[str, _Computation], entry: str) -> dict[str, Function]:
        """Link computations to their users as regions. Return the entry, called and unused ones as functions."""
        regions: dict[str, Region | None] = {}

        def get_region(name: str, user: _Computation) -> Region:
            if name not in computations or (name in regions and regions[name] is None):
                caller = next(i.op.name for i in user.instructions if name in (*i.calls, *i.op.callees))
                problem = "contains itself" if name in computations else "is not defined"
                raise InvalidIR(f"the computation '{name}' {problem}", caller)
            if name not in regions:
                regions[name] = None
                computation = computations[name]
                key = computation, tuple(get_region(callee, computation) for callee in computation.calls)
                if key not in self._regions:
                    self._regions[key] = self._build_region(computation, partial(get_region, user=computation))
                regions[name] = self._regions[key]
            region = regions[name]
            assert region is not None
            return region

        bodies = {name: get_region(name, computation) for name, computation in computations.items()}
        nested = {name for computation in computations.values() for name in computation.calls}
        called = {entry}.union(*(body.callees for body in bodies.values()))
        return {
            name: Function(name, body, "public" if name == entry else "private")
            for name, body in bodies.items()
            if name in called or name not in nested
        }

    def _build_region(self, computation: _Computation, get_region: Callable[[str], Region]) -> Region:
        params: dict[int, Op] = {}
        ops: list[Op] = []
        defined: dict[str, Op] = {}
        root = None
        for instruction in computation.instructions:
            op, number, calls = instruction.op, instruction.parameter_number, instruction.calls
            for operand in op.operands:
                if operand not in defined:
                    self._define_element(operand, defined, ops, op)
            if calls:
                key = op, tuple(map(get_region, calls))
                op = self._linked.get(key) or self._linked.setdefault(key, op.with_regions(key[1]))
            if op.type is OMITTED_TYPE:
                op = _infer_omitted_type(op, [defined[name].type for name in op.operands], get_region)
            if number < 0:
                ops.append(op)
            elif params.setdefault(number, op) is not op:
                raise InvalidIR(f"there already is a parameter {number}", op.name)
            if instruction.is_root:
                if root:
                    raise InvalidIR("a second ROOT", op.name)
                root = op
            defined[op.name] = op
        if params and max(params) >= len(params):
            raise InvalidIR(f"parameter {max(params)} leaves a gap in the numbering", params[max(params)].name)
        root = root or op
        ordered_params = tuple(params[number] for number in range(len(params)))
        return Region(ordered_params, tuple(ops), (root.name,), (root.type,), computation.name)

    def _define_element(self, name: str, defined: dict[str, Op], ops: list[Op], user: Op) -> Op:
        """Define the `get-tuple-element` instructions that an operand `name` such as `%pair#0#1` implies."""
        if name in defined:
            return defined[name]
        base, _, index = name.rpartition("#")
        if not base:
            raise InvalidIR(f"the operand '{name}' is not defined before this use", user.name, name)
        source = self._define_element(base, defined, ops, user)
        if not isinstance(source.type, TupleType) or int(index) >= len(source.type.elements):
            raise InvalidIR(f"'{base}' has no element {index}", user.name)
        element = self._linked.setdefault((source, name), create_element_op(source, int(index), name))
        ops.append(element)
        defined[name] = element
        return element


def _infer_omitted_type(op: Op, operands: list[Type], get_region: Callable[[str], Region]) -> Op:
    """Return `op` with the type that its shape rule gives. Its element type defaults to the first operand's."""
    try:
        if "callee" in op.attrs:
            return replace(op, type=get_region(op.attrs["callee"]).type)
        if op.kind == "conditional":
            return replace(op, type=op.regions[0].type)
        provisional = replace(op, type=operands[0] if operands else TOKEN)
        type = DEFINITIONS[op.kind].infer(provisional, *operands)
    except InvalidIR as error:
        raise InvalidIR(error.message, error.instruction or op.name) from None
    except (AttributeError, AssertionError, LookupError, TypeError, ValueError, ZeroDivisionError):
        raise InvalidIR(f"cannot infer the shape of {op.kind} from {TupleType(tuple(operands))}", op.name) from None
    return replace(op, type=TupleType(type.elements) if isinstance(type, TupleType) else type)


def _create_computation(name: str, instructions: list[Instruction]) -> _Computation:
    calls = dict.fromkeys([callee for instruction in instructions for callee in instruction.calls])
    return _Computation(name, tuple(instructions), tuple(calls), [instruction.op.name for instruction in instructions])


def _find_computation_name(computations: dict[str, _Computation], name: str) -> str:
    return next((c.name for c in computations.values() if any(i.op.name == name for i in c.instructions)), "")


def _make_names_unique(computations: dict[str, _Computation], entry: str) -> dict[str, tuple[str, str]]:
    """Rename instructions whose names repeat across `computations`. Map each new name to (computation, old name)."""
    names = list(chain.from_iterable([computation.names for computation in computations.values()]))
    if len(set(names)) == len(names):
        return {}
    counts, namer = Counter(names), NameUniquer(names)
    used_names: set[str] = set()
    renamed: dict[str, tuple[str, str]] = {}
    for owner in dict.fromkeys([entry, *computations]):
        duplicates = [i.op.name for i in computations[owner].instructions if counts[i.op.name] > 1]
        new_names = {name: namer.generate_name(get_stem(name)) for name in duplicates if name in used_names}
        used_names.update(duplicates)
        if new_names:
            renamed |= {new_name: (owner, name) for name, new_name in new_names.items()}
            instructions = [replace(i, op=_rename_op(i.op, new_names)) for i in computations[owner].instructions]
            computations[owner] = _create_computation(owner, instructions)
    return renamed


def _rename_op(op: Op, new_names: dict[str, str]) -> Op:
    parts = (operand.partition("#") for operand in op.operands)
    operands = tuple(new_names.get(base, base) + separator + suffix for base, separator, suffix in parts)
    return replace(op, name=new_names.get(op.name, op.name), operands=operands)


def _create_located_error(scanner: Scanner, error: InvalidIR, start: int, name: str) -> InputError:
    """Return `error` at instruction `name` or its operand, searching from `start`. Instructions store no position."""
    definition = re.compile(rf"(?<![\w.\-])%?{re.escape(name)}\s*=")
    match = definition.search(scanner.text, start)
    if match and "twice" in error.message:
        match = definition.search(scanner.text, match.end()) or match
    if match and error.operand:
        use = re.compile(rf"(?<![\w.\-])%?{re.escape(error.operand)}(?=\s*(?:[,)]|/\*))")
        match = use.search(scanner.text, match.end()) or match
    return scanner.create_error(error.message, match.start() if match else start)
