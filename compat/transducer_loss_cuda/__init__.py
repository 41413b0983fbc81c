"""Apex's extension for the transducer loss. `x` holds log-probabilities, and `opt` has no effect."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apogee._ops import transducer as _op


def forward(
    x: Tensor, label: Tensor, f_len: Tensor, y_len: Tensor, batch_offset: Tensor, T: int, blank: int, opt: int,
    packed: bool,
) -> list[Tensor]:  # fmt: skip
    """alpha, beta and the loss."""
    args = _op.arguments(x, label, f_len, y_len, batch_offset if packed else None, T, blank)
    with torch.no_grad():
        results: Any = _op.transducer_loss.forward(*args, False)
    return [*results[1].unbind(), results[0]]


def backward(
    x: Tensor, loss_grad: Tensor, alpha: Tensor, beta: Tensor, f_len: Tensor, y_len: Tensor, label: Tensor,
    batch_offset: Tensor, T: int, blank: int, opt: int, fuse: bool, packed: bool,
) -> Any:  # fmt: skip
    """The gradient of the logits if `fuse`, else of `x`."""
    args = _op.arguments(x, label, f_len, y_len, batch_offset if packed else None, T, blank)
    _op.check_shapes(*args)
    *samples, frames, blank = args[1:]
    _op.check("loss_grad", loss_grad, (label.shape[0],), x.device)
    for name, tensor in (("alpha", alpha), ("beta", beta)):
        _op.check(name, tensor, (label.shape[0], frames, label.shape[1] + 1), x.device)
    _op.check_values(*args)
    with torch.no_grad():
        edges: Any = _op.edge_scores(*args, False)[0]
        sums = torch.stack([alpha, beta]).to(edges.dtype)
        return _op.gradient(x, loss_grad, edges, sums, *samples, blank, bool(fuse))[0]
