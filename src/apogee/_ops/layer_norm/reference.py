"""LayerNorm (Ba et al., 2016) and RMSNorm (Zhang and Sennrich, 2019), which skips the centring."""

# TorchScript compiles `normalize` and its helpers, and older versions read only typing's spellings.
# ruff: noqa: UP006

from __future__ import annotations

from typing import Any, List, Optional, Sequence, Tuple

import torch
from torch import Tensor

from apogee._runtime.tensors import is_plain
from apogee._runtime.versions import is_compiling


def width_of_rows(shape: Sequence[int]) -> int:
    width = 1
    for size in shape:
        width *= size
    return width


def least_divisor(eps: float) -> float:
    """What a smaller weight counts as when the output is divided by it, so that the gradients stay finite."""
    return max(eps, 1e-30)


def normalize(
    x: Tensor,
    weight: Optional[Tensor],
    bias: Optional[Tensor],
    shape: List[int],
    eps: float,
    rms: bool,
    plus_one: bool,
    dtype: torch.dtype,
    spelt_out: bool = False,
) -> Tensor:
    """The norm over the trailing dimensions `shape`. Unless `spelt_out`, exporters see one LayerNorm."""
    is_uniform = _has_dtype(weight, x.dtype) and _has_dtype(bias, x.dtype) and dtype == x.dtype
    if not (x.is_cuda and is_uniform) or rms or plus_one or spelt_out:
        x, weight, bias = _widen(x, weight, bias, plus_one)
    if rms or spelt_out:
        return _affine(_standardize(x, len(shape), eps, rms)[0], weight, bias).to(dtype).contiguous()
    return torch.layer_norm(x, shape, weight, bias, eps).to(dtype)


def forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None,
    shape: Sequence[int], eps: float, rms: bool, plus_one: bool, dtype: torch.dtype, input_dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor | None]:  # fmt: skip
    """y, and each row's inverse standard deviation and mean."""
    x, weight, bias = _widen(x, weight, bias, plus_one)
    if rms or x.numel() == 0:
        normal, invvar = _standardize(x, len(shape), eps, rms)
        y, mean = _affine(normal, weight, bias), None if rms else torch.zeros_like(invvar)
    else:
        y, mean, invvar = torch.native_layer_norm(x, shape, weight, bias, eps)
    return y.to(dtype).contiguous(), invvar.flatten(), None if mean is None else mean.flatten()


def backward(
    dy: Tensor, saved: Tensor, weight: Any, bias: Any, invvar: Tensor, mean: Tensor | None,
    shape: Sequence[int], eps: float, rms: bool, plus_one: bool, dtype: torch.dtype, from_output: bool,
    sums_weight: bool, sums_bias: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:  # fmt: skip
    """The gradients of x, in `dtype`, and of the weight and the bias. `saved` is y if `from_output`, else x."""
    width, invvar = width_of_rows(shape), invvar.unsqueeze(1)
    grad, rows = (each.to(invvar.dtype).reshape(invvar.shape[0], width) for each in (dy, saved))
    scale, shift = (each if each is None else each.to(invvar.dtype).reshape(width) for each in (weight, bias))
    scale, mean = scale + 1 if plus_one and scale is not None else scale, None if mean is None else mean.unsqueeze(1)
    if not (rms or from_output or weight is None or is_compiling()) and is_plain(dy) and dy.numel() > 0:
        dx, dweight, dbias = torch.ops.aten.native_layer_norm_backward(
            grad.contiguous(), rows.contiguous(), [width], mean.contiguous(), invvar.contiguous(),  # type: ignore[union-attr]
            scale, shift, [True, sums_weight, sums_bias],
        )  # fmt: skip
    else:
        if from_output:
            normal = _undo_affine(rows, scale, shift, eps)
        else:
            normal = (rows if mean is None else rows - mean) * invvar
        dnormal = grad if scale is None else grad * scale
        dx = dnormal - normal * (dnormal * normal).mean(1, keepdim=True)
        dx = (dx if rms else dx - dnormal.mean(1, keepdim=True)) * invvar
        dweight, dbias = (grad * normal).sum(0) if sums_weight else None, grad.sum(0) if sums_bias else None
    return (
        dx.to(dtype).contiguous().reshape(dy.shape),
        dweight.to(weight.dtype).reshape(shape) if sums_weight else None,
        dbias.to(bias.dtype).reshape(shape) if sums_bias else None,
    )


def backward_of_invvar(
    dinvvar: Tensor, y: Tensor, weight: Any, bias: Any, invvar: Tensor, shape: Sequence[int], eps: float, plus_one: bool
) -> Tensor:
    """What reaches x through the inverse standard deviation, in a second derivative that is computed from y."""
    factors = dinvvar * invvar * invvar / -width_of_rows(shape)
    normal = _undo_affine(*_widen(y, weight, bias, plus_one), eps)
    return normal * factors.reshape(*y.shape[: -len(shape)], *[1] * len(shape))


def _undo_affine(y: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    y, least = y if bias is None else y - bias, least_divisor(eps)
    return y if weight is None else y / torch.where(weight < 0, weight.clamp(max=-least), weight.clamp(min=least))


def _standardize(x: Tensor, rank: int, eps: float, rms: bool) -> Tuple[Tensor, Tensor]:
    dims = [dim - rank for dim in range(rank)]
    centred = x if rms else x - x.mean(dims, keepdim=True)
    invvar = torch.rsqrt((centred * centred).mean(dims, keepdim=True) + eps)
    return centred * invvar, invvar


def _affine(normal: Tensor, weight: Optional[Tensor], bias: Optional[Tensor]) -> Tensor:
    scaled = normal if weight is None else normal * weight
    return scaled if bias is None else scaled + bias


def _widen(
    x: Tensor, weight: Optional[Tensor], bias: Optional[Tensor], plus_one: bool
) -> Tuple[Tensor, Optional[Tensor], Optional[Tensor]]:
    wide = torch.float32
    for operand in (x, weight, bias):
        if operand is not None and operand.dtype == torch.float64:
            wide = torch.float64
    if weight is not None:
        weight = weight.to(wide) + 1 if plus_one else weight.to(wide)
    return x.to(wide), weight, bias if bias is None else bias.to(wide)


def _has_dtype(tensor: Optional[Tensor], dtype: torch.dtype) -> bool:
    return tensor is None or tensor.dtype == dtype
