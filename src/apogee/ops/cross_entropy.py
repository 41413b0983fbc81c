"""Cross entropy with label smoothing, which keeps only the logits and two numbers a row for its backward."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apogee._runtime.tensors import compute_dtype
from apogee._runtime.versions import is_compiling, is_tracing
from apogee.ops.losses import can_read, check_float, check_labels, routed
from apogee.ops.routes import PLAIN, route
from apogee.portable import cross_entropy as portable


def _forward_shapes(logits: Tensor, *unused: Any) -> tuple[Tensor, Tensor]:
    losses = logits.new_empty(logits.shape[0], dtype=compute_dtype([logits.dtype]))
    return losses, losses.new_empty((logits.shape[0], 2))


_forward = routed(
    "cross_entropy",
    "(Tensor logits, Tensor labels, float smoothing, int? padding) -> (Tensor, Tensor)",
    portable.forward,
    _forward_shapes,
)
_backward = routed(
    "cross_entropy_backward",
    "(Tensor grad, Tensor logits, Tensor log_sums, Tensor labels, float smoothing, int? padding) -> Tensor",
    portable.backward,
    lambda grad, logits, *unused: logits.new_empty(logits.shape),
)


def _check(logits: Tensor, labels: Tensor, padding: int | None) -> None:
    if logits.dim() != 2 or logits.shape[1] == 0:
        raise RuntimeError(
            f"logits must have shape (rows, classes) with at least one class, not {tuple(logits.shape)}."
        )
    check_float("logits", logits, logits.shape, logits.device)
    check_labels("labels", labels, logits)
    if can_read(labels):
        wrong = (labels < 0) | (labels >= logits.shape[1])
        wrong = wrong if padding is None else wrong & (labels != padding)
        if wrong.any():
            raise IndexError(f"labels holds {int(labels[wrong][0])}, out of range for {logits.shape[1]} classes.")


def _options(smoothing: float, padding_idx: int | None) -> tuple[float, int | None]:
    return float(smoothing), None if padding_idx is None else int(padding_idx)


class SoftmaxCrossEntropyLoss(torch.autograd.Function):
    """`apply(logits, labels, smoothing=0.0, padding_idx=0, half_to_float=False)` gives the loss of each row.

    Rows whose label is `padding_idx` have no loss and no gradient, so by default class 0 is ignored.
    The losses are float32, or float64 if the logits are, whatever `half_to_float` says.
    """

    @classmethod
    def apply(cls, logits: Tensor, labels: Tensor, smoothing: float = 0.0, padding_idx: Any = 0, *rest: Any) -> Any:
        if cls is not SoftmaxCrossEntropyLoss or route(logits, labels) != PLAIN:
            return super().apply(logits, labels, smoothing, padding_idx, *rest)
        options = _options(smoothing, padding_idx)
        if is_compiling() or not is_tracing():  # torch.jit.trace would record the checks, and warn of each
            _check(logits, labels, options[1])
        return portable.forward(logits, labels, *options)[0]

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        labels: Tensor,
        smoothing: float = 0.0,
        padding_idx: int | None = 0,
        half_to_float: bool = False,
    ) -> Tensor:
        ctx.options = options = _options(smoothing, padding_idx)
        _check(logits, labels, options[1])
        losses, log_sums = _forward(logits, labels, *options)
        ctx.save_for_backward(logits, log_sums, labels)
        return losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        logits, log_sums, labels = ctx.saved_tensors
        first_order = _backward
        if torch.is_grad_enabled():  # only under create_graph=True, where the sums must depend on the logits
            log_sums, first_order = portable.forward(logits, labels, *ctx.options)[1], portable.backward
        return first_order(grad, logits, log_sums, labels, *ctx.options), None, None, None, None


def forward_with_log_sums(logits: Tensor, labels: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    """The loss and the logsumexp of each row, with no padding and no autograd graph."""
    _check(logits, labels, None)
    with torch.no_grad():
        losses, log_sums = _forward(logits, labels, smoothing, None)
        return losses, log_sums.sum(1, dtype=log_sums.dtype)


def backward_from_log_sums(grad: Tensor, logits: Tensor, log_sums: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """The gradient of the logits, with no padding and no autograd graph."""
    _check(logits, labels, None)
    check_float("grad_loss", grad, labels.shape, logits.device)
    check_float("max_log_sum_exp", log_sums, labels.shape, logits.device)
    with torch.no_grad():
        if log_sums.dtype != compute_dtype([logits.dtype]):  # rounded to bfloat16, it puts gradients off by percents
            log_sums = _forward(logits, labels, smoothing, None)[1]
        else:
            log_sums = torch.stack([log_sums, torch.zeros_like(log_sums)], 1)
        return _backward(grad, logits, log_sums, labels, smoothing, None)
