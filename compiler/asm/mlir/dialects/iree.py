"""The assembly formats of IREE's `util`, `flow`, `hal.tensor` and extension operations.

Most have one outline: operands among symbols, keywords and brackets; types with their dynamic sizes; and regions. One
parser reads that outline, and each operation is printed as it was read.
"""

import re

from passlens.compiler.asm.mlir.attributes import SYMBOL, parse_symbol
from passlens.compiler.asm.mlir.formats.operation_state import OperationState
from passlens.compiler.asm.mlir.literals import parse_constant_value, resolve_resource
from passlens.compiler.asm.mlir.op_parser import Parser
from passlens.compiler.asm.mlir.types import parse_type
from passlens.compiler.asm.scanner import STRING
from passlens.compiler.dialects import IREE
from passlens.compiler.dialects.iree.ops import BINDING_LOADS, BINDING_STORES
from passlens.compiler.dialects.mlir.view_shapes import SLICE_ATTRS
from passlens.compiler.ir import Elided, ScalarType, Type
from passlens.compiler.ir.dtypes import PRED
from passlens.compiler.ops import Dialect

from .common import get_element_type, parse_mixed_list, parse_typed_operands

dialect = Dialect()
dialect.add_terminators("util.return", "flow.return", "iree_linalg_ext.yield")

_WORD = re.compile(rf"\w+|{STRING}")
_PUNCTUATION = re.compile(r"[,()\[\]=]|::")
_REGION_START = re.compile(r"\{\s*(?:\n|\}|[%^])")
_VALUE_KINDS = ("util.global", "util.unfoldable_constant", "flow.tensor.constant")
_BINDING_KINDS = (*BINDING_LOADS, *BINDING_STORES)
_OWN_SYNTAX_KINDS = (*_VALUE_KINDS, *_BINDING_KINDS, "util.assume.int", "hal.buffer_view.dim")


def _assign_role(state: OperationState, role: str) -> None:
    """Give `role` to the operands that have none yet."""
    roles = state.attrs.get("roles", ())
    state.attrs["roles"] = roles + (role,) * (len(state.operands) - len(roles))


def _is_at_line_end(parser: Parser) -> bool:
    return parser.on_new_line or parser.at_end or parser.starts_with(("loc(", "}"))


def _parse_arguments(parser: Parser, state: OperationState) -> None:
    """Parse everything before the types or the first region."""
    words, symbols, role = [], [], ""
    while not (_is_at_line_end(parser) or _REGION_START.match(parser.text, parser.pos)):
        if match := parser.accept_pattern(_PUNCTUATION):
            role = {"[": "[", "(": "(", "]": "", ")": ""}.get(match[0], role)
        elif parser.starts_with((":", "->")):
            break
        elif parser.starts_with("%"):
            state.operands.append(parser.parse_operand())
        elif parser.starts_with("@"):
            symbols.append(parse_symbol(parser.expect_pattern(SYMBOL, "a symbol")[0]))
        elif parser.starts_with("{"):
            parser.parse_attr_dict(state)
        else:
            word = parser.expect_pattern(_WORD, "an operand, a keyword or ':'")[0]
            if word in ("ins", "outs"):
                parse_typed_operands(parser, state)
                _assign_role(state, word)
            elif word in ("on", "affinity") and parser.starts_with("("):
                parser.scan_brackets()
            elif word == "for":
                role = word
            else:
                words.append(word)
        _assign_role(state, role)
    state.attrs |= {"words": tuple(words), "symbols": tuple(symbols)}


def _parse_sized_type(parser: Parser, state: OperationState, index: int | None) -> Type:
    """Parse the type of an operand or of result `index`, with its tied operand and its dynamic sizes."""
    if parser.starts_with("%"):
        state.operands.append(parser.parse_operand())
        _assign_role(state, f"tied {index}")
        type = parse_type(parser) if parser.accept_token("as") else parser.types[state.operands[-1]]
    else:
        type = parse_type(parser)
        type = parse_type(parser) if not parser.on_new_line and parser.accept_token("as") else type
    if parser.starts_with("{%"):
        parser.expect_tokens("{")
        state.operands += parser.parse_list(parser.parse_operand, "}")
        _assign_role(state, "sizes" if index is None else f"sizes {index}")
    return type


def _parse_sized_types(parser: Parser, state: OperationState, are_results: bool) -> list[Type]:
    types: list[Type] = []
    is_parenthesized = parser.accept_token("(")
    while parser.accept_token(",") if types else not parser.starts_with(")"):
        types.append(_parse_sized_type(parser, state, len(types) if are_results else None))
    if is_parenthesized:
        parser.expect_tokens(")")
    return types


