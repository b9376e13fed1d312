"""One IR for HLO, StableHLO, MHLO and the other MLIR dialects."""

from .dtypes import DType
from .literal import Elided, Literal
from .locations import SourceLocation, SourceMap
from .names import NameUniquer
from .nodes import Attrs, Function, Module, Op, Region, create_element_op
from .types import (
    DYNAMIC,
    TOKEN,
    VOID,
    ArrayType,
    MemRefType,
    OpaqueType,
    Results,
    ScalarType,
    Shape,
    ShapedType,
    TensorType,
    TupleType,
    Type,
)

__all__ = [
    "DYNAMIC",
    "TOKEN",
    "VOID",
    "ArrayType",
    "Attrs",
    "DType",
    "Elided",
    "Function",
    "Literal",
    "MemRefType",
    "Module",
    "NameUniquer",
    "Op",
    "OpaqueType",
    "Region",
    "Results",
    "ScalarType",
    "Shape",
    "ShapedType",
    "SourceLocation",
    "SourceMap",
    "TensorType",
    "TupleType",
    "Type",
    "create_element_op",
]
