"""Batch norm over runs of consecutive ranks, which also shows the statistics of its last batch."""

from __future__ import annotations

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from apex.parallel import create_syncbn_process_group
from apex.parallel.optimized_sync_batchnorm_kernel import SyncBatchnormFunction
from apogee._runtime.tensors import compute_dtype

# By world and size. A model has dozens of these layers, and each process group costs threads or GPU memory.
_process_groups: weakref.WeakKeyDictionary[Any, dict[int, Any]] = weakref.WeakKeyDictionary()


def _process_group(size: int) -> Any:
    """The first call for a size is a collective one."""
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(f"A batch norm over {size} ranks needs torch.distributed.init_process_group first.")
    known = _process_groups.setdefault(dist.group.WORLD, {dist.get_world_size(): None})
    if size not in known:
        known[size] = create_syncbn_process_group(size)
    return known[size]


class GroupBatchNorm(_BatchNorm):
    minibatch_mean: Tensor

    def __init__(self, num_features: int, group_size: int, *options: Any) -> None:
        super().__init__(num_features, *options)
        if group_size < 1:
            raise AssertionError(f"The group size must be at least 1, not {group_size}.")
        if group_size > 1:
            _process_group(group_size)
        self.minibatch_mean, self._inverse_deviation = torch.zeros(num_features), torch.ones(num_features)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() != 4:
            raise ValueError(f"expected 4D input (got {input.dim()}D input)")

    def _normalize(self, x: Tensor, group_size: int) -> Tensor:
        """For [N, C, H, W] in any layout."""
        if x.shape[1] != self.num_features:
            raise RuntimeError(f"The input has {x.shape[1]} channels, and this norm {self.num_features}.")
        tracks = self.training and self.track_running_stats and self.num_batches_tracked is not None
        momentum = self.momentum
        if momentum is None:
            momentum = 1 / (int(self.num_batches_tracked) + 1) if tracks else 0.0  # type: ignore[arg-type]
        running: list[Any] = [self.running_mean, self.running_var] if tracks or not self.training else [None, None]
        uses_batch = self.training or running[0] is None
        dtype = compute_dtype([x.dtype])
        wide = [each if each is None else each.to(dtype) for each in (self.weight, self.bias, *running)]
        if uses_batch and group_size > 1:
            y = self._across_ranks(x, wide, momentum, _process_group(group_size))
        else:
            y = self._on_this_rank(x, wide, momentum, uses_batch)
        if tracks:
            for kept, updated in zip(running, wide[2:]):
                if updated is not kept:
                    kept.copy_(updated)
            self.num_batches_tracked.add_(1)  # type: ignore[union-attr]
        return y

    def _on_this_rank(self, x: Tensor, operands: list[Any], momentum: float, uses_batch: bool) -> Tensor:
        weight, bias, running_mean, running_var = operands
        taken = x if x.is_cuda else x.to(compute_dtype([x.dtype]))  # older torches mix dtypes only on a GPU
        if not uses_batch or x.numel() <= self.num_features:  # torch judges a batch of at most one value
            y = functional.batch_norm(taken, running_mean, running_var, weight, bias, uses_batch, momentum, self.eps)
            return y.to(x.dtype)
        # This is what torch's batch_norm runs, before it drops the statistics.
        y, mean, inverse_deviation, *_ = torch._batch_norm_impl_index(
            taken, weight, bias, running_mean, running_var, True, momentum, self.eps, torch.backends.cudnn.enabled
        )
        self.minibatch_mean, self._inverse_deviation = mean.detach(), inverse_deviation.detach()
        return y.to(x.dtype)

    def _across_ranks(self, x: Tensor, operands: list[Any], momentum: float, group: Any) -> Tensor:
        weight, bias, running_mean, running_var = operands
        count = torch.full((1,), x.numel() // self.num_features, dtype=torch.int64, device=x.device)
        counting = dist.all_reduce(count, group=group, async_op=True)
        # With a momentum of 1, these become the batch's mean and unbiased variance.
        mean, variance = (x.new_zeros(self.num_features, dtype=compute_dtype([x.dtype])) for _ in range(2))
        y = SyncBatchnormFunction.apply(x, None, weight, bias, mean, variance, self.eps, True, 1.0, group)
        counting.wait()
        values = count.to(mean.dtype)
        if running_mean is not None:
            share = momentum * values.clamp(max=1)  # an empty batch changes nothing
            running_mean.lerp_(mean, share)
            running_var.lerp_(variance, share)
        biased = variance * (1 - 1 / values.clamp(min=1))
        self.minibatch_mean, self._inverse_deviation = mean, (biased + self.eps).rsqrt()
        return y
