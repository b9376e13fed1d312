"""Named operations, against the generic operations and loops that MLIR lowers them to."""

import numpy as np
import pytest

from passlens.compiler.asm import parse_module
from passlens.compiler.dialects.mlir.loops import linalg
from passlens.compiler.dialects.mlir.loops.linalg_named import NAMED_OPS, _build_maps
from passlens.compiler.runtime.execution.program import execute_module
from tests.mlir_tools import assert_evaluates_to, capture_pass_log, run_mlir_opt, trace_log
from tests.support import WITHOUT_TF32, evaluate_module

LOWERING = "linalg-generalize-named-ops,BUFFERIZE,convert-linalg-to-loops"
REMOVED_FROM_LLVM = ("_transpose_", "matmul_unsigned")
CONTRACTING = ("conv", "pooling", "mat", "dot", "mmt4d")


def build_function(name, attributes, types, index=0):
    """The last type is the output's."""
    *ins, out = types
    names = [f"%x{n}" for n in range(len(ins))]
    params = ", ".join(f"{name}: {type}" for name, type in zip([*names, "%out"], types))
    operation = f"{name} {attributes} ins({', '.join(names)} : {', '.join(ins)}) outs(%out : {out}) -> {out}"
    return f"func.func @f{index}({params}) -> {out} {{\n%r = {operation}\nreturn %r : {out}\n}}\n"


def format_tensor(shape, element):
    return f"tensor<{''.join(f'{size}x' for size in shape)}{element}>"


def build_contraction(kind, index):
    """Derive the shapes from Passlens's indexing maps; if those are wrong, MLIR rejects the function or disagrees."""
    name = kind.removeprefix("linalg.")
    has_window = name.count("_") > 1 and ("conv" in name or "pooling" in name)
    rank = (
        next((n for n, word in ((3, "dhw"), (2, "hw"), (1, "w")) if word in name.replace("depthwise", "")), 0)
        if has_window
        else 0
    )
    window = {"strides": (2, 1, 3)[:rank], "dilations": (3, 2, 1)[:rank]}
    maps = _build_maps(name, {"indexing_maps": None, **window}, ())
    last = [1 + loop % 2 for loop in range(maps[0].arity)]
    is_integer = "quantized" in name or name.endswith(("_q", "unsigned"))
    elements = ["i8" if is_integer else "f16"] * 2 + ["i32" if is_integer else "f32"] * 3
    types = [format_tensor([n + 1 for n in map(last)], element) for map, element in zip(maps, elements)]
    types[2:-1] = ["i32"] * len(types[2:-1])
    attributes = ", ".join(f"{key} = dense<{list(values)}> : tensor<{rank}xi64>" for key, values in window.items())
    return build_function(kind, f"{{{attributes}}}" if has_window else "", types, index)


def assert_lowering_agrees(functions):
    report = trace_log(capture_pass_log("".join(functions), LOWERING))
    assert report["verdict"] == "agrees" and report["first_drift"] is None, report["reason"]
    assert [step["changed"] for step in report["steps"]] == [False, True, True, True]


def test_contractions_convolutions_and_poolings_agree_with_lowering():
    kinds = [k for k in NAMED_OPS if any(w in k for w in CONTRACTING) and not any(w in k for w in REMOVED_FROM_LLVM)]
    assert len(kinds) > 50
    assert_lowering_agrees(build_contraction(kind, index) for index, kind in enumerate(kinds))


