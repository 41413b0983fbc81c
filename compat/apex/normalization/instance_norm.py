"""Apex's 3-D instance norm. MONAI uses it in place of torch's as soon as it exists, so it is torch's."""

from __future__ import annotations

from typing import Any, Optional

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from apex._composed import Composed
from apogee._runtime.versions import TORCH

_CPU_LACKS_HALVES = TORCH < (2, 2)


def _as(tensor: Optional[Tensor], dtype: torch.dtype) -> Optional[Tensor]:
    return tensor if tensor is None else tensor.to(dtype)


def normalize(
    input: Tensor, weight: Optional[Tensor], bias: Optional[Tensor], running_mean: Optional[Tensor],
    running_var: Optional[Tensor], use_input_stats: bool, momentum: float, eps: float,
    cpu_lacks_halves: bool = _CPU_LACKS_HALVES,
) -> Tensor:  # fmt: skip
    """torch's instance norm, whose result keeps the input's dtype and layout. TorchScript can compile this."""
    if cpu_lacks_halves and not input.is_cuda and input.dtype in [torch.float16, torch.bfloat16]:
        wide = torch.float32
        mean, variance = _as(running_mean, wide), _as(running_var, wide)
        output = functional.instance_norm(
            input.to(wide), mean, variance, _as(weight, wide), _as(bias, wide), use_input_stats, momentum, eps
        ).to(input.dtype)
        if running_mean is not None and running_var is not None and mean is not None and variance is not None:
            running_mean.copy_(mean)
            running_var.copy_(variance)
    else:
        output = functional.instance_norm(
            input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps
        )
    if input.dim() == 5 and not torch.jit.is_tracing() and input.stride(1) == 1 and not input.is_contiguous():
        return output.contiguous(memory_format=torch.channels_last_3d)
    return output


def unless_absent(tensor: Tensor | None) -> Tensor | None:
    """In Apex's Function and extension, a tensor of no dimensions stands for None."""
    return None if tensor is None or tensor.dim() == 0 else tensor


class InstanceNormNVFuserFunction(Composed):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor, running_mean: Tensor, running_var: Tensor,
        use_input_stats: bool, momentum: float, eps: float,
    ) -> Tensor:  # fmt: skip
        weight_, bias_, mean, variance = map(unless_absent, (weight, bias, running_mean, running_var))
        return normalize(input, weight_, bias_, mean, variance, use_input_stats, momentum, eps)


def _volumes(input: Tensor) -> Tensor:
    if input.dim() != 5 and input.dim() != 4:
        raise ValueError(f"expected 5D input (got {input.dim()}D input)")
    return input if input.dim() == 5 else input.unsqueeze(0)


# torch.fx keeps torch's own layer whole, so it must not stumble over the branches of ours.
fx.wrap("normalize")
fx.wrap("_volumes")


class InstanceNorm3dNVFuser(nn.InstanceNorm3d):
    """`nn.InstanceNorm3d`, but a `channels_last_3d` input gives a result in that layout."""

    def forward(self, input: Tensor) -> Tensor:
        momentum = self.momentum
        output = normalize(
            _volumes(input),
            self.weight,
            self.bias,
            self.running_mean,
            self.running_var,
            self.training or not self.track_running_stats,
            momentum if momentum is not None else 0.0,
            self.eps,
        )
        return output.view_as(input)
