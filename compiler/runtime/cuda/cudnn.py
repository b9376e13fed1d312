"""Convolutions through cuDNN's graph API.

cuDNN lists dimensions as (batch, feature, *spatial) and (output, input, *spatial), and is fastest with the features
innermost in memory. It takes the number of groups from the shapes.
"""

import importlib
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from passlens.compiler.dialects.hlo.convolution import DimensionLabels, VectorizedLabels, get_kernel_window
from passlens.compiler.dialects.hlo.data_movement import reverse_axes
from passlens.compiler.dialects.hlo.dot_precision import rounds_to_tf32
from passlens.compiler.dialects.library.cublas_cudnn import get_value_type, pack_library_results
from passlens.compiler.dialects.mlir.memory.memref import compute_row_major_strides
from passlens.compiler.errors import Declined
from passlens.compiler.ir import Shape
from passlens.compiler.ir.dtypes import F32, F64
from passlens.compiler.ops.constraints import invert_permutation, take_at
from passlens.compiler.ops.eval_context import Array, EvalContext, Value
from passlens.compiler.ops.windows import Window

from .bound_call import BoundCall, DeviceMemory

_DATA_TYPES = {"f16": "HALF", "bf16": "BFLOAT16", "f32": "FLOAT", "f64": "DOUBLE"}
# For each kind, cuDNN's operation, and which of x, w and y are its two operands and its result.
_KINDS = {
    "cudnn-conv": ("conv_fprop", "xwy"),
    "cudnn-conv-bias-activation": ("conv_fprop", "xwy"),
    "cudnn-conv-bw-input": ("conv_dgrad", "ywx"),
    "cudnn-conv-bw-filter": ("conv_wgrad", "xyw"),
}


class Problem(NamedTuple):
    operation: str
    dtype: str
    shapes: tuple[Shape, ...]
    """The shapes of the two operands and the result, in memory order."""
    window: Window
    steps: tuple[str, ...]
    """The epilogue operations, in order: any of scale, side, scaled-side, bias and relu."""
    allows_tf32: bool


def _get_dimension_orders(labels: DimensionLabels) -> dict[str, tuple[int, ...]]:
    *spatial, inputs, outputs = labels.kernel
    return {"x": labels.input, "w": (outputs, *spatial, inputs), "y": labels.output}


def _expand_1d_window(window: Window) -> Window:
    """Return `window` with at least two dimensions, since cuDNN has no 1D convolution."""
    if len(window.size) > 1:
        return window
    return Window((1, *window.size), (1, *window.strides), ((0, 0), *window.padding), (1, 1), (1, *window.rhs_dilation))


def _describe_tensor(shape: Shape) -> dict[str, list[int]]:
    order = (0, len(shape) - 1, *range(1, len(shape) - 1))
    return {"dim": list(take_at(shape, order)), "stride": list(take_at(compute_row_major_strides(shape), order))}


