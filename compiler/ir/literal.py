"""The values of constants."""

import hashlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .dtypes import DType


class Literal:
    """An array rounded to its element type. A splat is stored as one element, regardless of its type's shape."""

    __slots__ = ("_digest", "array")

    def __init__(self, values: ArrayLike, dtype: DType) -> None:
        with np.errstate(all="ignore"):
            array = np.asarray(values).astype(dtype.storage).astype(dtype.compute_dtype, order="C", copy=False)
        content = array.tobytes()
        if array.size and content == content[: array.itemsize] * array.size:
            array, content = np.array(array.flat[0]), content[: array.itemsize]
        array.flags.writeable = False
        self.array: NDArray[Any] = array
        # Hashing the bytes distinguishes -0 from 0 and makes a NaN equal to itself.
        self._digest = hashlib.blake2b(content, digest_size=16, person=array.dtype.str.encode()).hexdigest()

    @property
    def is_splat(self) -> bool:
        return self.array.ndim == 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Literal) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"Literal({self._digest})"


class Elided(NamedTuple):
    """A constant whose text does not give its values, such as `{...}`."""

    text: str


class TupleLiteral(Elided):
    """An HLO tuple constant. Passes treat it as elided, but it can be evaluated."""

    arrays: tuple[Literal, ...]
