"""Cross entropy with label smoothing, for each row. Both functions are differentiable.

A row whose label is `padding` has no loss and no gradient. Any other label that names no class gives NaN for both.
"""

from __future__ import annotations

import torch
from torch import Tensor

from apogee._runtime.tensors import compute_dtype


def _padded(labels: Tensor, padding: int | None) -> Tensor:
    return torch.zeros_like(labels, dtype=torch.bool) if padding is None else labels == padding


def _widened(logits: Tensor, padded: Tensor) -> Tensor:
    """Padded rows become zeros, because a NaN in one would survive its factor of zero."""
    return logits.masked_fill(padded[:, None], 0).to(compute_dtype([logits.dtype]))


def _columns(x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """A column that is safe to read for each row, and a factor that is 1 if it is the label and NaN if not."""
    columns = labels.clamp(0, x.shape[1] - 1)
    return columns[:, None], torch.ones_like(labels, dtype=x.dtype).masked_fill(columns != labels, float("nan"))


def forward(logits: Tensor, labels: Tensor, smoothing: float, padding: int | None) -> tuple[Tensor, Tensor]:
    """The loss of each row, and its logsumexp in two terms: a huge peak would swallow the other one."""
    padded = _padded(labels, padding)
    x = _widened(logits, padded)
    columns, validity = _columns(x, labels)
    peaks = x.detach().amax(1)
    peaks = peaks.masked_fill(peaks.isinf(), 0)
    x = x - peaks[:, None]
    log_masses = x.exp().sum(1).log()
    losses = log_masses - x.gather(1, columns).squeeze(1)
    if smoothing != 0:  # or a logit of -inf would give NaN
        losses = (1 - smoothing) * losses + smoothing * (log_masses - x.mean(1))
    return (losses * validity).masked_fill(padded, 0), torch.stack([peaks, log_masses], 1)


def backward(
    grad: Tensor, logits: Tensor, log_sums: Tensor, labels: Tensor, smoothing: float, padding: int | None
) -> Tensor:
    padded = _padded(labels, padding)
    x = _widened(logits, padded)
    columns, validity = _columns(x, labels)
    slopes = (x - log_sums[:, :1]).sub_(log_sums[:, 1:]).exp_() - smoothing / x.shape[1]
    slopes = slopes.scatter_add(1, columns, torch.full_like(columns, smoothing - 1, dtype=x.dtype))
    factors = (grad.to(x.dtype) * validity).masked_fill(padded, 0)
    return (slopes * factors[:, None]).to(logits.dtype)
