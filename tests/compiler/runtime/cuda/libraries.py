"""Fakes of the cuBLASLt and cuDNN entry points that need a driver.

They compute from raw addresses and descriptors, as the libraries' headers define them, and share no code with the
evaluator. nvmath's enumerations, structures and attribute types are the real ones.
"""

import ctypes
import itertools
import math
from functools import partialmethod
from types import SimpleNamespace

import ml_dtypes
import numpy as np

_ELEMENTS = {"R_16F": "f2", "R_16BF": ml_dtypes.bfloat16, "R_32F": "f4", "R_64F": "f8", "C_32F": "c8", "C_64F": "c16"}
_ELEMENTS |= {"R_8I": "i1", "R_32I": "i4", "HALF": "f2", "BFLOAT16": ml_dtypes.bfloat16, "FLOAT": "f4", "DOUBLE": "f8"}


def _view_memory(address, dtype, shape=(), strides=()):
    dtype = np.dtype(dtype)
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
    memory = (ctypes.c_char * (extent * dtype.itemsize)).from_address(address)
    return np.ndarray(shape, dtype, memory, 0, [stride * dtype.itemsize for stride in strides])


def _to_float64(x):
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


class CublasLt:
    def __init__(self, monkeypatch):
        from nvmath.bindings import cublasLt

        self._lt, self._descriptors = cublasLt, []
        self.algorithms = 3
        for kind in ("matmul_desc", "matrix_layout", "matmul_preference"):
            monkeypatch.setattr(cublasLt, f"{kind}_set_attribute", self._create_setter(kind))
        for name in ("create", "matmul_preference_create", "matmul_preference_destroy"):
            monkeypatch.setattr(cublasLt, name, lambda *_: self._create_descriptor())
        for name in ("matmul_desc_create", "matrix_layout_create", "matmul_algo_get_heuristic", "matmul"):
            monkeypatch.setattr(cublasLt, name, getattr(self, name))

    def _create_descriptor(self, **fields):
        self._descriptors.append(fields)
        return len(self._descriptors) - 1

    def _create_setter(self, kind):
        def set_attribute(descriptor, attribute, buffer, size):
            value = _view_memory(buffer, getattr(self._lt, f"get_{kind}_attribute_dtype")(attribute))
            assert size == value.itemsize
            self._descriptors[descriptor][attribute.name] = int(value)

        return set_attribute

    def matmul_desc_create(self, compute_type, scale_type):
        return self._create_descriptor(compute=compute_type.name, scale=_ELEMENTS[scale_type.name[5:]])

    def matrix_layout_create(self, type, rows, cols, ld):
        assert ld >= rows
        return self._create_descriptor(
            dtype=_ELEMENTS[type.name[5:]], shape=(rows, cols), ld=ld, BATCH_COUNT=1, STRIDED_BATCH_OFFSET=0
        )

    def matmul_algo_get_heuristic(self, handle, operation, a, b, c, d, preference, requested, results, count):
        _view_memory(count, "i4")[...] = min(self.algorithms, requested)

    def _view_matrices(self, address, layout, is_transposed=False):
        assert address % 256 == 0
        m = self._descriptors[layout]
        x = _view_memory(address, m["dtype"], (m["BATCH_COUNT"], *m["shape"]), (m["STRIDED_BATCH_OFFSET"], 1, m["ld"]))
        return x.swapaxes(1, 2) if is_transposed else x

    def matmul(self, handle, operation, alpha, a, adesc, b, bdesc, beta, c, cdesc, d, ddesc, algo, space, size, stream):
        descriptor, output = self._descriptors[operation], self._view_matrices(d, ddesc)
        a, b = self._view_matrices(a, adesc, descriptor["TRANSA"]), self._view_matrices(b, bdesc, descriptor["TRANSB"])
        assert len(a) == len(b) == len(output)
        assert a.dtype != np.int8 or (descriptor["TRANSA"], descriptor["TRANSB"]) == (1, 0)
        if descriptor["compute"].endswith("TF32"):
            a, b = (((x.copy().view("u4") + 0x1000) & 0xFFFFE000).view(x.dtype) for x in (a, b))
        alpha, beta, epilogue = (
            _view_memory(alpha, descriptor["scale"]),
            _view_memory(beta, descriptor["scale"]),
            self._lt.Epilogue(descriptor["EPILOGUE"]).name,
        )
        result = alpha * (_to_float64(a) @ _to_float64(b)) + (
            beta * _to_float64(self._view_matrices(c, cdesc)) if beta else 0
        )
        if "BIAS" in epilogue:
            result = result + _to_float64(
                _view_memory(descriptor["BIAS_POINTER"], output.dtype, (output.shape[1], 1), (1, 1))
            )
        if "GELU" in epilogue:
            result = result / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (result + 0.044715 * result**3)))
        assert result.shape == output.shape
        output[...] = np.maximum(result, 0) if "RELU" in epilogue else result


