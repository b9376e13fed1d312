"""Assembly formats and types of the LLVM dialect."""

import re
from functools import lru_cache

from passlens.compiler.asm.mlir.attributes import SYMBOL, parse_symbol
from passlens.compiler.asm.mlir.formats.operation_state import OperationState
from passlens.compiler.asm.mlir.literals import parse_constant_value
from passlens.compiler.asm.mlir.op_parser import Parser
from passlens.compiler.asm.mlir.op_text import OpText, create_text_parser, parse_position
from passlens.compiler.dialects import LLVM
from passlens.compiler.dialects.mlir.llvm.memory_ops import CAST
from passlens.compiler.dialects.mlir.llvm.types import get_member, has_pointer, parse_llvm_type
from passlens.compiler.ir import Literal, ScalarType, TensorType, Type
from passlens.compiler.ir.dtypes import PRED
from passlens.compiler.ir.types import is_shaped
from passlens.compiler.ops import Dialect

from .common import get_element_type
from .vector import adapt_generic_form, require_vector

dialect = Dialect()

_CONSTANT = re.compile(r"\((true|false|[^:]*?(?= : ))(?: : (?:\w+<((?:\d+x)*))?.*)?\)")
_GLOBAL = re.compile(r"llvm\.mlir\.global [\w ]*(@[\w.$]+)(\([^()\n]*\)) (?:\{.*\} )?: ([^(\n]*?)(?: loc\(|$)", re.M)
_HINTS = ("fastmathFlags", "overflowFlags")

dialect.type_parsers.add_entry(parse_llvm_type, "!llvm.ptr", "!llvm.struct", "!llvm.array")


def _parse_constant(text: OpText) -> Literal:
    type, match = text.types[0], _CONSTANT.fullmatch(text.head)
    if match is None or not isinstance(type, ScalarType | TensorType) or has_pointer(type):
        raise ValueError(f"cannot read the constant {text.head[:40]}")
    payload = match[1]
    if payload.startswith("dense<["):  # an aggregate is flat
        payload = f"dense<[{re.sub(r'[][]', '', payload[6:-1])}]>"
    value = parse_constant_value(payload, type)
    if not isinstance(value, Literal):
        raise ValueError(f"the constant {text.head[:40]} is elided")
    return value


@lru_cache(maxsize=1)
def _find_globals(source: str) -> dict[str, OpText]:
    """Return the initializer and type of each global in the module text `source`, by symbol."""
    return {match[1]: OpText(match[2], [parse_llvm_type(match[3])]) for match in _GLOBAL.finditer(source)}


def _interpret_op(parser: Parser, state: OperationState, text: OpText) -> list[Type]:
    assert state.definition is not None
    name, (head, types) = state.name.removeprefix("llvm."), text
    if not all(map(is_shaped, types)) or re.match(r"volatile|.* atomic\b", head):
        raise ValueError(f"{state.name} has an unsupported type or form")
    for key in _HINTS:
        state.raw.pop(key, None)
    if any(attr.name == "position" for attr in state.definition.attrs):
        state.attrs["position"] = (None,) if name.endswith("element") else parse_position(head)
    result = types[-1] if types else None
    if name == "mlir.constant":
        state.attrs["value"] = _parse_constant(text)
    elif name == "mlir.addressof":
        initializer = _find_globals(parser.text)[head]
        state.attrs |= {"name": head, "value": _parse_constant(initializer), "element_type": initializer.types[0]}
    elif name in ("icmp", "fcmp"):
        state.attrs["predicate"] = head.split('"')[1].lstrip("_")
        result = types[0]._replace(dtype=PRED)  # type: ignore[call-arg]
    elif name == "getelementptr":
        state.attrs["element_type"], result = types[-1], types[-2]
    elif name == "alloca":
        state.attrs["element_type"] = parse_llvm_type(head.partition(" x ")[2])
    elif name == "extractvalue":
        result = get_member(types[0], state.attrs["position"]).type
    elif name == "extractelement":
        result = get_element_type(types[0])
    elif name == "shufflevector":
        result = require_vector(types[0])._replace(shape=(len(state.attrs["position"]),))
    elif name == "call":
        if (callee := SYMBOL.match(head)) is None or "vararg" in head:
            raise ValueError("the call is indirect or variadic")
        state.attrs["callee"] = parse_symbol(callee[0])
    if state.name == CAST:
        return types[len(state.operands) :]
    return [result] if result is not None and state.result_count else []


dialect.register_verbatim_parser(*LLVM.definitions)(create_text_parser(_interpret_op))
dialect.generic_adapters.add_entry(adapt_generic_form, *LLVM.definitions)
