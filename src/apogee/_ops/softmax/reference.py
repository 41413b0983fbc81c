"""softmax(scale * x) over the last dimension, with keys hidden by a mask, by causality, or by both."""

from __future__ import annotations

import torch
from torch import Tensor

from apogee._runtime.tensors import compute_dtype


def future_keys(x: Tensor) -> Tensor:
    """True where a key comes after its query. The last query is level with the last key."""
    queries, keys = x.shape[-2:]
    return torch.arange(keys, device=x.device) > torch.arange(keys - queries, keys, device=x.device)[:, None]


def forward(x: Tensor, mask: Tensor | None, scale: float | Tensor, causal: bool) -> tuple[Tensor]:
    scores = x.contiguous().to(compute_dtype([x.dtype])) * scale
    hidden = None if mask is None else mask.bool()
    if causal:
        hidden = future_keys(x) if hidden is None else hidden | future_keys(x)
    if hidden is None:
        return (scores.softmax(-1).to(x.dtype),)
    # A wholly hidden row gets finite scores, which keeps NaN out of its derivatives.
    filler = torch.full((), -float("inf"), dtype=scores.dtype, device=x.device)
    filler = torch.where(hidden.all(-1, keepdim=True), torch.zeros_like(filler), filler)
    return (torch.where(hidden, filler, scores).softmax(-1).masked_fill(hidden, 0).to(x.dtype),)


def backward(grad: Tensor, probabilities: Tensor, scale: float, causal: bool) -> tuple[Tensor]:
    real = compute_dtype([grad.dtype, probabilities.dtype])
    dy, p = grad.contiguous().to(real), probabilities.contiguous().to(real)
    if causal:
        hidden = future_keys(p)
        dy, p = dy.masked_fill(hidden, 0), p.masked_fill(hidden, 0)
    slopes = p * (dy - (dy * p).sum(-1, keepdim=True)) * scale
    return ((slopes.masked_fill(hidden, 0) if causal else slopes).to(grad.dtype),)
