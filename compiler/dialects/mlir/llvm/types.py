"""The LLVM dialect's types. A pointer is a 64-bit integer, and an aggregate is the flat array of its scalars."""

import re
from functools import lru_cache
from typing import NamedTuple

from passlens.compiler.ir import DType, OpaqueType, ScalarType, Type
from passlens.compiler.ir.dtypes import MLIR_DTYPES, S64
from passlens.compiler.ir.types import VECTOR_ENCODING, EncodedTensorType

POINTER = DType("!llvm.ptr", "!llvm.ptr", "int", 64, S64.storage, S64.compute_dtype)
POINTER_TYPE = ScalarType(POINTER)
_ARRAY = re.compile(r"array<(\d{1,9}) x (.*)>")
_STRUCT = re.compile(r"struct<\((.*)\)>")
_VECTOR = re.compile(r"vector<(\d{1,9})x(\w+)>")
_MAX_DEPTH = 32


class Member(NamedTuple):
    type: Type
    start: int
    """The index of its first scalar in the aggregate."""


def count_scalars(type: Type) -> int:
    """Return the number of scalars in the scalar, vector or aggregate `type`."""
    return type.size if isinstance(type, EncodedTensorType) else 1


def _split_fields(text: str) -> list[str]:
    fields, depth = [""], 0
    for character in text:
        depth += (character == "<") - (character == ">")
        if character == "," and not depth:
            fields.append("")
        else:
            fields[-1] += character
    return [field.strip() for field in fields]


def _get_storage_dtype(type: Type) -> DType | None:
    if not isinstance(type, ScalarType | EncodedTensorType):
        return None
    return S64 if type.dtype is POINTER else type.dtype


@lru_cache(maxsize=1 << 10)
def parse_llvm_type(text: str) -> Type:
    """Return the type `text`, whose `!llvm.` is optional. An aggregate of several scalar types is opaque."""
    name = text.removeprefix("!llvm.")
    if name == "ptr":
        return POINTER_TYPE
    if name in MLIR_DTYPES:
        return ScalarType(MLIR_DTYPES[name])
    if (match := _VECTOR.fullmatch(name)) and match[2] in MLIR_DTYPES:
        return EncodedTensorType(MLIR_DTYPES[match[2]], (int(match[1]),), VECTOR_ENCODING)
    fields, count = [], 1
    if name.count("<") > _MAX_DEPTH:
        pass
    elif match := _ARRAY.fullmatch(name):
        fields, count = [parse_llvm_type(match[2])], int(match[1])
    elif match := _STRUCT.fullmatch(name):
        fields = [parse_llvm_type(field) for field in _split_fields(match[1])]
    dtypes = {_get_storage_dtype(field) for field in fields}
    if len(dtypes) != 1 or (dtype := dtypes.pop()) is None:
        return OpaqueType(f"!llvm.{name}")
    return EncodedTensorType(dtype, (count * sum(map(count_scalars, fields)),), f"!llvm.{name}")


@lru_cache(maxsize=1 << 12)
def get_member(type: Type, position: tuple[int, ...]) -> Member:
    """Return the member of the aggregate `type` at `position`, or raise ValueError or IndexError."""
    start = 0
    for index in position:
        name = type.encoding.removeprefix("!llvm.") if isinstance(type, EncodedTensorType) else ""
        if match := _ARRAY.fullmatch(name):
            type = parse_llvm_type(match[2])
            start += index * count_scalars(type)
        elif match := _STRUCT.fullmatch(name):
            fields = [parse_llvm_type(field) for field in _split_fields(match[1])]
            type, start = fields[index], start + sum(map(count_scalars, fields[:index]))
        else:
            raise ValueError(f"{type} is not an aggregate")
    return Member(type, start)


def has_pointer(type: Type) -> bool:
    """Return whether `type` is or contains a pointer."""
    return type == POINTER_TYPE or (isinstance(type, EncodedTensorType) and "ptr" in type.encoding)
