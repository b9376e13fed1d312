"""The inputs and output buffers of a module's entry functions."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from passlens.compiler.ir import ArrayType, Function, Op, OpaqueType, TupleType, Type
from passlens.compiler.ir.types import iter_leaves
from passlens.compiler.ops import REGISTRY


class InputSlot(NamedTuple):
    """One array that a caller passes."""

    name: str
    type: ArrayType


def _parse_index_attr(param: Op, key: str) -> tuple[int, ...] | None:
    text = dict(param.extra).get(key)
    return None if text is None else tuple(map(int, re.findall(r"\d{1,9}", text.partition(":")[0])))


def get_output_index(param: Op) -> tuple[int, ...] | None:
    """Return the `lmhlo.output_index` of the buffer argument `param`, or None if it has none."""
    return _parse_index_attr(param, "lmhlo.output_index")


def _is_output_only(param: Op) -> bool:
    return get_output_index(param) is not None and _parse_index_attr(param, "lmhlo.params") is None


def get_input_params(function: Function) -> list[Op]:
    """Return the parameters of `function` that are not output-only, ordered by `lmhlo.params` where present."""
    params = [param for param in function.body.params if not _is_output_only(param)]
    return sorted(params, key=lambda param: _parse_index_attr(param, "lmhlo.params") or (len(params),))


def _list_inputs(function: Function) -> list[tuple[str, Type]]:
    list_inputs = REGISTRY.entry_inputs.get(getattr(function, "op_name", ""))
    return list_inputs(function) if list_inputs else [(param.name, param.type) for param in get_input_params(function)]


def get_input_slots(functions: Sequence[Function]) -> list[InputSlot]:
    """Return the input arrays of `functions` in parameter order, flattening tuples and skipping opaque types."""
    return [
        InputSlot(f"{name}#{index}" if isinstance(input_type, TupleType) else name, type)
        for function in functions
        for name, input_type in _list_inputs(function)
        for index, type in enumerate(iter_leaves(input_type))
        if not isinstance(type, OpaqueType | TupleType) and type.dtype.kind != "opaque"
    ]
