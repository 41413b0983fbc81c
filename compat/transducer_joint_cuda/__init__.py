"""Apex's extension for the transducer's joint. `opt` and `tile` chose among its kernels, and have no effect here."""

from __future__ import annotations

from typing import Sequence

from torch import Tensor

from apex.contrib.transducer import _joint


def forward(
    f: Tensor, g: Tensor, f_len: Tensor, g_len: Tensor, batch_offset: Tensor, packed_batch: int, opt: int, pack: bool,
    relu: bool, dropout: bool, p: float, tile: int,
) -> list[Tensor]:  # fmt: skip
    """The result, and with ReLU or dropout its mask."""
    offsets = batch_offset if pack else None
    h, blocked = _joint.forward(
        *_joint.arguments(f, g, f_len, g_len, offsets, packed_batch, relu, p if dropout else None)
    )
    return [h] if blocked is None else [h, _joint.as_mask(blocked)]


def backward(
    grads: Sequence[Tensor],
    f_len: Tensor,
    g_len: Tensor,
    batch_offset: Tensor,
    T: int,
    U: int,
    pack: bool,
    scale: float,
) -> list[Tensor]:
    """The gradients of f and g, from that of the result and its mask, if any. `scale` counts only with a mask."""
    mask, factor = (grads[1], float(scale)) if len(grads) > 1 else (None, 1.0)
    return list(
        _joint.backward_from_mask(grads[0], mask, f_len, g_len, batch_offset if pack else None, int(T), int(U), factor)
    )
