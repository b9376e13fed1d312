"""Runs gemms through cuBLASLt.

cuBLASLt is column-major, so it computes the transposed product: A is the right operand, B is the left operand, and the
bias, a column vector in cuBLASLt, applies along the result's rows.
"""

import importlib
import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from passlens.compiler.dialects.hlo.conversions import get_major_to_minor
from passlens.compiler.dialects.hlo.dot import DotDimensions
from passlens.compiler.dialects.hlo.dot_precision import rounds_to_tf32
from passlens.compiler.dialects.library.cublas_cudnn import get_value_type, pack_library_results
from passlens.compiler.errors import Declined
from passlens.compiler.ir import DType, Op, Shape
from passlens.compiler.ir.dtypes import F32, HLO_DTYPES
from passlens.compiler.ops.constraints import take_at
from passlens.compiler.ops.eval_context import Array, EvalContext, Value

from .bound_call import BoundCall, DeviceMemory

WORKSPACE_BYTES = 32 << 20
_MAX_ALGORITHMS = 8
_SPLIT_IN_COMPUTE_TYPE = 2
"""The split-K reduction scheme that does not round partial sums to the result type."""
_DATA_TYPES = {"f16": "R_16F", "bf16": "R_16BF", "f32": "R_32F", "f64": "R_64F", "c64": "C_32F", "c128": "C_64F"}
_DATA_TYPES |= {"s8": "R_8I", "s32": "R_32I"}
_COMPUTE_TYPES = {
    **{(narrow, result): ("32F", "f32") for narrow in ("f16", "bf16") for result in (narrow, "f32")},
    **{
        (name, name): (compute, name)
        for name, compute in (("f32", "32F"), ("c64", "32F"), ("f64", "64F"), ("c128", "64F"))
    },
    ("s8", "s32"): ("32I", "s32"),
}
"""Maps the operand and result types to the compute type and the type of alpha and beta."""


class Matrix(NamedTuple):
    """A matrix's memory layout, in cuBLASLt's terms."""

    dtype: str
    rows: int
    columns: int
    stride: int
    """The batch stride in elements; 0 for a matrix that is broadcast over the batch."""
    is_transposed: bool = False


class Problem(NamedTuple):
    a: Matrix
    b: Matrix
    d: Matrix
    batch: int
    compute: str
    scale: str
    epilogue: str


def _to_matrix(x: Array, dtype: DType, side: DotDimensions, is_a: bool) -> tuple[Array, Matrix]:
    """Return `x` in memory order, and its layout. Integer operands need the contracting dimension innermost."""
    row_dims, column_dims = (side.free, side.contracting) if is_a else (side.contracting, side.free)
    is_transposed = is_a if dtype.is_integer else [*side.batch, *column_dims, *row_dims] != list(range(x.ndim))
    inner, outer = (column_dims, row_dims) if is_transposed else (row_dims, column_dims)
    rows, columns = (math.prod(take_at(x.shape, group)) for group in (inner, outer))
    matrix = Matrix(dtype.name, rows, columns, rows * columns if side.batch else 0, is_transposed)
    return x.transpose((*side.batch, *outer, *inner)), matrix


def _select_epilogue(op: Op, shape: Shape, columns: int, bias: Op) -> str:
    attrs = op.attrs
    activation = attrs.get("activation", "NONE")
    if (aux := "_AUX" if attrs.get("has_aux") else "") or activation not in ("NONE", "RELU", "GELU"):
        raise Declined(f"only bias, ReLU and GELU epilogues run in cuBLASLt, not {activation}{aux}")
    if attrs.get("has_bias"):
        layout = op.layout[0] if isinstance(op.layout, tuple) else op.layout
        is_along_rows = get_major_to_minor(Op("", "", get_value_type(op), layout=layout))[-1] == len(shape) - 1
        if not is_along_rows or bias.type != get_value_type(op).with_shape([columns]) or shape[-1] != columns:
            raise Declined(f"cuBLASLt needs a bias along the result's rows and of its dtype, not {bias.type}")
    return "_".join(filter(None, [activation.replace("NONE", ""), "BIAS" * attrs.get("has_bias", 0)])) or "DEFAULT"


