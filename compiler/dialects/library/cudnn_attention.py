"""The `__cudnn$fmha*` custom calls. Those with dropout have no rule: their result depends on cuDNN's random stream."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from passlens.compiler.dialects.hlo.dot import DotDimensions
from passlens.compiler.ir import DType, Op, Region
from passlens.compiler.ops import Array, Dialect, EvalContext, Value
from passlens.compiler.ops.custom_calls import append_scratch, get_result_types
from passlens.compiler.ops.numerics import round_to_type

from .attention import Attention
from .cublaslt_scaled import saturate_to_type

dialect = Dialect()

_MASK_TYPES = ("NO_MASK", "PADDING", "CAUSAL", "PADDING_CAUSAL", "ALIBI")
"""XLA passes no slopes to cuDNN for ALIBI, so that type masks nothing."""


def _parse_config(op: Op) -> dict[str, Any]:
    """Return the attention settings in the JSON `backend_config` of `op`, which may be quoted."""
    text = dict(op.extra)["backend_config"]
    if text.startswith('"'):
        text = json.loads(text.replace("\\22", '\\"'))
    config: dict[str, Any] = {"mask_type": "NO_MASK", **json.loads(text)["cudnn_fmha_backend_config"]}
    if float(config.get("dropout_rate", 0)) or config["mask_type"] not in _MASK_TYPES:
        raise ValueError("unsupported dropout_rate or mask_type")
    return config


def _transpose_operand(x: Array, config: dict[str, Any], product: str, side: str, contracts_features: bool) -> Array:
    """Return `x`, which is the `side` operand of `product`, with the dimensions (batch, head, position, feature)."""
    numbers = config[f"{product}_dot_dimension_numbers"]
    attrs = {
        f"{side}_{role}": tuple(map(int, numbers[f"{side}_{role}_dimensions"])) for role in ("batch", "contracting")
    }
    batch, free, contracting = DotDimensions.from_attrs(attrs, side, x.ndim)
    return x.transpose(batch + (free + contracting if contracts_features else contracting + free))


def _transpose_forward_operands(config: dict[str, Any], query: Array, key: Array, value: Array) -> list[Array]:
    return [
        _transpose_operand(query, config, "bmm1", "lhs", True),
        _transpose_operand(key, config, "bmm1", "rhs", True),
        _transpose_operand(value, config, "bmm2", "rhs", False),
    ]


def _transpose_backward_operands(config: dict[str, Any], *operands: Array) -> list[Array]:
    """`operands` are the query, key, value, output and output gradient."""
    products = "bmm1_grad_gemm1", "bmm1_grad_gemm2", "bmm2_grad_gemm2", "bmm2_grad_gemm1", "bmm2_grad_gemm1"
    return [_transpose_operand(x, config, p, "rhs", p == "bmm2_grad_gemm2") for x, p in zip(operands, products)]


class _Segments(NamedTuple):
    """Sequences that are packed end to end. Unpacked, each is a batch entry with the packed batch's position count."""

    xp: Any
    tokens: Array
    """For each sequence and position, its index among the packed tokens."""
    is_valid: Array
    batch_size: int

    @classmethod
    def from_offsets(cls, xp: Any, x: Array, offsets: Array, lengths: Array) -> "_Segments":
        """Return the sequences of `x` that start at `offsets`, which count elements, and have `lengths`."""
        batch_size, head_count, position_count, feature_count = x.shape
        positions = xp.arange(position_count)
        tokens = offsets.reshape(-1, 1)[: lengths.size] // (head_count * feature_count) + positions
        is_valid = (positions < lengths.reshape(-1, 1)) & (tokens >= 0) & (tokens < batch_size * position_count)
        return cls(xp, xp.where(is_valid, tokens, 0), is_valid, batch_size)

    def unpack_sequences(self, x: Array) -> Array:
        return x.swapaxes(1, 2).reshape(-1, x.shape[1], x.shape[3])[self.tokens].swapaxes(1, 2)

    def pack_sequences(self, x: Array) -> Array:
        x = x.swapaxes(1, 2)
        packed = self.xp.zeros((self.batch_size * x.shape[1], *x.shape[2:]), x.dtype)
        packed[self.tokens[self.is_valid]] = x[self.is_valid]
        return packed.reshape(self.batch_size, *x.shape[1:]).swapaxes(1, 2)


