"""The arguments and result of one execution, from the `HloSnapshot` that XLA dumped."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from passlens.compiler.errors import InputError
from passlens.compiler.ir import Function, TupleType, Type
from passlens.compiler.ir.types import get_dtype, get_shape
from passlens.compiler.runtime.inputs.npz import HostArray

from .protos import create_message


def _iter_literal_arrays(literal: Any, type: Type) -> Iterator[HostArray]:
    """Yield the arrays of `literal`. Raise ValueError if they do not match `type`."""
    if isinstance(type, TupleType):
        for part, element in zip(literal.tuple_literals, type.elements, strict=True):
            yield from _iter_literal_arrays(part, element)
        return
    dtype, shape = get_dtype(type), get_shape(type)
    if dtype is None or dtype.kind == "opaque":
        return
    stored = getattr(literal, dtype.name)
    if isinstance(stored, bytes):
        flat = np.frombuffer(stored, dtype.storage)
    else:
        flat = np.array(stored, dtype.component.storage).view(dtype.storage)
    if tuple(literal.shape.dimensions) != shape or flat.size != math.prod(shape):
        raise ValueError(f"a literal of shape {list(literal.shape.dimensions)} does not match {type}")
    major_first = list(literal.shape.layout.minor_to_major)[::-1] or list(range(len(shape)))
    physical = flat.reshape([shape[dimension] for dimension in major_first])
    yield physical.transpose(np.argsort(major_first)).astype(dtype.compute_dtype, order="C")


def read_execution(content: bytes, entry: Function, file: str) -> tuple[list[HostArray], Sequence[HostArray] | None]:
    """Return the inputs of `entry` in the `HloSnapshot` `content`, and the outputs if it has them."""
    snapshot = create_message("HloSnapshot")
    try:
        snapshot.ParseFromString(content)
        pairs = zip(snapshot.arguments, entry.body.params, strict=True)
        inputs = [array for literal, param in pairs for array in _iter_literal_arrays(literal, param.type)]
    except (DecodeError, ValueError, IndexError):
        raise InputError(f"{file} does not hold this module's arguments") from None
    try:
        return inputs, list(_iter_literal_arrays(snapshot.result, entry.body.type))
    except (ValueError, IndexError):
        return inputs, None
