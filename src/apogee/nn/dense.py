"""Dense layers. Weights start as those of `torch.nn.Linear` do, and biases at zero."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from apogee.ops.dense import dense, dense_gelu_dense


def _reset(weight: Tensor, bias: Tensor | None) -> None:
    bound = 1 / math.sqrt(max(weight.shape[1], 1))
    nn.init.uniform_(weight, -bound, bound)
    if bias is not None:
        nn.init.zeros_(bias)


def _bias(features: int, wanted: bool) -> nn.Parameter | None:
    return nn.Parameter(torch.empty(features)) if wanted else None


class FusedDense(nn.Module):
    """input @ weight.T + bias."""

    bias: Tensor | None

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight = nn.Parameter(torch.empty(out_features, in_features))
        self.register_parameter("bias", _bias(out_features, bias))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _reset(self.weight, self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return dense(input, self.weight, self.bias)


class FusedDenseGeluDense(nn.Module):
    """Two dense layers around the tanh approximation of GELU."""

    bias1: Tensor | None
    bias2: Tensor | None

    def __init__(self, in_features: int, intermediate_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.intermediate_features = intermediate_features
        self.weight1 = nn.Parameter(torch.empty(intermediate_features, in_features))
        self.register_parameter("bias1", _bias(intermediate_features, bias))
        self.weight2 = nn.Parameter(torch.empty(out_features, intermediate_features))
        self.register_parameter("bias2", _bias(out_features, bias))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _reset(self.weight1, self.bias1)
        _reset(self.weight2, self.bias2)

    def forward(self, input: Tensor) -> Tensor:
        return dense_gelu_dense(input, self.weight1, self.bias1, self.weight2, self.bias2)
