"""Scaled dot-product attention and its gradients, computed in blocks of query rows as a fused kernel does."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from passlens.compiler.ops import Array

_BLOCK_ELEMENTS = 1 << 22
"""How many scores are in memory at a time."""


class ForwardResults(NamedTuple):
    output: Array
    log_sum_exp: Array
    """Of each row of scores; 0 for a row that attends to no key."""
    max_probability: Array


class Gradients(NamedTuple):
    query: Array
    key: Array
    value: Array
    bias: Array | None
    max_score_gradient: Array


@dataclass(frozen=True)
class Attention:
    """softmax(scale * query @ key.T + bias) @ value. Arrays have the dimensions (batch, head, position, feature).

    Consecutive query heads share a key and value head. `bias` is (batch, head, query, key), where any size may be 1.
    """

    xp: Any
    query: Array
    key: Array
    value: Array
    scale: float
    round_probabilities: Callable[[Array], Array]
    """Rounds them to the element type in which the kernel multiplies them."""
    bias: Array | None = None
    is_causal: bool = False
    window_length: int = 0
    """If positive, query i attends to no key at or before i - window_length."""
    query_lengths: Array | None = None
    key_lengths: Array | None = None
    """For each batch index, the count of positions that are not padding."""
    modify_scores: Callable[[Array], Array] | None = None
    """Applied to all the scores at once, after the bias."""

    def _split_rows(self) -> Iterator[slice]:
        batch_size, head_count, row_count, _ = self.query.shape
        row_size = batch_size * head_count * self.key.shape[2]
        step = row_count if self.modify_scores else max(_BLOCK_ELEMENTS // row_size, 1)
        return (slice(start, min(start + step, row_count)) for start in range(0, row_count, step))

    def _expand_heads(self, x: Array) -> Array:
        """Return the key or value `x` with a head for each query head."""
        return self.xp.repeat(self._zero_padding(x, self.key_lengths), self.query.shape[1] // x.shape[1], 1)

    def _zero_padding(self, x: Array, lengths: Array | None) -> Array:
        """The kernel does not read padding, so a NaN there must not propagate."""
        if lengths is None:
            return x
        return self.xp.where(self.xp.arange(x.shape[2])[:, None] < lengths.reshape(-1, 1, 1, 1), x, 0)

    def _compute_mask(self, rows: slice) -> Array:
        """Return whether each query of `rows` attends to each key."""
        row, column = self.xp.arange(rows.start, rows.stop)[:, None], self.xp.arange(self.key.shape[2])
        mask = column <= row if self.is_causal else self.xp.ones((1, 1), bool)
        if self.window_length > 0:
            mask = mask & (column > row - self.window_length)
        for positions, lengths in ((row, self.query_lengths), (column, self.key_lengths)):
            if lengths is not None:
                mask = mask & (positions < lengths.reshape(-1, 1, 1, 1))
        return mask

    def _get_bias_rows(self, bias: Array, rows: slice) -> Array:
        return bias if bias.shape[2] == 1 else bias[:, :, rows]

    def _compute_logits(self, key: Array, rows: slice) -> Array:
        logits = self.query[:, :, rows] @ key.swapaxes(2, 3) * self.scale
        return logits if self.bias is None else logits + self._get_bias_rows(self.bias, rows)

    def _compute_scores(self, logits: Array, rows: slice) -> Array:
        scores = self.modify_scores(logits) if self.modify_scores else logits
        return self.xp.where(self._compute_mask(rows), scores, -np.inf)

    def compute_forward(self) -> ForwardResults:
        """Return the output, which is 0 in a row that attends to no key, and the softmax statistics."""
        xp, key, value = self.xp, self._expand_heads(self.key), self._expand_heads(self.value)
        outputs, statistics, maxima = [], [], []
        for rows in self._split_rows():
            scores = self._compute_scores(self._compute_logits(key, rows), rows)
            row_max = scores.max(3, keepdims=True)
            is_empty = row_max == -np.inf
            row_max = xp.where(is_empty, 0, row_max)
            weights = xp.exp(scores - row_max)
            row_sum = xp.where(is_empty, 1, weights.sum(3, keepdims=True))
            outputs.append(self.round_probabilities(weights) @ value / row_sum)
            statistics.append((row_max + xp.log(row_sum))[..., 0])
            maxima.append((1 / row_sum).max())
        return ForwardResults(xp.concatenate(outputs, 2), xp.concatenate(statistics, 2), xp.stack(maxima).max())

    def compute_gradients(
        self,
        output: Array,
        output_gradient: Array,
        log_sum_exp: Array,
        round_score_gradient: Callable[[Array], Array],
        pull_back_scores: Callable[[Array, Array], Array] | None = None,
    ) -> Gradients:
        """Return the gradients, using the forward pass's `output` and `log_sum_exp` as given.

        `pull_back_scores` takes the gradient of the result of `modify_scores` and that function's argument.
        """
        xp, key, value = self.xp, self._expand_heads(self.key), self._expand_heads(self.value)
        query, output, output_gradient = (
            self._zero_padding(x, self.query_lengths) for x in (self.query, output, output_gradient)
        )
        row_dot = (output * output_gradient).sum(3, keepdims=True)
        query_gradients, maxima = [], []
        key_gradient, value_gradient = xp.zeros_like(key), xp.zeros_like(value)
        bias_gradient = None if self.bias is None else xp.zeros(self.bias.shape, key.dtype)
        for rows in self._split_rows():
            logits, cotangent = self._compute_logits(key, rows), output_gradient[:, :, rows]
            probabilities = xp.exp(self._compute_scores(logits, rows) - log_sum_exp[:, :, rows, None])
            probabilities = xp.where(self._compute_mask(rows), probabilities, 0)
            value_gradient += self.round_probabilities(probabilities).swapaxes(2, 3) @ cotangent
            gradient = probabilities * (cotangent @ value.swapaxes(2, 3) - row_dot[:, :, rows])
            if pull_back_scores:
                gradient = pull_back_scores(gradient, logits)
            if bias_gradient is not None:
                shared_axes = tuple(axis for axis, size in enumerate(bias_gradient.shape) if size == 1)
                self._get_bias_rows(bias_gradient, rows)[...] += gradient.sum(shared_axes, keepdims=True)
            maxima.append(abs(gradient * self.scale).max())
            gradient = round_score_gradient(gradient * self.scale)
            query_gradients.append(gradient @ key)
            key_gradient += gradient.swapaxes(2, 3) @ query[:, :, rows]
        key_gradient, value_gradient = (
            x.reshape(len(x), self.key.shape[1], -1, *x.shape[2:]).sum(2) for x in (key_gradient, value_gradient)
        )
        query_gradient = xp.concatenate(query_gradients, 2)
        return Gradients(query_gradient, key_gradient, value_gradient, bias_gradient, xp.stack(maxima).max())
