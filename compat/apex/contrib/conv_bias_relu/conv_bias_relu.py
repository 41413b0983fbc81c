"""Apex's fused convolutions, and the autograd Functions with the same arguments."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex.contrib.conv_bias_relu import _convolution as _ops

ConvBias = _ops.conv_bias
ConvBiasReLU = _ops.conv_bias_relu
ConvBiasMaskReLU = _ops.conv_bias_mask_relu
ConvFrozenScaleBiasReLU = _ops.conv_frozen_scale_bias_relu


class ConvBias_(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, padding: int, stride: int) -> Tensor:
        return _ops.node_forward(ctx, x, weight, bias, None, None, padding, stride, _ops.NONE)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return (*_ops.node_backward(ctx, grads[0]), None, None)


class ConvBiasReLU_(ConvBias_):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, padding: int, stride: int) -> Tensor:
        return _ops.node_forward(ctx, x, weight, bias, None, None, padding, stride, _ops.RELU)


class ConvBiasMaskReLU_(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, mask: Tensor, padding: int, stride: int) -> Tensor:
        return _ops.node_forward(ctx, x, weight, bias, None, mask, padding, stride, _ops.RELU)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return (*_ops.node_backward(ctx, grads[0]), None, None, None)


class ConvFrozenScaleBiasReLU_(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor, padding: int, stride: int) -> Tensor:
        return _ops.node_forward(ctx, x, weight, bias, scale, None, padding, stride, _ops.RELU)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return (*_ops.node_backward(ctx, grads[0])[:2], None, None, None, None)
