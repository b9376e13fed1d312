"""Calls that XLA emits only with a device or for other GPUs, as its source builds them, compared with JAX."""

import json

import numpy as np
import pytest

pytest.importorskip("jax")

import jax
import jax.numpy as jnp
from jax import lax

from passlens.compiler.asm import format_module, parse_module
from passlens.compiler.errors import InputError
from passlens.compiler.ir.dtypes import HLO_DTYPES
from tests.compiler.dialects.helpers import build_hlo_entry
from tests.support import evaluate_module

RANDOM = np.random.default_rng(0)
FP8, E8M0 = jnp.float8_e4m3fn, jnp.float8_e8m0fnu
DTYPES = {dtype.storage: dtype for dtype in HLO_DTYPES.values()}
WINDOW = "window={size=3x3 pad=1_1x1_1}"


def run_custom_call(target, results, *operands, attributes="backend_config={}", **options):
    """Return the outputs of one custom call, after printing and reading it again."""
    dtypes = [DTYPES[x.dtype] for x in operands]
    lines = [f"p{n} = {dtypes[n].name}{list(x.shape)} parameter({n})" for n, x in enumerate(operands)]
    names = ", ".join(f"p{n}" for n in range(len(operands)))
    root = f'r = {results} custom-call({names}), custom_call_target="{target}", {attributes}'
    text = format_module(parse_module(build_hlo_entry(*lines, root)))
    return evaluate_module(
        text, *(np.asarray(x).astype(dtype.compute_dtype) for x, dtype in zip(operands, dtypes)), **options
    )


def convolve_with_jax(x, w):
    return lax.conv(x.astype(np.float32), w.astype(np.float32), (1, 1), "SAME")


@pytest.mark.parametrize(
    ("target", "config", "is_reverse"),
    [
        (
            "xla.gpu.ext.cub_scan_unassigned_scratch_size",
            '{"vector_length":"1","row_length":"5","column_length":"6","kind":"SUM","is_reverse":false}',
            False,
        ),
        (
            "xla.gpu.ext.cub_scan",
            "{vector_length = 1 : i64, row_length = 5 : i64, column_length = 6 : i64, "
            "kind = 1 : i32, is_reverse = true}",
            True,
        ),
    ],
)
@pytest.mark.parametrize("dtype", ["f32", "s8"])
def test_cub_scan_is_cumsum(target, config, is_reverse, dtype, platform):
    x = RANDOM.integers(-128, 128, (2, 3, 5)).astype(HLO_DTYPES[dtype].storage)
    sums = run_custom_call(
        target, f"({dtype}[2,3,5], u8[7])", x, attributes=f"backend_config={config}", platform=platform
    )[0]
    np.testing.assert_array_equal(sums, lax.cumsum(x, 2, is_reverse), strict=True)


def test_cub_scan_runs_along_minor_dimension_of_layout():
    text = build_hlo_entry(
        "x = f32[3,2]{0,1} parameter(0)",
        'r = (f32[3,2]{0,1}, u8[0]) custom-call(x), custom_call_target="xla.gpu.ext.cub_scan", '
        "backend_config={vector_length = 1, row_length = 3, column_length = 2, kind = 1, is_reverse = false}",
    )
    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    np.testing.assert_array_equal(evaluate_module(text, x)[0], jnp.cumsum(x, 0))


def draw_block_scaled(rows):
    return RANDOM.normal(size=(2, rows, 64)).astype(FP8), (2.0 ** RANDOM.integers(-3, 3, (2, rows, 2))).astype(E8M0)


def swizzle_scales(scales):
    padded = np.pad(scales.astype(np.float32), [(0, 0), (0, 0), (0, 6)], constant_values=1)
    return padded.reshape(2, -1, 4, 32, 2, 4).transpose(0, 1, 4, 3, 2, 5).reshape(padded.shape).astype(E8M0)


