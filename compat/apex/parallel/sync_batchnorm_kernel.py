from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apogee._ops import batch_norm as _op
from apogee._ops.batch_norm import derivatives as _derivatives
from apogee._ops.batch_norm import reference as _reference
from apogee._ops.batch_norm import steps as _steps
from apogee._runtime import collectives as _collectives


class SyncBatchnormFunction:
    @staticmethod
    def apply(
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor,
        running_variance: Tensor,
        eps: float,
        process_group: Any,
        world_size: int,
    ) -> Tensor:
        """For a caller that has the mean and the biased variance of `world_size` batches of this size."""
        _steps.check(input, False, weight=weight, bias=bias, mean=running_mean, variance=running_variance)
        group, count = _op.company(process_group), _reference.values_per_channel(input)
        if group is not _op.ALONE:
            _collectives.announce()
        counts = torch.full((int(world_size),), count, dtype=torch.int32, device=input.device)
        mean, variance = (_steps.vector(input, given.detach()).clone() for given in (running_mean, running_variance))
        affine = _steps.vector(input, weight, 1.0), _steps.vector(input, bias)
        return _derivatives.Normalize.apply(input, *affine, mean, (variance + eps).rsqrt(), counts, eps, group)
