from __future__ import annotations

from typing import Any

from torch import Tensor

from apex import _function
from apogee._ops import cross_entropy as _op


class SoftmaxCrossEntropyLoss(_function.ApexFunction):
    """`apply(logits, labels, smoothing=0.0, padding_idx=0, half_to_float=False)` gives the loss of each row.

    Rows whose label is `padding_idx` have no loss and no gradient, so by default class 0 is ignored.
    The losses are float32, or float64 if the logits are, whatever `half_to_float` says.
    """

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        labels: Tensor,
        smoothing: float = 0.0,
        padding_idx: int | None = 0,
        half_to_float: bool = False,
    ) -> Tensor:
        ignored = None if padding_idx is None else int(padding_idx)
        _op.check_range(logits, labels, ignored)
        return _op.cross_entropy.record(ctx, logits, labels, float(smoothing), ignored, 1.0, 0.0, _op.reference.NONE)
