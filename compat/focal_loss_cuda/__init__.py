"""Apex's extension for focal loss."""

from __future__ import annotations

from torch import Tensor

from apogee.ops import focal_loss as _ops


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
    return list(_ops.forward_with_slopes(cls_output, cls_targets_at_level, num_positives_sum, *settings))


def backward(grad_output: Tensor, partial_grad: Tensor, num_positives_sum: Tensor) -> Tensor:
    """The gradient of the logits, in a new tensor."""
    return _ops.backward_from_slopes(grad_output, partial_grad, num_positives_sum)
