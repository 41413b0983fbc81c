from __future__ import annotations

from typing import Any

from torch import Tensor

from apex import _function
from apogee._ops import focal_loss as _op


class FocalLoss(_function.ApexFunction):
    """`apply` takes the arguments of `focal_loss`."""

    @staticmethod
    def forward(
        ctx: Any,
        cls_output: Tensor,
        cls_targets_at_level: Tensor,
        num_positives_sum: Tensor,
        num_real_classes: int,
        alpha: float,
        gamma: float,
        label_smoothing: float = 0.0,
    ) -> Tensor:
        tensors = (cls_output, cls_targets_at_level, num_positives_sum)
        return _op.focal_loss.record(ctx, *_op.arguments(*tensors, num_real_classes, alpha, gamma, label_smoothing))


def focal_loss(
    cls_output: Tensor,
    cls_targets_at_level: Tensor,
    num_positive_sum: Tensor,
    num_real_classes: int,
    alpha: float,
    gamma: float,
    label_smoothing: float = 0.0,
) -> Tensor:
    """The focal loss of the logits `cls_output`, summed and divided by `num_positive_sum`.

    A target is the positive class of its row, -1 if the row has none, or -2 to ignore the row.
    Columns from `num_real_classes` on are padding.
    """
    tensors = (cls_output, cls_targets_at_level, num_positive_sum)
    return _op.focal_loss(*_op.arguments(*tensors, num_real_classes, alpha, gamma, label_smoothing))
