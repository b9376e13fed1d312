"""Compares cuBLASLt gemms and cuDNN convolutions with the evaluator."""

import json
import re

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from passlens.compiler.asm import format_module
from passlens.compiler.passes.library import gemm_algorithm_picker
from passlens.compiler.runtime.interpreter.devices import Platform
from tests.compiler.passes.strategies import HloBuilder
from tests.compiler.runtime.cuda import libraries
from tests.compiler.runtime.cuda.running import assert_matches_reference, evaluate_compiled_and_reference, time_kernels
from tests.support import apply_passes

_SIZES = st.sampled_from([4, 8, 16])
_TOLERANCES = {"f16": 4e-3, "bf16": 3e-2, "f32": 4e-3, "f64": 1e-12, "c64": 4e-3, "s8": 0}
_TO_BUFFERS = "hlo-to-stablehlo,assign-buffers,gemm-to-lmhlo"


def build_gemm(config, *operands, result, target="__cublas$gemm"):
    text = HloBuilder()
    names = [text.add_parameter(shape, dtype) for dtype, shape in operands]
    attrs = {"custom_call_target": f'"{target}"', "backend_config": json.dumps({"alpha_real": 1, **config})}
    return text.format_module(text.add_op("custom-call", result[1], *names, dtype=result[0], **attrs))


def build_matmul(dtype="f32", **config):
    numbers = {"lhs_contracting_dimensions": [1], "rhs_contracting_dimensions": [0]}
    bias = [(dtype, [8])] * ("BIAS" in config.get("epilogue", ""))
    config = {"dot_dimension_numbers": numbers, **config}
    return build_gemm(
        config, (dtype, [4, 16]), (dtype, [16, 8]), *bias, result=(dtype, [4, 8]), target="__cublas$lt$matmul"
    )


@st.composite
def draw_gemm(draw):
    """Draw a gemm with dimensions in any order, and either operand optionally broadcast over the batch."""
    dtype = draw(st.sampled_from(list(_TOLERANCES)))
    sizes = {name: draw(_SIZES) for name in "mnk"} | {"b": 3}
    sides = draw(st.sampled_from([("mk", "kn"), ("bmk", "bkn"), ("mk", "bkn"), ("bmk", "kn")]))
    orders, numbers = [draw(st.permutations(side)) for side in sides], {}
    for side, order in zip(("lhs", "rhs"), orders):
        numbers[f"{side}_contracting_dimensions"] = [order.index("k")]
        numbers[f"{side}_batch_dimensions"] = [order.index("b")] if "b" in order else []
    result = "s32" if dtype == "s8" else dtype, [sizes[name] for name in "bmn" if name in "".join(sides)]
    config = {"dot_dimension_numbers": numbers, "beta": draw(st.sampled_from([0, 1]))}
    config |= {} if dtype == "s8" else {"alpha_real": 0.5, "alpha_imag": 2 * (dtype == "c64")}
    operands = [(dtype, [sizes[name] for name in order]) for order in orders]
    return dtype, build_gemm(config, *operands, *[result] * config["beta"], result=result)


def test_gemms_match_evaluator_for_every_type_layout_and_batch(platform):
    @given(draw_gemm(), st.sampled_from(["cse", _TO_BUFFERS]))
    def check_case(case, passes):
        assert_matches_reference(apply_passes(case[1], passes), platform, on="cuBLASLt", tolerance=_TOLERANCES[case[0]])

    check_case()


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("epilogue", ["BIAS", "RELU", "BIAS_RELU", "GELU", "BIAS_GELU"])
def test_epilogues_match_evaluator(platform, dtype, epilogue):
    assert_matches_reference(
        build_matmul(dtype, epilogue=epilogue), platform, on="cuBLASLt", tolerance=_TOLERANCES[dtype]
    )


@pytest.mark.parametrize("dtype", ["f32", "c64"])
@pytest.mark.parametrize(("target", "precision"), [(70, "DEFAULT"), (90, "HIGHEST")])
def test_tf32_is_disabled_by_target_or_precision(platform, target, precision, dtype):
    source = build_matmul(dtype, precision_config={"operand_precision": [precision] * 2})
    assert_matches_reference(source, Platform(platform.device, target, platform.gpu), on="cuBLASLt", tolerance=2e-6)


@pytest.mark.parametrize("dtype", ["f32", "c64"])
def test_tf32_is_enabled_by_default(host, dtype):
    assert_matches_reference(build_matmul(dtype), host, on="cuBLASLt", tolerance=2e-6)


def test_algorithm_is_selected_only_on_gpu(platform):
    assert time_kernels(build_matmul(), platform)[0]["selected_algorithm"] >= 0
    assert time_kernels(build_matmul(), Platform())[0]["selected_algorithm"] == -1


def test_algorithm_picker_records_selection_in_module(platform, monkeypatch):
    monkeypatch.setattr(gemm_algorithm_picker, "open_platform", lambda: platform)
    picked = apply_passes(build_matmul(), "pick-gemm-algorithms")
    assert re.search(r'selected_algorithm\\":\\"\d', format_module(picked))
    assert_matches_reference(picked, platform, on="cuBLASLt", tolerance=_TOLERANCES["f32"])