def _gather_pages(xp: Any, pages: Array, table: Array) -> Array:
    """Return the keys or values of each batch entry, given `pages` and a `table` of shape (batch, 1, page, 1)."""
    gathered = pages[xp.clip(table[:, 0, :, 0], 0, len(pages) - 1)].swapaxes(1, 2)
    return gathered.reshape(*gathered.shape[:2], -1, pages.shape[3])


def _create_rounder(ctx: EvalContext, dtype: DType, scale: Array = 1, descale: Array = 1) -> Callable[[Array], Array]:
    """Return the function that rounds an intermediate to `dtype`, multiplied by `scale` and then by `descale`."""
    return lambda x: round_to_type(ctx.device, saturate_to_type(ctx, x * scale, dtype), dtype, ctx.is_float64) * descale


def _create_attention(ctx: EvalContext, config: dict[str, Any], query: Array, key: Array, value: Array) -> Attention:
    return Attention(
        ctx.xp,
        query,
        key,
        value,
        float(config.get("fmha_scale", 0)),
        _create_rounder(ctx, ctx.get_operand(0).dtype),
        is_causal="CAUSAL" in config["mask_type"],
        window_length=int(config.get("sliding_window_length", 0)),
    )


def _apply_sequence_operands(
    attention: Attention, config: dict[str, Any], operands: Iterator[Array]
) -> tuple[Attention, tuple[_Segments, _Segments] | None]:
    """Consume the lengths, offsets and page tables that `config` calls for from `operands`.

    Returns the equivalent attention on padded sequences and, if they were packed, the query's and the key's segments.
    """
    xp, segments = attention.xp, None
    is_packed, is_paged = int(config.get("max_seg_per_batch", 1)) > 1, config.get("is_paged_attention", False)
    query, key, value = attention.query, attention.key, attention.value
    if not ("PADDING" in config["mask_type"] or is_packed or is_paged):
        return attention, None
    query_lengths, key_lengths = islice(operands, 2)
    if is_packed:
        query_offsets, key_offsets = islice(operands, 2)
        segments = (
            _Segments.from_offsets(xp, query, query_offsets, query_lengths),
            _Segments.from_offsets(xp, key, key_offsets, key_lengths),
        )
        query, key, value = (
            segments[0].unpack_sequences(query),
            segments[1].unpack_sequences(key),
            segments[1].unpack_sequences(value),
        )
    if is_paged:
        key_table, value_table = islice(operands, 2)
        key, value = _gather_pages(xp, key, key_table), _gather_pages(xp, value, value_table)
    lengths = {"query_lengths": query_lengths, "key_lengths": key_lengths}
    return replace(attention, query=query, key=key, value=value, **lengths), segments


def _bind_computation(ctx: EvalContext, call: Op, arguments: Sequence[Array]) -> Callable[..., Array] | None:
    """Return the computation of `call`, if it has one, with its last parameters bound to `arguments`."""
    regions: Sequence[Region] = call.regions or [ctx.evaluator.module.functions[name].body for name in call.callees]
    if not regions:
        if arguments:
            raise ValueError(f"{len(arguments)} operands are left over")
        return None
    return lambda *leading: ctx.evaluator.run_region(regions[0], [*leading, *arguments], ctx)


@dialect.custom_calls.register_handler("__cudnn$fmhaSoftmax", "__cudnn$fmhaScaleBiasSoftmax")
def evaluate_attention(ctx: EvalContext, query: Array, key: Array, value: Array, *optional: Array) -> Value:
    """Return the output and, for training, the softmax statistics. `optional` starts with the bias, if any."""
    config, operands = _parse_config(ctx.op), iter(optional)
    attention = _create_attention(ctx, config, *_transpose_forward_operands(config, query, key, value))
    (bias,) = islice(operands, 1) if "Bias" in ctx.attrs["target"] else [None]
    attention, segments = _apply_sequence_operands(attention, config, operands)
    modify_scores = _bind_computation(ctx, ctx.op, [*operands])
    output, log_sum_exp, _ = replace(attention, bias=bias, modify_scores=modify_scores).compute_forward()
    results = segments[0].pack_sequences(output) if segments else output, log_sum_exp
    return append_scratch(ctx, *results[: len(get_result_types(ctx.op)) - 1])


