"""The attention calls that JAX lowers to for CUDA, compared with the same attention in plain JAX on XLA:CPU."""

import functools

import numpy as np
import pytest

pytest.importorskip("jax")

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as fmha

from passlens.compiler.dialects.library import attention
from tests.compiler.dialects.helpers import execute_text
from tests.programs.xla import convert_to_hlo
from tests.support import evaluate_module

BF16, FP8, SCALE = jnp.bfloat16, jnp.float8_e4m3fn, 0.3
QUERY_SHAPE, KEY_SHAPE = (2, 6, 4, 8), (2, 10, 2, 8)
QUERY_LENGTHS, KEY_LENGTHS = np.int32([4, 6]), np.int32([10, 3])
attend_with_cudnn = functools.partial(fmha.dot_product_attention, scale=SCALE)
attend_portably = functools.partial(jax.nn.dot_product_attention, scale=SCALE, implementation="xla")


@pytest.fixture(autouse=True)
def assume_h100(monkeypatch):
    """JAX asks a device for these before it lowers the call."""
    monkeypatch.setattr(fmha, "check_cudnn_version", lambda: 91300)
    monkeypatch.setattr(fmha, "check_compute_capability", lambda capability: True)


def draw_arrays(*shapes, dtype=BF16):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape).astype(dtype) for shape in shapes]


def to_float32(arrays):
    return [x.astype(np.float32) for x in arrays]


def with_gradients(function):
    """Return the function of a cotangent and the arguments that gives the result and all gradients."""

    def compute_gradients(cotangent, *arguments):
        result, pull_back = jax.vjp(function, *arguments)
        return result, *pull_back(cotangent)

    return compute_gradients


def lower_for_cuda(function, arguments):
    text = jax.jit(function, keep_unused=True).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    assert "__cudnn$fmha" in text
    return text


def assert_all_close(actual_arrays, expected_arrays, tolerance):
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * abs(expected).max(), equal_nan=False)


def assert_matches(fused, portable, arguments, declared_tolerance=0.03, **options):
    text, inputs = lower_for_cuda(fused, arguments), to_float32(arguments)
    expected = jax.tree.leaves(jax.jit(portable)(*inputs))
    assert_all_close(evaluate_module(convert_to_hlo(text), *inputs, is_float64=True, **options), expected, 1e-5)
    assert_all_close(evaluate_module(text, *inputs, **options), expected, declared_tolerance)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True},
        {"is_causal": True, "local_window_size": (2, 0)},
        {"query_seq_lengths": QUERY_LENGTHS, "key_value_seq_lengths": KEY_LENGTHS},
        {"is_causal": True, "query_seq_lengths": QUERY_LENGTHS, "key_value_seq_lengths": KEY_LENGTHS},
        {"mask": np.arange(60).reshape(1, 1, 6, 10) % 7 > 1},
    ],
    ids=lambda options: "-".join(options) or "plain",
)
def test_grouped_query_attention_and_gradients_with_masks(options, platform, monkeypatch):
    monkeypatch.setattr(attention, "_BLOCK_ELEMENTS", 320)  # blocks of 4 rows and of 2
    fused, portable = (functools.partial(attend_portably, implementation=name, **options) for name in ("cudnn", "xla"))
    arguments = draw_arrays(QUERY_SHAPE, QUERY_SHAPE, KEY_SHAPE, KEY_SHAPE)
    assert_matches(with_gradients(fused), with_gradients(portable), arguments, platform=platform)


@pytest.mark.parametrize("bias_shape", [(1, 4, 6, 10), (2, 1, 6, 10), (2, 4, 6, 10)])
def test_bias_gradient_sums_broadcast_dimensions(bias_shape):
    arguments = draw_arrays(QUERY_SHAPE, QUERY_SHAPE, KEY_SHAPE, KEY_SHAPE, bias_shape)
    assert_matches(with_gradients(attend_with_cudnn), with_gradients(attend_portably), arguments)


def test_head_major_layout():
    def attend_transposed(*arrays):
        return attend_with_cudnn(*(x.swapaxes(1, 2) for x in arrays), qkv_layout="BNTH").swapaxes(1, 2)

    arguments = draw_arrays(QUERY_SHAPE, QUERY_SHAPE, KEY_SHAPE, KEY_SHAPE)
    assert_matches(with_gradients(attend_transposed), with_gradients(attend_portably), arguments)


def test_statistics_are_log_sum_exp():
    fused, portable = (
        functools.partial(attend_portably, implementation=name, return_residual=True) for name in ("cudnn", "xla")
    )
    assert_matches(fused, portable, draw_arrays(QUERY_SHAPE, KEY_SHAPE, KEY_SHAPE))


