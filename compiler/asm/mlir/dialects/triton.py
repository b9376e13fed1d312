"""The assembly formats of `tt`, `ttg` and `ttng`.

All have one outline: operands among keywords, literals and brackets; attributes; and types. One parser reads that
outline, and each operation is printed as it was read.
"""

import re

from passlens.compiler.asm.mlir.attributes import SYMBOL, parse_symbol
from passlens.compiler.asm.mlir.formats.operation_state import OperationState
from passlens.compiler.asm.mlir.op_parser import Parser
from passlens.compiler.asm.mlir.printer import Printer
from passlens.compiler.asm.mlir.types import parse_function_type, parse_type
from passlens.compiler.asm.scanner import STRING
from passlens.compiler.dialects import TRITON
from passlens.compiler.dialects.triton.launch import infer_launch_type
from passlens.compiler.dialects.triton.types import TOKEN_TYPE, get_pointee, parse_pointer_type
from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import Op, OpaqueType, ScalarType, TensorType, Type
from passlens.compiler.ops import Dialect

from .common import pop_segments

dialect = Dialect()

dialect.add_terminators("tt.return", "tt.reduce.return", "tt.scan.return")
dialect.type_parsers.add_entry(parse_pointer_type, "!tt.ptr")
dialect.tensor_encodings.add_entry(True, "#ttg", "#ttng")

_WORD = re.compile(rf"-?\w+|{STRING}")
_PUNCTUATION = re.compile(r"[,()\[\]]")
_TYPE_SEPARATOR = re.compile(r"[,*]|->|to\b")
_ROLE_KEYWORDS = ("mask", "other", "deps")
_TOKEN_KINDS = ("ttg.async_copy_global_to_local", "ttg.async_commit_group", "ttg.async_wait")
_CUSTOM_KINDS = [kind for kind, x in TRITON.definitions.items() if not x.regions and not kind.startswith("passlens.")]


def _parse_arguments(parser: Parser, state: OperationState) -> None:
    """Parse everything before the colon, including the `roles` and `words` attributes."""
    roles, words, role, bracket_count = [], [], "", 0
    while not (parser.on_new_line or parser.at_end or parser.starts_with((":", "loc(", "}"))):
        if parser.starts_with("%"):
            state.operands.append(parser.parse_operand())
            roles.append(role)
        elif parser.starts_with("{"):
            parser.parse_attr_dict(state)
        elif parser.starts_with("@"):
            state.attrs["callee"] = parse_symbol(parser.expect_pattern(SYMBOL, "a function's name")[0])
        elif match := parser.accept_pattern(_PUNCTUATION):
            role = {"[": f"[{bracket_count}", "]": ""}.get(match[0], role)
            bracket_count += match[0] == "["
        else:
            word = parser.expect_pattern(_WORD, "an operand, a keyword or ':'")[0]
            if parser.accept_token("="):
                state.raw[word] = parser.expect_pattern(_WORD, f"the value of {word}")[0]
            elif word in _ROLE_KEYWORDS:
                role = word
            else:
                words.append(word)
    state.attrs |= {"roles": tuple(roles), "words": tuple(words)}


def _parse_types(parser: Parser) -> list[Type]:
    """Return the types after the colon. One whose name is omitted is returned as a tensor descriptor."""
    types: list[Type] = []
    if parser.starts_with("("):
        operands, results = parse_function_type(parser)
        return operands + results
    while not types or parser.accept_pattern(_TYPE_SEPARATOR):
        is_unnamed = parser.starts_with("<")
        types.append(OpaqueType(f"!tt.tensordesc{parser.scan_brackets()}") if is_unnamed else parse_type(parser))
    return types


@dialect.register_verbatim_parser(*_CUSTOM_KINDS)
def _parse_operation(parser: Parser, state: OperationState) -> None:
    _parse_arguments(parser, state)
    types: list[Type] = []
    while not parser.on_new_line and parser.accept_token(":"):
        # `tt.print` has one colon before its operands, and another before their types.
        if parser.starts_with("%"):
            state.operands += parser.parse_operands()
        else:
            types = _parse_types(parser)
    if state.name in _TOKEN_KINDS:
        state.results = [TOKEN_TYPE]
    elif state.result_count and not types:
        raise parser.create_error(f"expected ':' and the types of {state.name}")
    elif state.name == "tt.load" and types and isinstance(pointer := types[0], ScalarType | TensorType):
        state.results = [pointer._replace(dtype=get_pointee(pointer.dtype))]
    elif state.name == "tt.addptr":
        state.results = types[:1]
    elif state.name == "tt.split":
        state.results = types[-1:] * 2
    else:
        state.results = types[len(types) - state.result_count :]


_GENERIC_ROLES = {"ttg.async_copy_global_to_local": ("", "", "mask", "other"), "tt.load": ("", "", "")}
"""The role of each operand segment."""
_GENERIC_WORDS = {
    **dict.fromkeys(("tt.get_program_id", "tt.get_num_programs"), ("axis", ("x", "y", "z"))),
    "tt.atomic_rmw": ("atomic_rmw_op", ("", "and", "or", "xor", "add", "fadd", "max", "min", "umax", "umin", "exch")),
    "ttg.memdesc_subslice": ("offsets", ()),
}
"""The attribute that the custom form writes as `words`, and the names of its values if it is an enumeration."""


def _adapt_generic_form(parser: Parser, state: OperationState) -> None:
    if roles := _GENERIC_ROLES.get(state.name):
        sizes = zip(roles, pop_segments(parser, state))
        state.attrs["roles"] = tuple(role for role, size in sizes for _ in range(min(size or 0, 1)))
    else:
        key, names = _GENERIC_WORDS[state.name]
        numbers = re.findall(r"(?<!\w)\d{1,9}", state.raw.pop(key, ""))
        state.attrs["words"] = tuple(dict(enumerate(names)).get(int(number), number) for number in numbers)
        state.raw = {name: text for name, text in state.raw.items() if name not in ("sem", "scope")}


dialect.generic_adapters.add_entry(_adapt_generic_form, *_GENERIC_ROLES, *_GENERIC_WORDS)


@dialect.printers.register_handler(infer_launch_type.kind)
def _refuse_launch(printer: Printer, op: Op) -> str:
    raise CannotExecute(f"the launch {op.name} has no text, because it depends on the kernel's first snapshot")
