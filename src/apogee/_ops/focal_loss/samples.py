"""Sample calls of focal loss, at the size of EfficientDet."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from apogee._ops.focal_loss import focal_loss
from apogee._ops.sample import Maker, Sample, Timed, bytes_of

_ALPHA, _GAMMA = 0.25, 1.5


def _classes(width: int) -> int:
    return width * 15 // 16  # 90 of 96


def _inputs(make: Maker, rows: int, width: int) -> list[Tensor]:
    targets = make.labels(_classes(width) + 2, rows) - 2
    targets[0] = 0
    return [make.leaf(rows, width), targets, torch.full((), float(rows), device=make.device)]


def _by_torch(logits: Tensor, targets: Tensor, positives: Tensor) -> Tensor:
    x = logits[:, : _classes(logits.shape[1])].to(torch.promote_types(logits.dtype, torch.float32))
    hot = (targets[:, None] == torch.arange(x.shape[1], device=x.device)).to(x.dtype)
    entropies = functional.binary_cross_entropy_with_logits(x, hot, reduction="none")
    weights = (_ALPHA * hot + (1 - _ALPHA) * (1 - hot)) * (x * (1 - 2 * hot)).sigmoid() ** _GAMMA
    return (weights * entropies * (targets != -2)[:, None]).sum() / positives


SAMPLES = [
    Sample(
        "focal_loss",
        lambda logits, *others: focal_loss(logits, *others, _classes(logits.shape[1]), _ALPHA, _GAMMA, 0.0),
        _by_torch,
        _inputs,
        [(3, 5), (200, 96)],
        lambda logits, targets, positives: (None, 3 * bytes_of(logits) + 2 * bytes_of(targets)),
        [Timed("785664x96", (16 * 49104, 96), torch.float16)],
        [(4096, 96)],
    )
]
