"""Apex's extension for the masked softmax of [batch, heads, queries, keys]."""

from __future__ import annotations

from torch import Tensor

from apex.transformer.functional import _softmax

get_batch_per_block = _softmax.get_batch_per_block


def forward(input: Tensor, mask: Tensor, scale_factor: float | Tensor) -> Tensor:
    return _softmax.forward(input, mask, scale_factor, causal=False)


def backward(output_grads: Tensor, softmax_results: Tensor, scale_factor: float | Tensor) -> Tensor:
    return _softmax.backward(output_grads, softmax_results, scale_factor, causal=False)