def test_elementwise_operations_agree_with_lowering():
    floats, integers = format_tensor((2, 3), "f32"), format_tensor((2, 3), "i8")
    unary, binary = "exp abs ceil floor negf reciprocal round square tanh erf copy", "add sub mul div max min"
    transposed = "affine_map<(i, j) -> (j, i)>, affine_map<(i, j) -> (i, j)>"
    cases = [
        *((name, "", [floats] * 2) for name in unary.split()),
        *((name, "", [type] * 3) for name in binary.split() for type in (floats, integers)),
        ("select", "", [format_tensor((2, 3), "i1"), *[floats] * 3]),
        ("copy", "{cast = #linalg.type_fn<cast_unsigned>}", [integers, floats]),
        ("fill", "", ["f32", floats]),
        ("elementwise", "kind=#linalg.elementwise_kind<max_signed>", [floats] * 3),
        (
            "elementwise",
            f"kind=#linalg.elementwise_kind<exp> indexing_maps = [{transposed}]",
            [format_tensor((3, 2), "f32"), floats],
        ),
    ]
    assert_lowering_agrees(build_function(f"linalg.{name}", *rest, index) for index, (name, *rest) in enumerate(cases))


MATMUL = build_function("linalg.matmul", "", ["tensor<?x?xf32>"] * 3)


def test_matmul_is_correct_with_blas_and_with_chunking(monkeypatch):
    a, b, c = np.random.default_rng(0).random((3, 40, 40), "f4")
    for setting in ("_MIN_BLAS_POINTS", "MAX_LANES"):
        with monkeypatch.context() as patch:
            patch.setattr(linalg, setting, 100)
            np.testing.assert_allclose(evaluate_module(MATMUL, a, b, c)[0], a @ b + c, rtol=1e-5)


def test_bf16_sum_is_rounded_at_each_step():
    text = build_function("linalg.dot", "", ["tensor<?xbf16>", "tensor<?xbf16>", "tensor<bf16>"])
    assert evaluate_module(text, np.ones(300, "f4"), np.ones(300, "f4"), np.float32(0))[0] == 256


def test_mismatched_shapes_are_fault():
    arrays = [np.ones(shape, "f4") for shape in ((2, 3), (4, 2), (2, 2))]
    assert execute_module(parse_module(MATMUL), WITHOUT_TF32, arrays).missing.is_fault


def test_argmax_carries_two_outputs():
    text = """func.func @main(%x: tensor<2x4xf32>, %best: tensor<2xf32>, %at: tensor<2xindex>) -> tensor<2xindex> {
      %r:2 = linalg.generic {iterator_types = ["parallel", "reduction"],
          indexing_maps = [affine_map<(i, j) -> (i, 3 - j)>, affine_map<(i, j) -> (i, j)>,
                           affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i)>]}
          ins(%x, %x : tensor<2x4xf32>, tensor<2x4xf32>) outs(%best, %at : tensor<2xf32>, tensor<2xindex>) {
      ^bb0(%v: f32, %unused: f32, %most: f32, %where: index):
        %j = linalg.index 1 : index
        %is_more = arith.cmpf ogt, %v, %most : f32
        %a = arith.select %is_more, %v, %most : f32
        %b = arith.select %is_more, %j, %where : index
        linalg.yield %a, %b : f32, index
      } -> (tensor<2xf32>, tensor<2xindex>)
      return %r#1 : tensor<2xindex>
    }"""
    assert_evaluates_to(text, [np.float32([[1, 5, 2, 0], [9, 5, 2, 0]]), np.zeros(2, "f4"), np.zeros(2, "i8")], [2, 3])


def test_softmax_matches_numpy():
    x = np.float32([[1, 2], [3, 5]])
    text = build_function("linalg.softmax", "dimension(0)", ["tensor<2x2xf32>"] * 2)
    assert_evaluates_to(text, [x, x], np.exp(x) / np.exp(x).sum(0))


@pytest.mark.parametrize("form", [(), ("--mlir-print-op-generic",)])
def test_operations_removed_from_llvm_are_evaluated(form):
    x = np.float32([[1, 2], [3, 5]])
    square = ["tensor<2x2xf32>"] * 3
    text = build_function("linalg.elemwise_binary", "{fun = #linalg.binary_fn<mul>}", square)
    np.testing.assert_array_equal(evaluate_module(run_mlir_opt(text, *form, version=16).stdout, x, x, x)[0], x * x)
    text = build_function("linalg.matmul_transpose_b", "", square)
    np.testing.assert_array_equal(evaluate_module(text, x, x, x)[0], x @ x.T + x)