def _parse_signature(parser: Parser, state: OperationState) -> None:
    """Parse `: types -> types`, of which either part may be absent. Without an arrow, the types are the results'."""
    if not _is_at_line_end(parser) and parser.accept_token(":"):
        line = parser.text[parser.pos : parser.text.find("\n", parser.pos)].partition(" loc(")[0]
        are_results = " -> " not in line and state.name != "flow.tensor.load"
        state.results = _parse_sized_types(parser, state, are_results)[: state.result_count]
    if parser.accept_token("->"):
        state.results = _parse_sized_types(parser, state, True)[: state.result_count]


def _skip_annotations(parser: Parser, state: OperationState) -> None:
    """Parse the attributes and the target device that may follow the types."""
    while not (_is_at_line_end(parser) or _REGION_START.match(parser.text, parser.pos) or parser.starts_with("=")):
        if parser.accept_token("attributes") or parser.starts_with("{"):
            parser.parse_attr_dict(state)
        elif parser.accept_token("to") or parser.accept_token("on"):
            parser.expect_pattern(re.compile(r"#[\w.]+"), "a device")
            if parser.starts_with("<"):
                parser.scan_brackets()
        else:
            raise parser.create_error(f"expected the end of {state.name}")


@dialect.register_verbatim_parser(*(kind for kind in IREE.definitions if kind not in _OWN_SYNTAX_KINDS))
def _parse_operation(parser: Parser, state: OperationState) -> None:
    _parse_arguments(parser, state)
    _parse_signature(parser, state)
    _skip_annotations(parser, state)
    if state.name == "flow.dispatch.workgroups":
        parser.expect_tokens("=", "(")
        state.regions.append(parser.parse_region(parser.parse_list(parser.parse_param, ")")))
    elif _REGION_START.match(parser.text, parser.pos):
        state.regions.append(parser.parse_region())
        _parse_signature(parser, state)
    if not parser.on_new_line and parser.accept_token("count"):
        parser.expect_tokens("(")
        params = parser.parse_list(parser.parse_param, ")")
        parser.expect_tokens("->")
        parser.scan_brackets()
        state.regions.append(parser.parse_region(params))
    if state.name == "flow.tensor.load":
        state.results = list(map(get_element_type, state.results))
    elif state.name == "util.call":
        state.attrs["callee"] = "".join(state.attrs["symbols"])
        if len(set(state.attrs.get("roles", ()))) > 1:
            raise parser.create_error("Passlens does not know calls with tied results")


@dialect.register_verbatim_parser(*_BINDING_KINDS)
def _parse_binding_access(parser: Parser, state: OperationState) -> None:
    state.operands = parser.parse_operands()
    _assign_role(state, "")
    for attr in SLICE_ATTRS:
        parser.expect_tokens(",", attr.name, "=")
        state.attrs[attr.name] = parse_mixed_list(parser, state)
    _assign_role(state, "[")
    parser.parse_attr_dict(state)
    _parse_signature(parser, state)


@dialect.register_verbatim_parser("util.assume.int")
def _parse_assumptions(parser: Parser, state: OperationState) -> None:
    while not state.operands or parser.accept_token(","):
        state.operands.append(parser.parse_operand())
        parser.scan_brackets()
    _assign_role(state, "")
    parser.expect_tokens(":")
    state.results = _parse_sized_types(parser, state, True)


@dialect.register_verbatim_parser("hal.buffer_view.dim")
def _parse_view_dim(parser: Parser, state: OperationState) -> None:
    parser.expect_tokens("<")
    state.operands = [parser.parse_operand()]
    parser.expect_tokens(":", "!hal.buffer_view", ">")
    _parse_operation(parser, state)


@dialect.register_verbatim_parser(*_VALUE_KINDS)
def _parse_value(parser: Parser, state: OperationState) -> None:
    """Parse `[private mutable @name {attributes} =] value : type`. A global may lack its value."""
    if state.name == "util.global":
        parser.scan_until("@")
        state.attrs["symbols"] = (parse_symbol(parser.expect_pattern(SYMBOL, "the global's name")[0]),)
        while parser.starts_with(("<", "{")):
            parser.scan_brackets()
        parser.accept_token("=")
    start = parser.pos
    text = parser.scan_until(":\n").strip() if not parser.starts_with(":") else ""
    has_type = not parser.on_new_line and parser.accept_token(":")
    type = parse_type(parser) if has_type else ScalarType(PRED)
    state.results = [type][: state.result_count]
    with parser.locate_errors(start):
        if text and not text.startswith("#util.uninitialized"):
            value = Elided(text) if text.startswith("#") else parse_constant_value(text, type)
            state.attrs["value"] = resolve_resource(value, type, parser.blobs) if isinstance(value, Elided) else value
