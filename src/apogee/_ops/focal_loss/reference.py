"""Sigmoid focal loss, summed and divided by `positives`, which gets no gradient.

With u the logit, negated for the target's class, a term is
    weight * sigmoid(u)^gamma * (softplus(u) - u * smoothing / 2).
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import softplus

from apogee._runtime.tensors import compute_dtype

IGNORED = -2  # the target of a row that counts for nothing; -1 makes every class a negative


def _softplus(u: Tensor) -> Tensor:
    """Exact in float64 too. The logsigmoid of older torch would lose the digits of a small result."""
    return softplus(u, threshold=40)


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
    entropies = _softplus(u)
    if smoothing != 0:  # or a logit of -inf would give NaN
        entropies = entropies - smoothing / 2 * u
    return u, positive, weights * (-gamma * _softplus(-u)).exp_(), entropies


def forward(
    logits: Tensor, targets: Tensor, positives: Tensor, classes: int, alpha: float, gamma: float, smoothing: float
) -> tuple[Tensor]:
    _, _, weights, entropies = _parts(logits, targets, classes, alpha, gamma, smoothing)
    return ((weights * entropies).sum(dtype=weights.dtype) / positives.detach().reshape(()),)


def backward(
    logits: Tensor, targets: Tensor, positives: Tensor, grad: Tensor,
    classes: int, alpha: float, gamma: float, smoothing: float,
) -> tuple[Tensor]:  # fmt: skip
    u, positive, weights, entropies = _parts(logits, targets, classes, alpha, gamma, smoothing)
    slopes = weights * (gamma * (-u).sigmoid() * entropies + u.sigmoid() - smoothing / 2)
    factor = grad / positives.detach().reshape(())
    return ((factor * torch.where(positive, -slopes, slopes)).to(logits.dtype).contiguous(),)
