"""The precision of a float32 dot under each precision option, in fusions and library calls."""

import json
from dataclasses import replace

import numpy as np
import pytest

from passlens.compiler.importers.xla.file_names import group_by_module
from tests.compiler.snapshots import build_hlo, check_snapshots
from tests.support import evaluate_module

MATMUL = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"
TIE = 1 + 2**-11
"""Halfway between two TF32 numbers, of which 1 is the even one."""


def create_dot(options="", fusion_kind=None, type="f32[1,1]"):
    lines = f"w = {type} parameter(1)", f"y = {type} dot(x, w), {MATMUL}{options}"
    if fusion_kind is None:
        return build_hlo(*lines, type=type)
    fused = f"fused {{\n  x = {type} parameter(0)\n  {lines[0]}\n  ROOT {lines[1]}\n}}\n"
    config = json.dumps({"fusion_backend_config": {"kind": fusion_kind}})
    return build_hlo(
        lines[0], f"z = T fusion(x, w), kind=kCustom, calls=fused, backend_config={config}", type=type, others=fused
    )


def create_gemm(type="f32[1,1]", **precision_config):
    numbers = {"lhs_contracting_dimensions": [1], "rhs_contracting_dimensions": [0]}
    config = json.dumps({"alpha_real": 1, "dot_dimension_numbers": numbers, "precision_config": precision_config})
    call = f'y = T custom-call(x, w), custom_call_target="__cublas$gemm", backend_config={config}'
    return build_hlo("w = T parameter(1)", call, type=type)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (create_dot(), TIE),
        (create_dot(", algorithm=dot_tf32_tf32_f32"), 1),
        (create_dot(", algorithm=dot_bf16_bf16_f32"), 1),
        (create_dot(fusion_kind="__triton_gemm"), 1 + 2**-10),
        (create_dot(fusion_kind="__cudnn$fusion"), 1 + 2**-10),
        (create_dot(", operand_precision={high,high}", "__triton_nested_gemm_fusion"), 1 + 2**-10),
        (create_dot(", operand_precision={highest,highest}", "__triton_gemm"), TIE),
        (create_dot(", algorithm=dot_f32_f32_f32", "__triton_gemm"), TIE),
        (create_dot(", algorithm=dot_tf32_tf32_f32_x3", "__triton_gemm"), TIE),
        (create_gemm(algorithm="ALG_UNSET", operand_precision=["HIGH", "HIGH"]), 1),
        (create_gemm(operand_precision=["HIGHEST", "HIGHEST"]), TIE),
        (create_gemm(algorithm="ALG_DOT_F32_F32_F32", operand_precision=["DEFAULT", "DEFAULT"]), TIE),
        (create_gemm(algorithm="ALG_DOT_TF32_TF32_F32", operand_precision=["HIGHEST", "HIGHEST"]), 1),
    ],
    ids=range(13),
)
def test_operand_is_rounded_as_on_sm_90(text, expected, platform):
    inputs = np.float32([[[TIE]], [[1]]])
    assert evaluate_module(text, *inputs, platform=replace(platform, target=90))[0].item() == expected
    assert evaluate_module(text, *inputs, platform=replace(platform, target=90), is_float64=True)[0].item() == TIE


def test_complex_gemm_uses_tf32(platform):
    inputs = np.complex64([[[TIE + TIE * 2j]], [[1]]])
    assert evaluate_module(create_gemm("c64[1,1]"), *inputs, platform=replace(platform, target=90))[0].item() == 1 + 2j


def test_rocm_dump_uses_no_tf32(platform):
    (module,) = group_by_module(["module_0001.jit_f.gfx942_gpu_after_optimizations.txt"])
    for text in (create_gemm(), create_dot(fusion_kind="__triton_gemm")):
        assert (
            evaluate_module(text, *np.float32([[[TIE]], [[1]]]), platform=replace(platform, target=module.target))[
                0
            ].item()
            == TIE
        )


@pytest.mark.parametrize(("suffix", "dropped"), [("x3", 2**-20), ("x6", 0), ("x9", 0)])
def test_split_algorithm_drops_smallest_products(suffix, dropped, platform):
    text, x = create_dot(f", algorithm=dot_bf16_bf16_f32_{suffix}"), 1 + 2**-10
    assert evaluate_module(text, *np.float32([[[x]], [[x]]]), platform=platform)[0].item() == x * x - dropped
    with np.errstate(invalid="ignore"):
        assert evaluate_module(text, *np.float32([[[np.inf]], [[x]]]), platform=platform)[0].item() == np.inf


def test_stablehlo_algorithm_is_read():
    types = "lhs_precision_type = bf16, rhs_precision_type = bf16, accumulation_type = f32"
    counts = "lhs_component_count = 1, rhs_component_count = 1, num_primitive_operations = 1"
    text = f"""func.func @main(%x: tensor<1xf32>) -> tensor<f32> {{
      %y = stablehlo.dot_general %x, %x, contracting_dims = [0] x [0],
        algorithm = <{types}, {counts}, allow_imprecise_accumulation = false>
        : (tensor<1xf32>, tensor<1xf32>) -> tensor<f32>
      return %y : tensor<f32>
    }}"""
    assert evaluate_module(text, np.float32([1 + 2**-9]))[0].item() == 1


@pytest.mark.parametrize(("products", "verdict"), [("add(cross, main)", "agrees"), ("add(left, main)", "diverges")])
def test_expanded_algorithm_may_drop_only_the_low_product(products, verdict):
    split = [
        line.replace("@", name)
        for name in "xw"
        for line in (
            "@.bits = u32[64,64] bitcast-convert(@)",
            "@.masked = u32[64,64] and(@.bits, mask)",
            "@.high = T bitcast-convert(@.masked)",
            "@.low = T subtract(@, @.high)",
        )
    ]
    expanded = build_hlo(
        "w = T parameter(1)",
        "bits = u32[] constant(4294901760)",
        "mask = u32[64,64] broadcast(bits), dimensions={}",
        *split,
        f"left = T dot(x.low, w.high), {MATMUL}",
        f"right = T dot(x.high, w.low), {MATMUL}",
        f"main = T dot(x.high, w.high), {MATMUL}",
        "cross = T add(left, right)",
        f"y = T {products}",
        type="f32[64,64]",
    )
    inputs = list(np.random.default_rng(0).uniform(1, 2, (2, 64, 64)).astype(np.float32))
    report = check_snapshots(create_dot(", algorithm=dot_bf16_bf16_f32_x3", type="f32[64,64]"), expanded, inputs=inputs)
    assert report["verdict"] == verdict
