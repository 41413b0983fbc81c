"""Focal loss as a kernel."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from apogee._ops.define import Results, Run
from apogee._ops.launching import copying, divide_up, launcher, needs_copy, real_of, variant, vector_width
from apogee._runtime.gpu import Gpu, Source


def shape_for(vector: int, differentiates: bool) -> tuple[int, int, int]:
    """A block's threads, the loads that each has under way at once, and how many times it does so."""
    return (128, 4, 2) if vector >= 4 else (128, 8, 2)


def _launcher(
    gpu: Gpu, logits: Tensor, positives: Tensor, differentiates: bool,
    classes: int, alpha: float, gamma: float, smoothing: float,
) -> tuple[Callable[..., None], int]:  # fmt: skip
    """The launch, and its number of blocks."""
    vector = vector_width([logits.dtype], logits.shape[-1])
    threads, loads, rounds = shape_for(vector, differentiates)
    header = variant(
        Real=real_of(logits), T=logits.dtype, Count=positives.dtype, WIDTH=logits.shape[-1], VECTOR=vector,
        THREADS=threads, LOADS=loads, ROUNDS=rounds, DIFFERENTIATES=differentiates, SMOOTHS=smoothing != 0,
    )  # fmt: skip
    blocks = divide_up(logits.numel(), threads * loads * rounds * vector)
    numbers = (logits.numel(), classes, alpha, 1 - alpha, gamma, smoothing / 2)
    source = Source("_ops/focal_loss/kernel.cu", header)
    return launcher(gpu, logits.device, source, "focal_loss", blocks, threads, *numbers), blocks


def plan_forward(gpu: Gpu, logits: Tensor, targets: Tensor, positives: Tensor, *options: Any) -> Run:
    launch, blocks = _launcher(gpu, logits, positives, False, *options)
    real, device = real_of(logits), logits.device

    def run(*tensors: Tensor) -> Results:
        shares = torch.empty(blocks, dtype=real, device=device)
        launch(*tensors, None, shares, None)
        return (shares.sum(dtype=real),)

    return copying(run, needs_copy(logits), not targets.is_contiguous(), False)


def plan_backward(gpu: Gpu, logits: Tensor, targets: Tensor, positives: Tensor, grad: Tensor, *options: Any) -> Run:
    launch, _ = _launcher(gpu, logits, positives, True, *options)
    shape, dtype, device = logits.shape, logits.dtype, logits.device

    def run(*tensors: Tensor) -> Results:
        slopes = torch.empty(shape, dtype=dtype, device=device)
        launch(*tensors, None, slopes)
        return (slopes,)

    return copying(run, needs_copy(logits), not targets.is_contiguous(), False, False)
