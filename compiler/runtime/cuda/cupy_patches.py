"""Changes behaviors of CuPy that have no public switch."""

import importlib
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

_FLUSH_OPTION = "-ftz=true"
_CACHE_KEY_OPTION = "-DPASSLENS_KEEPS_SUBNORMALS"


class ExactNamespace:
    """The array namespace `cupy`, except that `array` and `asarray` keep the sign of a host scalar -0.

    CuPy uploads a zero of rank 0 with `memset`, which gives +0. It copies an array of rank 1 bit for bit.
    """

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        self.array, self.asarray = self._wrap_upload(cupy.array), self._wrap_upload(cupy.asarray)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cupy, name)

    @staticmethod
    def _wrap_upload(upload: Callable[..., Any]) -> Callable[..., Any]:
        def upload_exactly(value: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(value, float | complex | np.generic | np.ndarray) and np.ndim(value) == 0:
                return upload(np.reshape(value, 1), *args, **kwargs).reshape(())
            return upload(value, *args, **kwargs)

        return upload_exactly


@cache
def keep_subnormals() -> None:
    """Make CuPy compile its kernels without `-ftz=true`, so that f32 subnormals survive as in NumPy and XLA:GPU.

    CuPy appends that option after the caller's and then computes its cache key. An extra macro therefore keeps these
    kernels apart from those that other programs left in CuPy's disk cache.
    """
    compiler: Any = importlib.import_module("cupy.cuda.compiler")
    compile_cached: Callable[..., Any] = compiler._compile_with_cache_cuda
    compile_uncached: Callable[..., Any] = compiler._compile_using_nvrtc_no_warning

    def compile_with_cache_key(source: str, options: tuple[str, ...], *args: Any, **kwargs: Any) -> Any:
        return compile_cached(source, (*options, _CACHE_KEY_OPTION), *args, **kwargs)

    def compile_without_flush(source: str, options: tuple[str, ...] = (), *args: Any, **kwargs: Any) -> Any:
        return compile_uncached(source, tuple(x for x in options if x != _FLUSH_OPTION), *args, **kwargs)

    compiler._compile_with_cache_cuda = compile_with_cache_key
    compiler._compile_using_nvrtc_no_warning = compile_without_flush


@cache
def silence_destructor_errors() -> None:
    """Hide the CUDA errors that CuPy's destructors print after a device fault, each of which repeats that fault."""
    report_exception, report_unraisable = sys.excepthook, sys.unraisablehook

    def is_cuda_error(error_type: type[BaseException]) -> bool:
        return error_type.__module__.startswith("cupy_backends.")

    def filter_exception(error_type: type[BaseException], *details: Any) -> None:
        if not is_cuda_error(error_type):
            report_exception(error_type, *details)

    def filter_unraisable(event: Any) -> None:
        if not is_cuda_error(event.exc_type):
            report_unraisable(event)

    # Cython reports an error in a destructor through both hooks.
    sys.excepthook, sys.unraisablehook = filter_exception, filter_unraisable
