"""Apex's extension for the causal softmax of [matrices, length, length]."""

from __future__ import annotations

from torch import Tensor

from apex.transformer.functional import _softmax


def forward(input: Tensor, scale_factor: float | Tensor) -> Tensor:
    return _softmax.forward(input, None, scale_factor, causal=True)


def backward(output_grads: Tensor, softmax_results: Tensor, scale_factor: float | Tensor) -> Tensor:
    return _softmax.backward(output_grads, softmax_results, scale_factor, causal=True)
