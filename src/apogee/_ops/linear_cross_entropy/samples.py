"""Sample calls of a linear head with its loss, at the size of Llama 3.2 1B."""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional

from apogee._ops.cross_entropy import options_of
from apogee._ops.linear_cross_entropy import linear_cross_entropy
from apogee._ops.sample import Maker, Sample, Timed


def _inputs(make: Maker, rows: int, features: int, classes: int) -> list[Tensor]:
    labels = make.labels(classes, rows)
    labels[1] = -100
    return [make.leaf(rows, features), make.leaf(classes, features, scale=features**-0.5), labels]


def _capped_by_row(hidden: Tensor, weight: Tensor, labels: Tensor, bias: Tensor) -> Tensor:
    logits = 2 * (1.5 * functional.linear(hidden, weight, bias)).tanh()
    losses = functional.cross_entropy(logits, labels, reduction="none", label_smoothing=0.1)
    return losses * (labels != -100)  # torch 1.10 smooths ignored rows too


_MEAN = Sample(
    "linear_cross_entropy",
    lambda hidden, weight, labels: linear_cross_entropy(
        hidden, weight, None, labels, *options_of(0.0, -100, 1.0, None, "mean")
    ),
    lambda hidden, weight, labels: functional.cross_entropy(functional.linear(hidden, weight), labels),
    _inputs,
    [(3, 4, 5), (5, 8, 33001)],
    on_gpu=[Timed("16384x2048x128256", (16384, 2048, 128256))],
    multiplies_matrices=True,
)
SAMPLES = [
    _MEAN,
    _MEAN._replace(
        name="linear_cross_entropy_by_row",
        ours=lambda hidden, weight, labels, bias: linear_cross_entropy(
            hidden, weight, bias, labels, *options_of(0.1, -100, 3.0, 2.0, "none")
        ),
        torchs=_capped_by_row,
        inputs=lambda make, *size: [*_inputs(make, *size), make.leaf(size[2])],
        checked=_MEAN.checked[:1],
        on_gpu=(),
    ),
]
