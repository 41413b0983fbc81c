"""Sigmoid focal loss. The backward works from the logits again, because 16 bits cannot hold most unscaled slopes."""

from typing import Optional

import torch
import triton
import triton.language as tl
from torch import Tensor

from apogee._runtime.tensors import compute_dtype
from apogee.kernels.cross_entropy import exp
from apogee.kernels.launcher import Kernel, triton_dtype
from apogee.kernels.scalars import scalar

_BLOCK, _WARPS = 2048, 4
_IGNORED = tl.constexpr(-2)


@triton.jit
def log1p(x):
    """For x in [0, 1], by the series of 2 atanh(x / (2 + x)), which keeps the digits of a tiny x."""
    ratio = x / (2 + x)
    series = tl.zeros_like(x)
    for power in tl.static_range(33 if x.dtype == tl.float64 else 13, 0, -2):
        series = series * (ratio * ratio) + 2.0 / power
    return ratio * series


@Kernel
def focal_loss_kernel(
    grad_ptr, logits_ptr, targets_ptr, result_ptr, count, classes, alpha_arg, rest_arg, gamma_arg, shift_arg,
    WIDTH: tl.constexpr, VECTOR: tl.constexpr, BLOCK: tl.constexpr, FLOAT: tl.constexpr,
):  # fmt: skip
    """The sum of each block's terms, or with `grad_ptr` their gradients. VECTOR divides WIDTH."""
    start = tl.program_id(0).to(tl.int64) * BLOCK
    left = (tl.minimum(count - start, BLOCK) // VECTOR).to(tl.int32)
    vectors = tl.arange(0, BLOCK // VECTOR)[:, None]
    within = tl.arange(0, VECTOR)[None, :]
    offsets, inside = start + (vectors * VECTOR + within), vectors < left
    x = tl.load(logits_ptr + offsets, inside, other=0.0).to(FLOAT)
    positions = (start % WIDTH).to(tl.int32) + vectors * VECTOR  # from the start of the block's first row
    targets = tl.load(targets_ptr + start // WIDTH + positions // WIDTH, inside, other=_IGNORED)
    validity = tl.where((targets >= _IGNORED) & (targets < classes), 1.0, float("nan")).to(FLOAT)
    columns = positions % WIDTH + within
    positive, used = columns == targets.to(tl.int32), (columns < classes) & (targets != _IGNORED)

    gamma, shift = scalar(gamma_arg, FLOAT), scalar(shift_arg, FLOAT)
    u = tl.where(positive, -x, x)
    odds = exp(-tl.abs(u))
    excess = log1p(odds)  # of softplus over relu
    weights = tl.where(positive, scalar(alpha_arg, FLOAT), scalar(rest_arg, FLOAT)) * validity
    weights *= exp(gamma * (tl.minimum(u, 0.0) - excess))
    entropies = tl.maximum(u, 0.0) + excess - shift * u
    if grad_ptr is None:
        tl.store(result_ptr + tl.program_id(0), tl.sum(tl.where(used, weights * entropies, 0.0)))
    else:
        larger = 1 / (1 + odds)
        sigmoid, complement = tl.where(u > 0, larger, larger * odds), tl.where(u > 0, larger * odds, larger)
        slopes = tl.load(grad_ptr).to(FLOAT) * weights * (gamma * complement * entropies + sigmoid - shift)
        tl.store(result_ptr + offsets, tl.where(used, tl.where(positive, -slopes, slopes), 0.0), inside)


def _launch(
    grad: Optional[Tensor], logits: Tensor, targets: Tensor, classes: int, alpha: float, gamma: float, smoothing: float
) -> Tensor:
    dtype, width, programs = compute_dtype([logits.dtype]), logits.shape[-1], -(-logits.numel() // _BLOCK)
    result = logits.new_empty(programs, dtype=dtype) if grad is None else logits.new_empty(logits.shape)
    focal_loss_kernel.launch(
        programs, logits.device, grad, logits.contiguous(), targets.contiguous(), result, logits.numel(), classes,
        alpha, 1 - alpha, gamma, smoothing / 2, width, min(width & -width, 16 // logits.element_size()), _BLOCK,
        triton_dtype(dtype), warps=_WARPS, double=dtype is torch.float64,
    )  # fmt: skip
    return result


def forward(logits: Tensor, targets: Tensor, classes: int, alpha: float, gamma: float, smoothing: float) -> Tensor:
    sums = _launch(None, logits, targets, classes, alpha, gamma, smoothing)
    return sums.sum(dtype=sums.dtype)


def backward(
    grad: Tensor, logits: Tensor, targets: Tensor, classes: int, alpha: float, gamma: float, smoothing: float
) -> Tensor:
    return _launch(grad, logits, targets, classes, alpha, gamma, smoothing)
