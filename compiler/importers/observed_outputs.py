"""Binds the outputs that were observed in the user's own execution."""

from collections.abc import Mapping

from passlens.compiler.analysis.entry_signature import InputSlot
from passlens.compiler.checker.legalize.spmd import SpmdNormalizer
from passlens.compiler.errors import CannotExecute, InputError
from passlens.compiler.ir import ArrayType, Module
from passlens.compiler.ir.types import iter_leaves
from passlens.compiler.runtime.execution.functionalization import functionalize_region
from passlens.compiler.runtime.inputs.npz import HostArray, bind_arrays


def to_global_signature(module: Module) -> Module:
    """Return `module` with its caller's signature, in which a multi-device module has global arrays."""
    try:
        return SpmdNormalizer().normalize_module(module)
    except CannotExecute:
        return module


def bind_observed(arrays: Mapping[str, HostArray], module: Module, file: str) -> list[HostArray]:
    """Return one of `arrays` for each output of `module`, in saved order and in its compute dtype."""
    types = []
    for function in module.entries:
        body, printed = functionalize_region(function.body, module)
        types += [leaf for type in body.result_types[: len(body.results) - printed] for leaf in iter_leaves(type)]
    array_types = [type for type in types if isinstance(type, ArrayType) and type.dtype.kind != "opaque"]
    if len(arrays) != len(array_types):
        raise InputError(f"{file} has {len(arrays)} arrays, but the module returns {len(array_types)}")
    keys = [f"arr_{index}" for index in range(len(array_types))]
    numbered = arrays if arrays.keys() == set(keys) else dict(zip(keys, arrays.values()))
    try:
        return bind_arrays(numbered, [InputSlot(str(index), type) for index, type in enumerate(array_types)], file)
    except InputError as error:
        raise InputError(error.message.replace("the parameter", "output")) from None
