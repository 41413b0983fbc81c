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
    """dropout(softmax(scores + term)), in float32 at least. A query that sees no key gets zeros."""
    wide = scores.to(compute_dtype([scores.dtype]))
    if term is None:
        return functional.dropout(wide.softmax(-1).to(scores.dtype), dropout)
    term, is_blind = _without_blind_rows(term)
    return functional.dropout((wide + term).softmax(-1).to(scores.dtype).masked_fill(is_blind, 0), dropout)


def _without_blind_rows(term: Tensor) -> tuple[Tensor, Tensor]:
    is_blind = (term == -math.inf).all(-1, keepdim=True)
    return term.masked_fill(is_blind, 0), is_blind


def attend(query: Tensor, key: Tensor, value: Tensor, term: Tensor | None, scale: float, dropout: float) -> Tensor:
    """probabilities(scale * query @ key^T, term) @ value, for tensors [batch, head, position, feature]."""
    if TORCH >= (2, 5):
        return functional.scaled_dot_product_attention(query, key, value, term, dropout, scale=scale)
    term, is_blind = (None, None) if term is None else _without_blind_rows(term)
    if TORCH >= (2, 1):
        output = functional.scaled_dot_product_attention(query, key, value, term, dropout, scale=scale)
    else:
        wide = query.dtype if query.is_cuda else compute_dtype([query.dtype])  # CPUs lack 16-bit products here
        scores = (query.to(wide) * scale) @ key.to(wide).transpose(-1, -2)
        weights = probabilities(scores if term is None else scores + term, None, dropout)
        output = (weights @ value.to(wide)).to(query.dtype)
    return output if is_blind is None else output.masked_fill(is_blind, 0)
