"""Compares what kernels store with NumPy."""

import numpy as np
import pytest

from passlens.compiler.asm import parse_module
from passlens.compiler.dialects.triton.arguments import LAUNCH_SHAPES, ArgumentUses
from passlens.compiler.dialects.triton.legalization import KernelAdapter
from passlens.compiler.runtime.execution.program import execute_module
from passlens.compiler.runtime.interpreter.devices import Platform
from scripts.triton_logs import read_fixture, split_snapshots


def run_kernel(text, is_float64=True):
    """Return the integer arguments of the last launch, a function that reads an argument's memory, and the outputs."""
    module = parse_module(text)
    legalized = KernelAdapter(None, is_traced=True)(module)
    execution = execute_module(legalized, Platform(), is_float64=is_float64)
    assert execution.missing is None
    params = module.entries[0].body.params
    uses = ArgumentUses(legalized.entries[0].body.ops[0].regions[0], params)
    integers = [uses.generate_integer(i, LAUNCH_SHAPES[-1]) for i, x in enumerate(params) if x.dtype.mlir == "i32"]

    def read_memory(index, offsets):
        table = execution.inputs[index].astype("f8")
        return table[offsets % table.size]

    return integers, read_memory, execution.outputs


def get_offsets(row_count, stride, column_count):
    return np.arange(row_count)[:, None] * stride + np.arange(column_count)


@pytest.mark.parametrize("name", ["matmul-80", "matmul-90"])
def test_pipelined_matmul_matches_numpy(name):
    (m, n, k, lhs_stride, rhs_stride, _), read_memory, (stored,) = run_kernel(split_snapshots(read_fixture(name))[-1])
    assert all(size % 16 == 0 and size % 64 for size in (m, n, k))
    product = read_memory(0, get_offsets(m, lhs_stride, k)) @ read_memory(1, get_offsets(k, rhs_stride, n))
    np.testing.assert_allclose(stored[-m * n :], np.where(product < 0, product / 8, product).ravel(), atol=1e-12)


def test_tma_matmul_matches_numpy():
    (m, n, k), read_memory, outputs = run_kernel(split_snapshots(read_fixture("descriptor_matmul-90"))[-1])
    product = read_memory(0, get_offsets(m, k, k)) @ read_memory(1, get_offsets(n, k, k)).T
    np.testing.assert_allclose(outputs[2][-m * n :], product.ravel(), atol=1e-12)


def test_scan_and_argmax_match_numpy():
    (_, width), read_memory, outputs = run_kernel(split_snapshots(read_fixture("locked_scan-80"))[0])
    x = read_memory(0, np.arange(width))
    np.testing.assert_allclose(outputs[0][-width:], x[::-1].cumsum()[::-1] + read_memory(1, np.arange(width)))
    assert outputs[1][-1] == x.argmax()


_KERNEL = """module {{
tt.func public @kernel(%x: !tt.ptr<f32>, %y: !tt.ptr<f32>) {{
  %range = tt.make_range {{end = 16 : i32, start = 0 : i32}} : tensor<16xi32>
  %offsets = tt.reshape %range : tensor<16xi32> -> tensor<4x4xi32>
  %xs = tt.splat %x : !tt.ptr<f32> -> tensor<4x4x!tt.ptr<f32>>
  %ys = tt.splat %y : !tt.ptr<f32> -> tensor<4x4x!tt.ptr<f32>>
  %sources = tt.addptr %xs, %offsets : tensor<4x4x!tt.ptr<f32>>, tensor<4x4xi32>
  %targets = tt.addptr %ys, %offsets : tensor<4x4x!tt.ptr<f32>>, tensor<4x4xi32>
  %a = tt.load %sources : tensor<4x4x!tt.ptr<f32>>
  {}
  tt.store %targets, %b : tensor<4x4x!tt.ptr<f32>>
  tt.return
}}}}
"""


def run_on_tile(operations, is_float64=True):
    """Return the tile `%a` that `operations` read, and the tile `%b` that they define."""
    _, read_memory, outputs = run_kernel(_KERNEL.format(operations), is_float64)
    return read_memory(0, get_offsets(4, 4, 4)), outputs[-1][-16:].reshape(4, 4)


@pytest.mark.parametrize(("precision", "min_error", "max_error"), [("tf32", 1e-4, 1e-1), ("ieee", 0, 1e-5)])
def test_dot_reads_operands_in_input_precision(precision, min_error, max_error):
    types = "tensor<4x4xf32> * tensor<4x4xf32> -> tensor<4x4xf32>"
    a, b = run_on_tile(f"%b = tt.dot %a, %a, %a, inputPrecision = {precision} : {types}", is_float64=False)
    assert min_error <= abs(b - (a @ a + a)).max() < max_error


def test_atomics_on_one_address_apply_in_order():
    types = "(tensor<4x4x!tt.ptr<f32>>, tensor<4x4xf32>) -> tensor<4x4xf32>"
    a, b = run_on_tile(f"%b = tt.atomic_rmw fadd, relaxed, gpu, %xs, %a : {types}")
    np.testing.assert_allclose(b.ravel(), a[0, 0] + a.cumsum() - a.ravel())


@pytest.mark.parametrize(
    ("symbol", "function"), [("__nv_tanhf", np.tanh), ("__nv_fabsf", abs), ("__nv_fast_expf", np.exp)]
)
def test_libdevice_function_matches_numpy(symbol, function):
    attrs = f'{{libname = "", libpath = "", pure = true, symbol = "{symbol}"}}'
    a, b = run_on_tile(f"%b = tt.extern_elementwise %a {attrs} : (tensor<4x4xf32>) -> tensor<4x4xf32>")
    np.testing.assert_allclose(b, function(a))


def test_split_and_join_swap_neighbors():
    a, b = run_on_tile("""%pairs = tt.reshape %a : tensor<4x4xf32> -> tensor<8x2xf32>
      %even, %odd = tt.split %pairs : tensor<8x2xf32> -> tensor<8xf32>
      %swapped = tt.join %odd, %even : tensor<8xf32> -> tensor<8x2xf32>
      %b = tt.reshape %swapped : tensor<8x2xf32> -> tensor<4x4xf32>""")
    np.testing.assert_array_equal(b, a[:, [1, 0, 3, 2]])
