"""Sample calls of cross entropy, at the vocabularies of GPT-2 and Llama 3."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from apogee._ops.cross_entropy import cross_entropy, options_of
from apogee._ops.sample import Maker, Sample, Timed, bytes_of
from apogee._runtime.versions import TORCH


def _inputs(make: Maker, rows: int, width: int) -> list[Tensor]:
    labels = make.labels(width, rows)
    labels[1] = -100
    return [make.leaf(rows, width), labels]


def _smoothed(logits: Tensor, labels: Tensor) -> Tensor:
    losses = functional.cross_entropy(logits, labels, reduction="none", label_smoothing=0.1)
    return losses * (labels != -100) if TORCH < (2, 0) else losses  # old torch smooths the ignored rows too


_MEAN = Sample(
    "cross_entropy",
    lambda logits, labels: cross_entropy(logits, labels, *options_of(0.0, -100, 1.0, None, "mean")),
    functional.cross_entropy,
    _inputs,
    [(3, 5), (4, 5003), (3, 70001)],
    lambda logits, labels: (None, 3 * bytes_of(logits)),
    [Timed(f"{rows}x{width}", (rows, width), torch.float16) for rows, width in [(8192, 50257), (4096, 128256)]],
    [(32, 50257)],
)
SAMPLES = [
    _MEAN,
    _MEAN._replace(
        name="smoothed_cross_entropy",
        ours=lambda logits, labels: cross_entropy(logits, labels, *options_of(0.1, -100, 1.0, None, "none")),
        torchs=_smoothed,
        checked=_MEAN.checked[:2],
        on_cpu=(),
    ),
    _MEAN._replace(
        name="capped_cross_entropy",
        ours=lambda logits, labels: cross_entropy(logits, labels, *options_of(0.0, -100, 3.0, 2.0, "sum")),
        torchs=lambda logits, labels: functional.cross_entropy(2 * (1.5 * logits).tanh(), labels, reduction="sum"),
        checked=_MEAN.checked[:2],
        on_gpu=_MEAN.on_gpu[1:],
        on_cpu=(),
    ),
]
