"""Triton's pointer types, and the array types in which its other types are executed."""

import re
from dataclasses import dataclass
from functools import cache, lru_cache

from passlens.compiler.ir import DType, OpaqueType, ScalarType, TensorType, Type
from passlens.compiler.ir.dtypes import MLIR_DTYPES, S32, S64, get_opaque_dtype
from passlens.compiler.ir.types import Results

MAX_DESCRIPTOR_RANK = 5
DESCRIPTOR_TYPE = TensorType(S64, (2 + 2 * MAX_DESCRIPTOR_RANK,))
"""A tensor descriptor's fields: its base pointer, whether it pads with NaN, its shape and its strides."""
TOKEN_TYPE = OpaqueType("!ttg.async.token")
_POINTER = re.compile(r"!tt\.ptr<(\w+)(?:, *\d+)?>")
_BLOCK = re.compile(r"!(ttg\.memdesc|tt\.tensordesc)<(?:tensor<)?((?:\d{1,9}x)*)(\w+)")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PointerDType(DType):
    """The address of an element of `pointee` in global or shared memory, held as a 64-bit integer."""

    pointee: DType


@cache
def _get_pointer_dtype(text: str, pointee: DType) -> PointerDType:
    return PointerDType(text, text, "int", 64, S64.storage, S64.compute_dtype, pointee=pointee)


def parse_pointer_type(text: str) -> Type:
    """Return the scalar type of the pointer `text`, which is opaque unless it points to numbers."""
    match = _POINTER.fullmatch(text)
    pointee = MLIR_DTYPES.get(match[1]) if match else None
    return ScalarType(_get_pointer_dtype(text, pointee) if pointee else get_opaque_dtype(text))


def get_pointee(dtype: DType) -> DType:
    """Return the element type that `dtype` points to, or `dtype` itself if it is not a pointer."""
    return dtype.pointee if isinstance(dtype, PointerDType) else dtype


def get_block_type(type: Type) -> TensorType | None:
    """Return the tile that the shared memory or tensor descriptor `type` describes, or None for any other type."""
    match = _BLOCK.match(type.text) if isinstance(type, OpaqueType) else None
    if match is None or (dtype := MLIR_DTYPES.get(match[3].replace("ui", "i"))) is None:
        return None
    return TensorType(dtype, tuple(map(int, match[2].split("x")[:-1])))


@lru_cache(maxsize=1 << 12, typed=True)
def legalize_type(type: Type) -> Type:
    """Return `type` without its layout encoding. A view of shared memory becomes the tensor of its addresses."""
    if isinstance(type, Results):
        return Results(tuple(map(legalize_type, type.elements)))
    if isinstance(type, TensorType):
        return TensorType(type.dtype, type.shape)
    if block := get_block_type(type):
        if str(type).startswith("!tt.tensordesc"):
            return DESCRIPTOR_TYPE
        return block.with_dtype(_get_pointer_dtype(f"!ttg.address<{block.dtype.mlir}>", block.dtype))
    return ScalarType(S32) if type == TOKEN_TYPE else type
