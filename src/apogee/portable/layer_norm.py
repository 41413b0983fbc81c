"""LayerNorm (Ba et al., 2016) and RMSNorm (Zhang and Sennrich, 2019), which skips the centring."""

# TorchScript compiles `normalize` and its helpers, and older versions read only typing's spellings.
# ruff: noqa: UP006

from __future__ import annotations

from typing import List, Optional, Sequence, Tuple

import torch
from torch import Tensor

from apogee._runtime.tensors import is_plain
from apogee._runtime.versions import is_compiling


def normalize(
    x: Tensor,
    weight: Optional[Tensor],
    bias: Optional[Tensor],
    shape: List[int],
    eps: float,
    rms: bool,
    out_dtype: torch.dtype,
) -> Tensor:
    """The norm over the trailing dimensions `shape`, in operators that every exporter and transform knows."""
    if not rms and x.is_cuda and _has_dtype(weight, x.dtype) and _has_dtype(bias, x.dtype) and out_dtype == x.dtype:
        return torch.layer_norm(x, shape, weight, bias, eps).to(out_dtype)  # autocast may have widened it
    x, weight, bias = _widen(x, weight, bias)
    if rms:
        return _affine(_standardize(x, len(shape), eps, rms)[0], weight, bias).to(out_dtype).contiguous()
    return torch.layer_norm(x, shape, weight, bias, eps).to(out_dtype)


def forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool, out_dtype: torch.dtype, width: int
) -> tuple[Tensor, Tensor | None, Tensor]:
    """y, and the mean and the inverse standard deviation of each row of `width` elements."""
    shape = trailing_shape(x.shape, width)
    x, weight, bias = _widen(x, _reshape(weight, shape), _reshape(bias, shape))
    if rms or x.numel() == 0:
        normal, invvar = _standardize(x, len(shape), eps, rms)
        y, mean = _affine(normal, weight, bias), None if rms else torch.zeros_like(invvar)
    else:
        y, mean, invvar = torch.native_layer_norm(x, shape, weight, bias, eps)
    return y.to(out_dtype).contiguous(), None if mean is None else mean.flatten(), invvar.flatten()


def backward(
    dy: Tensor,
    saved: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    rms: bool,
    from_output: bool,
    dx_dtype: torch.dtype,
    width: int,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of x, the weight and the bias. `saved` is y if `from_output`, else x."""
    wide, shape = invvar.dtype, (invvar.numel(), width)
    grad, rows, invvar = dy.to(wide).reshape(shape), saved.to(wide).reshape(shape), invvar.unsqueeze(1)
    scale, shift = _cast(weight, wide), _cast(bias, wide)
    mean = None if mean is None else mean.unsqueeze(1)
    native = not (rms or from_output or weight is None or torch.is_grad_enabled() or is_compiling())
    if native and is_plain(dy) and dy.numel() > 0:
        dx, dweight, dbias = torch.ops.aten.native_layer_norm_backward(
            grad.contiguous(), rows.contiguous(), [width], mean, invvar, scale, shift, [True, True, bias is not None]
        )
    else:
        if from_output:
            normal = undo_affine(rows, scale, shift, eps)
        elif torch.is_grad_enabled():  # higher derivatives need the statistics as functions of x
            normal, invvar = _standardize(rows, 1, eps, rms)
        else:
            normal = (rows if mean is None else rows - mean) * invvar
        dnormal = grad if scale is None else grad * scale
        dx = dnormal - normal * (dnormal * normal).mean(1, keepdim=True)
        dx = (dx if rms else dx - dnormal.mean(1, keepdim=True)) * invvar
        dweight = None if weight is None else (grad * normal).sum(0)
        dbias = None if bias is None else grad.sum(0)
    return (
        dx.to(dx_dtype).contiguous().reshape(dy.shape),
        None if weight is None else dweight.to(weight.dtype),
        None if bias is None else dbias.to(bias.dtype),
    )


def backward_of_invvar(
    dinvvar: Tensor, y: Tensor, invvar: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, width: int
) -> Tensor:
    """What reaches x through the inverse standard deviation, in a second derivative that is computed from y."""
    rows, weight, bias = _widen(y.reshape(invvar.numel(), width), weight, bias)
    factor = dinvvar * invvar * invvar / -width
    return (undo_affine(rows, weight, bias, eps) * factor.unsqueeze(1)).reshape(y.shape)


def undo_affine(y: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """The standardized rows, but for the columns whose weight is below `eps` in magnitude, which stay finite."""
    y = y if bias is None else y - bias
    return y if weight is None else y / torch.where(weight < 0, weight.clamp(max=-eps), weight.clamp(min=eps))


def trailing_shape(shape: Sequence[int], width: int) -> list[int]:
    """The fewest trailing dimensions that hold `width` elements."""
    count = 1
    for start in reversed(range(len(shape))):
        count *= shape[start]
        if count == width:
            return list(shape[start:])
    raise RuntimeError(f"The trailing dimensions of the input's shape {list(shape)} do not multiply to {width}.")


def _standardize(x: Tensor, rank: int, eps: float, rms: bool) -> Tuple[Tensor, Tensor]:
    dims = [dim - rank for dim in range(rank)]
    centred = x if rms else x - x.mean(dims, keepdim=True)
    invvar = torch.rsqrt((centred * centred).mean(dims, keepdim=True) + eps)
    return centred * invvar, invvar


def _affine(normal: Tensor, weight: Optional[Tensor], bias: Optional[Tensor]) -> Tensor:
    scaled = normal if weight is None else normal * weight
    return scaled if bias is None else scaled + bias


def _widen(
    x: Tensor, weight: Optional[Tensor], bias: Optional[Tensor]
) -> Tuple[Tensor, Optional[Tensor], Optional[Tensor]]:
    wide = torch.float32
    for operand in (x, weight, bias):
        if operand is not None and operand.dtype == torch.float64:
            wide = torch.float64
    return x.to(wide), _cast(weight, wide), _cast(bias, wide)


def _cast(tensor: Optional[Tensor], dtype: torch.dtype) -> Optional[Tensor]:
    return tensor if tensor is None else tensor.to(dtype)


def _has_dtype(tensor: Optional[Tensor], dtype: torch.dtype) -> bool:
    return tensor is None or tensor.dtype == dtype


def _reshape(tensor: Tensor | None, shape: list[int]) -> Tensor | None:
    return None if tensor is None else tensor.reshape(shape)
