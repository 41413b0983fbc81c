"""Softmax as kernels."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from apogee._ops.define import Results, Run
from apogee._ops.launching import copying, dense_copy, is_aligned, needs_copy, real_of, vector_width
from apogee._ops.softmax.teams import Shape, divisor, team_launcher, team_shape
from apogee._runtime.gpu import Gpu

_MASK_LEVELS = 3  # as in forward.cu


def forward_shape(chunks: int, chunk_bytes: int) -> Shape:
    return team_shape(chunks, chunk_bytes)


def backward_shape(chunks: int, chunk_bytes: int) -> Shape:
    """A thread holds chunks of two tensors."""
    return team_shape(chunks, 2 * chunk_bytes)


def _sizes(x: Tensor, causal: bool) -> tuple[int, int, int]:
    return x.numel() // x.shape[-1], x.shape[-2] if causal else 1, x.shape[-1]


def _mask_levels(mask: Tensor, x: Tensor) -> list[tuple[int, int]]:
    """The size and the mask's stride for each run of outer dimensions that steps evenly, the innermost first."""
    levels: list[tuple[int, int]] = []
    for size, step in reversed(list(zip(x.shape[:-1], mask.expand(x.shape).stride()))):
        if levels and step == levels[-1][0] * levels[-1][1]:
            levels[-1] = (levels[-1][0] * size, levels[-1][1])
        elif size > 1:
            levels.append((size, step))
    return levels


def _readable_shape(mask: Tensor, x: Tensor) -> tuple[int, ...] | None:
    """The shape of the copy that the kernel needs, if it cannot read the mask itself."""
    has_dense_rows = x.shape[-1] == 1 or mask.expand(x.shape).stride(-1) == 1
    if has_dense_rows and is_aligned(mask) and len(_mask_levels(mask, x)) <= _MASK_LEVELS:
        return None
    least = (*mask.shape[:-1], x.shape[-1])
    return least if len(_mask_levels(torch.empty(least, device="meta"), x)) <= _MASK_LEVELS else tuple(x.shape)


def plan_forward(gpu: Gpu, x: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Run:
    copied, levels = None, []
    if mask is not None:
        copied = _readable_shape(mask, x)
        levels = _mask_levels(mask if copied is None else torch.empty(copied, device="meta"), x)
    sizes, strides = zip(*levels, *[(1, 0)] * (_MASK_LEVELS - len(levels)))
    rows, queries, keys = _sizes(x, causal)
    vector = vector_width([x.dtype], keys, *strides)
    launch = team_launcher(
        gpu, x, rows, vector, forward_shape(keys // vector, vector * x.element_size()), "_ops/softmax/forward.cu",
        "softmax", rows, keys, *divisor(queries), *divisor(sizes[0]), *divisor(sizes[1]), *strides,
        (abs(scale) or 1) * math.log2(math.e),
        Real=real_of(x), MASKED=mask is not None, CAUSAL=causal, SIGN=(scale > 0) - (scale < 0),
    )  # fmt: skip
    shape, dtype, device = x.shape, x.dtype, x.device

    def run(x: Tensor, mask: Tensor) -> Results:
        probabilities = torch.empty(shape, dtype=dtype, device=device)
        launch(x, mask if copied is None else dense_copy(mask.expand(copied)), probabilities)
        return (probabilities,)

    return copying(run, needs_copy(x), False)


def plan_backward(gpu: Gpu, grad: Tensor, probabilities: Tensor, scale: float, causal: bool) -> Run:
    rows, queries, keys = _sizes(grad, causal)
    vector = vector_width([grad.dtype, probabilities.dtype], keys)
    chunk_bytes = vector * max(grad.element_size(), probabilities.element_size())
    launch = team_launcher(
        gpu, probabilities, rows, vector, backward_shape(keys // vector, chunk_bytes), "_ops/softmax/backward.cu",
        "softmax_backward", rows, keys, *divisor(queries), float(scale),
        Real=real_of(grad, probabilities), Grad=grad.dtype, CAUSAL=causal,
    )  # fmt: skip
    shape, dtype, device = grad.shape, grad.dtype, grad.device

    def run(grad: Tensor, probabilities: Tensor) -> Results:
        slopes = torch.empty(shape, dtype=dtype, device=device)
        launch(grad, probabilities, slopes)
        return (slopes,)

    return copying(run, needs_copy(grad), needs_copy(probabilities))
