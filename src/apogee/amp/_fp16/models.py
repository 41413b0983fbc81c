"""Models that run in float16."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from apogee.amp._convert import convert_network, is_affine_batch_norm


class tofp16(nn.Module):
    """A layer that makes its input float16."""

    def forward(self, input: Tensor) -> Tensor:
        return input.half()


def BN_convert_float(module: nn.Module) -> nn.Module:
    """Make every affine batch norm in `module` float32, and return `module`."""
    for layer in filter(is_affine_batch_norm, module.modules()):
        layer.float()
    return module


def network_to_half(network: nn.Module) -> nn.Sequential:
    """Make `network` float16 in place, with float32 batch norms, and put a cast of the input before it."""
    return nn.Sequential(tofp16(), BN_convert_float(convert_network(network, torch.float16)))


class FP16Model(nn.Module):
    """Makes `network` float16 in place, except for its affine batch norms, and casts its floating inputs."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = convert_network(network, torch.float16)

    def forward(self, *inputs: Any) -> Any:
        return self.network(*(x.half() if isinstance(x, Tensor) and x.is_floating_point() else x for x in inputs))
