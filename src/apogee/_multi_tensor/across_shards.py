"""Turning what each rank measured on its shards into results for whole tensors.

Each axis takes one all-gather, whatever the number of tensors, and every rank then folds the same numbers in the same
order. An all-reduce would promise neither that order nor that a maximum keeps NaN.
"""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

from apogee._multi_tensor.spread import Axis, Spread
from apogee._multi_tensor.table import index_tensor
from apogee._runtime.tensors import first_element, to_device


def combine(spread: Spread, values: Tensor, order: float) -> Tensor:
    """`values` has an entry for each row in its last dimension. A row's entries combine as a norm of `order`."""
    if spread.is_partial:
        raise RuntimeError("A Partial DTensor cannot be measured while it is written. Redistribute it first.")
    for axis in spread.axes:
        if len(axis.rows) == values.shape[-1]:
            values = _fold(_gather(spread, axis, values), order)
        else:
            rows = index_tensor(axis.rows, values.device)
            values = values.index_copy(-1, rows, _fold(_gather(spread, axis, values.index_select(-1, rows)), order))
    return values


def share_flag(spread: Spread, flag: Tensor) -> None:
    """Set `flag` if it is set on any rank that holds another part of the rows."""
    for axis in spread.axes:
        first_element(flag.data).masked_fill_(_gather(spread, axis, first_element(flag)).any(), 1)


def _fold(parts: Tensor, order: float) -> Tensor:
    return parts.sum(0) if order in (0, 1) else torch.linalg.vector_norm(parts, order, dim=0)  # order 0 counts


def _gather(spread: Spread, axis: Axis, values: Tensor) -> Tensor:
    """The `values` of each rank of the axis, stacked."""
    mesh, mine = spread.mesh_of(axis), values.contiguous().view(-1)
    if mine.device.type != mesh.device_type:  # offloaded shards are on the CPU, which NCCL does not serve
        mine = mine.to(mesh.device_type)
    size = mesh.size(axis.dim)
    parts = mine.new_empty(size * len(mine))
    all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # torch renamed it
    all_gather(parts, mine, group=mesh.get_group(axis.dim))
    return to_device(parts.view(size, *values.shape), values.device)
