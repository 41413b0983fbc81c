"""Apex's extension for the transducer loss. `x` holds log-probabilities, and `opt` has no effect."""

from __future__ import annotations

from torch import Tensor

from apogee.ops import transducer as _ops


def forward(
    x: Tensor, label: Tensor, f_len: Tensor, y_len: Tensor, batch_offset: Tensor, T: int, blank: int, opt: int,
    packed: bool,
) -> list[Tensor]:  # fmt: skip
    """alpha, beta and the loss."""
    args = _ops.arguments(x, label, f_len, y_len, batch_offset if packed else None, T, blank)
    return _ops.forward_from_log_probabilities(*args)


def backward(
    x: Tensor, loss_grad: Tensor, alpha: Tensor, beta: Tensor, f_len: Tensor, y_len: Tensor, label: Tensor,
    batch_offset: Tensor, T: int, blank: int, opt: int, fuse: bool, packed: bool,
) -> Tensor:  # fmt: skip
    """The gradient of the logits if `fuse`, else of `x`."""
    args = _ops.arguments(x, label, f_len, y_len, batch_offset if packed else None, T, blank)
    return _ops.backward_from_log_probabilities(loss_grad, alpha, beta, bool(fuse), *args)
