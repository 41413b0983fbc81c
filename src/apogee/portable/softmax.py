"""softmax(scale * x) over the last dimension, with keys hidden by a mask or by causality."""

from __future__ import annotations

import torch
from torch import Tensor


def future_keys(x: Tensor) -> Tensor:
    """True where a key comes after its query. The last query is level with the last key."""
    queries, keys = x.shape[-2:]
    return torch.arange(keys, device=x.device) > torch.arange(keys - queries, keys, device=x.device)[:, None]


def _widen(x: Tensor) -> Tensor:
    return x if x.dtype is torch.float64 else x.float()


def _like(values: Tensor, x: Tensor) -> Tensor:
    # On some versions torch.compile drops the gradient of a Function that ends in a cast which changes nothing.
    return values if values.dtype is x.dtype else values.to(x.dtype)


def forward(x: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    scores = _widen(x.contiguous()) * scale
    if causal:
        mask = future_keys(x)
    if mask is None:
        return _like(scores.softmax(-1), x)
    hidden = mask.bool()
    # A wholly hidden row gets finite scores, which keeps NaN out of its derivatives.
    filler = torch.full((), -float("inf"), dtype=scores.dtype, device=x.device)
    filler = torch.where(hidden.all(-1, keepdim=True), torch.zeros_like(filler), filler)
    return _like(torch.where(hidden, filler, scores).softmax(-1).masked_fill(hidden, 0), x)


def backward(dy: Tensor, p: Tensor, scale: float, causal: bool) -> Tensor:
    grad, p = _widen(dy.contiguous()), _widen(p.contiguous())
    if causal:
        hidden = future_keys(p)
        grad, p = grad.masked_fill(hidden, 0), p.masked_fill(hidden, 0)
    dx = p * (grad - (grad * p).sum(-1, keepdim=True)) * scale
    return _like(dx.masked_fill(hidden, 0) if causal else dx, dy)
