"""Cross entropy at the vocabularies of GPT-2 and Llama 3, and focal loss at the size of EfficientDet."""

from __future__ import annotations

import functools
import importlib
from typing import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from apogee.cli.bench.job import Job, installed
from apogee.cli.bench.layers import layer_jobs, with_torch_peers
from apogee.cli.bench.one_rank import join_one_rank_group
from apogee.ops.cross_entropy import SoftmaxCrossEntropyLoss
from apogee.ops.focal_loss import focal_loss

_SMOOTHING = 0.1
_CLASSES, _PADDED_CLASSES, _ALPHA, _GAMMA = 90, 96, 0.25, 1.5


def _our_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return SoftmaxCrossEntropyLoss.apply(logits, labels, _SMOOTHING, -100, True)


def _torch_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits, labels, reduction="none", label_smoothing=_SMOOTHING)


def _vocab_parallel_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    transformer = importlib.import_module("apex.transformer")  # it exists under Apex's name only
    if transformer.parallel_state.is_unitialized():
        join_one_rank_group(logits.device)
        transformer.parallel_state.initialize_model_parallel()
    return transformer.tensor_parallel.vocab_parallel_cross_entropy(logits, labels, _SMOOTHING)


def _our_focal_loss(logits: Tensor, targets: Tensor, positives: Tensor) -> Tensor:
    return focal_loss(logits, targets, positives, _CLASSES, _ALPHA, _GAMMA)


def _torch_focal_loss(logits: Tensor, targets: Tensor, positives: Tensor) -> Tensor:
    x = logits[:, :_CLASSES].float()
    positive = targets[:, None] == torch.arange(_CLASSES, device=x.device)
    entropies = functional.binary_cross_entropy_with_logits(x, positive.float(), reduction="none")
    weights = torch.where(positive, _ALPHA, 1 - _ALPHA) * torch.where(positive, -x, x).sigmoid() ** _GAMMA
    return (weights * entropies * (targets != -2)[:, None]).sum() / positives


def _inputs(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    logits = torch.randn(rows, width, dtype=dtype, device=device, requires_grad=True)
    return [logits, torch.randint(width, (rows,), device=device)]


def _focal_inputs(rows: int, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    logits, targets = _inputs(rows, _PADDED_CLASSES, dtype, device)
    return [logits, targets % (_CLASSES + 2) - 2, torch.tensor(float(rows), device=device)]


def jobs(device: torch.device) -> Iterator[Job]:
    on_gpu = device.type == "cuda"
    dtype, element_bytes = (torch.float16, 2) if on_gpu else (torch.float32, 4)
    functions = with_torch_peers(_our_cross_entropy, _torch_cross_entropy, device)
    if on_gpu and installed("liger_kernel"):
        liger = importlib.import_module("liger_kernel.transformers.cross_entropy").LigerCrossEntropyLoss
        functions["Liger"] = liger(label_smoothing=_SMOOTHING, reduction="none")
    for rows, width in [(8192, 50257), (4096, 128256)] if on_gpu else [(32, 50257)]:
        make_inputs = functools.partial(_inputs, rows, width, dtype, device)
        size, floor = f"{rows}x{width}", 3 * rows * width * element_bytes
        yield from layer_jobs("cross_entropy", size, functions, make_inputs, floor)
        one_shard = {"apogee": _vocab_parallel_cross_entropy, "torch": _torch_cross_entropy}
        yield from layer_jobs("vocab_parallel_loss", size, one_shard, make_inputs, floor)

    anchors = 16 * 49104 if on_gpu else 4096
    functions = with_torch_peers(_our_focal_loss, _torch_focal_loss, device)
    make_inputs = functools.partial(_focal_inputs, anchors, dtype, device)
    floor = anchors * (3 * _PADDED_CLASSES * element_bytes + 2 * 8)  # each pass reads the targets too
    yield from layer_jobs("focal_loss", f"{anchors}x{_PADDED_CLASSES}", functions, make_inputs, floor)
