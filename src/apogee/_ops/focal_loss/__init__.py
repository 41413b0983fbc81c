"""Sigmoid focal loss. The backward works from the logits again, because 16 bits cannot hold most unscaled slopes."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from apogee._ops.checks import check_float, check_labels
from apogee._ops.define import Pass, can_read, define_op
from apogee._ops.focal_loss import launch, reference
from apogee._runtime.tensors import compute_dtype

_TENSORS = "Tensor logits, Tensor targets, Tensor positives"
_OPTIONS = "int classes, float alpha, float gamma, float smoothing"
_WIDEST_ROW = 2**30  # the kernel counts columns in 32 bits


def check_positives(positives: Tensor, logits: Tensor) -> None:
    if not isinstance(positives, Tensor) or positives.dtype not in (torch.float32, compute_dtype([logits.dtype])):
        raise RuntimeError("num_positives_sum must be a float32 tensor.")
    check_float("num_positives_sum", positives, (1,) * positives.dim(), logits.device)


def _check(logits: Tensor, targets: Tensor, positives: Tensor, classes: int, *options: float) -> None:
    if logits.dim() == 0 or not 0 < classes <= logits.shape[-1] <= _WIDEST_ROW:
        raise RuntimeError(
            f"num_real_classes must be from 1 to the width of cls_output {tuple(logits.shape)}, "
            f"which may be up to 2^30, not {classes}."
        )
    check_float("cls_output", logits, logits.shape, logits.device)
    check_labels("cls_targets_at_level", targets, logits.shape[:-1], logits.device)
    check_positives(positives, logits)


def arguments(logits: Tensor, targets: Tensor, positives: Tensor, classes: int, *numbers: float) -> tuple[Any, ...]:
    """The op's arguments. Where the targets cannot be read, one that is out of range gives NaN."""
    if not isinstance(positives, Tensor):
        check_positives(positives, logits)
    elif positives.requires_grad:
        positives = positives.detach()
    if can_read(targets):
        _check(logits, targets, positives, classes)
        wrong = targets[(targets < reference.IGNORED) | (targets >= classes)]
        if len(wrong) > 0:
            raise IndexError(f"cls_targets_at_level holds {int(wrong[0])}, out of range for {classes} classes.")
    return (logits, targets, positives, int(classes), *[float(number) for number in numbers])


backward = Pass(
    "focal_loss_backward", f"({_TENSORS}, Tensor grad, {_OPTIONS}) -> 1", reference.backward, launch.plan_backward
)


def _backward(wanted: Sequence[bool], grad: Tensor, *args: Any) -> Any:
    return backward(*args[:3], grad, *args[3:])[0], None, None


focal_loss = define_op(
    Pass("focal_loss", f"({_TENSORS}, {_OPTIONS}) -> 1", reference.forward, launch.plan_forward, _check), _backward
)