class CublasLt:
    def __init__(self, memory: DeviceMemory, stream: Callable[[], int]) -> None:
        self._memory, self._stream = memory, stream
        try:
            self._nvmath, self._blas, self.lt = (
                importlib.import_module(f"nvmath{name}") for name in ("", ".bindings.cublas", ".bindings.cublasLt")
            )
        except ImportError:
            raise Declined("nvmath-python is not installed") from None
        self._plans: dict[Problem, tuple[list[int], Any] | str] = {}

    @cached_property
    def _handle(self) -> int:
        return int(self.lt.create())

    @cached_property
    def _workspace(self) -> Array:
        return self._memory.allocate_array([WORKSPACE_BYTES], "u1")

    def _set_attributes(self, kind: str, descriptor: int, **values: int) -> None:
        enumeration = getattr(self.lt, f"{kind.title().replace('_', '')}Attribute")
        for name, value in values.items():
            attribute = enumeration[name.upper()]
            buffer = np.array([value], getattr(self.lt, f"get_{kind}_attribute_dtype")(attribute))
            getattr(self.lt, f"{kind}_set_attribute")(descriptor, attribute, buffer.ctypes.data, buffer.itemsize)

    def _get_data_type(self, name: str) -> Any:
        return self._nvmath.CudaDataType[f"CUDA_{_DATA_TYPES[name]}"]

    def _create_plan(self, problem: Problem, bias: int) -> tuple[list[int], Any]:
        """Return the descriptors of the operation, A, B and D, which are never freed, and the algorithms."""
        lt, operations = self.lt, self._blas.Operation
        compute = self._blas.ComputeType[f"COMPUTE_{problem.compute}"]
        descriptors = [lt.matmul_desc_create(compute, self._get_data_type(problem.scale))]
        transa, transb = (operations.T if x.is_transposed else operations.N for x in (problem.a, problem.b))
        epilogue = lt.Epilogue[problem.epilogue]
        # The heuristic reads the bias pointer only for its alignment.
        self._set_attributes(
            "matmul_desc", descriptors[0], transa=transa, transb=transb, epilogue=epilogue, bias_pointer=bias
        )
        for x in (problem.a, problem.b, problem.d):
            descriptors.append(lt.matrix_layout_create(self._get_data_type(x.dtype), x.rows, x.columns, x.rows))
            if problem.batch > 1:
                self._set_attributes(
                    "matrix_layout", descriptors[-1], batch_count=problem.batch, strided_batch_offset=x.stride
                )
        results, count = lt.MatmulHeuristicResult(_MAX_ALGORITHMS), np.zeros(1, np.int32)
        preference = lt.matmul_preference_create()
        try:
            limits = {"max_workspace_bytes": WORKSPACE_BYTES, "reduction_scheme_mask": _SPLIT_IN_COMPUTE_TYPE}
            # The matrices of a batch after the first are only as aligned as their stride.
            for name, x in zip("abcd", (problem.a, problem.b, problem.d, problem.d)):
                size = HLO_DTYPES[x.dtype].storage.itemsize
                limits[f"min_alignment_{name}_bytes"] = math.gcd(256, x.stride * size * (problem.batch > 1))
            self._set_attributes("matmul_preference", preference, **limits)
            plan_arguments = *descriptors, descriptors[-1], preference
            lt.matmul_algo_get_heuristic(self._handle, *plan_arguments, _MAX_ALGORITHMS, results.ptr, count.ctypes.data)
        finally:
            lt.matmul_preference_destroy(preference)
        return descriptors, [results[index] for index in range(count[0])]

    def _get_plan(self, problem: Problem, bias: int) -> tuple[list[int], Any]:
        if problem not in self._plans:
            statuses = self._blas.Status
            try:
                plan = self._create_plan(problem, bias)
                self._plans[problem] = plan if plan[1] else "cuBLASLt has no algorithm for it"
            except self.lt.cuBLASLtError as error:
                if error.status not in (statuses.NOT_SUPPORTED, statuses.INVALID_VALUE, statuses.ARCH_MISMATCH):
                    raise RuntimeError(f"cuBLASLt failed: {error}") from None
                self._plans[problem] = f"cuBLASLt declined it: {error}"
            except RuntimeError as error:
                self._plans[problem] = f"cuBLASLt cannot be loaded: {error}"
        if isinstance(cached_plan := self._plans[problem], str):
            raise Declined(cached_plan)
        return cached_plan

    def prepare_call(self, ctx: EvalContext, operands: Sequence[Array]) -> BoundCall:
        """Return the gemm of `ctx` bound to `operands`. Raise `Declined` if cuBLASLt does not support it."""
        op, attrs, memory = ctx.op, ctx.attrs, self._memory
        (lhs, rhs, *rest), on_buffers = operands, op.kind == "lmhlo_gpu.gemm"
        dtype, result = ctx.get_operand(0).dtype, ctx.get_operand(2).dtype if on_buffers else get_value_type(op).dtype
        shape = rest[0].shape if on_buffers else get_value_type(op).shape
        alpha = complex(attrs["alpha_real"], attrs["alpha_imag"]) if on_buffers else complex(attrs["alpha"])
        if ctx.get_operand(1).dtype is not dtype or (dtype.name, result.name) not in _COMPUTE_TYPES:
            raise Declined(f"cuBLASLt has no {result.name} gemm of {dtype.name} and {ctx.get_operand(1).dtype.name}")
        compute, scale = _COMPUTE_TYPES[dtype.name, result.name]
        if not (lhs.size and rhs.size) or (attrs["beta"] and ctx.get_operand(2).dtype is not result):
            raise Declined(f"an operand is empty ({lhs.shape}, {rhs.shape}), or the addend is not {result.name}")
        if (alpha.imag and result.kind != "complex") or (
            result.is_integer and (alpha != 1 or attrs["beta"] not in (0, 1))
        ):
            raise Declined(f"cuBLASLt does not support alpha={alpha} and beta={attrs['beta']} for {result.name}")
        if dtype.component is F32 and rounds_to_tf32(attrs, ctx.evaluator.target):
            compute += "_FAST_TF32"
        left, right = DotDimensions.from_attrs(attrs, "lhs", lhs.ndim), DotDimensions.from_attrs(attrs, "rhs", rhs.ndim)
        (rhs, a), (lhs, b) = _to_matrix(rhs, dtype, right, True), _to_matrix(lhs, dtype, left, False)
        rows, columns = (a.columns if a.is_transposed else a.rows), (b.rows if b.is_transposed else b.columns)
        epilogue = _select_epilogue(op, shape, rows, ctx.get_operand(len(operands) - 1))
        d = Matrix(result.name, rows, columns, rows * columns)
        problem = Problem(a, b, d, math.prod(shape) // d.stride, compute, scale, epilogue)

        output = memory.allocate_result(shape, result)
        addend = memory.to_storage(rest[0], result) if attrs["beta"] else output
        arrays = [memory.to_storage(rhs, dtype), memory.to_storage(lhs, dtype), addend, output]
        arrays += [memory.to_storage(rest[-1], result)] if "BIAS" in epilogue else []
        scales = np.array([alpha if result.kind == "complex" else alpha.real, attrs["beta"]], HLO_DTYPES[scale].storage)
        (operation, *layouts), algorithms = self._get_plan(problem, memory.get_address(arrays[4]) if arrays[4:] else 0)

        def launch_gemm(algorithm: Any) -> None:
            a, b, c, d, *bias = map(memory.get_address, arrays)
            if bias:
                self._set_attributes("matmul_desc", operation, bias_pointer=bias[0])
            product = scales.ctypes.data, a, layouts[0], b, layouts[1]
            sum_ = scales.ctypes.data + scales.itemsize, c, layouts[2], d, layouts[2]
            workspace = memory.get_address(self._workspace), WORKSPACE_BYTES
            try:
                self.lt.matmul(self._handle, operation, *product, *sum_, algorithm.ptr, *workspace, self._stream())
            except self.lt.cuBLASLtError as error:
                if error.status == self._blas.Status.NOT_SUPPORTED:
                    raise Declined(f"cuBLASLt declined it: {error}") from None
                raise RuntimeError(f"cuBLASLt failed: {error}") from None

        def finish_call() -> Value:
            if not on_buffers:
                return pack_library_results(ctx, memory.to_compute_dtype(output, result))
            rest[0][...] = memory.to_compute_dtype(output, result)
            return ()

        selected = attrs["algorithm"] if on_buffers else attrs["selected_algorithm"]
        launches = [partial(launch_gemm, algorithm) for algorithm in algorithms]
        return BoundCall("cuBLASLt", launches, finish_call, selected if selected in range(len(launches)) else 0)
