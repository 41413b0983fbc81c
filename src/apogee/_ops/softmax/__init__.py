"""Scaled softmax over the last dimension, which keeps only its result for the backward."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from apogee._ops.checks import check_float
from apogee._ops.define import Pass, define_op
from apogee._ops.softmax import launch, reference
from apogee._ops.softmax.teams import WIDEST_ROW


def check_mask(mask: Tensor, x: Tensor) -> None:
    fits = [size == 1 or size == full for size, full in zip(mask.shape[::-1], x.shape[::-1])]
    if mask.dim() > x.dim() or not all(fits):
        raise RuntimeError(f"Softmax's mask has shape {list(mask.shape)}, which does not expand to {list(x.shape)}.")
    if mask.device != x.device:
        raise RuntimeError(f"Softmax's mask is on {mask.device}, but its input is on {x.device}.")
    if mask.dtype not in (torch.bool, torch.uint8):
        raise RuntimeError(f"Softmax's mask must be bool, with True for a hidden key, not {mask.dtype}.")


def _check(x: Tensor, mask: Tensor | None, scale: float, causal: bool) -> None:
    check_float("Softmax's input", x, x.shape, x.device)
    if x.dim() < (2 if causal else 1) or x.shape[-1] > WIDEST_ROW:
        wanted = "[..., queries, keys]" if causal else "[..., keys]"
        raise RuntimeError(f"Softmax's input must have shape {wanted}, with up to 2^30 keys, not {list(x.shape)}.")
    if mask is not None:
        check_mask(mask, x)


def _check_backward(grad: Tensor, probabilities: Tensor, scale: float, causal: bool) -> None:
    _check(probabilities, None, scale, causal)
    check_float("The gradient of softmax_results", grad, probabilities.shape, probabilities.device)


backward = Pass(
    "softmax_backward",
    "(Tensor grad, Tensor probabilities, float scale, bool causal) -> 1",
    reference.backward,
    launch.plan_backward,
    _check_backward,
)


def _backward(wanted: Sequence[bool], *args: Any) -> Any:
    return backward(*args)[0], None


softmax = define_op(
    Pass(
        "softmax",
        "(Tensor x, Tensor? mask, float scale, bool causal) -> 1",
        reference.forward,
        launch.plan_forward,
        _check,
    ),
    _backward,
    keep=lambda x, mask, probabilities: (probabilities,),
)