class Cudnn:
    def __init__(self, memory: DeviceMemory, stream: Callable[[], int]) -> None:
        self._memory, self._stream = memory, stream
        try:
            self.cudnn: Any = importlib.import_module("cudnn")
        except (ImportError, OSError, RuntimeError) as error:
            raise Declined(f"cuDNN cannot be loaded: {error}") from None
        self._plans: dict[Problem, tuple[Any, list[Any]] | str] = {}
        # nanobind reports each graph that is still alive when the interpreter shuts down as a leak.
        weakref.finalize(self, self._plans.clear)

    @cached_property
    def _handle(self) -> Any:
        return self.cudnn.create_handle()

    def _create_graph(self, problem: Problem) -> tuple[Any, list[Any]]:
        """Return the graph of `problem` and its tensors: the two operands, the epilogue inputs and the result."""
        cudnn, window, shape = self.cudnn, problem.window, problem.shapes[2]
        stored = getattr(cudnn.data_type, _DATA_TYPES[problem.dtype])
        computed = stored if problem.dtype == "f64" else cudnn.data_type.FLOAT
        graph = cudnn.pygraph(
            io_data_type=stored, intermediate_data_type=computed, compute_data_type=computed, handle=self._handle
        )
        tensors: list[Any] = []

        def add_input(shape: Shape, type: Any = stored) -> Any:
            tensors.append(graph.tensor(**_describe_tensor(shape), data_type=type))
            return tensors[-1]

        def set_shape(tensor: Any) -> Any:
            description = _describe_tensor(shape)
            return tensor.set_dim(description["dim"]).set_stride(description["stride"])

        low, high = map(list, zip(*window.padding))
        window_options = {"stride": list(window.strides), "dilation": list(window.rhs_dilation)}
        convolve, scalar_shape = getattr(graph, problem.operation), (1,) * len(shape)
        value = set_shape(
            convolve(*map(add_input, problem.shapes[:2]), pre_padding=low, post_padding=high, **window_options)
        )
        steps: dict[str, Callable[[Any], Any]] = {
            "scale": lambda x: graph.mul(x, add_input(scalar_shape, computed)),
            "side": lambda x: graph.add(x, add_input(shape)),
            "scaled-side": lambda x: graph.add(
                x, set_shape(graph.mul(add_input(shape), add_input(scalar_shape, computed)))
            ),
            "bias": lambda x: graph.bias(x, add_input((*scalar_shape[1:], shape[-1]))),
            "relu": graph.relu,
        }
        for step in problem.steps:
            value = set_shape(steps[step](value))
        value.set_output(True).set_data_type(stored)
        return graph, [*tensors, value]

    def _build_plans(self, graph: Any, problem: Problem) -> None:
        cudnn, notes = self.cudnn, self.cudnn.numerical_note
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        # These engines are less precise than the module's declared arithmetic.
        excluded_notes = [notes.DOWN_CONVERT_INPUTS, notes.REDUCED_PRECISION_REDUCTION, notes.FFT, notes.WINOGRAD]
        graph.deselect_numeric_notes(excluded_notes if problem.allows_tf32 else [*excluded_notes, notes.TENSOR_CORE])
        graph.check_support()
        graph.build_plans()

    def _get_plan(self, problem: Problem) -> tuple[Any, list[Any]]:
        if problem not in self._plans:
            try:
                graph, tensors = self._create_graph(problem)
                self._build_plans(graph, problem)
                self._plans[problem] = graph, tensors
            except (self.cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError) as error:
                self._plans[problem] = f"cuDNN declined it: {str(error).strip().partition(chr(10))[0]}"
        if isinstance(cached_plan := self._plans[problem], str):
            raise Declined(cached_plan)
        return cached_plan

    def prepare_call(self, ctx: EvalContext, operands: Sequence[Array]) -> BoundCall:
        """Return the convolution of `ctx` bound to `operands`. Raise `Declined` if cuDNN does not support it."""
        attrs, memory, result = ctx.attrs, self._memory, get_value_type(ctx.op)
        if ctx.op.kind not in _KINDS or isinstance(attrs["labels"], VectorizedLabels):
            raise Declined("Passlens calls no library for scaled products, convolution graphs or vectorized arrays")
        (operation, roles), orders, dtype = _KINDS[ctx.op.kind], _get_dimension_orders(attrs["labels"]), result.dtype
        shapes = dict(zip(roles, (operands[0].shape, operands[1].shape, result.shape)))
        window = get_kernel_window(attrs, shapes["w"])
        if dtype.name not in _DATA_TYPES or any(ctx.get_operand(i).dtype is not dtype for i in range(len(operands))):
            raise Declined(f"cuDNN needs operands and a result of one floating-point type; the result is {dtype.name}")
        if not 1 <= len(window.size) <= 3 or any(0 in shape for shape in shapes.values()):
            raise Declined(f"cuDNN needs 1 to 3 spatial dimensions and non-empty arrays, not the shapes {shapes}")
        if max(*window.lhs_dilation, attrs["batch_group_count"]) > 1 or min(map(min, window.padding)) < 0:
            raise Declined("cuDNN has no input dilation, batch groups or negative padding")
        if attrs["activation"] not in ("NONE", "RELU"):
            raise Declined(f"only the ReLU activation runs in cuDNN, not {attrs['activation']}")
        reversed_axes = [axis + 1 for axis, is_reversed in enumerate(attrs["reversal"]) if is_reversed]

        def to_cudnn_layout(x: Array, role: str) -> Array:
            x = reverse_axes(x.transpose(orders[role]), reversed_axes if role == "w" else ())
            return memory.to_storage(x[:, None] if len(window.size) == 1 else x, dtype)

        def create_scale(value: float) -> Array:
            return memory.to_storage(ctx.xp.full(1, value, dtype.compute_dtype), F64 if dtype is F64 else F32)

        arrays, steps = [to_cudnn_layout(x, role) for x, role in zip(operands, roles[:2])], []
        if attrs["scale"] != 1:
            steps.append("scale")
            arrays.append(create_scale(attrs["scale"]))
        if operands[3:] and attrs["side_scale"]:
            steps.append("side" if attrs["side_scale"] == 1 else "scaled-side")
            arrays += [
                to_cudnn_layout(operands[3], "y"),
                *[create_scale(attrs["side_scale"])] * (attrs["side_scale"] != 1),
            ]
        if operands[2:]:
            steps.append("bias")
            arrays.append(memory.to_storage(operands[2], dtype))
        steps += ["relu"] * (attrs["activation"] == "RELU" and operation == "conv_fprop")
        shape = take_at(result.shape, orders[roles[2]])
        arrays.append(memory.allocate_result((shape[0], 1, *shape[1:]) if len(window.size) == 1 else shape, dtype))
        allows_tf32 = dtype is not F32 or rounds_to_tf32(attrs, ctx.evaluator.target)
        stored = arrays[0].shape, arrays[1].shape, arrays[-1].shape
        graph, tensors = self._get_plan(
            Problem(operation, dtype.name, stored, _expand_1d_window(window), tuple(steps), allows_tf32)
        )
        workspace = memory.allocate_array([max(graph.get_workspace_size(), 1)], "u1")

        def launch_graph() -> None:
            self.cudnn.set_stream(handle=self._handle, stream=self._stream())
            addresses = dict(zip(tensors, map(memory.get_address, arrays), strict=True))
            graph.execute(addresses, memory.get_address(workspace), handle=self._handle)

        def finish_call() -> Value:
            value = reverse_axes(
                memory.to_compute_dtype(arrays[-1], dtype).reshape(shape), reversed_axes if roles[2] == "w" else ()
            )
            return pack_library_results(ctx, value.transpose(invert_permutation(orders[roles[2]])))

        return BoundCall("cuDNN", [launch_graph], finish_call)
