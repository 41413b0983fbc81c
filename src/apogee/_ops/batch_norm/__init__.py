"""Batch norm over the joined batch of a process group, with one collective in each direction."""

from __future__ import annotations

from typing import Any, NamedTuple, Optional

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from apogee._ops.batch_norm import derivatives, reference, steps
from apogee._ops.batch_norm.derivatives import ALONE
from apogee._runtime import collectives, versions
from apogee._runtime.tensors import compute_dtype


class Running(NamedTuple):
    """The running statistics, and a batch's share in them."""

    mean: Optional[Tensor]
    variance: Optional[Tensor]
    momentum: float


def batch_norm(
    input: Tensor, z: Tensor | None, weight: Tensor | None, bias: Tensor | None, running: Running, eps: float,
    use_batch: bool, group: Any, channel_last: bool, relu: bool,
) -> Tensor:  # fmt: skip
    """With `use_batch`, use the statistics of the group's batch and update the running ones. Else use the latter."""
    steps.check(input, channel_last, z, weight=weight, bias=bias, running_mean=running[0], running_var=running[1])
    x, group = steps.channels_second(input, channel_last), company(group) if use_batch else ALONE
    if group is not ALONE:
        y = _across_ranks(x, weight, bias, running, eps, group)
    elif not versions.is_compiling() and versions.is_transforming():
        y = _by_formula(x, weight, bias, running, eps, use_batch, group)
    else:
        y = _on_this_rank(x, weight, bias, running, eps, use_batch)
    return steps.add_and_rectify(y.reshape(input.shape) if channel_last else y, z, relu)


def company(group: Any) -> Any:
    """`group`, or ALONE if no other rank is in it."""
    if group is ALONE or not (dist.is_available() and dist.is_initialized()):
        return ALONE
    size = dist.get_world_size(group)
    if size < 1:
        raise ValueError(f"Rank {dist.get_rank()} is not in the process group of this SyncBatchNorm.")
    return group if size > 1 else ALONE


def _on_this_rank(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, running: Running, eps: float, use_batch: bool
) -> Tensor:
    """torch's own operator, given the mixes of dtypes that all its versions take."""
    dtype = compute_dtype([x.dtype])
    mean, variance, weight, bias = (t if t is None else t.to(dtype) for t in (running[0], running[1], weight, bias))
    wide = x if x.is_cuda else x.to(dtype)
    y = functional.batch_norm(wide, mean, variance, weight, bias, use_batch, running.momentum, eps)
    for kept, updated in ((running.mean, mean), (running.variance, variance)):
        if use_batch and kept is not None and updated is not None and kept.dtype != dtype:
            kept.copy_(updated)
    if use_batch and y.requires_grad and not (versions.is_compiling() or versions.is_tracing()) and y.numel():
        y = derivatives.HigherOrders.apply(wide, weight, bias, y, eps)
    return y.to(x.dtype)


@versions.eager_only
def _across_ranks(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, running: Running, eps: float, group: Any
) -> Tensor:
    collectives.announce()
    if versions.is_transforming():
        return _by_formula(x, weight, bias, running, eps, True, group)
    count, channels = reference.values_per_channel(x), x.shape[1]
    with torch.no_grad():
        mean, variance = steps.statistics(x)
        mine = torch.cat([mean, variance, mean.new_full((1,), count)])
        rows = mine.new_empty(dist.get_world_size(group), len(mine))
        dist.all_gather(list(rows), mine, group)
        counts = rows[:, -1].to(torch.int32)
        mean, variance, total = reference.merge(rows[:, :channels], rows[:, channels:-1], counts)
        at_least = count if count > 1 else int(total)  # only a rank with next to nothing waits for the GPU
        _track(running, mean, variance, total, at_least)
        if at_least == 0:
            mean, variance = torch.zeros_like(mean), torch.ones_like(variance)
        inv_std = (variance + eps).rsqrt()
    affine = steps.vector(x, weight, 1.0), steps.vector(x, bias)
    return derivatives.Normalize.apply(x, *affine, mean, inv_std, counts, eps, group)


def _by_formula(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, running: Running, eps: float, use_batch: bool, group: Any
) -> Tensor:
    """For forward mode and torch.func."""
    if use_batch:
        total = reference.values_per_channel(x)
        if group is not ALONE:
            total = int(derivatives.sum_over(group, torch.full((), total, device=x.device)))
        mean, variance = derivatives.statistics(x, max(total, 1), group)
        _track(running, mean.detach(), variance.detach(), total, total)
    else:
        mean, variance = steps.vector(x, running.mean), steps.vector(x, running.variance)
    return reference.normalize(x, mean, (variance + eps).rsqrt(), steps.vector(x, weight, 1.0), steps.vector(x, bias))


def _track(running: Running, mean: Tensor, variance: Tensor, total: Any, at_least: int) -> None:
    if at_least == 1:
        raise ValueError("Expected more than 1 value per channel over all ranks when training.")
    if at_least == 0 or running.mean is None or running.variance is None:
        return
    for kept, value in ((running.mean, mean), (running.variance, reference.unbiased(variance, total))):
        if kept.dtype == value.dtype:
            kept.lerp_(value, running.momentum)
        else:
            kept.copy_(kept.to(value.dtype).lerp(value, running.momentum))