@dialect.custom_calls.register_handler("__cudnn$fmhaSoftmaxBackward", "__cudnn$fmhaScaleBiasSoftmaxBackward")
def evaluate_attention_backward(
    ctx: EvalContext,
    query: Array,
    key: Array,
    value: Array,
    log_sum_exp: Array,
    output_gradient: Array,
    *optional: Array,
) -> Value:
    """Return the gradients of the query, key, value and, if declared, bias. `optional` starts with bias and output."""
    config, operands = _parse_config(ctx.op), iter(optional)
    bias, output = islice(operands, 2) if "Bias" in ctx.attrs["target"] else [None, *islice(operands, 1)]
    *inputs, output, output_gradient = _transpose_backward_operands(config, query, key, value, output, output_gradient)
    attention, segments = _apply_sequence_operands(_create_attention(ctx, config, *inputs), config, operands)
    if segments:
        output, output_gradient = segments[0].unpack_sequences(output), segments[0].unpack_sequences(output_gradient)
    arguments, modify_scores = [*operands], None
    if pull_back_scores := _bind_computation(ctx, ctx.op, arguments):
        # As in XLA, the forward function is that of the call that produced the statistics.
        (forward_call,) = (op for op in ctx.evaluator.module.iter_ops() if op.name == ctx.get_operand(3).operands[0])
        modify_scores = _bind_computation(ctx, forward_call, arguments)
    gradients = replace(attention, bias=bias, modify_scores=modify_scores).compute_gradients(
        output, output_gradient, log_sum_exp, attention.round_probabilities, pull_back_scores
    )
    results = [*gradients[:4]]
    if segments:
        results[:3] = (
            segments[0].pack_sequences(gradients.query),
            *map(segments[1].pack_sequences, (gradients.key, gradients.value)),
        )
    return append_scratch(ctx, *results[: len(get_result_types(ctx.op)) - 1])


@dialect.custom_calls.register_handler("__cudnn$fmhaSoftmaxF8")
def evaluate_fp8_attention(ctx: EvalContext, query: Array, key: Array, value: Array, *scales: Array) -> Value:
    """Return the scaled output, the largest probability and output magnitude and, for training, the statistics."""
    config, dtype = _parse_config(ctx.op), ctx.get_operand(0).dtype
    descale_q, descale_k, descale_v, descale_s, scale_s, scale_o = scales
    inputs = _transpose_forward_operands(config, query * descale_q, key * descale_k, value * descale_v)
    rounder = _create_rounder(ctx, dtype, scale_s, descale_s)
    attention = replace(_create_attention(ctx, config, *inputs), round_probabilities=rounder)
    output, log_sum_exp, max_probability = attention.compute_forward()
    maxima = (x.reshape(1, 1, 1, 1) for x in (max_probability, abs(output).max()))
    results = saturate_to_type(ctx, output * scale_o, dtype), *maxima, log_sum_exp
    return append_scratch(ctx, *results[: len(get_result_types(ctx.op)) - 1])


@dialect.custom_calls.register_handler("__cudnn$fmhaSoftmaxBackwardF8")
def evaluate_fp8_attention_backward(ctx: EvalContext, *operands: Array) -> Value:
    """Return the scaled gradients of the query, key and value, their largest magnitudes, and that of the scores'."""
    config, dtype = _parse_config(ctx.op), ctx.get_operand(0).dtype
    tensors, log_sum_exp, descales = operands[:5], operands[5], operands[6:11]
    descale_s, descale_dp, scale_s, *gradient_scales, scale_dp = operands[11:]
    dequantized = (x * descale for x, descale in zip(tensors, descales))
    *inputs, output, output_gradient = _transpose_backward_operands(config, *dequantized)
    rounder = _create_rounder(ctx, dtype, scale_s, descale_s)
    gradients = replace(_create_attention(ctx, config, *inputs), round_probabilities=rounder).compute_gradients(
        output, output_gradient, log_sum_exp, _create_rounder(ctx, dtype, scale_dp, descale_dp)
    )
    scaled = (saturate_to_type(ctx, x * scale, dtype) for x, scale in zip(gradients[:3], gradient_scales, strict=True))
    maxima = *(abs(x).max() for x in gradients[:3]), gradients.max_score_gradient
    return append_scratch(ctx, *scaled, *(x.reshape(1, 1, 1, 1) for x in maxima))


@dialect.custom_calls.register_handler("__cudnn$fusion")
def evaluate_cudnn_fusion(ctx: EvalContext, *operands: Value) -> Value:
    """Apply the called computation, as does the fusion that XLA converts this call to."""
    function = _bind_computation(ctx, ctx.op, operands)
    if function is None:
        raise ValueError("the call has no computation")
    return function()
