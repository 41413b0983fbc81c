"""Batch norm over the joined batch of a process group, with one collective in each direction."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from apogee._runtime.tensors import compute_dtype
from apogee._runtime.versions import eager_only
from apogee.ops import batch_norm as steps
from apogee.portable import batch_norm as portable


def sync_batch_norm(
    input: Tensor,
    z: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    eps: float,
    training: bool = True,
    momentum: float = 1.0,
    process_group: Any = None,
    channel_last: bool = False,
    fuse_relu: bool = False,
) -> Tensor:
    """With `training`, use the batch's statistics and update the running ones, if any. Else use the running ones."""
    running = dict(running_mean=running_mean, running_var=running_variance)
    steps.check(input, channel_last, z, weight=weight, bias=bias, **running)
    x = steps.channels_second(input, channel_last)
    if training and group_size(process_group) > 1:
        y = _across_ranks(x, weight, bias, running_mean, running_variance, eps, momentum, process_group)
    else:
        y = _on_this_rank(x, weight, bias, running_mean, running_variance, eps, momentum, training)
    return steps.add_and_rectify(y.reshape(input.shape) if channel_last else y, z, fuse_relu)


def normalize_with_statistics(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    eps: float,
    process_group: Any,
    world_size: int,
) -> Tensor:
    """For a caller that has the mean and the biased variance of `world_size` batches of this size."""
    steps.check(input, False, weight=weight, bias=bias, mean=mean, variance=variance)
    counts = torch.full((int(world_size),), portable.values_per_channel(input), dtype=torch.int32, device=input.device)
    mean, variance = (steps.vector(input, given.detach()).clone() for given in (mean, variance))
    affine = steps.vector(input, weight, 1.0), steps.vector(input, bias)
    return _Normalize.apply(input, *affine, mean, (variance + eps).rsqrt(), counts, eps, process_group)


def group_size(group: Any) -> int:
    size = dist.get_world_size(group) if dist.is_available() and dist.is_initialized() else 1
    if size < 1:
        raise ValueError(f"Rank {dist.get_rank()} is not in the process group of this SyncBatchNorm.")
    return size


def _on_this_rank(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    eps: float,
    momentum: float,
    training: bool,
) -> Tensor:
    """torch's own operator, given the mixes of dtypes that all its versions take."""
    dtype = compute_dtype([x.dtype])
    mean, variance, weight, bias = (t if t is None else t.to(dtype) for t in (running_mean, running_var, weight, bias))
    y = functional.batch_norm(x if x.is_cuda else x.to(dtype), mean, variance, weight, bias, training, momentum, eps)
    for kept, updated in ((running_mean, mean), (running_var, variance)):
        if training and kept is not None and updated is not None and kept.dtype != dtype:
            kept.copy_(updated)
    return y.to(x.dtype)


@eager_only
def _across_ranks(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    eps: float,
    momentum: float,
    group: Any,
) -> Tensor:
    count, channels = portable.values_per_channel(x), x.shape[1]
    with torch.no_grad():
        mean, variance = steps.statistics(x)
        mine = torch.cat([mean, variance, mean.new_full((1,), count)])
        rows = mine.new_empty(group_size(group), len(mine))
        dist.all_gather(list(rows), mine, group)
        counts = rows[:, -1].to(torch.int32)
        mean, variance, total = portable.merge(rows[:, :channels], rows[:, channels:-1], counts)
        at_least = count if count > 1 else int(total)  # only a rank with next to nothing waits for the GPU
        if at_least == 1:
            raise ValueError("Expected more than 1 value per channel over all ranks when training.")
        if at_least == 0:
            mean, variance = torch.zeros_like(mean), torch.ones_like(variance)
        elif running_mean is not None and running_var is not None:
            _update(running_mean, mean, momentum)
            _update(running_var, portable.unbiased(variance, total), momentum)
        inv_std = (variance + eps).rsqrt()
    return _Normalize.apply(x, steps.vector(x, weight, 1.0), steps.vector(x, bias), mean, inv_std, counts, eps, group)


def _update(running: Tensor, value: Tensor, momentum: float) -> None:
    if running.dtype == value.dtype:
        running.lerp_(value, momentum)
    else:
        running.copy_(running.to(value.dtype).lerp(value, momentum))


class _Normalize(torch.autograd.Function):
    """Normalizes by given statistics, and differentiates them as those of the group's batch."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        inv_std: Tensor,
        counts: Tensor,
        eps: float,
        group: Any,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, mean, inv_std, counts)
        ctx.eps, ctx.group = eps, group
        return steps.normalize(x, mean, inv_std, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, inv_std, counts = ctx.saved_tensors
        if torch.is_grad_enabled():  # create_graph: the statistics have to be functions of x
            total = counts.sum().clamp(min=1)
            mean = _Sum.apply(portable.channel_sums(x), ctx.group) / total
            variance = _Sum.apply(portable.channel_sums(portable.centered(x, mean).square()), ctx.group) / total
            inv_std = (variance + ctx.eps).rsqrt()
        plain, weighted, weight_grad, bias_grad = steps.gradient_sums(grad, x, mean, inv_std, weight)
        x_grad = None
        if ctx.needs_input_grad[0]:
            plain, weighted = _Sum.apply(torch.stack([plain, weighted]), ctx.group)
            x_grad = steps.input_gradient(grad, x, mean, inv_std, weight, plain, weighted, counts)
        return (x_grad, weight_grad, bias_grad, *[None] * 5)


class _Sum(torch.autograd.Function):
    """The sum over the ranks, which is its own adjoint."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, part.clone(memory_format=torch.contiguous_format)
        if group_size(group) > 1:
            dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(grad, ctx.group), None
