"""GroupNorm with an optional SiLU. `stats` holds the mean and 1/std of each sample and group, in pairs."""

from __future__ import annotations

from typing import Optional

import torch
from torch import Tensor


def arithmetic_dtype(x: Tensor, weight: Optional[Tensor], bias: Optional[Tensor]) -> torch.dtype:
    wide = x.dtype == torch.float64
    for parameter in (weight, bias):
        if parameter is not None:
            wide = wide or parameter.dtype == torch.float64
    return torch.float64 if wide else torch.float32


def is_channels_last(x: Tensor) -> bool:
    """Whether the channels are innermost in a dense tensor of any rank, which is not also contiguous."""
    return not x.is_contiguous() and x.movedim(1, -1).is_contiguous()


def channels_last(x: Tensor) -> Tensor:
    last = x.movedim(1, -1)
    return x if last.is_contiguous() else last.contiguous().movedim(-1, 1)


def like_input(result: Tensor, x: Tensor) -> Tensor:
    result = result.to(x.dtype)
    return channels_last(result) if is_channels_last(x) else result.contiguous()


def _grouped(x: Tensor, groups: int, dtype: torch.dtype) -> Tensor:
    """Dimensions: sample, group, channel in the group, position."""
    return x.to(dtype).contiguous().view(x.shape[0], groups, x.shape[1] // groups, x.shape[2:].numel())


def _by_group(parameter: Tensor | None, absent: float, groups: int, dtype: torch.dtype) -> Tensor | float:
    return absent if parameter is None else parameter.to(dtype).view(groups, -1, 1)


def composite(
    x: Tensor, weight: Optional[Tensor], bias: Optional[Tensor], groups: int, eps: float, silu: bool
) -> Tensor:
    """The whole op in torch's own differentiable operators. TorchScript compiles this function."""
    dtype = arithmetic_dtype(x, weight, bias)
    if weight is not None:
        weight = weight.to(dtype)
    if bias is not None:
        bias = bias.to(dtype)
        if weight is None:
            weight = torch.ones_like(bias)  # torch's backward fails on a bias alone
    # On a CPU, torch's channels-last kernel loses a small variance beside a large mean.
    y = torch.group_norm(x.to(dtype).contiguous(), groups, weight, bias, eps)
    return like_input(torch.nn.functional.silu(y) if silu else y, x)


def statistics(x: Tensor, groups: int, eps: float, dtype: torch.dtype) -> Tensor:
    if x.numel() == 0:
        return x.new_zeros(2 * x.shape[0] * groups, dtype=dtype)
    variance, mean = torch.var_mean(_grouped(x, groups, dtype), (2, 3), unbiased=False)
    return torch.stack([mean, torch.rsqrt(variance + eps)], -1).flatten()


def _mean_and_rstd(stats: Tensor, x: Tensor, groups: int) -> tuple[Tensor, ...]:
    return stats.reshape(x.shape[0], groups, 1, 1, 2).unbind(-1)


def forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float, silu: bool
) -> tuple[Tensor, Tensor]:
    dtype = arithmetic_dtype(x, weight, bias)
    wide = x.to(dtype).contiguous()
    stats = statistics(wide, groups, eps, dtype)
    mean, rstd = _mean_and_rstd(stats, x, groups)
    y = (_grouped(wide, groups, dtype) - mean).mul_(rstd * _by_group(weight, 1.0, groups, dtype))
    y += _by_group(bias, 0.0, groups, dtype)
    if silu:
        torch.nn.functional.silu(y, inplace=True)
    # Detached, because autograd forbids in-place changes to a view that a Function returns.
    return like_input(y.view(x.shape), x).detach(), stats


def backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, stats: Tensor, groups: int, silu: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    dtype = stats.dtype
    mean, rstd = _mean_and_rstd(stats, x, groups)
    normed, grad = (_grouped(x, groups, dtype) - mean) * rstd, _grouped(grad, groups, dtype)
    scale = _by_group(weight, 1.0, groups, dtype)
    if silu:
        affine = normed * scale + _by_group(bias, 0.0, groups, dtype)
        gate = torch.sigmoid(affine)
        grad = grad * gate * (1 + affine * (1 - gate))
    total, product = grad.sum(3, keepdim=True), (grad * normed).sum(3, keepdim=True)
    count = normed.shape[2] * normed.shape[3]
    mean_grad, mean_product = ((sums * scale).sum(2, keepdim=True) / count for sums in (total, product))
    x_grad = (grad * scale - mean_grad - normed * mean_product) * rstd
    return (
        like_input(x_grad.reshape(x.shape), x),
        None if weight is None else product.sum(0).flatten().to(weight.dtype),
        None if bias is None else total.sum(0).flatten().to(bias.dtype),
    )
