"""Apex's extension behind InstanceNorm3dNVFuser. With `channels_last`, tensors come and go as [N, ..., C]."""

from __future__ import annotations

import torch
from torch import Tensor

from apex.normalization.instance_norm import normalize, unless_absent
from apogee._runtime.tensors import compute_dtype


def _channels_second(tensor: Tensor, channels_last: bool) -> Tensor:
    return tensor.movedim(-1, 1) if channels_last else tensor


def _as_given(tensor: Tensor, channels_last: bool) -> Tensor:
    return (tensor.movedim(1, -1) if channels_last else tensor).contiguous()


@torch.no_grad()
def forward(
    input: Tensor, weight: Tensor, bias: Tensor, running_mean: Tensor, running_var: Tensor, use_input_stats: bool,
    momentum: float, eps: float, channels_last: bool = False,
) -> list[Tensor]:  # fmt: skip
    """The result, and the mean and 1 / sqrt(variance + eps) as [N, C]. It updates the running statistics."""
    x, dtype = _channels_second(input, channels_last), compute_dtype([input.dtype])
    scale, shift, kept_mean, kept_variance = map(unless_absent, (weight, bias, running_mean, running_var))
    y = normalize(x, scale, shift, kept_mean, kept_variance, use_input_stats, momentum, eps)
    if use_input_stats:
        variance, mean = torch.var_mean(x.to(dtype).flatten(2), 2, unbiased=False)
    else:
        variance, mean = (each.to(dtype).repeat(len(x), 1) for each in (running_var, running_mean))
    return [_as_given(y, channels_last), mean, (variance + eps).rsqrt()]


@torch.no_grad()
def backward(
    input: Tensor, grad_output: Tensor, weight: Tensor, running_mean: Tensor, running_var: Tensor, save_mean: Tensor,
    save_invstd: Tensor, use_input_stats: bool, eps: float, channels_last: bool = False,
) -> list[Tensor]:  # fmt: skip
    """The gradients of the input, the weight and the bias."""
    shape, invstd = _channels_second(input, channels_last).shape, save_invstd[:, :, None]
    x, grad = (_channels_second(each, channels_last).to(invstd.dtype).flatten(2) for each in (input, grad_output))
    normalized = (x - save_mean[:, :, None]) * invstd
    plain, weighted = grad.sum(2, True), (grad * normalized).sum(2, True)
    if use_input_stats:
        grad = grad - (plain + normalized * weighted) / x.shape[2]
    scale = unless_absent(weight)
    input_grad = (grad * (invstd if scale is None else invstd * scale[:, None])).to(input.dtype).reshape(shape)
    sums = [total.sum((0, 2)).to(input.dtype if scale is None else scale.dtype) for total in (weighted, plain)]
    return [_as_given(input_grad, channels_last), *sums]
