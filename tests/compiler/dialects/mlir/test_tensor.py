import numpy as np
import pytest

from passlens.compiler.asm import parse_module
from passlens.compiler.runtime.execution.program import execute_module
from tests.mlir_tools import assert_evaluates_to, trace_log
from tests.support import WITHOUT_TF32

X = np.arange(24, dtype=np.float32).reshape(4, 6)
T = "tensor<?x6xf32>"


def build_function(body, type):
    constants = "".join(f"%c{n} = arith.constant {n} : index\n" for n in range(3))
    return f"func.func @main(%x: {T}, %n: index, %v: f32) -> {type} {{\n{constants}{body}\nreturn %r : {type}\n}}"


def copy_with_update(index, value):
    result = X.copy()
    result[index] = value
    return result


PACKED = np.pad(X, ((0, 2), (0, 0)), constant_values=7).reshape(2, 3, 6).transpose(2, 0, 1)
PACK = f"""%e = tensor.empty(%c2) : tensor<6x?x3xf32>
    %p = linalg.pack %x padding_value(%v : f32) outer_dims_perm = [1, 0] inner_dims_pos = [0] inner_tiles = [3]
        into %e : {T} -> tensor<6x?x3xf32>"""
CASES = {
    "dim": (f"%r = tensor.dim %x, %c0 : {T}", "index", 4),
    "rank": (f"%r = tensor.rank %x : {T}", "index", 2),
    "extract": (f"%r = tensor.extract %x[%n, %c1] : {T}", "f32", 19),
    "insert": (f"%r = tensor.insert %v into %x[%n, %c1] : {T}", T, copy_with_update((3, 1), 7)),
    "splat": (f"%r = tensor.splat %v[%n] : {T}", T, np.full((3, 6), 7)),
    "from_elements": ("%r = tensor.from_elements %n, %c1 : tensor<2x1xindex>", "tensor<2x1xindex>", [[3], [1]]),
    "cast": (f"%r = tensor.cast %x : {T} to tensor<4x?xf32>", "tensor<4x?xf32>", X),
    "extract_slice": (
        f"%r = tensor.extract_slice %x[%c1, 1] [1, %n] [1, 2] : {T} to tensor<?xf32>",
        "tensor<?xf32>",
        X[1, 1::2],
    ),
    "insert_slice": (
        f"""%s = tensor.splat %v : tensor<2xf32>
        %r = tensor.insert_slice %s into %x[0, %n] [2, 1] [%c2, 1] : tensor<2xf32> into {T}""",
        T,
        copy_with_update((slice(0, 4, 2), 3), 7),
    ),
    "collapse_and_expand": (
        f"""%flat = tensor.collapse_shape %x [[0, 1]] : {T} into tensor<?xf32>
        %r = tensor.expand_shape %flat [[0, 1]] output_shape [%n, 8] : tensor<?xf32> into tensor<?x8xf32>""",
        "tensor<?x8xf32>",
        X.reshape(3, 8),
    ),
    "reshape": (
        f"""%s = arith.constant dense<[2, 12]> : tensor<2xi32>
        %r = tensor.reshape %x(%s) : ({T}, tensor<2xi32>) -> tensor<?x?xf32>""",
        "tensor<?x?xf32>",
        X.reshape(2, 12),
    ),
    "concat": (f"%r = tensor.concat dim(0) %x, %x : ({T}, {T}) -> {T}", T, np.concatenate([X, X])),
    "pad": (
        f"""%r = tensor.pad %x low[%n, 0] high[1, 0] {{
        ^bb0(%i: index, %j: index):
          %edge = tensor.extract %x[%c1, %j] : {T}
          tensor.yield %edge : f32
        }} : {T} to {T}""",
        T,
        X[[1, 1, 1, 0, 1, 2, 3, 1]],
    ),
    "generate": (
        """%r = tensor.generate %n {
        ^bb0(%i: index, %j: index):
          %d = arith.subi %i, %j : index
          tensor.yield %d : index
        } : tensor<?x2xindex>""",
        "tensor<?x2xindex>",
        [[0, -1], [1, 0], [2, 1]],
    ),
    "pack": (PACK.replace("%p", "%r"), "tensor<6x?x3xf32>", PACKED),
    "unpack": (
        f"""{PACK}
        %r = linalg.unpack %p outer_dims_perm = [1, 0] inner_dims_pos = [0] inner_tiles = [3]
            into %x : tensor<6x?x3xf32> -> {T}""",
        T,
        X,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_tensor_operation_matches_numpy(name):
    body, type, expected = CASES[name]
    assert_evaluates_to(build_function(body, type), [X, np.int64(3), np.float32(7)], expected)


@pytest.mark.parametrize(
    ("name", "message"),
    [("extract", "out of bounds"), ("extract_slice", "out of bounds"), ("collapse_and_expand", "cannot expand")],
)
def test_invalid_dynamic_sizes_are_fault(name, message):
    module = parse_module(build_function(*CASES[name][:2]))
    missing = execute_module(module, WITHOUT_TF32, [X, np.array(4), np.array(7, "f4")]).missing
    assert missing.is_fault and message in missing.reason


def test_generated_dynamic_sizes_are_valid():
    execution = execute_module(parse_module(build_function(*CASES["extract_slice"][:2])), WITHOUT_TF32)
    assert execution.missing is None and execution.outputs[0].size


@pytest.mark.parametrize("shape", ["?x4", "4x?", "?x?"])
def test_confusing_two_dimensions_diverges(shape):
    def build_snapshot(pass_name, axis):
        return f"""// -----// IR Dump {pass_name} //----- //
func.func @main(%x: tensor<{shape}xf32>) -> index {{
  %axis = arith.constant {axis} : index
  %size = tensor.dim %x, %axis : tensor<{shape}xf32>
  return %size : index
}}
"""

    report = trace_log(build_snapshot("Before CSE (cse)", 0) + build_snapshot("After CSE (cse)", 1))
    assert report["verdict"] == "diverges"


def test_dynamic_sizes_are_equal_only_where_they_must_be():
    module = parse_module(
        """func.func @main(%a: T, %b: T, %c: T) -> T {
      %d = linalg.matmul ins(%a, %b : T, T) outs(%c : T) -> T
      return %d : T
    }""".replace("T", "tensor<?x?xf32>")
    )
    (m, k), (inner, n), result = (x.shape for x in execute_module(module, WITHOUT_TF32).inputs)
    assert (inner, result) == (k, (m, n))
    assert len({m, k, n}) == 3
