"""Apex's autograd Functions of the block, each with its own order of arguments."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from apex._composed import Composed
from apex.contrib._attention import dropout_rate, probabilities
from apex.contrib.multihead_attn._block import Options, Projection, add_residual, attention, normalize, under_mask


class SelfAttnFunc(Composed):
    @staticmethod
    def forward(
        ctx: Any, use_time_mask: bool, is_training: bool, heads: int, scale: float | None, inputs: Tensor,
        input_weights: Tensor, output_weights: Tensor, input_biases: Tensor | None, output_biases: Tensor | None,
        mask: Tensor | None, is_additive_mask: bool, dropout_prob: float,
    ) -> Tensor:  # fmt: skip
        options = Options(use_time_mask, is_training, heads, mask, dropout_prob, is_additive_mask, scale)
        projections = [Projection(input_weights, input_biases, 3)]
        return attention(inputs, None, projections, Projection(output_weights, output_biases), options)


class FastSelfAttnFunc(Composed):
    @staticmethod
    def forward(ctx: Any, use_time_mask: bool, is_training: bool, heads: int, *others: Any) -> Tensor:
        """As `SelfAttnFunc`, without the scale."""
        return SelfAttnFunc.forward(ctx, use_time_mask, is_training, heads, None, *others)


class FastSelfAttnNormAddFunc(Composed):
    @staticmethod
    def forward(
        ctx: Any, use_time_mask: bool, is_training: bool, heads: int, inputs: Tensor, gamma: Tensor, beta: Tensor,
        input_weights: Tensor, output_weights: Tensor, mask: Tensor | None, dropout_prob: float,
    ) -> Tensor:  # fmt: skip
        options = Options(use_time_mask, is_training, heads, mask, dropout_prob)
        projections = [Projection(input_weights, None, 3)]
        result = attention(normalize(inputs, gamma, beta), None, projections, Projection(output_weights), options)
        return add_residual(inputs, result, options)


class EncdecAttnFunc(Composed):
    @staticmethod
    def forward(
        ctx: Any, use_time_mask: bool, is_training: bool, heads: int, scale: float | None, inputs_q: Tensor,
        inputs_kv: Tensor, weights_q: Tensor, weights_kv: Tensor, output_weights: Tensor, biases_q: Tensor | None,
        biases_kv: Tensor | None, output_biases: Tensor | None, mask: Tensor | None, dropout_prob: float,
    ) -> Tensor:  # fmt: skip
        options = Options(use_time_mask, is_training, heads, mask, dropout_prob, False, scale)
        projections = [Projection(weights_q, biases_q), Projection(weights_kv, biases_kv, 2, True)]
        return attention(inputs_q, inputs_kv, projections, Projection(output_weights, output_biases), options)


class FastEncdecAttnFunc(Composed):
    @staticmethod
    def forward(
        ctx: Any, use_time_mask: bool, is_training: bool, heads: int, inputs_q: Tensor, inputs_kv: Tensor,
        weights_q: Tensor, weights_kv: Tensor, output_weights: Tensor, mask: Tensor | None, dropout_prob: float,
    ) -> Tensor:  # fmt: skip
        tensors = (inputs_q, inputs_kv, weights_q, weights_kv, output_weights, None, None, None)
        return EncdecAttnFunc.forward(ctx, use_time_mask, is_training, heads, None, *tensors, mask, dropout_prob)


class FastEncdecAttnNormAddFunc(Composed):
    @staticmethod
    def forward(
        ctx: Any, use_time_mask: bool, is_training: bool, heads: int, inputs_q: Tensor, inputs_kv: Tensor,
        gamma: Tensor, beta: Tensor, weights_q: Tensor, weights_kv: Tensor, output_weights: Tensor,
        mask: Tensor | None, dropout_prob: float,
    ) -> Tensor:  # fmt: skip
        tensors = (normalize(inputs_q, gamma, beta), inputs_kv, weights_q, weights_kv, output_weights)
        result = FastEncdecAttnFunc.forward(ctx, use_time_mask, is_training, heads, *tensors, mask, dropout_prob)
        return add_residual(inputs_q, result, Options(use_time_mask, is_training, heads, mask, dropout_prob))


class MaskSoftmaxDropout(Composed):
    @staticmethod
    def forward(
        ctx: Any, is_training: bool, heads: int, inputs: Tensor, pad_mask: Tensor | None, mask_additive: bool,
        dropout_prob: float,
    ) -> Tensor:  # fmt: skip
        """dropout(softmax(masked scores)), for scores [batch * head, query, key] and a mask [batch, key]."""
        if inputs.dim() != 3 or len(inputs) % heads:
            raise RuntimeError(f"The scores must be [batch * {heads} heads, query, key], not {tuple(inputs.shape)}.")
        scores = inputs.unflatten(0, (len(inputs) // heads, heads))
        options = Options(False, is_training, heads, pad_mask, dropout_prob, mask_additive)
        dropout, sizes = dropout_rate(dropout_prob, is_training), (len(scores), inputs.shape[1], inputs.shape[2])
        return under_mask(lambda term: probabilities(scores, term, dropout), options, *sizes, inputs.dtype).flatten(
            0, 1
        )