class _Tensor:
    def __init__(self, compute=None, dim=None, stride=None, data_type=None):
        self.compute, self.dim, self.stride, self.data_type = compute, dim, stride, data_type

    def __getattr__(self, name):
        def set_field(value):
            setattr(self, name.removeprefix("set_"), value)
            return self

        assert name in ("set_dim", "set_stride", "set_data_type", "set_output")
        return set_field

    def view_buffer(self, addresses):
        assert self.stride[1] == 1 and addresses[self] % 16 == 0
        return _view_memory(addresses[self], _ELEMENTS[self.data_type], self.dim, self.stride)

    def compute_value(self, addresses):
        return self.compute(self, addresses) if self.compute else _to_float64(self.view_buffer(addresses))


def _compute_convolution(result_role, x, w, y, pre_padding, post_padding, stride, dilation):
    """Compute `result_role`, one of x, w and y, by accumulating over kernel taps and groups."""
    padded = np.pad(x, [(0, 0), (0, 0), *zip(pre_padding, post_padding)])
    dimensions = zip(padded.shape[2:], w.shape[2:], dilation, stride)
    assert y.shape[2:] == tuple((n - (size - 1) * rate - 1) // step + 1 for n, size, rate, step in dimensions)
    groups = x.shape[1] // w.shape[1]
    for group, *tap in itertools.product(range(groups), *map(range, w.shape[2:])):
        window = [
            slice(t * rate, t * rate + (n - 1) * s + 1, s) for t, rate, n, s in zip(tap, dilation, y.shape[2:], stride)
        ]
        xs, ys = np.split(padded, groups, 1)[group][(..., *window)], np.split(y, groups, 1)[group]
        ws = np.split(w, groups)[group][(..., *tap)]
        if result_role == "y":
            ys += np.einsum("nc...,kc->nk...", xs, ws)
        elif result_role == "x":
            xs += np.einsum("nk...,kc->nc...", ys, ws)
        else:
            ws += np.tensordot(ys, xs, [[0, *range(2, x.ndim)]] * 2)
    cropped = padded[(..., *(slice(low, low + n) for low, n in zip(pre_padding, x.shape[2:])))]
    return {"x": cropped, "w": w, "y": y}[result_role]


class _Graph:
    def __init__(self, io_data_type, intermediate_data_type, compute_data_type, handle):
        self.excluded = []

    def tensor(self, dim, stride, data_type):
        return _Tensor(None, dim, stride, data_type)

    def _add_convolution(self, roles, a, b, **window):
        assert 4 <= len(a.dim) <= 5

        def compute_result(result, addresses):
            arrays = dict(zip(roles, (a.compute_value(addresses), b.compute_value(addresses), np.zeros(result.dim))))
            return _compute_convolution(roles[2], **arrays, **window)

        return _Tensor(compute_result)

    def conv_fprop(self, image, weight, **window):
        return self._add_convolution("xwy", image, weight, **window)

    def conv_dgrad(self, loss, filter, **window):
        return self._add_convolution("ywx", loss, filter, **window)

    def conv_wgrad(self, image, loss, **window):
        return self._add_convolution("xyw", image, loss, **window)

    def _add_pointwise(self, function, *operands):
        return _Tensor(lambda _, addresses: function(*(x.compute_value(addresses) for x in operands)))

    add = partialmethod(_add_pointwise, np.add)
    mul = partialmethod(_add_pointwise, np.multiply)
    relu = partialmethod(_add_pointwise, lambda x: np.maximum(x, 0))

    def _return_zero(self, *arguments):
        return 0

    bias = add
    validate = build_operation_graph = create_execution_plans = check_support = build_plans = _return_zero
    get_workspace_size = _return_zero

    def deselect_numeric_notes(self, notes):
        self.excluded += notes

    def execute(self, tensor_dict, workspace, handle):
        (output,) = (tensor for tensor in tensor_dict if tensor.compute)
        output.view_buffer(tensor_dict)[...] = output.compute_value(tensor_dict)


def _create_enum(text):
    return SimpleNamespace(**{name: name for name in text.split()})


CUDNN = SimpleNamespace(
    pygraph=_Graph,
    data_type=_create_enum("HALF BFLOAT16 FLOAT DOUBLE"),
    heur_mode=_create_enum("A FALLBACK"),
    numerical_note=_create_enum("TENSOR_CORE DOWN_CONVERT_INPUTS REDUCED_PRECISION_REDUCTION FFT WINOGRAD"),
    create_handle=object,
    set_stream=lambda handle, stream: None,
    cudnnGraphNotSupportedError=type("NotSupported", (Exception,), {}),
)
