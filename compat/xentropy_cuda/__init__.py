"""Apex's extension for cross entropy. It knows no padding index."""

from __future__ import annotations

from torch import Tensor

from apogee.ops import cross_entropy as _ops

__version__ = "26.01.01"  # a date in Apex too, which clients compare


def forward(logits: Tensor, labels: Tensor, smoothing: float, half_to_float: bool) -> list[Tensor]:
    """The loss and the logsumexp of each row. The latter has the logits' dtype unless `half_to_float` is set."""
    losses, log_sums = _ops.forward_with_log_sums(logits, labels, float(smoothing))
    return [losses, log_sums if half_to_float else log_sums.to(logits.dtype)]


def backward(grad_loss: Tensor, logits: Tensor, max_log_sum_exp: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """The gradient of the logits."""
    return _ops.backward_from_log_sums(grad_loss, logits, max_log_sum_exp, labels, float(smoothing))
