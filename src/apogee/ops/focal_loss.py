"""Sigmoid focal loss, as RetinaNet and EfficientDet use it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apogee._runtime.tensors import compute_dtype
from apogee._runtime.versions import is_compiling, is_tracing
from apogee.ops.losses import can_read, check_float, check_labels, routed
from apogee.ops.routes import PLAIN, route
from apogee.portable import focal_loss as portable

_ARGUMENTS = "Tensor logits, Tensor targets, int classes, float alpha, float gamma, float smoothing"
_forward = routed(
    "focal_loss",
    f"({_ARGUMENTS}) -> Tensor",
    portable.forward,
    lambda logits, *unused: logits.new_empty((), dtype=compute_dtype([logits.dtype])),
)
_backward = routed(
    "focal_loss_backward",
    f"(Tensor grad, {_ARGUMENTS}) -> Tensor",
    portable.backward,
    lambda grad, logits, *unused: logits.new_empty(logits.shape),
)


def _check_positives(positives: Tensor, logits: Tensor) -> None:
    if not isinstance(positives, Tensor) or positives.dtype not in (torch.float32, compute_dtype([logits.dtype])):
        raise RuntimeError("num_positives_sum must be a float32 tensor.")
    check_float("num_positives_sum", positives, (1,) * positives.dim(), logits.device)


def _check(logits: Tensor, targets: Tensor, positives: Tensor, classes: int) -> None:
    if logits.dim() == 0 or not 0 < classes <= logits.shape[-1]:
        raise RuntimeError(
            f"num_real_classes must be from 1 to the width of cls_output {tuple(logits.shape)}, not {classes}."
        )
    check_float("cls_output", logits, logits.shape, logits.device)
    check_labels("cls_targets_at_level", targets, logits)
    _check_positives(positives, logits)
    if can_read(targets):
        wrong = targets[(targets < portable.IGNORED) | (targets >= classes)]
        if len(wrong) > 0:
            raise IndexError(f"cls_targets_at_level holds {int(wrong[0])}, out of range for {classes} classes.")


def _options(classes: int, alpha: float, gamma: float, smoothing: float) -> tuple[int, float, float, float]:
    return int(classes), float(alpha), float(gamma), float(smoothing)


class FocalLoss(torch.autograd.Function):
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
        ctx.options = options = _options(num_real_classes, alpha, gamma, label_smoothing)
        _check(cls_output, cls_targets_at_level, num_positives_sum, options[0])
        ctx.save_for_backward(cls_output, cls_targets_at_level, num_positives_sum)
        return _forward(cls_output, cls_targets_at_level, *options) / num_positives_sum.reshape(())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        logits, targets, positives = ctx.saved_tensors
        first_order = portable.backward if torch.is_grad_enabled() else _backward  # on only under create_graph=True
        return (first_order(grad / positives.detach().reshape(()), logits, targets, *ctx.options), *[None] * 6)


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
    options = _options(num_real_classes, alpha, gamma, label_smoothing)
    if route(cls_output, cls_targets_at_level) != PLAIN:
        return FocalLoss.apply(*tensors, *options)
    if is_compiling() or not is_tracing():  # torch.jit.trace would record the checks, and warn of each
        _check(*tensors, options[0])
    return portable.forward(cls_output, cls_targets_at_level, *options) / num_positive_sum.detach().reshape(())


def forward_with_slopes(logits: Tensor, targets: Tensor, positives: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    """The loss, and its gradient before the division by `positives`, with no autograd graph."""
    with torch.no_grad():
        loss = focal_loss(logits, targets, positives, *settings)
        return loss, _backward(torch.ones_like(loss), logits, targets, *_options(*settings))


def backward_from_slopes(grad: Tensor, slopes: Tensor, positives: Tensor) -> Tensor:
    """The gradient of the logits, with no autograd graph."""
    check_float("partial_grad", slopes, slopes.shape, slopes.device)
    check_float("grad_output", grad, (1,) * grad.dim(), slopes.device)
    _check_positives(positives, slopes)
    with torch.no_grad():
        # A factor with no dimension would first be rounded to the dtype of the slopes, where it can overflow.
        return (slopes * (grad.reshape(1) / positives.reshape(1))).to(slopes.dtype)
