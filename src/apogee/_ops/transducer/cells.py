"""Where the cells (sample, frame, position) of a transducer's batch lie, padded or packed."""

from __future__ import annotations

import torch
from torch import Tensor


def fitting_offsets(counts: Tensor, offsets: Tensor, rows: int) -> Tensor:
    """For each sample, whether `offsets` gives it `counts` rows among the `rows` of a packed tensor."""
    offsets = offsets.long()
    starts = offsets - counts
    previous = torch.cat([offsets.new_zeros(1), offsets])[:-1]
    return (starts == previous) & (starts >= 0) & (offsets >= 0) & (offsets <= rows)


def coordinates(frames: int, positions: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """t and u, which broadcast to (batch, frames, positions)."""
    return torch.arange(frames, device=device)[None, :, None], torch.arange(positions, device=device)[None, None]


def inside(heights: Tensor, widths: Tensor, frames: int, positions: int) -> Tensor:
    t, u = coordinates(frames, positions, heights.device)
    return (t < heights[:, None, None]) & (u < widths[:, None, None])


def packed_rows(heights: Tensor, widths: Tensor, offsets: Tensor, valid: Tensor) -> Tensor:
    """The row of each valid cell, and 0 for the others."""
    t, u = coordinates(valid.shape[1], valid.shape[2], valid.device)
    starts = offsets - heights.long() * widths
    return (starts[:, None, None] + t * widths[:, None, None] + u).masked_fill(~valid, 0)
