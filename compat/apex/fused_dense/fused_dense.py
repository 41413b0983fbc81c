"""Dense layers. Weights start as those of `torch.nn.Linear` do, and biases at zero."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from apex.fused_dense import _chains
from apogee._ops import dense as _op
from apogee._ops.dense import chain as _chain
from apogee._ops.dense import operands as _operands


class FusedDenseFunc(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _chain.record(ctx, input, (weight,), (bias,), _chains.ALONE)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return tuple(_chain.gradients(ctx, grads[0], ctx.needs_input_grad))


class DenseNoBiasFunc(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor) -> Tensor:
        return _chain.record(ctx, input, (weight,), (None,), _chains.ALONE)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return tuple(_chain.gradients(ctx, grads[0], (*ctx.needs_input_grad, False))[:2])


class FusedDenseGeluDenseFunc(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight1: Tensor, bias1: Tensor | None, weight2: Tensor, bias2: Tensor | None
    ) -> Tensor:
        return _chain.record(ctx, input, (weight1, weight2), (bias1, bias2), _op.AROUND_GELU)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return _chains.swap_middle(_chain.gradients(ctx, grads[0], _chains.swap_middle(ctx.needs_input_grad)))


def _fused_dense(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """No module vouches for these parameters, and torch would broadcast some wrong shapes."""
    return _op.by_formula(*_operands.prepared(input, (weight,), (bias,)), _chains.ALONE)


_dense_no_bias = _fused_dense


def _fused_dense_gelu_dense(input: Tensor, weight1: Tensor, bias1: Tensor, weight2: Tensor, bias2: Tensor) -> Tensor:
    x, weights, biases = _operands.prepared(input, (weight1, weight2), (bias1, bias2))
    _operands.check_layers(x, weights, biases)
    return _op.dense_gelu_dense(x, weights[0], biases[0], weights[1], biases[1])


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
        return _op.dense(input, self.weight, self.bias)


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
        return _op.dense_gelu_dense(input, self.weight1, self.bias1, self.weight2, self.bias2)