def test_packed_sequences_attend_within_their_segment(platform):
    lengths, offsets = np.int32([[2, 3], [6, -1]]), np.int32([[0, 2, 6], [0, 6, -1]])
    segments = np.int32([[1, 1, 2, 2, 2, 0], [1] * 6])

    def attend_packed(*arrays):
        sequences = {"q_seqlen": lengths, "kv_seqlen": lengths, "q_offsets": offsets, "kv_offsets": offsets}
        return attend_with_cudnn(*arrays, mask_type=fmha.MaskType.PADDING_CAUSAL, **jax.tree.map(jnp.array, sequences))

    def attend_masked(*arrays):
        mask = segments[:, None, :, None] == segments[:, None, None, :]
        return attend_portably(*arrays, mask=mask, is_causal=True) * (segments > 0)[..., None, None]

    arguments = draw_arrays(QUERY_SHAPE, QUERY_SHAPE, (2, 6, 2, 8), (2, 6, 2, 8))
    assert_matches(with_gradients(attend_packed), with_gradients(attend_masked), arguments, platform=platform)


def test_paged_attention_reads_page_tables(platform):
    tables = np.int32([[2, 0, 3, 1], [1, 3, 0, 2]]).reshape(2, 2, 1, 2, 1)

    def attend_paged(*arrays):
        return fmha.paged_attention(*arrays, QUERY_LENGTHS, KEY_LENGTHS, *tables, scale=SCALE)

    def attend_gathered(query, *pages):
        key, value = (x[table.ravel()].reshape(KEY_SHAPE) for x, table in zip(pages, tables))
        return attend_portably(query, key, value, query_seq_lengths=QUERY_LENGTHS, key_value_seq_lengths=KEY_LENGTHS)

    arguments = draw_arrays(QUERY_SHAPE, (4, 5, 2, 8), (4, 5, 2, 8))
    assert_matches(attend_paged, attend_gathered, arguments, platform=platform)


def test_score_function_and_its_gradient():
    def cap_scores(scores, limit):
        return jnp.tanh(scores / limit) * limit

    def attend_capped(query, key, value):
        scores = cap_scores(jnp.einsum("btnh,bsnh->bnts", query, key) * SCALE, 1.5)
        return jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(scores), value)

    fused = functools.partial(attend_with_cudnn, score_mod=cap_scores, score_mod_args=(jnp.float32(1.5),))
    assert_matches(with_gradients(fused), with_gradients(attend_capped), draw_arrays(*[QUERY_SHAPE] * 4))


def test_fp8_attention_applies_scales_and_reports_maxima():
    scales = {"q": 2, "k": 4, "v": 0.5, "s": 64, "o": 8, "dO": 4, "dP": 32, "dQ": 16, "dK": 8, "dV": 2}
    parameters = {
        f"{prefix}_{name}": jnp.full((1, 1, 1, 1), factor, jnp.float32)
        for name, scale in scales.items()
        for prefix, factor in (("scale", scale), ("descale", 1 / scale), ("amax", 0))
    }
    parameters = {key: parameters[key] for key in fmha.fp8_params_keys}

    def attend_fp8(cotangent, *arrays):
        def attend_scaled(parameters, *arrays):
            return attend_with_cudnn(*arrays, fp8_params=parameters, use_fp8=True, mask_type=fmha.MaskType.CAUSAL)

        (output, amax_s, amax_o), pull_back = jax.vjp(attend_scaled, parameters, *arrays)
        maxima, *gradients = pull_back((cotangent, amax_s, amax_o))
        return output, *gradients, amax_o, *(maxima[f"amax_d{name}"] for name in "QKV")

    def attend_dequantized(*arrays):
        inputs = (x / scales[name] for x, name in zip(arrays, ("dO", "q", "k", "v")))
        results = with_gradients(functools.partial(attend_portably, is_causal=True))(*inputs)
        scaled = (x * scales[name] for x, name in zip(results, ("o", "dQ", "dK", "dV")))
        return *scaled, *(abs(x).max(keepdims=True) for x in results)

    assert_matches(attend_fp8, attend_dequantized, draw_arrays(*[(1, 128, 1, 128)] * 4, dtype=FP8), 0.15)


def test_dropout_is_not_evaluated():
    text = lower_for_cuda(functools.partial(attend_with_cudnn, dropout_rate=0.1), draw_arrays(*[QUERY_SHAPE] * 3))
    assert "__cudnn$fmhaSoftmaxDropout" in execute_text(text).missing.reason
