"""Saves the arguments and grid of each Triton compilation's first launch. It runs in the recorded program.

It needs Python 3.10 and Triton 3.5 or later. `LOG.N.KERNEL.npz` belongs to compilation N of the process's `LOG.log`.
"""

import os
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

MAX_ELEMENTS = 1_048_573
"""Of each tensor. The trace repeats them for higher addresses, so a prime keeps the rows of a matrix distinct."""
_ARRAY_DTYPES = {"i1": "?", "u1": "?", "fp16": "f2", "fp32": "f4", "fp64": "f8", "bf16": "V2"}


def _get_array_dtype(type_name: str) -> str:
    """Return the NumPy dtype for Triton's `type_name`. Integers are signed, as in the log."""
    return _ARRAY_DTYPES.get(type_name) or (f"i{int(type_name[1:]) // 8}" if type_name[0] in "iu" else "V1")


def _iter_arrays(type_name: Any, value: Any) -> Iterator[Any]:
    """Yield an array for each kernel parameter that the argument `value` of `type_name` becomes."""
    import numpy as np

    if isinstance(type_name, tuple):
        for element_type, element in zip(type_name, value, strict=True):
            yield from _iter_arrays(element_type, element)
    elif type_name.startswith("*"):
        tensor = (value if hasattr(value, "as_strided") else value.base).detach()
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
        flat = tensor.as_strided((min(span, MAX_ELEMENTS) if tensor.numel() else 0,), (1,)).cpu()
        yield flat.view(sys.modules["torch"].uint8).numpy().view(_get_array_dtype(type_name.lstrip("*k")))
    elif type_name.startswith("tensordesc"):
        raise TypeError("tensor descriptors are not captured")
    elif type_name != "constexpr":
        yield np.asarray(value).astype(_get_array_dtype(type_name))


def _save_launch(source: Any, args: tuple[Any, ...]) -> None:
    """Save `args`, which start with the grid and end with the kernel's arguments, if `source` has no launch yet."""
    import numpy as np

    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return
    path = vars(source).pop("passlens_path")
    types = [source.signature[name] for name in source.fn.arg_names]
    arrays = list(_iter_arrays(tuple(types), args[len(args) - len(types) :]))
    with open(f"{path}.partial", "wb") as file:
        np.savez(file, *arrays, np.asarray(args[:3], "i4"))
    os.replace(f"{path}.partial", path)


def install_hook() -> None:
    """Number the compilations of the imported Triton, and wrap the launcher of each compiled kernel."""
    compiler, compilation_counts = sys.modules["triton.compiler.compiler"], Counter[str]()
    get_launcher = compiler.CompiledKernel.run.fget

    def number_compilations(source_class: Any) -> None:
        make_ir = source_class.make_ir

        def make_numbered_ir(source: Any, *args: Any, **kwargs: Any) -> Any:
            module, log = make_ir(source, *args, **kwargs), os.environ.get("MLIR_DUMP_PATH", "").removesuffix(".log")
            if log and source_class is compiler.ASTSource:
                source.passlens_path = f"{log}.{compilation_counts[log]}.{module.get_entry_func_name()}.npz"
            compilation_counts[log] += 1
            return module

        source_class.make_ir = make_numbered_ir

    def get_saving_launcher(kernel: Any) -> Any:
        launcher = get_launcher(kernel)

        def save_and_launch(*args: Any, **kwargs: Any) -> Any:
            try:
                if hasattr(kernel.src, "passlens_path") and all(args[:3]):
                    _save_launch(kernel.src, args)
            except Exception as error:
                print(f"passlens: the arguments of {kernel.name} will be generated: {error}", file=sys.stderr)
            return launcher(*args, **kwargs)

        return save_and_launch if hasattr(kernel.src, "passlens_path") else launcher

    number_compilations(compiler.ASTSource)
    number_compilations(compiler.IRSource)
    compiler.CompiledKernel.run = property(get_saving_launcher)
