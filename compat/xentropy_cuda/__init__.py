"""Apex's extension for cross entropy. It knows no padding index."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apogee._ops import checks as _checks
from apogee._ops import cross_entropy as _op
from apogee._runtime import tensors as _tensors

__version__ = "26.01.01"  # a date in Apex too, which clients compare


def _measure(logits: Tensor, labels: Tensor, smoothing: float) -> Any:
    return _op.cross_entropy.forward(logits, labels, float(smoothing), None, 1.0, 0.0, _op.reference.NONE)[:2]


def forward(logits: Tensor, labels: Tensor, smoothing: float, half_to_float: bool) -> list[Tensor]:
    """The loss and the logsumexp of each row. The latter has the logits' dtype unless `half_to_float` is set."""
    _op.check_range(logits, labels, None)
    with torch.no_grad():
        losses, terms = _measure(logits, labels, smoothing)
        log_sums = terms.sum(1, dtype=terms.dtype)
        return [losses, log_sums if half_to_float else log_sums.to(logits.dtype)]


def backward(grad_loss: Tensor, logits: Tensor, max_log_sum_exp: Tensor, labels: Tensor, smoothing: float) -> Any:
    """The gradient of the logits."""
    _op.check(logits, labels)
    _op.check_range(logits, labels, None)
    _checks.check_float("grad_loss", grad_loss, labels.shape, logits.device)
    _checks.check_float("max_log_sum_exp", max_log_sum_exp, labels.shape, logits.device)
    with torch.no_grad():
        if max_log_sum_exp.dtype == _tensors.compute_dtype([logits.dtype]):
            terms = torch.stack([max_log_sum_exp, torch.zeros_like(max_log_sum_exp)], 1)
        else:  # rounded to bfloat16, it puts gradients off by percents
            terms = _measure(logits, labels, smoothing)[1]
        return _op.backward(grad_loss.to(terms.dtype), logits, labels, terms, None, float(smoothing), None, 1.0, 0.0)[0]
