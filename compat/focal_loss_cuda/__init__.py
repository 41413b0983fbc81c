"""Apex's extension for focal loss."""

from __future__ import annotations

import torch
from torch import Tensor

from apogee._ops import checks as _checks
from apogee._ops import focal_loss as _op


def forward(
    cls_output: Tensor,
    cls_targets_at_level: Tensor,
    num_positives_sum: Tensor,
    num_real_classes: int,
    alpha: float,
    gamma: float,
    smoothing_factor: float,
) -> list[Tensor]:
    """The loss, and the partial gradient that `backward` takes."""
    settings = (num_real_classes, alpha, gamma, smoothing_factor)
    args = _op.arguments(cls_output, cls_targets_at_level, num_positives_sum, *settings)
    with torch.no_grad():
        loss = _op.focal_loss(*args)
        one = torch.ones_like(loss)
        return [loss, *_op.backward(*args[:2], one, one, *args[3:])]  # type: ignore[list-item]


def backward(grad_output: Tensor, partial_grad: Tensor, num_positives_sum: Tensor) -> Tensor:
    """The gradient of the logits, in a new tensor."""
    _checks.check_float("partial_grad", partial_grad, partial_grad.shape, partial_grad.device)
    _checks.check_float("grad_output", grad_output, (1,) * grad_output.dim(), partial_grad.device)
    _op.check_positives(num_positives_sum, partial_grad)
    with torch.no_grad():
        # A factor with no dimension would first be rounded to the dtype of the slopes, where it can overflow.
        return (partial_grad * (grad_output.reshape(1) / num_positives_sum.reshape(1))).to(partial_grad.dtype)
