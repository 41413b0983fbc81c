"""Cross entropy as a kernel."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from apogee._ops.cross_entropy.reference import MEAN, NONE
from apogee._ops.define import Results, Run
from apogee._ops.launching import ACCESS_BYTES, copying, divide_up, is_aligned, launcher, real_of, rows_of, variant
from apogee._runtime.gpu import Gpu, Source
from apogee._runtime.tensors import HALVES

_MOST_QUICK_CAP = 64  # its scores are then right to 3e-5, far below the rounding of 16-bit logits


def threads_for(chunks: int, measures: bool, differentiates: bool) -> int:
    """In place, few rows must be under way at once, so that they stay in the cache."""
    if chunks <= 256:
        return 32
    if measures and differentiates and chunks > 4096:
        return 1024
    return 64 if not measures else 128 if chunks <= 4096 else 256


def _launcher(
    gpu: Gpu, logits: Tensor, grad: Tensor | None, measures: bool, differentiates: bool,
    smoothing: float, ignored: int | None, scale: float, cap: float,
) -> tuple[Callable[..., None], bool]:  # fmt: skip
    """The launch, and whether it needs a copy of the logits."""
    rows, width = logits.shape
    layout, chunks = rows_of(logits, width, aligned=False), width * logits.element_size() // ACCESS_BYTES
    threads = min(threads_for(chunks, measures, differentiates), 256 if logits.dtype is torch.float64 else 1024)
    is_quick = logits.dtype in HALVES and 0 < cap <= _MOST_QUICK_CAP
    # A thread's loads under way, and blocks on a multiprocessor. More loads keep the memory busy during the tanh.
    loads, resident = (8, 10) if is_quick and not measures else (4, min(1024 // threads, 16))
    tiles = 1 if measures else max(divide_up(chunks, threads * loads), 1)
    shift = (layout.stride - width) * logits.element_size()
    header = variant(
        Real=real_of(logits), Logit=logits.dtype, THREADS=threads, MEASURES=measures, DIFFERENTIATES=differentiates,
        RESIDENT=1 if (cap and not is_quick) or logits.dtype is torch.float64 else resident,
        LOADS=loads, SMOOTHS=measures and smoothing != 0, SCALED=scale != 1, CAPPED=cap != 0, QUICK_TANH=is_quick,
        ALIGNED_ALIKE=measures or layout.copies or (is_aligned(logits) and shift % ACCESS_BYTES == 0),
    )  # fmt: skip
    strides = (
        layout.stride,
        layout.stride if measures else width,
        grad.stride(0) if grad is not None and grad.dim() else 0,
    )
    numbers = (width, *strides, tiles, ignored is not None, ignored or 0, smoothing, scale, cap)
    source = Source("_ops/cross_entropy/kernel.cu", header)
    return launcher(gpu, logits.device, source, "cross_entropy", rows * tiles, threads, *numbers), layout.copies


def plan_forward(gpu: Gpu, logits: Tensor, labels: Tensor, *options: Any) -> Run:
    launch, copies = _launcher(gpu, logits, None, True, False, *options[:-1])
    rows, real, device, reduction = len(logits), real_of(logits), logits.device, options[-1]

    def run(logits: Tensor, labels: Tensor) -> Results:
        log_sums = torch.empty(rows, 2, dtype=real, device=device)
        if reduction == MEAN:
            terms = torch.empty(2, rows, dtype=real, device=device)
            launch(logits, labels, terms[1], terms, log_sums, None, None, None)
            count, total = terms.sum(1, dtype=real).unbind()
            return total / count, log_sums, count
        losses = torch.empty(rows, dtype=real, device=device)
        launch(logits, labels, losses, None, log_sums, None, None, None)
        return losses if reduction == NONE else losses.sum(dtype=real), log_sums, None

    return copying(run, copies, not labels.is_contiguous())


def plan_backward(
    gpu: Gpu, grad: Tensor, logits: Tensor, labels: Tensor, log_sums: Tensor, count: Tensor | None, *options: Any
) -> Run:
    launch, copies = _launcher(gpu, logits, grad, False, True, *options)
    shape, dtype, device = logits.shape, logits.dtype, logits.device

    def run(grad: Tensor, logits: Tensor, labels: Tensor, log_sums: Tensor, count: Tensor | None) -> Results:
        slopes = torch.empty(shape, dtype=dtype, device=device)
        launch(logits, labels, None, None, log_sums, grad, count, slopes)
        return (slopes,)

    return copying(run, False, copies, not labels.is_contiguous(), not log_sums.is_contiguous(), False)


def plan_overwrite(gpu: Gpu, logits: Tensor, labels: Tensor, grad: Tensor | None, *options: Any) -> Run:
    launch, copies = _launcher(gpu, logits, grad, True, True, *options)
    assert not copies
    rows, real, device = len(logits), real_of(logits), logits.device

    def run(logits: Tensor, labels: Tensor, grad: Tensor | None) -> Results:
        losses = torch.empty(rows, dtype=real, device=device)
        launch(logits, labels, losses, None, None, grad, None, logits)
        return (losses,)

    return copying(run, False, not labels.is_contiguous(), False)
