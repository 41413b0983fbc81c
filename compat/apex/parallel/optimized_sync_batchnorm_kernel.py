from __future__ import annotations

from typing import Any

from torch import Tensor

from apogee._ops import batch_norm as _op


class SyncBatchnormFunction:
    @staticmethod
    def apply(
        input: Tensor,
        z: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor | None,
        running_variance: Tensor | None,
        eps: float,
        track_running_stats: bool = True,
        momentum: float = 1.0,
        process_group: Any = None,
        channel_last: bool = False,
        fuse_relu: bool = False,
    ) -> Tensor:
        """`track_running_stats` means to use the batch's statistics, and to update the running ones."""
        running = _op.Running(running_mean, running_variance, momentum)
        options = (eps, track_running_stats, process_group, channel_last, fuse_relu)
        return _op.batch_norm(input, z, weight, bias, running, *options)
