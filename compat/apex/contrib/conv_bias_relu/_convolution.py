"""A 2-D convolution with a bias, and optionally a frozen scale, a mask and a ReLU, in torch's own operators."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.grad import conv2d_weight

from apogee._ops.dense.operands import cast, cast_target, check_input, check_operand
from apogee._ops.dense.reference import NONE, RELU, activate, activation_gradient, unwrapped, widened_on_old_cpus
from apogee._runtime.versions import TORCH, is_compiling, is_tracing, without_autocast

_convolve = widened_on_old_cpus(unwrapped.conv2d)


def _check(
    x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor | None, mask: Tensor | None, padding: int, stride: int
) -> None:
    check_input(x)
    for name, tensor in (("input", x), ("weight", weight)):
        if tensor.dim() != 4:
            raise RuntimeError(f"The {name} must have four dimensions, not shape {tuple(tensor.shape)}.")
    if padding < 0 or stride < 1:
        raise RuntimeError(f"padding must be at least 0 and stride at least 1, not {padding} and {stride}.")
    channels = weight.shape[0]
    check_operand("weight", weight, (channels, x.shape[1], *weight.shape[2:]), x)
    check_operand("bias", bias, (1, channels, 1, 1), x)
    if scale is not None:
        check_operand("scale", scale, (1, channels, 1, 1), x)
    if mask is not None:
        sides = [(x.shape[dim] + 2 * padding - weight.shape[dim]) // stride + 1 for dim in (2, 3)]
        check_operand("mask", mask, (x.shape[0], channels, *sides), x)


def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor | None,
    mask: Tensor | None,
    padding: int,
    stride: int,
    activation: int,
) -> Tensor:
    mask = None if mask is None else mask.detach().to(x.dtype)
    if is_compiling() or not is_tracing():
        _check(x, weight, bias, scale, mask, padding, stride)
    x = x.contiguous(memory_format=torch.channels_last)
    if scale is None:
        y = _convolve(x, weight, bias.flatten(), stride, padding)
    else:
        y = _convolve(x, weight, None, stride, padding) * scale.detach() + bias.detach()
    y = y if mask is None else y * mask
    return activate(y.contiguous(memory_format=torch.channels_last), activation)


def _cast_forward(x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor | None, *options: Any) -> Tensor:
    dtype = cast_target(x)
    if dtype is not None:
        x, weight, bias, scale = cast(x, dtype), cast(weight, dtype), cast(bias, dtype), cast(scale, dtype)
    return _forward(x, weight, bias, scale, *options)


def conv_bias(x: Tensor, weight: Tensor, bias: Tensor, padding: int, stride: int) -> Tensor:
    return _cast_forward(x, weight, bias, None, None, padding, stride, NONE)


def conv_bias_relu(x: Tensor, weight: Tensor, bias: Tensor, padding: int, stride: int) -> Tensor:
    return _cast_forward(x, weight, bias, None, None, padding, stride, RELU)


def conv_bias_mask_relu(x: Tensor, weight: Tensor, bias: Tensor, mask: Tensor, padding: int, stride: int) -> Tensor:
    return _cast_forward(x, weight, bias, None, mask, padding, stride, RELU)


def conv_frozen_scale_bias_relu(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor, padding: int, stride: int
) -> Tensor:
    return _cast_forward(x, weight, bias, scale, None, padding, stride, RELU)


def node_forward(
    ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor | None, mask: Tensor | None, *options: int
) -> Tensor:
    """The forward pass of an autograd.Function. `options` are the padding, the stride and the activation."""
    y = _cast_forward(x, weight, bias, scale, mask, *options)
    ctx.save_for_backward(x, weight, mask if scale is None else scale, None if options[2] == NONE else y)
    ctx.options = options
    return y


@widened_on_old_cpus
def _input_gradient(grad: Tensor, weight: Tensor, shape: torch.Size, stride: int, padding: int) -> Tensor:
    unread = [(shape[dim] + 2 * padding - weight.shape[dim]) % stride for dim in (2, 3)]
    return unwrapped.conv_transpose2d(grad, weight, None, stride, padding, unread)


@widened_on_old_cpus
def _weight_gradient(grad: Tensor, x: Tensor, shape: torch.Size, stride: int, padding: int) -> Tensor:
    if TORCH >= (1, 13):
        return conv2d_weight(x, shape, grad, stride, padding)
    swapped = unwrapped.conv2d(x.transpose(0, 1), grad.transpose(0, 1), None, 1, padding, stride)
    return swapped.transpose(0, 1)[:, :, : shape[2], : shape[3]]


def node_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor]:
    """The gradients of the input, the weight and a bias that is not frozen."""
    x, weight, factor, y = ctx.saved_tensors
    padding, stride, activation = ctx.options
    x_grad = weight_grad = None
    with without_autocast(x.device.type):
        grad = grad if y is None else activation_gradient(grad, y, activation)
        grad = grad if factor is None else grad * factor.detach().to(grad.dtype)
        if ctx.needs_input_grad[0]:
            x_grad = _input_gradient(grad, weight.to(grad.dtype), x.shape, stride, padding)
        if ctx.needs_input_grad[1]:
            weight_grad = _weight_gradient(grad, x.to(grad.dtype), weight.shape, stride, padding)
        return x_grad, weight_grad, unwrapped.sum(grad, (0, 2, 3), True)