@pytest.mark.parametrize("is_float64", [False, True])
def test_block_scaled_products_match_scaled_matmul(is_float64, platform):
    (a, a_scales), (b, b_scales) = draw_block_scaled(256), draw_block_scaled(128)
    expected = np.asarray(jax.nn.scaled_matmul(a, b, a_scales, b_scales))
    numbers = {"contracting": ["2"], "batch": ["0"]}
    numbers = {f"{side}_{role}_dimensions": axes for role, axes in numbers.items() for side in ("lhs", "rhs")}
    gemm_config = json.dumps({"gemm_backend_config": {"alpha_real": 1, "dot_dimension_numbers": numbers}})
    with_scratch = "(f32[2,256,128], u8[0])"
    for target, results, scales, config in [
        ("__op$block_scaled_dot", "f32[2,256,128]", (a_scales, b_scales), "{}"),
        ("__cublas$lt$matmul$mx", with_scratch, (a_scales, b_scales), gemm_config),
        ("__cudnn$blockScaledDot", with_scratch, map(swizzle_scales, (a_scales, b_scales)), "{}"),
    ]:
        options = {"attributes": f"backend_config={config}", "is_float64": is_float64, "platform": platform}
        np.testing.assert_allclose(run_custom_call(target, results, a, b, *scales, **options)[0], expected, atol=1e-4)


def test_block_quantization_round_trips():
    x = RANDOM.normal(size=(3, 64)).astype(np.float32)
    quantized, scales = run_custom_call("__op$quantize", "(f8e4m3fn[3,64], f16[3,2])", x)
    assert abs(quantized).reshape(6, 32).max(1).tolist() == [256] * 6
    (restored,) = run_custom_call("__op$dequantize", "f32[3,64]", quantized.astype(FP8), scales.astype(np.float16))
    np.testing.assert_allclose(restored, x, rtol=0.07, atol=1e-4)


def vectorize_features(x, size):
    return np.moveaxis(x.reshape(len(x), -1, size, *x.shape[2:]), 2, -1)


@pytest.mark.parametrize(("size", "is_reordered"), [(4, False), (32, False), (32, True)])
def test_vectorized_int8_convolution(size, is_reordered, platform):
    x, side, w = (RANDOM.integers(-9, 10, shape, np.int8) for shape in [(1, 64, 4, 5)] * 2 + [(64, 64, 3, 3)])
    bias = RANDOM.integers(-9, 9, 64).astype(np.float32)
    expected = np.clip(np.rint(convolve_with_jax(x, w) / 4 + 2.0 * side + bias[:, None, None]), -128, 127)
    vector_w = vectorize_features(w, size)
    if is_reordered:
        reordered = run_custom_call("__cudnn$convReorderFilterAndBias", "(s8[64,2,3,3,32], f32[64])", vector_w, bias)
        vector_w = w.reshape(8, 4, 2, 2, 8, 4, 3, 3).transpose(3, 6, 7, 0, 2, 4, 1, 5).reshape(vector_w.shape)
        bias = bias.reshape(2, 4, 2, 4).transpose(0, 2, 1, 3).ravel()
        np.testing.assert_equal(reordered, [vector_w, bias])
    config = {"conv_result_scale": 0.25, "side_input_scale": 2, "reordered_int8_nchw_vect": is_reordered}
    actual, _ = run_custom_call(
        "__cudnn$convBiasActivationForward",
        f"(s8[1,{64 // size},4,5,{size}], u8[0])",
        *(vectorize_features(x, size), vector_w, bias, vectorize_features(side, size)),
        attributes=f"{WINDOW}, dim_labels=bf01?_oi01?->bf01?, backend_config={json.dumps(config)}",
        platform=platform,
    )
    assert (abs(expected) >= 127).any()
    np.testing.assert_array_equal(actual, vectorize_features(expected, size))


X, W = (RANDOM.normal(size=shape).astype(np.float32) for shape in [(1, 2, 4, 4), (2, 2, 3, 3)])


