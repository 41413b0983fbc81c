"""GroupNorm (Wu and He, 2018) and an optional SiLU. `stats` has each group's mean and inverse deviation, in pairs."""

from __future__ import annotations

from typing import Any, Optional  # TorchScript compiles `by_operator`, and older versions read only typing's spellings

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


def _like_input(result: Tensor, x: Tensor) -> Tensor:
    result = result.to(x.dtype)
    if is_channels_last(x):
        return result.movedim(1, -1).contiguous().movedim(-1, 1)
    return result.contiguous()


def by_operator(
    x: Tensor, weight: Optional[Tensor], bias: Optional[Tensor], groups: int, eps: float, silu: bool
) -> Tensor:
    """Around torch's own GroupNorm, which exporters know."""
    dtype = arithmetic_dtype(x, weight, bias)
    if weight is not None:
        weight = weight.to(dtype)
    if bias is not None:
        bias = bias.to(dtype)
        if weight is None:
            weight = torch.ones_like(bias)  # torch's backward fails on a bias alone
    # On a CPU, torch's channels-last kernel loses a small variance beside a large mean.
    y = torch.group_norm(x.to(dtype).contiguous(), groups, weight, bias, eps)
    return _like_input(torch.nn.functional.silu(y) if silu else y, x)


def spelt_out(x: Tensor, weight: Any, bias: Any, groups: int, eps: float, silu: bool) -> Tensor:
    dtype = arithmetic_dtype(x, weight, bias)
    wide = _grouped(x, groups, dtype)
    centred = wide - wide.mean((2, 3), keepdim=True)
    normal = centred * torch.rsqrt((centred * centred).mean((2, 3), keepdim=True) + eps)
    y = normal * _by_group(weight, 1.0, groups, dtype) + _by_group(bias, 0.0, groups, dtype)
    return _like_input((y * torch.sigmoid(y) if silu else y).reshape(x.shape), x)


def forward(x: Tensor, weight: Any, bias: Any, groups: int, eps: float, silu: bool) -> tuple[Tensor, Tensor]:
    dtype = arithmetic_dtype(x, weight, bias)
    wide = _grouped(x, groups, dtype)
    if x.numel() == 0:
        return _like_input(torch.empty_like(x), x), wide.new_zeros(2 * x.shape[0] * groups)
    variance, mean = torch.var_mean(wide, (2, 3), unbiased=False, keepdim=True)
    invvar = torch.rsqrt(variance + eps)
    y = (wide - mean).mul_(invvar * _by_group(weight, 1.0, groups, dtype)).add_(_by_group(bias, 0.0, groups, dtype))
    y = torch.nn.functional.silu(y, inplace=True) if silu else y
    return _like_input(y.view(x.shape), x), torch.stack([mean, invvar], -1).flatten()


def backward(
    dy: Tensor, x: Tensor, weight: Any, bias: Any, stats: Tensor,
    groups: int, silu: bool, sums_weight: bool, sums_bias: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:  # fmt: skip
    dtype = stats.dtype
    mean, invvar = stats.reshape(x.shape[0], groups, 1, 1, 2).unbind(-1)
    normal, grad = (_grouped(x, groups, dtype) - mean) * invvar, _grouped(dy, groups, dtype)
    scale = _by_group(weight, 1.0, groups, dtype)
    if silu:
        affine = normal * scale + _by_group(bias, 0.0, groups, dtype)
        gate = torch.sigmoid(affine)
        grad = grad * gate * (1 + affine * (1 - gate))
    total, product = grad.sum(3, keepdim=True), (grad * normal).sum(3, keepdim=True)
    count = normal.shape[2] * normal.shape[3]
    level, along = ((sums * scale).sum(2, keepdim=True) / count for sums in (total, product))
    dx = (grad * scale - level - normal * along) * invvar
    return (
        _like_input(dx.reshape(x.shape), x),
        product.sum(0).reshape(weight.shape).to(weight.dtype) if sums_weight else None,
        total.sum(0).reshape(bias.shape).to(bias.dtype) if sums_bias else None,
    )


def _grouped(x: Tensor, groups: int, dtype: torch.dtype) -> Tensor:
    """Dimensions: sample, group, channel in the group, position."""
    positions = 1
    for size in x.shape[2:]:  # `Size.numel` would fix the sizes of a compiled graph
        positions *= size
    return x.to(dtype).contiguous().view(x.shape[0], groups, x.shape[1] // groups, positions)


def _by_group(parameter: Tensor | None, absent: float, groups: int, dtype: torch.dtype) -> Tensor | float:
    return absent if parameter is None else parameter.to(dtype).view(groups, parameter.shape[0] // groups, 1)
