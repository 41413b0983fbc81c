"""Attention for the modules of apex.contrib, on torch's fused kernels where it has them."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from apogee._runtime.tensors import compute_dtype
from apogee._runtime.versions import TORCH


def hiding(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    """The term for the scores that hides the keys where `hidden` is not zero."""
    return torch.zeros(hidden.shape, dtype=dtype, device=hidden.device).masked_fill_(hidden.bool(), -math.inf)


def dropout_rate(rate: float, is_training: bool) -> float:
    if not 0 <= rate <= 1:
        raise ValueError(f"The dropout probability must be between 0 and 1, not {rate}.")
    return rate if is_training else 0.0


def probabilities(scores: Tensor, term: Tensor | None, dropout: float) -> Tensor:
    """dropout(softmax(scores + term)), in float32 at least."""
    wide = scores.to(compute_dtype([scores.dtype]))
    return functional.dropout((wide if term is None else wide + term).softmax(-1).to(scores.dtype), dropout)


def attend(query: Tensor, key: Tensor, value: Tensor, term: Tensor | None, scale: float, dropout: float) -> Tensor:
    """probabilities(scale * query @ key^T, term) @ value, for tensors [batch, head, position, feature]."""
    # On a CPU torch has no fused kernel for a term's gradient, and its unfused path is slower than the one below.
    suits_cpu = TORCH >= (2, 2) and (term is None or not term.requires_grad)  # 2.1 lacks float16 there
    if suits_cpu or (TORCH >= (2, 1) and query.is_cuda):
        return functional.scaled_dot_product_attention(query, key, value, term, dropout, scale=scale)
    wide = query.dtype if query.is_cuda else compute_dtype([query.dtype])
    scores = (query.to(wide) * scale) @ key.to(wide).transpose(-1, -2)
    return (probabilities(scores, term, dropout) @ value.to(wide)).to(query.dtype)
