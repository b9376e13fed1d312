"""The types of values. They are plain tuples, so comparing and hashing them costs no Python call."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeGuard

from .dtypes import DType

DYNAMIC = -1
type Shape = tuple[int, ...]


def _format_sizes(shape: Shape) -> str:
    return ",".join("?" if size == DYNAMIC else str(size) for size in shape)


class ShapedType(Protocol):
    """A type whose values are arrays: a tensor, a buffer, or a scalar, whose shape is empty."""

    @property
    def dtype(self) -> DType: ...

    @property
    def shape(self) -> Shape: ...


class TensorType(NamedTuple):
    dtype: DType
    shape: Shape = ()

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_static(self) -> bool:
        return DYNAMIC not in self.shape

    def with_shape(self, shape: Sequence[int]) -> "TensorType":
        """Return the tensor type with this element type and `shape`."""
        return TensorType(self.dtype, tuple(shape))

    def with_dtype(self, dtype: DType) -> "TensorType":
        """Return the tensor type with this shape and `dtype`."""
        return TensorType(dtype, self.shape)

    def __str__(self) -> str:
        return f"{self.dtype.name}[{_format_sizes(self.shape)}]"


class EncodedTensorType(TensorType):
    """A tensor with an encoding that only says where its elements are held, such as a Triton layout."""

    __slots__ = ()

    def __new__(cls, dtype: DType, shape: Shape, encoding: str) -> "EncodedTensorType":
        return tuple.__new__(cls, (dtype, shape, encoding))

    def __getnewargs__(self) -> tuple[Any, ...]:
        return tuple(self)

    def __repr__(self) -> str:
        return f"EncodedTensorType{tuple(self)}"

    @property
    def encoding(self) -> str:
        return str(self[-1])

    def _replace(self, **fields: Any) -> "EncodedTensorType":
        return EncodedTensorType(fields.get("dtype", self.dtype), fields.get("shape", self.shape), self.encoding)


class FlatTensorType(TensorType):
    """The type of an input that takes an array of any shape, as its elements in row-major order."""


class ScalarType(NamedTuple):
    """MLIR's bare `f32` or `index`, as opposed to a tensor of rank 0."""

    dtype: DType

    @property
    def shape(self) -> Shape:
        return ()

    def __str__(self) -> str:
        return self.dtype.mlir


class MemRefType(NamedTuple):
    """A buffer. `suffix` is its layout and memory space as written."""

    dtype: DType
    shape: Shape = ()
    suffix: str = ""
    ranked: bool = True

    def __str__(self) -> str:
        return f"memref {self.dtype.name}[{_format_sizes(self.shape) if self.ranked else '*'}]"


VECTOR_ENCODING = "vector"
"""The encoding of MLIR's fixed-size `vector` type, whose values are those of a tensor."""


class VectorMemRefType(MemRefType):
    """A buffer of vectors. The last `vector_rank` sizes of its shape are those of each vector."""

    __slots__ = ()

    def __new__(cls, dtype: DType, shape: Shape, suffix: str, ranked: bool, vector_rank: int) -> "VectorMemRefType":
        return tuple.__new__(cls, (dtype, shape, suffix, ranked, vector_rank))

    def __getnewargs__(self) -> tuple[Any, ...]:
        return tuple(self)

    def __repr__(self) -> str:
        return f"VectorMemRefType{tuple(self)}"

    @property
    def vector_type(self) -> EncodedTensorType:
        return EncodedTensorType(self.dtype, self.shape[-int(self[-1]) :], VECTOR_ENCODING)

    def _replace(self, **fields: Any) -> "VectorMemRefType":
        return VectorMemRefType(*MemRefType(*self[:4])._replace(**fields), self.vector_type.rank)


class TupleType(NamedTuple):
    elements: tuple["Type", ...]

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.elements))})"


class Results(TupleType):
    """The result types of an MLIR operation with zero or several results. It equals the corresponding `TupleType`."""

    __slots__ = ()


class OpaqueType(NamedTuple):
    """A type that is preserved as text but not interpreted."""

    text: str

    def __str__(self) -> str:
        return self.text


Type = TensorType | ScalarType | MemRefType | TupleType | OpaqueType
ArrayType = TensorType | ScalarType | MemRefType
TOKEN = OpaqueType("token[]")
VOID = Results(())


def is_shaped(type: Type) -> TypeGuard[ShapedType]:
    """Return whether `type` has an element type and a shape. Any type but a tuple or an opaque one has."""
    return not isinstance(type, (TupleType, OpaqueType))


def get_dtype(type: Type) -> DType | None:
    """Return the element type of `type`, or None if it is not shaped."""
    return type.dtype if is_shaped(type) else None


def get_shape(type: Type) -> Shape:
    """Return the shape of `type`, which is empty if it is not shaped."""
    return type.shape if is_shaped(type) else ()


def pack_types(types: Sequence[Type]) -> Type:
    """Return the only element of `types`, or else a `Results` of them."""
    return types[0] if len(types) == 1 else Results(tuple(types))


def unpack_type(type: Type) -> tuple[Type, ...]:
    """Return the result types that `pack_types` packed into `type`."""
    return type.elements if isinstance(type, Results) else (type,)


def iter_leaves(type: Type) -> Iterator[Type]:
    """Yield the non-tuple types nested in `type`, in order."""
    if isinstance(type, TupleType):
        for element in type.elements:
            yield from iter_leaves(element)
    else:
        yield type


def shapes_match(a: Sequence[int], b: Sequence[int]) -> bool:
    """Return whether the shapes `a` and `b` are equal, where a dynamic size matches any size."""
    return len(a) == len(b) and all(x == y or DYNAMIC in (x, y) for x, y in zip(a, b))


def types_match(a: Type, b: Type) -> bool:
    """Return whether the types `a` and `b` are equal, where a dynamic size matches any size."""
    if a == b:
        return True
    if isinstance(a, TensorType) and isinstance(b, TensorType):
        return a.dtype is b.dtype and shapes_match(a.shape, b.shape)
    if isinstance(a, TupleType) and isinstance(b, TupleType):
        return len(a.elements) == len(b.elements) and all(map(types_match, a.elements, b.elements))
    return False


def is_static_unquantized(type: Type) -> bool:
    """Return whether `type` has no dynamic size and no quantized element type."""
    if isinstance(type, TensorType):
        return DYNAMIC not in type.shape and type.dtype.quantization is None
    return not isinstance(type, TupleType) or all(map(is_static_unquantized, type.elements))


def is_future(type: Type) -> bool:
    """Return whether `type` is a StableHLO future, the result of an asynchronous start."""
    return isinstance(type, OpaqueType) and type.text.startswith("!stablehlo.future<")


def get_byte_size(type: TensorType | MemRefType) -> int:
    """Return the size in bytes of an array of the static type `type`."""
    return math.prod(type.shape) * type.dtype.storage.itemsize


def get_static_arrays(type: Type) -> list[TensorType | MemRefType]:
    """Return the tensor and buffer types in `type` that have no dynamic size."""
    return [
        leaf for leaf in iter_leaves(type) if isinstance(leaf, TensorType | MemRefType) and DYNAMIC not in leaf.shape
    ]


def count_elements(type: Type) -> int:
    """Return the element count of the first static array in `type`, or 0 if it has none."""
    return next((math.prod(array.shape) for array in get_static_arrays(type)), 0)