def call_convolution(target, config, *operands):
    attributes = f"{WINDOW}, dim_labels=bf01_oi01->bf01, backend_config={json.dumps(config)}"
    return run_custom_call(target, "(f32[1,2,4,4], u8[0])", X, W, *operands, attributes=attributes)[0]


@pytest.mark.parametrize(("mode", "activate"), [("kSigmoid", jax.nn.sigmoid), ("kTanh", jnp.tanh)])
def test_convolution_activations(mode, activate):
    actual = call_convolution("__cudnn$convBiasActivationForward", {"activation_mode": mode}, np.float32([1, 1]))
    np.testing.assert_allclose(actual, activate(convolve_with_jax(X, W) + 1), atol=1e-5)


def test_convolution_graph_takes_operands_in_order():
    graph = "7:[f32]conv();8:[f32]invscale(7);9:[f32]add(8);3:[f32]elu(9);4:[f32]max(3,7);5:[f32]min(4);"
    actual = call_convolution("__cudnn$convForwardGraph", {"serialized_graph": graph}, np.float32(4), X, np.float32(2))
    y = convolve_with_jax(X, W)
    np.testing.assert_allclose(actual, jnp.minimum(jnp.maximum(jax.nn.elu(y / 4 + X), y), 2), atol=1e-5)


def test_convolution_graph_with_missing_operand_is_rejected():
    with pytest.raises(InputError, match="the graph takes 1 operands after the filter, not 0"):
        call_convolution("__cudnn$convForwardGraph", {"serialized_graph": "1:[f32]conv();2:[f32]scale(1);"})


def test_cudnn_fusion_call_applies_its_computation():
    text = "f { p = f32[2] parameter(0) ROOT n = f32[2] negate(p) }\n" + build_hlo_entry(
        "x = f32[2] parameter(0)",
        'r = f32[2] custom-call(x), custom_call_target="__cudnn$fusion", called_computations={f}',
    )
    assert evaluate_module(text, np.float32([1, -2]))[0].tolist() == [-1, 2]


def test_symmetric_product_and_tridiagonal_reduction():
    a, c = RANDOM.normal(size=(2, 5, 5)).astype(np.float32)
    (product,) = run_custom_call("cusolver_syrk_ffi", "f32[5,5]", a, c, np.float32(2), np.float32(3))
    expected = np.tril(lax.linalg.symmetric_product(a, c, alpha=2, beta=3)) + np.triu(c, 1)
    np.testing.assert_allclose(product, expected, atol=1e-5)
    results = "(f32[5,5], f32[5], f32[4], f32[4], s32[])"
    reduced = run_custom_call("cusolver_sytrd_ffi", results, a, attributes="backend_config={lower = true}")
    for actual, expected in zip(reduced, lax.linalg.tridiagonal(a)):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_cholesky_update(platform):
    factor, vector = np.triu(RANDOM.normal(size=(4, 4)) + 4 * np.eye(4)).astype(np.float32), np.float32([0, 1, -2, 3])
    updated, _ = run_custom_call("cu_cholesky_update_ffi", "(f32[4,4], f32[4])", factor, vector, platform=platform)
    np.testing.assert_allclose(updated, lax.linalg.cholesky_update(factor, vector), atol=1e-5)


@pytest.mark.parametrize("is_float64", [False, True])
def test_cusolver_eig_packs_conjugate_pairs(is_float64):
    a, results = np.float32([[0, -2, 1], [2, 0, 0], [1, 0, 3]]), "(f32[3,3], c64[3], f32[3,3], f32[3,3], s32[])"
    config = "backend_config={left = false, right = true}"
    _, values, _, packed, _ = run_custom_call("cusolver_geev_ffi", results, a, attributes=config, is_float64=is_float64)
    first = values.imag.argmax()
    vector = packed[:, first] + 1j * packed[:, first + 1]
    np.testing.assert_allclose(values, jnp.linalg.eigvals(a), atol=1e-5)
    np.testing.assert_allclose(a @ vector, values[first] * vector, atol=1e-5)
    assert np.linalg.norm(vector) == pytest.approx(1)