def assert_declined(source, platform, note):
    (row,) = (row for row in time_kernels(source, platform) if row["role"] == "library")
    assert row["runs_on"] == "CuPy" and note in row["note"]
    for actual, expected in evaluate_compiled_and_reference(source, platform):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_unsupported_epilogue_falls_back_to_cupy(platform):
    assert_declined(build_matmul(epilogue="SILU"), platform, "epilogues run in cuBLASLt, not SILU")


def test_gemm_without_algorithm_falls_back_to_cupy(host, cublas):
    cublas.algorithms = 0
    assert_declined(build_matmul(), host, "cuBLASLt has no algorithm")


def build_convolution(kind, dtype="f32", spatial=(6, 5), groups=1, labels=None, config=None, **window):
    """Return a cuDNN custom call. Each value in `window` applies to every spatial dimension."""
    rank, text = len(spatial), HloBuilder(dtype)
    size, stride, dilation, (low, high) = (
        2,
        window.get("stride", 1),
        window.get("rhs_dilate", 1),
        window.get("pad", (0, 0)),
    )
    dilated = [(n - 1) * window.get("lhs_dilate", 1) + 1 for n in spatial]
    positions = [(n + low + high - (size - 1) * dilation - 1) // stride + 1 for n in dilated]
    digits = "012"[:rank]
    labels = labels or (f"b{digits}f", f"{digits}io", f"b{digits}f")
    fixed_sizes = ({"b": 2, "f": 8 * groups}, {"i": 8, "o": 16}, {"b": 2, "f": 16})
    x, w, y = (
        [sizes.get(letter) or spatial_sizes[int(letter)] for letter in order]
        for order, sizes, spatial_sizes in zip(labels, fixed_sizes, (spatial, [size] * rank, positions))
    )
    *operands, result = {
        "Forward": (x, w, y),
        "BiasActivationForward": (x, w, [16], y, y),
        "BackwardInput": (y, w, x),
        "BackwardFilter": (x, y, w),
    }[kind]
    window = {"size": size, **window, "pad": f"{low}_{high}"}
    attrs = {
        "window": "{" + " ".join(f"{key}={'x'.join([str(value)] * rank)}" for key, value in window.items()) + "}",
        "dim_labels": "{}_{}->{}".format(*map("".join, labels)),
        "feature_group_count": groups,
        "custom_call_target": f'"__cudnn$conv{kind}"',
        "backend_config": json.dumps(config or {}),
    }
    return text.format_module(text.add_op("custom-call", result, *map(text.add_parameter, operands), **attrs))


@st.composite
def draw_convolution(draw):
    kind = draw(st.sampled_from(["Forward", "BiasActivationForward", "BackwardInput", "BackwardFilter"]))
    dtype, spatial = draw(st.sampled_from(["f32", "f16", "bf16"])), (6, 5, 4)[: draw(st.integers(1, 3))]
    labels = [draw(st.permutations(letters + "012"[: len(spatial)])) for letters in ("bf", "io", "bf")]
    config = {"conv_result_scale": draw(st.sampled_from([1, 0.5]))}
    if kind == "BiasActivationForward":
        config |= {
            "side_input_scale": draw(st.sampled_from([0, 1, 2])),
            "activation_mode": draw(st.sampled_from(["kNone", "kRelu"])),
        }
    small, flags = st.integers(1, 2), st.integers(0, 1)
    window = {
        "stride": draw(small),
        "rhs_dilate": draw(small),
        "pad": (draw(flags), draw(flags)),
        "rhs_reversal": draw(flags),
    }
    return dtype, build_convolution(kind, dtype, spatial, draw(small), labels, config, **window)


def test_convolutions_match_evaluator_for_every_kind_layout_and_window(platform):
    """Real cuDNN may have no engine for an unusual case, which is not an error."""

    @settings(max_examples=settings().max_examples // (1 if platform.device.name == "cpu" else 3))
    @given(draw_convolution())
    def check_case(case):
        (row,) = time_kernels(case[1], platform)
        assume(platform.device.name == "cpu" or not (row["note"] or "").startswith("cuDNN declined"))
        assert_matches_reference(case[1], platform, on="cuDNN", tolerance=_TOLERANCES[case[0]])

    check_case()


@pytest.mark.parametrize("kind", ["Forward", "BackwardInput", "BackwardFilter"])
def test_convolution_avoids_tf32_on_sm_70(platform, kind):
    assert_matches_reference(
        build_convolution(kind), Platform(platform.device, 70, platform.gpu), on="cuDNN", tolerance=1e-5
    )


def test_convolution_with_input_dilation_falls_back_to_cupy(platform):
    assert_declined(build_convolution("Forward", lhs_dilate=2), platform, "cuDNN has no input dilation")


def test_convolution_without_engine_falls_back_to_cupy(host, monkeypatch):
    def raise_not_supported(graph):
        raise libraries.CUDNN.cudnnGraphNotSupportedError("no engine\nand much detail")

    monkeypatch.setattr(libraries.CUDNN.pygraph, "check_support", raise_not_supported)
    assert_declined(build_convolution("Forward"), host, "cuDNN declined it: no engine")
