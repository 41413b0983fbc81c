from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

from apex.contrib._group_batch_norm import GroupBatchNorm
from apogee._runtime.versions import autocast_dtype


class GroupBatchNorm2d(GroupBatchNorm):
    """`nn.BatchNorm2d` on the joined batch of `group_size` consecutive ranks. If that is above 1, all must build it."""

    def __init__(
        self,
        num_features: int,
        group_size: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__(num_features, group_size, eps, momentum, affine, track_running_stats)
        self.group_size = group_size
        self.group_id, self.group_rank = divmod(
            dist.get_rank() if dist.is_available() and dist.is_initialized() else 0, group_size
        )

    @property
    def minibatch_inv_var(self) -> Tensor:
        """1 / sqrt(variance + eps) of the last training batch."""
        return self._inverse_deviation

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        dtype = None if input.dtype is torch.float64 else autocast_dtype(input.device.type)
        return self._normalize(input if dtype is None else input.to(dtype), self.group_size)
