"""Cross entropy of the rows of `cap * tanh(scale * logits / cap)`, with label smoothing. A cap of 0 means none.

A row whose label is `ignored` has no loss and no gradient. Any other label that names no class gives NaN for both.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apogee._runtime.tensors import compute_dtype, is_plain
from apogee._runtime.versions import is_compiling

NONE, SUM, MEAN = range(3)  # the reductions


def is_ignored(labels: Tensor, ignored: int | None) -> Tensor:
    return torch.zeros_like(labels, dtype=torch.bool) if ignored is None else labels == ignored


def _scores(logits: Tensor, unused: Tensor, scale: float, cap: float) -> Tensor:
    """Ignored rows become zeros, because a NaN in one would survive its factor of zero."""
    scores = logits.masked_fill(unused[:, None], 0).to(compute_dtype([logits.dtype]))
    if cap:
        return cap * (scores * (scale / cap)).tanh()
    return scores if scale == 1 else scores * scale


def _columns(x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """A column that is safe to read for each row, and a factor that is 1 if it is the label and NaN if not."""
    columns = labels.clamp(0, x.shape[1] - 1)
    return columns[:, None], torch.ones_like(labels, dtype=x.dtype).masked_fill(columns != labels, float("nan"))


def reduce(losses: Tensor, labels: Tensor, ignored: int | None, reduction: int) -> tuple[Tensor, Tensor | None]:
    """The loss, and for a mean the number of rows that count."""
    if reduction != MEAN:
        return losses if reduction == NONE else losses.sum(dtype=losses.dtype), None
    count = (~is_ignored(labels, ignored)).sum(dtype=losses.dtype)
    return losses.sum(dtype=losses.dtype) / count, count


def forward(
    logits: Tensor, labels: Tensor, smoothing: float, ignored: int | None, scale: float, cap: float, reduction: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The loss; each row's logsumexp in two terms, since a huge peak would swallow the other one; and the count."""
    unused = is_ignored(labels, ignored)
    x = _scores(logits, unused, scale, cap)
    columns, validity = _columns(x, labels)
    peaks = x.detach().amax(1)
    peaks = peaks.masked_fill(peaks.isinf(), 0)
    x = x - peaks[:, None]
    log_masses = x.exp().sum(1).log()
    losses = log_masses - x.gather(1, columns).squeeze(1)
    if smoothing != 0:  # or a logit of -inf would give NaN
        losses = (1 - smoothing) * losses + smoothing * (log_masses - x.mean(1))
    loss, count = reduce((losses * validity).masked_fill(unused, 0), labels, ignored, reduction)
    return loss, torch.stack([peaks, log_masses], 1), count


def backward(
    grad: Tensor, logits: Tensor, labels: Tensor, log_sums: Tensor, count: Tensor | None,
    smoothing: float, ignored: int | None, scale: float, cap: float,
) -> tuple[Tensor]:  # fmt: skip
    """`grad` has an entry for each row, or one for all."""
    unused = is_ignored(labels, ignored)
    x = _scores(logits, unused, scale, cap)
    columns, validity = _columns(x, labels)
    slopes = (x - log_sums[:, :1]).sub_(log_sums[:, 1:]).exp_().sub_(smoothing / x.shape[1])
    if not is_compiling() and is_plain(logits):
        slopes.scatter_add_(1, columns, torch.full_like(columns, smoothing - 1, dtype=x.dtype))
    else:  # a compiler would keep the float32 slopes for a scatter
        slopes = slopes - (1 - smoothing) * (torch.arange(x.shape[1], device=x.device) == columns).to(x.dtype)
    if cap:
        slopes *= 1 - (x / cap) * (x / cap)
    factors = grad.to(x.dtype) * validity * (scale if count is None else scale / count)
    return ((slopes * factors.masked_fill(unused, 0)[:, None]).to(logits.dtype).contiguous(),)


def overwrite(logits: Tensor, labels: Tensor, grad: Tensor | None, *options: Any) -> tuple[Tensor]:
    """Each row's loss. The logits are replaced by the gradient of the losses' sum, weighted by any `grad`."""
    losses, log_sums, _ = forward(logits, labels, *options, NONE)  # type: ignore[call-arg]
    logits.copy_(
        backward(torch.ones_like(losses) if grad is None else grad, logits, labels, log_sums, None, *options)[0]
    )
    return (losses,)
