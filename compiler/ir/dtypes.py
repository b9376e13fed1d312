"""Element types."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np

Kind = Literal["bool", "int", "uint", "float", "complex", "opaque"]


class Quantization(NamedTuple):
    """A stored integer q represents (q - zero point) * scale."""

    stored: "DType"
    expressed: "DType"
    limits: tuple[int, int]
    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int | None
    """The dimension of per-axis quantization, or None for per-tensor quantization."""


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. There is one object for each, so they compare by identity."""

    name: str
    mlir: str
    kind: Kind
    bits: int
    storage: np.dtype[Any]
    """The exact NumPy type, as in an .npz file."""
    compute_dtype: np.dtype[Any]
    """The dtype that values are computed in, which CuPy supports and which represents every value exactly."""
    quantization: Quantization | None = None
    """A quantized type is opaque to passes, since neither integer nor float identities hold for it."""

    def __repr__(self) -> str:
        return self.name

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def is_inexact(self) -> bool:
        return self.kind in ("float", "complex")

    @cached_property
    def float64_dtype(self) -> np.dtype[Any]:
        """The compute dtype in the float64 reference evaluation."""
        return np.dtype({"float": np.float64, "complex": np.complex128}.get(self.kind, self.compute_dtype))

    @cached_property
    def finfo(self) -> Any:
        """The limits of a floating-point type."""
        return ml_dtypes.finfo(self.storage)  # type: ignore[no-untyped-call]

    @cached_property
    def unit_roundoff(self) -> float:
        """The largest relative error of one rounding to this type."""
        return float(self.finfo.eps) / 2 if self.is_inexact else 0.0

    @cached_property
    def limits(self) -> tuple[int, int]:
        """The minimum and maximum value of an integer type."""
        if self.kind == "int":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, (1 << self.bits) - 1

    @property
    def component(self) -> "DType":
        """The type of a complex number's parts; for any other type, the type itself."""
        return {C64: F32, C128: F64}.get(self, self)


HLO_DTYPES: dict[str, DType] = {}
MLIR_DTYPES: dict[str, DType] = {}


def _define_dtype(name: str, mlir: str, kind: Kind, bits: int, storage: Any, compute_dtype: Any = None) -> DType:
    dtype = DType(name, mlir, kind, bits, np.dtype(storage), np.dtype(compute_dtype or storage))
    HLO_DTYPES[name] = MLIR_DTYPES[mlir] = dtype
    return dtype


def _define_families() -> None:
    for bits in (2, 4, 8, 16, 32, 64):
        library, compute_bits = (ml_dtypes, 8) if bits < 8 else (np, bits)
        signed = _define_dtype(
            f"s{bits}", f"i{bits}", "int", bits, getattr(library, f"int{bits}"), f"int{compute_bits}"
        )
        MLIR_DTYPES[f"si{bits}"] = signed
        _define_dtype(f"u{bits}", f"ui{bits}", "uint", bits, getattr(library, f"uint{bits}"), f"uint{compute_bits}")
    eight_bit = ("e3m4", "e4m3", "e4m3fn", "e4m3fnuz", "e4m3b11fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
    for bits, formats in ((4, ("e2m1fn",)), (6, ("e2m3fn", "e3m2fn")), (8, eight_bit)):
        for layout in formats:
            storage = getattr(ml_dtypes, f"float{bits}_{layout}")
            _define_dtype(f"f{bits}{layout}", f"f{bits}{layout.upper()}", "float", bits, storage, np.float32)


_define_families()
PRED = _define_dtype("pred", "i1", "bool", 1, np.bool_)
INDEX = _define_dtype("index", "index", "int", 64, np.int64)
BF16 = _define_dtype("bf16", "bf16", "float", 16, ml_dtypes.bfloat16, np.float32)
F16 = _define_dtype("f16", "f16", "float", 16, np.float16, np.float32)
F32 = _define_dtype("f32", "f32", "float", 32, np.float32)
F64 = _define_dtype("f64", "f64", "float", 64, np.float64)
C64 = _define_dtype("c64", "complex<f32>", "complex", 64, np.complex64)
C128 = _define_dtype("c128", "complex<f64>", "complex", 128, np.complex128)
S8, S32, S64, U8, U32 = (HLO_DTYPES[name] for name in ("s8", "s32", "s64", "u8", "u32"))


@cache
def get_opaque_dtype(text: str) -> DType:
    """Return the interned element type for `text`, which is preserved but not interpreted."""
    return DType(text, text, "opaque", 0, np.dtype("V1"), np.dtype("V1"))


@cache
def get_quantized_dtype(text: str, quantization: Quantization) -> DType:
    """Return the interned element type for `text`, whose parameters are `quantization`."""
    stored = quantization.stored
    return DType(text, text, "opaque", stored.bits, stored.storage, stored.compute_dtype, quantization)
