"""Assembly formats of `vector` and `index`, and the `vector` type."""

import re

from passlens.compiler.asm.mlir.formats.operation_state import OperationState
from passlens.compiler.asm.mlir.literals import parse_constant_value, unquote_string
from passlens.compiler.asm.mlir.op_parser import Parser
from passlens.compiler.asm.mlir.op_text import (
    OpText,
    create_text_parser,
    keep_as_variant,
    move_declared_attrs,
    parse_position,
)
from passlens.compiler.dialects import INDEX, VECTOR
from passlens.compiler.ir import OpaqueType, ScalarType, TensorType, Type
from passlens.compiler.ir.dtypes import MLIR_DTYPES, PRED
from passlens.compiler.ir.types import VECTOR_ENCODING, EncodedTensorType
from passlens.compiler.ops import Dialect

from .common import get_element_type

dialect = Dialect()

_VECTOR = re.compile(r"vector<((?:\d{1,9}x)*)(\w+)>")
_CUSTOM_FORM_ATTRS = frozenset(["position", "predicate", "value", "string", "element_type", "callee"])
_KIND = re.compile(r"<(\w+)>")
_FASTMATH = re.compile(r"fastmath<.*?>")


@dialect.type_parsers.register_handler("vector")
def _parse_vector_type(text: str) -> Type:
    match = _VECTOR.fullmatch(text)
    if match is None or match[2] not in MLIR_DTYPES:
        return OpaqueType(text)
    return EncodedTensorType(MLIR_DTYPES[match[2]], tuple(map(int, match[1].split("x")[:-1])), VECTOR_ENCODING)


def require_vector(type: Type) -> TensorType:
    """Return `type`, or raise ValueError unless it is a vector of fixed size."""
    if not isinstance(type, TensorType):
        raise ValueError(f"expected a vector of fixed size, not {type}")
    return type


def _get_result_types(name: str, text: OpText, state: OperationState) -> list[Type]:
    types = text.types
    if not state.result_count:
        return []
    if name in ("extract", "extractelement") and len(types) == 1:
        vector, rank = require_vector(types[0]), len(parse_position(text.head))
        return [vector._replace(shape=vector.shape[rank:]) if rank < vector.rank else get_element_type(vector)]
    if name == "extract":
        return types[:1]
    if name == "to_elements":
        return [get_element_type(require_vector(types[0]))] * state.result_count
    if name == "shuffle":
        vector = require_vector(types[0])
        return [vector._replace(shape=(len(parse_position(text.head)), *vector.shape[1:]))]
    if name == "outerproduct" and not isinstance(types[1], ScalarType):
        vector = require_vector(types[0])
        return [vector._replace(shape=vector.shape + require_vector(types[1]).shape)]
    return types[:1] if name == "outerproduct" else [types[-1]]


def _interpret_vector_op(parser: Parser, state: OperationState, text: OpText) -> list[Type]:
    assert state.definition is not None
    declared, head = {attr.name for attr in state.definition.attrs}, _FASTMATH.sub("", text.head)
    if "position" in declared:
        state.attrs["position"] = parse_position(head)
    if "string" in declared and head.startswith("str"):
        state.attrs["string"] = unquote_string(head.removeprefix("str").strip())
    elif "kind" in declared and (kind := _KIND.search(head)):
        state.attrs["kind"] = kind[1]
    return _get_result_types(state.name.removeprefix("vector."), text, state)


def _interpret_index_op(parser: Parser, state: OperationState, text: OpText) -> list[Type]:
    type = ScalarType(PRED if state.name in ("index.cmp", "index.bool.constant") else MLIR_DTYPES["index"])
    if state.name == "index.cmp":
        state.attrs["predicate"] = text.head.partition("(")[0].strip()
    elif state.name.endswith(".constant"):
        state.attrs["value"] = parse_constant_value(text.head, type)
    return text.types[-1:] or [type]


def adapt_generic_form(parser: Parser, state: OperationState) -> None:
    """Execute the generic form only where it has the attributes of the custom form."""
    assert state.definition is not None
    if _CUSTOM_FORM_ATTRS.isdisjoint(attr.name for attr in state.definition.attrs):
        move_declared_attrs(state)
        for key in ("operandSegmentSizes", "fastmathFlags", "overflowFlags", "is_int_min_poison", "is_zero_poison"):
            state.raw.pop(key, None)
    else:
        keep_as_variant(parser, state)


dialect.register_verbatim_parser(*VECTOR.definitions)(create_text_parser(_interpret_vector_op))
dialect.register_verbatim_parser(*INDEX.definitions)(create_text_parser(_interpret_index_op))
dialect.generic_adapters.add_entry(adapt_generic_form, *VECTOR.definitions, *INDEX.definitions)
