"""Sigmoid focal loss, summed. Both functions are differentiable.

With u the logit, negated for the target's class, a term is
    weight * sigmoid(u)^gamma * (softplus(u) - u * smoothing / 2).
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from apogee._runtime.tensors import compute_dtype

IGNORED = -2  # the target of a row that counts for nothing; -1 makes every class a negative


def _parts(
    logits: Tensor, targets: Tensor, classes: int, alpha: float, gamma: float, smoothing: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """u, whether its sign was changed, and each term's two factors: its whole weight and its cross entropy."""
    columns, targets = torch.arange(logits.shape[-1], device=logits.device), targets.unsqueeze(-1)
    positive, unused = columns == targets, (columns >= classes) | (targets == IGNORED)
    x = logits.to(compute_dtype([logits.dtype])).masked_fill(unused, 0)
    u = torch.where(positive, -x, x)
    weights = torch.full_like(x, 1 - alpha).masked_fill(positive, alpha)
    weights = weights.masked_fill((targets < IGNORED) | (targets >= classes), float("nan")).masked_fill(unused, 0)
    return u, positive, weights * (gamma * logsigmoid(u)).exp_(), -logsigmoid(-u) - smoothing / 2 * u


def forward(logits: Tensor, targets: Tensor, classes: int, alpha: float, gamma: float, smoothing: float) -> Tensor:
    _, _, weights, entropies = _parts(logits, targets, classes, alpha, gamma, smoothing)
    return (weights * entropies).sum(dtype=weights.dtype)


def backward(
    grad: Tensor, logits: Tensor, targets: Tensor, classes: int, alpha: float, gamma: float, smoothing: float
) -> Tensor:
    u, positive, weights, entropies = _parts(logits, targets, classes, alpha, gamma, smoothing)
    slopes = weights * (gamma * (-u).sigmoid() * entropies + u.sigmoid() - smoothing / 2)
    return (grad * torch.where(positive, -slopes, slopes)).to(logits.dtype)
