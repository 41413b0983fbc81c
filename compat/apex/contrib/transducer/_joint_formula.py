"""The transducer's joint: f[b, t] + g[b, u], then ReLU and dropout. `offsets` is None unless the result is packed.

If any length or offset is out of range, the result and the gradients are NaN throughout.
"""

from __future__ import annotations

from math import nan

import torch
from torch import Tensor

from apogee._ops.transducer.cells import fitting_offsets, inside, packed_rows
from apogee._runtime.tensors import compute_dtype
from apogee._runtime.versions import is_compiling

_PIECES = 8


def _in_range(f_len: Tensor, g_len: Tensor, offsets: Tensor | None, rows: int, frames: int, positions: int) -> Tensor:
    sound = (f_len >= 0) & (f_len <= frames) & (g_len >= 0) & (g_len <= positions)
    return (sound if offsets is None else sound & fitting_offsets(f_len * g_len, offsets, rows)).all()


def dropout_scale(probability: float) -> float:
    return 1 / (1 - probability) if probability < 1 else 0.0


def _add(f: Tensor, g: Tensor, picks: tuple[Tensor, ...] | None, dtype: torch.dtype) -> Tensor:
    """For all cells, or for the picked samples, frames and positions."""
    if picks is None:
        return (f[:, :, None] + g[:, None]).to(dtype)
    sample, t, u = picks
    return (f[sample, t] + g[sample, u]).to(dtype)


def _add_in_pieces(f: Tensor, g: Tensor, picks: tuple[Tensor, ...] | None, dtype: torch.dtype) -> Tensor:
    """The same, without holding all the sums in a wider dtype at once."""
    if f.dtype is dtype or torch.is_grad_enabled() or is_compiling():
        return _add(f, g, picks, dtype)
    if picks is None:
        return torch.cat([_add(frames, g, None, dtype) for frames in f.chunk(_PIECES, 1)], 1)
    return torch.cat([_add(f, g, piece, dtype) for piece in zip(*(each.chunk(_PIECES) for each in picks))])


def forward(
    f: Tensor, g: Tensor, f_len: Tensor, g_len: Tensor, offsets: Tensor | None, rows: int, relu: bool,
    dropout: float | None, dtype: torch.dtype,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """The result, with -1 outside the samples, and with ReLU or dropout the elements that those set to zero."""
    frames, positions = f.shape[1], g.shape[1]
    f_len, g_len = f_len.long(), g_len.long()
    sound = _in_range(f_len, g_len, offsets, rows, frames, positions)
    f = f.masked_fill(~sound, nan)
    if dropout is not None:  # before the sum, so that the result is rounded once
        f, g = [each.to(compute_dtype([dtype])) * dropout_scale(dropout) for each in (f, g)]
    if offsets is None:
        picks, padding = None, ~inside(f_len, g_len, frames, positions)
    else:
        row, ends = torch.arange(rows, device=f.device), offsets.long().contiguous()
        sample = torch.searchsorted(ends, row, right=True).clamp(max=f.shape[0] - 1)
        index, width = row - (ends - f_len * g_len)[sample], g_len[sample].clamp(min=1)
        t = torch.div(index, width, rounding_mode="floor").clamp(0, frames - 1)
        picks, padding = (sample, t, (index % width).clamp(max=positions - 1)), row >= ends[-1:]
    h, padding = _add_in_pieces(f, g, picks, dtype), (padding & sound)[..., None]
    blocked = h <= 0 if relu else None
    if dropout is not None:
        dropped = torch.empty_like(h, dtype=torch.bool).bernoulli_(dropout) & sound
        blocked = dropped if blocked is None else blocked | dropped
    if blocked is not None:
        h, blocked = h.masked_fill_(blocked, 0), blocked | padding
    return h.masked_fill_(padding, -1), blocked


def backward(
    grad: Tensor, blocked: Tensor | None, f_len: Tensor, g_len: Tensor, offsets: Tensor | None, frames: int,
    positions: int, scale: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The gradients of f and g, summed in a fixed order."""
    f_len, g_len = f_len.long(), g_len.long()
    sound = _in_range(f_len, g_len, offsets, grad.shape[0], frames, positions)
    valid = inside(f_len, g_len, frames, positions) & sound
    if blocked is not None:
        grad = grad.masked_fill(blocked, 0)
    if offsets is not None:
        grad = grad[packed_rows(f_len, g_len, offsets, valid)].masked_fill_(~valid[..., None], 0)
    elif blocked is not None:
        grad.masked_fill_(~valid[..., None], 0)
    else:
        grad = grad.masked_fill(~valid[..., None], 0)
    dtype = compute_dtype([grad.dtype])
    f_grad, g_grad = [(grad.sum(dim, dtype=dtype) * scale).to(grad.dtype).masked_fill(~sound, nan) for dim in (2, 1)]
    return f_grad, g_grad
