"""A module's inputs and outputs as .npz files."""

import io
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from passlens.compiler.analysis.entry_signature import InputSlot, get_input_slots
from passlens.compiler.errors import InputError
from passlens.compiler.ir import Module
from passlens.compiler.ir.dtypes import BF16
from passlens.compiler.ir.names import get_stem, sanitize_name
from passlens.compiler.ir.types import FlatTensorType, shapes_match
from passlens.compiler.limits import UNPACKED

HostArray = NDArray[Any]


def read_npz(content: bytes | Path, file: str) -> dict[str, HostArray]:
    """Return the arrays in the .npz file or bytes `content` by key, refusing pickles. Errors refer to it as `file`."""
    try:
        with zipfile.ZipFile(content if isinstance(content, Path) else io.BytesIO(content)) as archive:
            UNPACKED.check_amount(sum(member.file_size for member in archive.infolist()), file)
            return {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name), allow_pickle=False)
                for name in archive.namelist()
            }
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror or error}") from None
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, MemoryError, NotImplementedError) as error:
        cause = "it holds pickled objects, which could run code" if "allow_pickle" in str(error) else error
        raise InputError(f"cannot read {file} as arrays from numpy.savez: {cause}") from None


def as_opaque_bytes(array: HostArray) -> HostArray:
    """Return `array`, viewed as opaque bytes if its type is one that NumPy lacks, such as bfloat16."""
    return array.view(f"V{array.itemsize}") if array.dtype.type.__module__ == "ml_dtypes" else array


def serialize_npz(arrays: Sequence[HostArray | None]) -> bytes:
    """Return `arrays` as an .npz file. Types that NumPy lacks become opaque bytes, and a None skips an index."""
    saved: dict[str, Any] = {f"arr_{index}": as_opaque_bytes(x) for index, x in enumerate(arrays) if x is not None}
    np.savez(file := io.BytesIO(), **saved)
    return file.getvalue()


def serialize_inputs(arrays: Sequence[HostArray], module: Module) -> bytes:
    """Return `arrays` as an .npz file, in the parameter types of `module` if they match its signature."""
    slots = get_input_slots(module.entries)
    fits = [x.dtype for x in arrays] == [slot.type.dtype.compute_dtype for slot in slots]
    return serialize_npz([x.astype(slot.type.dtype.storage) for x, slot in zip(arrays, slots)] if fits else arrays)


def _order_arrays(arrays: Mapping[str, HostArray], slots: Sequence[InputSlot], file: str) -> list[HostArray]:
    if all(f"arr_{index}" in arrays for index in range(len(arrays))):
        if len(arrays) != len(slots):
            missing = f"; the first without one is {slots[len(arrays)].name}" if len(arrays) < len(slots) else ""
            raise InputError(f"{file} has {len(arrays)} arrays, but the module takes {len(slots)}{missing}")
        return [arrays[f"arr_{index}"] for index in range(len(arrays))]
    keys = {sanitize_name(key.removeprefix("%")): key for key in arrays}
    chosen = []
    for slot in slots:
        key = keys.pop(sanitize_name(slot.name), None) or keys.pop(get_stem(slot.name), None)
        if key is None:
            raise InputError(
                f"{file} has no array for the parameter {slot.name}; its keys are {', '.join(arrays)[:200]}"
            )
        chosen.append(arrays[key])
    if keys:
        raise InputError(f"{file} has the array '{next(iter(keys.values()))}', but the module has no such parameter")
    return chosen


def _convert_array(array: HostArray, slot: InputSlot, file: str) -> HostArray:
    dtype = slot.type.dtype
    if array.dtype.kind == "V" and not array.dtype.names:
        # NumPy saves the types that it lacks as opaque bytes.
        is_extension_type = dtype.storage.isbuiltin != 1 and dtype.storage.itemsize == array.itemsize
        array = (
            array.view(dtype.storage if is_extension_type else BF16.storage)
            if is_extension_type or array.itemsize == 2
            else array
        )
    array = array.ravel() if isinstance(slot.type, FlatTensorType) else array
    actual_type = f"{array.dtype.name}[{','.join(map(str, array.shape))}]"
    problem = f"{file}: the parameter {slot.name} is {slot.type}, but its array is {actual_type}"
    if not shapes_match(array.shape, slot.type.shape):
        raise InputError(problem)
    if array.dtype != dtype.storage:
        # Python scalars are saved as 64-bit, so another width is accepted if the conversion is lossless.
        with np.errstate(all="ignore"):
            is_same_kind = array.dtype.kind in (
                "iu" if dtype.is_integer else "c" if dtype.kind == "complex" else dtype.compute_dtype.kind
            )
            if not is_same_kind or not np.array_equal(
                array.astype(dtype.storage).astype(dtype.compute_dtype), array, equal_nan=True
            ):
                raise InputError(f"{problem}; convert it with .astype('{dtype.storage.name}')")
    return array.astype(dtype.compute_dtype, copy=False)


def bind_arrays(arrays: Mapping[str, HostArray], slots: Sequence[InputSlot], file: str) -> list[HostArray]:
    """Return one of `arrays` for each of `slots`, in its compute dtype. Errors refer to `file`."""
    return [_convert_array(array, slot, file) for array, slot in zip(_order_arrays(arrays, slots, file), slots)]
