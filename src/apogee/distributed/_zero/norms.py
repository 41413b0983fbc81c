"""Norms of gradients that are divided among the ranks."""

from __future__ import annotations

from typing import Iterable, Sequence

import torch
from torch import Tensor

from apogee._multi_tensor import jobs
from apogee._multi_tensor.plan import Plan
from apogee._runtime.tensors import Scalar
from apogee.distributed._zero.layout import Layout, Slot, cut


def reduced_pieces(layout: Layout, slots: Iterable[Slot]) -> list[Tensor]:
    """This rank's parts of the slots' reduced gradients."""
    fragments = [fragment for slot in slots for fragment in slot.fragments if fragment.in_local_shard]
    return [cut(layout.buckets[each.bucket_id].grads_shard, each.shard_range) for each in fragments]


def norm_over_ranks(layout: Layout, pieces: Sequence[Tensor], scale: Scalar, order: float = 2) -> Tensor:
    """A collective: the norm of every rank's `pieces`, times `scale`.

    Unlike an all-reduce, a gather lets every replica add in one order, so all clip by the same factor.
    """
    if order == 2:
        squares = jobs.row_totals(Plan([pieces]), layout.device, scale)
        return layout.team.gather(squares.sum().view(1)).sum().sqrt()
    if not order > 0:
        raise ValueError(f"Gradients that are divided among the ranks have norms of positive orders only, not {order}.")
    norms = jobs.row_norms(Plan([pieces]), order) if pieces else torch.zeros(1, device=layout.device)
    mine = torch.linalg.vector_norm(norms, order).float().view(1)
    return torch.linalg.vector_norm(layout.team.gather(mine), order) * abs(scale)
