"""A CPU device that is as restrictive as CuPy 14, and rejects implicit host transfers.

Its arrays take no NumPy operand, and convert to host values only explicitly. It has only the functions, methods and
dtypes that CuPy has.
"""

import ctypes.util
import importlib.util
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.special

from passlens.compiler.runtime.cuda.cupy_patches import ExactNamespace
from passlens.compiler.runtime.interpreter.devices import CPU, Platform, open_platform

FUNCTIONS = """
    abs absolute add all any arange arccos arccosh arcsin arcsinh arctan arctan2 arctanh argmax argmin argsort array
    array_equal array_split asarray ascontiguousarray bitwise_and bitwise_count bitwise_or bitwise_xor broadcast_arrays
    broadcast_shapes broadcast_to cbrt ceil clip concatenate conj copysign cos cosh count_nonzero cumsum diff einsum
    empty empty_like exp exp2 expand_dims expm1 flatnonzero flip floor floor_divide fmax fmin fmod frexp full full_like
    hypot imag isclose isfinite isinf isnan ldexp log log10 log1p log2 logical_and logical_not logical_or matmul maximum
    minimum moveaxis multiply nan_to_num nextafter nonzero ones ones_like pad partition power real repeat rint roll
    searchsorted sign signbit sin sinh sort sqrt square stack subtract swapaxes take take_along_axis tan tanh
    tensordot tile transpose tril triu trunc unique unravel_index vdot where zeros zeros_like
"""
METHODS = """
    T all any argmax argmin astype clip conj copy cumprod cumsum dtype fill flags imag item itemsize mT max mean min
    nbytes ndim nonzero prod ravel real repeat reshape shape size squeeze strides sum swapaxes take tolist transpose
    view
"""
SPECIAL = "digamma erf erfc erfinv gamma gammaln i1e zeta"
_ATOMIC = {"add": "efdiILQ", "maximum": "fdiILQ", "minimum": "fdiILQ"}
_BINARY = "add sub mul truediv floordiv mod pow and or xor lshift rshift matmul"


class HostTransfer(AssertionError):
    """Not a TypeError, which the custom call rule would report as an unsupported signature."""


def _unwrap_value(value, takes_host=False):
    if isinstance(value, StrictArray):
        return value._array
    if isinstance(value, np.ndarray) and not takes_host:
        raise HostTransfer("a NumPy array was given to the device")
    if type(value) in (tuple, list):
        return type(value)(_unwrap_value(part, takes_host) for part in value)
    return value


def _wrap_value(value):
    if isinstance(value, np.ndarray | np.generic):
        return StrictArray(np.asarray(value))
    return type(value)(map(_wrap_value, value)) if type(value) in (tuple, list) else value


def _wrap_function(function, takes_host=False):
    def call_function(*args, **options):
        return _wrap_value(
            function(*_unwrap_value(args, takes_host), **{key: _unwrap_value(x) for key, x in options.items()})
        )

    return call_function


class StrictArray:
    __array_ufunc__ = None
    __hash__ = None

    def __init__(self, array):
        assert array.dtype.isbuiltin == 1 and array.dtype.char not in "gGOV", f"CuPy has no {array.dtype}"
        self._array = array

    def __getattr__(self, name):
        if name not in METHODS.split():
            raise AttributeError(f"CuPy's arrays have no '{name}'")
        attribute = getattr(self._array, name)
        return _wrap_function(attribute) if callable(attribute) else _wrap_value(attribute)

    def __len__(self):
        return len(self._array)

    def __iter__(self):
        return map(_wrap_value, iter(self._array))

    def __getitem__(self, index):
        return _wrap_value(self._array[_unwrap_value(index, takes_host=True)])

    def __setitem__(self, index, value):
        self._array[_unwrap_value(index, takes_host=True)] = _unwrap_value(value)

    def _reject_transfer(self, *args, **options):
        raise HostTransfer("a device array was used as a host value")

    __array__ = __array_function__ = __bool__ = __int__ = __float__ = __complex__ = __index__ = _reject_transfer


def _add_operators():
    names = [f"{form}{name}" for name in _BINARY.split() for form in ("", "r", "i")]
    for name in [*names, "eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "invert"]:
        setattr(StrictArray, f"__{name}__", _wrap_function(getattr(np.ndarray, f"__{name}__")))


def _apply_ufunc_at(name, target, *rest):
    assert target.dtype.char in _ATOMIC.get(name, ""), f"CuPy has no {name}.at for {target.dtype}"
    _wrap_function(getattr(np, name).at)(target, *rest)


def _compute_fmod_in_float64(x, y):
    """CuPy converts integer operands of `fmod` to float64."""
    return np.fmod(x.astype(np.float64), y).astype(x.dtype)


def _drop_zero_sign(value):
    """CuPy stores a host scalar that equals zero with `memset`, which turns -0 into +0."""
    is_zero = not isinstance(value, StrictArray | list | tuple) and np.ndim(value) == 0 and value == 0
    return np.zeros_like(value) if is_zero and np.asarray(value).dtype.kind in "fc" else value


def _wrap_upload(function):
    upload = _wrap_function(function, takes_host=True)
    return lambda value, *args, **options: upload(_drop_zero_sign(value), *args, **options)


def _create_namespace():
    functions = {name: _wrap_function(getattr(np, name)) for name in FUNCTIONS.split()}
    functions |= {"array": _wrap_upload(np.array), "asarray": _wrap_upload(np.asarray)}
    for name in _ATOMIC:
        functions[name].at = lambda *args, name=name: _apply_ufunc_at(name, *args)
    functions["fmod"] = _wrap_function(_compute_fmod_in_float64)
    transforms = {name: _wrap_function(getattr(np.fft, name)) for name in ("fftn", "ifftn", "rfftn", "irfftn")}
    tricks = SimpleNamespace(as_strided=_wrap_function(np.lib.stride_tricks.as_strided))
    extras = {"fft": SimpleNamespace(**transforms), "lib": SimpleNamespace(stride_tricks=tricks)}
    return SimpleNamespace(**functions, **extras, ndarray=StrictArray)


def _create_special_namespace():
    """CUDA's `lgamma` is accurate near its roots, like the C library's and unlike SciPy's."""
    lgamma = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(("lgamma", ctypes.CDLL(ctypes.util.find_library("m"))))
    functions = {name: getattr(scipy.special, name) for name in SPECIAL.split()}
    functions["gammaln"] = lambda x: np.vectorize(lgamma, [x.dtype])(x)
    return SimpleNamespace(**{name: _wrap_function(function) for name, function in functions.items()})


class StrictDevice:
    name = "strict"
    xp = ExactNamespace(_create_namespace())
    special = _create_special_namespace()
    get_free_bytes = CPU.get_free_bytes

    def to_host(self, array):
        return np.array(_unwrap_value(array, takes_host=True))


_add_operators()
STRICT = StrictDevice()


@pytest.fixture(params=["cpu", "strict", pytest.param("cuda", marks=pytest.mark.gpu)])
def platform(request):
    """Each device, without TF32. A conftest.py imports this fixture."""
    if request.param != "cuda":
        return Platform(STRICT if request.param == "strict" else CPU, 70)
    if importlib.util.find_spec("cupy") is None or (opened := open_platform()).device.name != "cuda":
        pytest.skip("there is no GPU")
    return Platform(opened.device, 70)
