"""Apex's extension for the softmax of [batch, heads, queries, keys]."""

from __future__ import annotations

from torch import Tensor

from apogee.ops import softmax as _ops


def forward(input: Tensor, scale_factor: float | Tensor) -> Tensor:
    return _ops.forward(input, None, scale_factor, causal=False)


def backward(output_grads: Tensor, softmax_results: Tensor, scale_factor: float | Tensor) -> Tensor:
    return _ops.backward(output_grads, softmax_results, scale_factor, causal=False)
